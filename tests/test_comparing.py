"""The baselines, the time windows, and the commands demo, compare, evaluate and tune."""

import sys

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.recommendation import ALS
from samples import RATINGS

from spark_cf import InputError
from spark_cf.evaluation import item_to_item
from spark_cf.experiments.comparison import compare_models
from spark_cf.experiments.windows import split_time_windows

USER_COUNT = 300
ITEM_COUNT = 80
LIST_LENGTH = 10
FIRST_KNOWN_USER = 10  # lower ids are removed from the training data
TIMED_RATINGS = RATINGS.assign(timestamp=10**9 + 1000 * RATINGS.index)
EXTERNAL_MODEL_FLAGS = "--input @test.csv --trained-on @train.csv --json"


def compute_reference_ndcg(scores, train, test):
    """Return each test user's NDCG from a dense matrix of `scores`, excluding `train` pairs."""
    scores = scores.copy()
    scores[train.user, train["item"]] = -np.inf
    discounts = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
    user_ndcg = {}
    for user, items in test.groupby("user")["item"]:
        is_hit = np.isin(np.argsort(-scores[user])[:LIST_LENGTH], items)
        user_ndcg[user] = is_hit @ discounts / discounts[: len(items)].sum()
    return pd.Series(user_ndcg)


def compute_trending_scores(train):
    ages = np.linspace(1 - 1 / len(train), 0, len(train))
    item_scores = np.bincount(train["item"], 0.5 ** (ages / 0.02), ITEM_COUNT)
    return np.tile(item_scores, (USER_COUNT, 1))


def compute_item_to_item_scores(train):
    recency_ranks = train.groupby("user").timestamp.rank(ascending=False)
    recency_weights = np.zeros((USER_COUNT, ITEM_COUNT))
    recency_weights[train.user, train["item"]] = 1 / recency_ranks
    interactions = (recency_weights > 0).astype(float)
    cooccurrences = interactions.T @ interactions
    user_counts = cooccurrences.diagonal()
    return recency_weights @ (cooccurrences / (np.sqrt(np.outer(user_counts, user_counts)) + 10))


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["driver", "broadcast", "partitioned"])
def test_baselines_match_dense_reference_implementations(spark, placement, monkeypatch):
    monkeypatch.setattr(item_to_item, "_MAX_CHUNK_ENTRIES", 2_000)
    clicks = TIMED_RATINGS.drop(columns="rating")
    train = clicks[:6000].query(f"user >= {FIRST_KNOWN_USER}")
    test = clicks[6000:]
    trending_scores = compute_trending_scores(train)
    # Trending items pad short lists and serve cold users.
    similarity_scores = compute_item_to_item_scores(train) + 1e-12 * trending_scores
    expected = {
        "trending": compute_reference_ndcg(trending_scores, train, test),
        "item-to-item": compute_reference_ndcg(similarity_scores, train, test),
    }

    split = (spark.createDataFrame(train), spark.createDataFrame(test))
    results = compare_models([split], list(expected), {"placement": placement, "numPartitions": 2})
    for result in results:
        ndcg = expected[result.name]
        is_known = ndcg.index >= FIRST_KNOWN_USER
        assert result.group_metrics["known"]["ndcg"] == pytest.approx(ndcg[is_known].mean())
        assert result.group_metrics["strangers"]["ndcg"] == pytest.approx(ndcg[~is_known].mean())
        assert result.metrics["ndcgStdError"] == pytest.approx(ndcg.sem())
    differences = expected["item-to-item"] - expected["trending"]
    assert results[0].ndcg_difference_errors["trending"] == pytest.approx(differences.sem())


def test_split_time_windows_trains_only_on_earlier_rows(spark):
    def split_timestamps(timestamps, **options):
        ratings = spark.createDataFrame(pd.DataFrame({"timestamp": timestamps}))
        return [
            (sorted(train.toPandas().timestamp), sorted(test.toPandas().timestamp))
            for train, test in split_time_windows(ratings, **options)
        ]

    expected = [(list(range(cutoff)), [cutoff, cutoff + 1]) for cutoff in (18, 16, 14)]
    assert split_timestamps(range(20)) == expected
    assert split_timestamps([1, 2, 2, 2]) == [([1], [2, 2, 2])]
    assert split_timestamps([5, 5]) == []
    with pytest.raises(InputError, match="nothing to train on"):
        split_timestamps(range(20), window_fraction=0.5, window_count=2)


