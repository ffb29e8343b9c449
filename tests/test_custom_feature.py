"""A new item feature, defined in this file alone, through the whole life of a model."""

import json
import sys

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark import cloudpickle
from samples import collect_lists

from spark_cf import GALS, InputError, Recommender, load_model
from spark_cf.engine.columns import concat_rows
from spark_cf.ranking.explanation import explain_rows
from spark_cf.ranking.features import ItemFeature, Prior, register_feature, unregister_feature
from spark_cf.store.persistence import load_version
from spark_cf.training.update import delete_users

NEUTRAL_RATING = 3


class PolarisationFeature(ItemFeature):
    """The mean squared distance of an item's ratings from the neutral rating."""

    def compute_sums(self, interactions):
        item_indices = interactions.column_indices
        item_count = len(interactions.column_labels["key"])
        squares = (interactions.values["rating"] - NEUTRAL_RATING) ** 2
        return {
            "count": np.bincount(item_indices, minlength=item_count),
            "squares": np.bincount(item_indices, squares, item_count),
        }

    def compute_values(self, sums):
        return sums["squares"] / np.maximum(sums["count"], 1)


FEATURE = PolarisationFeature("polarisation", Prior(mean=0.0, std=1.0))

USER_COUNT = 2_000
ITEM_COUNT = 100
POLARISING_ITEM_COUNT = 20
EVENT_COUNT = 20_000
SAMPLE_USERS = list(range(30))
SETTINGS = {"rank": 4, "maxIter": 2, "numPartitions": 2}


def generate_events():
    """Generate uniform events, except that the latest tenth favours items rated only 1 or 5.

    Before that tenth, the variance of an item's ratings is all that predicts it.
    """
    rng = np.random.default_rng(0)
    timestamps = np.arange(EVENT_COUNT)
    is_polarised = (timestamps >= 0.9 * EVENT_COUNT) & (rng.random(EVENT_COUNT) < 0.6)
    items = rng.integers(np.where(is_polarised, POLARISING_ITEM_COUNT, ITEM_COUNT))
    extreme_ratings = rng.choice([1, 5], EVENT_COUNT)
    moderate_ratings = rng.choice([2, 3, 4], EVENT_COUNT)
    events = {
        "user": rng.integers(USER_COUNT, size=EVENT_COUNT),
        "item": items,
        "rating": np.where(items < POLARISING_ITEM_COUNT, extreme_ratings, moderate_ratings),
        "timestamp": timestamps,
    }
    return pd.DataFrame(events).drop_duplicates(["user", "item"])


EVENTS = generate_events()
BATCH = pd.DataFrame(
    {"user": USER_COUNT, "item": [50, ITEM_COUNT], "rating": [5, 1], "timestamp": EVENT_COUNT}
)


def get_stored_values(model):
    item_rows = concat_rows(model.tables.items.partitions.collect())
    return dict(zip(item_rows["id"].to_pylist(), item_rows[FEATURE.value_column], strict=True))


def compute_expected_values(events):
    squares = (events["rating"] - NEUTRAL_RATING) ** 2
    return pytest.approx(squares.groupby(events["item"]).mean().to_dict())


@pytest.fixture
def registered_feature():
    register_feature(FEATURE)
    yield
    unregister_feature(FEATURE.name)


@pytest.fixture(scope="module")
def model():
    """A model with the feature, which is unregistered again after the fit."""
    register_feature(FEATURE)
    try:
        return local.fit_model(EVENTS, **SETTINGS)
    finally:
        unregister_feature(FEATURE.name)


def test_fit_learns_weight_for_custom_feature_and_changes_lists(model):
    assert get_stored_values(model) == compute_expected_values(EVENTS)
    assert model.summary["blend"]["weights"]["polarisation"] > 0.3

    baseline = local.fit_model(EVENTS, **SETTINGS)
    assert "polarisation" not in baseline.summary["blend"]["weights"]
    assert local.recommend_items(model, SAMPLE_USERS) != local.recommend_items(
        baseline, SAMPLE_USERS
    )


def test_store_records_custom_feature_name_and_values(registered_feature, model, tmp_path):
    local.save_model(model, tmp_path)
    manifest = json.loads(next(tmp_path.glob("versions/*/*.json")).read_text())
    assert manifest["signals"]["blend"]["feature_names"][-1] == "polarisation"
    loaded_model, _ = load_version(local.open_store(tmp_path))
    assert get_stored_values(loaded_model) == get_stored_values(model)


def test_opening_store_raises_input_error_for_unregistered_feature(model, tmp_path):
    local.save_model(model, tmp_path)
    expected_message = "feature 'polarisation', which is not registered.*register_feature"
    with pytest.raises(InputError, match=expected_message):
        load_version(local.open_store(tmp_path))
    with pytest.raises(InputError, match=expected_message):
        Recommender.open(tmp_path)


