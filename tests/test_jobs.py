"""Scheduled jobs on files: no event is lost, counted twice, or restored after its deletion."""

import re
from datetime import date

import local
import pandas as pd
import pyarrow.parquet as pq
import pytest
from cli_runner import CommandRunner
from deltalake import write_deltalake
from samples import RATINGS

from spark_cf import GALS
from spark_cf.operations.prune import compact
from spark_cf.store import tables
from spark_cf.store.persistence import load_version, save_version

FAST_SETTINGS = "--set rank=2 --set maxIter=1"
TRAIN_ON_INBOX = f"train --input @inbox --store @store {FAST_SETTINGS}"
UPDATE = "update --store @store --input @inbox --settle 0"
UPDATE_JSON = f"{UPDATE} --json"
PLAYS_HEADER = "user,item,plays\n"
DATED_PLAYS_HEADER = "user,item,plays,date\n"
RATINGS_HEADER = "user,item,rating\n"


@pytest.fixture
def cli(tmp_path):
    return CommandRunner(tmp_path, "local")


def train_on_text(cli, text, flags=""):
    cli.write_file("export.csv", text)
    return cli(f"train --input @export.csv --store @store {FAST_SETTINGS} {flags} --json")


def format_play_counts(user_count):
    return PLAYS_HEADER + "".join(f"u{user},a,2\n" for user in range(user_count))


def find_data_kinds_containing(store_directory, text):
    """Return the kinds of directory, such as "users", that have a file containing `text`."""
    kinds = set()
    for path in filter(lambda path: path.is_file(), store_directory.rglob("*")):
        is_parquet = path.suffix == ".parquet"
        content = str(pq.read_table(path).to_pylist()) if is_parquet else path.read_text()
        if text in content:
            kinds.add(re.sub(r"^\d+-(\w+)-.*", r"\1", path.parent.name))
    return kinds


def test_update_adds_counts_once_when_files_are_appended_to_or_copied(cli):
    train_on_text(cli, PLAYS_HEADER + "u,a,10\n")
    for count in (3, 4):
        cli.write_file(f"inbox/{count}.csv", f"{PLAYS_HEADER}u,a,{count}\n")
    cli(UPDATE)
    cli.write_file("inbox/copy.csv", "item;user;plays\na;u;3\n")
    cli.write_file("inbox/4.csv", "u,a,4\nu,a,7\n", age_seconds=60, mode="a")
    cli(UPDATE, exit_code=3)
    cli(f"{UPDATE} --replace copy.csv")
    assert cli.read_stored_values("weight") == {"u-a": 28}

    train_on_text(cli, PLAYS_HEADER + "u,a,28\n", "--no-keep-batches")
    cli.write_file("inbox/5.csv", PLAYS_HEADER + "u,a,2\n", age_seconds=50)
    cli.write_file("export.csv", "u,a,5\n", age_seconds=50, mode="a")
    cli(UPDATE)
    cli("update --store @store --input @export.csv --settle 0")
    assert cli.read_stored_values("weight") == {"u-a": 35}

    cli.write_file("inbox/total.csv", PLAYS_HEADER + "u,a,40\n", age_seconds=10)
    cli(f"{UPDATE} --set counts=totals")
    assert cli.read_stored_values("weight") == {"u-a": 40}
    assert "use retrain" in cli(f"{UPDATE} --set rank=3", exit_code=2)


def test_update_and_train_count_overlapping_exports_once(cli):
    daily_rows = [f"u,a,{day},2024-03-0{day}\n" for day in range(1, 5)]
    train_on_text(cli, DATED_PLAYS_HEADER + daily_rows[0])
    cli.write_file("inbox/late.csv", DATED_PLAYS_HEADER + "".join(daily_rows[:3]), age_seconds=60)
    cli.write_file("inbox/early.csv", DATED_PLAYS_HEADER + "".join(daily_rows[2:]))
    assert cli(UPDATE_JSON)["changes"]["repeatedEvents"] == 2
    assert cli.read_stored_values("weight") == {"u-a": 10}

    cli(TRAIN_ON_INBOX)
    assert cli.read_stored_values("weight") == {"u-a": 10}
    assert not cli(UPDATE_JSON)["published"]


