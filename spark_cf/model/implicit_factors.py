"""The implicit factors, which GALS learns. P_u·Q_i scores how likely u is to interact with i.

With N the user's items, c their confidences, X_u·Y_i the weight of a missing cell, and the Gram
matrices Â⁽ᵈ⁾ = Σ_i Y_id Q_i Q_iᵀ, a user's factors solve

    [ Σ_d X_ud Â⁽ᵈ⁾ + Σ_{i∈N} (c_i − X_u·Y_i) Q_i Q_iᵀ + λ w_u I ] P_u = Σ_{i∈N} c_i Q_i

where w_u is the total weight of the user's cells. Items are symmetric.
"""

from __future__ import annotations

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from spark_cf.engine.blocks import LOSS, BlockTask, CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.iteration import Aggregator
from spark_cf.engine.keyed_table import EntityType, KeyedTable
from spark_cf.kernels.jit import COPY_BATCH_ROWS, as_float32, pad_columns
from spark_cf.kernels.least_squares import RowSystems, solve_cholesky, solve_conjugate_gradient
from spark_cf.model.component import ModelComponent
from spark_cf.model.confidence import ConfidenceFunction
from spark_cf.model.matrices import TrainingMatrices

IMPLICIT_FACTORS = "exposure"  # the column of P or Q
MISSING_WEIGHTS = "missing"  # the column of X or Y

_COUNT_SCHEMES = {"user": "activity", "item": "popularity"}  # which scale that entity's weights
_PRECONDITIONER_JITTER = 1e-4


def compute_gram_matrices(rows: Columns) -> tuple:
    """Return the contribution of `rows` to the Gram matrices Â, and to Σ_i Y_i."""
    factors = rows[IMPLICIT_FACTORS]
    missing_weights = rows[MISSING_WEIGHTS]
    rank = factors.shape[1]
    gram_matrices = np.zeros((missing_weights.shape[1], rank, rank))
    for start in range(0, len(factors), COPY_BATCH_ROWS):
        row_slice = slice(start, start + COPY_BATCH_ROWS)
        root_weights = np.sqrt(missing_weights[row_slice].T)
        for gram_matrix, row_scale in zip(gram_matrices, root_weights, strict=True):
            scaled_factors = factors[row_slice] * row_scale[:, None]
            gram_matrix += scaled_factors.T @ scaled_factors  # BLAS exploits the symmetry of AᵀA
    return gram_matrices, missing_weights.sum(0, float)


def sum_regularization_loss(rows: Columns) -> tuple:
    """Return the contribution of `rows` to the L2 term of the objective."""
    return (rows["penalty"].sum(dtype=float),)


GRAM_MATRICES = Aggregator("gram_matrices", compute_gram_matrices)
REGULARIZATION_LOSS = Aggregator("regularization_loss", sum_regularization_loss)


