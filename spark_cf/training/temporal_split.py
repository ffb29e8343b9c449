"""Training examples for the blend's weights, from a split of the events in time.

The latest tenth of the events is held out, or a random fraction if there are no timestamps. All
features are recomputed from the rest. That includes the factors, because the model's own were
fitted on the held-out events too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spark_cf.algorithms.hyperparameters.implicit_als import estimate_noise_level
from spark_cf.algorithms.initialisation import initialise_implicit_factors
from spark_cf.engine.checksums import hash_entries
from spark_cf.engine.columns import Columns, concat_rows, filter_by_keys, search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.events.aggregation import aggregate_events
from spark_cf.events.event_log import EventLog
from spark_cf.kernels.hashing import draw_uniform
from spark_cf.kernels.jit import as_float32
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors
from spark_cf.model.blend import Blend
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.model.matrices import TrainingMatrices
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import Model
from spark_cf.ranking.blend_scorer import BlendScorer, EncodedUsers
from spark_cf.ranking.features.base import FeatureContext
from spark_cf.ranking.features.event_times import EventTimeQuantiles
from spark_cf.ranking.features.item_columns import compute_feature_columns
from spark_cf.ranking.features.trend import select_positive_interactions
from spark_cf.ranking.filters import CsrIndices, pairs_to_csr
from spark_cf.training.softmax_regression import RankingExamples

# The fraction of the events that is held out, with timestamps and without.
LATEST_FRACTION = 0.1
_RANDOM_FRACTION = 0.15
_RANDOM_SPLIT_SALT = 15
_MAX_SPLIT_COUNT = 3
_MIN_SPLIT_EVENTS = 100  # on each side; with no valid split, the weights are the prior's means

# Validation uses as many users as have _TARGET_VALIDATION_PAIRS, within these bounds.
_TARGET_VALIDATION_PAIRS = 40_000
_MIN_VALIDATION_USERS = 2_000
_MAX_VALIDATION_USERS = 20_000
_USER_BATCH_SIZE = 1_000
_CANDIDATES_PER_SOURCE = 60

_ALS_ITERATIONS = 4
_CONJUGATE_GRADIENT_STEPS = 2


def split_events(
    events: CooMatrix, event_times: EventTimeQuantiles, seed: int
) -> Iterator[tuple[CooMatrix, CooMatrix]]:
    """Yield (training events, validation events). Each split divides the last one's training."""
    has_timestamps = event_times.has_distinct_times
    times = event_times.times
    for _ in range(_MAX_SPLIT_COUNT if has_timestamps else 1):
        if not has_timestamps:
            hashes = hash_entries(events, ("kind", "copy"))
            is_validation = draw_uniform(hashes, seed, _RANDOM_SPLIT_SALT) < _RANDOM_FRACTION
        elif times[0] < times[-1]:
            later_times = times[times > times[0]]
            holdout_count = min(len(later_times), int(LATEST_FRACTION * len(times)) + 1)
            cutoff_time = later_times[-holdout_count]
            times = times[times < cutoff_time]
            is_validation = events.values["time"] >= cutoff_time
        else:
            return
        validation_events = events.filter(is_validation)
        events = events.filter(~is_validation).drop_empty_labels()
        if min(len(validation_events), len(events)) < _MIN_SPLIT_EVENTS:
            return
        yield events, validation_events


