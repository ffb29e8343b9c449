"""Kernels over users' interaction sequences: latest items, decayed counts and item similarities."""

from typing import Any

import numpy as np
from numpy import float32, int32, int64, uint64

from spark_cf.kernels.hashing import argsort_groups, compute_group_offsets
from spark_cf.kernels.heaps import push_heap, sort_heap
from spark_cf.kernels.jit import as_float32, as_indices, as_indptr, jit_inline, jit_kernel

# The types of item-to-item similarity, in their stored order.
SIMILARITY_NAMES = ("together", "next", "previous")
TOGETHER = SIMILARITY_NAMES.index("together")
NEXT = SIMILARITY_NAMES.index("next")
PREVIOUS = SIMILARITY_NAMES.index("previous")

ACCUMULATOR_WIDTH = 4  # one float32 per similarity type, padded to 16 bytes
AGE_BUCKET_COUNT = 64
_BINARY_SEARCH_STEPS = (32, 16, 8, 4, 2, 1)  # over AGE_BUCKET_COUNT − 1 boundaries
_OLDEST_TIME = -1e300  # replaces NaN; finite, so that it displaces an empty heap slot
# The weight of a transition between two items, indexed by the number of items between them.
_TRANSITION_DECAY = np.exp(-np.arange(10, dtype=float32) / 2)


