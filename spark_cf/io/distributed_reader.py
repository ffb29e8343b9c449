"""What `io` needs from Spark. `spark_cf.spark.readers` implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from spark_cf.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

    from spark_cf.engine.backend import Backend
    from spark_cf.files import Location
    from spark_cf.io.input_splits import InputSplit, Scan, TextReadMode
    from spark_cf.io.parse_statistics import ParseStatistics
    from spark_cf.io.read_request import ReadRequest
    from spark_cf.io.source_rows import SourceRows
    from spark_cf.io.sources import LocatedFile, SourceFile


class SparkRequiredError(InputError):
    """A source that only Spark can read was requested from the local backend."""

    def __str__(self) -> str:
        return f"{super().__str__()} Run the command with --engine spark."


class DistributedReader(ABC):
    """Reads what pyarrow cannot reach, and parses in tasks what is too large for the driver."""

    @property
    @abstractmethod
    def max_driver_rows(self) -> int:
        """The maximum number of rows to keep on the driver."""

    @abstractmethod
    def has_table(self, name: str) -> bool:
        """Return whether the catalog has the table `name`."""

    @abstractmethod
    def get_catalog_hint(self, name: str) -> str:
        """Return text to append to the error for the missing table `name`. It may be empty."""

    @abstractmethod
    def scan_table(self, table: SourceFile, request: ReadRequest) -> Scan | None:
        """Scan a catalog table or a table directory. Return None if its connector is missing."""

    @abstractmethod
    def scan_files(
        self, file_format: str, files: list[LocatedFile], multiline: bool, request: ReadRequest
    ) -> Scan | None:
        """Scan JSON, ORC or Parquet `files` with a merged schema. Return None if it is empty."""

    @abstractmethod
    def scan_text(
        self, mode: TextReadMode, splits: list[InputSplit], locations: list[Location]
    ) -> Scan:
        """Scan the bytes of the delimited text at `locations`, which has one split a file."""

    @abstractmethod
    def can_run_in_tasks(self, scan: Scan) -> bool:
        """Return whether tasks can access the input of `scan`."""

    @abstractmethod
    def validate_in_tasks(self, scan: Scan, day_first: bool) -> ParseStatistics:
        """Parse all rows of `scan` in tasks, and return only the statistics."""

    @abstractmethod
    def read_rows(self, scans: list[Scan], schema: pa.Schema, day_first: bool) -> SourceRows:
        """Return the valid rows of `scans`, cast to `schema`, without keeping them in memory."""

    @abstractmethod
    def wrap_errors(self, source_name: str) -> AbstractContextManager[None]:
        """Convert Spark's errors about the source to InputError. Other errors propagate."""

    @abstractmethod
    def ignore_access_errors(self) -> AbstractContextManager[None]:
        """Suppress the errors of the file systems that Spark provides."""


@runtime_checkable
class _ReaderFactory(Protocol):
    def create_source_reader(self) -> DistributedReader: ...


def get_distributed_reader(backend: Backend) -> DistributedReader | None:
    """Return the reader of `backend`, or None if it reads everything in this process."""
    return backend.create_source_reader() if isinstance(backend, _ReaderFactory) else None
