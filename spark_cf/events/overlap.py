"""Measurements of how far new records agree with the others. `reconciliation` has the rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from spark_cf.engine.checksums import hash_entries
from spark_cf.engine.columns import search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.events.aggregation import get_column
from spark_cf.events.records import (
    CONTENT_COLUMNS,
    EVENT_ID,
    combine_keys,
    compute_cohorts,
    find_shared_pairs,
    get_integer_column,
    has_timestamp,
    hash_as_multiset,
    is_active,
    number_occurrences,
)


def count_equal_records(first_batch: int, records: CooMatrix) -> Counter[tuple[int, int, bool]]:
    """Count the equal active records for each (new batch, earlier cohort, whether timed).

    Records with event ids need no such evidence, and are not counted.
    """
    candidates = records.take(find_shared_pairs(records, first_batch))
    candidates = candidates.filter(
        is_active(candidates) & (get_integer_column(candidates, EVENT_ID) == 0)
    )
    counts: Counter[tuple[int, int, bool]] = Counter()
    for is_timed in (True, False):
        subset = candidates.filter(has_timestamp(candidates) == is_timed)
        cohorts, cohort_indices = np.unique(compute_cohorts(subset), return_inverse=True)
        if len(cohorts) < 2:
            continue
        # The n-th copy in one cohort matches the n-th copy in each other.
        hashes = hash_entries(subset, CONTENT_COLUMNS)
        copies = number_occurrences(combine_keys(hashes, cohort_indices))
        _, event_indices = np.unique(combine_keys(hashes, copies), return_inverse=True)
        membership = sparse.csr_array((np.ones(len(subset)), (event_indices, cohort_indices)))
        shared = (membership.T @ membership).tocoo()
        for batch, cohort, count in zip(
            cohorts[shared.row].tolist(), cohorts[shared.col].tolist(), shared.data, strict=True
        ):
            if batch >= first_batch and cohort < batch:
                counts[batch, cohort, is_timed] = int(count)
    return counts


class CohortTimes:
    """A histogram of the times of each of some cohorts, with an edge at every range's ends."""

    def __init__(self, records: Partitioned[CooMatrix], cohorts: Iterable[int]) -> None:
        self._cohorts = np.array(sorted(cohorts))
        times = records.map(partial(_select_times, self._cohorts)).persist()
        cohort_count = len(self._cohorts)
        self._bounds = times.map(partial(_find_bounds, cohort_count)).reduce(np.minimum)
        self._edges = np.unique(np.r_[self._bounds[0], -self._bounds[1]])
        count_times = partial(_count_times, cohort_count, self._edges)
        self._histograms = times.map(count_times).reduce(np.add)

    def get_range(self, cohorts: list[int]) -> tuple[float, float]:
        first, negated_last = self._bounds[:, self._cohorts.searchsorted(cohorts)].min(1)
        return first, -negated_last

    def count_between(self, cohorts: list[int], first: float, last: float) -> int:
        first_bin, last_bin = 2 * self._edges.searchsorted([first, last]) + 1
        rows = self._cohorts.searchsorted(cohorts)
        return int(self._histograms[rows, first_bin : last_bin + 1].sum())

    def count_untimed(self, cohorts: list[int]) -> int:
        return int(self._histograms[self._cohorts.searchsorted(cohorts), -1].sum())


def _select_times(cohorts: np.ndarray, records: CooMatrix) -> tuple[np.ndarray, np.ndarray]:
    cohort_indices, is_selected = search_keys(cohorts, compute_cohorts(records))
    return cohort_indices[is_selected], get_column(records, "time")[is_selected]


def _find_bounds(cohort_count: int, selected: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Return each cohort's first time and negated last time, which both combine by minimum."""
    cohort_indices, times = selected
    bounds = np.full((2, cohort_count), np.inf)
    np.fmin.at(bounds[0], cohort_indices, times)
    np.fmin.at(bounds[1], cohort_indices, -times)
    return bounds


def _count_times(
    cohort_count: int, edges: np.ndarray, selected: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Count times in bins: before each edge, at each edge, and last those that are NaN."""
    cohort_indices, times = selected
    bin_count = 2 * len(edges) + 2
    bins = edges.searchsorted(times) + edges.searchsorted(times, "right") + np.isnan(times)
    counts = np.bincount(cohort_indices * bin_count + bins, minlength=cohort_count * bin_count)
    return counts.reshape(cohort_count, bin_count)


@dataclass(frozen=True)
class SourceDiff:
    """A source's old and new content, as times. An untimed record has NaN.

    An old record is retained if the new content has it, perhaps corrected, and is unchanged if
    the new content has an equal one.
    """

    old_times: np.ndarray
    is_retained: np.ndarray
    is_unchanged: np.ndarray
    new_times: np.ndarray

    @staticmethod
    def from_records(
        held_cohorts: list[int], batch_index: int, is_additive: bool, records: CooMatrix
    ) -> SourceDiff:
        cohorts = compute_cohorts(records)
        old = records.filter(np.isin(cohorts, held_cohorts))
        new = records.filter(cohorts == batch_index)
        is_unchanged = np.isin(hash_as_multiset(old), hash_as_multiset(new))
        is_retained = is_unchanged.copy()
        changed = old.filter(~is_unchanged)
        is_corrected = np.isin(hash_entries(changed, ["time"]), hash_entries(new, ["time"]))
        # Another count of the same pair, with no time, is no evidence of a correction.
        is_corrected &= has_timestamp(changed) | (not is_additive)
        event_ids = get_integer_column(changed, EVENT_ID)
        has_same_id = np.isin(event_ids, get_integer_column(new, EVENT_ID))
        is_retained[~is_unchanged] = np.where(event_ids != 0, has_same_id, is_corrected)
        return SourceDiff(
            get_column(old, "time"), is_retained, is_unchanged, get_column(new, "time")
        )
