"""The blend: planted patterns, updates and erasure, shilling attacks, and explanations."""

from functools import cache

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from samples import collect_lists

from spark_cf import EIFCF, load_model
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.columns import concat_rows, search_keys, take_rows
from spark_cf.engine.ids import hash_ids
from spark_cf.kernels.blend import BASE
from spark_cf.model.blend import (
    FORMAT_2_FEATURE_NAMES,
    NEIGHBOURS,
    RELIABILITY,
    SIMILARITIES,
    TREND_FEATURES,
)
from spark_cf.ranking.blend_scorer import BlendScorer, extend_sequence
from spark_cf.ranking.explanation import explain_rows
from spark_cf.ranking.features import similarities
from spark_cf.ranking.features.registry import get_registered_names
from spark_cf.ranking.filters import CsrIndices
from spark_cf.training.blend_weights import build_prior
from spark_cf.training.softmax_regression import RankingExamples, fit_softmax_regression
from spark_cf.training.update import apply_changes, delete_users, sync_to_log

SECONDS_PER_DAY = 86_400
END_TIME = 100 * SECONDS_PER_DAY
USER_COUNT = 400
ITEM_COUNT = 120
TRENDING_ITEM = 500
NEW_ITEM = 900
COLD_USER = -1


def generate_sequential_events():
    """Generate events in which item i + 1 usually follows item i, and TRENDING_ITEM peaks last."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(USER_COUNT):
        item = rng.integers(ITEM_COUNT)
        for timestamp in np.sort(rng.integers(END_TIME, size=12)):
            item = (item + 1 if rng.random() < 0.7 else rng.integers(ITEM_COUNT)) % ITEM_COUNT
            is_trending = timestamp > END_TIME - 3 * SECONDS_PER_DAY and rng.random() < 0.3
            rating = rng.integers(1, 6)
            rows.append((user, TRENDING_ITEM if is_trending else item, rating, timestamp))
    events = pd.DataFrame(rows, columns=["user", "item", "rating", "timestamp"])
    return events.drop_duplicates(["user", "item"])


EVENTS = generate_sequential_events()


def generate_transition_batch(target_item):
    """Generate a batch in which 60 existing users rate item 7 and then `target_item`."""
    users = np.setdiff1d(np.arange(USER_COUNT), EVENTS["user"][EVENTS["item"] == 7])[:60]
    return pd.DataFrame(
        {
            "user": np.tile(users, 2),
            "item": np.repeat([7, target_item], len(users)),
            "rating": 4,
            "timestamp": END_TIME + np.arange(2 * len(users)),
        }
    )


def fit_model(events, algorithm="gals", **settings):
    return local.fit_model(pd.DataFrame(events), algorithm, rank=8, maxIter=6, **settings)


@cache
def get_cached_model(algorithm, ranking):
    return fit_model(EVENTS, algorithm, **({"ranking": ranking} if ranking else {}))


@pytest.fixture
def model():
    return get_cached_model("gals", None)


def update_model(model, events):
    return local.update_model(model, pd.DataFrame(events), is_accepted=True)


def recommend_scores(model, k=5, users=None, **filters):
    """Return {user: {item: score}}, with each user's items in rank order."""
    lists = local.recommend_with_scores(model, "users", k, users, **filters)
    return {user: dict(entries) for user, entries in lists.items()}


def explain_pairs(model, pairs):
    partitions, _ = explain_rows(model, local.to_row_source(pairs))
    rows = [row for tables in partitions.collect() for table in tables for row in table.to_pylist()]
    return {(row["user"], row["item"]): row for row in rows}


def collect_item_rows(model):
    return concat_rows(model.tables.items.partitions.collect())


def assert_equal_item_columns(actual_model, expected_model, names):
    actual_rows = collect_item_rows(actual_model)
    expected_rows = collect_item_rows(expected_model)
    for name in names:
        np.testing.assert_array_equal(actual_rows[name], expected_rows[name], err_msg=name)


def compute_list_frequency(model, item):
    """Return the fraction of the original users whose list contains `item`."""
    lists = recommend_scores(model)
    return np.mean([item in scores for user, scores in lists.items() if user < USER_COUNT])


def test_built_in_features_are_those_of_format_2_in_kernel_order(model):
    assert get_registered_names() == FORMAT_2_FEATURE_NAMES
    assert model.parameters.blend.feature_vector_names == FORMAT_2_FEATURE_NAMES


