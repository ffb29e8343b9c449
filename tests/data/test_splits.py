"""Train and test splits."""

from collections import Counter
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from chispa import assert_df_equality
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_cf.data.splits import k_fold, last_n_split, random_split, time_split
from spark_cf.errors import InputError

COLUMNS = ["user", "item", "timestamp"]


@pytest.fixture(scope="module")
def events(spark):
    """2,000 rows with many repeated pairs and tied timestamps."""
    values = np.random.default_rng(0).integers(40, size=(2_000, 3))
    return spark.createDataFrame(pd.DataFrame(values, columns=COLUMNS))


def count_rows(dataframe):
    return Counter(map(tuple, dataframe.collect()))


def get_pairs(rows):
    return {row[:2] for row in rows}


@pytest.mark.parametrize(
    ("split_function", "test_size"), [(random_split, 0.2), (time_split, 0.2), (last_n_split, 6)]
)
def test_split_preserves_rows_and_ignores_partitioning(events, split_function, test_size):
    train, test = split_function(events, test_size)
    train_rows = count_rows(train)
    test_rows = count_rows(test)
    assert train_rows + test_rows == count_rows(events)
    assert 300 < test_rows.total() < 500
    _, repartitioned_test = split_function(events.repartition(3, F.rand(1)), test_size)
    assert_df_equality(repartitioned_test, test, ignore_row_order=True)
    if split_function is time_split:
        assert max(row[2] for row in train_rows) < min(row[2] for row in test_rows)
    else:
        assert not get_pairs(train_rows) & get_pairs(test_rows)


def test_random_split_depends_on_seed(events):
    _, first_test = random_split(events, seed=1)
    _, second_test = random_split(events, seed=2)
    assert count_rows(first_test) != count_rows(second_test)


def test_random_split_is_equal_for_pandas_and_spark_input(events):
    _, pandas_test = random_split(events.toPandas())
    _, spark_test = random_split(events)
    assert_df_equality(pandas_test, spark_test, ignore_row_order=True)


def test_k_fold_puts_each_row_in_one_test_set(events):
    folds = k_fold(events, 3)
    test_rows = [count_rows(test) for _, test in folds]
    assert sum(test_rows, Counter()) == count_rows(events)
    first_train, _ = folds[0]
    assert count_rows(first_train) == test_rows[1] + test_rows[2]


@settings(max_examples=4)
@given(row_count=st.integers(1, 50_000), percent=st.integers(1, 99))
def test_time_split_holds_out_exact_fraction(spark, row_count, percent):
    times = spark.range(row_count, numPartitions=2).toDF("at")
    _, test = time_split(times, percent / 100, timestamp_col="at")
    assert test.count() == row_count * percent // 100


def test_time_split_puts_cutoff_in_test_and_null_in_train(spark):
    times = spark.sql("VALUES (59), (60), (NULL)").toDF("timestamp")
    train, test = time_split(times, cutoff=datetime(1970, 1, 1, 0, 1))
    assert set(count_rows(train)) == {(59,), (None,)}
    assert set(count_rows(test)) == {(60,)}


@pytest.mark.parametrize(
    ("cutoff", "train_time", "test_time"),
    [
        ("2022-01-01", 1640995199, 1640995200),
        (date(2022, 1, 1), 1640995199_999, 1640995200_000),
        ("2022-01-01T01:00+01:00", date(2021, 12, 31), date(2022, 1, 1)),
    ],
)
def test_time_split_accepts_date_or_text_cutoff(spark, cutoff, train_time, test_time):
    train, test = time_split(pa.table({"timestamp": [train_time, test_time]}), cutoff=cutoff)
    assert list(count_rows(train)) == [(train_time,)]
    assert list(count_rows(test)) == [(test_time,)]


def test_last_n_split_keeps_one_training_item_per_user(spark):
    rows = [(1, 1, 1), (1, 2, 2), (1, 3, 3), (1, 1, 4), (2, 1, 1), (3, 1, 1), (3, 2, 2)]
    _, test = last_n_split(pd.DataFrame(rows, columns=COLUMNS), 2)
    assert set(count_rows(test)) == {(1, 1, 1), (1, 1, 4), (1, 3, 3), (3, 2, 2)}


@pytest.mark.parametrize(
    ("split_function", "arguments", "expected_message"),
    [
        (random_split, {"test_share": 20}, "between 0 and 1"),
        (random_split, {"user_col": "usr"}, "Did you mean 'user'"),
        (k_fold, {"k": 1}, "at least 2"),
        (time_split, {}, "either test_share or cutoff"),
        (time_split, {"cutoff": "01/02/2022"}, "cutoff must be"),
        (last_n_split, {"n": 0}, "at least 1"),
    ],
)
def test_split_raises_input_error_for_invalid_argument(
    events, split_function, arguments, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        split_function(events, **arguments)
