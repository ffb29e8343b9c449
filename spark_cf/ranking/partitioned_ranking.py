"""Ranking when the candidate table is partitioned, so that no task has all of it.

The lists are identical to those from the whole table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_cf.engine.backend import Backend
from spark_cf.engine.columns import Columns, concat_rows, select_columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable, RowRequests
from spark_cf.engine.partitioned import Partitioned
from spark_cf.kernels.hashing import find_key_indices
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors
from spark_cf.model.blend import NEIGHBOURS
from spark_cf.ranking.blend_ranker import SCAN_CANDIDATES
from spark_cf.ranking.blend_scorer import EXTRA_SCAN_CANDIDATES, BlendScorer, select_sequence_items
from spark_cf.ranking.category_limits import OVERFETCH_FACTOR, extend_lists, find_full_categories
from spark_cf.ranking.query_partition import MAX_BATCH_FLOATS, QueryPartition, rank_partition
from spark_cf.ranking.ranker import IS_ELIGIBLE, Ranker
from spark_cf.ranking.ranker_config import RankerConfig
from spark_cf.ranking.results import (
    CATEGORY_CODES,
    Recommendations,
    create_empty_top_k,
    sort_top_k,
)

RankedPartitions = Partitioned[Iterable[Recommendations]]
RankFunction = Callable[[Partitioned[QueryPartition], int], RankedPartitions]


def rank_by_factor_blocks(
    backend: Backend, rankers: Partitioned[Ranker], queries: Partitioned[QueryPartition], k: int
) -> RankedPartitions:
    """Rank each partition of `queries` with each block's ranker, and merge the lists."""

    def rank_block(partition: QueryPartition, ranker: Ranker) -> list[Recommendations]:
        return [Recommendations.concat(rank_partition(ranker, partition, k))]

    def merge_blocks(blocks: list[list[Recommendations]]) -> list[Recommendations]:
        return [Recommendations.merge([lists for (lists,) in blocks], k).compact()]

    return backend.reduce_cross_product(queries, rankers, rank_block, merge_blocks)


class _ScanResult(NamedTuple):
    """The best items of each query by the scan's linear score, which is −inf for padding."""

    item_keys: np.ndarray
    scores: np.ndarray


class _BlendTask(NamedTuple):
    queries: QueryPartition
    history_items: Columns  # the rows of the queries' latest items
    scan_result: _ScanResult | None  # None if the candidates come from an allow list


def rank_by_blend_blocks(
    config: RankerConfig,
    items: KeyedTable,
    short_allow_list: np.ndarray | None,
    queries: Partitioned[QueryPartition],
    k: int,
) -> RankedPartitions:
    """Rank by the blend over partitioned `items`. `short_allow_list` holds item keys.

    A task fetches the rows of its queries' latest items, scans each block of the table, and then
    fetches only the rows of its candidates.
    """
    blend = config.blend
    assert blend
    has_short_allow_list = short_allow_list is not None

    def get_history_keys(partition: QueryPartition) -> np.ndarray:
        assert partition.history is not None
        latest_items = select_sequence_items(blend, partition.rows["key"], partition.history)
        return latest_items.drop_empty_labels().column_labels["key"]

    def get_candidate_keys(task: _BlendTask) -> np.ndarray:
        history_keys = task.history_items["key"]
        if short_allow_list is not None:
            return np.union1d(history_keys, short_allow_list)
        if task.queries.allowed_pairs is not None:
            return np.union1d(history_keys, task.queries.allowed_pairs.column_labels["key"])
        assert task.scan_result is not None
        keys = [history_keys, task.scan_result.item_keys.ravel()]
        if blend.neighbour_count:
            keys.append(task.history_items[NEIGHBOURS].view(np.uint64).ravel())
        return np.unique(np.concatenate(keys))

    def rank_candidates(task: _BlendTask, chunks: list[Columns]) -> Iterable[Recommendations]:
        candidates = concat_rows(chunks)
        partition = task.queries
        if task.scan_result is not None:
            item_keys, scores = task.scan_result
            indices = find_key_indices(candidates["key"], item_keys.ravel()).reshape(scores.shape)
            indices = np.where(np.isfinite(scores), indices, -1).astype(np.int32)
            partition = replace(partition, rows=partition.rows | {SCAN_CANDIDATES: indices})
        ranker = config.create_ranker(candidates, task.history_items)
        batches = rank_partition(ranker, partition, k, blend, has_short_allow_list)
        return [lists.compact() for lists in batches]

    queries = queries.persist()
    history_chunks = items.fetch_rows(RowRequests(queries, get_history_keys, items.partitioner))
    history_items = queries.map(lambda _, chunks: concat_rows(chunks), history_chunks).persist()
    scan_results = _scan_blocks(config, items, queries, history_items, k, has_short_allow_list)
    tasks = queries.map(_BlendTask, history_items, scan_results).persist()
    scored_items = items.select("id", IS_ELIGIBLE, CATEGORY_CODES, *config.get_scoring_columns())
    candidate_requests = RowRequests(tasks, get_candidate_keys, items.partitioner)
    return tasks.map(rank_candidates, scored_items.fetch_rows(candidate_requests))


