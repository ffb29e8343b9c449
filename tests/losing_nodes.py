"""A Spark application that runs two commands and removes every executor while they fit.

test_processes.py submits it with a working directory, and reads the JSON on its last line.
"""

import json
import logging
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
from pyspark.sql import SparkSession
from typer.testing import CliRunner

from spark_cf.cli.app import build_app
from spark_cf.spark.internals import get_executor_count

POLL_INTERVAL_SECONDS = 0.2
FIT_FLAGS = "--set placement=broadcast --set numPartitions=2 --set rank=4 --set maxIter=2"

spark = SparkSession.builder.getOrCreate()
working_directory = sys.argv[1]


def kill_executors():
    """Kill the local cluster's executors, which are children of this application's JVM."""
    for child in psutil.Process().parent().children():
        with suppress(psutil.NoSuchProcess):  # Hadoop also starts short-lived child processes.
            if "ExecutorBackend" in " ".join(child.cmdline()):
                child.kill()


def wait_for_idle_executor_removal():
    """Block until dynamic allocation has removed every executor."""
    while get_executor_count(spark.sparkContext) > 0:
        time.sleep(POLL_INTERVAL_SECONDS)


def run_with_faults(command, **fault_by_stage):
    """Run `command`, injecting each fault after the first iteration of its training stage.

    Returns the exit code, and the counts of faults, restarts and each stage's iterations.
    """
    counts = Counter(losses=0, restarts=0)

    def observe_log_record(record):
        if "replicas of a cached block were lost" in record.getMessage():
            counts["restarts"] += 1
        if getattr(record, "is_iteration", False) and (stage := record.args[0]) != "start":
            counts[stage] += 1
            if inject_fault := fault_by_stage.pop(stage, None):
                inject_fault()
                counts["losses"] += 1
        return True

    logging.getLogger("spark_cf").filters = [observe_log_record]
    command_line = f"{command} --input {working_directory}/ratings.csv {FIT_FLAGS}"
    result = CliRunner().invoke(build_app(), command_line.split())
    print(result.output)
    return {"exitCode": result.exit_code, **counts}


train_report = run_with_faults(
    f"train --store {working_directory}/store --set exposureIter=2",
    exposure=kill_executors,
    ratings=wait_for_idle_executor_removal,
)
tune_report = run_with_faults(
    f"tune --algorithm gals --trials 1 --output {working_directory}/tuned.toml",
    exposure=kill_executors,
)
print(json.dumps([train_report, tune_report]))
