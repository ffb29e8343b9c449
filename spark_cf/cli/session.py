"""Starts a command's SparkSession: in a new JVM, in spark-submit's, or on a Connect server."""

import logging
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyspark
from pyspark import SparkConf
from pyspark.sql import SparkSession

from spark_cf.cli.spark_environment import is_under_spark_submit
from spark_cf.cli.submit_properties import validate_submit_properties
from spark_cf.engine.local_backend import get_physical_memory
from spark_cf.errors import InputError, SparkCFError
from spark_cf.spark.compatibility import require_supported_version
from spark_cf.spark.internals import attach_to_submitted_jvm, disable_jvm_logging
from spark_cf.spark.resources import is_local_master

# pandas writes nanosecond timestamps, which Spark otherwise refuses to read.
_NANOSECONDS_PROPERTY = "spark.sql.legacy.parquet.nanosAsLong"
_LOG_LEVEL_PROPERTY = "spark.log.level"
# The user's own properties override all the defaults in this module.
_DEFAULT_PROPERTIES = {
    "spark.ui.showConsoleProgress": "false",
    _NANOSECONDS_PROPERTY: "true",
    "spark.python.sql.dataFrameDebugging.enabled": "false",  # It slows every DataFrame call.
}
_ADDRESS_PROPERTIES = (
    "spark.driver.host",
    "spark.driver.bindAddress",
    "spark.connect.grpc.binding.address",
)
_PYSPARK_LOGGERS = ("SQLQueryContextLogger", "DataFrameQueryContextLogger", "py4j")
_CONNECT_TIMEOUT_SECONDS = 30
_MIN_DRIVER_MEMORY_MIB = 1024
_DRIVER_MEMORY_DIVISOR = 3  # The JVM gets a third of physical memory.
_SHUFFLE_PARTITIONS_PER_CORE = 4
_MAX_JVM_OUTPUT_CHARACTERS = 2000
_STDERR_DESCRIPTOR = 2


def start_session(command: str, properties: dict[str, str], verbose: bool) -> SparkSession:
    """Return the active SparkSession, or start one for `command` with `properties`.

    Unless `verbose` is set, Spark's log is turned off.

    Raises:
        SparkCFError: If Spark's version is unsupported, or Java or the server is unavailable.
        InputError: If one of `properties` cannot take effect.
    """
    remote_address = properties.get("spark.remote") or os.environ.get("SPARK_REMOTE")
    require_supported_version(pyspark.__version__, over_connect=bool(remote_address))
    if active_session := SparkSession.getActiveSession():
        return active_session

    defaults = _DEFAULT_PROPERTIES | {"spark.app.name": f"spark-cf {command}"}
    if not verbose:
        defaults[_LOG_LEVEL_PROPERTY] = "OFF"
        _disable_pyspark_logging()
    if remote_address and remote_address.startswith("sc://"):
        return _connect_to_server(remote_address, properties)
    if is_under_spark_submit() and not remote_address:
        return _start_submitted_session(defaults, properties)

    _require_java()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    master = remote_address or properties.get("spark.master", "local")
    with nullcontext() if verbose else _capture_jvm_stderr():
        return _create_session(defaults | _get_launch_defaults(master) | properties)


def _create_session(properties: dict[str, str]) -> SparkSession:
    return SparkSession.builder.config(map=dict(properties)).getOrCreate()


def _disable_pyspark_logging() -> None:
    warnings.filterwarnings("ignore", module="pyspark")  # such as its warning about pandas 3
    for logger_name in _PYSPARK_LOGGERS:
        logging.getLogger(logger_name).disabled = True


