"""A model's inference-time form: with catalogue items in its item table, and adjusted weights.

The stored tables never change, so updates solve against the factors that training produced.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    filter_rows,
    lookup_rows,
    overwrite_rows,
    search_keys,
    select_columns,
)
from spark_cf.engine.ids import merge_ids
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.kernels.sequences import TOGETHER
from spark_cf.model.blend import (
    NEIGHBOURS,
    SIMILARITIES,
    TREND_FEATURE_NAMES,
    TREND_FEATURES,
    ZERO_WEIGHTS,
    Blend,
    FeatureWeights,
    get_value_column,
)
from spark_cf.model.catalogue_table import (
    CONTENT_NEIGHBOUR_COLUMNS,
    CONTENT_NEIGHBOURS,
    CONTENT_SIMILARITIES,
    PREDICTED_COLUMNS,
)
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.model.matrices import RatingScale
from spark_cf.model.state import Model, ModelParameters
from spark_cf.ranking.features.trend import compute_cold_item_columns

_WARM_ITEM_USER_COUNT = 10  # from this count, an item's factors are not shrunk to predicted ones

# The weights for a basket of one item.
_TIMED_SINGLE_ITEM_WEIGHTS = {
    "together": 0.55,
    "next": 0.75,
    "previous": 0.75,
    "taste": 0.3,
    "recentTaste": 2.2,
}
_UNTIMED_SINGLE_ITEM_WEIGHTS = {"together": 0.9, "taste": 0.25, "recentTaste": 2.2}
_SINGLE_ITEM_FEATURE_SCALE = 0.5  # multiplies the fitted weights of the item features
_SINGLE_ITEM_POPULARITY_BOOST = 0.5


def add_catalogue_items(model: Model) -> Model:
    """Merge the catalogue into the item table. The result has none, so this is idempotent."""
    if model.catalogue is None:
        return model
    partitions = model.tables.items.partitions.map(
        partial(build_inference_items, model.parameters), model.catalogue.partitions
    )
    items = model.catalogue.partitioner.create_table(partitions)
    (item_count,) = items.sum(lambda item_rows: (len(item_rows["key"]),))
    return replace(
        model,
        tables=EntityTables(model.tables.users, items),
        parameters=build_inference_parameters(model.parameters),
        size=replace(model.size, items=item_count),
        catalogue=None,
    )


def prepare_for_ranking(model: Model) -> Model:
    """Return `model` with its catalogue's items and with its `variety` setting applied."""
    model = add_catalogue_items(model)
    parameters = apply_popularity_penalty(model.parameters, model.settings.variety)
    return replace(model, parameters=parameters)


def build_inference_parameters(parameters: ModelParameters) -> ModelParameters:
    """Return the parameters that describe the rows of `build_inference_items`."""
    if not (parameters.blend and parameters.catalogue_metadata):
        return parameters
    count = parameters.blend.neighbour_count + parameters.catalogue_metadata.neighbour_count
    return parameters.replace(blend=parameters.blend.replace(neighbour_count=count))


def build_inference_items(
    parameters: ModelParameters, item_rows: Columns, catalogue_rows: Columns
) -> Columns:
    """Return item rows for the union of `item_rows` and `catalogue_rows`.

    An item with no events gets the factors that were predicted from its catalogue columns. One
    with few users is shrunk towards them.
    """
    metadata = parameters.catalogue_metadata
    assert metadata
    catalogue_rows = select_columns(
        catalogue_rows, ("id", *PREDICTED_COLUMNS, *CONTENT_NEIGHBOUR_COLUMNS)
    )
    labels, _ = merge_ids(
        [select_columns(catalogue_rows, ["id"]), select_columns(item_rows, ["id"])]
    )
    keys = labels["key"]
    _, has_events = search_keys(item_rows["key"], keys)
    predicted_rows = lookup_rows([catalogue_rows], keys)
    cold_rows = filter_rows(select_columns(predicted_rows, PREDICTED_COLUMNS), ~has_events)
    rows = overwrite_rows(lookup_rows([item_rows], keys) | labels, cold_rows)

    if parameters.implicit_factors:
        _, is_in_catalogue = search_keys(catalogue_rows["key"], keys)
        coldness = (1 - rows["count"] / _WARM_ITEM_USER_COUNT).clip(0) ** 2
        shrinkage_weight = metadata.r_squared * coldness * (has_events & is_in_catalogue)
        difference = predicted_rows[IMPLICIT_FACTORS] - rows[IMPLICIT_FACTORS]
        rows[IMPLICIT_FACTORS] = (
            rows[IMPLICIT_FACTORS] + shrinkage_weight.astype(np.float32)[:, None] * difference
        )

    blend = parameters.blend
    if blend and not has_events.all():
        cold_features = _compute_cold_item_features(blend, keys[~has_events], parameters.scale)
        rows = overwrite_rows(rows, cold_features)
    if blend and metadata.neighbour_count:
        rows = _append_content_neighbours(blend, rows, predicted_rows)
    return rows


