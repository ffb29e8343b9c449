"""CF-cluMA: collaborative filtering by clustered matrix approximation.

Zhang Wen, Cui Yangbo, Li Jian and Chen Jindong, "Collaborative filtering recommendation based on
clustered matrix approximation" (in Chinese).

1. Co-cluster users and items, which divides the matrix R into blocks R_ab.
2. Take a truncated SVD of each dense block.
3. Orthonormalise the left vectors of each block row into U_a, and the right vectors of each block
   column into V_b. With the core S_ab = U_aᵀ R_ab V_b over all blocks, predict U_a S_ab V_bᵀ.

Read literally, missing cells are zeros and every prediction is far too low. So by default R holds
ratings minus biases, and the result initialises ALS sweeps on the known ratings.
"""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.cluma.block_svd import compute_block_svds
from spark_cf.algorithms.cluma.coclustering import assign_coclusters
from spark_cf.algorithms.cluma.core_matrix import (
    compute_core,
    factorise_core,
    orthonormalise_by_cluster,
    validate_block_rank,
)
from spark_cf.algorithms.cluma.grid import BlockGrid, ResidualMatrix
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_als import ExplicitALSTrainer, get_default_rank
from spark_cf.algorithms.explicit_trainer import ExplicitTrainer
from spark_cf.algorithms.implicit_stage import fit_with_implicit_ranking, get_implicit_stage_ranks
from spark_cf.algorithms.initialisation import (
    initialise_explicit_factors,
    perturb_explicit_factors,
)
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.model.clusters import CoClusters
from spark_cf.model.component import ModelComponent
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.model.state import Model
from spark_cf.settings import CluMASettings


def fit_cluma(context: TrainingContext, settings: CluMASettings) -> Model:
    """Run step 1, and then train with steps 2 and 3 as the model or as its initialisation."""
    size = context.statistics.size
    cluster_count = min(settings.numClusters, size.users, size.items)
    clusters = assign_coclusters(context, cluster_count, is_literal=settings.method == "literal")
    grid = BlockGrid.from_clusters(
        context.ratings.get_user_blocks(), clusters, cluster_count, settings.densityThreshold
    )
    trainer: ExplicitTrainer
    if settings.method == "refined":
        trainer = _create_refinement_trainer(context, settings, grid)
    else:
        trainer = _ApproximationTrainer(context, settings, grid)
    coclusters = CoClusters(blocks=grid.to_records())
    return fit_with_implicit_ranking(trainer, clusters, clusters=coclusters)


def approximate_matrix(
    residuals: ResidualMatrix, settings: CluMASettings, rank: int | None
) -> EntityTables:
    """Run steps 2 and 3. Return factors whose products are U S Vᵀ, truncated to `rank` if set."""
    block_rank = validate_block_rank(residuals.grid, settings.blockRank)
    singular_vectors = compute_block_svds(residuals, block_rank, settings.seed)
    bases = orthonormalise_by_cluster(residuals, singular_vectors)
    core = compute_core(residuals, bases)
    return factorise_core(core, bases, residuals.grid.cluster_count, rank)


def get_ranks(settings: CluMASettings, rating_count: int) -> dict[type[ModelComponent], int]:
    """Return the rank of each component that a fit would create."""
    if settings.method == "refined":
        default_rank = get_default_rank(rating_count)
    else:
        default_rank = settings.numClusters * settings.blockRank
    implicit_ranks = get_implicit_stage_ranks(settings, rating_count)
    return implicit_ranks | {ExplicitFactors: settings.rank or default_rank}


def _create_refinement_trainer(
    context: TrainingContext, settings: CluMASettings, grid: BlockGrid
) -> ExplicitALSTrainer:
    """Return an ALS trainer that is initialised according to `settings.start`."""
    trainer = ExplicitALSTrainer(context, settings)
    rank = settings.rank or get_default_rank(context.statistics.rated_count)
    context.training_log.selected_settings["rank"] = rank
    if settings.start == "random":
        trainer.tables = initialise_explicit_factors(trainer.tables, rank, settings.seed)
    else:
        residuals = _subtract_biases(trainer, grid, hide_holdout=True)
        approximation = approximate_matrix(residuals, settings, rank)
        trainer.tables = perturb_explicit_factors(approximation, rank, settings.seed)
    return trainer


def _subtract_biases(
    trainer: ExplicitTrainer, grid: BlockGrid, hide_holdout: bool
) -> ResidualMatrix:
    """Return R: the standardised ratings minus the offset and biases of `trainer`."""
    return ResidualMatrix(
        blocks=trainer.context.ratings.get_user_blocks(hide_holdout),
        tables=grid.clusters.join(trainer.tables),
        offset=np.float32(trainer.offset),
        grid=grid,
    )


class _ApproximationTrainer(ExplicitTrainer):
    """Uses the approximation as the model. The ranking weights are selected with the biases."""

    settings: CluMASettings
    learns_offset = False

    def __init__(self, context: TrainingContext, settings: CluMASettings, grid: BlockGrid) -> None:
        super().__init__(context, settings)
        self._grid = grid

    def fit_with_holdout(self) -> None:
        """Do nothing: there are no hyperparameters to select."""

    def fit_on_all_data(self) -> None:
        """Approximate the raw ratings if the method is literal, and otherwise the residuals."""
        if self.settings.method == "literal":
            scale = self.context.scale
            self.tables = self.tables.map(lambda _, rows: {"bias": 0 * rows["bias"]})
            self.offset = -scale.mean / scale.standard_deviation  # the z-score of a rating of 0
        else:
            self.tables = self.refit_biases().tables
        residuals = _subtract_biases(self, self._grid, hide_holdout=False)
        self.tables = approximate_matrix(residuals, self.settings, self.settings.rank)

    def get_selected_settings(self) -> dict[str, float]:
        """Return no entries for `summary.chosen`."""
        return {}