class ImplicitFactors(ModelComponent):
    """The constants of the module's equation, and its solver."""

    columns = (IMPLICIT_FACTORS,)

    regularization: Annotated[float, Field(alias="penalty")] = 0.0  # λ
    # MLlib's λ, which is multiplied by the row's interaction count instead of w_u.
    l2_per_interaction: Annotated[float, Field(alias="penalty_per_item")] = 0.0
    confidence: ConfidenceFunction = ConfidenceFunction()
    missing_weight: float = 0.0  # δ
    missing_scheme: Literal["uniform", "activity", "popularity"] = "uniform"
    mean_counts: dict[EntityType, float] = {}  # noqa: RUF012
    missing_weight_rank: Annotated[int, Field(alias="depth")] = 1  # the length of X_u and Y_i

    @staticmethod
    def get_factors(rows: Columns) -> np.ndarray:
        """Return P or Q."""
        return rows[IMPLICIT_FACTORS]

    def with_missing_weights(self, entity: EntityType, rows: Columns) -> Columns:
        """Return the factors with X or Y: from the input data, or from δ and `missing_scheme`."""
        if MISSING_WEIGHTS in rows:
            missing_weights = rows[MISSING_WEIGHTS]
        else:
            weights = np.full(len(rows["key"]), self.missing_weight if entity == "user" else 1.0)
            if self.missing_scheme == _COUNT_SCHEMES[entity]:
                weights *= np.sqrt(rows["count"] / self.mean_counts[entity])
            missing_weights = np.repeat(weights[:, None], self.missing_weight_rank, 1)
            missing_weights = missing_weights.astype(np.float32)
        return {IMPLICIT_FACTORS: rows[IMPLICIT_FACTORS], MISSING_WEIGHTS: missing_weights}

    def solve_rows(
        self,
        matrices: TrainingMatrices,
        entity: EntityType,
        source: KeyedTable,
        destination: KeyedTable,
    ) -> KeyedTable:
        """Solve the rows of `source` exactly, holding `destination` fixed."""
        destination_entity: EntityType = "item" if entity == "user" else "user"
        source = source.map(lambda rows: self.with_missing_weights(entity, rows))
        destination = destination.map(
            lambda rows: self.with_missing_weights(destination_entity, rows)
        )
        blocks = matrices.interactions.get_blocks(entity)
        return self.solve_half_iteration(blocks, source, destination, None)

    def solve_half_iteration(
        self,
        blocks: PartitionedBlocks,
        source: KeyedTable,
        destination: KeyedTable,
        cg_steps: int | None,
    ) -> KeyedTable:
        """Solve every row of `source` by `cg_steps` of conjugate gradient, or exactly if None."""
        solver = self.create_solver(destination, cg_steps)
        aggregators = (GRAM_MATRICES, REGULARIZATION_LOSS, LOSS)
        return blocks.solve_rows(solver, source, destination, aggregators)

    def compute_preconditioner(
        self, gram_matrices: np.ndarray, missing_weight_sums: np.ndarray
    ) -> np.ndarray:
        """Return the inverse of the term that all rows' systems share, up to a factor.

        One preconditioned step reduces the loss as much as two steps of plain conjugate gradient.
        """
        identity = np.eye(gram_matrices.shape[1])
        common_term = (
            gram_matrices.sum(0) + self.regularization * missing_weight_sums.sum() * identity
        )
        normalised_term = common_term / (common_term.diagonal().mean() or 1)
        return as_float32(np.linalg.inv(normalised_term + _PRECONDITIONER_JITTER * identity))

    def create_solver(self, destination: KeyedTable, cg_steps: int | None) -> BlockTask[Columns]:
        """Return the task that solves one block against `destination`.

        The task returns each row's factors, missing weights, `loss`, and L2 term (`penalty`).
        """
        gram_matrices, missing_weight_sums = destination.aggregate(GRAM_MATRICES)
        preconditioner = None
        if cg_steps == 1:
            preconditioner = self.compute_preconditioner(gram_matrices, missing_weight_sums)

        def solve_block(block: CsrBlock, rows: Columns, fixed_rows: Columns) -> Columns:
            systems = self._build_systems(
                block, rows, fixed_rows, gram_matrices, missing_weight_sums
            )
            if cg_steps:
                solutions = solve_conjugate_gradient(
                    systems, rows[IMPLICIT_FACTORS], cg_steps, preconditioner
                )
            else:
                solutions = solve_cholesky(systems)
            factors = solutions.vectors
            loss = solutions.loss
            l2_loss = solutions.l2_penalty * np.einsum("ij,ij->i", factors, factors)
            if not cg_steps:  # solve_cholesky reports the loss of the stored entries only
                missing_cell_loss = sum(
                    weights * ((factors @ gram_matrix) * factors).sum(1)
                    for weights, gram_matrix in zip(
                        rows[MISSING_WEIGHTS].T, gram_matrices, strict=True
                    )
                )
                loss = loss + missing_cell_loss + l2_loss
            return {
                IMPLICIT_FACTORS: factors,
                MISSING_WEIGHTS: rows[MISSING_WEIGHTS],
                "loss": loss,
                "penalty": l2_loss,
            }

        return solve_block

    def _build_systems(
        self,
        block: CsrBlock,
        rows: Columns,
        fixed_rows: Columns,
        gram_matrices: np.ndarray,
        missing_weight_sums: np.ndarray,
    ) -> RowSystems:
        """Return the module's equation for each row of `block`."""
        # A negative confidence is negative feedback: the target of its cell is 0.
        has_negatives = block.values is not None and block.values.min(initial=0) < 0
        positive_counts = block.count_row_entries()
        if has_negatives and self.l2_per_interaction:
            positive_counts = block.row_scale * np.bincount(
                block.compute_row_indices(), block.values > 0, len(positive_counts)
            )
        missing_cell_l2 = self.regularization * rows[MISSING_WEIGHTS] @ missing_weight_sums
        return RowSystems(
            block.indptr,
            block.column_indices,
            pad_columns(fixed_rows[IMPLICIT_FACTORS]),
            gram_matrices,
            row_coefficients=rows[MISSING_WEIGHTS],
            column_coefficients=fixed_rows[MISSING_WEIGHTS],
            row_scale=block.row_scale,
            confidence=np.abs(block.values) if has_negatives else block.values,
            values=block.values >= 0 if has_negatives else None,
            l2_penalty=missing_cell_l2 + self.l2_per_interaction * positive_counts,
            l2_per_weight=self.regularization,
        )
