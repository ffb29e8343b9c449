"""Two processes race on one store, for each pair of update, train, erase and prune.

SPARK_CF_RACE_SEED selects other schedules, and SPARK_CF_RACE_ROUNDS multiplies their number.
"""

import math
import os
import random
import shutil
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import combinations_with_replacement, product
from multiprocessing import get_context

import pandas as pd
import pyarrow.parquet as pq
import pytest
from local import open_store
from racing import run_command, run_schedule
from samples import generate_planted_ratings

from spark_cf import Recommender
from spark_cf.events.event_log import to_arrow_tables
from spark_cf.store.persistence import load_version

pytestmark = pytest.mark.slow

SEED = os.environ.get("SPARK_CF_RACE_SEED", "0")
ROUND_COUNT = int(os.environ.get("SPARK_CF_RACE_ROUNDS", "1"))

TRAIN = "train --algorithm gals --set rank=2 --set maxIter=1 --force"
# The two variants of each job, of which a pair of the same job runs both.
COMMAND_LINES = {
    "update": ("update --input @day3.csv --keep 1", "update --input @day4.csv --keep 2"),
    "train": (f"{TRAIN} --input @export.csv", f"{TRAIN} --input @export.csv --set seed=1"),
    "erase": ("erase --users @erase0.csv", "erase --users @erase1.csv"),
    "prune": ("prune --keep 1", "prune --keep 1 --compact"),
}
SETUP_COMMAND_LINES = (
    f"{TRAIN} --input @history.csv",
    "update --input @day1.csv",
    "update --input @day2.csv",
)
ERASED_USERS = {"erase0.csv": "erased-7f3a9c", "erase1.csv": "erased-b41e6d"}
EVENT_COLUMNS = ["user", "item", "timestamp"]
START_TIME = 1_600_000_000
DAY_ROW_COUNT = 30
MODIFYING_OPERATIONS = {"ParquetWriter", "write_bytes", "rename", "delete"}
# One job is paused before any operation, or before a write, while the other runs to its end.
# With "alternate", both are paused before a write, and then take turns.
PAUSE_KINDS = ("any", "write", "alternate")
MAX_BURST_LENGTH = 12
BURST_COUNT = 20


def generate_inputs():
    """Return the rows of each input file. Every event has its own time."""
    rows = generate_planted_ratings(users=60, items=40)
    rows["user"] = "user-" + rows["user"].astype(str)
    rows["item"] = "item-" + rows["item"].astype(str)
    rows["timestamp"] = START_TIME + 60 * rows.index
    for offset, user in enumerate(ERASED_USERS.values()):
        rows.loc[offset::DAY_ROW_COUNT, "user"] = user  # So every file has both.
    history_count = len(rows) - 5 * DAY_ROW_COUNT
    inputs = {"history.csv": rows[:history_count]}
    for day in range(5):
        inputs[f"day{day}.csv"] = rows[history_count + day * DAY_ROW_COUNT :][:DAY_ROW_COUNT]
    # The export has new rows and one of the stored batches, and lacks the other.
    inputs["export.csv"] = rows[: history_count + 2 * DAY_ROW_COUNT]
    return inputs


INPUTS = generate_inputs()


class Race:
    """A directory with the inputs and a store, and a process from which the jobs are forked."""

    def __init__(self, directory, fork_server):
        self.directory = directory
        self.store_path = directory / "store"
        self._fork_server = fork_server
        for name, rows in INPUTS.items():
            rows.to_csv(directory / name, index=False)
            os.utime(directory / name, (START_TIME, START_TIME))
        for name, user in ERASED_USERS.items():
            (directory / name).write_text(f"user\n{user}\n")
        for command_line in SETUP_COMMAND_LINES:
            self.run_alone(command_line)
        self._initial_store_path = shutil.copytree(self.store_path, directory / "initial")
        for variants in COMMAND_LINES.values():  # Loads their modules and kernels.
            self.run_alone(variants[1])
        self._trace_job = cache(lambda command_line: self.run_schedule([command_line], [])[0])

    def run_alone(self, command_line):
        result = self._fork_server.submit(run_command, command_line, self.directory).result()
        assert result.exit_code == 0, result.output
        return result.report

    def run_schedule(self, command_lines, schedule):
        """Restore the initial store, and run `command_lines` concurrently."""
        shutil.rmtree(self.store_path)
        shutil.copytree(self._initial_store_path, self.store_path)
        future = self._fork_server.submit(run_schedule, command_lines, self.directory, schedule)
        return future.result()

    def list_pause_points(self, command_line, pause_kind):
        """Return indices of the operations on the store that the job does when it runs alone."""
        return [
            index
            for index, (operation, path) in enumerate(self._trace_job(command_line).operations)
            if path.startswith(str(self.store_path))
            and (pause_kind == "any" or operation in MODIFYING_OPERATIONS)
        ]


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    # Spawned, so that the jobs inherit neither a SparkSession nor the threads of other tests.
    with ProcessPoolExecutor(1, get_context("spawn")) as fork_server:
        yield Race(tmp_path_factory.mktemp("race"), fork_server)


