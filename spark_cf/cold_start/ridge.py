"""Multi-output ridge regression on sparse features, with the penalty selected on a holdout."""

from __future__ import annotations

import numpy as np
from scipy import sparse

_L2_CANDIDATES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
_DEFAULT_L2 = 1.0
_MIN_HOLDOUT_ROWS = 10
_MAX_CG_STEPS = 60
_RELATIVE_TOLERANCE = 0.01


def select_l2_penalty(
    features: sparse.csr_array, targets: np.ndarray, is_held_out: np.ndarray
) -> tuple[float, float]:
    """Return the best penalty, and its holdout R², which is at least 0.

    The search goes from the strongest penalty down, and stops when R² falls. Without enough
    held-out rows, the result is the default penalty and an R² of 0.
    """
    best_penalty = _DEFAULT_L2
    if not _MIN_HOLDOUT_ROWS <= is_held_out.sum() < len(targets):
        return best_penalty, 0.0
    training_features = features[~is_held_out]
    training_targets = targets[~is_held_out]
    holdout_features = features[is_held_out]
    holdout_targets = targets[is_held_out]
    total_squares = np.square(holdout_targets - training_targets.mean(0)).sum() + 1e-20

    coefficients = None
    best_r_squared = -np.inf
    for penalty in _L2_CANDIDATES:
        coefficients, intercept = fit_ridge(
            training_features, training_targets, penalty, coefficients
        )
        errors = holdout_features @ coefficients + intercept - holdout_targets
        r_squared = 1 - float(np.square(errors).sum() / total_squares)
        if r_squared < best_r_squared:
            break
        best_penalty = penalty
        best_r_squared = r_squared
    return best_penalty, max(0.0, best_r_squared)


def fit_ridge(
    features: sparse.csr_array,
    targets: np.ndarray,
    l2_penalty: float,
    initial_coefficients: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and the intercept. `initial_coefficients` is updated in place.

    Conjugate gradient runs on all targets together, whereas scikit-learn solves one at a time.
    """
    feature_means = features.mean(0).astype(np.float32)
    target_means = targets.mean(0)
    transposed_features = features.T.tocsr()

    def multiply_system(vectors: np.ndarray) -> np.ndarray:
        centred_predictions = features @ vectors - feature_means @ vectors
        return transposed_features @ centred_predictions + np.float32(l2_penalty) * vectors

    right_hand_side = transposed_features @ (targets - target_means)
    coefficients = (
        np.zeros_like(right_hand_side) if initial_coefficients is None else initial_coefficients
    )
    tolerance = _RELATIVE_TOLERANCE**2 * np.square(right_hand_side).sum()
    residual = right_hand_side - multiply_system(coefficients)
    direction = residual.copy()
    squared_norms = _dot_columns(residual, residual)
    for _ in range(_MAX_CG_STEPS):
        if squared_norms.sum() <= tolerance:
            break
        product = multiply_system(direction)
        step_sizes = squared_norms / _dot_columns(direction, product)
        coefficients += step_sizes * direction
        residual -= step_sizes * product
        previous_squared_norms = squared_norms
        squared_norms = _dot_columns(residual, residual)
        direction = residual + squared_norms / previous_squared_norms * direction
    return coefficients, target_means - feature_means @ coefficients


def _dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of each column pair, plus an epsilon that makes it a safe divisor."""
    return np.einsum("ij,ij->j", left, right) + np.float32(1e-30)
