"""The base class of the classic and Spark Connect backends. `sessions.get_backend` selects one."""

from __future__ import annotations

import math
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from spark_cf.engine.backend import Backend
from spark_cf.engine.columns import cast_to_schema
from spark_cf.engine.partitioned import DriverThreads, LocalPartitioned, Partitioned
from spark_cf.errors import InputError
from spark_cf.files import Location
from spark_cf.spark import compatibility
from spark_cf.spark.hadoop import escape_glob, resolve_location
from spark_cf.spark.local_files import ArrayChunks
from spark_cf.spark.remote_partitioned import RemotePartitioned
from spark_cf.store.versions import Store

if TYPE_CHECKING:
    from spark_cf.io.distributed_reader import DistributedReader

T = TypeVar("T")

PartitionedTables = Partitioned[Iterable[pa.Table]]
BatchFunction = Callable[[Iterable[pa.Table]], Iterator[pa.RecordBatch]]

ROWS_PER_READ_TASK = 4_000_000
_INPUT_CHUNK_BYTES = 48 * 2**20
_OUTPUT_BATCH_BYTES = 16 * 2**20
_MAX_LOCAL_RELATION_BYTES = 4 * 2**20  # Larger tables are slow when embedded in a query plan.
_MAX_BATCH_ROWS_SETTING = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MAX_BATCH_BYTES_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"
_MAX_JAVA_INT = 2**31 - 1


class SparkBackend(Backend):
    """A SparkSession as the engine's backend."""

    is_single_host: bool  # Whether the driver and all the workers run on one host.
    max_udf_broadcast_bytes = math.inf  # The size limit of `broadcast_for_udf`.

    def __init__(self, spark: SparkSession) -> None:
        self._session = spark

    @property
    def spark(self) -> SparkSession:
        """The session. Raises `InputError` if it has been stopped."""
        self.require_active_session()
        return self._session

    def require_active_session(self) -> None:
        """Raise `InputError` if the session has been stopped."""
        if self._is_stopped():
            raise InputError(
                "The SparkSession of this model has been stopped. Save a model before stopping "
                "Spark; then load it in a new session, or open it with Recommender."
            )

    @abstractmethod
    def _is_stopped(self) -> bool: ...

    @property
    @abstractmethod
    def cores(self) -> int:
        """The number of executor cores that are running now."""

    @abstractmethod
    def parallelize(self, partitions: Partitioned[T]) -> RemotePartitioned[T]: ...

    @abstractmethod
    def read_chunks(
        self, dataframe: DataFrame, parse: Callable[[pa.Table], T], is_wide: bool = False
    ) -> Partitioned[Iterable[T]]:
        """Apply `parse` to size-bounded chunks of `dataframe`, on the driver if it has few rows.

        `dataframe` is evaluated once, during this call, because a second evaluation might return
        other rows. Set `is_wide` if the rows hold vectors, so that their count understates their
        size: they then stay on the workers.
        """

    @abstractmethod
    def broadcast_for_udf(self, chunks: ArrayChunks) -> Any:
        """Return an object for a UDF to capture. Its `value` has the concatenated `chunks`."""

    @abstractmethod
    def _create_distributed_dataframe(
        self,
        tables: PartitionedTables,
        to_batches: BatchFunction,
        schema: StructType,
        outlives_tables: bool,
    ) -> DataFrame:
        """Return a DataFrame whose tasks apply `to_batches` to each partition of `tables`."""

    def _limit_driver_threads(self) -> None:
        """On a single host, use no more driver threads than the session has cores."""
        core_count = self.cores if self.is_single_host else DriverThreads.max_count
        DriverThreads.count = min(DriverThreads.max_count, core_count)

    def create_dataframe(
        self, tables: PartitionedTables, schema: StructType, outlives_tables: bool = True
    ) -> DataFrame:
        """Return the rows of `tables` as a DataFrame. Columns are matched by position and cast.

        Unless `outlives_tables` is set, the DataFrame is valid only while `tables` is referenced.
        """
        spark = self.spark
        arrow_schema = compatibility.get_task_arrow_schema(spark, schema)
        if isinstance(tables, LocalPartitioned) and compatibility.HAS_ARROW_TABLES:
            local_tables = chain.from_iterable(tables.collect())
            table = pa.concat_tables(cast_to_schema(arrow_schema, chunk) for chunk in local_tables)
            # createDataFrame fails on an Arrow table if the batch size is unlimited.
            if table.nbytes <= _MAX_LOCAL_RELATION_BYTES and get_max_batch_rows(spark) > 0:
                # Spark stops reading at an empty batch, so pass a single chunk.
                return spark.createDataFrame(table.combine_chunks(), schema)
        to_batches = partial(split_into_batches, arrow_schema)
        return self._create_distributed_dataframe(tables, to_batches, schema, outlives_tables)

    def locate(self, path: str | os.PathLike[str]) -> Location:
        """Resolve `path` as Spark would, on Hadoop's file systems."""
        return resolve_location(self.spark, path)

    def open_store(self, path: str | os.PathLike[str]) -> Store:
        """Return the model store at `path`, which need not exist yet."""
        return Store(self, self.locate(path))

    def create_source_reader(self) -> DistributedReader:
        """Return the reader that `spark_cf.io` uses for sources that need Spark."""
        from spark_cf.spark.readers import SparkSourceReader  # That module imports this one.

        return SparkSourceReader(self.spark)

    def reduce_cross_product(
        self,
        left: Partitioned,
        right: Partitioned,
        pair_function: Callable[[Any, Any], T],
        merge_function: Callable[[list], T],
    ) -> Partitioned[T]:
        remote_left = self.parallelize(left.persist())
        remote_right = self.parallelize(right.persist())
        return remote_left.reduce_cross_product(remote_right, pair_function, merge_function)

    def write_parquet(self, tables: Partitioned[list[pa.Table]], directory: Location) -> None:
        schemas = tables.map(lambda partition: partition[0].schema)
        schema = from_arrow_schema(schemas.reduce(lambda first, _: first))
        self.create_dataframe(tables, schema, outlives_tables=False).write.parquet(directory.uri)
        if directory.local_path:
            for checksum_file in directory.local_path.glob(".*.crc"):
                checksum_file.unlink()

    def read_parquet(
        self, directory: Location, parse: Callable[[pa.Table], T]
    ) -> Partitioned[Iterable[T]]:
        def parse_if_nonempty(table: pa.Table) -> list[T]:
            return [parse(table)] if len(table) else []

        reader = self.spark.read.option("parquet.page.verify-checksum.enabled", True)
        try:
            dataframe = reader.parquet(escape_glob(directory.uri))
            has_vectors = "id" in dataframe.columns  # A user or item table, not an event batch.
            chunks = self.read_chunks(dataframe, parse_if_nonempty, is_wide=has_vectors)
        except Exception as error:
            cause = re.search(compatibility.UNREADABLE_FILE_PATTERN, str(error))
            if not cause:
                raise
            raise InputError(f"{directory} is damaged: {cause[0]}") from None
        return chunks.map(lambda partition: (chunk for parsed in partition for chunk in parsed))


