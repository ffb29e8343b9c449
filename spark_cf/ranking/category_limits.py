"""`maxPer`: in descending order of score, a list skips the items of categories at their limit.

If the first candidates do not fill a list, further rounds rank more with its full categories
excluded. A list is therefore short only if no eligible item is within the limits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns, search_keys
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.kernels.list_filters import select_within_limits
from spark_cf.model.catalogue_table import CatalogueMetadata, split_labels
from spark_cf.ranking.filters import CategoryLimits, CsrIndices
from spark_cf.ranking.results import TopK, create_empty_top_k, sort_top_k, take_ranks

OVERFETCH_FACTOR = 2  # each round ranks this many candidates for each entry of a list
_MAX_CATEGORIES_PER_ITEM = 64  # in one column
_MAX_LIMIT = 2**30  # fits int32
_MAX_EXCLUDED_ENTRIES = 4_000_000  # in one call of a ranker
_MIN_QUERIES_PER_CALL = 8  # the scan's SIMD width

# Pairs of a stored catalogue column and the limit for each of its categories.
MaxPer = tuple[tuple[str, int], ...]
# (query indices, k, excluded, allowed) -> the lists of those queries, without limits.
SelectTopK = Callable[[np.ndarray, int, CsrIndices, CsrIndices | None], TopK]


def parse_max_per(max_per: Any, catalogue: CatalogueMetadata | None) -> MaxPer:
    """Validate a `maxPer` argument, and resolve its column names in `catalogue`."""
    if max_per is None:
        return ()
    if not isinstance(max_per, Mapping):
        raise InputError(f"Pass maxPer as a dict, such as {{'genre': 2}}, not {max_per!r:.60}.")
    if not max_per:
        return ()
    if not catalogue:
        raise InputError("maxPer needs a catalogue. Attach one with withItems or --items.")
    for column, limit in max_per.items():
        if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 1:
            raise InputError(f"maxPer[{column!r:.60}] must be a positive integer, not {limit!r}.")
    return tuple(
        (catalogue.resolve_text_column(str(column)), int(limit))
        for column, limit in max_per.items()
    )


@dataclass(frozen=True)
class CategoryEncoder:
    """Numbers the categories of some catalogue columns, one column after another."""

    category_keys: dict[str, np.ndarray]  # for each column, the sorted hashes of its categories
    widths: dict[str, int]  # for each column, the most categories that one item has

    @staticmethod
    def from_catalogue(catalogue: Partitioned[Columns], max_per: MaxPer) -> CategoryEncoder:
        """Collect the categories of the columns that `max_per` names."""
        columns = [column for column, _ in max_per]

        def summarise_column(rows: Columns, column: str) -> tuple[np.ndarray, int]:
            item_indices, labels = split_labels(rows[column])
            return np.unique(ids.hash_ids(labels)), int(np.bincount(item_indices).max(initial=0))

        partition_summaries = catalogue.map(
            lambda rows: {column: summarise_column(rows, column) for column in columns}
        ).collect()
        category_keys = {}
        widths = {}
        for column in columns:
            summaries = [summary[column] for summary in partition_summaries]
            category_keys[column] = np.unique(np.concatenate([keys for keys, _ in summaries]))
            widths[column] = max(width for _, width in summaries)
        if (max_width := max(widths.values())) > _MAX_CATEGORIES_PER_ITEM:
            raise InputError(
                f"maxPer supports up to {_MAX_CATEGORIES_PER_ITEM} categories for each item in a "
                f"column, but an item has {max_width}."
            )
        return CategoryEncoder(category_keys, widths)

    @property
    def category_count(self) -> int:
        return sum(map(len, self.category_keys.values()))

    def encode_limits(self, max_per: MaxPer) -> np.ndarray:
        """Return the limit of each category code."""
        limits = [
            np.full(len(self.category_keys[column]), min(limit, _MAX_LIMIT))
            for column, limit in max_per
        ]
        return np.concatenate(limits, dtype=np.int32)

    def encode_items(self, item_keys: np.ndarray, catalogue_rows: Columns) -> np.ndarray:
        """Return a row of category codes for each of `item_keys`, padded with −1.

        An item without a category is under no limit.
        """
        item_indices, is_item = search_keys(item_keys, catalogue_rows["key"])
        first_code = 0
        blocks = []
        for column, category_keys in self.category_keys.items():
            rows, labels = split_labels(catalogue_rows[column])
            codes = first_code + np.searchsorted(category_keys, ids.hash_ids(labels))
            offsets_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
            is_kept = is_item[rows]
            block = np.full((len(item_keys), self.widths[column]), -1, np.int32)
            block[item_indices[rows[is_kept]], offsets_in_row[is_kept]] = codes[is_kept]
            blocks.append(block)
            first_code += len(category_keys)
        return np.hstack(blocks)


def rank_within_limits(
    select_top_k: SelectTopK,
    k: int,
    excluded: CsrIndices,
    allowed: CsrIndices | None,
    limits: CategoryLimits,
) -> TopK:
    """Return a list within `limits` for each row of `excluded`."""
    codes = limits.categories.codes
    fetch_count = OVERFETCH_FACTOR * k
    query_count = excluded.row_count
    first_candidates = select_top_k(np.arange(query_count), fetch_count, excluded, allowed)
    (top_indices, scores), needs_more = extend_lists(
        create_empty_top_k(query_count, k), first_candidates, codes, limits.max_counts
    )

    def run_round(queries: np.ndarray) -> None:
        lists = top_indices[queries]
        is_entry = lists >= 0
        indptr = np.concatenate([[0], np.cumsum(is_entry.sum(1))])
        recommended = CsrIndices(indptr, lists[is_entry].astype(np.uint32))
        full_categories = find_full_categories(lists, codes, limits.max_counts)
        query_excluded = excluded
        query_allowed = allowed
        if len(queries) < query_count:
            query_excluded = excluded.take_rows(queries)
            query_allowed = allowed and allowed.take_rows(queries)
        query_excluded = query_excluded.concat_rows(recommended).concat_rows(
            limits.categories.find_members(full_categories)
        )
        candidates = select_top_k(queries, fetch_count, query_excluded, query_allowed)
        (top_indices[queries], scores[queries]), needs_more[queries] = extend_lists(
            (lists, scores[queries]), candidates, codes, limits.max_counts
        )

    batch_size = get_refill_batch_size(len(codes))
    while len(pending := np.flatnonzero(needs_more)):
        for start in range(0, len(pending), batch_size):
            run_round(pending[start : start + batch_size])
    return sort_top_k(top_indices, scores, k)


def get_refill_batch_size(candidate_count: int) -> int:
    """Return the batch size for queries whose full categories may exclude every candidate."""
    return _MIN_QUERIES_PER_CALL + _MAX_EXCLUDED_ENTRIES // max(1, candidate_count)


def extend_lists(
    lists: TopK, candidates: TopK, codes: np.ndarray, max_counts: np.ndarray
) -> tuple[TopK, np.ndarray]:
    """Append to `lists` the `candidates` that keep each category within `max_counts`.

    Returns the extended lists, and whether each needs another round: it is still short, and its
    query may have further candidates.
    """
    query_count, k = lists[0].shape
    padding = create_empty_top_k(query_count, 1)  # the column that a rank of −1 selects
    indices = np.concatenate([lists[0], candidates[0], padding[0]], axis=1)
    scores = np.concatenate([lists[1], candidates[1], padding[1]], axis=1)
    ranks = select_within_limits(indices, codes, max_counts, k)
    extended = take_ranks(indices, scores, ranks)
    if candidates[0].shape[1] < OVERFETCH_FACTOR * k:  # the round ranked every candidate
        return extended, np.zeros(query_count, bool)
    return extended, (ranks[:, -1] < 0) & (candidates[0][:, -1] >= 0)


def find_full_categories(
    top_indices: np.ndarray, codes: np.ndarray, max_counts: np.ndarray
) -> sparse.csr_array:
    """Return a boolean matrix of the categories that have reached their limit in each list."""
    queries, ranks = np.nonzero(top_indices >= 0)
    entry_codes = codes[top_indices[queries, ranks]]
    entries, columns = np.nonzero(entry_codes >= 0)
    cells = queries[entries], entry_codes[entries, columns]
    shape = len(top_indices), len(max_counts)
    counts = sparse.csr_array((np.ones(len(entries), np.int32), cells), shape)
    counts.data = counts.data >= max_counts[counts.indices]
    counts.eliminate_zeros()
    return counts
