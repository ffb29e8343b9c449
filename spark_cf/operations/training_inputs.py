"""What a store's ingestion state says about the sources of a training, and what it will record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spark_cf.errors import InputError
from spark_cf.events.reconciliation import Resolution
from spark_cf.files import DirectoryEntry, Location
from spark_cf.operations.delta_log import DeltaLog, is_delta_table
from spark_cf.operations.file_history import FileHistory
from spark_cf.operations.held_sources import HeldSources
from spark_cf.store.ingestion_state import IngestionState, TableCursor
from spark_cf.store.versions import Store

# A larger training input is identified by its paths, sizes and modification times alone.
_MAX_HASHED_BYTES = 2**30


class TrainingInputPlan:
    """The sources of a training, as they were before it read them.

    Attributes:
        excluded_names: The sources whose content was set aside or dropped, under any name.
        kept_source_names: Those, and their earlier names. Their rows in the log must be kept.
        held_names: The sources whose content `update` holds.
        resolutions: How an earlier `--accept` or `--replace` resolved each unchanged source.
        table_versions: The version to read of each Delta table, by its name.
    """

    def __init__(
        self,
        history: FileHistory,
        held_sources: HeldSources,
        files_by_source: dict[str, list[DirectoryEntry]],
        cursors: list[TableCursor],
    ) -> None:
        self._cursors = cursors
        self.table_versions = {cursor.source_name: cursor.version for cursor in cursors}
        self.excluded_names = [
            name for name, files in files_by_source.items() if history.is_excluded(files)
        ]
        self.kept_source_names = [
            kept_name
            for name in self.excluded_names
            for kept_name in (name, *history.list_excluded_source_names(files_by_source[name][0]))
        ]
        self.held_names = [
            name
            for name, files in files_by_source.items()
            if name not in self.excluded_names and held_sources.contains_files(history, files)
        ]
        self.held_names += [
            cursor.source_name for cursor in cursors if held_sources.contains_table(cursor)
        ]
        total_size = sum(file.size for files in files_by_source.values() for file in files)
        with_hash = total_size <= _MAX_HASHED_BYTES
        self._records_by_source = {
            name: [history.record_file(file, with_hash) for file in files]
            for name, files in files_by_source.items()
        }
        self.resolutions: dict[str, Resolution] = {
            name: records[0].resolution
            for name, records in self._records_by_source.items()
            if all(record.resolution != "hold" for record in records)
        }

    def to_state(
        self, inferred_schema: dict[str, Any] | None, resolutions: Mapping[str, Resolution]
    ) -> IngestionState:
        """Return the records of the sources read. An excluded one is read if in `resolutions`."""
        skipped_names = set(self.excluded_names).difference(resolutions)
        files = (
            record.replace(resolution=resolutions.get(name, record.resolution))
            for name, records in self._records_by_source.items()
            if name not in skipped_names
            for record in records
        )
        return IngestionState(
            inferred_schema=inferred_schema, files=tuple(files), tables=tuple(self._cursors)
        )


def plan_training_inputs(
    store: Store, state: IngestionState, sources: Mapping[str, Sequence[Location]]
) -> TrainingInputPlan:
    """Compare `sources` with `state`, before they are read.

    A file that changes from now on differs from its record, so the next update reads it again.

    Args:
        store: The store to train into, which may not exist yet.
        state: The ingestion state of its latest version.
        sources: The data files of each source by its name. For a table, its directory.

    Raises:
        InputError: If a writer has one of the files open.
    """
    files_by_source: dict[str, list[DirectoryEntry]] = {}
    cursors = []
    for name, locations in sources.items():
        for location in locations:
            if not location.exists():
                continue  # A catalog table.
            entry = location.stat()
            if not entry.is_directory:
                _require_closed(location)
                files_by_source.setdefault(name, []).append(entry)
            elif is_delta_table(location):
                delta_log = DeltaLog(location)
                cursors.append(delta_log.create_cursor(delta_log.latest_version))
    history = FileHistory(state, [file for files in files_by_source.values() for file in files])
    return TrainingInputPlan(history, HeldSources(store), files_by_source, cursors)


def _require_closed(file: Location) -> None:
    if file.is_being_written():
        raise InputError(f"A writer still has {file} open, so it cannot be read completely.")
