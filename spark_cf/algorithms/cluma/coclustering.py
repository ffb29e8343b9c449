"""Step 1: spectral co-clustering (Dhillon 2001).

With D₁ and D₂ the users' and items' degrees, take singular vectors 2 to d + 1 of
D₁^(−1/2) R D₂^(−1/2), scale them by D^(−1/2), stack the users on the items, and run k-means.
"""

from __future__ import annotations

import math
import warnings
from functools import partial

import numpy as np
from scipy import sparse

from spark_cf.algorithms.context import TrainingContext
from spark_cf.algorithms.linalg import compute_column_gram, compute_whitening_matrix
from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.kernels.hashing import draw_normal, draw_uniform
from spark_cf.model.matrices import RatingScale

# Temporary columns.
_EMBEDDING = "z"
_LEFT_VECTORS = "u"
_RIGHT_VECTORS = "v"
_DEGREE_SCALE = "inverse"  # D^(−1/2)

_OVERSAMPLES = 7  # extra vectors, which speed up the convergence of the leading ones
_MAX_ITERATIONS = 25
_EIGENVALUE_TOLERANCE = 0.02  # relative change per iteration
_MIN_EIGENVALUE = 1e-9
_INITIAL_VECTOR_SALT = 6

_KMEANS_SAMPLE_ROWS = 10_000
_KMEANS_SAMPLE_SALT = 5
_KMEANS_RESTARTS = 4


def assign_coclusters(
    context: TrainingContext, cluster_count: int, is_literal: bool
) -> EntityTables:
    """Return each user's and item's `cluster`. A cluster may lack users, items, or both."""
    if cluster_count == 1:
        return context.count_tables.map(
            lambda _, rows: {"cluster": np.zeros(len(rows["key"]), np.int32)}
        )
    dimension = math.ceil(math.log2(cluster_count))
    if not is_literal:  # the published ⌈log₂ c⌉ vectors often fail to separate c equal blocks
        dimension = min(cluster_count - 1, 2 * dimension)
    embeddings = _compute_embeddings(context, dimension)
    centroids = _fit_centroids(context, embeddings, cluster_count)

    def assign_nearest_centroid(_: EntityType, rows: Columns) -> Columns:
        # Squared distances, without the term that is constant in a row.
        distances = (centroids**2).sum(1) - 2 * rows[_EMBEDDING] @ centroids.T
        return {"cluster": distances.argmin(1).astype(np.int32)}

    return embeddings.map(assign_nearest_centroid)


def _fit_centroids(
    context: TrainingContext, embeddings: EntityTables, cluster_count: int
) -> np.ndarray:
    """Run k-means on the driver, on a sample of the users and items."""
    from sklearn.cluster import KMeans  # slow to import
    from sklearn.exceptions import ConvergenceWarning

    size = context.statistics.size
    seed = context.settings.seed
    sample_fraction = _KMEANS_SAMPLE_ROWS / (size.users + size.items)

    def sample_points(rows: Columns) -> np.ndarray:
        is_sampled = draw_uniform(rows["key"], seed, _KMEANS_SAMPLE_SALT) < sample_fraction
        return rows[_EMBEDDING][is_sampled]

    samples = [
        points for table in embeddings for points in table.partitions.map(sample_points).collect()
    ]
    kmeans = KMeans(cluster_count, n_init=_KMEANS_RESTARTS, random_state=seed % 2**32)
    # It warns if there are fewer distinct points than clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return kmeans.fit(np.concatenate(samples)).cluster_centers_


