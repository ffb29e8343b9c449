"""Sessions, data sets, timing and table output for the benchmarks."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import psutil
from pyspark.sql import DataFrame, SparkSession

from spark_cf import generate_ratings, read_ratings
from spark_cf.data.generate import Shape

T = TypeVar("T")

ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent
IS_TINY = bool(os.environ.get("BENCHMARKS_TINY"))  # see tiny.py
WORK_DIRECTORY = ROOT / "build" / ("tiny" if IS_TINY else "benchmarks")
DATA_DIRECTORY = (
    WORK_DIRECTORY / "data" if IS_TINY else Path(os.environ.get("SPARK_CF_DATA", "data"))
)
TINY_SHAPE = Shape(300, 200, 12_000, fewest=20, most=150)
CORE_COUNT = os.cpu_count() or 1

os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["PATH"] = f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"


def run_sections(description: str | None, **sections: Callable[[], None]) -> None:
    """Run the `sections` that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; all by default")
    for name in parser.parse_args().sections or sections:
        print(f"\n## {name}", flush=True)
        sections[name]()


def select_cases(all_cases: Iterable[T]) -> list[T]:
    """Return `all_cases`, which run the same code; on tiny data, only the first."""
    return list(all_cases)[: 1 if IS_TINY else None]


def get_spark_properties(memory: str = "8g") -> dict[str, str]:
    """MLLIB_BLAS=java keeps MLlib from using a native BLAS."""
    options = ""
    if os.environ.get("MLLIB_BLAS") == "java":
        options = "-Ddev.ludovic.netlib.blas.nativeLib=none"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # one for each task is MLlib's best
    return {
        "spark.master": "local[*]",
        "spark.driver.host": os.environ["SPARK_LOCAL_IP"],
        "spark.driver.memory": memory,
        "spark.driver.extraJavaOptions": f"-Xss16m {options}",  # MLlib's lineage is deep
        "spark.python.unix.domain.socket.enabled": "true",
        "spark.log.level": "ERROR",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": str(CORE_COUNT),
        "spark.sql.execution.arrow.pyspark.enabled": "true",
    }


def reset_directory(name: str) -> Path:
    shutil.rmtree(WORK_DIRECTORY / name, ignore_errors=True)
    return WORK_DIRECTORY / name


def get_session(memory: str = "8g", extra_properties: dict[str, str] | None = None) -> SparkSession:
    return SparkSession.builder.config(
        map=get_spark_properties(memory) | (extra_properties or {})
    ).getOrCreate()


def get_generated_path(shape: str | Shape) -> str:
    """Return the path of generated ratings, written on first use."""
    shape = TINY_SHAPE if IS_TINY else shape
    name = shape if isinstance(shape, str) else f"{shape.users}-{shape.items}-{shape.ratings}"
    path = WORK_DIRECTORY / name
    if not (path / "_SUCCESS").exists():
        generate_ratings(get_session(), shape).write.mode("overwrite").parquet(str(path))
    return str(path)


def load_dataset(name: str) -> pd.DataFrame:
    """Load a real data set in file order, from SPARK_CF_DATA, or by its MovieLens name."""
    candidate_paths = (
        path
        for path in (DATA_DIRECTORY / name / "ratings.csv", DATA_DIRECTORY / name)
        if path.exists()
    )
    rows = read_ratings(get_session(), next(candidate_paths, name)).toPandas()
    return rows.dropna(axis=1, how="all").astype({"user": str, "item": str})


def load_untimed_ratings(name: str) -> pd.DataFrame:
    """Load a real data set with integer ids and no timestamps."""
    return load_dataset(name)[["user", "item", "rating"]].astype({"user": int, "item": int})


def cache_dataframe(rows: pd.DataFrame | DataFrame) -> DataFrame:
    frame = get_session().createDataFrame(rows) if isinstance(rows, pd.DataFrame) else rows
    frame = frame.coalesce(CORE_COUNT).localCheckpoint().cache()
    frame.count()
    return frame


def split_randomly(rows: pd.DataFrame, test_fraction: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_test = np.random.default_rng(0).random(len(rows)) < test_fraction
    return rows[~is_test], rows[is_test]


def time_call(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """Return the median seconds, and the last result."""
    seconds = []
    for _ in select_cases(range(repeats)):
        result = None  # so that the previous one is released first
        started = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - started)
    return median(seconds), result


def consume_dataframe(frame: DataFrame) -> None:
    frame.write.format("noop").mode("overwrite").save()


def submit_job(script: str, *arguments: Any, memory: str | None = None) -> dict[str, Any]:
    """Run a job with conf/local.properties. Its JSON result, with wall time and peak memory."""
    command = ["spark-submit", "--properties-file", ROOT / "conf" / "local.properties"]
    command += ["--driver-memory", memory] if memory else []
    command += ["--driver-java-options", "-Xss16m"]
    command += [ROOT / script, *arguments, "--json"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    started = time.perf_counter()
    peak_bytes = 0
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (
        open(WORK_DIRECTORY / "job.out", "w+") as stdout_file,
        open(WORK_DIRECTORY / "job.log", "w+") as stderr_file,
    ):
        job = psutil.Popen(
            [*map(str, command)], stdout=stdout_file, stderr=stderr_file, env=environment
        )
        while job.poll() is None:
            try:
                sizes = (process.memory_info().rss for process in (job, *job.children(True)))
                peak_bytes = max(peak_bytes, sum(sizes))
                job.wait(0.2)
            except psutil.Error:  # a process ended, or the wait timed out
                pass
        stdout_file.seek(0)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, f"{script}: see {stderr_file.name}")
        result = json.loads(stdout_file.read().splitlines()[-1])
    wall_seconds = time.perf_counter() - started
    return result | {"wall": wall_seconds, "peakGB": peak_bytes / 1e9}


def print_row(*cells: Any) -> None:
    """Print one row of a Markdown table."""
    formatted_cells = (f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(formatted_cells)} |", flush=True)


def format_mean_and_std(values: list[float]) -> str:
    return f"{np.mean(values):.4f} ± {np.std(values):.4f}"
