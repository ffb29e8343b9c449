"""Selection of the SparkSession, and of the backend for its type."""

from contextlib import suppress

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from spark_cf.spark.backend import SparkBackend
from spark_cf.spark.classic import ClassicBackend
from spark_cf.spark.compatibility import is_connect
from spark_cf.spark.connect import ConnectBackend


def get_backend(spark: SparkSession) -> SparkBackend:
    """Return the backend for `spark`.

    `ConnectBackend` also runs on a classic session; `python -m benchmarks.connect` compares them.
    """
    return ConnectBackend(spark) if is_connect(spark) else ClassicBackend(spark)


def get_or_create_session() -> SparkSession:
    """Return the active session, or create one.

    With an active Spark Connect session, `getOrCreate` alone would require its address again.
    """
    with suppress(PySparkRuntimeError):
        active_session = SparkSession.active()
        if is_connect(active_session):
            return active_session
    return SparkSession.builder.getOrCreate()
