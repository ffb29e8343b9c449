"""Ranked lists: as candidate indices, and together with the ids of queries and candidates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import Columns, concat_rows, filter_rows, select_columns

CATEGORY_CODES = "labels"  # a candidate's column, present only with `maxPer`
IS_KNOWN = "known"  # a query's column, false for a cold query; without it every query is known

# Candidate indices and their scores: one row for each query, best first, padded with −1 and −inf.
TopK = tuple[np.ndarray, np.ndarray]


def create_empty_top_k(query_count: int, k: int) -> TopK:
    """Create lists that hold only padding."""
    shape = query_count, k
    return np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)


def sort_top_k(indices: np.ndarray, scores: np.ndarray, k: int) -> TopK:
    """Keep the `k` highest scores of each row, in descending order. The sort is stable."""
    return take_ranks(indices, scores, np.argsort(-scores, axis=1, kind="stable")[:, :k])


def take_ranks(indices: np.ndarray, scores: np.ndarray, ranks: np.ndarray) -> TopK:
    """Select the entries at `ranks` from each row of `indices` and `scores`."""
    rows = np.arange(len(ranks))[:, None]
    return indices[rows, ranks], scores[rows, ranks]


@dataclass(frozen=True)
class Recommendations:
    """The lists of some queries. An entry whose score is −inf is padding."""

    query_ids: pa.Array
    is_known: np.ndarray
    candidates: Columns  # keys, ids and, with `maxPer`, category codes
    top_indices: np.ndarray  # into `candidates`: one row for each query, best first
    scores: np.ndarray

    @staticmethod
    def from_top_k(query_rows: Columns, candidates: Columns, top_k: TopK) -> Recommendations:
        """Attach the ids of `query_rows` and `candidates` to a ranker's result."""
        top_indices, scores = top_k
        is_known = query_rows.get(IS_KNOWN, np.ones(len(scores), bool))
        candidates = select_columns(candidates, ("id", CATEGORY_CODES))
        return Recommendations(query_rows["id"], is_known, candidates, top_indices, scores)

    @staticmethod
    def concat(batches: Iterable[Recommendations]) -> Recommendations:
        """Concatenate the lists of different queries over the same candidates."""
        batches = list(batches)
        return Recommendations(
            pa.concat_arrays([batch.query_ids for batch in batches]),
            np.concatenate([batch.is_known for batch in batches]),
            batches[0].candidates,
            np.concatenate([batch.top_indices for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
        ).compact()

    @staticmethod
    def merge(blocks: Sequence[Recommendations], k: int) -> Recommendations:
        """Merge the lists of the same queries over different blocks of candidates.

        The `blocks` are in key order, so ties break as they would over the whole table.
        """
        offsets = np.cumsum([0] + [len(block.candidates["key"]) for block in blocks[:-1]])
        indices = [
            block.top_indices + offset for block, offset in zip(blocks, offsets, strict=True)
        ]
        return replace(
            blocks[0],
            candidates=concat_rows([block.candidates for block in blocks]),
            top_indices=np.hstack(indices),
            scores=np.hstack([block.scores for block in blocks]),
        ).sort_by_score(k)

    def compact(self) -> Recommendations:
        """Drop the candidates that are in no list."""
        is_entry = np.isfinite(self.scores)
        is_recommended = np.zeros(len(self.candidates["key"]), bool)
        is_recommended[self.top_indices[is_entry]] = True
        new_indices = np.r_[np.cumsum(is_recommended) - 1, -1].astype(np.int32)
        return replace(
            self,
            candidates=filter_rows(self.candidates, is_recommended),
            top_indices=new_indices[np.where(is_entry, self.top_indices, -1)],
        )

    def sort_by_score(self, k: int) -> Recommendations:
        """Keep the best `k` entries of each list, best first."""
        top_indices, scores = sort_top_k(self.top_indices, self.scores, k)
        return replace(self, top_indices=top_indices, scores=scores)
