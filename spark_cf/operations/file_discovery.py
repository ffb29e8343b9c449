"""Decides which file sources of an input have changed. The event log decides about their rows."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from spark_cf.events.batch_log import digest_source_name
from spark_cf.files import DirectoryEntry
from spark_cf.io.source_identity import get_source_name, get_source_order
from spark_cf.operations.file_history import FileHistory, get_source_digest, has_same_signature
from spark_cf.operations.input_listing import InputEntry, InputListing
from spark_cf.store.ingestion_state import IngestionState, ProcessedFile


@dataclass(frozen=True)
class InputBatch:
    """The whole content of one changed source: a file, or a write of a Spark directory.

    Attributes:
        name: The name of the source.
        source_uri: The path to read. Its `name=value` subdirectories become columns.
        entries: The input's entries that have the files.
        files: The records of the source's files, with the `batch_id` of any earlier record.
        was_processed: Whether one of the files was applied before.
        is_rewritten: Whether one of them had other content then.
        overwritten_files: The vanished files of the earlier writes that this one replaced.
        inherited_files: The remaining files of those writes, if only some partitions were
            overwritten. They are read too, because the batch continues those writes.
    """

    name: str
    source_uri: str
    entries: list[InputEntry]
    files: list[ProcessedFile]
    was_processed: bool
    is_rewritten: bool
    overwritten_files: list[ProcessedFile]
    inherited_files: list[ProcessedFile]


@dataclass
class DiscoveryResult:
    """The sources of an input, by what an update does with them.

    Attributes:
        ready: The batches to apply, oldest first.
        set_aside: The records of each source to set aside, by its name.
        unchanged_count: The number of sources whose content has been applied or excluded.
        touched_files: New records of files whose modification time alone has changed.
        deferred: For each path that is left for the next run, the reason.
    """

    ready: list[InputBatch] = field(default_factory=list)
    set_aside: dict[str, list[ProcessedFile]] = field(default_factory=dict)
    unchanged_count: int = 0
    touched_files: list[ProcessedFile] = field(default_factory=list)
    deferred: dict[str, str] = field(default_factory=dict)


class FileDiscovery:
    """Groups the files of `listing` into sources, and compares them with `state`.

    Attributes:
        renamed_sources: The new name of each source whose files all moved, by its old digest.
    """

    def __init__(self, listing: InputListing, state: IngestionState, settle_seconds: float) -> None:
        self._listing = listing
        self._entry_by_file = {file: entry for entry in listing.entries for file in entry.files}
        self._history = FileHistory(state, list(self._entry_by_file))
        self.renamed_sources = self._find_renamed_sources()
        self._files_by_source = self._group_files()
        modified_entries = [
            entry
            for entry in listing.entries
            if not (entry.files and all(map(self._history.is_known, entry.files)))
        ]
        self._deferred = listing.find_incomplete_entries(modified_entries, settle_seconds)
        self._vanished_by_directory: dict[str, list[ProcessedFile]] = {}

    def list_source_names(self) -> list[str]:
        """Return the names of the sources that are not deferred, oldest first."""
        now_ms = round(time.time() * 1000)
        sort_keys = [
            get_source_order(name, max(file.modified_ms for file in files), now_ms)
            for name, files in self._files_by_source.items()
            if not any(map(self._is_deferred, files))
        ]
        return [sort_key[-1] for sort_key in sorted(sort_keys)]

    def record_moves(self, state: IngestionState) -> IngestionState:
        """Return `state` with the record of each moved file at its new path."""
        moved_records = self._history.moved_records
        for file, record in self._history.moved_dropped_records.items():
            new_record = self._history.record_file(file).replace(
                batch_id=record.batch_id, is_excluded=True
            )
            other_records = tuple(other for other in state.files if other != record)
            state = state.replace(files=other_records).with_files([new_record])
        if not moved_records:
            return state
        new_records = [
            self._record_file(file, name)
            for name, files in self._files_by_source.items()
            for file in files
            if file in moved_records
        ]
        old_paths = {record.path_digest for record in moved_records.values()}
        return state.without_paths(old_paths).with_files(new_records)

    def classify_sources(
        self, accepted_names: Collection[str], set_aside_names: Collection[str]
    ) -> DiscoveryResult:
        """Classify each source. Those in `accepted_names` are ready even if they are unchanged."""
        history = self._history
        result = DiscoveryResult(deferred=self._deferred)
        changed_names = []
        for name in self.list_source_names():
            files = self._files_by_source[name]
            if name in accepted_names:
                changed_names.append(name)
            elif history.is_excluded(files):
                result.unchanged_count += 1
            elif not self._has_changed(name):
                result.unchanged_count += 1
                result.touched_files += [
                    self._record_file(file, name) for file in files if not history.is_known(file)
                ]
            elif name in set_aside_names:
                result.set_aside[name] = [history.record_file(file) for file in files]
            else:
                changed_names.append(name)

        records_by_name = {
            name: [self._record_file(file, name) for file in self._files_by_source[name]]
            for name in changed_names
        }
        overwritten_by_name = self._assign_vanished_parts(records_by_name)
        result.ready = [
            self._create_batch(name, records, overwritten_by_name[name])
            for name, records in records_by_name.items()
        ]
        return result

    def _is_deferred(self, file: DirectoryEntry) -> bool:
        entry_path = str(self._entry_by_file[file].location)
        return entry_path in self._deferred and not self._history.is_known(file)

    def _find_renamed_sources(self) -> dict[str, str]:
        moved_records = self._history.moved_records | self._history.moved_dropped_records
        unmoved_records = (
            self._history.get_applied_record(file)
            for file in self._entry_by_file
            if file not in moved_records
        )
        unmoved_sources = set(map(get_source_digest, filter(None, unmoved_records)))
        return {
            source_digest: get_source_name(file.location.uri)
            for file, record in moved_records.items()
            if (source_digest := get_source_digest(record)) not in unmoved_sources
        }

    def _group_files(self) -> dict[str, list[DirectoryEntry]]:
        """Group files by source. A part file that a later write inherited stays in that one."""
        implied_names = {file: get_source_name(file.location.uri) for file in self._entry_by_file}
        name_by_digest = {digest_source_name(name): name for name in implied_names.values()}
        name_by_digest |= self.renamed_sources
        files_by_source = defaultdict(list)
        for file, name in implied_names.items():
            record = self._history.get_applied_record(file)
            if record and record.directory_digest:
                files_by_source[name_by_digest.get(record.source_digest, name)].append(file)
            else:
                files_by_source[name].append(file)
        return dict(files_by_source)

    def _record_file(self, file: DirectoryEntry, source_name: str) -> ProcessedFile:
        previous_record = self._history.get_applied_record(file)
        return self._history.record_file(file).replace(
            source_name=source_name,
            source_digest=digest_source_name(source_name),
            batch_id=previous_record.batch_id if previous_record else None,
        )

    def _list_vanished_parts(self, name: str) -> list[ProcessedFile]:
        """Return the vanished part files of the directory that the source was written to."""
        file = self._files_by_source[name][0]
        directory_digest = self._history.record_file(file, with_hash=False).directory_digest
        if not directory_digest:
            return []
        if directory_digest not in self._vanished_by_directory:
            self._vanished_by_directory[directory_digest] = self._history.list_vanished_parts(file)
        return self._vanished_by_directory[directory_digest]

    def _has_changed(self, name: str) -> bool:
        history = self._history
        # `train` does not record the empty part files that Spark writes.
        files = [
            file
            for file in self._files_by_source[name]
            if file.size or history.get_applied_record(file)
        ]
        if not all(map(history.is_applied, files)):
            return True
        # It may have been written again with equal part files, but fewer of them.
        is_touched = not all(
            has_same_signature(history.get_applied_record(file), file) for file in files
        )
        return is_touched and any(
            record.source_digest == digest_source_name(name)
            for record in self._list_vanished_parts(name)
        )

    def _assign_vanished_parts(
        self, records_by_name: dict[str, list[ProcessedFile]]
    ) -> dict[str, list[ProcessedFile]]:
        """Return, for each changed source, the vanished files of the writes that it overwrote.

        A write that lost files is continued by the oldest changed one in any of those partitions.
        Failing that, if it has no file left, it is continued by the oldest in its directory.
        Otherwise its files were deleted, which removes no event.
        """
        listed_sources = set(map(digest_source_name, self._files_by_source))
        vanished_by_source = defaultdict[str, dict[str, ProcessedFile]](dict)
        candidate_names = defaultdict[str, dict[str, None]](dict)
        for name in records_by_name:
            for record in self._list_vanished_parts(name):
                vanished_by_source[record.source_digest][record.path_digest] = record
                candidate_names[record.source_digest][name] = None

        overwritten_by_name = defaultdict[str, list[ProcessedFile]](list)
        for source_digest, records in vanished_by_source.items():
            partitions = {record.partition_digest for record in records.values()}
            names = list(candidate_names[source_digest])
            successors = [name for name in names if digest_source_name(name) == source_digest]
            successors += [
                name
                for name in names
                if any(record.partition_digest in partitions for record in records_by_name[name])
            ]
            if source_digest not in listed_sources:
                successors += names
            if successors:
                overwritten_by_name[successors[0]] += records.values()
        return overwritten_by_name

    def _create_batch(
        self, name: str, records: list[ProcessedFile], overwritten_files: list[ProcessedFile]
    ) -> InputBatch:
        history = self._history
        files = self._files_by_source[name]
        overwritten_sources = {record.source_digest for record in overwritten_files}
        inherited_files = [
            file
            for other_name, other_files in self._files_by_source.items()
            if overwritten_sources
            and other_name != name
            and digest_source_name(other_name) in overwritten_sources
            for file in other_files
            if history.is_applied(file)
        ]
        entries = self._select_entries([*files, *inherited_files])
        return InputBatch(
            name=name,
            source_uri=self._get_source_uri(entries),
            entries=entries,
            files=records,
            was_processed=any(map(history.get_applied_record, files)),
            is_rewritten=any(
                history.get_applied_record(file) and not history.is_applied(file) for file in files
            ),
            overwritten_files=overwritten_files,
            inherited_files=[self._record_file(file, name) for file in inherited_files],
        )

    def _select_entries(self, files: Iterable[DirectoryEntry]) -> list[InputEntry]:
        entries = map(self._entry_by_file.__getitem__, files)
        return list({entry.location: entry for entry in entries}.values())

    def _get_source_uri(self, entries: list[InputEntry]) -> str:
        # The name of a partition directory supplies a column only if its parent is read.
        if len(entries) > 1 or "=" in entries[0].location.name:
            return self._listing.root.uri
        return entries[0].location.uri