@pytest.mark.slow
def test_demo_ranks_eifcf_above_baselines(run):
    metrics = {row["model"]: row for row in run("demo --json")["accuracy"]}
    assert metrics["eifcf"]["rmse"] < metrics["biases"]["rmse"]
    assert metrics["trending"]["ndcg"] > metrics["popularity"]["ndcg"]
    assert max(metrics, key=lambda name: metrics[name]["ndcg"]) == "eifcf"


@pytest.mark.slow
def test_compare_splits_randomly_and_skips_trending_without_timestamps(run):
    report = run("compare --input @train.csv --output @report.html --json")
    metrics = {row["model"]: row for row in report["models"]}
    assert report["split"] == "random"
    assert len(metrics) == 9
    assert "trending" not in metrics
    assert metrics["mllib-explicit"]["rmse"] < metrics["biases"]["rmse"]
    assert metrics["mllib-implicit"]["ndcg"] > metrics["popularity"]["ndcg"]
    output = run("compare --input @train.csv --output @unwritten.html --split time", 2)
    assert "two distinct timestamps" in output


def test_compare_averages_time_windows_and_escapes_html_in_report(run, tmp_path):
    rows = TIMED_RATINGS[(TIMED_RATINGS.user >= FIRST_KNOWN_USER) | (TIMED_RATINGS.index > 6500)]
    rows.assign(user="<b>" + rows.user.astype(str)).to_csv(tmp_path / "markup.csv", index=False)
    titles = pd.DataFrame({"item": range(ITEM_COUNT), "title": "<script>alert(1)</script>"})
    titles.to_csv(tmp_path / "titles.csv", index=False)
    report = run(
        "compare --input @markup.csv --items @titles.csv --output @report.html --json --windows 2 "
        "--models gals,trending,item-to-item"
    )
    assert report["split"] == "time"
    assert len(report["splits"]) == 2
    for row in report["models"]:
        window_ndcg = [window[row["model"]] for window in report["splits"]]
        assert row["ndcg"] == pytest.approx(np.mean(window_ndcg))
    assert [row["group"] for row in report["groups"]] == ["known"] * 3 + ["strangers"] * 3
    assert "the best of the others, item-to-item" in report["verdict"]

    page = (tmp_path / "report.html").read_text()
    max_item_to_item_explanations = 3 * 5  # users × items
    assert page.count("because of <bdi><i>&lt;script&gt;") > max_item_to_item_explanations
    assert "&lt;b&gt;" in page
    assert not any(markup in page for markup in ("<script", "<b>", 'src="http'))


def test_evaluate_command_gives_written_lists_the_ndcg_of_their_store(run):
    run("train --input @train.csv --store @store --algorithm gals")
    expected = run("evaluate --store @store --input @test.csv --json")["ndcg"]
    for filename in ("lists", "lists.csv", "lists.json"):
        run(f"recommend --store @store --output @{filename}")
        metrics = run(f"evaluate --lists @{filename} {EXTERNAL_MODEL_FLAGS}")
        assert metrics["ndcg"] == pytest.approx(expected)
    assert "a saved ALSModel" in run("evaluate --als @lists --input @test.csv", 2)
    assert "needs one of" in run("evaluate --input @test.csv", 2)


@pytest.mark.slow
def test_evaluate_command_reads_saved_als_model(run, split, tmp_path):
    train, _ = split
    ALS(rank=2, maxIter=1).setNumBlocks(1).fit(train).save(str(tmp_path / "als"))
    metrics = run(f"evaluate --als @als {EXTERNAL_MODEL_FLAGS} --include-seen")
    assert metrics["pairs"] == 1500
    assert metrics["excludeSeen"] is False


def test_tune_writes_configuration_that_train_accepts(run):
    report = run(
        "tune --input @train.csv --output @best.toml --trials 3 --metric rmse --set seed=4 --json"
    )
    scores = [trial["rmse"] for trial in report["trials"]]
    assert len(set(scores)) == 3
    assert scores == sorted(scores)
    trained_values = run("train --config @best.toml --store @store --json")["chosen"]
    assert all(trained_values.get(name, value) == value for name, value in report["best"].items())


def test_tune_without_optuna_names_install_command_before_reading_input(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)  # makes the import fail
    output = run("tune --input @missing.csv --output @best.toml", 1)
    assert "pip install 'spark-cf[tune]'" in " ".join(output.split())
    assert not (tmp_path / "best.toml").exists()
