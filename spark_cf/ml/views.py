"""A model's factors, biases, clusters and interactions as DataFrames."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_cf.engine.columns import Columns, column_to_arrow
from spark_cf.engine.keyed_table import EntityType
from spark_cf.evaluation.plots import get_block_records
from spark_cf.events.event_log import to_arrow_tables
from spark_cf.model.clusters import NO_CLUSTER
from spark_cf.model.state import Model
from spark_cf.ranking.inference_items import add_catalogue_items
from spark_cf.spark.dataframes import tables_to_dataframe

_BLOCK_SCHEMA = (
    "userCluster int, itemCluster int, users long, items long, ratings long, "
    "density double, dense boolean"
)
_INTERACTION_COLUMNS = ("user", "item", "rating", "time", "weight")


def create_factor_view(spark: SparkSession, model: Model, entity: EntityType) -> DataFrame:
    """Return (id, features) for each user or item, in the units of the ratings."""
    get_vectors = model.parameters.get_rating_scale_vectors
    return _create_entity_view(
        spark,
        add_catalogue_items(model),
        entity,
        "features array<float>",
        lambda rows: get_vectors(rows, entity).vectors,
    )


def create_bias_view(spark: SparkSession, model: Model, entity: EntityType) -> DataFrame:
    """Return (id, bias) for each user or item, in the units of the ratings."""
    get_vectors = model.parameters.get_rating_scale_vectors
    return _create_entity_view(
        spark,
        add_catalogue_items(model),
        entity,
        "bias float",
        lambda rows: get_vectors(rows, entity).offsets,
    )


def create_cluster_view(spark: SparkSession, model: Model, entity: EntityType) -> DataFrame:
    """Return (id, cluster) for each user or item. The cluster is null if it has none."""

    def get_labels(rows: Columns) -> pa.Array:
        return pa.array(rows["cluster"], mask=rows["cluster"] == NO_CLUSTER)

    get_block_records(model)  # Raises here, instead of in a task, if there are no clusters.
    return _create_entity_view(spark, model, entity, "`cluster` int", get_labels)


def create_block_view(spark: SparkSession, model: Model) -> DataFrame:
    """Return the size and density of each co-cluster block."""
    return spark.createDataFrame(get_block_records(model), _BLOCK_SCHEMA)


def create_interaction_view(spark: SparkSession, model: Model) -> DataFrame:
    """Return (user, item, rating, timestamp, weight) for each pair in the event log."""
    user_type, item_type = model.id_types
    schema = f"`user` {user_type}, item {item_type}, rating float, `timestamp` double, weight float"
    interactions = model.get_event_log().interactions
    partitions = model.plan.place_for_export(interactions, model.size.ratings)
    tables = partitions.map(lambda matrix: list(map(_fill_null_columns, to_arrow_tables(matrix))))
    return tables_to_dataframe(spark, tables, schema)


def _fill_null_columns(table: pa.Table) -> pa.Table:
    """Select `_INTERACTION_COLUMNS`, with nulls for those that `table` lacks."""
    nulls = pa.nulls(len(table), pa.float32())
    columns = [
        table[name] if name in table.column_names else nulls for name in _INTERACTION_COLUMNS
    ]
    return pa.table(columns, list(_INTERACTION_COLUMNS))


def _create_entity_view(
    spark: SparkSession,
    model: Model,
    entity: EntityType,
    value_ddl: str,
    get_values: Callable[[Columns], Any],
) -> DataFrame:
    """Return `id` and one column of `get_values(rows)`, declared by `value_ddl`."""

    def to_tables(rows: Columns) -> list[pa.Table]:
        return [pa.table({"id": rows["id"], "value": column_to_arrow(get_values(rows))})]

    tables = model.tables[entity].partitions.map(to_tables)
    return tables_to_dataframe(spark, tables, f"`id` {model.get_id_type(entity)}, {value_ddl}")
