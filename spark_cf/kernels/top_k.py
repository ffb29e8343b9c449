"""Scores of given pairs, and the exact top k candidates of each query.

A pair's score is s = a·b + offset_a + offset_b. If s is positive and there is a gate, s is
multiplied by sigmoid(g_a·g_b + gate_offset_a + gate_offset_b). The gate only lowers a score, so it
is computed only for the few candidates whose s could enter the list.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import float32, int64

from spark_cf.kernels.heaps import push_heap, sort_heap
from spark_cf.kernels.jit import (
    LANES,
    as_float32,
    as_indices,
    as_indptr,
    jit_inline,
    jit_kernel,
    pad_columns,
)
from spark_cf.kernels.simd import (
    add,
    compare_greater_equal,
    fma,
    load,
    load_splat,
    multiply_tile,
    reduce_sums,
    splat,
    store,
)

_COPY_CHUNK_ROWS = 4096  # avoids a temporary third copy of all the vectors
_HIGH_OFFSET_DIVISOR = 100  # the 1% of candidates with the highest offsets are scanned first
_BOUND_CHECK_INTERVAL = 64  # candidates between two tests for early termination
_NORM_MARGIN = 1.001  # these three keep the bounds valid despite float32 rounding
_BOUND_MARGIN = 1e-6
_SCREENING_MARGIN = 2e-4
_STATE_ROW_COUNT = 4  # of the scan's workspace, after the queries' vectors
_NO_GATE = np.empty((0, 0), float32), np.empty(0, float32)


@dataclass(frozen=True)
class ScoringVectors:
    """The queries' or the candidates' terms of the score. Without a gate, its arrays are None."""

    vectors: np.ndarray
    offsets: np.ndarray
    gate_vectors: np.ndarray | None = None
    gate_offsets: np.ndarray | None = None

    def get_gate(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the gate's vectors and offsets, which are empty without a gate."""
        if self.gate_vectors is None:
            return _NO_GATE
        return as_float32(self.gate_vectors), as_float32(self.gate_offsets)


def compute_dot_products(
    left: np.ndarray, left_indices: np.ndarray, right: np.ndarray, right_indices: np.ndarray
) -> np.ndarray:
    """Return left[left_indices[i]] · right[right_indices[i]] for each i."""
    products = np.empty(len(left_indices), float32)
    _compute_dot_products(
        as_float32(left),
        as_indices(left_indices),
        as_float32(right),
        as_indices(right_indices),
        products,
    )
    return products


def score_pairs(
    queries: ScoringVectors,
    query_indices: np.ndarray,
    candidates: ScoringVectors,
    candidate_indices: np.ndarray,
) -> np.ndarray:
    """Return the score of each pair (query_indices[i], candidate_indices[i])."""
    scores = compute_dot_products(
        queries.vectors, query_indices, candidates.vectors, candidate_indices
    )
    scores += queries.offsets[query_indices] + candidates.offsets[candidate_indices]
    if queries.gate_vectors is None:
        return scores
    query_gates, query_offsets = queries.get_gate()
    candidate_gates, candidate_offsets = candidates.get_gate()
    logits = compute_dot_products(query_gates, query_indices, candidate_gates, candidate_indices)
    logits = logits + query_offsets[query_indices] + candidate_offsets[candidate_indices]
    sigmoids = 0.5 + 0.5 * np.tanh(logits / 2)
    return np.where(scores > 0, scores * sigmoids, scores)


