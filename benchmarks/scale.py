"""Large generated data, mostly as whole spark-submit jobs, and the bytes of an iteration."""

import json
import time
from itertools import product
from typing import Any
from urllib.request import urlopen

import numpy as np

from benchmarks.common import (
    WORK_DIRECTORY,
    cache_dataframe,
    get_generated_path,
    get_session,
    print_row,
    reset_directory,
    run_sections,
    select_cases,
    submit_job,
    time_call,
)
from spark_cf import GALS
from spark_cf.data.generate import Shape


def submit_training(source: str, memory: str | None, *settings: str) -> dict[str, Any]:
    flags = "--input", source, "--store", reset_directory("store")
    return submit_job("jobs/train.py", *flags, *settings, memory=memory)


def print_job(name: str, job: dict[str, Any]) -> None:
    seconds = job["seconds"] - job["sparkSeconds"] if "seconds" in job else ""
    placement = job.get("chosen", {}).get("placement", "")
    print_row(name, placement, job["wall"], seconds, job["peakGB"])


def print_header() -> None:
    print_row("Job", "Placement", "Seconds", "Without Spark's start", "Peak GB")


def benchmark_ten_million_ratings() -> None:
    source = get_generated_path("ml-10m")
    print_header()
    print_job(
        "GALS",
        submit_training(source, None, "--algorithm=gals", "--set=rank=64", "--set=maxIter=10"),
    )
    flags = "--implicit", "--input", source, "--store", reset_directory("als")
    print_job("MLlib implicit", submit_job("benchmarks/mllib_job.py", *flags, memory="8g"))


def benchmark_ten_million_users() -> None:
    source = get_generated_path(Shape(10_000_000, 20_000, 30_000_000))
    print_header()
    print_job(
        "GALS",
        submit_training(source, "10g", "--algorithm=gals", "--set=rank=32", "--set=maxIter=5"),
    )
    flags = "--store", WORK_DIRECTORY / "store", "--output", reset_directory("lists")
    print_job("Top 10 for all", submit_job("jobs/recommend.py", *flags, memory="10g"))


def benchmark_three_million_users() -> None:
    """In a warm session. The users' table is too large to broadcast, and the items' is not."""
    ratings = cache_dataframe(
        get_session().read.parquet(get_generated_path(Shape(3_000_000, 20_000, 10_000_000)))
    )
    GALS(rank=64, maxIter=1, placement="broadcast").fit(ratings.sample(0.02, seed=0))
    for placement in ("driver", "auto"):
        estimator = GALS(rank=64, maxIter=5, placement=placement)
        seconds, model = time_call(lambda estimator=estimator: estimator.fit(ratings))
        print_row(model.summary.chosen["placement"], seconds)
        del model


def benchmark_traffic() -> None:
    """Bytes for one GALS iteration, as the difference between fits of 7 and 4 iterations."""
    spark = get_session()
    rank = 64
    partition_count = 4
    url = f"{spark.sparkContext.uiWebUrl}/api/v1/applications/{spark.sparkContext.applicationId}"

    def read_stage_totals() -> np.ndarray:
        time.sleep(1.5)  # Spark's listener runs behind
        with urlopen(f"{url}/stages") as response:
            stages = json.load(response)
        return np.array(
            [sum(stage[name] for stage in stages) for name in ("shuffleWriteBytes", "resultSize")]
        )

    print_row("Users", "Placement", "Shuffle MB", "Results MB")
    settings = {
        "rank": rank,
        "regParam": 0.001,
        "numPartitions": partition_count,
        "ranking": "exposure",
    }
    for users, placement in select_cases(product((200_000, 400_000), ("broadcast", "partitioned"))):
        ratings = cache_dataframe(
            spark.read.parquet(get_generated_path(Shape(users, 5_000, 5 * users)))
        )
        byte_counts = [read_stage_totals()]
        for iterations in (4, 7):
            GALS(maxIter=iterations, placement=placement, **settings).fit(ratings)
            byte_counts.append(read_stage_totals())
        print_row(
            users,
            placement,
            *((byte_counts[2] - 2 * byte_counts[1] + byte_counts[0]) / 3e6).tolist(),
        )


if __name__ == "__main__":
    run_sections(
        __doc__,
        ten_million_ratings=benchmark_ten_million_ratings,
        three_million_users=benchmark_three_million_users,
        ten_million_users=benchmark_ten_million_users,
        traffic=benchmark_traffic,
    )
