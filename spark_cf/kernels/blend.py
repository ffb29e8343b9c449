"""The blend's fused kernels: encoding users, and scoring and ranking their candidates.

    score = Σ_f feature_f × (w[f, BASE] + w[f, BY_ACTIVITY] × activity
                             + w[f, BY_POPULARITY] × popularity) + rating term

There is one w for items that are new to the user and one for items in their history. The feature
vector starts with PAIR_FEATURE_NAMES, which are computed here from the user and the item. Any
number of precomputed item features follow, of which the first is the popularity.

Kernels receive named tuples as plain tuples, because numba takes microseconds to type a named one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int32, int64, uint8, uint64

from spark_cf.kernels.heaps import push_heap, sort_heap
from spark_cf.kernels.jit import CACHE_LINE_FLOATS, jit_inline, jit_kernel
from spark_cf.kernels.sequences import (
    ACCUMULATOR_WIDTH,
    NEXT,
    PREVIOUS,
    SIMILARITY_NAMES,
    TOGETHER,
)
from spark_cf.kernels.simd import prefetch
from spark_cf.kernels.top_k import compute_row_dot

HISTORY_FEATURE_NAMES = ("own", "ownCount", "ownRecency")
PAIR_FEATURE_NAMES = (*SIMILARITY_NAMES, "taste", "recentTaste", *HISTORY_FEATURE_NAMES)

# Indices in the feature vector. A similarity's index is also that of its type.
FACTOR_SCORE = PAIR_FEATURE_NAMES.index("taste")
RECENT_COSINE = PAIR_FEATURE_NAMES.index("recentTaste")
IN_HISTORY = PAIR_FEATURE_NAMES.index("own")
REPEAT_COUNT = PAIR_FEATURE_NAMES.index("ownCount")
REPEAT_RECENCY = PAIR_FEATURE_NAMES.index("ownRecency")
FIRST_ITEM_FEATURE = len(PAIR_FEATURE_NAMES)
POPULARITY = FIRST_ITEM_FEATURE

# The weight array's first index for items that are not in the user's history, and its last indices.
NEW_ITEM = 0
BASE, BY_ACTIVITY, BY_POPULARITY = range(3)

MAX_CONTEXT = 3.0  # activity and popularity are clipped to ±MAX_CONTEXT

_SIMILARITY_TYPE_COUNT = len(SIMILARITY_NAMES)
# By similarity type: the feature is log(1 + sum of similarities / unit).
_SIMILARITY_UNITS = (0.001, 0.08, 0.08)
_FACTOR_SCORE_SCALE = 12.0  # converts the normalised P·Q to about standard deviations
# The number of items over which the weight of a user's sequence decays by a factor of e.
_NEXT_DECAY_STEPS = 0.7
_RECENT_DECAY_STEPS = 4.0
_MIN_DECAY_WEIGHT = 1e-12
# Lower bounds on the weights with which candidates are generated.
_MIN_FACTOR_WEIGHT = 0.05
_MIN_SIMILARITY_WEIGHT = 0.02
_MAX_EXPONENT = 60  # keeps exp finite in float32
# How many iterations ahead rows are prefetched.
_SEED_PREFETCH_DISTANCE = 2
_CANDIDATE_PREFETCH_DISTANCE = 3

# Bits of `Scratch.flags`.
_TOUCHED = 1
_EXCLUDED = 2
# The padding column of `Scratch.sums` holds the number of the user's distinct later event times.
_LATER_TIME_COUNT = ACCUMULATOR_WIDTH - 1


class ItemArrays(NamedTuple):
    """The kernel's inputs, with a row per item."""

    factors: np.ndarray
    inverse_norms: np.ndarray
    features: np.ndarray  # the item features, centred
    reliability: np.ndarray
    # Scales a neighbour's score as a candidate. It is 0 for an ineligible item, and in one extra
    # last element for a missing neighbour.
    candidate_boost: np.ndarray
    cold_user_scores: np.ndarray
    rating_vectors: np.ndarray
    rating_offsets: np.ndarray


