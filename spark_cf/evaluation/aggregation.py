"""Reduces per-partition predictions and list metrics to the values that `evaluate` reports."""

from __future__ import annotations

from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.ranking.list_evaluation import (
    IS_KNOWN_USER,
    IS_UNSERVED,
    RECOMMENDATION_COUNTS,
    PartitionMetrics,
)
from spark_cf.ranking.metrics import (
    compute_coverage,
    compute_error_moments,
    compute_f1,
    compute_rmse,
    compute_rmse_standard_error,
    compute_top_share,
    sum_squared_errors_by_user,
)

Metrics = dict[str, Any]  # by their documented names

ALL_USERS = "all"
KNOWN_USERS = "known"
COLD_USERS = "strangers"  # the documented name, as in `ndcgStrangers`

# Each group, as weights of the sums for (known users, cold users).
_GROUP_WEIGHTS = {ALL_USERS: [1, 1], KNOWN_USERS: [1, 0], COLD_USERS: [0, 1]}
_PER_USER_METRICS = ("precision", "recall", "map", "ndcg")


def aggregate_rating_metrics(
    predictions: Partitioned[CooMatrix], predicts_ratings: bool
) -> Metrics:
    """Return the pair counts and, if `predicts_ratings`, the errors of `predictions`.

    Pairs with no rating or no prediction are counted, but have no error.
    """
    sums = predictions.map(_sum_rating_errors).reduce(
        lambda left, right: {name: left[name] + right[name] for name in left}
    )
    pair_counts = {"pairs": int(sums["pair_count"]), "coldPairs": int(sums["cold_count"])}
    error_count = sums["error_count"]
    if not (error_count and predicts_ratings):
        return pair_counts
    metrics = {
        "rmse": float(compute_rmse(sums["squared_error"], error_count)),
        "rmseStdError": compute_rmse_standard_error(
            sums["squared_error"], error_count, sums["error_moments"]
        ),
        "mae": float(sums["absolute_error"] / error_count),
    }
    if sums["warm_count"]:
        metrics["rmseWarm"] = float(compute_rmse(sums["warm_squared_error"], sums["warm_count"]))
    return metrics | pair_counts


def _sum_rating_errors(predictions: CooMatrix) -> dict[str, Any]:
    errors = predictions.values["prediction"].astype(float) - predictions.values["rating"]
    has_error = ~np.isnan(errors)
    is_cold = predictions.values["cold"]
    warm_errors = errors[has_error & ~is_cold]
    user_sums, user_counts = sum_squared_errors_by_user(
        predictions.row_indices, errors, len(predictions.row_labels["key"])
    )
    return {
        "pair_count": len(predictions),
        "cold_count": is_cold.sum(),
        "error_count": has_error.sum(),
        "squared_error": user_sums.sum(),
        "absolute_error": np.abs(errors[has_error]).sum(),
        "error_moments": compute_error_moments(user_sums, user_counts),
        "warm_count": len(warm_errors),
        "warm_squared_error": warm_errors @ warm_errors,
    }


def aggregate_list_metrics(
    partition_metrics: Partitioned[PartitionMetrics], catalogue_size: int
) -> dict[str, Metrics]:
    """Return the metrics of `ALL_USERS`, `KNOWN_USERS` and `COLD_USERS`, omitting empty groups."""
    sums, items = partition_metrics.map(_sum_list_metrics).reduce(
        lambda left, right: (left[0] + right[0], sum_by_key([left[1], right[1]]))
    )
    user_counts = sums[0]
    return {
        group: _compute_group_metrics(
            sums @ weights, items[RECOMMENDATION_COUNTS] @ weights, catalogue_size
        )
        for group, weights in _GROUP_WEIGHTS.items()
        if user_counts @ weights
    }


def _sum_list_metrics(metrics: PartitionMetrics) -> tuple[np.ndarray, Columns]:
    """Return a matrix of sums, with a column for known users and one for cold users, and the items.

    Its rows count the users and the unserved users, then sum each metric, then each one's square.
    """
    values = np.array([metrics.users[name] for name in _PER_USER_METRICS])
    is_known = metrics.users[IS_KNOWN_USER]
    summands = np.vstack([np.ones(len(is_known)), metrics.users[IS_UNSERVED], values, values**2])
    return summands @ np.c_[is_known, ~is_known], metrics.items


def _compute_group_metrics(
    sums: np.ndarray, recommendation_counts: np.ndarray, catalogue_size: int
) -> Metrics:
    user_count, unserved_count = map(int, sums[:2])
    means, mean_squares = sums[2:].reshape(2, -1) / user_count
    standard_errors = np.sqrt((mean_squares - means**2).clip(0) / max(1, user_count - 1))
    metrics = dict(zip(_PER_USER_METRICS, means.tolist(), strict=True))
    for name, standard_error in zip(_PER_USER_METRICS, standard_errors.tolist(), strict=True):
        metrics[f"{name}StdError"] = standard_error
    return metrics | {
        "f1": compute_f1(metrics["precision"], metrics["recall"]),
        "coverage": compute_coverage(recommendation_counts, catalogue_size),
        "topShare": compute_top_share(recommendation_counts, catalogue_size),
        "users": user_count,
        "unservedUsers": unserved_count,
    }
