"""`update` on files that are corrected, renamed, resent or overwritten: the log mirrors them."""

import gzip
import os
import shutil
import uuid

import pytest
from cli_runner import CommandRunner

from spark_cf.files import Location
from spark_cf.operations import update as update_module

FAST_SETTINGS = "--set rank=2 --set maxIter=1"
TRAIN_ON_INBOX = f"train --input @inbox --store @store {FAST_SETTINGS} --force --json"
UPDATE = "update --store @store --input @inbox --settle 0 --json"
RATINGS_HEADER = "user,item,rating\n"
DATED_RATINGS_HEADER = "user,item,rating,date\n"
PLAYS_HEADER = "user,item,plays\n"
DATED_PLAYS_HEADER = "user,item,plays,date\n"
ONE_DAY = 86_400


@pytest.fixture
def cli(tmp_path):
    return CommandRunner(tmp_path, "local")


def train_on_text(cli, text, flags=""):
    cli.write_file("export.csv", text)
    return cli(f"train --input @export.csv --store @store {FAST_SETTINGS} {flags} --json")


def run_update(cli, flags="", exit_code=0):
    """Run `update` on the inbox, and check that its report accounts for every row."""
    report = cli(f"{UPDATE} {flags}", exit_code=exit_code)
    row_counts = dict(report["rows"])
    assert row_counts.pop("read") == sum(row_counts.values())
    return report


def get_nonzero_rows(report):
    return {name: count for name, count in report["rows"].items() if count}


def write_spark_output(cli, text_by_directory, age_seconds=3600):
    """Write one part file in each directory under the inbox, named as one Spark write does."""
    write_id = uuid.uuid4()
    for directory, text in text_by_directory.items():
        cli.write_file(f"inbox/{directory}/part-00000-{write_id}-c000.csv", text, age_seconds)
    cli.write_file("inbox/_SUCCESS", "")


def test_corrected_rating_replaces_old_rating_with_same_timestamp(cli):
    train_on_text(cli, DATED_RATINGS_HEADER + "u,a,3,2024-03-01\n")
    text = DATED_RATINGS_HEADER + "v,a,1,2024-03-02\nv,b,2,2024-03-02\n"
    cli.write_file("inbox/day.csv", text)
    run_update(cli)
    cli.write_file("inbox/day.csv", text.replace("v,a,1", "v,a,5"), age_seconds=60)
    report = run_update(cli)
    assert get_nonzero_rows(report) == {"read": 2, "applied": 1, "duplicate": 1}
    assert report["changes"]["removedEvents"] == 1
    assert cli.read_stored_values() == {"u-a": 3, "v-a": 5, "v-b": 2}


def test_view_corrected_to_purchase_has_weight_of_purchase(cli):
    header = "user,item,event,date\n"
    train_on_text(cli, header + "u,a,buy,2024-03-01\n", "--set eventWeights={view=1,buy=10}")
    for event_type, age_seconds in (("view", 120), ("buy", 60)):
        cli.write_file("inbox/day.csv", f"{header}v,a,{event_type},2024-03-02\n", age_seconds)
        run_update(cli)
    assert cli.read_stored_values("weight") == {"u-a": 10, "v-a": 10}


def test_file_overwritten_nightly_keeps_earlier_days(cli):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n")
    for day in (2, 3, 4):
        cli.write_file("inbox/today.csv", f"{DATED_PLAYS_HEADER}u,a,1,2024-03-0{day}\n", 100 - day)
        run_update(cli)
    assert cli.read_stored_values("weight") == {"u-a": 4}


def test_equal_rows_in_files_that_otherwise_differ_are_separate_events(cli):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-02-01\n")
    for name in ("am", "pm"):
        rows = "".join(f"{user},i1,1,2024-03-01\n" for user in ("ann", f"{name}1", f"{name}2"))
        cli.write_file(f"inbox/{name}.csv", DATED_PLAYS_HEADER + rows)
    run_update(cli)
    assert cli.read_stored_values("weight")["ann-i1"] == 2