class SimilarityTable(NamedTuple):
    """Items' neighbours and similarities. A missing neighbour's index is the item count."""

    row_indices: np.ndarray  # each item's row in the other two arrays
    neighbours: np.ndarray
    similarities: np.ndarray  # by row, similarity type and neighbour


class ItemSequences(NamedTuple):
    """Users' items in CSR form, newest first: user u has the entries indptr[u]:indptr[u + 1]."""

    indptr: np.ndarray
    items: np.ndarray
    newer_counts: np.ndarray  # the number of the user's items that are strictly newer
    tie_counts: np.ndarray  # the number that have the same time
    repeat_counts: np.ndarray  # empty if history items are scored like new items

    def slice_users(self, start: int, stop: int) -> "ItemSequences":
        """Return the sequences of the users from `start` up to `stop`."""
        indptr = self.indptr[start : stop + 1]
        entries = slice(indptr[0], indptr[-1])
        return ItemSequences(indptr - indptr[0], *(values[entries] for values in self[1:]))


class UserArrays(NamedTuple):
    """The kernel's inputs for users. `encode_sequences` fills the first four."""

    activity: np.ndarray
    seed_weights: np.ndarray  # by sequence entry and similarity type
    vectors: np.ndarray  # [0]: scaled factors; [1]: weighted sums of recent items' unit vectors
    scan_queries: np.ndarray
    rating_vectors: np.ndarray
    rating_offsets: np.ndarray


class Scratch(NamedTuple):
    """One thread's buffers. The kernel resets the first three to zero after each user."""

    sums: np.ndarray
    flags: np.ndarray
    history_ranks: np.ndarray  # an item's 1-based rank in the user's sequence, or 0
    touched_items: np.ndarray
    candidates: np.ndarray
    heap_items: np.ndarray
    heap_scores: np.ndarray
    features: np.ndarray

    @staticmethod
    def allocate(item_count: int, feature_count: int) -> "Scratch":
        size = item_count + 2  # one for the missing neighbour, and one for a branchless append
        return Scratch(
            sums=np.zeros((size, ACCUMULATOR_WIDTH), float32),
            flags=np.zeros(size, uint8),
            history_ranks=np.zeros(size, np.int16),
            touched_items=np.empty(size, np.uint32),
            candidates=np.empty(size, int32),
            heap_items=np.empty((1, size), int32),
            heap_scores=np.empty((1, size), float32),
            features=np.empty(feature_count, float32),
        )


@jit_kernel
def encode_sequences(sequence_arrays: Any, user_rows: Any, model: Any, outputs: Any) -> None:
    """Fill the UserArrays `outputs` from users' sequences, factors and item counts.

    A scan query is the weighted sum of the user's two vectors, then their activity, and then a
    coordinate that is non-zero only for a cold user.
    """
    sequences = ItemSequences(*sequence_arrays)
    users = UserArrays(*outputs)
    factors, item_counts = user_rows
    item_arrays, weights, max_seed_count, constants = model
    items = ItemArrays(*item_arrays)
    mean_item_count, mean_item_norm, typical_factor_score, cold_user_coordinate = constants
    seed_weights = users.seed_weights
    vectors = users.vectors
    newer_counts = sequences.newer_counts
    rank = factors.shape[1]
    for user in range(len(factors)):
        start = sequences.indptr[user]
        seed_count = min(sequences.indptr[user + 1] - start, max_seed_count)
        norm = np.sqrt(compute_row_dot(factors, user, factors, user))
        scale = float32(_FACTOR_SCORE_SCALE / (norm * mean_item_norm + 1e-20) if seed_count else 0)
        for k in range(rank):
            vectors[0, user, k] = scale * factors[user, k]
            vectors[1, user, k] = 0
        for entry in range(start, start + seed_count):
            if entry > start and newer_counts[entry] == newer_counts[entry - 1]:
                next_weight = seed_weights[entry - 1, NEXT]
                recent_weight = seed_weights[entry - 1, PREVIOUS]
            else:
                tie_count = sequences.tie_counts[entry]
                next_weight = _compute_decay(newer_counts[entry], tie_count, _NEXT_DECAY_STEPS)
                recent_weight = _compute_decay(newer_counts[entry], tie_count, _RECENT_DECAY_STEPS)
            seed_weights[entry, NEXT] = next_weight
            seed_weights[entry, PREVIOUS] = recent_weight
            seed_weights[entry, TOGETHER] = float32(1) / np.sqrt(float32(seed_count))
            item = sequences.items[entry]
            item_weight = seed_weights[entry, PREVIOUS] * items.inverse_norms[item]
            for k in range(rank):
                vectors[1, user, k] += item_weight * items.factors[item, k]

        activity = np.log(max(item_counts[user], 1) / mean_item_count) if seed_count else 0.0
        activity = min(max(activity, -MAX_CONTEXT), MAX_CONTEXT)
        users.activity[user] = activity
        factor_weight = _compute_user_weight(weights, FACTOR_SCORE, activity)
        factor_slope = max(factor_weight, _MIN_FACTOR_WEIGHT) / (1 + typical_factor_score)
        cosine_weight = _compute_user_weight(weights, RECENT_COSINE, activity)
        cosine_slope = max(cosine_weight, 0) / mean_item_norm
        for k in range(rank):
            users.scan_queries[user, k] = (
                factor_slope * vectors[0, user, k] + cosine_slope * vectors[1, user, k]
            )
        users.scan_queries[user, rank] = activity
        users.scan_queries[user, rank + 1] = cold_user_coordinate * (seed_count == 0)


