"""What `train` reads of a directory or a table, given what the store has seen."""

import gzip
import shutil

import pyarrow as pa
import pytest
from cli_runner import CommandRunner
from deltalake import write_deltalake

HELD_EXIT_CODE = 3
INPUT_ERROR_EXIT_CODE = 2
OLDER_AGE_SECONDS = 7200
TRAIN = "train --input @in --store @store --set rank=2"
UPDATE = "update --input @in --store @store --settle 0"
RATING_HEADER = "user,item,rating\n"
PLAY_HEADER = "user,item,plays\n"
BASE_ROWS = [
    (f"u{user}", f"i{item}", 1 + (user + item) % 5) for user in range(12) for item in range(6)
]
BASE_LINES = "".join(f"{user},{item},{value}\n" for user, item, value in BASE_ROWS)


@pytest.fixture
def cli(tmp_path):
    runner = CommandRunner(tmp_path, "local")
    runner.write_file("in/base.csv", RATING_HEADER + BASE_LINES, OLDER_AGE_SECONDS)
    return runner


def train(cli, flags=""):
    return cli(f"{TRAIN} {flags} --json")


def test_later_file_corrects_untimed_rating(cli):
    cli.write_file("in/z.csv", RATING_HEADER + "ann,i1,1\n", OLDER_AGE_SECONDS)
    cli.write_file("in/a.csv", RATING_HEADER + "ann,i1,5\n")
    train(cli)
    assert cli.read_stored_values()["ann-i1"] == 5


def test_row_counts_include_copies_and_dropped_rows(cli, tmp_path):
    content = (tmp_path / "in/base.csv").read_bytes()
    (tmp_path / "in/base.csv.gz").write_bytes(gzip.compress(content))
    cli.write_file("in/late.csv", RATING_HEADER + "ann,i1,4\n,i1,4\n")
    row_count = len(BASE_ROWS)
    assert train(cli, "--drop-bad-rows")["rows"] == {
        "read": 2 * row_count + 2,
        "applied": row_count + 1,
        "duplicate": row_count,
        "deleted": 0,
        "invalid": 1,
        "held": 0,
    }


def test_skipped_files_and_directories_are_reported(cli, tmp_path):
    for name in ("changelog.csv", "done/a.csv", "manifest.csv", "success.csv", ".hidden"):
        cli.write_file(f"in/{name}", RATING_HEADER + "ann,i1,4\n")
    expected_names = ["changelog.csv", "done", "manifest.csv", "success.csv"]
    assert train(cli)["passedOver"] == [str(tmp_path / "in" / name) for name in expected_names]


@pytest.mark.parametrize(("flag", "expected_weight"), [("--accept", 2), ("--replace", 1)])
def test_ambiguous_file_is_held_until_flag_names_it(cli, flag, expected_weight):
    cli.write_file("in/base.csv", PLAY_HEADER + BASE_LINES, OLDER_AGE_SECONDS)
    for name in ("monday.csv", "tuesday.csv"):
        cli.write_file(f"in/{name}", PLAY_HEADER + "ann,i1,1\n")
    output = cli(TRAIN, HELD_EXIT_CODE)
    assert all(text in output for text in ("tuesday.csv", "--accept", "--replace"))
    train(cli, f"{flag} tuesday.csv")
    assert cli.read_stored_values("weight")["ann-i1"] == expected_weight


def test_file_that_update_holds_stops_training(cli):
    cli.write_file("in/base.csv", PLAY_HEADER + BASE_LINES, OLDER_AGE_SECONDS)
    cli.write_file("in/monday.csv", PLAY_HEADER + "ann,i1,1\n", OLDER_AGE_SECONDS)
    train(cli)
    cli.write_file("in/bad.csv", PLAY_HEADER + "ann,i1,1\nann,i2,1\n")
    cli(UPDATE, HELD_EXIT_CODE)
    output = cli(TRAIN, HELD_EXIT_CODE)
    assert all(text in output for text in ("bad.csv", "--accept", "--replace", "--set-aside"))
    train(cli, "--accept bad.csv")
    assert cli.read_stored_values("weight")["ann-i1"] == 2
    assert not cli(f"{UPDATE} --json")["published"]


