"""Damaged stores, pruning, failed saves and conflicts, on the local engine."""

import errno
import os
import shutil
from pathlib import Path

import local
import pandas as pd
import pytest
from cli_runner import CommandRunner
from samples import generate_planted_ratings

from spark_cf.engine import parquet
from spark_cf.errors import ConflictError, DamageError, SparkCFError
from spark_cf.operations.rollback import rollback
from spark_cf.store.persistence import VersionRef, load_version, save_version
from spark_cf.store.versions import Store
from spark_cf.training.update import delete_users, readmit_users

STORES = Path(__file__).parent / "stores"
RATINGS = generate_planted_ratings(users=20, items=14, density=0.45)
CATALOGUE = pd.DataFrame({"item": range(16), "genre": ["drama", "comedy"] * 8})
DELETED_USER = 3
TRAIN = "train --store @store --set rank=2 --set maxIter=1 --json"
UPDATE = "update --store @store --input @inbox --json"


@pytest.fixture(scope="module")
def model():
    return local.fit_model(RATINGS, rank=2, maxIter=1)


@pytest.fixture
def store(model, tmp_path):
    local.save_model(model, tmp_path / "store")
    return local.open_store(tmp_path / "store")


@pytest.fixture
def cli(tmp_path):
    """Version 1 is a training. Version 2 adds user 100. Version 3 adds 101 and deletes a user."""
    cli = CommandRunner(tmp_path, "local")
    cli.write_file("ratings.csv", RATINGS.to_csv(index=False))
    cli.write_file("items.csv", CATALOGUE.to_csv(index=False))
    cli.write_file("leavers.csv", f"user\n{DELETED_USER}\n")
    cli(f"{TRAIN} --input @ratings.csv")
    cli.write_file("inbox/1.csv", "user,item,rating\n100,1,4\n")
    cli(UPDATE)
    cli.write_file("inbox/2.csv", "user,item,rating\n101,1,4\n")
    cli(f"{UPDATE} --delete-users @leavers.csv --items @items.csv")
    return cli


def publish_change(store, change):
    model, version_ref = load_version(store)
    save_version(change(model), store, version_ref)


def add_user(store, user, name=None):
    publish_change(store, lambda model: local.update_model(model, [(user, 1, 4.0)], name=name))


def read_users(store):
    return {int(user) for user, _ in local.get_interactions(load_version(store)[0])}


def list_unreferenced_data(store):
    referenced_names = {
        files.name for manifest in store.iterate_manifests() for files in manifest.data_files
    }
    return {directory.name for directory in store.list_data()} - referenced_names


