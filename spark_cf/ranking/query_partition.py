"""One partition of a batch job's queries, and its conversion to the batches that a ranker takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import sparse

from spark_cf.engine.columns import Columns, search_keys, select_columns, take_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.model.blend import Blend
from spark_cf.ranking.category_limits import OVERFETCH_FACTOR, get_refill_batch_size
from spark_cf.ranking.filters import (
    CategoryIndex,
    CategoryLimits,
    CsrIndices,
    ItemFilters,
    pairs_to_csr,
)
from spark_cf.ranking.history_index import UserHistoryIndex
from spark_cf.ranking.query_batch import QueryBatch, slice_rows
from spark_cf.ranking.ranker import IS_ELIGIBLE, Ranker
from spark_cf.ranking.results import CATEGORY_CODES, Recommendations

MAX_BATCH_FLOATS = 2_000_000  # held for the queries of one batch


@dataclass(frozen=True)
class QueryPartition:
    """Queries with their histories and filters, by key, so that any candidates can be ranked.

    Each matrix of pairs is sorted by query, and may include other queries.

    Attributes:
        rows: The queries' rows.
        history: The interactions of queries that are users or baskets.
        excludes_history: Whether the items in `history` are excluded.
        excluded_pairs: Further (query, candidate) pairs that are excluded.
        allowed_pairs: The only (query, candidate) pairs that may be recommended.
        full_categories: In a later round of `maxPer`, the categories that each query excludes.
    """

    rows: Columns
    history: CooMatrix | None = None
    excludes_history: bool = False
    excluded_pairs: tuple[CooMatrix, ...] = ()
    allowed_pairs: CooMatrix | None = None
    full_categories: sparse.csr_array | None = None

    def exclude_pairs(self, pairs: CooMatrix) -> QueryPartition:
        """Return the partition with `pairs` excluded too."""
        return replace(self, excluded_pairs=(*self.excluded_pairs, pairs))

    def take_queries(self, query_indices: np.ndarray) -> QueryPartition:
        """Return the queries with these ascending indices, without `full_categories`."""
        rows = take_rows(self.rows, query_indices)

        def select_pairs(pairs: CooMatrix) -> CooMatrix:
            _, is_selected = search_keys(rows["key"], pairs.row_labels["key"])
            return pairs.take(pairs.find_row_entries(is_selected))

        return QueryPartition(
            rows,
            None if self.history is None else select_pairs(self.history),
            self.excludes_history,
            tuple(map(select_pairs, self.excluded_pairs)),
            None if self.allowed_pairs is None else select_pairs(self.allowed_pairs),
        )

    def select_exclusions(self) -> QueryPartition:
        """Return only the keys and exclusions, which are cheap to send to every candidate block."""
        excluded_pairs = self.excluded_pairs
        if self.excludes_history and self.history is not None:
            excluded_pairs = (self.history, *excluded_pairs)
        return QueryPartition(
            select_columns(self.rows, ()),
            excluded_pairs=tuple(pairs.drop_ids() for pairs in excluded_pairs),
            full_categories=self.full_categories,
        )

    def iterate_batches(
        self, candidates: Columns, batch_size: int, blend: Blend | None = None
    ) -> Iterator[tuple[QueryBatch, ItemFilters]]:
        """Yield consecutive batches of at most `batch_size` queries, indexed over `candidates`.

        An empty partition yields one empty batch.
        """
        query_keys = self.rows["key"]
        candidate_keys = candidates["key"]
        exclusions = [
            pairs_to_csr(query_keys, candidate_keys, pairs) for pairs in self.excluded_pairs
        ]
        history = None
        if self.history is not None:
            history = UserHistoryIndex.from_interactions(
                query_keys, candidate_keys, self.history, blend
            )
            if self.excludes_history:
                exclusions.append(history.items)
        no_exclusions = CsrIndices.create_empty(len(query_keys))
        excluded = reduce(CsrIndices.concat_rows, exclusions, no_exclusions)
        allowed = None
        if self.allowed_pairs is not None:
            is_eligible = candidates.get(IS_ELIGIBLE)
            allowed = pairs_to_csr(query_keys, candidate_keys, self.allowed_pairs, is_eligible)
        if self.full_categories is not None:
            categories = CategoryIndex(candidates[CATEGORY_CODES], self.full_categories.shape[1])
            batch_size = min(batch_size, get_refill_batch_size(len(candidate_keys)))

        for start in range(0, max(1, len(query_keys)), batch_size):
            row_slice = slice(start, start + batch_size)
            batch_excluded = excluded.slice_rows(row_slice)
            if self.full_categories is not None:
                members = categories.find_members(self.full_categories[row_slice])
                batch_excluded = batch_excluded.concat_rows(members)
            yield (
                QueryBatch(slice_rows(self.rows, row_slice), history, row_slice),
                ItemFilters(batch_excluded, allowed and allowed.slice_rows(row_slice)),
            )


def rank_partition(
    ranker: Ranker,
    partition: QueryPartition,
    k: int,
    blend: Blend | None = None,
    has_short_allow_list: bool = False,
    max_counts: np.ndarray | None = None,
) -> Iterator[Recommendations]:
    """Rank the queries of `partition`, one batch at a time.

    Args:
        ranker: The ranker over the candidates.
        partition: The queries.
        k: The length of the lists.
        blend: The ranker's blend, if it has one.
        has_short_allow_list: Whether the eligible candidates come from a short allow list.
        max_counts: The limit of each category code, if the ranker is to apply `maxPer`.
    """
    candidates = ranker.candidates
    allow_list = np.flatnonzero(candidates[IS_ELIGIBLE]) if has_short_allow_list else None
    limits = None
    fetch_count = k
    if max_counts is not None:
        categories = CategoryIndex(candidates[CATEGORY_CODES], len(max_counts))
        limits = CategoryLimits(categories, max_counts)
        fetch_count = OVERFETCH_FACTOR * k
    query_floats = ranker.count_query_floats(fetch_count, has_short_allow_list)
    batch_size = max(1, MAX_BATCH_FLOATS // query_floats)
    for batch, filters in partition.iterate_batches(candidates, batch_size, blend):
        filters = filters._replace(allow_list=allow_list, category_limits=limits)
        yield Recommendations.from_top_k(batch.rows, candidates, ranker.rank(batch, k, filters))
