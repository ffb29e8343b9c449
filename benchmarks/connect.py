"""Spark Connect against a classic session, on 10M generated ratings of ml-10m's shape, at rank 64.

The server is a process on this machine with the classic session's settings, so no network is
timed. `dataframes` runs Connect's backend on the classic session: what one backend would cost.
"""

from functools import cache
from unittest.mock import patch

from pyspark.sql import SparkSession

from benchmarks.common import (
    WORK_DIRECTORY,
    consume_dataframe,
    get_generated_path,
    get_session,
    get_spark_properties,
    print_row,
    run_sections,
    select_cases,
    time_call,
)
from scripts.connect_server import start_connect_server
from spark_cf import GALS
from spark_cf.spark import sessions

PLACEMENTS = select_cases(("auto", "broadcast", "partitioned"))


def time_workloads(spark: SparkSession, path: str) -> dict[str, float]:
    train = spark.read.parquet(path).localCheckpoint()
    sample = train.sample(0.01, seed=0).localCheckpoint()
    for placement in PLACEMENTS:  # let the JVM compile, and the workers load their kernels
        warmup_model = GALS(rank=64, maxIter=1, placement=placement).fit(sample)
        consume_dataframe(warmup_model.transform(sample))
    timings = {}
    for placement in PLACEMENTS:
        estimator = GALS(rank=64, maxIter=10, placement=placement)
        timings[f"GALS, {placement}"], model = time_call(
            lambda estimator=estimator: estimator.fit(train)
        )
        if placement == "auto":
            timings["Top 10"], _ = time_call(
                lambda model=model: consume_dataframe(model.recommendForAllUsers(10))
            )
            timings["transform"], _ = time_call(
                lambda model=model: consume_dataframe(model.transform(train))
            )
    return timings


@cache
def time_classic() -> dict[str, float]:
    return time_workloads(get_session(), get_generated_path("ml-10m"))


def print_comparison(name: str, timings: dict[str, float]) -> None:
    print_row("Work", "Classic s", f"{name} s", "Ratio")
    for workload, duration in timings.items():
        print_row(workload, time_classic()[workload], duration, duration / time_classic()[workload])


def benchmark_dataframes() -> None:
    time_classic()
    with patch.object(sessions, "ClassicBackend", sessions.ConnectBackend):
        print_comparison(
            "On DataFrames", time_workloads(get_session(), get_generated_path("ml-10m"))
        )


def benchmark_connect() -> None:
    path = get_generated_path("ml-10m")
    _ = time_classic()
    get_session().stop()
    with (
        start_connect_server(WORK_DIRECTORY, get_spark_properties()) as address,
        SparkSession.builder.remote(address).getOrCreate() as spark,
    ):
        print_comparison("Connect", time_workloads(spark, path))


if __name__ == "__main__":
    run_sections(__doc__, dataframes=benchmark_dataframes, connect=benchmark_connect)
