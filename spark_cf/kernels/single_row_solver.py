"""A low-latency `least_squares.solve_cholesky`, for many small calls with the same fixed factors.

That function's setup takes seven times as long as solving a short row, or half a served request.
"""

import numpy as np
from numpy import float32

from spark_cf.kernels.cholesky import get_scratch_row_count, solve_rows_by_cholesky
from spark_cf.kernels.jit import EMPTY_FLOATS, as_float32, as_indices, get_padded_width, pad_columns
from spark_cf.kernels.least_squares import pad_gram_matrices
from spark_cf.kernels.row_products import WeightTerms, allocate_workspace

_NO_OVERRELAXATION = (EMPTY_FLOATS, float32(0))


class SingleRowSolver:
    """A thread-safe solver for implicit feedback. Parameters are as in `RowSystems`."""

    def __init__(
        self,
        fixed_factors: np.ndarray,
        gram_matrices: np.ndarray,
        column_coefficients: np.ndarray,
        l2_per_weight: float,
    ) -> None:
        self._rank = fixed_factors.shape[1]
        self._width = get_padded_width(self._rank)
        if self._rank != self._width:
            fixed_factors = pad_columns(fixed_factors)
        self._fixed_factors = as_float32(fixed_factors).reshape(-1)
        self._gram_matrices = pad_gram_matrices(gram_matrices, self._width)
        self._column_coefficients = as_float32(column_coefficients).reshape(-1)
        self._l2_per_weight = float32(l2_per_weight)
        self._scratch_size = get_scratch_row_count(self._width) * self._width

    def solve(
        self,
        indptr: np.ndarray,
        column_indices: np.ndarray,
        row_coefficients: np.ndarray,
        l2_penalty: np.ndarray,
        confidence: np.ndarray | None,
    ) -> np.ndarray:
        """Return each row's factors. `l2_penalty` may be overwritten.

        An entry's value is 1, or 0 if its `confidence` is negative.
        """
        row_count = len(l2_penalty)
        absolute_confidence = EMPTY_FLOATS
        values = EMPTY_FLOATS
        if confidence is not None:
            absolute_confidence = as_float32(np.abs(confidence))
            values = as_float32(confidence >= 0)
        terms = WeightTerms(
            row_coefficients=as_float32(row_coefficients).ravel(),
            column_coefficients=self._column_coefficients,
            row_scale=EMPTY_FLOATS,
            confidence=absolute_confidence,
            values=values,
            column_offsets=EMPTY_FLOATS,
        )
        workspace = allocate_workspace(len(column_indices), np.zeros(self._scratch_size, float32))
        right_hand_side = EMPTY_FLOATS
        vectors = np.zeros(row_count * self._width, float32)
        loss = np.empty(row_count)
        solve_rows_by_cholesky(
            indptr,
            as_indices(column_indices),
            self._fixed_factors,
            self._gram_matrices,
            terms,
            right_hand_side,
            as_float32(l2_penalty),
            self._l2_per_weight,
            workspace,
            _NO_OVERRELAXATION,
            vectors,
            loss,
        )
        return vectors.reshape(row_count, self._width)[:, : self._rank]
