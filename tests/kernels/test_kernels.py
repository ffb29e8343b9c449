"""Compare each kernel with a dense NumPy implementation of its formula.

Single-letter names are the symbols in the docstrings of the kernels' modules.
"""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

from spark_cf.kernels import column_products, hashing, sgd, top_k
from spark_cf.kernels.jit import pad_columns
from spark_cf.kernels.least_squares import (
    GibbsDraw,
    RowSystems,
    solve_cholesky,
    solve_conjugate_gradient,
)

SEEDS = st.integers(0, 2**32 - 1)
RANKS = st.integers(1, 44)
DEPTHS = st.integers(1, 3)
L2_PER_WEIGHT = 0.05


def generate_sparsity_pattern(rng, row_count, column_count):
    """Return a dense mask and its CSR form. Row densities vary, and row 0 is empty."""
    mask = rng.random((row_count, column_count)) < rng.random((row_count, 1))
    mask[0] = False
    return mask, sparse.csr_array(mask)


def generate_implicit_problem(rng, rank, depth):
    """Return random GALS systems, with their dense weights, targets and fixed factors."""
    row_count = 7
    column_count = 120
    mask, csr = generate_sparsity_pattern(rng, row_count, column_count)
    q = rng.normal(size=(column_count, rank)) / 2
    row_coefficients = rng.random((row_count, depth))
    column_coefficients = rng.random((column_count, depth)) / depth
    confidence = 1 + rng.random(mask.shape)
    systems = RowSystems(
        csr.indptr,
        csr.indices,
        pad_columns(q),
        np.einsum("id,ij,ik->djk", column_coefficients, q, q),
        row_coefficients=row_coefficients,
        column_coefficients=column_coefficients,
        confidence=confidence[mask],
        l2_penalty=L2_PER_WEIGHT * row_coefficients @ column_coefficients.sum(axis=0),
        l2_per_weight=L2_PER_WEIGHT,
    )
    return SimpleNamespace(
        systems=systems,
        weights=np.where(mask, confidence, row_coefficients @ column_coefficients.T),
        targets=mask,
        fixed_factors=q,
        initial_vectors=rng.normal(size=(row_count, rank)) / 4,
    )


def generate_positive_definite_matrix(rng, size):
    square_root = rng.normal(size=(size, size))
    return square_root @ square_root.T + np.eye(size)


@given(SEEDS, RANKS, DEPTHS)
def test_cholesky_and_conjugate_gradient_minimise_dense_implicit_objective(seed, rank, depth):
    problem = generate_implicit_problem(np.random.default_rng(seed), rank, depth)
    q = problem.fixed_factors
    expected_vectors = np.empty_like(problem.initial_vectors)
    for row, weights in enumerate(problem.weights):
        matrix = (q.T * weights) @ q + L2_PER_WEIGHT * weights.sum() * np.eye(rank)
        expected_vectors[row] = np.linalg.solve(matrix, q.T @ (weights * problem.targets[row]))
    squared_errors = (problem.targets - expected_vectors @ q.T) ** 2
    penalties = L2_PER_WEIGHT * (expected_vectors**2).sum(axis=1, keepdims=True)
    expected_loss = (problem.weights * (squared_errors + penalties)).sum(axis=1)

    exact_solutions = solve_cholesky(problem.systems)
    iterative_solutions = solve_conjugate_gradient(problem.systems, problem.initial_vectors, 40)

    assert_allclose(exact_solutions.vectors, expected_vectors, atol=1e-4)
    assert_allclose(iterative_solutions.vectors, expected_vectors, atol=1e-4)
    assert_allclose(iterative_solutions.loss, expected_loss, rtol=1e-3, atol=1e-3)


@given(SEEDS, RANKS, DEPTHS)
def test_conjugate_gradient_with_preconditioner_takes_exact_line_search_step(seed, rank, depth):
    rng = np.random.default_rng(seed)
    problem = generate_implicit_problem(rng, rank, depth)
    preconditioner = generate_positive_definite_matrix(rng, rank)
    q = problem.fixed_factors
    x = problem.initial_vectors
    l2_penalty = L2_PER_WEIGHT * problem.weights.sum(axis=1, keepdims=True)
    residual = (problem.weights * (problem.targets - x @ q.T)) @ q - l2_penalty * x
    direction = residual @ preconditioner
    curvature = (problem.weights * (direction @ q.T) ** 2).sum(axis=1)
    curvature += (l2_penalty * direction**2).sum(axis=1)
    step_size = (residual * direction).sum(axis=1) / curvature

    solutions = solve_conjugate_gradient(problem.systems, x, 1, preconditioner)

    assert_allclose(solutions.vectors, x + direction * step_size[:, None], atol=1e-4)


