"""Products of one row's system with a vector. GALS spends most of its time here.

The symbols are those of `kernels.least_squares`: entry e has the weight w_e, the weighted target
t_e and the fixed factors q_e.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64, uint64

from spark_cf.kernels.jit import CACHE_LINE_FLOATS, LANES, jit_inline
from spark_cf.kernels.simd import (
    MAX_LANES,
    add,
    create_vector_constructors,
    fma,
    load,
    load_tuple,
    mul,
    prefetch,
    reduce_lanes,
    reduce_sum,
    reduce_sums,
    splat,
    store,
)

PREFETCH_DISTANCE = 16  # Entries between a prefetch and its use.
# Loops read whole vectors and prefetch, so they read this many elements past a row's last entry.
_PADDING_ENTRIES = PREFETCH_DISTANCE + LANES
_CACHE_FLOATS = 65_536


class WeightTerms(NamedTuple):
    """The flat float32 arrays that determine w and t. An empty array means the default."""

    row_coefficients: np.ndarray  # X, which is required.
    column_coefficients: np.ndarray  # Y
    row_scale: np.ndarray  # s
    confidence: np.ndarray  # c
    values: np.ndarray
    column_offsets: np.ndarray


class Workspace(NamedTuple):
    """Buffers for one row at a time. Kernels cannot allocate."""

    weights: np.ndarray  # w_e
    targets: np.ndarray  # t_e
    factor_offsets: np.ndarray  # The offset of q_e in the flat fixed factors.
    scratch: np.ndarray  # Each kernel defines the layout. The last LANES elements are reserved.


def allocate_workspace(max_entry_count: int, scratch: np.ndarray) -> Workspace:
    """Return a workspace for rows of up to `max_entry_count` entries."""
    size = max_entry_count + _PADDING_ENTRIES
    return Workspace(
        np.empty(size, float32), np.empty(size, float32), np.empty(size, int64), scratch
    )


@jit_inline
def compute_weights(
    row: int, indptr: Any, column_indices: Any, depth: int, width: int, terms: Any, workspace: Any
) -> Any:
    """Fill `workspace` for `row`. Return Σ_e w_e, and the objective at x = 0.

    `depth` is the length of X and Y, and `width` is the padded length of q.
    """
    row_coefficients, column_coefficients, row_scale, confidence, values, column_offsets = terms
    weights, targets, factor_offsets, _ = workspace
    start = uint64(indptr[row])
    entry_count = uint64(indptr[row + 1] - indptr[row])
    scale = row_scale[row] if len(row_scale) else float32(1)
    for e in range(entry_count):
        factor_offsets[e] = column_indices[start + e] * width
        weights[e] = scale * confidence[start + e] if len(confidence) else scale
        targets[e] = values[start + e] if len(values) else float32(1)
    if len(column_offsets):
        for e in range(entry_count):
            targets[e] -= column_offsets[column_indices[start + e]]
    weight_sum = float32(0)
    loss_at_zero = float32(0)
    for e in range(entry_count):
        loss_at_zero += weights[e] * targets[e] * targets[e]
        targets[e] *= weights[e]
    for d in range(depth if len(column_coefficients) else 0):
        coefficient = scale * row_coefficients[row * depth + d]
        for e in range(entry_count):
            coefficient_index = uint64(column_indices[start + e] * depth + d)
            weights[e] -= coefficient * column_coefficients[coefficient_index]
    for e in range(entry_count):
        weight_sum += weights[e]
    for e in range(entry_count, entry_count + uint64(_PADDING_ENTRIES)):
        weights[e] = targets[e] = factor_offsets[e] = 0
    return weight_sum, loss_at_zero


def _create_product_functions(lane_count: int) -> tuple[Any, Any]:
    """Specialise the two public products for widths that are a multiple of `lane_count`.

    The loops are unrolled by hand, so that independent sums stay in registers.
    """
    load_wide, load_splat_wide, splat_wide = create_vector_constructors(lane_count)

    @jit_inline
    def compute_eight_dots(
        factors: Any, offsets: Any, width: int, scratch: Any, x_offset: int
    ) -> Any:
        """Return q·x for the eight q at `offsets`, as one vector."""
        dot0 = dot1 = dot2 = dot3 = dot4 = dot5 = dot6 = dot7 = splat_wide(0)
        for k in range(0, width, lane_count):
            x = load_wide(scratch, x_offset + k)
            dot0 = fma(load_wide(factors, offsets[0] + k), x, dot0)
            dot1 = fma(load_wide(factors, offsets[1] + k), x, dot1)
            dot2 = fma(load_wide(factors, offsets[2] + k), x, dot2)
            dot3 = fma(load_wide(factors, offsets[3] + k), x, dot3)
            dot4 = fma(load_wide(factors, offsets[4] + k), x, dot4)
            dot5 = fma(load_wide(factors, offsets[5] + k), x, dot5)
            dot6 = fma(load_wide(factors, offsets[6] + k), x, dot6)
            dot7 = fma(load_wide(factors, offsets[7] + k), x, dot7)
        partial_dots = (
            reduce_lanes(dot0),
            reduce_lanes(dot1),
            reduce_lanes(dot2),
            reduce_lanes(dot3),
            reduce_lanes(dot4),
            reduce_lanes(dot5),
            reduce_lanes(dot6),
            reduce_lanes(dot7),
        )
        return reduce_sums(partial_dots)

    @jit_inline
    def add_eight_scaled(
        factors: Any, offsets: Any, width: int, scratch: Any, output_offset: int, scales_offset: int
    ) -> None:
        """Add the eight q at `offsets`, times the scales in `scratch`, to the output vector."""
        scale0 = load_splat_wide(scratch, scales_offset)
        scale1 = load_splat_wide(scratch, scales_offset + 1)
        scale2 = load_splat_wide(scratch, scales_offset + 2)
        scale3 = load_splat_wide(scratch, scales_offset + 3)
        scale4 = load_splat_wide(scratch, scales_offset + 4)
        scale5 = load_splat_wide(scratch, scales_offset + 5)
        scale6 = load_splat_wide(scratch, scales_offset + 6)
        scale7 = load_splat_wide(scratch, scales_offset + 7)
        for k in range(0, width, lane_count):
            even_sum = load_wide(scratch, output_offset + k)
            even_sum = fma(scale0, load_wide(factors, offsets[0] + k), even_sum)
            odd_sum = mul(scale1, load_wide(factors, offsets[1] + k))
            even_sum = fma(scale2, load_wide(factors, offsets[2] + k), even_sum)
            odd_sum = fma(scale3, load_wide(factors, offsets[3] + k), odd_sum)
            even_sum = fma(scale4, load_wide(factors, offsets[4] + k), even_sum)
            odd_sum = fma(scale5, load_wide(factors, offsets[5] + k), odd_sum)
            even_sum = fma(scale6, load_wide(factors, offsets[6] + k), even_sum)
            odd_sum = fma(scale7, load_wide(factors, offsets[7] + k), odd_sum)
            store(scratch, output_offset + k, add(even_sum, odd_sum))

    @jit_inline
    def accumulate_residual(
        entry_count: int, factors: Any, width: int, workspace: Any, x_offset: int, options: Any
    ) -> Any:
        weights, targets, factor_offsets, scratch = workspace
        target_scale, should_prefetch, with_residual = options
        losses = splat(0)
        errors_offset = len(scratch) - LANES
        for e in range(0, entry_count, LANES):
            if should_prefetch:
                for prefetch_offset in load_tuple(factor_offsets, e + PREFETCH_DISTANCE):
                    for k in range(0, width, CACHE_LINE_FLOATS):
                        prefetch(factors, prefetch_offset + k)
            offsets = load_tuple(factor_offsets, e)
            dots = compute_eight_dots(factors, offsets, width, scratch, x_offset)
            negated_dots = mul(splat(-1), dots)
            scaled_targets = mul(splat(target_scale), load(targets, e))
            errors = fma(negated_dots, load(weights, e), scaled_targets)
            losses = fma(add(errors, scaled_targets), negated_dots, losses)
            if with_residual:
                store(scratch, errors_offset, errors)
                add_eight_scaled(factors, offsets, width, scratch, x_offset + width, errors_offset)
        return reduce_sum(losses)

    @jit_inline
    def add_symmetric_product(
        matrix: Any, matrix_offset: int, width: int, scale: Any, scratch: Any
    ) -> None:
        for lane in range(0, width, lane_count):
            sum0 = sum1 = sum2 = sum3 = splat_wide(0)
            for j in range(0, width, 4):
                offset = matrix_offset + j * width + lane
                sum0 = fma(load_splat_wide(scratch, j), load_wide(matrix, offset), sum0)
                offset += width
                sum1 = fma(load_splat_wide(scratch, j + 1), load_wide(matrix, offset), sum1)
                offset += width
                sum2 = fma(load_splat_wide(scratch, j + 2), load_wide(matrix, offset), sum2)
                offset += width
                sum3 = fma(load_splat_wide(scratch, j + 3), load_wide(matrix, offset), sum3)
            product = add(add(sum0, sum1), add(sum2, sum3))
            output = fma(splat_wide(scale), product, load_wide(scratch, width + lane))
            store(scratch, width + lane, output)

    return accumulate_residual, add_symmetric_product


_accumulate_residual, _add_symmetric_product = _create_product_functions(LANES)
_accumulate_wide_residual, _add_wide_symmetric_product = _create_product_functions(MAX_LANES)


@jit_inline
def accumulate_residual(
    entry_count: int, factors: Any, width: int, workspace: Any, x_offset: int, options: Any
) -> Any:
    """Return Σ_e (w_e q_e·x − 2 α t_e) q_e·x, for the vector x at `x_offset` in the scratch buffer.

    `options` is (α, should_prefetch, with_residual). Set `should_prefetch` if the q are not in the
    CPU cache. With `with_residual`, also add Σ_e (α t_e − w_e q_e·x) q_e to the vector after x.
    """
    if width % MAX_LANES:
        return _accumulate_residual(entry_count, factors, width, workspace, x_offset, options)
    return _accumulate_wide_residual(entry_count, factors, width, workspace, x_offset, options)


@jit_inline
def add_symmetric_product(
    matrix: Any, matrix_offset: int, width: int, scale: Any, scratch: Any
) -> None:
    """Compute y += `scale` × A x, for the symmetric A at `matrix_offset`.

    x and y are the first two vectors of `scratch`.
    """
    if width % MAX_LANES:
        _add_symmetric_product(matrix, matrix_offset, width, scale, scratch)
    else:
        _add_wide_symmetric_product(matrix, matrix_offset, width, scale, scratch)


@jit_inline
def exceeds_cache(entry_count: int, width: int) -> bool:
    """Return whether a row's fixed factors are evicted from the CPU cache between passes."""
    return entry_count * width > _CACHE_FLOATS
