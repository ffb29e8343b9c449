"""The built-in item features: popularity at several half-lives, age, mean rating and repeat rate.

Counts decay with the fraction of all events that are later, so no unit of time is assumed. Events
of new accounts count only in proportion to an item's mature events (see `event_times`), which
limits what a shilling attack can gain.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from spark_cf.engine.columns import Columns, select_columns, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.kernels.sequences import AGE_BUCKET_COUNT, compute_decayed_counts
from spark_cf.model.blend import RELIABILITY, TREND_FEATURE_NAMES, TREND_FEATURES, Blend
from spark_cf.model.matrices import RatingScale
from spark_cf.ranking.features.base import Feature, FeatureContext, Prior
from spark_cf.ranking.features.event_times import (
    EMPTY_TIME_SAMPLE,
    EventTimeQuantiles,
    compute_first_times,
    get_last_event_times,
)

# The features that are logarithms of decayed counts, with the half-life of each as a fraction of
# all events, and its pseudo-count. The first does not decay.
_COUNT_FEATURE_NAMES = ("popularity", "fastTrend", "trend", "slowTrend")
_HALF_LIVES = np.array([np.inf, 0.003, 0.02, 0.12])
_PSEUDO_COUNTS = np.array([2.0, 0.6, 1.0, 1.0])
_COUNT_FEATURE_INDICES = [TREND_FEATURE_NAMES.index(name) for name in _COUNT_FEATURE_NAMES]

# An age is the fraction of all events that are later.
_BUCKET_MAX_AGES = np.geomspace(0.0005, 1, AGE_BUCKET_COUNT)
_BUCKET_AGES = np.r_[0, np.sqrt(_BUCKET_MAX_AGES[:-1] * _BUCKET_MAX_AGES[1:])]
_AGE_OFFSET = 0.01  # keeps the logarithm of an age finite
# Multiples of 2^−20 add exactly, so a sum does not depend on the order of its terms.
_DECAY_WEIGHTS = np.round(np.exp2(20 - _BUCKET_AGES[:, None] / _HALF_LIVES)) / 2**20

# Multiples of the typical ratio of new to mature events. Up to the first, new events count towards
# an item's trend. Above the second, the item's reliability falls.
_TREND_RATIO_LIMIT = 1.5
_RELIABILITY_RATIO_LIMIT = 3.0
_MIN_NEW_ACCOUNT_RATIO = 0.3
_MATURE_PSEUDO_COUNT = 4.0
_RATIO_BINS = np.r_[0, np.geomspace(0.05, 100, 63)]
_MEAN_PSEUDO_COUNT = 8  # shrinks an item's mean rating and repeat rate


class TrendFeature(Feature):
    """A feature in the column TREND_FEATURES.

    Updates and erasure recompute it, so it holds nothing that has left the event log.
    """

    @property
    def columns(self) -> tuple[str, ...]:
        return (TREND_FEATURES, RELIABILITY)

    def fit(self, context: FeatureContext, items: KeyedTable) -> KeyedTable:
        aggregate = partial(
            _aggregate_partition,
            min_account_age=context.event_times.min_account_age,
            bucket_boundaries=_get_bucket_boundaries(context.event_times),
        )
        partition_sums = context.event_log.interactions.map(aggregate)
        sums = items.partitioner.shuffle_to_table(partition_sums, _merge_sums)
        (histogram,) = sums.sum(_compute_ratio_histogram)
        typical_ratios = _compute_typical_ratios(histogram, context.blend.new_account_ratio)
        rating_scale = context.rating_scale

        def set_columns(item_rows: Columns, item_sums: Columns) -> Columns:
            trend_columns = _compute_trend_columns(item_sums, typical_ratios, rating_scale)
            return item_rows | _discount_rolled_back_pairs(item_rows | trend_columns)

        return items.map(set_columns, sums)


class MeanRatingFeature(TrendFeature):
    """The item's standardised mean rating, which requires ratings."""

    def is_applicable(self, blend: Blend, statistics: InteractionStatistics) -> bool:
        return statistics.rated_count > 0


