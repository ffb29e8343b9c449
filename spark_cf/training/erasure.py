"""Removal of users from a model, including the derived values that a deletion leaves stale."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spark_cf.cold_start.regression import transfer_catalogue
from spark_cf.engine.columns import Columns
from spark_cf.events.deletions import Deletions
from spark_cf.events.row_source import RowSource
from spark_cf.model.blend import PENDING_SIMILARITY_CHANGES
from spark_cf.model.state import Model
from spark_cf.training.blend_training import refit_features
from spark_cf.training.update import delete_users, remove_deleted_events


def erase_users(model: Model, users: RowSource, deletions: Deletions | None = None) -> Model:
    """Return `model` without `users`, and without the events that `deletions` match.

    Unlike `delete_users`, it re-solves every item that they had, however popular, and refits the
    catalogue's regression and neighbours. `last_update` has the counts of deleting `users`.
    """
    settings = model.settings
    erased_model = replace(model, settings=settings.with_values(itemGrowth=0.0))
    erased_model = delete_users(erased_model, users)
    counts = erased_model.last_update.to_dict()
    if deletions:
        erased_model = remove_deleted_events(erased_model, deletions)
    erased_model = replace(erased_model, settings=settings)

    # A rollback keeps the restored features, which may reflect events that the log no longer has.
    if erased_model.parameters.popularity.has_suppressed_rows:
        items = erased_model.tables.items.map(_invalidate_similarities)
        erased_model = refit_features(erased_model, items)
    metadata = erased_model.parameters.catalogue_metadata
    erased_model = transfer_catalogue(erased_model, erased_model.catalogue, metadata)
    return erased_model.with_last_update(counts)


def _invalidate_similarities(item_rows: Columns) -> Columns:
    if PENDING_SIMILARITY_CHANGES not in item_rows:
        return item_rows
    pending_changes = np.full_like(item_rows[PENDING_SIMILARITY_CHANGES], np.inf)
    return item_rows | {PENDING_SIMILARITY_CHANGES: pending_changes}
