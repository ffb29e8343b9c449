"""Ranking items for users by the blend."""

from __future__ import annotations

from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.blend_scorer import EXTRA_SCAN_CANDIDATES, BlendScorer, EncodedUsers
from spark_cf.ranking.filters import MAX_SHORT_ALLOW_LIST, CsrIndices
from spark_cf.ranking.query_batch import QueryBatch
from spark_cf.ranking.ranker import IS_ELIGIBLE, Ranker
from spark_cf.ranking.results import TopK

# A query's optional column: the candidate indices from a scan that has already run, padded with −1.
SCAN_CANDIDATES = "scan_candidates"


class BlendRanker(Ranker):
    """Ranks by the blend of features. Its batches need a history with `latest_items`.

    Args:
        parameters: The model's parameters, with a blend.
        items: Item rows that include the queries' latest items. Rows that are not eligible are
            never recommended, but still contribute to other items' scores.
        similarities: The similarity rows of the queries' latest items, if `items` lacks them, or
            the `scorer.similarities` of another ranker over the same `items`.
    """

    max_scored_allow_list = MAX_SHORT_ALLOW_LIST

    def __init__(
        self, parameters: ModelParameters, items: Columns, similarities: Any = None
    ) -> None:
        super().__init__(items)
        self._factor_count = items[IMPLICIT_FACTORS].shape[1]
        self.scorer = BlendScorer(parameters, items, similarities)
        if IS_ELIGIBLE in items:
            self.scorer = self.scorer.restrict_to(items[IS_ELIGIBLE])

    def count_query_floats(self, k: int, has_allow_list: bool) -> int:
        extra_candidates = MAX_SHORT_ALLOW_LIST if has_allow_list else EXTRA_SCAN_CANDIDATES
        return k + self._factor_count + extra_candidates

    def _encode_queries(self, batch: QueryBatch) -> tuple[EncodedUsers, np.ndarray | None]:
        users = self.scorer.encode_users(batch.rows, batch.get_latest_items())
        return users, batch.rows.get(SCAN_CANDIDATES)

    def _select_top_k(
        self,
        queries: tuple[EncodedUsers, np.ndarray | None],
        k: int,
        excluded: CsrIndices,
        allowed: CsrIndices | None,
    ) -> TopK:
        users, scan_candidates = queries
        if scan_candidates is None:
            return self.scorer.top_k(users, k, excluded, allowed)[:2]
        return self.scorer.rank_candidates(users, scan_candidates, k, excluded)[:2]
