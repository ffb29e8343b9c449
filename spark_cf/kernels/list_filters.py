"""Kernels for the filters on lists. CSR rows are passed as a pair (indptr, indices)."""

from typing import Any

import numpy as np
from numpy import int32

from spark_cf.kernels.heaps import push_heap, sort_heap
from spark_cf.kernels.jit import as_float32, as_indices, as_indptr, jit_inline, jit_kernel


def concat_csr_rows(first: tuple, second: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of `first` followed by the same row of `second`."""
    first_indptr = first[0]
    second_indptr = second[0]
    indptr = first_indptr - first_indptr[0] + second_indptr - second_indptr[0]
    indices = np.empty(indptr[-1], np.uint32)
    _concat_rows(_as_csr(first), _as_csr(second), indices)
    return indptr, indices


def select_row_top_k(
    candidates: tuple, candidate_scores: np.ndarray, excluded: tuple, item_count: int, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `k` best distinct items in each row of `candidates`, and their scores.

    `candidate_scores` has one value for each entry of `candidates`. Items in the same row of
    `excluded` are skipped. Short lists are padded with −1 and −inf.
    """
    shape = len(candidates[0]) - 1, min(k, item_count)
    top_items = np.full(shape, -1, int32)
    top_scores = np.full(shape, -np.inf, np.float32)
    if top_items.size:
        _select_row_top_k(
            _as_csr(candidates),
            as_float32(candidate_scores),
            _as_csr(excluded),
            np.full(item_count, -1, int32),
            top_items,
            top_scores,
        )
    return top_items, top_scores


def select_within_limits(
    lists: np.ndarray, category_codes: np.ndarray, max_counts: np.ndarray, k: int
) -> np.ndarray:
    """Return the ranks of each list's first `k` items that keep every category within its limit.

    Row i of `category_codes` holds item i's indices into `max_counts`. −1 pads `lists`,
    `category_codes` and the result.
    """
    ranks = np.full((len(lists), k), -1, int32)
    _select_within_limits(
        np.require(lists, int32, ["C", "W"]),
        np.require(category_codes, int32, ["C", "W"]),
        max_counts.astype(int32),
        ranks,
    )
    return ranks


def _as_csr(rows: tuple) -> tuple[np.ndarray, np.ndarray]:
    indptr, indices = rows
    return as_indptr(indptr), as_indices(indices)


@jit_kernel
def _concat_rows(first: Any, second: Any, output: Any) -> None:
    output_index = 0
    for row in range(len(first[0]) - 1):
        for indptr, indices in (first, second):
            for entry in range(indptr[row], indptr[row + 1]):
                output[output_index] = indices[entry]
                output_index += 1


@jit_kernel
def _select_row_top_k(
    candidates: Any,
    scores: Any,
    excluded: Any,
    skipped_in_row: Any,
    top_items: Any,
    top_scores: Any,
) -> None:
    """`skipped_in_row` holds, for each item, the last row that excluded or already scored it."""
    indptr, items = candidates
    excluded_indptr, excluded_items = excluded
    k = top_items.shape[1]
    for row in range(len(top_items)):
        for entry in range(excluded_indptr[row], excluded_indptr[row + 1]):
            skipped_in_row[excluded_items[entry]] = row
        for entry in range(indptr[row], indptr[row + 1]):
            item = items[entry]
            if skipped_in_row[item] != row:
                skipped_in_row[item] = row
                push_heap(top_items, top_scores, row, k, scores[entry - indptr[0]], int32(item))
        sort_heap(top_items, top_scores, row, k)


@jit_kernel
def _select_within_limits(lists: Any, codes: Any, remaining_counts: Any, ranks: Any) -> None:
    for row in range(len(lists)):
        selected_count = 0
        for rank in range(lists.shape[1]):
            item = lists[row, rank]
            is_selected = item >= 0 and selected_count < ranks.shape[1]
            for j in range(codes.shape[1] if is_selected else 0):
                is_selected &= codes[item, j] < 0 or remaining_counts[codes[item, j]] > 0
            if is_selected:
                ranks[row, selected_count] = rank
                selected_count += 1
                _add_to_counts(remaining_counts, codes, item, -1)
        for i in range(selected_count):  # restore the counts for the next list
            _add_to_counts(remaining_counts, codes, lists[row, ranks[row, i]], 1)


@jit_inline
def _add_to_counts(counts: Any, codes: Any, item: int, increment: int) -> None:
    for j in range(codes.shape[1]):
        if codes[item, j] >= 0:
            counts[codes[item, j]] += increment
