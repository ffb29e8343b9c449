"""A GALS iteration that never shuffles the users, for an item table that can be broadcast.

The product of an item's system matrix with a vector is a sum over the item's users. So each
partition of users computes its terms for every item, and conjugate gradient runs on the totals,
with one job per step. The job that solves the users also computes the first residual.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.engine.blocks import CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, KeyedTable
from spark_cf.kernels.column_products import ColumnSums, compute_column_sums
from spark_cf.kernels.jit import as_float32
from spark_cf.model.implicit_factors import (
    GRAM_MATRICES,
    IMPLICIT_FACTORS,
    MISSING_WEIGHTS,
    REGULARIZATION_LOSS,
    ImplicitFactors,
)

_L2_PENALTY = "ridge"  # the column of the multiple of I in each item's system
# Below this ratio of squared residuals, further steps only amplify float32 rounding.
_MIN_RESIDUAL_RATIO = 1e-10
_MIN_DENOMINATOR = 1e-30
_PSEUDOINVERSE_TOLERANCE = 1e-6


def run_als_iteration(
    context: TrainingContext,
    component: ImplicitFactors,
    tables: EntityTables,
    cg_steps: int | None,
    hide_holdout: bool,
) -> EntityTables:
    """Compute the same result as `gals.run_als_iteration`, from the user blocks alone."""
    blocks = context.interactions.get_user_blocks(hide_holdout)
    solve_users = component.create_solver(tables.items, cg_steps)

    def solve_and_sum(block: CsrBlock, users: Columns, items: Columns) -> tuple[Columns, Columns]:
        users = solve_users(block, users, items)
        sums = _sum_over_users(block, users, items, items[IMPLICIT_FACTORS], target_scale=1)
        return users, {"residual": sums.residual, "weight": sums.weight, "loss": sums.loss}

    users, item_sums = blocks.solve_and_sum(
        solve_and_sum, tables.users, tables.items, aggregators=(GRAM_MATRICES, REGULARIZATION_LOSS)
    )
    gram_matrices, missing_weight_sums = users.aggregate(GRAM_MATRICES)
    preconditioner = None
    if cg_steps == 1:
        preconditioner = component.compute_preconditioner(gram_matrices, missing_weight_sums)

    def compute_initial_residual(items: Columns, sums: Columns) -> Columns:
        total_weights = items[MISSING_WEIGHTS] @ missing_weight_sums + sums["weight"]
        items = items | {_L2_PENALTY: as_float32(component.regularization * total_weights)[:, None]}
        dense_product = _multiply_dense_term(gram_matrices, items, items[IMPLICIT_FACTORS])
        residual = sums["residual"] - dense_product
        return items | {
            "residual": residual,
            "direction": residual if preconditioner is None else residual @ preconditioner,
            "loss": sums["loss"] + _dot_rows(items[IMPLICIT_FACTORS], dense_product),
        }

    items = tables.items.map(compute_initial_residual, item_sums)
    if cg_steps:
        items = _solve_by_conjugate_gradient(blocks, users, items, gram_matrices, cg_steps)
    else:
        items = _solve_exactly(blocks, users, items, gram_matrices)
    return EntityTables(users, items.select(IMPLICIT_FACTORS, MISSING_WEIGHTS, "loss"))


def _solve_by_conjugate_gradient(
    blocks: PartitionedBlocks,
    users: KeyedTable,
    items: KeyedTable,
    gram_matrices: np.ndarray,
    step_count: int,
) -> KeyedTable:
    """Run `step_count` steps from each item's `residual` and `direction`."""

    def multiply_direction(
        is_last_step: bool, block: CsrBlock, users: Columns, items: Columns
    ) -> Columns:
        # The last step needs only the curvature, and no new residual.
        sums = _sum_over_users(
            block, users, items, items["direction"], target_scale=0, with_residual=not is_last_step
        )
        if is_last_step:
            return {"curvature": sums.loss}
        return {"curvature": sums.loss, "residual": sums.residual}

    def apply_step(items: Columns, sums: Columns) -> Columns:
        direction = items["direction"]
        squared_residual = _dot_rows(items["residual"], direction)
        dense_product = _multiply_dense_term(gram_matrices, items, direction)
        curvature = _dot_rows(direction, dense_product) + as_float32(sums["curvature"])
        step_size = _divide_or_zero(squared_residual, curvature)
        items = items | {
            IMPLICIT_FACTORS: items[IMPLICIT_FACTORS] + step_size[:, None] * direction,
            "loss": items["loss"] - step_size * squared_residual,
        }
        if "residual" not in sums:
            return items
        residual = items["residual"] - step_size[:, None] * (dense_product - sums["residual"])
        residual_ratio = _divide_or_zero(_dot_rows(residual, residual), squared_residual)
        is_active = residual_ratio > _MIN_RESIDUAL_RATIO
        direction = is_active[:, None] * (residual + residual_ratio[:, None] * direction)
        return items | {"residual": residual, "direction": direction}

    for step in range(1, step_count + 1):
        task = partial(multiply_direction, step == step_count)
        item_sums = blocks.sum_by_column(task, users, items.select("direction", MISSING_WEIGHTS))
        items = items.map(apply_step, item_sums)
    return items


