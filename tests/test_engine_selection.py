"""The choice between the local engine and Spark, and the equivalence of their outputs."""

import json
import os
import sys

import pytest
from chispa import assert_df_equality
from cli_runner import CommandRunner
from subprocesses import CHILD_ENVIRONMENT, SPARK_CF, run_process

from spark_cf.cli import engine_selection, spark_environment
from spark_cf.cli.config import resolve_invocation
from spark_cf.cli.engine_selection import should_use_spark
from spark_cf.engine import local_backend, placement
from spark_cf.errors import InputError

FAST_SETTINGS = "--set rank=4 --set maxIter=2"
TRAIN_FLAGS = {"input": "train.csv", "store": "store"}
SPARK_VARIABLES = (
    "PYSPARK_GATEWAY_PORT",
    "SPARK_REMOTE",
    "SPARK_CONF_DIR",
    "PYSPARK_SUBMIT_ARGS",
    "HADOOP_CONF_DIR",
    "YARN_CONF_DIR",
)

# Runs each argument as a command line, and then prints the Spark modules that were imported.
RUN_COMMANDS_SCRIPT = """
import json, shutil, sys
from spark_cf.cli.app import build_app
assert shutil.which("java") is None
for command_line in sys.argv[1:]:
    assert not build_app()([*command_line.split(), "--json"], standalone_mode=False), command_line
print(json.dumps(sorted({"pyspark", "py4j"} & sys.modules.keys())))
"""


@pytest.fixture
def local_cli(tmp_path, monkeypatch):
    """A runner in a working directory with sample files, where Spark is not configured."""
    monkeypatch.chdir(tmp_path)
    for name in (*SPARK_VARIABLES, "SPARK_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(spark_environment, "get_active_session", lambda: None)
    return CommandRunner(tmp_path, "local")


@pytest.fixture
def environment_without_java(tmp_path):
    environment = {
        name: value
        for name, value in CHILD_ENVIRONMENT.items()
        if name not in (*SPARK_VARIABLES, "JAVA_HOME")
    }
    (tmp_path / "no_programs").mkdir()
    return environment | {"PATH": os.fspath(tmp_path / "no_programs")}


def selects_spark(command, **flags):
    return should_use_spark(resolve_invocation(command, flags))


def test_auto_selects_local_engine_for_small_or_missing_local_files(local_cli):
    assert not selects_spark("train", **TRAIN_FLAGS)
    assert not selects_spark("train", **TRAIN_FLAGS, set=["placement=driver"])
    assert not selects_spark("train", input="missing.csv", store="store")
    assert not selects_spark("recommend", store="store", output="./shop.recs")
    assert not selects_spark("export", store="store", output="model.npz")


@pytest.mark.parametrize("variable", SPARK_VARIABLES)
def test_auto_selects_spark_if_environment_configures_it(local_cli, monkeypatch, variable):
    monkeypatch.setenv(variable, "value")
    assert selects_spark("train", **TRAIN_FLAGS)
    assert not selects_spark("train", **TRAIN_FLAGS, engine="local")


def test_auto_selects_spark_if_spark_home_has_default_properties(local_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    assert not selects_spark("train", **TRAIN_FLAGS)
    local_cli.write_file("conf/spark-defaults.conf", "")
    assert selects_spark("train", **TRAIN_FLAGS)


def test_auto_selects_spark_if_session_is_active(spark):
    assert selects_spark("versions", store="store")


def test_engine_flag_overrides_config_file(local_cli):
    local_cli.write_file("properties.toml", '[spark]\n"spark.sql.shuffle.partitions" = 2')
    local_cli.write_file("engine.toml", '[train]\nengine = "spark"')
    for config_path in ("properties.toml", "engine.toml"):
        assert selects_spark("train", **TRAIN_FLAGS, config=config_path)
        assert not selects_spark("train", **TRAIN_FLAGS, config=config_path, engine="local")
    with pytest.raises(InputError, match="Did you mean 'local'"):
        selects_spark("train", **TRAIN_FLAGS, engine="locl")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("train", TRAIN_FLAGS | {"input": "shop.ratings"}),
        ("train", TRAIN_FLAGS | {"items": "shop.items"}),
        ("train", TRAIN_FLAGS | {"input": "s3://bucket/ratings.csv"}),
        ("train", TRAIN_FLAGS | {"set": ["placement=broadcast"]}),
        ("versions", {"store": "hdfs:///store"}),
        ("versions", {"store": "store", "report": "hdfs:///report.json"}),
        ("recommend", {"store": "store", "output": "shop.recs"}),
        ("recommend", {"store": "store", "output": "recs", "output_format": "table"}),
        ("generate", {"output": "ratings"}),
    ],
)
def test_auto_selects_spark_for_tables_remote_paths_and_distributed_work(local_cli, command, flags):
    assert selects_spark(command, **flags)


def test_auto_selects_spark_if_input_or_lists_exceed_memory(local_cli, monkeypatch):
    local_cli(f"train --input @train.csv --store @store {FAST_SETTINGS}")
    local_cli.write_file("users.txt", "1\n")
    monkeypatch.setattr(engine_selection, "get_physical_memory", lambda: 100_000)
    assert selects_spark("train", **TRAIN_FLAGS)
    assert selects_spark("recommend", store="store", output="lists")
    assert not selects_spark("recommend", store="store", output="lists", users="users.txt")


