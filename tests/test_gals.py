"""GALS' weights and solvers, checked against the dense objective."""

from dataclasses import replace

import local
import numpy as np
import pandas as pd
import pytest
from local_factors import (
    TEST_RATINGS,
    TRAIN_RATINGS,
    collect_column,
    collect_view_column,
    predict_pairs,
)
from samples import generate_planted_ratings

from spark_cf import GALS, InputError, evaluate, load_model
from spark_cf.algorithms import registry
from spark_cf.algorithms.hyperparameters import implicit_als
from spark_cf.engine.blocks import BlockMatrix
from spark_cf.engine.placement import create_plan
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.store.persistence import load_version
from spark_cf.training.update import delete_users, readmit_users

SECONDS_PER_DAY = 86_400
USER_COUNT = 25
ITEM_COUNT = 20
RANK = 3
REGULARIZATION = 0.05
MISSING_WEIGHT = 0.3
EXACT_SETTINGS = {
    "rank": RANK,
    "maxIter": 4,
    "regParam": REGULARIZATION,
    "missingWeight": MISSING_WEIGHT,
    "solver": "exact",
}

PAIRS = generate_planted_ratings(users=USER_COUNT, items=ITEM_COUNT, density=0.6)[["user", "item"]]
USER_WEIGHTS = np.random.default_rng(0).random((USER_COUNT, 2))
ITEM_WEIGHTS = np.random.default_rng(1).random((ITEM_COUNT, 2)) / 2
PLAY_COUNTS = 1 + np.arange(len(PAIRS)) % 5
EVENTS = PAIRS.assign(
    plays=PLAY_COUNTS,
    event=np.where(PLAY_COUNTS > 3, "buy", "view"),
    timestamp=10**9 - PLAY_COUNTS * SECONDS_PER_DAY,
    user_weights=[USER_WEIGHTS[user].tolist() for user in PAIRS.user],
    item_weights=[ITEM_WEIGHTS[item].tolist() for item in PAIRS.item],
)


def to_dense_matrix(pair_values):
    matrix = np.zeros((USER_COUNT, ITEM_COUNT))
    matrix[PAIRS.user, PAIRS.item] = pair_values
    return matrix


INTERACTIONS = to_dense_matrix(1)
RELATIVE_POPULARITY = INTERACTIONS.sum(0) / INTERACTIONS.sum(0).mean()


def assert_solves_objective(user_factors, item_factors, loss, confidences, missing_weights):
    """Check the item factors and the reported `loss` against the dense objective."""
    weights = np.where(INTERACTIONS > 0, to_dense_matrix(confidences), missing_weights)
    for item in range(ITEM_COUNT):
        item_weights = weights[:, item]
        system = (user_factors.T * item_weights) @ user_factors
        system += REGULARIZATION * item_weights.sum() * np.eye(RANK)
        expected = np.linalg.solve(system, user_factors.T @ (item_weights * INTERACTIONS[:, item]))
        np.testing.assert_allclose(item_factors[item], expected, atol=1e-4)
    squared_errors = (INTERACTIONS - user_factors @ item_factors.T) ** 2
    squared_norms = (user_factors**2).sum(1)[:, None] + (item_factors**2).sum(1)
    expected_loss = (weights * (squared_errors + REGULARIZATION * squared_norms)).sum() / len(PAIRS)
    assert loss == pytest.approx(expected_loss, rel=1e-3)


def assert_update_solves_copy_of_user(model, events):
    """Add, delete and re-add a copy of user 0, whose scores must then match the original's."""
    copied_events = events[events.user == 0].assign(user=USER_COUNT)
    copy_id = local.to_row_source([(USER_COUNT,)])
    updated = local.update_model(model, copied_events)
    updated = readmit_users(delete_users(updated, copy_id), copy_id)
    updated = local.update_model(updated, copied_events)
    item_factors = collect_column(model.tables.items, IMPLICIT_FACTORS)
    original_factors = collect_column(model.tables.users, IMPLICIT_FACTORS)[0]
    copy_factors = collect_column(updated.tables.users, IMPLICIT_FACTORS)[USER_COUNT]
    assert np.corrcoef(item_factors @ copy_factors, item_factors @ original_factors)[0, 1] > 0.95


def get_losses(model):
    return [record["loss"] for record in model.summary["lossHistory"]]


@pytest.mark.parametrize(
    ("settings", "confidences", "missing_weights"),
    [
        ({}, 1, MISSING_WEIGHT),
        ({"missingScheme": "popularity"}, 1, MISSING_WEIGHT * np.sqrt(RELATIVE_POPULARITY)),
        (
            {"userWeightCol": "user_weights", "itemWeightCol": "item_weights"},
            1,
            USER_WEIGHTS @ ITEM_WEIGHTS.T,
        ),
        ({"weightCol": "plays"}, np.log2(1 + PLAY_COUNTS), MISSING_WEIGHT),
        ({"weightCol": "plays", "confidence": "linear"}, PLAY_COUNTS, MISSING_WEIGHT),
        (
            {"eventCol": "event", "eventWeights": {"view": 1, "buy": 7}},
            np.where(PLAY_COUNTS > 3, 3, 1),
            MISSING_WEIGHT,
        ),
        (
            {"halfLifeDays": 2, "confidence": "linear"},
            0.5 ** ((PLAY_COUNTS - 1) / 2),
            MISSING_WEIGHT,
        ),
    ],
    ids=["uniform", "popularity", "custom", "log counts", "linear counts", "event types", "decay"],
)
def test_fit_and_update_solve_weighted_objective(tmp_path, settings, confidences, missing_weights):
    local.save_model(local.fit_model(EVENTS, **EXACT_SETTINGS, **settings), tmp_path)
    model, _ = load_version(local.open_store(tmp_path))
    assert_solves_objective(
        collect_column(model.tables.users, IMPLICIT_FACTORS),
        collect_column(model.tables.items, IMPLICIT_FACTORS),
        get_losses(model)[-1],
        confidences,
        missing_weights,
    )
    assert_update_solves_copy_of_user(model, EVENTS)


