"""Explanations of ranking scores: each feature's contribution, and the user's items behind them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_by_keys,
    lookup_rows,
    search_keys,
    take_rows,
)
from spark_cf.engine.coo_matrix import CooMatrix, concatenate_ranges
from spark_cf.engine.ids import ARROW_ID_TYPES
from spark_cf.engine.keyed_table import RowRequests
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.event_log import repartition_by_user
from spark_cf.events.ingestion import ingest_rows
from spark_cf.events.row_source import RowSource
from spark_cf.kernels.blend import (
    FIRST_ITEM_FEATURE,
    HISTORY_FEATURE_NAMES,
    IN_HISTORY,
    POPULARITY,
    ItemSequences,
)
from spark_cf.kernels.jit import as_float32
from spark_cf.kernels.sequences import PREVIOUS, SIMILARITY_NAMES
from spark_cf.kernels.top_k import compute_dot_products
from spark_cf.model.blend import RATING_TERM_NAME
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import Model, ModelParameters
from spark_cf.ranking.blend_scorer import BlendScorer, EncodedUsers
from spark_cf.ranking.features.similarities import select_latest_items, select_sequence_values
from spark_cf.ranking.filters import CsrIndices
from spark_cf.ranking.inference_items import prepare_for_ranking

MAX_REASON_COUNT = 3
_PAIR_BATCH_SIZE = 1_000
_MAX_FACTOR_HISTORY_LENGTH = 128  # the user's latest items that a factor score is attributed to


@dataclass(frozen=True)
class Explanations:
    """The explanations of (user, item) pairs, with a row per pair in each array.

    Attributes:
        parts: Each feature's contribution to the score. They sum to the score.
        reason_items: The indices of the user's items that contribute most, padded with −1.
        reason_contributions: The contribution of each of those items.
    """

    parts: dict[str, np.ndarray]
    reason_items: np.ndarray
    reason_contributions: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        return as_float32(np.sum(list(self.parts.values()), 0))


def explain_blend_scores(
    scorer: BlendScorer, user_rows: Columns, sequences: ItemSequences, item_indices: np.ndarray
) -> Explanations:
    """Explain the blend's score of item `item_indices[i]` for user i of `user_rows`."""
    users = scorer.encode_users(user_rows, sequences)
    lengths = np.diff(sequences.indptr)
    parts = _compute_feature_contributions(scorer, users, item_indices, is_warm=lengths > 0)
    pair_indices = np.repeat(np.arange(len(item_indices)), lengths)
    contributions = _attribute_to_history(scorer, users, item_indices, pair_indices, parts)
    reasons = _select_reasons(len(item_indices), pair_indices, sequences.items, contributions)
    return Explanations(parts, *reasons)


