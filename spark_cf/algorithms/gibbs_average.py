"""The running average of the Gibbs samples' predictions, kept as one low-rank factorisation."""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.linalg import compute_column_gram, compute_product_svd
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType

# Over this many consecutive samples the factors rotate so little that they can be averaged.
_WINDOW_LENGTH = 5


class SampleAverage:
    """Averages the biases, and the products XYᵀ by a truncated SVD at twice the samples' rank.

    `tables` is the result once all `sample_count` samples have been added.
    """

    def __init__(self, bias_tables: EntityTables, sample_rank: int, sample_count: int) -> None:
        self.tables = bias_tables
        self._max_rank = 2 * sample_rank
        self._sample_count = sample_count
        self._added_count = 0
        self._window_mean = bias_tables

    def add_sample(self, sample: EntityTables) -> None:
        """Add `sample` to the current window, and merge the window into `tables` if it is full."""
        window_length = 1 + self._added_count % _WINDOW_LENGTH
        self._added_count += 1
        self._window_mean = _average_factors(self._window_mean, sample, 1 / window_length)
        if window_length == _WINDOW_LENGTH or self._added_count == self._sample_count:
            window_weight = window_length / self._added_count
            self.tables = _average_products(
                self.tables, self._window_mean, window_weight, self._max_rank
            )


def _average_factors(mean: EntityTables, sample: EntityTables, weight: float) -> EntityTables:
    """Return (1 − weight) × `mean` + weight × `sample`, element by element."""

    def interpolate_rows(_: EntityType, mean_rows: Columns, sample_rows: Columns) -> Columns:
        return {
            name: mean_rows[name] + weight * (sample_rows[name] - mean_rows[name])
            for name in ("factors", "bias")
        }

    return sample if weight == 1 else mean.map(interpolate_rows, sample)


def _average_products(
    mean: EntityTables, sample: EntityTables, weight: float, max_rank: int
) -> EntityTables:
    """Factorise (1 − weight) × the XYᵀ of `mean` + weight × that of `sample`, at `max_rank`."""

    def stack_factors(_: EntityType, mean_rows: Columns, sample_rows: Columns) -> Columns:
        mean_factors = (1 - weight) ** 0.5 * mean_rows["factors"]
        sample_factors = weight**0.5 * sample_rows["factors"]
        biases = mean_rows["bias"] + weight * (sample_rows["bias"] - mean_rows["bias"])
        return {"factors": np.c_[mean_factors, sample_factors], "bias": biases}

    stacked_tables = mean.map(stack_factors, sample)
    user_projection, singular_values, item_projection = compute_product_svd(
        compute_column_gram(stacked_tables.users, "factors"),
        compute_column_gram(stacked_tables.items, "factors"),
    )

    def truncate_factors(entity: EntityType, rows: Columns) -> Columns:
        projection = user_projection if entity == "user" else item_projection
        projection = (projection * np.sqrt(singular_values))[:, :max_rank].astype(np.float32)
        return {"factors": rows["factors"] @ projection, "bias": rows["bias"]}

    return stacked_tables.map(truncate_factors)