@pytest.mark.parametrize("is_dropped", [False, True], ids=["set-aside", "dropped"])
def test_excluded_file_is_skipped_after_its_directory_moved(cli, tmp_path, is_dropped):
    train(cli)
    cli.write_file("in/bad.csv", RATING_HEADER + "ann,i1,4\n")
    if is_dropped:
        cli(UPDATE)
        cli("rollback --store @store --drop-batch bad.csv")
    else:
        cli(f"{UPDATE} --set-aside bad.csv")
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert train(cli, "--input @moved")["passedOver"] == [str(tmp_path / "moved/bad.csv")]
    assert "ann-i1" not in cli.read_stored_values()
    assert "--accept" in cli(f"{TRAIN} --input @moved/bad.csv", INPUT_ERROR_EXIT_CODE)
    train(cli, "--input @moved --accept bad.csv")
    assert cli.read_stored_values()["ann-i1"] == 4


@pytest.mark.parametrize("is_moved", [False, True], ids=["same-path", "moved"])
@pytest.mark.parametrize("is_training_input", [False, True], ids=["updated", "trained"])
def test_log_that_grew_and_was_set_aside_keeps_applied_rows(
    cli, tmp_path, is_training_input, is_moved
):
    if not is_training_input:
        train(cli)
    # It is most of the data, so the input is much smaller without it.
    log_text = RATING_HEADER + BASE_LINES.replace("u", "v") + BASE_LINES.replace("u", "w")
    cli.write_file("in/log.csv", log_text)
    cli(TRAIN if is_training_input else UPDATE)
    expected_values = cli.read_stored_values()
    cli.write_file("in/log.csv", "ann,i1,4\nbob,i1,bad\n", mode="a")
    cli(f"{UPDATE} --set-aside log.csv")
    if is_moved:
        shutil.move(tmp_path / "in", tmp_path / "moved")
    for _ in range(2):
        train(cli, "--input @moved" if is_moved else "")
        assert cli.read_stored_values() == expected_values


@pytest.mark.parametrize(("flags", "is_kept"), [("", True), ("--no-keep-batches", False)])
def test_training_on_older_export_keeps_batches_by_default(cli, flags, is_kept):
    train(cli)
    cli.write_file("monday.csv", RATING_HEADER + "ann,i1,4\n")
    cli("update --input @monday.csv --store @store --settle 0")
    assert len(train(cli, flags)["keptBatches"]) == is_kept
    assert ("ann-i1" in cli.read_stored_values()) == is_kept


@pytest.mark.parametrize("flags", ["--event-id-col line", "--set eventIdCol=line"])
def test_event_id_column_lasts_through_update_and_training(cli, flags):
    header = "line," + RATING_HEADER
    lines = "".join(f"{index},{line}" for index, line in enumerate(BASE_LINES.splitlines(True)))
    cli.write_file("in/base.csv", header + lines, OLDER_AGE_SECONDS)
    train(cli, flags)
    cli.write_file("in/correction.csv", header + "0,ann,i1,4\n,bob,i1,3\n")
    cli(UPDATE)
    updated_values = cli.read_stored_values()
    assert "u0-i0" not in updated_values
    assert (updated_values["ann-i1"], updated_values["bob-i1"]) == (4, 3)
    assert train(cli)["columns"]["event_id"] == "line"
    assert cli.read_stored_values() == updated_values


def test_update_rejects_event_ids_that_store_lacks(cli):
    train(cli)
    cli.write_file("in/monday.csv", "line," + RATING_HEADER + "1,ann,i1,4\n")
    assert "pass it to train" in cli(f"{UPDATE} --event-id-col line", INPUT_ERROR_EXIT_CODE)


def test_update_continues_from_delta_version_that_training_read(cli, tmp_path):
    def append_rows(rows):
        table = pa.table(list(zip(*rows, strict=True)), names=["user", "item", "rating"])
        write_deltalake(tmp_path / "table", table, mode="append")

    append_rows(BASE_ROWS)
    train(cli, "--input @table")
    append_rows([("ann", "i1", 4)])
    row_counts = cli("update --input @table --store @store --json")["rows"]
    assert row_counts["applied"] == 1
    assert len(cli.read_stored_values()) == len(BASE_ROWS) + 1
