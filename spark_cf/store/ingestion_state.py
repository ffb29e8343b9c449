"""What a store's jobs have read: the inferred schema, the files and the Delta table versions.

Paths and names are for display, and `erase` may redact them. Digests identify them.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from spark_cf.events.batch_log import BatchLog, digest_source_name
from spark_cf.frozen_model import FrozenModel

_DIGEST_HEX_DIGITS = 32
_HIVE_PARTITION_PATTERN = re.compile(r"/([^/]+=[^/]*)(?=/)")


def digest_path(path: str) -> str:
    return hashlib.sha256(path.encode(errors="surrogateescape")).hexdigest()[:_DIGEST_HEX_DIGITS]


def digest_partition_values(uri: str) -> str:
    """Return a digest of the `name=value` directories in `uri`, or "" if it has none."""
    partition_path = "/".join(_HIVE_PARTITION_PATTERN.findall(uri))
    return digest_path(partition_path) if partition_path else ""


class ProcessedFile(FrozenModel):
    """An input file as it was when a job read it, or set it aside."""

    path: str
    path_digest: str = ""
    size: int
    modified_ms: int
    sha256: str  # Empty if the file was part of a training input that was too large to hash.
    # Partition values are data, so equal bytes in two partitions are different content.
    partition_digest: str = ""
    # The source that has the file's rows in the event log. Formats 1 and 2 did not record it.
    source_name: str = ""
    source_digest: str = ""
    # For a part file of a Spark write, the digest of the directory that was written to.
    directory_digest: str = ""
    # The update batch that applied this content. None if `train` read it, or it changed nothing.
    batch_id: str | None = None
    # How --accept or --replace resolved this content, so that a later `train` need not ask again.
    resolution: Literal["hold", "new", "duplicate"] = "hold"
    # Whether it was set aside or dropped, in which case `train` skips it too.
    is_excluded: Annotated[bool, Field(alias="is_refused")] = False

    @model_validator(mode="before")
    @classmethod
    def _add_path_digests(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("path_digest"):
            return values
        return values | {
            "path_digest": digest_path(values["path"]),
            "partition_digest": digest_partition_values(values["path"]),
        }

    @property
    def content_key(self) -> tuple[str, str]:
        return self.sha256, self.partition_digest

    @property
    def is_redacted(self) -> bool:
        return digest_path(self.path) != self.path_digest


class TableCursor(FrozenModel):
    """The last version of a Delta table that a job applied."""

    source_name: str
    source_digest: str
    table_id: str  # Empty if the log has neither its first commit nor a Parquet checkpoint.
    version: int
    # A table that was restored from a backup keeps its id, and reuses version numbers.
    commit_digest: str
    batch_id: str | None = None  # As in `ProcessedFile`.


class IngestionState(FrozenModel):
    """How the store's jobs read their input, and how much of it they have processed."""

    inferred_schema: Annotated[dict[str, Any] | None, Field(alias="reading")] = None
    # Oldest first. A path has a record of its applied content, and one for each excluded content.
    files: tuple[ProcessedFile, ...] = ()
    tables: tuple[TableCursor, ...] = ()

    def get_cursor(self, source_digest: str) -> TableCursor | None:
        return next((table for table in self.tables if table.source_digest == source_digest), None)

    def with_cursors(self, cursors: Iterable[TableCursor]) -> IngestionState:
        cursor_by_source = {cursor.source_digest: cursor for cursor in (*self.tables, *cursors)}
        return self.replace(tables=tuple(cursor_by_source.values()))

    def with_files(self, files: Iterable[ProcessedFile]) -> IngestionState:
        """Add `files`. Applying a content at a path ends that content's exclusion there."""
        file_by_key: dict[tuple[str, str | None], ProcessedFile] = {}
        for file in (*self.files, *files):
            key = (file.path_digest, file.sha256 if file.is_excluded else None)
            file_by_key.pop((file.path_digest, file.sha256), None)
            file_by_key.pop(key, None)
            file_by_key[key] = file
        return self.replace(files=tuple(file_by_key.values()))

    def without_paths(self, path_digests: Collection[str]) -> IngestionState:
        """Remove the records of applied content at these paths. Exclusions remain."""
        files = (
            file for file in self.files if file.is_excluded or file.path_digest not in path_digests
        )
        return self.replace(files=tuple(files))

    def merge(self, later: IngestionState) -> IngestionState:
        """Add the schema and the records of `later`, which take precedence."""
        merged = self.replace(inferred_schema=later.inferred_schema or self.inferred_schema)
        return merged.with_files(later.files).with_cursors(later.tables)

    def redact_paths(self, redact: Callable[[str], str]) -> IngestionState:
        """Apply `redact` to every displayed path and source name, and keep their digests."""
        files = (
            file.replace(path=redact(file.path), source_name=redact(file.source_name))
            for file in self.files
        )
        tables = (table.replace(source_name=redact(table.source_name)) for table in self.tables)
        return self.replace(files=tuple(files), tables=tuple(tables))

    def exclude_dropped_sources(self, batch_log: BatchLog) -> IngestionState:
        """Exclude the files of each source whose batches in `batch_log` have all been dropped."""
        live_sources = {batch.source_digest for batch in batch_log.batches if not batch.is_dropped}
        dropped_batches = [
            batch for batch in batch_log.batches if batch.source_digest not in live_sources
        ]
        dropped_ids = {batch.batch_id for batch in dropped_batches}
        dropped_sources = {batch.source_digest for batch in dropped_batches}

        def is_dropped(file: ProcessedFile) -> bool:
            if file.source_digest:
                return file.batch_id in dropped_ids
            # Format 2 named a batch after its file, or after a directory above it.
            path_parts = file.path.removeprefix("file:").split("/")
            paths = accumulate(path_parts, "{}/{}".format)
            return not dropped_sources.isdisjoint(map(digest_source_name, paths))

        files = [
            file.replace(is_excluded=True) if is_dropped(file) else file for file in self.files
        ]
        return self.replace(files=()).with_files(files)

    def restore(
        self, later: IngestionState, later_log: BatchLog, restored_log: BatchLog
    ) -> IngestionState:
        """Return the state for a rollback to this one across a `train`.

        It takes from `later` the exclusions, and the records of the update batches that
        `restored_log` has. The next update therefore reads again every source that the undone
        training read, even if a later batch of it was restored, unless it is as recorded here.

        Args:
            later: The state of the version that is rolled back.
            later_log: The batch log of that version.
            restored_log: The batch log after the rollback.
        """
        trained_sources = {batch.source_digest for batch in later_log.batches if batch.is_training}
        batch_ids = {
            batch.batch_id
            for batch in restored_log.batches
            if batch.is_dropped or batch.source_digest not in trained_sources
        }
        files = (file for file in later.files if file.is_excluded or file.batch_id in batch_ids)
        cursors = (cursor for cursor in later.tables if cursor.batch_id in batch_ids)
        return self.with_files(files).with_cursors(cursors)
