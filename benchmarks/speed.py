"""spark-cf against MLlib and implicit on 10M generated ratings of ml-10m's shape.

Both sides run in one warm SparkSession, from a cached DataFrame to a finished model. MLlib runs
once. Our times are medians of three, or of two through Spark's stages; the rarer choices run once.

The latest rating in a hundred is held out, and so is a random one in a hundred of the rest.
Accuracy is RMSE on the random ones, or NDCG@10 for known users on the latest and on the random.
"""

from functools import cache
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks import peers
from benchmarks.common import (
    cache_dataframe,
    consume_dataframe,
    get_generated_path,
    get_session,
    print_row,
    run_sections,
    select_cases,
    time_call,
)
from spark_cf import EIFCF, GALS, CluMA, IncPlusPlus, evaluate
from spark_cf.data.splits import random_split, time_split

IMPLICIT_SETTINGS = {"implicitPrefs": True, "alpha": 4.0, "regParam": 0.1, "ratingCol": "one"}
RANK = 64
EXPLICIT_SETTINGS = {"regParam": 0.05}


@cache
def load_splits() -> tuple[DataFrame, DataFrame, DataFrame]:
    spark = get_session()
    ratings = spark.read.parquet(get_generated_path("ml-10m")).withColumn("one", F.lit(1.0))
    past, future = map(cache_dataframe, time_split(ratings, 0.01))
    train, test = map(cache_dataframe, random_split(past, 0.01))
    blas = spark._jvm.dev.ludovic.netlib.blas.BLAS.getInstance().getClass().getSimpleName()
    print(f"{train.count():,} training ratings; MLlib's BLAS is {blas}")
    for settings in (
        IMPLICIT_SETTINGS,
        EXPLICIT_SETTINGS,
    ):  # let the JVM compile both sides' hot paths
        consume_dataframe(
            peers.create_als(16, maxIter=2, **settings).fit(test).recommendForAllUsers(1)
        )
    consume_dataframe(EIFCF(maxIter=1, exposureIter=1).fit(train).recommendForAllUsers(1))
    print_row("Work", "Peer s", "spark-cf s", "Ratio", "Peer accuracy", "spark-cf accuracy")
    return train, test, future


@cache
def fit_mllib(explicit: bool) -> tuple[float, Any, str]:
    train = load_splits()[0]
    seconds, model = time_call(
        lambda: peers.create_als(RANK, **EXPLICIT_SETTINGS if explicit else IMPLICIT_SETTINGS).fit(
            train
        )
    )
    return seconds, model, format_accuracy(peers.wrap_als_model(model, train, explicit), explicit)


def format_accuracy(model: Any, by_rmse: bool = False) -> str:
    _, test, future = load_splits()
    if by_rmse:
        return f"{evaluate(model, test, metrics=['rmse'])['rmse']:.4f}"
    scores = (evaluate(model, rows, metrics=["ndcg"], relevant_from=4) for rows in (future, test))
    return " / ".join(f"{metrics['ndcgKnown']:.4f}" for metrics in scores)


def compare_fit(name: str, estimator: Any, repeats: int = 3) -> Any:
    peer_seconds, _, peer_accuracy = fit_mllib(not isinstance(estimator, GALS))
    own_seconds, model = time_call(lambda: estimator.fit(load_splits()[0]), repeats)
    print_row(
        name,
        peer_seconds,
        own_seconds,
        peer_seconds / own_seconds,
        peer_accuracy,
        format_accuracy(model, model.predictsRatings),
    )
    return model


def compare_placements(name: str, estimator: Any) -> Any:
    """Returns the model that was fitted on the driver."""
    for placement in select_cases(("broadcast", "partitioned")):
        compare_fit(f"{name}, {placement}", estimator.copy().setPlacement(placement), 2)
    return compare_fit(f"{name}, on the driver", estimator)


def benchmark_gals() -> None:
    train = load_splits()[0]
    blend_model = compare_placements("GALS", GALS(rank=RANK, maxIter=10))
    model = compare_fit("GALS, factors alone", GALS(rank=RANK, maxIter=10, ranking="exposure"))

    peer_seconds, _ = time_call(
        lambda: consume_dataframe(fit_mllib(False)[1].recommendForAllUsers(10)), 2
    )
    for name, candidate in (
        ("Top 10 for all users", blend_model),
        ("The same, factors alone", model),
    ):
        own_seconds, _ = time_call(
            lambda candidate=candidate: consume_dataframe(candidate.recommendForAllUsers(10)), 3
        )
        print_row(name, peer_seconds, own_seconds, peer_seconds / own_seconds, "", "")

    rows = train.select("user", "item").toPandas()
    confidence = peers.build_matrix(rows, 5, (rows.user.max() + 1, rows["item"].max() + 1))
    (short_seconds, _), (long_seconds, peer) = (
        time_call(
            lambda iterations=iterations: peers.fit_implicit_als(confidence, RANK, 100, iterations)
        )
        for iterations in (2, 10)
    )
    iteration_end_times = [step["seconds"] for step in model.summary.lossHistory]
    peer_seconds = (long_seconds - short_seconds) / 8
    own_seconds = float(np.mean(np.diff(iteration_end_times[1:])))
    frames = (
        get_session().createDataFrame(
            list(zip(ids.tolist(), factors[ids].tolist(), strict=True)),
            "id int, features array<float>",
        )
        for ids, factors in (
            (rows.user.unique(), peer.user_factors),
            (rows["item"].unique(), peer.item_factors),
        )
    )
    factors = type("Factors", (), dict(zip(("userFactors", "itemFactors"), frames, strict=True)))
    peer_accuracy = format_accuracy(peers.wrap_als_model(factors, train, explicit=False))
    print_row(
        "One iteration, against implicit",
        peer_seconds,
        own_seconds,
        peer_seconds / own_seconds,
        peer_accuracy,
        format_accuracy(model),
    )


def benchmark_ratings() -> None:
    model = compare_placements("EIFCF", EIFCF(rank=RANK))
    compare_fit("EIFCF, factors alone", EIFCF(rank=RANK, ranking="combined"), 1)
    compare_fit("CluMA", CluMA(), 1)
    compare_fit("Inc++", IncPlusPlus(rank=RANK), 1)
    batch = cache_dataframe(load_splits()[2].orderBy(F.rand(0)).limit(10_000))
    peer_seconds = fit_mllib(True)[0]
    own_seconds, _ = time_call(lambda: model.update(batch), 3)
    print_row(
        "EIFCF's update with 10,000 ratings, against a retrain",
        peer_seconds,
        own_seconds,
        peer_seconds / own_seconds,
        "",
        "",
    )


if __name__ == "__main__":
    run_sections(__doc__, gals=benchmark_gals, ratings=benchmark_ratings)
