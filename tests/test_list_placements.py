"""Every list method of `CFModel` gives the local backend's results, in any placement."""

from dataclasses import replace
from datetime import timedelta

import local
import numpy as np
import pandas as pd
import pytest
from samples import generate_catalogue, generate_planted_ratings

from spark_cf import load_model
from spark_cf.engine.columns import concat_rows

EVENTS = generate_planted_ratings(80, 300, 0.1).assign(
    timestamp=lambda rows: 10**9 + 3_600 * rows.index,
    event=lambda rows: np.where(rows.index % 3, "view", "buy"),
)
SETTINGS = {"rank": 8, "maxIter": 6, "eventCol": "event", "eventWeights": {"view": 1, "buy": 4}}
PAIRS = generate_planted_ratings(70, 310, 0.08, seed=1)[["user", "item"]]
BASKETS = pd.DataFrame({"basket": ["a", "a", "b", "c"], "item": [1, 2, 305, 999]})
CATEGORY_LIMITS = {"genre": 1, "brand": 2}
CATALOGUE_ONLY_ITEM = 305
LIST_LENGTH = 4
# The method's name, its request type, its queries and its filters.
METHOD_CALLS = [
    ("recommendForAllUsers", "users", None, {"blockItems": PAIRS, "maxPer": CATEGORY_LIMITS}),
    ("recommendForUserSubset", "users", [1, 2, 75, 999], {"allowItems": PAIRS}),
    ("recommendForAllUsers", "users", None, {"excludeSeen": timedelta(9), "allowItems": [1, 305]}),
    ("recommendForBaskets", "baskets", BASKETS, {}),
    ("recommendForAllItems", "items", None, {"blockItems": PAIRS}),
    ("relatedItems", "related", None, {"blockItems": [3]}),
    ("similarItems", "similar items", None, {"maxPer": {"genre": 2}}),
    ("similarUsers", "similar users", None, {}),
]


def generate_predictive_catalogue(model):
    """Return a catalogue whose embeddings predict the factors, so new items get neighbours."""
    item_rows = concat_rows(model.tables.items.partitions.collect())
    factors = item_rows["exposure"]
    catalogue = generate_catalogue(300)
    embeddings = np.random.default_rng(0).normal(size=(len(catalogue), 8)) * factors.std() / 2
    embeddings[item_rows["id"].to_numpy()] += factors
    return catalogue.assign(vector=embeddings.tolist())


@pytest.mark.parametrize(
    ("placement", "ranking"),
    [
        ("driver", "blend"),
        pytest.param("broadcast", "blend", marks=pytest.mark.slow),
        pytest.param("partitioned", "blend", marks=pytest.mark.slow),
        pytest.param("partitioned", "combined", marks=pytest.mark.slow),
    ],
)
def test_list_methods_match_local_backend(spark, tmp_path, placement, ranking):
    local_model = local.fit_model(EVENTS, "eifcf", ranking=ranking, **SETTINGS)
    settings = local_model.settings.with_values(placement=placement, numPartitions=2)
    local.save_model(replace(local_model, settings=settings), tmp_path)
    catalogue = generate_predictive_catalogue(local_model)
    load_model(tmp_path, spark=spark).withItems(spark.createDataFrame(catalogue)).save(tmp_path)
    model = load_model(tmp_path, spark=spark)
    local_model = local.attach_catalogue(local_model, catalogue)
    has_content_neighbours = bool(local_model.parameters.catalogue_metadata.neighbour_count)
    assert has_content_neighbours == (ranking == "blend")
    assert model.state.plan.placement == placement

    for method_name, request_type, queries, filters in METHOD_CALLS:
        spark_filters = {
            name: spark.createDataFrame(value) if value is PAIRS else value
            for name, value in filters.items()
        }
        arguments = (LIST_LENGTH,) if queries is None else (queries, LIST_LENGTH)
        rows = getattr(model, method_name)(*arguments, **spark_filters).collect()
        actual = {query: dict(map(tuple, recommendations)) for query, recommendations in rows}
        expected = local.recommend_with_scores(
            local_model, request_type, LIST_LENGTH, queries, **filters
        )
        assert actual.keys() == expected.keys()
        for query, scored_ids in expected.items():
            assert actual[query] == pytest.approx(dict(scored_ids), abs=1e-3), (method_name, query)

    new_item_pair = pd.DataFrame({"user": [1], "item": [CATALOGUE_ONLY_ITEM]})
    model.setColdStartStrategy("drop")
    assert model.transform(spark.createDataFrame(new_item_pair)).count() == 1
    assert model.explain(new_item_pair).first().score is not None
