"""Every placement fits the same model, and releases the Spark resources that it used."""

import gc
from pathlib import Path

import numpy as np
import pytest
from chispa import assert_df_equality
from pyspark.sql import functions as F
from samples import (
    ESTIMATOR_CASES,
    collect_lists,
    collect_predictions,
    collect_ratings,
    mark_slow_except,
)

from spark_cf import GALS, evaluate, load_model
from spark_cf.engine import placement
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.model.blend import Blend
from spark_cf.spark import classic, local_files, remote_partitioned, resources
from spark_cf.spark.internals import get_temp_directory
from spark_cf.spark.lifetime import wait_for_releases
from spark_cf.spark.rdd_partitioned import RDDPartitioned
from spark_cf.spark.sessions import get_backend


def create_small_estimator(estimator_name, **overrides):
    estimator_class, settings = ESTIMATOR_CASES[estimator_name]
    settings = settings | {"rank": 8, "maxIter": 2, "numPartitions": 2}
    if estimator_name != "gals":
        settings |= {"exposureIter": 1, "exposureRank": 8}
    return estimator_class(**settings | overrides)


def treat_all_data_as_large(monkeypatch):
    monkeypatch.setattr(classic, "MAX_DRIVER_RATINGS", 0)
    monkeypatch.setattr(placement, "MAX_DRIVER_RATINGS", 0)


def release_unused_resources():
    gc.collect()
    wait_for_releases()


def list_cached_rdds(spark):
    release_unused_resources()
    return set(spark.sparkContext._jsc.getPersistentRDDs().keys())


def list_temp_paths(spark):
    release_unused_resources()
    return set(Path(get_temp_directory(spark.sparkContext)).iterdir())


@pytest.mark.parametrize("estimator_name", mark_slow_except("gals", ESTIMATOR_CASES))
def test_every_placement_gives_same_predictions_and_lists(estimator_name, split):
    train, holdout = split
    # test_blend.py covers the blend in each placement.
    ranking = "exposure" if estimator_name == "gals" else "combined"

    def fit_and_update(placement_name):
        estimator = create_small_estimator(
            estimator_name, placement=placement_name, ranking=ranking
        )
        model = estimator.fit(train)
        assert model.summary.chosen["placement"] == placement_name
        updated_model = model.update(holdout.where("user < 20"))
        predictions = [
            collect_predictions(model, holdout),
            collect_predictions(updated_model, holdout),
        ]
        return predictions, collect_lists(updated_model.recommendForAllUsers(3))

    remote_placements = ["partitioned"]
    if estimator_name in ("gibbs", "incpp"):  # test_processes.py broadcasts the others.
        remote_placements.append("broadcast")
    expected_predictions, expected_lists = fit_and_update("driver")
    for placement_name in remote_placements:
        predictions, lists = fit_and_update(placement_name)
        np.testing.assert_allclose(predictions, expected_predictions, atol=1e-4)
        assert lists == expected_lists


@pytest.mark.slow
def test_distributed_ingestion_and_storage_match_driver_results(split, tmp_path, monkeypatch):
    string_user = F.concat(F.lit("u"), "user")
    train, holdout = (ratings.withColumn("user", string_user) for ratings in split)
    # One duplicate pair, so that only one partition has duplicates to resolve.
    train = train.union(train.limit(1)).withColumn("timestamp", F.lit(10**9))
    driver_model = create_small_estimator("eifcf", maxIter=1).fit(train)
    expected_model = driver_model.update(holdout).deleteUsers(["u1"])

    treat_all_data_as_large(monkeypatch)
    monkeypatch.setattr(classic, "is_local_master", lambda _: False)  # So that Spark does the I/O.
    create_small_estimator("eifcf", maxIter=1, placement="partitioned").fit(train).save(tmp_path)
    load_model(tmp_path).update(holdout).deleteUsers(["u1"]).save(tmp_path)
    model = load_model(tmp_path)
    assert isinstance(model.state.tables.users.partitions, RDDPartitioned)
    assert evaluate(model, holdout) == pytest.approx(evaluate(expected_model, holdout), rel=1e-4)
    assert_df_equality(model.ratings, expected_model.ratings, ignore_row_order=True)
    assert collect_lists(model.similarItems(2)) == collect_lists(expected_model.similarItems(2))


@pytest.mark.slow
def test_partitioned_users_with_broadcast_items_match_driver_results(split, monkeypatch):
    train, holdout = split

    def collect_results(model):
        return (
            collect_lists(model.recommendForUserSubset([3, 4, -1], 3)),
            collect_lists(model.recommendForItemSubset([5], 3)),
            round(evaluate(model, holdout, metrics=["ndcg"])["ndcg"], 4),
        )

    expected = collect_results(create_small_estimator("gals").fit(train))
    broadcast_model = create_small_estimator("gals", placement="broadcast").fit(train)
    assert collect_results(broadcast_model) == expected

    # This limit is between the sizes of the item table and the user table.
    monkeypatch.setattr(resources, "_MAX_BROADCAST_BYTES", 7_000)
    monkeypatch.setattr(Blend, "estimate_floats_per_item", lambda *_: 0)
    model = create_small_estimator("gals").fit(train)
    assert not model.state.tables.users.partitioner.on_driver
    assert model.state.tables.items.partitioner.on_driver
    assert collect_results(model) == expected


