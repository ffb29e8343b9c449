"""The name of the source that a file belongs to, and the order of sources.

A source is one file, one write of a directory, one streaming sink or one table. The event log
identifies it by name, so the name depends only on the file's URI, and not on the path or glob
through which `train` or `update` found it.
"""

import os
import re
from contextlib import suppress

# Spark puts the UUID of a write in the names of its part files. Hadoop only numbers them.
_PART_FILE_NAME = re.compile(r"part-(?:[mr]-)?\d{5,}(?:-(?P<uuid>[0-9a-f-]{36}))?")
_TRAILING_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_WRITE_SEPARATOR = "/part-*-"


def get_source_name(file_uri: str) -> str:
    """Return the file's path, or for a part file, a name that all files of its write share."""
    path = file_uri.removeprefix("file:")
    directory, _, file_name = path.rpartition("/")
    part_match = _PART_FILE_NAME.match(file_name)
    if part_match is None:
        return path
    if part_match["uuid"] is None:
        return directory
    return _TRAILING_PARTITIONS.sub("", directory) + _WRITE_SEPARATOR + part_match["uuid"]


def get_source_order(name: str, modified_ms: int, now_ms: int) -> tuple[int, str]:
    """Return the key that sorts sources oldest first. A time after `now_ms` is clamped to it."""
    if modified_ms > now_ms and os.path.isabs(name):
        # A local file's status change time shows when it arrived, so a later file still wins.
        with suppress(OSError):
            modified_ms = int(os.stat(name).st_ctime * 1000)  # Truncated, as listings are.
    return min(modified_ms, now_ms), name
