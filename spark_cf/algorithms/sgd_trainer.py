"""The SGD trainer: initialisation, the learning rate schedule, and early stopping."""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_als import ExplicitALSTrainer
from spark_cf.algorithms.initialisation import INITIAL_STD, draw_explicit_noise
from spark_cf.algorithms.sgd import DEFAULT_LEARNING_RATE, EpochOptions, run_parallel_epoch
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.settings import SGDSettings

_WARM_START_STAGE = "start"  # in the loss history

_MAX_EPOCHS = 60
_EPOCHS_WITHOUT_VALIDATION = 20
_FINAL_EPOCHS = 4

_FINAL_RATE_FRACTION = 0.12  # of the initial learning rate
_PLATEAU_MSE_RATIO = 0.995  # of successive holdout MSEs
_PLATEAU_RATE_DECAY = 0.7
# The final phase restarts at this multiple of the holdout fraction of the initial learning rate.
_RESTART_RATE_MULTIPLIER = 7
_BOOST_THRESHOLD = 60  # ratings; see EpochOptions

_INITIAL_STD_WITH_PRIOR = 0.02
_MIN_RATINGS_FOR_RANDOM_START = 40_000
_STALL_CHECK_EPOCH = 2
_STALLED_MSE_RATIO = 0.98  # of the model's holdout MSE to the baseline's