def test_blend_predicts_next_item_better_than_factors(model):
    last_items = EVENTS[EVENTS["item"] != TRENDING_ITEM].groupby("user")["item"].last()

    def compute_hit_rate(model):
        lists = recommend_scores(model, 2)
        return np.mean(
            [(item + 1) % ITEM_COUNT in lists[user] for user, item in last_items.items()]
        )

    assert compute_hit_rate(model) > 0.8
    assert compute_hit_rate(get_cached_model("gals", "exposure")) < 0.5


@pytest.mark.parametrize(
    "events",
    [EVENTS.drop(columns="timestamp"), EVENTS.assign(timestamp=5)],
    ids=["missing", "constant"],
)
def test_fit_uses_only_untimed_features_without_distinct_timestamps(events):
    weights = fit_model(events).summary["blend"]["weights"]
    assert weights.keys() == {"together", "taste", "popularity", "meanRating"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_blend_is_default_ranking_and_leaves_factors_unchanged(algorithm):
    blend_model = get_cached_model(algorithm, None)
    factor_model = get_cached_model(algorithm, "exposure" if algorithm == "gals" else "combined")
    assert blend_model.parameters.blend
    assert not factor_model.parameters.blend
    assert_equal_item_columns(blend_model, factor_model, factor_model.parameters.columns)


def test_popularity_weight_disables_blend_unless_ranking_is_explicit():
    assert not fit_model(EVENTS, popularityWeight=1).parameters.blend
    assert fit_model(EVENTS, popularityWeight=1, ranking="blend").parameters.blend


def test_cold_user_gets_trending_item_before_most_popular_item(model):
    assert EVENTS["item"].value_counts().index[0] != TRENDING_ITEM
    assert list(recommend_scores(model, 1, [COLD_USER])[COLD_USER]) == [TRENDING_ITEM]


def test_blend_ranks_repeat_purchase_first_only_if_seen_items_are_allowed():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(300), 20)
    is_repeat = rng.random(len(users)) < 0.4
    items = np.where(is_repeat, users % 97, rng.integers(ITEM_COUNT, size=len(users)))
    timestamps = rng.integers(END_TIME, size=len(users))
    model = fit_model({"user": users, "item": items, "timestamp": timestamps})
    lists = recommend_scores(model, 1, excludeSeen=False)
    assert np.mean([user % 97 in scores for user, scores in lists.items()]) > 0.95
    assert not any(user % 97 in scores for user, scores in recommend_scores(model).items())


def test_fit_is_invariant_to_row_order_partition_count_and_time_unit(model, monkeypatch):
    monkeypatch.setattr(similarities, "_MAX_USERS_PER_ITEM", 20)  # every item's users are sampled
    shuffled_events = EVENTS.sample(frac=1, random_state=1)
    shuffled_events["timestamp"] *= 8
    expected = fit_model(EVENTS, regParam=0.02)
    actual = fit_model(shuffled_events, regParam=0.02, numPartitions=7)
    assert_equal_item_columns(
        actual, expected, (TREND_FEATURES, RELIABILITY, NEIGHBOURS, SIMILARITIES)
    )
    assert actual.parameters.blend.weights == expected.parameters.blend.weights
    unsampled_similarities = collect_item_rows(model)[SIMILARITIES]
    assert (collect_item_rows(expected)[SIMILARITIES] != unsampled_similarities).any()


def test_allow_list_preserves_scores_and_lists_have_full_length(model):
    all_scores = recommend_scores(model, 500)
    allowed_items = list(range(0, ITEM_COUNT, 20))
    for user, scores in recommend_scores(model, 5, allowItems=allowed_items).items():
        eligible = [entry for entry in all_scores[user].items() if entry[0] in allowed_items]
        assert scores == dict(eligible[:5])
    for user, seen_count in EVENTS.groupby("user").size().items():
        assert len(all_scores[user]) == ITEM_COUNT + 1 - seen_count


