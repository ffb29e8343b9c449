"""The behaviour that every estimator and its model must have on Spark, in any placement.

A partitioned fit takes dozens of Spark stages, so only GALS runs these tests in that placement.
test_placements.py shows that each algorithm fits the same model in every placement, and
test_accuracy.py has the parts of the contract that need no Spark.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest
from chispa import assert_approx_df_equality, assert_df_equality
from dataframe_views import select_predictions, select_ranked_ids
from pyspark.sql import functions as F
from samples import (
    ESTIMATOR_CASES,
    TIMED_SCHEMA,
    collect_lists,
    collect_predictions,
    collect_ratings,
)

from spark_cf import InputError, evaluate, load_model
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.experiments.comparison import fit_algorithm

TINY_RATINGS = [(1, 1, 5.0), (1, 2, 4.0), (2, 1, 3.0), (2, 2, 1.0), (2, 3, 4.0), (3, 3, 2.0)]


class Case(NamedTuple):
    estimator_name: str
    placement: str = "auto"

    def create_estimator(self, **overrides):
        estimator_class, settings = ESTIMATOR_CASES[self.estimator_name]
        if self.placement != "auto":
            settings = settings | {"placement": self.placement, "maxIter": 1, "numPartitions": 2}
        return estimator_class(**settings | overrides)


DRIVER_CASES = [Case(name) for name in ESTIMATOR_CASES]
ALL_CASES = [*DRIVER_CASES, Case("gals", "partitioned")]


def parametrize_cases(cases, quick_cases):
    """Parametrize the `case` argument, marking the cases outside `quick_cases` as slow."""
    params = [
        pytest.param(case, id="-".join(case), marks=[] if case in quick_cases else pytest.mark.slow)
        for case in cases
    ]
    return pytest.mark.parametrize("case", params)


for_driver_cases = parametrize_cases(DRIVER_CASES, DRIVER_CASES)
for_each_algorithm = parametrize_cases(ALL_CASES, DRIVER_CASES)
# For code that the algorithms share, `make test` runs one explicit and one implicit model.
for_shared_code = parametrize_cases(ALL_CASES, [Case("eifcf"), Case("gals")])


@pytest.fixture(scope="module")
def train(split):
    return split[0]


@pytest.fixture(scope="module")
def holdout(split):
    return split[1]


@pytest.fixture(scope="module")
def fit_cached():
    return cache(lambda case, ratings: case.create_estimator().fit(ratings))


@pytest.fixture(scope="module")
def tiny_ratings(frame):
    return frame(TINY_RATINGS)


@pytest.fixture
def model(case, fit_cached, train):
    return fit_cached(case, train)


@pytest.fixture
def tiny_model(case, fit_cached, tiny_ratings):
    return fit_cached(case, tiny_ratings)


@pytest.fixture(scope="module")
def baseline_metrics(train, holdout):
    return {
        name: evaluate(fit_algorithm(algorithm, train, {}), holdout)
        for name, algorithm in BASELINES.items()
    }


@for_driver_cases
def test_fit_beats_baselines_on_planted_ratings(model, holdout, baseline_metrics):
    metrics = evaluate(model, holdout)
    assert metrics["ndcg"] > 1.25 * baseline_metrics["popularity"]["ndcg"]
    assert metrics.get("rmse", 0) < 0.8 * baseline_metrics["biases"]["rmse"]


@for_each_algorithm
def test_transform_handles_cold_pairs_according_to_cold_start_strategy(case, frame):
    model = case.create_estimator().fit(frame([(1, 1, 5.0), (2, 1, 3.0)]))
    pairs = frame([(3, 1, 4.0), (1, 9, 4.0), (8, 9, 4.0), (1, 1, 5.0)])
    assert np.isfinite(collect_predictions(model, pairs)).all()
    assert evaluate(model, pairs, protocol="test")["coldPairs"] == 3
    assert np.isnan(collect_predictions(model.setColdStartStrategy("nan"), pairs)).sum() == 3
    assert model.setColdStartStrategy("drop").transform(pairs).count() == 1


@for_shared_code
@pytest.mark.parametrize(
    ("id_type", "first_id", "second_id"),
    [("long", 1, 2**32 + 1), ("string", "007", "7"), ("int", -1, 1)],
)
def test_recommendations_keep_similar_ids_distinct_and_preserve_their_type(
    case, frame, id_type, first_id, second_id
):
    rows = [(first_id, first_id, 5.0), (second_id, second_id, 1.0)]
    ratings = frame(rows, f"user {id_type}, item {id_type}, rating double")
    recommendations = case.create_estimator().fit(ratings).recommendForAllUsers(2)
    expected = frame(
        [(first_id, [second_id]), (second_id, [first_id])], f"user {id_type}, item array<{id_type}>"
    )
    assert_df_equality(select_ranked_ids(recommendations), expected, ignore_nullable=True)


@for_shared_code
def test_transform_converts_string_ids_only_if_lossless(tiny_model, frame):
    string_schema = "user string, item string"
    assert_df_equality(
        tiny_model.transform(frame([("1", "3")], string_schema)).select("prediction"),
        tiny_model.transform(frame([(1, 3, 0.0)])).select("prediction"),
    )
    with pytest.raises(Exception, match="Column 'user' holds '01'"):
        collect_predictions(tiny_model, frame([("01", "3")], string_schema))


@for_shared_code
def test_transform_and_recommend_raise_for_null_id(tiny_model, frame):
    null_user = frame([(None, 1, 3.0)])
    with pytest.raises(Exception, match="Column 'user' holds a null id"):
        collect_predictions(tiny_model, null_user)
    with pytest.raises(InputError, match="Column 'user' holds a null id"):
        tiny_model.recommendForUserSubset(null_user, 1)


@for_shared_code
def test_fit_keeps_latest_rating_of_a_pair_in_either_row_order(case, frame):
    rows = [(1, 1, 2.0, 1), (1, 1, 5.0, 2)]
    for ordered_rows in (rows, rows[::-1]):
        model = case.create_estimator().fit(frame(ordered_rows, TIMED_SCHEMA))
        assert collect_ratings(model) == {(1, 1): 5.0}
        assert model.summary.duplicates == 1


@for_shared_code
def test_fit_raises_input_error_for_empty_dataset(case, frame):
    with pytest.raises(InputError, match="no rows"):
        case.create_estimator().fit(frame([]))


@for_shared_code
def test_fit_raises_for_invalid_rows_unless_handle_invalid_is_skip(case, frame):
    ratings = frame([*TINY_RATINGS, (None, 1, 3.0), (1, 3, math.nan), (3, 1, math.inf)])
    with pytest.raises(InputError, match=r"1 row has a null id.*user=None.*2 rows have a NaN"):
        case.create_estimator().fit(ratings)
    summary = case.create_estimator(handleInvalid="skip").fit(ratings).summary
    assert summary.numRatings == len(TINY_RATINGS)
    assert summary.droppedRows == 3


@for_each_algorithm
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([(user, item, 3.0) for user in range(30) for item in range(25)], {}),
        ([(1, 1, 0.0)], {}),
        ([(index, index, 1.0) for index in range(10)], {"rank": 15}),
        ([(index, index, float(index)) for index in range(10)], {"rank": 15, "regParam": 0}),
    ],
    ids=["constant ratings", "one rating", "identity matrix", "no regularization"],
)
def test_fit_returns_finite_factors_for_degenerate_data(case, frame, rows, settings):
    ratings = frame(rows)
    if "regParam" in settings and case.estimator_name == "gibbs":
        with pytest.raises(InputError, match="regParam"):
            case.create_estimator(**settings).fit(ratings)
        return
    model = case.create_estimator(**settings).fit(ratings)
    factor_rows = model.userFactors.union(model.itemFactors).collect()
    assert np.isfinite([row.features for row in factor_rows]).all()
    assert np.isfinite(collect_predictions(model, ratings)).all()


@for_each_algorithm
@pytest.mark.parametrize(("scale", "shift"), [(20, 0), (1, -10)])
def test_predictions_follow_affine_transform_of_ratings(case, model, train, holdout, scale, shift):
    rescaled_ratings = train.withColumn("rating", F.col("rating") * scale + shift)
    actual = select_predictions(case.create_estimator().fit(rescaled_ratings), holdout)
    if model.predictsRatings:
        original_scale = (F.col("prediction") - shift) / scale
        actual = actual.withColumn("prediction", original_scale.cast("float"))
    expected = select_predictions(model, holdout)
    assert_approx_df_equality(actual, expected, precision=0.01, ignore_nullable=True)


@for_shared_code
def test_fit_is_consistent_for_nondeterministic_dataframe(case, train):
    random_filter = F.udf(lambda: bool(np.random.default_rng().random() < 0.5), "boolean")
    ratings = train.repartition(3).sample(0.9).where(random_filter.asNondeterministic()())
    model = case.create_estimator().fit(ratings)
    assert model.ratings.select("user", "item").distinct().count() == model.summary.numRatings
    assert_df_equality(
        model.ratings.select(F.col("user").alias("id")).distinct(),
        model.userFactors.select("id"),
        ignore_row_order=True,
    )


@for_each_algorithm
def test_fit_is_independent_of_row_order_and_partitioning(case, model, train, holdout):
    shuffled_model = case.create_estimator().fit(train.orderBy(F.rand(1)).repartition(5))
    assert_approx_df_equality(
        select_predictions(shuffled_model, holdout),
        select_predictions(model, holdout),
        precision=1e-6,
    )


@for_each_algorithm
def test_recommendations_exclude_seen_items_by_default(tiny_model):
    lists = collect_lists(tiny_model.recommendForAllUsers(1))
    assert lists[1] == [3]
    assert lists[2] == []
    assert len(lists[3]) == 1
    assert len(collect_lists(tiny_model.recommendForAllUsers(5, excludeSeen=False))[2]) == 3
    assert collect_lists(tiny_model.recommendForAllItems(5)) == {1: [3], 2: [3], 3: [1]}


@for_shared_code
def test_allow_and_block_filters_keep_exactly_the_eligible_items(case, frame):
    model = case.create_estimator().fit(frame([(1, item, 3.0) for item in range(5)]))
    recommend = partial(model.recommendForAllUsers, excludeSeen=False)
    all_items = collect_lists(recommend(5))[1]
    assert collect_lists(recommend(2, blockItems=all_items[:1]))[1] == all_items[1:3]
    allowed_items = collect_lists(recommend(5, allowItems=[4, 2, 99]))[1]
    assert allowed_items == [item for item in all_items if item in (2, 4)]
    assert collect_lists(model.recommendForAllUsers(5, allowItems=[])) == {1: []}


@for_shared_code
def test_subset_recommendations_equal_those_for_all_ids(model):
    assert_df_equality(
        select_ranked_ids(model.recommendForUserSubset([3, 3], 4)),
        select_ranked_ids(model.recommendForAllUsers(4)).where("user = 3"),
    )
    assert_df_equality(
        select_ranked_ids(model.recommendForItemSubset([5], 3)),
        select_ranked_ids(model.recommendForAllItems(3)).where("item = 5"),
    )


@for_each_algorithm
def test_unknown_user_gets_most_popular_items_unless_strategy_is_drop(model, train):
    unknown_user = 10**12
    lists = collect_lists(model.recommendForUserSubset([3, unknown_user], 4))
    item_counts = train.groupBy("item").count().toPandas().set_index("item")["count"]
    assert lists.keys() == {3, unknown_user}
    assert item_counts[lists[unknown_user]].tolist() == item_counts.nlargest(4).tolist()
    dropping_model = model.copy().setColdStartStrategy("drop")
    assert collect_lists(dropping_model.recommendForUserSubset([-5], 4)) == {}


@for_each_algorithm
def test_similar_items_exclude_query_and_are_sorted_by_descending_cosine(model):
    rows = model.similarItems(3).collect()
    assert len(rows) == model.summary.numItems
    for item, neighbours in rows:
        cosines = [neighbour.rating for neighbour in neighbours]
        assert item not in [neighbour.item for neighbour in neighbours]
        assert len(cosines) == 3
        assert cosines == sorted(cosines, reverse=True)
        assert cosines[0] <= 1.0001


@for_each_algorithm
def test_null_rating_counts_as_seen_and_zero_counts_as_rating(case, frame):
    ratings = frame([(1, 1, 0.0), (1, 2, None), (2, 3, 4.0), (3, 4, None)])
    model = case.create_estimator().fit(ratings)
    assert sorted(collect_lists(model.recommendForAllUsers(5))[1]) == [3, 4]
    assert model.summary.get("mean", 2.0) == 2.0


@for_each_algorithm
def test_loaded_model_has_same_predictions_lists_and_summary(model, holdout, tmp_path):
    store_path = tmp_path / "a [store]"
    model.save(store_path)
    loaded_model = load_model(store_path)
    assert_approx_df_equality(
        select_predictions(loaded_model, holdout), select_predictions(model, holdout), 1e-5
    )
    assert_df_equality(
        select_ranked_ids(loaded_model.recommendForAllUsers(3)),
        select_ranked_ids(model.recommendForAllUsers(3)),
    )
    assert loaded_model.summary == model.summary


@for_shared_code
def test_to_recommender_serves_the_batch_lists_with_current_settings(model):
    varied_model = model.copy().setVariety(0.5)
    recommender = varied_model.toRecommender()
    expected = collect_lists(varied_model.recommendForUserSubset([3, 4, 5, -1], 5))
    actual = {user: [item for item, _ in recommender.recommend(user, 5)] for user in expected}
    assert actual == expected


@for_each_algorithm
def test_update_makes_new_users_and_items_available_immediately(model, frame):
    ratings = collect_ratings(model)
    # User 1000 is a copy of user 3.
    copied_rows = [(1000, item, rating) for (user, item), rating in ratings.items() if user == 3]
    batch = frame([*copied_rows, (4, 500, 4.0), (1001, 501, 2.0), (5, 500, None)])
    updated_model = model.update(batch)
    counts = updated_model.summary.lastUpdate
    assert [counts[f"region{region}"] for region in "ABCD"] == [len(copied_rows), 2, 1, 0]
    assert collect_ratings(model) == ratings

    lists = collect_lists(updated_model.recommendForUserSubset([3, 1000, 1001], 10))
    assert len(lists[1001]) == 10
    assert not {item for _, item, _ in copied_rows} & set(lists[1000])
    assert len(set(lists[3]) & set(lists[1000])) >= 5
    assert np.isfinite(collect_predictions(updated_model.setColdStartStrategy("nan"), batch)).all()


@for_shared_code
def test_update_with_empty_batch_keeps_ratings(model, frame):
    assert_df_equality(model.update(frame([])).ratings, model.ratings, ignore_row_order=True)


@for_each_algorithm
def test_update_with_one_rating_is_idempotent_and_preserves_other_predictions(case, model, frame):
    user = 7
    user_ratings = model.ratings.where(F.col("user") == user).select("user", "item", "rating")
    rated_pairs = frame(user_ratings.collect())
    (new_item,) = collect_lists(model.recommendForUserSubset([user], 1))[user]
    batch = frame([(user, new_item, 3.0)])
    updated_model = model.update(batch)
    replayed_model = updated_model.update(batch)
    assert len(collect_ratings(replayed_model)) == model.summary.numRatings + 1
    assert_df_equality(
        select_predictions(replayed_model, rated_pairs),
        select_predictions(updated_model, rated_pairs),
    )
    if case.placement == "auto":  # The partitioned case stops after one iteration.
        original_predictions = collect_predictions(model, rated_pairs)
        updated_predictions = collect_predictions(updated_model, rated_pairs)
        assert np.corrcoef(original_predictions, updated_predictions)[0, 1] > 0.9
