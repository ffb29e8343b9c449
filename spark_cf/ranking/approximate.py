"""Approximate nearest neighbours of unit vectors, from a Faiss inverted file index (IVF-PQ).

A query probes only the cells nearest to it. Each vector is added to several cells, since its
neighbours often lie across a cell boundary. Faiss compares product-quantised codes, and its results
are then rescored exactly. The number of probes is the lowest at which a sample reaches
_TARGET_RECALL, so vectors with little structure cost time and not accuracy.
"""

from __future__ import annotations

from types import ModuleType

import numpy as np

from spark_cf.extras import import_extra
from spark_cf.kernels.jit import as_float32
from spark_cf.kernels.list_filters import select_row_top_k
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors, compute_dot_products
from spark_cf.ranking.filters import CsrIndices
from spark_cf.ranking.results import TopK, create_empty_top_k

MIN_INDEXED_ROWS = 50_000  # with fewer queries or candidates, the index costs more than it saves

_TARGET_RECALL = 0.965
_RECALL_SAMPLE_SIZE = 1_000
_SCORE_TOLERANCE = 1e-6
_CELLS_PER_SQRT_ROWS = 4
_CELLS_PER_VECTOR = 8
_BITS_PER_DIMENSION = 4
_TRAINING_ROWS_PER_CELL = 16
_KMEANS_ITERATIONS = 4
_RESULTS_PER_LIST_ENTRY = 14  # a search may return a vector once for each of its cells
_MIN_PROBES = 4
_MAX_PROBED_FRACTION = 0.05  # of the cells; beyond it the exact scan is as fast
_MAX_RESULTS_PER_SEARCH = 1_000_000


def import_faiss() -> ModuleType:
    """Import Faiss, or raise MissingExtraError with the install command."""
    return import_extra("faiss", "faiss", "similarity='approximate'")


class ApproximateIndex:
    """An index of unit vectors. It is thread-safe.

    The vectors are in key order, which is random, so consecutive rows are an unbiased sample.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        faiss = import_faiss()
        vectors = as_float32(vectors)
        row_count, rank = vectors.shape
        cell_count = int(_CELLS_PER_SQRT_ROWS * row_count**0.5)
        index = faiss.IndexIVFPQ(
            faiss.IndexFlatIP(rank),
            rank,
            cell_count,
            rank,
            _BITS_PER_DIMENSION,
            faiss.METRIC_INNER_PRODUCT,
        )
        index.by_residual = False
        index.cp.niter = _KMEANS_ITERATIONS
        index.cp.min_points_per_centroid = 1
        index.train(vectors[-_TRAINING_ROWS_PER_CELL * cell_count :])

        codes = index.pq.compute_codes(vectors)
        _, nearest_cells = index.quantizer.search(vectors, _CELLS_PER_VECTOR)
        for cells in nearest_cells.T:
            # An entry is its cell number followed by its code, which is the same in every cell.
            cell_bytes = cells.astype("<u8")[:, None].view(np.uint8)[:, : index.coarse_code_size()]
            index.add_sa_codes(np.hstack([cell_bytes, codes]), np.arange(row_count))
        # The fast-scan index borrows memory from `index`, and a deserialised copy owns its own.
        self._index = faiss.deserialize_index(
            faiss.serialize_index(faiss.IndexIVFPQFastScan(index))
        )
        self._vectors = vectors
        self._probe_counts: dict[int, int] = {}

    def select_top_k(
        self, queries: np.ndarray, k: int, excluded: CsrIndices, exact_scanner: CandidateScanner
    ) -> TopK:
        """Return each query's nearest `k` vectors. Short lists fall back to `exact_scanner`."""
        k = min(k, exact_scanner.candidate_count)
        if k not in self._probe_counts:
            self._probe_counts[k] = self._select_probe_count(k, exact_scanner)
        top_indices, scores = self._search(queries, k, excluded, self._probe_counts[k])
        short_lists = np.flatnonzero((top_indices < 0).any(1))
        top_indices[short_lists], scores[short_lists] = exact_scanner.select_top_k(
            _to_scoring_vectors(queries[short_lists]), k, *excluded.take_rows(short_lists)
        )
        return top_indices, scores

    def _search(self, queries: np.ndarray, k: int, excluded: CsrIndices, probe_count: int) -> TopK:
        top_indices, scores = create_empty_top_k(len(queries), k)
        if probe_count == 0:
            return top_indices, scores
        faiss = import_faiss()
        faiss.omp_set_num_threads(1)  # Spark or the driver's threads supply the parallelism
        parameters = faiss.SearchParametersIVF(nprobe=probe_count)
        result_count = _RESULTS_PER_LIST_ENTRY * (k + 1)
        batch_size = 1 + _MAX_RESULTS_PER_SEARCH // result_count
        for start in range(0, len(queries), batch_size):
            batch = np.arange(start, min(start + batch_size, len(queries)))
            _, results = self._index.search(queries[batch], result_count, params=parameters)
            results = np.sort(results)
            is_distinct = np.diff(results, prepend=-1) > 0
            candidates = CsrIndices(
                np.r_[0, np.cumsum(is_distinct.sum(1))], results[is_distinct].astype(np.uint32)
            )
            cosines = compute_dot_products(
                queries, batch[is_distinct.nonzero()[0]], self._vectors, candidates.indices
            )
            top_indices[batch], scores[batch] = select_row_top_k(
                candidates, cosines, excluded.take_rows(batch), len(self._vectors), k
            )
        return top_indices, scores

    def _select_probe_count(self, k: int, exact_scanner: CandidateScanner) -> int:
        """Return the number of probes for _TARGET_RECALL, or 0 if the exact scan is faster."""
        sample = self._vectors[:_RECALL_SAMPLE_SIZE]
        self_matches = CsrIndices.from_matrix(np.arange(len(sample))[:, None])
        _, exact_scores = exact_scanner.select_top_k(_to_scoring_vectors(sample), k, *self_matches)
        min_scores = exact_scores[:, -1:] - _SCORE_TOLERANCE
        probe_count = _MIN_PROBES
        while True:
            _, scores = self._search(sample, k, self_matches, probe_count)
            if np.mean(scores >= min_scores) >= _TARGET_RECALL:
                return probe_count
            if probe_count >= _MAX_PROBED_FRACTION * self._index.nlist:
                return 0
            probe_count += probe_count // 4


def _to_scoring_vectors(vectors: np.ndarray) -> ScoringVectors:
    return ScoringVectors(vectors, np.zeros(len(vectors), np.float32))
