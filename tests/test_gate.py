"""The validation package: harmful batches and models are rejected, and valid ones are not."""

from dataclasses import replace

import local
import numpy as np
import pandas as pd
import pytest
from samples import generate_planted_ratings

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.errors import HeldError, InputError
from spark_cf.operations.rollback import rollback
from spark_cf.operations.train import GateOptions, retrain, train
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.persistence import VersionRef, load_version, save_version
from spark_cf.training import update
from spark_cf.validation.result import PASSED, CheckResult, FailureCode
from spark_cf.validation.scale_checks import check_mean_rating

SECONDS_PER_DAY = 86_400
START_TIME = 1_709_251_200
TIME_IN_2200 = 7_258_118_400
TRAINING_ROW_COUNT = 7000
NEW_ITEM = 999
UNKNOWN_USER = -1
TOLERANCE = 0.01

RATINGS = generate_planted_ratings(users=400, items=200, density=0.1, noise=0.5).assign(
    rating=lambda rows: rows.rating.round().clip(1, 5),
    timestamp=lambda rows: START_TIME + 600 * rows.index,
)
TRAINING_ROWS = RATINGS[:TRAINING_ROW_COUNT]
BATCH = RATINGS[TRAINING_ROW_COUNT:]
UNDERFIT_SETTINGS = {"rank": 1, "exposureRank": 1, "regParam": 1000}
FAST_FIT_SETTINGS = {"algorithm": "incpp", "ranking": "rating", "maxIter": 1}

TAIL_ITEMS = TRAINING_ROWS["item"].value_counts().index[-5:]
SHILLING_BATCH = pd.DataFrame(
    [(user, item, 5.0, BATCH.timestamp.min()) for user in range(1000, 1300) for item in TAIL_ITEMS],
    columns=RATINGS.columns,
)
SINGLE_TARGET_BATCH = SHILLING_BATCH[SHILLING_BATCH["item"] == TAIL_ITEMS[0]]


@pytest.fixture(scope="module")
def model():
    return local.fit_model(TRAINING_ROWS, "eifcf")


def create_store(path, *models):
    """Return a store with one version for each of `models`."""
    store = local.open_store(path)
    version_ref = VersionRef()
    for model in models:
        _, version_ref = save_version(model, store, version_ref)
    return store


def run_retrain(store, setting_changes, holdout=None, force=False):
    options = GateOptions(TOLERANCE, force)
    return retrain(store, load_version(store), setting_changes, holdout, options)


def append_row(rows, **values):
    """Return `rows` and one more row, from user 77777, that has `values`."""
    return pd.concat([rows, rows[:1].assign(user=77777, **values)])


def scale_ratings(rows, factor):
    return rows.assign(rating=rows.rating * factor)


def test_check_result_report_has_reason_only_on_failure():
    failure = CheckResult(FailureCode.INCONCLUSIVE, "Too few users.", {"users": 3})
    assert PASSED.to_report("a holdout") == {"basis": "a holdout", "passed": True}
    assert failure.to_report("a holdout") == {
        "basis": "a holdout",
        "users": 3,
        "passed": False,
        "reason": "Too few users.",
    }


def test_check_mean_rating_allows_larger_shift_for_small_sample():
    stored_scale = {"stored_mean": 3, "stored_std": 1, "stored_range": (1, 5)}
    assert check_mean_rating(4.2, **stored_scale).code is FailureCode.RATING_SCALE_MISMATCH
    assert check_mean_rating(4.2, **stored_scale, sample_size=16).passed


