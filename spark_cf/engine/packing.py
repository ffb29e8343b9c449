"""Lossless compression of long arrays for pickling.

Sending bytes through the JVM costs more than compressing them. The functions return objects to
pickle in place of the arrays; unpickling restores the arrays.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.kernels.hashing import compute_group_offsets

_MIN_PACKED_LENGTH = 10_000
_SAMPLE_SIZE = 1000
_MAX_DISTINCT_IN_SAMPLE = 128
_MAX_DICTIONARY_SIZE = 256  # Dictionary indices are uint8.
_MIN_MEAN_RUN_LENGTH = 8  # A run length takes 8 bytes.


class _PackedArray:
    """An object that unpickles as the array `unpack(*arguments)`."""

    def __init__(self, unpack: Callable[..., np.ndarray], *arguments: Any) -> None:
        self._unpack = unpack
        self._arguments = arguments

    def __reduce__(self) -> tuple:
        return self._unpack, self._arguments


def pack_values(values: np.ndarray | None) -> Any:
    """Compress floating-point `values` if possible, and otherwise return them unchanged.

    Ratings have few distinct values, so they are dictionary-encoded. Timestamps are usually whole
    seconds, so they are sent as uint32.
    """
    if values is None or len(values) < _MIN_PACKED_LENGTH or values.dtype.kind != "f":
        return values
    sample = values[:: len(values) // _SAMPLE_SIZE]
    if len(np.unique(sample)) <= _MAX_DISTINCT_IN_SAMPLE:
        encoded = pa.array(values).dictionary_encode()
        if len(encoded.dictionary) <= _MAX_DICTIONARY_SIZE:
            indices = encoded.indices.to_numpy().astype(np.uint8)
            return _PackedArray(np.take, encoded.dictionary.to_numpy(), indices)
    if values.dtype == np.float64:
        with np.errstate(invalid="ignore"):
            integers = values.astype(np.uint32)
        if (integers == values).all():
            return _PackedArray(np.asarray, integers, values.dtype)
    return values


def pack_indices(indices: np.ndarray, group_count: int) -> Any:
    """Run-length encode `indices`, which are below `group_count`, if they are long and sorted."""
    min_length = max(_MIN_PACKED_LENGTH, _MIN_MEAN_RUN_LENGTH * group_count)
    if len(indices) < min_length or (indices[1:] < indices[:-1]).any():
        return indices
    run_lengths = np.diff(compute_group_offsets(indices, group_count))
    return _PackedArray(np.repeat, np.arange(group_count, dtype=indices.dtype), run_lengths)
