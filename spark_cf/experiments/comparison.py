"""Compares the algorithms and the baselines on the same splits."""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import DataFrame

from spark_cf.algorithms.context import TrainingData
from spark_cf.algorithms.registry import ALGORITHMS, Algorithm
from spark_cf.data.splits import Split
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.evaluation.adapters import ModelAdapter, adapt_model, fit_item_to_item
from spark_cf.evaluation.aggregation import COLD_USERS, KNOWN_USERS, Metrics
from spark_cf.evaluation.baselines import BASELINES, TRENDING
from spark_cf.evaluation.measurement import EvaluationOptions, EvaluationResult, evaluate_adapter
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.ml.als_adapter import fit_als_baseline
from spark_cf.ml.model import CFModel
from spark_cf.model.state import Model
from spark_cf.ranking.metrics import RATING_METRICS
from spark_cf.settings import Settings
from spark_cf.spark.dataframes import to_row_source
from spark_cf.spark.operation import operation_scope
from spark_cf.spark.sessions import get_backend
from spark_cf.training.fit import fit_model, prepare_training_data

logger = logging.getLogger("spark_cf")

_ITEM_TO_ITEM = "item-to-item"
_MLLIB_EXPLICIT = "mllib-explicit"
_MLLIB_IMPLICIT = "mllib-implicit"
# For item-to-item, the algorithm of its fallback model.
_NATIVE_ALGORITHMS = ALGORITHMS | BASELINES | {TRENDING.name: TRENDING, _ITEM_TO_ITEM: TRENDING}
MODEL_NAMES = (*_NATIVE_ALGORITHMS, _MLLIB_EXPLICIT, _MLLIB_IMPLICIT)

_COUNT_METRICS = ("users", "coldUsers", "unservedUsers", "pairs", "coldPairs")
_SIGNIFICANT_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class ModelResult:
    """One model's results in a comparison.

    Attributes:
        name: One of `MODEL_NAMES`.
        model: The model of the first split that it was fitted on.
        adapter: That model's adapter.
        metrics: Means over the splits, except that counts are sums.
        group_metrics: The same, for known users and for cold users.
        split_metrics: The metrics of each split. Empty for one on which the model was skipped.
        ndcg_difference_errors: For each model's name, the standard error of the difference in
            NDCG from that model, paired by user.
    """

    name: str
    model: CFModel
    adapter: ModelAdapter
    metrics: Metrics
    group_metrics: dict[str, Metrics]
    split_metrics: list[Metrics]
    ndcg_difference_errors: dict[str, float]


class _FittedModel(NamedTuple):
    name: str
    model: Model
    adapter: ModelAdapter
    fit_seconds: float


@dataclass
class _ResultAccumulator:
    """Collects one model's results, split by split."""

    name: str
    model: CFModel
    adapter: ModelAdapter
    split_results: list[EvaluationResult]
    difference_errors: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def build_result(self) -> ModelResult:
        split_metrics = [result.metrics for result in self.split_results]
        group_metrics = {}
        for group in (KNOWN_USERS, COLD_USERS):
            group_splits = [result.group_metrics.get(group, {}) for result in self.split_results]
            if any(group_splits):
                group_metrics[group] = _combine_splits(group_splits)
        return ModelResult(
            name=self.name,
            model=self.model,
            adapter=self.adapter,
            metrics=_combine_splits(split_metrics),
            group_metrics=group_metrics,
            split_metrics=split_metrics,
            ndcg_difference_errors={
                name: _combine_standard_errors(errors)
                for name, errors in self.difference_errors.items()
            },
        )


def prepare_dataframe(
    algorithm: Algorithm, train: DataFrame, setting_values: dict[str, Any]
) -> tuple[TrainingData, Settings]:
    """Ingest `train` for `algorithm`, ignoring the `setting_values` that it does not have."""
    fields = algorithm.settings_class.model_fields
    settings = algorithm.settings_class.from_dict(
        {name: value for name, value in setting_values.items() if name in fields}
    )
    backend = get_backend(train.sparkSession)
    rows = to_row_source(train, "The ratings")
    return prepare_training_data(backend, rows, algorithm, settings), settings


