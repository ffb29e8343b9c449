"""The readers on Spark, which must return the same rows and errors as the local ones."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chispa import assert_df_equality
from deltalake import write_deltalake
from pyarrow import orc

from spark_cf.data.reading import (
    ReadOptions,
    read_ids,
    read_pairs,
    read_ratings,
    read_source,
    read_titles,
)
from spark_cf.errors import InputError
from spark_cf.io import readers
from spark_cf.spark.readers import to_dataframe

TIMESTAMP = 1_600_000_000
DROP_BAD_ROWS = ReadOptions(drop_bad_rows=True)
MAX_DOWNLOAD_BYTES = "spark_cf.io.scans._MAX_DOWNLOAD_BYTES"
MAX_DRIVER_ROWS = "spark_cf.spark.readers._MAX_SINGLE_HOST_ROWS"


def collect_sorted(dataframe):
    return sorted(map(tuple, dataframe.collect()), key=str)


@pytest.fixture
def hadoop_uri(spark, tmp_path):
    """The URI of `tmp_path` on a file system that only Hadoop supports."""
    mount_table = tmp_path.name.replace("_", "")
    key = f"fs.viewfs.mounttable.{mount_table}.link./data"
    spark.conf.set(key, tmp_path.as_uri())
    yield f"viewfs://{mount_table}/data"
    spark.conf.unset(key)


@pytest.fixture
def assert_rows_equal(spark):
    def assert_rows_equal(actual_rows, expected_rows):
        assert_df_equality(
            to_dataframe(spark, actual_rows),
            to_dataframe(spark, expected_rows),
            ignore_row_order=True,
            ignore_nullable=True,
        )

    return assert_rows_equal


@pytest.fixture
def assert_backends_agree(local_backend, spark_backend, assert_rows_equal):
    """A function that reads a source with both backends, and returns the local result."""

    def assert_backends_agree(path, options=None):
        local_source = readers.read_source(local_backend, path, options)
        spark_source = readers.read_source(spark_backend, path, options)
        assert_rows_equal(local_source.rows, spark_source.rows)
        assert local_source.description == spark_source.description
        assert local_source.reading == spark_source.reading
        return local_source

    return assert_backends_agree


def test_public_readers_return_dataframes(spark, write_file, override_conf):
    path = write_file("user,item,title,time\n1,2,Up,2024-03-10 02:30:00\n")
    with override_conf("spark.sql.session.timeZone", "America/New_York"):
        source = read_source(spark, path)
        assert collect_sorted(source.data) == [("1", "2", 1710037800)]
    assert source.description["ignored_columns"] == ["title"]
    assert collect_sorted(read_pairs(spark, path, like=source.reading)) == [("1", "2")]
    assert collect_sorted(read_titles(spark, path)) == [("2", "Up")]
    assert read_ratings(spark, path, timestamp_col="none").columns == ["user", "item"]
    empty_ids = read_ids(spark, write_file("", "empty.txt"), side="item")
    assert empty_ids.columns == ["item"]
    assert empty_ids.count() == 0


@pytest.mark.parametrize("file_format", ["parquet", "orc", "json", "csv"])
def test_backends_agree_on_partitioned_spark_output(
    spark, assert_backends_agree, to_tuples, tmp_path, file_format
):
    dataframe = spark.sql(
        """SELECT 4294967297 AS userId, 'a "b", c' AS item, 'x+y z' AS event,
        timestamp_seconds(1600000000.5) AS time"""
    )
    dataframe.write.partitionBy("event").save(str(tmp_path / "output"), file_format, header=True)
    # The timestamps are instants, so the time zone has no effect.
    source = assert_backends_agree(tmp_path / "output", ReadOptions(time_zone="Asia/Tokyo"))
    expected_user = "4294967297" if file_format == "csv" else 4294967297
    assert to_tuples(source.rows) == [(expected_user, 'a "b", c', TIMESTAMP + 0.5, "x+y z")]


def test_backends_agree_on_irregular_json(assert_backends_agree, write_file, tmp_path):
    lines = [
        '{"user": 1, "item": 18446744073709551616, "rating": 4, "tags": ["a"], "meta": {"a": 1}}',
        '{"user": "007", "item": 2, "rating": 3.5, "time": "2024-01-31"}\r',
        "",
        "{'user': 'it\\'s \"x\"', 'item': 3},",
        '[{"user": true, "item": 4}, {"user": 2.5, "item": 5, "rating": null}]',
        '{"user": 3, "item": 6, "rating": NaN}',
        '{"user": 4}',
        '{"user": 5, "it',
        "17",
    ]
    write_file("\ufeff" + "\n".join(lines), "a.jsonl")
    write_file(gzip.compress(b'{"user": "\xc3\xa9", "item": 7, "note": ""}\n'), "b.json.gz")
    write_file('[\n{"user": 8, "item": 9, "rating": 1,\n"time": 1600000000}\n]', "c.json")
    description = assert_backends_agree(tmp_path, DROP_BAD_ROWS).description
    assert description["rows"] == 7
    assert description["dropped_rows"] == 4


def test_backends_agree_on_orc_files_with_different_columns(assert_backends_agree, tmp_path):
    orc.write_table(pa.table({"user": [1], "item": ["a"], "tags": [["x"]]}), tmp_path / "a.orc")
    orc.write_table(pa.table({"user": [2], "item": ["b"], "rating": [4.5]}), tmp_path / "b.orc")
    assert assert_backends_agree(tmp_path).rows.columns == ["user", "item", "rating"]


def test_backends_agree_on_delta_table(assert_backends_agree, tmp_path):
    write_deltalake(tmp_path, pa.table({"user": [1], "item": ["a"]}))
    assert assert_backends_agree(tmp_path).description["rows"] == 1


def test_backends_agree_on_json_catalogue(
    local_backend, spark_backend, assert_rows_equal, write_file
):
    text = (
        '{"sku": "a", "tags": ["x", 1], "vector": [1, 0.5], "price": 2}\n{"sku": "b", "tags": []}'
    )
    path = write_file(text, "items.jsonl")
    assert_rows_equal(
        readers.read_catalogue(local_backend, path, "item"),
        readers.read_catalogue(spark_backend, path, "item"),
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"user": 1, "item": 2}\n{"user": 1, "it\n',
        '{"user": {"id": 1}, "item": 2}\n',
        '[{"user": 1, "item": 2}, {"us',
    ],
)
def test_backends_raise_same_error_for_invalid_json(local_backend, spark_backend, write_file, text):
    path = write_file(text, "ratings.json")
    with pytest.raises(InputError) as local_error:
        readers.read_source(local_backend, path)
    with pytest.raises(InputError) as spark_error:
        readers.read_source(spark_backend, path)
    assert str(local_error.value) == str(spark_error.value)


@pytest.mark.parametrize(
    ("is_remote", "max_download_bytes"),
    [
        pytest.param(False, 0, id="opened_by_tasks"),
        pytest.param(True, 10**6, id="downloaded", marks=pytest.mark.slow),
        pytest.param(True, 0, id="read_by_spark"),
    ],
)
def test_tasks_return_same_rows_as_local_backend(
    local_backend,
    spark_backend,
    assert_rows_equal,
    write_file,
    tmp_path,
    monkeypatch,
    hadoop_uri,
    override_conf,
    is_remote,
    max_download_bytes,
):
    header = "user,item,plays,date"
    lines = "".join(
        f"{user}.0, é{user % 7},{user % 3},01/{user % 28 + 1:02}/2024\r\n" for user in range(300)
    )
    write_file(f'Export of plays\n{header}\n{lines}1,"stray,1,\n,2,3,\n', "event=a b/a.csv")
    write_file(gzip.compress(f"{header}\n{lines[:999]}\n".encode()), "event=a b/b.csv.gz")
    write_file(f'user,item,plays,time,note\n1,2,3,{TIMESTAMP}.5,"x\ny"\n', "event=x%3Ay/c.csv")
    table = pa.table({"user": [9], "item": [9], "plays": [1], "time": [TIMESTAMP]})
    pq.write_table(table, write_file("", "event=c/d"))
    expected = readers.read_source(local_backend, tmp_path, DROP_BAD_ROWS)
    assert expected.description["overlapping_rows"] > 30

    monkeypatch.setattr(MAX_DRIVER_ROWS, 0)
    monkeypatch.setattr(MAX_DOWNLOAD_BYTES, max_download_bytes)
    monkeypatch.setattr("spark_cf.io.csv_parser.BLOCK_BYTES", 1000)
    with (
        override_conf("spark.sql.execution.arrow.maxRecordsPerBatch", "0"),
        override_conf("spark.sql.ansi.enforceReservedKeywords", "true"),
    ):
        source_name = hadoop_uri if is_remote else tmp_path
        actual = readers.read_source(spark_backend, source_name, DROP_BAD_ROWS)
        assert actual.rows.get_local_table() is None
        assert_rows_equal(actual.rows, expected.rows)
    assert actual.description | {"source": str(tmp_path)} == expected.description


@pytest.mark.parametrize("with_sources", [False, True])
@pytest.mark.parametrize(
    "options",
    [ReadOptions(), ReadOptions(event_id_col="line_id", timestamp_col="none")],
    ids=["timed", "event-ids"],
)
def test_tasks_and_driver_agree_on_sources(
    local_backend,
    spark_backend,
    assert_rows_equal,
    write_file,
    tmp_path,
    monkeypatch,
    options,
    with_sources,
):
    for name, indices in (("a.csv", range(10)), ("b.csv", [*range(4, 14), 7])):
        lines = "".join(
            f"{index if index % 5 else ''},{index},1,{TIMESTAMP + index}\n" for index in indices
        )
        write_file(f"line_id,user,item,time\n{lines}", name)
    write_file(json.dumps({"line_id": 1, "user": 2, "item": 2, "time": TIMESTAMP}), "c.json")
    expected = readers.read_source(local_backend, tmp_path, options, with_sources=with_sources)
    monkeypatch.setattr(MAX_DRIVER_ROWS, 0)
    actual = readers.read_source(spark_backend, tmp_path, options, with_sources=with_sources)
    assert actual.rows.get_local_table() is None
    assert_rows_equal(actual.rows, expected.rows)
    assert actual.source_names == expected.source_names
    assert actual.description == expected.description
    assert (actual.description["overlapping_rows"] == 0) == with_sources


@pytest.mark.parametrize("encoding", ["utf-8", pytest.param("utf-16", marks=pytest.mark.slow)])
def test_multiline_record_is_parsed_across_spark_splits(
    spark, write_file, monkeypatch, hadoop_uri, override_conf, encoding
):
    records = "".join(f'{user},2,"a\n3,4,b\n"\n' for user in range(40))
    write_file(f"user,item,review\n{records}".encode(encoding))
    monkeypatch.setattr(MAX_DOWNLOAD_BYTES, 0)
    with override_conf("spark.sql.files.maxPartitionBytes", "150"):
        rows = collect_sorted(read_ratings(spark, hadoop_uri, encoding=encoding))
    assert rows == sorted(((str(user), "2") for user in range(40)), key=str)


@pytest.mark.parametrize(
    "limit_name", [MAX_DRIVER_ROWS, "spark_cf.io.validated_scan._MAX_DRIVER_IDS"]
)
def test_rows_above_driver_limit_stay_in_dataframe(
    spark_backend, write_file, monkeypatch, limit_name
):
    monkeypatch.setattr(limit_name, 2)
    rows = readers.read_source(spark_backend, write_file("user,item\n1,1\n2,1\n3,1\n")).rows
    assert rows.dataframe.count() == 3


def test_catalog_table_preserves_id_types(spark):
    query = "SELECT 1 AS user, 2L AS item, 0.0 AS rating, DATE'2024-01-02' AS date"
    spark.sql(query).createTempView("reading_test")
    ratings = read_ratings(spark, "reading_test")
    assert ratings.dtypes == [
        ("user", "int"),
        ("item", "bigint"),
        ("rating", "float"),
        ("timestamp", "bigint"),
    ]
    assert collect_sorted(ratings) == [(1, 2, 0, 1704153600)]
    spark.catalog.dropTempView("reading_test")


@pytest.mark.parametrize("source", ["missing", "missing.csv", "missing.csv.gz", "missing/*.csv"])
def test_missing_source_raises_input_error(spark, source):
    with pytest.raises(InputError, match="no file, directory or table"):
        read_ratings(spark, source)


@pytest.mark.parametrize("marker", [".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
def test_table_without_connector_raises_input_error(spark, write_file, tmp_path, marker):
    write_file("{}", marker)
    with pytest.raises(InputError, match=r"(hudi|iceberg) table.*connector"):
        read_ratings(spark, tmp_path)


def test_read_ids_works_without_batch_limit_and_with_reserved_keywords(
    spark, write_file, override_conf
):
    with (
        override_conf("spark.sql.execution.arrow.maxRecordsPerBatch", "0"),
        override_conf("spark.sql.ansi.enforceReservedKeywords", "true"),
    ):
        assert collect_sorted(read_ids(spark, write_file('{"user": 1}', "a.json"))) == [(1,)]


@pytest.mark.parametrize(
    ("content", "extension"), [("user,item\n1,a\n", "csv"), ('{"user": "1", "item": "a"}', "json")]
)
def test_file_with_colon_in_name_or_stale_checksum_is_readable(
    spark, write_file, content, extension
):
    write_file(b"crc\0\0\0\2\0stale", f".edited.{extension}.crc")
    for stem in ("2024-01-31T12:00:00", "edited"):
        path = write_file(content, f"{stem}.{extension}")
        assert collect_sorted(read_ratings(spark, path)) == [("1", "a")]
