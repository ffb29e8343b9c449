"""Lists for baskets, related items and similar rows: a batch job's equal a Recommender's."""

from dataclasses import replace

import local
import numpy as np
import pandas as pd
import pytest
from local import recommend_with_scores
from samples import generate_catalogue, generate_planted_ratings

from spark_cf import InputError
from spark_cf.engine.columns import concat_rows

RATINGS = generate_planted_ratings().assign(timestamp=lambda rows: 10**9 + 3_600 * rows.index)
REPEATED_RATINGS = pd.concat(
    [RATINGS, RATINGS[::3].assign(timestamp=lambda rows: rows.timestamp + 10**6)]
)
MODEL_CASES = {
    "blend": ("eifcf", RATINGS, {"numPartitions": 3}),
    "no timestamps": ("gals", RATINGS[["user", "item"]], {"missingScheme": "activity"}),
    "repeats": ("gals", REPEATED_RATINGS.assign(weight=2.0), {"halfLifeDays": 90}),
    "exposure": ("gals", RATINGS, {"ranking": "exposure"}),
    "rating": ("incpp", RATINGS, {"ranking": "rating"}),
}
# Item 85 is only in the catalogue, and item 500 is unknown.
BASKETS = {"a": [3, 4, 5], "b": [5, 4, 3], "c": [7, 9, 7, 500], "d": [85], "e": [500]}


def create_basket_frame(baskets):
    """Return one row for each item of `baskets`, newest first."""
    rows = [
        (basket, item, timestamp)
        for basket, items in baskets.items()
        for timestamp, item in enumerate(items)
    ]
    return pd.DataFrame(rows, columns=["basket", "item", "timestamp"])[::-1]


BASKET_FRAME = create_basket_frame(BASKETS)


def assert_scores_close(actual, expected):
    assert len(actual) == len(expected) > 0
    assert dict(actual) == pytest.approx(dict(expected), abs=2e-3)


@pytest.fixture(scope="module", params=MODEL_CASES)
def model(request):
    algorithm, events, settings = MODEL_CASES[request.param]
    model = local.fit_model(events, algorithm, rank=8, maxIter=6, **settings)
    return local.attach_catalogue(model, generate_catalogue()[1:])  # one known item has no row


@pytest.fixture(scope="module")
def recommender(model, tmp_path_factory):
    return local.open_recommender(model, tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize("filters", [{}, {"excludeSeen": False}, {"maxPer": {"genre": 2}}])
def test_basket_lists_match_recommender(model, recommender, filters):
    lists = recommend_with_scores(model, "baskets", 6, BASKET_FRAME, **filters)
    assert lists.keys() == BASKETS.keys()
    for basket, items in BASKETS.items():
        assert_scores_close(lists[basket], recommender.recommend(n=6, items=items, **filters))
    assert_scores_close(lists["e"], recommender.recommend(n=6, **filters))


def test_basket_scores_depend_on_its_items(recommender):
    first_scores = dict(recommender.recommend(n=200, items=[3]))
    second_scores = dict(recommender.recommend(n=200, items=[40]))
    common_items = first_scores.keys() & second_scores.keys()
    assert np.std([first_scores[item] - second_scores[item] for item in common_items]) > 0.01


def test_allowed_pairs_apply_per_basket(model):
    baskets = BASKET_FRAME.drop(columns="timestamp")
    allowed_pairs = pd.DataFrame({"basket": ["a", "a", "b"], "item": [3, 20, 21]})
    lists = recommend_with_scores(model, "baskets", 5, baskets, allowItems=allowed_pairs)
    items_by_basket = {basket: list(dict(entries)) for basket, entries in lists.items() if entries}
    assert items_by_basket == {"a": [20], "b": [21]}


def test_item_order_is_ignored_in_baskets_without_timestamps(model):
    lists = recommend_with_scores(model, "baskets", 5, BASKET_FRAME.drop(columns="timestamp"))
    assert_scores_close(lists["a"], lists["b"])


def test_cold_start_strategy_drop_omits_baskets_without_known_items(model):
    model = replace(model, settings=model.settings.with_values(coldStartStrategy="drop"))
    assert recommend_with_scores(model, "baskets", 5, BASKET_FRAME[:0]) == {}
    assert recommend_with_scores(model, "baskets", 5, BASKET_FRAME).keys() == set("abcd")


def test_null_or_missing_basket_column_raises_input_error(model):
    with pytest.raises(InputError, match="null id in column 'basket'"):
        recommend_with_scores(model, "baskets", 5, create_basket_frame({None: [1], "a": [2]}))
    with pytest.raises(InputError, match="no column 'basket'"):
        recommend_with_scores(model, "baskets", 5, RATINGS)


def test_related_lists_match_single_item_baskets(model, recommender):
    lists = recommend_with_scores(model, "related", 5, blockItems=[1, 2])
    assert lists.keys() == set(range(90))
    for item in (0, 1, 40, 85):
        assert item not in dict(lists[item])
        assert_scores_close(lists[item], recommender.related(item, 5, blockItems=[1, 2]))
    subset_lists = recommend_with_scores(model, "related", 5, [40, 500], blockItems=[1, 2])
    assert subset_lists[40] == lists[40]
    assert_scores_close(subset_lists[500], recommender.recommend(n=5, blockItems=[1, 2]))


def test_similar_items_with_subset_and_max_per_match_recommender(model, recommender):
    lists = recommend_with_scores(model, "similar items", 5, [3, 85, 500], maxPer={"genre": 1})
    assert lists == {item: recommender.similar(item, 5, maxPer={"genre": 1}) for item in (3, 85)}


def test_similar_users_are_nearest_by_cosine(model, recommender):
    users = concat_rows(model.tables.users.partitions.collect())
    vectors = users["exposure" if model.parameters.implicit_factors else "factors"].astype(float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    user_ids = users["id"].to_pylist()
    cosines = pd.DataFrame(vectors @ vectors.T, index=user_ids, columns=user_ids)
    lists = recommend_with_scores(model, "similar users", 4)
    for user in (0, 77):
        assert_scores_close(lists[user], cosines[user].drop(user).nlargest(4).to_dict().items())
        assert recommender.similarUsers(user, 4) == lists[user]
    assert recommend_with_scores(model, "similar users", 4, [77, 999]) == {77: lists[77]}
    assert recommender.similarUsers(999) == []
