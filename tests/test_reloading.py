"""A Recommender switches to new versions, and keeps serving through damaged or pruned ones."""

import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import local
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from forking import start_child, wait_for_child
from local import assert_same_lists, open_store, save_model
from numba.core.compiler_lock import global_compiler_lock
from pyarrow import fs
from samples import generate_planted_ratings

from spark_cf import InputError, Recommender
from spark_cf.operations.rollback import rollback
from spark_cf.store import tables
from spark_cf.store.persistence import load_version, save_version
from spark_cf.training.update import delete_users

USER_COUNT = 150
DELETED_USER = 7
TIMEOUT_SECONDS = 20
COMPILE_SECONDS = 0.2
RATINGS = generate_planted_ratings(USER_COUNT).assign(
    timestamp=lambda rows: 10**9 + 3_600 * rows.index
)


@pytest.fixture(scope="module")
def model():
    return local.fit_model(RATINGS)


@pytest.fixture(scope="module")
def updated_model(model):
    return local.update_model(model, RATINGS[:50].assign(user=500))


@pytest.fixture
def recommender(model, tmp_path):
    return local.open_recommender(model, tmp_path)


@pytest.fixture
def recommender_after_deletion(recommender, tmp_path):
    """It serves version 2, which deleted DELETED_USER."""
    store = open_store(tmp_path)
    stored_model, version_ref = load_version(store)
    users = local.to_row_source([(DELETED_USER,)])
    save_version(delete_users(stored_model, users), store, version_ref)
    assert recommender.reload()
    return recommender


def change_values(file):
    table = pq.read_table(file)
    column = "rating" if "rating" in table.column_names else "popularity"
    values = pa.array(table[column].to_numpy() + 1)
    pq.write_table(table.set_column(table.column_names.index(column), column, values), file)


def drop_first_row(file):
    pq.write_table(pq.read_table(file)[1:], file)


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[30] ^= 1
    file.write_bytes(content)


def delete_directory(file):
    shutil.rmtree(file.parent)


def test_open_reads_from_pyarrow_filesystem(model, tmp_path):
    save_model(model, tmp_path / "store")
    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    assert_same_lists(Recommender.open("store", filesystem=filesystem), model)
    with pytest.raises(InputError, match="no model at"):
        Recommender.open("missing", filesystem=filesystem)


@pytest.mark.parametrize("table_name", ["users", "items", "events"])
@pytest.mark.parametrize("corrupt", [change_values, drop_first_row, flip_bit, delete_directory])
def test_reload_rejects_damaged_version_and_keeps_serving_current_one(
    recommender, model, updated_model, tmp_path, table_name, corrupt
):
    save_model(updated_model, tmp_path)
    (file,) = tmp_path.glob(f"data/00000002-{table_name}*/*.parquet")
    corrupt(file)
    with pytest.raises(InputError, match=r"damaged|missing"):
        recommender.reload()
    assert recommender.version == 1
    assert_same_lists(recommender, model)


def test_concurrent_requests_succeed_during_reload_and_prune(recommender, model, tmp_path):
    models = [
        model,
        local.fit_model(RATINGS, seed=1, rank=5, maxIter=6),
        local.fit_model(RATINGS.astype({"item": str})),
    ]
    lists_by_version = [local.recommend_with_scores(version) for version in models]
    stop_event = threading.Event()

    def send_requests():
        user = 0
        while not stop_event.is_set():
            user = (user + 1) % USER_COUNT
            assert recommender.recommend(user) in [lists[user] for lists in lists_by_version]
        return True

    switch_interval = sys.getswitchinterval()
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(send_requests) for _ in range(3)]
        sys.setswitchinterval(1e-4)
        try:
            for next_model, expected in zip(models[1:], lists_by_version[1:], strict=True):
                save_model(next_model, tmp_path)
                open_store(tmp_path).prune_versions(1)
                assert recommender.reload()
                assert not recommender.reload()
                assert recommender.recommend(0) == expected[0]
        finally:
            stop_event.set()
            sys.setswitchinterval(switch_interval)
    assert all(client.result() for client in clients)


def test_reload_frees_previous_version_without_garbage_collection(recommender, model, tmp_path):
    recommender.similar(1)
    previous_history = weakref.ref(recommender._snapshot.history)
    save_model(model, tmp_path)
    assert recommender.reload()
    assert previous_history() is None


def test_reload_switches_to_requested_older_version(model, tmp_path):
    save_model(model, tmp_path)
    recommender = local.open_recommender(model, tmp_path)
    assert recommender.reload(1)
    assert recommender.version == 1


def test_reload_retries_with_latest_version_after_concurrent_prune(
    recommender, model, tmp_path, monkeypatch
):
    save_model(model, tmp_path)
    read_table = tables.read_table

    def prune_then_read_table(*arguments):
        monkeypatch.setattr(tables, "read_table", read_table)
        save_model(model, tmp_path)
        open_store(tmp_path).prune_versions(1)
        return read_table(*arguments)

    monkeypatch.setattr(tables, "read_table", prune_then_read_table)
    assert recommender.reload()
    assert recommender.version == 3
    with pytest.raises(InputError, match="no version 2"):
        recommender.reload(2)


@pytest.mark.parametrize("remove", [Path.unlink, delete_directory])
def test_reload_raises_if_served_version_was_removed(recommender_after_deletion, tmp_path, remove):
    recommender = recommender_after_deletion
    cold_start_list = recommender.recommend(USER_COUNT)
    remove(tmp_path / "versions" / "00000002" / "manifest.json")
    with pytest.raises(InputError, match=r"[Vv]ersion 2"):
        recommender.reload()
    assert recommender.version == 2
    assert recommender.recommend(DELETED_USER) == cold_start_list

    assert recommender.reload(1)
    assert recommender.recommend(DELETED_USER) != cold_start_list


def test_reload_switches_to_rollback(recommender_after_deletion, tmp_path):
    rollback(open_store(tmp_path), 1, None)
    assert recommender_after_deletion.reload()
    assert recommender_after_deletion.version == 3


def test_reload_switches_to_recreated_store(recommender_after_deletion, model, tmp_path):
    shutil.rmtree(tmp_path)
    with pytest.raises(InputError, match="no model at"):
        recommender_after_deletion.reload()
    save_model(model, tmp_path)
    assert recommender_after_deletion.reload()
    assert recommender_after_deletion.version == 1
    assert_same_lists(recommender_after_deletion, model)


def test_child_forked_during_reload_can_reload_and_save(
    recommender, updated_model, tmp_path, monkeypatch
):
    save_model(updated_model, tmp_path)
    read_table = tables.read_table
    reload_started = threading.Event()
    child_forked = threading.Event()

    def wait_then_read_table(*arguments):
        monkeypatch.setattr(tables, "read_table", read_table)
        with global_compiler_lock:  # As while a kernel is loaded.
            reload_started.set()
            time.sleep(COMPILE_SECONDS)
        assert child_forked.wait(TIMEOUT_SECONDS)
        return read_table(*arguments)

    def reload_in_child():
        signal.alarm(TIMEOUT_SECONDS)
        with global_compiler_lock:
            assert recommender.version == 1
        assert recommender.reload()
        assert_same_lists(recommender, updated_model)
        recommender.save(tmp_path / "copy")

    monkeypatch.setattr(tables, "read_table", wait_then_read_table)
    with ThreadPoolExecutor(1) as pool:
        parent_reload = pool.submit(recommender.reload)
        assert reload_started.wait(TIMEOUT_SECONDS)
        process_id = start_child(reload_in_child)
        child_forked.set()
    assert wait_for_child(process_id) == 0
    assert parent_reload.result()
