"""Reading and writing partitioned Arrow tables as a directory of Parquet files.

Spark's reader and writer convert row by row, so the tasks use pyarrow where possible: if they share
the driver's disk, or if the files' bytes can be routed through the driver. Routing is also the
fallback for a location that the workers cannot access.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_cf.engine.backend import Backend
from spark_cf.engine.columns import Columns, concat_rows
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned, PartitionIndices
from spark_cf.errors import DamageError
from spark_cf.files import Location

FILE_PATTERN = "part-*.parquet"

_BATCH_ROWS = 8192
_DICTIONARY_COLUMNS = ("user", "item", "rating", "kind", "batch", "copy")
# Compressing factors and timestamps too would save little space, and take a third of the time.
_DEFAULT_COMPRESSION = dict.fromkeys(
    ("id", "user", "item", "weight", "user_missing.list.element", "item_missing.list.element"),
    "snappy",
)


def write_partitions(
    backend: Backend,
    partitions: Partitioned,
    to_tables: Callable[[Any], Iterable[pa.Table]],
    directory: Location,
    route_through_driver: bool = True,
    compression: str | dict[str, str] = _DEFAULT_COMPRESSION,
) -> None:
    """Write `partitions` as Parquet files in the new `directory`.

    Args:
        backend: Runs the tasks.
        partitions: The data to write.
        to_tables: Converts a partition to at least one Arrow table.
        directory: The output directory.
        route_through_driver: Whether the encoded bytes may pass through the driver's memory.
        compression: One codec, or a codec for each column to compress. Spark's writer ignores it.
    """
    shares_driver_disk = backend.shares_driver_disk or isinstance(partitions, LocalPartitioned)
    if not (shares_driver_disk or route_through_driver) and backend.can_access(directory):
        tables = partitions.map(lambda partition: list(to_tables(partition)))
        backend.write_parquet(tables, directory)
        return

    with directory.stage_directory() as staging_directory:

        def get_file_path(index: int) -> Path:
            return staging_directory / f"part-{index:05d}.parquet"

        def write_file(partition: Any, index: int) -> None:
            _write_tables(to_tables(partition), get_file_path(index), compression)

        def encode_partition(partition: Any) -> bytes:
            buffer = io.BytesIO()
            _write_tables(to_tables(partition), buffer, compression)
            return buffer.getvalue()

        if shares_driver_disk:
            partitions.map(write_file, PartitionIndices(partitions.partition_count)).collect()
        else:
            file_contents = backend.iterate_partitions(partitions.map(encode_partition))
            for index, content in enumerate(file_contents):
                get_file_path(index).write_bytes(content)


def _write_tables(
    tables: Iterable[pa.Table], sink: Path | io.BytesIO, compression: str | dict[str, str]
) -> None:
    remaining_tables = iter(tables)
    first_table = next(remaining_tables)
    with pq.ParquetWriter(
        sink,
        first_table.schema,
        use_dictionary=[name for name in _DICTIONARY_COLUMNS if name in first_table.column_names],
        compression=compression,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for table in chain([first_table], remaining_tables):
            writer.write_table(table)


def read_partitions(
    backend: Backend,
    directory: Location,
    parse: Callable[[pa.Table], Any],
    on_driver: bool,
    route_through_driver: bool,
    partition_count: int,
) -> Partitioned[Iterable]:
    """Read `directory` in non-empty chunks, and return each partition's parsed chunks.

    Args:
        backend: Runs the tasks.
        directory: A directory from `write_partitions`.
        parse: Converts one chunk.
        on_driver: Whether to decode on the driver, and leave the result there.
        route_through_driver: Whether the encoded bytes may pass through the driver's memory.
        partition_count: The number of partitions to distribute the chunks over, round-robin.
    """
    allow_paths = on_driver or backend.shares_driver_disk
    uses_pyarrow = route_through_driver or on_driver or (allow_paths and directory.local_path)
    if not uses_pyarrow and backend.can_access(directory):
        return _read_with_backend(backend, directory, parse, partition_count)
    directory_name = str(directory)  # A Location may hold a JVM object, which cannot be pickled.
    files = list_parquet_files(directory, allow_paths)

    def decode_files(partition_files: list[Path | bytes]) -> Iterator:
        for file in partition_files:
            with wrap_read_errors(directory_name):
                yield parse(open_parquet_file(file).read(use_threads=False))

    file_partitions = LocalPartitioned(
        [files[index::partition_count] for index in range(partition_count)]
    )
    if on_driver:
        return file_partitions.map(lambda partition_files: list(decode_files(partition_files)))
    return backend.parallelize(file_partitions).map(decode_files)


def _read_with_backend(
    backend: Backend, directory: Location, parse: Callable[[pa.Table], Any], partition_count: int
) -> Partitioned[Iterable]:
    require_directory(directory)

    def assign_partition(chunks: Iterable, source_index: int) -> Iterator[tuple[int, Any]]:
        return ((source_index % partition_count, chunk) for chunk in chunks)

    parsed = backend.read_parquet(directory, parse)
    records = parsed.map(assign_partition, PartitionIndices(parsed.partition_count))
    return records.shuffle(iter, list, partition_count)


def read_columns(directory: Location, parse: Callable[[pa.RecordBatch], Columns]) -> Columns:
    """Read all of `directory` on the driver, applying `parse` to each record batch.

    NumPy columns are preallocated and filled in place, so that memory holds only one copy.
    """
    files = list_parquet_files(directory)
    with wrap_read_errors(str(directory)):
        file_row_counts = (open_parquet_file(file).metadata.num_rows for file in files)
        *file_offsets, row_count = accumulate(file_row_counts, initial=0)
        if not row_count:
            raise OSError("it has no rows")
        first_row = parse(next(open_parquet_file(files[0]).iter_batches(1, use_threads=False)))
        numpy_columns = {
            name: np.empty((row_count, *values.shape[1:]), values.dtype)
            for name, values in first_row.items()
            if isinstance(values, np.ndarray)
        }

        def load_file(file: Path | bytes, offset: int) -> list[Columns]:
            """Fill `numpy_columns` from `offset`, and return each batch's Arrow columns."""
            arrow_chunks = []
            for batch in open_parquet_file(file).iter_batches(_BATCH_ROWS, use_threads=False):
                batch_columns = parse(batch)
                for name, array in numpy_columns.items():
                    array[offset : offset + len(batch)] = batch_columns.pop(name)
                arrow_chunks.append(batch_columns)
                offset += len(batch)
            return arrow_chunks

        chunks_by_file = LocalPartitioned(files).map(load_file, LocalPartitioned(file_offsets))
        columns = numpy_columns | concat_rows(list(chain(*chunks_by_file.collect())))
        if any(len(values) != row_count for values in columns.values()):
            raise OSError(f"it has fewer than the {row_count:,} rows that its footers declare")
    return columns


