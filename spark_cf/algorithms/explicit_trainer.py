"""The base class of the trainers that predict ratings: regularization, validation and shrinkage."""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.biases import BiasModel, fit_biases
from spark_cf.algorithms.context import TrainingContext
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.ranking.metrics import compute_rmse
from spark_cf.settings import RatingSettings

RATINGS_STAGE = "ratings"  # in the loss history

# The holdout MSE of standardised ratings. The default is typical of film ratings.
_DEFAULT_NOISE_VARIANCE = 0.6
MIN_NOISE_VARIANCE = 0.01
_MAX_NOISE_VARIANCE = 0.75

# With fewer ratings the per-row penalty would dominate the data, so it is scaled down.
_SMALL_DATA_RATINGS = 3000
_SMALL_DATA_EXPONENT = 0.4

_FACTOR_WEIGHT_PRIOR_STD = 0.3
_MAX_APPLIED_FACTOR_WEIGHT = 0.85  # with a higher estimate, the factors are not shrunk
_MIN_FACTOR_WEIGHT = 0.01  # an update could never move factors that are exactly zero


class ExplicitTrainer:
    """Trains explicit factors in two phases: `fit_with_holdout`, then `fit_on_all_data`.

    An L2 penalty is the prior's precision over the noise's, so unless the user sets the penalties
    they are proportional to the holdout MSE.
    """

    # The penalties per unit of noise variance.
    row_prior_precision = 11.0
    rating_prior_precision = 0.042
    learns_offset = True

    def __init__(self, context: TrainingContext, settings: RatingSettings) -> None:
        self.context = context
        self.settings = settings
        has_ratings = context.validation_set and context.validation_set.has_ratings
        self.validation_set = context.validation_set if has_ratings else None
        self.baseline = fit_biases(context, hide_holdout=True, learns_offset=self.learns_offset)
        self.tables = self.baseline.tables
        self.offset = self.baseline.offset
        self.noise_variance = _DEFAULT_NOISE_VARIANCE
        self.prior_scale = 0.0
        self.factor_weight = 1.0  # interpolates from the baseline, at 0, to the learnt model, at 1
        self.iteration_count = 0

    @property
    def component(self) -> ExplicitFactors:
        """The model component, with the penalties for the current noise variance."""
        data_fraction = min(1, self.context.statistics.rated_count / _SMALL_DATA_RATINGS)
        l2_per_row = self.noise_variance * self.row_prior_precision
        l2_per_row *= data_fraction**_SMALL_DATA_EXPONENT
        l2_per_rating = self.noise_variance * self.rating_prior_precision
        if self.settings.regParam is not None:
            l2_per_row = 0.0
            l2_per_rating = self.settings.regParam
        if self.settings.rowPenalty is not None:
            l2_per_row = self.settings.rowPenalty
        return ExplicitFactors(
            l2_per_row=l2_per_row,
            l2_per_rating=l2_per_rating,
            bias_l2=self.baseline.l2_penalties,
            offset=self.offset,
            prior_scale=self.prior_scale,
        )

    def fit_with_holdout(self) -> None:
        """Train with the holdout excluded, and select the unset hyperparameters on it."""
        raise NotImplementedError

    def fit_on_all_data(self) -> None:
        """Continue training with the holdout included."""
        raise NotImplementedError

    def get_selected_settings(self) -> dict[str, float]:
        """Return this trainer's entries of `summary.chosen`."""
        component = self.component
        return {
            "maxIter": self.iteration_count,
            "regParam": component.l2_per_rating,
            "rowPenalty": component.l2_per_row,
            "trust": self.factor_weight,
        }

    def record_iteration(
        self, squared_error_sum: float, hide_holdout: bool, stage: str = RATINGS_STAGE
    ) -> float | None:
        """Log an iteration. If the holdout is hidden, update the noise and return its MSE."""
        context = self.context
        if stage == RATINGS_STAGE:
            self.iteration_count += 1
        rating_std = context.scale.standard_deviation
        holdout_mse = None
        holdout_rmse = None
        if self.validation_set and hide_holdout:
            holdout_mse = self.validation_set.compute_mse(self.tables, self.offset)
            holdout_rmse = rating_std * holdout_mse**0.5
            self.noise_variance = float(
                np.clip(holdout_mse, MIN_NOISE_VARIANCE, _MAX_NOISE_VARIANCE)
            )
        training_fraction = 1 - context.holdout_fraction if hide_holdout else 1.0
        rating_count = context.statistics.rated_count * training_fraction
        training_rmse = rating_std * compute_rmse(squared_error_sum, rating_count)
        context.training_log.record_iteration(stage, training_rmse, heldOutRmse=holdout_rmse)
        return holdout_mse

    def select_factor_weight(self) -> None:
        """Select `factor_weight` by least squares on the holdout, unless regParam is set."""
        validation_set = self.validation_set
        if not validation_set or self.settings.regParam is not None:
            return
        baseline = validation_set.predict_ratings(self.baseline.tables, self.baseline.offset)
        baseline = baseline.astype(float)
        corrections = validation_set.predict_ratings(self.tables, self.offset) - baseline
        residuals = validation_set.holdout_z_scores - baseline
        squared_norm = max(corrections @ corrections, 1e-12)
        slope = residuals @ corrections / squared_norm
        errors = residuals - slope * corrections
        slope_variance = np.sum(np.square(errors * corrections)) / squared_norm**2
        # A noisy estimate is shrunk towards zero.
        factor_weight = slope / (1 + slope_variance / _FACTOR_WEIGHT_PRIOR_STD**2)
        if factor_weight < _MAX_APPLIED_FACTOR_WEIGHT:
            self.factor_weight = max(_MIN_FACTOR_WEIGHT, float(factor_weight))

    def apply_factor_weight(self) -> None:
        """Replace the model by its interpolation with the baseline."""
        weight = self.factor_weight
        if weight == 1:
            return

        def interpolate_rows(_: EntityType, rows: Columns, baseline_rows: Columns) -> Columns:
            biases = weight * rows["bias"] + (1 - weight) * baseline_rows["bias"]
            return {"factors": weight**0.5 * rows["factors"], "bias": biases}

        baseline = self.refit_biases()
        self.tables = self.tables.map(interpolate_rows, baseline.tables)
        self.offset = weight * self.offset + (1 - weight) * baseline.offset
        self.prior_scale *= weight**0.5

    def refit_biases(self) -> BiasModel:
        """Refit `baseline` with the holdout included, and return it."""
        self.baseline = fit_biases(
            self.context,
            hide_holdout=False,
            learns_offset=self.learns_offset,
            initial_model=self.baseline,
        )
        return self.baseline