@pytest.mark.parametrize(
    ("target_scale", "tile_floats", "with_residual"),
    [(0, 10**6, True), (1, 64, True), (0, 64, False)],
)
@given(seed=SEEDS, rank=RANKS, depth=DEPTHS)
def test_column_sums_equal_dense_products_for_any_tile_size(
    target_scale, tile_floats, with_residual, seed, rank, depth
):
    rng = np.random.default_rng(seed)
    row_count = 30
    column_count = 12
    mask, csr = generate_sparsity_pattern(rng, row_count, column_count)
    row_vectors = rng.normal(size=(row_count, rank)) / 2
    directions = rng.normal(size=(column_count, rank)) / 2
    row_coefficients = rng.random((row_count, depth))
    column_coefficients = rng.random((column_count, depth))
    confidence = rng.normal(size=mask.shape)
    weights = mask * (np.abs(confidence) - row_coefficients @ column_coefficients.T)
    targets = target_scale * mask * confidence.clip(0)
    products = row_vectors @ directions.T
    expected_residual = (targets - weights * products).T @ row_vectors
    expected_losses = targets + (weights * products - 2 * targets) * products

    with patch.multiple(column_products, _TILE_FLOATS=tile_floats, _MIN_TILE_ENTRIES_PER_COLUMN=1):
        sums = column_products.compute_column_sums(
            csr.indptr,
            csr.indices,
            confidence[mask],
            (row_vectors, row_coefficients),
            (directions, column_coefficients),
            target_scale,
            with_residual,
        )

    if not with_residual:
        expected_residual = expected_residual[:0]
    assert_allclose(sums.residual, expected_residual, atol=1e-3)
    assert_allclose(sums.weight, weights.sum(axis=0), atol=1e-3)
    assert_allclose(sums.loss, expected_losses.sum(axis=0), atol=1e-3)


@given(SEEDS, RANKS, st.sampled_from([0, 0.6]))
def test_ridge_solutions_and_gibbs_draws_match_dense_posterior(seed, rank, overrelaxation):
    rng = np.random.default_rng(seed)
    row_count = 6
    column_count = 70
    mask, csr = generate_sparsity_pattern(rng, row_count, column_count)
    q = rng.normal(size=(column_count, rank))
    values = rng.normal(size=mask.shape)
    column_offsets = rng.normal(size=column_count)
    right_hand_side = rng.normal(size=(row_count, rank))
    prior_precision = generate_positive_definite_matrix(rng, rank)
    row_scale = 1 + rng.random(row_count)
    confidence = mask * (1 + rng.random(column_count))
    draw = GibbsDraw(
        noise=rng.normal(size=(row_count, rank)),
        previous=rng.normal(size=(row_count, rank)),
        overrelaxation=overrelaxation,
    )
    systems = RowSystems(
        csr.indptr,
        csr.indices,
        pad_columns(q),
        prior_precision[None],
        row_scale=row_scale,
        confidence=confidence[mask],
        values=values[mask],
        column_offsets=column_offsets,
        right_hand_side=right_hand_side,
    )

    exact_solutions = solve_cholesky(systems)
    iterative_solutions = solve_conjugate_gradient(systems, np.zeros((row_count, rank)), 100)
    samples = solve_cholesky(systems, draw)

    for row in range(row_count):
        weights = row_scale[row] * confidence[row]
        targets = values[row] - column_offsets
        precision = prior_precision + (q.T * weights) @ q
        mean = np.linalg.solve(precision, right_hand_side[row] + q.T @ (weights * targets))
        deviation = np.linalg.solve(np.linalg.cholesky(precision).T, draw.noise[row])
        expected_sample = (
            mean
            - overrelaxation * (draw.previous[row] - mean)
            + np.sqrt(1 - overrelaxation**2) * deviation
        )
        expected_loss = weights @ (targets - q @ expected_sample) ** 2
        assert_allclose(exact_solutions.vectors[row], mean, atol=1e-3)
        assert_allclose(iterative_solutions.vectors[row], mean, atol=1e-3)
        assert_allclose(samples.vectors[row], expected_sample, atol=1e-3)
        assert_allclose(samples.loss[row], expected_loss, rtol=1e-3, atol=1e-3)


