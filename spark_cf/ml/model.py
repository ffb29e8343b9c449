"""`CFModel`, the fitted model that every estimator returns, with its pyspark.ml persistence."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyspark import ml
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from spark_cf.cold_start.regression import attach_catalogue
from spark_cf.errors import InputError
from spark_cf.evaluation.plots import plot_clusters
from spark_cf.ml import views
from spark_cf.ml.params import DeclaredParams
from spark_cf.ml.prediction_lineage import PREDICTION_LINEAGE
from spark_cf.ml.recommendations import Ids, RecommendationMethods, Table, to_id_source
from spark_cf.ml.transform import DataFramePredictor
from spark_cf.model.state import Model
from spark_cf.operations.predict import append_prediction_column
from spark_cf.ranking.explanation import explain_rows
from spark_cf.ranking.inference_items import add_catalogue_items
from spark_cf.serving.recommender import Recommender
from spark_cf.spark.backend import SparkBackend
from spark_cf.spark.dataframes import (
    DataFrameOrTable,
    quote_column,
    tables_to_dataframe,
    to_dataframe_or_table,
    to_row_source,
    to_spark_dataframe,
)
from spark_cf.spark.operation import operation_scope
from spark_cf.spark.sessions import get_backend, get_or_create_session
from spark_cf.store.persistence import VersionRef, load_version, save_version
from spark_cf.training.update import (
    BatchOptions,
    apply_batch,
    delete_ratings,
    delete_users,
    readmit_users,
)

PathLike = str | os.PathLike[str]

# The settings that may change after training.
MODEL_PARAMS = (
    "userCol",
    "itemCol",
    "ratingCol",
    "timestampCol",
    "weightCol",
    "eventCol",
    "predictionCol",
    "coldStartStrategy",
    "handleInvalid",
    "counts",
    "ratingRange",
    "variety",
    "similarity",
)


class Summary(dict[str, Any]):
    """A dictionary whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The summary has no '{name}'. Its keys are {list(self)}.")
        return self[name]


