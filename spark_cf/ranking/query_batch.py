"""The queries that a ranker takes in one call."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import Columns, take_rows
from spark_cf.kernels.blend import ItemSequences
from spark_cf.ranking.history_index import UserHistoryIndex


class QueryBatch(NamedTuple):
    """Some queries, with their histories. A served request is a batch of one.

    Attributes:
        rows: One row for each query, with the columns of a user's or an item's row. A cold query
            has zeros, and false in the column `results.IS_KNOWN`.
        history: An index that includes the queries' histories. Only the blend requires it.
        history_rows: The queries' rows in `history`; None if it has exactly these queries.
    """

    rows: Columns
    history: UserHistoryIndex | None = None
    history_rows: slice | np.ndarray | None = None

    @property
    def query_count(self) -> int:
        return len(self.rows["key"])

    def get_latest_items(self) -> ItemSequences:
        """Return each query's latest items, newest first."""
        assert self.history is not None and self.history.latest_items is not None
        if self.history_rows is None:
            return self.history.latest_items
        return self.history.get_latest_items(self.history_rows)

    def take_queries(self, query_indices: np.ndarray) -> QueryBatch:
        """Return the batch of the queries with these indices."""
        if self.history_rows is None:
            history_rows = query_indices
        elif isinstance(self.history_rows, slice):
            history_rows = self.history_rows.start + query_indices
        else:
            history_rows = self.history_rows[query_indices]
        return QueryBatch(take_rows(self.rows, query_indices), self.history, history_rows)


def slice_rows(rows: Columns, row_slice: slice) -> Columns:
    """Return consecutive rows, without copying."""
    return {name: values[row_slice] for name, values in rows.items()}