def get_max_batch_rows(spark: SparkSession) -> int:
    """Return the session's row limit for an Arrow batch. Zero or less means unlimited."""
    return int(spark.conf.get(_MAX_BATCH_ROWS_SETTING) or 0)


@contextmanager
def disable_batch_byte_limit(spark: SparkSession) -> Iterator[None]:
    """Limit Arrow batches by row count alone, unless the user has set a byte limit.

    Use it only for narrow rows. Spark 4 measures a batch after every row, which takes three
    quarters of the time of `mapInArrow`.
    """
    if get_max_batch_rows(spark) <= 0 or spark.conf.get(_MAX_BATCH_BYTES_SETTING, None) is not None:
        yield
        return
    spark.conf.set(_MAX_BATCH_BYTES_SETTING, _MAX_JAVA_INT)
    try:
        yield
    finally:
        spark.conf.unset(_MAX_BATCH_BYTES_SETTING)


def split_into_batches(schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """Cast `tables` to `schema`, and yield non-empty batches of about `_OUTPUT_BATCH_BYTES`."""
    for table in tables:
        max_batch_rows = max(1, _OUTPUT_BATCH_BYTES * len(table) // max(1, table.nbytes))
        yield from filter(len, cast_to_schema(schema, table).to_batches(max_batch_rows))


def group_into_tables(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield tables of about `_INPUT_CHUNK_BYTES`, or one empty table if there are no `batches`."""
    buffered_batches: list[pa.RecordBatch] = []
    buffered_bytes = 0
    for batch in batches:
        if buffered_bytes >= _INPUT_CHUNK_BYTES:
            yield pa.Table.from_batches(buffered_batches)
            buffered_batches = []
            buffered_bytes = 0
        buffered_batches.append(batch)
        buffered_bytes += batch.get_total_buffer_size()
    yield pa.Table.from_batches(buffered_batches, None if buffered_batches else schema)
