"""The Cholesky kernel for the systems of `kernels.least_squares`.

The scratch buffer has rows of `width` floats. In order, they are:

    width               the system's matrix, and then its factor U
    1                   the right-hand side, and then the solution
    1                   the pivot thresholds
    _GATHER_ROWS        copies of q_e
    _GATHER_ROWS        copies of w_e q_e
    1                   reserved for `accumulate_residual`
"""

from typing import Any

import numpy as np
from numpy import float32, int64

from spark_cf.kernels.jit import LANES, jit_inline, jit_kernel
from spark_cf.kernels.row_products import (
    PREFETCH_DISTANCE,
    accumulate_residual,
    compute_weights,
    exceeds_cache,
)
from spark_cf.kernels.simd import (
    add_matrix_product,
    add_scaled,
    dot,
    fma,
    load,
    mul,
    prefetch,
    splat,
    store,
)

_GATHER_ROWS = 48  # Fixed factors copied at a time, so that they stay in the L1 cache.
# A pivot counts as zero below this fraction of its diagonal element, or below the absolute minimum.
_RELATIVE_PIVOT_TOLERANCE = float32(1e-5)
_MIN_PIVOT = float32(1e-20)


def get_scratch_row_count(width: int) -> int:
    """Return the number of rows in the scratch buffer."""
    return width + 2 * _GATHER_ROWS + 3


@jit_inline
def _accumulate_normal_equations(
    entry_count: int, fixed_factors: Any, width: int, workspace: Any
) -> None:
    """Add Σ_e w_e q_e q_eᵀ to the matrix's upper triangle, and Σ_e t_e q_e to the right side."""
    weights, targets, factor_offsets, scratch = workspace
    rhs_offset = width * width
    gathered_offset = (width + 2) * width
    weighted_offset = gathered_offset + _GATHER_ROWS * width
    for start in range(0, entry_count, _GATHER_ROWS):
        batch_size = min(_GATHER_ROWS, entry_count - start)
        for e in range(batch_size):
            factor_offset = factor_offsets[start + e]
            prefetch_offset = factor_offsets[start + e + PREFETCH_DISTANCE]
            weight = splat(weights[start + e])
            target = splat(targets[start + e])
            for lane in range(0, width, LANES):
                prefetch(fixed_factors, prefetch_offset + lane)
                q = load(fixed_factors, factor_offset + lane)
                store(scratch, gathered_offset + e * width + lane, q)
                store(scratch, weighted_offset + e * width + lane, mul(weight, q))
                store(scratch, rhs_offset + lane, fma(target, q, load(scratch, rhs_offset + lane)))
        for first_row in range(0, width, LANES):
            add_matrix_product(
                scratch, width, first_row, float32(1), weighted_offset, gathered_offset, batch_size
            )


@jit_inline
def _factorise_matrix(scratch: Any, width: int) -> None:
    """Compute A = UᵀU in place, eight rows at a time. The diagonal stores the reciprocal of U's.

    A row whose pivot counts as zero is set to zero.
    """
    thresholds_offset = (width + 1) * width
    for j in range(width):
        relative_threshold = _RELATIVE_PIVOT_TOLERANCE * scratch[j * width + j]
        scratch[thresholds_offset + j] = max(relative_threshold, _MIN_PIVOT)
    for first_row in range(0, width, LANES):
        if first_row:
            add_matrix_product(
                scratch, width, first_row, float32(-1), int64(0), int64(0), first_row
            )
        for j in range(first_row, first_row + LANES):
            pivot = scratch[j * width + j]
            is_nonzero = pivot > scratch[thresholds_offset + j]
            reciprocal = float32(1) / np.sqrt(pivot) if is_nonzero else float32(0)
            pivot_row_offset = j * width + first_row
            for offset in range(pivot_row_offset, (j + 1) * width, LANES):
                store(scratch, offset, mul(load(scratch, offset), splat(reciprocal)))
            for i in range(j + 1, first_row + LANES):
                multiplier = -scratch[j * width + i]
                row_offset = i * width + first_row
                add_scaled(
                    scratch, row_offset, multiplier, scratch, pivot_row_offset, width - first_row
                )
            scratch[j * width + j] = reciprocal


@jit_inline
def _solve_triangular_systems(scratch: Any, width: int, vectors: Any, row_offset: int) -> None:
    """Solve Uᵀy = b and then Ux = y + noise, replacing b with x.

    The noise is at `row_offset` in `vectors`, and is overwritten.
    """
    rhs_offset = width * width
    for j in range(width):
        y = scratch[rhs_offset + j] * scratch[j * width + j]
        # Whole vectors are updated. The lanes before j are not read again, so that is harmless.
        lane = j - j % LANES
        add_scaled(scratch, rhs_offset + lane, -y, scratch, j * width + lane, width - lane)
        vectors[row_offset + j] += y
    for lane in range(0, width, LANES):
        store(scratch, rhs_offset + lane, splat(0))
    for j in range(width - 1, -1, -1):
        lane = j - j % LANES
        solved_sum = dot(scratch, j * width + lane, scratch, rhs_offset + lane, width - lane)
        scratch[rhs_offset + j] = (vectors[row_offset + j] - solved_sum) * scratch[j * width + j]


@jit_kernel
def solve_rows_by_cholesky(
    indptr: Any,
    column_indices: Any,
    fixed_factors: Any,
    gram_matrices: Any,
    terms: Any,
    right_hand_side: Any,
    l2_penalty: Any,
    l2_per_weight: Any,
    workspace: Any,
    options: Any,
    vectors: Any,
    loss: Any,
) -> None:
    """Replace the noise in `vectors` with the solutions, and write `l2_penalty` (λ) and `loss`.

    `options` is (previous vectors or an empty array, over-relaxation).
    """
    depth, width, _ = gram_matrices.shape
    previous_vectors, overrelaxation = options
    flat_grams = gram_matrices.reshape(gram_matrices.size)
    scratch = workspace.scratch
    matrix_size = width * width
    rhs_offset = matrix_size
    for row in range(len(indptr) - 1):
        entry_count = indptr[row + 1] - indptr[row]
        row_offset = row * width
        weight_sum, loss_at_zero = compute_weights(
            row, indptr, column_indices, depth, width, terms, workspace
        )
        l2_penalty[row] += l2_per_weight * weight_sum

        for offset in range(0, matrix_size + width, LANES):
            store(scratch, offset, splat(0))
        for d in range(depth):
            coefficient = terms.row_coefficients[row * depth + d]
            add_scaled(scratch, int64(0), coefficient, flat_grams, d * matrix_size, matrix_size)
        for j in range(width):
            scratch[j * width + j] += l2_penalty[row]
        if len(right_hand_side):
            add_scaled(scratch, rhs_offset, float32(1), right_hand_side, row_offset, width)
        _accumulate_normal_equations(entry_count, fixed_factors, width, workspace)

        _factorise_matrix(scratch, width)
        _solve_triangular_systems(scratch, width, vectors, row_offset)
        for j in range(width):
            if len(previous_vectors):
                change = scratch[rhs_offset + j] - previous_vectors[row_offset + j]
                scratch[rhs_offset + j] += overrelaxation * change
            vectors[row_offset + j] = scratch[rhs_offset + j]

        loss_options = (float32(1), exceeds_cache(entry_count, width), False)
        loss[row] = loss_at_zero + accumulate_residual(
            entry_count, fixed_factors, width, workspace, rhs_offset, loss_options
        )