def test_update_reads_partition_columns_of_files_appended_by_spark(spark, cli, tmp_path):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n")
    for day in (2, 3):
        rows = spark.sql(f"SELECT 'u' user, 'a' item, 5 plays, DATE'2024-03-0{day}' date")
        rows.write.mode("append").partitionBy("date").parquet(str(tmp_path / "inbox"))
        cli(UPDATE)
    assert cli.read_stored_values("weight") == {"u-a": 11}
    assert cli.read_stored_values("last") == {"u-a": 1_709_424_000}


def test_update_deduplicates_dated_event_after_session_time_zone_changes(spark):
    rows = spark.createDataFrame(
        [(1, 1, date(2024, 3, 1), 2)], "user int, item int, timestamp date, weight int"
    )
    model = GALS().fit(rows)
    original_time_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        extended_rows = rows.union(rows.selectExpr("2", "item", "timestamp", "weight"))
        assert [row.weight for row in model.update(extended_rows).ratings.collect()] == [2, 2]
    finally:
        spark.conf.set("spark.sql.session.timeZone", original_time_zone)


def test_deleted_user_is_filtered_by_every_job_until_readmitted(cli):
    export_text = RATINGS_HEADER + "deleted,a,1\nu,a,2\nu,b,4\n"
    expected = {"u-a": 3, "u-b": 4}
    train_on_text(cli, export_text)
    cli.write_file("inbox/1.csv", RATINGS_HEADER + "deleted,b,3\nu,a,1\n")
    cli.write_file("inbox/2.csv", RATINGS_HEADER + "u,a,3\n", age_seconds=3000)
    cli.write_file("users.txt", "deleted\nunknown\n")
    assert cli(f"{UPDATE_JSON} --delete-users @users.txt")["changes"]["unmatchedUsers"] == 1
    assert train_on_text(cli, export_text.replace("u,a,2", "u,a,3"))["deletedRows"] == 1
    assert not cli(UPDATE_JSON)["published"]
    assert cli.read_stored_values() == expected

    cli("rollback --store @store --version 1")
    cli.write_file("inbox/1.csv", "v,a,5\ndeleted,c,2\n", age_seconds=60, mode="a")
    assert cli(UPDATE_JSON)["changes"]["deletedRows"] == 2
    assert cli.read_stored_values() == expected | {"v-a": 5}

    cli.write_file("inbox/3.csv", RATINGS_HEADER + "deleted,d,3\n")
    cli(f"{UPDATE} --readmit-users @users.txt")
    assert cli.read_stored_values() == expected | {"v-a": 5, "deleted-d": 3}


@pytest.mark.parametrize(
    ("command_lines", "keeps_previous_version"),
    [
        (["erase --users @users.txt"], True),
        (["update --delete-users @users.txt", "prune --compact --keep 1"], False),
    ],
    ids=["erase", "delete_and_compact"],
)
def test_erasure_removes_user_id_from_every_store_file(
    cli, tmp_path, command_lines, keeps_previous_version
):
    store_directory = tmp_path / "store"
    train_on_text(cli, RATINGS_HEADER + "secret,a,1\nu,a,2\nu,b,4\n")
    cli.write_file("inbox/1.csv", RATINGS_HEADER + "secret,b,3\nv,a,1\n")
    cli.write_file("inbox/2.csv", RATINGS_HEADER + "secret,c,oops\nv,b,2\nv,c,2\n", age_seconds=60)
    cli.write_file("users.txt", "secret\n")
    cli(UPDATE, exit_code=2)
    assert find_data_kinds_containing(store_directory, "secret") == {"users", "events", "reports"}

    for command_line in command_lines:
        cli(f"{command_line} --store @store")
    assert not find_data_kinds_containing(store_directory, "secret")
    if keeps_previous_version:
        assert cli("rollback --store @store --json")["restored"] == 1
    assert cli.read_stored_values() == {"u-a": 2, "u-b": 4, "v-a": 1}
    assert not find_data_kinds_containing(store_directory, "secret")


@pytest.mark.parametrize(
    ("flags", "header", "row_template"),
    [
        ("--rating-col grade", "user,item,grade\n", "{user},{item},{rating}\n"),
        ("--user-col 2 --item-col 1", "", "{item},{user},{rating}\n"),
    ],
)
def test_update_reuses_read_options_of_train_after_save(cli, tmp_path, flags, header, row_template):
    first_row = row_template.format(user=1, item=7, rating=2)
    train_on_text(cli, header + first_row + row_template.format(user=2, item=7, rating=4), flags)
    store = local.open_store(tmp_path / "store")
    model, version_ref = load_version(store)
    save_version(model, store, version_ref)

    cli.write_file("inbox/1.csv", header + row_template.format(user=3, item=8, rating=5))
    cli.write_file("deleted.csv", header + first_row)
    cli(f"{UPDATE} --delete-ratings @deleted.csv")
    assert cli.read_stored_values() == {"2-7": 4, "3-8": 5}


