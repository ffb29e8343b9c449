"""A batch job's top-k lists: items for users or baskets, users for items, and similar rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns, concat_rows, filter_rows, search_keys
from spark_cf.engine.keyed_table import EntityType, KeyedTable
from spark_cf.engine.partitioned import Broadcast, LocalPartitioned, Partitioned
from spark_cf.model.blend import Blend
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import Model
from spark_cf.ranking import approximate
from spark_cf.ranking.category_limits import CategoryEncoder
from spark_cf.ranking.filters import MAX_SHORT_ALLOW_LIST
from spark_cf.ranking.inference_items import add_catalogue_items
from spark_cf.ranking.partitioned_ranking import (
    RankedPartitions,
    RankFunction,
    rank_blocks_within_limits,
    rank_by_blend_blocks,
    rank_by_factor_blocks,
)
from spark_cf.ranking.query_builder import build_query_partitions, filter_items
from spark_cf.ranking.query_partition import QueryPartition, rank_partition
from spark_cf.ranking.ranker import IS_ELIGIBLE, Ranker
from spark_cf.ranking.ranker_config import RankerConfig, is_single_item
from spark_cf.ranking.request import RankingRequest
from spark_cf.ranking.results import CATEGORY_CODES, Recommendations

Result = TypeVar("Result")

_MAX_COLLECTED_ENTRIES = 200_000  # results up to this size are collected to the driver at once
_BYTES_PER_FLOAT = 4


@dataclass(frozen=True)
class RecommendationTables:
    """A request's lists as Arrow tables, whose two columns correspond to those of `schema`."""

    tables: Partitioned[Iterable[pa.Table]]
    schema: pa.Schema
    max_entry_count: int
    query_count: int  # of requested queries, including cold ones that get no list


def build_recommendation_tables(model: Model, request: RankingRequest) -> RecommendationTables:
    """Rank `request`, and return one table row for each query."""
    query_count = _count_queries(model, request)
    max_entry_count = query_count * request.k
    is_small = max_entry_count <= _MAX_COLLECTED_ENTRIES
    config = _create_ranker_config(model, request, query_count)
    candidate_column = request.output_columns[1]

    def to_table(lists: Recommendations) -> pa.Table:
        is_entry = np.isfinite(lists.scores)
        candidate_ids = lists.candidates["id"].take(lists.top_indices[is_entry])
        scores = np.float32(config.convert_scores(lists.scores, lists.is_known)[is_entry])
        entries = pa.StructArray.from_arrays([candidate_ids, scores], [candidate_column, "rating"])
        offsets = np.r_[0, np.cumsum(is_entry.sum(1))].astype(np.int32)
        return pa.table(
            {"query": lists.query_ids, "lists": pa.ListArray.from_arrays(offsets, entries)}
        )

    def to_tables(batches: Iterable[Recommendations]) -> Iterable[pa.Table]:
        # A large result on the workers is produced one batch at a time, as Spark consumes it.
        tables = map(to_table, batches)
        return list(tables) if is_small or isinstance(batches, list) else tables

    tables = map_recommendations(model, request, to_tables)
    if is_small:
        tables = model.plan.backend.persist_at(tables, on_driver=True)
    return RecommendationTables(tables, _build_schema(model, request), max_entry_count, query_count)


def _build_schema(model: Model, request: RankingRequest) -> pa.Schema:
    query_column, candidate_column = request.output_columns
    query_type = request.basket_type if request.baskets else model.get_id_type(request.query_entity)
    if request.subset and request.serves_cold_queries:
        query_type = ids.widen_id_type(request.subset, query_type)
    candidate_type = ids.ARROW_ID_TYPES[model.get_id_type(request.candidate_entity)]
    entry_type = pa.struct([(candidate_column, candidate_type), ("rating", pa.float32())])
    return pa.schema(
        [(query_column, ids.ARROW_ID_TYPES[query_type]), ("recommendations", pa.list_(entry_type))]
    )


def map_recommendations(
    model: Model, request: RankingRequest, function: Callable[[Iterable[Recommendations]], Result]
) -> Partitioned[Result]:
    """Rank `request`, and apply `function` to the batches of each partition of its queries."""
    catalogue = model.catalogue
    model = add_catalogue_items(model)
    query_count = _count_queries(model, request)
    config = _create_ranker_config(model, request, query_count)
    queries = build_query_partitions(model, request)
    candidates = model.tables[request.candidate_entity]

    max_counts = None
    if request.max_per:
        assert catalogue
        encoder = CategoryEncoder.from_catalogue(catalogue.partitions, request.max_per)
        candidates = _add_category_codes(candidates, catalogue, encoder)
        max_counts = encoder.encode_limits(request.max_per)
    if candidates.broadcast:
        broadcast_bytes = 0
        if config.blend:
            floats_per_item = Blend.estimate_floats_per_item(model.size.items, model.size.ratings)
            broadcast_bytes = _BYTES_PER_FLOAT * floats_per_item * model.size.items
        score_count = query_count * model.get_row_count(request.candidate_entity)
        result_count = query_count * request.k
        queries = model.plan.place_queries(queries, score_count, result_count, broadcast_bytes)

    rank = partial(_rank_by_blend if config.blend else _rank_by_factors, request, candidates)
    if not (config.blend and request.has_baskets):
        return rank(config, queries, max_counts).map(function)

    # Single-item baskets have other blend weights, so they are ranked separately.
    queries = queries.persist()
    single_item_baskets = queries.map(
        lambda partition: partition.take_queries(np.flatnonzero(is_single_item(partition.rows)))
    )
    other_baskets = queries.map(
        lambda partition: partition.take_queries(np.flatnonzero(~is_single_item(partition.rows)))
    )
    return rank(config.adapt_for_single_item(), single_item_baskets, max_counts).map(
        lambda single_item_lists, other_lists: function([*single_item_lists, *other_lists]),
        rank(config, other_baskets, max_counts),
    )