def test_untimed_rating_that_returns_to_earlier_value_is_held_until_accepted(cli):
    train_on_text(cli, RATINGS_HEADER + "u,a,3\n")
    for index, rating in enumerate((5, 1, 5)):
        cli.write_file(f"inbox/{index}.csv", f"{RATINGS_HEADER}v,a,{rating}\n", 100 - index)
    (reason,) = run_update(cli, exit_code=3)["held"].values()
    assert "--accept" in reason
    assert "--replace" in reason
    run_update(cli, "--accept 2.csv")
    assert cli.read_stored_values()["v-a"] == 5


@pytest.mark.parametrize(("flag", "expected_weight"), [("--accept", 3), ("--replace", 1)])
def test_equal_untimed_counts_are_held_until_flag_decides(cli, flag, expected_weight):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    for index, name in enumerate(("mon", "tue,am", "wed")):
        cli.write_file(f"inbox/{name}.csv", PLAYS_HEADER + "ann,i1,1\n", 100 - index)
    assert get_nonzero_rows(run_update(cli, exit_code=3)) == {"read": 3, "applied": 1, "held": 2}
    run_update(cli, f"{flag} tue,am.csv,wed.csv")
    assert cli.read_stored_values("weight")["ann-i1"] == expected_weight
    assert not run_update(cli)["published"]
    cli(TRAIN_ON_INBOX)
    assert cli.read_stored_values("weight")["ann-i1"] == expected_weight


@pytest.mark.parametrize("is_same_run", [False, True])
def test_file_with_future_modification_time_does_not_override_later_file(cli, is_same_run):
    train_on_text(cli, RATINGS_HEADER + "u,a,3\n")
    cli.write_file("inbox/first.csv", RATINGS_HEADER + "v,a,1", age_seconds=-ONE_DAY)
    if not is_same_run:
        assert run_update(cli)["applied"]
    cli.write_file("inbox/second.csv", RATINGS_HEADER + "v,a,5\n", age_seconds=0)
    run_update(cli)
    assert cli.read_stored_values()["v-a"] == 5


def test_unchanged_touched_and_renamed_files_are_not_read(cli, tmp_path, monkeypatch):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    for name in "abc":
        cli.write_file(f"inbox/{name}.csv", f"{PLAYS_HEADER}v,{name},2\n")
    run_update(cli)
    monkeypatch.setattr(update_module, "read_source", lambda *_, **__: pytest.fail("It was read."))
    os.utime(tmp_path / "inbox/a.csv", (1e9, 1e9))
    assert not run_update(cli)["published"]
    (tmp_path / "inbox/b.csv").rename(tmp_path / "inbox/renamed.csv")
    assert run_update(cli)["alreadyApplied"] == 3
    monkeypatch.setattr(Location, "compute_sha256", lambda *_: pytest.fail("It was hashed."))
    assert not run_update(cli)["published"]


def test_renamed_file_continues_its_source_and_frees_its_old_name(cli, tmp_path):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    cli.write_file("inbox/old.csv", PLAYS_HEADER + "v,a,2\n")
    run_update(cli)
    (tmp_path / "inbox/old.csv").rename(tmp_path / "inbox/new.csv")
    run_update(cli)
    cli.write_file("inbox/old.csv", PLAYS_HEADER + "w,a,7\n", age_seconds=60)
    cli.write_file("inbox/new.csv", "v,a,3\n", age_seconds=50, mode="a")
    assert get_nonzero_rows(run_update(cli)) == {"read": 3, "applied": 2, "duplicate": 1}
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 5, "w-a": 7}


def test_rotated_logs_continue_their_sources(cli, tmp_path):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    for day in (1, 2, 3):
        for index in reversed(range(day - 1)):
            (tmp_path / f"inbox/{index}.csv").rename(tmp_path / f"inbox/{index + 1}.csv")
        cli.write_file("inbox/0.csv", f"{PLAYS_HEADER}v,a,{day}\n", 100 - day)
        assert get_nonzero_rows(run_update(cli)) == {"read": 1, "applied": 1}
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 6}