def _scan_blocks(
    config: RankerConfig,
    items: KeyedTable,
    queries: Partitioned[QueryPartition],
    history_items: Partitioned[Columns],
    k: int,
    has_short_allow_list: bool,
) -> Partitioned[_ScanResult | None]:
    """Scan every block of `items` for each partition of `queries` that has no allow list."""
    parameters = config.scoring_parameters
    scan_length = k + EXTRA_SCAN_CANDIDATES

    def encode_queries(
        partition: QueryPartition, item_rows: Columns
    ) -> tuple[QueryPartition, ScoringVectors] | None:
        if partition.allowed_pairs is not None or has_short_allow_list:
            return None
        assert partition.history is not None
        scorer = BlendScorer(parameters, item_rows)
        sequences = scorer.build_sequences(partition.rows["key"], partition.history)
        users = scorer.encode_users(partition.rows, sequences)
        return partition.select_exclusions(), users.scan_queries

    def prepare_block(rows: Columns) -> tuple[Columns, CandidateScanner]:
        scanner = BlendScorer(parameters, rows).scan_candidates.restrict_to(rows[IS_ELIGIBLE])
        return select_columns(rows, [CATEGORY_CODES]), scanner

    def scan_block(
        encoded: tuple[QueryPartition, ScoringVectors] | None,
        block: tuple[Columns, CandidateScanner],
    ) -> _ScanResult | None:
        if encoded is None:
            return None
        partition, query_vectors = encoded
        rows, scanner = block
        batch_indices = []
        batch_scores = []
        for batch, filters in partition.iterate_batches(rows, MAX_BATCH_FLOATS):
            row_slice = batch.history_rows
            vectors = ScoringVectors(
                query_vectors.vectors[row_slice], query_vectors.offsets[row_slice]
            )
            indices, scores = scanner.select_top_k(vectors, scan_length, *filters.excluded)
            batch_indices.append(indices)
            batch_scores.append(scores)
        return _ScanResult(rows["key"][np.concatenate(batch_indices)], np.concatenate(batch_scores))

    def merge_blocks(results: list) -> _ScanResult | None:
        if results[0] is None:
            return None
        item_keys = np.hstack([result.item_keys for result in results])
        scores = np.hstack([result.scores for result in results])
        return _ScanResult(*sort_top_k(item_keys, scores, scan_length))

    encoded_queries = queries.map(encode_queries, history_items)
    blocks = items.partitions.map(prepare_block)
    return items.partitioner.backend.reduce_cross_product(
        encoded_queries, blocks, scan_block, merge_blocks
    )


@dataclass(frozen=True)
class _RankingProgress:
    """A partition's lists between two rounds of `maxPer`."""

    lists: Recommendations
    pending_indices: np.ndarray  # of the lists that need another round
    pending_queries: QueryPartition


def rank_blocks_within_limits(
    rank: RankFunction, queries: Partitioned[QueryPartition], k: int, max_counts: np.ndarray
) -> RankedPartitions:
    """Apply `maxPer` to the lists of `rank`, with one distributed ranking for each round.

    A ranker over one block cannot apply the limits, since they depend on the merged list.
    """

    def extend_partition(
        partition: QueryPartition,
        batches: Iterable[Recommendations],
        previous: _RankingProgress | None = None,
    ) -> _RankingProgress:
        if previous:
            pending_indices = previous.pending_indices
            top_indices = previous.lists.top_indices.copy()
            scores = previous.lists.scores.copy()
            candidate_chunks = [previous.lists.candidates]
        else:
            pending_indices = np.arange(len(partition.rows["key"]))
            top_indices, scores = create_empty_top_k(len(pending_indices), k)
            candidate_chunks = []

        needs_more = np.zeros(len(pending_indices), bool)
        start = 0
        for batch in map(Recommendations.compact, batches):
            batch_slice = slice(start, start + len(batch.scores))
            start = batch_slice.stop
            list_indices = pending_indices[batch_slice]
            offset = sum(len(chunk["key"]) for chunk in candidate_chunks)
            candidate_chunks.append(batch.candidates)
            (top_indices[list_indices], scores[list_indices]), needs_more[batch_slice] = (
                extend_lists(
                    (top_indices[list_indices], scores[list_indices]),
                    (np.where(batch.top_indices < 0, -1, batch.top_indices + offset), batch.scores),
                    np.concatenate([chunk[CATEGORY_CODES] for chunk in candidate_chunks]),
                    max_counts,
                )
            )

        candidates = concat_rows(candidate_chunks)
        if previous:
            lists = replace(
                previous.lists, candidates=candidates, top_indices=top_indices, scores=scores
            )
            partition = previous.pending_queries
        else:
            lists = Recommendations.from_top_k(partition.rows, candidates, (top_indices, scores))
        pending_queries = partition.take_queries(np.flatnonzero(needs_more))
        return _RankingProgress(lists.compact(), pending_indices[needs_more], pending_queries)

    def build_next_queries(state: _RankingProgress) -> QueryPartition:
        candidates = state.lists.candidates
        top_indices = state.lists.top_indices[state.pending_indices]
        query_indices, ranks = np.nonzero(top_indices >= 0)
        # The column labels are only looked up, so they need not be in key order.
        recommended = CooMatrix(
            select_columns(state.pending_queries.rows, ()),
            select_columns(candidates, ()),
            query_indices,
            top_indices[query_indices, ranks],
            {},
        )
        full_categories = find_full_categories(top_indices, candidates[CATEGORY_CODES], max_counts)
        partition = state.pending_queries.exclude_pairs(recommended)
        return replace(partition, full_categories=full_categories)

    fetch_count = OVERFETCH_FACTOR * k
    queries = queries.persist()
    states = queries.map(extend_partition, rank(queries, fetch_count)).persist()
    while any(states.map(lambda state: len(state.pending_indices)).collect()):
        queries = states.map(build_next_queries)
        states = queries.map(extend_partition, rank(queries, fetch_count), states).persist()
    return states.map(lambda state: [state.lists.sort_by_score(k)])
