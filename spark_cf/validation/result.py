"""The result that every check returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from spark_cf.errors import HeldError


class FailureCode(Enum):
    """Why a check failed. Callers branch on this, never on the text of the reason."""

    RATING_OUT_OF_RANGE = auto()
    TIMESTAMP_OUT_OF_RANGE = auto()
    RATING_SCALE_MISMATCH = auto()
    WEIGHT_UNIT_MISMATCH = auto()
    SHILLING_ATTACK = auto()
    TRUNCATED_EXPORT = auto()
    SWAPPED_COLUMNS = auto()
    METRIC_REGRESSION = auto()
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check.

    Attributes:
        code: The cause of the failure, or None if the check passed.
        reason: The message for the user. Empty if the check passed.
        details: Measurements to add to the job's report.
    """

    code: FailureCode | None = None
    reason: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.code is None

    def raise_if_failed(self) -> None:
        """Raise HeldError with `reason` unless the check passed."""
        if not self.passed:
            raise HeldError(self.reason)

    def to_report(self, basis: str) -> dict[str, Any]:
        """Return the `gate` entry of a job's report. `basis` says which data was checked."""
        report = {"basis": basis, **self.details, "passed": self.passed}
        if not self.passed:
            report["reason"] = self.reason
        return report


PASSED = CheckResult()