def test_small_file_of_counts_that_was_renamed_and_grew_is_held(cli, tmp_path):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    cli.write_file("inbox/old.csv", PLAYS_HEADER + "v,a,2\n")
    run_update(cli)
    (tmp_path / "inbox/old.csv").rename(tmp_path / "inbox/new.csv")
    cli.write_file("inbox/new.csv", "v,b,3\n", age_seconds=50, mode="a")
    assert not run_update(cli, exit_code=3)["published"]
    run_update(cli, "--replace new.csv")
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2, "v-b": 3}


@pytest.mark.parametrize("has_new_name", [False, True])
def test_nightly_full_export_adds_only_changed_rating(cli, has_new_name):
    ratings = [3] * 20

    def write_export(night):
        rows = "".join(f"u{user},a,{rating}\n" for user, rating in enumerate(ratings))
        cli.write_file(f"inbox/{night * has_new_name}.csv", RATINGS_HEADER + rows, 100 - night)

    write_export(0)
    cli(TRAIN_ON_INBOX)
    for night in (1, 2, 3):
        ratings[night] = 4
        write_export(night)
        assert get_nonzero_rows(run_update(cli)) == {"read": 20, "applied": 1, "duplicate": 19}
    assert cli.read_stored_values() == {f"u{user}-a": value for user, value in enumerate(ratings)}


def test_report_accounts_for_invalid_deleted_and_held_rows(cli):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\ndeleted,a,1\n")
    cli.write_file("users.txt", "deleted\n")
    cli("update --store @store --delete-users @users.txt")
    cli.write_file("inbox/1.csv", PLAYS_HEADER + "v,a,1\nv,b,1\n,a,1\n")
    cli.write_file("inbox/2.csv", PLAYS_HEADER + "v,a,1\nv,b,1\n,a,1\n", age_seconds=60)
    cli.write_file("inbox/3.csv", PLAYS_HEADER + "deleted,b,1\n", age_seconds=50)
    report = run_update(cli, "--drop-bad-rows", exit_code=3)
    expected = {"read": 7, "applied": 2, "deleted": 1, "invalid": 2, "held": 2}
    assert get_nonzero_rows(report) == expected


@pytest.mark.parametrize("exclusion", ["set_aside", "dropped"])
def test_excluded_file_stays_excluded_when_copied_or_compressed(cli, tmp_path, exclusion):
    text = PLAYS_HEADER + "v,a,2\n"
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    cli.write_file("inbox/bad.csv", text)
    if exclusion == "set_aside":
        run_update(cli, "--set-aside bad.csv")
    else:
        run_update(cli)
        cli("rollback --store @store --drop-batch bad.csv")
    (tmp_path / "inbox/bad.csv").unlink()
    cli.write_file("inbox/copy.csv", text, age_seconds=60)
    (tmp_path / "inbox/archive.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert not run_update(cli)["published"]
    run_update(cli, "--accept copy.csv")
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2}


@pytest.mark.parametrize("first_command", [TRAIN_ON_INBOX, UPDATE], ids=["train", "update"])
def test_train_keeps_applied_rows_of_log_that_grew_and_was_set_aside(cli, first_command):
    cli.write_file("inbox/first.csv", PLAYS_HEADER + "u,a,1\n")
    cli(TRAIN_ON_INBOX)
    cli.write_file("inbox/log.csv", PLAYS_HEADER + "v,a,2\n")
    cli(first_command)
    cli.write_file("inbox/log.csv", "w,a,oops\n", age_seconds=60, mode="a")
    run_update(cli, "--set-aside log.csv")
    cli(TRAIN_ON_INBOX)
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2}


def test_train_refuses_held_file_and_skips_it_once_set_aside_and_moved(cli, tmp_path):
    cli.write_file("inbox/first.csv", PLAYS_HEADER + "u,a,1\n")
    cli(TRAIN_ON_INBOX)
    cli.write_file("inbox/held.csv", PLAYS_HEADER + "u,a,1\n", age_seconds=60)
    for _ in range(2):
        report = run_update(cli, exit_code=3)
        assert (report["published"], report["version"]) == (False, 1)
    train_command = f"train --store @store {FAST_SETTINGS} --input"
    assert "held.csv" in cli(f"{train_command} @inbox", exit_code=3)

    run_update(cli, "--set-aside held.csv")
    assert not list((tmp_path / "store/held").iterdir())
    (tmp_path / "inbox").rename(tmp_path / "moved")
    cli(f"{train_command} @moved")
    assert cli.read_stored_values("weight") == {"u-a": 1}