def _solve_exactly(
    blocks: PartitionedBlocks, users: KeyedTable, items: KeyedTable, gram_matrices: np.ndarray
) -> KeyedTable:
    """Build each item's system matrix from its products with the unit vectors, and invert it."""
    rank = gram_matrices.shape[1]

    def tile_unit_vectors(items: Columns) -> list[np.ndarray]:
        identity = np.eye(rank, dtype=np.float32)
        return [np.tile(unit_vector, (len(items["key"]), 1)) for unit_vector in identity]

    def multiply_unit_vectors(block: CsrBlock, users: Columns, items: Columns) -> Columns:
        residuals = [
            _sum_over_users(block, users, items, vectors, target_scale=0).residual
            for vectors in tile_unit_vectors(items)
        ]
        return {"residual": np.stack(residuals, 1)}

    def solve_systems(items: Columns, sums: Columns) -> Columns:
        dense_products = [
            _multiply_dense_term(gram_matrices, items, vectors)
            for vectors in tile_unit_vectors(items)
        ]
        systems = np.stack(dense_products, 1) - sums["residual"]
        inverses = np.linalg.pinv(systems, _PSEUDOINVERSE_TOLERANCE, hermitian=True)
        change = np.einsum("ijk,ik->ij", inverses, items["residual"])
        return items | {
            IMPLICIT_FACTORS: items[IMPLICIT_FACTORS] + change,
            "loss": items["loss"] - _dot_rows(change, items["residual"]),
        }

    item_sums = blocks.sum_by_column(multiply_unit_vectors, users, items.select(MISSING_WEIGHTS))
    return items.map(solve_systems, item_sums)


def _multiply_dense_term(
    gram_matrices: np.ndarray, items: Columns, vectors: np.ndarray
) -> np.ndarray:
    """Multiply `vectors` by the term of each item's system that covers all cells, and its L2."""
    product = items[_L2_PENALTY] * vectors
    missing_weights = items[MISSING_WEIGHTS].T
    for weights, gram_matrix in zip(missing_weights, as_float32(gram_matrices), strict=True):
        product = product + weights[:, None] * (vectors @ gram_matrix)
    return product


def _sum_over_users(
    block: CsrBlock,
    users: Columns,
    items: Columns,
    item_vectors: np.ndarray,
    target_scale: float,
    with_residual: bool = True,
) -> ColumnSums:
    """Evaluate the terms of each item's system that come from `block`, at `item_vectors`."""
    return compute_column_sums(
        block.indptr,
        block.column_indices,
        block.values,
        (users[IMPLICIT_FACTORS], users[MISSING_WEIGHTS]),
        (item_vectors, items[MISSING_WEIGHTS]),
        target_scale,
        with_residual,
    )


def _dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    is_safe = denominator > _MIN_DENOMINATOR
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=is_safe)
