"""Inference of the hyperparameters that an MLlib ALSModel was trained with, but does not save.

MLlib's last step solves each user's normal equations exactly. Let x be the user's vector, Y the
vectors of the user's items and r their ratings. The equations are linear in λ (`regParam`) and
α (`alpha`):

    explicit    Yᵀ(r − Yx) = λ·n·x                        n: the user's number of ratings
    implicit    Yᵀp − Gx   = λ·n·x − α·Yᵀ(|r|∘(p − Yx))    p: r > 0;  n: Σp;  G: YᵀY of all items

So any user whose ratings have not changed since training determines both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_RELATIVE_TOLERANCE = 1e-4  # Allows for the rounding of float32 factors.
_MIN_INLIER_FRACTION = 0.1
_SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class ALSSettings:
    """Hyperparameters of MLlib's ALS, with its names and defaults."""

    regParam: float = 0.1
    implicitPrefs: bool = False
    alpha: float = 1.0


class UserSample(NamedTuple):
    """One user's x, Y and r."""

    user_vector: np.ndarray
    item_vectors: np.ndarray
    ratings: np.ndarray


class _LinearSystem(NamedTuple):
    """The equations `matrix · (λ, α) = target`."""

    matrix: np.ndarray
    target: np.ndarray


def infer_als_settings(users: Sequence[UserSample], item_gram: np.ndarray) -> ALSSettings | None:
    """Return the settings consistent with the most `users`, or None if too few are consistent.

    As in RANSAC, each user proposes a solution, which is refitted on the largest set of inliers.
    `item_gram` is G.
    """
    best_settings = None
    best_inlier_count = max(1, _MIN_INLIER_FRACTION * len(users))
    for is_implicit in (False, True):
        systems = [_build_system(user, item_gram, is_implicit) for user in users]
        inlier_sets = (_find_inliers(systems, _solve_systems([system])) for system in systems)
        inliers = max(inlier_sets, key=len, default=[])
        if len(inliers) > best_inlier_count:
            reg_param, alpha = map(_round_setting, _solve_systems(inliers))
            if is_implicit:
                best_settings = ALSSettings(reg_param, implicitPrefs=True, alpha=alpha)
            else:
                best_settings = ALSSettings(reg_param)
            best_inlier_count = len(inliers)
    return best_settings


def _build_system(user: UserSample, item_gram: np.ndarray, is_implicit: bool) -> _LinearSystem:
    """Return the user's equations from the module docstring, scaled to unit magnitude."""
    user_vector, item_vectors, ratings = user
    predictions = item_vectors @ user_vector
    if is_implicit:
        preferences = ratings > 0
        lambda_column = preferences.sum() * user_vector
        alpha_column = -item_vectors.T @ (np.abs(ratings) * (preferences - predictions))
        reference_term = item_gram @ user_vector
        target = item_vectors.T @ preferences - reference_term
    else:
        lambda_column = len(ratings) * user_vector
        alpha_column = np.zeros_like(user_vector)
        reference_term = item_vectors.T @ ratings
        target = item_vectors.T @ (ratings - predictions)
    matrix = np.c_[lambda_column, alpha_column]
    # With `nonnegative=True`, the equations do not hold for coordinates clamped to zero.
    is_unconstrained = user_vector != 0
    magnitude = np.linalg.norm(reference_term) or 1
    return _LinearSystem(matrix[is_unconstrained] / magnitude, target[is_unconstrained] / magnitude)


def _solve_systems(systems: list[_LinearSystem]) -> np.ndarray:
    """Return the joint least-squares solution (λ, α)."""
    matrix = np.concatenate([system.matrix for system in systems])
    target = np.concatenate([system.target for system in systems])
    return np.linalg.lstsq(matrix, target, rcond=None)[0]


def _find_inliers(systems: list[_LinearSystem], solution: np.ndarray) -> list[_LinearSystem]:
    return [
        system
        for system in systems
        if len(system.target)
        and np.linalg.norm(system.matrix @ solution - system.target) < _RELATIVE_TOLERANCE
    ]


def _round_setting(value: float) -> float:
    return max(0, float(f"{value:.{_SIGNIFICANT_DIGITS}g}"))