class CFModel(ml.Model, RecommendationMethods, DeclaredParams, MLWritable, MLReadable["CFModel"]):
    """A fitted model, from an estimator's `fit`, `load_model` or `from_als`.

    `transform(pairs)` returns `pairs` with `predictionCol` added. It raises `InputError` if that
    column exists, or if an id column is missing or has an unsupported type.

    The learned state is immutable: `update`, `withItems` and the deletions return a new model.
    Every method raises `InputError` once the model's SparkSession has been stopped.
    """

    __module__ = "spark_cf"  # A saved pipeline records the module, so it must be a public one.

    def __init__(self, state: Model, version_ref: VersionRef | None = None) -> None:
        DeclaredParams.__init__(self, type(state.settings), MODEL_PARAMS)
        self._state = state
        self._version_ref = version_ref or VersionRef()
        # Holds at most one predictor. It is a list so that the results of `copy()` share it.
        self._predictor_cache: list[DataFramePredictor] = []
        values = state.settings.get_explicit_values()
        self.setParams(**{name: values[name] for name in MODEL_PARAMS if name in values})

    @property
    def _backend(self) -> SparkBackend:
        backend = self._state.plan.backend
        assert isinstance(backend, SparkBackend)
        return backend

    @property
    def state(self) -> Model:
        """For spark-cf's own use: the engine's model, with the current Params as its settings."""
        self._backend.require_active_session()
        settings = self._state.settings.with_values(**self.get_explicit_values())
        return replace(self._state, settings=settings)

    @property
    def spark(self) -> SparkSession:
        """The session in which the model was fitted or loaded."""
        return self._backend.spark

    @property
    def rank(self) -> int:
        """The length of the vectors in `userFactors` and `itemFactors`."""
        get_vectors = self._state.parameters.get_prediction_vectors
        partitions = self._state.tables.items.partitions
        ranks = partitions.map(lambda rows: get_vectors(rows, "item").vectors.shape[1])
        return max(ranks.collect())

    @property
    def predictsRatings(self) -> bool:
        """Whether predictions are on the scale of the ratings. False for GALS."""
        return self._state.predicts_ratings

    @property
    def summary(self) -> Summary:
        """The data's sizes, the `chosen` hyperparameters, the `lossHistory` and `lastUpdate`."""
        state = self._state
        sizes = {f"num{name.title()}": count for name, count in state.size.to_dict().items()}
        mean = {"mean": state.parameters.scale.mean} if self.predictsRatings else {}
        return Summary(algorithm=state.algorithm, **sizes, **mean, **state.summary)

    @property
    def userFactors(self) -> DataFrame:
        """The columns `id` and `features`, with a row for each user."""
        return views.create_factor_view(self.spark, self._state, "user")

    @property
    def itemFactors(self) -> DataFrame:
        """The columns `id` and `features`, with a row for each item."""
        return views.create_factor_view(self.spark, self._state, "item")

    @property
    def userBiases(self) -> DataFrame:
        """The columns `id` and `bias`, with a row for each user."""
        return views.create_bias_view(self.spark, self._state, "user")

    @property
    def itemBiases(self) -> DataFrame:
        """The columns `id` and `bias`, with a row for each item."""
        return views.create_bias_view(self.spark, self._state, "item")

    @property
    def userClusters(self) -> DataFrame:
        """Each user's `id` and `cluster`. Raises `InputError` unless the model is CluMA's."""
        return views.create_cluster_view(self.spark, self._state, "user")

    @property
    def itemClusters(self) -> DataFrame:
        """Each item's `id` and `cluster`. Raises `InputError` unless the model is CluMA's."""
        return views.create_cluster_view(self.spark, self._state, "item")

    @property
    def blocks(self) -> DataFrame:
        """Each block's size and density. Raises `InputError` unless the model is CluMA's."""
        return views.create_block_view(self.spark, self._state)

    @property
    def ratings(self) -> DataFrame:
        """The history, with a row for each pair: user, item, rating, timestamp and weight."""
        return views.create_interaction_view(self.spark, self._state)

    def plotClusters(self, path: PathLike) -> None:
        """Write a PNG of the rating matrix before and after reordering it by cluster.

        Args:
            path: The output file, on any file system that Spark can access.

        Raises:
            InputError: The model is not CluMA's.
        """
        image = io.BytesIO()
        plot_clusters(self.state).savefig(image, format="png")
        self._backend.locate(path).write_bytes(image.getvalue())

    def _transform(self, dataset: Table) -> DataFrame:
        pairs = to_dataframe_or_table(dataset, "The pairs")
        predictions = to_spark_dataframe(self.spark, self.append_predictions(pairs))
        PREDICTION_LINEAGE[predictions] = (self, dataset)
        return predictions

    def append_predictions(self, pairs: DataFrameOrTable) -> DataFrameOrTable:
        """For spark-cf's own use: `transform`, which keeps an Arrow table local if possible."""
        output_column = self.getPredictionCol()
        cold_is_nan = self.getColdStartStrategy() != "baseline"
        drops_cold_pairs = self.getColdStartStrategy() == "drop"
        source = to_row_source(pairs, "The pairs")
        if source.has_column(output_column):
            raise InputError(
                f"Column '{output_column}' already exists. Drop it, or set predictionCol."
            )
        id_columns = (
            source.resolve_column(self.getUserCol()),
            source.resolve_column(self.getItemCol()),
        )
        with operation_scope():
            if isinstance(pairs, pa.Table):
                table = append_prediction_column(self.state, pairs, id_columns)
                if table is not None:
                    return table
            predictions = self._get_predictor().append_predictions(
                to_spark_dataframe(self.spark, pairs), id_columns, output_column, cold_is_nan
            )
        if drops_cold_pairs:
            return predictions.where(~F.isnan(quote_column(output_column)))
        return predictions

    def _get_predictor(self) -> DataFramePredictor:
        if not self._predictor_cache:
            predictor = DataFramePredictor(self.spark, add_catalogue_items(self._state))
            self._predictor_cache.append(predictor)
        return self._predictor_cache[0]

    def explain(self, pairs: Table) -> DataFrame:
        """Break down the ranking score of each distinct pair.

        Args:
            pairs: A table with the user and item columns.

        Returns:
            Each pair with its `score`, the `parts` that sum to it, and in `because` the items in
            the user's history that contribute most.

        Raises:
            InputError: A column is missing, or an id is invalid.
        """
        with operation_scope():
            tables, schema = explain_rows(self.state, to_row_source(pairs, "The pairs"))
            return tables_to_dataframe(self.spark, tables, from_arrow_schema(schema))

    def toRecommender(self) -> Recommender:
        """Copy the model into this process, to serve requests without Spark.

        The factors and the history are collected to the driver, so they must fit in its memory.

        Returns:
            A `Recommender` with this model's current settings. It remains usable after the
            SparkSession is stopped.

        Raises:
            InputError: The model's SparkSession has already been stopped.
        """
        with operation_scope():
            return Recommender.from_model(self.state)

    def withItems(self, catalogue: Table | None) -> CFModel:
        """Replace the catalogue of item features.

        Items with no interactions can then be recommended, and the factors of rare items are
        shrunk towards those that their features predict.

        Args:
            catalogue: A table with the item column and any feature columns, or None for no
                catalogue.

        Returns:
            A new model.

        Raises:
            InputError: The item column is missing, an id is invalid, or two rows for one item
                differ.
        """
        if catalogue is None:
            return self._derive_model(attach_catalogue, None)
        rows = to_row_source(_convert_vectors_to_arrays(catalogue), "The catalogue")
        return self._derive_model(attach_catalogue, rows)

    def update(
        self,
        ratings: Table,
        *,
        name: str | None = None,
        accept: bool = False,
        replace: bool = False,
    ) -> CFModel:
        """Apply a batch of new and changed ratings, without retraining.

        Args:
            ratings: A table with the model's input columns.
            name: The name of the batch's source. A batch with the name of an earlier one is that
                source's new content. With no name, the same rows again are a duplicate.
            accept: Whether to apply the batch even if it fails the quality gate, and to take its
                rows for new events if that is ambiguous.
            replace: Whether to take its rows for a correction or a repetition of earlier ones, if
                that is ambiguous.

        Returns:
            A new model, whose `summary.lastUpdate` counts the changes.

        Raises:
            HeldError: The batch fails the quality gate, or is ambiguous.
            InputError: A column is missing, or a row is invalid.
        """
        options = BatchOptions(
            name,
            resolution="duplicate" if replace else "hold",
            is_accepted=accept,
            is_distinct=name is not None,
        )
        return self._derive_model(apply_batch, to_row_source(ratings, "The ratings"), options)

    def deleteRatings(self, pairs: Table) -> CFModel:
        """Delete these pairs. Later batches' rows for them are dropped, unless dated afterwards.

        Args:
            pairs: A table with the user and item columns.

        Returns:
            A new model.

        Raises:
            InputError: A column is missing, or an id is invalid.
        """
        return self._derive_model(delete_ratings, to_row_source(pairs, "The pairs"))

    def deleteUsers(self, users: Ids) -> CFModel:
        """Delete these users. Later batches' rows for them are dropped, unless dated afterwards.

        Args:
            users: A table with the user column, or a collection of user ids.

        Returns:
            A new model.

        Raises:
            InputError: The user column is missing, or an id is invalid.
        """
        return self._derive_model(delete_users, to_id_source(users, self.getUserCol(), "users"))

    def readmitUsers(self, users: Ids) -> CFModel:
        """Accept all rows of these users again, after `deleteUsers` or `deleteRatings`.

        Args:
            users: A table with the user column, or a collection of user ids.

        Returns:
            A new model. The deleted events are not restored.

        Raises:
            InputError: The user column is missing, or an id is invalid.
        """
        return self._derive_model(readmit_users, to_id_source(users, self.getUserCol(), "users"))

    def _derive_model(self, function: Callable[..., Model], *arguments: Any) -> CFModel:
        """Return a new model with the state `function(self.state, *arguments)`."""
        with operation_scope():
            return CFModel(function(self.state, *arguments), self._version_ref)

    def save(self, path: PathLike) -> None:
        """Add a version to a model store, creating the store if necessary.

        Args:
            path: The store's directory.

        Raises:
            ConflictError: Another run has added a version since this model was loaded or saved.
            InputError: `path` cannot be used as a store.
        """
        self.write().save(os.fspath(path))

    def write(self) -> MLWriter:
        """Return a pyspark.ml writer. `write().overwrite().save(path)` ignores conflicts."""
        return _ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader[CFModel]:
        """Return a pyspark.ml reader, which loads the latest version in a store."""
        return _ModelReader()

    def _save_version(self, path: str, overwrite: bool) -> None:
        with operation_scope():
            state = self.state
            store = self._backend.open_store(path)
            version_ref = replace(self._version_ref, uid=self.uid)
            saved_state, saved_ref = save_version(state, store, version_ref, overwrite=overwrite)
        if saved_state.tables is not state.tables:  # The store's deletions were applied.
            self._predictor_cache = []
        self._state = saved_state
        self._version_ref = saved_ref


