"""The commands on e-commerce files. This file also runs on Spark 3.5 and over Connect."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from cli_runner import CommandRunner
from samples import generate_catalogue, generate_planted_ratings

from spark_cf import GALS, InputError, evaluate, load_model
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.io.readers import read_catalogue
from spark_cf.spark.readers import to_dataframe
from spark_cf.spark.sessions import get_backend

EVENTS = generate_planted_ratings().assign(
    time=lambda rows: 10**9 + 3_600 * rows.index,
    event=lambda rows: np.where(rows.index % 3, "view", "buy"),
)[["user", "item", "time", "event"]]
PAIRS = generate_planted_ratings(seed=1)[["user", "item"]].astype(str)
BASKETS = pd.DataFrame({"basket": ["a", "a", "b"], "item": ["1", "2", "85"]})
TRAIN = "train --input @events.csv --store @store --set eventWeights={view=1,buy=4} --set rank=8"


def train_shop_model(directory, engine):
    """Write the sample files with a shop's column names, train, and return the command runner."""
    table_by_name = {
        "events": EVENTS,
        "items": generate_catalogue(),
        "pairs": PAIRS,
        "baskets": BASKETS,
    }
    for name, table in table_by_name.items():
        renamed_table = table.rename(columns={"user": "customer_id", "item": "sku"})
        renamed_table.to_csv(directory / f"{name}.csv", index=False)
    cli = CommandRunner(directory, engine)
    assert cli(f"{TRAIN} --items @items.csv --json")["catalogue"]["newItems"] == 10
    return cli


@pytest.fixture(scope="module")
def spark_cli(spark, tmp_path_factory):
    """Shared by the tests that do not publish a version."""
    return train_shop_model(tmp_path_factory.mktemp("shop"), "spark")


def test_recommend_and_similar_match_library_for_every_filter(spark, spark_cli):
    directory = spark_cli.directory
    model = load_model(directory / "store")
    spark_cli.write_file("queries.txt", "3\n85\n")
    spark_cli.write_file("allowed.csv", "basket,sku\na,7\na,85\nb,9\n")
    PAIRS.to_csv(directory / "headerless.csv", index=False, header=False)
    allowed_pairs = pd.DataFrame({"basket": ["a", "a", "b"], "item": ["7", "85", "9"]})
    arguments_by_flags = {
        "": {},
        "--exclude-seen all --block-items @pairs.csv": {"excludeSeen": True, "blockItems": PAIRS},
        "--exclude-seen buy,view=30": {"excludeSeen": {"buy": None, "view": 30}},
        "--exclude-seen 20": {"excludeSeen": timedelta(days=20)},
        "--allow-items @headerless.csv --max-per genre=1": {
            "allowItems": PAIRS,
            "maxPer": {"genre": 1},
        },
    }
    expected_by_command_line = {
        f"recommend {flags}": model.recommendForAllUsers(10, **arguments)
        for flags, arguments in arguments_by_flags.items()
    }
    expected_by_command_line |= {
        "recommend --baskets @baskets.csv --allow-items @allowed.csv": model.recommendForBaskets(
            BASKETS, 10, allowItems=allowed_pairs
        ),
        "similar --of @queries.txt": model.similarItems(10, items=["3", "85"]),
        "similar --kind users": model.similarUsers(10),
        "similar --kind related --variety 1": model.copy().setVariety(1).relatedItems(10),
    }
    for command_line, expected_lists in expected_by_command_line.items():
        spark_cli(f"{command_line} --store @store --output @lists")
        written_lists = spark.read.parquet(str(directory / "lists"))
        assert_df_equality(written_lists, expected_lists, ignore_row_order=True)


def test_similar_writes_one_csv_row_per_neighbour(spark_cli):
    report = spark_cli("similar --store @store --output @neighbours.csv --top 2 --json")
    assert report["items"] == 90
    neighbours = pd.read_csv(spark_cli.directory / "neighbours.csv")
    assert len(neighbours) == 180
    assert list(neighbours.columns) == ["item", "rank", "neighbour", "score"]