@pytest.mark.parametrize(
    ("batch", "expected_message"),
    [
        (
            append_row(BATCH, rating=9999),
            r"1 row has an impossible rating, such as 9999 \(user 77777",
        ),
        (append_row(BATCH, rating=-99), "impossible rating"),
        (scale_ratings(BATCH, 20), "impossible rating"),
        (scale_ratings(BATCH, 2), "impossible rating"),
        (scale_ratings(BATCH, 0.2), "another scale"),
        (append_row(BATCH, timestamp=TIME_IN_2200), "impossible time, such as 2200-01-01"),
        (append_row(BATCH, timestamp=16), "impossible time, such as 1970-01-01"),
        (SHILLING_BATCH, "flood of new accounts: 300"),
        (pd.concat([BATCH, SHILLING_BATCH]), "flood"),
        (SINGLE_TARGET_BATCH, "flood"),
    ],
)
def test_update_raises_held_error_for_anomalous_batch_unless_accepted(
    model, batch, expected_message
):
    with pytest.raises(HeldError, match=expected_message):
        local.update_model(model, batch)
    updated_model = local.update_model(model, batch, is_accepted=True)
    assert updated_model.size.ratings == len(TRAINING_ROWS) + len(batch)


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(BATCH, id="typical batch"),
        pytest.param(RATINGS.assign(user=RATINGS.user + 1000), id="user count doubles"),
        pytest.param(append_row(BATCH, rating=0.5), id="rating just below stored range"),
        pytest.param(BATCH[BATCH.rating == 1][:5], id="few low ratings"),
        pytest.param(
            pd.concat([SINGLE_TARGET_BATCH, RATINGS.drop_duplicates("user")]).assign(item=NEW_ITEM),
            id="new item popular with all users",
        ),
    ],
)
def test_update_applies_valid_batch(model, batch):
    assert local.update_model(model, batch).size.ratings > len(TRAINING_ROWS)


@pytest.mark.parametrize("factor", [60, 1 / 3600])
def test_update_raises_held_error_for_weights_in_another_unit(factor):
    plays = RATINGS[["user", "item"]].assign(weight=1 + RATINGS.index % 4)
    weighted_model = local.fit_model(plays[:TRAINING_ROW_COUNT])
    batch = plays[TRAINING_ROW_COUNT:].assign(weight=lambda rows: factor * rows.weight)
    with pytest.raises(HeldError, match="another unit"):
        local.update_model(weighted_model, batch)


def test_update_raises_held_error_when_training_loss_increases(model, monkeypatch):
    apply_changes = update.apply_changes

    def apply_changes_and_shift_biases(*arguments, **keywords):
        updated_model = apply_changes(*arguments, **keywords)
        users, items = updated_model.tables
        items = items.map(lambda rows: rows | {"bias": rows["bias"] + 1})
        return replace(updated_model, tables=EntityTables(users, items))

    monkeypatch.setattr(update, "apply_changes", apply_changes_and_shift_biases)
    with pytest.raises(HeldError, match=r"predicted ratings of \d+ sampled users worse"):
        local.update_model(model, BATCH)


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        (append_row(TRAINING_ROWS, rating=9999), r"9999 \(user 77777.*ratingRange"),
        (pd.concat([TRAINING_ROWS, scale_ratings(BATCH[:200], 20)]), "200 rows have"),
        (append_row(TRAINING_ROWS, timestamp=TIME_IN_2200), "impossible time(?!.*ratingRange)"),
    ],
)
def test_fit_raises_held_error_for_out_of_range_values_unless_skipped(rows, expected_message):
    with pytest.raises(HeldError, match=expected_message):
        local.fit_model(rows, "incpp")
    summary = local.fit_model(rows, handleInvalid="skip", **FAST_FIT_SETTINGS).summary
    assert summary["droppedRows"] == len(rows) - len(TRAINING_ROWS)


def test_fit_accepts_long_tailed_ratings():
    amounts = np.random.default_rng(0).lognormal(0, 1.5, len(TRAINING_ROWS))
    fitted_model = local.fit_model(TRAINING_ROWS.assign(rating=amounts), **FAST_FIT_SETTINGS)
    assert fitted_model.size.ratings == len(TRAINING_ROWS)


def test_fit_uses_rating_range_instead_of_outlier_detection_when_set():
    rows = append_row(TRAINING_ROWS, rating=99)
    assert local.fit_model(rows, ratingRange=(0, 100), **FAST_FIT_SETTINGS).size.users == 401
    with pytest.raises(HeldError, match="impossible rating, such as 5"):
        local.fit_model(TRAINING_ROWS, ratingRange=(0, 4), **FAST_FIT_SETTINGS)


def test_time_decay_ignores_single_late_timestamp():
    settings = {"halfLifeDays": 60, "rank": 4, "regParam": 0.02, "popularityWeight": 0}
    clicks = TRAINING_ROWS.drop(columns="rating")
    clicks_with_outlier = append_row(clicks, timestamp=START_TIME + 500 * SECONDS_PER_DAY)
    expected = local.recommend_items(local.fit_model(clicks, **settings))
    actual = local.recommend_items(local.fit_model(clicks_with_outlier, **settings))
    overlaps = [len(set(expected[user]) & set(actual[user])) for user in expected]
    assert np.mean(overlaps) > 8


