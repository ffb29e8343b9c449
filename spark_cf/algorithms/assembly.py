"""The last step of every fit: merging the trainers' tables and components into a model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import ExplicitTrainer
from spark_cf.engine.columns import Columns, select_columns
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.model.state import (
    PENDING_CHANGE_COUNT,
    FactorRanking,
    Model,
    ModelParameters,
    Staleness,
)

if TYPE_CHECKING:
    from spark_cf.algorithms.gals import ImplicitALSTrainer


def assemble_model(
    context: TrainingContext,
    ranking: FactorRanking,
    implicit_trainer: ImplicitALSTrainer | None,
    explicit_trainer: ExplicitTrainer | None,
    /,
    *extra_tables: EntityTables,
    **components: Any,
) -> Model:
    """Build the model of a finished fit.

    Args:
        context: The context of the fit.
        ranking: The ranking score of the factors.
        implicit_trainer: The source of the implicit factors, if any.
        explicit_trainer: The source of the explicit factors, if any.
        *extra_tables: Tables with the columns of `components`.
        **components: Components that have no trainer, by their field in `ModelParameters`.
    """
    learnt_tables = []
    if implicit_trainer:
        components["implicit_factors"] = implicit_trainer.component
        learnt_tables.append(implicit_trainer.tables)
    if explicit_trainer:
        components["explicit_factors"] = explicit_trainer.component
        learnt_tables.append(explicit_trainer.tables)
        ranking = ranking.replace(rating_offset=explicit_trainer.offset)
    parameters = ModelParameters(scale=context.scale, ranking=ranking, **components)

    def merge_columns(_: EntityType, rows: Columns, *learnt_rows: Columns) -> Columns:
        rows = rows | {PENDING_CHANGE_COUNT: np.zeros(len(rows["key"]), np.int64)}
        for columns in learnt_rows:
            rows |= select_columns(columns, parameters.columns)
        return rows | parameters.popularity.create_columns(rows)

    tables = context.statistics.tables.map(merge_columns, *learnt_tables, *extra_tables)
    parameters.require_finite(tables)

    event_log = context.event_log
    size = context.statistics.size
    summary = {
        "chosen": _collect_selected_settings(context, ranking, implicit_trainer, explicit_trainer),
        "lossHistory": context.training_log.loss_history,
        "warnings": context.training_log.warnings,
    }
    return Model(
        algorithm=context.algorithm,
        settings=context.settings,
        id_types=context.training_data.id_types,
        size=size,
        plan=event_log.plan,
        tables=tables,
        parameters=parameters,
        staleness=Staleness(
            fitted_pair_count=size.ratings, fitted_batch_count=len(event_log.batch_log.batches)
        ),
        get_event_log=lambda: event_log,
        summary=summary | context.training_data.row_counts,
    )


def _collect_selected_settings(
    context: TrainingContext,
    ranking: FactorRanking,
    implicit_trainer: ImplicitALSTrainer | None,
    explicit_trainer: ExplicitTrainer | None,
) -> dict[str, Any]:
    """Return `summary.chosen`: the values that the fit used, by setting name."""
    selected_settings: dict[str, Any] = {}
    if implicit_trainer:
        names = ("rank", "maxIter", "regParam")
        if explicit_trainer:
            names = ("exposureRank", "exposureIter", "exposureRegParam")
        values = (
            implicit_trainer.rank,
            implicit_trainer.iteration_count,
            float(implicit_trainer.regularization),
        )
        selected_settings |= zip(names, values, strict=True)
    if explicit_trainer:
        selected_settings |= explicit_trainer.get_selected_settings()
    if implicit_trainer and explicit_trainer:
        selected_settings["likingWeight"] = ranking.rating_weight
    if implicit_trainer:
        selected_settings["popularityWeight"] = ranking.popularity_weight
    selected_settings |= context.training_log.selected_settings
    selected_settings["placement"] = context.event_log.plan.placement
    selected_settings["numPartitions"] = context.event_log.events.partition_count
    return selected_settings
