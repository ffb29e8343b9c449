"""`SlicedSerializer` round-trips partitions through the JVM's framing."""

import io
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.serializers import NoOpSerializer

from spark_cf.spark.serializer import SlicedSerializer

ROW_COUNTS = [0, 1, 17, 20_000, 70_001]


def create_partition(row_count):
    matrix = np.random.default_rng(row_count).random((row_count, 3), np.float32)
    return {
        "contiguous": matrix,
        "transposed": matrix.T,
        "strided": matrix[::2, 1],
        "ids": pa.array(map(str, range(row_count)), pa.string()),
    }


def serialize_to_elements(partition):
    """Return the byte arrays that the JVM would hold for `partition`."""
    stream = io.BytesIO()
    SlicedSerializer().dump_stream([partition], stream)
    stream.seek(0)
    return list(NoOpSerializer().load_stream(stream))


def frame_elements(elements):
    """Return the bytes that the JVM would send to Python for `elements`."""
    stream = io.BytesIO()
    NoOpSerializer().dump_stream(elements, stream)
    return stream.getvalue()


@given(st.lists(st.sampled_from(ROW_COUNTS), min_size=1, max_size=3))
def test_load_stream_returns_equal_writable_arrays_for_zipped_partitions(row_counts):
    partitions = list(map(create_partition, row_counts))
    zipped_elements = chain.from_iterable(zip(*map(serialize_to_elements, partitions), strict=True))
    stream = io.BytesIO(frame_elements(zipped_elements))
    (loaded_partitions,) = SlicedSerializer(len(partitions)).load_stream(stream)
    for actual, expected in zip(loaded_partitions, partitions, strict=True):
        assert actual["contiguous"].flags.writeable
        for name, expected_values in expected.items():
            np.testing.assert_array_equal(actual[name], expected_values)


def test_load_stream_raises_eof_error_for_truncated_stream():
    content = frame_elements(serialize_to_elements(create_partition(70_001)))
    with pytest.raises(EOFError, match="truncated"):
        list(SlicedSerializer().load_stream(io.BytesIO(content[:-10])))
