"""The contents that `update` holds, which `train` must not read either.

Holding a batch publishes no version, so each is recorded outside the manifests, as an empty file
in the store's `held` directory. Its name is a size and two digests, so it contains no id.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from spark_cf.files import DirectoryEntry
from spark_cf.operations.file_history import FileHistory
from spark_cf.store.ingestion_state import ProcessedFile, TableCursor, digest_path
from spark_cf.store.versions import Store

_HELD_DIRECTORY = "held"
_MARKER_NAME = re.compile(r"(\w+)-(\d+)-(\w+)")


class HoldMarker(NamedTuple):
    """One content of one source."""

    source_digest: str
    size: int
    content_digest: str

    @staticmethod
    def from_files(files: Sequence[ProcessedFile]) -> HoldMarker:
        data_files = [file for file in files if file.size]
        content_digest = digest_path(repr(sorted(file.content_key for file in data_files)))
        return HoldMarker(files[0].source_digest, sum(file.size for file in files), content_digest)

    @staticmethod
    def from_cursor(cursor: TableCursor) -> HoldMarker:
        return HoldMarker(cursor.source_digest, 0, cursor.commit_digest)

    @property
    def file_name(self) -> str:
        return "-".join(map(str, self))


class HeldSources:
    """The markers that a store had when this object was created."""

    def __init__(self, store: Store) -> None:
        self._directory = store.root / _HELD_DIRECTORY
        self._markers = {
            HoldMarker(match[1], int(match[2]), match[3])
            for entry in self._directory.list_entries()
            if (match := _MARKER_NAME.fullmatch(entry.location.name))
        }

    def contains_files(
        self, history: FileHistory, source_entries: Sequence[DirectoryEntry]
    ) -> bool:
        """Return whether one source's files have a held content, under any name."""
        size = sum(entry.size for entry in source_entries)
        held_digests = {marker.content_digest for marker in self._markers if marker.size == size}
        if not held_digests or all(map(history.is_applied, source_entries)):
            return False
        files = [history.record_file(entry) for entry in source_entries]
        return HoldMarker.from_files(files).content_digest in held_digests

    def contains_table(self, cursor: TableCursor) -> bool:
        """Return whether `update` was held on its way to the version of `cursor`."""
        return any(marker.content_digest == cursor.commit_digest for marker in self._markers)

    def write_markers(self, held: Sequence[HoldMarker], resolved: Sequence[HoldMarker]) -> None:
        """Add the `held` markers, and delete those that they or the `resolved` ones supersede."""
        source_digests = {marker.source_digest for marker in (*held, *resolved)}
        content_digests = {marker.content_digest for marker in resolved}
        for marker in set(held) - self._markers:
            (self._directory / marker.file_name).write_bytes(b"")
        for marker in self._markers - set(held):
            if marker.source_digest in source_digests or marker.content_digest in content_digests:
                (self._directory / marker.file_name).delete()
