"""Item-to-item similarities: which items an item's users also have, had next, and had just before.

Each user partition sends each item partition the latest items of the users who have one of its
items. That is smaller than partial sums over item pairs would be. Each row is then summed in one
task in the order of the user keys, so the result does not depend on the partitioning.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    lookup_rows,
    overwrite_rows,
    search_keys,
    select_columns,
    sum_by_key,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.kernels.hashing import draw_uniform, salt_keys
from spark_cf.kernels.sequences import find_latest_entries, find_nearest_neighbours
from spark_cf.model.blend import NEIGHBOURS, PENDING_SIMILARITY_CHANGES, SIMILARITIES, Blend
from spark_cf.ranking.features.base import Feature, FeatureContext, Prior
from spark_cf.ranking.features.event_times import get_last_event_times
from spark_cf.ranking.features.trend import select_positive_interactions

# The keys of the values that `select_latest_items` adds; `find_latest_entries` defines them.
NEWER_COUNTS = "newer"
TIE_COUNTS = "ties"
_NEEDS_REFRESH = "due"
_IS_SOURCE = "source"

_HISTORY_LENGTHS = np.array([8, 16, 32, 64, 128, 256])  # the choices for `Blend.history_length`
# The budget of item pairs is the larger of a constant and a multiple of the interaction count.
_MIN_ITEM_PAIR_BUDGET = 1e8
_ITEM_PAIRS_PER_INTERACTION = 8
_MAX_USERS_PER_ITEM = 2_000  # a more popular item's row is computed from a sample of this size
_INVALIDATED_LATEST_ITEMS = 3  # of a changed user, whose similarities count as changed too
_MAX_FINITE_CHANGES = 1e18

# The similarity from item i to item j is divided by (count_i + s)^a × (count_j + s)^b. These are s,
# and then a and b by similarity type.
_PSEUDO_COUNT = 4.0
_COUNT_EXPONENTS = np.array([[1.0, 0.25, 0.25], [0.5, 0.5, 0.5]])
_TYPE_WEIGHTS = np.array([40.0, 1.0, 0.5])  # in the sum by which neighbours are selected

_UNTIMED_ORDER_SALT = 12
_TIE_OFFSET_SALT = 13
_USER_SAMPLE_SALT = 14


class SimilarityFeature(Feature):
    """The logarithm of the summed similarities of one type from the user's latest items."""

    @property
    def columns(self) -> tuple[str, ...]:
        return (NEIGHBOURS, SIMILARITIES, PENDING_SIMILARITY_CHANGES)

    def fit(self, context: FeatureContext, items: KeyedTable) -> KeyedTable:
        if not context.blend.neighbour_count:
            return items
        return _refresh_similarities(context, items, min_change_fraction=0.0)

    def update(
        self, context: FeatureContext, items: KeyedTable, changes: Partitioned[CooMatrix]
    ) -> KeyedTable:
        """Recompute the rows whose pending changes have reached `itemGrowth` of their users."""
        return _apply_changes(context, items, changes, is_removal=False)

    def erase(
        self, context: FeatureContext, items: KeyedTable, changes: Partitioned[CooMatrix]
    ) -> KeyedTable:
        """Recompute the row of every item of the changed users."""
        return _apply_changes(context, items, changes, is_removal=True)


FEATURES = (
    SimilarityFeature(
        "together", Prior(0.5, 0.25, activity_std=0.07, popularity_std=0.07, untimed_mean=1.2)
    ),
    SimilarityFeature(
        "next", Prior(0.5, 0.25, activity_std=0.07, popularity_std=0.07), requires_timestamps=True
    ),
    SimilarityFeature(
        "previous",
        Prior(0.1, 0.15, activity_std=0.07, popularity_std=0.07),
        requires_timestamps=True,
    ),
)


def select_history_length(users: KeyedTable, interaction_count: int) -> int:
    """Return the greatest history length whose number of item pairs is within the budget."""

    def count_item_pairs(user_rows: Columns) -> tuple[np.ndarray]:
        item_counts = user_rows["positive"]
        counts = [np.square(np.minimum(item_counts, length)).sum() for length in _HISTORY_LENGTHS]
        return (np.array(counts),)

    (item_pair_counts,) = users.sum(count_item_pairs)
    budget = max(_MIN_ITEM_PAIR_BUDGET, _ITEM_PAIRS_PER_INTERACTION * interaction_count)
    return int(_HISTORY_LENGTHS[item_pair_counts <= budget].max(initial=_HISTORY_LENGTHS[0]))


def select_sequence_values(interactions: CooMatrix) -> Columns:
    """Return the value columns of `interactions` that a user's item sequence depends on."""
    values = interactions.values
    return {name: values[name] for name in ("last", "weight", "events") if name in values}