def _add_category_codes(
    items: KeyedTable, catalogue: KeyedTable, encoder: CategoryEncoder
) -> KeyedTable:
    def add_codes(rows: Columns, catalogue_rows: Columns) -> Columns:
        return rows | {CATEGORY_CODES: encoder.encode_items(rows["key"], catalogue_rows)}

    return items.partitioner.create_table(items.partitions.map(add_codes, catalogue.partitions))


def _rank_by_factors(
    request: RankingRequest,
    candidates: KeyedTable,
    config: RankerConfig,
    queries: Partitioned[QueryPartition],
    max_counts: np.ndarray | None,
) -> RankedPartitions:
    """Rank over the eligible `candidates` alone, which shortens the scan."""
    k = request.k
    backend = candidates.partitioner.backend
    eligible = _select_eligible(request, candidates, config)
    if not candidates.broadcast:
        rankers = eligible.map(config.create_ranker).persist()
        return _rank_blocks(
            partial(rank_by_factor_blocks, backend, rankers), queries, k, max_counts
        )

    def rank_queries(partition: QueryPartition, ranker: Ranker) -> Iterable[Recommendations]:
        return rank_partition(ranker, partition, k, max_counts=max_counts)

    rows = concat_rows(backend.persist_at(eligible, on_driver=True).collect())
    return _map_queries(rank_queries, queries, Broadcast(config.create_ranker(rows)))


def _rank_by_blend(
    request: RankingRequest,
    items: KeyedTable,
    config: RankerConfig,
    queries: Partitioned[QueryPartition],
    max_counts: np.ndarray | None,
) -> RankedPartitions:
    """Rank over all `items`: ineligible ones in a user's history still contribute to scores."""

    def mark_eligible(rows: Columns, eligible: Columns) -> Columns:
        _, is_eligible = search_keys(eligible["key"], rows["key"])
        return rows | {IS_ELIGIBLE: is_eligible}

    k = request.k
    marked_rows = items.partitions.map(mark_eligible, _select_eligible(request, items, config))
    items = items.partitioner.create_table(marked_rows)
    short_allow_list = _collect_short_allow_list(request)
    if not items.broadcast:
        rank = partial(rank_by_blend_blocks, config, items, short_allow_list)
        return _rank_blocks(rank, queries, k, max_counts)
    has_short_allow_list = short_allow_list is not None

    def rank_queries(partition: QueryPartition, chunks: list[Columns]) -> Iterable[Recommendations]:
        # A blend ranker has thread-local buffers, so it is created in the task and not broadcast.
        ranker = config.create_ranker(concat_rows(chunks))
        return rank_partition(ranker, partition, k, config.blend, has_short_allow_list, max_counts)

    return _map_queries(rank_queries, queries, items.broadcast)


def _map_queries(
    rank_queries: Callable[..., Iterable[Recommendations]],
    queries: Partitioned[QueryPartition],
    candidates: Broadcast,
) -> RankedPartitions:
    """Apply `rank_queries` eagerly on the driver's threads, and lazily on the workers."""
    if isinstance(queries, LocalPartitioned):
        return queries.map(lambda *arguments: list(rank_queries(*arguments)), candidates)
    return queries.map(rank_queries, candidates)


def _rank_blocks(
    rank: RankFunction, queries: Partitioned[QueryPartition], k: int, max_counts: np.ndarray | None
) -> RankedPartitions:
    if max_counts is None:
        return rank(queries, k)
    return rank_blocks_within_limits(rank, queries, k, max_counts)


def _select_eligible(
    request: RankingRequest, candidates: KeyedTable, config: RankerConfig
) -> Partitioned[Columns]:
    """Return the candidates that pass the filters that all queries share.

    An item that a rollback suppressed is eligible only if `allowItems` names it.
    """
    partitions = candidates.partitions
    if request.candidate_entity == "user":
        return partitions
    has_allow_items = request.allowed_items or request.allowed_pairs
    if config.parameters.popularity.has_suppressed_rows and not has_allow_items:
        partitions = partitions.map(
            lambda rows: filter_rows(rows, Popularity.is_recommendable(rows))
        )
    return filter_items(partitions, request)


def _collect_short_allow_list(request: RankingRequest) -> np.ndarray | None:
    """Return the keys of the allow list that all queries share, if there is a short one."""
    allowed = request.allowed_items
    if not allowed:
        return None
    if sum(allowed.map(lambda rows: len(rows["key"])).collect()) > MAX_SHORT_ALLOW_LIST:
        return None
    return concat_rows(allowed.collect())["key"]


def _count_queries(model: Model, request: RankingRequest) -> int:
    if request.query_count is not None:
        return request.query_count
    if request.query_entity == "user":
        return model.size.users
    return add_catalogue_items(model).size.items


def _create_ranker_config(model: Model, request: RankingRequest, query_count: int) -> RankerConfig:
    query_entity: EntityType = "user" if request.is_related else request.query_entity
    is_approximate = (
        request.is_similarity
        and model.settings.similarity == "approximate"
        and query_count >= approximate.MIN_INDEXED_ROWS
    )
    return RankerConfig(
        model.parameters,
        model.settings.variety,
        query_entity,
        model.get_row_count(query_entity),
        request.is_similarity,
        is_approximate,
    )
