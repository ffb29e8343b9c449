"""Upload, replication and caching of message DataFrames over Spark Connect."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_cf.spark.caching import create_storage_level
from spark_cf.spark.messages import MESSAGE_SCHEMA, compute_partition_key, encode_message
from spark_cf.spark.remote_partitioned import TaskInput

MAX_REQUEST_BYTES = 32 * 2**20  # By default a server accepts 128 MiB.
# The limit on data in a long-lived plan. The server caches the last few plans that it ran.
MAX_RETAINED_PLAN_BYTES = 2**20

_ADAPTIVE_SETTING = "spark.sql.adaptive.enabled"
_settings_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class MessageTransport:
    """The operations of a session on DataFrames with `MESSAGE_SCHEMA`."""

    spark: SparkSession
    arrow_schema: pa.Schema  # `MESSAGE_SCHEMA` as this session's tasks receive it.
    is_replicated: bool  # A checkpoint has no lineage, so only a replica survives an executor.
    # The `MessageStream` of each driver-side input that has been uploaded.
    uploaded_streams: WeakKeyDictionary[TaskInput, Any] = field(default_factory=WeakKeyDictionary)

    def checkpoint(self, dataframe: DataFrame) -> DataFrame:
        """Compute and cache `dataframe`. Spark releases it once no DataFrame references it."""
        return dataframe.localCheckpoint(storageLevel=create_storage_level(self.is_replicated))

    def checkpoint_partitioned(self, dataframe: DataFrame, partition_count: int) -> DataFrame:
        """Checkpoint `dataframe` so that Spark knows it is partitioned by `partition_key`."""
        with _disable_adaptive_execution(self.spark):
            return self.checkpoint(repartition_by_key(dataframe, partition_count))

    def upload(self, stream_id: str, payloads: Iterable[bytes]) -> tuple[DataFrame, int]:
        """Upload one payload for each partition, buffering at most one request at a time.

        Returns:
            The cached messages, and the number of payloads.
        """
        dataframes = []
        buffered_batches: list[pa.RecordBatch] = []
        buffered_bytes = 0
        payload_count = 0
        for payload in payloads:
            for batch in encode_message(self.arrow_schema, stream_id, payload_count, payload):
                if buffered_batches and buffered_bytes + batch.nbytes > MAX_REQUEST_BYTES:
                    dataframes.append(self._upload_batches(buffered_batches))
                    buffered_batches = []
                    buffered_bytes = 0
                buffered_batches.append(batch)
                buffered_bytes += batch.nbytes
            payload_count += 1
        dataframes.append(self._upload_batches(buffered_batches))
        return union_all(dataframes), payload_count

    def _upload_batches(self, batches: list[pa.RecordBatch]) -> DataFrame:
        single_row = self.spark.range(1, numPartitions=1)
        emit_batches = partial(_replace_input, batches)
        return self.checkpoint(single_row.mapInArrow(emit_batches, MESSAGE_SCHEMA))

    def replicate(self, dataframe: DataFrame, partition_count: int) -> DataFrame:
        """Address a copy of every message to each partition, with a broadcast join."""
        addresses = self.spark.createDataFrame(
            [(index, compute_partition_key(index)) for index in range(partition_count)],
            "partition_index int, partition_key int",
        )
        payloads = F.broadcast(dataframe.drop("partition_index", "partition_key"))
        copies = repartition_by_key(addresses, partition_count).crossJoin(payloads)
        return copies.select(MESSAGE_SCHEMA.names)

    def create_task_triggers(self, partition_count: int) -> DataFrame:
        """Return an empty message for each partition, to start tasks that have no other input."""
        indices = self.spark.range(partition_count, numPartitions=partition_count)
        return indices.selectExpr(
            "'' stream_id",
            "0 sequence_number",
            "id partition_index",
            "0 chunk_index",
            "X'' payload",
        )


def repartition_by_key(dataframe: DataFrame, partition_count: int) -> DataFrame:
    """Shuffle each row to the Spark partition with its `partition_index`."""
    return dataframe.repartition(partition_count, "partition_key")


def union_all(dataframes: list[DataFrame]) -> DataFrame:
    """Return the union as a balanced tree, because a request's nesting depth is limited."""
    if len(dataframes) == 1:
        return dataframes[0]
    middle = len(dataframes) // 2
    return union_all(dataframes[:middle]).union(union_all(dataframes[middle:]))


def _replace_input(
    output_batches: list[pa.RecordBatch], input_batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for _ in input_batches:
        yield from output_batches


@contextmanager
def _disable_adaptive_execution(spark: SparkSession) -> Iterator[None]:
    """Turn off adaptive query execution, whose checkpoints lose their output partitioning."""
    with _settings_lock:
        previous_value = spark.conf.get(_ADAPTIVE_SETTING) or "true"
        spark.conf.set(_ADAPTIVE_SETTING, "false")
        try:
            yield
        finally:
            spark.conf.set(_ADAPTIVE_SETTING, previous_value)
