"""Cluster and scheduler support: leader election, open files, properties and outcome reports."""

import json
import random
import sys
import threading
from pathlib import Path

import local
import pytest
from cli_runner import CommandRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import generate_planted_ratings
from subprocesses import CHILD_ENVIRONMENT, PROJECT_ROOT, SPARK_CF, run_process

from spark_cf.cli import versions_command
from spark_cf.cli.submit_properties import validate_submit_properties
from spark_cf.errors import InputError
from spark_cf.files import ArrowFileSystem, DirectoryEntry, Location
from spark_cf.operations.file_discovery import FileDiscovery
from spark_cf.operations.input_listing import list_input
from spark_cf.operations.training_inputs import plan_training_inputs
from spark_cf.spark.internals import HadoopFileSystem
from spark_cf.store.election import elect_winner
from spark_cf.store.ingestion_state import IngestionState

AIRFLOW_PYTHON = Path(sys.prefix, "airflow", "bin", "python")  # `make test-all` installs it.
# How many steps a candidate takes in a row. After 50, the others appear to have crashed.
STEP_COUNT_CHOICES = [1, 1, 2, 3, 50]
KILLED_EXIT_CODE = 137


@pytest.fixture
def cli(tmp_path):
    return CommandRunner(tmp_path, "local")


class SteppedDirectory:
    """A view of a shared directory that blocks before each operation until `run_step` is called."""

    def __init__(self, file_names):
        self._file_names = file_names
        self._step_permit = threading.Semaphore(0)
        self.idle_signal = threading.Semaphore(0)

    def __truediv__(self, name):
        return Location(self, name)

    def list_entries(self):
        self._wait_for_permit()
        return [DirectoryEntry(self / name, False, 0, 0) for name in self._file_names]

    def create_file(self, name):
        self._wait_for_permit()
        self._file_names.add(name)

    def run_step(self):
        self._step_permit.release()
        self.idle_signal.acquire()

    def _wait_for_permit(self):
        self.idle_signal.release()
        self._step_permit.acquire()


@settings(max_examples=200)
@given(st.integers(2, 4), st.integers())
def test_elect_winner_agrees_on_one_candidate_in_every_interleaving(candidate_count, seed):
    def write_bytes(location, _content):
        location.filesystem.create_file(location.uri)

    def run_candidate(directory, candidate):
        winner_by_candidate[candidate] = elect_winner(directory, candidate)
        directory.idle_signal.release()

    file_names = set()
    winner_by_candidate = {}
    scheduler = random.Random(seed)
    directories = {f"run{index}": SteppedDirectory(file_names) for index in range(candidate_count)}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Location, "write_bytes", write_bytes)
        for candidate, directory in directories.items():
            threading.Thread(target=run_candidate, args=(directory, candidate), daemon=True).start()
            directory.idle_signal.acquire()
        while running_candidates := sorted(directories.keys() - winner_by_candidate.keys()):
            candidate = scheduler.choice(running_candidates)
            for _ in range(scheduler.choice(STEP_COUNT_CHOICES)):
                if candidate not in winner_by_candidate:
                    directories[candidate].run_step()
    assert len(set(winner_by_candidate.values())) == 1
    assert winner_by_candidate["run0"] in directories


def test_open_file_is_deferred_by_discovery_and_rejected_for_training(tmp_path, monkeypatch):
    for name in ("open.csv", "closed.csv"):
        (tmp_path / name).write_text(f"user,item\n1,{name}\n")
    monkeypatch.setattr(ArrowFileSystem, "is_being_written", lambda _, uri: "open.csv" in uri)
    listing = list_input(Location.from_path(tmp_path))
    discovery = FileDiscovery(listing, IngestionState(), settle_seconds=0).classify_sources((), ())
    assert [batch.name for batch in discovery.ready] == [str(tmp_path / "closed.csv")]
    assert discovery.deferred == {str(tmp_path / "open.csv"): "a writer still has it open"}
    sources = {"open.csv": [Location.from_path(tmp_path / "open.csv")]}
    with pytest.raises(InputError, match="still has"):
        plan_training_inputs(local.open_store(tmp_path / "store"), IngestionState(), sources)


