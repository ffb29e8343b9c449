"""The conjugate gradient kernel for the systems of `kernels.least_squares`."""

from typing import Any

from numpy import float32, int64

from spark_cf.kernels.jit import LANES, jit_inline, jit_kernel
from spark_cf.kernels.row_products import (
    accumulate_residual,
    add_symmetric_product,
    compute_weights,
    exceeds_cache,
)
from spark_cf.kernels.simd import add_scaled, dot, fma, load, mul, splat, store

_MIN_CURVATURE = 1e-30
# If a step shrinks the squared residual by more than this, float32 precision is exhausted, and
# further steps would only amplify rounding errors.
_MIN_RESIDUAL_RATIO = 1e-10


@jit_inline
def _copy_vector(
    target: Any, target_offset: int, source: Any, source_offset: int, width: int
) -> None:
    for lane in range(0, width, LANES):
        store(target, target_offset + lane, load(source, source_offset + lane))


@jit_kernel
def solve_rows_by_conjugate_gradient(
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
    """Update `vectors` in place, and write each row's λ to `l2_penalty` and objective to `loss`.

    `options` is (step count, preconditioner or an empty array).
    """
    depth, width, _ = gram_matrices.shape
    step_count, preconditioner = options
    flat_grams = gram_matrices.reshape(gram_matrices.size)
    # The scratch buffer has three vectors: the search direction, the negated product of the
    # system's matrix with it, and the residual.
    scratch = workspace.scratch
    direction_offset = int64(0)
    product_offset = width
    residual_offset = 2 * width
    for row in range(len(indptr) - 1):
        entry_count = indptr[row + 1] - indptr[row]
        row_offset = row * width
        weight_sum, objective = compute_weights(
            row, indptr, column_indices, depth, width, terms, workspace
        )
        l2_penalty[row] += l2_per_weight * weight_sum
        _copy_vector(scratch, direction_offset, vectors, row_offset, width)
        squared_residual = float32(0)
        # Step 0 multiplies the initial vector by the matrix, which gives the first residual.
        for step in range(step_count + 1):
            for lane in range(0, width, LANES):
                penalty_product = mul(splat(-l2_penalty[row]), load(scratch, lane))
                store(scratch, product_offset + lane, penalty_product)
            for d in range(depth):
                coefficient = -terms.row_coefficients[row * depth + d]
                add_symmetric_product(flat_grams, d * width * width, width, coefficient, scratch)
            curvature = -dot(scratch, direction_offset, scratch, product_offset, width)
            target_scale = float32(step == 0)
            should_prefetch = step == 0 or exceeds_cache(entry_count, width)
            with_residual = step < step_count  # The last step needs only the curvature.
            pass_options = (target_scale, should_prefetch, with_residual)
            curvature += accumulate_residual(
                entry_count, fixed_factors, width, workspace, direction_offset, pass_options
            )

            if step == 0:
                objective += curvature
                if len(right_hand_side):
                    objective -= 2 * dot(right_hand_side, row_offset, vectors, row_offset, width)
                    add_scaled(
                        scratch, product_offset, float32(1), right_hand_side, row_offset, width
                    )
                _copy_vector(scratch, residual_offset, scratch, product_offset, width)
            else:
                if curvature <= _MIN_CURVATURE:
                    break
                step_size = squared_residual / curvature
                add_scaled(vectors, row_offset, step_size, scratch, direction_offset, width)
                add_scaled(scratch, residual_offset, step_size, scratch, product_offset, width)
                objective -= step_size * squared_residual

            previous_squared_residual = squared_residual
            squared_residual = dot(scratch, residual_offset, scratch, residual_offset, width)
            if squared_residual <= _MIN_RESIDUAL_RATIO * previous_squared_residual:
                break
            momentum = splat(squared_residual / previous_squared_residual if step else float32(0))
            for lane in range(0, width, LANES):
                residual = load(scratch, residual_offset + lane)
                store(scratch, lane, fma(momentum, load(scratch, lane), residual))
            if len(preconditioner) and step == 0:
                for lane in range(0, width, LANES):
                    store(scratch, product_offset + lane, splat(0))
                add_symmetric_product(preconditioner, int64(0), width, float32(1), scratch)
                squared_residual = dot(scratch, product_offset, scratch, residual_offset, width)
                _copy_vector(scratch, direction_offset, scratch, product_offset, width)
        loss[row] = objective
