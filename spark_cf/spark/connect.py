"""The backend for Spark Connect. The client is the driver, and shares no disk with the workers."""

from __future__ import annotations

import math
import re
import socket
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from spark_cf.engine.backend import ClusterResources
from spark_cf.engine.local_backend import get_physical_memory
from spark_cf.engine.partitioned import Broadcast, LocalPartitioned, Partitioned, PartitionIndices
from spark_cf.engine.placement import MAX_DRIVER_RATINGS
from spark_cf.errors import SparkCFError
from spark_cf.files import Location
from spark_cf.spark import compatibility, resources
from spark_cf.spark.backend import (
    ROWS_PER_READ_TASK,
    BatchFunction,
    PartitionedTables,
    SparkBackend,
    group_into_tables,
)
from spark_cf.spark.dataframe_partitioned import DataFramePartitioned, MessageStream
from spark_cf.spark.local_files import ArrayChunks, concatenate_chunks
from spark_cf.spark.messages import (
    MESSAGE_SCHEMA,
    encode_message,
    generate_stream_id,
    serialize_value,
)
from spark_cf.spark.transport import MAX_REQUEST_BYTES, MAX_RETAINED_PLAN_BYTES, MessageTransport
from spark_cf.spark.worker import task_scope

T = TypeVar("T")

_MAX_FETCH_BYTES = 128 * 2**20  # The server holds a whole query result in memory.
# A larger input partition is split. Its n-th split has the index `partition id + n · stride`.
_MAX_PARTITION_BYTES = 256 * 2**20
_SPLIT_INDEX_STRIDE = 2**20
_MAX_PARTITIONS_PER_TASK = 4  # With more input partitions, merging them is worth a shuffle.
_CORE_PROBE_ROWS = 2**16  # At least one row for each core of any cluster.


@dataclass(frozen=True)
class _ServerInfo:
    """Properties that are constant for a session, cached because each query is a round trip."""

    spark_version: str
    settings: dict[str, str]
    worker_memory_bytes: int
    is_on_client_host: bool


_server_info_cache: WeakKeyDictionary[SparkSession, _ServerInfo] = WeakKeyDictionary()
_core_count_cache: WeakKeyDictionary[SparkSession, int] = WeakKeyDictionary()


