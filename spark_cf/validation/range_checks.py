"""Range checks: ratings and timestamps that parse, but that are implausible and harm a model."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import HeldError
from spark_cf.events.event_log import EventLog
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.settings import Settings
from spark_cf.validation.result import PASSED, CheckResult, FailureCode
from spark_cf.validation.thresholds import THRESHOLDS

Interval = tuple[float, float]  # inclusive

_UNBOUNDED = (-np.inf, np.inf)
_FAILURE_CODES = {
    "rating": FailureCode.RATING_OUT_OF_RANGE,
    "time": FailureCode.TIMESTAMP_OUT_OF_RANGE,
}
_BUCKET_SHIFT = 14  # low bits dropped from a float32, which leaves three significant digits
_BUCKET_COUNT = 2 ** (32 - _BUCKET_SHIFT)
_MIN_DATE_SECONDS = -6e10  # `datetime` covers only the years 1 to 9999
_MAX_DATE_SECONDS = 1e11


class _Violations(NamedTuple):
    """One partition's out-of-range values in one column, and the first as an example."""

    row_count: int
    example_ids: str
    example_value: float


@dataclass(frozen=True)
class ValidRanges:
    """The intervals in which an event's rating and time must lie."""

    rating: Interval
    time: Interval

    def find_violations(self, events: CooMatrix) -> dict[str, np.ndarray]:
        """Return a mask of the out-of-range `events` for each checked column that they have."""
        masks = {}
        for column, (lower, upper) in {"rating": self.rating, "time": self.time}.items():
            if column in events.values:
                values = events.values[column]
                masks[column] = (values < float(lower)) | (values > float(upper))
        return masks

    def check_events(self, events: Partitioned[CooMatrix]) -> CheckResult:
        """Fail if any of `events` is out of range. The reason has their count and an example."""
        partition_violations = events.map(self._summarise_violations).collect()
        for column, code in _FAILURE_CODES.items():
            violations = [summary[column] for summary in partition_violations if column in summary]
            if violations:
                return CheckResult(code, _format_violations(column, violations))
        return PASSED

    def _summarise_violations(self, events: CooMatrix) -> dict[str, _Violations]:
        violations = {}
        for column, mask in self.find_violations(events).items():
            if mask.any():
                index = mask.argmax()
                violations[column] = _Violations(
                    mask.sum(), events.describe_entry(index), events.values[column][index]
                )
        return violations


def check_batch_ranges(
    events: Partitioned[CooMatrix],
    statistics: InteractionStatistics,
    settings: Settings,
    checks_ratings: bool,
) -> CheckResult:
    """Check a batch's `events` against the `statistics` of the event log that it would join."""
    rating_range = _widen_stored_rating_range(statistics) if checks_ratings else _UNBOUNDED
    has_epoch_times = THRESHOLDS.min_epoch_seconds <= statistics.min_time < np.inf
    min_time = THRESHOLDS.min_epoch_seconds if has_epoch_times else -np.inf
    time_range = (min_time, _compute_max_valid_time(statistics))
    return ValidRanges(settings.ratingRange or rating_range, time_range).check_events(events)


def validate_training_ranges(
    event_log: EventLog, settings: Settings, checks_ratings: bool, skip_invalid: bool
) -> tuple[EventLog, int]:
    """Return `event_log` without its out-of-range events, and the number that were dropped.

    Raises:
        HeldError: If an event is out of range and `skip_invalid` is false.
    """
    statistics = event_log.statistics
    rating_range = settings.ratingRange or _UNBOUNDED
    if checks_ratings and not settings.ratingRange and _may_have_outliers(statistics):
        rating_range = _compute_inlier_range(event_log.events)
    max_time = _compute_max_valid_time(statistics)

    # The statistics decide whether the events need a scan at all.
    min_rating, max_rating = rating_range
    has_invalid_rating = statistics.rated_count and not (
        min_rating <= statistics.min_rating <= statistics.max_rating <= max_rating
    )
    if not (has_invalid_rating or statistics.max_time > max_time):
        return event_log, 0
    ranges = ValidRanges(rating_range, (-np.inf, max_time))
    result = ranges.check_events(event_log.events)
    if result.passed:
        return event_log, 0

    if not skip_invalid:
        advice = "Fix the data, or set handleInvalid='skip' to drop them"
        if result.code is FailureCode.RATING_OUT_OF_RANGE:
            advice += "; if such ratings are valid, set ratingRange"
        raise HeldError(f"{result.reason} {advice}.")
    change_set = event_log.delete_events(
        lambda events: np.logical_or.reduce(list(ranges.find_violations(events).values()))
    )
    return change_set.event_log, change_set.counts["removedEvents"]


