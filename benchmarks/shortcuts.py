"""What each optimisation of the classic Spark backend gains, alone, on the job that it is for.

Times are the better of two, taken in turn with and without it, in a warm session.
"""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from pyspark.sql import DataFrame

from benchmarks.common import (
    CORE_COUNT,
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
from spark_cf import GALS, load_model
from spark_cf.data.generate import Shape
from spark_cf.spark import local_files, serializer, worker

MANY_USERS = Shape(users=1_000_000, items=20_000, ratings=3_000_000)


@cache
def load_ratings() -> DataFrame:
    train = cache_dataframe(get_session().read.parquet(get_generated_path("ml-10m")))
    GALS(rank=64, maxIter=1, placement="broadcast").fit(train.sample(0.02, seed=0))
    return train


def fit_gals(placement: str) -> None:
    GALS(rank=64, maxIter=10, placement=placement).fit(load_ratings())


def print_gain(name: str, enabled_seconds: float, disabled_seconds: float) -> None:
    print_row(
        name,
        f"{enabled_seconds:.2f} s with",
        f"{disabled_seconds:.2f} s without",
        f"{1 - enabled_seconds / disabled_seconds:.0%}",
    )


def compare_with_disabled(
    name: str, job: Callable[[], Any], disable: Callable[[], AbstractContextManager]
) -> None:
    seconds: dict[Callable, list[float]] = {nullcontext: [], disable: []}
    for _ in select_cases(range(2)):
        for context, durations in seconds.items():
            with context():
                durations.append(time_call(job)[0])
    print_gain(name, *map(min, seconds.values()))


def benchmark_frozen_libraries() -> None:
    def run_in_every_worker(call: Callable[[], None]) -> None:
        tasks = 16 * CORE_COUNT  # idle workers take turns
        get_session().sparkContext.parallelize(range(tasks), tasks).foreach(lambda _: call())

    @contextmanager
    def disable_freezing() -> Iterator[None]:
        def unfreeze() -> None:
            gc.unfreeze()
            worker._MIN_OBJECTS_TO_FREEZE = math.inf

        run_in_every_worker(unfreeze)
        yield
        threshold = worker._MIN_OBJECTS_TO_FREEZE
        run_in_every_worker(lambda: setattr(worker, "_MIN_OBJECTS_TO_FREEZE", threshold))

    small_ratings = cache_dataframe(get_session().read.parquet(get_generated_path("ml-100k")))
    short_tasks = partial(GALS(rank=64, maxIter=10, placement="partitioned").fit, small_ratings)
    short_tasks()
    compare_with_disabled(
        "gc.freeze: GALS on 100,000 ratings, partitioned", short_tasks, disable_freezing
    )
    compare_with_disabled(
        "gc.freeze: GALS by broadcast", lambda: fit_gals("broadcast"), disable_freezing
    )


def disable_local_files() -> AbstractContextManager:
    return patch.object(local_files, "can_use_local_files", lambda _: False)


def benchmark_pickle_files() -> None:
    load_ratings()
    compare_with_disabled(
        "Partitions through files: GALS on the driver",
        lambda: fit_gals("driver"),
        disable_local_files,
    )


def benchmark_mapped_factors() -> None:
    rows = cache_dataframe(get_session().read.parquet(get_generated_path(MANY_USERS)))
    store = reset_directory("store")
    GALS(rank=64, maxIter=1, ranking="exposure", placement="driver").fit(rows).save(store)
    name = "Mapped factors: load a million users, and score 3M pairs"
    compare_with_disabled(
        name, lambda: consume_dataframe(load_model(store).transform(rows)), disable_local_files
    )


def benchmark_slices() -> None:
    rows = cache_dataframe(get_session().read.parquet(get_generated_path(MANY_USERS)))
    estimator = GALS(rank=64, maxIter=3, ranking="exposure", placement="broadcast")
    estimator.fit(rows.sample(0.02, seed=0))
    disable_slicing = partial(patch.object, serializer, "_MIN_SLICED_BYTES", math.inf)
    compare_with_disabled(
        "Slices: GALS on a million users", lambda: estimator.fit(rows), disable_slicing
    )


def benchmark_sockets() -> None:
    """Spark's own setting, since 4.1."""
    seconds = []
    for is_enabled in ("true", "false"):
        get_session().stop()
        load_ratings.cache_clear()
        get_session(extra_properties={"spark.python.unix.domain.socket.enabled": is_enabled})
        load_ratings()
        seconds.append(
            min(time_call(lambda: fit_gals("broadcast"))[0] for _ in select_cases(range(2)))
        )
    print_gain("Unix domain sockets: GALS by broadcast", *seconds)


if __name__ == "__main__":
    run_sections(
        __doc__,
        frozen_libraries=benchmark_frozen_libraries,
        pickle_files=benchmark_pickle_files,
        mapped_factors=benchmark_mapped_factors,
        slices=benchmark_slices,
        sockets=benchmark_sockets,
    )
