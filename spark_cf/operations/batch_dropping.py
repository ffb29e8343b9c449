"""The batch that `rollback --drop-batch` names, and the versions that it has not influenced."""

from __future__ import annotations

from collections.abc import Iterator

from spark_cf.errors import InputError
from spark_cf.events.batch_log import BatchLog, digest_source_name
from spark_cf.events.event_log import EventLog
from spark_cf.files import Location, parse_scheme
from spark_cf.operations.batch_names import find_batch_names, get_write_directory
from spark_cf.operations.reports import Report
from spark_cf.store.manifest import Manifest
from spark_cf.store.versions import Store

_MAX_SUGGESTED_BATCHES = 5


def drop_named_batch(event_log: EventLog, name: str) -> tuple[Report, EventLog]:
    """Undo the latest live update batch called `name`. Return a report and the new log."""
    batch_index = _find_batch_index(event_log.batch_log, name)
    change_set = event_log.drop_batches([batch_index])
    report = {"dropped": event_log.batch_log.batches[batch_index].name, **change_set.counts}
    return report, change_set.event_log


def iterate_versions_before_drops(
    store: Store, current: Manifest, event_log: EventLog
) -> Iterator[Manifest]:
    """Yield the versions of `current`'s fit that have no batch that `event_log` has dropped."""
    dropped_ids = {batch.batch_id for batch in event_log.batch_log.batches if batch.is_dropped}
    for manifest in store.iterate_manifests(before=current.version):
        is_same_fit = (
            manifest.batch_log.lineage_id == current.batch_log.lineage_id
            and manifest.staleness.fitted_batch_count == current.staleness.fitted_batch_count
            and manifest.settings == current.settings
        )
        batches = manifest.batch_log.batches
        if is_same_fit and dropped_ids.isdisjoint(
            batch.batch_id for batch in batches if not batch.is_dropped
        ):
            yield manifest


def _find_batch_index(batch_log: BatchLog, name: str) -> int:
    # `erase` may have redacted the displayed name, and then only the digest identifies it.
    digests = {digest_source_name(name)}
    if parse_scheme(name) in (None, "file"):
        digests.add(digest_source_name(str(Location.from_path(name))))
    live_batches = {
        index: batch
        for index, batch in enumerate(batch_log.batches)
        if not (batch.is_training or batch.is_dropped)
    }
    matches = [index for index, batch in live_batches.items() if batch.source_digest in digests]
    if not matches:
        names = set(find_batch_names(name, [batch.name for batch in live_batches.values()]))
        matches = [index for index, batch in live_batches.items() if batch.name in names]
    if not matches:
        latest_names = [batch.name for batch in live_batches.values()][-_MAX_SUGGESTED_BATCHES:]
        raise InputError(
            f"No batch called '{name}' was applied by an update and is still in the event log. "
            f"The latest batches: {', '.join(latest_names) or 'none'}."
        )
    name_by_source = {
        live_batches[index].source_digest: live_batches[index].name for index in matches
    }
    # The writes of a Spark directory are its successive batches, as the versions of a table are.
    write_directories = set(map(get_write_directory, name_by_source.values()))
    if len(name_by_source) > 1 and (len(write_directories) > 1 or None in write_directories):
        raise InputError(
            f"The batch name '{name}' is ambiguous: it matches "
            f"{', '.join(sorted(name_by_source.values()))}. Give more of its path."
        )
    return matches[-1]
