"""Top-k lists by the blend, for a partition of users or for a single request.

Ranking has two stages. A scan of all items with a linear approximation of the score generates
candidates, and the neighbours of the user's items add more. Only the candidates get the exact
score, which depends on the user and the item alone.
"""

from __future__ import annotations

import threading
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import float32

from spark_cf.engine.columns import Columns, search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityType
from spark_cf.kernels.blend import (
    BASE,
    FACTOR_SCORE,
    FIRST_ITEM_FEATURE,
    MAX_CONTEXT,
    NEW_ITEM,
    POPULARITY,
    ItemArrays,
    ItemSequences,
    Scratch,
    SimilarityTable,
    UserArrays,
    encode_sequences,
    score_and_rank,
)
from spark_cf.kernels.hashing import find_key_indices
from spark_cf.kernels.jit import EMPTY_FLOATS, as_float32, as_indices
from spark_cf.kernels.sequences import SIMILARITY_NAMES
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors
from spark_cf.model.blend import NEIGHBOURS, RELIABILITY, SIMILARITIES, Blend
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.features.similarities import NEWER_COUNTS, TIE_COUNTS, select_latest_items
from spark_cf.ranking.filters import CsrIndices

REPEAT_COUNTS = "own"  # the key of the value that `select_sequence_items` adds

# The number of candidates beyond the list's length, from the scan and from the similarities.
EXTRA_SCAN_CANDIDATES = 20
_EXTRA_SIMILAR_CANDIDATES = 10

_TYPICAL_FACTOR_SCORE = 1.5  # the scan linearises the factor score's logarithm at this value
_RATING_TERM_SLOPE = 0.4  # the derivative of log sigmoid at a typical rating
# Large, so that the matching coordinate of the item vectors, whose norms bound the scan, is small.
_COLD_USER_COORDINATE = 1024.0
_EXTRA_QUERY_COORDINATES = 2  # the activity and the cold user's coordinate
_MAX_LOG_BOOST = 10
_NORM_EPSILON = 1e-3  # as a fraction of the mean norm
_NO_VECTORS = np.empty((0, 0), float32)
_NO_FEATURE_VALUES = np.empty((0, 0, 0), float32)


class RankedCandidates(NamedTuple):
    """A row per user, in descending order of score, padded with index −1 and score −inf."""

    item_indices: np.ndarray
    scores: np.ndarray
    feature_values: np.ndarray  # if requested: each item's feature vector, then its rating term


@dataclass(frozen=True)
class EncodedUsers:
    """Users in the form that one BlendScorer scores. A user with an empty sequence is cold."""

    sequences: ItemSequences
    arrays: UserArrays

    def __len__(self) -> int:
        return len(self.arrays.activity)

    @property
    def scan_queries(self) -> ScoringVectors:
        """The query vectors for `BlendScorer.scan_candidates`."""
        return ScoringVectors(self.arrays.scan_queries, np.zeros(len(self), float32))


