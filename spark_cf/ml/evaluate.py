"""The public `evaluate`, for a CFModel, an MLlib ALSModel or a table of lists."""

from __future__ import annotations

import logging
from typing import Any

from pyspark.ml.recommendation import ALSModel

from spark_cf.errors import InputError
from spark_cf.evaluation.adapters import adapt_model
from spark_cf.evaluation.aggregation import Metrics
from spark_cf.evaluation.measurement import (
    EvaluationOptions,
    EvaluationProtocol,
    EvaluationResult,
    evaluate_adapter,
    validate_metric_names,
)
from spark_cf.ml.external_models import adapt_als_model, adapt_lists
from spark_cf.ml.model import CFModel
from spark_cf.ranking.metrics import METRICS
from spark_cf.ranking.request import validate_list_length
from spark_cf.ranking.seen_filter import ExcludeSeen
from spark_cf.spark.dataframes import to_row_source
from spark_cf.spark.operation import operation_scope

logger = logging.getLogger("spark_cf")

_DEFAULT_DETAILED_METRICS = ["ndcg", "rmse"]


def evaluate(
    model: Any,
    test: Any,
    top: int = 10,
    *,
    metrics: list[str] | str | None = None,
    protocol: EvaluationProtocol = "catalogue",
    relevant_from: float | None = None,
    excludeSeen: ExcludeSeen = None,
    train: Any = None,
    eventWeights: dict[str, float] | None = None,
    eventCol: str = "event",
) -> Metrics:
    """Compute the ranking and rating metrics of a recommender on test data.

    Every table may be a Spark DataFrame, a pandas DataFrame or an Arrow table.

    Args:
        model: A CFModel, an MLlib ALSModel, or a table of lists.
        test: The test rows: a user, an item and optionally a rating.
        top: The length of each list.
        metrics: One or more of rmse, mae, precision, recall, f1, map and ndcg. By default, all
            that `model` and `test` allow.
        protocol: "catalogue" ranks every item, and "test" only each user's test items.
        relevant_from: The lowest relevant test rating. By default, the mean training rating, or
            the mean test rating if the training data is unknown. A row with no rating is relevant.
        excludeSeen: The training items to exclude from lists, as in `recommendForAllUsers`.
            Excluded items are not relevant either.
        train: The training rows of an ALSModel or of a table of lists, which do not store them.
        eventWeights: The weight of each event type, for an ALSModel or a table of lists.
        eventCol: The column of event types that `eventWeights` applies to.

    Returns:
        A dict of metrics and counts by name; docs/reference.md lists the keys. The requested
        metrics, or by default ndcg and rmse, also have a standard error. If the training data is
        known, ranking metrics among those are also reported for known and for cold users.

    Raises:
        InputError: If a table is empty or invalid, a metric or protocol is unknown or does not
            apply to `model`, `train` or `eventWeights` is passed with a CFModel, or `excludeSeen`
            is set and the training data is unknown.
    """
    metric_names = [metrics] if isinstance(metrics, str) else list(metrics or ())
    validate_metric_names(metric_names)
    if isinstance(model, CFModel):
        if train is not None:
            raise InputError("A CFModel stores its own training data. Omit `train`.")
        if eventWeights:
            raise InputError("A CFModel stores its own eventWeights. Omit `eventWeights`.")
    elif train is None:
        if excludeSeen:
            raise InputError("excludeSeen needs the training data. Pass it as `train`.")
        if excludeSeen is None:
            logger.warning(
                "Without `train` (--trained-on), users' training items are not excluded."
            )
        excludeSeen = False
    options = EvaluationOptions(validate_list_length(top), protocol, relevant_from, excludeSeen)
    event_settings = {"eventCol": eventCol, "eventWeights": eventWeights} if eventWeights else {}

    with operation_scope():
        if isinstance(model, CFModel):
            adapter = adapt_model(model.state)
        elif isinstance(model, ALSModel):
            adapter = adapt_als_model(model, test, train, event_settings)
        else:
            adapter = adapt_lists(model, test, train, event_settings)
        test_rows = to_row_source(test, "The test data")
        result = evaluate_adapter(adapter, test_rows, options, metric_names)
    return _flatten_result(result, metric_names)


def _flatten_result(result: EvaluationResult, metric_names: list[str]) -> Metrics:
    """Return the requested metrics, with a key such as `ndcgKnown` for each group of users."""
    detailed_names = metric_names or _DEFAULT_DETAILED_METRICS
    omitted_keys = set()
    for name in set(METRICS).difference(detailed_names):
        omitted_keys |= {f"{name}StdError", f"{name}Warm"}
        if metric_names:
            omitted_keys.add(name)
    metrics = {key: value for key, value in result.metrics.items() if key not in omitted_keys}
    for group, group_metrics in result.group_metrics.items():
        for name in (*detailed_names, "coverage", "topShare"):
            if name in group_metrics:
                metrics[name + group.title()] = group_metrics[name]
    return metrics
