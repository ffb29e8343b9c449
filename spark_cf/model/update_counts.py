"""The counts that an update reports, which the summary stores as `lastUpdate`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

# Every changed pair is counted under exactly one of these keys. Inc++'s regions A to D are: new
# user, new item, both new, and neither new.
CHANGE_COUNT_KEYS = ("regionA", "regionB", "regionC", "regionD", "deleted")


@dataclass(frozen=True)
class UpdateCounts:
    """Typed access to the counts of one update. An absent count is 0."""

    _counts: Mapping[str, int]

    @property
    def deleted_count(self) -> int:
        """The number of pairs that the update removed."""
        return self._counts.get("deleted", 0)

    def to_dict(self) -> dict[str, int]:
        """Return a copy of all counts, under their documented keys."""
        return dict(self._counts)