def test_cross_reduce_merges_in_order_with_bounded_fan_in(spark, monkeypatch):
    monkeypatch.setattr(remote_partitioned, "_MERGE_FAN_IN", 2)
    left = LocalPartitioned(["a", "b"])
    right = LocalPartitioned(["1", "2", "3"])
    merged = get_backend(spark).reduce_cross_product(
        left, right, str.__add__, lambda results: f"({' '.join(results)})"
    )
    assert merged.collect() == ["((a1 a2) (a3))", "((b1 b2) (b3))"]


@pytest.mark.slow
def test_repeated_fits_retain_only_resources_of_referenced_model(spark, split):
    initial_rdds = list_cached_rdds(spark)
    initial_paths = list_temp_paths(spark)
    placement_names = ["driver", "driver", "driver", "broadcast"] * 5
    placement_names[3] = "partitioned"
    for seed, placement_name in enumerate(placement_names):
        model = GALS(rank=4, maxIter=1, seed=seed, placement=placement_name).fit(split[0])
    assert len(list_cached_rdds(spark) - initial_rdds) == 1  # The last model's event log.
    assert list_temp_paths(spark) <= initial_paths
    del model
    assert list_cached_rdds(spark) <= initial_rdds


@pytest.mark.slow
def test_prediction_dataframe_is_usable_after_model_is_collected(split):
    train, holdout = split
    predictions = GALS(rank=4, maxIter=1, placement="partitioned").fit(train).transform(holdout)
    predictions = predictions.select("prediction")  # The original references its model.
    release_unused_resources()
    assert predictions.where("prediction is not null").count() == holdout.count()


@pytest.mark.slow
def test_array_file_is_deleted_only_when_no_dataframe_uses_it(spark, split, monkeypatch):
    train, holdout = split

    def fit_and_transform(seed):
        return GALS(rank=4, maxIter=1, seed=seed).fit(train).transform(holdout).select("*")

    def list_array_files():
        return {path for path in list_temp_paths(spark) if path.suffix == ".arrays"}

    initial_files = list_array_files()
    predictions = fit_and_transform(seed=0)
    (used_file,) = list_array_files() - initial_files
    expected_rows = predictions.collect()
    assert fit_and_transform(seed=1).collect() != expected_rows
    (unused_file,) = list_array_files() - initial_files - {used_file}

    # Each new broadcast triggers a JVM collection, which need not clear every weak reference.
    monkeypatch.setattr(local_files, "_GC_INTERVAL_BYTES", 0)
    assert any(
        fit_and_transform(seed=2) and unused_file not in list_array_files() for _ in range(10)
    )
    assert used_file in list_array_files()
    assert predictions.collect() == expected_rows

    monkeypatch.setattr(local_files, "can_use_local_files", lambda _: False)
    existing_files = list_array_files()
    assert_df_equality(fit_and_transform(seed=0), predictions)
    assert list_array_files() <= existing_files


@pytest.mark.slow
def test_lineage_depth_and_cache_count_do_not_grow_with_iterations_or_updates(spark, split, frame):
    """Two steps reveal any growth on Spark. test_accuracy.py runs a hundred without it."""

    def measure_footprint(step_count):
        initial_rdds = list_cached_rdds(spark)
        estimator = GALS(rank=4, maxIter=step_count, placement="partitioned", numPartitions=1)
        model = estimator.fit(split[0])
        for new_user in range(1000, 1000 + step_count):
            model = model.update(frame([(new_user, 1, 3.0)]))
        state = model.state
        rdds = (state.get_event_log().events.rdd, state.tables.users.partitions.rdd)
        lineage_depths = [len(rdd.toDebugString().splitlines()) for rdd in rdds]
        return lineage_depths, len(list_cached_rdds(spark) - initial_rdds)

    assert measure_footprint(2) == measure_footprint(1)


def test_transfer_through_files_preserves_results_and_removes_directories(
    spark, split, monkeypatch
):
    train, holdout = split

    def collect_results():
        model = create_small_estimator("gals", placement="driver").fit(train).update(holdout)
        return collect_ratings(model), collect_lists(model.recommendForAllUsers(3))

    expected = collect_results()
    initial_paths = list_temp_paths(spark)
    treat_all_data_as_large(monkeypatch)
    monkeypatch.setattr(placement, "_MAX_DRIVER_RESULTS", 0)
    assert collect_results() == expected
    assert not any(path.is_dir() for path in list_temp_paths(spark) - initial_paths)
