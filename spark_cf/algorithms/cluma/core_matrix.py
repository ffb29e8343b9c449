"""Step 3: the orthonormal bases U and V, the core S = UᵀRV, and U S Vᵀ as factors."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from spark_cf.algorithms.cluma.block_svd import SINGULAR_VECTORS
from spark_cf.algorithms.cluma.grid import BlockGrid, ResidualMatrix, compute_residuals
from spark_cf.algorithms.linalg import compute_gram, compute_whitening_matrix
from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType, KeyedTable
from spark_cf.errors import InputError

MAX_CORE_DIMENSION = 4096

_USER_BATCH_SIZE = 4096
_RELATIVE_RANK_TOLERANCE = 1e-6


def validate_block_rank(grid: BlockGrid, requested_rank: int) -> int:
    """Return `requested_rank`, capped by the cluster sizes. Raise if the core is too large."""
    block_rank = int(min(requested_rank, grid.user_counts.max(), grid.item_counts.max()))
    max_dense_blocks = max(grid.is_dense.sum(0).max(), grid.is_dense.sum(1).max())
    core_dimension = grid.cluster_count * block_rank * max_dense_blocks
    if core_dimension > MAX_CORE_DIMENSION:
        raise InputError(
            f"The core matrix would have {core_dimension} rows, over the limit of "
            f"{MAX_CORE_DIMENSION}. Lower numClusters or blockRank, or raise densityThreshold."
        )
    return block_rank


def orthonormalise_by_cluster(
    residuals: ResidualMatrix, singular_vectors: EntityTables
) -> EntityTables:
    """Return `residuals.tables` with the column `basis`: each row of its cluster's U_a or V_b."""
    cluster_count = residuals.grid.cluster_count
    return EntityTables(
        _orthonormalise_table(residuals.tables.users, singular_vectors.users, cluster_count),
        _orthonormalise_table(residuals.tables.items, singular_vectors.items, cluster_count),
    )


def compute_core(residuals: ResidualMatrix, bases: EntityTables) -> np.ndarray:
    """Return S, whose block (a, b) is U_aᵀ R_ab V_b."""
    cluster_count = residuals.grid.cluster_count
    offset = residuals.offset

    def compute_partial_core(block: CsrBlock, users: Columns, items: Columns) -> np.ndarray:
        user_basis = users["basis"]
        item_basis = items["basis"]
        core = np.zeros((cluster_count, user_basis.shape[1], cluster_count * item_basis.shape[1]))
        matrix = block.to_scipy(compute_residuals(block, users, items, offset))
        for cluster in np.unique(users["cluster"]):
            members = np.flatnonzero(users["cluster"] == cluster)
            for user_indices in np.array_split(members, 1 + len(members) // _USER_BATCH_SIZE):
                entries = matrix[user_indices].tocoo()
                # With one row per (user, item cluster), a single product gives every R_ab V_b.
                row_indices = entries.row * cluster_count + items["cluster"].take(entries.col)
                shape = (len(user_indices) * cluster_count, len(item_basis))
                expanded = sparse.coo_array((entries.data, (row_indices, entries.col)), shape)
                projections = (expanded @ item_basis).reshape(len(user_indices), -1)
                core[cluster] += user_basis[user_indices].T @ projections
        return core.reshape(-1, core.shape[2])

    return residuals.blocks.map_blocks(compute_partial_core, *bases).reduce(np.add)


def factorise_core(
    core: np.ndarray, bases: EntityTables, cluster_count: int, rank: int | None
) -> EntityTables:
    """Return factors whose products are U S Vᵀ, truncated to `rank` or to the rank of `core`."""
    nonzero_rows = np.flatnonzero(core.any(1))
    nonzero_columns = np.flatnonzero(core.any(0))
    left_vectors, singular_values, right_vectors = np.linalg.svd(
        core[np.ix_(nonzero_rows, nonzero_columns)], full_matrices=False
    )
    is_significant = singular_values > _RELATIVE_RANK_TOLERANCE * singular_values[:1]
    factor_count = rank or max(1, int(is_significant.sum()))
    scales = np.sqrt(singular_values[:factor_count])
    user_projection = np.zeros((core.shape[0], factor_count))
    user_projection[nonzero_rows, : len(scales)] = left_vectors[:, :factor_count] * scales
    item_projection = np.zeros((core.shape[1], factor_count))
    item_projection[nonzero_columns, : len(scales)] = right_vectors[:factor_count].T * scales

    def project_basis(entity: EntityType, rows: Columns) -> Columns:
        projection = user_projection if entity == "user" else item_projection
        cluster_projections = projection.reshape(cluster_count, -1, factor_count)
        factors = _multiply_by_cluster(rows["basis"], rows["cluster"], cluster_projections)
        return {"factors": factors, "bias": rows["bias"]}

    return bases.map(project_basis)


def _orthonormalise_table(
    table: KeyedTable, singular_vectors: KeyedTable, cluster_count: int
) -> KeyedTable:
    """Add `basis`: per cluster, orthonormal columns with the span of its singular vectors."""

    def flatten_vectors(vector_rows: Columns) -> np.ndarray:
        row_count, block_count, block_rank = vector_rows[SINGULAR_VECTORS].shape
        return vector_rows[SINGULAR_VECTORS].reshape(row_count, block_count * block_rank)

    def compute_cluster_grams(rows: Columns, vector_rows: Columns) -> tuple:
        vectors = flatten_vectors(vector_rows)
        grams = [
            compute_gram(vectors[rows["cluster"] == cluster]) for cluster in range(cluster_count)
        ]
        return (np.stack(grams),)

    (cluster_grams,) = table.sum(compute_cluster_grams, singular_vectors)
    whitening_matrices = np.stack([compute_whitening_matrix(gram) for gram in cluster_grams])

    def add_basis(rows: Columns, vector_rows: Columns) -> Columns:
        vectors = flatten_vectors(vector_rows)
        return rows | {"basis": _multiply_by_cluster(vectors, rows["cluster"], whitening_matrices)}

    return table.map(add_basis, singular_vectors)


def _multiply_by_cluster(
    vectors: np.ndarray, clusters: np.ndarray, cluster_matrices: np.ndarray
) -> np.ndarray:
    """Multiply each row of `vectors` by the matrix of its cluster."""
    products = np.zeros((len(vectors), cluster_matrices.shape[2]), np.float32)
    for cluster in np.unique(clusters):
        is_member = clusters == cluster
        products[is_member] = vectors[is_member] @ cluster_matrices[cluster]
    return products
