"""Results that the job of a training iteration returns to the driver along with the new factors.

After each iteration the driver needs a few sums (the loss, a Gram matrix) and the factors of the
validation set. A separate Spark job for each would cost about 0.1 s, so the tasks that compute the
factors compute these too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import Columns, concat_rows, filter_by_keys


@dataclass(frozen=True)
class Aggregator:
    """A named sum over the partitions of a table.

    Attributes:
        name: Identifies the sum in an `IterationResult`.
        function: Maps one partition's rows, and the same partition of any further tables, to a
            tuple of terms. The tuples are added term by term.
    """

    name: str
    function: Callable[..., tuple]


class PartitionSummary(NamedTuple):
    """One partition's contribution to an `IterationResult`."""

    aggregates: dict[str, tuple]
    validation_rows: Columns | None


@dataclass(frozen=True)
class IterationResult:
    """The aggregates and validation rows of a table, from the job that computes the table.

    Attributes:
        aggregate_names: The names of the aggregators that the job evaluates.
        validation_keys: The sorted keys whose rows the job returns, if any.
        collect_summaries: Runs the job if it has not run, and returns each partition's summary.
    """

    aggregate_names: frozenset[str]
    validation_keys: np.ndarray | None
    collect_summaries: Callable[[], list[PartitionSummary]]

    def get_aggregate(self, name: str) -> tuple:
        """Return the sum for `name`, which must be one of `aggregate_names`."""
        summaries = self.collect_summaries()
        return reduce(add_terms, [summary.aggregates[name] for summary in summaries])

    def has_validation_rows(self, keys: np.ndarray) -> bool:
        """Return whether `get_validation_rows` returns the rows of exactly `keys`."""
        return self.validation_keys is not None and np.array_equal(self.validation_keys, keys)

    def get_validation_rows(self) -> Columns:
        """Return the table's rows whose keys are in `validation_keys`."""
        chunks = [summary.validation_rows for summary in self.collect_summaries()]
        return concat_rows([chunk for chunk in chunks if chunk is not None])


def summarise_partition(
    aggregators: Sequence[Aggregator],
    rows: Columns,
    extra_rows: tuple[Columns, ...],
    validation_keys: np.ndarray | None = None,
) -> PartitionSummary:
    """Evaluate `aggregators` on `rows` and `extra_rows`, and select the validation rows."""
    aggregates = {
        aggregator.name: aggregator.function(rows, *extra_rows) for aggregator in aggregators
    }
    validation_rows = None if validation_keys is None else filter_by_keys(rows, validation_keys)
    return PartitionSummary(aggregates, validation_rows)


def add_terms(left: tuple, right: tuple) -> tuple:
    """Add two tuples of equal length, term by term."""
    return tuple(augend + addend for augend, addend in zip(left, right, strict=True))
