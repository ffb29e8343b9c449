"""Adapters for recommenders that spark-cf did not train: an ALSModel, or a table of lists."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.recommendation import ALSModel
from pyspark.sql import DataFrame

from spark_cf.engine.backend import Backend
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import IdTypes
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import ResourceRequest, create_plan
from spark_cf.errors import InputError
from spark_cf.evaluation.adapters import ModelAdapter, adapt_model, drop_seen_pairs
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.event_log import EventLog, repartition_by_user
from spark_cf.events.ingestion import ingest_rows
from spark_cf.events.row_source import RowSource
from spark_cf.ml.als_adapter import convert_als_model
from spark_cf.ranking.list_evaluation import rank_by_score
from spark_cf.ranking.seen_filter import SeenFilter
from spark_cf.settings import Settings
from spark_cf.spark.dataframes import to_row_source
from spark_cf.spark.sessions import get_backend
from spark_cf.training.fit import prepare_training_data

logger = logging.getLogger("spark_cf")

_ORDER_COLUMNS = ("rank", "score", "prediction", "rating")
# Ingestion keeps timestamps as float64. As float32 ratings, close scores would tie.
_SCORE_COLUMN = "last"


def adapt_als_model(
    als_model: ALSModel, test: Any, train: Any, event_settings: dict[str, Any]
) -> ModelAdapter:
    """Return the adapter of `als_model`. `train` is its training data, or None.

    As in MLlib, unknown ids get no list and no prediction, and predictions are not clipped.
    """
    backend = get_backend(als_model.userFactors.sparkSession)
    id_columns = (als_model.getUserCol(), als_model.getItemCol())
    settings, id_types, event_log = _read_inputs(backend, id_columns, test, train, event_settings)
    model = convert_als_model(als_model, settings, id_types, event_log)
    adapter = adapt_model(model)
    predict_pairs = adapter.predict_pairs
    assert predict_pairs
    return replace(
        adapter,
        predict_pairs=lambda pairs: predict_pairs(pairs).map(_mask_cold_predictions),
        predicts_ratings=True,
        get_event_log=model.get_event_log if event_log else None,
        mean_rating=event_log.statistics.mean_rating if event_log else None,
    )


def _mask_cold_predictions(pairs: CooMatrix) -> CooMatrix:
    predictions = np.where(pairs.values["cold"], np.nan, pairs.values["prediction"])
    return replace(pairs, values=pairs.values | {"prediction": predictions})


def adapt_lists(lists: Any, test: Any, train: Any, event_settings: dict[str, Any]) -> ModelAdapter:
    """Return the adapter of a table of `lists`. `train` is their training data, or None.

    Spark is used only if one of the three tables is a Spark DataFrame.
    """
    rows = to_row_source(lists, "`model`, unless it is a CFModel or an ALSModel,")
    dataframes = [table for table in (lists, test, train) if isinstance(table, DataFrame)]
    backend = get_backend(dataframes[0].sparkSession) if dataframes else LocalBackend()
    mapping, item_column = _infer_list_columns(rows)
    id_columns = (mapping.user, item_column)
    settings, id_types, event_log = _read_inputs(backend, id_columns, test, train, event_settings)

    chunks, statistics = ingest_rows(rows, mapping, id_types, skip_invalid=True)
    statistics.require_valid_rows("Fix the lists.")
    statistics.require_rows("The lists have")
    if event_log:
        plan = event_log.plan
    else:
        plan = create_plan(
            backend, statistics.size, ResourceRequest((1,)), statistics.bucket_counts
        )
    scored_pairs = repartition_by_user(plan.users, chunks).map(
        lambda pairs: pairs.drop_ids(score=pairs.values[_SCORE_COLUMN])
    )

    def recommend_items(
        queries: Partitioned[CooMatrix], k: int, seen_filter: SeenFilter | bool
    ) -> Partitioned[CooMatrix]:
        # Every list is returned, whatever the queries: evaluation ignores the other users.
        candidates = scored_pairs
        if event_log:
            candidates = drop_seen_pairs(candidates, event_log, seen_filter)
        return candidates.map(lambda pairs: rank_by_score(pairs, k))

    adapter = ModelAdapter(settings, id_types, plan, recommend_items)
    if event_log is None:
        return adapter
    return replace(
        adapter,
        get_event_log=lambda: event_log,
        entity_tables=event_log.statistics.tables,
        item_count=event_log.statistics.size.items,
        mean_rating=event_log.statistics.mean_rating,
    )


def _read_inputs(
    backend: Backend,
    id_columns: tuple[str, str],
    test: Any,
    train: Any,
    event_settings: dict[str, Any],
) -> tuple[Settings, IdTypes, EventLog | None]:
    """Return the settings that name the columns of `test`, the id types, and `train` as a log.

    A table that lacks the recommender's `id_columns` must have `user` and `item`.
    `event_settings` has `eventCol` and `eventWeights`, or is empty.
    """

    def create_settings(rows: RowSource) -> Settings:
        has_id_columns = all(map(rows.has_column, id_columns))
        user_column, item_column = id_columns if has_id_columns else ("user", "item")
        return Settings.from_dict({"userCol": user_column, "itemCol": item_column} | event_settings)

    test_rows = to_row_source(test, "The test data")
    settings = create_settings(test_rows)
    if test_rows.has_column("event") and not event_settings:
        logger.warning("Without eventWeights (--event-weights), all event types have equal weight.")
    if train is None:
        mapping = ColumnMapping.from_settings(test_rows, settings)
        return settings, mapping.infer_id_types(test_rows), None
    train_rows = to_row_source(train, "train")
    training_data = prepare_training_data(
        backend, train_rows, BASELINES["popularity"], create_settings(train_rows)
    )
    return settings, training_data.id_types, training_data.event_log


@dataclass(frozen=True)
class _ListColumnMapping(ColumnMapping):
    """The columns of a table of lists.

    If `rating` is set, it names the column that orders the ids in `item`. Otherwise `item` is a
    column of arrays, best item first.
    """

    def convert_columns(self, table: pa.Table, id_types: IdTypes) -> pa.Table:
        if self.rating:
            scores = self._parse_scores(table["rating"])
        else:
            table, scores = _explode_lists(table)
        pairs = ColumnMapping(self.user, self.item).convert_columns(table, id_types)
        return pairs.append_column(_SCORE_COLUMN, pa.array(scores))

    def _parse_scores(self, column: pa.ChunkedArray) -> np.ndarray:
        """Return the order `column` as numbers of which the highest is the best."""
        try:
            values = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException as error:
            raise InputError(f"The lists' column '{self.rating}' needs numbers: {error}") from None
        if np.isnan(values).any():
            raise InputError(f"The lists' column '{self.rating}' has a null or NaN.")
        return -values if self.rating == "rank" else values


def _infer_list_columns(rows: RowSource) -> tuple[_ListColumnMapping, str]:
    """Return the mapping of a table of lists, and the name of its item column or struct field."""
    array_columns = [name for name in rows.columns if _is_array_type(rows.get_column_type(name))]
    id_columns = [
        name
        for name in rows.columns
        if name not in array_columns and name.lower() not in _ORDER_COLUMNS
    ]
    if len(array_columns) == 1 and id_columns and not rows.has_column("item"):
        element_type = rows.get_column_type(array_columns[0]).value_type
        item_field = (
            _select_item_field(element_type) if pa.types.is_struct(element_type) else "item"
        )
        user_column = "user" if rows.has_column("user") else id_columns[0]
        return _ListColumnMapping(user_column, array_columns[0]), item_field

    order_column = next(filter(rows.has_column, _ORDER_COLUMNS), None)
    if order_column and len(id_columns) >= 2:
        has_default_names = rows.has_column("user") and rows.has_column("item")
        user_column, item_column = ("user", "item") if has_default_names else id_columns[:2]
        return _ListColumnMapping(user_column, item_column, order_column), item_column
    raise InputError(
        "Lists need a user column and one array of items, or the columns user, item and one "
        f"of {', '.join(_ORDER_COLUMNS)}. The columns are {rows.columns}."
    )


def _explode_lists(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return a (user, item) row for each array element, and its negated index as a score."""
    arrays = table["item"].combine_chunks()
    items = arrays.flatten()
    if pa.types.is_struct(items.type):
        items = pc.struct_field(items, _select_item_field(items.type))
    row_indices = pc.list_parent_indices(arrays).to_numpy()
    scores = np.searchsorted(row_indices, row_indices) - np.arange(len(row_indices), dtype=float)
    return pa.table({"user": table["user"].take(row_indices), "item": items}), scores


def _is_array_type(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _select_item_field(struct_type: pa.StructType) -> str:
    """Return `item` if it is a field, and otherwise the first field that is not a score."""
    return min(struct_type.names, key=lambda name: (name != "item", name.lower() in _ORDER_COLUMNS))
