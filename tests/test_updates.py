"""Incremental updates: their accuracy, Inc++'s variants, and the event log that they store."""

import local
import numpy as np
import pandas as pd
import pytest
from local_factors import TEST_RATINGS, TRAIN_RATINGS, compute_rmse, predict_pairs
from samples import collect_predictions, collect_ratings, generate_planted_ratings

from spark_cf import GALS, InputError, load_model
from spark_cf.engine import placement
from spark_cf.store.persistence import load_version, save_version
from spark_cf.store.segments import MAX_SEGMENTS
from spark_cf.training.update import delete_users

NEW_USER = 999


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("eifcf", {}), ("eifcf", {"solver": "gibbs"}), ("cluma", {"numClusters": 3}), ("incpp", {})],
    ids=["eifcf", "gibbs", "cluma", "incpp"],
)
def test_update_lowers_rmse_to_within_tolerance_of_refit(algorithm, settings):
    ratings = generate_planted_ratings(users=400, items=120, noise=0.6)
    test = ratings[:2000]
    batch = ratings[2000:4000]
    initial_ratings = ratings[4000:]
    model = local.fit_model(initial_ratings, algorithm, **settings)
    refitted = local.fit_model(pd.concat([initial_ratings, batch]), algorithm, **settings)
    updated_rmse = compute_rmse(local.update_model(model, batch), test)
    assert updated_rmse < compute_rmse(model, test)
    assert updated_rmse < compute_rmse(refitted, test) + 0.01


def test_update_skips_item_until_its_count_grows_by_item_growth():
    model = local.fit_model(TRAIN_RATINGS, "incpp")
    rating_counts = TRAIN_RATINGS["item"].value_counts()
    popular_item = rating_counts.idxmax()
    skipped_count = 0
    for user in range(1000, 1000 + rating_counts.max()):
        model = local.update_model(model, [(user, popular_item, 3.0)])
        counts = model.last_update.to_dict()
        if counts["itemsSolved"]:
            break
        skipped_count += counts["itemsSkipped"]
    assert skipped_count + 1 == np.ceil(rating_counts.max() / 10)


def test_incpp_moves_known_rows_only_in_proportion_to_dynamic_weight():
    new_user_ratings = pd.DataFrame({"user": NEW_USER, "item": range(30), "rating": 6.0})
    batch = pd.concat([TEST_RATINGS, new_user_ratings])
    unrated_pair = pd.DataFrame({"user": [NEW_USER], "item": [40]})
    unclipped_pairs = TRAIN_RATINGS[TRAIN_RATINGS["rating"].between(3, 4.5)]
    variants = {
        "incrmf": {"solver": "incrmf"},
        "static": {"solver": "sgd", "staticWeight": 1},
        "combined": {"solver": "sgd", "staticWeight": 0.4},
        "dynamic": {"solver": "sgd", "staticWeight": 0},
    }
    changes = {}
    update_counts = {}
    for name, settings in variants.items():
        model = local.fit_model(TRAIN_RATINGS, "incpp", **settings)
        updated = local.update_model(model, batch)
        previous_predictions = predict_pairs(model, unclipped_pairs)
        changes[name] = predict_pairs(updated, unclipped_pairs) - previous_predictions
        update_counts[name] = updated.last_update.to_dict()
        assert predict_pairs(updated, unrated_pair) > predict_pairs(model, unrated_pair)
    assert np.abs(changes["incrmf"]).max() < 1e-5
    assert np.abs(changes["static"]).max() < 1e-5
    assert np.abs(changes["dynamic"]).mean() > 0.01
    np.testing.assert_allclose(changes["combined"], 0.6 * changes["dynamic"], atol=1e-4)
    assert update_counts["dynamic"]["stepsSkipped"] > 0


