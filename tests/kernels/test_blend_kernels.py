"""The blend's kernels against dense NumPy implementations of their formulas."""

import numpy as np
from hypothesis import given, strategies

from spark_cf.kernels.blend import ItemSequences
from spark_cf.kernels.sequences import (
    AGE_BUCKET_COUNT,
    compute_decayed_counts,
    find_latest_entries,
    find_nearest_neighbours,
)
from spark_cf.model.blend import (
    NEIGHBOURS,
    RELIABILITY,
    SIMILARITIES,
    TREND_FEATURE_NAMES,
    TREND_FEATURES,
    Blend,
)
from spark_cf.model.matrices import RatingScale
from spark_cf.model.state import FactorRanking, ModelParameters
from spark_cf.ranking.blend_scorer import BlendScorer
from spark_cf.ranking.filters import CsrIndices

SEEDS = strategies.integers(0, 2**32 - 1)
USER_COUNT = 9
ITEM_COUNT = 25
DISTINCT_TIME_COUNT = 12  # few, so that there are many ties
NEIGHBOUR_COUNT = 4
DELETED_ITEM_COUNT = 3  # neighbours that are no longer in the item table
BLEND = Blend(
    has_timestamps=True,
    min_account_age=0,
    new_account_ratio=0,
    history_length=32,
    neighbour_count=NEIGHBOUR_COUNT,
    repeat_count_column="events",
    rating_weight=0.7,
    mean_user_item_count=5,
    mean_item_norm=2,
    item_feature_means=(0.5,) * len(TREND_FEATURE_NAMES),
)


def generate_interactions(rng):
    """Return the indptr, item indices and times of random users, of whom the first has no items."""
    item_counts = np.r_[0, rng.integers(1, 20, USER_COUNT - 1)]
    items = np.concatenate([rng.permutation(ITEM_COUNT)[:count] for count in item_counts])
    times = rng.integers(DISTINCT_TIME_COUNT, size=len(items)).astype(float)
    return np.r_[0, np.cumsum(item_counts)], items, times


def generate_sequences(rng):
    """Return random ItemSequences, and the time of each of their entries."""
    indptr, items, times = generate_interactions(rng)
    tie_offsets = rng.integers(99, size=USER_COUNT)
    order, newer_counts, tie_counts = find_latest_entries(indptr, times, tie_offsets, ITEM_COUNT)
    repeat_counts = np.float32(rng.integers(1, 5, len(items)))
    sequences = ItemSequences(
        indptr, items[order].astype(np.uint32), newer_counts, tie_counts, repeat_counts
    )
    return sequences, times[order]


@given(SEEDS, strategies.integers(1, 20))
def test_find_latest_entries_matches_descending_sort(seed, max_count):
    rng = np.random.default_rng(seed)
    indptr, _, times = generate_interactions(rng)
    times[rng.random(len(times)) < 0.1] = np.nan
    tie_offsets = rng.integers(99, size=USER_COUNT)
    entries, newer_counts, tie_counts = find_latest_entries(indptr, times, tie_offsets, max_count)

    times = np.nan_to_num(times, nan=-1)
    entry_users = np.searchsorted(indptr, entries, "right") - 1
    assert len(set(entries)) == len(entries)
    for user in range(USER_COUNT):
        is_user = entry_users == user
        selected_times = times[entries[is_user]]
        expected_times = sorted(times[indptr[user] : indptr[user + 1]], reverse=True)[:max_count]
        assert list(selected_times) == expected_times
        differences = selected_times - selected_times[:, None]
        assert list(newer_counts[is_user]) == list((differences > 0).sum(1))
        assert list(tie_counts[is_user]) == list((differences == 0).sum(1))


@given(SEEDS)
def test_compute_decayed_counts_matches_sums_by_age_bucket(seed):
    rng = np.random.default_rng(seed)
    indptr, items, times = generate_interactions(rng)
    ratings = np.where(rng.random(len(items)) < 0.3, np.nan, rng.integers(5, size=len(items)))
    boundaries = -np.sort(-rng.integers(DISTINCT_TIME_COUNT, size=AGE_BUCKET_COUNT - 1))
    maturity_times = rng.integers(DISTINCT_TIME_COUNT, size=USER_COUNT)
    decay_weights = rng.random((AGE_BUCKET_COUNT, 3))
    decayed_counts, oldest_buckets, rating_sums = compute_decayed_counts(
        (indptr, items, times, ratings), ITEM_COUNT, maturity_times, boundaries, decay_weights
    )

    buckets = (boundaries > times[:, None]).sum(1)
    is_mature = times >= np.repeat(maturity_times, np.diff(indptr))
    expected_counts = np.zeros((ITEM_COUNT, 2, 3))
    np.add.at(expected_counts, (items, is_mature.astype(int)), decay_weights[buckets])
    np.testing.assert_allclose(decayed_counts, expected_counts)
    expected_buckets = np.zeros(ITEM_COUNT)
    np.maximum.at(expected_buckets, items, buckets)
    np.testing.assert_allclose(oldest_buckets, expected_buckets)
    expected_sums = np.zeros((ITEM_COUNT, 2))
    np.add.at(expected_sums, items, np.c_[~np.isnan(ratings), np.nan_to_num(ratings)])
    np.testing.assert_allclose(rating_sums, expected_sums)


