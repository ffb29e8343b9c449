"""Checks of a full export, the input of `train`, against the serving model."""

from __future__ import annotations

import numpy as np

from spark_cf.engine.placement import DatasetSize
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.model.matrices import RatingScale
from spark_cf.validation.result import PASSED, CheckResult, FailureCode
from spark_cf.validation.scale_checks import check_mean_rating
from spark_cf.validation.thresholds import THRESHOLDS


def check_export_size(statistics: InteractionStatistics, serving_size: DatasetSize) -> CheckResult:
    """Fail if the export with these `statistics` is so small that it is probably truncated."""
    rating_count = statistics.size.ratings
    if rating_count < THRESHOLDS.min_export_size_ratio * serving_size.ratings:
        return CheckResult(
            FailureCode.TRUNCATED_EXPORT,
            f"The input may be truncated: it has {rating_count:,} ratings, and the serving model "
            f"has {serving_size.ratings:,}.",
        )
    return PASSED


def check_export_distribution(
    statistics: InteractionStatistics, serving_size: DatasetSize, serving_scale: RatingScale | None
) -> CheckResult:
    """Fail if the export's ratings are on another scale, or its id columns seem to be swapped.

    `serving_scale` is None if the serving model predicts no ratings.
    """
    if min(serving_size.ratings, statistics.size.ratings) < THRESHOLDS.min_export_interactions:
        return PASSED
    result = _check_rating_scale(statistics, serving_scale)
    return _check_column_order(statistics.size, serving_size) if result.passed else result


def _check_rating_scale(
    statistics: InteractionStatistics, scale: RatingScale | None
) -> CheckResult:
    if not (scale and scale.max_rating > scale.min_rating and statistics.rated_count):
        return PASSED
    rating_range = (scale.min_rating, scale.max_rating)
    return check_mean_rating(
        statistics.mean_rating, scale.mean, scale.standard_deviation, rating_range
    )


def _check_column_order(size: DatasetSize, serving_size: DatasetSize) -> CheckResult:
    """Fail if the user and item counts are far closer to the serving model's when swapped."""
    log_counts = np.log([size.users, size.items])
    serving_log_counts = np.log([serving_size.users, serving_size.items])
    distance = np.abs(log_counts - serving_log_counts).sum()
    swapped_distance = np.abs(log_counts - serving_log_counts[::-1]).sum()
    if (
        distance > THRESHOLDS.min_swap_distance
        and swapped_distance < distance / THRESHOLDS.min_swap_distance_ratio
    ):
        return CheckResult(
            FailureCode.SWAPPED_COLUMNS,
            f"The user and item columns seem to be swapped: the input has {size.users:,} users and "
            f"{size.items:,} items, and the serving model has {serving_size.users:,} and "
            f"{serving_size.items:,}.",
        )
    return PASSED
