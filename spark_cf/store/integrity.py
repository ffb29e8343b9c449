"""Verification of a data directory's files, which needs neither a backend nor memory for a table.

A load also verifies the decoded content, in `store.tables`.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from spark_cf.engine import parquet
from spark_cf.errors import DamageError
from spark_cf.files import DirectoryEntry, Location
from spark_cf.store.local_disk import sync_paths
from spark_cf.store.manifest import DataFiles

_CRC_CHUNK_BYTES = 2**22
# A larger remote directory is verified by its size, since the driver would have to download it.
_MAX_DOWNLOAD_BYTES = 2**28


def seal_files(directory: Location, data_files: DataFiles) -> DataFiles:
    """Flush the new `directory` to the disk, and return `data_files` with its size and CRC."""
    entries = _list_files(directory)
    sync_paths(*(entry.location for entry in entries), directory)
    return data_files.replace(
        byte_count=sum(entry.size for entry in entries),
        crc32=_compute_crc32(directory.local_path) if directory.local_path else None,
    )


def verify_size(directory: Location, data_files: DataFiles) -> None:
    """Raise DamageError if a file is missing or truncated. This normally reads only a listing."""
    byte_count = _measure_files(directory)
    if byte_count == data_files.byte_count:
        return
    if data_files.byte_count is None and not directory.local_path:
        return
    # Without a recorded size, or if another tool has encoded the rows again, the footers decide.
    _verify_row_count(directory, data_files, count_rows(directory))


def verify_content(directory: Location, data_files: DataFiles) -> None:
    """Raise DamageError unless the files are as they were written."""
    verify_size(directory, data_files)
    if directory.local_path and data_files.crc32 is not None:
        with parquet.wrap_read_errors(str(directory)):
            crc32 = _compute_crc32(directory.local_path)
        if crc32 != data_files.crc32:
            raise DamageError(f"{directory} is damaged: its files do not match their checksum.")
    elif directory.local_path or _measure_files(directory) <= _MAX_DOWNLOAD_BYTES:
        row_count = 0
        with _open_files(directory) as paths:
            for path in paths:  # Decoding verifies the page checksums.
                row_count += sum(map(len, parquet.open_parquet_file(path).iter_batches()))
        _verify_row_count(directory, data_files, row_count)


def count_rows(directory: Location) -> int:
    """Return the number of rows that the files' footers declare."""
    with _open_files(directory) as paths:
        return sum(pq.read_metadata(path).num_rows for path in paths)


def _verify_row_count(directory: Location, data_files: DataFiles, row_count: int) -> None:
    if row_count != data_files.row_count:
        raise DamageError(
            f"{directory} is damaged: it has {row_count:,} rows, and should have "
            f"{data_files.row_count:,}."
        )


def _measure_files(directory: Location) -> int:
    entries = _list_files(directory)
    if not entries:
        parquet.require_directory(directory)
    return sum(entry.size for entry in entries)


def _list_files(directory: Location) -> list[DirectoryEntry]:
    entries = directory.list_entries()
    return [entry for entry in entries if Path(entry.location.name).match(parquet.FILE_PATTERN)]


@contextmanager
def _open_files(directory: Location) -> Iterator[list[Path]]:
    with parquet.wrap_read_errors(str(directory)), directory.open_local_copy() as local_directory:
        yield sorted(local_directory.glob(parquet.FILE_PATTERN))


def _compute_crc32(directory: Path) -> int:
    crc32 = 0
    for path in sorted(directory.glob(parquet.FILE_PATTERN)):
        with path.open("rb") as file:
            while chunk := file.read(_CRC_CHUNK_BYTES):
                crc32 = zlib.crc32(chunk, crc32)
    return crc32