def test_cholesky_fits_values_of_singular_system():
    rank = 15
    q = np.random.default_rng(0).normal(size=(2, rank))
    values = np.array([3.0, -1.0])
    systems = RowSystems(
        np.array([0, 2]), np.arange(2), pad_columns(q), np.zeros((1, rank, rank)), values=values
    )
    assert_allclose(q @ solve_cholesky(systems).vectors[0], values, atol=1e-3)


def generate_sgd_state(rng, row_count, rank, max_updates):
    return sgd.SGDState(
        vectors=rng.normal(size=(row_count, rank)) / 4,
        biases=rng.normal(size=row_count),
        prior_means=rng.normal(size=(row_count, rank)) / 4,
        learning_rate=rng.random(row_count) / 16,
        l2_penalty=rng.random(row_count),
        bias_l2_penalty=rng.random(row_count),
        max_updates=np.full(row_count, max_updates),
    )


def apply_reference_update(state, row, error, other_vector):
    learning_rate = state.learning_rate[row] if state.max_updates[row] > 0 else 0
    state.max_updates[row] -= 1
    penalty_gradient = state.l2_penalty[row] * (state.vectors[row] - state.prior_means[row])
    state.vectors[row] += learning_rate * (error * other_vector - penalty_gradient)
    state.biases[row] += learning_rate * (error - state.bias_l2_penalty[row] * state.biases[row])


def run_reference_epoch(csr, ratings, users, items, order):
    """Update `users` and `items` in place, and return each rating's error."""
    errors = []
    for visit in range(sgd.VISITS_PER_USER):
        for index, user in enumerate(order):
            start = csr.indptr[user] + (visit + index) % sgd.VISITS_PER_USER
            for entry in range(start, csr.indptr[user + 1], sgd.VISITS_PER_USER):
                item = csr.indices[entry]
                user_vector = users.vectors[user].copy()
                item_vector = items.vectors[item].copy()
                prediction = users.biases[user] + items.biases[item] + user_vector @ item_vector
                errors.append(ratings[entry] - prediction)
                clipped_error = np.clip(errors[-1], -sgd.MAX_ERROR, sgd.MAX_ERROR)
                apply_reference_update(users, user, clipped_error, item_vector)
                apply_reference_update(items, item, clipped_error, user_vector)
    return errors


@given(SEEDS, RANKS, st.integers(1, 30))
def test_sgd_epoch_matches_reference_update_rule(seed, rank, max_updates):
    rng = np.random.default_rng(seed)
    user_count = 9
    item_count = 25
    _, csr = generate_sparsity_pattern(rng, user_count, item_count)
    ratings = rng.normal(size=csr.nnz)
    order = rng.permutation(user_count)
    users = generate_sgd_state(rng, user_count, rank, max_updates)
    items = generate_sgd_state(rng, item_count, rank, max_updates)

    new_users, new_items, squared_error = sgd.run_sgd_epoch(
        csr.indptr, csr.indices, ratings, users, items, order
    )
    expected_errors = run_reference_epoch(csr, ratings, users, items, order)

    assert len(expected_errors) == csr.nnz
    assert_allclose(squared_error, np.square(expected_errors).sum(), rtol=1e-4)
    for (vectors, biases), expected_state in ((new_users, users), (new_items, items)):
        assert_allclose(vectors, expected_state.vectors, atol=1e-4)
        assert_allclose(biases, expected_state.biases, atol=1e-4)


def generate_scoring_vectors(rng, row_count, rank, has_gate):
    """Return vectors whose norms vary widely, so that pruning by norm takes effect."""
    return top_k.ScoringVectors(
        vectors=rng.normal(size=(row_count, rank)) * rng.random((row_count, 1)) ** 4,
        offsets=rng.normal(size=row_count) / 10,
        gate_vectors=rng.normal(size=(row_count, 3)) if has_gate else None,
        gate_offsets=rng.normal(size=row_count) if has_gate else None,
    )


