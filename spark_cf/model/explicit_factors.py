"""The explicit factors, which predict the standardised rating z = offset + b_u + b_i + x_u·y_i."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from spark_cf.engine.blocks import LOSS, BlockTask, CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType, KeyedTable
from spark_cf.kernels.jit import pad_columns
from spark_cf.kernels.least_squares import GibbsDraw, RowSystems, solve_cholesky
from spark_cf.kernels.top_k import ScoringVectors
from spark_cf.model.component import ModelComponent
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.matrices import TrainingMatrices

_NORM_EPSILON = 1e-6


class ExplicitFactors(ModelComponent):
    """The offset, L2 penalties and prior of biased matrix factorisation, and its ridge solver.

    The prior mean of a row's factors is its side features × `feature_maps` if those are set, and
    otherwise `prior_scale` × its implicit factors.
    """

    columns = ("factors", "bias")

    l2_per_row: Annotated[float, Field(alias="per_row")] = 0.0
    l2_per_rating: Annotated[float, Field(alias="per_rating")] = 0.0
    bias_l2: Annotated[dict[EntityType, float], Field(alias="bias")] = {}  # noqa: RUF012
    offset: float = 0.0
    prior_scale: Annotated[float, Field(alias="anchor")] = 0.0
    feature_maps: dict[EntityType, list[list[float]]] | None = None

    @staticmethod
    def get_scoring_vectors(rows: Columns, entity: EntityType, offset: float) -> ScoringVectors:
        """Return the users' or the items' terms of z. `offset` is added to the user biases."""
        entity_offset = np.float32(offset if entity == "user" else 0)
        return ScoringVectors(rows["factors"], rows["bias"] + entity_offset)

    def compute_prior_means(self, rows: Columns, entity: EntityType, rank: int) -> np.ndarray:
        """Return the vectors towards which the L2 penalty shrinks the factors of `rows`."""
        if self.feature_maps:
            return compute_side_features(rows) @ np.array(self.feature_maps[entity], np.float32)
        if self.prior_scale:
            return np.float32(self.prior_scale) * ImplicitFactors.get_factors(rows)
        return np.zeros((len(rows["key"]), rank), np.float32)

    def solve_rows(
        self,
        matrices: TrainingMatrices,
        entity: EntityType,
        source: KeyedTable,
        destination: KeyedTable,
    ) -> KeyedTable | None:
        """Solve the rows of `source` exactly, holding `destination` fixed."""
        blocks = matrices.ratings.get_blocks(entity)
        return self.solve_half_sweep(blocks, source, destination.select(*self.columns), entity)

    def solve_half_sweep(
        self,
        blocks: PartitionedBlocks,
        source: KeyedTable,
        destination: KeyedTable,
        entity: EntityType,
    ) -> KeyedTable:
        """Solve every row of `source` by ridge regression on its ratings."""
        return blocks.solve_rows(self.create_solver(entity), source, destination, (LOSS,))

    def create_solver(self, entity: EntityType) -> BlockTask[Columns]:
        """Return the task that solves one block of `entity` rows."""

        def solve_block(block: CsrBlock, rows: Columns, fixed_rows: Columns) -> Columns:
            rank = fixed_rows["factors"].shape[1]
            rating_counts = block.count_row_entries()
            factor_l2 = self.l2_per_row + self.l2_per_rating * np.maximum(rating_counts, 1)
            bias_l2 = np.full(len(rating_counts), self.bias_l2[entity])
            l2_penalties = np.c_[factor_l2, bias_l2].astype(np.float32)
            prior_term = l2_penalties[:, :1] * self.compute_prior_means(rows, entity, rank)
            is_bias = np.arange(rank + 1) == rank
            return solve_factors_and_biases(
                block,
                fixed_rows,
                self.offset,
                gram_matrices=np.stack([np.diag(~is_bias), np.diag(is_bias)]),
                row_coefficients=l2_penalties,
                row_scale=block.row_scale,
                right_hand_side=np.c_[prior_term, np.zeros_like(rating_counts)],
            )

        return solve_block


class StaticDynamicFactors(ModelComponent):
    """The two models of Inc++ as published. Their weighted sum is stored as `ExplicitFactors`."""

    columns = ("static_factors", "static_bias", "dynamic_factors", "dynamic_bias")

    @staticmethod
    def count_row_floats(rank: int) -> int:
        """Return the number of floats per row of both models."""
        return 2 * rank


def compute_side_features(rows: Columns) -> np.ndarray:
    """Return [1, the unit-length implicit factors, log(1 + count)] for each row."""
    factors = ImplicitFactors.get_factors(rows)
    norms = np.linalg.norm(factors, axis=1, keepdims=True)
    features = (np.ones(len(norms)), factors / (norms + _NORM_EPSILON), np.log1p(rows["count"]))
    return np.column_stack(features).astype(np.float32)


def solve_factors_and_biases(
    block: CsrBlock,
    fixed_rows: Columns,
    offset: float,
    draw: GibbsDraw | None = None,
    **prior_terms: Any,
) -> Columns:
    """Solve each row's factors and bias jointly, by regression on [y_i, 1].

    Args:
        block: The standardised ratings.
        fixed_rows: The factors and biases of the block's columns.
        offset: The global offset of z.
        draw: If set, the result is a sample of the posterior instead of its mean.
        **prior_terms: The fields of `RowSystems` that define the prior.
    """
    bias_column = np.ones((len(fixed_rows["factors"]), 1), np.float32)
    systems = RowSystems(
        block.indptr,
        block.column_indices,
        pad_columns(fixed_rows["factors"], bias_column),
        values=block.values,
        column_offsets=fixed_rows["bias"] + offset,
        **prior_terms,
    )
    solutions = solve_cholesky(systems, draw)
    return {
        "factors": np.ascontiguousarray(solutions.vectors[:, :-1]),
        "bias": solutions.vectors[:, -1].copy(),
        "loss": solutions.loss,
    }
