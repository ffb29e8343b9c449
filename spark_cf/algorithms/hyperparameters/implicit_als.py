"""Selection of GALS' rank, regularization and iteration count."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.hyperparameters.validation_set import ValidationSet
from spark_cf.algorithms.linalg import compute_column_gram, compute_product_svd
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.engine.placement import DatasetSize
from spark_cf.kernels.jit import as_float32
from spark_cf.kernels.top_k import ScoringVectors
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS, MISSING_WEIGHTS
from spark_cf.model.state import FactorRanking

if TYPE_CHECKING:
    from spark_cf.algorithms.gals import ImplicitALSTrainer

IMPLICIT_STAGE = "exposure"  # in the loss history
DEFAULT_POPULARITY_WEIGHT = 0.05

# Up to this size, the last 1% of accuracy costs only a second or two.
_SMALL_DATA_RATINGS = 2_000_000
_MAX_HOLDOUT_ITERATIONS = 12
_MIN_NDCG_GROWTH = 1.005  # over two iterations; with less, training stops

# The candidates for λ, as multiples of the default. The first wins ties.
_REGULARIZATION_MULTIPLES = (1, 0.7, 1.4, 2, 2.8, 4, 5.6)
_WARMUP_ITERATIONS = 3  # by which the leading singular values have converged
_TOLERATED_REGULARIZATION_RATIO = 1.5  # between the user's λ and the best one
# Measured fits lower singular values by this fraction of the theoretical amount, because rows with
# large weights change less.
_SHRINKAGE_EFFICIENCY = 0.8


def get_default_rank(rating_count: int) -> int:
    """Return the rank for a data set of `rating_count` interactions."""
    if 300_000 <= rating_count <= _SMALL_DATA_RATINGS:
        return 128
    if rating_count >= 50_000:
        return 64
    return 32 if rating_count >= 5_000 else 8


def split_iterations(context: TrainingContext, total_count: int | None) -> tuple[int, int]:
    """Return `context.split_iterations` with GALS' defaults."""
    is_small = context.statistics.size.ratings <= _SMALL_DATA_RATINGS
    final_count = 6 if is_small and total_count is None else 2
    return context.split_iterations(total_count, _MAX_HOLDOUT_ITERATIONS, final_count)


def get_cg_step_count(context: TrainingContext, is_final: bool) -> int:
    """Return the conjugate gradient steps per solve, warm-started from the previous iteration.

    On a cluster each step is a job. A single preconditioned step suffices only if the rows' systems
    are similar, which highly variable weights prevent.
    """
    if is_final:
        return 4
    settings = context.settings
    has_variable_weights = (
        settings.confidence == "linear" or settings.userWeightCol or settings.itemWeightCol
    )
    is_small = context.statistics.size.ratings <= _SMALL_DATA_RATINGS
    return 2 if has_variable_weights or is_small else 1


def estimate_noise_level(size: DatasetSize) -> float:
    """Return the largest singular value of an m × n noise matrix of `size`, divided by √(mn)."""
    cell_count = float(size.users) * size.items
    singular_value = np.sqrt(size.ratings / size.users) + np.sqrt(size.ratings / size.items)
    # In a nearly full matrix the missing cells carry the signal, and there is less noise.
    singular_value *= np.clip((1 - size.ratings / cell_count) / 0.85, 0.3, 1) ** 2
    return float(singular_value / np.sqrt(cell_count))


def compute_default_regularization(size: DatasetSize, tables: EntityTables) -> float:
    """Return a λ just above the noise level, since λ√(mn) is subtracted from singular values."""

    def sum_missing_weights(rows: Columns) -> tuple:
        return (rows[MISSING_WEIGHTS].sum(0, float),)

    (user_weight_sums,) = tables.users.sum(sum_missing_weights)
    (item_weight_sums,) = tables.items.sum(sum_missing_weights)
    cell_count = float(size.users) * size.items
    mean_missing_weight = max(1e-3, user_weight_sums @ item_weight_sums / cell_count)
    return float(1.22 * mean_missing_weight**-0.37 * estimate_noise_level(size))


