"""The defaults on random splits of MovieLens, as the mean ± spread of three seeds.

A row is a test row where `default_rng(0).random(n) < share`, in file order. Predictions are clipped
and cold pairs count. NDCG@10 ranks the whole catalogue; a test rating of 4 or more is relevant.
"""

from itertools import product
from typing import Any

from pyspark.sql import DataFrame

from benchmarks import peers
from benchmarks.common import (
    cache_dataframe,
    format_mean_and_std,
    load_untimed_ratings,
    print_row,
    run_sections,
    select_cases,
    split_randomly,
)
from spark_cf import EIFCF, GALS, CluMA, IncPlusPlus, evaluate
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.experiments.comparison import fit_algorithm

SEEDS = range(3)
MODELS = {
    "EIFCF": EIFCF(),
    "EIFCF, Gibbs": EIFCF(solver="gibbs"),
    "GALS": GALS(),
    "CluMA": CluMA(),
    "Inc++": IncPlusPlus(),
}


def compute_metric(model: Any, test: DataFrame, metric: str) -> float:
    return evaluate(model, test, metrics=[metric], relevant_from=4)[metric]


def fit_each_seed(estimator: Any, train: DataFrame) -> list:
    return [estimator.copy().setSeed(seed).fit(train) for seed in select_cases(SEEDS)]


def benchmark_movielens() -> None:
    columns = {}
    for (metric, test_fraction), name in product(
        (("RMSE", 0.1), ("NDCG", 0.3)), ("ml-100k", "ml-1m")
    ):
        columns[f"{metric} {name}"] = [
            *map(cache_dataframe, split_randomly(load_untimed_ratings(name), test_fraction))
        ]
    print_row("Model", *columns)
    for name, model in (BASELINES | MODELS).items():
        cells = []
        for column, (train, test) in columns.items():
            metric = column[:4].lower()
            if name in (("GALS", "popularity") if metric == "rmse" else ("EIFCF, Gibbs",)):
                cells.append("")
            elif name in BASELINES:
                cells.append(compute_metric(fit_algorithm(model, train, {}), test, metric))
            else:
                cells.append(
                    format_mean_and_std(
                        [
                            compute_metric(fitted_model, test, metric)
                            for fitted_model in fit_each_seed(model, train)
                        ]
                    )
                )
        print_row(name, *cells)


def benchmark_rivals() -> None:
    """Each is given its best settings on the test split itself."""
    print_row("Data", "EASE", "implicit's ALS")
    for name in select_cases(("ml-100k", "ml-1m")):
        rows = load_untimed_ratings(name)
        (train, test) = split_randomly(rows, 0.3)
        shape = (rows.user.max() + 1, rows["item"].max() + 1)
        input_matrices = [
            peers.build_matrix(train, values, shape) for values in (1, train.rating / 4)
        ]
        ease = max(
            peers.compute_ndcg(scores(penalty), train, test)
            for scores in map(peers.fit_ease, input_matrices)
            for penalty in (200, 400, 800, 1600)
        )
        fits = (
            peers.fit_implicit_als(input_matrix * alpha, 64, penalty, 12)
            for input_matrix, (alpha, penalty) in product(
                (input_matrices[1], input_matrices[1].power(2)),
                ((1, 10), (2, 20), (2, 40), (4, 40), (4, 80)),
            )
        )
        print_row(
            name,
            ease,
            max(
                peers.compute_ndcg(peer.user_factors @ peer.item_factors.T, train, test)
                for peer in fits
            ),
        )


if __name__ == "__main__":
    run_sections(__doc__, movielens=benchmark_movielens, rivals=benchmark_rivals)
