"""Hyperparameter search with Optuna on one validation split. The ratings are ingested once."""

from __future__ import annotations

import logging
from types import ModuleType
from typing import Any

from pyspark.sql import DataFrame

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.registry import Algorithm
from spark_cf.errors import InputError
from spark_cf.evaluation.adapters import adapt_model
from spark_cf.evaluation.measurement import (
    EvaluationOptions,
    evaluate_adapter,
    validate_metric_names,
)
from spark_cf.experiments.comparison import prepare_dataframe
from spark_cf.extras import import_extra
from spark_cf.ranking.metrics import RATING_METRICS
from spark_cf.spark.dataframes import to_row_source
from spark_cf.spark.operation import operation_scope
from spark_cf.training.fit import fit_model

logger = logging.getLogger("spark_cf")

_RANDOM_TRIAL_COUNT = 5  # before the TPE sampler starts to model the results
_SEED_MODULUS = 2**32  # Optuna's seeds are unsigned 32-bit integers
_SEARCH_FACTOR = 2  # a setting ranges from its default divided by this to its default times this
_FALLBACK_RANK = 16
_MAX_RANK = 256
_MIN_MISSING_WEIGHT = 0.05
_MAX_MISSING_WEIGHT = 0.8


def import_optuna() -> ModuleType:
    """Return Optuna, or raise MissingExtraError with the command that installs it."""
    return import_extra("optuna", extra="tune", purpose="tune")


def tune_settings(
    algorithm: Algorithm,
    train: DataFrame,
    validation: DataFrame,
    fixed_values: dict[str, Any],
    metric: str,
    trial_count: int,
    options: EvaluationOptions,
) -> list[dict[str, Any]]:
    """Search the settings of `algorithm` that are not in `fixed_values`, to optimise `metric`.

    Returns a record for each trial, best first. Trial 0 has the defaults, so the best trial is
    never worse than those on `validation`.
    """
    optuna = import_optuna()
    validate_metric_names([metric])
    base_settings = algorithm.settings_class.from_dict(fixed_values)
    validation_rows = to_row_source(validation.localCheckpoint(), "The validation data")
    with operation_scope():
        training_data, _ = prepare_dataframe(algorithm, train, fixed_values)
        context = TrainingContext(training_data, algorithm.name, base_settings)

    def run_trial(trial_values: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        """Return the value of `metric`, and the hyperparameters that the fit selected."""
        nonlocal context
        settings = algorithm.settings_class.from_dict(fixed_values | trial_values)
        with operation_scope():
            context = context.with_settings(settings)
            model = fit_model(training_data, algorithm, settings, context)
            result = evaluate_adapter(adapt_model(model), validation_rows, options, [metric])
        if metric not in result.metrics:
            raise InputError(f"The validation split has no relevant row to compute {metric} on.")
        return result.metrics[metric], model.selected_settings

    score, default_values = run_trial({})
    records = [{"trial": 0, metric: score, "settings": {}}]
    search_space = {
        name: distribution
        for name, distribution in _build_search_space(default_values, metric).items()
        if name not in fixed_values
    }
    if not search_space:
        return records

    is_minimised = metric in RATING_METRICS
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        seed=base_settings.seed % _SEED_MODULUS, n_startup_trials=_RANDOM_TRIAL_COUNT
    )
    study = optuna.create_study(
        direction="minimize" if is_minimised else "maximize", sampler=sampler
    )
    for trial_index in range(1, trial_count):
        trial = study.ask(search_space)
        values = {name: _round_setting(value) for name, value in trial.params.items()}
        score, _ = run_trial(values)
        study.tell(trial, score)
        logger.info(
            "Trial %d of %d: %s %.4f with %s", trial_index + 1, trial_count, metric, score, values
        )
        records.append({"trial": trial_index, metric: score, "settings": values})
    return sorted(records, key=lambda record: record[metric], reverse=not is_minimised)


def _round_setting(value: Any) -> Any:
    """Round a float to three significant digits, so that the written configuration is readable."""
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _build_search_space(default_values: dict[str, Any], metric: str) -> dict[str, Any]:
    """Return distributions around `default_values`, for the settings that affect `metric`."""
    distributions = import_optuna().distributions
    rank = default_values.get("rank", _FALLBACK_RANK)
    ranks = {max(1, rank // _SEARCH_FACTOR), rank, min(_MAX_RANK, rank * _SEARCH_FACTOR)}
    search_space = {"rank": distributions.CategoricalDistribution(sorted(ranks))}
    scaled_names = ["regParam", "rowPenalty", "implicitWeight"]
    if metric not in RATING_METRICS:
        search_space["missingWeight"] = distributions.FloatDistribution(
            _MIN_MISSING_WEIGHT, _MAX_MISSING_WEIGHT, log=True
        )
        scaled_names += ["exposureRegParam", "likingWeight"]
        if default_values.get("ranking") != "blend":
            scaled_names.append("popularityWeight")
    for name in scaled_names:
        if value := default_values.get(name):
            search_space[name] = distributions.FloatDistribution(
                value / _SEARCH_FACTOR, value * _SEARCH_FACTOR, log=True
            )
    return search_space