def train_and_select(
    trainer: ImplicitALSTrainer,
    max_iterations: int,
    regularization: float | None,
    stops_early: bool,
) -> None:
    """Run up to `max_iterations` with the holdout excluded.

    If `regularization` is None, λ is selected after the warm-up iterations. With `stops_early`,
    training ends once the holdout NDCG plateaus.
    """
    context = trainer.context
    default = compute_default_regularization(context.statistics.size, trainer.tables)
    can_validate = context.validation_set and context.validation_set.has_rankings
    validation_set = context.validation_set if can_validate else None
    warmup_count = min(_WARMUP_ITERATIONS, max_iterations)

    if regularization is not None:
        if not _is_near(regularization, default):
            _warn_of_poor_regularization(trainer, validation_set, default, regularization)
        trainer.regularization = regularization
    elif validation_set and warmup_count:
        trainer.regularization = default * min(_REGULARIZATION_MULTIPLES)
    else:
        trainer.regularization = default

    ndcg_history: list[float] = []
    while trainer.iteration_count < max_iterations:
        loss = trainer.run_iteration(hide_holdout=True)
        ndcg = None
        if validation_set and stops_early and trainer.iteration_count > warmup_count + 1:
            users, items = validation_set.collect_ranking_rows(trainer.tables)
            scoring_vectors = _get_scoring_vectors(context, users, items)
            ndcg = float(validation_set.compute_user_ndcg(*scoring_vectors).mean())
            ndcg_history.append(ndcg)
        context.training_log.record_iteration(IMPLICIT_STAGE, loss, heldOutNdcg=ndcg)
        if validation_set and regularization is None and trainer.iteration_count == warmup_count:
            trainer.regularization = _select_regularization(trainer, validation_set, default)
        if len(ndcg_history) >= 3 and ndcg_history[-1] < _MIN_NDCG_GROWTH * ndcg_history[-3]:
            break


def _is_near(regularization: float, reference: float) -> bool:
    ratio = regularization / reference
    return 1 / _TOLERATED_REGULARIZATION_RATIO < ratio < _TOLERATED_REGULARIZATION_RATIO


def _warn_of_poor_regularization(
    trainer: ImplicitALSTrainer,
    validation_set: ValidationSet | None,
    default: float,
    regularization: float,
) -> None:
    """Warn if the user's `regularization` is far from the best, as one copied from MLlib can be."""
    best_regularization = default
    if validation_set:
        initial_tables = trainer.tables
        trainer.regularization = default * min(_REGULARIZATION_MULTIPLES)
        for _ in range(_WARMUP_ITERATIONS):
            trainer.run_iteration(hide_holdout=True)
        best_regularization = _select_regularization(trainer, validation_set, default)
        trainer.tables = initial_tables
        trainer.iteration_count = 0
    if not _is_near(regularization, best_regularization):
        trainer.context.training_log.add_warning(
            f"A GALS penalty of {regularization:g} gives worse recommendations than about "
            f"{best_regularization:.2g} on this data; MLlib's regParam is on another scale. "
            "Leave it unset to select it automatically."
        )


def _get_scoring_vectors(
    context: TrainingContext, users: Columns, items: Columns
) -> tuple[ScoringVectors, ScoringVectors]:
    ranking = FactorRanking(
        mode="exposure",
        popularity_weight=DEFAULT_POPULARITY_WEIGHT,
        user_count=context.statistics.size.users,
    )
    return ranking.get_scoring_vectors(users, "user"), ranking.get_scoring_vectors(items, "item")


def _select_regularization(
    trainer: ImplicitALSTrainer, validation_set: ValidationSet, default: float
) -> float:
    """Return the candidate λ with the best holdout NDCG.

    The main effect of a larger λ is to lower the singular values of PQᵀ, so each candidate is
    simulated on the current factors instead of being fitted.
    """
    size = trainer.context.statistics.size
    user_projection, singular_values, item_projection = compute_product_svd(
        compute_column_gram(trainer.tables.users, IMPLICIT_FACTORS),
        compute_column_gram(trainer.tables.items, IMPLICIT_FACTORS),
    )
    users, items = validation_set.collect_ranking_rows(trainer.tables)
    left_vectors = as_float32(users[IMPLICIT_FACTORS] @ user_projection)
    right_vectors = as_float32(items[IMPLICIT_FACTORS] @ item_projection)
    root_cell_count = np.sqrt(float(size.users) * size.items)

    def simulate_fit(regularization: float) -> tuple[ScoringVectors, ScoringVectors]:
        increase = regularization - trainer.regularization
        shrunk_values = singular_values - _SHRINKAGE_EFFICIENCY * increase * root_cell_count
        rank = max(1, int((shrunk_values > 0).sum()))
        scales = np.sqrt(np.maximum(shrunk_values[:rank], 0), dtype=np.float32)
        return _get_scoring_vectors(
            trainer.context,
            users | {IMPLICIT_FACTORS: left_vectors[:, :rank] * scales},
            items | {IMPLICIT_FACTORS: right_vectors[:, :rank] * scales},
        )

    candidates = [default * multiple for multiple in _REGULARIZATION_MULTIPLES]
    return validation_set.select_best(candidates, simulate_fit)
