"""The step after any algorithm's fit or update that fits or updates the model's blend."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables, KeyedTable
from spark_cf.engine.partitioned import collect_together
from spark_cf.events.event_log import ChangeSet, EventLog
from spark_cf.model.blend import RATING_TERM_NAME, Blend
from spark_cf.model.state import Model
from spark_cf.ranking.features.base import Feature, FeatureContext
from spark_cf.ranking.features.event_times import EventTimeQuantiles, sample_event_times
from spark_cf.ranking.features.item_columns import compute_feature_columns
from spark_cf.ranking.features.registry import get_registered_names
from spark_cf.ranking.features.similarities import select_history_length
from spark_cf.training.blend_weights import fit_blend_weights, sample_user_events


def fit_blend(model: Model) -> Model:
    """Return `model` with a blend of all registered features. The factors are unchanged."""
    event_log = model.get_event_log()
    size = model.size
    time_samples, event_samples = collect_together(
        sample_event_times(event_log), sample_user_events(model)
    )
    event_times = EventTimeQuantiles.from_sample(np.concatenate(time_samples))
    has_timestamps = event_times.has_distinct_times
    blend = Blend(
        feature_names=get_registered_names(),
        has_timestamps=has_timestamps,
        min_account_age=event_times.min_account_age,
        new_account_ratio=event_times.new_account_ratio,
        history_length=select_history_length(model.tables.users, size.ratings),
        neighbour_count=Blend.get_default_neighbour_count(has_timestamps, size.items, size.ratings),
    )
    blend, validation_user_count = fit_blend_weights(
        model, blend, event_times, CooMatrix.concat(event_samples)
    )
    context = FeatureContext(blend, event_log, event_times, model.parameters.scale, model.settings)
    blend, items = compute_feature_columns(
        blend, model.tables.items, lambda feature, items: feature.fit(context, items)
    )

    base_weights = {name: weight for name, (weight, _, _) in blend.weights.items()}
    if blend.rating_weight:
        base_weights[RATING_TERM_NAME] = blend.rating_weight
    model = model.with_selected_settings(ranking="blend").with_summary(
        blend={"heldOutUsers": validation_user_count, "weights": base_weights}
    )
    return _replace_blend(model, blend, items)


def update_blend(model: Model, change_set: ChangeSet) -> Model:
    """Apply `change_set` to the features' columns. The rest of `model` already includes it.

    The weights are unchanged, unless the algorithm's update was a full fit and left no blend.
    """
    blend = model.parameters.blend
    if blend is None:
        return fit_blend(model)
    context = _create_context(model, blend, change_set.event_log)
    is_removal = change_set.counts.get("removedEvents") or model.last_update.deleted_count

    def apply_changes(feature: Feature, items: KeyedTable) -> KeyedTable:
        if is_removal:
            return feature.erase(context, items, change_set.changes)
        return feature.update(context, items, change_set.changes)

    blend, items = compute_feature_columns(blend, model.tables.items, apply_changes)
    return _replace_blend(model, blend, items)


def refit_features(model: Model, items: KeyedTable) -> Model:
    """Return `model` with `items`, after each feature's `fit` on them. No weight changes."""
    blend = model.parameters.blend
    if blend is None:
        return model
    context = _create_context(model, blend, model.get_event_log())
    blend, items = compute_feature_columns(
        blend, items, lambda feature, table: feature.fit(context, table)
    )
    return _replace_blend(model, blend, items)


def _create_context(model: Model, blend: Blend, event_log: EventLog) -> FeatureContext:
    event_times = EventTimeQuantiles.from_event_log(event_log, blend)
    return FeatureContext(blend, event_log, event_times, model.parameters.scale, model.settings)


def _replace_blend(model: Model, blend: Blend, items: KeyedTable) -> Model:
    parameters = model.parameters.replace(blend=blend)
    return replace(model, parameters=parameters, tables=EntityTables(model.tables.users, items))