def damage_file(root, version, part, fault):
    pattern = f"data/{version:08d}-{part}-*/*.parquet"
    if part == "manifest":
        pattern = f"versions/{version:08d}/manifest.json"
    file = max(Path(str(root)).glob(pattern), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    if fault == "missing":
        file.unlink()
    elif fault == "flipped":
        content[len(content) // 4] ^= 1
        file.write_bytes(content)
    else:
        file.write_bytes(content[: len(content) // 2 if fault == "truncated" else 0])


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("users", "truncated"),
        ("items", "missing"),
        ("events", "truncated"),
        ("catalogue", "empty"),
        ("deletions", "truncated"),
        ("manifest", "empty"),
        ("manifest", "flipped"),
        ("manifest", "missing"),
    ],
)
def test_commands_name_damage_and_rollback_recovers(cli, tmp_path, part, fault):
    store = local.open_store(tmp_path / "store")
    damage_file(store.root, 3, part, fault)
    for command in (UPDATE, "retrain --store @store", "export --store @store --output @a.npz"):
        output = cli(command.removesuffix(" --json"), exit_code=2)
        assert part in output
        assert f"`spark-cf rollback --store {store.root}`. Until then, --version 2" in output
    cli("recommend --store @store --version 2 --users @leavers.csv --output @lists.csv")
    versions = cli("versions --store @store --json")["versions"]
    assert [summary.get("damaged", False) for summary in versions] == [False, False, True]
    report = cli("prune --store @store --keep 1 --compact --json")
    assert (report["pruned"], report["damaged"]) == ([1], [3])

    report = cli("rollback --store @store --json")
    assert (report["version"], report["restored"], report["damaged"]) == (4, 2, [3])
    is_log_lost = part in ("events", "manifest")
    assert read_users(store) & {DELETED_USER, 100, 101} == ({100} if is_log_lost else {100, 101})
    assert ("warnings" in report) == (part not in ("users", "items"))
    assert ("may return" in str(report)) == (part == "deletions")
    assert len(cli(UPDATE)["applied"]) == is_log_lost
    assert read_users(store) & {DELETED_USER, 100, 101} == {100, 101}
    cli("prune --store @store --keep 1")
    assert len(store.list_versions()) == 1
    assert not list_unreferenced_data(store)


@pytest.mark.parametrize("part", ["users", "events", "manifest"])
def test_train_on_damaged_store_keeps_deletions_and_batches(cli, tmp_path, part):
    store = local.open_store(tmp_path / "store")
    damage_file(store.root, 3, part, "truncated")
    assert cli(f"{TRAIN} --input @ratings.csv")["version"] == 4
    cli(UPDATE)
    assert read_users(store) & {DELETED_USER, 100, 101} == {100, 101}


def test_rollback_refits_if_only_version_has_damaged_factors(store):
    damage_file(store.root, 1, "users", "truncated")
    assert "fitted again" in rollback(store)["warnings"][0]
    assert read_users(store) == set(RATINGS.user)


def test_shared_damage_stops_rollback_and_prune_removes_nothing(store, model):
    add_user(store, 100)
    damage_file(store.root, 1, "events", "missing")
    with pytest.raises(DamageError, match="spark-cf train"):
        rollback(store)
    assert store.prune_versions(1) == []
    save_version(model, store, VersionRef(), overwrite=True)
    assert read_users(store) == set(RATINGS.user)


def test_prune_detects_flipped_bit_and_counts_only_sound_versions(store):
    for user in (100, 101, 102):
        add_user(store, user)
    damage_file(store.root, 4, "items", "flipped")
    assert store.prune_versions(2) == [1]


def test_prune_deletes_data_of_dead_writer_but_not_of_live_writer(store):
    with store.begin_write() as writer:
        name = writer.generate_data_name(2, "users")
        (store.locate_data(name) / "part-00000.parquet").write_bytes(b"")
        store.prune_versions(1)
        assert list_unreferenced_data(store) == {name}
    store.prune_versions(1)
    assert not list_unreferenced_data(store)


def test_commit_deletes_data_of_dead_writer(store):
    (store.locate_data(store.generate_data_name(2, "users")) / "part-0.parquet").write_bytes(b"")
    add_user(store, 100)
    assert not list_unreferenced_data(store)


def test_full_disk_is_named_and_leaves_no_files(store, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "Error writing bytes to file")

    monkeypatch.setattr(parquet, "_write_tables", raise_disk_full)
    with pytest.raises(SparkCFError, match="disk is full"):
        add_user(store, 100)
    assert not list_unreferenced_data(store)


def test_writer_that_loses_commit_deletes_its_files(store, monkeypatch):
    def publish_after_competitor(writer, manifest):
        monkeypatch.undo()
        add_user(store, 100)
        writer.publish_version(manifest)

    monkeypatch.setattr(Store, "publish_version", publish_after_competitor)
    with pytest.raises(ConflictError):
        add_user(store, 101)
    assert not list_unreferenced_data(store)
    assert read_users(store) & {100, 101} == {100}


def test_files_are_synced_before_commit_and_parent_after(store, monkeypatch):
    root = store.root.local_path
    is_committed_by_inode = {}

    def record_fsync(descriptor):
        is_committed_by_inode[os.fstat(descriptor).st_ino] = (root / "versions/00000002").exists()

    monkeypatch.setattr(os, "fsync", record_fsync)
    add_user(store, 100)
    patterns = ("data", "data/00000002-*", "data/00000002-*/*", "versions/*2", "versions/*2/*")
    paths = [path for pattern in patterns for path in root.glob(pattern)]
    assert not any(is_committed_by_inode[path.stat().st_ino] for path in paths)
    assert is_committed_by_inode[(root / "versions").stat().st_ino]


@pytest.mark.parametrize("fixture", [None, "format-1-algorithms/gals", "format-2/gals"])
def test_conflict_is_detected_through_symbolic_link(store, tmp_path, fixture):
    if fixture:
        shutil.rmtree(tmp_path / "store")
        shutil.copytree(STORES / fixture, tmp_path / "store")
    (tmp_path / "link").symlink_to(tmp_path / "store")
    _, version_ref = load_version(local.open_store(tmp_path / "link"))
    publish_change(store, lambda stored: stored)
    store.prune_versions(1)
    model = local.fit_model(RATINGS, rank=2, maxIter=1)
    with pytest.raises(ConflictError):
        save_version(model, store, version_ref)


def test_backup_accepts_later_model_unless_it_has_its_own_batches(store, tmp_path):
    backups = [
        local.open_store(shutil.copytree(tmp_path / "store", tmp_path / name)) for name in "ab"
    ]
    add_user(backups[1], 200)
    add_user(store, 100)
    model, version_ref = load_version(store)
    _, version_ref = save_version(model, backups[0], version_ref)
    assert 100 in read_users(backups[0])
    with pytest.raises(ConflictError):
        save_version(model, backups[1], version_ref)
    save_version(model, store, version_ref)


def test_recreated_store_is_another_store_and_its_batches_are_inherited(store):
    model, version_ref = load_version(store)
    model.get_event_log()
    store.root.delete()
    local.save_model(local.fit_model(RATINGS, rank=2, maxIter=1), str(store.root))
    add_user(store, 100)
    save_version(model, store, version_ref)
    assert 100 in read_users(store)


def test_rollback_across_trainings_restores_log_and_keeps_batches(store):
    add_user(store, 100)
    for user_offset, new_user in ((1000, 101), (2000, 102)):
        rows = RATINGS.assign(user=RATINGS.user + user_offset)
        save_version(local.fit_model(rows, rank=2, maxIter=1), store, VersionRef(), overwrite=True)
        add_user(store, new_user)
    publish_change(store, lambda model: delete_users(model, local.to_row_source([(DELETED_USER,)])))
    rollback(store, 1)
    assert read_users(store) == (set(RATINGS.user) - {DELETED_USER}) | {100, 101, 102}


def test_drop_batch_undoes_latest_reading_and_keeps_catalogue(store):
    add_user(store, 100, name="inbox/log.csv")
    rows = [(100, 1, 4.0), (101, 1, 4.0)]
    publish_change(store, lambda model: local.update_model(model, rows, name="inbox/log.csv"))
    add_user(store, 102)
    publish_change(store, lambda model: local.attach_catalogue(model, CATALOGUE))
    assert rollback(store, drop_batch="log.csv")["removedEvents"] == 1
    assert read_users(store) & {100, 101, 102} == {100, 102}
    assert store.read_manifest().catalogue.row_count == len(CATALOGUE)
    rollback(store, drop_batch="log.csv")
    assert read_users(store) & {100, 101, 102} == {102}


def test_update_after_rollback_rereads_files_that_only_undone_training_had(cli, tmp_path):
    store = local.open_store(tmp_path / "store")
    cli.write_file("inbox/3.csv", "user,item,rating\n102,1,4\n102,2,3\n")
    cli(f"{TRAIN} --input @inbox --force")
    cli.write_file("inbox/4.csv", "user,item,rating\n103,1,4\n")
    cli(UPDATE)
    cli("rollback --store @store --version 3")
    expected_users = (set(RATINGS.user) - {DELETED_USER}) | {100, 101, 103}
    assert read_users(store) == expected_users
    assert [Path(name).name for name in cli(UPDATE)["applied"]] == ["3.csv"]
    assert read_users(store) == expected_users | {102}


def test_rollback_across_training_does_not_restore_events_of_readmitted_user(store):
    users = local.to_row_source([(DELETED_USER,)])
    local.save_model(local.fit_model(RATINGS, rank=2, maxIter=1), str(store.root))
    publish_change(store, lambda model: readmit_users(delete_users(model, users), users))
    rollback(store, 1)
    assert DELETED_USER not in read_users(store)


def test_later_rollback_across_training_warns_of_lost_deletions(store):
    local.save_model(local.fit_model(RATINGS, rank=2, maxIter=1), str(store.root))
    publish_change(store, lambda model: delete_users(model, local.to_row_source([(DELETED_USER,)])))
    damage_file(store.root, 3, "deletions", "missing")
    rollback(store)
    assert DELETED_USER not in read_users(store)
    assert "deleted users and ratings may return" in rollback(store, 1)["warnings"][0]


@pytest.mark.parametrize("fixture", ["format-1-algorithms/gals", "format-2/gals"])
def test_older_format_is_verified_and_recovered(tmp_path, fixture):
    store = local.open_store(shutil.copytree(STORES / fixture, tmp_path / "store"))
    expected_interactions = local.get_interactions(load_version(store)[0])
    version = store.get_latest_version()
    assert store.find_damage(version) is None
    damage_file(store.root, version, "users", "truncated")
    store.prune_versions(1)
    assert rollback(store)["damaged"] == [version]
    assert local.get_interactions(load_version(store)[0]) == expected_interactions
