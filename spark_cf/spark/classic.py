"""The backend for a classic session, whose RDDs and broadcasts are faster than DataFrames."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from spark_cf.engine.backend import ClusterResources
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.engine.placement import MAX_DRIVER_RATINGS
from spark_cf.files import Location
from spark_cf.spark import compatibility, internals, local_files
from spark_cf.spark.backend import (
    ROWS_PER_READ_TASK,
    BatchFunction,
    PartitionedTables,
    SparkBackend,
    get_max_batch_rows,
    group_into_tables,
)
from spark_cf.spark.rdd_partitioned import RDDPartitioned
from spark_cf.spark.resources import (
    estimate_cluster_resources,
    is_local_master,
    validate_worker_memory,
)
from spark_cf.spark.worker import freeze_imported_objects

T = TypeVar("T")


class ClassicBackend(SparkBackend):
    """Runs the engine's tasks on RDDs."""

    def __init__(self, spark: SparkSession) -> None:
        super().__init__(spark)
        context = self.spark.sparkContext
        self.spark_version = spark.version
        compatibility.require_supported_version(self.spark_version)
        self.is_single_host = is_local_master(context.master)
        self.shares_driver_disk = self.is_single_host
        validate_worker_memory(lambda name: spark.conf.get(name, None))
        self._limit_driver_threads()

    def _is_stopped(self) -> bool:
        return internals.is_context_stopped(self._session.sparkContext)

    @property
    def cores(self) -> int:
        return self.spark.sparkContext.defaultParallelism

    def get_resources(self) -> ClusterResources:
        context = self.spark.sparkContext
        return estimate_cluster_resources(
            context.getConf().get,
            core_count=self.cores,
            driver_heap_bytes=internals.get_driver_heap_bytes(),
            driver_memory_bytes=internals.get_driver_memory_bytes(context),
            executor_count=internals.get_executor_count(context),
        )

    def parallelize(self, partitions: Partitioned[T]) -> RDDPartitioned[T]:
        return RDDPartitioned.from_partitioned(self.spark.sparkContext, partitions)

    def transfer(self, partitions: Partitioned[T], to_driver: bool) -> Partitioned[T]:
        if isinstance(partitions, LocalPartitioned) == to_driver:
            return partitions
        context = self.spark.sparkContext
        if not local_files.can_use_local_files(context):
            return super().transfer(partitions, to_driver)
        parallelize = None if to_driver else self.parallelize
        return local_files.transfer_through_files(context, partitions, parallelize)

    @contextmanager
    def enable_checkpoints(self, directory: Location) -> Iterator[None]:
        context: Any = self.spark.sparkContext
        # A checkpoint directory that the user has set takes precedence.
        if self.is_single_host or context.getCheckpointDir():
            yield
            return
        context.setCheckpointDir(directory.uri)
        try:
            yield
        finally:
            context.setCheckpointDir(None)
            directory.delete()

    def read_chunks(
        self, dataframe: DataFrame, parse: Callable[[pa.Table], T], is_wide: bool = False
    ) -> Partitioned[Iterable[T]]:
        max_batch_rows = get_max_batch_rows(self.spark)
        schema = compatibility.get_task_arrow_schema(self.spark, dataframe.schema)
        batch_rdd = internals.to_arrow_batch_rdd(dataframe)
        cached_batches, batch_count = RDDPartitioned[bytes](batch_rdd).persist_and_count()

        def parse_batches(serialized_batches: Iterable[bytes]) -> Iterator[T]:
            batches = (_deserialize_batch(content, schema) for content in serialized_batches)
            return map(parse, group_into_tables(schema, batches))

        max_row_count = batch_count * max_batch_rows
        is_small = batch_count == 0 or 0 < max_row_count <= MAX_DRIVER_RATINGS
        if is_small and not is_wide:
            return LocalPartitioned([list(parse_batches(cached_batches.collect()))])
        if is_wide or max_batch_rows <= 0:  # The batch count does not bound the size.
            task_count = cached_batches.partition_count
        else:
            task_count = max(self.cores, max_row_count // ROWS_PER_READ_TASK)
        chunk_rdd = cached_batches.rdd.coalesce(task_count).mapPartitions(
            lambda serialized_batches: [parse_batches(serialized_batches)]
        )
        return RDDPartitioned(chunk_rdd, (cached_batches,))

    def broadcast_for_udf(self, chunks: local_files.ArrayChunks) -> Any:
        return local_files.broadcast_concatenated(self.spark.sparkContext, chunks)

    def _create_distributed_dataframe(
        self,
        tables: PartitionedTables,
        to_batches: BatchFunction,
        schema: StructType,
        outlives_tables: bool,
    ) -> DataFrame:
        # Each Arrow batch enters the JVM as one binary row, so no Python object is made per row.
        arrow_schema = compatibility.get_task_arrow_schema(self.spark, schema)

        def serialize_batches(partition: Iterable[pa.Table]) -> Iterator[tuple[bytes]]:
            return ((batch.serialize().to_pybytes(),) for batch in to_batches(partition))

        def deserialize_batches(binary_rows: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            freeze_imported_objects()
            for batch in binary_rows:
                for content in batch.column(0):
                    yield _deserialize_batch(content.as_buffer(), arrow_schema)

        remote_tables = self.parallelize(tables)
        if outlives_tables or remote_tables is not tables:
            remote_tables.detach_finalizer()
        row_rdd = remote_tables.rdd.flatMap(serialize_batches)
        binary_dataframe = self.spark.createDataFrame(row_rdd, "`batch` binary", verifySchema=False)
        return binary_dataframe.mapInArrow(deserialize_batches, schema)


def _deserialize_batch(content: bytes | pa.Buffer, schema: pa.Schema) -> pa.RecordBatch:
    return pa.ipc.read_record_batch(pa.py_buffer(content), schema)
