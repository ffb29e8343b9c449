"""Writes progress and error messages to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from spark_cf.cli.spark_environment import is_under_spark_submit

_MIN_ITERATION_INTERVAL_SECONDS = 1


def print_to_stderr(line: str) -> None:
    """Print `line` to the standard error of the process that the user started."""
    if is_under_spark_submit():
        # spark-submit merges Python's standard error into its output, which would corrupt --json.
        from spark_cf.spark.internals import write_to_jvm_stderr

        if write_to_jvm_stderr(line):
            return
    print(line, file=sys.stderr, flush=True)


@contextmanager
def print_progress(start_time: float) -> Iterator[None]:
    """Print spark-cf's log, with the seconds since `start_time`, a value of `perf_counter`."""
    logger = logging.getLogger("spark_cf")
    handler = _ProgressHandler(start_time)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _ProgressHandler(logging.Handler):
    """Prints log records, and throttles those that report a training iteration."""

    def __init__(self, start_time: float) -> None:
        super().__init__()
        self._start_time = start_time
        self._last_iteration_time = start_time

    def emit(self, record: logging.LogRecord) -> None:
        current_time = time.perf_counter()
        if getattr(record, "is_iteration", False):
            if current_time - self._last_iteration_time < _MIN_ITERATION_INTERVAL_SECONDS:
                return
            self._last_iteration_time = current_time
        print_to_stderr(f"[{current_time - self._start_time:6.1f} s] {record.getMessage()}")
