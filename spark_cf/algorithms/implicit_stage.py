"""GALS as one stage of an algorithm that predicts ratings, configured by `exposure*` settings."""

from typing import Any

from spark_cf.algorithms.assembly import assemble_model
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import ExplicitTrainer
from spark_cf.algorithms.gals import ImplicitALSTrainer
from spark_cf.algorithms.hyperparameters.implicit_als import get_default_rank
from spark_cf.algorithms.hyperparameters.ranking_weights import select_ranking
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.model.component import ModelComponent
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.state import Model
from spark_cf.settings import RatingSettings


def fit_implicit_stage(
    context: TrainingContext, settings: RatingSettings, default_rank: int | None = None
) -> ImplicitALSTrainer:
    """Train GALS with the holdout excluded. The caller then calls `fit_on_all_data`."""
    trainer = ImplicitALSTrainer(context, settings.exposureRank or default_rank)
    trainer.fit_with_holdout(settings.exposureIter, settings.exposureRegParam)
    return trainer


def fit_with_implicit_ranking(
    explicit_trainer: ExplicitTrainer, *extra_tables: EntityTables, **components: Any
) -> Model:
    """Train a rating model that is independent of GALS, and GALS too if the ranking needs it.

    `extra_tables` and `components` are passed to `assemble_model`.
    """
    context = explicit_trainer.context
    settings = explicit_trainer.settings
    explicit_trainer.fit_with_holdout()
    implicit_trainer = None
    if settings.ranking != "rating":
        implicit_trainer = fit_implicit_stage(context, settings)
    ranking = select_ranking(context, implicit_trainer, explicit_trainer)
    if implicit_trainer:
        implicit_trainer.fit_on_all_data()
    explicit_trainer.fit_on_all_data()
    return assemble_model(
        context, ranking, implicit_trainer, explicit_trainer, *extra_tables, **components
    )


def get_implicit_stage_ranks(
    settings: RatingSettings, rating_count: int
) -> dict[type[ModelComponent], int]:
    """Return the rank of the implicit factors that `fit_with_implicit_ranking` would train."""
    if settings.ranking == "rating":
        return {}
    return {ImplicitFactors: settings.exposureRank or get_default_rank(rating_count)}