def _compute_feature_contributions(
    scorer: BlendScorer, users: EncodedUsers, item_indices: np.ndarray, is_warm: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each feature's value times its weight, and the rating term, for each pair."""
    pair_count = len(item_indices)
    ranked = scorer.rank_candidates(
        users,
        item_indices.astype(np.int32)[:, None],
        k=1,
        excluded=CsrIndices.create_empty(pair_count),
        similar_count=0,
        with_feature_values=True,
    )
    features = ranked.feature_values[:, 0, :-1]
    rating_terms = ranked.feature_values[:, 0, -1]
    contexts = np.c_[np.ones(pair_count), users.arrays.activity, features[:, POPULARITY]]
    weight_sets = scorer.weights[features[:, IN_HISTORY].astype(int)]
    weights = np.einsum("pfc,pc->pf", weight_sets, contexts)
    contributions = np.c_[features * weights, rating_terms]
    parts = dict(zip((*scorer.feature_names, RATING_TERM_NAME), contributions.T, strict=True))

    # A cold user's score has fixed weights on uncentred item features, and no rating term.
    cold_user_weights = scorer.blend.cold_user_weights
    item_feature_names = scorer.feature_names[FIRST_ITEM_FEATURE:]
    item_values = scorer.item_feature_values[item_indices].T
    for name, values in zip(item_feature_names, item_values, strict=True):
        parts[name] = np.where(is_warm, parts[name], cold_user_weights.get(name, 0) * values)
    parts[RATING_TERM_NAME] *= is_warm
    return parts


def _attribute_to_history(
    scorer: BlendScorer,
    users: EncodedUsers,
    item_indices: np.ndarray,
    pair_indices: np.ndarray,
    parts: dict[str, np.ndarray],
) -> np.ndarray:
    """Divide the pair features' `parts` among the sequence entries, of pairs `pair_indices`."""
    sequences = users.sequences
    entry_targets = item_indices[pair_indices]
    repeat_parts = np.sum([parts[name] for name in HISTORY_FEATURE_NAMES], 0)
    contributions = np.where(sequences.items == entry_targets, repeat_parts[pair_indices], 0)

    entry_ranks = np.arange(len(pair_indices)) - sequences.indptr[pair_indices]
    seed_entries = np.flatnonzero(entry_ranks < scorer.blend.seed_item_count)
    seed_pairs = pair_indices[seed_entries]
    seed_items = sequences.items[seed_entries]
    seed_targets = entry_targets[seed_entries]
    seed_weights = users.arrays.seed_weights[seed_entries]

    factors = scorer.item_arrays.factors
    dot_products = compute_dot_products(factors, seed_items, factors, seed_targets)
    contributions[seed_entries] += _apportion(parts["taste"], seed_pairs, dot_products.clip(0))
    inverse_norms = scorer.item_arrays.inverse_norms[seed_items]
    recent_scores = dot_products * seed_weights[:, PREVIOUS] * inverse_norms
    contributions[seed_entries] += _apportion(parts["recentTaste"], seed_pairs, recent_scores)

    table = scorer.similarities
    table_rows = table.row_indices[seed_items]
    matches, neighbour_ranks = np.nonzero(table.neighbours[table_rows] == seed_targets[:, None])
    for type_index, name in enumerate(SIMILARITY_NAMES[: scorer.blend.similarity_type_count]):
        similarities = table.similarities[table_rows[matches], type_index, neighbour_ranks]
        weighted_similarities = similarities * seed_weights[matches, type_index]
        contributions[seed_entries[matches]] += _apportion(
            parts[name], seed_pairs[matches], weighted_similarities
        )
    return contributions


def explain_factor_scores(
    parameters: ModelParameters,
    user_rows: Columns,
    sequences: ItemSequences,
    item_rows: Columns,
    item_indices: np.ndarray,
) -> Explanations:
    """Explain the factor ranking's score of row `item_indices[i]` of `item_rows` for user i."""
    pair_count = len(item_indices)
    ranking = parameters.ranking
    is_known = user_rows.get("known", np.ones(pair_count, bool))
    known_user_parts = parameters.compute_factor_contributions(user_rows, item_rows, item_indices)
    parts = {name: values * is_known for name, values in known_user_parts.items()}
    user_fractions = Popularity.compute_user_fractions(item_rows, ranking.user_count)[item_indices]
    parts["popularity"] = np.where(is_known, parts.get("popularity", 0), user_fractions)

    pair_indices = np.repeat(np.arange(pair_count), np.diff(sequences.indptr))
    vectors = ranking.get_scoring_vectors(item_rows, "item").vectors
    dot_products = compute_dot_products(
        vectors, sequences.items, vectors, item_indices[pair_indices]
    )
    factor_scores = parts.get("taste", np.zeros_like(user_fractions))
    contributions = _apportion(factor_scores, pair_indices, dot_products.clip(0))
    reasons = _select_reasons(pair_count, pair_indices, sequences.items, contributions)
    return Explanations(parts, *reasons)


def _apportion(totals: np.ndarray, pair_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Divide each pair's value in `totals` among its entries, in proportion to `weights`."""
    weight_sums = np.bincount(pair_indices, weights, len(totals))[pair_indices]
    return totals[pair_indices] * weights / np.where(weight_sums == 0, np.inf, weight_sums)


def _select_reasons(
    pair_count: int, pair_indices: np.ndarray, items: np.ndarray, contributions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's `items` with the largest positive `contributions`, and those values."""
    order = np.lexsort((-contributions, pair_indices))
    ranks = np.arange(len(pair_indices)) - np.searchsorted(pair_indices, pair_indices)
    is_reason = (ranks < MAX_REASON_COUNT) & (contributions[order] > 0)
    cells = (pair_indices[is_reason], ranks[is_reason])
    reason_entries = order[is_reason]
    reason_items = np.full((pair_count, MAX_REASON_COUNT), -1)
    reason_items[cells] = items[reason_entries]
    reason_contributions = np.zeros((pair_count, MAX_REASON_COUNT), np.float32)
    reason_contributions[cells] = contributions[reason_entries]
    return reason_items, reason_contributions


def explain_rows(
    model: Model, rows: RowSource
) -> tuple[Partitioned[Iterable[pa.Table]], pa.Schema]:
    """Explain each distinct (user, item) pair in `rows`. Return the tables and their schema.

    The score is null for a pair that no list could contain: its item is unknown, or its user is
    unknown and coldStartStrategy is not "baseline".
    """
    column_mapping = ColumnMapping(model.settings.userCol, model.settings.itemCol)
    chunks, statistics = ingest_rows(rows, column_mapping, model.id_types, skip_invalid=False)
    schema = _build_schema(model)
    if statistics.row_count == 0:
        return LocalPartitioned([[schema.empty_table()]]), schema
    pairs = repartition_by_user(model.plan.users, chunks)

    model = prepare_for_ranking(model)
    event_log = model.get_event_log()
    interactions = event_log.plan.backend.colocate_with(event_log.interactions, pairs)
    tasks = pairs.map(_build_task, interactions, model.tables.users.partitions).persist()
    items = model.tables.items
    item_chunks = items.fetch_rows(RowRequests(tasks, _get_item_keys, items.partitioner))
    explain_task = partial(
        _explain_task,
        parameters=model.parameters,
        serves_cold_users=model.settings.coldStartStrategy == "baseline",
        item_column=model.settings.itemCol,
    )
    return tasks.map(explain_task, item_chunks), schema


def _build_schema(model: Model) -> pa.Schema:
    user_type, item_type = (
        pa.string() if id_type == "string" else pa.int64() for id_type in model.id_types
    )
    item_column = model.settings.itemCol
    reason_type = pa.struct(
        [(item_column, ARROW_ID_TYPES[model.get_id_type("item")]), ("contribution", pa.float32())]
    )
    return pa.schema(
        [
            (model.settings.userCol, user_type),
            (item_column, item_type),
            ("score", pa.float32()),
            ("parts", pa.map_(pa.string(), pa.float32())),
            ("because", pa.list_(reason_type)),
        ]
    )


class _ExplanationTask(NamedTuple):
    """One partition's distinct pairs, with their users' interactions and rows."""

    pairs: CooMatrix
    interactions: CooMatrix
    user_rows: Columns


def _build_task(pairs: CooMatrix, interactions: CooMatrix, user_rows: Columns) -> _ExplanationTask:
    user_keys = pairs.row_labels["key"]
    _, is_requested = search_keys(user_keys, interactions.row_labels["key"])
    requested_interactions = interactions.drop_ids(**select_sequence_values(interactions)).take(
        interactions.find_row_entries(is_requested)
    )
    _, is_known = search_keys(user_rows["key"], user_keys)
    return _ExplanationTask(
        pairs.filter(pairs.is_first_in_cell()),
        requested_interactions.drop_empty_labels(),
        lookup_rows([user_rows], user_keys) | pairs.row_labels | {"known": is_known},
    )


def _get_item_keys(task: _ExplanationTask) -> np.ndarray:
    return np.union1d(task.pairs.column_labels["key"], task.interactions.column_labels["key"])


def _explain_task(
    task: _ExplanationTask,
    item_chunks: list[Columns],
    parameters: ModelParameters,
    serves_cold_users: bool,
    item_column: str,
) -> list[pa.Table]:
    pairs, interactions, user_rows = task
    item_keys = _get_item_keys(task)
    item_rows = concat_rows([filter_by_keys(chunk, item_keys) for chunk in item_chunks])
    item_row_indices, is_known_item = search_keys(item_rows["key"], pairs.column_labels["key"])
    scorer = BlendScorer(parameters, item_rows) if parameters.blend else None
    if scorer:
        sequences = scorer.build_sequences(user_rows["key"], interactions)
    else:
        has_timestamps = "last" in interactions.values
        latest_items = select_latest_items(interactions, _MAX_FACTOR_HISTORY_LENGTH, has_timestamps)
        sequences = BlendScorer.index_sequences(user_rows["key"], item_rows["key"], latest_items)

    def explain_batch(batch: CooMatrix) -> Explanations:
        batch_users = take_rows(user_rows, batch.row_indices)
        batch_sequences = _take_sequences(sequences, batch.row_indices.astype(np.intp))
        item_indices = item_row_indices[batch.column_indices]
        if scorer:
            return explain_blend_scores(scorer, batch_users, batch_sequences, item_indices)
        return explain_factor_scores(
            parameters, batch_users, batch_sequences, item_rows, item_indices
        )

    is_served_user = user_rows["known"] | serves_cold_users
    is_scored = is_known_item[pairs.column_indices] & is_served_user[pairs.row_indices]
    scored_indices = np.flatnonzero(is_scored)
    tables = []
    for start in range(0, len(scored_indices), _PAIR_BATCH_SIZE):
        batch = pairs.take(scored_indices[start : start + _PAIR_BATCH_SIZE])
        tables.append(_to_arrow_table(batch, explain_batch(batch), item_rows["id"], item_column))

    unscored_pairs = pairs.take(np.flatnonzero(~is_scored))
    no_reasons = np.full((len(unscored_pairs), 0), -1)
    no_explanations = Explanations({}, no_reasons, no_reasons)
    tables.append(_to_arrow_table(unscored_pairs, no_explanations, item_rows["id"], item_column))
    return tables


def _take_sequences(sequences: ItemSequences, user_indices: np.ndarray) -> ItemSequences:
    """Return the sequences of `user_indices`, which may contain duplicates."""
    starts = sequences.indptr[user_indices]
    stops = sequences.indptr[user_indices + 1]
    entries = concatenate_ranges(starts, stops)
    entry_arrays = (values[entries] if len(values) else values for values in sequences[1:])
    return ItemSequences(np.r_[0, np.cumsum(stops - starts)], *entry_arrays)


def _to_arrow_table(
    pairs: CooMatrix, explanations: Explanations, item_ids: pa.Array, item_column: str
) -> pa.Table:
    """Convert `explanations` to the output columns, omitting parts that are zero."""
    part_names = list(explanations.parts)
    parts = np.array(list(explanations.parts.values()), np.float32)
    parts = parts.reshape(len(part_names), len(pairs)).T
    is_nonzero = parts != 0
    part_keys = pa.array(part_names, pa.string()).take(np.nonzero(is_nonzero)[1])

    is_reason = explanations.reason_items >= 0
    reasons = pa.StructArray.from_arrays(
        [
            item_ids.take(explanations.reason_items[is_reason]),
            explanations.reason_contributions[is_reason].astype(np.float32),
        ],
        [item_column, "contribution"],
    )
    return pa.table(
        {
            "user": pairs.row_labels["id"].take(pairs.row_indices),
            "item": pairs.column_labels["id"].take(pairs.column_indices),
            "score": explanations.scores if part_names else pa.nulls(len(pairs), pa.float32()),
            "parts": pa.MapArray.from_arrays(
                _compute_offsets(is_nonzero), part_keys, parts[is_nonzero]
            ),
            "because": pa.ListArray.from_arrays(_compute_offsets(is_reason), reasons),
        }
    )


def _compute_offsets(mask: np.ndarray) -> np.ndarray:
    """Return the Arrow list offsets for the true cells of each row of `mask`."""
    return np.r_[0, np.cumsum(mask.sum(1))].astype(np.int32)
