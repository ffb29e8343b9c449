"""Starts spark-cf and spark-submit as child processes."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT_ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent
SPARK_CF = BIN_DIRECTORY / "spark-cf"
FAST_JVM_START_OPTION = "-XX:TieredStopAtLevel=1"
TIMEOUT_SECONDS = 300

# A child gets its own Py4J gateway, and the Spark of this virtual environment.
CHILD_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYSPARK_GATEWAY", "SPARK_HOME"))
} | {
    "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
    "SPARK_SUBMIT_OPTS": FAST_JVM_START_OPTION,
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
}


def start_process(*arguments, environment=CHILD_ENVIRONMENT):
    """Start a process in a new process group, with its output captured."""
    return subprocess.Popen(
        [str(argument) for argument in arguments],
        env=environment,
        text=True,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def wait_for_exit(process, exit_code=0):
    """Assert that `process` ends with `exit_code`, and return its stdout and stderr."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == exit_code, stdout + stderr
    return stdout, stderr


def run_process(*arguments, environment=CHILD_ENVIRONMENT, exit_code=0):
    """Run a process to its end, and return its stdout and stderr."""
    return wait_for_exit(start_process(*arguments, environment=environment), exit_code)
