"""A model imported from MLlib gives the same scores, and its updates solve ALS's equations."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from chispa import assert_approx_df_equality, assert_df_equality
from dataframe_views import select_predictions
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.recommendation import ALS
from samples import collect_lists, collect_predictions, generate_planted_ratings

from spark_cf import InputError, Recommender, from_als, load_model
from spark_cf.ml.als_settings import ALSSettings, UserSample, infer_als_settings

# Whole-number ratings, some of them negative.
RATINGS = (
    generate_planted_ratings(users=60, items=40)
    .assign(rating=lambda rows: rows["rating"].round() - 1)
    .query("rating != 0")
    .reset_index(drop=True)
)
ALS_SETTINGS = {
    "explicit": ALSSettings(regParam=0.03),
    "implicit": ALSSettings(regParam=0.2, implicitPrefs=True, alpha=15),
}
NEW_USER = 99


def solve_user(item_vectors, ratings, item_gram, settings):
    """Solve one user's normal equations as MLlib does."""
    identity = np.eye(len(item_gram))
    if not settings.implicitPrefs:
        matrix = item_vectors.T @ item_vectors + settings.regParam * len(ratings) * identity
        return np.linalg.solve(matrix, item_vectors.T @ ratings)
    preferences = ratings > 0
    extra_confidence = settings.alpha * np.abs(ratings)
    matrix = item_gram + (item_vectors.T * extra_confidence) @ item_vectors
    matrix += settings.regParam * preferences.sum() * identity
    return np.linalg.solve(matrix, item_vectors.T @ ((1 + extra_confidence) * preferences))


def assert_similar_predictions(model, expected_model, pairs):
    # ALSModel casts the id columns to int, so compare only the predictions, in id order.
    assert_approx_df_equality(
        select_predictions(model, pairs).select("prediction"),
        select_predictions(expected_model, pairs).select("prediction"),
        precision=1e-5,
        ignore_nullable=True,
        allow_nan_equality=True,
    )


@given(
    settings=st.one_of(
        st.builds(ALSSettings, regParam=st.sampled_from([0.001, 0.05, 2])),
        st.builds(
            ALSSettings,
            regParam=st.sampled_from([0.01, 1]),
            implicitPrefs=st.just(True),
            alpha=st.sampled_from([1, 40]),
        ),
    ),
    rank=st.integers(3, 12),
    changed_user_count=st.sampled_from([0, 12]),
)
def test_infer_als_settings_tolerates_changed_users_but_not_unrelated_ratings(
    settings, rank, changed_user_count
):
    rng = np.random.default_rng(rank)
    all_item_vectors = rng.normal(size=(50, rank))
    item_gram = all_item_vectors.T @ all_item_vectors
    users = []
    for user_index in range(20):
        item_vectors = all_item_vectors[rng.choice(50, 15, replace=False)]
        ratings = rng.integers(1, 6, 15).astype(float)
        user_vector = solve_user(item_vectors, ratings, item_gram, settings).astype(np.float32)
        noise = rng.normal(size=15)
        if user_index < changed_user_count:
            ratings += noise
        users.append(UserSample(user_vector, item_vectors, ratings))
    assert infer_als_settings(users, item_gram) == settings
    mismatched_users = [user._replace(ratings=user.ratings[::-1]) for user in users]
    assert infer_als_settings(mismatched_users, item_gram) is None


@pytest.fixture(scope="module", params=ALS_SETTINGS)
def als_settings(request):
    return ALS_SETTINGS[request.param]


@pytest.fixture(scope="module")
def ratings(spark):
    return spark.createDataFrame(RATINGS)


@pytest.fixture(scope="module")
def als_model(als_settings, ratings):
    return ALS(rank=4, maxIter=2, seed=0, **asdict(als_settings)).setNumBlocks(1).fit(ratings)


@pytest.fixture(scope="module")
def model(als_model, ratings):
    return from_als(als_model, ratings, itemGrowth=1e6)