def test_is_being_written_queries_name_node_only_for_hdfs(spark):
    hadoop = spark._jvm.org.apache.hadoop
    assert "isFileClosed" in dir(hadoop.hdfs.DistributedFileSystem())

    class FakeDistributedFileSystem:
        def isFileClosed(self, path):
            return path.getName() == "closed"

    filesystem = HadoopFileSystem(FakeDistributedFileSystem(), hadoop.fs.Path)
    assert filesystem.is_being_written("hdfs://node/open")
    assert not filesystem.is_being_written("hdfs://node/closed")
    assert not filesystem.is_being_written("s3a://bucket/open")


@pytest.mark.parametrize(
    ("key", "rejecting_modes"),
    [
        ("spark.driver.memory", {"client", "cluster"}),
        ("spark.driver.extraJavaOptions", {"client", "cluster"}),
        ("spark.driver.cores", {"client", "cluster"}),
        ("spark.master", {"client", "cluster"}),
        ("spark.jars.packages", {"client", "cluster"}),
        ("spark.pyspark.python", {"client", "cluster"}),
        ("spark.archives", {"cluster"}),
        ("spark.yarn.queue", {"cluster"}),
        ("spark.kubernetes.container.image", {"cluster"}),
        ("spark.executor.memory", set()),
        ("spark.driver.maxResultSize", set()),
        ("spark.sql.ansi.enabled", set()),
    ],
)
@pytest.mark.parametrize("deploy_mode", ["client", "cluster"])
def test_validate_submit_properties_rejects_only_launch_time_changes(
    key, rejecting_modes, deploy_mode
):
    config_properties = {key: "x"}
    submitted_properties = {"spark.submit.deployMode": deploy_mode, "spark.master": "y"}
    validate_submit_properties(config_properties, submitted_properties | config_properties)
    if deploy_mode in rejecting_modes:
        with pytest.raises(InputError, match=f"cannot take effect.*--conf {key}=x"):
            validate_submit_properties(config_properties, submitted_properties)
    else:
        validate_submit_properties(config_properties, submitted_properties)


def test_report_file_records_success_rejection_error_and_kill(cli, tmp_path, monkeypatch):
    def run_with_report(command_line, exit_code):
        cli(f"{command_line} --report @outcome.json", exit_code)
        report = json.loads((tmp_path / "outcome.json").read_text())
        assert report["exitCode"] == exit_code
        return report

    train = "train --store @store --algorithm gals --set rank=2 --set maxIter=1"
    assert run_with_report(f"{train} --input @train.csv", 0)["version"] == 1
    assert "truncated" in run_with_report(f"{train} --input @test.csv", 3)["gate"]["reason"]
    assert "needs --input" in run_with_report("train --store @store", 2)["error"]
    assert "no model" in run_with_report("rollback --store @missing", 2)["error"]
    assert "not a report" in cli("versions --store @store --report @train.csv", exit_code=2)
    assert (tmp_path / "train.csv").read_text().startswith("user,item")

    def exit_abruptly(_job):
        raise SystemExit(KILLED_EXIT_CODE)

    monkeypatch.setitem(versions_command.COMMANDS, "versions", exit_abruptly)
    cli("versions --store @store --report @outcome.json", KILLED_EXIT_CODE)
    assert json.loads((tmp_path / "outcome.json").read_text())["exitCode"] is None


@pytest.mark.slow
def test_driver_memory_in_config_is_rejected_and_reported_under_spark_submit(tmp_path):
    config_path = tmp_path / "job.toml"
    config_path.write_text('[spark]\n"spark.driver.memory" = "3g"\n')
    report_path = tmp_path / "outcome.json"
    _, stderr = run_process(
        "spark-submit",
        f"--properties-file={PROJECT_ROOT / 'conf' / 'local.properties'}",
        PROJECT_ROOT / "jobs" / "versions.py",
        f"--store={tmp_path}",
        f"--config={config_path}",
        f"--report={report_path}",
        exit_code=2,
    )
    assert "--conf spark.driver.memory=3g" in stderr
    assert json.loads(report_path.read_text())["exitCode"] == 2


