"""Users' histories in CSR layout: their items, timestamps, event types and weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.errors import InputError
from spark_cf.kernels.blend import ItemSequences
from spark_cf.model.blend import Blend
from spark_cf.model.confidence import estimate_reference_time
from spark_cf.ranking.blend_scorer import BlendScorer, extend_sequence, select_sequence_items
from spark_cf.ranking.filters import NO_INDICES, CsrIndices, locate_rows, pairs_to_csr
from spark_cf.ranking.seen_filter import (
    NO_TIMESTAMP,
    NO_TIMESTAMPS_ERROR,
    SeenFilter,
    estimate_seen_reference_time,
)

_TIMESTAMPS_PER_CHUNK = 2**18  # bounds the temporary memory for a reference time


class EventIndex(NamedTuple):
    """The latest event of each (user, item, event type), with one row for each user."""

    items: CsrIndices
    event_types: np.ndarray
    seconds: np.ndarray

    def select_items(self, user: int, seen_filter: SeenFilter, reference_time: float) -> np.ndarray:
        """Return the items of the events in row `user` that match `seen_filter`."""
        entries = self.items.get_row_slice(user)
        is_match = seen_filter.match_events(
            self.event_types[entries], self.seconds[entries], reference_time
        )
        return self.items.indices[entries][is_match]


@dataclass
class UserHistoryIndex:
    """The histories of some users, with one row for each user. Items are candidate indices.

    A batch job indexes one partition of users at a time, with only the attributes that its ranker
    reads. A server indexes all users once, with `history_builder.build_history_index`.

    Attributes:
        items: Each user's distinct items.
        latest_items: For the blend, each user's latest items.
        values: For fold-in, columns parallel to `items.indices`: the `weight`, in units of one
            plain interaction, if interactions have weights, and the `last` timestamp if confidence
            decays.
        last_seconds: For age limits, the timestamp of each entry of `items`, if there are any.
        events: For filters by event type, the events, if they have types.
    """

    items: CsrIndices
    latest_items: ItemSequences | None = None
    values: Columns = field(default_factory=dict)
    last_seconds: np.ndarray | None = None
    events: EventIndex | None = None

    @staticmethod
    def from_interactions(
        user_keys: np.ndarray, item_keys: np.ndarray, interactions: CooMatrix, blend: Blend | None
    ) -> UserHistoryIndex:
        """Index the items of `user_keys`, and with a `blend` their latest items too.

        The `interactions` are sorted, and may include other users.
        """
        items = pairs_to_csr(user_keys, item_keys, interactions)
        if blend is None:
            return UserHistoryIndex(items)
        latest = select_sequence_items(blend, user_keys, interactions)
        return UserHistoryIndex(items, BlendScorer.index_sequences(user_keys, item_keys, latest))

    @cached_property
    def decay_reference_time(self) -> float:
        """The time that confidence decay is relative to; 0 without decay."""
        if "last" not in self.values:
            return 0.0
        timestamps = self.values["last"]
        return estimate_reference_time(_split_into_chunks(timestamps), len(timestamps))

    @cached_property
    def _age_reference_time(self) -> float:
        seconds = self.last_seconds
        if seconds is None or seconds.min() == NO_TIMESTAMP:
            raise InputError(NO_TIMESTAMPS_ERROR)
        return estimate_seen_reference_time(_split_into_chunks(seconds), len(seconds))

    def get_reference_time(self, seen_filter: SeenFilter) -> float:
        """Return the time that the age limits of `seen_filter` are relative to."""
        return self._age_reference_time if seen_filter.has_age_limit else 0.0

    def get_entries(self, user: int | None) -> slice:
        """Return the slice of `items.indices` for row `user`; None is a user with no history."""
        return slice(0, 0) if user is None else self.items.get_row_slice(user)

    def get_latest_items(self, users: slice | np.ndarray) -> ItemSequences:
        """Return the latest items of the rows `users`, in the dtypes that the kernels take."""
        assert self.latest_items is not None
        indptr, items, newer_counts, tie_counts, repeat_counts = self.latest_items
        entries: slice | np.ndarray
        if isinstance(users, slice):
            indptr = indptr[users.start : users.stop + 1]
            entries = slice(indptr[0], indptr[-1])
            indptr = indptr - entries.start
        else:
            indptr, entries = locate_rows(indptr, users)
        return ItemSequences(
            indptr,
            items[entries].astype(np.uint32, copy=False),
            newer_counts[entries].astype(np.int32, copy=False),
            tie_counts[entries].astype(np.int32, copy=False),
            repeat_counts[entries] if len(repeat_counts) else repeat_counts,
        )

    def select_seen_items(self, user: int | None, exclude_seen: SeenFilter | bool) -> np.ndarray:
        """Return the items of row `user` that `exclude_seen` excludes."""
        entries = self.get_entries(user)
        if isinstance(exclude_seen, bool):
            return self.items.indices[entries] if exclude_seen else NO_INDICES
        reference_time = self.get_reference_time(exclude_seen)
        if exclude_seen.max_age_by_event_type:
            if user is None or self.events is None:
                return NO_INDICES
            return self.events.select_items(user, exclude_seen, reference_time)
        items = self.items.indices[entries]
        if self.last_seconds is None:
            return items
        return items[exclude_seen.match_interactions(self.last_seconds[entries], reference_time)]

    def select_positive_items(self, user: int | None) -> np.ndarray:
        """Return the items of row `user` whose weight is not negative."""
        entries = self.get_entries(user)
        items = self.items.indices[entries]
        return items[self.values["weight"][entries] >= 0] if "weight" in self.values else items

    def extend_user(
        self, user: int | None, new_items: np.ndarray, blend: Blend | None
    ) -> UserHistoryIndex:
        """Return an index of one row: row `user`, followed by `new_items`, oldest first.

        Each new item has the weight of one plain interaction, and the reference time.
        """
        items, values = self._merge_new_items(self.get_entries(user), new_items)
        latest_items = None
        if blend is not None:
            previous = None if user is None else self.get_latest_items(slice(user, user + 1))
            latest_items = extend_sequence(blend, previous, new_items)
        return UserHistoryIndex(CsrIndices.from_row(items), latest_items, values)

    def _merge_new_items(self, entries: slice, new_items: np.ndarray) -> tuple[np.ndarray, Columns]:
        """Return the distinct items among `entries` and `new_items`, and their `values`."""
        all_items = np.concatenate([self.items.indices[entries], new_items])
        if not self.values:
            return np.array(list(dict.fromkeys(all_items.tolist())), np.uint32), {}
        items, inverse = np.unique(all_items, return_inverse=True)
        values: Columns = {}
        if "weight" in self.values:
            weights = np.concatenate([self.values["weight"][entries], np.ones(len(new_items))])
            values["weight"] = np.bincount(inverse, weights).astype(np.float32)
        if "last" in self.values:
            old_count = len(all_items) - len(new_items)
            values["last"] = np.empty(len(items))
            values["last"][inverse[:old_count]] = self.values["last"][entries]
            values["last"][inverse[old_count:]] = self.decay_reference_time
        return items, values


def _split_into_chunks(timestamps: np.ndarray) -> LocalPartitioned[np.ndarray]:
    chunk_count = 1 + len(timestamps) // _TIMESTAMPS_PER_CHUNK
    return LocalPartitioned(np.array_split(timestamps, chunk_count))
