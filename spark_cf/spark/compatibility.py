"""Every difference between the supported versions of Spark: 3.5 and each 4.x."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyspark
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from spark_cf.errors import InputError
from spark_cf.spark.internals import collect_arrow_batches


def _parse_version(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of `version`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


PYSPARK_VERSION = _parse_version(pyspark.__version__)
HAS_ARROW_TABLES = PYSPARK_VERSION >= (4, 0)  # `createDataFrame(pa.Table)` and `toArrow()`.
UNREADABLE_FILE_PATTERN = (
    r"(FAILED_READ_FILE|CANNOT_READ_FILE_FOOTER|Encountered error while reading file).*"
)

_CONNECT_PACKAGE = "pyspark.sql.connect"


def require_supported_version(version: str, over_connect: bool = False) -> None:
    """Raise `InputError` unless spark-cf runs on Spark `version` with this type of session."""
    major_minor = _parse_version(version)
    if not (3, 5) <= major_minor < (5, 0):
        raise InputError(f"spark-cf runs on Spark 3.5 and 4.x, and this is Spark {version}.")
    if over_connect and major_minor < (4, 0):  # Spark Connect has `localCheckpoint` from 4.0.
        raise InputError(
            f"Over Spark Connect, spark-cf needs Spark 4.0 or newer, and this is Spark {version}."
        )


def is_connect(spark: SparkSession) -> bool:
    """Return whether `spark` is a Spark Connect session."""
    return type(spark).__module__.startswith(_CONNECT_PACKAGE)


def is_spark_dataframe(value: Any) -> bool:
    """Return whether `value` is a classic or Spark Connect DataFrame.

    In Spark 3.5 a Connect DataFrame is not a `DataFrame` subclass. It raises `InputError` here.
    """
    if type(value).__module__.startswith(_CONNECT_PACKAGE):
        require_supported_version(pyspark.__version__, over_connect=True)
    return isinstance(value, DataFrame)


def parse_ddl_schema(spark: SparkSession, ddl: str) -> StructType:
    """Parse a schema such as "user long, item string"."""
    schema = StructType.fromDDL(ddl) if PYSPARK_VERSION >= (4, 0) else None
    return schema if isinstance(schema, StructType) else spark.createDataFrame([], ddl).schema


def get_task_arrow_schema(spark: SparkSession, schema: StructType) -> pa.Schema:
    """Return the Arrow schema with which the tasks of `spark` read and write rows of `schema`."""
    if PYSPARK_VERSION < (4, 0):
        return to_arrow_schema(schema)
    uses_large_types = spark.conf.get("spark.sql.execution.arrow.useLargeVarTypes") == "true"
    return to_arrow_schema(schema, prefers_large_types=uses_large_types)


def collect_as_arrow(dataframe: DataFrame) -> pa.Table:
    """Collect `dataframe` to the driver as an Arrow table."""
    if HAS_ARROW_TABLES:
        return dataframe.toArrow()
    batches = collect_arrow_batches(dataframe)
    return pa.Table.from_batches(batches, None if batches else to_arrow_schema(dataframe.schema))


def create_arrow_udf(
    function: Callable[..., pa.Array], return_type: str, is_deterministic: bool
) -> Callable[..., Column]:
    """Return a vectorized UDF that calls `function` with one Arrow array for each column.

    `function` must return no nulls. An argument that is entirely null may have Arrow's null type.
    """
    untyped_functions: Any = F
    has_arrow_udf = PYSPARK_VERSION >= (4, 1)

    def apply_to_arrays(*columns: Any) -> Any:
        return function(*columns)

    def apply_to_series(*columns: Any) -> Any:
        return function(*map(pa.Array.from_pandas, columns)).to_pandas()

    # PySpark infers the type of UDF from the annotations.
    if has_arrow_udf:
        apply_to_arrays.__annotations__ = {"columns": pa.Array, "return": pa.Array}
        udf = untyped_functions.arrow_udf(apply_to_arrays, return_type)
    else:
        apply_to_series.__annotations__ = {}
        udf = untyped_functions.pandas_udf(apply_to_series, return_type)
    if not is_deterministic:
        udf = udf.asNondeterministic()
    if has_arrow_udf or return_type != "float":
        return udf
    # A pandas UDF converts NaN to null.
    return lambda *columns: F.coalesce(udf(*columns), F.lit(math.nan).cast(return_type))
