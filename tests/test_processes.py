"""Child processes: spark-submit on a local cluster, concurrent jobs, and killed jobs."""

import json
import os
import signal
import sys
import time

import numpy as np
import pandas as pd
import pytest
from samples import collect_predictions, collect_ratings, generate_planted_ratings
from subprocesses import (
    CHILD_ENVIRONMENT,
    FAST_JVM_START_OPTION,
    PROJECT_ROOT,
    SPARK_CF,
    run_process,
    start_process,
    wait_for_exit,
)

from spark_cf import EIFCF, IncPlusPlus, load_model, read_ratings
from spark_cf.ml.estimators import ESTIMATORS

CLUSTER_PROPERTIES = {
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",
    "spark.executor.extraJavaOptions": FAST_JVM_START_OPTION,
}
DYNAMIC_ALLOCATION_PROPERTIES = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.executorIdleTimeout": "4s",
    "spark.dynamicAllocation.cachedExecutorIdleTimeout": "4s",
    "spark.dynamicAllocation.shuffleTracking.timeout": "4s",
}
POLL_INTERVAL_SECONDS = 0.002


@pytest.fixture
def ratings(spark, tmp_path):
    generate_planted_ratings().to_csv(tmp_path / "ratings.csv", index=False)
    return read_ratings(spark, tmp_path / "ratings.csv")


def submit_script(master, properties, script_path, *arguments):
    conf_flags = [f"--conf={name}={value}" for name, value in properties.items()]
    return run_process("spark-submit", "--master", master, *conf_flags, script_path, *arguments)


def start_update(directory, user):
    """Start an update of the store in `directory` with two ratings by `user`."""
    batch_path = directory / f"{user}.csv"
    if not batch_path.exists():
        batch_path.write_text(f"user,item,rating\n{user},1,4\n{user},2,2\n")
    return start_process(
        SPARK_CF, "update", "--store", directory / "store", "--input", batch_path, "--settle=0"
    )


def assert_predictions_close(actual_model, expected_model, pairs, tolerance):
    np.testing.assert_allclose(
        collect_predictions(actual_model, pairs),
        collect_predictions(expected_model, pairs),
        atol=tolerance,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "placement", "extra_settings"),
    # The test of executor loss covers EIFCF.
    [("gals", "partitioned", {}), ("cluma", "broadcast", {"exposureIter": 1})],
)
def test_train_on_local_cluster_matches_fit_on_driver(
    ratings, tmp_path, algorithm, placement, extra_settings
):
    settings = {"rank": 4, "maxIter": 2, "numPartitions": 2} | extra_settings
    stdout, stderr = submit_script(
        "local-cluster[2,1,1024]",
        CLUSTER_PROPERTIES,
        PROJECT_ROOT / "jobs" / "train.py",
        f"--input={tmp_path / 'ratings.csv'}",
        f"--store={tmp_path / 'store'}",
        f"--algorithm={algorithm}",
        f"--set=placement={placement}",
        *(f"--set={name}={value}" for name, value in settings.items()),
        "--json",
    )
    assert json.loads(stdout)["chosen"]["placement"] == placement
    assert " INFO " not in stderr
    expected_model = ESTIMATORS[algorithm](**settings).fit(ratings)
    assert_predictions_close(load_model(tmp_path / "store"), expected_model, ratings, 1e-4)


@pytest.mark.slow
def test_concurrent_updates_both_publish(ratings, tmp_path):
    IncPlusPlus().fit(ratings).save(tmp_path / "store")
    processes = [start_update(tmp_path, user) for user in ("first", "second")]
    for process in processes:
        _, stderr = wait_for_exit(process)
        assert all(line.startswith("[") for line in stderr.splitlines()), stderr  # only progress
    stored_pairs = collect_ratings(load_model(tmp_path / "store")).keys()
    assert {("first", "1"), ("second", "2")} <= stored_pairs


@pytest.mark.slow
def test_update_killed_while_writing_leaves_valid_store_and_can_be_repeated(
    spark, ratings, tmp_path
):
    store_directory = tmp_path / "store"
    model = IncPlusPlus().fit(ratings)
    model.save(store_directory)
    process = start_update(tmp_path, "new")
    while process.poll() is None and not list(store_directory.glob("data/00000002-*")):
        time.sleep(POLL_INTERVAL_SECONDS)
    os.killpg(process.pid, signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    expected_model = model.update(read_ratings(spark, tmp_path / "new.csv"))
    valid_states = (collect_ratings(model), collect_ratings(expected_model))
    assert collect_ratings(load_model(store_directory)) in valid_states

    wait_for_exit(start_update(tmp_path, "new"))
    stored_model = load_model(store_directory)
    assert collect_ratings(stored_model) == collect_ratings(expected_model)
    assert_predictions_close(stored_model, expected_model, ratings, 1e-5)


@pytest.mark.slow
def test_train_and_tune_recover_from_loss_of_all_executors(ratings, tmp_path):
    stdout, stderr = submit_script(
        "local-cluster[1,2,1024]",
        CLUSTER_PROPERTIES | DYNAMIC_ALLOCATION_PROPERTIES,
        PROJECT_ROOT / "tests" / "losing_nodes.py",
        tmp_path,
    )
    *log_lines, reports_line = (stderr + stdout).splitlines()
    train_report, tune_report = json.loads(reports_line)
    assert not [line for line in log_lines if line.startswith("Error")]
    assert train_report == {"exitCode": 0, "losses": 2, "exposure": 2, "ratings": 2, "restarts": 0}
    assert (tune_report["exitCode"], tune_report["losses"], tune_report["restarts"]) == (0, 1, 1)
    assert not list(tmp_path.glob("store/data/*checkpoints*"))
    expected_model = EIFCF(rank=4, maxIter=2, exposureIter=2, numPartitions=2).fit(ratings)
    assert_predictions_close(load_model(tmp_path / "store"), expected_model, ratings, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["user", "item"], ["item", "user"]], ids=["wide", "tall"])
def test_skewed_matrix_shape_trains_and_recommends_with_small_heap(tmp_path, columns):
    generator = np.random.default_rng(0)
    ids = np.c_[generator.integers(50, size=10**6), generator.integers(500_000, size=10**6)]
    rows = pd.DataFrame(ids, columns=columns)
    rows.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "small.toml").write_text('[spark]\n"spark.driver.memory" = "2g"\n')
    flags = ["--store", tmp_path / "store", "--config", tmp_path / "small.toml"]
    run_process(SPARK_CF, "train", "--input", tmp_path / "rows.parquet", "--set=maxIter=2", *flags)
    run_process(SPARK_CF, "recommend", "--output", tmp_path / "lists", *flags)
    assert len(pd.read_parquet(tmp_path / "lists")) == rows["user"].nunique()


def test_spark_command_without_java_prints_one_line_error(tmp_path):
    environment = CHILD_ENVIRONMENT | {"JAVA_HOME": str(tmp_path)}
    stdout, stderr = run_process(SPARK_CF, "demo", environment=environment, exit_code=1)
    assert stdout == ""
    assert stderr == "Error: Java was not found. Install Java 17 or newer, or set JAVA_HOME.\n"


def test_importing_app_loads_neither_pyspark_nor_numpy():
    script = "import sys, spark_cf.cli.app; print({'pyspark', 'numpy'} & sys.modules.keys())"
    stdout, _ = run_process(sys.executable, "-c", script)
    assert stdout == "set()\n"