def test_imported_model_has_als_settings_predictions_and_lists(
    spark, model, als_model, als_settings
):
    assert model.summary.als == asdict(als_settings)
    # User 60 is unknown, so both models predict NaN for it.
    all_pairs = spark.sql("select a.id user, b.id item from range(61) a, range(40) b")
    expected = collect_predictions(als_model, all_pairs)
    assert np.isnan(expected).sum() >= 40
    np.testing.assert_allclose(collect_predictions(model, all_pairs), expected, atol=1e-5)
    lists = collect_lists(model.recommendForAllUsers(3, excludeSeen=False))
    assert lists == collect_lists(als_model.recommendForAllUsers(3))


def test_update_and_fold_in_solve_als_equations(model, als_model, als_settings, tmp_path):
    factor_rows = sorted(als_model.itemFactors.collect())
    item_ids = [row.id for row in factor_rows]
    item_vectors = np.array([row.features for row in factor_rows], float)
    item_gram = item_vectors.T @ item_vectors
    new_ratings = np.array([3.0, 1, 2, -1, 3])
    batch = pd.DataFrame({"user": NEW_USER, "item": item_ids[:5], "rating": new_ratings})
    model.update(batch).save(tmp_path)
    recommender = Recommender.open(tmp_path)

    user_vector = solve_user(item_vectors[:5], new_ratings, item_gram, als_settings)
    predictions = [recommender.predict(NEW_USER, item) for item in item_ids]
    np.testing.assert_allclose(predictions, item_vectors @ user_vector, atol=1e-3)
    if als_settings.implicitPrefs:
        basket_vector = solve_user(item_vectors[:2], np.ones(2), item_gram, als_settings)
        expected_scores = dict(zip(item_ids, item_vectors @ basket_vector, strict=True))
        for item, score in recommender.recommend(items=item_ids[:2]):
            assert score == pytest.approx(expected_scores[item], abs=1e-3)


@pytest.mark.slow
def test_from_als_solves_new_ids_and_warns_of_omitted_users(als_model, ratings):
    new_ratings = pd.DataFrame(
        {"user": [NEW_USER, NEW_USER, 1], "item": [RATINGS.item[0], 77, 77], "rating": 2.0}
    )
    model = from_als(als_model, pd.concat([RATINGS[RATINGS.user != 0], new_ratings]))
    assert model.summary.warnings == ["1 of the ALSModel's users have no ratings and are left out."]
    assert_similar_predictions(model, als_model, ratings.where("user > 0"))
    assert (collect_predictions(model, new_ratings) > 0).all()


@pytest.mark.slow
def test_from_als_raises_input_error_for_unrelated_ratings(als_model, als_settings):
    with pytest.raises(InputError, match="do not match the ALSModel's factors"):
        from_als(als_model, RATINGS.assign(user=RATINGS.user[::-1].values))
    with pytest.raises(InputError, match="No user id in the ratings"):
        from_als(als_model, RATINGS.assign(user=RATINGS.user + 1000), **asdict(als_settings))


@pytest.mark.slow
def test_adopt_command_creates_store_that_supports_update_retrain_and_rollback(
    als_model, als_settings, ratings, run, tmp_path
):
    als_model.save(str(tmp_path / "als"))
    header = "user,item,plays" if als_settings.implicitPrefs else "user,item,rating"
    RATINGS.to_csv(tmp_path / "old.csv", index=False, header=header.split(","))
    (tmp_path / "new.csv").write_text(f"{header}\n99,1,3\n99,2,1\n")
    store_path = tmp_path / "store"

    adopt_command = "adopt --als @als --input @old.csv --store @store"
    assert run(f"{adopt_command} --json")["als"] == asdict(als_settings)
    adopted_model = load_model(store_path)
    assert_similar_predictions(adopted_model, als_model, ratings)
    assert "already has a model" in run(adopt_command, 2)
    assert run("update --store @store --input @new.csv --settle 0 --json")["users"] == 61
    assert run("retrain --store @store --force --json")["chosen"]["ranking"] == "blend"
    run("rollback --store @store --version 1")
    assert_df_equality(
        select_predictions(load_model(store_path), ratings),
        select_predictions(adopted_model, ratings),
    )
