"""Streams an event log in chunks of whole users, so that it is never in memory at once.

Within this module a chunk is a dict of columns: the events' values, and their indices into the
user and item tables.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_cf.engine import checksums, parquet
from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_rows,
    search_keys,
    select_columns,
    take_rows,
)
from spark_cf.engine.coo_matrix import COLUMN_DEFAULTS, CooMatrix
from spark_cf.events.aggregation import select_active
from spark_cf.events.ingestion import table_to_events
from spark_cf.store import tables
from spark_cf.store.manifest import DataFiles
from spark_cf.store.versions import Store

EVENTS_PER_CHUNK = 2**17
_READ_BUFFER_BYTES = 2**18
_USER_INDEX = "user_index"
_ITEM_INDEX = "item_index"


class UnsortedEventsError(Exception):
    """A segment is not sorted by user as spark-cf writes it, so it cannot be streamed."""


def stream_segment(store: Store, segment: DataFiles) -> Iterator[CooMatrix]:
    """Yield the active events of one segment in file order, and then verify its checksum."""
    directory = store.locate_data(segment.name)
    row_count = 0
    checksum = 0
    with parquet.wrap_read_errors(str(directory)), directory.open_local_copy() as local_directory:
        for path in sorted(local_directory.glob("part-*.parquet")):
            with pq.ParquetFile(
                path,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file:
                for batch in file.iter_batches(EVENTS_PER_CHUNK, use_threads=False):
                    events = table_to_events(pa.table(batch))
                    row_count += len(events)
                    checksum += checksums.compute_matrix_checksum(events)
                    yield select_active(events)
    tables.verify_data_files(store, [segment], row_count, checksums.combine_checksums([checksum]))


class EventLogReader:
    """Merges the segments of an event log, over the keys of a model's user and item tables.

    An id is in no table if the weights of all its events sum to zero. Events with such an id are
    dropped, but those of a known item are kept in `zero_weight_events` if they have types.
    """

    def __init__(self, user_keys: np.ndarray, item_keys: np.ndarray) -> None:
        self._user_keys = user_keys
        self._item_keys = item_keys
        self.zero_weight_events: list[CooMatrix] = []

    def merge_segments(self, segments: Iterable[Iterable[CooMatrix]]) -> Iterator[CooMatrix]:
        """Yield sorted events whose columns are all items. Users ascend, and none is split.

        Raises:
            UnsortedEventsError: If a segment is not sorted by user.
        """
        for chunk in _merge_by_user([self._index_segment(segment) for segment in segments]):
            user_indices = chunk.pop(_USER_INDEX)
            item_indices = chunk.pop(_ITEM_INDEX)
            first_user = user_indices[0]
            users = {"key": self._user_keys[first_user : user_indices[-1] + 1]}
            items = {"key": self._item_keys}
            yield CooMatrix(users, items, user_indices - first_user, item_indices, chunk)

    def _index_segment(self, segment: Iterable[CooMatrix]) -> Iterator[Columns]:
        """Yield the non-empty chunks of `segment`."""
        for chunk in map(self._index_events, segment):
            if len(chunk[_USER_INDEX]):
                yield chunk

    def _index_events(self, events: CooMatrix) -> Columns:
        user_indices, is_known_user = search_keys(self._user_keys, events.row_labels["key"])
        item_indices, is_known_item = search_keys(self._item_keys, events.column_labels["key"])
        chunk = events.values | {
            _USER_INDEX: user_indices.astype(np.uint32).take(events.row_indices),
            _ITEM_INDEX: item_indices.astype(np.uint32).take(events.column_indices),
        }
        if is_known_user.all() and is_known_item.all():
            return chunk
        has_known_user = is_known_user.take(events.row_indices)
        has_known_item = is_known_item.take(events.column_indices)
        is_zero_weight = ~has_known_user & has_known_item
        if "kind" in events.values and is_zero_weight.any():
            typed_events = events.drop_ids(**select_columns(events.values, ("kind", "time")))
            self.zero_weight_events.append(typed_events.filter(is_zero_weight).drop_empty_labels())
        return filter_rows(chunk, has_known_user & has_known_item)


def _merge_by_user(segments: list[Iterator[Columns]]) -> Iterator[Columns]:
    """Merge `segments`, each sorted by user, into sorted chunks that split no user."""
    buffers: list[list[Columns]] = [[] for _ in segments]
    last_users = np.zeros(len(segments))  # the last user read from each segment; inf at its end
    while last_users.min() < np.inf:
        lagging = int(last_users.argmin())
        if chunk := next(segments[lagging], None):
            users = chunk[_USER_INDEX]
            if users[0] < last_users[lagging] or (users[1:] < users[:-1]).any():
                raise UnsortedEventsError
            buffers[lagging].append(chunk)
            last_users[lagging] = users[-1]
        else:
            last_users[lagging] = np.inf
        # Every segment has been read past the users below this index.
        stop_user = np.uint32(min(last_users.min(), np.iinfo(np.uint32).max))
        complete_chunks = [
            chunk for buffer in buffers for chunk in _pop_users_below(buffer, stop_user)
        ]
        if complete_chunks:
            yield _concat_sorted(complete_chunks)


def _pop_users_below(buffer: list[Columns], stop_user: np.uint32) -> Iterator[Columns]:
    """Remove from `buffer`, and yield, the events whose user index is below `stop_user`."""
    while buffer and buffer[0][_USER_INDEX][0] < stop_user:
        chunk = buffer.pop(0)
        split_index = np.searchsorted(chunk[_USER_INDEX], stop_user)
        if split_index < len(chunk[_USER_INDEX]):
            buffer.insert(0, {name: values[split_index:] for name, values in chunk.items()})
        yield {name: values[:split_index] for name, values in chunk.items()}


def _concat_sorted(chunks: list[Columns]) -> Columns:
    """Concatenate `chunks`, sorted by user and item. A missing column gets its default."""
    dtypes = {name: values.dtype for chunk in chunks for name, values in chunk.items()}
    for chunk in chunks:
        for name in dtypes.keys() - chunk.keys():
            chunk[name] = np.full(len(chunk[_USER_INDEX]), COLUMN_DEFAULTS[name], dtypes[name])
    events = concat_rows(chunks)
    cells = events[_USER_INDEX].astype(np.int64) << 32 | events[_ITEM_INDEX]
    is_sorted = (cells[:-1] <= cells[1:]).all()
    return events if is_sorted else take_rows(events, np.argsort(cells, kind="stable"))