def test_update_refreshes_trend_latest_items_and_similarities(model):
    model = update_model(model, generate_transition_batch(NEW_ITEM))
    assert NEW_ITEM in recommend_scores(model, 2, [COLD_USER])[COLD_USER]
    batch = {"user": [1000, 1001], "item": [7, 50], "rating": 4, "timestamp": END_TIME + 200}
    model = update_model(model, batch)
    assert 51 in recommend_scores(model, 3, [1001])[1001]
    explanations = explain_pairs(model, [(1000, NEW_ITEM), (1001, NEW_ITEM)])
    assert dict(explanations[1000, NEW_ITEM]["parts"])["next"] > 0
    assert "next" not in dict(explanations[1001, NEW_ITEM]["parts"])


def test_dropping_batch_restores_trend_and_similarities(model):
    updated_model = update_model(model, generate_transition_batch(30))
    restored_model = apply_changes(updated_model, updated_model.get_event_log().drop_batches([1]))
    assert_equal_item_columns(restored_model, model, (TREND_FEATURES, NEIGHBOURS, SIMILARITIES))


def test_delete_users_recomputes_similarities_of_their_items(model):
    erased_rows = collect_item_rows(delete_users(model, local.to_row_source([(3,)])))
    refitted_rows = collect_item_rows(fit_model(EVENTS[EVENTS["user"] != 3]))
    user_item_keys = hash_ids(pa.array(EVENTS["item"][EVENTS["user"] == 3]))
    is_affected = np.isin(refitted_rows["key"], user_item_keys)
    actual = erased_rows[SIMILARITIES][is_affected]
    np.testing.assert_array_equal(actual, refitted_rows[SIMILARITIES][is_affected])
    assert (actual != collect_item_rows(model)[SIMILARITIES][is_affected]).any(1).all()


def test_rollback_keeps_trend_and_similarities_of_restored_version(model):
    event_log = update_model(model, generate_transition_batch(30)).get_event_log()
    restored_model = sync_to_log(model, event_log, is_rollback=True)
    assert_equal_item_columns(restored_model, model, (TREND_FEATURES, NEIGHBOURS, SIMILARITIES))


@pytest.mark.parametrize("target_item", [60, NEW_ITEM])
@pytest.mark.parametrize("account_count", [100, 2_000])
def test_shilling_attack_does_not_promote_target_item(model, target_item, account_count):
    # Each account rates three filler items before the target, to resemble a real user.
    filler_items = np.random.default_rng(0).integers(10, size=(account_count, 3))
    items = np.c_[filler_items, np.full(account_count, target_item)]
    attack_events = pd.DataFrame(
        {
            "user": 1000 + np.repeat(np.arange(account_count), items.shape[1]),
            "item": items.ravel(),
            "rating": 5,
            "timestamp": END_TIME + np.arange(items.size),
        }
    )
    baseline_frequency = compute_list_frequency(model, target_item)
    updated_model = update_model(model, attack_events)
    refitted_model = fit_model(pd.concat([EVENTS, attack_events]))
    for attacked_model in (updated_model, refitted_model):
        assert compute_list_frequency(attacked_model, target_item) <= baseline_frequency + 0.03
        assert target_item not in recommend_scores(attacked_model, 3, [COLD_USER])[COLD_USER]


def test_history_length_bounds_similarity_rows_from_bot():
    bot_events = pd.DataFrame(
        {"user": 999, "item": 1000 + np.arange(12_000), "rating": 3, "timestamp": 9}
    )
    model = fit_model(pd.concat([EVENTS, bot_events]))
    nonempty_row_count = collect_item_rows(model)[SIMILARITIES].any(1).sum()
    assert nonempty_row_count <= ITEM_COUNT + 1 + model.parameters.blend.history_length
    assert len(recommend_scores(model, 5, [999])[999]) == 5


@pytest.mark.parametrize("ranking", [None, "combined", "rating"], ids=str)
def test_explanation_parts_sum_to_list_score(ranking):
    model = get_cached_model("eifcf", ranking)
    lists = recommend_scores(model, 4, [*range(30), COLD_USER])
    pairs = [(user, item) for user, scores in lists.items() for item in scores]
    unknown_pair = (0, 12345)
    explanations = explain_pairs(model, [*pairs, pairs[0], unknown_pair])
    assert explanations.pop(unknown_pair)["score"] is None
    assert sorted(explanations) == sorted(pairs)
    for (user, item), row in explanations.items():
        assert row["score"] == pytest.approx(lists[user][item], abs=1e-4)
        assert sum(dict(row["parts"]).values()) == pytest.approx(row["score"], abs=1e-4)
        history_items = set(EVENTS["item"][EVENTS["user"] == user])
        assert {reason["item"] for reason in row["because"]} <= history_items


