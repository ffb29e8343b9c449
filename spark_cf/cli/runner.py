"""Runs one command on the selected engine, and produces its output, reports and exit code."""

from __future__ import annotations

import json
import logging
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from spark_cf.cli.commands import load_command
from spark_cf.cli.config import Invocation
from spark_cf.cli.engine_selection import should_use_spark
from spark_cf.cli.job import CommandResult, Job
from spark_cf.cli.progress import print_progress, print_to_stderr
from spark_cf.cli.report_file import write_report_file
from spark_cf.cli.spark_environment import get_active_session, is_under_spark_submit
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import HeldError, SparkCFError, create_unknown_name_error
from spark_cf.files import Location
from spark_cf.io.distributed_reader import SparkRequiredError

logger = logging.getLogger("spark_cf")

_MAX_ERROR_LINES = 2
_MAX_ERROR_CHARACTERS = 600
# An exception in a Java stack trace, or at the end of a Python worker's traceback.
_CAUSE_PATTERN = re.compile(
    r"^(?:Caused by: )?([\w.$]*(?:Error|Exception): (?!Traceback).+)$", re.MULTILINE
)


def run_invocation(invocation: Invocation) -> int:
    """Run the command, print its result, and return its exit code.

    A SparkSession that the command starts is stopped; one that was already active is not.
    """
    had_active_session = get_active_session() is not None
    exit_code = _CommandRunner(invocation).run_and_report()
    if not had_active_session and (session := get_active_session()):
        session.stop()
    return exit_code


def report_usage_error(command: str, report_path: str, error: SparkCFError) -> None:
    """Write the `--report` file of a command whose flags or configuration are invalid."""
    report = {"command": command, "error": str(error), "exitCode": error.exit_code}
    _try_write_report_file(report_path, report)


class _CommandRunner:
    """Runs a command, and accumulates its report."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._start_time = time.perf_counter()
        self._job: Job | None = None
        self._report: dict[str, Any] = {
            "command": invocation.command,
            "started": datetime.now(UTC).isoformat(),
        }

    def run_and_report(self) -> int:
        invocation = self._invocation
        result = None
        rejections = []
        try:
            with print_progress(self._start_time):
                result = self._run_on_selected_engine()
            self._report |= result
            rejections = _format_gate_rejections(result)
            exit_code = HeldError.exit_code if rejections else 0
        except Exception as error:
            exit_code = self._handle_error(error)

        self._report |= {"exitCode": exit_code, "seconds": self._get_elapsed_seconds()}
        self._save_store_report()
        report_path = invocation.report_path
        if report_path and not _try_write_report_file(report_path, self._report):
            exit_code = exit_code or SparkCFError.exit_code
        if result is not None:
            self._print_result(result)
        for message in rejections:
            print_to_stderr(message)
        return exit_code

    def _run_on_selected_engine(self) -> CommandResult:
        invocation = self._invocation
        if invocation.settings:
            _validate_settings(invocation)
        if not should_use_spark(invocation):
            try:
                return self._run_job(_create_local_job(invocation), "local")
            except SparkRequiredError as error:
                if invocation.engine == "local":
                    raise
                logger.info("%s Restarting on Spark.", error.args[0])
        job = _start_spark_job(invocation)
        self._report["sparkSeconds"] = self._get_elapsed_seconds()
        return self._run_job(job, "spark")

    def _run_job(self, job: Job, engine: str) -> CommandResult:
        self._job = job
        self._report["engine"] = engine
        if report_path := self._invocation.report_path:
            # If this process is killed, an earlier run's report must not be mistaken for its own.
            write_report_file(job.backend.locate(report_path), self._report | {"exitCode": None})
        return job.run_command(load_command(self._invocation.command))

    def _handle_error(self, error: Exception) -> int:
        """Print `error`, add it to the report, and return its exit code."""
        if isinstance(error, SparkCFError):
            self._report["error"] = str(error)
            print_to_stderr(f"Error: {error}")
            return error.exit_code
        self._report["error"] = summary = _summarise_error(error)
        if self._invocation.verbose:
            print_to_stderr("".join(traceback.format_exception(error)))
        else:
            print_to_stderr(f"Error: {summary}\nRun again with --verbose for the stack trace.")
        return SparkCFError.exit_code

    def _save_store_report(self) -> None:
        if self._job is None:
            return
        try:
            self._job.save_report(self._report)
        except Exception as error:  # A job that only scores may have no write access to the store.
            print_to_stderr(f"No report was written to the store: {_summarise_error(error)}")

    def _print_result(self, result: CommandResult) -> None:
        if self._invocation.as_json:
            print(json.dumps(self._report))
        else:
            from spark_cf.cli.formatting import print_result  # Rich is slow to import.

            print_result(result)

    def _get_elapsed_seconds(self) -> float:
        return round(time.perf_counter() - self._start_time, 2)


def _validate_settings(invocation: Invocation) -> None:
    """Raise InputError for an unknown setting or an invalid value, before any data is read."""
    from spark_cf.algorithms.registry import ALGORITHMS

    algorithm_name = getattr(invocation.options, "algorithm", None)
    algorithms = [ALGORITHMS[algorithm_name]] if algorithm_name else ALGORITHMS.values()
    settings_class_by_name: dict[str, Any] = {}
    for algorithm in algorithms:
        for name in algorithm.settings_class.model_fields:
            settings_class_by_name.setdefault(name, algorithm.settings_class)
    for name, value in invocation.settings.items():
        if name not in settings_class_by_name:
            raise create_unknown_name_error("setting", name, settings_class_by_name)
        # The valid solvers depend on the algorithm, whose default depends on the input.
        if algorithm_name or name != "solver":
            settings_class_by_name[name].validate_value(name, value)


def _create_local_job(invocation: Invocation) -> Job:
    if is_under_spark_submit():
        from spark_cf.spark.internals import attach_to_submitted_jvm

        attach_to_submitted_jvm()  # `print_to_stderr` writes through it.
    return Job(LocalBackend(), invocation)


def _start_spark_job(invocation: Invocation) -> Job:
    """Start Spark, and import the command's code on another thread in the meantime."""
    from spark_cf.cli.session import start_session

    # Both threads need pandas, and two threads must not import one package concurrently.
    import_module("pandas")
    with ThreadPoolExecutor(max_workers=1) as executor:
        preloading = executor.submit(_preload_command, invocation.command)
        spark = start_session(invocation.command, invocation.spark_properties, invocation.verbose)
    preloading.result()
    from spark_cf.cli.spark_job import SparkJob

    return SparkJob(spark, invocation)