def test_update_skips_non_data_files_and_defers_file_with_partial_line(cli):
    train_on_text(cli, RATINGS_HEADER + "u,a,1\n")
    cli.write_file("inbox/2024-01-31T12:00:00.csv", RATINGS_HEADER + "u,a,5\n", age_seconds=30)
    cli.write_file("inbox/older.log", RATINGS_HEADER + "u,a,2\nv,ca", age_seconds=60)
    for name in ("a.csv.md5", "README", "a.done"):
        cli.write_file(f"inbox/{name}", "d41d8cd98f00b204e9800998ecf8427e a.csv\n")
    report = cli(UPDATE_JSON)
    assert [len(report[key]) for key in ("applied", "waiting", "passedOver")] == [1, 1, 3]

    cli.write_file("inbox/older.log", "ke,3\n", age_seconds=50, mode="a")
    cli(UPDATE)
    assert cli.read_stored_values() == {"u-a": 2, "v-cake": 3}


def test_held_batch_remains_held_until_set_aside_or_accepted_and_can_be_dropped(cli):
    train_on_text(cli, RATINGS.to_csv(index=False), "--algorithm incpp")
    for name, rating in (("extreme", 9999), ("outlier", 77), ("valid", 3)):
        cli.write_file(f"inbox/{name}.csv", f"{RATINGS_HEADER}{name},1,{rating}\n")
    report = cli(UPDATE_JSON, exit_code=3)
    assert (len(report["applied"]), len(report["held"]), report["published"]) == (1, 2, True)
    assert "9999 (user 'extreme'" in cli(UPDATE, exit_code=3)
    assert "No batch called" in cli(f"{UPDATE} --accept misspelt.csv", exit_code=2)

    cli(f"{UPDATE} --set-aside extreme.csv --accept outlier.csv")
    stored_ratings = cli.read_stored_values()
    assert stored_ratings["outlier-1"] == 77
    assert "extreme-1" not in stored_ratings

    assert cli("rollback --store @store --drop-batch outlier.csv --json")["removedEvents"] == 1
    assert not cli(UPDATE_JSON)["published"]
    assert {"outlier-1", "valid-1"} & cli.read_stored_values().keys() == {"valid-1"}
    cli(f"{UPDATE} --accept outlier.csv")
    assert cli.read_stored_values()["outlier-1"] == 77


def test_update_retries_after_concurrent_prune(cli, tmp_path, monkeypatch):
    def read_events_after_prune(*arguments):
        monkeypatch.undo()
        store = local.open_store(tmp_path / "store")
        compact(store)
        store.prune_versions(1)
        return tables.read_events(*arguments)

    train_on_text(cli, RATINGS_HEADER + "u,a,1\n")
    cli.write_file("inbox/1.csv", RATINGS_HEADER + "v,a,2\n")
    monkeypatch.setattr(tables, "read_events", read_events_after_prune)
    assert cli(UPDATE_JSON)["version"] == 3
    assert cli.read_stored_values() == {"u-a": 1, "v-a": 2}


def test_update_from_catalog_table_adds_only_appended_rows(spark, cli):
    train_on_text(cli, PLAYS_HEADER + "u,a,10\n")
    for play_counts in ([3], [3, 4], [3, 4]):
        rows = pd.DataFrame({"user": "u", "item": "a", "plays": play_counts})
        spark.createDataFrame(rows).createOrReplaceTempView("appended_plays")
        cli("update --store @store --input appended_plays --engine spark")
    assert cli.read_stored_values("weight") == {"u-a": 17}


