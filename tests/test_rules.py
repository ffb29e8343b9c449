"""Filters on lists, compared with filtering the complete ranking, in a batch and in serving."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta

import local
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import recommend_items, recommend_with_scores
from samples import generate_catalogue, generate_planted_ratings

from spark_cf import InputError, Recommender
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.ranking import category_limits, query_partition
from spark_cf.ranking.filters import MAX_SHORT_ALLOW_LIST

ITEM_COUNT = 400
COLD_USER = 999
USERS = [*range(60), COLD_USER]
RATINGS = generate_planted_ratings(60, ITEM_COUNT, 0.1).assign(
    timestamp=lambda rows: 10**9 + 3_600 * rows.index
)
CATALOGUE = generate_catalogue(ITEM_COUNT)
SEEN_ITEMS = RATINGS.groupby("user")["item"].agg(set).to_dict() | {COLD_USER: set()}
CATEGORIES = {
    column: {
        item: text.split("|") if text else [] for item, text in CATALOGUE[column].fillna("").items()
    }
    for column in ("brand", "genre")
}
FILTER_FORMS = st.sampled_from([None, "items", "pairs"])
MAX_PER_VALUES = st.sampled_from([{}, {}, {"brand": 1}, {"genre": 2}, {"brand": 3, "genre": 3}])

SECONDS_PER_DAY = 86_400
EVENT_WEIGHTS = {"view": 1, "cart": 3, "buy": 5, "hide": -20}
EVENTS = pd.concat([RATINGS, RATINGS[::2], RATINGS[::3]], ignore_index=True)[["user", "item"]]
AGE_DAYS = pd.Series(EVENTS.index % 50)
EVENTS = EVENTS.assign(
    event=np.random.default_rng(0).choice([*EVENT_WEIGHTS], len(EVENTS), p=[0.6, 0.2, 0.15, 0.05]),
    timestamp=SECONDS_PER_DAY * (20_000.0 - AGE_DAYS),
)


@pytest.fixture(scope="module", params=["blend", "combined", "rating"])
def model(request):
    settings = {"rank": 8, "maxIter": 6, "ranking": request.param, "numPartitions": 2}
    return local.attach_catalogue(local.fit_model(RATINGS, "eifcf", **settings), CATALOGUE)


@pytest.fixture(scope="module")
def recommender(model, tmp_path_factory):
    return local.open_recommender(model, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def full_rankings(model):
    return recommend_items(model, USERS, 1000, excludeSeen=False)


@pytest.fixture(scope="module", params=["blend", "exposure"])
def event_model(request):
    settings = {"eventCol": "event", "eventWeights": EVENT_WEIGHTS, "ranking": request.param}
    model = local.fit_model(EVENTS[:-200], rank=8, maxIter=4, numPartitions=2, **settings)
    return local.update_model(model, EVENTS[-200:], is_accepted=True)


@pytest.fixture(scope="module")
def event_recommender(event_model, tmp_path_factory):
    return local.open_recommender(event_model, tmp_path_factory.mktemp("store"))


def get_items(entries):
    return [item for item, _ in entries]


def apply_max_per(items, max_per, n):
    """Return the first `n` of `items` within `max_per`: the reference implementation."""
    selected = []
    counts = Counter()
    for item in items:
        categories = [(column, name) for column in max_per for name in CATEGORIES[column][item]]
        if len(selected) < n and all(
            counts[column, name] < max_per[column] for column, name in categories
        ):
            selected.append(item)
            counts.update(categories)
    return selected


def generate_item_filter(rng, form):
    """Return an allowItems or blockItems argument, and its items for each user."""
    if form is None:
        return None, dict.fromkeys(USERS)
    density = rng.choice([0, 0.02, 0.3, 0.95])
    id_count = ITEM_COUNT + 20  # some ids are unknown
    if form == "items":
        items = np.flatnonzero(rng.random(id_count) < density).tolist()
        return items, dict.fromkeys(USERS, items)
    draws = rng.random((len(USERS), id_count))
    user_indices, items = np.nonzero(draws < density * rng.random((len(USERS), 1)) ** 0.2)
    pairs = pd.DataFrame({"user": np.take(USERS, user_indices), "item": items})
    pairs = pd.concat([pairs, pairs[::5]]).sample(frac=1, random_state=0)
    return pairs, {user: pairs["item"][pairs.user == user].unique().tolist() for user in USERS}


@given(
    seed=st.integers(0, 999),
    n=st.sampled_from([1, 6, 40]),
    exclude_seen=st.booleans(),
    allow_form=FILTER_FORMS,
    block_form=FILTER_FORMS,
    max_per=MAX_PER_VALUES,
)
def test_lists_are_full_and_satisfy_all_filters(
    model, recommender, full_rankings, seed, n, exclude_seen, allow_form, block_form, max_per
):
    rng = np.random.default_rng(seed)
    allow_items, allowed_by_user = generate_item_filter(rng, allow_form)
    block_items, blocked_by_user = generate_item_filter(rng, block_form)
    filters = {"excludeSeen": exclude_seen, "maxPer": max_per}
    lists = recommend_with_scores(
        model, "users", n, USERS, allowItems=allow_items, blockItems=block_items, **filters
    )
    is_exact = not model.parameters.blend or allow_form == "pairs"
    for user in USERS[::-4]:
        allowed = allowed_by_user[user]
        blocked = blocked_by_user[user]
        excluded = (SEEN_ITEMS[user] if exclude_seen else set()) | set(blocked or ())
        eligible_set = set(full_rankings[user] if allowed is None else allowed) - excluded
        eligible = [item for item in full_rankings[user] if item in eligible_set]
        items = get_items(lists[user])
        scores = [score for _, score in lists[user]]
        assert scores == sorted(scores, reverse=True)
        assert len(set(items)) == len(items)
        assert set(items) <= set(eligible)
        remaining = [item for item in eligible if item not in items]
        assert apply_max_per(items + remaining, max_per, n) == items
        if is_exact:
            assert items == apply_max_per(eligible, max_per, n)
        # A batch scores all allowed pairs, whereas a request scans for a long allow list.
        if allow_form != "pairs" or len(allowed) <= MAX_SHORT_ALLOW_LIST:
            response = recommender.recommend(
                user, n, allowItems=allowed, blockItems=blocked, **filters
            )
            assert get_items(response) == items
            assert [score for _, score in response] == pytest.approx(scores, abs=1e-5)


def test_max_per_lists_do_not_depend_on_batch_sizes(model, monkeypatch):
    expected = recommend_with_scores(model, maxPer={"genre": 1})
    monkeypatch.setattr(category_limits, "_MAX_EXCLUDED_ENTRIES", 1)
    monkeypatch.setattr(query_partition, "MAX_BATCH_FLOATS", 500)
    assert recommend_with_scores(model, maxPer={"genre": 1}) == expected


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"maxPer": {"genre": 1}},
        {"allowItems": list(range(100)), "maxPer": {"brand": 1}},
        {"allowItems": RATINGS[::2], "blockItems": [1, 2], "excludeSeen": False},
    ],
)
def test_partitioned_item_table_gives_same_lists_as_broadcast_one(model, filters, monkeypatch):
    expected = recommend_with_scores(model, "users", 6, USERS, **filters)
    monkeypatch.setattr(KeyedTable, "broadcast", None)
    monkeypatch.setattr(category_limits, "_MAX_EXCLUDED_ENTRIES", 1)
    assert recommend_with_scores(model, "users", 6, USERS, **filters) == expected


def test_pair_filters_apply_to_user_lists_for_items(model):
    pairs = pd.DataFrame({"user": [1, 2, 3, 3], "item": [7, 7, 7, 8]})
    filters = {"excludeSeen": False, "allowItems": pairs, "blockItems": pairs[1:2]}
    lists = recommend_with_scores(model, "items", 5, [7, 8, 9], **filters)
    users_by_item = {item: set(dict(entries)) for item, entries in lists.items()}
    assert users_by_item == {7: {1, 3}, 8: {3}, 9: set()}


@pytest.mark.parametrize(
    ("request_type", "filters", "expected_message"),
    [
        ("similar items", {"blockItems": RATINGS}, "not for users"),
        ("users", {"blockItems": RATINGS.rename(columns={"user": "user_id"})}, "name it 'user'"),
        (
            "users",
            {"allowItems": RATINGS.rename(columns={"user": "customer_id"})},
            "name it 'user'",
        ),
        ("users", {"allowItems": pd.DataFrame({"user": [1, None], "item": 2})}, "null id"),
        ("users", {"maxPer": {"genres": 1}}, "Did you mean 'genre'"),
        ("users", {"maxPer": {"genre": 0}}, "positive integer"),
        ("users", {"maxPer": 2}, "as a dict"),
        ("users", {"excludeSeen": ["buy"]}, "no eventCol"),
        ("users", {"excludeSeen": 30}, "a timedelta"),
        ("users", {"excludeSeen": timedelta(-1)}, "non-negative"),
    ],
)
def test_invalid_filter_raises_input_error(model, request_type, filters, expected_message):
    with pytest.raises(InputError, match=expected_message):
        recommend_with_scores(model, request_type, **filters)


def test_variety_lowers_popularity_and_raises_coverage(model, tmp_path):
    if model.parameters.ranking.mode == "rating":
        with pytest.raises(InputError, match="no variety"):
            model.settings.with_values(variety=1)
        return
    user_counts = RATINGS.groupby("item").size()
    models = [
        replace(model, settings=model.settings.with_values(variety=variety))
        for variety in (0, 0.5, 1)
    ]
    recommended = [np.concatenate([*recommend_items(variant).values()]) for variant in models]
    popularity = [user_counts.reindex(items, fill_value=0).mean() for items in recommended]
    assert popularity[0] > popularity[1] > popularity[2]
    assert len(set(recommended[0])) < len(set(recommended[1]))

    recommender = local.open_recommender(model, tmp_path, variety=1)
    assert recommender.recommend(3) == recommend_with_scores(models[2])[3]
    top_item, top_score = recommender.recommend(3)[0]
    assert recommender.explain(3, top_item)["score"] == pytest.approx(top_score, abs=1e-4)


@pytest.mark.parametrize(
    ("exclude_seen", "is_excluding_event"),
    [
        (None, EVENTS.event.isin(["buy", "hide"])),
        (True, AGE_DAYS >= 0),
        ([], AGE_DAYS < 0),
        ("cart", EVENTS.event == "cart"),
        (["view", "buy"], EVENTS.event.isin(["view", "buy"])),
        (
            {"buy": None, "view": 7, "cart": timedelta(days=20)},
            EVENTS.event.map({"buy": 99, "view": 7, "cart": 20, "hide": -1}) >= AGE_DAYS,
        ),
    ],
)
def test_exclude_seen_filters_by_event_type_and_age(
    event_model, event_recommender, exclude_seen, is_excluding_event
):
    all_items = set(EVENTS["item"])
    for user, items in recommend_items(event_model, n=ITEM_COUNT, excludeSeen=exclude_seen).items():
        expected_excluded = set(EVENTS["item"][is_excluding_event & (EVENTS.user == user)])
        assert all_items - set(items) == expected_excluded
        response = event_recommender.recommend(user, ITEM_COUNT, excludeSeen=exclude_seen)
        assert get_items(response) == items


def test_exclude_seen_matches_events_of_user_whose_weights_sum_to_zero(tmp_path):
    rows = [("a", "x", "buy"), ("b", "y", "buy"), ("c", "x", "view"), ("d", "y", "view")]
    events = pd.DataFrame(rows, columns=["user", "item", "event"])
    model = local.fit_model(events, eventCol="event", eventWeights={"view": 0, "buy": 1})
    assert recommend_items(model, users=["c"], excludeSeen="view") == {"c": ["y"]}
    for recommender in (local.open_recommender(model, tmp_path), Recommender.from_model(model)):
        assert get_items(recommender.recommend("c", excludeSeen="view")) == ["y"]
        assert len(recommender.recommend("c")) == 2
        assert len(recommender.recommend("e", excludeSeen="view")) == 2


def test_exclude_seen_age_limit_works_without_event_types(tmp_path):
    model = local.fit_model(EVENTS.drop(columns="event"), rank=4)
    max_age = timedelta(days=10)
    items = recommend_items(model, [5], ITEM_COUNT, excludeSeen=max_age)[5]
    recent_items = set(EVENTS["item"][(AGE_DAYS <= 10) & (EVENTS.user == 5)])
    assert set(EVENTS["item"]) - set(items) == recent_items != SEEN_ITEMS[5]
    recommender = local.open_recommender(model, tmp_path)
    assert get_items(recommender.recommend(5, ITEM_COUNT, excludeSeen=max_age)) == items


def test_exclude_seen_age_limit_raises_input_error_without_timestamps(tmp_path):
    model = local.fit_model(EVENTS[["user", "item"]], rank=4)
    with pytest.raises(InputError, match="no timestamps"):
        recommend_items(model, excludeSeen=timedelta(days=10))
    with pytest.raises(InputError, match="no timestamps"):
        local.open_recommender(model, tmp_path).recommend(5, excludeSeen=timedelta(days=10))


def test_misspelt_event_type_raises_input_error_with_suggestion(event_recommender):
    with pytest.raises(InputError, match="Did you mean 'buy'"):
        event_recommender.recommend(1, excludeSeen=["buys"])
