"""The statistics and determinism of generated ratings."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from scipy.sparse.linalg import svds

from spark_cf.data.generate import SHAPES, Shape, _plan_blocks, _RatingSimulator, generate_ratings
from spark_cf.errors import InputError

SECONDS_PER_MONTH = 2_600_000


def generate_locally(shape, seed=0):
    simulator = _RatingSimulator(shape, seed)
    batches = [simulator.generate_block(*block) for block in _plan_blocks(shape, seed).tolist()]
    return pa.Table.from_batches(batches).to_pandas()


@pytest.fixture(scope="module")
def ratings():
    return generate_locally(SHAPES["demo"])


def test_demo_ratings_have_exact_counts_and_long_tails(ratings):
    assert ratings.dtypes.astype(str).tolist() == ["int32", "int32", "float32", "int64"]
    user_counts = ratings["user"].value_counts()
    item_counts = ratings["item"].value_counts()
    assert (len(ratings), len(user_counts), len(item_counts)) == (100_000, 2_000, 1_000)
    assert user_counts.min() >= SHAPES["demo"].fewest
    assert user_counts.max() > 10 * user_counts.median()
    assert item_counts.max() > 10 * item_counts.median()
    assert sorted(ratings["rating"].unique()) == list(np.arange(1, 11) / 2)
    assert abs(np.corrcoef(ratings["timestamp"], np.arange(len(ratings)))[0, 1]) < 0.2


def test_latent_factors_predict_interactions_better_than_popularity(ratings):
    interactions = csr_matrix((np.ones(len(ratings)), (ratings["user"], ratings["item"]))).toarray()
    test = interactions * (np.random.default_rng(0).random(interactions.shape) < 0.2)
    train = interactions - test

    def count_hits(scores):
        top_items = np.argsort(1e9 * train - scores)[:, :10]
        return np.take_along_axis(test, top_items, axis=1).sum()

    basis = svds(csr_matrix(train), 6, random_state=0)[2]
    assert count_hits(train @ basis.T @ basis) > 1.3 * count_hits(train.sum(axis=0))


def test_popularity_drifts_and_new_users_appear_late(ratings):
    items = ratings.sort_values("timestamp")["item"]

    def compute_hit_rate(past_items):
        return items[-5_000:].isin(past_items.value_counts().index[:20]).mean()

    assert compute_hit_rate(items[-10_000:-5_000]) > 1.3 * compute_hit_rate(items[:50_000])
    first_timestamps = ratings.groupby("user")["timestamp"].min()
    assert (first_timestamps > ratings["timestamp"].quantile(0.9)).sum() > 20


def test_previous_item_predicts_next_item(ratings):
    def compute_next_item_accuracy(rows):
        transitions = rows.assign(next=rows.groupby("user")["item"].shift(-1)).dropna()
        train = transitions[transitions["user"] % 2 == 0]
        test = transitions[transitions["user"] % 2 == 1]
        transition_counts = train.value_counts(["item", "next"]).reset_index()
        predictions = transition_counts.groupby("item")["next"].first()
        return (test["item"].map(predictions) == test["next"]).mean()

    shuffled = ratings.sample(frac=1, random_state=0)
    by_month = shuffled.assign(month=shuffled["timestamp"] // SECONDS_PER_MONTH).sort_values(
        "month"
    )
    baseline_accuracy = compute_next_item_accuracy(by_month)
    assert compute_next_item_accuracy(ratings.sort_values("timestamp")) > 2 * baseline_accuracy


def test_generate_ratings_depends_on_seed_but_not_partitioning(spark, ratings, monkeypatch):
    monkeypatch.setattr(type(spark.sparkContext), "defaultParallelism", 3)
    dataframe = generate_ratings(spark, "demo")
    assert dataframe.rdd.getNumPartitions() == 3
    assert dataframe.toPandas().equals(ratings)
    assert not generate_ratings(spark, "demo", seed=1).toPandas().equals(ratings)


@given(user_count=st.integers(1, 60), item_count=st.integers(1, 90), density=st.floats(0, 1))
def test_any_shape_yields_exact_counts_without_duplicate_pairs(user_count, item_count, density):
    rating_count = max(user_count, round(user_count * item_count * density))
    rows = generate_locally(Shape(user_count, item_count, rating_count))
    assert len(rows) == len(rows.drop_duplicates(["user", "item"])) == rating_count
    assert set(rows["user"]) == set(range(1, user_count + 1))
    assert rating_count < item_count or set(rows["item"]) == set(range(1, item_count + 1))


def test_infeasible_shape_raises_input_error():
    with pytest.raises(InputError, match="2 to 6 ratings, not 7"):
        Shape(users=2, items=3, ratings=7)


def test_unknown_shape_name_suggests_closest_name(spark):
    with pytest.raises(InputError, match="Did you mean 'netflix'"):
        generate_ratings(spark, "netflx")