def _preload_command(command: str) -> None:
    """Import the modules that `command` needs on Spark, and initialise numba's compiler."""
    import numpy as np

    from spark_cf.kernels.hashing import compute_group_offsets

    import_module("spark_cf.cli.spark_job")
    load_command(command)
    compute_group_offsets(np.zeros(1, np.uint32), 1)  # The first kernel call loads the compiler.


def _try_write_report_file(path: str, report: dict[str, Any]) -> bool:
    """Write the `--report` file and return True, or print why that failed and return False."""
    try:
        write_report_file(_locate_report_file(path, report["command"]), report)
    except Exception as error:
        if str(error) != report.get("error"):
            print_to_stderr(f"No report was written to {path}: {_summarise_error(error)}")
        return False
    return True


def _locate_report_file(path: str, command: str) -> Location:
    """Resolve `path` through Spark if there is a driver: only it knows a cluster's file systems."""
    spark = get_active_session()
    if spark is None and not is_under_spark_submit():
        return Location.from_path(path)
    from spark_cf.cli.session import start_session
    from spark_cf.spark.hadoop import resolve_location

    return resolve_location(spark or start_session(command, {}, verbose=False), path)


def _format_gate_rejections(result: CommandResult) -> list[str]:
    """Return a message for a model that the gate rejected, or for each batch that it held."""
    gate_report = result.get("gate")
    if gate_report and not gate_report["passed"]:
        return [f"{gate_report['reason']} It was not published; --force would publish it."]
    return [
        f"Held {name}: {reason} Correct it, or run again with --accept or --set-aside and its name."
        for name, reason in result.get("held", {}).items()
    ]


def _summarise_error(error: Exception) -> str:
    """Return the first lines of the error's message and its root cause, without stack traces."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    summary = " ".join(lines[:_MAX_ERROR_LINES])[:_MAX_ERROR_CHARACTERS] or type(error).__name__
    causes = _CAUSE_PATTERN.findall("\n".join(lines[_MAX_ERROR_LINES:]))
    if causes and causes[-1] not in summary:
        return f"{summary} Caused by: {causes[-1][:_MAX_ERROR_CHARACTERS]}"
    return summary
