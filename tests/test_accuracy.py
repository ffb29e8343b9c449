"""The accuracy and stability that every algorithm must have. These tests start no JVM."""

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from samples import ESTIMATOR_CASES, generate_planted_ratings

from spark_cf.engine import blocks
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.ranking.prediction import predict_table
from spark_cf.training.fit import fit_model, prepare_training_data

RATING_ESTIMATORS = ["eifcf", "gibbs", "cluma", "incpp"]
PLANTED_RATINGS = generate_planted_ratings()
HOLDOUT = PLANTED_RATINGS[: len(PLANTED_RATINGS) // 5]
TRAIN = PLANTED_RATINGS[len(HOLDOUT) :]


def fit_estimator(estimator_name, ratings, **overrides):
    estimator_class, settings = ESTIMATOR_CASES[estimator_name]
    return local.fit_model(ratings, estimator_class.algorithm.name, **settings | overrides)


def fit_bias_baseline(ratings):
    algorithm = BASELINES["biases"]
    settings = algorithm.settings_class.from_dict({})
    rows = local.to_row_source(ratings)
    training_data = prepare_training_data(LocalBackend(), rows, algorithm, settings)
    return fit_model(training_data, algorithm, settings)


def predict_pairs(model, pairs):
    table = pa.Table.from_pandas(pairs[["user", "item"]], preserve_index=False)
    return predict_table(model, table, ("user", "item"), False).to_numpy()


def compute_rmse(model, ratings):
    return np.sqrt(np.mean((predict_pairs(model, ratings) - ratings["rating"]) ** 2))


@pytest.mark.parametrize("estimator_name", RATING_ESTIMATORS)
def test_fit_recovers_low_rank_matrix_with_entries_missing_at_random(estimator_name):
    rng = np.random.default_rng(0)
    true_ratings = rng.normal(size=(1000, 4)) @ rng.normal(size=(4, 600)) / 2
    users, items = np.nonzero(rng.random(true_ratings.shape) < 0.08)
    noisy_ratings = true_ratings[users, items] + 0.3 * rng.normal(size=len(users))
    rows = pd.DataFrame({"user": users, "item": items, "rating": noisy_ratings})
    rows = rows.sample(frac=1, random_state=0)
    assert compute_rmse(fit_estimator(estimator_name, rows[2000:]), rows[:2000]) < 0.45


# The Gibbs sampler has no penalty that would reduce it to the biases.
@pytest.mark.parametrize("estimator_name", ["eifcf", "cluma", "incpp"])
def test_rmse_on_sparse_noise_is_no_worse_than_bias_baseline(estimator_name):
    """SGD converges slowly or oscillates on rows with one or two ratings and no true bias."""
    rng = np.random.default_rng(0)
    users = rng.integers(20_000, size=50_000)
    items = rng.zipf(1.2, 50_000) % 5_000
    ratings = rng.normal(size=20_000)[users] / 2 + rng.normal(size=50_000)
    rows = pd.DataFrame({"user": users, "item": items, "rating": ratings})
    rows = rows.drop_duplicates(["user", "item"])
    train = rows[4000:]
    holdout = rows[:4000]
    model = fit_estimator(estimator_name, train, ranking="rating")
    assert compute_rmse(model, holdout) < compute_rmse(fit_bias_baseline(train), holdout) + 0.0005


@pytest.mark.parametrize("estimator_name", RATING_ESTIMATORS)
def test_predictions_for_rare_items_approach_mean_rating_of_rare_items(estimator_name):
    rng = np.random.default_rng(0)
    rare_items = np.arange(5, 605)
    popular_rows = [(user, item, 4 + rng.normal()) for user in range(300) for item in range(5)]
    rare_rows = [(item % 300, item, 2 + rng.normal()) for item in rare_items]
    unrated_pairs = pd.DataFrame({"user": (rare_items + 7) % 300, "item": rare_items})
    model = fit_estimator(estimator_name, popular_rows + rare_rows)
    assert predict_pairs(model, unrated_pairs).mean() == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("estimator_name", ESTIMATOR_CASES)
def test_fit_with_100_iterations_and_chained_updates_complete(estimator_name):
    ratings = [(1, 1, 5.0), (1, 2, 4.0), (2, 1, 3.0), (2, 2, 1.0), (2, 3, 4.0), (3, 3, 2.0)]
    model = fit_estimator(estimator_name, ratings, maxIter=100)
    assert model.selected_settings["maxIter"] == 100
    update_count = 100 if estimator_name == "incpp" else 10
    for new_user in range(10, 10 + update_count):
        model = local.update_model(model, [(new_user, 1, 3.0)])
    assert model.size.users == 3 + update_count


@pytest.mark.parametrize("estimator_name", ["gals", "gibbs", "incpp"])
def test_row_solvers_are_independent_of_partition_count(estimator_name):
    settings = {"rank": 8, "maxIter": 6}
    if estimator_name != "gals":
        settings |= {"exposureIter": 1, "exposureRank": 8}
    expected_model = fit_estimator(estimator_name, TRAIN, numPartitions=1, **settings)
    model = fit_estimator(estimator_name, TRAIN, numPartitions=13, **settings)
    np.testing.assert_allclose(
        predict_pairs(model, HOLDOUT), predict_pairs(expected_model, HOLDOUT), atol=2e-3
    )


@pytest.mark.slow
def test_sgd_rmse_is_similar_for_1_and_64_partitions():
    expected_model = fit_estimator("eifcf", TRAIN, numPartitions=1, maxIter=30)
    model = fit_estimator("eifcf", TRAIN, numPartitions=64, maxIter=30)
    expected_rmse = compute_rmse(expected_model, HOLDOUT)
    assert compute_rmse(model, HOLDOUT) == pytest.approx(expected_rmse, abs=0.015)


def test_fit_subsamples_long_rows_but_keeps_seen_items_and_predictions(monkeypatch):
    bot_user = 999
    universal_item = 1000
    bot_rows = pd.DataFrame({"user": bot_user, "item": range(1000), "rating": 3.0})
    universal_rows = pd.DataFrame({"user": range(1000), "item": universal_item, "rating": 4.0})
    ratings = pd.concat([TRAIN, bot_rows, universal_rows], ignore_index=True)
    settings = {"rank": 4, "regParam": 0.01, "popularityWeight": 0}
    full_model = fit_estimator("gals", ratings, **settings)

    max_row_lengths = []
    build_block = blocks.CsrBlock.from_coo

    def record_row_length(matrix):
        block = build_block(matrix)
        max_row_lengths.append(np.diff(block.indptr).max())
        return block

    monkeypatch.setattr(blocks, "MAX_ROW_ENTRIES", 300)
    monkeypatch.setattr(blocks.CsrBlock, "from_coo", record_row_length)
    subsampled_model = fit_estimator("gals", ratings, **settings)
    assert 250 < max(max_row_lengths) < 360
    assert local.recommend_items(subsampled_model, [bot_user], 5) == {bot_user: []}
    pairs = pd.DataFrame({"user": range(200, 900, 50), "item": universal_item})
    np.testing.assert_allclose(
        predict_pairs(subsampled_model, pairs), predict_pairs(full_model, pairs), atol=0.1
    )
