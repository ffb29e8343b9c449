"""The experiments of the EIFCF and CF-cluMA papers. Inc++'s is in `updates`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from surprise import KNNWithMeans, SVDpp

from benchmarks import peers
from benchmarks.common import (
    cache_dataframe,
    load_untimed_ratings,
    print_row,
    run_sections,
    select_cases,
    split_randomly,
    time_call,
)
from spark_cf import EIFCF, GALS, CluMA, evaluate

DATASETS = ("ml-100k", "ml-latest-small", "ml-1m")
TOP_BY_TEST_FRACTION = {0.5: 5, 0.3: 3}


def format_metrics(
    scored: DataFrame, top: int, names: tuple[str, ...] = ("f1", "map", "ndcg")
) -> str:
    """As in the paper, each user's own test items are ranked."""
    scores = evaluate(scored, scored, top, relevant_from=4, excludeSeen=False)
    return " / ".join(f"{scores[name]:.3f}" for name in names)


def generate_splits() -> Iterator[tuple[str, float, int, pd.DataFrame, pd.DataFrame]]:
    for name in select_cases(DATASETS):
        for test_fraction, top in select_cases(TOP_BY_TEST_FRACTION.items()):
            yield (
                name,
                test_fraction,
                top,
                *split_randomly(load_untimed_ratings(name), test_fraction),
            )


def benchmark_eifcf() -> None:
    """F1 / MAP / NDCG."""
    estimators = {
        "Bias LFM": EIFCF(implicitWeight=0, ranking="rating"),
        "GALS": GALS(),
        "EIFCF as published": EIFCF(implicitWeight=1, missingWeight=0.6),
        "EIFCF": EIFCF(),
    }
    print_row("Data", "Test share", "N", *estimators)
    for name, test_fraction, top, *subsets in generate_splits():
        train, test = map(cache_dataframe, subsets)
        print_row(
            name,
            test_fraction,
            top,
            *(
                format_metrics(variant.fit(train).transform(test), top)
                for variant in estimators.values()
            ),
        )


def benchmark_surprise() -> None:
    """The paper's other rivals, with Surprise's default settings."""
    print_row("Data", "Test share", "N", "UserCF", "SVD++")
    for name, test_fraction, top, train, test in generate_splits():
        baselines = KNNWithMeans(sim_options={"name": "pearson"}, verbose=False), _create_svdpp()
        predicted = (peers.fit_surprise(baseline, train, test)() for baseline in baselines)
        print_row(
            name,
            test_fraction,
            top,
            *(
                format_metrics(cache_dataframe(test.assign(prediction=predictions)), top)
                for predictions in predicted
            ),
        )


def benchmark_sweeps() -> None:
    """EIFCF's NDCG over each user's test items, by δ and by rank."""
    grids = {"missingWeight": (0.1, 0.3, 0.5, 0.7, 0.9), "rank": (8, 16, 32, 64, 128)}
    print_row("Data", "Test share", *(f"{name} {value}" for name in grids for value in grids[name]))
    for name, test_fraction, top, *subsets in generate_splits():
        train, test = map(cache_dataframe, subsets)
        models = (EIFCF(**{key: value}).fit(train) for key in grids for value in grids[key])
        print_row(
            name,
            test_fraction,
            *(format_metrics(model.transform(test), top, ("ndcg",)) for model in models),
        )


def benchmark_cluma() -> None:
    """The EachMovie sample with 10 clusters. No model here trains a ranking stage."""
    train, test = split_randomly(load_untimed_ratings("eachmovie-sample"), 0.1)
    frames = cache_dataframe(train), cache_dataframe(test)
    _format_rmse_and_time(CluMA(ranking="rating"), *frames)
    print_row("Block rank", *(f"{method} RMSE, s" for method in ("literal", "centred", "refined")))
    for rank in select_cases(range(1, 11)):
        methods = [{"method": "literal", "densityThreshold": 0.2}, {"method": "centred"}, {}]
        print_row(
            rank,
            *(
                _format_rmse_and_time(CluMA(blockRank=rank, ranking="rating", **variant), *frames)
                for variant in methods
            ),
        )
    print_row("CluMA with its ranking stage", _format_rmse_and_time(CluMA(), *frames))
    # Every epoch does the same work, and the 20 of `svdpp` take many minutes.
    one_epoch_seconds, two_epoch_seconds = (
        time_call(lambda count=count: peers.fit_surprise(_create_svdpp(count), train, test))[0]
        for count in (1, 2)
    )
    print_row(
        "SVD++, seconds for 20 epochs from the first two",
        one_epoch_seconds + 19 * (two_epoch_seconds - one_epoch_seconds),
    )


def benchmark_svdpp() -> None:
    train, test = split_randomly(load_untimed_ratings("eachmovie-sample"), 0.1)
    predicted = peers.fit_surprise(_create_svdpp(), train, test)()
    print_row(
        "SVD++'s RMSE on the EachMovie sample", np.sqrt(np.mean((predicted - test.rating) ** 2))
    )


def benchmark_clustering() -> None:
    """RMSE and seconds by number of sweeps. A random start's time leaves out the clustering."""
    counts = (2, 3, 4, 6, 10)
    print_row("Data", "Start", *counts)
    for name in select_cases(("ml-100k", "ml-1m", "eachmovie-sample")):
        frames = [*map(cache_dataframe, split_randomly(load_untimed_ratings(name), 0.1))]
        _format_rmse_and_time(CluMA(ranking="rating"), *frames)
        for start, settings in (
            ("clusters", {}),
            ("random", {"start": "random", "numClusters": 1}),
        ):
            print_row(
                name,
                start,
                *(
                    _format_rmse_and_time(
                        CluMA(maxIter=count, ranking="rating", **settings), *frames
                    )
                    for count in counts
                ),
            )


def _create_svdpp(epochs: int = 20) -> Any:
    return SVDpp(n_epochs=epochs, cache_ratings=True, random_state=0)


def _format_rmse_and_time(estimator: CluMA, train: DataFrame, test: DataFrame) -> str:
    seconds, model = time_call(lambda: estimator.fit(train))
    return f"{evaluate(model, test, metrics=['rmse'])['rmse']:.4f}, {seconds:.2f}"


if __name__ == "__main__":
    run_sections(
        __doc__,
        eifcf=benchmark_eifcf,
        surprise=benchmark_surprise,
        sweeps=benchmark_sweeps,
        cluma=benchmark_cluma,
        svdpp=benchmark_svdpp,
        clustering=benchmark_clustering,
    )