def open_parquet_file(file: Path | bytes) -> pq.ParquetFile:
    """Open an element of `list_parquet_files`, with page checksums verified."""
    source = pa.BufferReader(file) if isinstance(file, bytes) else file
    return pq.ParquetFile(source, memory_map=True, page_checksum_verification=True)


def list_parquet_files(directory: Location, allow_paths: bool = True) -> list[Path | bytes]:
    """List the files in `directory` that have rows.

    Return their paths if `directory` is local and `allow_paths` is true, and otherwise their bytes.
    """
    require_directory(directory)
    with wrap_read_errors(str(directory)), directory.open_local_copy() as local_directory:
        paths = sorted(local_directory.glob(FILE_PATTERN))
        paths = [path for path in paths if pq.read_metadata(path).num_rows]
        if directory.local_path and allow_paths:
            return list(paths)
        return [path.read_bytes() for path in paths]


@contextmanager
def wrap_read_errors(directory_name: str) -> Iterator[None]:
    """Convert every error that a corrupt byte can cause in a decoder to a DamageError."""
    try:
        yield
    except (DamageError, MemoryError, PermissionError):
        raise  # The last two say nothing about the data, so they must not trigger a recovery.
    except (pa.ArrowException, OSError, ValueError, KeyError, StopIteration) as error:
        raise DamageError(f"{directory_name} is damaged: {error}") from None


def require_directory(directory: Location) -> None:
    if not directory.exists():
        raise DamageError(f"{directory} is missing.")
