"""Converts MLlib's ALS factors to a `Model`, so that the same code ranks and evaluates them."""

import time

import numpy as np
import pyarrow as pa
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from spark_cf.algorithms.assembly import assemble_model
from spark_cf.algorithms.context import TrainingContext, TrainingData
from spark_cf.engine.columns import Columns, column_from_arrow, lookup_rows, select_columns
from spark_cf.engine.ids import IdTypes, convert_ids, encode_ids
from spark_cf.engine.keyed_table import EntityTables, KeyedTable, RangePartitioner
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import DatasetSize, ResourceRequest, create_plan
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.events.event_log import EventLog
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS, ImplicitFactors
from spark_cf.model.matrices import RatingScale
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import FactorRanking, Model, ModelParameters, Staleness
from spark_cf.settings import Settings
from spark_cf.spark.sessions import get_backend

# Common values, not tuned.
_BASELINE_RANK = 32
_BASELINE_REG_PARAM = 0.1
_BASELINE_ALPHA = 4


def fit_als_baseline(
    train: DataFrame, training_data: TrainingData, is_implicit: bool
) -> tuple[Model, float]:
    """Fit MLlib's ALS on `train`, and return it as a model with the seconds that `ALS.fit` took.

    `training_data` is `train` after ingestion.
    """
    user_index = _build_id_index(train, "user")
    item_index = _build_id_index(train, "item")
    ratings = train
    for column, index in {"user": user_index, "item": item_index}.items():
        ratings = ratings.join(index, column, "inner").drop(column).withColumnRenamed("id", column)
    # regParam=0.1 assumes ratings with a standard deviation of about 1.
    rating_unit = RatingScale.from_statistics(training_data.event_log.statistics).standard_deviation
    label = F.lit(1.0) if is_implicit else F.col("rating") / rating_unit
    ratings = ratings.select("user", "item", label.alias("rating")).dropna().localCheckpoint()
    estimator = ALS(
        rank=_BASELINE_RANK,
        regParam=_BASELINE_REG_PARAM,
        implicitPrefs=is_implicit,
        alpha=_BASELINE_ALPHA,
        seed=0,
    ).setNumBlocks(get_backend(train.sparkSession).cores)

    start_time = time.perf_counter()
    als_model = estimator.fit(ratings)
    fit_seconds = time.perf_counter() - start_time

    user_factors = user_index.join(als_model.userFactors, "id", "inner").drop("id")
    item_factors = item_index.join(als_model.itemFactors, "id", "inner").drop("id")
    model = build_model_from_factors(
        training_data, user_factors, item_factors, None if is_implicit else rating_unit
    )
    return model, fit_seconds


def _build_id_index(ratings: DataFrame, column: str) -> DataFrame:
    """Return each distinct value of `column`, with the 32-bit integer `id` that ALS needs."""
    row_number = F.row_number().over(Window.orderBy(column))
    return ratings.select(column).distinct().withColumn("id", row_number).localCheckpoint()