def test_update_batch_survives_train_on_first_export(cli):
    export_text = DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n"
    train_on_text(cli, export_text)
    cli.write_file("inbox/monday.csv", DATED_PLAYS_HEADER + "v,a,2,2024-03-04\n")
    run_update(cli)
    train_on_text(cli, export_text, "--force")
    assert not run_update(cli)["published"]
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2}


def test_update_after_rollback_reads_files_that_only_undone_train_had_read(cli):
    cli.write_file("inbox/1.csv", PLAYS_HEADER + "u,a,1\n")
    cli(TRAIN_ON_INBOX)
    cli.write_file("inbox/2.csv", PLAYS_HEADER + "v,a,2\n", age_seconds=60)
    cli(TRAIN_ON_INBOX)
    cli.write_file("inbox/3.csv", PLAYS_HEADER + "w,a,3\n", age_seconds=50)
    run_update(cli)
    cli("rollback --store @store --version 1")
    assert get_nonzero_rows(run_update(cli)) == {"read": 1, "applied": 1}
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2, "w-a": 3}


def test_overwritten_spark_directory_replaces_rows_of_vanished_write(cli, tmp_path):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n")
    for rows in (
        "v,a,1,2024-03-02\nv,b,1,2024-03-02\nv,c,1,2024-03-02\n",
        "v,a,5,2024-03-02\nv,b,1,2024-03-02\n",
        "v,a,1,2024-03-03\n",
    ):
        shutil.rmtree(tmp_path / "inbox", ignore_errors=True)
        write_spark_output(cli, {".": DATED_PLAYS_HEADER + rows})
        run_update(cli)
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 6, "v-b": 1}


def test_drop_batch_by_directory_name_drops_latest_spark_write(cli):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    for user in "vw":
        write_spark_output(cli, {".": f"{PLAYS_HEADER}{user},a,2\n"})
        run_update(cli)
    cli("rollback --store @store --drop-batch inbox")
    assert not run_update(cli)["published"]
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 2}


def test_overwritten_partition_replaces_only_its_own_rows(cli, tmp_path):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n")
    partitions = [f"date=2024-03-0{day}" for day in (2, 3, 4)]
    write_spark_output(cli, dict.fromkeys(partitions, PLAYS_HEADER + "v,a,1\n"))
    run_update(cli)
    for partition, expected_weight in zip(partitions[1::-1], (12, 21), strict=True):
        shutil.rmtree(tmp_path / "inbox" / partition)
        write_spark_output(cli, {partition: PLAYS_HEADER + "v,a,10\n"}, age_seconds=60)
        run_update(cli)
        assert cli.read_stored_values("weight")["v-a"] == expected_weight

    shutil.rmtree(tmp_path / "inbox" / partitions[0])  # Retention removes no event.
    assert not run_update(cli)["published"]


def test_part_files_without_success_marker_are_one_source(cli):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    write_id = uuid.uuid4()
    for index in range(2):
        cli.write_file(f"inbox/part-0000{index}-{write_id}.csv", PLAYS_HEADER + "v,a,2\n")
        run_update(cli)
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 4}


def test_file_is_recognised_after_erase_redacts_its_path(cli, tmp_path):
    train_on_text(cli, PLAYS_HEADER + "u,a,1\n")
    write_spark_output(cli, dict.fromkeys(["user=alice77", "user=bob"], "item,plays\na,2\n"))
    run_update(cli)
    cli.write_file("users.txt", "alice77\n")
    cli("erase --store @store --users @users.txt")
    assert not run_update(cli)["published"]
    assert not any("alice77" in path.read_text() for path in (tmp_path / "store").rglob("*.json"))
    assert cli.read_stored_values("weight") == {"u-a": 1, "bob-a": 2}