def test_incpp_update_equals_refit_above_refresh_threshold():
    model = local.fit_model(TRAIN_RATINGS, "incpp", refreshShare=0.2)
    refreshed = local.update_model(model, TEST_RATINGS)
    refitted = local.fit_model(pd.concat([TRAIN_RATINGS, TEST_RATINGS]), "incpp")
    assert refreshed.summary["lastUpdate"]["refreshed"]
    np.testing.assert_allclose(
        predict_pairs(refreshed, TEST_RATINGS), predict_pairs(refitted, TEST_RATINGS), atol=1e-4
    )


def test_incpp_update_does_not_refit_when_refresh_is_disabled():
    model = local.fit_model(TRAIN_RATINGS, "incpp", refreshShare=0.2, refresh=False)
    assert "refreshed" not in local.update_model(model, TEST_RATINGS).summary["lastUpdate"]


def test_typed_properties_match_summary_after_update_and_deletion():
    model = local.fit_model(TRAIN_RATINGS, "incpp", rank=3, exposureRank=5)
    assert model.implicit_rank == 5
    assert model.selected_settings == model.summary["chosen"]
    assert model.last_update.to_dict() == {}

    updated = local.update_model(model, [(NEW_USER, 1, 3.0), (NEW_USER, 2, 4.0)])
    assert updated.last_update.to_dict() == updated.summary["lastUpdate"]
    assert updated.last_update.deleted_count == 0
    assert delete_users(updated, local.to_row_source([(NEW_USER,)])).last_update.deleted_count == 2


def test_update_widens_id_type_when_new_id_overflows(frame):
    model = GALS().fit(frame([(1, 1)], "user int, item int"))
    updated = model.update(frame([(2**40, 2, 1.0)]))
    assert [dtype for _, dtype in updated.ratings.dtypes[:2]] == ["bigint", "int"]


def test_delete_users_rejects_deleting_all_ratings():
    with pytest.raises(InputError, match="every rating"):
        delete_users(local.fit_model([(1, 1)]), local.to_row_source([(1,)]))


def test_save_appends_small_batches_as_segments_and_compacts_large_batch(tmp_path):
    local.save_model(local.fit_model(TRAIN_RATINGS, rank=2), tmp_path)
    store = local.open_store(tmp_path)

    def update_store(batch):
        model, version_ref = load_version(store)
        save_version(local.update_model(model, batch), store, version_ref)
        return [segment.row_count for segment in store.read_manifest().events]

    batch_count = 12
    for index in range(batch_count):
        base_row_count, *appended_row_counts = update_store([(1000 + index, 1, 3.0)])
        assert base_row_count == len(TRAIN_RATINGS)
        assert sum(appended_row_counts) == index + 1
        assert len(appended_row_counts) < MAX_SEGMENTS
    assert update_store(TEST_RATINGS) == [len(TRAIN_RATINGS) + batch_count + len(TEST_RATINGS)]


def test_repeated_batch_does_not_revert_correction_without_timestamp():
    timestamped_batch = [(1, 1, 2.0, 10)]
    corrected = local.update_model(local.fit_model(timestamped_batch), [(1, 1, 5.0)])
    model = local.update_model(corrected, timestamped_batch)
    assert local.get_interactions(model, "rating") == {(1, 1): (5.0,)}


@pytest.mark.slow
def test_update_moves_model_to_workers_when_batch_exceeds_driver_limit(
    split, frame, tmp_path, monkeypatch
):
    train, test = split
    GALS(rank=3).fit(train).save(tmp_path)
    model = load_model(tmp_path).update(frame([(NEW_USER, 1, 3.0)]))
    expected = model.update(test)
    monkeypatch.setattr(placement, "MAX_DRIVER_RATINGS", 3000)
    monkeypatch.setattr(placement, "_fits_in_one_process", lambda *_: False)
    distributed = model.update(test)
    distributed.save(tmp_path)
    assert distributed.state.get_event_log().plan.placement == "broadcast"
    assert collect_ratings(load_model(tmp_path)) == collect_ratings(expected)
    np.testing.assert_allclose(
        collect_predictions(distributed, test), collect_predictions(expected, test), rtol=1e-3
    )
