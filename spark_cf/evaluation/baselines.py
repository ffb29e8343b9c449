"""The baselines that are ordinary `Model`s: popularity, trending and biases."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spark_cf.algorithms.assembly import assemble_model
from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import ExplicitTrainer
from spark_cf.algorithms.registry import Algorithm
from spark_cf.engine.columns import Columns, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.kernels.hashing import draw_uniform
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS, ImplicitFactors
from spark_cf.model.state import FactorRanking, Model
from spark_cf.settings import RatingSettings, Settings

_HALF_LIFE_FRACTION = 0.02  # of all interactions, so that no unit of time is assumed
_TIMESTAMP_SAMPLE_SIZE = 10_000


def get_timestamps(interactions: CooMatrix) -> np.ndarray:
    """Return each interaction's latest timestamp. A missing one sorts before all others."""
    return np.nan_to_num(interactions.values.get("last", np.zeros(len(interactions))), nan=-np.inf)


def is_positive_feedback(interactions: CooMatrix) -> np.ndarray:
    """Return a mask of the `interactions` whose weight is not negative."""
    return interactions.values.get("weight", np.ones(len(interactions))) >= 0


def _fit_popularity(context: TrainingContext, settings: Settings) -> Model:
    """Return a model whose factors are all zero, so that popularity alone ranks the items."""
    zero_factors = context.count_tables.map(
        lambda _, rows: {IMPLICIT_FACTORS: np.zeros((len(rows["key"]), 1), np.float32)}
    )
    ranking = FactorRanking(
        mode="exposure", popularity_weight=1, user_count=context.statistics.size.users
    )
    return assemble_model(
        context, ranking, None, None, zero_factors, implicit_factors=ImplicitFactors()
    )


def _fit_trending(context: TrainingContext, settings: Settings) -> Model:
    """Return a popularity model in which an interaction's weight decays with its age.

    The age is the fraction of all interactions that are later, estimated from a sample.
    """
    interactions = context.event_log.interactions
    sample_fraction = _TIMESTAMP_SAMPLE_SIZE / context.statistics.size.ratings

    def sample_timestamps(partition: CooMatrix) -> np.ndarray:
        is_sampled = draw_uniform(partition.compute_cell_keys(), 0) < sample_fraction
        return get_timestamps(partition)[is_sampled]

    sampled_times = np.sort(np.concatenate(interactions.map(sample_timestamps).collect()))

    def sum_decayed_weights(partition: CooMatrix) -> Columns:
        earlier_counts = np.searchsorted(sampled_times, get_timestamps(partition), "right")
        ages = 1 - earlier_counts / len(sampled_times)
        weights = 0.5 ** (ages / _HALF_LIFE_FRACTION) * is_positive_feedback(partition)
        item_keys = partition.column_labels["key"]
        weight_sums = np.bincount(partition.column_indices, weights, len(item_keys))
        return {"key": item_keys, "popularity": weight_sums.astype(float)}

    model = _fit_popularity(context, settings)
    users, items = model.tables
    trend = items.partitioner.shuffle_to_table(interactions.map(sum_decayed_weights), sum_by_key)
    return replace(model, tables=EntityTables(users, items.join(trend)))


class _BiasTrainer(ExplicitTrainer):
    """Fits user and item biases around the fixed global mean."""

    learns_offset = False


def _fit_biases(context: TrainingContext, settings: RatingSettings) -> Model:
    trainer = _BiasTrainer(context, settings)
    trainer.tables = trainer.refit_biases().tables
    return assemble_model(context, FactorRanking(mode="rating"), None, trainer)


BASELINES = {
    "popularity": Algorithm("popularity", Settings, _fit_popularity),
    "biases": Algorithm("biases", RatingSettings, _fit_biases),
}
TRENDING = Algorithm("trending", Settings, _fit_trending)