@jit_inline
def _compute_user_weight(weights: Any, feature: int, activity: Any) -> Any:
    return weights[NEW_ITEM, feature, BASE] + weights[NEW_ITEM, feature, BY_ACTIVITY] * activity


@jit_inline
def _compute_decay(newer_count: int, tie_count: int, decay_steps: float) -> Any:
    """Return the mean of exp(−k / decay_steps) over the ranks k that tied items occupy."""
    rate = float32(-1 / decay_steps)
    one = float32(1)
    tie_mean = (one - np.exp(rate * float32(tie_count))) / float32(tie_count) / (one - np.exp(rate))
    return max(np.exp(rate * float32(newer_count)) * tie_mean, float32(_MIN_DECAY_WEIGHT))


@jit_inline
def _prefetch_row(array: Any, row: int, row_width: int) -> None:
    for offset in range(row * row_width, (row + 1) * row_width, CACHE_LINE_FLOATS):
        prefetch(array, offset)


@jit_inline
def _sum_similarities(
    sequences: Any, start: int, stop: int, seed_weights: Any, table: Any, scratch: Any
) -> Any:
    """Sum the similarities from the seed entries start:stop. Return the count of touched items."""
    sums = scratch.sums
    flags = scratch.flags
    touched_items = scratch.touched_items
    similarities = table.similarities
    touched_count = uint64(0)
    for entry in range(start, stop):
        row = table.row_indices[sequences.items[entry]]
        prefetch_entry = min(entry + _SEED_PREFETCH_DISTANCE, stop - 1)
        prefetch_row = table.row_indices[sequences.items[prefetch_entry]]
        _prefetch_row(table.neighbours, prefetch_row, similarities.shape[2])
        _prefetch_row(similarities, prefetch_row, similarities.shape[1] * similarities.shape[2])
        together_weight = seed_weights[entry, TOGETHER]
        next_weight = seed_weights[entry, NEXT]
        previous_weight = seed_weights[entry, PREVIOUS]
        for k in range(similarities.shape[2]):
            neighbour = table.neighbours[row, k]
            # A branchless append: the count advances only on an item's first occurrence.
            touched_items[touched_count] = neighbour
            touched_count += uint64(flags[neighbour] & _TOUCHED == 0)
            flags[neighbour] |= uint8(_TOUCHED)
            sums[neighbour, TOGETHER] += together_weight * similarities[row, TOGETHER, k]
            if similarities.shape[1] > 1:
                sums[neighbour, NEXT] += next_weight * similarities[row, NEXT, k]
                sums[neighbour, PREVIOUS] += previous_weight * similarities[row, PREVIOUS, k]
    return touched_count