def fit_algorithm(
    algorithm: Algorithm, train: DataFrame, setting_values: dict[str, Any]
) -> CFModel:
    """Fit `algorithm` on `train`, ignoring the `setting_values` that it does not have."""
    with operation_scope():
        training_data, settings = prepare_dataframe(algorithm, train, setting_values)
        return CFModel(fit_model(training_data, algorithm, settings))


def compare_models(
    splits: list[Split],
    model_names: list[str] | None = None,
    setting_values: dict[str, Any] | None = None,
    options: EvaluationOptions | None = None,
) -> list[ModelResult]:
    """Fit and evaluate `model_names` (by default, all) on each of `splits`; best NDCG first.

    A model that does not apply to the data or to `options` is skipped.
    """
    setting_values = setting_values or {}
    options = options or EvaluationOptions()
    model_names = list(dict.fromkeys(model_names or MODEL_NAMES))
    _validate_names(model_names, setting_values)

    accumulators: dict[str, _ResultAccumulator] = {}
    for split_index, (train, test) in enumerate(splits):
        train = train.localCheckpoint()
        test_rows = to_row_source(test.localCheckpoint(), "The test data")
        user_ndcg = {}
        with operation_scope():
            fitted_models = _fit_models(train, model_names, setting_values, options)
            for name, model, adapter, fit_seconds in fitted_models:
                logger.info("Split %d of %d: trained %s", split_index + 1, len(splits), name)
                if name not in accumulators:
                    empty_results = [EvaluationResult({})] * len(splits)
                    accumulators[name] = _ResultAccumulator(
                        name, CFModel(model), adapter, empty_results
                    )
                result = evaluate_adapter(adapter, test_rows, options)
                accumulators[name].split_results[split_index] = EvaluationResult(
                    result.metrics | {"seconds": fit_seconds}, result.group_metrics
                )
                if result.partition_metrics:
                    ndcg = result.partition_metrics.map(
                        lambda metrics: metrics.users["ndcg"].astype(np.float32)
                    )
                    user_ndcg[name] = np.concatenate(ndcg.collect())
        # Every model is evaluated on the same users in the same order, so the arrays are paired.
        for name, other_name in product(user_ndcg, repeat=2):
            error = _compute_paired_standard_error(user_ndcg[name], user_ndcg[other_name])
            accumulators[name].difference_errors[other_name].append(error)
    if not accumulators:
        raise InputError(f"None of the models {', '.join(model_names)} applies to this input.")
    results = [accumulator.build_result() for accumulator in accumulators.values()]
    return sorted(results, key=lambda result: -result.metrics.get("ndcg", 0))


def _validate_names(model_names: list[str], setting_values: dict[str, Any]) -> None:
    setting_names = {
        name
        for algorithm in _NATIVE_ALGORITHMS.values()
        for name in algorithm.settings_class.model_fields
    }
    for name in setting_values:
        if name not in setting_names:
            raise create_unknown_name_error("setting", name, setting_names)
    for name in model_names:
        if name not in MODEL_NAMES:
            raise create_unknown_name_error("model", name, MODEL_NAMES)


def _fit_models(
    train: DataFrame,
    model_names: list[str],
    setting_values: dict[str, Any],
    options: EvaluationOptions,
) -> Iterator[_FittedModel]:
    # This also warms up the session, so that the first model's time does not include that.
    training_data, settings = prepare_dataframe(BASELINES["popularity"], train, setting_values)
    for name in model_names:
        start_time = time.perf_counter()
        if skip_reason := _find_skip_reason(name, training_data.event_log.statistics, options):
            logger.info("Skipping %s: %s.", name, skip_reason)
        elif name in _NATIVE_ALGORITHMS:
            model = fit_algorithm(_NATIVE_ALGORITHMS[name], train, setting_values).state
            adapter = fit_item_to_item(model) if name == _ITEM_TO_ITEM else adapt_model(model)
            yield _FittedModel(name, model, adapter, time.perf_counter() - start_time)
        else:
            model, fit_seconds = fit_als_baseline(train, training_data, name == _MLLIB_IMPLICIT)
            model = replace(model, settings=settings)  # the same seen filter as the other models
            yield _FittedModel(name, model, adapt_model(model), fit_seconds)