def _compute_embeddings(context: TrainingContext, dimension: int) -> EntityTables:
    """Return the scaled singular vectors 2 to `dimension` + 1, by subspace iteration."""
    scale = context.scale
    blocks = context.ratings.get_user_blocks()
    vector_count = dimension + 1
    subspace_dimension = vector_count + _OVERSAMPLES

    def multiply_block(block: CsrBlock, users: Columns, items: Columns) -> tuple[Columns, Columns]:
        matrix = _build_edge_weights(block, scale)
        user_scales = users[_DEGREE_SCALE]
        item_scales = items[_DEGREE_SCALE]
        left_vectors = user_scales * (matrix @ (item_scales * items[_RIGHT_VECTORS]))
        right_vectors = item_scales * (matrix.T @ (user_scales * left_vectors))
        return {_LEFT_VECTORS: left_vectors}, {_RIGHT_VECTORS: right_vectors}

    def whiten_vectors(whitening_matrix: np.ndarray, rows: Columns, products: Columns) -> Columns:
        return rows | {_RIGHT_VECTORS: products[_RIGHT_VECTORS] @ whitening_matrix}

    users, items = _initialise_subspace(context, subspace_dimension)
    right_products = items
    eigenvalues = np.zeros(vector_count)
    for _ in range(_MAX_ITERATIONS):
        right_gram = compute_column_gram(right_products, _RIGHT_VECTORS)
        whitening_matrix = compute_whitening_matrix(right_gram).astype(np.float32)
        items = items.map(partial(whiten_vectors, whitening_matrix), right_products)
        left_products, right_products = blocks.solve_and_sum(multiply_block, users, items)
        previous_eigenvalues = eigenvalues
        eigenvalues, rotation = np.linalg.eigh(compute_column_gram(left_products, _LEFT_VECTORS))
        eigenvalues = eigenvalues[-vector_count:]
        if np.allclose(eigenvalues, previous_eigenvalues, rtol=_EIGENVALUE_TOLERANCE):
            break
    rotation = rotation[:, -vector_count:]

    def project_trivial_vector(rows: Columns) -> tuple:
        trivial_vector = rows["degree"] * rows[_DEGREE_SCALE][:, 0]
        return (trivial_vector.astype(float) @ rows[_RIGHT_VECTORS],)

    # In a disconnected graph the top singular value repeats, and the first vector is an arbitrary
    # mixture. So project out the direction that reflects only the degrees, instead of dropping it.
    (trivial_direction,) = items.sum(project_trivial_vector)
    _, _, directions = np.linalg.svd((trivial_direction @ rotation)[None])
    complement = directions[1:].T
    inverse_singular_values = np.where(
        eigenvalues > _MIN_EIGENVALUE, np.maximum(eigenvalues, _MIN_EIGENVALUE) ** -0.5, 0
    )
    user_projection = (rotation * inverse_singular_values) @ complement
    item_projection = rotation @ complement

    def embed_users(rows: Columns, products: Columns) -> Columns:
        return {_EMBEDDING: rows[_DEGREE_SCALE] * (products[_LEFT_VECTORS] @ user_projection)}

    def embed_items(rows: Columns) -> Columns:
        return {_EMBEDDING: rows[_DEGREE_SCALE] * (rows[_RIGHT_VECTORS] @ item_projection)}

    return EntityTables(users.map(embed_users, left_products), items.map(embed_items))


def _initialise_subspace(context: TrainingContext, subspace_dimension: int) -> EntityTables:
    """Return each row's D^(−1/2), and the items' degrees and random initial right vectors."""
    scale = context.scale
    seed = context.settings.seed
    size = context.statistics.size

    def sum_degrees(block: CsrBlock, *_: Columns) -> tuple[Columns, Columns]:
        matrix = _build_edge_weights(block, scale)
        return {"degree": matrix.sum(1)}, {"degree": matrix.sum(0)}

    blocks = context.ratings.get_user_blocks()
    degrees = EntityTables(*blocks.solve_and_sum(sum_degrees, *context.count_tables.select()))
    (total_degree,) = degrees.users.sum(lambda rows: (rows["degree"].sum(dtype=float),))
    mean_degrees = {"user": total_degree / size.users, "item": total_degree / size.items}

    def initialise_rows(entity: EntityType, rows: Columns) -> Columns:
        # Adding the mean degree keeps rows with few ratings from forming singleton clusters.
        degree_scales = (rows["degree"][:, None] + mean_degrees[entity]).astype(np.float32) ** -0.5
        if entity == "user":
            return {_DEGREE_SCALE: degree_scales}
        vectors = draw_normal(rows["key"], subspace_dimension, seed, _INITIAL_VECTOR_SALT)
        vectors[:, 0] = rows["degree"] * degree_scales[:, 0]
        return {_DEGREE_SCALE: degree_scales, _RIGHT_VECTORS: vectors, "degree": rows["degree"]}

    return degrees.map(initialise_rows)


def _build_edge_weights(block: CsrBlock, scale: RatingScale) -> sparse.csr_array:
    """Map the ratings linearly onto 1 to 5, because edge weights must be positive."""
    ratings = scale.mean + scale.standard_deviation * block.values
    rating_range = scale.max_rating - scale.min_rating or 1
    weights = 1 + 4 * (ratings - scale.min_rating) / rating_range
    return block.to_scipy(np.maximum(weights, 1, dtype=np.float32))
