"""The input of a fit: the training matrices, the validation set, and the training log."""

from __future__ import annotations

import logging
import time
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spark_cf.algorithms.hyperparameters.validation_set import ValidationSet
from spark_cf.engine.columns import select_columns
from spark_cf.engine.ids import IdTypes
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.errors import InputError
from spark_cf.events.event_log import EventLog
from spark_cf.events.statistics import COUNT_COLUMNS
from spark_cf.model.confidence import ConfidenceFunction
from spark_cf.model.implicit_factors import MISSING_WEIGHTS
from spark_cf.model.matrices import RatingScale, TrainingMatrices
from spark_cf.model.state import Model
from spark_cf.settings import Settings

logger = logging.getLogger("spark_cf")

_MATRIX_SETTINGS = ("seed", "confidence", "halfLifeDays")  # those that the matrices depend on
_SMALL_HOLDOUT_FRACTION = 0.02  # a smaller holdout needs half as many final iterations


@dataclass(frozen=True)
class TrainingData:
    """An event log that has been read and validated, and can be fitted any number of times."""

    event_log: EventLog
    id_types: IdTypes
    weight_column: str | None
    row_counts: dict[str, Any] = field(default_factory=dict)  # for the summary

    @staticmethod
    def from_model(model: Model, event_log: EventLog) -> TrainingData:
        """Wrap `event_log` with the id types and the weight column of `model`."""
        return TrainingData(event_log, model.id_types, model.settings.weightCol)


@dataclass
class TrainingLog:
    """A fit's loss history, its warnings, and the values that it selected for unset settings."""

    loss_history: list[dict[str, Any]] = field(default_factory=list)
    selected_settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    start_time: float = field(default_factory=time.perf_counter)

    def add_warning(self, message: str) -> None:
        """Log `message`, and keep it for the summary."""
        self.warnings.append(message)
        logger.warning("%s", message)

    def record_iteration(self, stage: str, loss: float, **holdout_metrics: float | None) -> None:
        """Log one iteration of `stage`. Raise InputError if `loss` is not finite."""
        if not np.isfinite(loss):
            raise InputError(
                f"Training diverged in the {stage} stage: the loss is {loss}. Raise regParam, or "
                "lower stepSize or the weights."
            )
        iteration = 1 + sum(record["stage"] == stage for record in self.loss_history)
        metrics = {"loss": float(loss)}
        metrics |= {name: value for name, value in holdout_metrics.items() if value is not None}
        seconds = round(time.perf_counter() - self.start_time, 3)
        self.loss_history.append(
            {"stage": stage, "iteration": iteration, "seconds": seconds} | metrics
        )
        metrics_text = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        logger.info("%s %d: %s", stage, iteration, metrics_text, extra={"is_iteration": True})


class TrainingContext(TrainingMatrices):
    """The state that the trainers of one fit share. Tasks must not capture it."""

    def __init__(self, training_data: TrainingData, algorithm: str, settings: Settings) -> None:
        event_log = training_data.event_log
        self.training_data = training_data
        self.algorithm = algorithm
        self.settings = settings
        self.training_log = TrainingLog()
        self.statistics = event_log.statistics

        plan = event_log.plan.adapt_for_training()
        self.count_tables = self.statistics.tables
        if plan is not event_log.plan:
            user_counts = self.count_tables.users.partitions.map(
                lambda rows: select_columns(rows, (*COUNT_COLUMNS, MISSING_WEIGHTS))
            )
            user_table = plan.users.create_table(user_counts)
            self.count_tables = EntityTables(user_table, self.count_tables.items)

        scale = RatingScale.from_statistics(self.statistics)
        self.validation_set = ValidationSet.from_event_log(event_log, scale, settings.seed)
        is_weighted = bool(training_data.weight_column or settings.eventCol)
        confidence = ConfidenceFunction.from_event_log(event_log, settings, is_weighted)
        super().__init__(event_log, plan, event_log.interactions, scale, confidence)
        if self.validation_set:
            self.holdout = self.validation_set.holdout
            self.ranking_validation_keys = self.validation_set.ranking_keys
            self.rating_validation_keys = self.validation_set.rating_keys

    def with_settings(self, settings: Settings) -> TrainingContext:
        """Return the context of another fit, which shares the matrices if `settings` allows."""
        if any(
            getattr(settings, name) != getattr(self.settings, name) for name in _MATRIX_SETTINGS
        ):
            return TrainingContext(self.training_data, self.algorithm, settings)
        context = copy(self)
        context.settings = settings
        context.training_log = TrainingLog()
        return context

    @property
    def holdout_fraction(self) -> float:
        """The fraction of all pairs that is held out."""
        return self.holdout.holdout_fraction * self.holdout.user_fraction if self.holdout else 0.0

    def split_iterations(
        self, total_count: int | None, max_holdout_count: int, final_count: int
    ) -> tuple[int, int]:
        """Return the iteration limit with the holdout excluded, and the count on all data after it.

        Args:
            total_count: The user's exact total, or None for early stopping.
            max_holdout_count: The limit of the first phase under early stopping.
            final_count: The default length of the second phase.
        """
        if self.holdout_fraction < _SMALL_HOLDOUT_FRACTION:
            final_count = max(1, final_count // 2)
        if total_count is None:
            return max_holdout_count, final_count
        final_count = min(final_count, (total_count + 1) // 2)
        return total_count - final_count, final_count
