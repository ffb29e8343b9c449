"""Import of an MLlib ALSModel as a model that gives the same scores and updates by ALS."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.recommendation import ALSModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_cf.algorithms.context import TrainingData, logger
from spark_cf.algorithms.incremental import IncrementalUpdate, solve_changed_rows
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.columns import Columns, filter_rows
from spark_cf.engine.keyed_table import ENTITY_TYPES, EntityType
from spark_cf.errors import InputError
from spark_cf.ml.als_adapter import build_model_from_factors
from spark_cf.ml.als_settings import ALSSettings, UserSample, infer_als_settings
from spark_cf.ml.model import CFModel
from spark_cf.model.confidence import ConfidenceFunction
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.state import Model, ModelParameters
from spark_cf.spark.dataframes import (
    DataFrameOrTable,
    quote_column,
    require_server_access,
    to_dataframe_or_table,
    to_row_source,
    to_spark_dataframe,
)
from spark_cf.spark.hadoop import escape_glob, resolve_location
from spark_cf.spark.internals import SPARK_ERRORS
from spark_cf.spark.operation import operation_scope
from spark_cf.spark.sessions import get_backend, get_or_create_session
from spark_cf.training.fit import prepare_training_data

_SAMPLE_USER_COUNT = 60
_ZERO_BIAS_L2 = 1e9  # A penalty large enough to keep every bias at zero, as ALS has none.
_INHERITED_PARAMS = ("userCol", "itemCol", "predictionCol")


def from_als(
    als: ALSModel | str | os.PathLike[str],
    ratings: Any,
    *,
    regParam: float | None = None,
    implicitPrefs: bool | None = None,
    alpha: float | None = None,
    **settings: Any,
) -> CFModel:
    """Convert an MLlib ALSModel to a `CFModel` that gives the same scores.

    MLlib does not save `regParam`, `implicitPrefs` or `alpha`. Unless `regParam` is passed, they
    are inferred from the factors and `ratings`.

    Args:
        als: The ALSModel, or the path of a saved one.
        ratings: The ratings that it was trained on: a Spark or pandas DataFrame or an Arrow table.
        regParam: The value that it was trained with.
        implicitPrefs: The value that it was trained with.
        alpha: The value that it was trained with.
        **settings: Settings of EIFCF, or of GALS for implicit feedback, such as `ratingCol`.

    Returns:
        The model. `summary.als` has the three MLlib settings.

    Raises:
        InputError: `als` cannot be loaded, `ratings` does not match it, or a setting is invalid.
    """
    rows = to_dataframe_or_table(ratings, "The ratings")
    spark = rows.sparkSession if isinstance(rows, DataFrame) else get_or_create_session()
    als_model = als if isinstance(als, ALSModel) else load_als_model(spark, als)
    inherited_settings = {name: als_model.getOrDefault(name) for name in _INHERITED_PARAMS}
    als_values = {"regParam": regParam, "implicitPrefs": implicitPrefs, "alpha": alpha}
    with operation_scope():
        state = import_als_model(spark, als_model, rows, als_values, inherited_settings | settings)
        return CFModel(state)


def load_als_model(spark: SparkSession, path: str | os.PathLike[str]) -> ALSModel:
    """Load the ALSModel saved at `path`. Raise `InputError` if there is none."""
    location = resolve_location(spark, path)
    if not location.exists():
        raise InputError(f"There is no saved ALSModel at {path}: the path does not exist.")
    metadata_files = [entry.location for entry in (location / "metadata" / "part-*").glob()]
    require_server_access(spark, metadata_files, "An ALSModel can only be loaded by Spark.")
    try:
        return ALSModel.load(escape_glob(location.uri))
    except SPARK_ERRORS as error:
        raise InputError(
            f"{path} cannot be read as a saved ALSModel. In a saved pipeline, it is in stages/."
        ) from error


def import_als_model(
    spark: SparkSession,
    als_model: ALSModel,
    rows: DataFrameOrTable,
    als_values: dict[str, Any],
    setting_values: dict[str, Any],
    source_names: Sequence[str] = (),
) -> Model:
    """Return a model with the factors of `als_model` and `rows` as its event log.

    `als_values` has the fields of `ALSSettings`, with None for those to infer. `setting_values`
    has spark-cf's settings.
    """
    cold_start_strategy = als_model.getColdStartStrategy().lower()
    default_values = {"ratingCol": "rating", "coldStartStrategy": cold_start_strategy}
    setting_values = default_values | setting_values
    als_settings = _resolve_als_settings(spark, als_model, rows, als_values, setting_values)
    algorithm = ALGORITHMS["gals" if als_settings.implicitPrefs else "eifcf"]
    if als_settings.implicitPrefs:
        setting_values.setdefault("weightCol", setting_values["ratingCol"])
    settings = algorithm.settings_class.from_dict(setting_values)

    backend = get_backend(spark)
    source = to_row_source(rows, "The ratings")
    training_data = prepare_training_data(
        backend, source, algorithm, settings, source_names=source_names
    )
    statistics = training_data.event_log.statistics
    if algorithm.predicts_ratings and not statistics.rated_count:
        raise InputError(f"There are no ratings in column '{settings.ratingCol}'. Set ratingCol.")
    if als_model.rank > max(algorithm.get_ranks(settings, statistics.size.ratings).values()):
        # The execution plan reserved memory for a lower rank.
        settings = settings.with_values(rank=als_model.rank)
        plan = algorithm.plan_execution(backend, statistics.size, settings)
        training_data = replace(training_data, event_log=training_data.event_log.repartition(plan))

    rating_unit = 1.0 if algorithm.predicts_ratings else None
    model = build_model_from_factors(
        training_data, als_model.userFactors, als_model.itemFactors, rating_unit
    )
    model = replace(
        model,
        algorithm=algorithm.name,
        settings=settings.with_values(weightCol=training_data.weight_column),
        parameters=_apply_als_objective(model.parameters, als_settings),
    )
    model = model.with_selected_settings(rank=als_model.rank).with_summary(als=asdict(als_settings))
    return _solve_new_ids(model, als_model, training_data)


def _resolve_als_settings(
    spark: SparkSession,
    als_model: ALSModel,
    rows: DataFrameOrTable,
    als_values: dict[str, Any],
    setting_values: dict[str, Any],
) -> ALSSettings:
    """Validate `als_values`, and infer the missing ones unless `regParam` is set."""
    explicit_values = {name: value for name, value in als_values.items() if value is not None}
    if any(not 0 <= value < np.inf for value in explicit_values.values()):
        raise InputError(f"regParam and alpha must be finite and at least 0: {explicit_values}.")
    if "regParam" in explicit_values:
        return ALSSettings(**explicit_values)
    source = to_row_source(rows, "The ratings")
    column_names = [
        setting_values.get("userCol", "user"),
        setting_values.get("itemCol", "item"),
        setting_values["ratingCol"],
    ]
    # Like MLlib, treat every rating as 1 if there is no rating column.
    columns = [
        quote_column(source.resolve_column(name)) if name else F.lit(1.0) for name in column_names
    ]
    ratings = to_spark_dataframe(spark, rows).select(columns).toDF("user", "item", "rating")
    item_gram = _compute_item_gram(als_model)
    inferred_settings = infer_als_settings(_sample_users(als_model, ratings), item_gram)
    if inferred_settings is None:
        raise InputError(
            "The ratings do not match the ALSModel's factors, so its training settings cannot be "
            "inferred. Pass the ratings that it was trained on, with the same ids. To use these "
            "ratings, pass regParam, and implicitPrefs and alpha if it had them (--reg-param, "
            "--implicit-prefs, --alpha)."
        )
    return replace(inferred_settings, **explicit_values)


def _compute_item_gram(als_model: ALSModel) -> np.ndarray:
    """Return YᵀY, where Y holds the vectors of all items."""
    rank = als_model.rank

    def compute_chunk_gram(table: pa.Table) -> np.ndarray:
        vectors = table["features"].combine_chunks().flatten().to_numpy().reshape(-1, rank)
        return vectors.T.astype(float) @ vectors

    source = to_row_source(als_model.itemFactors, "The factors")
    chunk_grams = source.map_chunks({"features": "features"}, compute_chunk_gram)
    item_gram: Any = chunk_grams.map(sum).reduce(np.add)
    return item_gram


def _sample_users(als_model: ALSModel, ratings: DataFrame) -> list[UserSample]:
    """Collect the vectors and `ratings` (user, item, rating) of a fixed sample of users."""
    users = als_model.userFactors.toDF("user", "user_vector")
    sampled_users = users.orderBy(F.hash("user")).limit(_SAMPLE_USER_COUNT)
    items = als_model.itemFactors.toDF("item", "item_vector")
    # MLlib accepts ids of any numeric type, and spark-cf's readers may return them as strings.
    casts = [f"try_cast({name} as double) {name}" for name in ratings.columns]
    numeric_ratings = ratings.selectExpr(*casts).dropna()
    joined = numeric_ratings.join(sampled_users, "user", "inner").join(items, "item", "inner")
    sample: Any = joined.toPandas()
    return [
        UserSample(
            user_vector=np.array(user_rows["user_vector"].iloc[0], float),
            item_vectors=np.stack(user_rows["item_vector"], dtype=float),
            ratings=user_rows["rating"].to_numpy(float),
        )
        for _, user_rows in sample.groupby("user")
    ]


def _apply_als_objective(parameters: ModelParameters, settings: ALSSettings) -> ModelParameters:
    """Set the penalties and confidence so that updates solve MLlib's equations."""
    if parameters.explicit_factors is None:
        implicit_factors = ImplicitFactors(
            missing_weight=1,
            confidence=ConfidenceFunction(scaling="linear", alpha=settings.alpha),
            l2_per_interaction=settings.regParam,
        )
        return parameters.replace(implicit_factors=implicit_factors)
    # Ratings are divided by their standard deviation, and the factors by its square root.
    explicit_factors = parameters.explicit_factors.replace(
        l2_per_rating=settings.regParam / parameters.scale.standard_deviation,
        bias_l2=dict.fromkeys(ENTITY_TYPES, _ZERO_BIAS_L2),
    )
    scale = parameters.scale.replace(clips_predictions=False)
    return parameters.replace(scale=scale, explicit_factors=explicit_factors)