def find_latest_entries(
    indptr: np.ndarray, times: np.ndarray, tie_offsets: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the `max_count` latest entries of each CSR row, newest first. NaN is the oldest time.

    Ties are broken cyclically from entry `tie_offsets[row]` of the row, so that truncation does
    not always drop the same columns.

    Returns:
        For each selected entry: its index in `times`, the number of selected entries of its row
        that are strictly newer, and the number that have the same time, itself included.
    """
    selected_count = int(np.minimum(np.diff(indptr), max_count).sum())
    outputs = (
        np.empty(selected_count, int64),
        np.empty(selected_count, int32),
        np.empty(selected_count, int32),
    )
    heap = (np.empty((1, max_count), int32), np.empty((1, max_count)))
    _find_latest_entries(
        as_indptr(indptr), _as_float64(times), as_indices(tie_offsets), heap, outputs
    )
    return outputs


def _as_float64(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float64, ["C", "W"])


@jit_kernel
def _find_latest_entries(
    indptr: Any, times: Any, tie_offsets: Any, heap: Any, outputs: Any
) -> None:
    heap_indices, heap_times = heap
    entry_indices, newer_counts, tie_counts = outputs
    output_start = 0
    for row in range(len(indptr) - 1):
        row_start = indptr[row]
        row_length = indptr[row + 1] - row_start
        if row_length == 0:
            continue
        heap_size = min(row_length, heap_indices.shape[1])
        offset = int64(tie_offsets[row]) % row_length
        for k in range(heap_size):
            heap_indices[0, k] = -1
            heap_times[0, k] = -np.inf
        for k in range(row_length):
            # Subtracting is a cheaper modulo, as k + offset < 2 × row_length.
            time = times[row_start + k + offset - row_length * (k + offset >= row_length)]
            sort_key = time if time > _OLDEST_TIME else _OLDEST_TIME
            push_heap(heap_indices, heap_times, 0, heap_size, sort_key, int32(k))
        sort_heap(heap_indices, heap_times, 0, heap_size)

        tie_start = 0
        for k in range(heap_size):
            index = heap_indices[0, k] + offset
            entry_indices[output_start + k] = row_start + index - row_length * (index >= row_length)
            if k + 1 == heap_size or heap_times[0, k + 1] != heap_times[0, k]:
                for j in range(tie_start, k + 1):
                    newer_counts[output_start + j] = tie_start
                    tie_counts[output_start + j] = k + 1 - tie_start
                tie_start = k + 1
        output_start += heap_size


def compute_decayed_counts(
    interactions: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    item_count: int,
    maturity_times: np.ndarray,
    bucket_boundaries: np.ndarray,
    decay_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aggregate time-decayed interaction counts and rating sums by item.

    Args:
        interactions: A CSR matrix with a row per user: indptr, item indices, times and ratings.
        item_count: The number of items.
        maturity_times: For each user, the time from which their interactions are mature.
        bucket_boundaries: AGE_BUCKET_COUNT − 1 descending times. An interaction's age bucket is
            the number of boundaries that are later than it.
        decay_weights: An interaction's weight, by age bucket and half-life.

    Returns:
        For each item: the sum of `decay_weights` by maturity (new, then mature) and half-life,
        its oldest age bucket, and the count and the sum of its ratings.
    """
    indptr, item_indices, times, ratings = interactions
    outputs = (
        np.zeros((item_count, 2, decay_weights.shape[1])),
        np.zeros(item_count, int32),
        np.zeros((item_count, 2)),
    )
    _accumulate_decayed_counts(
        (as_indptr(indptr), as_indices(item_indices), _as_float64(times), as_float32(ratings)),
        (_as_float64(maturity_times), _as_float64(bucket_boundaries), _as_float64(decay_weights)),
        outputs,
    )
    return outputs


@jit_kernel
def _accumulate_decayed_counts(interactions: Any, time_arrays: Any, outputs: Any) -> None:
    indptr, item_indices, times, ratings = interactions
    maturity_times, bucket_boundaries, decay_weights = time_arrays
    decayed_counts, oldest_buckets, rating_sums = outputs
    for user in range(len(indptr) - 1):
        for entry in range(uint64(indptr[user]), uint64(indptr[user + 1])):
            time = times[entry]
            item = item_indices[entry]
            # A branchless binary search. The negations put NaN in the oldest bucket, as mature.
            bucket = uint64(0)
            for step in _BINARY_SEARCH_STEPS:
                is_older = not bucket_boundaries[bucket + uint64(step - 1)] <= time
                bucket += uint64(step) * uint64(is_older)
            is_mature = uint64(not time < maturity_times[user])
            for k in range(decay_weights.shape[1]):
                decayed_counts[item, is_mature, k] += decay_weights[bucket, k]
            oldest_buckets[item] = max(oldest_buckets[item], int32(bucket))
            if not np.isnan(ratings[entry]):
                rating_sums[item, 0] += 1
                rating_sums[item, 1] += ratings[entry]


def find_nearest_neighbours(
    sequences: tuple[np.ndarray, ...],
    is_source: np.ndarray,
    normalisers: np.ndarray,
    type_weights: np.ndarray,
    neighbour_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the most similar items of each item that has a source entry.

    The similarity of type t from item i to item j is
    normalisers[0, i, t] × normalisers[1, j, t] × a sum over the users who have both items.

    Args:
        sequences: The indptr, user indices, item indices, newer counts and tie counts of users'
            items, in the order of `find_latest_entries`.
        is_source: For each entry, whether it contributes to its item's similarities.
        normalisers: The factors in the formula above.
        type_weights: The weight of each similarity type in the sum that ranks neighbours. Its
            length is the number of types to compute.
        neighbour_count: The number of neighbours to keep for each item.

    Returns:
        The indices of the source items, their neighbours' indices padded with −1, and the
        similarities by source item, type and neighbour.
    """
    indptr, user_indices, item_indices, newer_counts, tie_counts = sequences
    item_count = normalisers.shape[1]
    user_weights = as_float32(1 / np.maximum(np.diff(indptr), 1))
    tie_weights = as_float32(tie_counts) ** -0.5

    source_entries = np.flatnonzero(is_source)
    item_offsets = compute_group_offsets(item_indices[source_entries], item_count)
    entries_by_item = source_entries[argsort_groups(item_indices[source_entries], item_count)]
    source_items = np.flatnonzero(np.diff(item_offsets))

    neighbours = np.full((len(source_items), neighbour_count), -1, int32)
    similarities = np.zeros((len(source_items), len(type_weights), neighbour_count), float32)
    _find_nearest_neighbours(
        (
            as_indptr(indptr),
            as_indices(user_indices),
            as_indices(item_indices),
            newer_counts,
            tie_counts,
            tie_weights,
            user_weights,
        ),
        (source_items, item_offsets, entries_by_item),
        (as_float32(normalisers), as_float32(type_weights), _TRANSITION_DECAY),
        (np.zeros((item_count, ACCUMULATOR_WIDTH), float32), np.empty(item_count + 1, np.uint32)),
        (neighbours, np.full(neighbours.shape, -np.inf, float32), similarities),
    )
    return source_items, neighbours, similarities


@jit_inline
def _accumulate_transitions(sequences: Any, source: int, transition_decay: Any, sums: Any) -> None:
    """Add the transitions from and to the entry `source` to `sums`.

    Items with equal times count in both directions, and divide the weight of one step.
    """
    indptr, user_indices, item_indices, newer_counts, tie_counts, tie_weights, _ = sequences
    user_start = indptr[user_indices[source]]
    user_stop = indptr[user_indices[source] + 1]
    source_weight = tie_weights[source]
    tie_start = user_start + newer_counts[source]
    tie_stop = user_start + newer_counts[source] + tie_counts[source]
    for entry in range(tie_start, tie_stop):
        sums[item_indices[entry], NEXT] += source_weight * source_weight
        sums[item_indices[entry], PREVIOUS] += source_weight * source_weight
    for entry in range(tie_start - 1, user_start - 1, -1):
        distance = newer_counts[source] - newer_counts[entry] - tie_counts[entry]
        if distance >= len(transition_decay):
            break
        weight = transition_decay[distance] * source_weight * tie_weights[entry]
        sums[item_indices[entry], NEXT] += weight
    for entry in range(tie_stop, user_stop):
        distance = newer_counts[entry] - newer_counts[source] - tie_counts[source]
        if distance >= len(transition_decay):
            break
        weight = transition_decay[distance] * source_weight * tie_weights[entry]
        sums[item_indices[entry], PREVIOUS] += weight


@jit_kernel
def _find_nearest_neighbours(
    sequences: Any, source_index: Any, weight_arrays: Any, scratch: Any, outputs: Any
) -> None:
    indptr, user_indices, item_indices, _, _, _, user_weights = sequences
    source_items, item_offsets, entries_by_item = source_index
    normalisers, type_weights, transition_decay = weight_arrays
    sums, touched_items = scratch
    neighbours, neighbour_scores, similarities = outputs
    type_count = similarities.shape[1]
    neighbour_count = similarities.shape[2]
    for output_row, item in enumerate(source_items):
        touched_count = uint64(0)
        for occurrence in range(item_offsets[item], item_offsets[item + 1]):
            source = entries_by_item[occurrence]
            user = user_indices[source]
            user_weight = user_weights[user]
            for entry in range(uint64(indptr[user]), uint64(indptr[user + 1])):
                neighbour = item_indices[entry]
                # A branchless append: the count advances only on an item's first occurrence.
                touched_items[touched_count] = neighbour
                touched_count += uint64(sums[neighbour, TOGETHER] == 0)
                sums[neighbour, TOGETHER] += user_weight
            if type_count > 1:
                _accumulate_transitions(sequences, source, transition_decay, sums)

        for k in range(touched_count):
            neighbour = touched_items[k]
            score = float32(0)
            for t in range(type_count):
                sums[neighbour, t] *= normalisers[0, item, t] * normalisers[1, neighbour, t]
                score += type_weights[t] * sums[neighbour, t]
            if neighbour != item:
                push_heap(
                    neighbours,
                    neighbour_scores,
                    output_row,
                    neighbour_count,
                    score,
                    int32(neighbour),
                )
        sort_heap(neighbours, neighbour_scores, output_row, neighbour_count)
        for k in range(min(neighbour_count, int64(touched_count) - 1)):
            for t in range(type_count):
                similarities[output_row, t, k] = sums[neighbours[output_row, k], t]

        for k in range(touched_count):
            for t in range(ACCUMULATOR_WIDTH):
                sums[touched_items[k], t] = 0
