"""Weighted least squares, with one independent system for each row of a sparse matrix.

With q_e the fixed factors of entry e's column, and λ the row's L2 penalty, a row solves

    [ Σ_d X_d T⁽ᵈ⁾ + Σ_e w_e q_e q_eᵀ + λ I ] x = b + Σ_e t_e q_e

    w_e = s (c_e − X·Y_e)
    t_e = s c_e (value_e − offset_e)
    λ   = l2_penalty + l2_per_weight · Σ_e w_e

GALS is the case where every value is 1. Ridge regression is the case Y = 0, with T the precision of
the prior. A `GibbsDraw` replaces the solution with a sample of the system's Gaussian.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import float32

from spark_cf.kernels.cholesky import get_scratch_row_count, solve_rows_by_cholesky
from spark_cf.kernels.conjugate_gradient import solve_rows_by_conjugate_gradient
from spark_cf.kernels.jit import EMPTY_FLOATS, as_float32, as_indices, as_indptr, pad_columns
from spark_cf.kernels.row_products import WeightTerms, allocate_workspace


@dataclass(frozen=True)
class RowSystems:
    """The terms of the module's formula. An omitted factor is 1, and an omitted summand is 0."""

    indptr: np.ndarray
    column_indices: np.ndarray
    fixed_factors: np.ndarray  # q, from `pad_columns`
    gram_matrices: np.ndarray  # T
    row_coefficients: np.ndarray | None = None  # X
    column_coefficients: np.ndarray | None = None  # Y
    row_scale: np.ndarray | None = None  # s
    confidence: np.ndarray | None = None  # c
    values: np.ndarray | None = None
    column_offsets: np.ndarray | None = None
    right_hand_side: np.ndarray | None = None  # b
    l2_penalty: np.ndarray | None = None
    l2_per_weight: float = 0.0


@dataclass(frozen=True)
class RowSolutions:
    """Each row's x, λ and loss."""

    vectors: np.ndarray
    l2_penalty: np.ndarray
    loss: np.ndarray


@dataclass(frozen=True)
class GibbsDraw:
    """The inputs of Adler's over-relaxation, which samples across the mean from the last sample.

    Attributes:
        noise: Standard normal values, one per factor.
        previous: The previous sample.
        overrelaxation: The negated correlation of the two samples. 0 makes them independent.
    """

    noise: np.ndarray
    previous: np.ndarray
    overrelaxation: float


def solve_cholesky(systems: RowSystems, draw: GibbsDraw | None = None) -> RowSolutions:
    """Solve `systems` exactly, or sample from them with `draw`.

    `loss` has only the entries' terms of each row's objective. A direction that neither the data
    nor a penalty determines is set to zero.
    """
    if draw is None:
        noise = np.zeros((len(systems.indptr) - 1, systems.gram_matrices.shape[1]), float32)
        return _run_solver(solve_rows_by_cholesky, systems, noise, (EMPTY_FLOATS, float32(0)))
    overrelaxation = float32(draw.overrelaxation)
    noise = draw.noise * np.sqrt((1 - overrelaxation) / (1 + overrelaxation))
    previous_vectors = pad_columns(draw.previous).reshape(-1)
    return _run_solver(solve_rows_by_cholesky, systems, noise, (previous_vectors, overrelaxation))


def solve_conjugate_gradient(
    systems: RowSystems,
    initial_vectors: np.ndarray,
    step_count: int,
    preconditioner: np.ndarray | None = None,
) -> RowSolutions:
    """Take up to `step_count` conjugate gradient steps from `initial_vectors`.

    `loss` is each row's whole objective. `preconditioner` is a symmetric matrix that maps the
    residual to the search direction. It is valid only if `step_count` is 1.
    """
    flat_preconditioner = EMPTY_FLOATS
    if preconditioner is not None:
        flat_preconditioner = pad_columns(pad_columns(preconditioner).T).reshape(-1)
    options = (step_count, flat_preconditioner)
    return _run_solver(solve_rows_by_conjugate_gradient, systems, initial_vectors, options)


def pad_gram_matrices(gram_matrices: np.ndarray, width: int) -> np.ndarray:
    """Zero-pad each of `gram_matrices` to `width` × `width`, as float32."""
    depth, rank, _ = gram_matrices.shape
    padded = np.zeros((depth, width, width), float32)
    padded[:, :rank, :rank] = gram_matrices
    return padded


def _run_solver(
    solver: Any, systems: RowSystems, initial_vectors: np.ndarray, options: tuple
) -> RowSolutions:
    """Convert `systems` to padded flat arrays, and call the kernel `solver`."""
    row_count, rank = initial_vectors.shape
    width = systems.fixed_factors.shape[1]
    row_coefficients = systems.row_coefficients
    if row_coefficients is None:
        row_coefficients = np.ones((row_count, len(systems.gram_matrices)))
    terms = WeightTerms(
        row_coefficients=_flatten_optional(row_coefficients),
        column_coefficients=_flatten_optional(systems.column_coefficients),
        row_scale=_flatten_optional(systems.row_scale),
        confidence=_flatten_optional(systems.confidence),
        values=_flatten_optional(systems.values),
        column_offsets=_flatten_optional(systems.column_offsets),
    )
    right_hand_side = EMPTY_FLOATS
    if systems.right_hand_side is not None:
        right_hand_side = pad_columns(systems.right_hand_side).reshape(-1)
    max_entry_count = int(np.diff(systems.indptr).max(initial=0))
    # Cholesky needs the larger scratch buffer of the two solvers.
    scratch = pad_columns(np.zeros((get_scratch_row_count(width), width))).reshape(-1)

    # The kernel overwrites these three.
    vectors = pad_columns(initial_vectors)
    loss = np.zeros(row_count)
    l2_penalty = np.zeros(row_count, float32)
    if systems.l2_penalty is not None:
        l2_penalty += as_float32(systems.l2_penalty)
    solver(
        as_indptr(systems.indptr),
        as_indices(systems.column_indices),
        systems.fixed_factors.reshape(-1),
        pad_gram_matrices(systems.gram_matrices, width),
        terms,
        right_hand_side,
        l2_penalty,
        float32(systems.l2_per_weight),
        allocate_workspace(max_entry_count, scratch),
        options,
        vectors.reshape(-1),
        loss,
    )
    return RowSolutions(np.ascontiguousarray(vectors[:, :rank]), l2_penalty, loss)


def _flatten_optional(values: np.ndarray | None) -> np.ndarray:
    return EMPTY_FLOATS if values is None else as_float32(values).reshape(-1)