@pytest.mark.parametrize(
    ("settings", "confidences", "missing_weights"),
    [
        (
            {"implicitPrefs": True, "ratingCol": "plays", "confidence": "linear"},
            PLAY_COUNTS,
            MISSING_WEIGHT,
        ),
        (
            {"userWeightCol": "user_weights", "itemWeightCol": "item_weights"},
            1,
            USER_WEIGHTS @ ITEM_WEIGHTS.T,
        ),
    ],
    ids=["implicitPrefs", "array columns"],
)
def test_estimator_factor_views_solve_weighted_objective(
    spark, tmp_path, settings, confidences, missing_weights
):
    GALS(**EXACT_SETTINGS, **settings).fit(spark.createDataFrame(EVENTS)).save(tmp_path)
    model = load_model(tmp_path)
    assert_solves_objective(
        collect_view_column(model.userFactors, "features"),
        collect_view_column(model.itemFactors, "features"),
        model.summary.lossHistory[-1]["loss"],
        confidences,
        missing_weights,
    )


def test_conjugate_gradient_converges_to_exact_solution():
    settings = {"rank": 4, "maxIter": 40, "regParam": 0.03}
    exact_model = local.fit_model(TRAIN_RATINGS, solver="exact", **settings)
    cg_model = local.fit_model(TRAIN_RATINGS, solver="cg", **settings)
    np.testing.assert_allclose(
        predict_pairs(cg_model, TEST_RATINGS), predict_pairs(exact_model, TEST_RATINGS), atol=0.02
    )


@pytest.mark.parametrize("settings", [{"rank": 3}, {"rank": 20, "weightCol": "plays"}], ids=str)
@pytest.mark.parametrize("cg_steps", [1, 2])
def test_item_aggregation_matches_solving_item_blocks(settings, cg_steps, monkeypatch):
    monkeypatch.setattr(implicit_als, "get_cg_step_count", lambda context, is_final: cg_steps)
    events = PAIRS.assign(plays=np.where(PLAY_COUNTS > 4, -1, PLAY_COUNTS))
    settings = settings | {"maxIter": 4, "numPartitions": 3, "ranking": "exposure"}
    expected = local.fit_model(events, **settings)

    def create_aggregating_plan(*arguments):
        return replace(create_plan(*arguments), aggregates_by_item=True)

    monkeypatch.setattr(registry, "create_plan", create_aggregating_plan)
    monkeypatch.setattr(BlockMatrix, "by_item", None)  # so that any use of item blocks fails
    actual = local.fit_model(events, **settings)
    np.testing.assert_allclose(
        collect_column(actual.tables.items, IMPLICIT_FACTORS),
        collect_column(expected.tables.items, IMPLICIT_FACTORS),
        atol=1e-3,
    )
    np.testing.assert_allclose(get_losses(actual), get_losses(expected), atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{}, {"missingScheme": "popularity"}, {"missingWeight": 0.9}, {"regParam": 0}],
    ids=str,
)
def test_one_preconditioned_cg_step_reaches_loss_of_two_plain_steps(settings, monkeypatch):
    ratings = generate_planted_ratings()
    settings = {"rank": 24, "maxIter": 6, "regParam": 0.01, "ranking": "exposure"} | settings
    two_step_losses = get_losses(local.fit_model(ratings, **settings))
    monkeypatch.setattr(implicit_als, "_SMALL_DATA_RATINGS", 0)
    one_step_losses = get_losses(local.fit_model(ratings, **settings))
    assert one_step_losses != two_step_losses
    # The last iteration has four steps in both fits.
    assert one_step_losses[-2] < 1.005 * two_step_losses[-2]


def create_events(*typed_times):
    """Return events of one pair, from (event type, timestamp) tuples."""
    return pd.DataFrame(typed_times, columns=["kind", "timestamp"]).assign(user=1, item=1)


@pytest.fixture(scope="module")
def two_view_model():
    events = create_events(("view", 1), ("view", 2))
    return local.fit_model(events, eventCol="kind", eventWeights={"view": 1, "buy": 5})


def test_update_adds_event_weight_once_when_batch_is_repeated(two_view_model):
    batch = create_events(("buy", 3))
    updated = local.update_model(local.update_model(two_view_model, batch), batch)
    assert local.get_interactions(updated, "weight") == {(1, 1): (7,)}


def test_update_adds_only_new_events_of_overlapping_batch(two_view_model):
    batch = create_events(("view", 1), ("view", 2), ("view", 9))
    updated = local.update_model(two_view_model, batch)
    assert local.get_interactions(updated, "weight") == {(1, 1): (3,)}


def test_update_rejects_event_type_without_weight(two_view_model):
    with pytest.raises(InputError, match=r"no weight for .* 'kind': cart"):
        local.update_model(two_view_model, create_events(("cart", 4)))


def test_fit_rejects_user_weights_that_vary_within_a_user():
    ratings = TRAIN_RATINGS.assign(user_weight=TRAIN_RATINGS.rating.abs())
    with pytest.raises(InputError, match="one finite, non-negative value for each id"):
        local.fit_model(ratings, userWeightCol="user_weight")


def test_evaluate_rejects_rmse_for_gals_and_suggests_ranking_metrics(split):
    train, test = split
    with pytest.raises(InputError, match=r"no rmse.*ndcg"):
        evaluate(GALS().fit(train), test, metrics=["rmse"])
