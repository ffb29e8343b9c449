"""Removes the overlap between sources, for callers that get rows and have no event log.

The rows stay where they are. The driver gets only counts: each source's rows by time range, and
the number of distinct rows with each signature, which lists the sources of a row's occurrences.
"""

import operator
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from spark_cf.errors import InputError
from spark_cf.events.batch_log import digest_source_name
from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.events.overlap_rule import decide_overlap
from spark_cf.io.read_request import EVENT_ID_ROLE
from spark_cf.io.source_rows import Signature, SourceRows

SourcePair = tuple[int, int]  # The indices of an earlier and a later source.


class _SourceExtents(NamedTuple):
    """For each source, the range of its timestamps and its number of rows without one."""

    start_times: np.ndarray
    end_times: np.ndarray
    untimed_counts: np.ndarray

    @property
    def are_disjoint(self) -> bool:
        order = np.argsort(self.start_times)
        has_gaps = (self.start_times[order][1:] > self.end_times[order][:-1]).all()
        return bool(has_gaps and np.count_nonzero(self.untimed_counts) <= 1)


def merge_sources(
    rows: SourceRows, source_names: list[str], row_count: int
) -> tuple[SourceRows, int]:
    """Return the `row_count` rows without their overlap and source index, and the new count.

    Raises:
        InputError: Two sources of untimed counts may be either copies or separate events.
    """
    has_event_ids = EVENT_ID_ROLE in rows.columns
    if has_event_ids:
        rows = rows.select_latest_source(EVENT_ID_ROLE)
    repeat_counts = _compute_repeat_counts(rows, source_names) if row_count else {}
    rows = rows.repeat_distinct_rows(repeat_counts) if repeat_counts else rows.drop_source_index()
    if repeat_counts or has_event_ids:
        row_count = rows.count_rows()
    return rows, row_count


def _compute_repeat_counts(rows: SourceRows, source_names: list[str]) -> dict[Signature, int]:
    """Return the number of events of a row, for each signature that has more occurrences."""
    extents = _measure_extents(rows, len(source_names))
    if extents.are_disjoint:
        return {}
    signature_counts = rows.count_signatures()
    repeat_counts = {}
    for is_timed in (True, False):
        counts = {key: count for key, count in signature_counts.items() if key.is_timed == is_timed}
        equal_counts = _count_equal_rows(counts, len(source_names))
        overlaps = _find_overlaps(rows, source_names, extents, equal_counts, is_timed)
        for signature in counts if overlaps else ():
            event_count = _count_events(signature, overlaps)
            if event_count < len(signature.source_indices):
                repeat_counts[signature] = event_count
    return repeat_counts


def _get_time_columns(rows: SourceRows) -> dict[str, str]:
    return {name: name for name in (SOURCE_INDEX_COLUMN, "timestamp") if name in rows.columns}


