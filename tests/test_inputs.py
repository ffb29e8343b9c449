"""How models interpret weights, MLlib's settings, and pandas and Arrow tables."""

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from cli_runner import CommandRunner
from samples import collect_lists, collect_predictions, collect_ratings, generate_planted_ratings

from spark_cf import EIFCF, GALS, InputError, evaluate, load_model, read_ratings

USER_COUNT = 200
UNKNOWN_USER = -1


def generate_clicks():
    """Return pairs in which a user's number of clicks grows with the user's id."""
    pairs = generate_planted_ratings(USER_COUNT, 120, 0.15)[["user", "item"]]
    keep_probabilities = 0.3 + pairs.user / 300
    return pairs[np.random.default_rng(0).random(len(pairs)) < keep_probabilities]


CLICKS = generate_clicks()
PLAY_COUNTS = 1 + CLICKS.index % 4
USER_FRACTIONS = 1 / CLICKS.groupby("user").user.transform("size")


@pytest.fixture(scope="module")
def model(split):
    train_ratings, _ = split
    return EIFCF(rank=4).fit(train_ratings)


@pytest.mark.parametrize("confidence", ["log", "linear"])
@pytest.mark.parametrize(
    ("scaled_weights", "unit_weights"),
    [(0.05, 1), (USER_FRACTIONS, 1), (PLAY_COUNTS * 3600, PLAY_COUNTS)],
    ids=["small", "fractions", "seconds"],
)
def test_lists_are_invariant_to_weight_scale(scaled_weights, unit_weights, confidence):
    def recommend_with_weights(weights):
        fitted_model = local.fit_model(CLICKS.assign(weight=weights), confidence=confidence)
        return local.recommend_items(fitted_model, None, 3)

    actual = recommend_with_weights(scaled_weights)
    expected = recommend_with_weights(unit_weights)
    assert np.mean([actual[user] == expected[user] for user in expected]) > 0.99


def test_pair_with_zero_total_weight_is_not_excluded_as_seen():
    rows = pd.DataFrame(
        [("u", "A", 1), ("u", "B", 0), ("u", "C", 6), ("u", "C", -6), ("u", "D", -1)]
        + [("v", item, 1) for item in "ABCD"],
        columns=["user", "item", "weight"],
    )
    assert sorted(local.recommend_items(local.fit_model(rows))["u"]) == ["B", "C"]


def test_negative_weights_reduce_recommendations_of_item():
    popular_item = CLICKS["item"].value_counts().index[0]
    weights = np.where((CLICKS["item"] == popular_item) & (CLICKS.user % 4 > 0), -5, 1)

    def count_lists_with_item(rows):
        lists = local.recommend_items(local.fit_model(rows), [*range(USER_COUNT), UNKNOWN_USER])
        return sum(popular_item in items for items in lists.values())

    assert count_lists_with_item(CLICKS.assign(weight=weights)) < count_lists_with_item(CLICKS) / 4


@pytest.mark.parametrize(
    ("algorithm", "settings", "expected_warning"),
    [
        ("gals", {"regParam": 1.0}, "another scale"),
        ("gals", {"regParam": 0.001}, "another scale"),
        ("eifcf", {"regParam": 0.1, "maxIter": 5, "rank": 2}, "rank=2 and maxIter=5 and regParam"),
        ("eifcf", {}, None),
    ],
)
def test_fit_warns_about_settings_that_reduce_accuracy(
    algorithm, settings, expected_warning, caplog
):
    fitted_model = local.fit_model(generate_planted_ratings(), algorithm, **settings)
    warnings = fitted_model.summary["warnings"]
    logged_warnings = [
        record.getMessage() for record in caplog.records if record.levelname == "WARNING"
    ]
    assert warnings == logged_warnings
    if expected_warning:
        assert expected_warning in warnings[0]
    else:
        assert not warnings