def test_explain_writes_contributions_that_sum_to_score(spark_cli):
    spark_cli("explain --store @store --input @pairs.csv --output @explanations.csv")
    explanations = pd.read_csv(spark_cli.directory / "explanations.csv")
    assert len(explanations) == len(PAIRS)
    totals = [sum(json.loads(contributions).values()) for contributions in explanations.parts]
    assert totals == pytest.approx(explanations.score, abs=1e-3)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("recommend --max-per genre=two", "takes a number"),
        ("recommend --max-per colour=2", "column of the catalogue"),
        ("recommend --exclude-seen buys", "Did you mean 'buy'"),
        ("recommend --exclude-seen buy --include-seen", "not both"),
        ("recommend --baskets @pairs.csv", "basket"),
        ("similar --block-items @pairs.csv", "not for users"),
        ("similar --kind users --max-per genre=1", "take no"),
    ],
)
def test_list_commands_reject_invalid_filter(spark_cli, command_line, expected_message):
    output = spark_cli(f"{command_line} --store @store --output @rejected", exit_code=2)
    assert expected_message in output


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_stored_catalogue_persists_until_replaced(request, tmp_path, engine):
    def count_catalogue_items(command_line):
        return cli(f"{command_line} --store @store --json")["catalogue"]["items"]

    if engine == "spark":
        request.getfixturevalue("spark")
    cli = train_shop_model(tmp_path, engine)
    assert not cli("update --store @store --items @items.csv --json")["published"]
    generate_catalogue(80, 20).to_parquet(tmp_path / "larger.parquet")
    assert count_catalogue_items("update --items @larger.parquet") == 100
    assert count_catalogue_items("retrain") == 100
    assert count_catalogue_items("retrain --items @items.csv") == 90

    cli.write_file("unrelated.csv", "sku,genre\nx,drama\n")
    assert "Check the ids" in cli("update --store @store --items @unrelated.csv", exit_code=2)
    assert count_catalogue_items(TRAIN) == 90


def test_evaluate_applies_same_seen_filter_as_recommendations(spark):
    event_weights = {"view": 1, "buy": 4, "return": -4}
    model = GALS(eventCol="event", eventWeights=event_weights).fit(EVENTS)
    purchases = EVENTS[EVENTS.event == "view"].assign(event="buy")
    metrics = evaluate(model, purchases, metrics=["ndcg"])
    assert metrics["ndcg"] > 0.5
    assert evaluate(model, purchases, metrics=["ndcg"], excludeSeen=["buy", "return"]) == metrics
    assert evaluate(model, purchases, excludeSeen=True)["users"] == 0
    assert evaluate(model, purchases.assign(event="return"))["users"] == 0


def test_train_warns_about_event_column_without_event_weights(tmp_path):
    cli = CommandRunner(tmp_path, "local")
    EVENTS.to_csv(tmp_path / "events.csv", index=False)
    warning = "eventWeights is not set"
    assert warning in cli("train --input @events.csv --store @unweighted --set maxIter=1")
    assert warning not in cli(f"{TRAIN} --set maxIter=1")


@pytest.mark.parametrize("engine", ["local", "spark"])
def test_read_catalogue_gives_same_rows_for_parquet_json_and_text(spark, tmp_path, engine):
    def read_records(file_name):
        rows = to_dataframe(spark, read_catalogue(backend, tmp_path / file_name, "id"))
        return [row.asDict() for row in rows.orderBy("id").collect()]

    backend = LocalBackend() if engine == "local" else get_backend(spark)
    table = pd.DataFrame(
        {"price": [1.5, None], "sku": ["a", "b"], "tags": [["x", "y"], []], "v": [[0.5, 1], None]}
    )
    table.to_parquet(tmp_path / "items.parquet")
    table.to_json(tmp_path / "items.json", orient="records", lines=True)
    expected_records = [
        {"id": "a", "price": "1.5", "tags": "x|y", "v": [0.5, 1]},
        {"id": "b", "price": "", "tags": "", "v": None},
    ]
    assert read_records("items.parquet") == expected_records
    assert read_records("items.json") == expected_records

    (tmp_path / "movies.dat").write_text("1::Up (2009)::Comedy|Drama\n2::Heat (1995)::Crime\n")
    expected_movie = {"id": "2", "column 2": "Heat (1995)", "column 3": "Crime"}
    assert read_records("movies.dat")[1] == expected_movie
    (tmp_path / "duplicate_columns.csv").write_text("sku,size,Size\n1,2,3\n")
    with pytest.raises(InputError, match="name"):
        read_records("duplicate_columns.csv")
