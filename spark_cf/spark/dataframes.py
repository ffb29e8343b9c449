"""Conversion between DataFrames and partitioned Arrow tables, with no Python object per row."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_type
from pyspark.sql.types import StructType

from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.errors import InputError
from spark_cf.events.row_source import ArrowRowSource, RowSource, to_arrow_table
from spark_cf.files import Location
from spark_cf.spark.backend import PartitionedTables, disable_batch_byte_limit
from spark_cf.spark.compatibility import is_spark_dataframe, parse_ddl_schema
from spark_cf.spark.hadoop import escape_glob
from spark_cf.spark.sessions import get_backend

DataFrameOrTable: TypeAlias = DataFrame | pa.Table


class DataFrameRowSource(RowSource):
    """The rows of a Spark DataFrame."""

    def __init__(self, dataframe: DataFrame) -> None:
        self.dataframe = dataframe
        self.columns = dataframe.columns

    def _get_type_at(self, index: int) -> pa.DataType:
        try:
            return to_arrow_type(self.dataframe.schema[index].dataType)
        except TypeError:  # No input column may be binary, so the caller reports the type error.
            return pa.binary()

    def map_chunks(
        self, names: Mapping[str, str], parse: Callable[[pa.Table], Any]
    ) -> Partitioned[Iterable]:
        selected = self.dataframe.select(
            [quote_column(self.resolve_column(name)).alias(alias) for alias, name in names.items()]
        )
        backend = get_backend(self.dataframe.sparkSession)
        is_nested = any(pa.types.is_nested(self.get_column_type(name)) for name in names.values())
        with nullcontext() if is_nested else disable_batch_byte_limit(backend.spark):
            return backend.read_chunks(selected, parse)


def quote_column(name: str) -> Column:
    """Return the column `name`, quoted so that a dot does not select a struct field."""
    return F.col("`" + name.replace("`", "``") + "`")


def require_server_access(spark: SparkSession, files: list[Location], advice: str) -> None:
    """Raise `InputError`, ending with `advice`, unless Spark sees the same `files` as the client.

    A Spark Connect server may have no files at the client's local paths, or different ones. They
    are compared by size and modification time.
    """
    backend = get_backend(spark)
    client_files = [file for file in files if not backend.can_access(file)]
    if not client_files:
        return
    try:
        listing = spark.read.load([escape_glob(file.uri) for file in client_files], "binaryFile")
        server_rows = listing.select("length", F.unix_seconds("modificationTime")).collect()
    except AnalysisException:
        server_rows = []
    client_entries = (file.stat() for file in client_files)
    client_rows = [(entry.size, entry.modified_ms // 1000) for entry in client_entries]
    if sorted(map(tuple, server_rows)) != sorted(client_rows):
        raise InputError(
            f"The Spark Connect server cannot access {client_files[0]}, which is on the client's "
            f"disk. Move it to shared storage, such as s3a://. {advice}"
        )


def to_dataframe_or_table(rows: Any, argument: str) -> DataFrameOrTable:
    """Return a Spark DataFrame unchanged, and a pandas or Arrow one as an Arrow table.

    `argument` names `rows` in error messages.
    """
    return rows if is_spark_dataframe(rows) else to_arrow_table(rows, argument)


def to_row_source(rows: Any, argument: str) -> RowSource:
    """Wrap a Spark, pandas or Arrow table. `argument` names `rows` in error messages."""
    table = to_dataframe_or_table(rows, argument)
    return DataFrameRowSource(table) if isinstance(table, DataFrame) else ArrowRowSource(table)


def to_spark_dataframe(spark: SparkSession, rows: DataFrameOrTable) -> DataFrame:
    """Return `rows` as a Spark DataFrame, converting an Arrow table."""
    if isinstance(rows, DataFrame):
        return rows
    schema = from_arrow_schema(rows.schema, prefer_timestamp_ntz=True)
    return tables_to_dataframe(spark, LocalPartitioned([[rows]]), schema)


def tables_to_dataframe(
    spark: SparkSession, tables: PartitionedTables, schema: str | StructType
) -> DataFrame:
    """Return `tables` as a DataFrame. Columns are matched to `schema` by position and cast."""
    struct_type = parse_ddl_schema(spark, schema) if isinstance(schema, str) else schema
    return get_backend(spark).create_dataframe(tables, struct_type)
