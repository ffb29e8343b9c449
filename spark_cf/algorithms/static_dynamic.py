"""The steps of Inc++'s published update, on its static and dynamic models. `incpp` calls them."""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.incremental import IS_SELECTED, IncrementalUpdate
from spark_cf.algorithms.initialisation import INITIAL_STD, draw_explicit_noise
from spark_cf.algorithms.sgd import (
    DEFAULT_LEARNING_RATE,
    MAX_UPDATES,
    EpochOptions,
    run_parallel_epoch,
)
from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns, filter_rows, overwrite_rows
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.model.component import CHANGE_COUNT, IS_NEW
from spark_cf.settings import IncPlusPlusSettings


def train_static_model(update: IncrementalUpdate, settings: IncPlusPlusSettings) -> EntityTables:
    """Train the new rows on regions A to C, which hold all their ratings. Known rows are fixed."""
    # IncRMF has one model, which is stored as the explicit factors.
    column_prefix = "static_" if settings.solver == "sgd" else ""
    seed = settings.seed

    def initialise_rows(entity: EntityType, rows: Columns) -> Columns:
        is_new = rows[IS_NEW]
        model_rows = _select_model(rows, column_prefix)
        factors = model_rows["factors"]
        noise = INITIAL_STD * draw_explicit_noise(entity, rows["key"], factors.shape[1], seed)
        return model_rows | {
            "factors": np.where(is_new[:, None], noise, factors),
            IS_SELECTED: is_new,
            MAX_UPDATES: np.where(is_new, rows["count"], 0),
        }

    tables, _ = _run_epochs(update, settings, update.tables.map(initialise_rows), np.logical_or)
    return tables


def train_dynamic_model(
    update: IncrementalUpdate, settings: IncPlusPlusSettings, static_tables: EntityTables
) -> tuple[EntityTables, int]:
    """Train on all ratings between changed users and changed items.

    New rows start from `static_tables`. Returns the tables, and the number of SGD steps that the
    filter skipped.
    """
    is_rollback = update.is_rollback

    def initialise_rows(_: EntityType, rows: Columns, static_rows: Columns) -> Columns:
        is_new = rows[IS_NEW]
        model_rows = _select_model(rows, "dynamic_")
        return overwrite_rows(model_rows, filter_rows(static_rows, is_new)) | {
            IS_SELECTED: is_new if is_rollback else rows[CHANGE_COUNT] > 0,
            MAX_UPDATES: np.full(len(is_new), settings.trainLimit),
        }

    initial_tables = update.tables.map(initialise_rows, static_tables)
    return _run_epochs(update, settings, initial_tables, np.logical_and)


def combine_models(
    tables: EntityTables,
    static_tables: EntityTables,
    dynamic_tables: EntityTables,
    static_weight: float,
) -> EntityTables:
    """Store both models in `tables`, with their weighted sum as the explicit factors.

    A weighted sum of two factorisations is one factorisation of twice the rank.
    """
    dynamic_weight = 1 - static_weight

    def combine_rows(_: EntityType, rows: Columns, static: Columns, dynamic: Columns) -> Columns:
        weighted_factors = (
            static_weight**0.5 * static["factors"],
            dynamic_weight**0.5 * dynamic["factors"],
        )
        weighted_biases = (static_weight * static["bias"], dynamic_weight * dynamic["bias"])
        return rows | {
            "static_factors": static["factors"],
            "static_bias": static["bias"],
            "dynamic_factors": dynamic["factors"],
            "dynamic_bias": dynamic["bias"],
            "factors": np.hstack(weighted_factors),
            "bias": sum(weighted_biases),
        }

    return tables.map(combine_rows, static_tables, dynamic_tables)


def replace_explicit_factors(tables: EntityTables, new_tables: EntityTables) -> EntityTables:
    """Return `tables` with the factors and biases of `new_tables`."""
    return tables.map(lambda _, rows, new_rows: rows | _select_model(new_rows), new_tables)


def _select_model(rows: Columns, column_prefix: str = "") -> Columns:
    """Return one model's columns, renamed to `factors` and `bias`."""
    return {
        "key": rows["key"],
        "factors": rows[f"{column_prefix}factors"],
        "bias": rows[f"{column_prefix}bias"],
    }


def _run_epochs(
    update: IncrementalUpdate,
    settings: IncPlusPlusSettings,
    initial_tables: EntityTables,
    predicate: np.ufunc,
) -> tuple[EntityTables, int]:
    """Run SGD on the ratings whose user's and item's IS_SELECTED satisfy `predicate`.

    Returns the factors and biases, and the number of steps skipped because of MAX_UPDATES.
    """

    def count_changed_users_pairs(users: Columns) -> tuple:
        return (users["count"][users[CHANGE_COUNT] > 0].sum(),)

    def count_ratings(block: CsrBlock, *_: Columns) -> tuple[Columns, Columns]:
        return {"rated": block.count_row_entries()}, {"rated": block.count_column_entries()}

    def select_prior_columns(_: EntityType, rows: Columns, counts: Columns) -> Columns:
        return {"rated": counts["rated"], MAX_UPDATES: rows[MAX_UPDATES]}

    def count_skipped_steps(rows: Columns) -> tuple:
        return (np.maximum(rows["rated"] - rows[MAX_UPDATES], 0).sum(),)

    (max_pair_count,) = update.tables.users.sum(count_changed_users_pairs)
    matrices = update.select_matrices(initial_tables, predicate, max_pair_count)
    blocks = matrices.ratings.get_user_blocks()
    rating_counts = EntityTables(*blocks.solve_and_sum(count_ratings, *initial_tables.select()))
    prior_tables = initial_tables.map(select_prior_columns, rating_counts)
    skipped_per_epoch = sum(table.sum(count_skipped_steps)[0] for table in prior_tables)

    component = update.parameters.explicit_factors
    assert component is not None
    learning_rate = settings.stepSize or DEFAULT_LEARNING_RATE
    tables = initial_tables.map(lambda _, rows: _select_model(rows))
    for epoch in range(settings.batchPasses):
        shuffle_salt = (settings.seed, update.staleness.change_count, epoch)
        options = EpochOptions(component, learning_rate, shuffle_salt)
        tables, _ = run_parallel_epoch(blocks, tables, prior_tables, options)
    return tables, int(skipped_per_epoch) * settings.batchPasses
