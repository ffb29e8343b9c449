"""Each feature through the API, a command and Recommender, on 100,000 and 10M generated ratings.

The model is EIFCF with its defaults, ids are text, and the catalogue has a title, a genre and a
price. API times are the second of two calls. Commands run in the same warm session, and include
opening the store and writing Parquet.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import functions as F
from typer.testing import CliRunner

from benchmarks.common import (
    cache_dataframe,
    consume_dataframe,
    get_generated_path,
    get_session,
    print_row,
    reset_directory,
    run_sections,
    select_cases,
    time_call,
)
from spark_cf import EIFCF, Recommender
from spark_cf.cli.app import build_app

QUERY_COUNT = 1_000  # users, baskets or pairs


def generate_catalogue(ids: pd.Series) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    titles = [" ".join(f"w{word}" for word in rng.zipf(1.3, 4)) for _ in ids]
    genres = rng.integers(20, size=len(ids))
    prices = rng.lognormal(size=len(ids))
    return pd.DataFrame({"item": ids, "title": titles, "genre": genres, "price": prices})


def time_second_call(function: Callable[[], Any]) -> float:
    return [time_call(function)[0] for _ in select_cases(range(2))][-1]


def measure_shape(shape: str) -> None:
    ratings = get_session().read.parquet(get_generated_path(shape))
    ratings = cache_dataframe(
        ratings.withColumns({name: F.concat(F.lit(name), name) for name in ("user", "item")})
    )
    pairs = ratings.select("user", "item").orderBy(F.rand(0)).limit(QUERY_COUNT).toPandas()
    baskets = pd.DataFrame({"basket": np.arange(QUERY_COUNT), "item": pairs["item"]})
    items = generate_catalogue(ratings.select("item").distinct().toPandas()["item"])
    directory = reset_directory("features")
    model = EIFCF().fit(ratings)
    model.save(directory / "store")
    for name, rows in (("pairs", pairs), ("baskets", baskets), ("items", items)):
        rows.to_csv(directory / f"{name}.csv", index=False)

    def time_command(line: str) -> float:
        arguments = f"{line} --store @store".replace("@", f"{directory}/").split()
        if arguments[0] != "update":
            arguments += ["--output", str(reset_directory("lists"))]
        seconds, result = time_call(lambda: CliRunner().invoke(build_app(), arguments))
        if result.exit_code:
            raise RuntimeError(result.output)
        return seconds

    print_row(shape, "API s", "Command s", "One request µs")
    print_row(
        "A catalogue",
        time_second_call(lambda: model.withItems(items)),
        time_command("update --items @items.csv"),
        "",
    )
    model = model.withItems(items)
    recommender = Recommender.open(directory / "store")
    workloads = {
        "Top 10": (
            lambda: model.recommendForAllUsers(10),
            "recommend",
            lambda user, _: recommender.recommend(user),
        ),
        "maxPer": (
            lambda: model.recommendForAllUsers(10, maxPer={"genre": 2}),
            "recommend --max-per genre=2",
            lambda user, _: recommender.recommend(user, maxPer={"genre": 2}),
        ),
        "Baskets": (
            lambda: model.recommendForBaskets(baskets, 10),
            "recommend --baskets @baskets.csv",
            lambda _, item: recommender.recommend(items=[item]),
        ),
        "relatedItems": (
            lambda: model.relatedItems(10),
            "similar --kind related",
            lambda _, item: recommender.related(item),
        ),
        "similarItems": (
            lambda: model.similarItems(10),
            "similar",
            lambda _, item: recommender.similar(item),
        ),
        "similarUsers": (
            lambda: model.similarUsers(10),
            "similar --kind users",
            lambda user, _: recommender.similarUsers(user),
        ),
        "explain": (
            lambda: model.explain(pairs),
            "explain --input @pairs.csv",
            recommender.explain,
        ),
    }
    for name, (call, line, request) in workloads.items():
        latencies = [
            time_call(lambda pair=pair, request=request: request(*pair))[0]
            for pair in pairs.to_numpy()[:200]
        ]
        print_row(
            name,
            time_second_call(lambda call=call: consume_dataframe(call())),
            time_command(line),
            round(1e6 * np.median(latencies)),
        )


def benchmark_features() -> None:
    for shape in select_cases(("ml-100k", "ml-10m")):
        measure_shape(shape)


if __name__ == "__main__":
    run_sections(__doc__, features=benchmark_features)