class ConnectBackend(SparkBackend):
    """Runs the engine's tasks on DataFrames of messages."""

    shares_driver_disk = False
    max_udf_broadcast_bytes = MAX_REQUEST_BYTES

    def __init__(self, spark: SparkSession) -> None:
        super().__init__(spark)
        self.require_active_session()
        if spark not in _server_info_cache:
            _server_info_cache[spark] = _fetch_server_info(spark)
        self._server = _server_info_cache[spark]
        self._is_local_master = resources.is_local_master(self._server.settings.get("spark.master"))
        self.spark_version = self._server.spark_version
        self.is_single_host = self._is_local_master and self._server.is_on_client_host
        self._transport = MessageTransport(
            spark,
            compatibility.get_task_arrow_schema(spark, MESSAGE_SCHEMA),
            is_replicated=not self._is_local_master,
        )
        self._limit_driver_threads()

    def _is_stopped(self) -> bool:
        return getattr(self._session, "is_stopped", False)

    @property
    def cores(self) -> int:
        # Connect has no `defaultParallelism`, but `range` creates that many partitions. The count
        # is cached only in local mode, because a cluster's executors can be added and removed.
        if not (self._is_local_master and self._session in _core_count_cache):
            partition_ids = self.spark.range(_CORE_PROBE_ROWS).select(F.spark_partition_id())
            (last_row,) = partition_ids.tail(1)
            _core_count_cache[self._session] = last_row[0] + 1
        return _core_count_cache[self._session]

    def get_resources(self) -> ClusterResources:
        get_setting = self._server.settings.get
        server_resources = resources.estimate_cluster_resources(
            get_setting,
            core_count=self.cores,
            driver_heap_bytes=resources.get_configured_driver_heap(get_setting),
            driver_memory_bytes=self._server.worker_memory_bytes,
        )
        return replace(
            server_resources,
            driver_bytes=get_physical_memory(),
            driver_has_all_cores=server_resources.driver_has_all_cores and self.is_single_host,
        )

    def can_access(self, location: Location) -> bool:
        return not location.local_path

    def parallelize(self, partitions: Partitioned[T]) -> DataFramePartitioned[T]:
        return DataFramePartitioned.from_partitioned(self._transport, partitions)

    def iterate_partitions(self, partitions: Partitioned[T]) -> Iterable[T]:
        if isinstance(partitions, DataFramePartitioned):
            return partitions.iterate_partitions(_MAX_FETCH_BYTES)
        return partitions.collect()

    def transfer(self, partitions: Partitioned[T], to_driver: bool) -> Partitioned[T]:
        if to_driver:
            return LocalPartitioned(list(self.iterate_partitions(partitions)))
        return self.parallelize(partitions)

    def upload_tables(self, tables: Iterable[pa.Table], schema: pa.Schema) -> PartitionedTables:
        """Stream `tables` to the server and cache them there. They need not fit in memory."""
        batches = (batch for table in tables for batch in table.to_batches())
        payloads = map(serialize_value, group_into_tables(schema, batches))
        return MessageStream.from_payloads(self._transport, payloads).checkpoint()

    def read_chunks(
        self, dataframe: DataFrame, parse: Callable[[pa.Table], T], is_wide: bool = False
    ) -> Partitioned[Iterable[T]]:
        input_schema = compatibility.get_task_arrow_schema(self.spark, dataframe.schema)
        chunks, row_counts = self._cache_parsed_chunks(dataframe, input_schema, parse)
        if not row_counts:  # The DataFrame has no partitions.
            return LocalPartitioned([[parse(input_schema.empty_table())]])
        row_count = sum(row_counts.values())
        if row_count <= MAX_DRIVER_RATINGS and not is_wide:
            local_chunks = [chunk for partition in chunks.collect() for chunk in partition]
            return LocalPartitioned([local_chunks])

        partition_count = len(row_counts)
        if is_wide:
            task_count = partition_count
        else:
            task_count = max(self.cores, math.ceil(row_count / ROWS_PER_READ_TASK))
        has_consecutive_indices = max(row_counts) == partition_count - 1
        if has_consecutive_indices and partition_count <= _MAX_PARTITIONS_PER_TASK * task_count:
            return chunks
        return _distribute_round_robin(chunks, list(row_counts), min(task_count, partition_count))

    def _cache_parsed_chunks(
        self, dataframe: DataFrame, input_schema: pa.Schema, parse: Callable[[pa.Table], Any]
    ) -> tuple[MessageStream, dict[int, int]]:
        """Parse and cache `dataframe` in one job.

        Returns:
            The parsed chunks, and the row count for each partition index. Indices may have gaps.
        """
        transport = self._transport
        message_schema = transport.arrow_schema
        chunk_stream_id = generate_stream_id()
        count_stream_id = generate_stream_id()

        def parse_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            partition_id = TaskContext.get().partitionId()  # type: ignore[union-attr]
            written_bytes = 0
            with task_scope():
                for chunk_index, table in enumerate(group_into_tables(input_schema, batches)):
                    split_index = written_bytes // _MAX_PARTITION_BYTES
                    partition_index = partition_id + split_index * _SPLIT_INDEX_STRIDE
                    payloads = {
                        chunk_stream_id: serialize_value(parse(table)),
                        count_stream_id: serialize_value(len(table)),
                    }
                    for stream_id, payload in payloads.items():
                        yield from encode_message(
                            message_schema, stream_id, partition_index, payload, chunk_index
                        )
                    written_bytes += len(payloads[chunk_stream_id])

        cached_rows = transport.checkpoint(dataframe.mapInArrow(parse_partition, MESSAGE_SCHEMA))
        count_stream = MessageStream(transport, cached_rows, count_stream_id, partition_count=0)
        chunk_row_counts = count_stream.select_from(cached_rows).collect_by_index()
        row_counts = {index: sum(counts) for index, counts in chunk_row_counts.items()}
        return MessageStream(transport, cached_rows, chunk_stream_id, len(row_counts)), row_counts

    def broadcast_for_udf(self, chunks: ArrayChunks) -> Any:
        # Connect has no broadcast variables, so the arrays are pickled with the UDF.
        return Broadcast(concatenate_chunks(chunks))

    def _create_distributed_dataframe(
        self,
        tables: PartitionedTables,
        to_batches: BatchFunction,
        schema: StructType,
        outlives_tables: bool,
    ) -> DataFrame:
        # The plan is resent with every action, and the caller may join it to many others.
        stage = self.parallelize(tables).build_stage(
            lambda partition, _: to_batches(partition), schema, MAX_RETAINED_PLAN_BYTES
        )
        return stage.dataframe


def _distribute_round_robin(
    chunks: MessageStream, source_indices: list[int], partition_count: int
) -> Partitioned[list]:
    """Merge the partitions of `chunks`, which have `source_indices`, into `partition_count`."""
    target_indices = {
        source_index: rank % partition_count for rank, source_index in enumerate(source_indices)
    }

    def address_chunks(partition: list, source_index: int) -> list[tuple[int, Any]]:
        return [(target_indices[source_index], chunk) for chunk in partition]

    records = chunks.map(address_chunks, PartitionIndices(chunks.partition_count))
    return records.shuffle(iter, list, partition_count).persist()


def _get_package_version() -> str:
    distributions = metadata.distributions(name="spark-cf")
    return next((distribution.version for distribution in distributions), "a source checkout")


def _describe_worker(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for _ in batches:
        columns = [[_get_package_version()], [get_physical_memory()], [socket.gethostname()]]
        yield pa.record_batch(columns, ["version", "memory_bytes", "host"])


def _fetch_server_info(spark: SparkSession) -> _ServerInfo:
    """Query the server and one of its workers, and check that they can run spark-cf."""
    compatibility.require_supported_version(spark.version, over_connect=True)
    settings = spark.conf.getAll
    resources.validate_worker_memory(settings.get)
    worker_schema = "version string, memory_bytes long, host string"
    try:
        single_row = spark.range(1, numPartitions=1)
        (worker,) = single_row.mapInArrow(_describe_worker, worker_schema).collect()
    except Exception as error:
        import_error = re.search("No module named '.*'", str(error))
        if not import_error:
            raise
        raise SparkCFError(
            "The Python workers of the Spark Connect server cannot import spark-cf or one of its "
            f"dependencies ({import_error[0]}). Install spark-cf on the cluster: see "
            "docs/platforms.md."
        ) from None
    if worker.version != _get_package_version():
        raise SparkCFError(
            f"The client has spark-cf {_get_package_version()}, and the Spark Connect server's "
            f"workers have {worker.version}. Install the same version on both."
        )
    is_on_client_host = worker.host == socket.gethostname()
    return _ServerInfo(spark.version, settings, worker.memory_bytes, is_on_client_host)
