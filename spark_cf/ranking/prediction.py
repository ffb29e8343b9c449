"""Predictions for (user, item) pairs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns, filter_by_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import ENTITY_TYPES, EntityType
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.events.row_source import split_table
from spark_cf.kernels.hashing import find_key_indices
from spark_cf.kernels.top_k import ScoringVectors, score_pairs
from spark_cf.model.state import Model, ModelParameters
from spark_cf.ranking.inference_items import add_catalogue_items

# Vectors, and an index into them for each pair. The last vector is the mean, for unknown ids.
IndexedVectors = tuple[ScoringVectors, np.ndarray]
# For each entity type, the sorted "keys" of its rows, and the "vectors" and "offsets" as above.
VectorIndex = dict[tuple[EntityType, str], Any]
# (entity type, function of rows) -> the function's terms, summed over that entity's table.
SumOverTable = Callable[[EntityType, Callable[[Columns], tuple]], tuple]

_FIRST_ROW = np.zeros(1, np.uint32)


@dataclass(frozen=True)
class Predictor:
    """Predicts from vectors that are passed in. It holds no table, so a task may capture it."""

    parameters: ModelParameters
    id_types: ids.IdTypes
    mean_vectors: dict[EntityType, ScoringVectors]

    @staticmethod
    def from_model(model: Model) -> Predictor:
        """Create the predictor of `model`, whose mean item includes the catalogue's items."""
        tables = add_catalogue_items(model).tables
        return Predictor.from_tables(
            model.parameters, model.id_types, lambda entity, function: tables[entity].sum(function)
        )

    @staticmethod
    def from_tables(
        parameters: ModelParameters, id_types: ids.IdTypes, sum_over_table: SumOverTable
    ) -> Predictor:
        """Create a predictor, with mean vectors from one call of `sum_over_table` per entity."""

        def sum_vectors(entity: EntityType, rows: Columns) -> tuple:
            vectors = parameters.get_prediction_vectors(rows, entity)
            return vectors.vectors.sum(0, float), vectors.offsets.sum(dtype=float), len(rows["key"])

        mean_vectors = {}
        for entity in ENTITY_TYPES:
            vector_sum, offset_sum, row_count = sum_over_table(entity, partial(sum_vectors, entity))
            mean_vectors[entity] = ScoringVectors(
                np.array([vector_sum / row_count], np.float32),
                np.array([offset_sum / row_count], np.float32),
            )
        return Predictor(parameters, id_types, mean_vectors)

    def get_index_chunks(self, entity: EntityType, partitions: list[Columns]) -> VectorIndex:
        """Return the entries of a VectorIndex for `entity`, each as a list of chunks."""
        chunks = [self.parameters.get_prediction_vectors(rows, entity) for rows in partitions]
        chunks.append(self.mean_vectors[entity])
        return {
            (entity, "keys"): [rows["key"] for rows in partitions],
            (entity, "vectors"): [chunk.vectors for chunk in chunks],
            (entity, "offsets"): [chunk.offsets for chunk in chunks],
        }

    def build_index(self, users: list[Columns], items: list[Columns]) -> VectorIndex:
        """Index the vectors of partitions of `users` and `items`, which are in key order."""
        chunks = self.get_index_chunks("user", users) | self.get_index_chunks("item", items)
        return {name: np.concatenate(arrays) for name, arrays in chunks.items()}

    def lookup_ids(
        self, index: VectorIndex, entity: EntityType, raw_ids: pa.Array, column_name: str
    ) -> IndexedVectors:
        """Look up `raw_ids` in `index`. Errors name `column_name`."""
        if raw_ids.null_count:
            raise InputError(ids.format_null_id_error(column_name))
        id_type = self.id_types[ENTITY_TYPES.index(entity)]
        keys = ids.hash_ids(ids.convert_ids(raw_ids, column_name, id_type))
        return _lookup_keys(index, entity, keys)

    def select_row(
        self, entity: EntityType, vectors: ScoringVectors, row: int | None
    ) -> IndexedVectors:
        """Select one `row` of `vectors`, or the mean for None, without building a VectorIndex."""
        if row is None:
            return self.mean_vectors[entity], _FIRST_ROW
        # The row is repeated because the last vector marks an unknown id.
        row_slice = slice(row, row + 1)
        repeated = ScoringVectors(
            vectors.vectors[row_slice].repeat(2, 0), vectors.offsets[row_slice].repeat(2, 0)
        )
        return repeated, _FIRST_ROW

    def predict_pairs(
        self, users: IndexedVectors, items: IndexedVectors
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's prediction, and whether its user or its item is unknown."""
        user_vectors, user_indices = users
        item_vectors, item_indices = items
        is_cold_user = user_indices == len(user_vectors.offsets) - 1
        is_cold_item = item_indices == len(item_vectors.offsets) - 1
        scores = score_pairs(user_vectors, user_indices, item_vectors, item_indices)
        if self.parameters.explicit_factors:
            # With both unknown, the prediction is the mean rating.
            scores = np.where(is_cold_user & is_cold_item, 0, scores)
            scores = self.parameters.scale.to_ratings(scores)
        return scores, is_cold_user | is_cold_item

    def predict_column(
        self, users: IndexedVectors, items: IndexedVectors, cold_is_nan: bool
    ) -> pa.Array:
        """Return the predictions as Arrow, with NaN for cold pairs if `cold_is_nan`."""
        scores, is_cold = self.predict_pairs(users, items)
        return pa.array(np.where(is_cold, np.nan, scores) if cold_is_nan else scores, pa.float32())


def predict_table(
    model: Model, pairs: pa.Table, column_names: tuple[str, str], cold_is_nan: bool
) -> pa.ChunkedArray | None:
    """Predict each row of `pairs`, whose user and item columns are `column_names`.

    Returns None if the model's tables are not on the driver.
    """
    model = add_catalogue_items(model)
    users = model.tables.users.broadcast
    items = model.tables.items.broadcast
    if not (users and items):
        return None
    predictor = Predictor.from_model(model)
    index = predictor.build_index(users.value, items.value)

    def predict_chunk(chunk: pa.Table) -> pa.Array:
        user_vectors, item_vectors = (
            predictor.lookup_ids(index, entity, chunk[name].combine_chunks(), name)
            for entity, name in zip(ENTITY_TYPES, column_names, strict=True)
        )
        return predictor.predict_column(user_vectors, item_vectors, cold_is_nan)

    return pa.chunked_array(split_table(pairs).map(predict_chunk).collect())


def predict_entries(
    model: Model, predictor: Predictor, pairs: Partitioned[CooMatrix]
) -> Partitioned[CooMatrix]:
    """Add the values `prediction` and `cold` to `pairs`, which are partitioned by user."""

    def predict_partition(
        partition: CooMatrix, users: Columns, item_chunks: list[Columns]
    ) -> CooMatrix:
        user_keys = partition.row_labels["key"]
        item_keys = partition.column_labels["key"]
        index = predictor.build_index(
            [filter_by_keys(users, user_keys)],
            [filter_by_keys(chunk, item_keys) for chunk in item_chunks],
        )
        user_vectors, user_indices = _lookup_keys(index, "user", user_keys)
        item_vectors, item_indices = _lookup_keys(index, "item", item_keys)
        predictions, is_cold = predictor.predict_pairs(
            (user_vectors, user_indices.take(partition.row_indices)),
            (item_vectors, item_indices.take(partition.column_indices)),
        )
        return partition.drop_ids(**partition.values, prediction=predictions, cold=is_cold)

    users, items = add_catalogue_items(model).tables.select(*model.parameters.prediction_columns)
    return pairs.map(predict_partition, users.partitions, items.fetch_item_rows(pairs))


def _lookup_keys(index: VectorIndex, entity: EntityType, keys: np.ndarray) -> IndexedVectors:
    vectors = ScoringVectors(index[entity, "vectors"], index[entity, "offsets"])
    return vectors, find_key_indices(index[entity, "keys"], keys)
