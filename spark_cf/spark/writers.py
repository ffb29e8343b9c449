"""The outputs that need Spark: rows on the executors, catalog tables and the Delta connector.

The destinations and the text encoding are those of `spark_cf.io.writers`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.errors import InputError
from spark_cf.files import Location
from spark_cf.io.sources import MISSING_CONNECTOR_PATTERN
from spark_cf.io.text_formats import TextChunk, TextFormat, encode_header, encode_rows
from spark_cf.io.writers import (
    ArrowOutputRows,
    Output,
    OutputRows,
    delete_hadoop_checksums,
    is_catalog_output,
    open_output,
    write_text_chunks,
)
from spark_cf.spark.backend import SparkBackend
from spark_cf.spark.readers import get_catalog_hint
from spark_cf.spark.sessions import get_backend
from spark_cf.spark.table_writers import CatalogTable

# Up to this many list entries, computing the lists takes less time than starting Spark's writer.
_MAX_PYARROW_ENTRIES = 3_000_000
_TEXT_CHUNK_SCHEMA = "text string, escaped_count long"


class DataFrameOutputRows(OutputRows):
    """The rows of a DataFrame. Spark writes them wherever its executors have access."""

    def __init__(self, dataframe: DataFrame) -> None:
        self.dataframe = dataframe
        self._backend = get_backend(dataframe.sparkSession)

    def write_parquet(self, directory: Location) -> None:
        if self._backend.can_access(directory):
            self._save_dataframe(self.dataframe, "parquet", directory)
            return
        tables = self._backend.read_chunks(self.dataframe, lambda table: table, is_wide=True)
        schema = to_arrow_schema(self.dataframe.schema)
        ArrowOutputRows(self._backend, tables, schema).write_parquet(directory)

    def write_text(self, directory: Location, text_format: TextFormat) -> int:
        header = encode_header(text_format, to_arrow_schema(self.dataframe.schema))
        encode_partition = partial(_encode_batches, text_format)
        chunks = self.dataframe.mapInArrow(encode_partition, _TEXT_CHUNK_SCHEMA)
        if not self._backend.can_access(directory):
            local_chunks = (TextChunk(*row) for row in chunks.toLocalIterator())
            return write_text_chunks(directory, header, local_chunks)
        if header is None:
            self._save_dataframe(chunks.select("text").repartition(1), "text", directory)
            return 0

        observation = Observation()
        lines = self._prepend_header(header, chunks).observe(
            observation, F.sum("escaped_count").alias("escaped_count")
        )
        self._save_dataframe(lines.select("text"), "text", directory)
        return observation.get["escaped_count"]

    def write_delta(self, directory: Location) -> None:
        """Use Spark's Delta connector if the session has it, and `deltalake` otherwise."""
        if self._backend.can_access(directory):
            try:
                self.dataframe.write.save(directory.uri, "delta", "overwrite", overwriteSchema=True)
                return
            except Exception as error:
                if not re.search(MISSING_CONNECTOR_PATTERN, str(error)):
                    raise
        super().write_delta(directory)

    def _prepend_header(self, header: str, chunks: DataFrame) -> DataFrame:
        """Return `chunks` in one partition, after a first row that holds `header`."""
        header_row = self._backend.spark.range(0, 1, numPartitions=1).select(
            F.lit(header).alias("text"), F.lit(0).alias("escaped_count"), F.lit(0).alias("order")
        )
        body_rows = chunks.withColumn("order", F.lit(1))
        return header_row.union(body_rows).repartition(1).sortWithinPartitions("order")

    def _save_dataframe(self, dataframe: DataFrame, file_format: str, directory: Location) -> None:
        if directory.is_remote_via_arrow and self._backend.shares_driver_disk:
            # Spark has no connector for it, so Spark writes locally and pyarrow uploads.
            with directory.stage_directory() as local_directory:
                dataframe.write.save(f"file:{local_directory}", file_format, "overwrite")
                delete_hadoop_checksums(local_directory)
        else:
            dataframe.write.save(directory.uri, file_format)


class SparkArrowOutputRows(ArrowOutputRows):
    """Arrow tables of a Spark backend. They become a DataFrame unless pyarrow is faster.

    `max_entry_count` bounds the number of entries if the tables are lists, and is otherwise None.
    """

    backend: SparkBackend

    def __init__(
        self,
        backend: SparkBackend,
        partitions: Partitioned[Iterable[pa.Table]],
        schema: pa.Schema,
        max_entry_count: int | None = None,
    ) -> None:
        super().__init__(backend, partitions, schema)
        self._is_on_driver = isinstance(partitions, LocalPartitioned)
        self._is_small = max_entry_count is not None and max_entry_count <= _MAX_PYARROW_ENTRIES

    @property
    def dataframe(self) -> DataFrame:
        return self.backend.create_dataframe(self.partitions, from_arrow_schema(self.schema))

    def write_parquet(self, directory: Location) -> None:
        if self._is_on_driver or self._is_small:
            super().write_parquet(directory)
        else:
            DataFrameOutputRows(self.dataframe).write_parquet(directory)

    def write_text(self, directory: Location, text_format: TextFormat) -> int:
        if self._is_on_driver:
            return super().write_text(directory, text_format)
        return DataFrameOutputRows(self.dataframe).write_text(directory, text_format)

    def write_delta(self, directory: Location) -> None:
        DataFrameOutputRows(self.dataframe).write_delta(directory)


class CatalogOutput(Output):
    """A catalog table.

    Raises:
        InputError: If the catalog does not outlive the session, or the table cannot be replaced.
    """

    def __init__(self, backend: SparkBackend, name: str) -> None:
        if hint := get_catalog_hint(backend.spark, name):
            raise InputError(
                f"The table {name} would be lost when the job ends.{hint} "
                f"For a directory, write ./{name}."
            )
        self.target = name
        self._table = CatalogTable(backend.spark, name)

    def _replace_rows(self, rows: OutputRows) -> int:
        assert isinstance(rows, DataFrameOutputRows | SparkArrowOutputRows)
        self._table.replace_rows(rows.dataframe)
        return 0


def open_spark_output(backend: SparkBackend, name: str, output_format: str | None = None) -> Output:
    """Open the output `name`, which is a path as for `open_output`, or a catalog table."""
    if is_catalog_output(name, output_format):
        return CatalogOutput(backend, name)
    return open_output(backend, name, output_format)


def _encode_batches(
    text_format: TextFormat, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Convert the batches of a task to rows of `_TEXT_CHUNK_SCHEMA`."""
    for batch in batches:
        for chunk in encode_rows(text_format, pa.Table.from_batches([batch])):
            yield pa.RecordBatch.from_pylist([chunk._asdict()])
