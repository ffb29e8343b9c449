"""After `erase`, and once every job has ended, no file of the store has the user's id."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from cli_runner import CommandRunner
from samples import mark_slow_except
from store_scan import find_files_containing

from spark_cf import ConflictError
from spark_cf.cold_start.regression import transfer_catalogue
from spark_cf.events.deletions import Deletions, digest_ids
from spark_cf.files import Location
from spark_cf.io.options import ReadOptions
from spark_cf.model.blend import NEIGHBOURS, SIMILARITIES, TREND_FEATURES
from spark_cf.operations import reports
from spark_cf.operations.erase import erase
from spark_cf.operations.rollback import rollback
from spark_cf.operations.update import UpdateRequest, update
from spark_cf.ranking.features import ItemFeature, Prior, register_feature, unregister_feature
from spark_cf.store import tables
from spark_cf.store.persistence import VersionRef, load_version, save_version
from spark_cf.store.redaction import Redactor, redact_manifest
from spark_cf.store.versions import Store
from spark_cf.training.update import delete_users

STORES = Path(__file__).parent / "stores"
RELEASED_STORE_NAMES = [
    f"{directory}/{algorithm}"
    for directory in ("format-1-algorithms", "format-2")
    for algorithm in ("gals", "eifcf", "gibbs", "cluma", "incpp")
]
PART_FILE_NAME = "part-00007-3f2a9c1e-5b7d-4e8f-9a0b-1c2d3e4f5a6b-c000.snappy.parquet"
USER = "alice77"
HEADER = "user,item,rating\n"
OTHER_ROWS = "u,a,2\nu,b,4\nv,a,3\n"
OTHER_RATINGS = {"u-a": 2, "u-b": 4, "v-a": 3}
TRAIN = "train --store @store --force --algorithm gals --set rank=2 --set maxIter=1 --input"
UPDATE = "update --store @store --input @inbox --json"
ERASE = "erase --store @store --users @users.txt --json"


@pytest.fixture
def cli(tmp_path):
    runner = CommandRunner(tmp_path, "local")
    runner.write_file("users.txt", f"{USER}\n")
    runner.write_file("export.csv", f"{HEADER}{USER},a,1\n{OTHER_ROWS}")
    return runner


@pytest.fixture
def store(tmp_path):
    return local.open_store(tmp_path / "store")


@pytest.fixture
def two_versions(cli):
    cli(f"{TRAIN} @export.csv")
    cli.write_file("inbox/first.csv", f"{HEADER}{USER},b,3\nw,a,1\n")
    cli(UPDATE)


def list_users(*user_ids):
    return local.to_row_source(pd.DataFrame({"user": user_ids}))


def assert_erased(store, user_id=USER):
    assert find_files_containing(store.root.local_path, user_id) == []
    for version in store.list_versions():
        load_version(store, version)[0].get_event_log()


def interrupt_call(monkeypatch, owner, name, interruption, call_index=0):
    """Run `interruption` once, just before the call of `owner.name` that has `call_index`."""
    function = getattr(owner, name)
    calls = []

    def call_after_interruption(*arguments, **keywords):
        calls.append(name)
        if len(calls) == call_index + 1:
            interruption()
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call_after_interruption)


def test_scan_finds_id_before_erasure(store, two_versions):
    names = " ".join(find_files_containing(store.root.local_path, USER))
    assert "-users-" in names
    assert "-events-" in names


# Concurrent and killed writers


@pytest.mark.parametrize(
    "command", [UPDATE, f"{TRAIN} @export.csv", "prune --store @store --compact"]
)
@pytest.mark.parametrize(("owner", "name"), [(tables, "write_table"), (Store, "publish_version")])
def test_writer_that_erase_overtakes_leaves_no_id(
    cli, store, two_versions, monkeypatch, command, owner, name
):
    cli.write_file(f"inbox/{USER}.csv", f"{HEADER}{USER},c,3\nx,a,1\n")
    interrupt_call(monkeypatch, owner, name, lambda: erase(store, list_users(USER)))
    cli(command)
    assert_erased(store)
    assert cli.read_stored_values().items() >= OTHER_RATINGS.items()


def test_save_that_loses_to_erase_deletes_its_files(store, two_versions, monkeypatch):
    model, version_ref = load_version(store)
    model.get_event_log()
    interrupt_call(monkeypatch, tables, "write_table", lambda: erase(store, list_users(USER)))
    with pytest.raises(ConflictError):
        save_version(model, store, version_ref)
    assert_erased(store)


@pytest.mark.parametrize("content_type", ["users", "checkpoints"])
@pytest.mark.parametrize("is_killed_after_erase", [False, True])
def test_files_of_killed_writer_are_deleted(
    cli, store, two_versions, content_type, is_killed_after_erase
):
    directory = store.locate_data(store.generate_data_name(3, content_type))
    if is_killed_after_erase:
        cli(ERASE)
    (directory / "part-0.parquet").write_bytes(USER.encode())
    cli.write_file("inbox/second.csv", f"{HEADER}x,a,1\n")
    cli(UPDATE if is_killed_after_erase else ERASE)
    if is_killed_after_erase and content_type == "checkpoints":
        cli("prune --store @store")  # A commit spares them, because a running fit may read them.
    assert_erased(store)


@pytest.mark.parametrize("keep", [1, 2, 3])
@pytest.mark.parametrize(
    ("owner", "name", "call_index"),
    [
        (tables, "write_table", 1),
        (tables, "write_table", 3),
        (Store, "publish_version", 0),
        (Store, "remove_version", 0),
    ],
)
def test_rollback_target_opens_after_concurrent_update_and_prune(
    cli, store, two_versions, tmp_path, monkeypatch, keep, owner, name, call_index
):
    def update_and_prune():
        update(store, UpdateRequest(input=str(tmp_path / "inbox")), ReadOptions())
        store.prune_versions(keep)

    cli.write_file("inbox/second.csv", f"{HEADER}x,a,1\n")
    interrupt_call(monkeypatch, owner, name, update_and_prune, call_index)
    report = cli(ERASE)
    assert (report["removedEvents"], report["unmatchedUsers"]) == (2, 0)
    assert_erased(store)
    cli(f"rollback --store @store --version {report['canRollBackTo']}")
    assert cli.read_stored_values() == OTHER_RATINGS | {"w-a": 1, "x-a": 1}


def test_concurrent_erasures_remove_both_users(cli, store, two_versions, monkeypatch):
    cli.write_file("inbox/second.csv", f"{HEADER}bob88,a,1\n")
    cli(UPDATE)
    cli("retrain --store @store --force")
    interrupt_call(monkeypatch, Store, "remove_version", lambda: erase(store, list_users("bob88")))
    cli(ERASE)
    assert_erased(store)
    assert_erased(store, "bob88")


# Damaged versions


def truncate_user_table(store, version):
    for file in store.locate_data(store.read_manifest(version).users.name).local_path.iterdir():
        file.write_bytes(file.read_bytes()[:100])


def test_erase_on_damaged_latest_version_names_rollback(cli, store, two_versions):
    truncate_user_table(store, 2)
    assert "rollback" in cli(ERASE.removesuffix(" --json"), exit_code=2)
    cli("rollback --store @store")
    cli(ERASE)
    assert_erased(store)
    assert cli.read_stored_values() == OTHER_RATINGS | {"w-a": 1}


@pytest.mark.parametrize("is_manifest_damaged", [False, True])
def test_erase_keeps_earlier_version_if_previous_is_damaged(
    cli, store, two_versions, tmp_path, is_manifest_damaged
):
    cli("retrain --store @store --force")
    if is_manifest_damaged:
        (tmp_path / "store/versions/00000002/manifest.json").write_text(f'{{"name": "{USER}')
    else:
        truncate_user_table(store, 2)
    assert cli(ERASE)["canRollBackTo"] == 1
    assert_erased(store)


# Values that were derived from the user's events


class UserCount(ItemFeature):
    def compute_sums(self, interactions):
        item_count = len(interactions.column_labels["key"])
        return {"users": np.bincount(interactions.column_indices, minlength=item_count)}

    def compute_values(self, sums):
        return sums["users"]


@pytest.fixture
def user_count_feature():
    feature = UserCount("userCount", Prior(0.0, 0.1))
    register_feature(feature)
    yield feature
    unregister_feature(feature.name)


def generate_two_communities():
    """Return events in which only USER has both an item a<n> and an item b<n>."""
    rng = np.random.default_rng(0)
    rows = [
        (f"{group}-user{user}", f"{group}{item}")
        for group in "ab"
        for user in range(40)
        for item in rng.choice(8, 4, replace=False)
    ]
    rows += [(USER, "a0"), (USER, "b0"), (USER, "a9")]
    events = pd.DataFrame(rows, columns=["user", "item"])
    return events.assign(timestamp=1.7e9 + 60 * rng.permutation(len(events)))


def collect_rows(table):
    (rows,) = table.partitions.collect()
    return rows


def find_cross_links(model):
    """Return the pairs of items of different communities that have a stored similarity."""
    rows = collect_rows(model.tables.items)
    item_by_key = dict(zip(rows["key"].view(np.int64), rows["id"].to_pylist(), strict=True))
    similarity_count = rows[NEIGHBOURS].shape[1]
    similarities = rows[SIMILARITIES].reshape(len(item_by_key), -1, similarity_count).max(1)
    links = {
        (item, item_by_key.get(key, "removed"))
        for item, keys, values in zip(
            item_by_key.values(), rows[NEIGHBOURS], similarities, strict=True
        )
        for key in keys[values > 0]
    }
    return {(item, neighbour) for item, neighbour in links if item[0] != neighbour[0]}


@pytest.mark.parametrize(
    "history", ["none", "update", "other_training", "deleted_and_rolled_back", "dropped_batch"]
)
def test_no_version_has_values_derived_from_erased_user(store, user_count_feature, history):
    events = generate_two_communities()
    other_events = events[events["user"] != USER]
    settings = {"rank": 2, "maxIter": 2, "ranking": "blend", "numPartitions": 1}
    if history == "dropped_batch":
        model = local.fit_model(other_events, **settings)
        model = local.update_model(model, events[events["user"] == USER], name="night")
    else:
        model = local.fit_model(events, **settings)
    items = sorted({*events["item"], "a10", "b10"})
    model = local.attach_catalogue(
        model, pd.DataFrame({"item": items, "brand": [item[0] for item in items]})
    )
    assert ("a0", "b0") in find_cross_links(model)
    model, version_ref = save_version(model, store, VersionRef())
    if history == "update":
        save_version(model, store, version_ref, "update")
    elif history == "other_training":
        save_version(local.fit_model(other_events, **settings), store, VersionRef(), "train")
    elif history == "deleted_and_rolled_back":
        save_version(delete_users(model, list_users(USER)), store, version_ref, "update")
        rollback(store)
    elif history == "dropped_batch":
        rollback(store, version=1, drop_batch="night")

    erase(store, list_users(USER))
    rollback(store)

    assert_erased(store)
    expected_counts = other_events["item"].value_counts().to_dict()
    for version in store.list_versions():
        model, _ = load_version(store, version)
        assert find_cross_links(model) == set()
        rows = collect_rows(model.tables.items)
        counts = [expected_counts[item] for item in rows["id"].to_pylist()]
        assert rows["popularity"].tolist() == counts
        assert rows[user_count_feature.value_column].tolist() == counts
        assert np.exp(rows[TREND_FEATURES][:, 0]).max() < max(counts) + 2.01
        if model.catalogue:
            # Only the user had a9, so it is a new item again, like a10 and b10.
            assert model.summary["catalogue"]["newItems"] == 3
            metadata = model.parameters.catalogue_metadata
            expected_catalogue = transfer_catalogue(model, model.catalogue, metadata).catalogue
            assert tables.measure_table(model.catalogue) == tables.measure_table(expected_catalogue)


def test_erase_removes_records_of_dropped_batch(cli, store, two_versions):
    cli("rollback --store @store --drop-batch first.csv")
    cli(ERASE)
    assert_erased(store)
    assert cli.read_stored_values() == OTHER_RATINGS


def test_erase_keeps_current_version_if_user_had_all_events_of_previous(cli, store):
    cli.write_file("old.csv", f"{HEADER}{USER},a,1\n{USER},b,2\n")
    cli(f"{TRAIN} @old.csv")
    cli(f"{TRAIN} @export.csv")
    assert cli(ERASE)["canRollBackTo"] == 2
    assert_erased(store)


@pytest.mark.parametrize("name", mark_slow_except("format-2/gals", RELEASED_STORE_NAMES))
def test_erase_on_store_of_earlier_format_removes_only_the_user(store, name):
    shutil.copytree(STORES / name, store.root.local_path)
    model, _ = load_version(store)
    pairs = set(local.get_interactions(model))
    user_id = min(user for user, _ in pairs)
    erase(store, list_users(user_id))
    erased_model, _ = load_version(store)
    assert erased_model.settings == model.settings
    rollback(store)
    for version in store.list_versions():
        stored_pairs = set(local.get_interactions(load_version(store, version)[0]))
        assert user_id not in {user for user, _ in stored_pairs}
    assert stored_pairs == {pair for pair in pairs if pair[0] != user_id}


# Paths


@pytest.mark.parametrize(
    ("user_id", "path", "expected"),
    [
        (USER, "/in/user=alice77/part-0.csv", "/in/user=***/part-0.csv"),
        (USER, "/in/alice77/2024_alice77-b.csv.gz", "/in/***/2024_***-b.csv.gz"),
        (USER, "/in/exportAlice.csv/alice778.csv", "/in/exportAlice.csv/alice778.csv"),
        ("a.b@x.org", "/in/to-a.b@x.org.csv", "/in/to-***.csv"),
        ("a:b/c", "/in/user=a%3Ab%2Fc/0.csv", "/in/user=***/0.csv"),
        ("123456", "/in/export123456.csv", "/in/export***.csv"),
        ("7", "/in/buyer=7/7.csv", "/in/buyer=***/***.csv"),
        ("7", "/in/user_7_old.csv", "/in/user_***_old.csv"),
        ("7", "/run-7/day=7/2024/7/7/2024-1-7.csv", "/run-7/day=7/2024/7/7/2024-1-7.csv"),
        ("00007", f"/in/user=00007/{PART_FILE_NAME}", f"/in/user=***/{PART_FILE_NAME}"),
        ("2024", "/in/2024-01-07.csv", "/in/2024-01-07.csv"),
    ],
)
def test_redactor_replaces_only_ids(user_id, path, expected):
    redactor = Redactor(Deletions.from_digests(digest_ids(pa.array([user_id])), None, 0.0))
    assert redactor.redact_text(path) == expected


def test_id_in_input_path_is_in_no_manifest_after_later_jobs(cli, store):
    cli.write_file(f"inbox/user={USER}/0.csv", "item,rating\na,1\n")
    cli.write_file("inbox/user=u/0.csv", "item,rating\na,2\nb,4\n")
    cli(f"{TRAIN} @inbox")
    cli.write_file(f"inbox/{USER}.csv", f"{HEADER}{USER},b,3\nv,a,3\n")
    cli(UPDATE)
    cli(ERASE)
    assert_erased(store)

    assert not cli(UPDATE)["published"]
    cli.write_file(f"inbox/{USER}.csv", "w,b,1\n", age_seconds=100, mode="a")
    cli.write_file(f"inbox/user={USER}/1.csv", "item,rating\nc,5\n", age_seconds=100)
    for command in (UPDATE, "rollback --store @store", f"{TRAIN} @inbox"):
        cli(command)
        assert_erased(store)
        assert cli.read_stored_values() == OTHER_RATINGS | {"w-b": 1}


def test_id_in_schema_and_summary_is_redacted(store, two_versions):
    manifest = store.read_manifest()
    schema = {"names": [USER, "visitor", "item"], "roles": {"user": 1, "item": 2}}
    manifest = manifest.replace(
        inputs=manifest.inputs.replace(inferred_schema=schema),
        summary={"warnings": [f"The user '{USER}' has no factors."]},
    )
    digests = digest_ids(pa.array([USER, "visitor"]))
    manifest = redact_manifest(manifest, Deletions.from_digests(digests, None, 0.0))
    assert manifest.inputs.inferred_schema["names"] == ["***", "visitor", "item"]
    assert manifest.summary == {"warnings": ["The user '***' has no factors."]}


# Reports


def read_reports(store):
    files = sorted((store.root.local_path / "reports").iterdir())
    return [json.loads(file.read_bytes()) for file in files]


def test_stored_report_does_not_quote_later_invalid_row(cli, store, two_versions):
    cli(ERASE)
    cli.write_file("inbox/second.csv", f"{HEADER}{USER},insulin,oops\nx,a,1\ny,a,2\n")
    assert USER in cli(UPDATE.removesuffix(" --json"), exit_code=2)
    assert_erased(store)
    assert_erased(store, "insulin")
    assert read_reports(store)[-1]["exitCode"] == 2


def test_stored_report_withholds_hold_reasons_and_keeps_other_paths(cli, store, two_versions):
    erase(store, list_users(USER, "bob88"))
    held = {f"/in/{USER}.csv": f"It has {USER}.", "/in/bob88.csv": "", "/in/monday.csv": ""}
    reports.save_report(store, "update", {"held": held, "applied": ["/in/2.csv"], "version": 3})
    assert_erased(store)
    (report,) = read_reports(store)
    assert list(report["held"]) == ["/in/***.csv", "/in/***.csv (2)", "/in/monday.csv"]
    assert (report["applied"], report["version"]) == (["/in/2.csv"], 3)


def test_report_that_erase_overtakes_is_redacted(store, two_versions, monkeypatch):
    interrupt_call(monkeypatch, Location, "write_bytes", lambda: erase(store, list_users(USER)))
    reports.save_report(store, "update", {"error": f"1.csv has '{USER},a,oops'", "exitCode": 2})
    assert_erased(store)
    assert read_reports(store)[-1]["exitCode"] == 2


def test_report_has_no_text_if_tombstones_are_damaged(cli, store, two_versions):
    cli(ERASE)
    shutil.rmtree(store.locate_data(store.read_manifest().deletions.name).local_path)
    reports.save_report(store, "update", {"applied": [f"/in/{USER}.csv"], "exitCode": 0})
    assert read_reports(store)[-1] == {"exitCode": 0}


def test_delete_and_compact_removes_id_from_paths_in_reports(cli, store, two_versions):
    cli.write_file(f"inbox/{USER}.csv", f"{HEADER}{USER},c,3\n")
    cli(UPDATE)
    cli("update --store @store --delete-users @users.txt")
    cli("prune --store @store --compact --keep 1")
    assert_erased(store)


# Events that arrive after the erasure


@pytest.mark.parametrize(
    ("time_format", "flags", "hours_ahead", "is_accepted"),
    [
        ("%F %T", "", -1, False),
        ("%F %T", "", 8.9, False),
        ("%d %b %Y %H:%M", "", 13.9, False),
        ("%F %T", "", 14.1, True),
        ("%F %T", "--time-zone Asia/Tokyo", 8.9, False),
        ("%F %T", "--time-zone Asia/Tokyo", 9.1, True),
        ("%FT%T+09:00", "", 8.9, False),
        ("%FT%T+09:00", "", 9.1, True),
        ("%FT%TZ", "", 0.1, True),
        ("epoch", "", 0.1, True),
    ],
)
def test_later_event_is_accepted_only_if_it_is_later_in_any_possible_zone(
    cli, time_format, flags, hours_ahead, is_accepted
):
    def format_row(values, hours):
        time = datetime.now(UTC) + timedelta(hours=hours)
        text = int(time.timestamp()) if time_format == "epoch" else time.strftime(time_format)
        return f"{values},{text}\n"

    header = "user,item,rating,timestamp\n"
    rows = [format_row(values, -48) for values in (f"{USER},a,1", *OTHER_ROWS.split())]
    cli.write_file("export.csv", header + "".join(rows))
    cli(f"{TRAIN} @export.csv {flags}")
    cli(ERASE)
    late_row = format_row(f"{USER},b,5", hours_ahead)
    cli.write_file("inbox/1.csv", header + late_row)
    expected = OTHER_RATINGS | ({f"{USER}-b": 5} if is_accepted else {})
    for command in (UPDATE, "rollback --store @store --version 1", f"{TRAIN} @export.csv"):
        cli(command)
        assert cli.read_stored_values() == expected
    cli.write_file("export.csv", late_row, mode="a")
    cli(f"{TRAIN} @export.csv --no-keep-batches")
    assert cli.read_stored_values() == expected


@pytest.mark.parametrize(("time_zone", "expected_count"), [(None, 1), (UTC, 0)])
def test_naive_timestamp_column_is_a_local_time(time_zone, expected_count):
    now = pd.Timestamp.now(UTC).tz_localize(None).tz_localize(time_zone)
    events = pd.DataFrame({"user": [USER, "u", "v"], "item": "a"})
    model = local.fit_model(events.assign(timestamp=now - timedelta(days=1)), rank=2, maxIter=1)
    model = delete_users(model, list_users(USER))
    model = local.update_model(model, events[:1].assign(timestamp=now + timedelta(hours=8)))
    assert model.last_update.to_dict()["deletedRows"] == expected_count


# Lists of users


@pytest.mark.parametrize("command", ["erase --users", "update --delete-users"])
@pytest.mark.parametrize("separator", [",", " ", "\t", ";"])
def test_list_with_several_ids_on_a_line_deletes_nobody(cli, store, command, separator):
    user_ids = [f"user{index}" for index in range(6)]
    rows = "".join(f"{user_id},a,1\n" for user_id in user_ids)
    cli.write_file("export.csv", HEADER + rows + OTHER_ROWS)
    cli(f"{TRAIN} @export.csv")
    cli.write_file("users.txt", f"{separator.join(user_ids[:3])}\n{separator.join(user_ids[3:])}\n")
    cli(f"{command} @users.txt --store @store", exit_code=2)
    assert store.list_versions() == [1]


@pytest.mark.parametrize("command", ["erase --users", "update --delete-users"])
def test_stored_id_on_first_line_is_not_a_header(cli, command):
    cli.write_file("export.csv", f"{HEADER}visitor,a,1\n{USER},a,1\n{OTHER_ROWS}")
    cli(f"{TRAIN} @export.csv")
    cli.write_file("users.txt", f"visitor\n{USER}\n")
    cli(f"{command} @users.txt --store @store")
    assert cli.read_stored_values() == OTHER_RATINGS


def test_id_of_only_the_kept_version_is_not_a_header(cli, store):
    cli.write_file("old.csv", f"{HEADER}visitor,a,1\n{OTHER_ROWS}")
    cli(f"{TRAIN} @old.csv")
    cli(f"{TRAIN} @export.csv")
    cli.write_file("users.txt", f"visitor\n{USER}\n")
    cli(ERASE)
    assert_erased(store, "visitor")
