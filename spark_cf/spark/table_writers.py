"""Replaces a catalog table so that a reader gets either all the old rows or all the new ones."""

import re
import uuid
from datetime import UTC, datetime

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from spark_cf.errors import InputError
from spark_cf.io.sources import TABLE_NAME_PATTERN
from spark_cf.spark.hadoop import resolve_location

_OWNERSHIP_PROPERTY = "spark-cf.output"
_OWNERSHIP_CLAUSE = f"TBLPROPERTIES ('{_OWNERSHIP_PROPERTY}' = 'true')"
_IDENTIFIER_PATTERN = r"(\w+|`[^`]+`)(?:\.|$)"


class CatalogTable:
    """A table that does not exist yet, or that has spark-cf's ownership property.

    Raises:
        InputError: If `name` is not a table name, has no database, or is someone else's table.
    """

    def __init__(self, spark: SparkSession, name: str) -> None:
        # This check also makes `name` safe to interpolate into the statements below.
        if not re.fullmatch(TABLE_NAME_PATTERN, name):
            raise InputError(f"'{name}' is not a table name, such as shop.recs.")
        self._spark = spark
        self._name = name
        *namespace, table_identifier = re.findall(_IDENTIFIER_PATTERN, name)
        self._unqualified_name = table_identifier.strip("`")
        try:
            database_name = ".".join(namespace) or spark.catalog.currentDatabase()
            self._database = spark.catalog.getDatabase(database_name)
        except AnalysisException:
            raise InputError(
                f"The catalog has no database for the table {name}. "
                f"For a directory, write ./{name}."
            ) from None
        table_exists = spark.catalog.tableExists(name)
        if table_exists and _OWNERSHIP_PROPERTY not in self._query_metadata("SHOW TBLPROPERTIES"):
            raise InputError(
                f"The table {name} exists and is not an output of spark-cf. Choose another, or "
                f"allow it to be replaced: ALTER TABLE {name} SET {_OWNERSHIP_CLAUSE}"
            )

    def replace_rows(self, dataframe: DataFrame) -> None:
        """Replace the table's rows and schema with those of `dataframe`, keeping its format."""
        table_exists = self._spark.catalog.tableExists(self._name)
        metadata = self._query_metadata("DESCRIBE TABLE EXTENDED") if table_exists else {}
        writer = dataframe.writeTo(self._name).tableProperty(_OWNERSHIP_PROPERTY, "true")
        if "Provider" in metadata:
            writer = writer.using(metadata["Provider"])
        try:
            writer.createOrReplace()
        except AnalysisException as error:
            if "does not support REPLACE TABLE" not in str(error):
                raise
            self._swap_location(dataframe, metadata.get("Location", ""))

    def _query_metadata(self, statement: str) -> dict[str, str]:
        """Run `statement` on the table, and return its first two columns as a dictionary."""
        rows = self._spark.sql(f"{statement} {self._name}").collect()
        return {row[0]: row[1] for row in rows}

    def _swap_location(self, dataframe: DataFrame, previous_uri: str) -> None:
        """Write `dataframe` to a new directory, and then set that as a Hive table's location.

        Spark's own overwrite of such a table deletes the old rows before it computes the new.
        """
        spark = self._spark
        database_directory = resolve_location(spark, self._database.locationUri)
        table_directory = database_directory / f"{self._unqualified_name}.spark-cf"
        new_name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}"
        new_directory = table_directory / new_name
        try:
            dataframe.write.parquet(new_directory.uri)
        except Exception:
            new_directory.delete()
            raise

        previous_name = previous_uri.rpartition("/")[2]
        owns_previous_files = bool(previous_name) and (table_directory / previous_name).exists()
        location_literal = _quote_sql_string(new_directory.uri)
        if owns_previous_files and spark.table(self._name).dtypes == dataframe.dtypes:
            spark.sql(f"ALTER TABLE {self._name} SET LOCATION {location_literal}")
        else:
            # A Hive table cannot change its columns and its location in one statement.
            spark.sql(f"DROP TABLE IF EXISTS {self._name}")
            spark.sql(
                f"CREATE TABLE {self._name} USING parquet "
                f"LOCATION {location_literal} {_OWNERSHIP_CLAUSE}"
            )

        if owns_previous_files:
            # The previous directory stays, because a running query may still be reading it.
            for entry in table_directory.list_entries():
                if entry.location.name < min(previous_name, new_name):
                    entry.location.delete()


def _quote_sql_string(text: str) -> str:
    return "'" + re.sub(r"[\\']", r"\\\g<0>", text) + "'"
