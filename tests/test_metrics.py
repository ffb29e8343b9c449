"""The metrics module, `evaluate` and `TopNEvaluator`."""

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RankingEvaluator, RegressionEvaluator
from pyspark.ml.recommendation import ALS
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, TrainValidationSplit
from samples import collect_lists, generate_planted_ratings
from sklearn.metrics import ndcg_score

from spark_cf import EIFCF, GALS, InputError, TopNEvaluator, evaluate
from spark_cf.evaluation.adapters import adapt_model
from spark_cf.evaluation.measurement import EvaluationOptions, evaluate_adapter
from spark_cf.ranking.metrics import compute_ndcg, compute_rmse, sum_squared_errors_by_user

RANKED_LISTS = pd.DataFrame({"user": [1, 1, 1, 2], "item": list("CABA"), "rank": [3, 1, 2, 1]})
STRUCT_LISTS = [[{"item": item, "rating": 1.0} for item in items] for items in ("ABC", "A")]
TEST_PAIRS = pd.DataFrame({"user": [1, 3], "item": ["C", "A"]})
COLD_USER_ROW = (999, 1, 9.0)
MLLIB_METRIC_NAMES = {
    "precision": "precisionAtK",
    "recall": "recallAtK",
    "ndcg": "ndcgAtK",
    "map": "meanAveragePrecisionAtK",
}

item_lists = st.lists(st.integers(0, 9).map(float), unique=True, min_size=1)


@pytest.fixture(scope="module")
def train(split):
    return split[0]


@pytest.fixture(scope="module")
def holdout(split):
    return split[1]


@pytest.fixture(scope="module")
def holdout_with_cold_user(holdout, frame):
    return holdout.union(frame([COLD_USER_ROW]))


@pytest.fixture(scope="module")
def model(train):
    return EIFCF().fit(train)


def select_metrics(metrics, names):
    return {name: metrics[name] for name in names}


def create_rank_search(search_class, wraps_in_pipeline=False, **options):
    """Return a search that chooses between GALS of rank 1 and of rank 4 by NDCG@5."""
    gals = GALS(maxIter=4, popularityWeight=0)
    return search_class(
        estimator=Pipeline(stages=[gals]) if wraps_in_pipeline else gals,
        estimatorParamMaps=[{gals.rank: 1}, {gals.rank: 4}],
        evaluator=TopNEvaluator(k=5),
        seed=0,
        **options,
    )


@pytest.mark.parametrize("k", [1, 5, 20])
def test_compute_ndcg_matches_scikit_learn(k):
    is_relevant = np.random.default_rng(0).random((30, 12)) < 0.3
    is_relevant[:, -1] = True
    descending_scores = [-np.arange(12)]
    expected = [ndcg_score([row], descending_scores, k=k) for row in is_relevant]
    assert compute_ndcg(is_relevant[:, :k], is_relevant.sum(1), k) == pytest.approx(expected)


def test_per_user_rmse_skips_nan_errors():
    errors = np.array([1, -7, np.nan, 2])
    sums, counts = sum_squared_errors_by_user(np.array([0, 0, 1, 1]), errors, user_count=2)
    assert compute_rmse(sums, counts).tolist() == [5, 2]


@pytest.mark.parametrize(
    "lists",
    [
        pytest.param(RANKED_LISTS, id="ranks"),
        pytest.param(
            RANKED_LISTS.assign(score=1 - RANKED_LISTS["rank"] * 1e-12).drop(columns="rank"),
            id="scores that tie in float32",
        ),
        pytest.param(
            pd.concat([RANKED_LISTS.assign(rank=9), RANKED_LISTS]).astype(str),
            id="strings with duplicates",
        ),
        pytest.param(
            pa.table({"user": [1, 2], "recommendations": STRUCT_LISTS}), id="arrays of structs"
        ),
        pytest.param(
            pd.DataFrame({"visitor": [2, 1, 4, 5], "top": [["A"], list("ABC"), [], None]}),
            id="arrays of ids",
        ),
    ],
)
def test_evaluate_returns_known_metrics_for_every_list_schema(lists):
    assert evaluate(lists, TEST_PAIRS, 2)["recall"] == 0
    expected = {
        "ndcg": 0.25,
        "ndcgStdError": 0.25,
        "f1": 0.25,
        "coverage": 1,
        "topShare": 1 / 3,
        "users": 2,
        "unservedUsers": 1,
        "excludeSeen": False,
    }
    assert select_metrics(evaluate(lists, TEST_PAIRS, 3), expected) == pytest.approx(expected)


