"""Sources that are read again after a `train` on another input."""

import pandas as pd
import pytest
from cli_runner import CommandRunner
from deltalake import write_deltalake

TRAIN = "train --store @store --force --set rank=2 --set maxIter=1 --set ranking=exposure --input"
UPDATE = "update --store @store --settle 0 --input @incoming"


def format_counts(users):
    return "user,item,count\n" + "".join(f"{user},tea,2\n" for user in users)


@pytest.fixture
def run(tmp_path):
    """A store that was trained on day.csv, updated with one more row, and trained on other.csv."""
    run = CommandRunner(tmp_path, "local")
    run.write_file("incoming/day.csv", format_counts("abcd"))
    run(f"{TRAIN} @incoming")
    run.write_file("incoming/day.csv", format_counts("abcde"))
    run(UPDATE)
    run.write_file("other.csv", format_counts("wxyz"))
    run(f"{TRAIN} @other.csv")
    return run


@pytest.mark.parametrize("users", ["abcdef", "abcef"], ids=["grown", "corrected"])
def test_rollback_counts_rows_of_reread_file_once(run, users):
    run.write_file("incoming/day.csv", format_counts(users))
    run(UPDATE)
    run("rollback --store @store --version 2")
    assert run.read_stored_values("weight") == {f"{user}-tea": 2 for user in users}


def test_dropped_rows_stay_out_when_renamed_file_grows(run, tmp_path):
    run.write_file("incoming/bad.csv", format_counts("mn"))
    run(UPDATE)
    run("rollback --store @store --drop-batch bad.csv")
    (tmp_path / "incoming/bad.csv").rename(tmp_path / "incoming/renamed.csv")
    run(UPDATE)
    run.write_file("incoming/renamed.csv", format_counts("mno"))
    run(UPDATE)
    assert run.read_stored_values("weight").keys() == {f"{user}-tea" for user in "ewxyzo"}


def test_rollback_keeps_identity_of_renamed_file(run, tmp_path):
    (tmp_path / "incoming/day.csv").rename(tmp_path / "incoming/monday.csv")
    run(UPDATE)
    run("rollback --store @store --version 2")
    run.write_file("incoming/monday.csv", format_counts("abde"))
    run(f"{UPDATE} --replace monday.csv")
    assert run.read_stored_values("weight") == {f"{user}-tea": 2 for user in "abde"}


def test_table_of_counts_is_not_doubled_after_training_on_its_export(tmp_path):
    run = CommandRunner(tmp_path, "local")
    rows = pd.DataFrame({"user": list("abcde"), "item": "tea", "count": 2})
    write_deltalake(tmp_path / "table", rows[:4])
    run(f"{TRAIN} @table")
    run.write_file("export.csv", format_counts("abcduvwxyz"))
    run(f"{TRAIN} @export.csv")
    write_deltalake(tmp_path / "table", rows[4:].reset_index(drop=True), mode="append")
    update = "update --store @store --input @table"
    assert "--replace" in run(update, exit_code=3)
    run(f"{update} --replace table")
    assert run.read_stored_values("weight") == {f"{user}-tea": 2 for user in "abcdeuvwxyz"}


@pytest.mark.slow
@pytest.mark.usefixtures("spark")
def test_partitioned_log_keeps_absorbs_and_restores_batches(tmp_path):
    def write_events(path, days):
        rows = (f"u{user},i{day},2,2024-03-0{day}\n" for day in days for user in range(4))
        run.write_file(path, "user,item,count,date\n" + "".join(rows))

    def assert_stored_days(days):
        expected = {f"u{user}-i{day}": 2 for day in days for user in range(4)}
        assert run.read_stored_values("weight") == expected

    run = CommandRunner(tmp_path, "spark")
    train = TRAIN.replace("--force", "--force --set placement=partitioned --set numPartitions=2")
    write_events("old.csv", [1, 2])
    write_events("fresh.csv", [1, 2, 3, 4])
    write_events("incoming/new.csv", [3])
    run(f"{train} @old.csv")
    run(UPDATE)
    run(f"{train} @fresh.csv")
    assert_stored_days([1, 2, 3, 4])
    run(f"{train} @old.csv")
    assert_stored_days([1, 2, 3])
    write_events("incoming/new.csv", [3, 5])
    run(UPDATE)
    run("rollback --store @store --version 3")
    assert_stored_days([1, 2, 3, 4, 5])