def _solve_new_ids(model: Model, als_model: ALSModel, training_data: TrainingData) -> Model:
    """Solve the users and items that `als_model` does not have, leaving the others unchanged."""
    component = ExplicitFactors if model.predicts_ratings else ImplicitFactors
    factor_column = component.columns[0]

    def select_trained_rows(_: EntityType, rows: Columns) -> Columns:
        return filter_rows(rows, rows[factor_column].any(axis=1))

    trained_tables = model.tables.map(select_trained_rows)
    trained_counts = [table.sum(lambda rows: (len(rows["key"]),))[0] for table in trained_tables]
    model = model.with_summary(warnings=_check_id_coverage(als_model, trained_counts))
    if trained_counts == [model.size.users, model.size.items]:
        return model
    event_log = training_data.event_log
    # With an empty change set, a rollback solves only the rows that the tables lack.
    update = IncrementalUpdate(
        replace(model, tables=trained_tables), event_log.diff_from(event_log), is_rollback=True
    )
    return solve_changed_rows(update)


def _check_id_coverage(als_model: ALSModel, matched_counts: list[int]) -> list[str]:
    """Log and return warnings about users and items of `als_model` that have no ratings.

    Raises:
        InputError: One of `matched_counts`, for users and then items, is zero.
    """
    warnings = []
    factor_dataframes = (als_model.userFactors, als_model.itemFactors)
    for entity, matched_count, factors in zip(
        ENTITY_TYPES, matched_counts, factor_dataframes, strict=True
    ):
        if matched_count == 0:
            raise InputError(
                f"No {entity} id in the ratings is in the ALSModel. Pass ratings with the ids that "
                "it was trained on."
            )
        nonzero_count = factors.where(F.exists("features", lambda value: value != 0)).count()
        if omitted_count := nonzero_count - matched_count:
            warning = (
                f"{omitted_count:,} of the ALSModel's {entity}s have no ratings and are left out."
            )
            logger.warning("%s", warning)
            warnings.append(warning)
    return warnings
