"""The validation set: a sample of users on the driver, with a tenth of their pairs held out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from spark_cf.engine.columns import Columns, search_keys, take_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.events.event_log import EventLog
from spark_cf.events.holdout import Holdout
from spark_cf.kernels.top_k import ScoringVectors, score_pairs, select_top_k
from spark_cf.model.explicit_factors import ExplicitFactors
from spark_cf.model.matrices import RatingScale
from spark_cf.model.popularity import Popularity
from spark_cf.ranking import metrics

Candidate = TypeVar("Candidate")

_Z_SCORE = "z"  # the column of standardised ratings; NaN for a pair without a rating
_IS_NEGATIVE = "against"  # the column that marks pairs with a negative weight

_SAMPLE_PAIR_COUNT = 300_000  # of the sampled users; all are collected on the driver
_MIN_HOLDOUT_PAIRS = 20
_MIN_RANKING_USERS = 20
_MAX_RANKING_USERS = 2_500
_MAX_RANKING_ITEMS = 20_000
_NDCG_CUTOFF = 10
_SIGNIFICANT_STANDARD_ERRORS = 2.0


class ValidationSet:
    """Evaluates predicted ratings by MSE, and rankings by NDCG@10, on the held-out pairs."""

    @staticmethod
    def from_event_log(event_log: EventLog, scale: RatingScale, seed: int) -> ValidationSet | None:
        """Sample the validation set. Return None if the data is too small for a holdout."""
        holdout = Holdout(min(1.0, _SAMPLE_PAIR_COUNT / event_log.statistics.size.ratings), seed)

        def sample_partition(pairs: CooMatrix) -> CooMatrix:
            indices = holdout.sample_indices(pairs)
            sample = pairs.take(indices).drop_empty_labels()
            columns = {
                _Z_SCORE: scale.standardise(sample.values["rating"]),
                _IS_NEGATIVE: sample.values.get("weight", np.ones(len(indices))) < 0,
                "held_out": holdout.compute_mask(pairs)[indices],
            }
            return sample.drop_ids(**columns)

        sample = CooMatrix.concat(event_log.interactions.map(sample_partition).collect())
        if sample.values["held_out"].sum() < _MIN_HOLDOUT_PAIRS:
            return None
        return ValidationSet(holdout, sample, event_log.statistics.tables)

    def __init__(self, holdout: Holdout, sample: CooMatrix, count_tables: EntityTables) -> None:
        self.holdout = holdout
        self._count_tables = count_tables
        z_scores = sample.values[_Z_SCORE]
        is_held_out = sample.values["held_out"]
        has_rating = ~np.isnan(z_scores)
        self.training_ratings = sample.filter(~is_held_out & has_rating)
        self.holdout_ratings = sample.filter(is_held_out & has_rating).drop_empty_labels()

        # A held-out pair is relevant unless its rating is below the mean or its weight is negative.
        is_relevant = is_held_out & ~(z_scores < 0) & ~sample.values[_IS_NEGATIVE]
        ranking_users = np.unique(sample.row_indices[is_relevant])[:_MAX_RANKING_USERS]
        item_counts = np.bincount(sample.column_indices, minlength=len(sample.column_labels["key"]))
        ranking_items = np.sort(np.argsort(-item_counts, kind="stable")[:_MAX_RANKING_ITEMS])
        self._users = take_rows(sample.row_labels, ranking_users)
        self._items = take_rows(sample.column_labels, ranking_items)

        user_indices, is_ranking_user = search_keys(ranking_users, sample.row_indices)
        item_indices, is_ranking_item = search_keys(ranking_items, sample.column_indices)
        is_ranked = is_ranking_user & is_ranking_item
        pairs = CooMatrix(self._users, self._items, user_indices, item_indices, {})
        self._seen_pairs = pairs.filter(is_ranked & ~is_held_out)
        cells = user_indices * len(ranking_items) + item_indices
        self._relevant_cells = cells[is_ranked & is_relevant]
        self._relevant_counts = np.bincount(
            user_indices[is_ranking_user & is_relevant], minlength=len(ranking_users)
        )

    @property
    def has_ratings(self) -> bool:
        """Whether there are enough held-out ratings to measure MSE."""
        return len(self.holdout_ratings) >= _MIN_HOLDOUT_PAIRS

    @property
    def has_rankings(self) -> bool:
        """Whether there are enough users with relevant pairs to measure NDCG."""
        return len(self._users["key"]) >= _MIN_RANKING_USERS

    @property
    def ranking_keys(self) -> tuple[np.ndarray, ...]:
        """The keys of the users and of the items on which NDCG is measured."""
        return self._users["key"], self._items["key"]

    @property
    def rating_keys(self) -> tuple[np.ndarray, ...]:
        """The keys of the users and of the items on which MSE is measured."""
        return self.holdout_ratings.row_labels["key"], self.holdout_ratings.column_labels["key"]

    @property
    def holdout_z_scores(self) -> np.ndarray:
        """The standardised held-out ratings."""
        return self.holdout_ratings.values[_Z_SCORE]

    def predict_ratings(self, tables: EntityTables, offset: float) -> np.ndarray:
        """Predict `holdout_z_scores` from the factors and biases in `tables`."""
        user_keys, item_keys = self.rating_keys
        users = tables.users.lookup_rows(user_keys)
        items = tables.items.lookup_rows(item_keys)
        return score_pairs(
            ExplicitFactors.get_scoring_vectors(users, "user", offset),
            self.holdout_ratings.row_indices,
            ExplicitFactors.get_scoring_vectors(items, "item", offset),
            self.holdout_ratings.column_indices,
        )

    def compute_mse(self, tables: EntityTables, offset: float) -> float:
        """Return the mean squared error of `predict_ratings`."""
        return metrics.compute_mse(self.holdout_z_scores - self.predict_ratings(tables, offset))

    def collect_ranking_rows(self, *table_pairs: EntityTables) -> tuple[Columns, Columns]:
        """Return the users' and items' rows for `ranking_keys`, with their popularity."""
        user_keys, item_keys = self.ranking_keys
        users, items = self._popularity_rows
        for tables in table_pairs:
            users = users | tables.users.lookup_rows(user_keys)
            items = items | tables.items.lookup_rows(item_keys)
        return users, items

    @cached_property
    def _popularity_rows(self) -> list[Columns]:
        tables = self._count_tables.select("positive")
        return [
            Popularity.create_columns(table.lookup_rows(keys))
            for table, keys in zip(tables, self.ranking_keys, strict=True)
        ]

    def compute_user_ndcg(self, users: ScoringVectors, items: ScoringVectors) -> np.ndarray:
        """Return each user's NDCG@10, given the scoring vectors of the `ranking_keys`."""
        seen_pairs = self._seen_pairs
        top_indices, _ = select_top_k(
            users, items, _NDCG_CUTOFF, seen_pairs.compute_indptr(), seen_pairs.column_indices
        )
        cells = np.arange(len(top_indices))[:, None] * len(items.vectors) + top_indices
        _, is_relevant = search_keys(self._relevant_cells, cells.ravel())
        is_hit = is_relevant.reshape(top_indices.shape) & (top_indices >= 0)
        return metrics.compute_ndcg(is_hit, self._relevant_counts, _NDCG_CUTOFF)

    def select_best(
        self,
        candidates: Sequence[Candidate],
        get_scoring_vectors: Callable[[Candidate], tuple[ScoringVectors, ScoringVectors]],
    ) -> Candidate:
        """Return the first candidate, unless another has a significantly higher NDCG."""

        def evaluate_candidate(candidate: Candidate) -> np.ndarray:
            return self.compute_user_ndcg(*get_scoring_vectors(candidate))

        # One partition per candidate, so that the driver's threads evaluate them in parallel.
        user_ndcgs = LocalPartitioned(list(candidates)).map(evaluate_candidate).collect()
        improvements = np.array(user_ndcgs) - user_ndcgs[0]
        standard_errors = metrics.compute_standard_error(improvements, axis=1)
        lower_bounds = improvements.mean(1) - _SIGNIFICANT_STANDARD_ERRORS * standard_errors
        return candidates[int(np.argmax(lower_bounds))]
