"""Writes a job's rows as Parquet, CSV, JSON or Delta, with pyarrow.

An `Output` is a destination. It replaces only what spark-cf itself wrote there, and is validated
when it is opened, so that a job fails before it does its work. `OutputRows` writes the files.
`spark_cf.spark.writers` adds catalog tables, and rows that are in a DataFrame.
"""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import pyarrow as pa

from spark_cf.engine.backend import Backend
from spark_cf.engine.columns import cast_to_schema
from spark_cf.engine.parquet import write_partitions
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.files import Location, translate_disk_full
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.io.output_marker import OutputMarker
from spark_cf.io.sources import looks_like_table
from spark_cf.io.text_formats import TextChunk, TextFormat, encode_header, encode_rows

_FORMAT_BY_EXTENSION = {"csv": "csv", "json": "json", "jsonl": "json", "delta": "delta"}
_SUCCESS_FILE = "_SUCCESS"
_DELTA_MARKER_FILE = "_spark-cf"  # VACUUM does not delete a name that starts with an underscore.


class OutputRows(ABC):
    """Rows that can write themselves to files."""

    @abstractmethod
    def write_parquet(self, directory: Location) -> None:
        """Write Parquet files and a _SUCCESS file to the new `directory`."""

    @abstractmethod
    def write_text(self, directory: Location, text_format: TextFormat) -> int:
        """Write one file, `part-*`, to the new `directory`. Return the number of escaped cells."""

    def write_delta(self, directory: Location) -> None:
        """Replace the rows and the schema of the Delta table at `directory` in one commit."""
        # These are slow to import, and needed only here.
        import deltalake
        from pyarrow import dataset

        # Staging keeps the commit from starting until every row has been computed.
        with _open_staging_path(directory, "_") as staging_directory:
            self.write_parquet(staging_directory)
            with staging_directory.open_local_copy() as local_directory:
                batches = dataset.dataset(local_directory).scanner().to_reader()
                deltalake.write_deltalake(
                    str(directory), batches, mode="overwrite", schema_mode="overwrite"
                )


class ArrowOutputRows(OutputRows):
    """Partitions of Arrow tables, whose columns are matched to `schema` by position and cast."""

    def __init__(
        self, backend: Backend, partitions: Partitioned[Iterable[pa.Table]], schema: pa.Schema
    ) -> None:
        self.backend = backend
        self.partitions = partitions
        self.schema = schema

    def write_parquet(self, directory: Location) -> None:
        to_tables = partial(_concat_tables, self.schema)
        write_partitions(self.backend, self.partitions, to_tables, directory, compression="snappy")
        (directory / _SUCCESS_FILE).write_bytes(b"")

    def write_text(self, directory: Location, text_format: TextFormat) -> int:
        tables = chain.from_iterable(self.backend.iterate_partitions(self.partitions))
        chunks = chain.from_iterable(
            encode_rows(text_format, cast_to_schema(self.schema, table)) for table in tables
        )
        return write_text_chunks(directory, encode_header(text_format, self.schema), chunks)


def write_text_chunks(directory: Location, header: str | None, chunks: Iterable[TextChunk]) -> int:
    """Implement `OutputRows.write_text` on the driver, given the encoded `header` and `chunks`."""
    escaped_count = 0
    with (
        directory.stage_directory() as local_directory,
        (local_directory / "part-00000").open("w", encoding="utf-8", newline="") as file,
    ):
        if header:
            file.write(f"{header}\n")
        for chunk in chunks:
            file.write(f"{chunk.text}\n")
            escaped_count += chunk.escaped_count
    return escaped_count


class Output(ABC):
    """A destination for rows. `target` is its path or table name."""

    target: Location | str

    def write_rows(self, rows: OutputRows) -> int:
        """Replace the output with `rows`. Return the number of CSV cells escaped as formulas.

        Raises:
            SparkCFError: If the storage is full.
        """
        with translate_disk_full(self.target):
            return self._replace_rows(rows)

    @abstractmethod
    def _replace_rows(self, rows: OutputRows) -> int:
        """Implement `write_rows`."""


