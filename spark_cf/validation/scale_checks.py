"""Scale checks: ratings or weights that are in another unit than the stored ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.model.state import Model
from spark_cf.validation.result import PASSED, CheckResult, FailureCode
from spark_cf.validation.thresholds import THRESHOLDS


class _BatchSums(NamedTuple):
    """Statistics of a batch that can be added across partitions."""

    row_count: float
    user_count: float
    rating_count: float
    rating_user_count: float
    user_mean_sum: float
    large_weight_count: float
    small_weight_count: float


def check_mean_rating(
    mean_rating: float,
    stored_mean: float,
    stored_std: float,
    stored_range: tuple[float, float],
    sample_size: float = np.inf,
) -> CheckResult:
    """Fail if `mean_rating` is too many multiples of `stored_std` from `stored_mean`.

    If `mean_rating` comes from a sample, the limit grows with its standard error, which is
    `stored_std` / √`sample_size`. `stored_range` is used only in the reason.
    """
    sampling_margin = THRESHOLDS.mean_rating_standard_errors / sample_size**0.5
    max_shift = stored_std * (THRESHOLDS.max_mean_rating_shift + sampling_margin)
    if abs(mean_rating - stored_mean) > max_shift:
        min_rating, max_rating = stored_range
        return CheckResult(
            FailureCode.RATING_SCALE_MISMATCH,
            f"The ratings seem to be on another scale: their mean is {mean_rating:.3g}, and the "
            f"stored ratings have mean {stored_mean:.3g} and range {min_rating:g} to "
            f"{max_rating:g}.",
        )
    return PASSED


def check_batch_scale(model: Model, events: Partitioned[CooMatrix]) -> CheckResult:
    """Fail if the ratings or weights of `events` are on another scale than those of `model`."""
    unit_weight = _get_unit_weight(model)
    min_weight = unit_weight / THRESHOLDS.max_weight_ratio
    max_weight = unit_weight * THRESHOLDS.max_weight_ratio
    partition_sums = events.map(lambda partition: _sum_batch(partition, min_weight, max_weight))
    sums = _BatchSums(*partition_sums.reduce(np.add))
    if model.predicts_ratings:
        result = _check_batch_ratings(sums, model.get_event_log().statistics)
        if not result.passed:
            return result
    return _check_batch_weights(sums, min_weight, max_weight)


def _get_unit_weight(model: Model) -> float:
    """Return the weight unit of `model`, or NaN, which no weight exceeds, if it has none."""
    factors = model.parameters.implicit_factors
    if factors and model.settings.weightCol and not factors.confidence.is_user_normalised:
        return factors.confidence.unit_weight
    return np.nan


def _sum_batch(events: CooMatrix, min_weight: float, max_weight: float) -> np.ndarray:
    user_count = len(events.row_labels["key"])
    has_rating = ~np.isnan(events.values["rating"])
    user_indices = events.row_indices[has_rating]
    rating_counts = np.bincount(user_indices, minlength=user_count)
    rating_sums = np.bincount(user_indices, events.values["rating"][has_rating], user_count)
    # A mean of user means, so that one user with many low ratings cannot fail the batch.
    user_means = rating_sums[rating_counts > 0] / rating_counts[rating_counts > 0]
    weights = np.abs(events.values.get("weight", np.zeros(len(events))))
    sums = _BatchSums(
        row_count=len(events),
        user_count=user_count,
        rating_count=has_rating.sum(),
        rating_user_count=len(user_means),
        user_mean_sum=user_means.sum(),
        large_weight_count=(weights >= max_weight).sum(),
        small_weight_count=((weights > 0) & (weights <= min_weight)).sum(),
    )
    return np.array(sums)


def _is_large_enough(row_count: float, user_count: float) -> bool:
    return row_count >= THRESHOLDS.min_batch_rows and user_count >= THRESHOLDS.min_batch_users


def _check_batch_ratings(sums: _BatchSums, stored: InteractionStatistics) -> CheckResult:
    has_stored_scale = stored.rated_count >= THRESHOLDS.min_stored_ratings and stored.rating_std > 0
    if not (has_stored_scale and _is_large_enough(sums.rating_count, sums.rating_user_count)):
        return PASSED
    return check_mean_rating(
        sums.user_mean_sum / sums.rating_user_count,
        stored.mean_rating,
        stored.rating_std,
        (stored.min_rating, stored.max_rating),
        sample_size=sums.rating_user_count,
    )


def _check_batch_weights(sums: _BatchSums, min_weight: float, max_weight: float) -> CheckResult:
    if not _is_large_enough(sums.row_count, sums.user_count):
        return PASSED
    max_extreme_count = THRESHOLDS.max_extreme_weight_fraction * sums.row_count
    if sums.large_weight_count > max_extreme_count:
        violated_limit = f"at least {max_weight:g}"
    elif sums.small_weight_count > max_extreme_count:
        violated_limit = f"at most {min_weight:g}"
    else:
        return PASSED
    return CheckResult(
        FailureCode.WEIGHT_UNIT_MISMATCH,
        "The weights seem to be in another unit: over "
        f"{THRESHOLDS.max_extreme_weight_fraction:.0%} of them are {violated_limit}.",
    )
