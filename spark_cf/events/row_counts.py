"""The account of every input row that a job reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from operator import add


@dataclass(frozen=True)
class RowCounts:
    """Each row that was read is in exactly one of these counts."""

    applied: int = 0
    duplicate: int = 0  # already in the log, or dropped from it
    deleted: int = 0  # of a deleted user or pair
    invalid: int = 0
    held: int = 0

    @staticmethod
    def from_update(counts: Mapping[str, int]) -> RowCounts:
        """Convert the counts of `Model.last_update`, or of `TrainingData`."""
        return RowCounts(
            applied=counts.get("newEvents", 0),
            duplicate=counts.get("repeatedEvents", 0),
            deleted=counts.get("deletedRows", 0),
            invalid=counts.get("droppedRows", 0),
        )

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(*map(add, astuple(self), astuple(other)))

    def to_dict(self) -> dict[str, int]:
        return {"read": sum(astuple(self)), **asdict(self)}
