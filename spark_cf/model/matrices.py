"""The two training matrices of an event log: interactions (implicit) and ratings (explicit)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from spark_cf.engine.blocks import BlockMatrix
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.events.event_log import EventLog
from spark_cf.events.holdout import Holdout
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.frozen_model import FrozenModel
from spark_cf.model.confidence import ConfidenceFunction


class RatingScale(FrozenModel):
    """Converts between ratings and z = (rating − mean) / standard_deviation, which is trained."""

    mean: float
    standard_deviation: Annotated[float, Field(alias="spread")]
    min_rating: Annotated[float, Field(alias="lowest")]
    max_rating: Annotated[float, Field(alias="highest")]
    # False for a model imported from MLlib, which does not clip.
    clips_predictions: Annotated[bool, Field(alias="clips")] = True

    @staticmethod
    def from_statistics(statistics: InteractionStatistics) -> RatingScale:
        """Build the scale, with a standard deviation of 1 if all ratings are equal."""
        ratings_vary = statistics.max_rating > statistics.min_rating
        return RatingScale(
            mean=statistics.mean_rating,
            standard_deviation=statistics.rating_std if ratings_vary else 1.0,
            min_rating=statistics.min_rating,
            max_rating=statistics.max_rating,
        )

    def standardise(self, ratings: np.ndarray) -> np.ndarray:
        """Return the z-scores of `ratings`, as float32."""
        z_scores = (ratings.astype(np.float64) - self.mean) / self.standard_deviation
        return z_scores.astype(np.float32)

    def to_ratings(self, z_scores: np.ndarray) -> np.ndarray:
        """Convert `z_scores` to ratings, clipped to `bounds`."""
        return np.clip(self.mean + self.standard_deviation * z_scores, *self.bounds)

    @property
    def bounds(self) -> tuple[float, float]:
        """The minimum and maximum predicted rating."""
        if self.clips_predictions:
            return self.min_rating, self.max_rating
        return -np.inf, np.inf


@dataclass
class TrainingMatrices:
    """Builds the interaction matrix and the rating matrix of `pairs`, each on first use."""

    event_log: EventLog
    plan: ExecutionPlan
    pairs: Partitioned[CooMatrix]  # all of the event log's interactions, or a subset
    scale: RatingScale
    confidence: ConfidenceFunction
    holdout: Holdout | None = None
    # The (user keys, item keys) on which the holdout evaluates rankings, and predicted ratings.
    ranking_validation_keys: tuple[np.ndarray, ...] = ()
    rating_validation_keys: tuple[np.ndarray, ...] = ()

    @cached_property
    def interactions(self) -> BlockMatrix:
        """The matrix of confidences. It has no values if every confidence is 1."""
        confidence = self.confidence
        holdout = self.holdout
        reference_time = confidence.compute_reference_time(self.event_log)

        def add_confidences(pairs: CooMatrix) -> CooMatrix:
            holdout_column = {"held_out": holdout.compute_mask(pairs)} if holdout else {}
            confidences = confidence.compute_confidences(pairs, reference_time)
            if confidences is None:
                return pairs.drop_ids(**holdout_column)
            return pairs.drop_ids(value=confidences, **holdout_column)

        return self._create_matrix(self.pairs.map(add_confidences), self.ranking_validation_keys)

    @cached_property
    def ratings(self) -> BlockMatrix:
        """The matrix of standardised ratings. Pairs without a rating are omitted."""
        scale = self.scale
        holdout = self.holdout

        def add_z_scores(pairs: CooMatrix) -> CooMatrix:
            holdout_column = {"held_out": holdout.compute_mask(pairs)} if holdout else {}
            z_scores = scale.standardise(pairs.values["rating"])
            return pairs.drop_ids(value=z_scores, **holdout_column).filter(~np.isnan(z_scores))

        return self._create_matrix(self.pairs.map(add_z_scores), self.rating_validation_keys)

    def _create_matrix(
        self, entries: Partitioned[CooMatrix], validation_keys: tuple[np.ndarray, ...]
    ) -> BlockMatrix:
        item_counts = self.event_log.statistics.tables.items
        return BlockMatrix(self.plan, entries, item_counts, validation_keys)
