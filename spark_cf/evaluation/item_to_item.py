"""The item-to-item baseline: nearest neighbours by shrunk cosine similarity of co-occurrences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from spark_cf.engine.columns import (
    Columns,
    lookup_rows,
    search_keys,
    select_columns,
    sum_by_key,
    take_rows,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.engine.partitioned import Partitioned
from spark_cf.evaluation.baselines import get_timestamps, is_positive_feedback
from spark_cf.events.event_log import EventLog
from spark_cf.kernels.hashing import draw_uniform

_HISTORY_LENGTH = 100  # of each user; the cost of counting co-occurrences is quadratic in it
_NEIGHBOUR_COUNT = 100
_BYTES_PER_NEIGHBOUR = 12  # a uint64 key and a float32 similarity
_SHRINKAGE = 10
_MAX_USERS_PER_ITEM = 5_000  # a more popular item's users are sampled, to this many on average
_MAX_CHUNK_ENTRIES = 4_000_000  # of a sparse product that is in memory at once
_MAX_EXPECTED_ROW_ENTRIES = _HISTORY_LENGTH * _MAX_USERS_PER_ITEM // 10  # histories overlap

_RECENCY_WEIGHT = "say"  # 1/k for a user's kth latest item
_SAMPLE_WEIGHT = "source"  # 1 / sampling probability, or 0 if another partition owns the item
_IS_EXCLUDED = "barred"


@dataclass(frozen=True)
class ItemToItemModel:
    """Scores item j by its similarity to the user's latest items i_1, i_2, ... (the seed items):

        score(u, j) = Σ_k sim(i_k, j) / k;    sim(i, j) = n_ij / (√(n_i n_j) + _SHRINKAGE)

    where n counts users. Without timestamps, the seed items are a sample and have equal weights.
    """

    event_log: EventLog
    neighbour_table: KeyedTable  # each item's `neighbours`, as keys, and their `similarities`

    @staticmethod
    def from_event_log(event_log: EventLog) -> ItemToItemModel:
        """Compute each item's neighbours, in the item partition that owns the item."""
        partitioner = event_log.plan.items
        range_bounds = partitioner.range_bounds
        histories = event_log.interactions.map(
            lambda interactions: _select_latest_items(interactions).drop_empty_labels()
        )
        user_counts = partitioner.shuffle_to_table(histories.map(_count_item_users), sum_by_key)
        shuffle_records = histories.map(
            lambda partition, counts: _route_histories(partition, counts, range_bounds),
            user_counts.fetch_item_rows(histories),
        )
        neighbours = shuffle_records.shuffle(iter, _compute_neighbours, partitioner.partition_count)

        table_bytes = _BYTES_PER_NEIGHBOUR * _NEIGHBOUR_COUNT * event_log.statistics.size.items
        can_broadcast = table_bytes <= partitioner.backend.get_resources().broadcast_bytes
        partitioner = replace(partitioner, on_driver=partitioner.on_driver and can_broadcast)
        return ItemToItemModel(event_log, partitioner.create_table(neighbours))

    def score_top_items(
        self, queries: Partitioned[CooMatrix], k: int, excluded_pairs: Partitioned[CooMatrix] | None
    ) -> Partitioned[CooMatrix]:
        """Return up to `k` items for each user in `queries`, with the value `score`."""
        backend = self.event_log.plan.backend
        interactions = backend.colocate_with(self.event_log.interactions, queries)
        histories = queries.map(_select_histories, interactions)
        if excluded_pairs:
            histories = histories.map(
                _mark_excluded, backend.colocate_with(excluded_pairs, queries)
            )
        histories = histories.persist()
        return histories.map(
            lambda partition, neighbours: _score_partition(partition, neighbours, k),
            self.neighbour_table.fetch_item_rows(histories),
        )

    def find_seed_items(self, lists: CooMatrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the key of the seed item that adds most to each entry's score, and if any does.

        This compares every entry with every seed item on the driver, so `lists` must be small.
        """
        partitions = self.event_log.interactions.map(
            lambda pairs: _select_latest_items(_select_histories(lists, pairs)).drop_empty_labels()
        )
        seeds = CooMatrix.concat(partitions.collect())
        item_rows = self.neighbour_table.lookup_rows(seeds.column_labels["key"])
        seed_rows = take_rows(item_rows, seeds.column_indices)
        entry_items = lists.column_labels["key"][lists.column_indices]
        entry_users = lists.row_labels["key"][lists.row_indices]

        is_neighbour = seed_rows["neighbours"] == entry_items[:, None, None]
        is_same_user = seeds.row_labels["key"][seeds.row_indices] == entry_users[:, None]
        similarities = (is_neighbour * seed_rows["similarities"]).sum(2)
        contributions = similarities * is_same_user * seeds.values[_RECENCY_WEIGHT]
        # Index 0 is a sentinel, which wins if no seed item contributes.
        seed_indices = np.c_[np.zeros(len(lists)), contributions].argmax(1)
        return np.r_[np.zeros(1, np.uint64), seed_rows["key"]][seed_indices], seed_indices > 0


def _select_latest_items(interactions: CooMatrix) -> CooMatrix:
    """Return each user's latest items with their `_RECENCY_WEIGHT`, which is equal for ties."""
    interactions = interactions.filter(is_positive_feedback(interactions))
    ages = -get_timestamps(interactions)
    tie_breakers = draw_uniform(interactions.compute_cell_keys(), 2)
    order = np.lexsort((tie_breakers, ages, interactions.row_indices))
    interactions = interactions.drop_ids().take(order)
    ages = ages[order]
    ranks = np.arange(len(interactions)) - interactions.compute_indptr()[interactions.row_indices]
    starts_tie_group = (ranks == 0) | (ages != np.roll(ages, 1))
    newer_counts = ranks[starts_tie_group][np.cumsum(starts_tie_group) - 1]
    weighted_items = replace(interactions, values={_RECENCY_WEIGHT: 1 / (1 + newer_counts)})
    return weighted_items.filter(ranks < _HISTORY_LENGTH)


def _count_item_users(histories: CooMatrix) -> Columns:
    item_keys = histories.column_labels["key"]
    user_counts = np.bincount(histories.column_indices, minlength=len(item_keys))
    return {"key": item_keys, "users": user_counts}


def _route_histories(
    histories: CooMatrix, user_counts: list[Columns], range_bounds: np.ndarray
) -> Iterator[tuple[int, CooMatrix]]:
    """Yield for each item partition the histories of the sampled users of its items."""
    items = lookup_rows(user_counts, histories.column_labels["key"])
    histories = replace(histories, column_labels=items)
    probabilities = np.minimum(1, _MAX_USERS_PER_ITEM / items["users"][histories.column_indices])
    is_sampled = draw_uniform(histories.compute_cell_keys(), 1) < probabilities
    sample_weights = is_sampled / probabilities
    owners = np.searchsorted(range_bounds, items["key"], "right").take(histories.column_indices)
    user_count = len(histories.row_labels["key"])
    for partition_index in range(len(range_bounds) + 1):
        weights = sample_weights * (owners == partition_index)
        is_user_needed = np.bincount(histories.row_indices, weights, user_count) > 0
        record = replace(histories, values={_SAMPLE_WEIGHT: weights.astype(np.float32)})
        record = record.filter(is_user_needed[histories.row_indices])
        yield partition_index, record.drop_empty_labels()


def _compute_neighbours(chunks: list[CooMatrix]) -> Columns:
    """Return the neighbour table's rows for the items that have a positive `_SAMPLE_WEIGHT`."""
    histories = CooMatrix.concat(chunks)
    sample_weights = histories.values[_SAMPLE_WEIGHT]
    source_items = np.unique(histories.column_indices[sample_weights > 0])
    item_users = _to_csr(histories, sample_weights).T.tocsr()[source_items]
    item_users.eliminate_zeros()
    user_items = _to_csr(histories, np.ones(len(histories)))
    norms = np.sqrt(histories.column_labels["users"])

    def compute_similarities(row_slice: slice) -> sparse.csr_array:
        cooccurrences = item_users[row_slice] @ user_items
        sources = np.repeat(source_items[row_slice], np.diff(cooccurrences.indptr))
        destinations = cooccurrences.indices
        denominators = norms[sources] * norms[destinations] + _SHRINKAGE
        cooccurrences.data *= (sources != destinations) / denominators
        return cooccurrences

    shape = (len(source_items), len(norms))
    indices, similarities = _select_row_top_k(compute_similarities, shape, _NEIGHBOUR_COUNT)
    keys = histories.column_labels["key"]
    return {"key": keys[source_items], "neighbours": keys[indices], "similarities": similarities}


def _select_histories(queries: CooMatrix, interactions: CooMatrix) -> CooMatrix:
    _, is_queried = search_keys(queries.row_labels["key"], interactions.row_labels["key"])
    return interactions.take(interactions.find_row_entries(is_queried)).drop_empty_labels()


def _mark_excluded(histories: CooMatrix, excluded_pairs: CooMatrix) -> CooMatrix:
    is_excluded = histories.isin(excluded_pairs).astype(float)
    return replace(histories, values=histories.values | {_IS_EXCLUDED: is_excluded})


def _score_partition(histories: CooMatrix, neighbour_chunks: list[Columns], k: int) -> CooMatrix:
    items = lookup_rows(neighbour_chunks, histories.column_labels["key"])
    candidate_keys = np.union1d(items["neighbours"], items["key"])
    sources, neighbour_ranks = np.nonzero(items["similarities"])
    destinations = np.searchsorted(candidate_keys, items["neighbours"][sources, neighbour_ranks])
    similarities = sparse.csr_array(
        (items["similarities"][sources, neighbour_ranks], (sources, destinations)),
        (len(items["key"]), len(candidate_keys)),
    )
    seeds = _select_latest_items(histories)
    seed_weights = _to_csr(seeds, seeds.values[_RECENCY_WEIGHT])

    candidates = {"key": candidate_keys}
    item_indices, _ = search_keys(candidate_keys, items["key"])
    candidate_indices = item_indices[histories.column_indices]
    exclusion_mask = _to_csr(
        replace(histories, column_labels=candidates, column_indices=candidate_indices),
        histories.values.get(_IS_EXCLUDED, np.zeros(len(histories))),
    )

    def compute_scores(row_slice: slice) -> sparse.csr_array:
        scores = seed_weights[row_slice] @ similarities
        return scores - scores * exclusion_mask[row_slice]

    top_indices, top_scores = _select_row_top_k(compute_scores, exclusion_mask.shape, k)
    user_indices, ranks = np.nonzero(top_scores)
    users = select_columns(histories.row_labels, ())
    values = {"score": top_scores[user_indices, ranks].astype(float)}
    return CooMatrix(users, candidates, user_indices, top_indices[user_indices, ranks], values)


def _to_csr(matrix: CooMatrix, values: np.ndarray) -> sparse.csr_array:
    shape = (len(matrix.row_labels["key"]), len(matrix.column_labels["key"]))
    return sparse.csr_array((values, (matrix.row_indices, matrix.column_indices)), shape)


def _select_row_top_k(
    compute_rows: Callable[[slice], sparse.csr_array], shape: tuple[int, int], k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column indices and values of each row's `k` largest entries, padded with zeros.

    The matrix of this `shape` is never in memory whole: `compute_rows` returns a slice of its rows.
    """
    row_count, column_count = shape
    top_indices = np.zeros((row_count, k), np.intp)
    top_values = np.zeros((row_count, k), np.float32)
    chunk_rows = _MAX_CHUNK_ENTRIES // max(1, min(column_count, _MAX_EXPECTED_ROW_ENTRIES))
    for first_row in range(0, row_count, chunk_rows):
        chunk = compute_rows(slice(first_row, first_row + chunk_rows))
        for row_index, (start, stop) in enumerate(pairwise(chunk.indptr), first_row):
            values = chunk.data[start:stop].astype(np.float32)
            column_indices = chunk.indices[start:stop]
            threshold = np.partition(values, -k)[-k] if len(values) > k else 0
            indices = np.flatnonzero(values >= threshold)
            indices = indices[np.lexsort((column_indices[indices], -values[indices]))[:k]]
            top_indices[row_index, : len(indices)] = column_indices[indices]
            top_values[row_index, : len(indices)] = values[indices]
    return top_indices, top_values