def test_update_recomputes_custom_feature_for_old_and_new_items(registered_feature, model):
    updated_model = local.update_model(model, BATCH)
    assert get_stored_values(updated_model) == compute_expected_values(pd.concat([EVENTS, BATCH]))


def test_update_ignores_feature_registered_after_fit():
    model = local.fit_model(EVENTS[:500], **SETTINGS)
    register_feature(FEATURE)
    try:
        updated_model = local.update_model(model, BATCH, is_accepted=True)
    finally:
        unregister_feature(FEATURE.name)
    assert updated_model.parameters.blend.custom_feature_names == ()


def test_delete_users_erases_their_ratings_from_custom_feature(registered_feature, model):
    erased_model = delete_users(model, local.to_row_source([(3,)]))
    assert get_stored_values(erased_model) == compute_expected_values(EVENTS[EVENTS["user"] != 3])
    assert get_stored_values(erased_model) != get_stored_values(model)


def test_recommender_returns_batch_lists_with_custom_feature(registered_feature, model, tmp_path):
    local.assert_same_lists(local.open_recommender(model, tmp_path), model)


def test_explanation_has_named_part_for_custom_feature(registered_feature, model, tmp_path):
    recommender = local.open_recommender(model, tmp_path)
    ((item, score),) = recommender.recommend(0, 1)
    served_parts = recommender.explain(0, item)["parts"]
    assert served_parts["polarisation"] > 0
    assert sum(served_parts.values()) == pytest.approx(score, abs=1e-4)

    partitions, _ = explain_rows(model, local.to_row_source([(0, item)]))
    tables = [table for tables in partitions.collect() for table in tables]
    (batch_parts,) = pa.concat_tables(tables)["parts"].to_pylist()
    assert dict(batch_parts) == pytest.approx(served_parts, abs=1e-5)


def test_custom_feature_adds_nothing_for_item_without_events(registered_feature, model, tmp_path):
    catalogue = pd.DataFrame({"item": range(ITEM_COUNT + 1), "brand": "acme"})
    recommender = local.open_recommender(local.attach_catalogue(model, catalogue), tmp_path)
    assert "polarisation" not in recommender.explain(0, ITEM_COUNT)["parts"]


@pytest.mark.parametrize(
    ("feature", "expected_message"),
    [
        (PolarisationFeature("Trend", FEATURE.prior), "'Trend' is already in use"),
        (PolarisationFeature("rating", FEATURE.prior), "'rating' is already in use"),
        (PolarisationFeature("two words", FEATURE.prior), "must be an identifier"),
        (PolarisationFeature, "must be an instance of ItemFeature"),
    ],
)
def test_register_feature_rejects_invalid_feature(feature, expected_message):
    with pytest.raises(InputError, match=expected_message):
        register_feature(feature)


def test_unregister_feature_rejects_built_in_feature():
    with pytest.raises(InputError, match="No custom feature named 'trend'"):
        unregister_feature("trend")


@pytest.mark.parametrize(
    ("compute_values", "expected_message"),
    [
        (lambda self, sums: sums["count"] * np.nan, "non-finite value nan"),
        (lambda self, sums: 1.0, r"array of shape \(\)"),
    ],
)
def test_fit_raises_input_error_for_invalid_feature_values(
    registered_feature, monkeypatch, compute_values, expected_message
):
    monkeypatch.setattr(PolarisationFeature, "compute_values", compute_values)
    with pytest.raises(
        InputError, match=f"^compute_values of .*'polarisation'.*{expected_message}"
    ):
        local.fit_model(EVENTS[:500], **SETTINGS)


@pytest.fixture
def pickle_by_value():
    """Send this module's classes to the workers as Spark sends those of a user's main script."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.mark.slow
def test_spark_workers_compute_and_score_custom_feature_without_registering_it(
    spark, registered_feature, pickle_by_value, tmp_path
):
    GALS(placement="partitioned", **SETTINGS).fit(EVENTS).update(BATCH).save(tmp_path)
    stored_model, _ = load_version(local.open_store(tmp_path))
    assert get_stored_values(stored_model) == compute_expected_values(pd.concat([EVENTS, BATCH]))

    spark_model = load_model(tmp_path)
    lists = collect_lists(spark_model.recommendForUserSubset(SAMPLE_USERS, 5))
    recommender = Recommender.open(tmp_path)
    assert lists == {
        user: [item for item, _ in recommender.recommend(user, 5)] for user in SAMPLE_USERS
    }
    explanation = spark_model.explain(pd.DataFrame({"user": [0], "item": [lists[0][0]]})).first()
    assert explanation.parts["polarisation"] > 0