class FileOutput(Output):
    """A Parquet directory or a single file.

    Raises:
        InputError: If `path` exists and is neither empty nor an unchanged output.
    """

    target: Location

    def __init__(self, backend: Backend, path: str, output_format: str | None = None) -> None:
        self.target = backend.locate(path)
        self.format = output_format or _infer_format(self.target)
        self._marker = OutputMarker(self.target)
        self._marker.require_replaceable()

    def write_bytes(self, content: bytes) -> None:
        """Replace the output with a file that holds `content`."""
        with (
            translate_disk_full(self.target),
            _open_staging_path(self.target.parent, f"{self.target.name}.") as staging_file,
        ):
            staging_file.write_bytes(content)
            self._replace_target(staging_file)

    def _replace_rows(self, rows: OutputRows) -> int:
        with _open_staging_path(self.target.parent, f"{self.target.name}.") as staging_directory:
            if self.format == "parquet":
                rows.write_parquet(staging_directory)
                self._replace_target(staging_directory)
                return 0
            escaped_count = rows.write_text(staging_directory, cast(TextFormat, self.format))
            files = (entry.location for entry in staging_directory.list_entries())
            self._replace_target(next(file for file in files if file.name.startswith("part-")))
            return escaped_count

    def _replace_target(self, staged_output: Location) -> None:
        """Delete the previous output, and move the complete `staged_output` to its path."""
        if staged_output.local_path:
            delete_hadoop_checksums(staged_output.local_path)
        with self._marker.record_replacement(staged_output):
            # This goes first, because an object store deletes a directory one file at a time.
            (self.target / _SUCCESS_FILE).delete()
            self.target.delete()
            if staged_output.local_path:
                (self.target.parent / f".{self.target.name}.crc").delete()
            if not staged_output.rename(self.target):
                raise OSError(f"Could not rename {staged_output} to {self.target}.")


class DeltaOutput(Output):
    """A Delta table at a path. A reader gets either all the old rows or all the new ones.

    Raises:
        InputError: If `directory` has files and no marker file.
    """

    target: Location

    def __init__(self, directory: Location) -> None:
        self.target = directory
        if directory.list_entries() and not (directory / _DELTA_MARKER_FILE).exists():
            raise InputError(
                f"{directory} exists and is not a Delta output of spark-cf. Choose another path, "
                f"or allow a Delta table to be replaced by creating {_DELTA_MARKER_FILE} in it."
            )

    def _replace_rows(self, rows: OutputRows) -> int:
        (self.target / _DELTA_MARKER_FILE).write_bytes(b"")
        rows.write_delta(self.target)
        return 0


def is_catalog_output(name: str, output_format: str | None) -> bool:
    """Return whether the output `name` is a catalog table, as opposed to a path."""
    return output_format == "table" or (output_format is None and looks_like_table(name))


def open_output(backend: Backend, name: str, output_format: str | None = None) -> Output:
    """Open the output at the path `name`.

    By default the format is Delta if a Delta table is there, and else follows the extension.

    Raises:
        SparkRequiredError: If `name` is a catalog table.
        InputError: If the path holds something that spark-cf did not write.
    """
    if is_catalog_output(name, output_format):
        raise SparkRequiredError(
            f"Only Spark writes the catalog table {name}. (For a directory, write ./{name}.)"
        )
    location = backend.locate(name)
    if output_format is None:
        is_delta_table = (location / "_delta_log").exists()
        output_format = "delta" if is_delta_table else _infer_format(location)
    if output_format == "delta":
        return DeltaOutput(location)
    return FileOutput(backend, name, output_format)


def delete_hadoop_checksums(directory: Path) -> None:
    """Delete the .crc files in `directory`, with which Hadoop would reject an edited file."""
    for checksum_file in directory.glob(".*.crc"):
        checksum_file.unlink()


def _infer_format(location: Location) -> str:
    _, dot, extension = location.name.lower().rpartition(".")
    return _FORMAT_BY_EXTENSION.get(extension, "parquet") if dot else "parquet"


@contextmanager
def _open_staging_path(parent: Location, prefix: str) -> Iterator[Location]:
    """Yield a unique path under `parent`, and delete whatever is there afterwards."""
    location = parent / f"{prefix}{uuid.uuid4().hex[:8]}.tmp"
    try:
        yield location
    finally:
        location.delete()


def _concat_tables(schema: pa.Schema, tables: Iterable[pa.Table]) -> list[pa.Table]:
    """Return one table, even for an empty partition, so that row groups are large."""
    typed_tables = [cast_to_schema(schema, table) for table in tables]
    return [pa.concat_tables(typed_tables) if typed_tables else schema.empty_table()]