def build_model_from_factors(
    training_data: TrainingData,
    user_factors: DataFrame,
    item_factors: DataFrame,
    rating_unit: float | None,
) -> Model:
    """Return a model of `training_data` with the factors in two (id, features) DataFrames.

    Their dot product times `rating_unit` is a rating. If `rating_unit` is None, it is a score.
    """
    statistics = training_data.event_log.statistics
    scale = RatingScale.from_statistics(statistics)
    if rating_unit:
        algorithm = BASELINES["biases"]
        factor_column = ExplicitFactors.columns[0]
        multiplier = (rating_unit / scale.standard_deviation) ** 0.5  # applied to both sides
    else:
        algorithm = BASELINES["popularity"]
        factor_column = IMPLICIT_FACTORS
        multiplier = 1.0

    def align_factors(factors: Columns, rows: Columns) -> Columns:
        vectors = lookup_rows([factors], rows["key"])["vectors"]
        return {"key": rows["key"], factor_column: vectors * np.float32(multiplier)}

    def join_factors(table: KeyedTable, factors: DataFrame, id_type: str) -> KeyedTable:
        partitions = _read_factors(factors, table.partitioner, id_type)
        aligned_factors = partitions.map(align_factors, table.partitions)
        zero_biases = table.map(lambda rows: {"bias": np.zeros(len(rows["key"]), np.float32)})
        return table.join(zero_biases, table.partitioner.create_table(aligned_factors))

    user_type, item_type = training_data.id_types
    tables = EntityTables(
        join_factors(statistics.tables.users, user_factors, user_type),
        join_factors(statistics.tables.items, item_factors, item_type),
    )
    context = TrainingContext(training_data, algorithm.name, algorithm.settings_class())
    if rating_unit is None:
        ranking = FactorRanking(mode="exposure")
        return assemble_model(
            context, ranking, None, None, tables, implicit_factors=ImplicitFactors()
        )
    offset = -scale.mean / scale.standard_deviation  # ALS does not centre the ratings
    ranking = FactorRanking(mode="rating", rating_offset=offset)
    explicit_factors = ExplicitFactors(offset=offset)
    return assemble_model(context, ranking, None, None, tables, explicit_factors=explicit_factors)


def convert_als_model(
    als_model: ALSModel, settings: Settings, id_types: IdTypes, event_log: EventLog | None
) -> Model:
    """Return a model whose scores are the plain dot products of the factors of `als_model`.

    If `event_log` is None, the model cannot exclude seen items.
    """
    user_factors = als_model.userFactors
    item_factors = als_model.itemFactors
    rating_count = event_log.statistics.size.ratings if event_log else 1
    size = DatasetSize(rating_count, user_factors.count(), item_factors.count())
    backend = get_backend(user_factors.sparkSession)
    plan = create_plan(backend, size, ResourceRequest((als_model.rank,)))
    partitioned_log = event_log.repartition(plan) if event_log else None
    mean_interaction_count = size.ratings / size.users

    def add_model_columns(rows: Columns) -> Columns:
        row_count = len(rows["key"])
        return (
            select_columns(rows, ["id"])
            | {IMPLICIT_FACTORS: rows["vectors"]}
            | {"count": np.full(row_count, mean_interaction_count)}
            | Popularity.create_columns(rows | {"positive": np.zeros(row_count)})
        )

    def create_table(factors: DataFrame, partitioner: RangePartitioner, id_type: str) -> KeyedTable:
        partitions = _read_factors(factors, partitioner, id_type)
        return partitioner.create_table(partitions.map(add_model_columns))

    def get_event_log() -> EventLog:
        assert partitioned_log
        return partitioned_log

    user_type, item_type = id_types
    tables = EntityTables(
        create_table(user_factors, plan.users, user_type),
        create_table(item_factors, plan.items, item_type),
    )
    parameters = ModelParameters(
        scale=RatingScale(mean=0, standard_deviation=1, min_rating=0, max_rating=0),
        ranking=FactorRanking(mode="exposure"),
        implicit_factors=ImplicitFactors(),
    )
    settings = settings.with_values(coldStartStrategy="nan")
    staleness = Staleness(fitted_pair_count=0, fitted_batch_count=0)
    return Model(
        "als", settings, id_types, size, plan, tables, parameters, staleness, get_event_log
    )


def _read_factors(
    factors: DataFrame, partitioner: RangePartitioner, id_type: str
) -> Partitioned[Columns]:
    """Return the (id, features) rows of `factors` as `vectors`, partitioned by `partitioner`."""

    def parse_table(table: pa.Table) -> list[Columns]:
        if len(table) == 0:
            return []
        labels, label_indices = encode_ids(convert_ids(table.column(0), "id", id_type))
        vectors = column_from_arrow(table.column(1).combine_chunks())
        return [labels | {"vectors": vectors[np.argsort(label_indices)]}]

    backend = get_backend(factors.sparkSession)
    parsed_tables = backend.read_chunks(factors, parse_table, is_wide=not partitioner.on_driver)
    chunks = parsed_tables.map(lambda results: (chunk for result in results for chunk in result))
    return partitioner.repartition(chunks)
