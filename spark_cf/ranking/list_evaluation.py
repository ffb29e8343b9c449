"""Per-user ranking metrics on partitioned data, shared by `evaluation` and the quality gate.

*Ranked lists* are a CooMatrix of users by items, sorted by user and then by the value `RANK`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import Columns, filter_rows, search_keys, select_columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import hash_ids
from spark_cf.engine.partitioned import Partitioned
from spark_cf.model.state import Model
from spark_cf.ranking.metrics import compute_ranking_metrics
from spark_cf.ranking.recommendations import map_recommendations
from spark_cf.ranking.request import RankingRequest
from spark_cf.ranking.results import Recommendations
from spark_cf.ranking.seen_filter import SeenFilter

RANK = "place"  # an item's 0-based position in its user's list
IS_KNOWN_USER = "known"  # whether the user is in the training data
IS_UNSERVED = "unserved"  # whether the user got no list
RECOMMENDATION_COUNTS = "slots"  # two for each item: in known users' lists, and in cold users'


class PartitionMetrics(NamedTuple):
    """The metrics of one partition's lists.

    Attributes:
        users: For each user with a relevant item, in key order: the result of
            `compute_ranking_metrics`, `IS_UNSERVED` and `IS_KNOWN_USER`.
        items: The key and the `RECOMMENDATION_COUNTS` of each recommended item.
    """

    users: Columns
    items: Columns


def select_relevant_pairs(
    test_pairs: Partitioned[CooMatrix], min_rating: float
) -> Partitioned[CooMatrix] | None:
    """Return the distinct relevant pairs of `test_pairs`, or None if there are none.

    A pair is relevant if its weight is positive, and its rating is missing or >= `min_rating`.
    """

    def select_relevant(pairs: CooMatrix) -> CooMatrix:
        # Ratings are float32, and one can be just below the same decimal number as a float64.
        is_below_threshold = pairs.values["rating"] < np.float32(min_rating)
        has_positive_weight = pairs.values.get("weight", 1) > 0
        pairs = pairs.filter(~is_below_threshold & has_positive_weight).drop_empty_labels()
        return pairs.filter(pairs.is_first_in_cell())

    relevant_pairs = test_pairs.map(select_relevant).persist()
    return relevant_pairs if any(relevant_pairs.map(len).collect()) else None


def compute_ranked_lists(
    model: Model, queries: Partitioned[CooMatrix], k: int, seen_filter: SeenFilter | bool
) -> Partitioned[CooMatrix]:
    """Return the top `k` items of `model` for each user in the row labels of `queries`."""
    users = queries.map(lambda partition: select_columns(partition.row_labels, ["id"]))
    serves_cold_users = model.settings.coldStartStrategy == "baseline"
    request = RankingRequest("user", k, ("user", "item"), users, serves_cold_users, seen_filter)
    return map_recommendations(model, request, _convert_to_ranked_lists)


def _convert_to_ranked_lists(chunks: Iterable[Recommendations]) -> CooMatrix:
    def convert_chunk(chunk: Recommendations) -> CooMatrix:
        user_indices, ranks = np.nonzero(np.isfinite(chunk.scores))
        users = {"key": hash_ids(chunk.query_ids)}
        items = select_columns(chunk.candidates, ())
        item_indices = chunk.top_indices[user_indices, ranks]
        return CooMatrix(users, items, user_indices, item_indices, {RANK: ranks})

    return CooMatrix.concat([convert_chunk(chunk) for chunk in chunks])


def rank_by_score(scored_pairs: CooMatrix, k: int) -> CooMatrix:
    """Return ranked lists of each user's top `k` items by the value `score`.

    Ties are broken by item key, and a duplicate pair keeps its highest score.
    """
    pairs = scored_pairs.sort_by_cell(np.argsort(-scored_pairs.values["score"], kind="stable"))
    pairs = pairs.filter(pairs.is_first_in_cell())
    pairs = pairs.take(np.lexsort((-pairs.values["score"], pairs.row_indices)))
    ranks = np.arange(len(pairs)) - pairs.compute_indptr()[pairs.row_indices]
    return replace(pairs, values={RANK: ranks}).filter(ranks < k)


def evaluate_lists(
    ranked_lists: Partitioned[CooMatrix], relevant_pairs: Partitioned[CooMatrix], k: int
) -> Partitioned[PartitionMetrics]:
    """Return the metrics at `k` of each user in `relevant_pairs`. A user with no list scores 0.

    Users are known unless the row labels of `relevant_pairs` have an `IS_KNOWN_USER` column.
    """
    return ranked_lists.map(
        lambda lists, relevant: _evaluate_partition(lists, relevant, k), relevant_pairs
    )


def _evaluate_partition(lists: CooMatrix, relevant_pairs: CooMatrix, k: int) -> PartitionMetrics:
    users = relevant_pairs.row_labels
    user_count = len(users["key"])
    user_indices, is_evaluated = search_keys(users["key"], lists.row_labels["key"])
    lists = lists.filter(is_evaluated[lists.row_indices])
    entry_users = user_indices[lists.row_indices]

    is_hit = lists.isin(relevant_pairs)
    relevant_counts = np.diff(relevant_pairs.compute_indptr())
    user_metrics = compute_ranking_metrics(
        entry_users[is_hit], lists.values[RANK][is_hit], relevant_counts, k
    )
    user_metrics[IS_UNSERVED] = np.bincount(entry_users, minlength=user_count) == 0
    user_metrics[IS_KNOWN_USER] = users.get(IS_KNOWN_USER, np.ones(user_count, bool))

    item_keys = lists.column_labels["key"]
    is_cold_user = ~user_metrics[IS_KNOWN_USER][entry_users]
    flat_indices = 2 * lists.column_indices.astype(np.intp) + is_cold_user
    counts = np.bincount(flat_indices, minlength=2 * len(item_keys)).reshape(-1, 2)
    items = filter_rows({"key": item_keys, RECOMMENDATION_COUNTS: counts}, counts.sum(1) > 0)
    return PartitionMetrics(user_metrics, items)
