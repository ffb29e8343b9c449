"""Builds a request's query partitions: the queries' rows, histories and per-query filters."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_by_keys,
    filter_rows,
    lookup_rows,
    search_keys,
    select_columns,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.model.state import Model
from spark_cf.ranking.features.similarities import select_sequence_values
from spark_cf.ranking.fold_in import (
    FACTOR_COLUMNS,
    FoldInSolver,
    compute_item_gram_matrices,
    create_zero_rows,
)
from spark_cf.ranking.history_index import UserHistoryIndex
from spark_cf.ranking.query_partition import QueryPartition
from spark_cf.ranking.request import RankingRequest, serves_cold_queries
from spark_cf.ranking.results import IS_KNOWN
from spark_cf.ranking.seen_filter import select_seen_pairs


def build_query_partitions(model: Model, request: RankingRequest) -> Partitioned[QueryPartition]:
    """Return the queries of `request`, partitioned as their entity's table is."""
    if request.has_baskets:
        baskets = request.baskets or _select_query_rows(model, request).map(_create_diagonal)
        partitions = _fold_in_baskets(model, baskets, bool(request.exclude_seen))
    elif request.is_similarity:
        partitions = _select_query_rows(model, request).map(
            lambda rows: QueryPartition(rows).exclude_pairs(_create_diagonal(rows).drop_ids())
        )
    else:
        partitions = _attach_histories(model, request, _select_query_rows(model, request))

    colocate_with = model.plan.backend.colocate_with
    if request.blocked_pairs:
        blocked_pairs = colocate_with(request.blocked_pairs, partitions)
        partitions = partitions.map(QueryPartition.exclude_pairs, blocked_pairs)
    if request.allowed_pairs:
        partitions = partitions.map(
            lambda partition, pairs: replace(partition, allowed_pairs=pairs),
            colocate_with(request.allowed_pairs, partitions),
        )
    return partitions


def filter_items(items: Partitioned[Columns], request: RankingRequest) -> Partitioned[Columns]:
    """Keep the item rows that pass the allow list and block list that all queries share."""

    def keep_allowed(rows: Columns, allowed: Columns) -> Columns:
        return filter_by_keys(rows, allowed["key"])

    def drop_blocked(rows: Columns, blocked: Columns) -> Columns:
        _, is_blocked = search_keys(blocked["key"], rows["key"])
        return filter_rows(rows, ~is_blocked)

    if request.allowed_items:
        items = items.map(keep_allowed, request.allowed_items)
    if request.blocked_items:
        items = items.map(drop_blocked, request.blocked_items)
    return items


def _select_query_rows(model: Model, request: RankingRequest) -> Partitioned[Columns]:
    """Return the rows of the requested queries, with zeros for cold ones if they are served."""
    query_rows = model.tables[request.query_entity].partitions
    includes_cold_queries = request.serves_cold_queries

    def select_subset(rows: Columns, subset: Columns) -> Columns:
        if not includes_cold_queries:
            return filter_by_keys(rows, subset["key"])
        _, is_known = search_keys(rows["key"], subset["key"])
        return lookup_rows([rows], subset["key"]) | subset | {IS_KNOWN: is_known}

    if request.subset:
        query_rows = query_rows.map(select_subset, request.subset)
    ranks_users_for_items = request.query_entity == "item" and request.candidate_entity == "user"
    return filter_items(query_rows, request) if ranks_users_for_items else query_rows


def _attach_histories(
    model: Model, request: RankingRequest, query_rows: Partitioned[Columns]
) -> Partitioned[QueryPartition]:
    """Combine `query_rows` with the interactions that the ranker and `excludeSeen` need."""
    colocate_with = model.plan.backend.colocate_with
    excludes_history = request.exclude_seen is True
    has_history = request.query_entity == "user" and (excludes_history or model.parameters.blend)
    if has_history:
        interactions = model.get_event_log().interactions
        histories = _partition_by_query(model, request, query_rows, interactions)
        partitions = query_rows.map(
            lambda rows, history: QueryPartition(rows, history, excludes_history),
            colocate_with(histories, query_rows),
        )
    else:
        partitions = query_rows.map(QueryPartition)
    if not request.exclude_seen or (has_history and excludes_history):
        return partitions
    seen_pairs = select_seen_pairs(model.get_event_log(), request.exclude_seen)
    assert seen_pairs is not None
    seen_pairs = _partition_by_query(model, request, query_rows, seen_pairs)
    return partitions.map(QueryPartition.exclude_pairs, colocate_with(seen_pairs, partitions))


