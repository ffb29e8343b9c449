"""Updating against retraining: the Inc++ paper's protocol, and a long run of batch jobs."""

import itertools
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks.common import (
    IS_TINY,
    ROOT,
    WORK_DIRECTORY,
    cache_dataframe,
    get_generated_path,
    get_session,
    load_untimed_ratings,
    print_row,
    reset_directory,
    run_sections,
    select_cases,
    time_call,
)
from spark_cf import EIFCF, IncPlusPlus, evaluate
from spark_cf.io.options import ReadOptions
from spark_cf.operations import update as update_operation
from spark_cf.spark.sessions import get_backend

COMMON = {"rank": 10, "ranking": "rating", "refresh": False}
PUBLISHED = COMMON | {"stepSize": 0.02, "regParam": 0.3}
METHODS = {
    "Inc++ as published": IncPlusPlus(solver="sgd", **PUBLISHED),
    "IncRMF": IncPlusPlus(solver="incrmf", **PUBLISHED),
    "Default (exact)": IncPlusPlus(**COMMON),
}
# After so many of the batches, RMSE is measured and a retrain is run.
_BATCH_COUNT, _CHECKPOINT_COUNT, _JOB_COUNT = (4, 2, 3) if IS_TINY else (160, 16, 100)


def compute_rmse(model: Any, test: DataFrame) -> float:
    return evaluate(model, test, metrics=["rmse"])["rmse"]


def benchmark_protocol() -> None:
    """Shuffled; 10% to start, 80% in 160 batches, 10% to test."""
    figure = Figure(figsize=(10, 6.5), dpi=90, layout="constrained")
    print_row("Data", "Method", "Final RMSE", "Median seconds a batch")
    for panels, name in select_cases(
        zip(figure.subplots(2, 2).T, ("ml-100k", "ml-1m"), strict=True)
    ):
        rows = load_untimed_ratings(name).sample(frac=1, random_state=0)
        tenth = len(rows) // 10
        edges = np.linspace(tenth, 9 * tenth, _BATCH_COUNT + 1).astype(int)
        test = cache_dataframe(rows[9 * tenth :])
        checkpoints = range(
            _BATCH_COUNT // _CHECKPOINT_COUNT, _BATCH_COUNT + 1, _BATCH_COUNT // _CHECKPOINT_COUNT
        )
        batches = [
            get_session().createDataFrame(rows[start:stop])
            for start, stop in itertools.pairwise(edges)
        ]
        curves = {}
        for label, estimator in METHODS.items():
            model = estimator.fit(cache_dataframe(rows[:tenth]))
            errors = []
            times = []
            for number, batch in enumerate(batches, 1):
                seconds, model = time_call(lambda model=model, batch=batch: model.update(batch))
                times.append(seconds)
                errors += [compute_rmse(model, test)] if number in checkpoints else []
            curves[label] = errors, np.median(np.reshape(times, (_CHECKPOINT_COUNT, -1)), axis=1)
        training_sets = (cache_dataframe(rows[: edges[checkpoint]]) for checkpoint in checkpoints)
        refits = [
            time_call(lambda train=train: IncPlusPlus(**COMMON).fit(train))
            for train in training_sets
        ]
        curves["Full retrain"] = (
            [compute_rmse(model, test) for _, model in refits],
            [duration for duration, _ in refits],
        )
        for label, (errors, times) in curves.items():
            print_row(name, label, errors[-1], float(np.median(times)))
            for panel, values in zip(panels, (errors, times), strict=True):
                panel.plot(checkpoints, values, ".-", label=label)
        panels[0].set(title=name, ylabel="RMSE")
        panels[1].set(xlabel="batch", ylabel="seconds", ylim=(0, None))

        initial_count = 9 * tenth * 10 // 11
        for solver in ("sgd", "gibbs"):
            stale = EIFCF(solver=solver).fit(cache_dataframe(rows[:initial_count]))
            models = (
                stale,
                stale.update(cache_dataframe(rows[initial_count : 9 * tenth])),
                EIFCF(solver=solver).fit(cache_dataframe(rows[: 9 * tenth])),
            )
            print_row(
                name,
                f"EIFCF {solver}, a tenth more: stale, updated, retrained",
                *(compute_rmse(candidate, test) for candidate in models),
            )
    panels[0].legend(frameon=False)
    figure.savefig((WORK_DIRECTORY if IS_TINY else ROOT / "docs" / "images") / "updates.png")


def benchmark_hundred_jobs() -> None:
    """The last fifth of 10M ratings, by time. Each job loads, updates, saves and prunes to 3."""
    spark = get_session()
    input_directory = reset_directory("batches")
    ratings = spark.read.parquet(get_generated_path("ml-10m"))
    store = get_backend(spark).open_store(reset_directory("store"))
    cutoffs = ratings.approxQuantile(
        "timestamp", np.linspace(0.8, 1, _JOB_COUNT + 1)[:-1].tolist(), 1e-4
    )
    EIFCF(rank=64).fit(ratings.where(F.col("timestamp") < cutoffs[0])).save(store.root.uri)
    late = ratings.where(F.col("timestamp") >= cutoffs[0]).toPandas()
    input_directory.mkdir()
    seconds = []
    sizes = []
    for number, batch in late.groupby(np.searchsorted(cutoffs, late.timestamp, "right")):
        batch.to_parquet(input_directory / f"{number:03d}.parquet", index=False)
        seconds.append(
            time_call(
                lambda: (
                    update_operation.update(
                        store, update_operation.UpdateRequest(str(input_directory)), ReadOptions()
                    ),
                    store.prune_versions(3),
                )
            )[0]
        )
        version_bytes = sum(
            store.locate_data(files.name).compute_size()
            for files in store.read_manifest().data_files
        )
        sizes.append(store.root.compute_size() / version_bytes)
    print_row("Ratings at the end", store.read_manifest().size.ratings)
    print_row("Seconds: first, last, slowest", seconds[0], seconds[-1], max(seconds))
    print_row("Median seconds: first ten, last ten", median(seconds[:10]), median(seconds[-10:]))
    print_row("Store over one version: last, largest", sizes[-1], max(sizes))


if __name__ == "__main__":
    run_sections(__doc__, protocol=benchmark_protocol, hundred_jobs=benchmark_hundred_jobs)