class SGDTrainer(ExplicitALSTrainer):
    """Trains explicit factors by SGD. It uses the inherited ALS sweeps only as a warm start."""

    row_prior_precision = 12.0
    rating_prior_precision = 0.055
    settings: SGDSettings

    def __init__(self, context: TrainingContext, settings: SGDSettings, rank: int) -> None:
        super().__init__(context, settings)
        self.rank = rank
        self.initial_learning_rate = 0.0
        self.learning_rate = 0.0

    def set_prior_means(
        self, implicit_tables: EntityTables, alpha: float, mean_product: float
    ) -> None:
        """Use αP and αQ as the fixed terms of x = αP + U and y = αQ + V.

        A second call replaces P and Q and keeps U and V. `mean_product` is the mean of P·Q over
        the ratings. With `alpha` = 0 the call has no effect.
        """
        if not alpha:
            return

        def shift_factors(
            _: EntityType, rows: Columns, previous_rows: Columns, implicit_rows: Columns
        ) -> Columns:
            change = implicit_rows[IMPLICIT_FACTORS] - previous_rows[IMPLICIT_FACTORS]
            return {"factors": rows["factors"] + alpha * change, "bias": rows["bias"]}

        def select_prior_columns(_: EntityType, counts: Columns, implicit_rows: Columns) -> Columns:
            return {"rated": counts["rated"], IMPLICIT_FACTORS: implicit_rows[IMPLICIT_FACTORS]}

        if self.prior_scale:
            self.tables = self.tables.map(shift_factors, self.prior_tables, implicit_tables)
        self.prior_tables = self.context.count_tables.map(select_prior_columns, implicit_tables)
        self.prior_scale = alpha
        # The biases are shrunk towards zero, so they could not absorb the mean of α²P·Q.
        self.offset = self.baseline.offset - alpha**2 * mean_product

    def fit_with_holdout(self) -> None:
        """Run epochs with a decaying learning rate.

        With maxIter or without a validation set, the decay is geometric. Otherwise the rate decays
        whenever the holdout MSE plateaus, and training stops at the final rate.
        """
        context = self.context
        settings = self.settings
        # Without prior means the factors must grow from noise, which needs a higher rate.
        default_rate = DEFAULT_LEARNING_RATE if self.prior_scale else 2 * DEFAULT_LEARNING_RATE
        self.initial_learning_rate = settings.stepSize or default_rate
        self.learning_rate = self.initial_learning_rate
        max_epochs = _MAX_EPOCHS if self.validation_set else _EPOCHS_WITHOUT_VALIDATION
        epoch_count, self.final_iteration_count = context.split_iterations(
            settings.maxIter, max_epochs, _FINAL_EPOCHS
        )

        can_warm_start = settings.stepSize is None and context.plan.can_transpose
        if can_warm_start and context.statistics.rated_count < _MIN_RATINGS_FOR_RANDOM_START:
            can_warm_start = False
            self._initialise_by_als()
        else:
            self._initialise_randomly(_INITIAL_STD_WITH_PRIOR if self.prior_scale else INITIAL_STD)

        previous_mse = np.inf
        for epoch in range(1, epoch_count + 1):
            mse = self._run_epoch(hide_holdout=True)
            if can_warm_start and epoch == _STALL_CHECK_EPOCH and self._is_stalled(mse):
                self._initialise_by_als()
            elif settings.maxIter or mse is None:
                total_epochs = epoch_count + self.final_iteration_count
                self.learning_rate *= _FINAL_RATE_FRACTION ** (1 / total_epochs)
            elif mse > _PLATEAU_MSE_RATIO * previous_mse:
                self.learning_rate *= _PLATEAU_RATE_DECAY
                if self.learning_rate < _FINAL_RATE_FRACTION * self.initial_learning_rate:
                    break
            previous_mse = mse or previous_mse
        if epoch_count:
            self.select_factor_weight()
        self.tables = self.tables.persist()

    def fit_on_all_data(self) -> None:
        """Run the final epochs, from a rate high enough to fit the formerly held-out ratings."""
        restart_fraction = min(1.0, _RESTART_RATE_MULTIPLIER * self.context.holdout_fraction)
        first_rate = max(self.learning_rate, self.initial_learning_rate * restart_fraction)
        last_rate = _FINAL_RATE_FRACTION * self.initial_learning_rate
        for rate in np.geomspace(last_rate, first_rate, self.final_iteration_count)[::-1]:
            self.learning_rate = float(rate)
            self._run_epoch(hide_holdout=False)
        self.apply_factor_weight()

    def get_selected_settings(self) -> dict[str, float]:
        """Return this trainer's entries of `summary.chosen`."""
        return super().get_selected_settings() | {"stepSize": self.initial_learning_rate}

    def _run_epoch(self, hide_holdout: bool) -> float | None:
        """Run one epoch. Return the holdout MSE, if it is measured."""
        options = EpochOptions(
            self.component,
            self.learning_rate,
            shuffle_salt=(self.settings.seed, self.iteration_count),
            boost_threshold=0 if self.settings.stepSize else _BOOST_THRESHOLD,
        )
        blocks = self.context.ratings.get_user_blocks(hide_holdout)
        self.tables, squared_error_sum = run_parallel_epoch(
            blocks, self.tables, self.prior_tables, options
        )
        return self.record_iteration(squared_error_sum, hide_holdout)

    def _initialise_randomly(self, noise_std: float) -> None:
        """Set the factors to their prior means, plus noise for the rows that have ratings."""
        component = self.component
        rank = self.rank
        seed = self.settings.seed

        def initialise_rows(entity: EntityType, rows: Columns, prior_rows: Columns) -> Columns:
            noise = draw_explicit_noise(entity, rows["key"], rank, seed)
            noise *= noise_std * (prior_rows["rated"] > 0)[:, None]
            prior_means = component.compute_prior_means(prior_rows, entity, rank)
            return {"factors": prior_means + noise, "bias": rows["bias"]}

        self.tables = self.baseline.tables.map(initialise_rows, self.prior_tables)

    def _initialise_by_als(self) -> None:
        """Warm-start the factors with ALS sweeps.

        Zero factors are a saddle point. SGD escapes it very slowly if there are few ratings, or if
        the implicit factors do not predict them. ALS escapes it immediately.
        """
        self._initialise_randomly(INITIAL_STD)
        self.run_until_converged(_WARM_START_STAGE)

    def _is_stalled(self, mse: float | None) -> bool:
        """Return whether the holdout `mse` is barely lower than the baseline's."""
        if self.validation_set is None or mse is None:
            return False
        baseline_mse = self.validation_set.compute_mse(self.baseline.tables, self.baseline.offset)
        return mse > _STALLED_MSE_RATIO * baseline_mse
