"""The choice of ranker for a request, the columns that it reads, and the unit of its scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType
from spark_cf.model.blend import Blend
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.blend_ranker import BlendRanker
from spark_cf.ranking.factor_ranker import FactorRanker
from spark_cf.ranking.fold_in import FACTOR_COLUMNS
from spark_cf.ranking.inference_items import apply_popularity_penalty, apply_single_item_weights
from spark_cf.ranking.ranker import Ranker


@dataclass(frozen=True)
class RankerConfig:
    """Everything that defines a ranker except its candidates. A Spark task may capture it.

    Attributes:
        parameters: The model's parameters, as they apply to a table with the catalogue's items.
        variety: The popularity penalty.
        query_entity: Whether the queries are users or items. A basket is a user.
        query_entity_count: The number of rows in that entity's table.
        is_similarity: Rank rows of the queries' own entity type, by cosine similarity.
        is_approximate: Use an approximate index for similarity.
    """

    parameters: ModelParameters
    variety: float
    query_entity: EntityType
    query_entity_count: int
    is_similarity: bool = False
    is_approximate: bool = False

    @cached_property
    def blend(self) -> Blend | None:
        """The model's blend if it applies: it ranks only items for users."""
        ranks_items_for_users = self.query_entity == "user" and not self.is_similarity
        return self.parameters.blend if ranks_items_for_users else None

    @cached_property
    def scoring_parameters(self) -> ModelParameters:
        """The parameters with the popularity penalty applied."""
        return apply_popularity_penalty(self.parameters, self.variety)

    @cached_property
    def _scores_are_ratings(self) -> bool:
        return self.parameters.ranking.mode == "rating" and not (self.blend or self.is_similarity)

    def get_scoring_columns(self) -> tuple[str, ...]:
        """Return the columns that the ranker reads from a candidate's row.

        The blend also reads `Blend.similarity_columns`, but only for the queries' latest items.
        """
        return (*FACTOR_COLUMNS, *(self.blend.get_scoring_columns() if self.blend else ()))

    def adapt_for_single_item(self) -> RankerConfig:
        """Return the blend's configuration for baskets that satisfy `is_single_item`."""
        return replace(self, parameters=apply_single_item_weights(self.parameters))

    def create_ranker(self, candidates: Columns, similarities: Any = None) -> Ranker:
        """Create the ranker over `candidates`. `BlendRanker` describes `similarities`."""
        if self.blend:
            return BlendRanker(self.scoring_parameters, candidates, similarities)
        return FactorRanker(
            self.scoring_parameters,
            candidates,
            self.query_entity,
            self.query_entity_count,
            self.is_similarity,
            self.is_approximate,
        )

    def convert_scores(self, scores: np.ndarray, is_known: np.ndarray | None) -> np.ndarray:
        """Convert a ranker's `scores` to the unit of the output.

        A ranking by rating reports ratings, except to cold queries, whose scores are popularity.
        Conversion clips, so it must follow any merging of lists. None for `is_known` means all.
        """
        if not self._scores_are_ratings:
            return scores
        ratings = self.parameters.scale.to_ratings(scores)
        return ratings if is_known is None else np.where(is_known[:, None], ratings, scores)


def is_single_item(basket_rows: Columns) -> np.ndarray:
    """Return whether each basket has exactly one distinct known item."""
    return basket_rows["count"] == 1