def _extract_times(chunk: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the source index and the timestamp of each row. A missing timestamp is NaN."""
    source_indices = chunk[SOURCE_INDEX_COLUMN].to_numpy()
    if "timestamp" not in chunk.column_names:
        return source_indices, np.full(len(chunk), np.nan)
    return source_indices, chunk["timestamp"].cast(pa.float64(), safe=False).to_numpy()


def _measure_extents(rows: SourceRows, source_count: int) -> _SourceExtents:
    def measure_chunk(chunk: pa.Table) -> _SourceExtents:
        source_indices, times = _extract_times(chunk)
        start_times = np.full(source_count, np.inf)
        end_times = np.full(source_count, -np.inf)
        np.fmin.at(start_times, source_indices, times)
        np.fmax.at(end_times, source_indices, times)
        untimed_counts = np.bincount(source_indices[np.isnan(times)], minlength=source_count)
        return _SourceExtents(start_times, end_times, untimed_counts)

    partitions = rows.map_chunks(_get_time_columns(rows), measure_chunk)
    chunks: list[_SourceExtents] = partitions.map(list).reduce(operator.add)
    return _SourceExtents(
        np.min([chunk.start_times for chunk in chunks], axis=0),
        np.max([chunk.end_times for chunk in chunks], axis=0),
        np.sum([chunk.untimed_counts for chunk in chunks], axis=0),
    )


def _count_equal_rows(
    signature_counts: dict[Signature, int], source_count: int
) -> dict[SourcePair, int]:
    """Return the size of the multiset intersection of each pair of sources that has one."""
    # Matrix row `offset + n` marks the sources in which a row occurs more than n times.
    row_indices: list[int] = []
    column_indices: list[int] = []
    weights: list[int] = []
    for signature, row_count in signature_counts.items():
        offset = len(weights)
        occurrences = Counter(signature.source_indices)
        for source_index, count in occurrences.items():
            row_indices += range(offset, offset + count)
            column_indices += [source_index] * count
        weights += [row_count] * max(occurrences.values())
    if not weights:
        return {}
    ones = np.ones(len(row_indices), np.int64)
    matrix = sparse.csr_array((ones, (row_indices, column_indices)), (len(weights), source_count))
    products = sparse.triu(matrix.T @ matrix.multiply(np.array(weights)[:, None]), 1, "coo")
    pairs = zip(products.row.tolist(), products.col.tolist(), strict=True)
    return dict(zip(pairs, products.data.tolist(), strict=True))


def _count_rows_in_common_range(
    rows: SourceRows, extents: _SourceExtents, pairs: np.ndarray
) -> np.ndarray:
    """Return the number of rows of each source in `pairs`, in the range that its pair covers."""
    start_times = extents.start_times[pairs].max(axis=1)
    end_times = extents.end_times[pairs].min(axis=1)

    def count_in_chunk(chunk: pa.Table) -> np.ndarray:
        source_indices, times = _extract_times(chunk)
        counts = np.zeros(pairs.shape, np.int64)
        for source_index in np.intersect1d(source_indices, pairs):
            sorted_times = np.sort(times[source_indices == source_index])
            pair_indices, sides = np.nonzero(pairs == source_index)
            starts = np.searchsorted(sorted_times, start_times[pair_indices], "left")
            ends = np.searchsorted(sorted_times, end_times[pair_indices], "right")
            counts[pair_indices, sides] = ends - starts
        return counts

    chunk_counts = rows.map_chunks(_get_time_columns(rows), count_in_chunk)
    return np.asarray(chunk_counts.map(sum).reduce(np.add))


def _find_overlaps(
    rows: SourceRows,
    source_names: list[str],
    extents: _SourceExtents,
    equal_counts: dict[SourcePair, int],
    is_timed: bool,
) -> set[SourcePair]:
    """Return the pairs in `equal_counts` whose equal rows are the same events."""
    if not equal_counts:
        return set()
    pairs = np.array(list(equal_counts))
    if is_timed:
        row_counts = _count_rows_in_common_range(rows, extents, pairs)
    else:
        row_counts = extents.untimed_counts[pairs]
    are_counts = not is_timed and ("weight" in rows.columns or "event" in rows.columns)
    overlaps = set()
    for (pair, equal_count), (earlier_count, later_count) in zip(
        equal_counts.items(), row_counts, strict=True
    ):
        names = [source_names[index] for index in pair]
        is_same_source = len({digest_source_name(name) for name in names}) == 1
        is_overlap = is_same_source or decide_overlap(
            equal_count, earlier_count, later_count, are_counts
        )
        if is_overlap is None:
            raise InputError(
                f"{names[0]} and {names[1]} have {equal_count:,} equal rows with no timestamp, "
                "which may be the same events or separate ones. If they are the same, remove one "
                "file. If they are separate, combine the files, or read them separately."
            )
        if is_overlap:
            overlaps.add(pair)
    return overlaps


def _count_events(signature: Signature, overlaps: set[SourcePair]) -> int:
    """Match each source's occurrences of a row with the events of the sources that it overlaps."""
    sources_by_event: list[list[int]] = []
    for source_index, count in Counter(signature.source_indices).items():
        matches = [
            sources
            for sources in sources_by_event
            if any((earlier_index, source_index) in overlaps for earlier_index in sources)
        ][:count]
        for sources in matches:
            sources.append(source_index)
        sources_by_event += [[source_index] for _ in range(count - len(matches))]
    return len(sources_by_event)
