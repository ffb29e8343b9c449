"""Inc++: biased matrix factorisation that is updated batch by batch.

Wu Mei, Ding Yitong and Zhao Jianli, "Improved incremental static combined collaborative filtering
method" (in Chinese).

A new rating is in region A (new user), B (new item), C (both new) or D (both known). As published:

1. Regions A to C train the new rows of the static model. IncRMF stops here.
2. The dynamic model trains on the batch and on the stored ratings between the batch's users and
   items. A filter skips a row once it has been trained `trainLimit` times in an epoch.
3. The prediction is a weighted sum of both models.
4. After enough changes, everything is refitted.

The default solver replaces steps 1 to 3 with `incremental.solve_changed_rows`, which stays much
closer to a full refit.
"""

from __future__ import annotations

from dataclasses import replace

from spark_cf.algorithms.context import TrainingContext, TrainingData
from spark_cf.algorithms.explicit_als import ExplicitALSTrainer, get_default_rank
from spark_cf.algorithms.implicit_stage import fit_with_implicit_ranking, get_implicit_stage_ranks
from spark_cf.algorithms.incremental import IncrementalUpdate, solve_changed_rows
from spark_cf.algorithms.initialisation import initialise_explicit_factors
from spark_cf.algorithms.sgd_trainer import SGDTrainer
from spark_cf.algorithms.static_dynamic import (
    combine_models,
    replace_explicit_factors,
    train_dynamic_model,
    train_static_model,
)
from spark_cf.model.component import ModelComponent
from spark_cf.model.explicit_factors import ExplicitFactors, StaticDynamicFactors
from spark_cf.model.state import Model
from spark_cf.settings import IncPlusPlusSettings


def update_incpp(update: IncrementalUpdate) -> Model:
    """Apply one batch of changes."""
    settings = update.previous_model.settings
    assert isinstance(settings, IncPlusPlusSettings)
    if _needs_refresh(update, settings):
        return _refresh_model(update, settings)
    if settings.solver == "exact":
        return solve_changed_rows(update)

    static_tables = train_static_model(update, settings)
    if settings.solver == "incrmf":
        tables = replace_explicit_factors(update.tables, static_tables)
        skipped_steps = 0
    else:
        dynamic_tables, skipped_steps = train_dynamic_model(update, settings, static_tables)
        tables = combine_models(update.tables, static_tables, dynamic_tables, settings.staticWeight)
    # The implicit factors are not part of the paper, and are re-solved as in any other model.
    model = solve_changed_rows(update, tables, skipped_component=ExplicitFactors)
    return model.with_last_update(update.change_counts | {"stepsSkipped": skipped_steps})


def fit_incpp(context: TrainingContext, settings: IncPlusPlusSettings) -> Model:
    """Fit the initial model. With solver="sgd", the static and dynamic models are copies of it."""
    rank = settings.rank or get_default_rank(context.statistics.rated_count)
    context.training_log.selected_settings["rank"] = rank
    if settings.solver == "exact":
        trainer = ExplicitALSTrainer(context, settings)
        trainer.tables = initialise_explicit_factors(trainer.tables, rank, settings.seed)
        return fit_with_implicit_ranking(trainer)

    model = fit_with_implicit_ranking(SGDTrainer(context, settings, rank))
    if settings.solver == "incrmf":
        return model
    return replace(
        model,
        tables=combine_models(model.tables, model.tables, model.tables, settings.staticWeight),
        parameters=model.parameters.replace(static_and_dynamic=StaticDynamicFactors()),
    )


def get_ranks(settings: IncPlusPlusSettings, rating_count: int) -> dict[type[ModelComponent], int]:
    """Return the rank of each component that a fit would create."""
    rank = settings.rank or get_default_rank(rating_count)
    implicit_ranks = get_implicit_stage_ranks(settings, rating_count)
    if settings.solver == "sgd":
        return implicit_ranks | {StaticDynamicFactors: rank, ExplicitFactors: 2 * rank}
    return implicit_ranks | {ExplicitFactors: rank}


def _needs_refresh(update: IncrementalUpdate, settings: IncPlusPlusSettings) -> bool:
    if not settings.refresh or update.is_rollback:
        return False
    staleness = update.staleness
    threshold = settings.refreshAfter or settings.refreshShare * staleness.fitted_pair_count
    return staleness.change_count >= threshold and update.event_log.statistics.rated_count > 0


def _refresh_model(update: IncrementalUpdate, settings: IncPlusPlusSettings) -> Model:
    """Refit on the whole updated event log."""
    previous_model = update.previous_model
    training_data = TrainingData.from_model(previous_model, update.event_log)
    model = fit_incpp(TrainingContext(training_data, previous_model.algorithm, settings), settings)
    return model.with_last_update(update.change_counts | {"refreshed": True})