def _convert_vectors_to_arrays(table: Table) -> Table:
    """Replace the pyspark.ml vector columns of `table` with arrays, which Arrow can represent."""
    fields = table.schema if isinstance(table, DataFrame) else ()
    array_columns = {}
    for field in fields:
        if isinstance(field.dataType, VectorUDT):
            column = quote_column(field.name)
            array_columns[field.name] = F.when(column.isNotNull(), vector_to_array(column))
    return table.withColumns(array_columns) if array_columns else table


class _ModelWriter(MLWriter):
    def __init__(self, model: CFModel) -> None:
        super().__init__()
        self._model = model

    def save(self, path: str) -> None:
        # `MLWriter.save` would delete the old model before the new one is written.
        self._model._save_version(path, self.shouldOverwrite)


class _ModelReader(MLReader[CFModel]):
    def load(self, path: str) -> CFModel:
        model = load_model(path, spark=self.sparkSession)
        # Load the event log now, because overwriting a pipeline first deletes its directory.
        model.state.get_event_log()
        return model


def load_model(
    path: PathLike, version: int | None = None, *, spark: SparkSession | None = None
) -> CFModel:
    """Load a model from a store.

    Args:
        path: The store's directory.
        version: The version to load. By default, the latest.
        spark: The session to load it in. By default, the active session or a new one.

    Returns:
        The model.

    Raises:
        InputError: There is no store at `path`, or `version` is missing or damaged.
    """
    with operation_scope():
        store = get_backend(spark or get_or_create_session()).open_store(path)
        state, version_ref = load_version(store, version)
    return CFModel(state, version_ref)._resetUid(version_ref.uid)
