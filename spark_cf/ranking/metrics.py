"""Ranking and rating metrics on plain arrays. Every NDCG and RMSE in the package comes from here.

A *hit* is a recommended item that is relevant to its user. Hits are passed as two parallel arrays,
`hit_users` (user indices) and `hit_ranks` (0-based ranks), sorted by user and then by rank.
`relevant_counts` has each user's number of relevant items, which must be at least 1.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

RATING_METRICS = ("rmse", "mae")
RANKING_METRICS = ("precision", "recall", "f1", "map", "ndcg")
METRICS = RATING_METRICS + RANKING_METRICS

_HEAD_ITEM_FRACTION = 0.01  # of the catalogue, for `compute_top_share`


def compute_ranking_metrics(
    hit_users: np.ndarray, hit_ranks: np.ndarray, relevant_counts: np.ndarray, k: int
) -> dict[str, np.ndarray]:
    """Return each user's `precision`, `recall`, `map` (average precision) and `ndcg` at `k`."""
    user_count = len(relevant_counts)
    hit_counts = np.bincount(hit_users, minlength=user_count)
    cumulative_hits = 1 + np.arange(len(hit_users)) - np.searchsorted(hit_users, hit_users)
    precision_sums = np.bincount(hit_users, cumulative_hits / (hit_ranks + 1), user_count)
    return {
        "precision": hit_counts / k,
        "recall": hit_counts / relevant_counts,
        "map": precision_sums / np.minimum(relevant_counts, k),
        "ndcg": _compute_ndcg_from_hits(hit_users, hit_ranks, relevant_counts, k),
    }


def compute_ndcg(is_hit: np.ndarray, relevant_counts: np.ndarray, k: int) -> np.ndarray:
    """Return each user's NDCG@`k` from `is_hit`, a boolean matrix of users by at most `k` ranks."""
    hit_users, hit_ranks = np.nonzero(is_hit)
    return _compute_ndcg_from_hits(hit_users, hit_ranks, relevant_counts, k)


def _compute_ndcg_from_hits(
    hit_users: np.ndarray, hit_ranks: np.ndarray, relevant_counts: np.ndarray, k: int
) -> np.ndarray:
    """Return DCG / ideal DCG, with binary gains and a discount of 1 / log2(rank + 2)."""
    discounts = 1 / np.log2(np.arange(k) + 2)
    dcg = np.bincount(hit_users, discounts[hit_ranks], len(relevant_counts))
    ideal_dcg = np.cumsum(discounts)[np.minimum(relevant_counts, k) - 1]
    return dcg / ideal_dcg


def compute_f1(precision: float, recall: float) -> float:
    """Return the harmonic mean of `precision` and `recall`, or 0 if there are no hits."""
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def compute_coverage(recommendation_counts: np.ndarray, catalogue_size: int) -> float:
    """Return the fraction of the catalogue that is in at least one list.

    `recommendation_counts` has, for each item, the number of lists that contain it.
    """
    return min(1.0, int(np.count_nonzero(recommendation_counts)) / catalogue_size)


def compute_top_share(recommendation_counts: np.ndarray, catalogue_size: int) -> float:
    """Return the fraction of all recommendations that go to the most recommended 1% of items."""
    head_item_count = math.ceil(_HEAD_ITEM_FRACTION * catalogue_size)
    head_counts = np.sort(recommendation_counts)[-head_item_count:]
    return float(head_counts.sum() / max(1, recommendation_counts.sum()))


def compute_mse(errors: np.ndarray) -> float:
    """Return the mean of the squared `errors`, accumulated in float64."""
    return float(np.mean(np.square(errors, dtype=np.float64)))


def compute_rmse(squared_error_sum: Any, count: Any) -> Any:
    """Return the RMSE of `count` ratings. Both arguments are scalars, or arrays of one shape.

    A sum that was computed by expanding the square can round to below 0, so it is clipped.
    """
    return np.sqrt(np.maximum(squared_error_sum, 0) / count)


def sum_squared_errors_by_user(
    user_indices: np.ndarray, errors: np.ndarray, user_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's sum of squared `errors` and number of errors. NaN errors are skipped."""
    squared_error_sums = np.bincount(user_indices, np.nan_to_num(errors) ** 2, user_count)
    error_counts = np.bincount(user_indices, ~np.isnan(errors), user_count)
    return squared_error_sums, error_counts


def compute_error_moments(squared_error_sums: np.ndarray, error_counts: np.ndarray) -> np.ndarray:
    """Return (Σ s², Σ s·n, Σ n²) over users with squared error sums s and error counts n.

    The moments of disjoint sets of users can be added.
    """
    return np.array(
        [
            squared_error_sums @ squared_error_sums,
            squared_error_sums @ error_counts,
            error_counts @ error_counts,
        ]
    )


def compute_rmse_standard_error(
    squared_error_sum: float, count: float, error_moments: np.ndarray
) -> float:
    """Return the standard error of the RMSE, given the result of `compute_error_moments`.

    One user's errors are correlated, so users are the sampling unit: the MSE's standard error is
    √(Σ (s − MSE·n)²) / `count`, and the delta method divides it by 2·RMSE.
    """
    mse = squared_error_sum / count
    if not mse:
        return 0.0
    mse_standard_error = max(0.0, np.dot(error_moments, [1, -2 * mse, mse**2])) ** 0.5 / count
    return float(mse_standard_error / (2 * compute_rmse(squared_error_sum, count)))


def compute_standard_error(values: np.ndarray, axis: int | None = None) -> Any:
    """Return the standard error of the mean along `axis`, without Bessel's correction."""
    sample_size = values.size if axis is None else values.shape[axis]
    return values.std(axis) / np.sqrt(sample_size)