@dataclass
class TemporalSplit:
    """Features that are computed from `train_events`, with labels from `validation_events`."""

    model: Model
    blend: Blend
    train_events: CooMatrix
    validation_events: CooMatrix

    @cached_property
    def _event_log(self) -> EventLog:
        plan = self.model.plan.adapt_for_sample(len(self.train_events))
        chunks = self.train_events.split_by_key_range(plan.users.range_bounds)
        partitions = LocalPartitioned([events for _, events in chunks])
        return EventLog(plan, partitions, self.model.get_event_log().batch_log)

    @cached_property
    def _train_interactions(self) -> CooMatrix:
        return aggregate_events(self.train_events, self._event_log.batch_log.batch_order)

    @cached_property
    def _fitted_state(self) -> tuple[Blend, Columns, Columns]:
        """The blend, the user rows and the item rows, from the training events alone."""
        users, items = self._fit_factors()
        context = FeatureContext(
            self.blend,
            self._event_log,
            EventTimeQuantiles.from_event_log(self._event_log, self.blend),
            self.model.parameters.scale,
            self.model.settings,
        )
        blend, items = compute_feature_columns(
            self.blend, items, lambda feature, items: feature.fit(context, items)
        )
        user_rows = concat_rows(users.partitions.collect())
        item_rows = concat_rows(items.partitions.collect())
        return blend, user_rows, item_rows

    def _fit_factors(self) -> EntityTables:
        """Run a few GALS iterations, with the model's regularization scaled to the sample."""
        model = self.model
        event_log = self._event_log
        statistics = event_log.statistics
        component = model.parameters.implicit_factors
        assert component

        def merge_factors(_: EntityType, rows: Columns, solved_rows: Columns) -> Columns:
            factors = {IMPLICIT_FACTORS: solved_rows[IMPLICIT_FACTORS]}
            return rows | Popularity.create_columns(rows) | factors

        users, items = initialise_implicit_factors(
            component, statistics.tables, model.implicit_rank, model.settings.seed
        )
        noise_ratio = estimate_noise_level(statistics.size) / estimate_noise_level(model.size)
        scaled_component = component.replace(regularization=component.regularization * noise_ratio)
        solve = scaled_component.solve_half_iteration
        matrix = TrainingMatrices(
            event_log,
            event_log.plan,
            event_log.interactions,
            model.parameters.scale,
            component.confidence,
        ).interactions
        for _ in range(_ALS_ITERATIONS):
            users = solve(matrix.get_blocks("user"), users, items, _CONJUGATE_GRADIENT_STEPS)
            items = solve(matrix.get_blocks("item"), items, users, _CONJUGATE_GRADIENT_STEPS)
        return statistics.tables.map(merge_factors, EntityTables(users, items))

    def _select_relevant_pairs(self, include_history_items: bool) -> CooMatrix:
        """Return the positive validation pairs of a limited number of users with training data."""
        batch_order = self._event_log.batch_log.batch_order
        interactions = aggregate_events(self.validation_events, batch_order)
        pairs = select_positive_interactions(interactions).drop_ids()
        train_interactions = self._train_interactions
        _, is_warm_user = search_keys(train_interactions.row_labels["key"], pairs.row_labels["key"])
        is_relevant = is_warm_user.take(pairs.row_indices)
        if not include_history_items:
            is_relevant &= ~pairs.isin(train_interactions)
        pairs = pairs.filter(is_relevant).drop_empty_labels()
        user_limit = np.clip(
            np.searchsorted(pairs.compute_indptr(), _TARGET_VALIDATION_PAIRS),
            _MIN_VALIDATION_USERS,
            _MAX_VALIDATION_USERS,
        )
        return pairs.filter(pairs.row_indices < user_limit).drop_empty_labels()

    def build_examples(
        self, weights: np.ndarray, include_history_items: bool
    ) -> list[RankingExamples]:
        """Generate candidates under `weights`, and label them, for each batch of users."""
        relevant_pairs = self._select_relevant_pairs(include_history_items)
        if len(relevant_pairs) == 0:
            return []
        blend, user_rows, item_rows = self._fitted_state
        blend = blend.replace(weights=blend.to_feature_weights(weights))
        scorer = BlendScorer(self.model.parameters.replace(blend=blend), item_rows)
        generator = _CandidateGenerator(scorer)
        item_keys = item_rows["key"]
        train_interactions = self._train_interactions

        # A cell is user index × item count + item index.
        item_indices, is_known_item = search_keys(item_keys, relevant_pairs.column_labels["key"])
        row_offsets = relevant_pairs.row_indices.astype(np.int64) * len(item_keys)
        relevant_cells = row_offsets + item_indices[relevant_pairs.column_indices]
        relevant_cells = relevant_cells[is_known_item[relevant_pairs.column_indices]]
        relevant_counts = np.diff(relevant_pairs.compute_indptr())

        def build_batch(user_indices: np.ndarray) -> RankingExamples:
            batch_rows = filter_by_keys(user_rows, relevant_pairs.row_labels["key"][user_indices])
            user_keys = batch_rows["key"]
            _, is_in_batch = search_keys(user_keys, train_interactions.row_labels["key"])
            history_entries = train_interactions.find_row_entries(is_in_batch)
            history = train_interactions.take(history_entries).drop_empty_labels()
            users = scorer.encode_users(batch_rows, scorer.build_sequences(user_keys, history))
            excluded_pairs = None if include_history_items else history
            excluded = pairs_to_csr(user_keys, item_keys, excluded_pairs)
            candidates, features = generator.generate(users, batch_rows[IMPLICIT_FACTORS], excluded)

            candidate_cells = user_indices[:, None] * len(item_keys) + candidates
            _, is_relevant = search_keys(relevant_cells, candidate_cells.ravel())
            # A user's total weight grows with the square root of their number of relevant items.
            label_scale = np.sqrt(relevant_counts[user_indices, None])
            labels = as_float32(is_relevant.reshape(candidates.shape) / label_scale)
            return RankingExamples.from_padded_rows(
                features, candidates >= 0, users.arrays.activity, labels
            )

        all_users = np.arange(len(relevant_counts))
        user_batches = np.split(all_users, all_users[_USER_BATCH_SIZE::_USER_BATCH_SIZE])
        return LocalPartitioned(user_batches).map(build_batch).collect()


class _CandidateGenerator:
    """Candidates from the blend's scan, the factors, the trend and the similarities.

    With several sources, the fitted weights also hold for items that the current ones rank low.
    """

    def __init__(self, scorer: BlendScorer) -> None:
        items = scorer.item_arrays
        zeros = np.zeros(len(scorer.item_keys), np.float32)
        self._scorer = scorer
        self._factor_scanner = CandidateScanner(ScoringVectors(items.factors, zeros))
        self._trend_scanner = CandidateScanner(
            ScoringVectors(zeros[:, None], items.cold_user_scores)
        )

    def generate(
        self, users: EncodedUsers, user_factors: np.ndarray, excluded: CsrIndices
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a row of item indices per user, padded with −1, and their feature vectors."""
        zeros = np.zeros(len(users), np.float32)
        scans = (
            (self._scorer.scan_candidates, users.scan_queries),
            (self._factor_scanner, ScoringVectors(user_factors, zeros)),
            (self._trend_scanner, ScoringVectors(zeros[:, None], zeros)),
        )
        scan_results = [
            scanner.select_top_k(queries, _CANDIDATES_PER_SOURCE, *excluded)[0]
            for scanner, queries in scans
        ]
        ranked = self._scorer.rank_candidates(
            users,
            np.hstack(scan_results),
            k=(len(scans) + 1) * _CANDIDATES_PER_SOURCE,
            excluded=excluded,
            similar_count=_CANDIDATES_PER_SOURCE,
            with_feature_values=True,
        )
        return ranked.item_indices, ranked.feature_values[..., :-1]
