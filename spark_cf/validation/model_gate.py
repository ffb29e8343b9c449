"""The quality gate: compares a candidate model with the serving model on held-out interactions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.events.event_log import EventLog, repartition_by_user, wrap_as_chunks
from spark_cf.events.holdout import Holdout
from spark_cf.model.state import Model
from spark_cf.ranking.list_evaluation import (
    compute_ranked_lists,
    evaluate_lists,
    select_relevant_pairs,
)
from spark_cf.ranking.metrics import compute_rmse, sum_squared_errors_by_user
from spark_cf.ranking.prediction import Predictor, predict_entries
from spark_cf.validation.result import CheckResult, FailureCode
from spark_cf.validation.thresholds import THRESHOLDS

_MAX_SAMPLED_INTERACTIONS = 1_000_000
_HOLDOUT_FRACTION = 0.2
_EPSILON = 1e-12  # the smallest divisor for a relative change


@dataclass(frozen=True)
class _UserMetric:
    """One metric of one model, as a sum and a count for each evaluated user, in key order.

    For `rmse` they are the squared errors and their number; for `ndcg`, the user's NDCG and 1.
    """

    name: str
    sums: np.ndarray
    counts: np.ndarray

    @property
    def user_count(self) -> int:
        return len(self.sums)

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / self.counts.sum())

    def compute_value(self) -> float:
        if self.name == "rmse":
            return float(compute_rmse(self.sums.sum(), self.counts.sum()))
        return self.mean


def split_holdout(event_log: EventLog, seed: int) -> tuple[EventLog, Partitioned[CooMatrix]]:
    """Return `event_log` without 20% of each sampled mature user's interactions, and those 20%.

    With timestamps they are each user's latest. The split ignores which batches are recent, so
    its size does not depend on how much data has arrived since the last fit.
    """
    statistics = event_log.statistics
    holdout = Holdout(
        user_fraction=_MAX_SAMPLED_INTERACTIONS / statistics.size.ratings,
        seed=seed + 1,  # independent of the validation set of hyperparameter selection
        holdout_fraction=_HOLDOUT_FRACTION,
        by_time=statistics.max_time > statistics.min_time,
        min_interactions=THRESHOLDS.min_mature_user_interactions,
    )
    test_pairs = event_log.interactions.map(
        lambda pairs: pairs.filter(holdout.compute_mask(pairs)).drop_empty_labels()
    ).persist()
    return event_log.delete_events(CooMatrix.isin, test_pairs).event_log, test_pairs


def check_candidate(
    serving: Model, candidate: Model, test_pairs: Partitioned[CooMatrix], tolerance: float
) -> CheckResult:
    """Pass only if `test_pairs` show that `candidate` is no worse than `serving`.

    The check fails if RMSE or NDCG regresses significantly by more than the fraction `tolerance`,
    and also if there is too little data to tell. The result's details have both models' metrics.
    """
    min_relevant_rating = serving.parameters.scale.mean
    serving_metrics = _evaluate_model(serving, test_pairs, min_relevant_rating)
    candidate_metrics = _evaluate_model(candidate, test_pairs, min_relevant_rating)
    names = [name for name in serving_metrics if name in candidate_metrics]
    results = {
        name: _check_metric(serving_metrics[name], candidate_metrics[name], tolerance)
        for name in names
    }
    regressed_names = [
        name for name in names if results[name].code is FailureCode.METRIC_REGRESSION
    ]
    details = {
        "ratings": sum(test_pairs.map(len).collect()),
        "tolerance": tolerance,
        "users": max((serving_metrics[name].user_count for name in names), default=0),
        "serving": {name: serving_metrics[name].compute_value() for name in names},
        "candidate": {name: candidate_metrics[name].compute_value() for name in names},
        "worse": regressed_names,
    }
    if regressed_names:
        reason = f"The new model is worse than the serving one by {' and '.join(regressed_names)}."
        return CheckResult(FailureCode.METRIC_REGRESSION, reason, details)
    causes = [result.reason for result in results.values() if not result.passed]
    if not names:
        causes.append("no test pair has a rating or is relevant")
    if causes:
        reason = f"The gate cannot evaluate the new model: {causes[0]}."
        return CheckResult(FailureCode.INCONCLUSIVE, reason, details)
    return CheckResult(details=details)


def _check_metric(serving: _UserMetric, candidate: _UserMetric, tolerance: float) -> CheckResult:
    """Compare one metric. The reason of an inconclusive result is a clause, not a sentence."""
    name = serving.name
    user_count = serving.user_count
    if user_count < THRESHOLDS.min_evaluated_users:
        return CheckResult(
            FailureCode.INCONCLUSIVE,
            f"only {user_count} users have test pairs for {name}, and "
            f"{THRESHOLDS.min_evaluated_users} are required",
        )
    regression, standard_error = _estimate_regression(serving, candidate)
    if regression > tolerance + THRESHOLDS.gate_standard_errors * standard_error:
        return CheckResult(FailureCode.METRIC_REGRESSION)
    if name == "ndcg" and not (serving.mean or candidate.mean):
        return CheckResult(FailureCode.INCONCLUSIVE, "both models have an ndcg of 0")
    upper_bound = regression + THRESHOLDS.undetected_regression_standard_errors * standard_error
    max_regression = max(THRESHOLDS.max_undetected_regression, tolerance)
    if upper_bound > max_regression:
        return CheckResult(
            FailureCode.INCONCLUSIVE,
            f"{user_count} users are too few to rule out a {max_regression:.0%} {name} regression",
        )
    return CheckResult()


def _estimate_regression(serving: _UserMetric, candidate: _UserMetric) -> tuple[float, float]:
    """Return the relative regression of `candidate` (positive is worse), and its standard error.

    The error is paired by user. RMSE is the square root of the mean, so the delta method halves it.
    """
    is_rmse = serving.name == "rmse"
    exponent = 0.5 if is_rmse else 1
    serving_mean = max(serving.mean, _EPSILON)
    residuals = candidate.sums - serving.sums - (candidate.mean - serving.mean) * serving.counts
    standard_error = exponent * np.sqrt(residuals @ residuals) / serving.counts.sum() / serving_mean
    if not (serving.mean or candidate.mean):
        return 0.0, standard_error
    relative_change = (candidate.mean / serving_mean) ** exponent - 1
    return (relative_change if is_rmse else -relative_change), standard_error


def _evaluate_model(
    model: Model, test_pairs: Partitioned[CooMatrix], min_relevant_rating: float
) -> dict[str, _UserMetric]:
    """Return `rmse` and `ndcg`, as far as `model` and `test_pairs` allow them."""
    pairs = repartition_by_user(model.plan.users, wrap_as_chunks(test_pairs)).persist()
    metrics = {}
    if model.predicts_ratings:
        predictions = predict_entries(model, Predictor.from_model(model), pairs)
        user_errors = np.concatenate(predictions.map(_sum_user_errors).collect())
        if len(user_errors):
            metrics["rmse"] = _UserMetric("rmse", user_errors[:, 0], user_errors[:, 1])
    if relevant_pairs := select_relevant_pairs(pairs, min_relevant_rating):
        k = THRESHOLDS.list_length
        lists = compute_ranked_lists(model, relevant_pairs, k, seen_filter=True)
        list_metrics = evaluate_lists(lists, relevant_pairs, k)
        ndcg = np.concatenate(list_metrics.map(lambda result: result.users["ndcg"]).collect())
        metrics["ndcg"] = _UserMetric("ndcg", ndcg, np.ones(len(ndcg)))
    return metrics


def _sum_user_errors(predictions: CooMatrix) -> np.ndarray:
    """Return a row of (squared error sum, count) for each user who has a rating."""
    errors = predictions.values["prediction"] - predictions.values["rating"]
    user_count = len(predictions.row_labels["key"])
    sums, counts = sum_squared_errors_by_user(predictions.row_indices, errors, user_count)
    return np.column_stack([sums, counts])[counts > 0]