def _start_submitted_session(defaults: dict[str, str], properties: dict[str, str]) -> SparkSession:
    """Create a session in spark-submit's JVM, whose own properties take precedence."""
    attach_to_submitted_jvm()
    submitted_properties = dict(SparkConf().getAll())
    validate_submit_properties(properties, submitted_properties)
    new_properties = {
        key: value
        for key, value in (defaults | properties).items()
        if key not in submitted_properties
    }
    if new_properties.get(_LOG_LEVEL_PROPERTY) == "OFF":
        # The property would take effect only after the start-up log, and prints a notice.
        del new_properties[_LOG_LEVEL_PROPERTY]
        disable_jvm_logging()
    return _create_session(new_properties)


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    search_path = os.path.join(java_home, "bin") if java_home else None
    if not shutil.which("java", path=search_path):
        raise SparkCFError("Java was not found. Install Java 17 or newer, or set JAVA_HOME.")


def _get_launch_defaults(master: str) -> dict[str, str]:
    """Return the default properties of a JVM that this process launches."""
    memory_mib = get_physical_memory() // _DRIVER_MEMORY_DIVISOR // 2**20
    defaults = {
        "spark.driver.memory": f"{max(_MIN_DRIVER_MEMORY_MIB, memory_mib)}m",
        "spark.ui.enabled": "false",
        # MLlib's ALS, which `compare` runs, recurses deeply.
        "spark.driver.defaultJavaOptions": "-Xss16m",
    }
    if is_local_master(master):
        core_count = os.cpu_count() or 1
        defaults |= dict.fromkeys(_ADDRESS_PROPERTIES, "127.0.0.1")
        # Over TCP, each Python task waits twice for a delayed acknowledgement, 40 ms each time.
        defaults["spark.python.unix.domain.socket.enabled"] = "true"
        defaults["spark.python.unix.domain.socket.dir"] = "/tmp"  # A socket's path must be short.
        defaults["spark.sql.shuffle.partitions"] = str(_SHUFFLE_PARTITIONS_PER_CORE * core_count)
    return defaults


def _connect_to_server(address: str, properties: dict[str, str]) -> SparkSession:
    _require_reachable_server(address)
    spark = SparkSession.builder.remote(address).getOrCreate()
    for key, value in ({_NANOSECONDS_PROPERTY: "true"} | properties).items():
        if key == "spark.remote" or spark.conf.get(key, None) == value:
            continue
        if not spark.conf.isModifiable(key):
            raise InputError(f"{key} cannot be set over Spark Connect. Set it on the server.")
        spark.conf.set(key, value)
    return spark


def _require_reachable_server(address: str) -> None:
    """Fail after a short timeout. PySpark would silently retry a wrong address for ten minutes."""
    try:
        import grpc
        from pyspark.sql.connect.client import DefaultChannelBuilder
    except ImportError as error:
        raise SparkCFError(f"Spark Connect needs spark-cf[connect]: {error}") from None
    try:
        channel_builder = DefaultChannelBuilder(address)
        with channel_builder.toChannel() as channel:
            grpc.channel_ready_future(channel).result(_CONNECT_TIMEOUT_SECONDS)
    except ValueError:  # Its message may contain an access token, so it is not shown.
        raise InputError("The Spark Connect address must have the form sc://host:15002.") from None
    except grpc.FutureTimeoutError:
        raise SparkCFError(
            f"No Spark Connect server responded at {channel_builder.endpoint} within "
            f"{_CONNECT_TIMEOUT_SECONDS} seconds."
        ) from None


@contextmanager
def _capture_jvm_stderr() -> Iterator[None]:
    """Redirect standard error to a temporary file, whose end is shown if the block fails.

    A JVM that is launched in the block inherits the file, and writes to it until it exits.
    """
    original_descriptor = os.dup(_STDERR_DESCRIPTOR)
    with tempfile.TemporaryFile("w+") as capture_file:
        os.dup2(capture_file.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        except Exception as error:
            capture_file.seek(0)
            jvm_output = capture_file.read()[-_MAX_JVM_OUTPUT_CHARACTERS:].strip()
            raise SparkCFError(
                f"Spark did not start (it needs Java 17 or newer). {error}\n{jvm_output}"
            ) from None
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)
