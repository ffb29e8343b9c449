"""The baseline predictor: offset + user bias + item bias, with empirical-Bayes shrinkage."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType, KeyedTable

_SWEEP_COUNT = 3
_DEFAULT_L2 = 3.0
_MIN_L2 = 1.5
_MAX_L2 = 100
_MIN_DEGREES_OF_FREEDOM = 100  # for estimating the L2 penalty
_NOISE_VARIANCE = 0.75  # of standardised ratings, once both biases are removed


@dataclass(frozen=True)
class BiasModel:
    """Predicts the standardised rating as `offset` + both biases."""

    tables: EntityTables  # `bias`, and `factors` of rank 0
    l2_penalties: dict[EntityType, float]
    offset: float


def fit_biases(
    context: TrainingContext,
    hide_holdout: bool,
    learns_offset: bool,
    initial_model: BiasModel | None = None,
) -> BiasModel:
    """Fit the biases by alternating ridge solves, starting from `initial_model` or from zero.

    Popular items and active users dominate the mean rating, and rare ones often differ from it.
    With `learns_offset`, biases are shrunk towards the mean over rows instead of over ratings.
    """
    model = initial_model or _create_zero_biases(context)
    for _ in range(_SWEEP_COUNT):
        model = _run_sweep(context, hide_holdout, learns_offset, model)
    return model


def _create_zero_biases(context: TrainingContext) -> BiasModel:
    tables = context.count_tables.map(
        lambda _, rows: _solve_biases(np.zeros_like(rows["count"]), counts=0, l2_penalty=1)
    )
    return BiasModel(tables, {"user": _DEFAULT_L2, "item": _DEFAULT_L2}, offset=0.0)


def _run_sweep(
    context: TrainingContext, hide_holdout: bool, learns_offset: bool, previous: BiasModel
) -> BiasModel:
    """Solve the user biases and then the item biases, in one pass over the ratings."""
    user_l2 = previous.l2_penalties["user"]
    offset = previous.offset

    def solve_users(block: CsrBlock, _: Columns, items: Columns) -> tuple[Columns, Columns]:
        ratings = block.to_scipy(block.values)
        indicators = block.to_scipy(np.ones_like(block.values))
        residuals = ratings @ np.ones_like(items["bias"]) - indicators @ (items["bias"] + offset)
        users = _solve_biases(residuals * block.row_scale, block.count_row_entries(), user_l2)
        ones = np.ones_like(users["bias"])
        item_residuals = ones @ ratings - (users["bias"] + offset) @ indicators
        return users, {"sum": item_residuals, "count": ones @ indicators}

    blocks = context.ratings.get_user_blocks(hide_holdout)
    users, item_sums = blocks.solve_and_sum(solve_users, *previous.tables)
    item_l2 = _estimate_l2_penalty(item_sums)
    next_user_l2 = _estimate_l2_penalty(users)
    item_shift = _estimate_mean_bias(item_sums, item_l2) if learns_offset else 0.0
    user_shift = _estimate_mean_bias(users, user_l2) if learns_offset else 0.0

    def solve_shifted(rows: Columns, shift: float, l2_penalty: float) -> Columns:
        return _solve_biases(rows["sum"] - shift * rows["count"], rows["count"], l2_penalty)

    if user_shift:
        users = users.map(lambda rows: solve_shifted(rows, user_shift, user_l2))
    items = item_sums.map(lambda rows: solve_shifted(rows, item_shift, item_l2))
    return BiasModel(
        tables=EntityTables(users, items),
        l2_penalties={"user": next_user_l2, "item": item_l2},
        offset=offset + user_shift + item_shift,
    )


def _solve_biases(
    residual_sums: np.ndarray, counts: np.ndarray | int, l2_penalty: float
) -> Columns:
    """Return each row's bias, residual_sums / (counts + l2_penalty), with its inputs."""
    biases = (residual_sums / (counts + l2_penalty)).astype(np.float32)
    return {
        "bias": biases,
        "factors": np.zeros((len(biases), 0), np.float32),
        "sum": residual_sums,
        "count": counts + np.zeros_like(biases),
    }


def _estimate_mean_bias(table: KeyedTable, l2_penalty: float) -> float:
    """Return the precision-weighted mean of the rows' mean residuals."""

    def sum_weighted_rows(rows: Columns) -> tuple:
        weights = 1 / (rows["count"].astype(float) + l2_penalty)
        return rows["sum"] @ weights, rows["count"] @ weights

    weighted_sum, total_weight = table.sum(sum_weighted_rows)
    return float(weighted_sum / (total_weight + 1))


def _estimate_l2_penalty(table: KeyedTable) -> float:
    """Return noise variance / bias variance, from E[sum²/count] = noise + count × bias variance."""

    def sum_moments(rows: Columns) -> tuple:
        counts = rows["count"].astype(float)
        return (rows["sum"] ** 2 / np.maximum(counts, 1)).sum(), (counts > 0).sum(), counts.sum()

    between_row_squares, row_count, rating_count = table.sum(sum_moments)
    if rating_count - row_count < _MIN_DEGREES_OF_FREEDOM:
        return _DEFAULT_L2
    bias_squares = max(between_row_squares - _NOISE_VARIANCE * row_count, 1e-9)
    return float(np.clip(_NOISE_VARIANCE * rating_count / bias_squares, _MIN_L2, _MAX_L2))
