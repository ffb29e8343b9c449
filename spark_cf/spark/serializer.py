"""The serializer that moves a partition between Python and the JVM as slices of its arrays.

A partition sent as one pickle is copied into newly allocated memory three times on its way to a
task. Slicing saves 44% of a fit of a million users (`python -m benchmarks.shortcuts slices`).

Every partition becomes 1 + `_SLICE_COUNT` JVM elements, so that any two RDDs can be zipped:

    header     int64 buffer count, int64 size of each buffer, then the pickle without its buffers
    slice i    the i-th of `_SLICE_COUNT` equal slices of every buffer, concatenated

This module builds on `pyspark.serializers`, which is not a public API.
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pyspark import cloudpickle
from pyspark.serializers import Serializer, SpecialLengths, read_int, write_int

_SLICE_COUNT = 16
_MIN_SLICED_BYTES = 2**16  # A smaller buffer stays in the pickle.
_PICKLE_PROTOCOL = 5  # The first with out-of-band buffers.
_SIZE_DTYPE = np.dtype("<i8")


class _Header(NamedTuple):
    pickled_partition: memoryview
    buffer_sizes: np.ndarray


class SlicedSerializer(Serializer):
    """A PySpark serializer for the format above.

    With `zipped_count`, it reads that many zipped RDDs and yields lists of their partitions.
    """

    def __init__(self, zipped_count: int | None = None) -> None:
        self.zipped_count = zipped_count
        self._min_sliced_bytes = _MIN_SLICED_BYTES  # Workers use the driver's value.

    def dump_stream(self, iterator: Iterable, stream: Any) -> None:
        for partition in iterator:
            for element in _split_into_elements(partition, self._min_sliced_bytes):
                write_int(sum(map(len, element)), stream)
                for segment in element:
                    stream.write(segment)

    def load_stream(self, stream: Any) -> Iterator:
        while headers := _read_headers(stream, self.zipped_count or 1):
            buffer_lists = [
                [np.empty(size, np.uint8) for size in header.buffer_sizes] for header in headers
            ]
            for slice_index in range(_SLICE_COUNT):
                for buffers in buffer_lists:
                    _read_slices(stream, _slice_buffers(buffers, slice_index))
            partitions = [
                pickle.loads(header.pickled_partition, buffers=buffers)
                for header, buffers in zip(headers, buffer_lists, strict=True)
            ]
            yield partitions if self.zipped_count else partitions[0]


def _split_into_elements(partition: Any, min_sliced_bytes: int) -> list[list]:
    """Return the JVM elements of `partition`, each as a list of byte segments."""
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < min_sliced_bytes:
            return True
        buffers.append(buffer.raw())
        return False

    pickled_partition = cloudpickle.dumps(partition, _PICKLE_PROTOCOL, keep_in_band)
    sizes = np.array([len(buffers), *map(len, buffers)], _SIZE_DTYPE).tobytes()
    slices = [_slice_buffers(buffers, slice_index) for slice_index in range(_SLICE_COUNT)]
    return [[sizes, pickled_partition], *slices]


def _slice_buffers(buffers: list, slice_index: int) -> list:
    """Return a view of slice `slice_index` of each buffer."""
    slices = []
    for buffer in buffers:
        start = len(buffer) * slice_index // _SLICE_COUNT
        stop = len(buffer) * (slice_index + 1) // _SLICE_COUNT
        slices.append(buffer[start:stop])
    return slices


def _read_slices(stream: Any, destinations: list[np.ndarray]) -> None:
    """Read one element from `stream` directly into `destinations`."""
    read_int(stream)  # The element's length, which the header already determines.
    for destination in destinations:
        read_bytes = stream.readinto(destination)
        if read_bytes != len(destination):
            raise EOFError(
                f"A partition from the JVM is truncated: read {read_bytes} of the "
                f"{len(destination)} bytes of a slice."
            )


def _read_headers(stream: Any, header_count: int) -> list[_Header]:
    """Read `header_count` headers, or return an empty list at the end of `stream`."""
    try:
        first_length = read_int(stream)
    except EOFError:  # On the driver, the JVM closes the socket.
        return []
    if first_length == SpecialLengths.END_OF_DATA_SECTION:  # In a worker, it sends this marker.
        return []
    headers = [_parse_header(stream.read(first_length))]
    for _ in range(header_count - 1):
        headers.append(_parse_header(stream.read(read_int(stream))))
    return headers


def _parse_header(content: bytes) -> _Header:
    count_bytes = _SIZE_DTYPE.itemsize
    buffer_count = int.from_bytes(content[:count_bytes], "little")
    buffer_sizes = np.frombuffer(content, _SIZE_DTYPE, buffer_count, offset=count_bytes)
    return _Header(memoryview(content)[count_bytes + buffer_sizes.nbytes :], buffer_sizes)
