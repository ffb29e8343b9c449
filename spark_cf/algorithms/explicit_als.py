"""Biased matrix factorisation by ALS: each row is a ridge regression on its known ratings."""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import RATINGS_STAGE, ExplicitTrainer
from spark_cf.engine.blocks import LOSS
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.settings import RatingSettings

_MIN_SWEEPS = 3
_MAX_SWEEPS = 20
_SWEEPS_WITHOUT_VALIDATION = 8
_FINAL_SWEEPS = 2
_CONVERGED_MSE_RATIO = 0.9975  # of successive holdout MSEs


def get_default_rank(rating_count: int) -> int:
    """Return a rank that, with the bias, fills whole SIMD vectors."""
    return 31 if rating_count >= 5_000 else 7


class ExplicitALSTrainer(ExplicitTrainer):
    """Runs ALS sweeps from `tables`, which the caller must first fill with initial factors."""

    def __init__(self, context: TrainingContext, settings: RatingSettings) -> None:
        super().__init__(context, settings)
        # The columns that a row's prior depends on. Training does not change them.
        self.prior_tables = context.count_tables.select("rated")
        self.final_iteration_count = 0

    def run_sweep(self, stage: str, hide_holdout: bool) -> float | None:
        """Solve the users and then the items. Return the holdout MSE, if it is measured."""
        ratings = self.context.ratings
        component = self.component
        users = component.solve_half_sweep(
            ratings.get_user_blocks(hide_holdout),
            self.prior_tables.users,
            self.tables.items,
            "user",
        )
        items = component.solve_half_sweep(
            ratings.get_item_blocks(hide_holdout), self.prior_tables.items, users, "item"
        )
        self.tables = EntityTables(users, items)
        (squared_error_sum,) = items.aggregate(LOSS)
        return self.record_iteration(squared_error_sum, hide_holdout, stage)

    def run_until_converged(self, stage: str) -> None:
        """Run sweeps with the holdout excluded, until its MSE stops improving."""
        max_sweeps = _MAX_SWEEPS if self.validation_set else _SWEEPS_WITHOUT_VALIDATION
        previous_mse = np.inf
        for sweep_count in range(1, max_sweeps + 1):
            mse = self.run_sweep(stage, hide_holdout=True)
            has_converged = mse is not None and mse > _CONVERGED_MSE_RATIO * previous_mse
            if has_converged and sweep_count >= _MIN_SWEEPS:
                break
            previous_mse = mse or previous_mse

    def fit_with_holdout(self) -> None:
        """Run maxIter sweeps minus the final ones, or stop early if maxIter is unset."""
        sweep_count, self.final_iteration_count = self.context.split_iterations(
            self.settings.maxIter, _MAX_SWEEPS, _FINAL_SWEEPS
        )
        if self.settings.maxIter is None:
            self.run_until_converged(RATINGS_STAGE)
        else:
            for _ in range(sweep_count):
                self.run_sweep(RATINGS_STAGE, hide_holdout=True)
        if sweep_count:
            self.select_factor_weight()
        self.tables = self.tables.persist()

    def fit_on_all_data(self) -> None:
        """Run the remaining sweeps with the holdout included."""
        for _ in range(self.final_iteration_count):
            self.run_sweep(RATINGS_STAGE, hide_holdout=False)
        self.apply_factor_weight()
