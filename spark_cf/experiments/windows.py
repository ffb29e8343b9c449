"""Backtest splits: each time window is a test set, and all earlier rows are its training set."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_cf.data.splits import Split, time_split
from spark_cf.errors import InputError

_DEFAULT_WINDOW_FRACTION = 0.1
_DEFAULT_WINDOW_COUNT = 3
_MAX_DEFAULT_TEST_FRACTION = 0.5  # of all windows together, unless their number is specified


def split_time_windows(
    ratings: DataFrame, window_fraction: float | None = None, window_count: int | None = None
) -> list[Split]:
    """Return up to `window_count` (train, test) splits of `ratings`, the latest window first.

    Each window has about `window_fraction` of the rows. There are fewer windows if the distinct
    timestamps run out, and none if `ratings` has fewer than two.
    """
    window_fraction = window_fraction or _DEFAULT_WINDOW_FRACTION
    if not window_count:
        max_window_count = int(_MAX_DEFAULT_TEST_FRACTION / window_fraction)
        window_count = max(1, min(_DEFAULT_WINDOW_COUNT, max_window_count))
    if window_count * window_fraction >= 1:
        raise InputError(
            f"{window_count} windows (--windows) of {window_fraction:g} of the rows (--test-share) "
            "leave nothing to train on."
        )
    splits: list[Split] = []
    while len(splits) < window_count and "timestamp" in ratings.columns:
        min_time, max_time = ratings.agg(F.min("timestamp"), F.max("timestamp")).collect()[0]
        if min_time == max_time:
            break
        remaining_fraction = 1 - len(splits) * window_fraction
        train, test = time_split(ratings, window_fraction / remaining_fraction)
        if test.isEmpty():  # more than one window of rows has the latest timestamp
            train, test = time_split(ratings, cutoff=max_time)
        splits.append((train, test))
        ratings = train
    return splits
