"""The queries whose answers are recorded beside the format 2 stores, in expected.json."""

import local
import pytest

from spark_cf import Recommender
from spark_cf.store import persistence

USER_IDS = ["u0", "u1", "u2", "u3", "u41", "unknown"]  # u3 was deleted; u41 came in an update
ITEM_IDS = ["i0", "i5", "i24", "i26", "unknown"]  # i24 came in an update; i26 has no events
BASKET = ["i2", "i7"]
LIST_LENGTH = 4
TOLERANCE = 1e-4  # float32 sums differ between instruction sets


def query_recommender(path):
    recommender = Recommender.open(path)
    pairs = [(user, item) for user in USER_IDS for item in ITEM_IDS]
    filters = {"maxPer": {"brand": 1}, "blockItems": ["i1"], "excludeSeen": False}
    return {
        "lists": [recommender.recommend(user, LIST_LENGTH) for user in USER_IDS],
        "filtered": [recommender.recommend(user, LIST_LENGTH, **filters) for user in USER_IDS],
        "baskets": [recommender.recommend(user, LIST_LENGTH, items=BASKET) for user in USER_IDS],
        "related": [recommender.related(item, LIST_LENGTH) for item in ITEM_IDS],
        "similar": [recommender.similar(item, LIST_LENGTH) for item in ITEM_IDS],
        "predictions": [recommender.predict(*pair) for pair in pairs],
        "explanations": [recommender.explain(*pair) for pair in pairs[::2]],
    }


def query_batch(path):
    model, _ = persistence.load_version(local.open_store(path))
    return {
        "lists": local.recommend_with_scores(model, "users", LIST_LENGTH),
        "related": local.recommend_with_scores(
            model, "related", LIST_LENGTH, ITEM_IDS, excludeSeen=True
        ),
        "interactions": len(local.get_interactions(model)),
    }


def query_cf_model(model):
    pairs = [(user, item) for user in USER_IDS for item in ITEM_IDS]
    frame = model.ratings.sparkSession.createDataFrame(pairs, "user string, item string")
    rows = model.explain(frame).join(model.transform(frame), ["user", "item"])
    return [row.asDict(recursive=True) for row in rows.orderBy("user", "item").collect()][::2]


def approximate(expected):
    """Return `expected` with each float replaced by one that compares within TOLERANCE."""
    if isinstance(expected, dict):
        return {key: approximate(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [approximate(value) for value in expected]
    return pytest.approx(expected, abs=TOLERANCE) if isinstance(expected, float) else expected
