"""`Partitioned` for Spark Connect: a DataFrame of messages, using only public PySpark calls.

A stage is one `mapInArrow`. A task reads its partition of each remote input from its rows. Inputs
on the driver are embedded in the task's function if they are small, and otherwise uploaded first,
because a request has a size limit.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from spark_cf.engine.partitioned import Broadcast, Partitioned, PartitionIndices, ShuffleMapFunction
from spark_cf.spark.messages import (
    MESSAGE_SCHEMA,
    MessageBuffer,
    encode_message,
    generate_stream_id,
    group_by_partition,
    pop_messages,
    serialize_value,
)
from spark_cf.spark.remote_partitioned import PendingMap, RemotePartitioned, TaskInput, fuse_maps
from spark_cf.spark.transport import (
    MAX_REQUEST_BYTES,
    MAX_RETAINED_PLAN_BYTES,
    MessageTransport,
    repartition_by_key,
    union_all,
)
from spark_cf.spark.worker import task_scope

T = TypeVar("T", covariant=True)
U = TypeVar("U")

Batches = Iterator[pa.RecordBatch]
ArgumentReader = Callable[[int, MessageBuffer], Any]  # Takes a partition's index and messages.

_MAX_SHUFFLE_PLAN_BYTES = MAX_REQUEST_BYTES // 4  # A shuffle that embeds more is checkpointed.
_SMALL_INPUT_DIVISOR = 32  # An input within this fraction of a plan's limit is always embedded.


class _Message(NamedTuple):
    stream_index: int
    partition_index: int
    sequence_number: int
    value: Any


class Stage(NamedTuple):
    """The output of one `mapInArrow`, and the bytes of data embedded in its query plan."""

    dataframe: DataFrame
    embedded_bytes: int


class DataFramePartitioned(RemotePartitioned[T]):
    """The result of a pending map, which becomes a stage when it is collected or shuffled."""

    _cached_stream: MessageStream | None = None

    def __init__(
        self, transport: MessageTransport, partition_count: int, pending_map: PendingMap
    ) -> None:
        self.transport = transport
        self.partition_count = partition_count
        self.pending_map = pending_map

    @staticmethod
    def from_partitioned(
        transport: MessageTransport, partitions: Partitioned[U]
    ) -> DataFramePartitioned[U]:
        """Return `partitions` as a remote collection. They are sent when a stage reads them."""
        if isinstance(partitions, DataFramePartitioned):
            return partitions
        identity_map = PendingMap(lambda partition: partition, (partitions,))
        return DataFramePartitioned(transport, partitions.partition_count, identity_map)

    def _map_partitions(self, function: Callable[..., U], inputs: tuple) -> DataFramePartitioned[U]:
        pending_map = PendingMap(function, inputs)
        return DataFramePartitioned(self.transport, self.partition_count, pending_map)

    def collect(self) -> list[T]:
        stream = self._cached_stream or self._write_values()
        if stream.embedded_bytes > MAX_RETAINED_PLAN_BYTES:
            stream = stream.checkpoint()
        return [value for (value,) in stream.collect()]

    def persist(self) -> DataFramePartitioned[T]:
        return self if self._cached_stream else self._write_values().checkpoint().unwrap_values()

    def cache_iteration(self) -> tuple[Partitioned, Callable[[], list]]:
        def split_pair(pair: tuple, partition_index: int) -> list[_Message]:
            state, result = pair
            return [_Message(0, partition_index, 0, state), _Message(1, partition_index, 0, result)]

        state_stream, result_stream = self._write_streams(split_pair, stream_count=2)
        cached_rows = state_stream.checkpoint().dataframe  # It holds both streams.
        states = state_stream.select_from(cached_rows).unwrap_values()
        results = result_stream.select_from(cached_rows).unwrap_values()
        return states, cache(results.collect)

    def shuffle(
        self,
        map_function: ShuffleMapFunction,
        reduce_function: Callable[[list], U],
        partition_count: int,
    ) -> Partitioned[U]:
        def create_messages(partition: Any, source_index: int) -> Iterator[_Message]:
            for message_index, (target_index, value) in enumerate(map_function(partition)):
                sequence_number = source_index << 32 | message_index
                yield _Message(0, int(target_index), sequence_number, value)

        (stream,) = self._write_streams(create_messages, target_count=partition_count)
        if stream.embedded_bytes > _MAX_SHUFFLE_PLAN_BYTES:
            stream = stream.checkpoint()
        return stream.map(reduce_function)

    def map_cartesian(
        self, right: DataFramePartitioned, pair_function: Callable[[Any, Any], U]
    ) -> Partitioned[U]:
        right_count = right.partition_count
        pair_count = self.partition_count * right_count

        def replicate_left(partition: Any, index: int) -> Iterator[tuple[int, Any]]:
            for target_index in range(index * right_count, (index + 1) * right_count):
                yield target_index, partition

        def replicate_right(partition: Any, index: int) -> Iterator[tuple[int, Any]]:
            for target_index in range(index, pair_count, right_count):
                yield target_index, partition

        left_records = self.map(replicate_left, PartitionIndices(self.partition_count))
        right_records = right.map(replicate_right, PartitionIndices(right_count))
        left_copies = left_records.shuffle(iter, itemgetter(0), pair_count)
        right_copies = right_records.shuffle(iter, itemgetter(0), pair_count)
        return left_copies.map(pair_function, right_copies)

    def iterate_partitions(self, max_fetch_bytes: int) -> Iterator[T]:
        """Yield the partitions in order, fetching up to `max_fetch_bytes` of them at a time."""
        stream = self.persist()._cached_stream
        assert stream is not None
        sizes = stream.dataframe.groupBy("partition_index").agg(F.sum(F.length("payload")))
        sentinel = (self.partition_count, max_fetch_bytes + 1)  # Flushes the last range.
        start_index = 0
        pending_bytes = 0
        for index, partition_bytes in [*sorted(sizes.collect()), sentinel]:
            if pending_bytes and pending_bytes + partition_bytes > max_fetch_bytes:
                condition = f"partition_index >= {start_index} and partition_index < {index}"
                range_stream = stream.select_from(stream.dataframe.where(condition))
                yield from (value for (value,) in range_stream.collect())
                start_index = index
                pending_bytes = 0
            pending_bytes += partition_bytes

    def _write_values(self) -> MessageStream:
        """Return a stream with each partition's value as its only message."""
        (stream,) = self._write_streams(_wrap_partition)
        return stream

    def _write_streams(
        self,
        create_messages: Callable[[Any, int], Iterable[_Message]],
        stream_count: int = 1,
        target_count: int = 0,
    ) -> list[MessageStream]:
        """Build a stage that calls `create_messages` with each partition and its index.

        `target_count` is the partition count of a shuffle, or 0 if no message changes partition.
        """
        stream_ids = [generate_stream_id() for _ in range(stream_count)]
        schema = self.transport.arrow_schema

        def encode_partition(partition: Any, partition_index: int) -> Batches:
            if partition_index == 0:  # A target with no messages must still run its task.
                for target_index in range(target_count):
                    yield from encode_message(schema, stream_ids[0], target_index, b"", -1)
            for message in create_messages(partition, partition_index):
                yield from encode_message(
                    schema,
                    stream_ids[message.stream_index],
                    message.partition_index,
                    serialize_value(message.value),
                    message.sequence_number,
                )

        stage = self.build_stage(encode_partition, MESSAGE_SCHEMA, MAX_REQUEST_BYTES)
        return [
            MessageStream(
                self.transport,
                stage.dataframe,
                stream_id,
                partition_count=target_count or self.partition_count,
                needs_shuffle=target_count > 0,
                embedded_bytes=stage.embedded_bytes,
            )
            for stream_id in stream_ids
        ]

    def build_stage(
        self, to_batches: Callable[[Any, int], Batches], schema: StructType, max_plan_bytes: int
    ) -> Stage:
        """Build a stage that calls `to_batches` with each partition and its index.

        Driver-side inputs are embedded in the plan up to about `max_plan_bytes`, then uploaded.
        """
        inputs = (self, PartitionIndices(self.partition_count))
        sources, fused_function = fuse_maps(to_batches, inputs)
        function_source = Broadcast(fused_function)  # Its closure may be too large to embed.
        streams = [source for source in sources if isinstance(source, MessageStream)]
        embedded_bytes = sum(stream.embedded_bytes for stream in streams)
        readers: list[ArgumentReader] = []
        for source in [function_source, *sources]:
            if isinstance(source, MessageStream):
                readers.append(partial(_read_all_messages, source.stream_id))
                continue
            if isinstance(source, PartitionIndices):
                readers.append(_read_partition_index)
                continue
            serialize = cloudpickle.dumps if source is function_source else serialize_value
            values = [source.value] if isinstance(source, Broadcast) else source.collect()
            payloads = list(map(serialize, values))
            payload_bytes = sum(map(len, payloads))
            is_small = payload_bytes <= max_plan_bytes // _SMALL_INPUT_DIVISOR
            if is_small or embedded_bytes + payload_bytes <= max_plan_bytes:
                embedded_bytes += payload_bytes
                readers.append(partial(_read_embedded_value, payloads))
            else:
                stream = self._upload_input(source, payloads)
                streams.append(stream)
                readers.append(partial(_read_single_message, stream.stream_id))
        run_tasks = partial(_run_tasks, readers, _is_contiguous(streams))
        return Stage(self._colocate_streams(streams).mapInArrow(run_tasks, schema), embedded_bytes)

    def _upload_input(self, source: TaskInput, payloads: list[bytes]) -> MessageStream:
        """Upload `source` once, and return a stream with one message for each task."""
        transport = self.transport
        if source not in transport.uploaded_streams:
            transport.uploaded_streams[source] = MessageStream.from_payloads(transport, payloads)
        stream = transport.uploaded_streams[source]
        if not isinstance(source, Broadcast):
            return stream
        copies = transport.replicate(stream.dataframe, self.partition_count)
        return MessageStream(
            transport, copies, stream.stream_id, self.partition_count, is_partitioned_by_key=True
        )

    def _colocate_streams(self, streams: list[MessageStream]) -> DataFrame:
        """Return the rows of `streams`, with each partition's messages in one Spark partition."""
        if not streams:
            return self.transport.create_task_triggers(self.partition_count)
        if _is_contiguous(streams):
            return streams[0].dataframe
        for stream in streams:
            stream.record_shuffle()
        partitioned = [stream.dataframe for stream in streams if stream.is_partitioned_by_key]
        unpartitioned = [stream.dataframe for stream in streams if not stream.is_partitioned_by_key]
        if unpartitioned:
            partitioned.append(repartition_by_key(union_all(unpartitioned), self.partition_count))
        if len(partitioned) == 1:
            return partitioned[0]
        # From Spark 4.1, a union keeps its inputs' common partitioning and this shuffle is elided.
        return repartition_by_key(union_all(partitioned), self.partition_count)


