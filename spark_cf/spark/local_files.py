"""Data transfer through temporary files in local mode, bypassing the JVM's heap.

`python -m benchmarks.shortcuts` measures each function. One that saves under 10% is not worth
keeping.
"""

from __future__ import annotations

import gc
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyspark import Broadcast, SparkContext

from spark_cf.engine.partitioned import Partitioned, PartitionIndices
from spark_cf.spark import internals
from spark_cf.spark.resources import is_local_master

ArrayChunks = dict[Any, list[np.ndarray]]  # For each name, the arrays to concatenate.

_GC_INTERVAL_BYTES = 2**30  # Bytes written between forced garbage collections in the JVM.
_ALIGNMENT_BYTES = 64  # One cache line.


def can_use_local_files(context: SparkContext) -> bool:
    """Return whether the workers share the driver's disk, and files need not be encrypted."""
    return is_local_master(context.master) and not internals.is_io_encrypted(context)


def transfer_through_files(
    context: SparkContext,
    partitions: Partitioned,
    parallelize: Callable[[Partitioned], Partitioned] | None,
) -> Partitioned:
    """Move `partitions` to the workers with `parallelize`, or to the driver if that is None.

    This saves 26% of a fit of 10M ratings on the driver.
    """
    with tempfile.TemporaryDirectory(dir=internals.get_temp_directory(context)) as directory:

        def write_partition(partition: Any, index: int) -> None:
            with Path(directory, str(index)).open("wb") as file:
                pickle.dump(partition, file, pickle.HIGHEST_PROTOCOL)

        def read_partition(index: int) -> Any:
            with Path(directory, str(index)).open("rb") as file:
                return pickle.load(file)

        indices = PartitionIndices(partitions.partition_count)
        partitions.map(write_partition, indices).collect()
        destination_indices = parallelize(indices) if parallelize else indices
        return destination_indices.map(read_partition).persist()


def concatenate_chunks(chunks: ArrayChunks) -> dict[Any, np.ndarray]:
    """Return one array for each name in `chunks`."""
    return {name: np.concatenate(arrays) for name, arrays in chunks.items()}


def broadcast_concatenated(context: SparkContext, chunks: ArrayChunks) -> Broadcast:
    """Broadcast `concatenate_chunks(chunks)`; in local mode, as a memory-mapped file.

    This saves 30% of loading a million users and scoring 3M pairs.
    """
    if chunks and can_use_local_files(context):
        return _array_files.create_broadcast(context, chunks)
    return context.broadcast(concatenate_chunks(chunks))


class _ArrayLayout(NamedTuple):
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _ArrayFile:
    """A file of named arrays. It unpickles as a dictionary of memory-mapped arrays."""

    path: Path
    layouts: dict[Hashable, _ArrayLayout]

    def __reduce__(self) -> tuple:
        return _map_arrays, (self.path, self.layouts)


def _write_arrays(chunks: ArrayChunks, directory: str) -> _ArrayFile:
    layouts = {}
    with tempfile.NamedTemporaryFile(dir=directory, suffix=".arrays", delete=False) as file:
        for name, arrays in chunks.items():
            dtype = arrays[0].dtype
            row_count = sum(map(len, arrays))
            layouts[name] = _ArrayLayout(file.tell(), dtype, (row_count, *arrays[0].shape[1:]))
            file.writelines(np.ascontiguousarray(array, dtype).reshape(-1).data for array in arrays)
            file.write(bytes(_ALIGNMENT_BYTES - file.tell() % _ALIGNMENT_BYTES))
        return _ArrayFile(Path(file.name), layouts)


def _map_arrays(path: Path, layouts: dict[Hashable, _ArrayLayout]) -> dict[Any, np.ndarray]:
    buffer = np.memmap(path, mode="c")  # Copy-on-write: kernels would copy a read-only array.
    return {
        name: np.ndarray(layout.shape, layout.dtype, buffer, layout.offset)
        for name, layout in layouts.items()
    }


class _ArrayFileRegistry:
    """The array files of this process. Each is deleted once no DataFrame uses its broadcast."""

    def __init__(self) -> None:
        self._references: dict[Path, internals.BroadcastWeakReference] = {}
        self._bytes_since_gc = 0
        self._lock = threading.Lock()

    def create_broadcast(self, context: SparkContext, chunks: ArrayChunks) -> Broadcast:
        with self._lock:
            self._delete_unused_files()
            array_file = _write_arrays(chunks, internals.get_temp_directory(context))
            self._bytes_since_gc += array_file.path.stat().st_size
            broadcast = context.broadcast(array_file)
            self._references[array_file.path] = internals.BroadcastWeakReference(broadcast)
        return broadcast

    def _delete_unused_files(self) -> None:
        if self._bytes_since_gc > _GC_INTERVAL_BYTES:
            gc.collect()
            internals.collect_jvm_garbage()
            self._bytes_since_gc = 0
        for path, reference in list(self._references.items()):
            # A missing file belonged to a JVM that has exited, which cannot be queried.
            if not path.exists() or reference.is_cleared():
                path.unlink(missing_ok=True)
                del self._references[path]


_array_files = _ArrayFileRegistry()