def _find_skip_reason(
    name: str, statistics: InteractionStatistics, options: EvaluationOptions
) -> str | None:
    algorithm = _NATIVE_ALGORITHMS.get(name)
    needs_ratings = algorithm.predicts_ratings if algorithm else name == _MLLIB_EXPLICIT
    if needs_ratings and not statistics.rated_count:
        return "the data has no ratings"
    if name == TRENDING.name and not statistics.max_time > statistics.min_time:
        return "the data has no distinct timestamps"
    if name == _ITEM_TO_ITEM and options.protocol == "test":
        return "protocol='test' needs a model that scores pairs"
    return None


def _compute_paired_standard_error(values: np.ndarray, other_values: np.ndarray) -> float:
    differences = values - other_values
    return float(differences.std(dtype=float)) / max(1, len(differences) - 1) ** 0.5


def _combine_standard_errors(standard_errors: list[float]) -> float:
    """Return the standard error of the mean of independent estimates."""
    return math.hypot(*standard_errors) / len(standard_errors)


def _combine_splits(split_metrics: list[Metrics]) -> Metrics:
    def combine_metric(name: str) -> Any:
        values = [metrics[name] for metrics in split_metrics if name in metrics]
        if name.endswith("StdError"):
            return _combine_standard_errors(values)
        return sum(values) if name in _COUNT_METRICS else fmean(values)

    return {name: combine_metric(name) for metrics in split_metrics for name in metrics}


def format_verdict(results: list[ModelResult]) -> str:
    """Return sentences that compare the best algorithm with the best baseline, by NDCG and RMSE."""
    sentences = []
    for metric, purpose in {"ndcg": "top-N lists", "rmse": "predicted ratings"}.items():
        ranked_results = _sort_by_metric(results, metric)
        best = next((result for result in ranked_results if result.name in ALGORITHMS), None)
        baseline = next(
            (result for result in ranked_results if result.name not in ALGORITHMS), None
        )
        if best is None:
            continue
        sentences.append(
            f"For {purpose}, the best of spark-cf's models is {best.name}: {metric.upper()} "
            f"{best.metrics[metric]:.4f} ± {best.metrics[f'{metric}StdError']:.4f}."
        )
        if baseline and metric == "ndcg":
            sentences.append(_format_ndcg_difference(best, baseline))
        elif baseline:
            sentences.append(
                f"The best of the others, {baseline.name}, has {baseline.metrics[metric]:.4f}."
            )
    return " ".join(sentences)


def _sort_by_metric(results: list[ModelResult], metric: str) -> list[ModelResult]:
    """Return the `results` that have `metric`, best first."""
    return sorted(
        (result for result in results if metric in result.metrics),
        key=lambda result: result.metrics[metric],
        reverse=metric not in RATING_METRICS,
    )


def _format_ndcg_difference(result: ModelResult, baseline: ModelResult) -> str:
    difference = result.metrics["ndcg"] - baseline.metrics["ndcg"]
    standard_error = result.ndcg_difference_errors[baseline.name]
    relation = "ahead of" if difference >= 0 else "behind"
    is_significant = abs(difference) > _SIGNIFICANT_STANDARD_ERRORS * standard_error
    caveat = "" if is_significant else ", which may be chance"
    return (
        f"It is {relation} the best of the others, {baseline.name}, "
        f"by {abs(difference):.4f} ± {standard_error:.4f}{caveat}."
    )
