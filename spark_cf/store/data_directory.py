"""The names of the directories under a store's data/."""

from __future__ import annotations

import re
from typing import NamedTuple

from spark_cf.files import DirectoryEntry

BALLOT_DATA_KIND = "ballots"
CHECKPOINT_DATA_KIND = "checkpoints"
DELETIONS_DATA_KIND = "deletions"
MANIFEST_DATA_KIND = "manifest"

_NAME_PATTERN = re.compile(r"(\d+)-([^-]+)")


class DataDirectory(NamedTuple):
    name: str
    version: int  # The number that its writer tried to claim.
    kind: str

    @staticmethod
    def from_entry(entry: DirectoryEntry) -> DataDirectory | None:
        """Parse the name of `entry`. Return None if no writer generated it."""
        match = _NAME_PATTERN.match(entry.location.name)
        return DataDirectory(entry.location.name, int(match[1]), match[2]) if match else None
