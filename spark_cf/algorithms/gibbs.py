"""Bayesian matrix factorisation by Gibbs sampling, with the implicit factors as side information.

A row's factors and bias are Gaussian with mean Wᵀf and precision Λ, where f are its side features.
A rating's noise has precision τ. For the users and then for the items, each sweep draws W and Λ
(`gibbs_prior`) and then every row. It then draws τ. The model is the average of the samples after
the burn-in (`gibbs_average`). Draws depend only on the seed, the sweep and the row's key.
"""

from __future__ import annotations

import numpy as np

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import MIN_NOISE_VARIANCE, ExplicitTrainer
from spark_cf.algorithms.gibbs_average import SampleAverage
from spark_cf.algorithms.gibbs_prior import NormalWishartPrior, fit_feature_map
from spark_cf.algorithms.initialisation import initialise_explicit_factors
from spark_cf.engine.blocks import LOSS, CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType, KeyedTable
from spark_cf.kernels.hashing import draw_normal
from spark_cf.kernels.least_squares import GibbsDraw
from spark_cf.model.explicit_factors import ExplicitFactors, solve_factors_and_biases
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.settings import RatingSettings

_MAX_BURN_IN_SWEEPS = 10
_HOLDOUT_VARIANCE_RATIO = 1.25  # estimates the holdout MSE from the sampled noise variance


class GibbsSampler(ExplicitTrainer):
    """Samples explicit factors. It has no hyperparameters to select, so it uses no holdout."""

    # Only later updates use these penalties.
    row_prior_precision = 14.0
    rating_prior_precision = 0.04
    learns_offset = False  # the prior mean has an intercept

    def __init__(self, context: TrainingContext, settings: RatingSettings) -> None:
        super().__init__(context, settings)
        statistics = context.statistics
        self.rank = settings.rank or get_default_rank(statistics.rated_count)
        row_count = statistics.size.users + statistics.size.items
        self._ratings_per_row = statistics.rated_count / row_count
        self._feature_maps: dict[EntityType, list[list[float]]] | None = None

    def sample_posterior(self, implicit_tables: EntityTables) -> None:
        """Run the chain, and set `tables` to the average of its samples."""
        context = self.context
        ratings = context.ratings
        seed = self.settings.seed
        rating_count = context.statistics.rated_count
        sweep_count = self.settings.maxIter or _get_default_sweep_count(
            rating_count, self._ratings_per_row
        )
        burn_in_count = min(_MAX_BURN_IN_SWEEPS, sweep_count // 3)

        side_tables = context.count_tables.select("count").join(
            implicit_tables.select(IMPLICIT_FACTORS)
        )
        user_prior = NormalWishartPrior.from_table("user", side_tables.users)
        item_prior = NormalWishartPrior.from_table("item", side_tables.items)
        users, items = initialise_explicit_factors(self.tables, self.rank, seed)
        average = SampleAverage(self.tables, self.rank, sweep_count - burn_in_count)
        tau = 1 / self.noise_variance

        for sweep in range(sweep_count):
            rng = np.random.default_rng([seed % 2**64, sweep])
            users = self._draw_rows(ratings.get_user_blocks(), users, items, user_prior, tau, rng)
            items = self._draw_rows(ratings.get_item_blocks(), items, users, item_prior, tau, rng)
            (weighted_loss,) = items.aggregate(LOSS)
            squared_error_sum = max(weighted_loss, 0) / tau
            tau = rng.gamma(1 + rating_count / 2) / (1 + squared_error_sum / 2)
            if sweep >= burn_in_count:
                average.add_sample(EntityTables(users, items))
            self.record_iteration(squared_error_sum, hide_holdout=False)

        self.tables = average.tables
        self.noise_variance = float(np.clip(_HOLDOUT_VARIANCE_RATIO / tau, MIN_NOISE_VARIANCE, 1))
        self._feature_maps = {
            "user": fit_feature_map(self.tables.users, side_tables.users),
            "item": fit_feature_map(self.tables.items, side_tables.items),
        }

    def _draw_rows(
        self,
        blocks: PartitionedBlocks,
        source: KeyedTable,
        destination: KeyedTable,
        prior: NormalWishartPrior,
        noise_precision: float,
        rng: np.random.Generator,
    ) -> KeyedTable:
        """Draw W and Λ, and then every row of `source` given `destination`."""
        weights, prior_precision = prior.draw_parameters(source, rng)
        precision_weights = (weights @ prior_precision).astype(np.float32)
        salt = (self.settings.seed, self.iteration_count, prior.entity == "item")
        overrelaxation = _get_overrelaxation(self._ratings_per_row)

        def draw_block(block: CsrBlock, rows: Columns, fixed_rows: Columns) -> Columns:
            noise = draw_normal(block.row_keys, len(prior_precision), *salt)
            previous_sample = np.c_[rows["factors"], rows["bias"]]
            return solve_factors_and_biases(
                block,
                fixed_rows,
                offset=0.0,
                draw=GibbsDraw(noise, previous_sample, overrelaxation),
                gram_matrices=prior_precision[None],
                right_hand_side=rows["features"] @ precision_weights,
                row_scale=noise_precision * block.row_scale,
            )

        return blocks.solve_rows(draw_block, (prior.features, source), destination)

    @property
    def component(self) -> ExplicitFactors:
        """The model component, whose feature maps give later updates their prior means."""
        return super().component.replace(feature_maps=self._feature_maps)

    def get_selected_settings(self) -> dict[str, float]:
        """Return this trainer's entries of `summary.chosen`."""
        return {"rank": self.rank, "maxIter": self.iteration_count}


def get_default_rank(rating_count: int) -> int:
    """Return a rank that, with the bias, fills whole SIMD vectors."""
    if 300_000 <= rating_count <= 3_000_000:
        return 39
    return 31 if rating_count >= 30_000 else 7


def _get_default_sweep_count(rating_count: int, ratings_per_row: float) -> int:
    """Return more sweeps for sparser data, where the priors converge slower, up to a cost limit."""
    max_sweeps = np.clip(4e8 / rating_count, 40, 200)
    return int(np.clip(500 / ratings_per_row**0.5, 35, max_sweeps))


def _get_overrelaxation(ratings_per_row: float) -> float:
    """Return the negative correlation of successive draws.

    It cancels their errors, but slows the convergence of the priors, on which sparse data depends.
    """
    return min(0.6, ratings_per_row / 50)
