"""The function from a pair's summed weight and age to its confidence in training."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.events.event_log import EventLog
from spark_cf.frozen_model import FrozenModel
from spark_cf.kernels.hashing import draw_uniform
from spark_cf.settings import Settings

_SECONDS_PER_DAY = 86_400

_SAMPLE_PAIR_COUNT = 300_000  # for estimating the unit weight
_SAMPLE_SALT = 7
_UNIT_WEIGHT_QUANTILE = 0.1

# Weights count as normalised per user if this many users' sums vary by less than this ratio.
_MIN_NORMALISED_USERS = 10
_MAX_NORMALISED_VARIATION = 0.01

# The latest timestamps are ignored as possible outliers: this fraction, up to this count.
_OUTLIER_FRACTION = 0.001
_MAX_OUTLIERS = 1_000


class ConfidenceFunction(FrozenModel):
    """Maps a pair's weight w, in units of `unit_weight` and decayed by age, to its confidence.

    The confidence is log2(1 + w) or w, according to `scaling`. If `alpha` is set, it is MLlib's
    1 + alpha × w.
    """

    scaling: Annotated[Literal["log", "linear"], Field(alias="scale")] = "log"
    half_life_days: float | None = None
    # The weight of a single plain interaction.
    unit_weight: Annotated[float, Field(alias="unit")] = 1.0
    # Whether every user's weights have the same sum.
    is_user_normalised: Annotated[bool, Field(alias="is_shares")] = False
    alpha: float | None = None

    @staticmethod
    def from_event_log(
        event_log: EventLog, settings: Settings, is_weighted: bool
    ) -> ConfidenceFunction:
        """Build the function, estimating its unit weight on a sample of users if `is_weighted`."""
        unweighted = ConfidenceFunction(
            scaling=settings.confidence, half_life_days=settings.halfLifeDays
        )
        if not is_weighted:
            return unweighted

        pairs = _sample_weighted_pairs(event_log)
        weights = np.abs(pairs.values["weight"], dtype=float)
        user_sums = np.bincount(pairs.row_indices, weights)
        is_user_normalised = len(user_sums) >= _MIN_NORMALISED_USERS and bool(
            user_sums.std() < _MAX_NORMALISED_VARIATION * user_sums.mean()
        )
        if is_user_normalised:
            weights *= np.diff(pairs.compute_indptr())[pairs.row_indices]
        if not weights.any():
            return unweighted
        unit_weight = np.quantile(weights[weights > 0], _UNIT_WEIGHT_QUANTILE, method="lower")
        return unweighted.replace(
            unit_weight=float(unit_weight), is_user_normalised=is_user_normalised
        )

    def compute_reference_time(self, event_log: EventLog) -> float:
        """Return the time relative to which ages are measured, or 0 if weights do not decay."""
        if not self.half_life_days:
            return 0.0
        if event_log.statistics.max_time == -np.inf:
            raise InputError(
                f"halfLifeDays={self.half_life_days:g} needs a timestampCol of dates, timestamps "
                "or numbers."
            )
        timestamps = event_log.interactions.map(lambda pairs: pairs.values["last"])
        return estimate_reference_time(timestamps, event_log.statistics.size.ratings)

    def compute_confidences(self, pairs: CooMatrix, reference_time: float) -> np.ndarray | None:
        """Return each pair's confidence, with the sign of its weight, or None if all are 1."""
        weights: Any = pairs.values.get("weight")
        if weights is not None:
            weights = weights / np.float32(self.unit_weight)
            if self.is_user_normalised:
                pair_counts = pairs.row_labels.get("count", np.diff(pairs.compute_indptr()))
                weights = weights * pair_counts.astype(np.float32).take(pairs.row_indices)
        if self.half_life_days:
            ages = np.fmax(reference_time - pairs.values["last"], 0)
            decay = np.exp2(-ages / (self.half_life_days * _SECONDS_PER_DAY))
            weights = np.float32(decay if weights is None else weights * decay)
        if self.alpha is not None:
            weights = np.ones(len(pairs), np.float32) if weights is None else weights
            return np.copysign(1 + self.alpha * np.abs(weights), weights)
        if weights is None or self.scaling == "linear":
            return weights
        return np.copysign(np.log2(1 + np.abs(weights)), weights)


def estimate_reference_time(timestamps: Partitioned[np.ndarray], pair_count: int) -> float:
    """Return the latest of `pair_count` timestamps, ignoring the top 0.1%, up to 1,000.

    With the maximum, a few timestamps far in the future would make every other pair old.
    """
    outlier_count = int(min(_MAX_OUTLIERS, _OUTLIER_FRACTION * pair_count))

    def select_latest(times: np.ndarray) -> np.ndarray:
        return np.sort(times[~np.isnan(times)])[-outlier_count - 1 :]

    def merge_latest(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return select_latest(np.concatenate((left, right)))

    return float(timestamps.map(select_latest).reduce(merge_latest)[0])


def _sample_weighted_pairs(event_log: EventLog) -> CooMatrix:
    """Collect all pairs of a sample of users, with their `weight`."""
    user_fraction = _SAMPLE_PAIR_COUNT / event_log.statistics.size.ratings

    def sample_partition(pairs: CooMatrix) -> CooMatrix:
        is_sampled = draw_uniform(pairs.row_labels["key"], _SAMPLE_SALT) < user_fraction
        indices = pairs.find_row_entries(is_sampled)
        return pairs.drop_ids(weight=pairs.values["weight"]).take(indices).drop_empty_labels()

    return CooMatrix.concat(event_log.interactions.map(sample_partition).collect())