@pytest.mark.slow
def test_commands_read_and_replace_hive_metastore_table(tmp_path, monkeypatch):
    def run_with_hive(command_line):
        stdout, _ = run_process(SPARK_CF, *command_line.split(), "--config=job.toml", "--json")
        return json.loads(stdout)

    monkeypatch.chdir(tmp_path)  # Derby creates the metastore in the working directory.
    Path("job.toml").write_text('[spark]\n"spark.sql.catalogImplementation" = "hive"\n')
    generate = "generate --users 50 --items 40 --output default.ratings"
    for rating_count in (600, 700):
        run_with_hive(f"{generate} --ratings {rating_count}")
    train = "train --input default.ratings --algorithm gals --set maxIter=1 --store store"
    assert run_with_hive(train)["ratings"] == 700


def test_bundled_cluster_properties_are_declared_by_spark(spark):
    jvm = spark._jvm
    # Loading these Scala objects registers the properties that they declare.
    for config_object in (
        "internal.config.Python",
        "deploy.k8s.Config",
        "deploy.yarn.config.package",
    ):
        getattr(getattr(jvm, f"org.apache.spark.{config_object}$"), "MODULE$")
    find_entry = jvm.org.apache.spark.internal.config.ConfigEntry.findEntry
    # Spark reads these without declaring them.
    undeclared_prefixes = ("spark.master", "spark.executorEnv.", "spark.yarn.appMasterEnv.")
    for cluster_manager in ("kubernetes", "yarn"):
        lines = (PROJECT_ROOT / "conf" / f"{cluster_manager}.properties").read_text().splitlines()
        keys = [line.split()[0] for line in lines if line and not line.startswith("#")]
        declarable_keys = [key for key in keys if not key.startswith(undeclared_prefixes)]
        assert [key for key in declarable_keys if not find_entry(key)] == []


# Loads the example DAG, calls its checks on the given reports, and renders its command lines.
AIRFLOW_SCRIPT = """
import json, runpy, sys
dag_path, *report_paths = sys.argv[1:]
dag = runpy.run_path(dag_path)["dag"]
dag.validate()
outcomes_by_task = {}
for task_id in ("nothing_held", "updated"):
    task = dag.get_task(task_id)
    for report_path in report_paths:
        try:
            outcome = task.python_callable(report_path, *task.op_args[1:])
        except RuntimeError as error:
            outcome = str(error)
        outcomes_by_task.setdefault(task_id, []).append(outcome)
jobs = [dag.get_task(task_id) for task_id in ("update", "recommend")]
for job in jobs:
    job.render_template_fields({"run_id": "scheduled__02:00"}, dag.get_template_env())
command_lines = [" ".join([job.task_id, *job.application_args]) for job in jobs]
print(json.dumps([outcomes_by_task, command_lines, sorted(jobs[1].upstream_task_ids)]))
"""


@pytest.mark.slow
def test_airflow_example_loads_and_distinguishes_report_outcomes(cli, tmp_path):
    assert AIRFLOW_PYTHON.exists(), "Run `make test-all`, which installs Airflow."
    cli("train --input @train.csv --store @model --set rank=2 --set maxIter=1")
    (tmp_path / "incoming").mkdir()
    generate_planted_ratings()[:1].assign(rating=9999).to_csv(tmp_path / "held.csv", index=False)
    cli("update --store @model --input @incoming --report @succeeded.json")
    cli("update --store @model --input @held.csv --settle 0 --report @held.json", exit_code=3)
    cli("update --store @missing --input @incoming --report @failed.json", exit_code=2)

    stdout, _ = run_process(
        AIRFLOW_PYTHON,
        "-c",
        AIRFLOW_SCRIPT,
        PROJECT_ROOT / "conf" / "airflow_dag.py",
        *(tmp_path / f"{name}.json" for name in ("succeeded", "held", "failed", "absent")),
        environment=CHILD_ENVIRONMENT
        | {"AIRFLOW_HOME": str(tmp_path / "airflow"), "PYTHONPATH": ""},
    )
    outcomes_by_task, command_lines, upstream_task_ids = json.loads(stdout.splitlines()[-1])
    assert outcomes_by_task["updated"][:2] == [0, 3]
    assert upstream_task_ids == ["updated"]
    _, held_message, failed_message, absent_message = outcomes_by_task["nothing_held"]
    assert "impossible rating" in held_message
    assert "no model" in failed_message
    assert "did not start" in absent_message

    for command_line in command_lines:
        cli(command_line.replace("s3a://BUCKET/shop/", "@"))
    assert json.loads((tmp_path / "runs/scheduled__0200/recommend.json").read_text())["top"] == 10
