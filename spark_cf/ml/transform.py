"""Predictions for the rows of a DataFrame.

The user and item vectors each reach the prediction UDF in a broadcast if they fit, and otherwise
as a column added by a join.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns, column_to_arrow
from spark_cf.engine.keyed_table import ENTITY_TYPES, EntityType
from spark_cf.errors import InputError
from spark_cf.kernels.top_k import ScoringVectors
from spark_cf.model.state import Model
from spark_cf.ranking.prediction import IndexedVectors, Predictor, VectorIndex
from spark_cf.spark.compatibility import create_arrow_udf
from spark_cf.spark.dataframes import DataFrameRowSource, quote_column, tables_to_dataframe
from spark_cf.spark.sessions import get_backend
from spark_cf.spark.worker import udf_scope

Udf = Callable[..., Column]

_ROW_OVERHEAD_BYTES = 12  # An int64 key and a float32 offset beside each broadcast vector.


class DataFramePredictor:
    """Adds a model's predictions to DataFrames, reusing its broadcast and joined vectors."""

    def __init__(self, spark: SparkSession, model: Model) -> None:
        self._spark = spark
        self._model = model
        self._predictor = Predictor.from_model(model)
        self._vector_dataframes: dict[EntityType, DataFrame] = {}

    def append_predictions(
        self, pairs: DataFrame, id_columns: tuple[str, str], output_column: str, cold_is_nan: bool
    ) -> DataFrame:
        """Return `pairs` with `output_column` added.

        `id_columns` names the user and item columns. If `cold_is_nan`, a pair with an unknown id
        gets NaN instead of the baseline prediction.
        """
        source = DataFrameRowSource(pairs)
        udf_arguments = []
        temporary_columns: list[str] = []
        for entity, name in zip(ENTITY_TYPES, id_columns, strict=True):
            # Reject an unsupported id type here instead of in a task.
            ids.infer_id_type(source.get_column_type(name), name)
            id_column = quote_column(source.resolve_column(name))
            if entity in self._broadcast_entities:
                udf_arguments.append(id_column)
                continue
            key_name, vector_name = _get_join_columns(entity)
            convert_ids = _create_id_conversion_udf(name, self._get_storage_id_type(entity))
            condition = convert_ids(id_column) == F.col(key_name)
            pairs = pairs.join(self._get_vector_dataframe(entity), condition, "left")
            udf_arguments.append(F.col(vector_name))
            temporary_columns += [vector_name, key_name]
        predict = self._udf_factory(id_columns, cold_is_nan)
        predictions = pairs.withColumn(output_column, predict(*udf_arguments))
        return predictions.drop(*temporary_columns) if temporary_columns else predictions

    def _get_storage_id_type(self, entity: EntityType) -> str:
        return ids.get_storage_id_type(self._model.get_id_type(entity))

    @cached_property
    def _broadcast_entities(self) -> list[EntityType]:
        """The entity types whose vectors fit in the UDF's broadcast. Items take priority."""
        entities: list[EntityType] = []
        available_bytes = get_backend(self._spark).max_udf_broadcast_bytes
        for entity in reversed(ENTITY_TYPES):
            row_bytes = self._predictor.mean_vectors[entity].vectors.nbytes + _ROW_OVERHEAD_BYTES
            table_bytes = self._model.get_row_count(entity) * row_bytes
            if self._model.tables[entity].broadcast and table_bytes <= available_bytes:
                entities.append(entity)
                available_bytes -= table_bytes
        return entities

    @cached_property
    def _udf_factory(self) -> Callable[[tuple[str, str], bool], Udf]:
        """A memoized function from `id_columns` and `cold_is_nan` to a UDF, on one broadcast."""
        index_chunks: VectorIndex = {}
        for entity in self._broadcast_entities:
            partitions = self._model.tables[entity].partitions.collect()
            index_chunks |= self._predictor.get_index_chunks(entity, partitions)
        broadcast = get_backend(self._spark).broadcast_for_udf(index_chunks)
        return cache(partial(_create_prediction_udf, self._predictor, broadcast))

    def _get_vector_dataframe(self, entity: EntityType) -> DataFrame:
        """Return each id with an array of its vector followed by its offset."""
        parameters = self._model.parameters

        def pack_vectors(rows: Columns) -> list[pa.Table]:
            scoring_vectors = parameters.get_prediction_vectors(rows, entity)
            packed_vectors = np.c_[scoring_vectors.vectors, scoring_vectors.offsets]
            return [pa.table({"id": rows["id"], "vector": column_to_arrow(packed_vectors)})]

        if entity not in self._vector_dataframes:
            key_name, vector_name = _get_join_columns(entity)
            schema = f"{key_name} {self._get_storage_id_type(entity)}, {vector_name} array<float>"
            tables = self._model.tables[entity].partitions.map(pack_vectors)
            dataframe = tables_to_dataframe(self._spark, tables, schema)
            self._vector_dataframes[entity] = dataframe.hint("shuffle_hash")
        return self._vector_dataframes[entity]


def _get_join_columns(entity: EntityType) -> tuple[str, str]:
    """Return the names of the temporary id and vector columns."""
    return f"_cf_{entity}_id", f"_cf_{entity}"


def _create_id_conversion_udf(column_name: str, id_type: str) -> Udf:
    def convert_ids(raw_ids: pa.Array) -> pa.Array:
        with udf_scope():
            if raw_ids.null_count:
                raise InputError(ids.format_null_id_error(column_name))
            return ids.convert_ids(raw_ids, column_name, id_type).cast(ids.ARROW_ID_TYPES[id_type])

    return create_arrow_udf(convert_ids, id_type, is_deterministic=True)


def _create_prediction_udf(
    predictor: Predictor, broadcast: Any, id_columns: tuple[str, str], cold_is_nan: bool
) -> Udf:
    """Return a UDF of a user and an item column, each holding ids or joined vectors."""

    def resolve_vectors(entity: EntityType, column_name: str, values: pa.Array) -> IndexedVectors:
        if (entity, "keys") in broadcast.value:
            return predictor.lookup_ids(broadcast.value, entity, values, column_name)
        return _unpack_vectors(values, predictor.mean_vectors[entity])

    def predict_ratings(*columns: pa.Array) -> pa.Array:
        with udf_scope():
            users, items = map(resolve_vectors, ENTITY_TYPES, id_columns, columns)
            return predictor.predict_column(users, items, cold_is_nan)

    # Spark would evaluate a deterministic UDF twice to filter on a prediction and also return it.
    return create_arrow_udf(predict_ratings, "float", is_deterministic=False)


def _unpack_vectors(joined_column: pa.Array, mean_vector: ScoringVectors) -> IndexedVectors:
    """Return the vectors in `joined_column` and each row's index. A null maps to `mean_vector`."""
    packed_lists = joined_column.cast(pa.list_(pa.float32()))
    is_known = packed_lists.is_valid().to_numpy(zero_copy_only=False)
    rank = mean_vector.vectors.shape[1]
    packed_vectors = packed_lists.flatten().to_numpy().reshape(-1, rank + 1)
    scoring_vectors = ScoringVectors(
        np.r_[packed_vectors[:, :rank], mean_vector.vectors],
        np.r_[packed_vectors[:, rank], mean_vector.offsets],
    )
    return scoring_vectors, np.where(is_known, np.cumsum(is_known) - 1, len(packed_vectors))
