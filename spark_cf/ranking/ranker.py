"""The one ranking interface of batch jobs and of serving."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns, select_columns
from spark_cf.ranking.category_limits import rank_within_limits
from spark_cf.ranking.filters import CsrIndices, ItemFilters
from spark_cf.ranking.query_batch import QueryBatch
from spark_cf.ranking.results import CATEGORY_CODES, TopK

IS_ELIGIBLE = "eligible"  # a candidate's column; without it every candidate may be recommended


class Ranker(ABC):
    """Candidate rows, prepared once for any number of queries. It is thread-safe.

    A query's list does not depend on the other queries in its batch.
    """

    # An allow list up to this length is scored item by item. For a longer one, the scan runs with
    # all other candidates excluded.
    max_scored_allow_list = -1

    def __init__(self, candidates: Columns) -> None:
        self.candidates = select_columns(candidates, ("id", CATEGORY_CODES, IS_ELIGIBLE))

    def rank(self, batch: QueryBatch, k: int, filters: ItemFilters) -> TopK:
        """Return the best `k` candidates that pass `filters`, for each query of `batch`."""
        excluded, allowed, allow_list, category_limits = filters
        if allow_list is not None:
            if len(allow_list) <= self.max_scored_allow_list:
                allowed = CsrIndices.repeat_row(allow_list, batch.query_count)
            else:
                excluded = excluded.concat_rows(
                    self._invert_allow_list(allow_list, batch.query_count)
                )

        encoded_batch = self._encode_queries(batch)
        if category_limits is None:
            return self._select_top_k(encoded_batch, k, excluded, allowed)

        def select_for_subset(
            query_indices: np.ndarray, k: int, excluded: CsrIndices, allowed: CsrIndices | None
        ) -> TopK:
            if len(query_indices) == batch.query_count:
                return self._select_top_k(encoded_batch, k, excluded, allowed)
            encoded_subset = self._encode_queries(batch.take_queries(query_indices))
            return self._select_top_k(encoded_subset, k, excluded, allowed)

        return rank_within_limits(select_for_subset, k, excluded, allowed, category_limits)

    def _invert_allow_list(self, allow_list: np.ndarray, query_count: int) -> CsrIndices:
        """Return the candidates that are not in `allow_list`, once for each query."""
        is_excluded = np.ones(len(self.candidates["key"]), bool)
        is_excluded[allow_list] = False
        return CsrIndices.repeat_row(np.flatnonzero(is_excluded), query_count)

    @abstractmethod
    def count_query_floats(self, k: int, has_allow_list: bool) -> int:
        """Return about how many values one query holds in memory, which sets the batch size."""

    @abstractmethod
    def _encode_queries(self, batch: QueryBatch) -> Any:
        """Return what `_select_top_k` needs of `batch`. `maxPer` reuses it in each round."""

    @abstractmethod
    def _select_top_k(
        self, queries: Any, k: int, excluded: CsrIndices, allowed: CsrIndices | None
    ) -> TopK:
        """Return each encoded query's best `k` candidates, among its `allowed` ones if given."""
