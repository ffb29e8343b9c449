"""Runs two commands in two processes, and interleaves their file-system operations.

Each process asks for permission before each operation, so only one runs at a time and a schedule
is reproducible. Both are forked from the caller, which saves their imports and compilation.
"""

import json
import math
from dataclasses import dataclass, field
from multiprocessing import Pipe

from file_operations import intercept_file_operations
from forking import start_child, wait_for_child
from typer.testing import CliRunner

from spark_cf.cli.app import build_app

_APP = build_app()


@dataclass
class JobResult:
    """`operations` holds each (operation, path) that the job was allowed to start."""

    command_line: str
    operations: list[tuple[str, str]] = field(default_factory=list)
    exit_code: int | None = None
    report: dict = field(default_factory=dict)
    output: str = ""


def run_command(command_line, directory):
    """Run `command_line`, in which `@` stands for `directory`, on the store @store."""
    arguments = f"{command_line} --store @store --engine local --json".split()
    result = CliRunner().invoke(_APP, [word.replace("@", f"{directory}/") for word in arguments])
    report = json.loads(result.stdout or "{}")
    return JobResult(command_line, [], result.exit_code, report, result.output)


class SteppedJob:
    """A command in a child process, which is paused before a file-system operation."""

    def __init__(self, command_line, directory):
        self.result = JobResult(command_line)
        self._connection, child_connection = Pipe()

        def wait_for_permission(operation, path):
            child_connection.send((operation, path))
            child_connection.recv()

        def run_child():
            intercept_file_operations(wait_for_permission)
            child_connection.send(run_command(command_line, directory))

        self._process_id = start_child(run_child)
        child_connection.close()
        self._message = self._connection.recv()

    def run_operations(self, operation_count):
        """Let the job do `operation_count` more operations, or end if it has fewer."""
        operations = self.result.operations
        stop_count = len(operations) + operation_count
        while self.result.exit_code is None:
            if isinstance(self._message, JobResult):
                self.result = self._message
                self.result.operations = operations
                self._connection.close()
                assert wait_for_child(self._process_id) == 0
            elif len(operations) < stop_count:
                operations.append(self._message)
                self._connection.send(None)
                self._message = self._connection.recv()
            else:
                return


def run_schedule(command_lines, directory, schedule):
    """Run each (job index, operation count) of `schedule`, and then each job to its end."""
    jobs = [SteppedJob(command_line, directory) for command_line in command_lines]
    for job_index, operation_count in schedule:
        jobs[job_index].run_operations(operation_count)
    for job in jobs:
        job.run_operations(math.inf)
    return [job.result for job in jobs]