def _partition_by_query(
    model: Model,
    request: RankingRequest,
    query_rows: Partitioned[Columns],
    pairs: Partitioned[CooMatrix],
) -> Partitioned[CooMatrix]:
    """Sort and partition the event log's (user, item) `pairs` by query."""
    queries_are_users = request.query_entity == "user"
    has_blend = bool(model.parameters.blend)

    def select_values(partition: CooMatrix) -> CooMatrix:
        if not queries_are_users:
            return partition.drop_ids().transpose()
        return partition.drop_ids(**(select_sequence_values(partition) if has_blend else {}))

    def select_subset(partition: CooMatrix, subset: list[Columns]) -> CooMatrix:
        _, is_requested = search_keys(concat_rows(subset)["key"], partition.row_labels["key"])
        return partition.filter(is_requested.take(partition.row_indices)).drop_empty_labels()

    pairs = pairs.map(select_values)
    if isinstance(request.subset, LocalPartitioned):
        pairs = pairs.map(select_subset, request.subset.broadcast)
        if isinstance(query_rows, LocalPartitioned):
            # Collecting a few pairs is faster than broadcasting every candidate's vector.
            pair_count = sum(rows["count"].sum() for rows in query_rows.collect())
            pairs = model.plan.collect_if_small(pairs, pair_count)
    if queries_are_users:
        return pairs
    range_bounds = model.plan.items.range_bounds
    return pairs.shuffle(
        lambda partition: partition.split_by_key_range(range_bounds),
        lambda chunks: CooMatrix.concat(chunks).sort_by_row(),
        model.plan.items.partition_count,
    )


def _create_diagonal(rows: Columns) -> CooMatrix:
    """Return the diagonal matrix that pairs each of `rows` with itself."""
    indices = np.arange(len(rows["key"]))
    return CooMatrix(select_columns(rows, ["id"]), select_columns(rows, ()), indices, indices, {})


def _fold_in_baskets(
    model: Model, baskets: Partitioned[CooMatrix], excludes_history: bool
) -> Partitioned[QueryPartition]:
    """Solve a user row for each basket. `baskets` are sorted, with ids and an optional `time`."""
    parameters = model.parameters
    implicit = parameters.implicit_factors
    has_weights = bool(model.settings.weightCol or model.settings.eventCol)
    counts_repeats = has_weights or bool(implicit and implicit.confidence.alpha)
    includes_cold_queries = serves_cold_queries(model.settings)
    repeat_count_unit = np.float32(parameters.blend.repeat_count_unit if parameters.blend else 1)
    gram_matrices = None
    if implicit:
        gram_matrices = model.tables.items.sum(partial(compute_item_gram_matrices, implicit))

    def fold_in_partition(events: CooMatrix, item_chunks: list[Columns]) -> QueryPartition:
        item_keys = events.column_labels["key"]
        items = concat_rows([filter_by_keys(chunk, item_keys) for chunk in item_chunks])
        _, is_known_item = search_keys(items["key"], item_keys)
        interactions = _count_repeats(events.filter(is_known_item.take(events.column_indices)))
        repeat_counts = interactions.values["events"]
        item_counts = np.diff(interactions.compute_indptr())
        rows = create_zero_rows(items, len(item_counts)) | events.row_labels
        rows |= {"count": item_counts, "popularity": item_counts, IS_KNOWN: item_counts > 0}

        history = UserHistoryIndex.from_interactions(rows["key"], items["key"], interactions, None)
        if counts_repeats:  # every event of a basket happens at the reference time, 0
            history.values = {"weight": repeat_counts, "last": np.zeros(len(interactions))}
        solver = FoldInSolver(parameters, items, gram_matrices if len(interactions) else None)
        rows = solver.solve_rows(rows, history, reference_time=0, is_new_user=True)

        if not includes_cold_queries:
            rows = filter_rows(rows, rows[IS_KNOWN])
        values = interactions.values | {"weight": repeat_counts * repeat_count_unit}
        return QueryPartition(rows, replace(interactions, values=values), excludes_history)

    baskets = baskets.persist()
    item_rows = model.tables.items.select(*FACTOR_COLUMNS).fetch_item_rows(baskets)
    return baskets.map(fold_in_partition, item_rows)


def _count_repeats(events: CooMatrix) -> CooMatrix:
    """Aggregate sorted `events` to one entry for each cell, with `last` and `events`."""
    is_first = events.is_first_in_cell()
    starts = np.flatnonzero(is_first)
    timestamps = events.values.get("time", np.zeros(len(events)))
    return (
        events.drop_ids()
        .filter(is_first)
        .drop_ids(
            last=np.fmax.reduceat(timestamps, starts),
            events=np.diff(starts, append=len(events)).astype(np.float32),
        )
    )