class RepeatRateFeature(TrendFeature):
    """The fraction of the item's users who have several events, which requires repeats."""

    def is_applicable(self, blend: Blend, statistics: InteractionStatistics) -> bool:
        return blend.repeat_count_column == "events"


FEATURES = (
    TrendFeature(
        "popularity", Prior(-0.3, 0.25, activity_std=0.15, popularity_std=0.03, untimed_mean=-0.1)
    ),
    TrendFeature("fastTrend", Prior(0.15, 0.1), requires_timestamps=True),
    TrendFeature("trend", Prior(0.4, 0.15, activity_std=0.07), requires_timestamps=True),
    TrendFeature("slowTrend", Prior(0.35, 0.15), requires_timestamps=True),
    TrendFeature("age", Prior(-0.2, 0.2), requires_timestamps=True),
    MeanRatingFeature("meanRating", Prior(0.2, 0.2, untimed_mean=0.1)),
    RepeatRateFeature("repeatRate", Prior(0.1, 1.0)),
)


def select_positive_interactions(interactions: CooMatrix) -> CooMatrix:
    """Drop the interactions with a negative weight, which marks negative feedback."""
    if "weight" not in interactions.values:
        return interactions
    return interactions.filter(~(interactions.values["weight"] < 0))


def compute_cold_item_columns(item_keys: np.ndarray, rating_scale: RatingScale) -> Columns:
    """Return the columns TREND_FEATURES and RELIABILITY for items that have no events."""
    no_indices = np.empty(0, np.uint32)
    no_interactions = CooMatrix(
        {"key": item_keys[:0]},
        {"key": item_keys},
        no_indices,
        no_indices,
        {"rating": np.empty(0, np.float32)},
    )
    bucket_boundaries = _get_bucket_boundaries(EventTimeQuantiles.from_sample(EMPTY_TIME_SAMPLE))
    sums = _aggregate_partition(no_interactions, 0.0, bucket_boundaries)
    return _compute_trend_columns(sums, np.ones(len(_HALF_LIVES)), rating_scale)


def _get_bucket_boundaries(event_times: EventTimeQuantiles) -> np.ndarray:
    return event_times.get_cutoff_times(_BUCKET_MAX_AGES[:-1])


def _aggregate_partition(
    interactions: CooMatrix, min_account_age: float, bucket_boundaries: np.ndarray
) -> Columns:
    """Compute one user partition's contribution to the inputs of `_compute_trend_columns`."""
    item_keys = interactions.column_labels["key"]
    positives = select_positive_interactions(interactions)
    indptr = positives.compute_indptr()
    times = get_last_event_times(positives)
    decayed_counts, oldest_buckets, rating_sums = compute_decayed_counts(
        (indptr, positives.column_indices, times, positives.values["rating"]),
        len(item_keys),
        compute_first_times(positives, indptr) + min_account_age,
        bucket_boundaries,
        _DECAY_WEIGHTS,
    )
    repeat_counts = np.zeros(len(item_keys))
    if "events" in positives.values:
        repeated_entries = np.flatnonzero(positives.values["events"] > 1)
        repeated_items = positives.column_indices[repeated_entries]
        repeat_counts += np.bincount(repeated_items, minlength=len(item_keys))
    return {
        "key": item_keys,
        "counts": decayed_counts,
        "oldest": oldest_buckets,
        "ratings": rating_sums,
        "repeats": repeat_counts,
    }


def _merge_sums(chunks: list[Columns]) -> Columns:
    """Merge the results of `_aggregate_partition` for one partition of the items."""
    sums = sum_by_key([select_columns(chunk, ("counts", "ratings", "repeats")) for chunk in chunks])
    oldest_buckets = np.zeros(len(sums["key"]), np.int32)
    for chunk in chunks:
        np.maximum.at(oldest_buckets, np.searchsorted(sums["key"], chunk["key"]), chunk["oldest"])
    return sums | {"oldest": oldest_buckets}