def select_latest_items(
    interactions: CooMatrix, max_count: int, has_timestamps: bool, **extra_values: np.ndarray
) -> CooMatrix:
    """Select each user's `max_count` latest positive items, newest first.

    Without timestamps it selects a deterministic sample. The result's values are `extra_values`,
    NEWER_COUNTS and TIE_COUNTS.
    """
    positives = select_positive_interactions(
        replace(interactions, values=interactions.values | extra_values)
    )
    if has_timestamps:
        times = get_last_event_times(positives)
    else:
        times = draw_uniform(positives.compute_cell_keys(), _UNTIMED_ORDER_SALT)
    tie_offsets = salt_keys(positives.row_labels["key"], _TIE_OFFSET_SALT) >> np.uint64(32)
    entry_indices, newer_counts, tie_counts = find_latest_entries(
        positives.compute_indptr(), times, tie_offsets, max_count
    )
    kept_values = {name: positives.values[name] for name in extra_values}
    latest_items = positives.drop_ids(**kept_values).take(entry_indices)
    order_values = {NEWER_COUNTS: newer_counts, TIE_COUNTS: tie_counts}
    return replace(latest_items, values=latest_items.values | order_values)


def _apply_changes(
    context: FeatureContext, items: KeyedTable, changes: Partitioned[CooMatrix], is_removal: bool
) -> KeyedTable:
    """Add `changes` to the items' pending changes, and recompute the rows that have enough."""
    if not context.blend.neighbour_count:
        return items
    event_log = context.event_log
    interactions = event_log.plan.backend.colocate_with(event_log.interactions, changes)
    count_changes = partial(
        _count_item_changes, has_timestamps=context.blend.has_timestamps, is_removal=is_removal
    )
    change_counts = items.partitioner.shuffle_to_table(
        interactions.map(count_changes, changes), sum_by_key, align_with=items
    )

    def add_pending_changes(item_rows: Columns, count_rows: Columns) -> Columns:
        pending_changes = item_rows[PENDING_SIMILARITY_CHANGES] + count_rows["changed"]
        return item_rows | {PENDING_SIMILARITY_CHANGES: pending_changes}

    items = items.map(add_pending_changes, change_counts)
    return _refresh_similarities(context, items, context.settings.itemGrowth)


def _count_item_changes(
    interactions: CooMatrix, changes: CooMatrix, has_timestamps: bool, is_removal: bool
) -> Columns:
    """Count each changed pair against its item, and against its user's latest items.

    No row may keep the effect of a removal, so then all the user's items get an infinite count.
    """
    _, is_changed_user = search_keys(changes.row_labels["key"], interactions.row_labels["key"])
    user_items = interactions.drop_ids(**select_sequence_values(interactions)).take(
        interactions.find_row_entries(is_changed_user)
    )
    if not is_removal:
        user_items = select_latest_items(user_items, _INVALIDATED_LATEST_ITEMS, has_timestamps)
    affected_pairs = CooMatrix.concat(
        [changes.drop_ids(), user_items.drop_ids().drop_empty_labels()]
    )
    item_count = len(affected_pairs.column_labels["key"])
    counts = np.bincount(affected_pairs.column_indices, minlength=item_count).astype(np.float32)
    if is_removal:
        counts = np.where(counts > 0, np.inf, counts)
    return affected_pairs.column_labels | {"changed": counts}


def _refresh_similarities(
    context: FeatureContext, items: KeyedTable, min_change_fraction: float
) -> KeyedTable:
    """Recompute the rows whose pending changes are `min_change_fraction` of their previous users.

    If `items` has no similarities yet, all rows are computed.
    """
    blend = context.blend
    interactions = context.event_log.interactions
    range_bounds = items.partitioner.range_bounds

    def flag_stale_rows(item_rows: Columns) -> Columns:
        user_counts = item_rows["popularity"]
        changes = item_rows.get(PENDING_SIMILARITY_CHANGES, np.full(len(user_counts), np.inf))
        previous_user_counts = user_counts - changes.clip(0, _MAX_FINITE_CHANGES)
        needs_refresh = (changes > 0) & (changes >= min_change_fraction * previous_user_counts)
        return {_NEEDS_REFRESH: needs_refresh, "popularity": user_counts}

    def attach_flags(partition: CooMatrix, chunks: list[Columns]) -> tuple[CooMatrix, Columns]:
        return partition, lookup_rows(chunks, partition.column_labels["key"])

    def merge_rows(item_rows: Columns, flag_rows: Columns, computed_rows: Columns) -> Columns:
        stale_keys = item_rows["key"][flag_rows[_NEEDS_REFRESH]]
        new_rows = lookup_rows([computed_rows], stale_keys)
        new_rows = new_rows | {PENDING_SIMILARITY_CHANGES: np.zeros(len(stale_keys), np.float32)}
        if PENDING_SIMILARITY_CHANGES in item_rows:
            return overwrite_rows(item_rows, new_rows)
        return item_rows | new_rows

    flags = items.map(flag_stale_rows)
    similarity_rows = interactions.map(attach_flags, flags.fetch_item_rows(interactions)).shuffle(
        lambda task: _route_sequences(blend, task[0], task[1], range_bounds),
        partial(_compute_similarity_rows, blend),
        items.partitioner.partition_count,
    )
    if items.broadcast:  # collecting the new rows is cheaper than sending the table to them
        similarity_rows = LocalPartitioned(similarity_rows.collect())
    partitions = items.partitions.map(merge_rows, flags.partitions, similarity_rows)
    return items.partitioner.create_table(partitions)