def test_rollback_restores_lists_after_attack_with_or_without_dropping_batch(model, tmp_path):
    users = [*range(400), UNKNOWN_USER]
    attack = SHILLING_BATCH.assign(item=SHILLING_BATCH["item"].replace(TAIL_ITEMS[0], NEW_ITEM))
    attacked_model = local.update_model(model, attack, name="attack", is_accepted=True)
    store = create_store(tmp_path, model, attacked_model)
    expected_lists = local.recommend_items(model, users)
    assert local.recommend_items(attacked_model, users) != expected_lists

    rollback(store)
    restored_model, _ = load_version(store)
    assert local.recommend_items(restored_model, users) == expected_lists
    assert restored_model.size == attacked_model.size
    updated_model = local.update_model(restored_model, BATCH)
    cold_user_list = local.recommend_items(updated_model, [UNKNOWN_USER])[UNKNOWN_USER]
    assert set(cold_user_list).isdisjoint({*TAIL_ITEMS, NEW_ITEM})

    rollback(store, drop_batch="attack")
    clean_model, _ = load_version(store)
    assert local.recommend_items(clean_model, users) == expected_lists
    assert local.get_interactions(clean_model) == local.get_interactions(model)


@pytest.mark.parametrize(
    "batch",
    [
        pytest.param(BATCH[:0], id="empty"),
        pytest.param(BATCH[:5], id="five rows"),
        pytest.param(BATCH, id="many rows"),
        pytest.param(
            RATINGS[RATINGS.user < 20].assign(user=lambda rows: rows.user + 1000),
            id="only new users",
        ),
    ],
)
def test_retrain_rejects_only_worse_settings_after_any_batch(model, batch, tmp_path):
    store = create_store(tmp_path, local.update_model(model, batch))
    report = run_retrain(store, UNDERFIT_SETTINGS)
    assert not report["published"]
    assert "rmse" in report["gate"]["worse"]
    assert run_retrain(store, {"seed": 1})["published"]


def test_retrain_with_too_few_users_is_rejected_unless_forced(tmp_path):
    small_model = local.fit_model(TRAINING_ROWS[TRAINING_ROWS.user < 10], "eifcf")
    store = create_store(tmp_path, small_model)
    assert "cannot evaluate" in run_retrain(store, {"seed": 1})["gate"]["reason"]
    assert run_retrain(store, {"seed": 1}, force=True)["published"]


def test_retrain_rejects_holdout_that_is_too_small_or_has_no_known_users(model, tmp_path):
    store = create_store(tmp_path, model)
    report = run_retrain(store, UNDERFIT_SETTINGS, local.to_row_source(BATCH[:5]))
    assert "cannot evaluate" in report["gate"]["reason"]
    unknown_user_rows = local.to_row_source(BATCH.assign(user=BATCH.user + 5000))
    with pytest.raises(InputError, match="No row of the holdout"):
        run_retrain(store, UNDERFIT_SETTINGS, unknown_user_rows)


@pytest.mark.parametrize(
    ("rows", "setting_values", "expected_reason"),
    [
        (RATINGS, UNDERFIT_SETTINGS, "worse"),
        (BATCH, {}, "truncated"),
        (scale_ratings(RATINGS, 20), {}, "another scale"),
        (RATINGS.rename(columns={"user": "item", "item": "user"}), {}, "swapped"),
        (RATINGS, {}, ""),
    ],
)
def test_train_publishes_only_when_export_and_model_checks_pass(
    model, tmp_path, rows, setting_values, expected_reason
):
    store = create_store(tmp_path, model)
    algorithm = ALGORITHMS["eifcf"]
    settings = algorithm.settings_class.from_dict(setting_values)
    export = local.to_row_source(rows)
    options = GateOptions(TOLERANCE)
    report = train(store, export, ["export"], IngestionState(), algorithm, settings, options)
    assert store.get_latest_version() == report["version"] == (1 if expected_reason else 2)
    assert expected_reason in report["gate"].get("reason", "")
