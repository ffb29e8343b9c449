"""CF-cluMA, checked against a dense implementation and against scikit-learn's co-clustering."""

import local
import numpy as np
import pandas as pd
import pytest
from local_factors import (
    TEST_RATINGS,
    TRAIN_RATINGS,
    collect_column,
    collect_view_column,
    compute_rmse,
    predict_pairs,
)
from samples import collect_predictions, generate_planted_ratings
from scipy.linalg import block_diag, orth
from sklearn.cluster import SpectralCoclustering
from sklearn.metrics import adjusted_rand_score

from spark_cf import GALS, CluMA, InputError
from spark_cf.algorithms.cluma import block_svd


def generate_block_matrix(cluster_count, shape, diagonal_density, off_diagonal_density):
    """Return a dense rating matrix with planted co-clusters, and its user and item clusters."""
    rng = np.random.default_rng(0)
    user_clusters = rng.integers(cluster_count, size=shape[0])
    item_clusters = rng.integers(cluster_count, size=shape[1])
    is_diagonal = user_clusters[:, None] == item_clusters
    is_rated = rng.random(shape) < np.where(is_diagonal, diagonal_density, off_diagonal_density)
    return is_rated * rng.integers(1, 6, shape), user_clusters, item_clusters


def to_rating_rows(matrix):
    users, items = np.nonzero(matrix)
    return pd.DataFrame({"user": users, "item": items, "rating": matrix[users, items]})


def build_block_basis(vectors_by_cluster):
    """Orthonormalise each cluster's singular vectors, and return them as a block diagonal."""
    bases = [orth(np.hstack(vectors_by_cluster[cluster])) for cluster in sorted(vectors_by_cluster)]
    return block_diag(*bases)


def test_literal_method_matches_dense_implementation(spark):
    matrix, _, _ = generate_block_matrix(3, (45, 36), 0.8, 0.25)
    ratings = spark.createDataFrame(to_rating_rows(matrix))
    model = CluMA(
        method="literal", numClusters=3, blockRank=2, densityThreshold=0.26, ranking="rating"
    ).fit(ratings)
    user_clusters = collect_view_column(model.userClusters, "cluster")
    item_clusters = collect_view_column(model.itemClusters, "cluster")

    left_vectors = {cluster: [] for cluster in set(user_clusters)}
    right_vectors = {cluster: [] for cluster in set(item_clusters)}
    blocks = model.blocks.collect()
    for block in blocks:
        submatrix = matrix[
            np.ix_(user_clusters == block.userCluster, item_clusters == block.itemCluster)
        ]
        assert (block.users, block.items) == submatrix.shape
        assert block.density == pytest.approx((submatrix > 0).mean())
        assert block.dense == (block.density >= 0.26)
        if block.dense:
            left_singular_vectors, _, right_singular_vectors = np.linalg.svd(submatrix)
            left_vectors[block.userCluster].append(left_singular_vectors[:, :2])
            right_vectors[block.itemCluster].append(right_singular_vectors[:2].T)
    assert 3 < sum(block.dense for block in blocks) < 9

    user_basis = build_block_basis(left_vectors)
    item_basis = build_block_basis(right_vectors)
    cluster_order = np.ix_(
        np.argsort(user_clusters, kind="stable"), np.argsort(item_clusters, kind="stable")
    )
    core = user_basis.T @ matrix[cluster_order] @ item_basis
    expected = user_basis @ core @ item_basis.T
    user_factors = collect_view_column(model.userFactors, "features")
    item_factors = collect_view_column(model.itemFactors, "features")
    products = user_factors @ item_factors.T
    np.testing.assert_allclose(products[cluster_order], expected, atol=2e-3)
    clipped_products = np.clip(products[matrix > 0], 1, 5)
    np.testing.assert_allclose(collect_predictions(model, ratings), clipped_products, atol=1e-3)


