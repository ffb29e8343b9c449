"""Lists the entries of an update's input, and decides which of them are completely written."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from spark_cf.files import DirectoryEntry, Location
from spark_cf.io.sources import is_data_file, is_table_directory, is_text_file

# In an input directory, a text file with no final newline is complete only once it is this old.
_PARTIAL_LINE_TIMEOUT_SECONDS = 900
# Many complete files have no final newline. Such a file that is named directly as the input is
# not deferred; it must stay unchanged for this multiple of the settle time instead.
_PARTIAL_LINE_SETTLE_FACTOR = 4
_LINE_END_BYTES = b"\n\r\0"  # A newline in UTF-16LE ends with a zero byte.


@dataclass(frozen=True)
class InputEntry:
    """A file or a directory of the input, and the data files that it had when it was listed."""

    location: Location
    is_directory: bool
    files: tuple[DirectoryEntry, ...]

    @property
    def modified_seconds(self) -> float:
        return max((file.modified_ms for file in self.files), default=0) / 1000

    def is_unchanged(self) -> bool:
        """Return whether the files still have the listed sizes and times."""
        return _list_data_files(self.location) == self.files


@dataclass
class InputListing:
    """The content of an input path.

    Attributes:
        root: The file, directory or glob.
        is_single_entry: Whether `root` is a file, or a directory with a success marker.
        entries: The files and directories of files.
        tables: The table directories.
        skipped_paths: The paths that are neither data nor hidden.
    """

    root: Location
    is_single_entry: bool = False
    entries: list[InputEntry] = field(default_factory=list)
    tables: list[Location] = field(default_factory=list)
    skipped_paths: list[str] = field(default_factory=list)

    def find_incomplete_entries(
        self, entries: Sequence[InputEntry], settle_seconds: float
    ) -> dict[str, str]:
        """Return why each of `entries` that cannot be read yet may be incomplete, by its path.

        Waits until the newest is `settle_seconds` old, and never longer, to detect active writers.
        """
        if self.is_single_entry and any(map(_has_partial_last_line, entries)):
            settle_seconds *= _PARTIAL_LINE_SETTLE_FACTOR
        latest_time = max((entry.modified_seconds for entry in entries), default=0)
        time.sleep(min(settle_seconds, max(0, latest_time + settle_seconds - time.time())))
        return {
            str(entry.location): reason
            for entry in entries
            if (reason := _get_deferral_reason(entry, self.is_single_entry))
        }


def list_input(root: Location) -> InputListing | None:
    """List `root`, or return None if no path matches it, so that it may name a catalog table."""
    listing = InputListing(root)
    if not root.exists():
        children = root.glob()
        if not children:
            return None
    elif is_table_directory(root):
        return InputListing(root, tables=[root])
    else:
        listing.is_single_entry = not root.stat().is_directory or _has_success_marker(root)
        children = [root.stat()] if listing.is_single_entry else root.list_entries()

    for child in children:
        location = child.location
        if not (listing.is_single_entry or is_data_file(location.name)):
            if not location.name.startswith((".", "_")):
                listing.skipped_paths.append(str(location))
        elif child.is_directory and is_table_directory(location):
            listing.tables.append(location)
        else:
            files = _list_data_files(location) if child.is_directory else (child,)
            listing.entries.append(InputEntry(location, child.is_directory, files))
    return listing


def _list_data_files(location: Location) -> tuple[DirectoryEntry, ...]:
    """List the data files under `location` recursively, or `location` itself if it is a file."""
    files: list[DirectoryEntry] = []
    for entry in location.list_entries():
        if entry.location == location or is_data_file(entry.location.name):
            files.extend(_list_data_files(entry.location) if entry.is_directory else [entry])
    return tuple(files)


def _has_success_marker(directory: Location) -> bool:
    return (directory / "_SUCCESS").exists()


def _has_partial_last_line(entry: InputEntry) -> bool:
    if entry.is_directory or not entry.files[0].size or not is_text_file(entry.location):
        return False
    return entry.location.read_last_byte() not in _LINE_END_BYTES


def _get_deferral_reason(entry: InputEntry, is_named_directly: bool) -> str | None:
    location = entry.location
    has_running_writer = entry.is_directory and (location / "_temporary").exists()
    if has_running_writer or not entry.is_unchanged():
        return "it is still changing"
    # HDFS does not update the length or the modification time of an open file.
    if any(file.location.is_being_written() for file in entry.files):
        return "a writer still has it open"
    if entry.is_directory and not _has_success_marker(location):
        return "the directory has no _SUCCESS file"
    if not any(file.size for file in entry.files):
        return "it is empty"
    # Waiting for a time far in the future would apply the file after those that follow it.
    is_recent = abs(time.time() - entry.modified_seconds) < _PARTIAL_LINE_TIMEOUT_SECONDS
    if is_recent and not is_named_directly and _has_partial_last_line(entry):
        timeout_minutes = _PARTIAL_LINE_TIMEOUT_SECONDS // 60
        return f"it has no final newline and is under {timeout_minutes} minutes old"
    return None
