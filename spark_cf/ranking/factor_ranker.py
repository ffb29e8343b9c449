"""Ranking by the dot products of factors, or by their cosine similarity."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import Columns, select_columns
from spark_cf.engine.keyed_table import EntityType
from spark_cf.kernels.jit import as_float32
from spark_cf.kernels.list_filters import select_row_top_k
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors, score_pairs
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import ModelParameters
from spark_cf.ranking import approximate
from spark_cf.ranking.filters import NO_INDICES, CsrIndices
from spark_cf.ranking.query_batch import QueryBatch
from spark_cf.ranking.ranker import Ranker
from spark_cf.ranking.results import IS_KNOWN, TopK


class _VectorSearch:
    """Top-k search over candidate vectors: exact, or with `is_approximate` through an index."""

    def __init__(self, candidates: ScoringVectors, is_approximate: bool = False) -> None:
        self._candidates = candidates
        self._approximate_index = None
        if is_approximate and len(candidates.vectors) >= approximate.MIN_INDEXED_ROWS:
            self._approximate_index = approximate.ApproximateIndex(candidates.vectors)

    @cached_property
    def _scanner(self) -> CandidateScanner:
        """A second copy of the vectors, created lazily so that it is not sent to the workers."""
        return CandidateScanner(self._candidates)

    def select_top_k(
        self, queries: ScoringVectors, k: int, excluded: CsrIndices, allowed: CsrIndices | None
    ) -> TopK:
        if allowed is not None:
            candidate_indices = allowed.indices[allowed.indptr[0] : allowed.indptr[-1]]
            query_indices = allowed.compute_row_indices()
            scores = score_pairs(queries, query_indices, self._candidates, candidate_indices)
            return select_row_top_k(allowed, scores, excluded, len(self._candidates.offsets), k)
        if self._approximate_index:
            return self._approximate_index.select_top_k(queries.vectors, k, excluded, self._scanner)
        return self._scanner.select_top_k(queries, k, *excluded)


class _EncodedQueries(NamedTuple):
    vectors: ScoringVectors | None  # None if every query is cold
    cold_indices: np.ndarray


class FactorRanker(Ranker):
    """Ranks by the model's factors. Cold queries get the most popular candidates.

    Args:
        parameters: The model's parameters.
        candidates: The whole table of candidates, or a block of it.
        query_entity: Whether the queries are users or items.
        query_entity_count: The number of rows in the queries' table, which converts a candidate's
            popularity to a fraction.
        is_similarity: Rank rows of the queries' own entity type, by cosine similarity.
        is_approximate: Use an approximate index if there are enough candidates.
    """

    def __init__(
        self,
        parameters: ModelParameters,
        candidates: Columns,
        query_entity: EntityType,
        query_entity_count: int,
        is_similarity: bool,
        is_approximate: bool,
    ) -> None:
        super().__init__(candidates)
        self._parameters = parameters
        self._query_entity = query_entity
        self._query_entity_count = query_entity_count
        self._is_similarity = is_similarity
        self._popularity_rows = select_columns(candidates, ["popularity"])
        vectors = self._get_vectors(candidates, "item" if query_entity == "user" else "user")
        self._search = _VectorSearch(vectors, is_approximate)

    def count_query_floats(self, k: int, has_allow_list: bool) -> int:
        return k

    def _get_vectors(self, rows: Columns, entity: EntityType) -> ScoringVectors:
        if self._is_similarity:
            return self._parameters.get_similarity_vectors(rows)
        return self._parameters.ranking.get_scoring_vectors(rows, entity)

    def _encode_queries(self, batch: QueryBatch) -> _EncodedQueries:
        rows = batch.rows
        cold_indices = np.flatnonzero(~rows[IS_KNOWN]) if IS_KNOWN in rows else NO_INDICES
        if len(cold_indices) == batch.query_count:
            return _EncodedQueries(None, cold_indices)
        return _EncodedQueries(self._get_vectors(rows, self._query_entity), cold_indices)

    def _select_top_k(
        self, queries: _EncodedQueries, k: int, excluded: CsrIndices, allowed: CsrIndices | None
    ) -> TopK:
        vectors, cold_indices = queries
        if vectors is None:
            return self._select_most_popular(k, excluded, allowed)
        top_indices, scores = self._search.select_top_k(vectors, k, excluded, allowed)
        if len(cold_indices):
            top_indices[cold_indices], scores[cold_indices] = self._select_most_popular(
                k, excluded.take_rows(cold_indices), allowed and allowed.take_rows(cold_indices)
            )
        return top_indices, scores

    def _select_most_popular(
        self, k: int, excluded: CsrIndices, allowed: CsrIndices | None
    ) -> TopK:
        query_count = excluded.row_count
        unit_queries = ScoringVectors(
            np.ones((query_count, 1), np.float32), np.zeros(query_count, np.float32)
        )
        return self._popularity_search.select_top_k(unit_queries, k, excluded, allowed)

    @cached_property
    def _popularity_search(self) -> _VectorSearch:
        """A search over one-dimensional vectors that hold the candidates' popularity."""
        fractions = as_float32(
            Popularity.compute_user_fractions(self._popularity_rows, self._query_entity_count)
        )
        return _VectorSearch(ScoringVectors(fractions[:, None], np.zeros_like(fractions)))