class BlendScorer:
    """Ranks a set of items with the blend. It is thread-safe.

    Args:
        parameters: The model's parameters, which must include a blend.
        item_rows: The items. They must include every item of the sequences that are scored.
        similarities: Rows with the similarities of those sequences' items, if `item_rows` lack
            them, or another scorer's `similarities` to share.
    """

    def __init__(
        self,
        parameters: ModelParameters,
        item_rows: Columns,
        similarities: Columns | SimilarityTable | None = None,
    ) -> None:
        assert parameters.blend
        self.parameters = parameters
        self.blend = parameters.blend
        self.item_keys = item_rows["key"]
        self.feature_names = self.blend.feature_vector_names
        self.weights = self.blend.build_weight_array()
        self.item_feature_values = self.blend.stack_item_features(item_rows)
        if not isinstance(similarities, SimilarityTable):
            similarities = self._build_similarity_table(similarities or item_rows)
        self.similarities = similarities
        self.item_arrays, self.scan_candidates = self._prepare_items(item_rows)
        self._thread_state = threading.local()

    def _build_similarity_table(self, similarity_rows: Columns) -> SimilarityTable:
        row_count = len(similarity_rows["key"])
        neighbour_count = self.blend.neighbour_count
        if neighbour_count:
            neighbour_keys = similarity_rows[NEIGHBOURS].view(np.uint64).ravel()
            similarities = as_float32(similarity_rows[SIMILARITIES])
        else:
            neighbour_keys = self.item_keys[:0]
            similarities = EMPTY_FLOATS
        row_indices, _ = search_keys(similarity_rows["key"], self.item_keys)
        neighbours = as_indices(find_key_indices(self.item_keys, neighbour_keys))
        return SimilarityTable(
            as_indices(row_indices),
            neighbours.reshape(row_count, neighbour_count),
            similarities.reshape(row_count, self.blend.similarity_type_count, neighbour_count),
        )

    def _prepare_items(self, item_rows: Columns) -> tuple[ItemArrays, CandidateScanner]:
        """Build the items' inputs for the exact score, and for the scan."""
        blend = self.blend
        factors = as_float32(item_rows[IMPLICIT_FACTORS])
        reliability = item_rows[RELIABILITY]
        features = self.item_feature_values - as_float32(blend.item_feature_means)
        popularity = features[:, POPULARITY - FIRST_ITEM_FEATURE]
        popularity[:] = popularity.clip(-MAX_CONTEXT, MAX_CONTEXT)

        # These use einsum, because BLAS rounds a row differently depending on its index.
        base_scores, activity_slopes, popularity_slopes = np.einsum(
            "if,fc->ci", features, self.weights[NEW_ITEM, FIRST_ITEM_FEATURE:]
        )
        item_scores = base_scores + popularity_slopes * popularity
        cold_user_weights = as_float32(
            [blend.cold_user_weights.get(name, 0) for name in blend.item_feature_names]
        )
        cold_user_scores = np.einsum("if,f->i", self.item_feature_values, cold_user_weights)

        # A neighbour scores about slope × log(similarity) + item score, where the slope includes
        # the correlated factor score. So similarity × exp(item score / slope) has the same order.
        base_weights = self.weights[NEW_ITEM, :, BASE]
        slope = base_weights[: len(SIMILARITY_NAMES)].clip(0).sum() + base_weights[FACTOR_SCORE] / 2
        log_boost = (item_scores / max(1, slope)).clip(-_MAX_LOG_BOOST, _MAX_LOG_BOOST)
        norms = np.linalg.norm(factors, axis=1) + _NORM_EPSILON * blend.mean_item_norm
        rating_vectors, rating_offsets = self._get_rating_terms(item_rows, "item")
        item_arrays = ItemArrays(
            factors=factors,
            inverse_norms=as_float32(1 / norms),
            features=as_float32(features),
            reliability=as_float32(reliability),
            candidate_boost=as_float32(np.r_[reliability * np.exp(log_boost), 0]),
            cold_user_scores=as_float32(cold_user_scores),
            rating_vectors=rating_vectors,
            rating_offsets=rating_offsets,
        )

        if blend.rating_weight:
            item_scores = item_scores + _RATING_TERM_SLOPE * blend.rating_weight * rating_offsets
        scan_vectors = np.c_[
            factors * reliability[:, None],
            activity_slopes,
            (cold_user_scores - item_scores) / _COLD_USER_COORDINATE,
        ]
        scan_items = ScoringVectors(as_float32(scan_vectors), as_float32(item_scores))
        return item_arrays, CandidateScanner(scan_items)

    def _get_rating_terms(self, rows: Columns, entity: EntityType) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors and offsets of the rating term's logit; empty if it has no weight."""
        if self.blend.rating_weight:
            return self.parameters.ranking.get_scoring_vectors(rows, entity).get_gate()
        return _NO_VECTORS, EMPTY_FLOATS

    def restrict_to(self, is_eligible: np.ndarray) -> BlendScorer:
        """Return a scorer that lists only eligible items. The others still act as seed items."""
        scorer = copy(self)
        boost = as_float32(self.item_arrays.candidate_boost * np.r_[is_eligible, False])
        scorer.item_arrays = self.item_arrays._replace(candidate_boost=boost)
        scorer.scan_candidates = self.scan_candidates.restrict_to(is_eligible)
        return scorer

    def build_sequences(self, user_keys: np.ndarray, interactions: CooMatrix) -> ItemSequences:
        """Build the sequences of `user_keys` from sorted `interactions` of any users."""
        latest_items = select_sequence_items(self.blend, user_keys, interactions)
        return self.index_sequences(user_keys, self.item_keys, latest_items)

    @staticmethod
    def index_sequences(
        user_keys: np.ndarray, item_keys: np.ndarray, latest_items: CooMatrix
    ) -> ItemSequences:
        """Convert a result of `select_latest_items` to indices in `user_keys` and `item_keys`."""
        lengths = np.zeros(len(user_keys) + 1, np.int64)
        user_indices = np.searchsorted(user_keys, latest_items.row_labels["key"])
        lengths[user_indices + 1] = np.diff(latest_items.compute_indptr())
        column_keys = latest_items.column_labels["key"]
        if column_keys is item_keys:  # true of every chunk that a server reads, so skip the search
            item_indices = as_indices(latest_items.column_indices)
        else:
            column_items = as_indices(find_key_indices(item_keys, column_keys))
            item_indices = column_items.take(latest_items.column_indices)
        return ItemSequences(
            indptr=np.cumsum(lengths),
            items=item_indices,
            newer_counts=latest_items.values[NEWER_COUNTS],
            tie_counts=latest_items.values[TIE_COUNTS],
            repeat_counts=latest_items.values.get(REPEAT_COUNTS, EMPTY_FLOATS),
        )

    def encode_users(self, user_rows: Columns, sequences: ItemSequences) -> EncodedUsers:
        """Prepare users for scoring. `user_rows` are stored rows, or the result of a fold-in."""
        blend = self.blend
        factors = as_float32(user_rows[IMPLICIT_FACTORS])
        user_count, rank = factors.shape
        user_arrays = UserArrays(
            np.empty(user_count, float32),
            np.empty((len(sequences.items), len(SIMILARITY_NAMES)), float32),
            np.empty((2, user_count, rank), float32),
            np.empty((user_count, rank + _EXTRA_QUERY_COORDINATES), float32),
            *self._get_rating_terms(user_rows, "user"),
        )
        constants = (
            blend.mean_user_item_count,
            blend.mean_item_norm,
            _TYPICAL_FACTOR_SCORE,
            _COLD_USER_COORDINATE,
        )
        encode_sequences(
            tuple(sequences),
            (factors, as_float32(user_rows["popularity"])),
            (tuple(self.item_arrays), self.weights, blend.seed_item_count, constants),
            tuple(user_arrays),
        )
        return EncodedUsers(sequences, user_arrays)

    def top_k(
        self, users: EncodedUsers, k: int, excluded: CsrIndices, allowed: CsrIndices | None = None
    ) -> RankedCandidates:
        """Return each user's `k` best eligible items that are not `excluded` for them.

        If `allowed` is given, each user's row of it is their only source of candidates.
        """
        if allowed is not None:
            return self.rank_candidates(users, allowed, k, excluded, similar_count=0)
        candidates, _ = self.scan_candidates.select_top_k(
            users.scan_queries, k + EXTRA_SCAN_CANDIDATES, *excluded
        )
        return self.rank_candidates(users, candidates, k, excluded)

    def rank_candidates(
        self,
        users: EncodedUsers,
        candidates: np.ndarray | CsrIndices,
        k: int,
        excluded: CsrIndices,
        similar_count: int | None = None,
        with_feature_values: bool = False,
    ) -> RankedCandidates:
        """Score candidates exactly, and return each user's `k` best.

        Args:
            users: The result of `encode_users`.
            candidates: A row of item indices per user. Negative indices are padding.
            k: The length of a list.
            excluded: Each user's items that must not be listed.
            similar_count: The number of neighbours of the user's items to add as candidates; by
                default a few more than `k`. Unless it is 0, the user's history items are added
                too if the blend counts repeats.
            with_feature_values: Whether to fill the result's `feature_values`.
        """
        item_count = len(self.item_keys)
        if similar_count is None:
            similar_count = k + _EXTRA_SIMILAR_CANDIDATES
        if isinstance(candidates, np.ndarray):
            candidates = CsrIndices.from_matrix(candidates)
        candidate_indptr, candidate_items = candidates

        shape = (len(users), min(k, item_count))
        feature_values = _NO_FEATURE_VALUES
        if with_feature_values:
            feature_values = np.zeros((*shape, len(self.feature_names) + 1), float32)
        outputs = (np.empty(shape, np.int32), np.empty(shape, float32), feature_values)
        thread_state = self._thread_state
        if not hasattr(thread_state, "scratch"):
            thread_state.scratch = tuple(Scratch.allocate(item_count, len(self.feature_names)))
        score_and_rank(
            (
                tuple(users.sequences),
                tuple(users.arrays),
                tuple(self.item_arrays),
                tuple(self.similarities),
            ),
            (self.weights, float32(self.blend.rating_weight), self.blend.seed_item_count),
            (
                candidate_indptr,
                candidate_items.view(np.int32),
                min(similar_count, item_count),
                *excluded,
            ),
            thread_state.scratch,
            outputs,
        )
        return RankedCandidates(*outputs)