@jit_inline
def _add_candidate(item: int, candidate_count: int, scratch: Any) -> int:
    """Append `item` unless it is padding, excluded or a duplicate. Return the new count."""
    if item < 0 or scratch.flags[item] & _EXCLUDED:
        return candidate_count
    scratch.flags[item] |= uint8(_EXCLUDED)
    scratch.candidates[candidate_count] = item
    return candidate_count + 1


@jit_inline
def _compute_similarity_slope(weights: Any, similarity_type: int) -> Any:
    weight = max(weights[NEW_ITEM, similarity_type, BASE], _MIN_SIMILARITY_WEIGHT)
    return float32(weight / _SIMILARITY_UNITS[similarity_type])


@jit_inline
def _select_similar_items(
    touched_count: Any, heap_size: int, items: Any, weights: Any, scratch: Any
) -> None:
    """Fill `scratch.heap_items` with the touched items of the highest boosted similarity."""
    sums = scratch.sums
    heap_items = scratch.heap_items
    heap_scores = scratch.heap_scores
    together_slope = _compute_similarity_slope(weights, TOGETHER)
    next_slope = _compute_similarity_slope(weights, NEXT)
    previous_slope = _compute_similarity_slope(weights, PREVIOUS)
    for k in range(heap_size):
        heap_items[0, k] = -1
        heap_scores[0, k] = 0
    for k in range(touched_count):
        item = scratch.touched_items[k]
        score = items.candidate_boost[item] * (
            together_slope * sums[item, TOGETHER]
            + next_slope * sums[item, NEXT]
            + previous_slope * sums[item, PREVIOUS]
        )
        if score >= heap_scores[0, 0] and not scratch.flags[item] & _EXCLUDED:
            push_heap(heap_items, heap_scores, 0, heap_size, score, int32(item))


@jit_inline
def _compute_features(inputs: Any, user: int, item: int, rating_weight: Any, scratch: Any) -> Any:
    """Fill `scratch.features` for one user and item, and return the score's rating term."""
    sequences, users, items = inputs
    features = scratch.features
    reliability = items.reliability[item]
    one = float32(1)
    for t in range(_SIMILARITY_TYPE_COUNT):
        similarity = scratch.sums[item, t] * reliability / float32(_SIMILARITY_UNITS[t])
        features[t] = np.log(one + similarity) if similarity > 0 else 0

    factor_score = float32(0)
    recent_score = float32(0)
    for k in range(items.factors.shape[1]):
        factor_score += users.vectors[0, user, k] * items.factors[item, k]
        recent_score += users.vectors[1, user, k] * items.factors[item, k]
    magnitude = np.log(one + abs(factor_score) * reliability)
    features[FACTOR_SCORE] = np.copysign(magnitude, factor_score)
    features[RECENT_COSINE] = recent_score * reliability * items.inverse_norms[item]

    features[IN_HISTORY] = 0
    features[REPEAT_COUNT] = 0
    features[REPEAT_RECENCY] = 0
    if scratch.history_ranks[item]:
        entry = sequences.indptr[user] + scratch.history_ranks[item] - 1
        features[IN_HISTORY] = 1
        features[REPEAT_COUNT] = np.log(sequences.repeat_counts[entry])
        features[REPEAT_RECENCY] = -np.log(one + scratch.sums[item, _LATER_TIME_COUNT])
    for f in range(items.features.shape[1]):
        features[FIRST_ITEM_FEATURE + f] = items.features[item, f]

    if rating_weight == 0:
        return float32(0)
    logit = users.rating_offsets[user] + items.rating_offsets[item]
    logit += compute_row_dot(users.rating_vectors, user, items.rating_vectors, item)
    return -rating_weight * np.log(one + np.exp(min(-logit, float32(_MAX_EXPONENT))))


@jit_inline
def _sum_weighted_features(features: Any, weights: Any, activity: Any) -> Any:
    weight_set = int64(features[IN_HISTORY])
    score = float32(0)
    for f in range(len(features)):
        weight = weights[weight_set, f, BASE] + weights[weight_set, f, BY_ACTIVITY] * activity
        score += features[f] * (
            weight + weights[weight_set, f, BY_POPULARITY] * features[POPULARITY]
        )
    return score


