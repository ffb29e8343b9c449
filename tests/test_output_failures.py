"""An output whose writer is killed, or whose storage is full."""

import errno
import os
import resource
import signal
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_runner import CommandRunner
from file_operations import intercept_file_operations
from forking import start_child, wait_for_child
from pyarrow import dataset

from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.errors import InputError, SparkCFError
from spark_cf.io.writers import ArrowOutputRows, open_output
from spark_cf.spark.sessions import get_backend
from spark_cf.spark.writers import DataFrameOutputRows

MAX_FILE_BYTES = 2**16
LARGE_ROW_COUNT = 10**5
MODIFYING_OPERATIONS = {"write_bytes", "delete", "rename"}

requires_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


def create_rows(row_count):
    table = pa.table({"id": np.random.default_rng(0).integers(2**62, size=row_count)})
    return ArrowOutputRows(LocalBackend(), LocalPartitioned([[table], []]), table.schema)


def write_output(path, row_count):
    open_output(LocalBackend(), str(path)).write_rows(create_rows(row_count))


def count_rows(path):
    if path.suffix == ".delta":
        return len(pa.table(deltalake.DeltaTable(path).scan()))
    return dataset.dataset(path, format=path.suffix[1:] or "parquet").count_rows()


def list_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def write_until_killed(path, row_count, kill_index):
    """Kill a writer within its modification number `kill_index`. Return False if it has fewer."""
    indices = count()

    def kill_at_index(operation, operand):
        if operation not in MODIFYING_OPERATIONS or next(indices) != kill_index:
            return
        operand = Path(operand)
        if operation == "write_bytes" and operand.parent.is_dir():
            operand.write_bytes(b"")  # The file has been truncated, and not yet written.
        if operation == "delete" and operand.is_dir():
            for file in list(operand.iterdir())[:1]:
                file.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    def run_writer():
        intercept_file_operations(kill_at_index)
        write_output(path, row_count)

    exit_code = wait_for_child(start_child(run_writer))
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


@contextmanager
def limit_file_size(process_id):
    """Make the process's writes fail beyond MAX_FILE_BYTES. Unlike a mount, it needs no root."""
    limits = resource.prlimit(process_id, resource.RLIMIT_FSIZE)
    resource.prlimit(process_id, resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(process_id, resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["out.csv", "out"])
@pytest.mark.parametrize("has_previous_output", [False, True])
def test_output_is_replaceable_after_kills_at_any_point(tmp_path, name, has_previous_output):
    for kill_index in count():
        path = tmp_path / str(kill_index) / name
        if has_previous_output:
            write_output(path, 1)
        if not write_until_killed(path, 20, kill_index):
            break
        write_until_killed(path, 300, max(kill_index - 3, 0))  # The next run is killed too.
        write_output(path, 4)
        assert count_rows(path) == 4
        assert not list(path.parent.glob("*.journal"))
    assert kill_index > 3


@pytest.mark.parametrize(("name", "foreign_name"), [("out.csv", "out.csv"), ("out", "out/notes")])
def test_foreign_file_is_refused_after_kill_at_any_point(tmp_path, name, foreign_name):
    for kill_index in count():
        directory = tmp_path / str(kill_index)
        write_output(directory / name, 1)
        if not write_until_killed(directory / name, 20, kill_index):
            break
        (directory / foreign_name).parent.mkdir(exist_ok=True)
        (directory / foreign_name).write_text("foreign")
        with pytest.raises(InputError, match="not an unchanged output"):
            write_output(directory / name, 4)
        assert (directory / foreign_name).read_text() == "foreign"


def test_foreign_file_created_after_open_is_not_replaced(tmp_path):
    output = open_output(LocalBackend(), str(tmp_path / "out.csv"))
    (tmp_path / "out.csv").write_text("foreign")
    with pytest.raises(InputError, match="not an unchanged output"):
        output.write_rows(create_rows(1))
    assert (tmp_path / "out.csv").read_text() == "foreign"
    assert list_paths(tmp_path) == ["out.csv"]


@requires_prlimit
@pytest.mark.parametrize("name", ["out.csv", "out.json", "out", "out.delta"])
def test_failed_write_names_cause_and_leaves_only_previous_output(tmp_path, name):
    write_output(tmp_path / name, 2)
    expected_paths = list_paths(tmp_path)
    expected_error = pytest.raises(SparkCFError, match=rf"write to .*/{name}: File too large")
    with expected_error, limit_file_size(os.getpid()):
        write_output(tmp_path / name, LARGE_ROW_COUNT)
    assert list_paths(tmp_path) == expected_paths
    assert count_rows(tmp_path / name) == 2


@requires_prlimit
@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.parametrize("name", ["out.csv", "out"])
def test_failed_spark_write_names_cause_and_leaves_only_previous_output(spark, tmp_path, name):
    output = open_output(get_backend(spark), str(tmp_path / name))
    dataframe = spark.range(8 * LARGE_ROW_COUNT, numPartitions=8).selectExpr("xxhash64(id) as id")
    output.write_rows(DataFrameOutputRows(dataframe.limit(2)))
    expected_paths = list_paths(tmp_path)
    expected_error = pytest.raises(SparkCFError, match=rf"write to .*/{name}: File too large")
    with expected_error, limit_file_size(spark._jvm.ProcessHandle.current().pid()):
        output.write_rows(DataFrameOutputRows(dataframe))
    spark.range(2, numPartitions=2).collect()  # It runs after the failed job's tasks have ended.
    assert list_paths(tmp_path) == expected_paths
    assert count_rows(tmp_path / name) == 2


def test_recommend_on_full_disk_prints_cause(tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cli = CommandRunner(tmp_path, "local")
    cli("train --input @train.csv --store @store --algorithm gals --set rank=2 --set maxIter=1")
    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail_write)
    message = cli("recommend --store @store --output @lists/out", exit_code=1)
    assert f"Error: Could not write to {tmp_path}/lists/out: No space left on device." in message
    assert list_paths(tmp_path / "lists") == []
