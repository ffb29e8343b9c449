"""Maintenance of the item columns of all of a blend's features."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.kernels.blend import PAIR_FEATURE_NAMES
from spark_cf.model.blend import RELIABILITY, Blend
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.ranking.features.base import Feature
from spark_cf.ranking.features.registry import get_features

_MIN_ITEM_NORM = 1e-6
_MEAN_DECIMALS = 4

FeatureStep = Callable[[Feature, KeyedTable], KeyedTable]


def compute_feature_columns(
    blend: Blend, items: KeyedTable, apply_step: FeatureStep
) -> tuple[Blend, KeyedTable]:
    """Call `apply_step(feature, items)` once for each distinct set of stored columns.

    `apply_step` calls the feature's `fit`, `update` or `erase`.

    Returns:
        `blend` with its item statistics recomputed, and the new item table.
    """
    for feature in _get_column_owners(blend.item_feature_names):
        items = apply_step(feature, items)
    # Before the pair features, so that this job does not read their wide columns at a fit.
    blend = _update_item_statistics(blend, items)
    for feature in _get_column_owners(PAIR_FEATURE_NAMES):
        items = apply_step(feature, items)
    return blend, items


def _get_column_owners(feature_names: tuple[str, ...]) -> list[Feature]:
    """Return one of the named features for each distinct, non-empty set of columns."""
    features = get_features(feature_names)
    return list({feature.columns: feature for feature in features if feature.columns}.values())


def _update_item_statistics(blend: Blend, items: KeyedTable) -> Blend:
    """Set `mean_item_norm` and `item_feature_means`, weighting items by their trusted users."""

    def sum_moments(item_rows: Columns) -> tuple:
        weights = item_rows["popularity"] * item_rows[RELIABILITY].astype(float)
        factors = item_rows[IMPLICIT_FACTORS]
        squared_norms = np.einsum("ij,ij->i", factors, factors)
        feature_values = blend.stack_item_features(item_rows)
        return weights.sum(), weights @ squared_norms, weights @ feature_values

    weight_sum, squared_norm_sum, feature_sums = items.sum(sum_moments)
    weight_sum = max(weight_sum, 1)
    mean_item_norm = float(np.float32(np.sqrt(squared_norm_sum / weight_sum)))
    return blend.replace(
        mean_item_norm=max(mean_item_norm, _MIN_ITEM_NORM),
        item_feature_means=tuple(np.round(feature_sums / weight_sum, _MEAN_DECIMALS).tolist()),
    )