def _compute_cold_item_features(
    blend: Blend, item_keys: np.ndarray, rating_scale: RatingScale
) -> Columns:
    """Return the item features' columns for items that have no events."""
    rows = compute_cold_item_columns(item_keys, rating_scale)
    # A negative `age` weight boosts recent items. Items with no events would get the largest boost
    # and outrank them, so their `age` feature is 0.
    age_weight, _, _ = blend.weights.get("age", ZERO_WEIGHTS)
    if age_weight < 0:
        rows[TREND_FEATURES][:, TREND_FEATURE_NAMES.index("age")] = 0
    # Features are centred, so at its mean a custom feature adds nothing to the score.
    for name in blend.custom_feature_names:
        mean = blend.item_feature_means[blend.item_feature_names.index(name)]
        rows[get_value_column(name)] = np.full(len(item_keys), mean, np.float32)
    return rows


def _append_content_neighbours(blend: Blend, rows: Columns, catalogue_rows: Columns) -> Columns:
    """Append each item's content neighbours to its own, as similarities of the type "together"."""
    content_neighbours = catalogue_rows[CONTENT_NEIGHBOURS]
    item_count, added_count = content_neighbours.shape
    type_count = blend.similarity_type_count
    similarities = rows[SIMILARITIES].reshape(item_count, type_count, blend.neighbour_count)
    similarities = np.pad(similarities, ((0, 0), (0, 0), (0, added_count)))
    similarities[:, TOGETHER, blend.neighbour_count :] = catalogue_rows[CONTENT_SIMILARITIES]
    return rows | {
        NEIGHBOURS: np.hstack([rows[NEIGHBOURS], content_neighbours]),
        SIMILARITIES: similarities.reshape(item_count, type_count * similarities.shape[2]),
    }


def apply_popularity_penalty(parameters: ModelParameters, variety: float) -> ModelParameters:
    """Lower the weight of an item's log popularity by `variety`, which explanations then show."""
    if not variety:
        return parameters
    if parameters.blend:
        return _transform_weights(parameters, partial(_add_popularity_weight, increment=-variety))
    return parameters.replace(ranking=parameters.ranking.replace(variety=variety))


def apply_single_item_weights(parameters: ModelParameters) -> ModelParameters:
    """Return `parameters` with the blend's weights for a basket of one item.

    The fitted weights suit long histories, in which one item is weak evidence. Here that item is
    the only evidence, so its similarities count for more and the item features for less.
    """
    blend = parameters.blend
    assert blend
    item_feature_names = blend.item_feature_names
    fixed_weights = (
        _TIMED_SINGLE_ITEM_WEIGHTS if blend.has_timestamps else _UNTIMED_SINGLE_ITEM_WEIGHTS
    )

    def convert_weights(weights: FeatureWeights) -> FeatureWeights:
        base_weights = {
            name: weight * _SINGLE_ITEM_FEATURE_SCALE if name in item_feature_names else weight
            for name, (weight, _, _) in weights.items()
        }
        constant_weights: FeatureWeights = {
            name: (weight, 0, 0) for name, weight in (base_weights | fixed_weights).items()
        }
        return _add_popularity_weight(constant_weights, _SINGLE_ITEM_POPULARITY_BOOST)

    return _transform_weights(parameters, convert_weights)


def _add_popularity_weight(weights: FeatureWeights, increment: float) -> FeatureWeights:
    base_weight, activity_slope, popularity_slope = weights.get("popularity", ZERO_WEIGHTS)
    return weights | {"popularity": (base_weight + increment, activity_slope, popularity_slope)}


def _transform_weights(
    parameters: ModelParameters, transform: Callable[[FeatureWeights], FeatureWeights]
) -> ModelParameters:
    """Apply `transform` to the blend's weights, and to its history items' if it has any."""
    blend = parameters.blend
    assert blend
    history_weights = transform(blend.history_item_weights) if blend.history_item_weights else {}
    blend = blend.replace(weights=transform(blend.weights), history_item_weights=history_weights)
    return parameters.replace(blend=blend)
