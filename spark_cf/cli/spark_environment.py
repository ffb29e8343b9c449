"""Detects whether the user has set up Spark, without importing PySpark."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# Hadoop's configuration counts, because `fs.defaultFS` decides where a plain path points.
_SPARK_VARIABLES = (
    "SPARK_REMOTE",
    "SPARK_CONF_DIR",
    "PYSPARK_SUBMIT_ARGS",
    "HADOOP_CONF_DIR",
    "YARN_CONF_DIR",
)


def is_under_spark_submit() -> bool:
    """Return whether spark-submit started this process."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def get_active_session() -> "SparkSession | None":
    """Return the active SparkSession. There can be none unless PySpark is already imported."""
    if "pyspark.sql" not in sys.modules:
        return None
    from pyspark.sql import SparkSession

    return SparkSession.getActiveSession()


def is_spark_configured() -> bool:
    """Return whether the process has a Spark driver, or the environment has Spark settings."""
    if is_under_spark_submit() or any(map(os.environ.get, _SPARK_VARIABLES)):
        return True
    spark_home = os.environ.get("SPARK_HOME")
    if spark_home and Path(spark_home, "conf", "spark-defaults.conf").exists():
        return True
    return get_active_session() is not None
