"""Synthetic ratings of any size with the statistics of MovieLens, for demos, tests and benchmarks.

Users and items have latent factors. A user selects items by popularity and affinity, and rates them

    mean + user bias + item bias + x_u · y_i + noise,    rounded to the scale,

where the user's factors x_u are only partly correlated with those that select the items.

Items with similar factors form a series, which has a release time. A user rates their items of a
series in one session and in the series' order, either soon after the release or at any later time.
So popularity drifts, and a user's last item predicts their next.

The unit of work is a block of users with equally many ratings. Each block has its own random
stream, so the rows do not depend on how blocks are assigned to tasks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_cf.errors import InputError, create_unknown_name_error

_SCHEMA = "user int, item int, rating float, timestamp long"
_MAX_ID = 2**31 - 1
_RATINGS_PER_TASK = 5_000_000
_RATINGS_PER_BLOCK = 50_000
_CANDIDATES_PER_RATING = 12
_USERS_PER_POOL = 16
_PROBABILITY_SCALE = 2**30  # The fixed-point representation of 1.
_GOLDEN_RATIO_CONJUGATE = 0.618

# Activity and popularity.
_ACTIVITY_SIGMA = 1.2
_LOG_MEDIAN_RANGE = (-40.0, 60.0)
_BISECTION_STEPS = 56
_MAX_POPULARITY_SKEW = 12.0
_TOP_ITEM_BOOST = 1.2
_TOP_ITEM_DECAY = 250

# Factors and ratings.
_RANK = 16
_FACTOR_SCALES = np.arange(1, _RANK + 1, dtype=np.float32) ** -0.5
_FACTOR_SCALES /= np.linalg.norm(_FACTOR_SCALES)
_SELECTION_AFFINITY_WEIGHT = 1.45
_RATING_AFFINITY_WEIGHT = 0.62
_FACTOR_CORRELATION = 0.6  # Between a user's factors for selecting and for rating.
_MEAN_RATING = 3.25
_MAX_RATING = 5.0
_USER_BIAS_STD = 0.42
_ITEM_BIAS_STD = 0.42
_POPULARITY_BIAS_WEIGHT = 0.13
_NOISE_STD = 0.72

# Timestamps. The ranges and the delay are fractions of the whole period.
_ITEMS_PER_SERIES = 16
_RELEASE_TIME_RANGE = (-0.6, 0.95)
_SIGNUP_TIME_RANGE = (-0.5, 0.99)
_EARLY_ADOPTER_FRACTION = 0.5
_EARLY_ADOPTER_DELAY = 0.1
_SALT_RANGE = (1, 1000)
_SESSION_SECONDS = 86_400
_FIRST_TIMESTAMP = 820_454_400  # 1996-01-01
_LAST_TIMESTAMP = 1_230_768_000  # 2009-01-01


@dataclass(frozen=True)
class Shape:
    """The size of a generated data set.

    Args:
        users: The number of users.
        items: The number of items.
        ratings: The number of ratings.
        fewest: The minimum number of ratings of one user.
        most: The maximum number of ratings of one user. By default, `items`.
        half_stars: Whether ratings are multiples of 0.5, rather than of 1.

    Raises:
        InputError: No data set has these sizes.
    """

    users: int
    items: int
    ratings: int
    fewest: int = 1
    most: int | None = None
    half_stars: bool = True

    def __post_init__(self) -> None:
        if not (1 <= self.users <= _MAX_ID and 1 <= self.items <= _MAX_ID and self.fewest >= 1):
            raise InputError(
                f"users and items must be 1 to {_MAX_ID:,}, and fewest at least 1, not "
                f"users={self.users}, items={self.items} and fewest={self.fewest}."
            )
        min_rating_count = self.users * self.fewest
        max_rating_count = self.users * self.max_ratings_per_user
        if not min_rating_count <= self.ratings <= max_rating_count:
            raise InputError(
                f"{self.users:,} users and {self.items:,} items can have {min_rating_count:,} to "
                f"{max_rating_count:,} ratings, not {self.ratings:,}."
            )

    @property
    def max_ratings_per_user(self) -> int:
        return min(self.most or self.items, self.items)


SHAPES = {
    "demo": Shape(2_000, 1_000, 100_000, fewest=10, most=600),
    "ml-100k": Shape(943, 1_682, 100_000, fewest=20, most=737, half_stars=False),
    "ml-1m": Shape(6_040, 3_706, 1_000_209, fewest=20, most=2_314, half_stars=False),
    "ml-10m": Shape(69_878, 10_677, 10_000_054, fewest=20, most=7_359),
    "netflix": Shape(480_189, 17_770, 100_480_507, most=17_653, half_stars=False),
}


def generate_ratings(
    spark: SparkSession, shape: str | Shape = "ml-10m", seed: int = 0
) -> DataFrame:
    """Generate exactly `shape.ratings` ratings of distinct (user, item) pairs.

    Ids start at 1. Every user appears, and so does every item if there are enough ratings.

    Args:
        spark: The session.
        shape: A `Shape`, or a name in `SHAPES`.
        seed: The random seed. The rows depend only on it and `shape`.

    Returns:
        The columns user, item, rating and timestamp. Each action generates the same rows again.

    Raises:
        InputError: `shape` is an unknown name.
    """
    from spark_cf.spark.sessions import get_backend  # Imported lazily: workers do not need it.

    if isinstance(shape, str):
        if shape not in SHAPES:
            raise create_unknown_name_error("shape", shape, SHAPES)
        shape = SHAPES[shape]
    seed %= 2**64
    blocks = _plan_blocks(shape, seed)

    def generate_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        simulator = _RatingSimulator(shape, seed)
        for batch in batches:
            for block_index in batch.column(0).to_pylist():
                yield simulator.generate_block(*blocks[block_index].tolist())

    task_count = max(get_backend(spark).cores, shape.ratings // _RATINGS_PER_TASK)
    block_indices = spark.range(len(blocks), numPartitions=min(task_count, len(blocks)))
    return block_indices.mapInArrow(generate_partition, _SCHEMA)


def _compute_activity_histogram(shape: Shape) -> np.ndarray:
    """Count the users with `fewest`, `fewest + 1`, ... ratings: log-normal, with an exact total."""
    from scipy.special import ndtr  # Imported lazily: workers and the command line do not need it.

    log_thresholds = np.log(np.arange(shape.max_ratings_per_user - shape.fewest) + 0.5)
    extra_rating_count = shape.ratings - shape.users * shape.fewest

    def count_users_above(log_median: float) -> np.ndarray:
        fractions = ndtr((log_median - log_thresholds) / _ACTIVITY_SIGMA)
        return np.rint(shape.users * fractions).astype(np.int64)

    low, high = _LOG_MEDIAN_RANGE
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if count_users_above(middle).sum() <= extra_rating_count:
            low = middle
        else:
            high = middle
    user_counts = count_users_above(low)
    # The remaining ratings go to thresholds whose count differs between the two bounds.
    borderline_indices = np.flatnonzero(count_users_above(high) > user_counts)
    user_counts[borderline_indices[: extra_rating_count - user_counts.sum()]] += 1
    return -np.diff(user_counts, prepend=shape.users, append=0)


def _plan_blocks(shape: Shape, seed: int) -> np.ndarray:
    """Return the arguments of `generate_block` for each block, shuffled to balance the tasks."""
    blocks = []
    first_user = 0
    first_rating = 0
    histogram = _compute_activity_histogram(shape)
    for extra_rating_count in np.flatnonzero(histogram).tolist():
        ratings_per_user = shape.fewest + extra_rating_count
        remaining_users = int(histogram[extra_rating_count])
        while remaining_users:
            user_count = min(remaining_users, max(1, _RATINGS_PER_BLOCK // ratings_per_user))
            blocks.append((first_user, first_rating, user_count, ratings_per_user))
            first_user += user_count
            first_rating += user_count * ratings_per_user
            remaining_users -= user_count
    return np.random.default_rng(seed).permutation(np.array(blocks))


class _RatingSimulator:
    """Holds the items, indexed by descending popularity, and generates blocks of ratings."""

    def __init__(self, shape: Shape, seed: int) -> None:
        self._shape = shape
        self._seed = seed
        rng = np.random.default_rng([seed, 0])

        # This curve fits the MovieLens and Netflix sets, whose top item reaches half the users.
        skew = min(1 + math.sqrt(shape.users * shape.items / shape.ratings), _MAX_POPULARITY_SKEW)
        relative_rank = np.arange(shape.items) / shape.items
        top_item_boost = _TOP_ITEM_BOOST * np.exp(-_TOP_ITEM_DECAY * relative_rank)
        log_popularity = -skew * np.sqrt(relative_rank) + top_item_boost
        self._popularity = np.exp(log_popularity)
        self._popularity_suffix_sums = np.cumsum(self._popularity[::-1])[::-1]

        self._item_ids = rng.permutation(shape.items).astype(np.int32) + 1
        mean_item_biases = _POPULARITY_BIAS_WEIGHT * (log_popularity + skew / 4)
        self._item_biases = rng.normal(mean_item_biases, _ITEM_BIAS_STD)
        # Normalized, or else the items with the largest norms would become the popular ones.
        factors = _sample_normal(rng, shape.items, _RANK) * _FACTOR_SCALES
        self._item_factors = factors / np.linalg.norm(factors, axis=1, keepdims=True)

        # A stride that is coprime with the user count permutes the user ids.
        self._user_stride = int(shape.users * _GOLDEN_RATIO_CONJUGATE) + 1
        while math.gcd(self._user_stride, shape.users) != 1:
            self._user_stride += 1

        # The signs of an item's first factors are the bits of its series index.
        bit_count = max(1, (shape.items // _ITEMS_PER_SERIES).bit_length())
        series_bits = factors[:, :bit_count] > 0
        series_indices = series_bits @ (1 << np.arange(series_bits.shape[1]))
        series_count = series_indices.max() + 1
        self._release_times = rng.uniform(*_RELEASE_TIME_RANGE, series_count)[series_indices]
        self._series_salts = rng.uniform(*_SALT_RANGE, series_count)[series_indices]
        self._session_offsets = rng.uniform(0, _SESSION_SECONDS, shape.items)

    def generate_block(
        self, first_user: int, first_rating: int, user_count: int, ratings_per_user: int
    ) -> pa.RecordBatch:
        """Generate the ratings of `user_count` users. The `first_*` indices are global."""
        rng = np.random.default_rng([self._seed, 1, first_user])
        user_factors = _sample_normal(rng, user_count, _RANK)
        items = self._sample_items(rng, user_factors, ratings_per_user)
        self._cover_catalogue(items, first_rating)
        # Blocks are ordered by activity, and the stride decorrelates the ids from it.
        user_indices = np.arange(first_user, first_user + user_count)
        user_ids = (user_indices * self._user_stride % self._shape.users).astype(np.int32) + 1
        return pa.record_batch(
            {
                "user": np.repeat(user_ids, ratings_per_user),
                "item": self._item_ids[items].ravel(),
                "rating": self._sample_ratings(rng, user_factors, items).ravel(),
                "timestamp": self._sample_timestamps(rng, items).ravel(),
            }
        )

    def _sample_items(
        self, rng: np.random.Generator, user_factors: np.ndarray, ratings_per_user: int
    ) -> np.ndarray:
        """Sample distinct items for each user, in proportion to popularity × exp(affinity).

        Several users share a pool of candidates, so the cost is independent of the catalogue size.
        """
        user_count = len(user_factors)
        pool_size = min(self._shape.items, _CANDIDATES_PER_RATING * ratings_per_user)
        users_per_pool = min(user_count, _USERS_PER_POOL)
        pool_count = math.ceil(user_count / users_per_pool)
        pools, weights = self._sample_pools(rng, pool_count, pool_size)
        pooled_factors = np.resize(
            _SELECTION_AFFINITY_WEIGHT * user_factors, (pool_count, users_per_pool, _RANK)
        )
        affinities = pooled_factors @ self._item_factors[pools].transpose(0, 2, 1)
        rates = np.exp(affinities) * weights[:, None]
        # The smallest exponential keys are a weighted sample without replacement.
        keys = -np.log1p(-rng.random(rates.shape, dtype=np.float32)) / rates
        selected = np.sort(np.argpartition(keys, ratings_per_user - 1)[..., :ratings_per_user])
        items = np.take_along_axis(pools[:, None], selected, axis=2)
        return items.reshape(-1, ratings_per_user)[:user_count]

    def _sample_pools(
        self, rng: np.random.Generator, pool_count: int, pool_size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return systematic samples of the items by popularity, and their importance weights."""
        scales = (pool_size - np.arange(pool_size)) / self._popularity_suffix_sums[:pool_size]
        # The most popular items are in every pool, and the others share the remaining slots.
        scale = scales[np.argmax(scales * self._popularity[:pool_size] <= 1 + 1e-9)]
        probabilities = np.minimum(scale * self._popularity, 1.0)
        item_order = rng.permutation(self._shape.items)
        # In fixed point, so that rounding can never select an item twice.
        widths = np.ceil(probabilities[item_order] * _PROBABILITY_SCALE).astype(np.int64)
        offsets = rng.integers(_PROBABILITY_SCALE, size=(pool_count, 1))
        points = offsets + _PROBABILITY_SCALE * np.arange(pool_size)
        pools = item_order[np.searchsorted(np.cumsum(widths), points, side="right")]
        return pools, (self._popularity[pools] / probabilities[pools]).astype(np.float32)

    def _cover_catalogue(self, items: np.ndarray, first_rating: int) -> None:
        """Assign each user a range of items, in place, so that every item has a rating."""
        user_count, ratings_per_user = items.shape
        items_per_rating = min(self._shape.items / self._shape.ratings, 1.0)
        rating_offsets = first_rating + ratings_per_user * np.arange(user_count + 1)
        range_bounds = np.rint(rating_offsets * items_per_rating).astype(np.int64)
        rows = np.flatnonzero(np.diff(range_bounds))
        range_starts = range_bounds[rows, None]
        range_ends = range_bounds[rows + 1, None]
        sampled_items = items[rows]
        # Sampled items inside the range move to the columns that are about to be overwritten.
        is_outside = (sampled_items < range_starts) | (sampled_items >= range_ends)
        sampled_items = np.take_along_axis(sampled_items, np.argsort(is_outside, kind="stable"), 1)
        assigned_items = range_starts + np.arange(ratings_per_user)
        items[rows] = np.where(assigned_items < range_ends, assigned_items, sampled_items)

    def _sample_ratings(
        self, rng: np.random.Generator, user_factors: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        independent_weight = math.sqrt(1 - _FACTOR_CORRELATION**2)
        independent_factors = independent_weight * _sample_normal(rng, *user_factors.shape)
        rating_factors = _FACTOR_CORRELATION * user_factors + independent_factors
        affinities = np.einsum("uk,uik->ui", rating_factors, self._item_factors[items])
        scores = (
            _MEAN_RATING
            + _USER_BIAS_STD * _sample_normal(rng, len(items), 1)
            + self._item_biases[items]
            + _RATING_AFFINITY_WEIGHT * affinities
            + _NOISE_STD * _sample_normal(rng, *items.shape)
        )
        step = 0.5 if self._shape.half_stars else 1.0
        return np.clip(np.rint(scores / step) * step, step, _MAX_RATING).astype(np.float32)

    def _sample_timestamps(self, rng: np.random.Generator, items: np.ndarray) -> np.ndarray:
        signup_times = rng.uniform(*_SIGNUP_TIME_RANGE, (len(items), 1))
        user_salts = rng.uniform(*_SALT_RANGE, (len(items), 1))
        # One uniform variate for each (user, series), without a table of all such pairs.
        variates = user_salts * self._series_salts[items]
        variates -= np.floor(variates)
        release_times = self._release_times[items]
        earliest_times = np.maximum(release_times, signup_times.clip(0))
        log_quantiles = np.log(np.maximum(variates, 1e-12) / _EARLY_ADOPTER_FRACTION)
        early_times = release_times - _EARLY_ADOPTER_DELAY * log_quantiles
        is_early = variates < _EARLY_ADOPTER_FRACTION
        is_early &= (earliest_times <= early_times) & (early_times < 1)
        # The lower digits of a variate serve as a second, independent one.
        late_times = earliest_times + (1 - earliest_times) * (1000 * variates % 1) ** 2
        period_seconds = _LAST_TIMESTAMP - _SESSION_SECONDS - _FIRST_TIMESTAMP
        times = np.where(is_early, early_times, late_times)
        session_starts = _FIRST_TIMESTAMP + period_seconds * times
        return (session_starts + self._session_offsets[items]).astype(np.int64)


def _sample_normal(rng: np.random.Generator, *dimensions: int) -> np.ndarray:
    return rng.standard_normal(dimensions, dtype=np.float32)
