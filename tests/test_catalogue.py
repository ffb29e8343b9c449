"""Item cold start from a catalogue, and validation of the catalogue."""

import local
import numpy as np
import pandas as pd
import pytest

from spark_cf import InputError
from spark_cf.engine.columns import concat_rows
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS
from spark_cf.ranking.inference_items import add_catalogue_items
from spark_cf.training.fit import refit_model

# There are 40 series of 6 items, in 4 departments. User u buys from three series of department
# u % 4. The last item of each series is new: it has no events.
ITEM_IDS = np.arange(240)
ITEM_SERIES = ITEM_IDS // 6
ITEM_DEPARTMENTS = ITEM_IDS // 60
NEW_ITEMS = ITEM_IDS[5::6].tolist()
RNG = np.random.default_rng(0)
USER_SERIES = [user % 4 * 10 + RNG.choice(10, 3, replace=False) for user in range(300)]
EVENTS = pd.DataFrame(
    [
        (user, 6 * series + offset)
        for user, series_ids in enumerate(USER_SERIES)
        for series in series_ids
        for offset in RNG.permutation(5)[:3]
    ],
    columns=["user", "item"],
).assign(timestamp=lambda events: RNG.permutation(len(events)) + 10.0**9)
DEPARTMENT_ATTRIBUTES = {
    "category": [f"department {department}" for department in ITEM_DEPARTMENTS],
    "labels": [["all", f"d{department}"] for department in ITEM_DEPARTMENTS],
    "number": 10.0**ITEM_DEPARTMENTS * RNG.uniform(1, 2, 240),
    "date": pd.to_datetime(400 * ITEM_DEPARTMENTS + ITEM_IDS % 6, unit="D"),
    "vector": list(np.eye(4)[ITEM_DEPARTMENTS] + 0.1 * RNG.normal(size=(240, 4))),
}
TITLES = [f"s{series}x mug, no {item}" for item, series in enumerate(ITEM_SERIES)]
TITLE_CATALOGUE = pd.DataFrame({"item": ITEM_IDS, "title": TITLES})


@pytest.fixture(scope="module")
def base_model():
    return local.fit_model(EVENTS, rank=8, maxIter=6, numPartitions=2)


def collect_item_factors(model):
    items = concat_rows(model.tables.items.partitions.collect())
    return pd.DataFrame(items[IMPLICIT_FACTORS], index=items["id"].to_pylist())


@pytest.mark.parametrize("attribute", DEPARTMENT_ATTRIBUTES)
def test_new_items_are_recommended_in_their_department_for_each_attribute_type(
    base_model, attribute
):
    catalogue = pd.DataFrame({"item": ITEM_IDS, attribute: DEPARTMENT_ATTRIBUTES[attribute]})
    model = local.attach_catalogue(base_model, catalogue)
    recommendations = local.recommend_items(model, n=3, allowItems=NEW_ITEMS)
    is_user_department = [
        ITEM_DEPARTMENTS[items] == user % 4 for user, items in recommendations.items()
    ]
    assert np.mean(is_user_department) > 0.9
    similar_items = local.recommend_with_scores(model, "similar items", 1, NEW_ITEMS)
    nearest_items = [similar_items[item][0][0] for item in NEW_ITEMS]
    assert np.mean(ITEM_DEPARTMENTS[nearest_items] == ITEM_DEPARTMENTS[NEW_ITEMS]) > 0.9


def test_content_neighbours_recommend_series_after_update_refit_and_save(base_model, tmp_path):
    attached = local.attach_catalogue(base_model, TITLE_CATALOGUE)
    updated = local.update_model(attached, [(0, 5), (400, 1)])
    refitted = refit_model(updated, updated.settings, updated.get_event_log())
    for model in (attached, updated, refitted):
        recommendations = local.recommend_items(model, range(1, 300), 3, allowItems=NEW_ITEMS)
        is_user_series = [
            np.isin(ITEM_SERIES[items], USER_SERIES[user])
            for user, items in recommendations.items()
        ]
        assert np.mean(is_user_series) > 0.9

    user = 7
    recommender = local.open_recommender(updated, tmp_path)
    expected = local.recommend_with_scores(updated, n=3, allowItems=NEW_ITEMS)[user]
    assert recommender.recommend(user, 3, allowItems=NEW_ITEMS) == expected
    series = USER_SERIES[user][0]
    explanation = recommender.explain(user, NEW_ITEMS[series])
    assert explanation["parts"]["together"] > 0
    assert ITEM_SERIES[explanation["because"][0][0]] == series


def test_only_items_with_few_users_are_shrunk_towards_predicted_factors(base_model):
    # The only user of item 5 is from another department. Item 0 is in the same series.
    model = local.update_model(base_model, [(1, 5)])
    learnt = collect_item_factors(model)
    shrunk = collect_item_factors(
        add_catalogue_items(local.attach_catalogue(model, TITLE_CATALOGUE))
    )
    assert shrunk.loc[5] @ shrunk.loc[0] > learnt.loc[5] @ learnt.loc[0]
    user_counts = EVENTS["item"].value_counts()
    popular_items = user_counts.index[user_counts >= 10]
    assert shrunk.loc[popular_items].equals(learnt.loc[popular_items])


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"item": [1, 1], "size": ["S", "M"]}, "several rows for item 1"),
        ({"item": [1, None], "size": "S"}, "null id"),
        ({"item": [1, 2], "embedding": [[1.0], [1.0, 2.0]]}, "one length"),
        ({"item": [1], "embedding": [[np.inf]]}, "infinity"),
        ({"item": [1], "details": [{"size": 1}]}, "column 'details' has type"),
        ({"item": [999]}, "Check the ids"),
        ({"sku": [1]}, "no column 'item'"),
    ],
)
def test_attach_catalogue_rejects_invalid_catalogue(base_model, columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        local.attach_catalogue(base_model, pd.DataFrame(columns))
