"""The hidden files next to an output, which show that spark-cf wrote it and may replace it.

`.NAME.spark-cf` holds the size of a complete output. While an output is being replaced, the
journal `.NAME.spark-cf.journal` lists the old and the new files. Each is written only while the
other is valid, so a process may be killed at any point, even within a write.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from spark_cf.errors import InputError
from spark_cf.files import Location

FileSizes = set[tuple[str, int]]  # (path relative to the output, size in bytes)


class OutputMarker:
    """The marker file and the journal of the file or directory `target`."""

    def __init__(self, target: Location) -> None:
        self._target = target
        self._marker_file = target.parent / f".{target.name}.spark-cf"
        self._journal_file = target.parent / f".{target.name}.spark-cf.journal"

    def require_replaceable(self) -> None:
        """Raise InputError unless `target` is absent, empty, or holds only what spark-cf wrote."""
        if self._target.list_entries() and not (self._matches_marker() or self._matches_journal()):
            raise InputError(
                f"{self._target} exists and is not an unchanged output of spark-cf. "
                "Remove it, or choose another path."
            )

    @contextmanager
    def record_replacement(self, staged_output: Location) -> Iterator[None]:
        """Keep `target` replaceable during a block that replaces it with `staged_output`.

        Raises:
            InputError: If `target` is not replaceable.
        """
        self.require_replaceable()  # It may have changed while the rows were computed.
        old_files = _list_file_sizes(self._target)
        if old_files and not self._matches_marker():
            self._write_marker()  # Only the journal is valid, and it is about to be overwritten.
        journal = json.dumps(sorted(old_files | _list_file_sizes(staged_output)))
        try:
            self._journal_file.write_bytes(journal.encode())
        except Exception:
            self._journal_file.delete()
            raise
        yield
        self._write_marker()
        self._journal_file.delete()

    def _write_marker(self) -> None:
        self._marker_file.write_bytes(self._encode_size())

    def _encode_size(self) -> bytes:
        return str(self._target.compute_size()).encode()

    def _matches_marker(self) -> bool:
        return self._marker_file.exists() and self._marker_file.read_bytes() == self._encode_size()

    def _matches_journal(self) -> bool:
        if not self._journal_file.exists():
            return False
        try:
            entries = json.loads(self._journal_file.read_bytes())
        except ValueError:  # Its writer was killed, and so had not yet modified `target`.
            return False
        # A directory is deleted one file at a time, and on an object store also renamed so.
        return _list_file_sizes(self._target) <= {(path, size) for path, size in entries}


def _list_file_sizes(root: Location) -> FileSizes:
    """Return the files under `root`. If `root` is a file, its relative path is empty."""
    file_sizes = set()
    entries = root.list_entries()
    while entries:
        entry = entries.pop()
        if entry.is_directory:
            entries += entry.location.list_entries()
        else:
            file_sizes.add((entry.location.uri.removeprefix(root.uri), entry.size))
    return file_sizes
