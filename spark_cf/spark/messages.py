"""The row format in which the Spark Connect backend moves Python values through DataFrames.

A message is one pickled value, addressed to a partition and split into chunks of one row each.
"""

from __future__ import annotations

import pickle
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.types import BinaryType, IntegerType, LongType, StringType, StructField, StructType

MESSAGE_SCHEMA = StructType(
    [
        # Distinguishes the inputs of one task. It is a string because Spark would generate and
        # compile new code for each filter on a numeric literal.
        StructField("stream_id", StringType()),
        StructField("sequence_number", LongType()),  # Orders the messages of a stream.
        StructField("partition_index", IntegerType()),
        StructField("partition_key", IntegerType()),  # See `compute_partition_key`.
        StructField("chunk_index", IntegerType()),
        StructField("payload", BinaryType()),
    ]
)

_CHUNK_BYTES = 2**18  # Far below gRPC's limit on a row, and small for the JVM's garbage collector.
_CHUNKS_PER_BATCH = 32
_UINT32_MODULUS = 2**32
_SPARK_HASH_SEED = 42

# The payloads addressed to one partition, by stream id, sequence number and chunk index.
MessageBuffer = dict[str, dict[int, dict[int, pa.Buffer]]]


def generate_stream_id() -> str:
    return secrets.token_hex(8)


def serialize_value(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def encode_message(
    schema: pa.Schema,
    stream_id: str,
    partition_index: int,
    payload: bytes,
    sequence_number: int = 0,
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of one message, with the Arrow form of `MESSAGE_SCHEMA` as `schema`.

    An empty `payload` is not delivered: it only ensures that a task runs for the partition.
    """
    buffer = pa.py_buffer(payload)
    batch_bytes = _CHUNK_BYTES * _CHUNKS_PER_BATCH
    address = (stream_id, sequence_number, partition_index, compute_partition_key(partition_index))
    for start in range(0, len(buffer) or 1, batch_bytes):
        batch_buffer = buffer[start : start + batch_bytes]
        chunk_starts = np.arange(0, len(batch_buffer) or 1, _CHUNK_BYTES)
        chunk_count = len(chunk_starts)
        offsets = pa.py_buffer(np.append(chunk_starts, len(batch_buffer)).astype(np.int32))
        chunks = pa.Array.from_buffers(pa.binary(), chunk_count, [None, offsets, batch_buffer])
        address_columns = [[value] * chunk_count for value in address]
        chunk_indices = start // _CHUNK_BYTES + np.arange(chunk_count)
        yield pa.record_batch([*address_columns, chunk_indices, chunks], schema=schema)


def group_by_partition(
    batches: Iterable[pa.RecordBatch], is_contiguous: bool
) -> Iterator[tuple[int, MessageBuffer]]:
    """Yield each partition index with its messages.

    If `is_contiguous`, the rows of a partition are adjacent, and only one partition is buffered at
    a time. Otherwise all are buffered, and yielded in index order.
    """
    address_names = ("partition_index", "stream_id", "sequence_number", "chunk_index")
    buffers: dict[int, MessageBuffer] = {}
    for batch in batches:
        address_columns = [batch[name].to_pylist() for name in address_names]
        rows = zip(*address_columns, batch["payload"], strict=True)
        for partition_index, stream_id, sequence_number, chunk_index, payload in rows:
            if partition_index not in buffers:
                if is_contiguous and buffers:
                    yield buffers.popitem()
                buffers[partition_index] = defaultdict(lambda: defaultdict(dict))
            if len(chunk := payload.as_buffer()):
                buffers[partition_index][stream_id][sequence_number][chunk_index] = chunk
    for partition_index in sorted(buffers):
        yield partition_index, buffers.pop(partition_index)


def pop_messages(buffer: MessageBuffer, stream_id: str) -> list:
    """Remove a stream from `buffer` and return its values in order, freeing each payload."""
    payloads = buffer.pop(stream_id, {})
    values = []
    for sequence_number in sorted(payloads):
        chunks = payloads.pop(sequence_number)
        values.append(pickle.loads(b"".join(chunks[index] for index in range(len(chunks)))))
    return values


def compute_partition_key(partition_index: int) -> int:
    """Return the int32 that Spark hashes to `partition_index`.

    Repartitioning by this key gives every index a Spark partition of its own. The function inverts
    the steps of MurmurHash3 (x86, 32 bits), from the last to the first.
    """

    def invert_multiply(value: int, factor: int) -> int:
        return value * pow(factor, -1, _UINT32_MODULUS) % _UINT32_MODULUS

    def rotate_right(value: int, bit_count: int) -> int:
        return (value >> bit_count | value << 32 - bit_count) % _UINT32_MODULUS

    # The finalization mix, which starts with an XOR of the input length, 4.
    value = invert_multiply(partition_index ^ partition_index >> 16, 0xC2B2AE35)
    value = invert_multiply(value ^ value >> 13 ^ value >> 26, 0x85EBCA6B)
    value = value ^ value >> 16 ^ 4
    # The state update.
    value = rotate_right(invert_multiply(value - 0xE6546B64, 5), 13) ^ _SPARK_HASH_SEED
    # The key mix.
    value = invert_multiply(rotate_right(invert_multiply(value, 0x1B873593), 15), 0xCC9E2D51)
    return value - _UINT32_MODULUS if value >= _UINT32_MODULUS // 2 else value