def _widen_stored_rating_range(statistics: InteractionStatistics) -> Interval:
    if not statistics.rated_count:
        return _UNBOUNDED
    width = statistics.max_rating - statistics.min_rating
    if statistics.rated_count >= THRESHOLDS.min_stored_ratings and width > 0:
        margin = THRESHOLDS.rating_range_margin * width
    else:
        magnitude = max(abs(statistics.min_rating), abs(statistics.max_rating), 1)
        margin = THRESHOLDS.unreliable_range_margin * magnitude
    return statistics.min_rating - margin, statistics.max_rating + margin


def _compute_max_valid_time(statistics: InteractionStatistics) -> float:
    """Return the current time plus the allowed clock skew.

    If every time exceeds that, they are sequence numbers and not epoch times, and have no limit.
    """
    max_time = time.time() + THRESHOLDS.max_clock_skew_seconds
    return np.inf if max_time < statistics.min_time < np.inf else max_time


def _may_have_outliers(statistics: InteractionStatistics) -> bool:
    max_deviation = max(
        statistics.max_rating - statistics.mean_rating,
        statistics.mean_rating - statistics.min_rating,
    )
    return max_deviation > THRESHOLDS.min_outlier_z_score * statistics.rating_std


def _compute_inlier_range(events: Partitioned[CooMatrix]) -> Interval:
    """Return a rating range that excludes the few ratings that a wide gap separates from the rest.

    The range starts between the two tail quantiles, and grows until it meets such a gap.
    """
    ratings, cumulative_fractions = _compute_rating_cdf(events)
    tail_fraction = THRESHOLDS.max_outlier_fraction
    lower, upper = np.searchsorted(cumulative_fractions, [tail_fraction, 1 - tail_fraction])
    while True:
        width = ratings[upper] - ratings[lower]
        if not width:  # one dominant value, such as a like
            width = THRESHOLDS.constant_rating_width * max(abs(ratings[lower]), 1)
        max_gap = THRESHOLDS.min_outlier_gap * width
        if upper + 1 < len(ratings) and ratings[upper + 1] - ratings[upper] <= max_gap:
            upper += 1
        elif lower > 0 and ratings[lower] - ratings[lower - 1] <= max_gap:
            lower -= 1
        else:
            return ratings[lower] - max_gap / 2, ratings[upper] + max_gap / 2


def _compute_rating_cdf(events: Partitioned[CooMatrix]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct bucketed ratings in ascending order, and their cumulative fractions."""

    def count_buckets(partition: CooMatrix) -> np.ndarray:
        ratings = partition.values["rating"]
        buckets = ratings[~np.isnan(ratings)].view(np.uint32) >> _BUCKET_SHIFT
        return np.bincount(buckets, minlength=_BUCKET_COUNT).astype(np.float32)

    histogram = events.map(count_buckets).reduce(np.add)
    buckets = np.flatnonzero(histogram)
    ratings = (buckets.astype(np.uint32) << _BUCKET_SHIFT).view(np.float32).astype(float)
    order = np.argsort(ratings)
    cumulative_counts = np.cumsum(histogram[buckets][order], dtype=float)
    return ratings[order], cumulative_counts / cumulative_counts[-1]


def _format_violations(column: str, violations: list[_Violations]) -> str:
    row_count = sum(violation.row_count for violation in violations)
    _, example_ids, value = violations[0]
    value_text = f"{value:g}" if column == "rating" else _format_date(value)
    prefix = "1 row has" if row_count == 1 else f"{row_count:,} rows have"
    return f"{prefix} an impossible {column}, such as {value_text} ({example_ids})."


def _format_date(epoch_seconds: float) -> str:
    if abs(epoch_seconds) > _MAX_DATE_SECONDS:
        return f"{epoch_seconds:g}"
    return f"{datetime.fromtimestamp(max(epoch_seconds, _MIN_DATE_SECONDS), UTC):%Y-%m-%d}"
