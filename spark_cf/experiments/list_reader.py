"""Reads another recommender's lists from Parquet, CSV or JSON files, for `evaluate --lists`."""

import pyarrow as pa
from pyarrow import csv, dataset
from pyspark.sql import DataFrame, SparkSession

from spark_cf.errors import InputError
from spark_cf.spark.hadoop import escape_glob, resolve_location
from spark_cf.spark.internals import SPARK_ERRORS
from spark_cf.spark.sessions import get_backend

_JSON_EXTENSIONS = ("json", "jsonl")


def read_lists(spark: SparkSession, path: str) -> DataFrame | pa.Table:
    """Return the table at `path`: through Spark if it can access the path, otherwise as Arrow.

    The format follows the extension, and is Parquet by default. CSV columns are read as strings.
    """
    location = resolve_location(spark, path)
    if not location.exists():
        raise InputError(f"There is nothing at {path} (--lists).")
    extension = location.name.rpartition(".")[2].lower()
    try:
        if get_backend(spark).can_access(location):
            return _read_with_spark(spark, escape_glob(location.uri), extension)
        return _read_with_arrow(str(location), extension)
    except (*SPARK_ERRORS, pa.ArrowException) as error:
        raise InputError(f"{path} (--lists) cannot be read as Parquet, .csv or .json.") from error


def _read_with_spark(spark: SparkSession, path: str, extension: str) -> DataFrame:
    if extension == "csv":
        return spark.read.csv(path, header=True, escape='"', multiLine=True)
    return spark.read.json(path) if extension in _JSON_EXTENSIONS else spark.read.parquet(path)


def _read_with_arrow(path: str, extension: str) -> pa.Table:
    if extension != "csv":
        format_name = "json" if extension in _JSON_EXTENSIONS else "parquet"
        return dataset.dataset(path, format=format_name).to_table()
    column_names = dataset.dataset(path, format="csv").schema.names
    csv_format = dataset.CsvFileFormat(
        csv.ParseOptions(newlines_in_values=True),
        convert_options=csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.string())),
    )
    return dataset.dataset(path, format=csv_format).to_table()