@jit_kernel
def score_and_rank(arrays: Any, model: Any, filters: Any, buffers: Any, outputs: Any) -> None:
    """Score each user's candidates, and write the best to `outputs` in descending order.

    The candidates are those in `filters`. If its `similar_count` is not 0, that many of the items
    most similar to the user's are added, and their history items if those have repeat counts.
    """
    sequences = ItemSequences(*arrays[0])
    users = UserArrays(*arrays[1])
    items = ItemArrays(*arrays[2])
    table = SimilarityTable(*arrays[3])
    scratch = Scratch(*buffers)
    inputs = (sequences, users, items)
    weights, rating_weight, max_seed_count = model
    candidate_indptr, candidate_items, similar_count, excluded_indptr, excluded_items = filters
    top_items, top_scores, top_features = outputs
    features = scratch.features
    newer_counts = sequences.newer_counts
    for user in range(len(top_items)):
        start = sequences.indptr[user]
        stop = sequences.indptr[user + 1]
        history_stop = stop if len(sequences.repeat_counts) else start
        later_time_count = 0
        for entry in range(start, history_stop):
            later_time_count += entry > start and newer_counts[entry] != newer_counts[entry - 1]
            scratch.history_ranks[sequences.items[entry]] = entry - start + 1
            scratch.sums[sequences.items[entry], _LATER_TIME_COUNT] = later_time_count
        for entry in range(excluded_indptr[user], excluded_indptr[user + 1]):
            scratch.flags[excluded_items[entry]] = _EXCLUDED
        seed_stop = min(stop, start + max_seed_count)
        touched_count = _sum_similarities(
            sequences, start, seed_stop, users.seed_weights, table, scratch
        )

        # Collect the candidates.
        candidate_count = 0
        for entry in range(candidate_indptr[user], candidate_indptr[user + 1]):
            candidate_count = _add_candidate(candidate_items[entry], candidate_count, scratch)
        if similar_count:
            for entry in range(start, history_stop):
                history_item = sequences.items[entry]
                if items.candidate_boost[history_item] > 0:
                    candidate_count = _add_candidate(int32(history_item), candidate_count, scratch)
            _select_similar_items(touched_count, similar_count, items, weights, scratch)
            for k in range(similar_count):
                candidate_count = _add_candidate(scratch.heap_items[0, k], candidate_count, scratch)

        # Score them.
        for k in range(top_items.shape[1]):
            top_items[user, k] = -1
            top_scores[user, k] = -np.inf
        for k in range(candidate_count):
            item = int64(scratch.candidates[k])
            prefetch_index = min(k + _CANDIDATE_PREFETCH_DISTANCE, candidate_count - 1)
            prefetch_item = scratch.candidates[prefetch_index]
            _prefetch_row(items.factors, prefetch_item, items.factors.shape[1])
            _prefetch_row(items.features, prefetch_item, items.features.shape[1])
            score = items.cold_user_scores[item]
            if stop > start:
                score = _compute_features(inputs, user, item, rating_weight, scratch)
                score += _sum_weighted_features(features, weights, users.activity[user])
            push_heap(top_items, top_scores, user, top_items.shape[1], score, int32(item))
        sort_heap(top_items, top_scores, user, top_items.shape[1])
        for k in range(min(candidate_count, top_features.shape[1])):
            item = int64(top_items[user, k])
            top_features[user, k, -1] = _compute_features(
                inputs, user, item, rating_weight, scratch
            )
            for f in range(len(features)):
                top_features[user, k, f] = features[f]

        # Reset the scratch buffers.
        for k in range(touched_count):
            scratch.flags[scratch.touched_items[k]] = 0
            for t in range(ACCUMULATOR_WIDTH):
                scratch.sums[scratch.touched_items[k], t] = 0
        for k in range(candidate_count):
            scratch.flags[scratch.candidates[k]] = 0
        for entry in range(excluded_indptr[user], excluded_indptr[user + 1]):
            scratch.flags[excluded_items[entry]] = 0
        for entry in range(start, history_stop):
            scratch.history_ranks[sequences.items[entry]] = 0
            scratch.sums[sequences.items[entry], _LATER_TIME_COUNT] = 0