@dataclass(eq=False)
class MessageStream(DataFramePartitioned[list]):
    """The messages with one `stream_id`. Each partition is the list of values addressed to it."""

    transport: MessageTransport
    dataframe: DataFrame
    stream_id: str
    partition_count: int
    needs_shuffle: bool = False  # One partition's rows may be in several Spark partitions.
    is_partitioned_by_key: bool = False  # Spark's planner knows this of `dataframe`.
    embedded_bytes: int = 0  # Bytes of data in the query plan of `dataframe`.
    _shuffle_count: int = 0

    @staticmethod
    def from_payloads(transport: MessageTransport, payloads: Iterable[bytes]) -> MessageStream:
        """Upload one serialized value for each partition."""
        stream_id = generate_stream_id()
        dataframe, partition_count = transport.upload(stream_id, payloads)
        return MessageStream(transport, dataframe, stream_id, partition_count, needs_shuffle=True)

    def collect(self) -> list[list]:
        return list(self.collect_by_index().values())

    def collect_by_index(self) -> dict[int, list]:
        """Return the values of each partition that has rows, in index order."""
        buffers = group_by_partition(self.dataframe.toArrow().to_batches(), is_contiguous=False)
        return {index: pop_messages(buffer, self.stream_id) for index, buffer in buffers}

    def checkpoint(self) -> MessageStream:
        """Compute and cache the DataFrame, which truncates its plan."""
        cached_rows = self.transport.checkpoint(self.dataframe)
        return MessageStream(
            self.transport, cached_rows, self.stream_id, self.partition_count, self.needs_shuffle
        )

    def select_from(self, dataframe: DataFrame) -> MessageStream:
        """Return this stream's messages in `dataframe`, which may also hold other streams."""
        stream_rows = dataframe.where(f"stream_id = '{self.stream_id}'")
        return MessageStream(self.transport, stream_rows, self.stream_id, self.partition_count)

    def unwrap_values(self) -> DataFramePartitioned:
        """Return the single value of each partition. The stream must be checkpointed."""
        values = self._map_partitions(itemgetter(0), (self,))
        values._cached_stream = self
        return values

    def record_shuffle(self) -> None:
        """Count a shuffle. A stream that is shuffled twice is reused often, so cache the output."""
        self._shuffle_count += 1
        if self._shuffle_count > 1 and not self.is_partitioned_by_key:
            self.dataframe = self.transport.checkpoint_partitioned(
                self.dataframe, self.partition_count
            )
            self.is_partitioned_by_key = True
            self.needs_shuffle = False
            self.embedded_bytes = 0


