"""Train and test splits that depend only on the rows' values, never on order or partitioning.

The input is a Spark or pandas DataFrame or an Arrow table. The results are lazy Spark DataFrames.
"""

import math
from datetime import date
from typing import TypeAlias

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import DateType, NumericType, TimestampNTZType, TimestampType

from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.io.timestamps import MAX_EPOCH_SECONDS, TICKS_PER_SECOND
from spark_cf.spark.dataframes import quote_column, to_dataframe_or_table, to_spark_dataframe
from spark_cf.spark.sessions import get_or_create_session

TabularData: TypeAlias = DataFrame | pd.DataFrame | pa.Table
Split = tuple[DataFrame, DataFrame]  # (train, test)

_HASH_RANGE = 2**53  # A double represents every integer below this.
_SKETCH_RANK_ERROR = 1e-4
_ROUNDING_TOLERANCE = 1e-6


def random_split(
    df: TabularData,
    test_share: float = 0.2,
    seed: int = 0,
    *,
    user_col: str = "user",
    item_col: str = "item",
) -> Split:
    """Hold out random (user, item) pairs. All rows of a pair stay together.

    Args:
        df: The rows to split.
        test_share: The approximate fraction of the pairs to hold out.
        seed: The random seed.
        user_col: The name of the user column.
        item_col: The name of the item column.

    Returns:
        The training rows and the test rows.

    Raises:
        InputError: `test_share` is not between 0 and 1, or a column is missing.
    """
    _validate_test_share(test_share)
    df = _to_dataframe(df)
    return _split_rows(df, _hash_pairs(df, seed, user_col, item_col) < test_share)


def k_fold(
    df: TabularData, k: int = 5, seed: int = 0, *, user_col: str = "user", item_col: str = "item"
) -> list[Split]:
    """Create `k` random splits, such that each (user, item) pair is in exactly one test set.

    Args:
        df: The rows to split.
        k: The number of folds.
        seed: The random seed.
        user_col: The name of the user column.
        item_col: The name of the item column.

    Returns:
        The training rows and the test rows of each fold.

    Raises:
        InputError: `k` is less than 2, or a column is missing.
    """
    if k < 2:
        raise InputError(f"k must be at least 2, not {k}.")
    df = _to_dataframe(df)
    fold = F.floor(_hash_pairs(df, seed, user_col, item_col) * k)
    return [_split_rows(df, fold == fold_index) for fold_index in range(k)]


def time_split(
    df: TabularData,
    test_share: float | None = None,
    *,
    cutoff: float | str | date | None = None,
    timestamp_col: str = "timestamp",
) -> Split:
    """Hold out the latest rows. Equal timestamps stay together, and null ones are for training.

    Args:
        df: The rows to split.
        test_share: The fraction of the rows with a timestamp to hold out.
        cutoff: Instead of `test_share`, the first time to hold out: a number in the column's unit,
            a date, a datetime or ISO 8601 text. It is in UTC unless it has a time zone.
        timestamp_col: The name of the timestamp column.

    Returns:
        The training rows and the test rows.

    Raises:
        InputError: Not exactly one of `test_share` and `cutoff` is set, either is invalid, or the
            column is missing or has no timestamps.
    """
    df = _to_dataframe(df)
    timestamp = _get_numeric_timestamp(df, timestamp_col)
    if test_share is not None and cutoff is None:
        _validate_test_share(test_share)
        return _split_rows(df, timestamp > _find_last_training_time(df, timestamp, test_share))
    if cutoff is None or test_share is not None:
        raise InputError(
            f"Set either test_share or cutoff, not test_share={test_share} and cutoff={cutoff!r}."
        )
    if not isinstance(cutoff, str | date):
        return _split_rows(df, timestamp >= cutoff)
    try:
        cutoff_seconds = pd.to_datetime(cutoff, format="ISO8601", utc=True).timestamp()
    except ValueError:
        raise InputError(f"cutoff must be a time such as '2022-01-31', not {cutoff!r}.") from None
    # An epoch's magnitude determines its unit, as in the readers.
    seconds_by_unit = (
        F.when(F.abs(timestamp / tick_rate) <= MAX_EPOCH_SECONDS, timestamp / tick_rate)
        for tick_rate in TICKS_PER_SECOND.values()
    )
    return _split_rows(df, F.coalesce(*seconds_by_unit) >= cutoff_seconds)


