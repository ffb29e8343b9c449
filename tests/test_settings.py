"""Settings are validated, affect the result, and work through pyspark.ml."""

from functools import cache

import local
import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from local_factors import TRAIN_RATINGS
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import StringIndexer
from pyspark.ml.recommendation import ALS
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from samples import collect_predictions

from spark_cf import EIFCF, GALS, IncPlusPlus, InputError, load_model


@pytest.fixture(scope="module")
def train(split):
    return split[0]


@pytest.fixture(scope="module")
def eifcf_model(train):
    return EIFCF().fit(train)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"rnak": 3}, "Did you mean 'rank'"),
        ({"rank": 100_000}, "rank=100000.*512"),
        ({"regParam": float("nan")}, "regParam"),
        ({"solver": "cg"}, "'sgd' or 'gibbs'"),
        ({"implicitPrefs": True}, "Use GALS"),
        ({"ratingCol": "stars"}, "no column 'stars'"),
        ({"eventCol": "user"}, "set together"),
        ({"halfLifeDays": 3}, "needs a timestampCol"),
    ],
)
def test_invalid_setting_raises_error_that_names_cause(train, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        EIFCF(**settings).fit(train)


def test_recommend_rejects_list_length_over_limit(eifcf_model):
    with pytest.raises(InputError, match="from 1 to 10,000"):
        eifcf_model.recommendForAllUsers(10_001)


def test_fit_rejects_id_over_length_limit():
    with pytest.raises(InputError, match="over 1000 characters"):
        local.fit_model(pd.DataFrame({"user": ["x" * 1001], "item": ["a"]}))


def test_eifcf_without_ratings_raises_error_that_suggests_gals():
    with pytest.raises(InputError, match="use GALS"):
        local.fit_model(TRAIN_RATINGS.drop(columns="rating"), "eifcf")


def recommend_for_two_users(model):
    return local.recommend_with_scores(model, "users", 5, [1, 2])


@cache
def get_default_recommendations(algorithm):
    return recommend_for_two_users(local.fit_model(TRAIN_RATINGS, algorithm))


@pytest.mark.parametrize(
    ("algorithm", "name", "value"),
    [
        ("gals", "rank", 3),
        ("gals", "maxIter", 2),
        ("gals", "regParam", 0.5),
        ("gals", "seed", 1),
        ("gals", "missingWeight", 0.7),
        ("gals", "popularityWeight", 3),
        ("gals", "missingScheme", "activity"),
        ("gals", "missingScheme", "popularity"),
        ("gals", "solver", "cg"),
        ("eifcf", "stepSize", 0.005),
        ("eifcf", "implicitWeight", 0),
        ("eifcf", "maxIter", 3),
        ("eifcf", "rowPenalty", 30),
        ("eifcf", "regParam", 0.3),
        ("eifcf", "likingWeight", 9),
        ("eifcf", "exposureIter", 2),
        ("eifcf", "exposureRegParam", 0.2),
        ("eifcf", "ranking", "rating"),
        ("eifcf", "ranking", "exposure"),
        ("cluma", "numClusters", 2),
        ("cluma", "blockRank", 1),
        ("cluma", "start", "random"),
        ("cluma", "densityThreshold", 0.9),
        ("cluma", "exposureRank", 2),
        ("incpp", "solver", "sgd"),
    ],
)
def test_explicit_setting_changes_recommendations_and_is_not_overridden(algorithm, name, value):
    model = local.fit_model(TRAIN_RATINGS, algorithm, **{name: value})
    assert recommend_for_two_users(model) != get_default_recommendations(algorithm)
    assert model.summary["chosen"].get(name, value) == value


def test_fit_update_and_recommend_leave_session_configuration_unchanged(spark, split):
    train, test = split
    initial_configuration = spark.conf.getAll
    EIFCF().fit(train).update(test).recommendForAllUsers(1).count()
    assert spark.conf.getAll == initial_configuration


def test_eifcf_accepts_als_params_and_returns_als_schemas(train):
    ratings = train.selectExpr("int(user) userId", "int(item) movieId", "rating stars")
    als_params = {
        "userCol": "userId",
        "itemCol": "movieId",
        "ratingCol": "stars",
        "rank": 4,
        "maxIter": 2,
        "numUserBlocks": 2,
        "numItemBlocks": 2,
        "nonnegative": False,
    }

    def get_output_dtypes(model):
        return [
            model.transform(ratings).dtypes,
            model.userFactors.dtypes,
            model.recommendForAllUsers(1).dtypes,
            model.recommendForItemSubset(ratings.limit(1), 1).dtypes,
        ]

    model = EIFCF(**als_params).setRegParam(0.1).fit(ratings)
    als_model = ALS(**als_params).setRegParam(0.1).fit(ratings)
    assert model.rank == als_model.rank
    assert get_output_dtypes(model) == get_output_dtypes(als_model)


def test_factor_and_bias_views_reproduce_predictions(eifcf_model, train):
    user_factors = dict(eifcf_model.userFactors.collect())
    item_factors = dict(eifcf_model.itemFactors.collect())
    user_biases = dict(eifcf_model.userBiases.collect())
    item_biases = dict(eifcf_model.itemBiases.collect())
    mean = eifcf_model.summary.mean
    rows = sorted(train.collect())
    unclipped = [
        mean
        + user_biases[user]
        + item_biases[item]
        + np.dot(user_factors[user], item_factors[item])
        for user, item, _ in rows
    ]
    ratings = [row.rating for row in rows]
    expected = np.clip(unclipped, min(ratings), max(ratings))
    np.testing.assert_allclose(collect_predictions(eifcf_model, train), expected, atol=1e-4)


def test_pipeline_and_pipeline_model_round_trip_through_save(split, tmp_path):
    train, test = (ratings.withColumnRenamed("user", "name") for ratings in split)
    pipeline_path = str(tmp_path / "pipeline")
    model_path = str(tmp_path / "model")
    indexer = StringIndexer(inputCol="name", outputCol="user")
    Pipeline(stages=[indexer, EIFCF(rank=5, predictionCol="score")]).save(pipeline_path)
    model = Pipeline.load(pipeline_path).fit(train)
    model.save(model_path)
    loaded_model = PipelineModel.load(model_path)
    loaded_model.write().overwrite().save(model_path)
    assert loaded_model.stages[1].rank == 5
    assert_df_equality(loaded_model.transform(test), model.transform(test), ignore_row_order=True)


def test_cross_validator_selects_better_row_penalty_and_saves(train, tmp_path):
    estimator = IncPlusPlus(ranking="rating")
    param_grid = ParamGridBuilder().addGrid(estimator.rowPenalty, np.array([1e4, 3.0])).build()
    cross_validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=param_grid,
        evaluator=RegressionEvaluator(labelCol="rating"),
        numFolds=2,
        parallelism=2,
    )
    model_path = str(tmp_path / "model")
    cross_validator.fit(train).save(model_path)
    assert CrossValidatorModel.load(model_path).bestModel.summary.chosen["rowPenalty"] == 3


def test_model_params_round_trip_through_save(train, tmp_path):
    GALS().fit(train).setPredictionCol("score").setColdStartStrategy("drop").save(tmp_path)
    loaded_model = load_model(tmp_path)
    assert loaded_model.getPredictionCol() == "score"
    assert loaded_model.getColdStartStrategy() == "drop"
