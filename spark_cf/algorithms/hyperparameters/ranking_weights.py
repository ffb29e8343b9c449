"""Selection of the weights of popularity and of the predicted rating in the factor ranking."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.explicit_trainer import ExplicitTrainer
from spark_cf.algorithms.hyperparameters.implicit_als import DEFAULT_POPULARITY_WEIGHT
from spark_cf.kernels.top_k import ScoringVectors
from spark_cf.model.state import FactorRanking

if TYPE_CHECKING:
    from spark_cf.algorithms.gals import ImplicitALSTrainer

# The first candidate is the default.
_POPULARITY_WEIGHTS = (DEFAULT_POPULARITY_WEIGHT, 0.3, 1, 3, 30)
_RATING_WEIGHTS = (1.0, 0.0, 0.4, 2.2)


def select_ranking(
    context: TrainingContext,
    implicit_trainer: ImplicitALSTrainer | None,
    explicit_trainer: ExplicitTrainer | None,
) -> FactorRanking:
    """Select the unset weights by holdout NDCG. Neither trainer may have seen the holdout yet."""
    requested_mode = explicit_trainer.settings.ranking if explicit_trainer else "exposure"
    # The blend takes its rating weight from the combined ranking.
    mode = "combined" if requested_mode == "blend" else requested_mode
    popularity_weight = context.settings.popularityWeight
    rating_weight: float | None = 0.0
    if explicit_trainer and mode == "combined":
        rating_weight = explicit_trainer.settings.likingWeight
    ranking = FactorRanking(
        mode=mode,
        popularity_weight=(
            _POPULARITY_WEIGHTS[0] if popularity_weight is None else popularity_weight
        ),
        rating_weight=_RATING_WEIGHTS[0] if rating_weight is None else rating_weight,
        user_count=context.statistics.size.users,
        rating_offset=explicit_trainer.offset if explicit_trainer else 0.0,
    )

    validation_set = context.validation_set
    if mode == "rating" or not (implicit_trainer and implicit_trainer.iteration_count):
        return ranking
    if not (validation_set and validation_set.has_rankings):
        return ranking
    tables = [trainer.tables for trainer in (implicit_trainer, explicit_trainer) if trainer]
    users, items = validation_set.collect_ranking_rows(*tables)

    def get_scoring_vectors(candidate: FactorRanking) -> tuple[ScoringVectors, ScoringVectors]:
        user_vectors = candidate.get_scoring_vectors(users, "user")
        return user_vectors, candidate.get_scoring_vectors(items, "item")

    if popularity_weight is None:
        candidates = [ranking.replace(popularity_weight=weight) for weight in _POPULARITY_WEIGHTS]
        ranking = validation_set.select_best(candidates, get_scoring_vectors)
    if rating_weight is None:
        candidates = [ranking.replace(rating_weight=weight) for weight in _RATING_WEIGHTS]
        ranking = validation_set.select_best(candidates, get_scoring_vectors)
    return ranking
