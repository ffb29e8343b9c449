"""The approximate nearest-neighbour index, compared with the exact scan."""

import re
import sys
from dataclasses import replace

import local
import numpy as np
import pytest
from samples import generate_planted_ratings

from spark_cf import Recommender
from spark_cf.extras import MissingExtraError, import_extra
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors
from spark_cf.ranking import approximate
from spark_cf.ranking.filters import CsrIndices
from spark_cf.ranking.request import RecommendArguments, build_ranking_request


@pytest.fixture(scope="module")
def exact_model():
    ratings = generate_planted_ratings(200, 3_000, 0.02)
    return local.fit_model(ratings, rank=8, maxIter=2, ranking="exposure")


@pytest.fixture(scope="module")
def approximate_model(exact_model):
    return replace(exact_model, settings=exact_model.settings.with_values(similarity="approximate"))


@pytest.fixture
def without_faiss(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)  # makes `import faiss` fail


def search_approximate_and_exact(vectors, k, excluded):
    vectors = np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))
    scoring_vectors = ScoringVectors(vectors, np.zeros(len(vectors), np.float32))
    scanner = CandidateScanner(scoring_vectors)
    return (
        approximate.ApproximateIndex(vectors).select_top_k(vectors, k, excluded, scanner),
        scanner.select_top_k(scoring_vectors, k, *excluded),
    )


def find_similar_items(model):
    return local.recommend_with_scores(model, "similar items", blockItems=[1])


@pytest.mark.parametrize("rank", [7, 16])
def test_index_reaches_target_recall_with_exact_cosines(rank):
    vectors = np.random.default_rng(0).normal(size=(12_000, rank))
    self_indices = np.arange(len(vectors))[:, None]
    (indices, scores), (expected_indices, expected_scores) = search_approximate_and_exact(
        vectors, 10, CsrIndices.from_matrix(self_indices)
    )
    is_match = indices[:, :, None] == expected_indices[:, None]
    assert 0.95 <= is_match.any(1).mean() < 1
    assert is_match.sum(1).max() == 1
    assert (indices != self_indices).all()
    assert (np.diff(scores) <= 0).all()
    rows, ranks, exact_ranks = np.nonzero(is_match)
    np.testing.assert_allclose(scores[rows, ranks], expected_scores[rows, exact_ranks], atol=1e-5)


@pytest.mark.parametrize(("k", "excluded_count"), [(5, 3), (5, 598), (1_000, 1)])
def test_index_fills_lists_for_duplicate_and_zero_vectors(k, excluded_count):
    vectors = np.repeat(np.eye(4)[:, :3], 150, axis=0)
    excluded_indices = np.arange(excluded_count)
    (indices, scores), (_, expected_scores) = search_approximate_and_exact(
        vectors, k, CsrIndices.repeat_row(excluded_indices, len(vectors))
    )
    np.testing.assert_array_equal(scores, expected_scores)
    assert not np.isin(indices, excluded_indices).any()


def test_index_is_used_only_with_setting_and_enough_rows(
    exact_model, approximate_model, monkeypatch
):
    expected = find_similar_items(exact_model)
    assert find_similar_items(approximate_model) == expected
    monkeypatch.setattr(approximate, "MIN_INDEXED_ROWS", 100)
    assert find_similar_items(exact_model) == expected

    actual = find_similar_items(approximate_model)
    assert actual != expected
    assert not any(1 in dict(entries) for entries in actual.values())
    last_score_gaps = np.array([expected[item][-1][1] - actual[item][-1][1] for item in expected])
    assert np.mean(last_score_gaps < 0.02) > 0.95


@pytest.mark.parametrize("request_type", ["similar items", "similar users"])
def test_request_validation_names_install_command_if_faiss_is_missing(
    approximate_model, without_faiss, request_type
):
    with pytest.raises(MissingExtraError, match=re.escape("pip install 'spark-cf[faiss]'")):
        build_ranking_request(approximate_model, RecommendArguments(request_type, 10))


def test_other_requests_succeed_if_faiss_is_missing(exact_model, approximate_model, without_faiss):
    assert find_similar_items(exact_model)
    assert local.recommend_items(approximate_model)
    assert Recommender.from_model(approximate_model).similar(
        local.recommend_items(exact_model)[0][0]
    )


def test_import_extra_propagates_import_error_of_installed_package(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="missing_dependency"):
        import_extra("broken_package", "broken", "This test")
