"""How each record of a donor log relates to a target log. `log_merge` has the rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from spark_cf.engine.checksums import hash_entries
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.events.aggregation import BatchOrder, aggregate_events, get_column, with_columns
from spark_cf.events.claims import select_by_label
from spark_cf.events.records import (
    CONTENT_COLUMNS,
    EVENT_ID,
    Selection,
    compute_cohorts,
    get_batch_indices,
    get_integer_column,
    has_timestamp,
    hash_as_multiset,
    is_active,
    select_pairs,
)

# Converting a weight to other eventWeights changes its last bits.
_WEIGHT_MANTISSA_BITS = 16


class Label(IntEnum):
    """The bits of a donor record's label."""

    IS_TIMED = 1
    IS_EARLIER = 2  # than every record of the target
    IS_LATER = 4
    HAS_PAIR = 8  # the target has its user and item
    HAS_MATCH = 16  # it is paired with an equal record of the target
    IS_EQUAL = 32  # that, or it is an untimed value and the target has its pair's latest value
    IS_CORRECTED = 64  # an unpaired record of the target has its user, item and time
    HAS_EVENT_ID = 128  # the target has its event id
    HAS_ROLLED_OFF = 256  # it precedes all that the target has from the same source


@dataclass(frozen=True)
class DonorMatcher:
    """Pairs the equal records of one partition of each log.

    `shared_batches` maps donor batches to the target's batch of the same source.
    """

    is_additive: bool
    has_event_ids: bool
    shared_batches: Mapping[int, int]

    def label_records(
        self,
        time_range: np.ndarray,
        first_times: dict[int, float],
        last_batches: dict[int, int],
        batch_orders: tuple[BatchOrder, BatchOrder],
        donor: CooMatrix,
        target: CooMatrix,
    ) -> Selection:
        """Key every donor record by its cohort and its `Label` bits.

        Args:
            time_range: The target's, from `find_time_range`.
            first_times: For each donor cohort, the target's first time from the same source.
            last_batches: For each donor cohort, the last batch that supplied it.
            batch_orders: The donor's and the target's.
            donor: The donor's records.
            target: The target's records.
        """
        event_ids = get_integer_column(donor, EVENT_ID)
        has_event_id = (event_ids != 0) & np.isin(event_ids, get_integer_column(target, EVENT_ID))
        target = select_pairs(target, donor)
        target = target.filter(is_active(target))
        times = get_column(donor, "time")
        is_timed = has_timestamp(donor)
        target_matches, donor_matches = self._pair_records(
            target, is_active(target), donor, is_active(donor)
        )
        has_match = np.zeros(len(donor), bool)
        has_match[donor_matches] = True
        unpaired_keys = np.delete(hash_entries(target, ["time"]), target_matches)
        is_corrected = np.isin(hash_entries(donor, ["time"]), unpaired_keys)
        is_equal = has_match
        cohorts, cohort_indices = np.unique(compute_cohorts(donor), return_inverse=True)
        if not self.is_additive:
            # An absorbed record has its export's position, which hides the order of the updates.
            batches = np.array([last_batches[cohort] for cohort in cohorts.tolist()], np.int32)
            ordered = with_columns(donor, batch=batches[cohort_indices])
            donor_pairs, target_pairs = map(aggregate_events, (ordered, target), batch_orders)
            columns = ("rating", "weight")
            target_values = np.r_[
                hash_entries(target_pairs, columns), hash_entries(target, columns)
            ]
            equal_pairs = donor_pairs.filter(
                np.isin(hash_entries(donor_pairs, columns), target_values)
            )
            is_equal = has_match | (~is_timed & donor.isin(equal_pairs))

        source_first_times = np.array(
            [first_times.get(cohort, -np.inf) for cohort in cohorts.tolist()]
        )
        has_target_times = np.isfinite(time_range[0])
        masks = {
            Label.IS_TIMED: is_timed,
            Label.IS_EARLIER: (times < time_range[0]) & has_target_times,
            Label.IS_LATER: (times > -time_range[1]) & has_target_times,
            Label.HAS_PAIR: donor.isin(target),
            Label.HAS_MATCH: has_match,
            Label.IS_EQUAL: is_equal,
            Label.IS_CORRECTED: is_corrected,
            Label.HAS_EVENT_ID: has_event_id,
            Label.HAS_ROLLED_OFF: np.where(
                is_timed, times < source_first_times[cohort_indices], ~is_corrected
            ),
        }
        labels = np.sum([bit.value * mask for bit, mask in masks.items()], axis=0)
        return select_by_label(donor, np.arange(len(donor)), labels)

    def select_matches(
        self, keys: list[int], target: CooMatrix, donor: CooMatrix, labelled: Selection
    ) -> Selection:
        """Label each paired target record with the index in `keys` of its donor record's key."""
        sorted_keys = np.array(keys, np.uint64)
        donor_keys = labelled[1]
        target_matches, donor_matches = self._pair_records(
            target, is_active(target), donor, np.isin(donor_keys, sorted_keys)
        )
        key_indices = sorted_keys.searchsorted(donor_keys[donor_matches])
        return select_by_label(target, target_matches, key_indices)

    def select_by_donor_cohort(
        self, cohorts: list[int], target: CooMatrix, donor: CooMatrix
    ) -> Selection:
        """Label each target record that equals a donor record of `cohorts` with that cohort."""
        donor_cohorts = compute_cohorts(donor)
        target_matches, donor_matches = self._pair_records(
            target, is_active(target), donor, np.isin(donor_cohorts, cohorts)
        )
        return select_by_label(target, target_matches, donor_cohorts[donor_matches])

    def _pair_records(
        self, target: CooMatrix, target_mask: np.ndarray, donor: CooMatrix, donor_mask: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of equal records, among those in the masks. Each is paired once."""
        # Of several equal records, those of the same source are paired first.
        target_mask = target_mask & target.isin(donor)
        target_indices = _order_indices(target, target_mask, [*self.shared_batches.values()])
        donor_indices = _order_indices(donor, donor_mask, [*self.shared_batches])
        _, target_matches, donor_matches = np.intersect1d(
            self._hash_records(target.take(target_indices)),
            self._hash_records(donor.take(donor_indices)),
            return_indices=True,
        )
        return target_indices[target_matches], donor_indices[donor_matches]

    def _hash_records(self, records: CooMatrix) -> np.ndarray:
        mantissas, exponents = np.frexp(get_column(records, "weight"))
        rounded = np.round(np.ldexp(mantissas, _WEIGHT_MANTISSA_BITS))
        weights = np.ldexp(rounded, exponents - _WEIGHT_MANTISSA_BITS).astype(np.float32)
        columns = tuple(name for name in CONTENT_COLUMNS if name != EVENT_ID or self.has_event_ids)
        return hash_as_multiset(with_columns(records, weight=weights), columns)


def _order_indices(records: CooMatrix, mask: np.ndarray, first_batches: list[int]) -> np.ndarray:
    """Return the indices in `mask`, starting with those of records from `first_batches`."""
    is_first = np.isin(get_batch_indices(records), first_batches)
    return np.r_[np.flatnonzero(mask & is_first), np.flatnonzero(mask & ~is_first)]


def find_time_range(records: CooMatrix) -> np.ndarray:
    """Return the first time and the negated last time, so that both combine by minimum."""
    times = get_column(records, "time")
    return np.array([np.fmin.reduce(times, initial=np.inf), np.fmin.reduce(-times, initial=np.inf)])


def count_labels(selection: Selection) -> Counter[int]:
    keys, counts = np.unique(selection[1], return_counts=True)
    return Counter(dict(zip(keys.tolist(), counts.tolist(), strict=True)))