def _compute_ratio_histogram(sums: Columns) -> tuple[np.ndarray]:
    """For each half-life, bin the mature events by their item's ratio of new to mature events."""
    new_counts, mature_counts = sums["counts"].transpose(1, 2, 0)
    bin_indices = np.searchsorted(_RATIO_BINS[:-1], new_counts / (mature_counts + 1e-9))
    histograms = [
        np.bincount(indices, weights, len(_RATIO_BINS))
        for indices, weights in zip(bin_indices, mature_counts, strict=True)
    ]
    return (np.array(histograms),)


def _compute_typical_ratios(histogram: np.ndarray, min_ratio: float) -> np.ndarray:
    """Return the median ratio for each half-life, and at least `min_ratio`.

    A campaign brings new accounts to most items and raises the median. An attack does not.
    """
    cumulative_counts = np.cumsum(histogram, 1)
    median_bins = (cumulative_counts < cumulative_counts[:, -1:] / 2).sum(1)
    return np.maximum(min_ratio, _RATIO_BINS[median_bins])


def _compute_trend_columns(
    sums: Columns, typical_ratios: np.ndarray, rating_scale: RatingScale
) -> Columns:
    """Compute the columns TREND_FEATURES and RELIABILITY from merged `sums`."""
    new_counts, mature_counts = sums["counts"].transpose(1, 0, 2)
    mature_totals = mature_counts[:, 0]
    totals = sums["counts"][:, :, 0].sum(1)

    max_ratios = _RELIABILITY_RATIO_LIMIT * np.maximum(typical_ratios, _MIN_NEW_ACCOUNT_RATIO)
    max_new_counts = max_ratios * (mature_counts + _MATURE_PSEUDO_COUNT)
    # Both are squared, so that a larger attack gains less than a smaller one.
    reliability = (1 - (new_counts - max_new_counts).max(1, initial=0) / (1 + totals)) ** 2
    new_count_weight = np.square(max_new_counts / np.maximum(new_counts, max_new_counts)).min(
        1, keepdims=True
    )

    # An attacked item keeps about as many new events as it would have had without the attack.
    capped_counts = np.minimum(
        new_counts, _TREND_RATIO_LIMIT * typical_ratios * (mature_counts + 1)
    )
    baseline_counts = np.minimum(new_counts, typical_ratios * mature_counts / 2)
    trusted_counts = new_count_weight * capped_counts + (1 - new_count_weight) * baseline_counts
    log_counts = np.log(mature_counts + trusted_counts + _PSEUDO_COUNTS)
    # An item that has only an attack's events must not look like a trending new item.
    log_counts[:, 1:] += (np.log(reliability) / (1 + mature_totals))[:, None]

    rating_counts, rating_sums = sums["ratings"].T
    z_sums = (rating_sums - rating_counts * rating_scale.mean) / rating_scale.standard_deviation
    values_by_name = dict(zip(_COUNT_FEATURE_NAMES, log_counts.T, strict=True)) | {
        "age": np.log(_BUCKET_AGES[sums["oldest"]] + _AGE_OFFSET),
        "meanRating": reliability * (z_sums / (rating_counts + _MEAN_PSEUDO_COUNT)),
        "repeatRate": reliability * (sums["repeats"] / (totals + _MEAN_PSEUDO_COUNT)),
    }
    values = np.column_stack([values_by_name[name] for name in TREND_FEATURE_NAMES])
    return {
        "key": sums["key"],
        TREND_FEATURES: values.astype(np.float32),
        RELIABILITY: reliability.astype(np.float32),
    }


def _discount_rolled_back_pairs(item_rows: Columns) -> Columns:
    """Scale counts and reliability down by the pairs that a rollback removed from popularity."""
    kept_fraction = np.float32((item_rows["popularity"] + 1) / (item_rows["positive"] + 1))
    values = item_rows[TREND_FEATURES].copy()
    values[:, _COUNT_FEATURE_INDICES] += np.log(kept_fraction)[:, None]
    return {TREND_FEATURES: values, RELIABILITY: item_rows[RELIABILITY] * kept_fraction}
