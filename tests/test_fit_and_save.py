"""`Recommender.fit` and `Recommender.save`. Only the last test starts a JVM."""

import os
import subprocess
import sys
from pathlib import Path

import local
import pyarrow as pa
import pytest
from local import assert_same_lists, open_store, save_model
from pyarrow import fs
from samples import generate_catalogue, generate_planted_ratings

from spark_cf import InputError, Recommender, load_model
from spark_cf.engine.blas import limit_blas_threads
from spark_cf.errors import ConflictError
from spark_cf.store import persistence

RATINGS = generate_planted_ratings().assign(timestamp=lambda rows: 10**9 + 3_600 * rows.index)
NEW_USER_RATINGS = RATINGS[:20].assign(user=500)
SETTINGS = {"rank": 8, "maxIter": 6}


def fit_reference_model(algorithm):
    with limit_blas_threads():  # as in the estimators: the thread count changes the rounding
        return local.fit_model(RATINGS, algorithm, **SETTINGS)


@pytest.fixture(scope="module")
def model():
    return fit_reference_model("gals")


def load_local_model(path):
    model, _ = persistence.load_version(open_store(path))
    return model


def update_store(path):
    """Apply a batch to the store at `path`, as another job would."""
    model, version_ref = persistence.load_version(open_store(path))
    updated = local.update_model(model, NEW_USER_RATINGS)
    persistence.save_version(updated, open_store(path), version_ref)
    return updated


@pytest.mark.parametrize("algorithm", ["gals", "eifcf", "cluma", "incpp"])
def test_fit_matches_batch_model_for_each_algorithm(algorithm):
    recommender = Recommender.fit(RATINGS, algorithm, **SETTINGS)
    assert_same_lists(recommender, fit_reference_model(algorithm))


def test_fit_accepts_arrow_table_with_custom_column_names(model):
    table = pa.Table.from_pandas(RATINGS.rename(columns={"user": "customer", "item": "sku"}))
    assert_same_lists(Recommender.fit(table, userCol="customer", itemCol="sku", **SETTINGS), model)


@pytest.mark.parametrize(
    ("events", "arguments", "expected_message"),
    [
        (RATINGS, {"algorithm": "gal"}, "Did you mean 'gals'"),
        (RATINGS, {"algorithm": None}, "Unknown algorithm"),
        (RATINGS, {"rnak": 8}, "Did you mean 'rank'"),
        (RATINGS, {"userCol": "customer"}, "no column 'customer'"),
        ("ratings.csv", {}, "must be a pandas DataFrame or an Arrow table, not builtins.str"),
    ],
)
def test_fit_raises_input_error_for_invalid_argument(events, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Recommender.fit(events, **arguments)


def test_recommender_without_store_has_no_version_and_cannot_reload(model):
    recommender = Recommender.from_model(model)
    assert recommender.version is None
    with pytest.raises(InputError, match="opened from a store"):
        recommender.reload()


def test_saved_store_can_be_opened_and_updated(model, tmp_path):
    Recommender.fit(RATINGS, **SETTINGS).save(tmp_path)
    recommender = Recommender.open(tmp_path)
    assert_same_lists(recommender, model)
    update_store(tmp_path)
    assert recommender.reload()
    assert_same_lists(recommender, local.update_model(model, NEW_USER_RATINGS))


def test_save_copies_opened_version_with_its_catalogue_and_variety(model, tmp_path):
    model = local.attach_catalogue(model, generate_catalogue())
    original = local.open_recommender(model, tmp_path / "original", variety=0.5)
    update_store(tmp_path / "original")
    original.save("copy", filesystem=fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))
    copy = Recommender.open(tmp_path / "copy")
    assert copy.recommend(3, maxPer={"genre": 2}) == original.recommend(3, maxPer={"genre": 2})
    copied_interactions = local.get_interactions(load_local_model(tmp_path / "copy"), "rating")
    assert copied_interactions == local.get_interactions(model, "rating")


def test_save_raises_conflict_error_after_another_job_wrote_unless_overwrite(model, tmp_path):
    recommender = Recommender.from_model(model)
    recommender.save(tmp_path)
    recommender.save(tmp_path)
    update_store(tmp_path)
    with pytest.raises(ConflictError):
        recommender.save(tmp_path)
    recommender.save(tmp_path, overwrite=True)
    assert open_store(tmp_path).list_versions() == [1, 2, 3, 4]


def test_save_to_opened_store_succeeds_only_after_reloading_latest_version(model, tmp_path):
    recommender = local.open_recommender(model, tmp_path)
    recommender.save(tmp_path)
    updated = update_store(tmp_path)
    with pytest.raises(ConflictError):
        recommender.save(tmp_path)
    recommender.reload()
    recommender.save(tmp_path)
    assert_same_lists(Recommender.open(tmp_path), updated)


def test_save_raises_conflict_error_if_opened_version_was_pruned(model, tmp_path):
    recommender = local.open_recommender(model, tmp_path / "original")
    save_model(model, tmp_path / "original")
    open_store(tmp_path / "original").prune_versions(1)
    with pytest.raises(ConflictError, match="has been pruned"):
        recommender.save(tmp_path / "copy")


PANDAS_SCRIPT = """
import sys
import pandas as pd
from spark_cf import Recommender

recommender = Recommender.fit(pd.read_parquet(sys.argv[1]), rank=4, maxIter=2)
assert len(recommender.recommend(3)) == 10
recommender.save(sys.argv[2])
assert not {"pyspark", "py4j"} & sys.modules.keys()
"""


def test_fit_and_save_need_neither_java_nor_pyspark(tmp_path):
    RATINGS.to_parquet(tmp_path / "ratings.parquet")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "PATH": ""}
    command = [
        sys.executable,
        "-c",
        PANDAS_SCRIPT,
        tmp_path / "ratings.parquet",
        tmp_path / "store",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_load_model_opens_store_saved_without_spark(spark, tmp_path):
    recommender = Recommender.fit(RATINGS, **SETTINGS)
    recommender.save(tmp_path)
    model = load_model(tmp_path, spark=spark)
    for user, entries in model.recommendForAllUsers(5).collect():
        assert recommender.recommend(user, 5) == [tuple(entry) for entry in entries]
    assert model.update(NEW_USER_RATINGS).recommendForUserSubset([500], 5).count() == 1