def last_n_split(
    df: TabularData,
    n: int = 1,
    *,
    user_col: str = "user",
    item_col: str = "item",
    timestamp_col: str = "timestamp",
) -> Split:
    """Hold out each user's latest items, but keep at least one item of each user for training.

    All rows of a (user, item) pair stay together, and are ordered by the latest of them.

    Args:
        df: The rows to split.
        n: The number of items to hold out for each user.
        user_col: The name of the user column.
        item_col: The name of the item column.
        timestamp_col: The name of the timestamp column.

    Returns:
        The training rows and the test rows.

    Raises:
        InputError: `n` is less than 1, or a column is missing or has the wrong type.
    """
    if n < 1:
        raise InputError(f"n must be at least 1, not {n}.")
    df = _to_dataframe(df)
    # All windows are partitioned by user, so that one shuffle serves them.
    user_window = Window.partitionBy(_get_column(df, user_col))
    item = _get_column(df, item_col)
    pair_window = user_window.orderBy(item).rangeBetween(0, 0)
    # A hash breaks ties. Ordering by id alone would bias the test set towards extreme ids.
    tie_breaker = _hash_pairs(df, 0, user_col, item_col)
    recency_window = user_window.orderBy(F.desc("_pair_time"), tie_breaker, item)
    pair_time = F.max(_get_numeric_timestamp(df, timestamp_col)).over(pair_window)
    ranked = (
        df.withColumn("_pair_time", pair_time)
        .withColumn("_recency_rank", F.dense_rank().over(recency_window))
        .withColumn("_item_count", F.max("_recency_rank").over(user_window))
    )
    rank = F.col("_recency_rank")
    train, test = _split_rows(ranked, (rank <= n) & (rank < F.col("_item_count")))
    temporary_columns = ("_pair_time", "_recency_rank", "_item_count")
    return train.drop(*temporary_columns), test.drop(*temporary_columns)


def _to_dataframe(data: TabularData) -> DataFrame:
    rows = to_dataframe_or_table(data, "df")
    if isinstance(rows, DataFrame):
        return rows
    return to_spark_dataframe(get_or_create_session(), rows)


def _split_rows(df: DataFrame, is_test: Column) -> Split:
    is_test = F.coalesce(is_test, F.lit(False))
    return df.where(~is_test), df.where(is_test)


def _validate_test_share(test_share: float) -> None:
    if not 0 < test_share < 1:
        raise InputError(f"test_share must be between 0 and 1, not {test_share}.")


def _get_column(df: DataFrame, name: str) -> Column:
    if name not in df.columns:
        raise create_unknown_name_error("column", name, df.columns)
    return quote_column(name)


def _hash_pairs(df: DataFrame, seed: int, user_col: str, item_col: str) -> Column:
    """Hash each pair to a number in [0, 1), which is the same for integer and string ids."""
    ids = (_get_column(df, name).cast("string") for name in (user_col, item_col))
    return F.pmod(F.xxhash64(F.lit(str(seed)), *ids), F.lit(_HASH_RANGE)) / _HASH_RANGE


def _get_numeric_timestamp(df: DataFrame, name: str) -> Column:
    """Return the column `name` unchanged if it is numeric, and otherwise as epoch seconds."""
    column = _get_column(df, name)
    dtype = df.schema[name].dataType
    if isinstance(dtype, NumericType):
        return column
    if isinstance(dtype, TimestampType):
        return F.unix_micros(column) / TICKS_PER_SECOND["us"]
    if not isinstance(dtype, TimestampNTZType | DateType):
        raise InputError(f"The column '{name}' has type {dtype.simpleString()}; expected times.")
    # `timestamp_diff` would apply the session's time zone and its daylight saving.
    interval = column.cast("timestamp_ntz") - F.lit("1970-01-01").cast("timestamp_ntz")
    return interval.cast("decimal(18, 6)").cast("double")


def _find_last_training_time(df: DataFrame, timestamp: Column, test_share: float) -> float:
    """Return the exact 1 - `test_share` quantile of `timestamp`.

    Spark's sketch depends on the partitioning, so it is used only to bracket the quantile.
    """
    times = df.select(timestamp.alias("time")).dropna()
    margin = 3 * _SKETCH_RANK_ERROR
    quantiles = [max(1 - test_share - margin, 0.0), min(1 - test_share + margin, 1.0)]
    sketch = F.percentile_approx("time", quantiles, round(1 / _SKETCH_RANK_ERROR))
    row_count, bounds = times.agg(F.count("*"), sketch).collect()[0]
    if not row_count:
        raise InputError("A split by time needs rows that have a time.")
    lower_bound, upper_bound = bounds
    time = F.col("time")
    # All rows before the bracket form one group, whose null key sorts first.
    group_key = F.when(time >= lower_bound, time).alias("time")
    group_counts = times.where(time <= upper_bound).groupBy(group_key).count().orderBy("time")
    remaining_count = max(1, math.ceil(row_count * (1 - test_share) - _ROUNDING_TOLERANCE))
    for group_time, group_count in group_counts.collect():
        remaining_count -= group_count
        if remaining_count <= 0:
            return lower_bound if group_time is None else group_time
    return upper_bound