def generate_schedules(race, variants, rng):
    """Yield (command lines, schedule) for each job as the first to run, and each kind of pause."""
    for (first, second), pause_kind in product(((0, 1), (1, 0)), PAUSE_KINDS):
        if variants[0] == variants[1]:
            command_lines = rng.sample(variants[0], 2)
        else:
            command_lines = [rng.choice(job_variants) for job_variants in variants]
        schedule = [(first, rng.choice(race.list_pause_points(command_lines[first], pause_kind)))]
        if pause_kind == "alternate":
            second_count = rng.choice(race.list_pause_points(command_lines[second], pause_kind))
            schedule.append((second, second_count))
            turns = (first, second) * BURST_COUNT
            schedule += [(job, rng.randint(1, MAX_BURST_LENGTH)) for job in turns]
        yield command_lines, [*schedule, (second, math.inf), (first, math.inf)]


def find_named_values(values_by_file_name, command_lines):
    """Return the values whose file name is an argument in `command_lines`."""
    words = " ".join(command_lines).split()
    return [value for name, value in values_by_file_name.items() if f"@{name}" in words]


def count_stored_events(store_path):
    model, _ = load_version(open_store(store_path))
    partitions = model.get_event_log().events.collect()
    tables = (table for partition in partitions for table in to_arrow_tables(partition))
    rows = (row for table in tables for row in table.to_pylist())
    return Counter((row["user"], row["item"], row["time"]) for row in rows)


def assert_events_stored_once(store_path, command_lines):
    rows = pd.concat(find_named_values(INPUTS, [*SETUP_COMMAND_LINES, *command_lines]))
    rows = rows[~rows["user"].isin(find_named_values(ERASED_USERS, command_lines))]
    expected_events = Counter(set(rows[EVENT_COLUMNS].itertuples(index=False, name=None)))
    stored_events = count_stored_events(store_path)
    assert not expected_events - stored_events, "events were lost"
    assert not stored_events - expected_events, "events are duplicated or were not erased"


def find_files_with_id(store_path, user):
    """Return the files that have `user` in their path, their bytes or their decoded rows."""

    def contains_id(file):
        if user in str(file) or user.encode() in file.read_bytes():
            return True
        return file.suffix == ".parquet" and user in str(pq.read_table(file).to_pydict())

    return [file for file in store_path.rglob("*") if file.is_file() and contains_id(file)]


def assert_versions_open(race, results):
    listed_versions = {entry["version"] for entry in race.run_alone("versions")["versions"]}
    pruned_versions = {version for result in results for version in result.report.get("pruned", ())}
    for result in results:
        named_versions = {result.report.get(key) for key in ("version", "canRollBackTo")} - {None}
        assert named_versions <= listed_versions | pruned_versions
        assert result.report.get("canRollBackTo") not in result.report.get("pruned", ())
    for version in listed_versions:
        Recommender.open(race.store_path, version)  # It verifies the checksum of every table.


def assert_prune_leaves_no_orphans(race):
    race.run_alone("prune --keep 1")
    manifest = open_store(race.store_path).read_manifest()
    expected_names = {files.name for files in manifest.data_files}
    assert {path.name for path in race.store_path.glob("data/*")} == expected_names
    assert [int(path.name) for path in race.store_path.glob("versions/*")] == [manifest.version]


def assert_nothing_lost_or_leaked(race, results):
    command_lines = [result.command_line for result in results]
    for result in results:
        assert result.exit_code == 0, result.output
    for user in find_named_values(ERASED_USERS, command_lines):
        assert find_files_with_id(race.store_path, user) == []
    assert_versions_open(race, results)
    assert_events_stored_once(race.store_path, command_lines)
    assert_prune_leaves_no_orphans(race)

    for command_line in command_lines:
        if command_line.startswith("update"):
            race.run_alone(command_line)  # A scheduler's next run finds the same file.
    assert_events_stored_once(race.store_path, command_lines)


def describe_interleaving(results, schedule):
    lines = [f"Schedule: {schedule}"]
    for job_index, operation_count in schedule[:2]:
        result = results[job_index]
        lines.append(f"Job {job_index}: {result.command_line}")
        if operation_count < len(result.operations):
            lines.append(f"  paused before {result.operations[operation_count]}")
    return "\n".join(lines)


def test_id_search_finds_user_before_erasure(race):
    race.run_schedule([], [])
    assert find_files_with_id(race.store_path, ERASED_USERS["erase0.csv"])


@pytest.mark.parametrize("round_index", range(ROUND_COUNT))
@pytest.mark.parametrize(
    "jobs", list(combinations_with_replacement(COMMAND_LINES, 2)), ids="-".join
)
def test_concurrent_jobs_lose_and_leak_nothing(race, jobs, round_index):
    rng = random.Random(f"{SEED} {round_index} {jobs}")
    variants = [COMMAND_LINES[job] for job in jobs]
    for command_lines, schedule in generate_schedules(race, variants, rng):
        results = race.run_schedule(command_lines, schedule)
        try:
            assert_nothing_lost_or_leaked(race, results)
        except Exception as error:
            error.add_note(describe_interleaving(results, schedule))
            raise


def test_erase_starts_again_if_its_base_version_is_pruned(race):
    command_lines = [COMMAND_LINES["erase"][0], "prune --keep 1 --compact"]
    (result,) = race.run_schedule(command_lines[:1], [])
    first_write_index = race.list_pause_points(command_lines[0], "write")[0]
    manifest_read = ("read_bytes", str(race.store_path / "versions/00000003/manifest.json"))
    operations = result.operations[:first_write_index]
    read_indices = [index for index, step in enumerate(operations) if step == manifest_read]
    assert read_indices
    for index in read_indices:
        results = race.run_schedule(command_lines, [(0, index), (1, math.inf)])
        assert_nothing_lost_or_leaked(race, results)
