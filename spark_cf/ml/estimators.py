"""The pyspark.ml estimators, one for each algorithm."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pyspark.ml import Estimator
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from spark_cf.algorithms.registry import ALGORITHMS, Algorithm
from spark_cf.errors import InputError
from spark_cf.ml.model import CFModel
from spark_cf.ml.params import DeclaredParams
from spark_cf.model.state import Model
from spark_cf.settings import Settings
from spark_cf.spark.dataframes import to_row_source
from spark_cf.spark.operation import operation_scope
from spark_cf.spark.recovery import retry_on_block_loss
from spark_cf.spark.sessions import get_backend, get_or_create_session
from spark_cf.training.fit import fit_model, prepare_training_data

# These affect how MLlib's ALS executes, but not the model that it fits.
_IGNORED_MLLIB_PARAMS = (
    "numUserBlocks",
    "numItemBlocks",
    "blockSize",
    "checkpointInterval",
    "intermediateStorageLevel",
    "finalStorageLevel",
)
# Each with the advice for its error message.
_UNSUPPORTED_MLLIB_PARAMS = {
    "implicitPrefs": "Use GALS, and pass counts as weightCol.",
    "alpha": "Confidence comes from weightCol and `confidence`; missingWeight sets the balance.",
    "nonnegative": "Factors may be negative; predictions are clipped to the ratings' range.",
}


class CFEstimator(Estimator[CFModel], DeclaredParams, DefaultParamsReadable, DefaultParamsWritable):
    """The base class of the estimators. Its Params are the settings of `algorithm`."""

    algorithm: ClassVar[Algorithm]

    def __init__(self, **settings: Any) -> None:
        settings_class = self.algorithm.settings_class
        DeclaredParams.__init__(self, settings_class, settings_class.model_fields)
        self.setParams(**settings)

    def setParams(self, **values: Any) -> Self:
        """Set Params by name.

        Args:
            **values: The new value of each Param. MLlib's execution settings, such as
                `numUserBlocks`, are ignored. For GALS, `implicitPrefs=True` makes `ratingCol` the
                default `weightCol`.

        Returns:
            This estimator.

        Raises:
            InputError: A name is unknown, a value is invalid, or an MLlib setting has no
                equivalent.
        """
        if not self.algorithm.predicts_ratings and values.pop("implicitPrefs", False):
            values.setdefault("weightCol", values.get("ratingCol", self.getOrDefault("ratingCol")))
        for name, advice in _UNSUPPORTED_MLLIB_PARAMS.items():
            if values.pop(name, False):
                raise InputError(f"{type(self).__name__} does not take MLlib's {name}. {advice}")
        for name in _IGNORED_MLLIB_PARAMS:
            values.pop(name, None)
        return super().setParams(**values)

    @property
    def settings(self) -> Settings:
        """The current Params as a validated settings object."""
        return self.algorithm.settings_class.from_dict(self.get_explicit_values())

    def _fit(self, dataset: Any) -> CFModel:
        settings = self.settings
        rows = to_row_source(dataset, "The ratings")
        spark = dataset.sparkSession if isinstance(dataset, DataFrame) else get_or_create_session()
        backend = get_backend(spark)

        @operation_scope()
        def attempt_fit() -> Model:
            training_data = prepare_training_data(backend, rows, self.algorithm, settings)
            return fit_model(training_data, self.algorithm, settings)

        return CFModel(retry_on_block_loss(attempt_fit))._resetUid(self.uid)


class EIFCF(CFEstimator):
    """GALS on the interactions, then SGD or Gibbs sampling on their ratings. Ranks by both.

    `fit(dataset)` takes a Spark or pandas DataFrame or an Arrow table, and returns a `CFModel`.

    Args:
        **settings: Such as `userCol`, `ratingCol`, `rank`, `exposureRank` and `solver`.
            docs/reference.md and `explainParams()` list them all.

    Raises:
        InputError: A setting is unknown or invalid, or `fit` cannot use its dataset.
    """

    algorithm = ALGORITHMS["eifcf"]


class GALS(CFEstimator):
    """Weighted alternating least squares on implicit feedback. Ranks, but predicts no ratings.

    `fit(dataset)` takes a Spark or pandas DataFrame or an Arrow table, and returns a `CFModel`.

    Args:
        **settings: Such as `userCol`, `weightCol`, `rank` and `missingWeight`.
            docs/reference.md and `explainParams()` list them all.

    Raises:
        InputError: A setting is unknown or invalid, or `fit` cannot use its dataset.
    """

    algorithm = ALGORITHMS["gals"]


class CluMA(CFEstimator):
    """CF-cluMA: co-clusters the matrix, factorises its dense blocks, and refines on the ratings.

    `fit(dataset)` takes a Spark or pandas DataFrame or an Arrow table, and returns a `CFModel`.

    Args:
        **settings: Such as `userCol`, `ratingCol`, `rank` and `numClusters`.
            docs/reference.md and `explainParams()` list them all.

    Raises:
        InputError: A setting is unknown or invalid, or `fit` cannot use its dataset.
    """

    algorithm = ALGORITHMS["cluma"]


class IncPlusPlus(CFEstimator):
    """Inc++: biased matrix factorisation for frequent updates, with periodic automatic refreshes.

    `fit(dataset)` takes a Spark or pandas DataFrame or an Arrow table, and returns a `CFModel`.

    Args:
        **settings: Such as `userCol`, `ratingCol`, `rank` and `refreshShare`.
            docs/reference.md and `explainParams()` list them all.

    Raises:
        InputError: A setting is unknown or invalid, or `fit` cannot use its dataset.
    """

    algorithm = ALGORITHMS["incpp"]


ESTIMATORS = {
    estimator_class.algorithm.name: estimator_class
    for estimator_class in (EIFCF, GALS, CluMA, IncPlusPlus)
}

# A saved pipeline records each stage's module, so that must be a public one.
for _estimator_class in ESTIMATORS.values():
    _estimator_class.__module__ = "spark_cf"
