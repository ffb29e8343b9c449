"""The Gibbs sampler's prior: a row is Gaussian with mean Wᵀf and precision Λ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from spark_cf.algorithms.linalg import compute_column_gram, compute_gram
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType, KeyedTable
from spark_cf.model.explicit_factors import compute_side_features

# The Wishart prior counts as this many rows, or as a third of a small table's.
_MAX_PSEUDO_ROW_COUNT = 300
_PSEUDO_ROW_VARIANCE = 0.18  # divided by the square root of a row's length

_MIN_FEATURE_VARIANCE = 1e-6
_INTERCEPT_STD = 0.1  # the constant feature is divided by it, which weakens its penalty
_WEIGHT_L2_PRIOR_RATE = 0.01  # of the gamma prior on `weight_l2`
_FEATURE_MAP_L2 = 0.1
_FEATURE_MAP_DECIMALS = 6


@dataclass
class NormalWishartPrior:
    """The users' or the items' standardised side features f, and the state of their prior."""

    entity: EntityType
    features: KeyedTable
    feature_gram: np.ndarray
    row_count: int
    weight_l2: float = 10.0  # the penalty on W, which is redrawn in each sweep

    @staticmethod
    def from_table(entity: EntityType, side_table: KeyedTable) -> NormalWishartPrior:
        """Build the prior from each row's implicit factors and `count`."""
        raw_features = side_table.map(lambda rows: {"features": compute_side_features(rows)})
        raw_gram = compute_column_gram(raw_features, "features")
        row_count = raw_gram[0, 0]  # feature 0 is the constant 1
        means = raw_gram[0] / row_count
        stds = np.sqrt(np.maximum(np.diag(raw_gram) / row_count - means**2, _MIN_FEATURE_VARIANCE))
        # The implicit factors have one common scale, so that weak directions stay weak.
        stds[1:-1] = np.sqrt(np.mean(stds[1:-1] ** 2))
        means[0] = 0
        stds[0] = _INTERCEPT_STD
        features = raw_features.map(
            lambda rows: {"features": ((rows["features"] - means) / stds).astype(np.float32)}
        )
        feature_gram = compute_column_gram(features, "features")
        return NormalWishartPrior(entity, features, feature_gram, round(row_count))

    def draw_parameters(
        self, sample: KeyedTable, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw W and Λ from their posterior given the rows of `sample`, and redraw `weight_l2`."""

        def sum_moments(rows: Columns, feature_rows: Columns) -> tuple:
            vectors = np.c_[rows["factors"], rows["bias"]]
            return compute_gram(feature_rows["features"], vectors), compute_gram(vectors)

        cross_gram, sample_gram = sample.sum(sum_moments, self.features)
        feature_count, dimension = cross_gram.shape
        gram_cholesky = linalg.cholesky(self.feature_gram + self.weight_l2 * np.eye(feature_count))
        mean_weights = linalg.cho_solve((gram_cholesky, False), cross_gram)

        pseudo_row_count = min(_MAX_PSEUDO_ROW_COUNT, self.row_count / 3)
        prior_scatter = (pseudo_row_count + 1) * _PSEUDO_ROW_VARIANCE / dimension**0.5
        scatter = sample_gram - cross_gram.T @ mean_weights + prior_scatter * np.eye(dimension)

        # Bartlett's decomposition gives H, with Λ = HHᵀ.
        bartlett_factor = np.tril(rng.normal(size=(dimension, dimension)), -1)
        degrees_of_freedom = self.row_count + pseudo_row_count + dimension - np.arange(dimension)
        bartlett_factor += np.diag(np.sqrt(rng.chisquare(degrees_of_freedom)))
        precision_root = linalg.solve_triangular(linalg.cholesky(scatter), bartlett_factor)

        noise = linalg.solve_triangular(gram_cholesky, rng.normal(size=cross_gram.shape))
        weights = mean_weights + noise @ np.linalg.inv(precision_root)
        gamma_rate = _WEIGHT_L2_PRIOR_RATE + np.sum((weights @ precision_root) ** 2) / 2
        self.weight_l2 = rng.gamma(1 + weights.size / 2) / gamma_rate
        return weights, precision_root @ precision_root.T


def fit_feature_map(factor_table: KeyedTable, side_table: KeyedTable) -> list[list[float]]:
    """Regress the averaged factors on the side features. Updates use the map as the prior mean."""

    def sum_moments(rows: Columns, side_rows: Columns) -> tuple:
        features = compute_side_features(side_rows)
        return compute_gram(features), compute_gram(features, rows["factors"])

    feature_gram, cross_gram = factor_table.sum(sum_moments, side_table)
    system = feature_gram + _FEATURE_MAP_L2 * np.eye(len(feature_gram))
    return np.linalg.solve(system, cross_gram).round(_FEATURE_MAP_DECIMALS).tolist()