def test_update_detects_overlap_of_untimed_counts_under_any_file_name(cli, tmp_path):
    rows = pd.DataFrame({"user": [f"u{user}" for user in range(120)], "item": "a", "weight": 2.0})
    local.save_model(local.fit_model(rows, rank=2, maxIter=1), tmp_path / "store")
    cli.write_file("inbox/half.csv", format_play_counts(60))
    assert "--replace" in str(cli(UPDATE_JSON, exit_code=3)["held"])

    cli(f"{UPDATE} --set-aside half.csv")
    for user_count in (121, 122):
        text = format_play_counts(user_count)
        cli.write_file(f"inbox/{user_count}.csv", text, age_seconds=3000 - user_count)
    cli(UPDATE)
    assert cli.read_stored_values("weight") == {f"u{user}-a": 2 for user in range(122)}


def test_update_identifies_delta_table_by_canonical_path(cli, tmp_path):
    rows = pd.DataFrame({"user": ["u", "v"], "item": "a", "plays": [2, 3]})
    write_deltalake(tmp_path / "table", rows[:1])
    cli(f"train --input @table --store @store {FAST_SETTINGS}")
    write_deltalake(tmp_path / "table", rows[1:], mode="append")
    cli("update --store @store --input @./table/")
    assert cli.read_stored_values("weight") == {"u-a": 2, "v-a": 3}
    output = cli("update --store @store --input @table --set-aside table", exit_code=2)
    assert "cannot be set aside" in output


def test_update_replaces_changed_weight_of_rewritten_file(cli):
    train_on_text(cli, DATED_PLAYS_HEADER + "u,a,1,2024-03-01\n")
    cli.write_file("inbox/today.csv", DATED_PLAYS_HEADER + "u,a,3,2024-03-02\n")
    cli(UPDATE)
    cli.write_file("inbox/today.csv", DATED_PLAYS_HEADER + "u,a,2,2024-03-02\n", age_seconds=60)
    cli(UPDATE)
    assert cli.read_stored_values("weight") == {"u-a": 3}


def test_train_on_input_directory_excludes_duplicate_dropped_and_set_aside_files(cli):
    train_command = f"{TRAIN_ON_INBOX} --force"
    cli.write_file("inbox/first.csv", PLAYS_HEADER + "u,a,1\n")
    cli(train_command)
    row_by_name = {"valid": "v,a,3", "valid_copy": "v,a,3", "dropped": "w,a,4", "skipped": "x,a,5"}
    for name, row in row_by_name.items():
        cli.write_file(f"inbox/{name}.csv", f"{PLAYS_HEADER}{row}\n")
    cli(f"{UPDATE} --set-aside skipped.csv --replace valid_copy.csv")
    cli("rollback --store @store --drop-batch dropped.csv")
    cli(train_command)
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 3}

    cli(f"{UPDATE} --accept skipped.csv")
    cli(train_command)
    assert cli.read_stored_values("weight") == {"u-a": 1, "v-a": 3, "x-a": 5}


def test_train_inherits_event_weights_and_counts_from_store(cli):
    events_text = "user,item,event\nu,a,buy\nu,b,shown\n"
    train_on_text(cli, events_text, "--set eventWeights={buy=4,shown=0} --set counts=totals")
    train_on_text(cli, events_text)
    cli.write_file("inbox/1.csv", "user,item,event\nu,a,buy\n")
    cli(UPDATE)
    assert cli.read_stored_values("weight") == {"u-a": 4}

    cli.write_file("inbox/2.csv", events_text)
    cli(TRAIN_ON_INBOX)
    assert cli.read_stored_values("weight") == {"u-a": 4}


def test_erase_preserves_other_users_in_previous_version(cli):
    train_on_text(cli, RATINGS_HEADER + "deleted,a,1\nu,a,2\nv,b,4\n")
    train_on_text(cli, RATINGS_HEADER + "deleted,a,1\nu,a,2\n")
    cli.write_file("users.txt", "deleted\n")
    cli("erase --store @store --users @users.txt")
    cli("rollback --store @store")
    assert cli.read_stored_values() == {"u-a": 2, "v-b": 4}


@pytest.mark.parametrize(
    ("users_text", "expected_message"),
    [
        ("id,customer,asked\n2,151,2024-01-31\n", "--user-col customer"),
        ("item_id\n2\n", "lists no users"),
    ],
)
def test_erase_rejects_file_with_ambiguous_user_column(cli, users_text, expected_message):
    train_on_text(cli, RATINGS_HEADER + "2,a,1\n151,a,2\n")
    cli.write_file("users.csv", users_text)
    assert expected_message in cli("erase --store @store --users @users.csv", exit_code=2)