@pytest.mark.parametrize(("cluster_count", "off_diagonal_density"), [(4, 0.08), (6, 0.03), (3, 0)])
def test_coclustering_recovers_planted_clusters_as_well_as_scikit_learn(
    cluster_count, off_diagonal_density
):
    matrix, user_clusters, item_clusters = generate_block_matrix(
        cluster_count, (300, 240), 0.3, off_diagonal_density
    )
    model = local.fit_model(
        to_rating_rows(matrix), "cluma", numClusters=cluster_count, ranking="rating", maxIter=1
    )
    reference = SpectralCoclustering(cluster_count, random_state=0).fit(matrix)
    true_clusters = np.r_[user_clusters, item_clusters]
    fitted_clusters = np.concatenate([collect_column(table, "cluster") for table in model.tables])
    reference_clusters = np.r_[reference.row_labels_, reference.column_labels_]
    rand_index = adjusted_rand_score(true_clusters, fitted_clusters)
    assert rand_index >= adjusted_rand_score(true_clusters, reference_clusters) - 0.02
    assert rand_index > 0.7


@pytest.mark.parametrize("method", ["refined", "centred", "literal"])
@pytest.mark.parametrize(
    ("rating_shift", "settings"),
    [
        pytest.param(0, {"numClusters": 100}, id="more clusters than users"),
        pytest.param(0, {"numClusters": 1}, id="one cluster"),
        pytest.param(0, {"densityThreshold": 1.0}, id="no dense block"),
        pytest.param(0, {"blockRank": 50, "rank": 60, "numClusters": 3}, id="high ranks"),
        pytest.param(-3, {"numClusters": 2}, id="negative ratings"),
    ],
)
def test_fit_covers_all_ratings_and_users_on_degenerate_grid(method, rating_shift, settings):
    isolated_pair = pd.DataFrame({"user": [99], "item": [99], "rating": [3.0]})
    ratings = pd.concat([generate_planted_ratings(users=12, items=30), isolated_pair])
    ratings["rating"] = ratings["rating"].round() + rating_shift
    model = local.fit_model(ratings, "cluma", method=method, **settings)
    assert np.isfinite(predict_pairs(model, ratings, cold_is_nan=True)).all()
    assert sum(block["ratings"] for block in model.parameters.clusters.blocks) == len(ratings)
    assert len(collect_column(model.tables.users, "cluster")) == 13


def test_chunked_block_svd_approximates_unchunked_predictions(monkeypatch):
    settings = {"method": "centred", "numClusters": 1, "blockRank": 3, "ranking": "rating"}
    unchunked = predict_pairs(local.fit_model(TRAIN_RATINGS, "cluma", **settings), TEST_RATINGS)
    monkeypatch.setattr(block_svd, "MAX_CHUNK_RATINGS", 700)
    chunked = predict_pairs(local.fit_model(TRAIN_RATINGS, "cluma", **settings), TEST_RATINGS)
    assert 0 < np.abs(chunked - unchunked).mean() < 0.03


def test_rmse_decreases_from_literal_to_centred_to_refined():
    rmse = {}
    for method in ("literal", "centred", "refined"):
        model = local.fit_model(TRAIN_RATINGS, "cluma", method=method, numClusters=2, blockRank=3)
        rmse[method] = compute_rmse(model, TEST_RATINGS)
    assert rmse["literal"] > rmse["centred"] > rmse["refined"]


def test_updated_model_plots_clusters_and_has_null_cluster_for_new_user(split, frame, tmp_path):
    train, _ = split
    model = CluMA(numClusters=3).fit(train).update(frame([(999, 1, 3.0)]))
    model.plotClusters(tmp_path / "clusters.png")
    assert (tmp_path / "clusters.png").read_bytes().startswith(b"\x89PNG")
    assert model.userClusters.where("cluster is null").first().id == 999


def test_blocks_view_raises_for_other_algorithms(split):
    train, _ = split
    with pytest.raises(InputError, match="Only a CluMA model"):
        GALS().fit(train).blocks.show()
