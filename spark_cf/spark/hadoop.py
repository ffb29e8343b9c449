"""Path resolution that matches Spark's, on the file systems that Hadoop provides."""

from __future__ import annotations

import os
import re

from pyspark.sql import SparkSession

from spark_cf.files import Location, parse_scheme
from spark_cf.spark.compatibility import is_connect
from spark_cf.spark.internals import HadoopConfiguration


def resolve_location(spark: SparkSession, path: str | os.PathLike[str]) -> Location:
    """Return the location that `spark` would read for `path`.

    Local files bypass Hadoop, which is slower and rejects some file names.
    """
    path = os.fspath(path)
    if is_connect(spark):  # The client has no JVM, and a path with no scheme is on its own disk.
        return Location.from_path(path)
    configuration = HadoopConfiguration(spark)
    scheme = parse_scheme(path) or parse_scheme(configuration.get_default_uri())
    if scheme in ("file", None):
        return Location.from_path(path)
    filesystem = configuration.open_filesystem(path)
    if filesystem is None:  # PySpark ships no object store connectors, but pyarrow does.
        return Location.from_path(path)
    return Location(filesystem, filesystem.qualify_path(path))


def escape_glob(uri: str) -> str:
    """Escape the glob characters in `uri`, because Spark treats every path as a pattern."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", uri)
