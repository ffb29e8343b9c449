"""The public readers: `spark_cf.io.readers` for a SparkSession, returning DataFrames.

A source is a file, a directory, a glob, a table or a MovieLens name. Each function validates the
whole source before it returns.
"""

from dataclasses import dataclass
from typing import Any, Literal

from pyspark.sql import DataFrame, SparkSession

from spark_cf.io import readers
from spark_cf.io.options import ReadOptions
from spark_cf.io.readers import SchemaRecord, SourceName
from spark_cf.spark.readers import to_dataframe
from spark_cf.spark.sessions import get_backend

__all__ = [
    "ReadOptions",
    "Source",
    "read_ids",
    "read_pairs",
    "read_ratings",
    "read_source",
    "read_titles",
]


@dataclass(frozen=True)
class Source:
    """The valid rows of a source, and how they were read.

    Attributes:
        data: The rows, as `read_ratings` returns them.
        description: The format, the column of each role and the row counts. JSON-serializable.
        reading: The options and columns, for a later call's `like`. JSON-serializable.
    """

    data: DataFrame
    description: dict[str, Any]
    reading: dict[str, Any]


def read_ratings(
    spark: SparkSession, source: SourceName, options: ReadOptions | None = None, **overrides: Any
) -> DataFrame:
    """Read ratings or events.

    Args:
        spark: The session.
        source: A file, a directory, a glob, a table or a MovieLens name.
        options: The read options. Unset ones are inferred.
        **overrides: Fields of `ReadOptions`, which take precedence over `options`.

    Returns:
        The columns user and item and, where present, rating, timestamp, event and weight.

    Raises:
        InputError: An option is invalid, or the source is missing, empty, unreadable or ambiguous,
            or has invalid rows.
    """
    return read_source(spark, source, (options or ReadOptions()).with_overrides(overrides)).data


def read_source(
    spark: SparkSession,
    source: SourceName,
    options: ReadOptions | None = None,
    *,
    like: SchemaRecord = None,
) -> Source:
    """Read ratings or events, and describe how they were read.

    Args:
        spark: The session.
        source: A file, a directory, a glob, a table or a MovieLens name.
        options: The read options. Unset ones are inferred.
        like: The `reading` of an earlier source, to read this one consistently with it.

    Returns:
        The rows, their description and the inferred schema.

    Raises:
        InputError: The source is missing, empty, unreadable or ambiguous, has invalid rows, or
            lacks a column that `like` requires.
    """
    result = readers.read_source(
        get_backend(spark), source, options, like=like, keep_on_driver=False
    )
    return Source(to_dataframe(spark, result.rows), result.description, result.reading)


def read_pairs(
    spark: SparkSession,
    source: SourceName,
    options: ReadOptions | None = None,
    like: SchemaRecord = None,
) -> DataFrame:
    """Read (user, item) pairs.

    Args:
        spark: The session.
        source: A file, a directory, a glob, a table or a MovieLens name. It may be empty.
        options: The read options. Unset ones are inferred.
        like: The `reading` of an earlier source, to read this one consistently with it.

    Returns:
        The columns user and item.

    Raises:
        InputError: The source is missing, unreadable or ambiguous, or has invalid rows.
    """
    return to_dataframe(spark, readers.read_pairs(get_backend(spark), source, options, like))


def read_ids(
    spark: SparkSession,
    source: SourceName,
    options: ReadOptions | None = None,
    side: Literal["user", "item"] = "user",
    like: SchemaRecord = None,
) -> DataFrame:
    """Read the distinct ids of a one-column list, or of a table's user or item column.

    Args:
        spark: The session.
        source: A file, a directory, a glob, a table or a MovieLens name. It may be empty.
        options: The read options. Unset ones are inferred.
        side: Whether the ids are those of users or of items.
        like: The `reading` of an earlier source, to read this one consistently with it.

    Returns:
        One column, named `side`.

    Raises:
        InputError: `side` is invalid, or the source is missing, unreadable or ambiguous, or has
            invalid rows.
    """
    return to_dataframe(spark, readers.read_ids(get_backend(spark), source, options, side, like))


def read_titles(
    spark: SparkSession, source: SourceName, options: ReadOptions | None = None
) -> DataFrame:
    """Read item titles.

    Args:
        spark: The session.
        source: A file, a directory, a glob, a table or a MovieLens name.
        options: The read options. Unset ones are inferred.

    Returns:
        The columns item and title, with one row for each item.

    Raises:
        InputError: The source is missing, empty, unreadable or ambiguous, or has invalid rows.
    """
    return to_dataframe(spark, readers.read_titles(get_backend(spark), source, options))