def _is_contiguous(streams: list[MessageStream]) -> bool:
    """Return whether each partition's rows in `streams` are adjacent without a shuffle."""
    return len(streams) <= 1 and not any(stream.needs_shuffle for stream in streams)


# The functions below run in the workers.


def _wrap_partition(partition: Any, partition_index: int) -> list[_Message]:
    return [_Message(0, partition_index, 0, partition)]


def _run_tasks(readers: list[ArgumentReader], is_contiguous: bool, batches: Batches) -> Batches:
    """Run a stage on each partition in `batches`. The first reader returns the stage's function."""
    with task_scope():
        for partition_index, buffer in group_by_partition(batches, is_contiguous):
            function, *arguments = (read(partition_index, buffer) for read in readers)
            yield from function(arguments)


def _read_partition_index(partition_index: int, _: MessageBuffer) -> int:
    return partition_index


def _read_embedded_value(payloads: list[bytes], partition_index: int, _: MessageBuffer) -> Any:
    is_broadcast = len(payloads) == 1
    return pickle.loads(payloads[0 if is_broadcast else partition_index])


def _read_all_messages(stream_id: str, _: int, buffer: MessageBuffer) -> list:
    return pop_messages(buffer, stream_id)


def _read_single_message(stream_id: str, _: int, buffer: MessageBuffer) -> Any:
    return pop_messages(buffer, stream_id)[0]
