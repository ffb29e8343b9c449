"""`update` follows a Delta table commit by commit."""

import shutil

import pandas as pd
import pytest
from cli_runner import CommandRunner
from deltalake import DeltaTable, write_deltalake

from spark_cf.operations import update as update_module
from spark_cf.store.ingestion_state import IngestionState

TRAIN = "train --input @table --store @store --set rank=2 --set maxIter=1"
UPDATE = "update --store @store --input @table --json"


def create_day_rows(day):
    """Return two events of the user `d<day>`."""
    date = pd.Timestamp(2024, 3, day, tz="UTC")
    return pd.DataFrame({"user": f"d{day}", "item": ["a", "b"], "rating": 1.0, "date": date})


def write_day(path, day, mode):
    write_deltalake(path, create_day_rows(day), mode=mode)


def read_stored_days(cli):
    return sorted({int(pair[1]) for pair in cli.read_stored_values()})


def vacuum_table(path):
    DeltaTable(path).vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)


@pytest.fixture
def table(tmp_path):
    write_day(tmp_path / "table", 1, "append")
    return tmp_path / "table"


@pytest.fixture
def cli(tmp_path, table):
    runner = CommandRunner(tmp_path, "local")
    runner(TRAIN)
    return runner


def test_unchanged_or_compacted_table_is_not_read(cli, table, monkeypatch):
    assert cli(UPDATE)["rows"]["read"] == 0
    write_day(table, 2, "append")
    assert cli(UPDATE)["applied"] == [str(table)]
    DeltaTable(table).optimize.compact()
    monkeypatch.setattr(update_module, "read_source", lambda *_, **__: pytest.fail("It was read."))
    assert not cli(UPDATE)["published"]


def test_delete_update_and_merge_remove_rows_and_are_counted(cli, table):
    for day in (2, 3):
        write_day(table, day, "append")
    cli(UPDATE)
    DeltaTable(table).delete("user = 'd1'")
    assert cli(UPDATE)["changes"]["removedEvents"] == 2

    DeltaTable(table).update({"rating": "5"}, predicate="user = 'd2' AND item = 'a'")
    DeltaTable(table).merge(
        create_day_rows(3)[:1], "t.user = s.user AND t.item = s.item", "s", "t"
    ).when_matched_delete().execute()
    report = cli(UPDATE)
    assert report["changes"]["removedEvents"] == 2
    assert [report["rows"][key] for key in ("read", "applied", "duplicate")] == [3, 1, 2]
    assert cli.read_stored_values() == {"d2-a": 5, "d2-b": 1, "d3-b": 1}


def test_overwritten_table_keeps_days_that_no_update_saw(cli, table):
    DeltaTable(table).delete("item = 'b'")
    for day in (2, 3):
        write_day(table, day, "overwrite")
    write_day(table, 4, "append")
    cli(UPDATE)
    DeltaTable(table).delete("user = 'd3'")
    cli(UPDATE)
    assert cli.read_stored_values().keys() == {"d1-a", "d2-a", "d2-b", "d4-a", "d4-b"}


@pytest.mark.parametrize("updates_while_empty", [False, True])
def test_empty_overwrite_followed_by_append_keeps_earlier_days(cli, table, updates_while_empty):
    write_deltalake(table, create_day_rows(1)[:0], mode="overwrite")
    if updates_while_empty:
        cli(UPDATE)
    write_day(table, 2, "append")
    cli(UPDATE)
    assert read_stored_days(cli) == [1, 2]


def test_drop_batch_removes_one_night_permanently(cli, table):
    for day in (2, 3, 4, 5):
        write_day(table, day, "append")
        cli(UPDATE)
    cli("rollback --store @store --drop-batch table")
    assert not cli(UPDATE)["published"]
    write_day(table, 6, "append")
    cli(UPDATE)
    assert read_stored_days(cli) == [1, 2, 3, 4, 6]
    cli(f"{UPDATE} --accept table")
    assert read_stored_days(cli) == [1, 2, 3, 4, 5, 6]


def test_vacuumed_version_is_reported_and_earlier_days_are_kept(cli, table):
    for day in (2, 3):
        write_day(table, day, "overwrite")
    write_day(table, 4, "append")
    vacuum_table(table)
    (warning,) = cli(UPDATE)["warnings"]
    assert "Version 1" in warning
    assert read_stored_days(cli) == [1, 3, 4]


@pytest.mark.parametrize(("removed_commit_count", "has_warning"), [(1, False), (2, True)])
def test_expired_commits_are_reported_if_not_applied(cli, table, removed_commit_count, has_warning):
    write_day(table, 2, "overwrite")
    if not has_warning:
        DeltaTable(table).create_checkpoint()  # Version 1 is readable without commit 0.
    write_day(table, 3, "append")
    DeltaTable(table).create_checkpoint()
    for version in range(removed_commit_count):
        (table / "_delta_log" / f"{version:020d}.json").unlink()
    assert ("warnings" in cli(UPDATE)) == has_warning
    assert read_stored_days(cli) == [1, 2, 3]


def test_recreated_table_is_reported_and_earlier_days_are_kept(cli, table):
    shutil.rmtree(table)
    write_day(table, 2, "append")
    write_day(table, 3, "overwrite")
    assert "recreated" in cli(UPDATE)["warnings"][0]
    assert read_stored_days(cli) == [1, 2, 3]


def test_table_restored_from_backup_is_not_mistaken_for_unchanged(cli, table, tmp_path):
    shutil.copytree(table, tmp_path / "backup")
    write_day(table, 3, "append")
    cli(UPDATE)
    shutil.rmtree(table)
    (tmp_path / "backup").rename(table)
    write_day(table, 2, "append")
    assert "no longer has version 1" in cli(UPDATE)["warnings"][0]
    assert read_stored_days(cli) == [1, 2, 3]


@pytest.mark.parametrize("updates_before_restore", [False, True])
def test_restore_undoes_overwrite(cli, table, updates_before_restore):
    write_day(table, 2, "overwrite")
    if updates_before_restore:
        cli(UPDATE)
    DeltaTable(table).restore(0)
    report = cli(UPDATE)
    assert report["changes"]["removedEvents"] == 2 * updates_before_restore
    assert "restored to version 0" in report["warnings"][0]
    assert read_stored_days(cli) == [1]


def test_table_without_cursor_is_reported_and_earlier_days_are_kept(cli, table, monkeypatch):
    write_day(table, 2, "overwrite")
    monkeypatch.setattr(IngestionState, "get_cursor", lambda *_: None)
    assert "no record" in cli(UPDATE)["warnings"][0]
    assert read_stored_days(cli) == [1, 2]


def test_invalid_version_that_was_overwritten_can_be_set_aside(cli, table):
    write_deltalake(table, create_day_rows(2).assign(user=""), mode="overwrite")
    write_day(table, 3, "overwrite")
    assert "--set-aside" in cli(UPDATE.removesuffix(" --json"), exit_code=2)
    assert cli(f"{UPDATE} --set-aside table")["setAside"] == [f"{table} (version 1)"]
    assert read_stored_days(cli) == [1, 3]
