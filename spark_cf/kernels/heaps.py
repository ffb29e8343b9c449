"""Bounded min-heaps for top-k selection, each in one row of `items` and `scores`.

A heap is initialised with −1 and −inf, and keeps its worst entry at the root. Ties break towards
the lower item index.
"""

from typing import Any

from spark_cf.kernels.jit import jit_inline


@jit_inline
def _is_worse(score: Any, item: int, other_score: Any, other_item: int) -> bool:
    return (score < other_score) | ((score == other_score) & (item > other_item))


@jit_inline
def _replace_root(items: Any, scores: Any, row: int, size: int, score: Any, item: int) -> None:
    """Replace the root with (`item`, `score`), and sift it down."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size:
            child += _is_worse(
                scores[row, child + 1], items[row, child + 1], scores[row, child], items[row, child]
            )
        if not _is_worse(scores[row, child], items[row, child], score, item):
            break
        items[row, node] = items[row, child]
        scores[row, node] = scores[row, child]
        node = child
    items[row, node] = item
    scores[row, node] = score


@jit_inline
def push_heap(items: Any, scores: Any, row: int, size: int, score: Any, item: int) -> None:
    """Insert (`item`, `score`) if it is better than the worst entry, which it then replaces."""
    if score >= scores[row, 0] and _is_worse(scores[row, 0], items[row, 0], score, item):
        _replace_root(items, scores, row, size, score, item)


@jit_inline
def sort_heap(items: Any, scores: Any, row: int, size: int) -> None:
    """Sort the heap in place, best first."""
    for last in range(size - 1, 0, -1):
        score = scores[row, last]
        item = items[row, last]
        scores[row, last] = scores[row, 0]
        items[row, last] = items[row, 0]
        _replace_root(items, scores, row, last, score, item)
