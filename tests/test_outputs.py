"""The writers: outputs match Spark's own, can be read back, and replace only earlier outputs."""

import csv
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from cli_runner import CommandRunner
from pyspark.sql import functions as F

from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.errors import InputError
from spark_cf.io import text_formats
from spark_cf.io.readers import read_source
from spark_cf.io.writers import ArrowOutputRows, open_output
from spark_cf.spark.dataframes import to_spark_dataframe
from spark_cf.spark.sessions import get_backend
from spark_cf.spark.table_writers import CatalogTable
from spark_cf.spark.writers import DataFrameOutputRows, SparkArrowOutputRows, open_spark_output

INERT_IDS = ["-x7_Qa", "-é.1", "-5", "+5", "'tis", 'a\\"b', "a, b", "x\\"]
FORMULA_IDS = ["=1+1", "@SUM(A1)", "-2+3", "+x", "'=1", "'-x"]

REASON_TYPE = pa.struct([("item", pa.string()), ("contribution", pa.float32())])
NESTED_COLUMNS = ("parts", "because")
EDGE_CASE_TABLE = pa.table(
    {
        "user": ["#1", "", None, ' a "b" ', "a,b", "two\nlines", "cr\rlf", "é😀\\\t\x01"],
        "item": pa.array([1, -2, 2**62, None, 5, 6, 7, 8], pa.int64()),
        "score": pa.array(
            [3, 0.1, -2.5, None, float("nan"), float("inf"), float("-inf"), -0.0], pa.float32()
        ),
        "parts": pa.array(
            [[("a", 1), ("b", 0.5)], [], None, [("c", None)]] * 2,
            pa.map_(pa.string(), pa.float32()),
        ),
        "because": pa.array(
            [[("x", 0.25), ('"', None)], [], None, [(None, None), None]] * 2, pa.list_(REASON_TYPE)
        ),
    }
)


@pytest.fixture(params=["arrow", "dataframe"])
def write_table(request):
    """A function that writes an Arrow table to a path, through each kind of `OutputRows`."""

    def write_with_pyarrow(table, path):
        rows = ArrowOutputRows(LocalBackend(), LocalPartitioned([[table], []]), table.schema)
        return open_output(LocalBackend(), str(path)).write_rows(rows)

    def write_with_spark(table, path):
        spark = request.getfixturevalue("spark")
        rows = DataFrameOutputRows(to_spark_dataframe(spark, table).coalesce(1))
        return open_output(get_backend(spark), str(path)).write_rows(rows)

    return write_with_pyarrow if request.param == "arrow" else write_with_spark


def read_item_ids(path):
    return read_source(LocalBackend(), path).rows.get_local_table()["item"].to_pylist()


def create_failing_dataframe(spark):
    return spark.range(2).selectExpr("if(id = 1, raise_error('broken'), id) as id")


def collect_sorted_ids(dataframe):
    return sorted(row[0] for row in dataframe.collect())


def test_csv_escapes_only_formulas_and_reader_unescapes_them(write_table, tmp_path):
    ids = INERT_IDS + FORMULA_IDS
    path = tmp_path / "out.csv"
    table = pa.table({"user": range(len(ids)), "item": ids, "prediction": [0.5] * len(ids)})
    assert write_table(table, path) == len(FORMULA_IDS)
    with path.open(encoding="utf-8") as file:
        written_ids = [row["item"] for row in csv.DictReader(file)]
    assert sorted(written_ids) == sorted(INERT_IDS + [f"'{text}" for text in FORMULA_IDS])
    assert sorted(read_item_ids(path)) == sorted(ids)


@pytest.mark.parametrize("text_format", ["csv", "json"])
def test_text_output_equals_output_of_spark_writer(
    spark, write_table, tmp_path, monkeypatch, text_format
):
    dataframe = to_spark_dataframe(spark, EDGE_CASE_TABLE).coalesce(1)
    expected_directory = str(tmp_path / "expected")
    if text_format == "json":
        dataframe.write.json(expected_directory)
    else:
        dataframe.withColumns({name: F.to_json(name) for name in NESTED_COLUMNS}).write.csv(
            expected_directory,
            header=True,
            escape='"',
            ignoreLeadingWhiteSpace=False,
            ignoreTrailingWhiteSpace=False,
        )
    (expected_file,) = Path(expected_directory).glob("part-*")

    monkeypatch.setattr(text_formats, "_CHUNK_BYTES", 200)  # Chunks are then slices of the table.
    write_table(EDGE_CASE_TABLE, tmp_path / f"out.{text_format}")
    assert (tmp_path / f"out.{text_format}").read_bytes() == expected_file.read_bytes()


def test_lists_on_executors_and_on_driver_give_same_output(spark, tmp_path):
    entry_type = pa.struct([("item", pa.int32()), ("rating", pa.float32())])
    recommendations = pa.array([[(7, 2.5), (8, 1)], [], [(9, 0.5)]], pa.list_(entry_type))
    table = pa.table({"user": ["=a", "b", "c"], "recommendations": recommendations})
    backend = get_backend(spark)
    driver_partitions = LocalPartitioned([[table]])
    for partitions in (driver_partitions, backend.parallelize(driver_partitions)):
        rows = SparkArrowOutputRows(backend, partitions, table.schema)
        assert open_spark_output(backend, str(tmp_path / "lists.csv")).write_rows(rows) == 2
        assert (tmp_path / "lists.csv").read_text() == (
            "user,rank,item,score\n'=a,1,7,2.5\n'=a,2,8,1.0\nc,1,9,0.5\n"
        )
        open_spark_output(backend, str(tmp_path / "lists")).write_rows(rows)
        written_lists = spark.read.parquet(str(tmp_path / "lists"))
        assert [row.asDict(recursive=True) for row in written_lists.collect()] == table.to_pylist()


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out"])
@pytest.mark.parametrize("row_count", [0, 2])
def test_output_has_no_hadoop_checksum_files(write_table, tmp_path, name, row_count):
    (tmp_path / f".{name}.crc").write_bytes(b"from an earlier output")
    assert write_table(pa.table({"id": [1, 2]})[:row_count], tmp_path / name) == 0
    assert (tmp_path / name).exists()
    assert not list(tmp_path.rglob("*.crc"))