def test_explanation_gives_preceding_item_as_first_reason(model):
    batch = {"user": 1000, "item": [10, 90, 50], "rating": 4, "timestamp": END_TIME + np.arange(3)}
    explanations = explain_pairs(update_model(model, batch), [(1000, 51), (1000, 91)])
    assert explanations[1000, 51]["because"][0]["item"] == 50
    assert explanations[1000, 91]["because"][0]["item"] == 90


def test_extended_sequence_gives_same_list_as_batch(model):
    item_rows = collect_item_rows(model)
    user_rows = concat_rows(model.tables.users.partitions.collect())
    scorer = BlendScorer(model.parameters, item_rows)
    expected_lists = recommend_scores(model)
    for user_index in range(20):
        user = user_rows["id"][user_index].as_py()
        history_keys = hash_ids(pa.array(EVENTS["item"][EVENTS["user"] == user]))
        history_items, _ = search_keys(item_rows["key"], history_keys)
        prefix = extend_sequence(scorer.blend, None, history_items[:4])
        sequence = extend_sequence(scorer.blend, prefix, history_items[4:])
        encoded_user = scorer.encode_users(take_rows(user_rows, np.array([user_index])), sequence)
        ranked = scorer.top_k(encoded_user, 5, CsrIndices.from_row(np.uint32(history_items)))
        item_ids = item_rows["id"].take(ranked.item_indices[0]).to_pylist()
        actual = dict(zip(item_ids, ranked.scores[0], strict=True))
        assert actual == pytest.approx(expected_lists[user], abs=1e-5)


def test_softmax_regression_recovers_weights_and_keeps_prior_of_constant_feature(model):
    blend = model.parameters.blend.replace(repeat_count_column="events")  # all features apply
    prior_means, prior_stds = build_prior(blend, model.get_event_log().statistics)
    true_weights = prior_means[:, BASE] + 0.5
    user_count = 4000
    candidate_count = 10
    constant_feature = 1

    rng = np.random.default_rng(0)
    features = np.float32(rng.normal(size=(user_count, candidate_count, len(true_weights))))
    features[..., constant_feature] *= 1e-4
    utilities = features @ true_weights + rng.gumbel(size=(user_count, candidate_count))
    labels = np.eye(candidate_count, dtype=np.float32)[utilities.argmax(1)]
    examples = RankingExamples.from_padded_rows(
        features, np.ones(labels.shape, bool), np.zeros(user_count, np.float32), labels
    )
    weights, _ = fit_softmax_regression(examples, prior_means, prior_stds)

    assert weights[constant_feature, BASE] == pytest.approx(
        prior_means[constant_feature, BASE], abs=0.01
    )
    np.testing.assert_allclose(
        np.delete(weights[:, BASE], constant_feature),
        np.delete(true_weights, constant_feature),
        atol=0.25,
    )


@pytest.mark.slow
def test_lists_and_explanations_are_equal_across_placements_and_after_load(spark, tmp_path):
    repeated_events = EVENTS[::9].assign(timestamp=EVENTS["timestamp"] + SECONDS_PER_DAY)
    events = pd.concat([EVENTS, repeated_events])
    pairs = pd.DataFrame({"user": [1, COLD_USER, 2], "item": [NEW_ITEM, 5, 777]})
    results = {}
    for placement in ("driver", "broadcast", "partitioned"):
        estimator = EIFCF(placement=placement, rank=4, maxIter=1, exposureIter=1, numPartitions=2)
        model = estimator.fit(events).update(generate_transition_batch(NEW_ITEM))
        if placement == "driver":
            model.save(tmp_path)
            model = load_model(tmp_path)
        filtered_lists = model.recommendForUserSubset(
            [COLD_USER, 1, 2], 3, excludeSeen=False, blockItems=list(range(40))
        )
        results[placement] = {
            "lists": collect_lists(model.recommendForAllUsers(3)),
            "filtered_lists": collect_lists(filtered_lists),
            "explanations": {
                row.user: (row.score and round(row.score, 2), len(row.because))
                for row in model.explain(pairs).collect()
            },
        }
    assert results["driver"] == results["broadcast"] == results["partitioned"]
    assert results["driver"]["explanations"][2] == (None, 0)