def test_auto_selects_spark_to_load_large_model_but_not_to_list_versions(local_cli, monkeypatch):
    local_cli(f"train --input @train.csv --store @store {FAST_SETTINGS}")
    assert not selects_spark("rollback", store="store")
    monkeypatch.setattr(local_backend, "get_physical_memory", lambda: 100_000)
    assert selects_spark("rollback", store="store")
    assert selects_spark("prune", store="store", compact=True)
    assert not selects_spark("prune", store="store")
    assert not selects_spark("versions", store="store")


def test_auto_restarts_on_spark_if_fit_exceeds_memory(spark, local_cli, monkeypatch):
    monkeypatch.setattr(placement, "MAX_DRIVER_RATINGS", 0)
    monkeypatch.setattr(local_backend, "get_physical_memory", lambda: 1_000_000)
    train_command = f"train --input @train.csv --store @store --algorithm gals {FAST_SETTINGS}"
    assert "memory. Run the command with --engine spark" in local_cli(train_command, exit_code=2)
    assert local_cli(f"{train_command} --engine auto --json")["engine"] == "spark"


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("demo", "demo runs only on Spark"),
        ("train --input @train.csv --store @store --set placement=partitioned", "executors"),
        ("train --input hdfs:///ratings --store @store", "hdfs: paths"),
        ("train --input shop.ratings --store @store", "shop.ratings"),
        ("recommend --store @store --output shop.recs", "catalog table shop.recs"),
    ],
)
def test_local_engine_rejects_what_requires_spark(local_cli, command_line, expected_message):
    output = local_cli(command_line, exit_code=2)
    assert expected_message in output
    assert "--engine spark" in output


def test_local_commands_run_without_java_or_pyspark(local_cli, environment_without_java):
    local_cli.write_file("users.txt", "5\n")
    command_lines = [
        f"train --input train.csv {FAST_SETTINGS} --report outcome.json",
        "update --input test.csv --settle 0",
        "recommend --output lists",
        "recommend --output lists.delta",
        "similar --output similar.csv",
        "explain --input test.csv --output explanations.json",
        "predict --input test.csv --output predictions",
        "retrain --tolerance 1",
        "versions",
        "rollback",
        "erase --users users.txt",
        "prune --compact --keep 1",
        "export --output model.npz",
    ]
    stdout, _ = run_process(
        sys.executable,
        "-c",
        RUN_COMMANDS_SCRIPT,
        *(f"{command_line} --store store" for command_line in command_lines),
        environment=environment_without_java,
    )
    *reports, spark_modules = map(json.loads, stdout.splitlines())
    assert [report["engine"] for report in reports] == ["local"] * len(command_lines)
    assert spark_modules == []


def test_versions_imports_no_training_reading_or_writing_code(local_cli, environment_without_java):
    local_cli(f"train --input @train.csv --store @store {FAST_SETTINGS}")
    _, import_log = run_process(
        SPARK_CF,
        "versions",
        "--store=store",
        environment=environment_without_java | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "spark_cf.store.versions" in imported_modules
    slow_modules = {"pyspark", "pandas", "spark_cf.algorithms.registry", "spark_cf.io.readers"}
    assert not imported_modules & slow_modules


def test_missing_java_error_follows_reason_for_spark(local_cli, environment_without_java):
    _, stderr = run_process(
        SPARK_CF,
        "train",
        "--input=shop.ratings",
        "--store=store",
        environment=environment_without_java,
        exit_code=1,
    )
    reason_line, error_line = stderr.splitlines()
    assert "Using Spark, because shop.ratings is not a local file" in reason_line
    assert "Java was not found" in error_line


def test_both_engines_write_identical_outputs(spark, tmp_path):
    cli = CommandRunner(tmp_path, "auto")
    command_lines = {
        "lists": "recommend",
        "lists.csv": "recommend",
        "similar.json": "similar",
        "explanations": "explain --input @test.csv",
        "explanations.csv": "explain --input @test.csv",
        "predictions": "predict --input @test.csv",
    }
    for engine in ("local", "spark"):
        flags = f"--store @{engine}/store --engine {engine}"
        cli(f"train --input @train.csv {flags} {FAST_SETTINGS}")
        cli(f"update --input @test.csv --settle 0 {flags}")
        for name, command_line in command_lines.items():
            cli(f"{command_line} {flags} --output @{engine}/{name}")

    for name in command_lines:
        local_path = tmp_path / "local" / name
        spark_path = tmp_path / "spark" / name
        if local_path.is_file():
            assert local_path.read_bytes() == spark_path.read_bytes(), name
        else:
            local_rows = spark.read.parquet(str(local_path))
            assert_df_equality(local_rows, spark.read.parquet(str(spark_path)))
    assert spark.read.parquet(str(tmp_path / "local" / "lists")).dtypes == [
        ("user", "string"),
        ("recommendations", "array<struct<item:string,rating:float>>"),
    ]
