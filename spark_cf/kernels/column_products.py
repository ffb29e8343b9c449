"""Products with each column's system, computed as sums over the rows of one block.

The symbols are those of `kernels.least_squares`. With p the vector of an entry's row, d the
direction of its column and α the target scale, the entry adds (α t − w p·d) p to its column.

The block is transposed one tile of rows at a time. The tile's vectors stay in the CPU cache, and
the whole matrix is never transposed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import float32, int64, uint64

from spark_cf.kernels.jit import (
    EMPTY_FLOATS,
    LANES,
    as_float32,
    as_indices,
    as_indptr,
    jit_kernel,
    pad_columns,
)
from spark_cf.kernels.row_products import (
    WeightTerms,
    accumulate_residual,
    allocate_workspace,
    compute_weights,
)
from spark_cf.kernels.simd import load, store

_TILE_FLOATS = 2**18
# Each tile iterates over every column, so it should have this many entries per column on average.
_MIN_TILE_ENTRIES_PER_COLUMN = 32
_SCRATCH_ROWS = 3  # The direction, the residual, and one reserved for `accumulate_residual`.


@dataclass(frozen=True)
class ColumnSums:
    """Sums over each column's entries.

    Attributes:
        residual: Σ (α t − w p·d) p. It has no rows unless `with_residual` was true.
        weight: Σ w.
        loss: The entries' terms of the objective at d. If α is 0, the curvature along d.
    """

    residual: np.ndarray
    weight: np.ndarray
    loss: np.ndarray


def compute_column_sums(
    indptr: np.ndarray,
    column_indices: np.ndarray,
    confidence: np.ndarray | None,
    rows: tuple[np.ndarray, np.ndarray],
    columns: tuple[np.ndarray, np.ndarray],
    target_scale: float,
    with_residual: bool = True,
) -> ColumnSums:
    """Return the sums for each column of a CSR block.

    `rows` is (p, X), `columns` is (d, Y), and `target_scale` is α. An entry with a negative
    `confidence` has a target of 0.
    """
    row_vectors, row_coefficients = rows
    directions, column_coefficients = columns
    row_count = len(row_vectors)
    column_count, rank = directions.shape
    depth = column_coefficients.shape[1]
    indptr = as_indptr(indptr)
    directions = pad_columns(directions)
    flat_column_coefficients = as_float32(column_coefficients).reshape(-1)

    residual = pad_columns(np.zeros((column_count if with_residual else 0, rank), float32))
    weight_sums = np.zeros(column_count)
    losses = np.zeros(column_count)

    min_tile_entries = _MIN_TILE_ENTRIES_PER_COLUMN * column_count
    min_tile_rows = min_tile_entries * row_count // max(1, len(column_indices))
    tile_rows = max(1, min(row_count, max(_TILE_FLOATS // rank, min_tile_rows)))
    scratch = pad_columns(np.zeros((_SCRATCH_ROWS, rank))).reshape(-1)
    workspace = allocate_workspace(tile_rows, scratch)
    for first_row in range(0, row_count, tile_rows):
        row_slice = slice(first_row, first_row + tile_rows)
        tile_indptr = indptr[first_row : first_row + tile_rows + 1]
        column_indptr, row_indices, tile_confidence = _transpose_tile(
            tile_indptr, column_indices, confidence, column_count
        )
        # In the transposed tile, rows and columns exchange their coefficients.
        terms = WeightTerms(
            row_coefficients=flat_column_coefficients,
            column_coefficients=as_float32(row_coefficients[row_slice]).reshape(-1),
            row_scale=EMPTY_FLOATS,
            confidence=np.abs(tile_confidence),
            values=as_float32(tile_confidence > 0),
            column_offsets=EMPTY_FLOATS,
        )
        _accumulate_tile(
            column_indptr,
            row_indices,
            depth,
            terms,
            pad_columns(row_vectors[row_slice]).reshape(-1),
            directions,
            float32(target_scale),
            workspace,
            (residual, weight_sums, losses),
        )
    return ColumnSums(np.ascontiguousarray(residual[:, :rank]), weight_sums, losses)


def _transpose_tile(
    tile_indptr: np.ndarray,
    column_indices: np.ndarray,
    confidence: np.ndarray | None,
    column_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of `tile_indptr` in CSC format: indptr, row indices and confidence."""
    entry_slice = slice(tile_indptr[0], tile_indptr[-1])
    values = EMPTY_FLOATS if confidence is None else as_float32(confidence[entry_slice])
    column_indptr = np.zeros(column_count + 2, int64)
    row_indices = np.empty(entry_slice.stop - entry_slice.start, np.uint32)
    transposed_values = np.empty_like(values)
    _convert_csr_to_csc(
        tile_indptr - tile_indptr[0],
        as_indices(column_indices[entry_slice]),
        values,
        column_indptr,
        row_indices,
        transposed_values,
    )
    return column_indptr[:-1], row_indices, transposed_values


@jit_kernel
def _convert_csr_to_csc(
    indptr: Any,
    column_indices: Any,
    values: Any,
    column_indptr: Any,
    row_indices: Any,
    transposed_values: Any,
) -> None:
    """Fill the last three arrays by counting sort.

    `column_indptr` has one extra element. Counts are stored two elements ahead, so that element
    c + 1 is column c's write cursor, and ends as its end offset.
    """
    for column in column_indices:
        column_indptr[column + uint64(2)] += 1
    for column in range(2, len(column_indptr)):
        column_indptr[column] += column_indptr[column - 1]
    for row in range(len(indptr) - 1):
        for e in range(uint64(indptr[row]), uint64(indptr[row + 1])):
            cursor_index = column_indices[e] + uint64(1)
            offset = column_indptr[cursor_index]
            column_indptr[cursor_index] = offset + 1
            row_indices[uint64(offset)] = row
            if len(values):
                transposed_values[uint64(offset)] = values[e]


@jit_kernel
def _accumulate_tile(
    column_indptr: Any,
    row_indices: Any,
    depth: int,
    terms: Any,
    row_vectors: Any,
    directions: Any,
    target_scale: Any,
    workspace: Any,
    outputs: Any,
) -> None:
    residual, weight_sums, losses = outputs
    width = directions.shape[1]
    scratch = workspace.scratch
    with_residual = len(residual) > 0
    should_prefetch = len(row_vectors) > 2 * _TILE_FLOATS
    options = (target_scale, should_prefetch, with_residual)
    for column in range(len(directions)):
        entry_count = column_indptr[column + 1] - column_indptr[column]
        if entry_count == 0:
            continue
        weight_sum, loss_at_zero = compute_weights(
            column, column_indptr, row_indices, depth, width, terms, workspace
        )
        column_offset = column * width
        for lane in range(0, width, LANES):
            store(scratch, lane, load(directions, column_offset + lane))
            if with_residual:
                store(scratch, width + lane, load(residual, column_offset + lane))
        weight_sums[column] += weight_sum
        losses[column] += target_scale * loss_at_zero + accumulate_residual(
            entry_count, row_vectors, width, workspace, int64(0), options
        )
        if with_residual:
            for lane in range(0, width, LANES):
                store(residual, column_offset + lane, load(scratch, width + lane))
