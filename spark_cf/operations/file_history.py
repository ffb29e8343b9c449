"""Compares the files of an input with a store's records: by signature, and then by content."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from spark_cf.events.batch_log import digest_source_name
from spark_cf.files import DirectoryEntry, Location, parse_scheme
from spark_cf.io.source_identity import get_source_name
from spark_cf.store.ingestion_state import (
    IngestionState,
    ProcessedFile,
    digest_partition_values,
    digest_path,
)

_CODEC_BY_EXTENSION = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}
_HASH_CHUNK_BYTES = 2**20


def get_source_digest(record: ProcessedFile) -> str:
    """Return the digest of the record's source, which formats 1 and 2 did not store."""
    return record.source_digest or digest_source_name(get_source_name(record.path))


def has_same_signature(record: ProcessedFile | None, entry: DirectoryEntry) -> bool:
    """Return whether the file has the size and the modification time in `record`."""
    return record is not None and (record.size, record.modified_ms) == (
        entry.size,
        entry.modified_ms,
    )


class FileHistory:
    """What a store has recorded about the files `entries`, which are all those of one input.

    A file is hashed at most once, and only if its path, size and time do not decide a query.
    """

    def __init__(self, state: IngestionState, entries: Sequence[DirectoryEntry]) -> None:
        self._applied_by_path = {
            record.path_digest: record for record in state.files if not record.is_excluded
        }
        self._excluded_by_path = defaultdict[str, list[ProcessedFile]](list)
        excluded_records = [record for record in state.files if record.is_excluded]
        for record in excluded_records:
            self._excluded_by_path[record.path_digest].append(record)
        self._excluded_sizes = {record.size for record in excluded_records}
        self._excluded_content = {record.content_key for record in excluded_records}
        self._entry_by_path = {_digest_entry_path(entry): entry for entry in entries}
        self._sha256_by_entry: dict[DirectoryEntry, str] = {}
        # For each file that was renamed or moved, the record of its old path.
        self.moved_records = self._match_moved_files(entries)
        self.moved_dropped_records = self._match_moved_dropped_files(entries, excluded_records)
        for record in self.moved_records.values():
            del self._applied_by_path[record.path_digest]
        for entry, record in self.moved_records.items():
            self._applied_by_path[_digest_entry_path(entry)] = record

    def get_applied_record(self, entry: DirectoryEntry) -> ProcessedFile | None:
        """Return the content last applied at the file's path, or at the path it was moved from."""
        return self._applied_by_path.get(_digest_entry_path(entry))

    def is_known(self, entry: DirectoryEntry) -> bool:
        """Return whether the file was applied or excluded with its current size and time."""
        excluded_records = self._excluded_by_path.get(_digest_entry_path(entry), [])
        records = [self.get_applied_record(entry), *excluded_records]
        return any(has_same_signature(record, entry) for record in records)

    def is_applied(self, entry: DirectoryEntry) -> bool:
        """Return whether the file has the content of its applied record."""
        record = self.get_applied_record(entry)
        if record is None or record.size != entry.size:
            return False
        return has_same_signature(record, entry) or record.sha256 == self._compute_sha256(entry)

    def is_excluded(self, source_entries: Sequence[DirectoryEntry]) -> bool:
        """Return whether the content of one source's files was set aside or dropped.

        A part file alone proves nothing, because unrelated writes can have equal parts.
        """
        return bool(self._excluded_content) and all(map(self._is_file_excluded, source_entries))

    def list_excluded_source_names(self, entry: DirectoryEntry) -> list[str]:
        """Return the names under which a content of the file's size and time was excluded."""
        return [
            record.source_name
            for records in self._excluded_by_path.values()
            for record in records
            if record.source_name and has_same_signature(record, entry)
        ]

    def record_file(self, entry: DirectoryEntry, with_hash: bool = True) -> ProcessedFile:
        """Return a new record of the file, in the source that its path implies."""
        location = entry.location
        source_name = get_source_name(location.uri)
        applied_record = self.get_applied_record(entry)
        resolution = applied_record.resolution if applied_record else "hold"
        is_part_file = source_name != str(location)
        return ProcessedFile(
            path=location.uri,
            size=entry.size,
            modified_ms=entry.modified_ms,
            sha256=self._compute_sha256(entry) if with_hash else "",
            source_name=source_name,
            source_digest=digest_source_name(source_name),
            directory_digest=_digest_write_directory(location) if is_part_file else "",
            resolution=resolution if resolution != "hold" and self.is_applied(entry) else "hold",
        )

    def list_vanished_parts(self, part: DirectoryEntry) -> list[ProcessedFile]:
        """Return the applied part files that no longer exist in the write directory of `part`."""
        directory_digest = _digest_write_directory(part.location)
        moved_paths = {record.path_digest for record in self.moved_records.values()}
        return [
            record
            for record in self._applied_by_path.values()
            if record.directory_digest == directory_digest
            and record.path_digest not in moved_paths
            and self._has_vanished(record, part.location)
        ]

    def _compute_sha256(self, entry: DirectoryEntry) -> str:
        record = self._applied_by_path.get(_digest_entry_path(entry))
        if record and record.sha256 and has_same_signature(record, entry):
            return record.sha256
        if entry not in self._sha256_by_entry:
            self._sha256_by_entry[entry] = entry.location.compute_sha256(entry.size)
        return self._sha256_by_entry[entry]

    def _is_file_excluded(self, entry: DirectoryEntry) -> bool:
        excluded_records = self._excluded_by_path.get(_digest_entry_path(entry), [])
        if any(has_same_signature(record, entry) for record in excluded_records):
            return True
        if self.is_applied(entry):
            return False
        partition_digest = digest_partition_values(entry.location.uri)
        if entry.size in self._excluded_sizes:
            content_key = (self._compute_sha256(entry), partition_digest)
            if content_key in self._excluded_content:
                is_set_aside_here = any(
                    record.content_key == content_key for record in excluded_records
                )
                return is_set_aside_here or not self._is_copy_of_applied_file(entry, content_key)
        return (_hash_decompressed(entry.location), partition_digest) in self._excluded_content

    def _is_copy_of_applied_file(self, entry: DirectoryEntry, content_key: tuple[str, str]) -> bool:
        """In a copied directory, the name tells an applied file from its excluded duplicate."""
        return any(
            record.content_key == content_key and _has_same_name(record, entry)
            for record in self._applied_by_path.values()
        )

    def _match_moved_files(
        self, entries: Iterable[DirectoryEntry]
    ) -> dict[DirectoryEntry, ProcessedFile]:
        """Pair each file at a new path with at most one vanished file of equal bytes and time."""
        records_by_signature = defaultdict[tuple[int, int, str], list[ProcessedFile]](list)
        for record in self._applied_by_path.values():
            signature = (record.size, record.modified_ms, record.partition_digest)
            records_by_signature[signature].append(record)

        pairs = []
        for entry in entries:
            if self.is_known(entry):
                continue
            signature = (entry.size, entry.modified_ms, digest_partition_values(entry.location.uri))
            pairs += [
                (entry, record)
                for record in records_by_signature.get(signature, [])
                if self._has_left_path(record, entry.location)
                and (not record.sha256 or record.sha256 == self._compute_sha256(entry))
            ]
        pairs.sort(key=lambda pair: not _has_same_name(pair[1], pair[0]))

        # A file that replaces an applied one rewrites that source, unless that one moved too.
        moved_records: dict[DirectoryEntry, ProcessedFile] = {}
        occupied_paths = set(self._applied_by_path)
        previous_count = None
        while previous_count != len(moved_records):
            previous_count = len(moved_records)
            for entry, record in pairs:
                is_free = _digest_entry_path(entry) not in occupied_paths
                if is_free and entry not in moved_records and record.path_digest in occupied_paths:
                    moved_records[entry] = record
                    occupied_paths.remove(record.path_digest)
        return moved_records

    def _match_moved_dropped_files(
        self, entries: Iterable[DirectoryEntry], excluded_records: Iterable[ProcessedFile]
    ) -> dict[DirectoryEntry, ProcessedFile]:
        """Pair files at new paths with dropped ones, whose rows must stay out if they grow."""
        record_by_signature = {
            (record.size, record.modified_ms): record
            for record in excluded_records
            if record.batch_id and record.path_digest not in self._applied_by_path
        }
        moved_records = {}
        for entry in entries:
            record = record_by_signature.get((entry.size, entry.modified_ms))
            if record is None or self.is_known(entry) or self.get_applied_record(entry):
                continue
            successor = self._entry_by_path.get(record.path_digest)
            if successor:
                has_left_path = not has_same_signature(record, successor)
            else:
                has_left_path = self._has_vanished(record, entry.location)
            if has_left_path and record.sha256 == self._compute_sha256(entry):
                moved_records[entry] = record_by_signature.pop((record.size, record.modified_ms))
        return moved_records

    def _has_left_path(self, record: ProcessedFile, listed_file: Location) -> bool:
        """Return whether the recorded path is gone, or has another file, as after log rotation."""
        entry = self._entry_by_path.get(record.path_digest)
        return not self.is_applied(entry) if entry else self._has_vanished(record, listed_file)

    def _has_vanished(self, record: ProcessedFile, listed_file: Location) -> bool:
        """Return whether the recorded path is gone from the file system of `listed_file`."""
        if record.path_digest in self._entry_by_path:
            return False
        if record.is_redacted:
            return True  # The listing is the only evidence about a path that cannot be opened.
        if _get_filesystem_id(record.path) != _get_filesystem_id(listed_file.uri):
            return False
        return not Location(listed_file.filesystem, record.path).exists()


def _digest_entry_path(entry: DirectoryEntry) -> str:
    return digest_path(entry.location.uri)


def _digest_write_directory(part_file: Location) -> str:
    directory = part_file.parent
    while "=" in directory.name:
        directory = directory.parent
    return digest_path(directory.uri)


def _has_same_name(record: ProcessedFile, entry: DirectoryEntry) -> bool:
    return record.path.rpartition("/")[2] == entry.location.name


def _get_filesystem_id(uri: str) -> tuple[str | None, str]:
    """Return the scheme and the authority of `uri`."""
    return parse_scheme(uri), uri.partition("://")[2].partition("/")[0]


def _hash_decompressed(location: Location) -> str | None:
    """Return the SHA-256 of a compressed file's content, or None for any other file."""
    codec = _CODEC_BY_EXTENSION.get(location.name.rpartition(".")[2].lower())
    if codec is None:
        return None
    digest = hashlib.sha256()
    try:
        with location.open_local_copy() as path, pa.input_stream(str(path), codec) as stream:
            while chunk := stream.read(_HASH_CHUNK_BYTES):
                digest.update(chunk)
    except OSError:
        return None  # The reader reports a corrupt file.
    return digest.hexdigest()
