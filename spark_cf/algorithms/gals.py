"""GALS: weighted alternating least squares on implicit feedback. It is also stage one of EIFCF.

R. Pan and M. Scholz, "Mind the gaps: weighting the unknown in large-scale one-class collaborative
filtering", KDD 2009.

With A_ui = 1 for an interaction and 0 otherwise, minimise over all cells

    Σ W_ui [(A_ui − P_u·Q_i)² + λ(|P_u|² + |Q_i|²)]

where W_ui is the confidence of an interaction, and X_u·Y_i for a missing cell. Fixing Q leaves one
least-squares problem per user, and fixing P one per item. `model.implicit_factors` states and
solves their normal equations.
"""

from __future__ import annotations

from spark_cf.algorithms import item_aggregation
from spark_cf.algorithms.assembly import assemble_model
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.hyperparameters import implicit_als
from spark_cf.algorithms.hyperparameters.ranking_weights import select_ranking
from spark_cf.algorithms.initialisation import initialise_implicit_factors
from spark_cf.engine.blocks import LOSS
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.errors import InputError
from spark_cf.model.component import ModelComponent
from spark_cf.model.implicit_factors import MISSING_WEIGHTS, REGULARIZATION_LOSS, ImplicitFactors
from spark_cf.model.state import Model
from spark_cf.settings import GALSSettings

_MAX_EXACT_RANK = 8  # up to this rank, Cholesky costs little more than conjugate gradient
_MAX_MISSING_WEIGHT_RANK = 32


def fit_gals(context: TrainingContext, settings: GALSSettings) -> Model:
    """Select the unset hyperparameters on a holdout, then finish training on all the data."""
    trainer = ImplicitALSTrainer(context, settings.rank, settings.solver)
    trainer.fit_with_holdout(settings.maxIter, settings.regParam)
    ranking = select_ranking(context, trainer, None)
    trainer.fit_on_all_data()
    context.training_log.selected_settings["solver"] = "exact" if trainer.is_exact else "cg"
    return assemble_model(context, ranking, trainer, None)


def run_als_iteration(
    context: TrainingContext,
    component: ImplicitFactors,
    tables: EntityTables,
    cg_steps: int | None,
    hide_holdout: bool,
) -> EntityTables:
    """Solve P with Q fixed, and then Q with P fixed. If `cg_steps` is None, solve exactly."""
    user_blocks = context.interactions.get_user_blocks(hide_holdout)
    users = component.solve_half_iteration(user_blocks, tables.users, tables.items, cg_steps)
    item_blocks = context.interactions.get_item_blocks(hide_holdout)
    items = component.solve_half_iteration(item_blocks, tables.items, users, cg_steps)
    return EntityTables(users, items)


class ImplicitALSTrainer:
    """Trains implicit factors in two phases: `fit_with_holdout`, then `fit_on_all_data`."""

    def __init__(self, context: TrainingContext, rank: int | None, solver: str = "auto") -> None:
        size = context.statistics.size
        settings = context.settings
        self.context = context
        self.rank = rank or implicit_als.get_default_rank(size.ratings)
        self.is_exact = solver == "exact" or (solver == "auto" and self.rank <= _MAX_EXACT_RANK)
        self.regularization = 0.0
        self.iteration_count = 0
        self._final_iteration_count = 0
        self._component = ImplicitFactors(
            confidence=context.confidence,
            missing_weight=settings.missingWeight,
            missing_scheme=settings.missingScheme,
            mean_counts={"user": size.ratings / size.users, "item": size.ratings / size.items},
            missing_weight_rank=_infer_missing_weight_rank(context),
        )
        self.tables = initialise_implicit_factors(
            self._component, context.count_tables, self.rank, settings.seed
        )

    @property
    def component(self) -> ImplicitFactors:
        """The model component, with the current λ."""
        return self._component.replace(regularization=float(self.regularization))

    def run_iteration(self, hide_holdout: bool) -> float:
        """Run one iteration, and return the objective per interaction."""
        context = self.context
        cg_steps = None
        if not self.is_exact:
            cg_steps = implicit_als.get_cg_step_count(context, is_final=not hide_holdout)
        can_aggregate = cg_steps or self.rank <= _MAX_EXACT_RANK
        if context.plan.aggregates_by_item and can_aggregate:
            iterate = item_aggregation.run_als_iteration
        else:
            iterate = run_als_iteration
        self.tables = iterate(context, self.component, self.tables, cg_steps, hide_holdout)
        self.iteration_count += 1
        (item_loss,) = self.tables.items.aggregate(LOSS)
        (user_l2_loss,) = self.tables.users.aggregate(REGULARIZATION_LOSS)
        return (item_loss + user_l2_loss) / context.statistics.size.ratings

    def fit_with_holdout(self, total_iterations: int | None, regularization: float | None) -> None:
        """Train with the holdout excluded. An argument that is None is selected on the holdout."""
        max_iterations, self._final_iteration_count = implicit_als.split_iterations(
            self.context, total_iterations
        )
        implicit_als.train_and_select(
            self, max_iterations, regularization, stops_early=total_iterations is None
        )
        self.tables = self.tables.persist()

    def fit_on_all_data(self) -> None:
        """Run the remaining iterations with the holdout included."""
        for _ in range(self._final_iteration_count):
            loss = self.run_iteration(hide_holdout=False)
            self.context.training_log.record_iteration(implicit_als.IMPLICIT_STAGE, loss)
        self.tables = self.tables.persist()


def get_ranks(settings: GALSSettings, rating_count: int) -> dict[type[ModelComponent], int]:
    """Return the rank of each component that a fit would create."""
    return {ImplicitFactors: settings.rank or implicit_als.get_default_rank(rating_count)}


def _infer_missing_weight_rank(context: TrainingContext) -> int:
    """Return the length of the vectors in userWeightCol and itemWeightCol, or 1 without them."""
    if not (context.settings.userWeightCol or context.settings.itemWeightCol):
        return 1

    def list_lengths(rows: Columns) -> tuple[list[int]]:
        return ([rows[MISSING_WEIGHTS].shape[1]] if MISSING_WEIGHTS in rows else [],)

    lengths = {length for table in context.count_tables for length in table.sum(list_lengths)[0]}
    if len(lengths) > 1 or not 1 <= max(lengths) <= _MAX_MISSING_WEIGHT_RANK:
        raise InputError(
            "userWeightCol and itemWeightCol need lists of one length, from 1 to "
            f"{_MAX_MISSING_WEIGHT_RANK}; got lengths {sorted(lengths)}."
        )
    return max(lengths)
