"""The filters on a batch's lists, expressed as indices into the ranker's candidates."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from spark_cf.engine.columns import search_keys
from spark_cf.engine.coo_matrix import CooMatrix, concatenate_ranges
from spark_cf.kernels.list_filters import concat_csr_rows

NO_INDICES = np.empty(0, np.uint32)

# The blend scores every item of an allow list up to this length, and scans for longer ones.
MAX_SHORT_ALLOW_LIST = 256


class CsrIndices(NamedTuple):
    """A sparsity pattern in CSR layout: row r holds indices[indptr[r]:indptr[r + 1]].

    `indptr` need not start at 0. Several methods have a fast path for one row, which is a served
    request.
    """

    indptr: np.ndarray
    indices: np.ndarray

    @staticmethod
    def create_empty(row_count: int) -> CsrIndices:
        """Create `row_count` empty rows."""
        return CsrIndices(np.zeros(row_count + 1, np.int64), NO_INDICES)

    @staticmethod
    def from_row(indices: np.ndarray) -> CsrIndices:
        """Create a single row."""
        return CsrIndices(np.array([0, len(indices)]), indices)

    @staticmethod
    def from_matrix(matrix: np.ndarray) -> CsrIndices:
        """Create one row for each row of a dense matrix of indices."""
        if len(matrix) == 1:
            return CsrIndices.from_row(matrix[0])
        return CsrIndices(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())

    @staticmethod
    def repeat_row(indices: np.ndarray, row_count: int) -> CsrIndices:
        """Create `row_count` rows that each hold `indices`."""
        if row_count == 1:
            return CsrIndices.from_row(indices.astype(np.uint32))
        return CsrIndices.from_matrix(np.tile(indices.astype(np.uint32), (row_count, 1)))

    @property
    def row_count(self) -> int:
        return len(self.indptr) - 1

    def get_row_slice(self, row: int) -> slice:
        """Return the slice of `indices` that belongs to `row`."""
        return slice(self.indptr[row], self.indptr[row + 1])

    def compute_row_indices(self) -> np.ndarray:
        """Return the row of each entry."""
        if self.row_count == 1:
            return np.zeros(self.indptr[1] - self.indptr[0], np.intp)
        return np.repeat(np.arange(self.row_count), np.diff(self.indptr))

    def slice_rows(self, row_slice: slice) -> CsrIndices:
        """Return consecutive rows, without copying."""
        return CsrIndices(self.indptr[row_slice.start : row_slice.stop + 1], self.indices)

    def take_rows(self, rows: np.ndarray) -> CsrIndices:
        """Return a copy of the rows with these indices."""
        indptr, entries = locate_rows(self.indptr, rows)
        return CsrIndices(indptr, self.indices[entries])

    def concat_rows(self, other: CsrIndices) -> CsrIndices:
        """Return each row followed by the same row of `other`."""
        if len(self.indices) == 0:
            return other
        if self.row_count == 1:
            rows = self.indices[self.get_row_slice(0)], other.indices[other.get_row_slice(0)]
            return CsrIndices.from_row(np.concatenate(rows, dtype=np.uint32, casting="unsafe"))
        return CsrIndices(*concat_csr_rows(self, other))


class CategoryIndex:
    """The candidates' categories for `maxPer`, and their inverted index.

    Row c of `codes` holds the category codes of candidate c, padded with −1.
    """

    def __init__(self, codes: np.ndarray, category_count: int) -> None:
        self.codes = codes
        self._category_count = category_count

    @cached_property
    def _members(self) -> CsrIndices:
        """The candidates of each category."""
        candidates, columns = np.nonzero(self.codes >= 0)
        cells = self.codes[candidates, columns], candidates
        shape = self._category_count, len(self.codes)
        membership = sparse.csr_array((np.ones(len(candidates), bool), cells), shape)
        return CsrIndices(membership.indptr, membership.indices.astype(np.uint32))

    def find_members(self, categories: sparse.csr_array) -> CsrIndices:
        """Return, for each row of `categories`, the candidates in any of its categories."""
        members = self._members.take_rows(categories.indices)
        return CsrIndices(members.indptr[categories.indptr], members.indices)


class CategoryLimits(NamedTuple):
    """`maxPer`: a list holds at most max_counts[code] items of the category with that code."""

    categories: CategoryIndex
    max_counts: np.ndarray


class ItemFilters(NamedTuple):
    """Which candidates each query of a batch may get.

    Attributes:
        excluded: For each query, the candidates that it may not get. Duplicates are allowed.
        allowed: For each query, the only candidates that it may get. All of them are scored.
        allow_list: The only candidates that any query may get. Not combined with `allowed`.
        category_limits: The limits of `maxPer`.
    """

    excluded: CsrIndices
    allowed: CsrIndices | None = None
    allow_list: np.ndarray | None = None
    category_limits: CategoryLimits | None = None


def locate_rows(indptr: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `indptr` of a selection of CSR rows, and the indices of their entries."""
    starts = indptr[:-1][rows]
    stops = indptr[1:][rows]
    return np.r_[0, np.cumsum(stops - starts)], concatenate_ranges(starts, stops)


def pairs_to_csr(
    query_keys: np.ndarray,
    candidate_keys: np.ndarray,
    pairs: CooMatrix | None,
    is_eligible: np.ndarray | None = None,
) -> CsrIndices:
    """Convert `pairs`, sorted by row, to one row of candidate indices for each query.

    Pairs are dropped if their row is not in `query_keys`, their column is not in `candidate_keys`,
    or `is_eligible` is false for their candidate. Both key arrays are sorted.
    """
    if pairs is None:
        return CsrIndices.create_empty(len(query_keys))
    pairs = pairs.drop_ids()
    query_indices, is_query = search_keys(query_keys, pairs.row_labels["key"])
    if not is_query.all():
        pairs = pairs.filter(is_query.take(pairs.row_indices))

    if pairs.column_labels["key"] is candidate_keys and is_eligible is None:
        indices = pairs.column_indices.astype(np.uint32, copy=False)
    else:
        candidate_indices, is_candidate = search_keys(candidate_keys, pairs.column_labels["key"])
        if is_eligible is not None and len(is_eligible):
            is_candidate &= is_eligible[candidate_indices]
        if not is_candidate.all():
            pairs = pairs.filter(is_candidate.take(pairs.column_indices))
        indices = candidate_indices.astype(np.uint32).take(pairs.column_indices)

    entry_counts = np.zeros(len(query_keys) + 1, np.int64)
    entry_counts[query_indices[is_query] + 1] = np.diff(pairs.compute_indptr())[is_query]
    return CsrIndices(np.cumsum(entry_counts), indices)
