"""Which segments of an event log a new version shares with the last, and which it writes."""

from itertools import pairwise

from spark_cf.engine.checksums import combine_checksums, compute_matrix_checksum
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.events.event_log import EventLog
from spark_cf.events.records import get_batch_indices
from spark_cf.store import tables
from spark_cf.store.manifest import FORMAT_VERSION, DataFiles, Manifest
from spark_cf.store.versions import Store

MAX_SEGMENTS = 8  # beyond this, all segments but the first are merged
# Once the later segments hold more than this fraction of the first one's rows, all are merged.
_COMPACTION_FRACTION = 0.25


def write_segments(
    store: Store, version: int, event_log: EventLog, base: Manifest | None
) -> list[DataFiles]:
    """Write the records that the leading unchanged segments of `base` do not have."""
    reused = _find_unchanged_segments(event_log, base) if base else []
    if reused:
        row_count = sum(event_log.records.map(len).collect())
        if row_count == sum(segment.row_count for segment in reused):
            return reused
        if row_count - reused[0].row_count > _COMPACTION_FRACTION * reused[0].row_count:
            reused = []
        elif len(reused) >= MAX_SEGMENTS:
            reused = reused[:1]
    name = store.generate_data_name(version, "events")
    first_batch = reused[-1].batch_count if reused else 0
    return [*reused, tables.write_events(store, name, event_log, first_batch)]


def _find_unchanged_segments(event_log: EventLog, base: Manifest) -> list[DataFiles]:
    batch_log = event_log.batch_log
    if base.format_version != FORMAT_VERSION or batch_log.lineage_id != base.batch_log.lineage_id:
        return []
    batch_ids = [batch.batch_id for batch in batch_log.batches]
    base_ids = [batch.batch_id for batch in base.batch_log.batches]
    if batch_log.revision == base.batch_log.revision and batch_ids[: len(base_ids)] == base_ids:
        return base.events
    batch_ranges = list(pairwise([0, *(segment.batch_count for segment in base.events)]))

    def compute_checksums(records: CooMatrix) -> list[int]:
        batch_indices = get_batch_indices(records)
        return [
            compute_matrix_checksum(
                records.filter((start <= batch_indices) & (batch_indices < stop))
            )
            for start, stop in batch_ranges
        ]

    checksums = map(
        combine_checksums, zip(*event_log.records.map(compute_checksums).collect(), strict=True)
    )
    unchanged = []
    for segment, checksum in zip(base.events, checksums, strict=True):
        if segment.checksum != checksum or segment.batch_count > len(batch_ids):
            break
        unchanged.append(segment)
    return unchanged