def compute_dense_similarities(sequences, times, entry_users, is_source):
    """Return the unnormalised similarities by source item, target item and type."""
    similarities = np.zeros((ITEM_COUNT, ITEM_COUNT, 3))
    for source in np.flatnonzero(is_source):
        user_entries = np.flatnonzero(entry_users == entry_users[source])
        user_times = times[user_entries]
        for target in user_entries[user_entries != source]:
            start_time, end_time = sorted(times[[source, target]])
            distance = ((start_time < user_times) & (user_times < end_time)).sum()
            tie_scale = np.sqrt(sequences.tie_counts[source] * sequences.tie_counts[target])
            transition_weight = np.exp(-distance / 2) * (distance < 10) / tie_scale
            similarities[sequences.items[source], sequences.items[target]] += [
                1 / len(user_entries),
                transition_weight * (times[target] >= times[source]),
                transition_weight * (times[target] <= times[source]),
            ]
    return similarities


@given(SEEDS, strategies.sampled_from([1, 3]), strategies.integers(1, 30))
def test_find_nearest_neighbours_matches_top_dense_similarities(seed, type_count, neighbour_count):
    rng = np.random.default_rng(seed)
    sequences, times = generate_sequences(rng)
    indptr, items, newer_counts, tie_counts, _ = sequences
    entry_users = np.repeat(np.arange(USER_COUNT), np.diff(indptr))
    is_source = rng.random(len(items)) < 0.7
    normalisers = rng.uniform(0.5, 2, (2, ITEM_COUNT, type_count))
    type_weights = rng.uniform(0.5, 2, type_count)
    source_items, neighbour_rows, similarity_rows = find_nearest_neighbours(
        (indptr, entry_users, items, newer_counts, tie_counts),
        is_source,
        normalisers,
        type_weights,
        neighbour_count,
    )

    dense_similarities = compute_dense_similarities(sequences, times, entry_users, is_source)
    dense_similarities = dense_similarities[..., :type_count]
    dense_similarities *= normalisers[0, :, None] * normalisers[1]
    assert list(source_items) == sorted(set(items[is_source]))
    rows = zip(source_items, neighbour_rows, similarity_rows, strict=True)
    for item, neighbours, similarities in rows:
        expected = np.where(neighbours >= 0, dense_similarities[item, neighbours].T, 0)
        np.testing.assert_allclose(similarities, expected, rtol=1e-4)
        sorted_scores = -np.sort(-dense_similarities[item] @ type_weights)
        expected_scores = np.r_[sorted_scores, np.zeros(neighbour_count)][:neighbour_count]
        np.testing.assert_allclose(type_weights @ similarities, expected_scores, rtol=1e-4)


def generate_factor_rows(rng, row_count, rank):
    return {
        "key": np.arange(row_count, dtype=np.uint64),
        "exposure": np.float32(rng.normal(size=(row_count, rank))),
        "factors": np.float32(rng.normal(size=(row_count, rank))),
        "bias": np.float32(rng.normal(size=row_count)),
        "popularity": rng.integers(1, 40, row_count),
    }


def generate_item_rows(rng, rank):
    return generate_factor_rows(rng, ITEM_COUNT, rank) | {
        TREND_FEATURES: np.float32(rng.normal(size=(ITEM_COUNT, len(TREND_FEATURE_NAMES)))),
        RELIABILITY: np.float32(rng.uniform(0.1, 1, ITEM_COUNT)),
        NEIGHBOURS: rng.integers(
            ITEM_COUNT + DELETED_ITEM_COUNT, size=(ITEM_COUNT, NEIGHBOUR_COUNT)
        ),
        SIMILARITIES: np.float32(rng.random((ITEM_COUNT, 3 * NEIGHBOUR_COUNT)) / 100),
    }


def expand_similarities(item_rows):
    """Return the stored similarities as a dense array by source item, target item and type."""
    similarities = np.zeros((ITEM_COUNT, ITEM_COUNT + DELETED_ITEM_COUNT, 3))
    values = item_rows[SIMILARITIES].reshape(ITEM_COUNT, 3, NEIGHBOUR_COUNT).transpose(0, 2, 1)
    np.add.at(similarities, (np.arange(ITEM_COUNT)[:, None], item_rows[NEIGHBOURS]), values)
    return similarities[:, :ITEM_COUNT]