def test_edited_csv_output_is_readable(spark, write_table, tmp_path):
    path = tmp_path / "out.csv"
    write_table(pa.table({"user": [1], "item": ["tea"]}), path)
    path.write_text(path.read_text().replace("tea", "jam"))
    assert read_item_ids(path) == ["jam"]
    assert spark.read.csv(str(path), header=True).first().item == "jam"


def test_table_name_requires_persistent_catalog(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backend = get_backend(spark)
    for table_name in ("shop.recs", "main.shop.recs"):
        with pytest.raises(InputError, match=r"would be lost.*catalogImplementation to hive"):
            open_spark_output(backend, table_name)
    for path in ("./shop.recs", "recs", "csv", "recs.v2.parquet"):
        output = open_spark_output(backend, path)
        assert output.target.local_path == tmp_path / path
        assert output.format == "parquet"

    cli = CommandRunner(tmp_path, "spark")
    for source in ("shop.ratings", "ratings", "ratings --format table"):
        assert "catalogImplementation" in cli(f"train --store @store --input {source}", exit_code=2)
    assert "catalog" not in cli("train --store @store --input missing.csv", exit_code=2)


def test_catalog_table_keeps_old_rows_until_replacement_succeeds(spark):
    for row_count in (1, 2, 3):
        CatalogTable(spark, "default.recs").replace_rows(spark.range(row_count))
    running_query = spark.read.parquet(*spark.table("recs").inputFiles())
    with pytest.raises(Exception, match="broken"):
        CatalogTable(spark, "default.recs").replace_rows(create_failing_dataframe(spark))
    assert collect_sorted_ids(spark.table("recs")) == [0, 1, 2]

    CatalogTable(spark, "recs").replace_rows(spark.range(5, 7))
    assert collect_sorted_ids(spark.table("recs")) == [5, 6]
    assert collect_sorted_ids(running_query) == [0, 1, 2]
    table_directory = Path(spark.table("recs").inputFiles()[0].removeprefix("file:")).parent.parent
    row_counts = [spark.read.parquet(str(path)).count() for path in table_directory.iterdir()]
    assert sorted(row_counts) == [2, 3]

    CatalogTable(spark, "recs").replace_rows(spark.sql("select 'tea' as item"))
    assert collect_sorted_ids(spark.table("recs")) == ["tea"]


def test_catalog_table_is_replaced_only_with_ownership_property(spark):
    spark.range(3).write.saveAsTable("orders")
    with pytest.raises(InputError, match="not an output of spark-cf") as error_info:
        CatalogTable(spark, "orders")
    suggested_statement = str(error_info.value).partition(": ")[2]
    spark.sql(suggested_statement)
    CatalogTable(spark, "orders").replace_rows(spark.range(1))
    assert spark.table("orders").count() == 1


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("missing.recs", "no database"), ("a; drop table orders", "not a table")],
)
def test_catalog_table_rejects_invalid_name(spark, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        CatalogTable(spark, name)


def test_open_output_rejects_delta_table_without_marker_file(tmp_path):
    deltalake.write_deltalake(tmp_path / "orders", pa.table({"id": [1]}))
    with pytest.raises(InputError, match="not a Delta output"):
        open_output(LocalBackend(), str(tmp_path / "orders"))


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_recommend_replaces_delta_table_in_one_commit(spark, tmp_path, engine):
    def read_list_lengths(version=None):
        table = pa.table(deltalake.DeltaTable(tmp_path / "recs", version).scan())
        return [len(entries) for entries in table["recommendations"].to_pylist()]

    cli = CommandRunner(tmp_path, engine)
    cli("train --input @train.csv --store @store --algorithm gals --set rank=2 --set maxIter=1")
    cli("recommend --store @store --output @recs --output-format delta --top 2")
    cli("recommend --store @store --output @recs --top 3")
    failing_rows = DataFrameOutputRows(create_failing_dataframe(spark))
    with pytest.raises(Exception, match="broken"):
        open_output(get_backend(spark), str(tmp_path / "recs")).write_rows(failing_rows)
    assert read_list_lengths(version=0) == [2] * 300
    assert read_list_lengths(version=1) == [3] * 300
    assert read_list_lengths() == [3] * 300
    assert not list(tmp_path.glob("recs/*.tmp"))


def test_empty_delta_output_can_be_replaced_and_read_back(write_table, tmp_path):
    pairs = pa.table({"user": [1, 2], "item": ["tea", "jam"]})
    for row_count in (0, 2):
        write_table(pairs[:row_count], tmp_path / "pairs.delta")
    assert sorted(read_item_ids(tmp_path / "pairs.delta")) == ["jam", "tea"]