@given(SEEDS, RANKS, st.integers(1, 400), st.integers(1, 30), st.booleans())
def test_select_top_k_equals_sorting_all_dense_scores(seed, rank, item_count, k, has_gate):
    rng = np.random.default_rng(seed)
    user_count = 19
    is_excluded, exclusions = generate_sparsity_pattern(rng, user_count, item_count)
    users = generate_scoring_vectors(rng, user_count, rank, has_gate)
    items = generate_scoring_vectors(rng, item_count, rank, has_gate)
    dense_scores = users.vectors @ items.vectors.T + users.offsets[:, None] + items.offsets
    if has_gate:
        logits = users.gate_vectors @ items.gate_vectors.T
        logits += users.gate_offsets[:, None] + items.gate_offsets
        gated_scores = dense_scores / (1 + np.exp(-logits))
        dense_scores = np.where(dense_scores > 0, gated_scores, dense_scores)

    user_indices, item_indices = np.nonzero(~is_excluded)
    pair_scores = top_k.score_pairs(users, user_indices, items, item_indices)
    assert_allclose(pair_scores, dense_scores[~is_excluded], atol=1e-4)

    dense_scores[is_excluded] = -np.inf
    top_indices, top_scores = top_k.select_top_k(
        users, items, k, exclusions.indptr, exclusions.indices
    )
    assert_allclose(top_scores, -np.sort(-dense_scores)[:, :k], atol=1e-4)
    scores_at_indices = np.take_along_axis(dense_scores, top_indices, axis=1)
    assert_allclose(np.where(top_indices < 0, -np.inf, scores_at_indices), top_scores, atol=1e-4)


def test_select_top_k_breaks_ties_by_lower_index():
    query = top_k.ScoringVectors(np.ones((1, 3)), np.zeros(1))
    identical_items = top_k.ScoringVectors(np.ones((200, 3)), np.zeros(200))
    excluded_indptr = np.array([0, 1])
    excluded_indices = np.array([1])
    top_indices, _ = top_k.select_top_k(
        query, identical_items, 3, excluded_indptr, excluded_indices
    )
    assert top_indices.tolist() == [[0, 2, 3]]


@given(st.lists(st.integers(0, 9)))
def test_argsort_groups_equals_stable_argsort(group_indices):
    group_indices = np.array(group_indices, np.uint32)
    expected_order = np.argsort(group_indices, kind="stable")
    assert_array_equal(hashing.argsort_groups(group_indices, 10), expected_order)


def test_draw_normal_gives_uncorrelated_standard_normal_samples():
    keys = np.arange(3000, dtype=np.uint64)
    samples = hashing.draw_normal(keys, 5, 7)
    other_salt_samples = hashing.draw_normal(keys, 1, 8)
    correlations = np.corrcoef(np.c_[samples, other_salt_samples].T)
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    assert np.abs(correlations - np.eye(6)).max() < 0.07


def test_draw_normal_for_a_key_is_independent_of_other_keys():
    keys = np.arange(3000, dtype=np.uint64)
    all_samples = hashing.draw_normal(keys, 5, 7)
    assert_array_equal(hashing.draw_normal(keys[2000:], 5, 7), all_samples[2000:])


@given(SEEDS, st.integers(0, 3000), st.sampled_from([2**12, 2**40, 2**64]))
def test_find_key_indices_matches_dict_lookup_for_any_key_distribution(seed, key_count, key_limit):
    random_keys = np.random.default_rng(seed).integers(0, key_limit, (2, key_count), np.uint64)
    extreme_keys = np.array([0, 2**64 - 1], np.uint64)
    keys = np.unique(np.r_[random_keys[0], extreme_keys[: seed % 3]])
    requested_keys = np.r_[random_keys.ravel(), extreme_keys]
    index_by_key = {key: index for index, key in enumerate(keys)}
    expected_indices = [index_by_key.get(key, len(keys)) for key in requested_keys]
    assert hashing.find_key_indices(keys, requested_keys).tolist() == expected_indices