def select_sequence_items(
    blend: Blend, user_keys: np.ndarray, interactions: CooMatrix
) -> CooMatrix:
    """Select the latest items of `user_keys`, with REPEAT_COUNTS if `blend` counts repeats."""
    _, is_requested = search_keys(user_keys, interactions.row_labels["key"])
    if not is_requested.all():
        requested_entries = interactions.find_row_entries(is_requested)
        interactions = interactions.take(requested_entries).drop_empty_labels()
    extra_values = {}
    if blend.repeat_count_column:
        counts = interactions.values.get(blend.repeat_count_column, np.ones(len(interactions)))
        extra_values[REPEAT_COUNTS] = as_float32(np.maximum(counts / blend.repeat_count_unit, 1))
    return select_latest_items(
        interactions, blend.max_sequence_length, blend.has_timestamps, **extra_values
    )


def extend_sequence(
    blend: Blend, previous: ItemSequences | None, item_indices: np.ndarray
) -> ItemSequences:
    """Return one user's `previous` sequence after events on `item_indices`, given oldest first."""
    counts_by_item: dict[int, float] = {}  # newest first
    for item in item_indices[::-1].tolist():
        counts_by_item[item] = counts_by_item.get(item, 0) + 1
    added_count = len(counts_by_item)
    newer_counts = list(range(added_count))
    tie_counts = [1] * added_count
    if previous is not None:
        previous_entries = zip(
            previous.items.tolist(),
            previous.newer_counts.tolist(),
            previous.tie_counts.tolist(),
            previous.repeat_counts.tolist() or [1] * len(previous.items),
            strict=True,
        )
        for item, newer_count, tie_count, repeat_count in previous_entries:
            if item not in counts_by_item:
                newer_counts.append(added_count + newer_count)
                tie_counts.append(tie_count)
            counts_by_item[item] = counts_by_item.get(item, 0) + repeat_count

    length = min(len(counts_by_item), blend.max_sequence_length)
    repeat_counts = EMPTY_FLOATS
    if blend.repeat_count_column:
        repeat_counts = as_float32(list(counts_by_item.values())[:length])
    return ItemSequences(
        np.array([0, length]),
        as_indices(list(counts_by_item)[:length]),
        np.array(newer_counts[:length], np.int32),
        np.array(tie_counts[:length], np.int32),
        repeat_counts,
    )
