"""The distribution of event times, which measures age in events and so in no unit of time.

An event is mature if its account was at least `min_account_age` old. Only mature events define
the quantiles, so a burst of new accounts does not shift them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.events.event_log import EventLog
from spark_cf.kernels.hashing import salt_keys
from spark_cf.model.blend import Blend

EMPTY_TIME_SAMPLE = np.empty((0, 2))

_TIME_SAMPLE_SIZE = 100_000
_SAMPLE_OFFSET_SALT = 11
_MIN_ACCOUNT_AGE_FRACTION = 0.05  # of the interquartile range of the event times
_MIN_MATURE_FRACTION = 0.02  # below this, accounts are single sessions, and all count as mature


@dataclass(frozen=True)
class EventTimeQuantiles:
    """A sorted sample of the mature events' times, and the definition of maturity."""

    min_account_age: float
    new_account_ratio: float  # the typical number of new accounts' events per mature event
    times: np.ndarray

    @staticmethod
    def from_sample(sample: np.ndarray) -> EventTimeQuantiles:
        """Estimate all fields from the concatenated partitions of `sample_event_times`."""
        if len(sample) == 0:
            return EventTimeQuantiles(0.0, 0.0, np.empty(0))
        times, account_ages = sample.T
        lower_quartile, upper_quartile = np.quantile(times, [0.25, 0.75])
        min_account_age = _MIN_ACCOUNT_AGE_FRACTION * float(upper_quartile - lower_quartile)
        # The latest quarter is excluded, because that is where a shilling attack would be.
        mature_fraction = float(np.mean(account_ages[times <= upper_quartile] >= min_account_age))
        if mature_fraction < _MIN_MATURE_FRACTION:
            min_account_age = 0.0
            mature_fraction = 1.0
        mature_times = np.sort(times[account_ages >= min_account_age])
        return EventTimeQuantiles(min_account_age, 1 / mature_fraction - 1, mature_times)

    @staticmethod
    def from_event_log(event_log: EventLog, blend: Blend) -> EventTimeQuantiles:
        """Sample the times of `event_log`, and keep the definition of maturity of `blend`."""
        sample = EMPTY_TIME_SAMPLE
        if blend.has_timestamps:
            sample = np.concatenate(sample_event_times(event_log).collect())
        times, account_ages = sample.T
        mature_times = np.sort(times[account_ages >= blend.min_account_age])
        return EventTimeQuantiles(blend.min_account_age, blend.new_account_ratio, mature_times)

    @property
    def has_distinct_times(self) -> bool:
        return len(self.times) > 0 and self.times[0] < self.times[-1]

    def get_cutoff_times(self, later_fractions: np.ndarray) -> np.ndarray:
        """Return the times that `later_fractions` of the events are later than; inf if untimed."""
        if len(self.times) == 0:
            return np.full(len(later_fractions), np.inf)
        later_counts = (later_fractions * len(self.times)).astype(int)
        return self.times[-1 - np.minimum(later_counts, len(self.times) - 1)]


def sample_event_times(event_log: EventLog) -> Partitioned[np.ndarray]:
    """Sample the interactions as rows of (time, account age at that time)."""
    stride = max(1, event_log.statistics.size.ratings // _TIME_SAMPLE_SIZE)
    return event_log.interactions.map(partial(_sample_partition, stride=stride))


def _sample_partition(interactions: CooMatrix, stride: int) -> np.ndarray:
    """Take every `stride`-th interaction of each user, from an offset that their key determines."""
    indptr = interactions.compute_indptr()
    offsets = salt_keys(interactions.row_labels["key"], _SAMPLE_OFFSET_SALT) % np.uint64(stride)
    starts = indptr[:-1] + offsets.astype(np.int64)
    sample_counts = -((starts - indptr[1:]) // stride)  # a ceiling division
    user_indices = np.repeat(np.arange(len(sample_counts)), sample_counts)
    sample_starts = np.cumsum(sample_counts) - sample_counts
    steps = np.arange(len(user_indices)) - sample_starts[user_indices]
    times = get_last_event_times(interactions)[starts[user_indices] + stride * steps]
    account_ages = times - compute_first_times(interactions, indptr)[user_indices]
    return np.c_[times, account_ages][np.isfinite(times)]


def get_last_event_times(interactions: CooMatrix) -> np.ndarray:
    """Return the time of each interaction's last event, or NaN if it has none."""
    if "last" in interactions.values:
        return interactions.values["last"]
    return np.full(len(interactions), np.nan)


def compute_first_times(interactions: CooMatrix, indptr: np.ndarray) -> np.ndarray:
    """Return each user's earliest time; −inf, so always mature, if an interaction is untimed."""
    first_times = np.full(len(indptr) - 1, -np.inf)
    if "time" in interactions.values and len(interactions):
        has_interactions = np.diff(indptr) > 0
        min_times = np.minimum.reduceat(interactions.values["time"], indptr[:-1][has_interactions])
        first_times[has_interactions] = np.where(np.isnan(min_times), -np.inf, min_times)
    return first_times
