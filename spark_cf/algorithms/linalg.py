"""Decompositions of tall matrices that need only their small Gram matrices."""

import numpy as np

from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.kernels.jit import COPY_BATCH_ROWS

_MIN_COLUMN_NORM = 1e-12
_RELATIVE_EIGENVALUE_TOLERANCE = 1e-9


def compute_gram(left: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
    """Return leftᵀ right in float64. `right` defaults to `left`."""
    product = np.zeros((left.shape[1], (left if right is None else right).shape[1]))
    for start in range(0, len(left), COPY_BATCH_ROWS):
        row_slice = slice(start, start + COPY_BATCH_ROWS)
        chunk = left[row_slice].astype(np.float64)
        product += chunk.T @ (chunk if right is None else right[row_slice])
    return product


def compute_column_gram(table: KeyedTable, column: str) -> np.ndarray:
    """Return AᵀA, where A is the matrix in `column` over all partitions of `table`."""
    (gram_matrix,) = table.sum(lambda rows: (compute_gram(rows[column]),))
    return gram_matrix


def compute_whitening_matrix(gram_matrix: np.ndarray) -> np.ndarray:
    """Given AᵀA, return M such that AM is an orthonormal basis of A's column space.

    If A is rank-deficient, the trailing columns of M are zero.
    """
    norms = np.sqrt(np.diag(gram_matrix))
    inverse_norms = np.divide(1, norms, out=np.zeros_like(norms), where=norms > _MIN_COLUMN_NORM)
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix * np.outer(inverse_norms, inverse_norms))
    eigenvalues = eigenvalues[::-1]
    eigenvectors = eigenvectors[:, ::-1]
    is_significant = eigenvalues > _RELATIVE_EIGENVALUE_TOLERANCE * eigenvalues[:1]
    scales = np.where(is_significant, 1 / np.sqrt(np.maximum(eigenvalues, 1e-300)), 0)
    return inverse_norms[:, None] * eigenvectors * scales


def compute_product_svd(
    left_gram: np.ndarray, right_gram: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Given AᵀA and BᵀB, return (M, s, N) such that (AM) diag(s) (BN)ᵀ is the SVD of ABᵀ."""
    left_whitening = compute_whitening_matrix(left_gram)
    right_whitening = compute_whitening_matrix(right_gram)
    core = (left_whitening.T @ left_gram) @ (right_gram @ right_whitening)
    left_vectors, singular_values, right_vectors = np.linalg.svd(core)
    return left_whitening @ left_vectors, singular_values, right_whitening @ right_vectors.T