class CandidateScanner:
    """Candidates in scan order, prepared once for any number of queries. It is thread-safe.

    The order is by descending norm, so that a scan can stop once no later candidate can enter the
    list. The candidates with the highest offsets come first, or one of them would prevent the stop.
    """

    def __init__(self, candidates: ScoringVectors) -> None:
        vectors = candidates.vectors
        count, rank = vectors.shape
        norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
        sort_keys = -norms
        sort_keys[np.argsort(candidates.offsets)[count - count // _HIGH_OFFSET_DIVISOR :]] = -np.inf
        order = as_indices(np.argsort(sort_keys))
        padded_order = np.r_[order, np.zeros(-count % LANES, np.uint32)]

        self.candidate_count = count
        self._order = order
        self._vectors = pad_columns(np.broadcast_to(float32(0), (len(padded_order), rank)))
        for start in range(0, len(padded_order), _COPY_CHUNK_ROWS):
            chunk = slice(start, start + _COPY_CHUNK_ROWS)
            self._vectors[chunk, :rank] = vectors[padded_order[chunk]]
        self._offsets = as_float32(candidates.offsets[padded_order])
        self._norm_bounds = _compute_suffix_maxima(norms[order])
        self._offset_bounds = _compute_suffix_maxima(self._offsets[:count])
        self._gate = candidates.get_gate()

    def restrict_to(self, is_eligible: np.ndarray) -> "CandidateScanner":
        """Return a scanner with the same indices that selects only where `is_eligible`."""
        restricted = copy(self)
        restricted._offsets = self._offsets.copy()
        restricted._offsets[: self.candidate_count][~is_eligible[self._order]] = -np.inf
        return restricted

    def select_top_k(
        self, queries: ScoringVectors, k: int, indptr: np.ndarray, excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each query's best `k` candidate indices and scores, padded with −1 and −inf.

        Query q skips the candidates excluded[indptr[q]:indptr[q + 1]]. Ties break towards the
        lower index. A query's result is bit-identical whatever other queries are in the call.
        """
        shape = len(queries.vectors), min(k, self.candidate_count)
        top_indices = np.empty(shape, np.int32)
        top_scores = np.empty(shape, float32)
        if top_indices.size:
            width = self._vectors.shape[1]
            bounds = self._norm_bounds, self._offset_bounds
            _scan_candidates(
                (as_float32(queries.vectors), as_float32(queries.offsets), *queries.get_gate()),
                (self._vectors, self._offsets, *bounds, self._order, *self._gate),
                (as_indptr(indptr), as_indices(excluded), np.zeros(self.candidate_count, np.uint8)),
                np.zeros((width + _STATE_ROW_COUNT + width // LANES, LANES), float32),
                top_indices,
                top_scores,
            )
        return top_indices, top_scores


def _compute_suffix_maxima(values: np.ndarray) -> np.ndarray:
    """Return max(values[i:]) for each i."""
    return as_float32(np.maximum.accumulate(values[::-1])[::-1])


def select_top_k(
    queries: ScoringVectors,
    candidates: ScoringVectors,
    k: int,
    indptr: np.ndarray,
    excluded: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Run `CandidateScanner.select_top_k` over `candidates` that are scanned only once."""
    return CandidateScanner(candidates).select_top_k(queries, k, indptr, excluded)


@jit_inline
def compute_row_dot(left: Any, left_row: int, right: Any, right_row: int) -> Any:
    """Return left[left_row] · right[right_row]."""
    total = float32(0)
    for j in range(left.shape[1]):
        total += left[left_row, j] * right[right_row, j]
    return total


@jit_kernel
def _compute_dot_products(
    left: Any, left_indices: Any, right: Any, right_indices: Any, products: Any
) -> None:
    for i in range(len(left_indices)):
        products[i] = compute_row_dot(left, left_indices[i], right, right_indices[i])


@jit_inline
def _compute_eight_dots(
    matrix: Any, matrix_offset: int, width: int, vector: Any, vector_offset: int
) -> Any:
    """Return, in lane i, the dot product of `vector` with the i-th row from `matrix_offset`."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = splat(0)
    for j in range(0, width, LANES):
        values = load(vector, vector_offset + j)
        offset = matrix_offset + j
        sum0 = fma(load(matrix, offset), values, sum0)
        sum1 = fma(load(matrix, offset + width), values, sum1)
        sum2 = fma(load(matrix, offset + 2 * width), values, sum2)
        sum3 = fma(load(matrix, offset + 3 * width), values, sum3)
        sum4 = fma(load(matrix, offset + 4 * width), values, sum4)
        sum5 = fma(load(matrix, offset + 5 * width), values, sum5)
        sum6 = fma(load(matrix, offset + 6 * width), values, sum6)
        sum7 = fma(load(matrix, offset + 7 * width), values, sum7)
    return reduce_sums((sum0, sum1, sum2, sum3, sum4, sum5, sum6, sum7))


@jit_kernel
def _scan_candidates(
    queries: Any,
    candidates: Any,
    exclusions: Any,
    workspace: Any,
    top_indices: Any,
    top_scores: Any,
) -> None:
    """Scan for eight queries at a time, one in each SIMD lane.

    Each column of `workspace` is a lane. Its rows hold the transposed query vectors, then four rows
    of state, and then the last query's vector in row-major order. Bit i of an `exclusion_masks`
    entry says that lane i excludes that candidate.

    A single query would waste seven lanes, so it first screens eight candidates at a time. Those
    sums round differently, so they only decide which tiles can be skipped.
    """
    query_vectors, query_offsets, query_gates, query_gate_offsets = queries
    vectors, offsets, norm_bounds, offset_bounds, order, gates, gate_offsets = candidates
    indptr, excluded, exclusion_masks = exclusions
    rank = query_vectors.shape[1]
    width = vectors.shape[1]
    k = top_indices.shape[1]
    threshold_row = rank  # the worst score in each lane's heap
    offset_row = rank + 1
    norm_row = rank + 2
    score_row = rank + 3
    single_query_row = rank + _STATE_ROW_COUNT

    for first_query in range(0, len(query_vectors), LANES):
        lane_count = min(LANES, len(query_vectors) - first_query)
        for lane in range(LANES):
            workspace[threshold_row, lane] = -np.inf if lane < lane_count else np.inf
        for lane in range(lane_count):
            query = first_query + lane
            for j in range(rank):
                workspace[j, lane] = query_vectors[query, j]
                workspace[single_query_row + j // LANES, j % LANES] = query_vectors[query, j]
            for j in range(k):
                top_indices[query, j] = -1
                top_scores[query, j] = -np.inf
            workspace[offset_row, lane] = query_offsets[query]
            squared_norm = compute_row_dot(query_vectors, query, query_vectors, query)
            workspace[norm_row, lane] = _NORM_MARGIN * np.sqrt(squared_norm)
            for entry in range(indptr[query], indptr[query + 1]):
                exclusion_masks[excluded[entry]] |= 1 << lane

        for start in range(0, len(order), LANES):
            if start % _BOUND_CHECK_INTERVAL == 0:
                can_improve = False
                for lane in range(lane_count):
                    bound = workspace[norm_row, lane] * norm_bounds[start] + offset_bounds[start]
                    max_score = bound + workspace[offset_row, lane] + _BOUND_MARGIN * abs(bound)
                    can_improve |= max_score >= workspace[threshold_row, lane]
                if not can_improve:
                    break
            if lane_count == 1:
                estimates = _compute_eight_dots(
                    vectors, start * width, width, workspace, single_query_row * LANES
                )
                margin = float32(_SCREENING_MARGIN) * workspace[norm_row, 0] * norm_bounds[start]
                estimates = add(add(estimates, splat(margin)), load(offsets, start))
                estimates = add(estimates, splat(workspace[offset_row, 0]))
                screened_mask = compare_greater_equal(estimates, splat(workspace[threshold_row, 0]))
                if screened_mask == 0:
                    continue
                can_improve = False
                for i in range(min(LANES, len(order) - start)):
                    can_improve |= (screened_mask >> i & 1) > exclusion_masks[order[start + i]]
                if not can_improve:
                    continue

            scan_index = start - 1
            for sums in multiply_tile(
                vectors, start * width, int64(1), width, workspace, int64(0), int64(LANES), rank
            ):
                scan_index += 1
                sums = add(sums, load_splat(offsets, scan_index))
                sums = add(sums, load(workspace, offset_row * LANES))
                lane_mask = compare_greater_equal(sums, load(workspace, threshold_row * LANES))
                if lane_mask == 0 or scan_index >= len(order):
                    continue
                candidate = np.int32(order[scan_index])
                lane_mask &= ~int64(exclusion_masks[candidate])
                store(workspace, score_row * LANES, sums)
                for lane in range(lane_count):
                    if lane_mask >> lane & 1:
                        query = first_query + lane
                        score = workspace[score_row, lane]
                        if len(query_gates) and score > 0:
                            logit = query_gate_offsets[query] + gate_offsets[candidate]
                            logit += compute_row_dot(query_gates, query, gates, int64(candidate))
                            score /= float32(1) + np.exp(-logit)
                        push_heap(top_indices, top_scores, query, k, score, candidate)
                        workspace[threshold_row, lane] = top_scores[query, 0]

        for entry in range(indptr[first_query], indptr[first_query + lane_count]):
            exclusion_masks[excluded[entry]] = 0
        for query in range(first_query, first_query + lane_count):
            sort_heap(top_indices, top_scores, query, k)
