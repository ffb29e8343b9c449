"""Resolution of directories, globs and tables in this process, and the estimate of their size."""

import gzip
import json
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyarrow import orc

from spark_cf.errors import InputError
from spark_cf.files import Location
from spark_cf.io import readers
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.io.options import ReadOptions
from spark_cf.io.source_identity import get_source_name
from spark_cf.io.source_size import SourceEstimate, estimate_source
from spark_cf.io.sources import is_data_file, is_table_directory, is_text_file

UUID = "0b1e4c1e-5f2a-4c55-9d0e-7a3f6b8c9d10"
PAIRS = pa.table({"user": [1, 2, 3], "item": ["a", "b", "c"]})


def test_delta_table_is_read_through_its_log(read_rows, tmp_path):
    table_path = tmp_path / "lake" / "ratings"
    write_deltalake(table_path, PAIRS, partition_by=["item"])
    DeltaTable(table_path).delete('"user" = 2')
    assert is_table_directory(Location.from_path(table_path))
    assert not is_table_directory(Location.from_path(tmp_path))
    for source in (table_path, tmp_path, tmp_path / "*" / "r*"):
        assert sorted(read_rows(source)) == [(1, "a"), (3, "c")]
        assert estimate_source(source).memory_bytes > 0
    for subset_pattern in ("*", "item=b", "*/*.parquet"):
        with pytest.raises(InputError, match="Pass the table's directory"):
            read_rows(table_path / subset_pattern)


def test_streaming_sink_is_read_through_its_log(read_rows, write_file, tmp_path):
    for name in ("first", "second", "orphan"):
        write_file(f"user,item\n{name},1\n", f"part-{name}.csv")
    for log_name, name in (("8", "merged"), ("9.compact", "first"), ("10", "second")):
        entry = {"path": f"file:///moved/part-{name}.csv", "action": "add"}
        write_file(f"v1\n{json.dumps(entry)}", f"_spark_metadata/{log_name}")
    assert read_rows(tmp_path) == [("first", "1"), ("second", "1")]


