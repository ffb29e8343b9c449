"""Fold-in: solving user rows against fixed item factors, as an update would solve them."""

from __future__ import annotations

import numpy as np

from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns, select_columns, take_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.kernels.single_row_solver import SingleRowSolver
from spark_cf.model.implicit_factors import (
    IMPLICIT_FACTORS,
    MISSING_WEIGHTS,
    ImplicitFactors,
    compute_gram_matrices,
)
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.filters import CsrIndices
from spark_cf.ranking.history_index import UserHistoryIndex

# The columns of a user's or an item's row that fold-in and the factors' scores read.
FACTOR_COLUMNS = ("count", "popularity", MISSING_WEIGHTS, IMPLICIT_FACTORS, "factors", "bias")

# The Gram matrices of all items' implicit factors, and the sums of their missing-entry weights.
GramMatrices = tuple[np.ndarray, np.ndarray]


class FoldInSolver:
    """Solves user rows from their histories. It is thread-safe.

    Args:
        parameters: The model's parameters.
        items: The item rows that the histories' indices refer to.
        gram_matrices: `compute_item_gram_matrices` summed over the whole item table. With None,
            the implicit factors are not solved.
    """

    def __init__(
        self, parameters: ModelParameters, items: Columns, gram_matrices: GramMatrices | None
    ) -> None:
        self._parameters = parameters
        self._items = items
        self._implicit_solver = None
        if parameters.implicit_factors and gram_matrices:
            self._implicit_solver = _ImplicitSolver(
                parameters.implicit_factors, items, gram_matrices
            )

    def solve_rows(
        self, rows: Columns, history: UserHistoryIndex, reference_time: float, is_new_user: bool
    ) -> Columns:
        """Return `rows` with factors solved from the same rows of `history`.

        The `count` and `popularity` of `rows` already include that history. It has no ratings, so
        the explicit factors of existing users are unchanged.
        """
        rows = dict(rows)
        if self._implicit_solver:
            rows[IMPLICIT_FACTORS] = self._implicit_solver.solve_factors(
                rows, history, reference_time
            )
        if is_new_user:
            rows |= self._solve_explicit_factors(rows, history.items)
        return rows

    def _solve_explicit_factors(self, rows: Columns, history_items: CsrIndices) -> Columns:
        explicit = self._parameters.explicit_factors
        if not explicit:
            return {}
        ranks_by_rating = self._parameters.ranking.mode == "rating"
        if not ranks_by_rating or explicit.prior_scale or explicit.feature_maps:
            rank = rows["factors"].shape[1]
            return {"factors": explicit.compute_prior_means(rows, "user", rank)}

        # Only ratings affect this ranking, so each item counts as having the maximum rating.
        scale = self._parameters.scale
        item_indices, column_indices = np.unique(history_items.indices, return_inverse=True)
        items = take_rows(select_columns(self._items, explicit.columns), item_indices)
        ratings = scale.standardise(np.full(len(column_indices), scale.max_rating))
        row_scale = np.ones(len(rows["key"]), np.float32)
        no_holdout = column_indices[:0]
        block = CsrBlock(
            rows["key"],
            items["key"],
            history_items.indptr,
            column_indices,
            ratings,
            row_scale,
            no_holdout,
        )
        return select_columns(explicit.create_solver("user")(block, rows, items), explicit.columns)


class _ImplicitSolver:
    """The weighted least-squares solve of implicit user factors."""

    def __init__(
        self, implicit: ImplicitFactors, items: Columns, gram_matrices: GramMatrices
    ) -> None:
        matrices, weight_sums = gram_matrices
        weighted_items = _select_weighted_items(implicit, items)
        self._implicit = implicit
        self._l2_coefficients = implicit.regularization * weight_sums
        self._solver = SingleRowSolver(
            weighted_items[IMPLICIT_FACTORS],
            matrices,
            weighted_items[MISSING_WEIGHTS],
            implicit.regularization,
        )
        # A history's weights are already in units of one plain interaction.
        self._confidence = implicit.confidence.replace(unit_weight=1.0, is_user_normalised=False)

    def solve_factors(
        self, rows: Columns, history: UserHistoryIndex, reference_time: float
    ) -> np.ndarray:
        indptr, item_indices = history.items
        confidences = None
        if history.values or self._confidence.alpha:
            user_indices = history.items.compute_row_indices()
            interactions = CooMatrix(rows, {}, user_indices, item_indices, history.values)
            confidences = self._confidence.compute_confidences(interactions, reference_time)

        missing_weights = self._implicit.with_missing_weights("user", rows)[MISSING_WEIGHTS]
        l2_penalties = missing_weights.dot(self._l2_coefficients)
        if l2_per_interaction := self._implicit.l2_per_interaction:
            is_positive = np.ones(len(item_indices)) if confidences is None else confidences > 0
            positive_counts = np.diff(np.r_[0, np.cumsum(is_positive)][indptr])
            l2_penalties += l2_per_interaction * positive_counts
        return self._solver.solve(indptr, item_indices, missing_weights, l2_penalties, confidences)


def compute_item_gram_matrices(implicit: ImplicitFactors, items: Columns) -> GramMatrices:
    """Return the terms that `items` add to the Gram matrices of the whole item table."""
    return compute_gram_matrices(_select_weighted_items(implicit, items))


def _select_weighted_items(implicit: ImplicitFactors, items: Columns) -> Columns:
    """Return the items' factors and missing-entry weights.

    An item that is only in the catalogue has weight 0: its lack of interactions is not feedback.
    """
    missing_weights = implicit.with_missing_weights("item", items)[MISSING_WEIGHTS]
    has_interactions = (items["count"] > 0)[:, None]
    return {
        IMPLICIT_FACTORS: items[IMPLICIT_FACTORS],
        MISSING_WEIGHTS: missing_weights * has_interactions,
    }


def create_zero_rows(template: Columns, row_count: int) -> Columns:
    """Create user rows of zeros, with the column shapes of the user or item rows `template`."""
    return {
        name: np.zeros((row_count, *values.shape[1:]), values.dtype)
        for name, values in select_columns(template, FACTOR_COLUMNS).items()
        if name != MISSING_WEIGHTS
    }
