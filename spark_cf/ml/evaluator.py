"""Ranking metrics for CrossValidator and TrainValidationSplit."""

from typing import Any, Literal

from pydantic import Field
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from spark_cf.errors import InputError
from spark_cf.limits import MAX_LIST_LENGTH
from spark_cf.ml.evaluate import evaluate
from spark_cf.ml.params import DeclaredParams
from spark_cf.ml.prediction_lineage import PREDICTION_LINEAGE
from spark_cf.settings import ValidatedSettings


class _EvaluatorSettings(ValidatedSettings):
    metricName: Literal["ndcg", "map", "precision", "recall", "f1"] = Field(
        "ndcg", description="ndcg, map, precision, recall or f1."
    )
    k: int = Field(10, description="The length of each list.", ge=1, le=MAX_LIST_LENGTH)
    relevantFrom: float | None = Field(
        None, description="The lowest relevant rating; the mean training rating if None."
    )
    excludeSeen: bool | None = Field(
        None, description="Whether to exclude a user's training items; the model's default if None."
    )


class TopNEvaluator(Evaluator, DeclaredParams, DefaultParamsReadable, DefaultParamsWritable):
    """A pyspark.ml evaluator of the lists that a model ranks from the whole catalogue.

    Its `evaluate` takes the DataFrame that the model's `transform` returned, as CrossValidator and
    TrainValidationSplit pass it, and returns the metric that `spark_cf.evaluate` would.

    Args:
        metricName: "ndcg" (the default), "map", "precision", "recall" or "f1".
        k: The length of each list, 10 by default.
        relevantFrom: The lowest relevant rating. By default, the mean training rating.
        excludeSeen: Whether to exclude a user's training items. By default, as the model does.

    Raises:
        InputError: If a setting is unknown or invalid; and from `evaluate`, if the DataFrame did
            not come from `transform` or has no relevant row.
    """

    __module__ = "spark_cf"  # saved metadata records this, so it must be the public path

    def __init__(self, **settings: Any) -> None:
        DeclaredParams.__init__(self, _EvaluatorSettings, _EvaluatorSettings.model_fields)
        self.setParams(**settings)

    def _evaluate(self, dataset: DataFrame) -> float:
        if not isinstance(dataset, DataFrame) or dataset not in PREDICTION_LINEAGE:
            raise InputError(
                "TopNEvaluator needs the unmodified DataFrame that a spark-cf model's transform "
                "returned, so the model must be a pipeline's last stage. Otherwise use evaluate."
            )
        model, test = PREDICTION_LINEAGE[dataset]
        metric_name = self.getMetricName()
        metrics = evaluate(
            model,
            test,
            self.getK(),
            metrics=[metric_name],
            relevant_from=self.getRelevantFrom(),
            excludeSeen=self.getExcludeSeen(),
        )
        if metric_name not in metrics:
            raise InputError(
                f"The validation data has no relevant row to compute {metric_name} on."
            )
        return metrics[metric_name]