def _route_sequences(
    blend: Blend, interactions: CooMatrix, flag_rows: Columns, range_bounds: np.ndarray
) -> Iterator[tuple[int, CooMatrix]]:
    """Yield each item partition's index, and the sequences that contain one of its stale items.

    `flag_rows` has the popularity and the _NEEDS_REFRESH flag of each item of `interactions`.
    """
    user_counts = flag_rows["popularity"]
    needs_refresh = flag_rows[_NEEDS_REFRESH]
    if not needs_refresh.all():
        interactions = _select_users_with_entry(
            interactions.drop_ids(**select_sequence_values(interactions)),
            needs_refresh.take(interactions.column_indices),
        )
    sequences = select_latest_items(interactions, blend.history_length, blend.has_timestamps)
    item_indices = sequences.column_indices

    is_source = needs_refresh.take(item_indices)
    popular_entries = np.flatnonzero((user_counts > _MAX_USERS_PER_ITEM).take(item_indices))
    draws = draw_uniform(sequences.compute_cell_keys(popular_entries), _USER_SAMPLE_SALT)
    popular_counts = user_counts.take(item_indices[popular_entries])
    is_source[popular_entries] &= draws * popular_counts < _MAX_USERS_PER_ITEM

    item_partitions = np.searchsorted(range_bounds, flag_rows["key"], "right").astype(np.uint16)
    entry_partitions = item_partitions.take(item_indices)
    sequences = replace(sequences, column_labels=select_columns(flag_rows, ["popularity"]))
    for partition_index in range(len(range_bounds) + 1):
        is_partition_source = is_source & (entry_partitions == partition_index)
        flagged = replace(sequences, values=sequences.values | {_IS_SOURCE: is_partition_source})
        selected = _select_users_with_entry(flagged, is_partition_source)
        yield partition_index, selected.drop_empty_labels()


def _select_users_with_entry(interactions: CooMatrix, entry_mask: np.ndarray) -> CooMatrix:
    """Return all entries of the users who have an entry in `entry_mask`."""
    user_mask = np.zeros(len(interactions.row_labels["key"]), bool)
    user_mask[interactions.row_indices[entry_mask]] = True
    return interactions.take(interactions.find_row_entries(user_mask))


def _compute_similarity_rows(blend: Blend, chunks: list[CooMatrix]) -> Columns:
    """Compute the rows of the source items in `chunks`. Zero similarities pad a short row."""
    sequences = CooMatrix.concat(chunks)
    type_count = blend.similarity_type_count
    item_keys = sequences.column_labels["key"]
    user_counts = sequences.column_labels["popularity"]
    exponents = -_COUNT_EXPONENTS[:, None, :type_count]
    normalisers = (user_counts[None, :, None] + _PSEUDO_COUNT) ** exponents
    normalisers[0] *= np.maximum(1, user_counts / _MAX_USERS_PER_ITEM)[:, None]  # undoes sampling
    source_items, neighbours, similarities = find_nearest_neighbours(
        (
            sequences.compute_indptr(),
            sequences.row_indices,
            sequences.column_indices,
            sequences.values[NEWER_COUNTS],
            sequences.values[TIE_COUNTS],
        ),
        sequences.values[_IS_SOURCE],
        normalisers,
        _TYPE_WEIGHTS[:type_count],
        blend.neighbour_count,
    )
    return {
        "key": item_keys[source_items],
        NEIGHBOURS: np.where(neighbours < 0, 0, item_keys.view(np.int64)[neighbours]),
        SIMILARITIES: similarities.reshape(len(source_items), type_count * blend.neighbour_count),
    }