def test_evaluate_excludes_seen_items_from_lists_and_relevant_items_by_default():
    train = pd.DataFrame({"user": [1, 2, 2], "item": list("ABC")})
    test = pd.DataFrame({"user": [1, 1, 2, 3, 3], "item": list("ABBAZ")})
    expected = {
        "users": 2,
        "ndcg": 0.5,
        "ndcgKnown": 1,
        "ndcgStrangers": 0,
        "coldUsers": 1,
        "coldItemShare": 1 / 3,
        "coverageKnown": 1 / 3,
        "topShareKnown": 1,
    }
    metrics = evaluate(RANKED_LISTS, test, 1, train=train)
    assert select_metrics(metrics, expected) == pytest.approx(expected)

    metrics = evaluate(RANKED_LISTS, test, 2, metrics=["recall"], train=train, excludeSeen=False)
    assert metrics["users"] == 3
    assert metrics["recallKnown"] == 0.5


def test_evaluate_gives_lists_the_ndcg_of_their_model_with_event_weights():
    events = generate_planted_ratings()[["user", "item"]]
    events = events.assign(event=np.take(["view", "buy", "return"], events.index % 3))
    test = events[: len(events) // 5]
    train = events[len(test) :]
    weights = {"view": 1, "buy": 5, "return": -5}
    model = local.fit_model(train, rank=4, maxIter=3, eventCol="event", eventWeights=weights)
    lists = pd.DataFrame(local.recommend_items(model).items(), columns=["user", "items"])
    list_metrics = evaluate(lists, test, metrics="ndcg", train=train, eventWeights=weights)
    expected = evaluate_adapter(adapt_model(model), local.to_row_source(test), EvaluationOptions())
    assert list_metrics["ndcg"] == pytest.approx(expected.metrics["ndcg"])


@pytest.mark.parametrize(
    ("lists", "options", "expected_message"),
    [
        ("lists.csv", {}, "CFModel or an ALSModel"),
        (RANKED_LISTS[["user", "item"]], {}, "one of rank, score"),
        (RANKED_LISTS[:0], {}, "no rows"),
        (RANKED_LISTS.assign(rank=[1, None, 2, 3]), {}, "null or NaN"),
        (RANKED_LISTS.assign(rank="first"), {}, "needs numbers"),
        (RANKED_LISTS.assign(item=["A", None, "B", "C"]), {}, "null id"),
        (RANKED_LISTS, {"excludeSeen": True}, "`train`"),
        (RANKED_LISTS, {"excludeSeen": 30, "train": TEST_PAIRS}, "True or False"),
        (RANKED_LISTS, {"metrics": ["rmse"]}, "no ratings"),
        (RANKED_LISTS, {"protocol": "test"}, "scores pairs"),
    ],
)
def test_evaluate_raises_input_error_for_invalid_lists_or_options(lists, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        evaluate(lists, TEST_PAIRS, **options)


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(st.tuples(item_lists, item_lists), min_size=1, max_size=8), st.integers(1, 6))
def test_ranking_metrics_match_mllib_ranking_evaluator(frame, user_lists, k):
    rows = [(user, items, relevant) for user, (items, relevant) in enumerate(user_lists)]
    dataframe = frame(rows, "user long, items array<double>, relevant array<double>")
    test_pairs = [(user, item) for user, _, relevant in rows for item in relevant]
    test = pd.DataFrame(test_pairs, columns=["user", "item"])
    metrics = evaluate(dataframe.drop("relevant"), test, k)
    for name, mllib_name in MLLIB_METRIC_NAMES.items():
        evaluator = RankingEvaluator(
            predictionCol="items", labelCol="relevant", metricName=mllib_name, k=k
        )
        assert metrics[name] == pytest.approx(evaluator.evaluate(dataframe))


def test_evaluate_matches_model_predictions_and_lists(model, holdout_with_cold_user):
    test = holdout_with_cold_user
    metrics = evaluate(model, test, 5, relevant_from=4)
    predictions = model.transform(test)
    for name in ("rmse", "mae"):
        evaluator = RegressionEvaluator(labelCol="rating", metricName=name)
        assert metrics[name] == pytest.approx(evaluator.evaluate(predictions), rel=1e-5)

    relevant_items = test.where("rating >= 4").toPandas().groupby("user").item.agg(set)
    lists = collect_lists(model.recommendForUserSubset(relevant_items.index, 5))
    hit_counts = [len(items & set(lists[user])) for user, items in relevant_items.items()]
    assert metrics["precision"] == pytest.approx(np.mean(hit_counts) / 5)
    assert (metrics["coldUsers"], metrics["coldPairs"], metrics["unservedUsers"]) == (1, 1, 0)
    assert evaluate(model, test, 5, protocol="test")["ndcg"] > 0.9

    drop_metrics = evaluate(model.copy().setColdStartStrategy("drop"), test, 5, relevant_from=4)
    assert drop_metrics["unservedUsers"] == 1
    assert drop_metrics["users"] == metrics["users"]


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_evaluate_gives_lists_the_metrics_of_their_model(model, train, holdout, exclude_seen):
    test = holdout.union(train.limit(300))
    lists = model.recommendForAllUsers(10, excludeSeen=exclude_seen)
    list_metrics = evaluate(lists, test, train=train, excludeSeen=exclude_seen)
    model_metrics = evaluate(model, test, excludeSeen=exclude_seen)
    assert list_metrics == pytest.approx(select_metrics(model_metrics, list_metrics))


def test_recall_ignores_training_pairs_in_test_data(model, train, holdout):
    test = holdout.union(train.limit(300))
    assert evaluate(model, test)["recall"] == evaluate(model, holdout)["recall"]


def test_rmse_standard_error_matches_bootstrap_over_users(model, holdout):
    rows = model.transform(holdout).toPandas()
    squared_errors = (rows.rating - rows.prediction) ** 2
    user_totals = squared_errors.groupby(rows.user).agg(["sum", "size"]).values
    user_count = len(user_totals)
    resampled_users = np.random.default_rng(0).integers(user_count, size=(2000, user_count))
    error_sums, error_counts = user_totals[resampled_users].sum(1).T
    expected = np.sqrt(error_sums / error_counts).std()
    assert evaluate(model, holdout)["rmseStdError"] == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_evaluate_matches_als_model_predictions_and_lists(train, holdout_with_cold_user):
    train = train.toDF("u", "movie", "rating")
    test = holdout_with_cold_user.toDF("u", "movie", "rating")
    als = ALS(rank=3, maxIter=2, userCol="u", itemCol="movie", coldStartStrategy="drop", seed=0)
    als_model = als.setNumBlocks(1).fit(train)
    lists = als_model.recommendForAllUsers(80).toArrow()
    names = ("ndcg", "map", "users", "unservedUsers", "excludeSeen")
    for training_data in (None, train):
        metrics = evaluate(als_model, test, train=training_data)
        list_metrics = evaluate(lists, test, train=training_data)
        assert select_metrics(metrics, names) == pytest.approx(select_metrics(list_metrics, names))
    assert (metrics["unservedUsers"], metrics["coldPairs"], metrics["excludeSeen"]) == (1, 1, True)
    expected_rmse = RegressionEvaluator(labelCol="rating").evaluate(als_model.transform(test))
    assert metrics["rmseWarm"] == pytest.approx(metrics["rmse"])
    assert metrics["rmse"] == pytest.approx(expected_rmse, rel=1e-5)


def test_evaluate_raises_input_error_for_invalid_test_data_or_options(model, train, holdout, frame):
    for test, options, expected_message in (
        (frame([]), {}, "no rows"),
        (frame([(1, 1, float("nan"))]), {}, "NaN"),
        (frame([(None, 1, 3.0)]), {}, "null id"),
        (holdout.drop("rating"), {"metrics": ["rmse"]}, "no ratings"),
        (holdout, {"metrics": ["ndgc"]}, "Did you mean 'ndcg'"),
        (holdout, {"train": train}, "its own training data"),
    ):
        with pytest.raises(InputError, match=expected_message):
            evaluate(model, test, **options)


def test_evaluator_matches_evaluate_when_transform_drops_cold_rows(model, holdout_with_cold_user):
    model = model.copy().setColdStartStrategy("drop")
    evaluator = TopNEvaluator(metricName="recall", k=5, relevantFrom=4)
    expected = evaluate(model, holdout_with_cold_user, 5, relevant_from=4)["recall"]
    assert evaluator.evaluate(model.transform(holdout_with_cold_user)) == expected


def test_evaluator_raises_input_error_for_untransformed_data_or_rating_metric(holdout):
    with pytest.raises(InputError, match="last stage"):
        TopNEvaluator().evaluate(holdout)
    with pytest.raises(InputError, match="metricName"):
        TopNEvaluator(metricName="rmse")


def test_train_validation_split_selects_better_rank_after_save_and_load(train, tmp_path):
    path = str(tmp_path / "search")
    create_rank_search(TrainValidationSplit).save(path)
    search_model = TrainValidationSplit.load(path).fit(train)
    assert search_model.bestModel.rank == 4
    assert search_model.getEvaluator().getK() == 5


@pytest.mark.slow
def test_cross_validator_model_keeps_best_pipeline_and_evaluator_after_load(train, tmp_path):
    path = str(tmp_path / "search_model")
    search = create_rank_search(CrossValidator, wraps_in_pipeline=True, numFolds=2, parallelism=2)
    search.fit(train).save(path)
    search_model = CrossValidatorModel.load(path)
    assert search_model.avgMetrics[1] > 1.3 * search_model.avgMetrics[0]
    assert search_model.bestModel.stages[0].rank == 4
    assert search_model.getEvaluator().getK() == 5