def test_train_command_and_estimator_fit_same_model(spark, tmp_path):
    CLICKS.assign(plays=PLAY_COUNTS).to_csv(tmp_path / "plays.csv", index=False)
    report = CommandRunner(tmp_path, "local")("train --input @plays.csv --store @store --json")
    assert report["columns"]["weight"] == "plays"

    rows = read_ratings(spark, tmp_path / "plays.csv")
    expected = collect_predictions(load_model(tmp_path / "store"), rows)
    np.testing.assert_array_equal(collect_predictions(GALS().fit(rows), rows), expected)
    unweighted_predictions = collect_predictions(GALS(weightCol=None).fit(rows), rows)
    assert np.abs(unweighted_predictions - expected).max() > 0.01


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_pandas_and_arrow_tables_give_same_results_as_dataframes(model, split, convert):
    test_dataframe = split[1]
    train_table, test_table = (
        convert(dataframe.toPandas().astype({"item": "category"})) for dataframe in split
    )
    np.testing.assert_allclose(
        collect_predictions(EIFCF(rank=4).fit(train_table), test_table),
        collect_predictions(model, test_dataframe),
        atol=1e-5,
    )
    assert evaluate(model, test_table) == evaluate(model, test_dataframe)
    reverted_model = model.update(test_table).deleteRatings(test_table)
    assert collect_ratings(reverted_model) == collect_ratings(model)

    users = convert(pd.DataFrame({"user": [1, 2]}))
    best_item, second_item = collect_lists(model.recommendForUserSubset([1], 2))[1]
    blocked_items = convert(pd.DataFrame({"item": [best_item]}))
    lists = collect_lists(model.recommendForUserSubset(users, 1, blockItems=blocked_items))
    assert lists.keys() == {1, 2}
    assert lists[1] == [second_item]
    assert model.deleteUsers(users).summary.numUsers == model.summary.numUsers - 2


@pytest.mark.parametrize(
    ("call_method", "expected_message"),
    [
        (lambda _: GALS().fit([(1, 2)]), "The ratings must be .* not list"),
        (lambda model: model.transform({"user": [1]}), "The pairs must be .* not dict"),
        (lambda model: model.update(np.ones((2, 3))), "not ndarray"),
        (lambda model: model.deleteUsers("ann"), "users as a list"),
        (lambda model: model.recommendForAllUsers(1, blockItems={1: [2]}), "blockItems as a list"),
        (
            lambda model: model.recommendForAllUsers(1, allowItems=[(1, 2)]),
            "allowItems must hold single",
        ),
        (
            lambda model: model.deleteUsers(pd.DataFrame({"item": [1], "rating": [2]})),
            "no column 'user'",
        ),
        (lambda model: model.deleteUsers(pd.DataFrame({"item": [1]})), "no column 'user'"),
    ],
)
def test_argument_of_wrong_type_raises_input_error(model, call_method, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call_method(model)


def test_block_items_with_user_column_affects_only_that_user(model):
    original_lists = collect_lists(model.recommendForAllUsers(1))
    blocked_pairs = pd.DataFrame({"user": [1], "item": original_lists[1]})
    lists = collect_lists(model.recommendForAllUsers(1, blockItems=blocked_pairs))
    assert [user for user in original_lists if lists[user] != original_lists[user]] == [1]


@pytest.mark.parametrize(
    ("property_name", "value"),
    [
        ("spark.sql.execution.arrow.maxRecordsPerBatch", "0"),
        ("spark.sql.ansi.enforceReservedKeywords", "true"),
    ],
)
def test_results_are_independent_of_session_property(spark, split, property_name, value):
    def compute_results():
        train_ratings, test_ratings = split
        updated_model = EIFCF(rank=4).fit(train_ratings).update(test_ratings)
        return (
            collect_ratings(updated_model),
            collect_lists(updated_model.recommendForUserSubset([1], 2)),
            updated_model.userBiases.count(),
        )

    expected = compute_results()
    spark.conf.set(property_name, value)
    try:
        assert compute_results() == expected
    finally:
        spark.conf.unset(property_name)


def test_model_raises_input_error_after_session_is_stopped(spark, model, tmp_path, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "_jsc", None)  # This is the state after `stop`.
    for call_method in (
        lambda: model.recommendForAllUsers(1),
        lambda: model.ratings,
        lambda: model.save(tmp_path / "store"),
    ):
        with pytest.raises(InputError, match="has been stopped"):
            call_method()