def compute_dense_scores(weights, user_row, sequence, item_rows):
    """Return every item's score for one user, with the constants of BLEND."""
    length = len(sequence.items)
    if length == 0:
        cold_user_weights = [BLEND.cold_user_weights.get(name, 0) for name in TREND_FEATURE_NAMES]
        return item_rows[TREND_FEATURES] @ cold_user_weights

    reliability = item_rows[RELIABILITY]
    tie_averaging = sequence.newer_counts == sequence.newer_counts[:, None]
    tie_averaging = tie_averaging / sequence.tie_counts[:, None]
    next_weights = tie_averaging @ np.exp(-np.arange(length) / 0.7)
    recent_weights = tie_averaging @ np.exp(-np.arange(length) / 4)
    seed_weights = np.c_[np.full(length, length**-0.5), next_weights, recent_weights]
    seed_similarities = expand_similarities(item_rows)[sequence.items]
    similarity_sums = np.einsum("et,eit->it", seed_weights, seed_similarities)

    item_factors = item_rows["exposure"]
    user_direction = user_row["exposure"] / np.linalg.norm(user_row["exposure"])
    factor_scores = 12 * item_factors @ user_direction / BLEND.mean_item_norm * reliability
    item_directions = item_factors / (np.linalg.norm(item_factors, axis=1, keepdims=True) + 0.002)
    recent_cosines = item_directions @ (recent_weights @ item_directions[sequence.items])

    _, later_time_counts = np.unique(sequence.newer_counts, return_inverse=True)
    history_features = np.zeros((ITEM_COUNT, 3))
    history_features[sequence.items] = np.c_[
        np.ones(length), np.log(sequence.repeat_counts), -np.log1p(later_time_counts)
    ]
    item_features = item_rows[TREND_FEATURES] - BLEND.item_feature_means
    item_features[:, 0] = item_features[:, 0].clip(-3, 3)

    features = np.c_[
        np.log1p(similarity_sums * reliability[:, None] / [0.001, 0.08, 0.08]),
        np.sign(factor_scores) * np.log1p(abs(factor_scores)),
        recent_cosines * reliability,
        history_features,
        item_features,
    ]
    activity = np.log(user_row["popularity"] / BLEND.mean_user_item_count)
    contexts = np.c_[np.ones(ITEM_COUNT), np.full(ITEM_COUNT, activity), item_features[:, 0]]
    item_weights = weights[history_features[:, 0].astype(int)]
    predictions = item_rows["factors"] @ user_row["factors"] + item_rows["bias"] + user_row["bias"]
    rating_terms = -BLEND.rating_weight * np.logaddexp(0, -predictions - 0.3)
    return np.einsum("if,ifc,ic->i", features, item_weights, contexts) + rating_terms


@given(SEEDS, strategies.integers(1, 12), strategies.integers(5, 30))
def test_top_k_matches_best_dense_scores(seed, rank, k):
    rng = np.random.default_rng(seed)
    sequences, _ = generate_sequences(rng)
    weights = rng.normal(size=(2, len(BLEND.feature_vector_names), 3)).round(2)
    parameters = ModelParameters(
        scale=RatingScale(mean=0, standard_deviation=1, min_rating=0, max_rating=1),
        ranking=FactorRanking(mode="combined", rating_weight=1),
        blend=BLEND.replace(
            weights=BLEND.to_feature_weights(weights[0]),
            history_item_weights=BLEND.to_feature_weights(weights[1]),
        ),
    )
    user_rows = generate_factor_rows(rng, USER_COUNT, rank)
    item_rows = generate_item_rows(rng, rank)
    is_eligible = rng.random(ITEM_COUNT) < 0.8
    is_excluded = rng.random((USER_COUNT, ITEM_COUNT)) < 0.2
    excluded = CsrIndices(
        np.r_[0, np.cumsum(is_excluded.sum(1))], np.nonzero(is_excluded)[1].astype(np.uint32)
    )
    scorer = BlendScorer(parameters, item_rows).restrict_to(is_eligible)
    top_items, top_scores, _ = scorer.top_k(scorer.encode_users(user_rows, sequences), k, excluded)

    for user in range(USER_COUNT):
        user_row = {name: values[user] for name, values in user_rows.items()}
        sequence = sequences.slice_users(user, user + 1)
        expected = compute_dense_scores(weights, user_row, sequence, item_rows)
        expected[is_excluded[user] | ~is_eligible] = -np.inf
        np.testing.assert_allclose(top_scores[user], -np.sort(-expected)[:k], atol=2e-3)
        is_listed = top_items[user] >= 0
        np.testing.assert_allclose(
            top_scores[user, is_listed], expected[top_items[user, is_listed]], atol=2e-3
        )
