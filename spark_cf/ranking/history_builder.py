"""Builds the `UserHistoryIndex` of all users from a stream of events, in compact dtypes."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix, downcast_indices
from spark_cf.events.aggregation import BatchOrder, aggregate_events
from spark_cf.kernels.blend import ItemSequences
from spark_cf.model.confidence import ConfidenceFunction
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.filters import NO_INDICES, CsrIndices, pairs_to_csr
from spark_cf.ranking.history_index import EventIndex, UserHistoryIndex
from spark_cf.ranking.seen_filter import (
    NO_TIMESTAMP,
    get_event_seconds,
    get_event_types,
    get_last_seconds,
)


class _CsrBuilder:
    """Fills preallocated CSR columns from chunks of ascending users.

    Concatenating the chunks at the end would double the peak memory.
    """

    def __init__(self, user_keys: np.ndarray, capacity: int, defaults: Columns) -> None:
        self._user_keys = user_keys
        self._capacity = capacity
        self._defaults = defaults  # for the columns that only some chunks have
        self._entry_counts = np.zeros(len(user_keys) + 1, np.int64)
        self._columns: Columns = {}
        self._size = 0

    def append_rows(self, user_keys: np.ndarray, indptr: np.ndarray, columns: Columns) -> None:
        """Append one CSR row for each of `user_keys`."""
        entries = slice(self._size, self._size + indptr[-1])
        if entries.stop > self._capacity:
            return  # the event log is damaged, which its reader reports after the last chunk
        self._size = entries.stop
        self._entry_counts[self._user_keys.searchsorted(user_keys) + 1] = np.diff(indptr)
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.empty(self._capacity, values.dtype)
                if name in self._defaults:
                    self._columns[name][:] = self._defaults[name]
            self._columns[name][entries] = values

    def build_csr(self) -> tuple[CsrIndices, Columns]:
        """Return the column `items` as CSR rows, and the other columns."""
        columns = {name: values[: self._size] for name, values in self._columns.items()}
        indptr = np.cumsum(self._entry_counts, out=self._entry_counts)
        return CsrIndices(indptr, columns.pop("items", NO_INDICES)), columns


def build_history_index(
    parameters: ModelParameters,
    users: Columns,
    item_keys: np.ndarray,
    event_chunks: Iterable[CooMatrix],
    batch_order: BatchOrder,
    typed_event_count: int,
) -> UserHistoryIndex:
    """Index the history of every row of `users`.

    Args:
        parameters: The model's parameters, which decide the attributes that are indexed.
        users: The whole user table.
        item_keys: The keys of the whole item table.
        event_chunks: Sorted events. Users ascend, and each user's events are in one chunk.
        batch_order: The order of the event log's batches.
        typed_event_count: The number of events if they have types, and otherwise 0.
    """
    blend = parameters.blend
    implicit_factors = parameters.implicit_factors
    confidence = implicit_factors.confidence if implicit_factors else ConfidenceFunction()
    defaults = {"weight": 1 / confidence.unit_weight, "last": np.nan, "seconds": NO_TIMESTAMP}
    sequence_length = blend.max_sequence_length if blend else 0
    interaction_builder = _CsrBuilder(users["key"], users["count"].sum(), defaults)
    sequence_capacity = np.minimum(users["count"], sequence_length).sum()
    sequence_builder = _CsrBuilder(users["key"], sequence_capacity, {})
    event_builder = _CsrBuilder(users["key"], typed_event_count, {})

    for events in event_chunks:
        if typed_event_count:
            _append_latest_events(event_builder, events, item_keys)
        interactions = aggregate_events(events, batch_order)
        if len(interactions) == 0:
            continue
        user_keys = interactions.row_labels["key"]
        chunk = UserHistoryIndex.from_interactions(user_keys, item_keys, interactions, blend)
        columns = _select_interaction_values(interactions, confidence)
        columns["items"] = downcast_indices(chunk.items.indices, len(item_keys))
        interaction_builder.append_rows(user_keys, chunk.items.indptr, columns)
        if chunk.latest_items:
            columns = _compact_sequences(chunk.latest_items, len(item_keys), sequence_length)
            sequence_builder.append_rows(user_keys, chunk.latest_items.indptr, columns)

    items, values = interaction_builder.build_csr()
    last_seconds = values.pop("seconds", None)
    return UserHistoryIndex(
        items,
        _build_sequences(sequence_builder) if blend else None,
        values,
        last_seconds,
        _build_event_index(event_builder) if typed_event_count else None,
    )


def index_events(events: CooMatrix, item_keys: np.ndarray) -> EventIndex:
    """Index sorted `events`, with one row for each of their row labels."""
    builder = _CsrBuilder(events.row_labels["key"], len(events), {})
    _append_latest_events(builder, events, item_keys)
    return _build_event_index(builder)


def _select_interaction_values(interactions: CooMatrix, confidence: ConfidenceFunction) -> Columns:
    values = {}
    if "weight" in interactions.values:
        to_plain_units = ConfidenceFunction(
            scaling="linear",
            unit_weight=confidence.unit_weight,
            is_user_normalised=confidence.is_user_normalised,
        )
        weights = to_plain_units.compute_confidences(interactions, 0)
        values["weight"] = np.asarray(weights, np.float32)
    if "last" in interactions.values:
        values["seconds"] = get_last_seconds(interactions)
        if confidence.half_life_days:
            values["last"] = interactions.values["last"]
    return values


def _compact_sequences(sequences: ItemSequences, item_count: int, max_length: int) -> Columns:
    count_dtype = np.min_scalar_type(max_length)
    columns = {
        "items": downcast_indices(sequences.items, item_count),
        "newer_counts": sequences.newer_counts.astype(count_dtype),
        "tie_counts": sequences.tie_counts.astype(count_dtype),
    }
    if len(sequences.repeat_counts):
        columns["repeat_counts"] = sequences.repeat_counts
    return columns


def _build_sequences(builder: _CsrBuilder) -> ItemSequences:
    items, columns = builder.build_csr()
    return ItemSequences(
        items.indptr,
        items.indices,
        columns.get("newer_counts", NO_INDICES),
        columns.get("tie_counts", NO_INDICES),
        columns.get("repeat_counts", np.empty(0, np.float32)),
    )


def _append_latest_events(builder: _CsrBuilder, events: CooMatrix, item_keys: np.ndarray) -> None:
    """Append the latest of the sorted `events` for each (user, item, event type)."""
    event_types = get_event_types(events)
    seconds = get_event_seconds(events)
    is_kept = np.zeros(len(events), bool)
    for event_type in np.unique(event_types):
        entries = np.flatnonzero(event_types == event_type)
        starts = np.flatnonzero(events.drop_ids().take(entries).is_first_in_cell())
        is_kept[entries[starts]] = True
        seconds[entries[starts]] = np.maximum.reduceat(seconds[entries], starts)
    latest = events.drop_ids(event_types=event_types, seconds=seconds).filter(is_kept)
    user_keys = latest.row_labels["key"]
    items = pairs_to_csr(user_keys, item_keys, latest)
    columns = latest.values | {"items": downcast_indices(items.indices, len(item_keys))}
    builder.append_rows(user_keys, items.indptr, columns)


def _build_event_index(builder: _CsrBuilder) -> EventIndex:
    items, columns = builder.build_csr()
    return EventIndex(items, columns["event_types"], columns["seconds"])