@pytest.mark.parametrize("marker", [".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
@pytest.mark.parametrize(
    ("source", "requires_spark"),
    [("", True), ("t", True), ("t/data", False), ("*/data/*.parquet", False)],
)
def test_hudi_or_iceberg_files_raise_input_error(
    read_source, write_file, tmp_path, marker, source, requires_spark
):
    write_file("{}", f"t/{marker}")
    pq.write_table(PAIRS, write_file("", "t/data/a.parquet"))
    with pytest.raises(InputError, match=r"(hudi|iceberg) table") as error_info:
        read_source(tmp_path / source)
    assert isinstance(error_info.value, SparkRequiredError) == requires_spark
    assert estimate_source(tmp_path / source).is_locally_readable != requires_spark


@pytest.mark.parametrize(
    ("source", "options"), [("shop.ratings", {}), ("ratings", {}), ("a.csv", {"format": "table"})]
)
def test_catalog_table_raises_spark_required_error(read_source, source, options):
    with pytest.raises(SparkRequiredError, match="--engine spark"):
        read_source(source, **options)
    assert not estimate_source(source, ReadOptions(**options)).is_locally_readable


def test_json_with_hadoop_codec_raises_spark_required_error(read_source, write_file):
    path = write_file(b"\x78\x9c", "a.json.deflate")
    with pytest.raises(SparkRequiredError, match="--engine spark"):
        read_source(path)
    assert not estimate_source(path).is_locally_readable


@pytest.mark.parametrize("source", ["missing.csv", "missing.csv.gz", "missing/*.csv"])
def test_missing_path_raises_input_error_without_requiring_spark(read_source, source):
    with pytest.raises(InputError, match="no file, directory or table"):
        read_source(source)
    assert estimate_source(source) == SourceEstimate(is_locally_readable=True, memory_bytes=0)


@pytest.mark.parametrize("file_name", ["a.csv", "a.parquet", "a.orc"])
def test_estimate_source_is_within_factor_ten_of_table_size(read_source, tmp_path, file_name):
    table = pa.table({"user": range(5_000), "item": range(5_000), "rating": [4.5] * 5_000})
    writers = {
        "a.csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
        "a.parquet": pq.write_table,
        "a.orc": orc.write_table,
    }
    writers[file_name](table, tmp_path / file_name)
    table_bytes = read_source(tmp_path).rows.get_local_table().nbytes
    assert table_bytes <= estimate_source(tmp_path).memory_bytes <= 10 * table_bytes


def test_estimate_source_does_not_download_movielens(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_CF_CACHE", str(tmp_path))
    monkeypatch.delattr("spark_cf.io.movielens.fetch_data_set")
    assert estimate_source("ml-10m").memory_bytes > estimate_source("ml-1m").memory_bytes > 0


def test_non_data_files_are_skipped(read_source, write_file, tmp_path):
    names = ["a.csv.md5", "a.done", "README", "b.csv.tmp", ".hidden", "~$a.csv", "SHA256SUMS"]
    assert not any(map(is_data_file, names))
    for name in [*names, "part.csv"]:
        write_file("1,2\n", name)
    assert [file.name for file in read_source(tmp_path).files] == ["part.csv"]


@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("", ["changelog.csv", "day/manifest.csv", "done", "success.csv"]),
        ("*.csv", ["changelog.csv", "success.csv"]),
    ],
)
def test_skipped_paths_has_every_visible_non_data_entry(
    read_source, write_file, tmp_path, pattern, expected_names
):
    names = ["a.csv", "success.csv", "changelog.csv", "day/manifest.csv", "done/b.csv"]
    for name in [*names, "_SUCCESS", ".a.csv.crc"]:
        write_file("1,2\n", name)
    skipped_paths = read_source(tmp_path / pattern).skipped_paths
    assert skipped_paths == [str(tmp_path / name) for name in expected_names]


@pytest.mark.parametrize(
    ("uri", "expected_name"),
    [
        ("file:/in/a.csv", "/in/a.csv"),
        ("s3://bucket/day=1/part-1.csv", "s3://bucket/day=1/part-1.csv"),
        ("file:/in/monday/part-r-00003", "/in/monday"),
        (f"file:/in/part-00000-{UUID}-c000.csv", f"/in/part-*-{UUID}"),
        (f"file:/in/day=1/user=ann/part-00007-{UUID}.c000.csv", f"/in/part-*-{UUID}"),
    ],
)
def test_source_name_is_shared_only_by_files_of_one_write(uri, expected_name):
    assert get_source_name(uri) == expected_name


def test_sources_are_ordered_by_clamped_time_and_then_name(
    local_backend, write_file, to_tuples, tmp_path
):
    now = time.time()
    offsets = {"z.csv": -20, "b.csv": -10, "c.csv": -10, "x.csv": 9_000, "y.csv": 5_000}
    for name, offset in offsets.items():
        os.utime(write_file(f"user,item\nann,tea\n{name},tea\n", name), (now, now + offset))
    source = readers.read_source(local_backend, tmp_path, with_sources=True)
    assert source.source_names == [str(tmp_path / name) for name in offsets]
    assert source.rows.columns == ["user", "item", "source_index"]
    assert sorted(to_tuples(source.rows)) == sorted(
        (user, "tea", index) for index, name in enumerate(offsets) for user in ("ann", name)
    )


def test_file_written_after_one_with_future_time_is_later(read_source, write_file, tmp_path):
    tomorrow = time.time() + 86_400
    os.utime(write_file("1,2\n", "b.csv"), (tomorrow, tomorrow))
    time.sleep(0.02)  # File times have the resolution of a kernel tick.
    write_file("3,4\n", "a.csv")
    assert read_source(tmp_path).source_names == [str(tmp_path / "b.csv"), str(tmp_path / "a.csv")]


def test_single_source_has_no_source_index(local_backend, write_file, tmp_path):
    for index in range(2):
        write_file("1,2\n", f"part-0000{index}-{UUID}-c000.csv")
    source = readers.read_source(local_backend, tmp_path, with_sources=True)
    assert source.rows.columns == ["user", "item"]
    assert source.description["rows"] == 2


def test_table_version_selects_delta_version(local_backend, tmp_path):
    for _ in range(3):
        write_deltalake(tmp_path, PAIRS, mode="append")
    for table_version, expected_version in ((None, 2), (0, 0), (1, 1)):
        source = readers.read_source(local_backend, tmp_path, table_version=table_version)
        assert source.description["rows"] == len(PAIRS) * (expected_version + 1)
    with pytest.raises(InputError, match="Cannot read"):
        readers.read_source(local_backend, tmp_path, table_version=3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2", True),
        ("1,2".encode("utf-16"), True),
        (b"PAR1", False),
        (gzip.compress(b"1", mtime=0), False),
    ],
)
def test_is_text_file_depends_on_content_not_name(write_file, content, expected):
    assert is_text_file(Location.from_path(write_file(content, "a.log"))) == expected


def test_include_uris_preserves_partition_columns(read_source, write_file, tmp_path):
    for item, day in (("7", "01"), ("007", "02")):
        path = write_file("", f"date=1970-01-{day}/item={item}/a.parquet")
        pq.write_table(PAIRS.select(["user"]), path)
    source = read_source(tmp_path)
    table = source.rows.get_local_table()
    file_tables = [
        read_source(tmp_path, include_uris=[file.uri]).rows.get_local_table()
        for file in source.files
    ]
    assert pa.concat_tables(file_tables) == table
    assert read_source(tmp_path / "date=*").rows.get_local_table() == table
    assert table.to_pylist()[3] == {"user": 1, "item": "007", "timestamp": 86_400}
