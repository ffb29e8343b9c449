"""Every call of a private PySpark API or of the JVM, apart from those in `serializer.py`.

Py4J objects do not leave this module. Any PySpark release may change what it uses, so run the
tests before allowing a new Spark version. Apart from the error types and `collect_arrow_batches`,
everything here needs a classic session: a Spark Connect client has no JVM.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import RDD, Broadcast, SparkContext
from pyspark.errors import PySparkException
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame, SparkSession

from spark_cf.files import FileStatus, parse_scheme
from spark_cf.spark.serializer import SlicedSerializer

JavaError = Py4JJavaError
SPARK_ERRORS = (PySparkException, JavaError)

_HADOOP_PATH_CLASS = "org.apache.hadoop.fs.Path"
_MISSING_CONNECTOR_PATTERN = "UnsupportedFileSystem|ClassNotFound"


def get_error_message(error: BaseException) -> str:
    """Return the message of `error`. For a `JavaError`, omit the Java stack trace."""
    return str(error.java_exception if isinstance(error, JavaError) else error)


# The driver's JVM


def _get_java_class(name: str) -> Any:
    return getattr(SparkContext._jvm, name)


def attach_to_submitted_jvm() -> None:
    """Connect to spark-submit's JVM, so that `SparkConf()` returns the submitted properties."""
    SparkContext._ensure_initialized()


def disable_jvm_logging() -> None:
    """Turn off log4j in the attached JVM. Unlike `spark.log.level`, this takes effect at once."""
    spark_utils = getattr(_get_java_class("org.apache.spark.util.Utils$"), "MODULE$")
    spark_utils.initializeLogIfNecessary(False, True)
    spark_utils.setLogLevel(_get_java_class("org.apache.logging.log4j.Level").OFF)


def write_to_jvm_stderr(line: str) -> bool:
    """Write `line` to the JVM's standard error. Return False if no JVM is attached."""
    if SparkContext._jvm is None:
        return False
    _get_java_class("java.lang.System").err.println(line)
    return True


def collect_jvm_garbage() -> None:
    """Request a full garbage collection in the driver's JVM."""
    _get_java_class("java.lang.System").gc()


def get_driver_heap_bytes() -> int:
    """Return the maximum heap size of the driver's JVM."""
    return _get_java_class("java.lang.Runtime").getRuntime().maxMemory()


@lru_cache(1)
def get_driver_memory_bytes(context: SparkContext) -> int:
    """Return the physical memory of the driver's host, or the limit of its container.

    The JVM reads cgroup limits, which Python does not.
    """
    gateway: Any = context._gateway
    java_class = _get_java_class("java.lang.Class")
    java_object = _get_java_class("java.lang.Object")
    bean = _get_java_class("java.lang.management.ManagementFactory").getOperatingSystemMXBean()
    # Java's module system denies Py4J access to the implementing class, so use its interface.
    interface = java_class.forName("com.sun.management.OperatingSystemMXBean")
    # The deprecated method name is the one that Java 8 and 11 also have.
    method = interface.getMethod("getTotalPhysicalMemorySize", gateway.new_array(java_class, 0))
    return method.invoke(bean, gateway.new_array(java_object, 0))


# SparkContext


def _get_scala_context(context: Any) -> Any:
    return context._jsc.sc()


def is_context_stopped(context: SparkContext) -> bool:
    """Return whether `context.stop()` has been called."""
    return context._jsc is None


def get_executor_count(context: SparkContext) -> int:
    """Return the number of running executors, excluding the driver."""
    return _get_scala_context(context).getExecutorMemoryStatus().size() - 1


def is_io_encrypted(context: SparkContext) -> bool:
    """Return whether Spark encrypts the temporary files of `context`."""
    return context._encryption_enabled


def get_temp_directory(context: SparkContext) -> str:
    """Return the driver's directory under `spark.local.dir`, which Spark deletes on exit."""
    return context._temp_dir


class BroadcastWeakReference:
    """A weak reference to a broadcast's JVM object, which query plans hold unseen by Python."""

    def __init__(self, broadcast: Broadcast) -> None:
        self._reference = _get_java_class("java.lang.ref.WeakReference")(broadcast._jbroadcast)

    def is_cleared(self) -> bool:
        """Return whether the JVM has garbage-collected the broadcast."""
        return self._reference.refersTo(None)


# RDDs


def map_with_sliced_output(rdd: RDD, function: Callable[[int, Any], Any]) -> RDD:
    """Return `rdd.mapPartitionsWithIndex(function)`, serialized with `SlicedSerializer`."""
    mapped_rdd = rdd.mapPartitionsWithIndex(function)
    mapped_rdd._jrdd_deserializer = SlicedSerializer()
    return mapped_rdd


def zip_sliced_rdds(rdds: Sequence[RDD]) -> RDD:
    """Zip sliced `rdds` in the JVM. Each element is a list with one value from each RDD."""
    return _zip_java_rdds([rdd._jrdd for rdd in rdds], rdds[0].context)


def cross_sliced_rdds(left: RDD, right: RDD) -> RDD:
    """Return the Cartesian product of two sliced RDDs that have one value in each partition.

    `RDD.cartesian` would pair the individual slices. So each side's partitions are repeated once
    for each partition of the other side, and the two results are zipped.
    """
    context: Any = left.context

    def create_placeholder(rdd: RDD) -> Any:
        partition_count = rdd.getNumPartitions()
        return context._jsc.parallelize([0] * partition_count, partition_count)

    repeated_left = left._jrdd.cartesian(create_placeholder(right)).keys()
    repeated_right = create_placeholder(left).cartesian(right._jrdd).values()
    return _zip_java_rdds([repeated_left, repeated_right], context)


def _zip_java_rdds(java_rdds: list[Any], context: SparkContext) -> RDD:
    zipped_rdd = reduce(lambda left, right: left.zip(right), java_rdds)
    return RDD(zipped_rdd, context, SlicedSerializer(len(java_rdds)))


def wrap_in_union(rdd: RDD) -> RDD:
    """Return `rdd` as a JVM union with an empty RDD.

    A PythonRDD references its broadcasts even after a checkpoint. A union does not.
    """
    context: Any = rdd.context
    return RDD(rdd._jrdd.union(context._jsc.emptyRDD()), context, rdd._jrdd_deserializer)


def count_in_jvm(rdd: RDD) -> int:
    """Compute `rdd` and count its serialized elements, without sending them to Python."""
    return rdd._jrdd.count()


def create_rdd_releaser(rdd: RDD, checkpoint_directory: str | None) -> Callable[[], None]:
    """Return a function that unpersists `rdd` and deletes its files in `checkpoint_directory`.

    The function holds no reference to `rdd`.
    """
    scala_context = _get_scala_context(rdd.context)
    rdd_id = rdd.id()

    def release_rdd() -> None:
        # RDD.unpersist would log a warning about the truncated lineage.
        scala_context.unpersistRDD(rdd_id, False)
        if checkpoint_directory:
            path = _get_java_class(_HADOOP_PATH_CLASS)(checkpoint_directory, f"rdd-{rdd_id}")
            path.getFileSystem(scala_context.hadoopConfiguration()).delete(path, True)

    return release_rdd


# DataFrames


def to_arrow_batch_rdd(dataframe: Any) -> RDD[bytes]:
    """Return the rows of `dataframe` as serialized Arrow record batches, encoded in the JVM."""
    java_rdd = dataframe._jdf.toArrowBatchRdd().toJavaRDD()
    return RDD(java_rdd, dataframe.sparkSession.sparkContext, NoOpSerializer())


def collect_arrow_batches(dataframe: DataFrame) -> list[pa.RecordBatch]:
    """Collect `dataframe` as record batches. For Spark 3.5, which has no `toArrow`."""
    return dataframe._collect_as_arrow()  # type: ignore[operator]


# Hadoop


class HadoopConfiguration:
    """A snapshot of the Hadoop settings of a session, including its SQL-level overrides."""

    def __init__(self, spark: SparkSession) -> None:
        java_session: Any = spark._jsparkSession
        self._configuration = java_session.sessionState().newHadoopConf()

    def get_default_uri(self) -> str:
        """Return `fs.defaultFS`, against which Hadoop resolves a path with no scheme."""
        return self._configuration.get("fs.defaultFS")

    def open_filesystem(self, path: str) -> HadoopFileSystem | None:
        """Return the file system of `path`, or None if its connector is not on the classpath."""
        path_class = _get_java_class(_HADOOP_PATH_CLASS)
        try:
            java_filesystem = path_class(path).getFileSystem(self._configuration)
        except JavaError as error:
            if re.search(_MISSING_CONNECTOR_PATTERN, get_error_message(error)):
                return None
            raise
        return HadoopFileSystem(java_filesystem, path_class)


class HadoopFileSystem:
    """The `spark_cf.files.FileSystem` protocol on an `org.apache.hadoop.fs.FileSystem`."""

    def __init__(self, java_filesystem: Any, path_class: Any) -> None:
        self._filesystem = java_filesystem
        self._to_path = path_class

    def qualify_path(self, path: str) -> str:
        """Return `path` as an absolute URI with this file system's scheme and authority."""
        return self._filesystem.makeQualified(self._to_path(path)).toString()

    def get_s3_client_arguments(self, bucket: str) -> dict[str, str | None]:
        """Return the arguments of botocore's `create_client` that S3A's settings correspond to."""
        configuration = self._filesystem.getConf()

        def get_setting(name: str) -> str | None:
            bucket_value = configuration.get(f"fs.s3a.bucket.{bucket}.{name}")
            return bucket_value or configuration.get(f"fs.s3a.{name}") or None

        endpoint_url = get_setting("endpoint")
        if endpoint_url and "://" not in endpoint_url:
            scheme = "http" if get_setting("connection.ssl.enabled") == "false" else "https"
            endpoint_url = f"{scheme}://{endpoint_url}"
        return {
            "endpoint_url": endpoint_url,
            "region_name": get_setting("endpoint.region"),
            "aws_access_key_id": get_setting("access.key"),
            "aws_secret_access_key": get_setting("secret.key"),
            "aws_session_token": get_setting("session.token"),
        }

    def get_status(self, uri: str) -> FileStatus | None:
        path = self._to_path(uri)
        if not self._filesystem.exists(path):
            return None
        return _convert_status(self._filesystem.getFileStatus(path))

    def list_directory(self, uri: str) -> list[FileStatus]:
        return list(map(_convert_status, self._filesystem.listStatus(self._to_path(uri))))

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        with closing(self._filesystem.open(self._to_path(uri))) as stream:
            stream.seek(start)
            return bytes(stream.readNBytes(size))

    def download(self, uri: str, local_path: Path) -> None:
        source = self._to_path(uri)
        destination = self._to_path(f"file:{local_path}")
        # delSrc=False, and useRawLocalFileSystem=True so that no .crc files are written.
        self._filesystem.copyToLocalFile(False, source, destination, True)

    def upload(self, local_path: Path, uri: str) -> None:
        source = self._to_path(f"file:{local_path}")
        # delSrc=False, overwrite=True.
        self._filesystem.copyFromLocalFile(False, True, source, self._to_path(uri))

    def create_if_absent(self, uri: str, content: bytes) -> None:
        builder = self._filesystem.createFile(self._to_path(uri)).recursive().overwrite(False)
        # S3A makes this a conditional write from Hadoop 3.4.2.
        builder = builder.opt("fs.option.create.conditional.overwrite", "true")
        try:
            with closing(builder.build()) as stream:
                stream.write(content)
        except JavaError:
            if not self.get_status(uri):
                raise

    def is_being_written(self, uri: str) -> bool:
        filesystem = self._filesystem
        path = self._to_path(uri)
        if parse_scheme(uri) == "viewfs":
            path = filesystem.resolvePath(path)
            filesystem = path.getFileSystem(filesystem.getConf())
        return parse_scheme(path.toString()) == "hdfs" and not filesystem.isFileClosed(path)

    def rename(self, uri: str, target_uri: str) -> bool:
        return bool(self._filesystem.rename(self._to_path(uri), self._to_path(target_uri)))

    def create_directory(self, uri: str) -> None:
        self._filesystem.mkdirs(self._to_path(uri))

    def delete(self, uri: str) -> None:
        self._filesystem.delete(self._to_path(uri), True)  # recursive=True


def _convert_status(java_status: Any) -> FileStatus:
    return FileStatus(
        name=java_status.getPath().getName(),
        is_directory=java_status.isDirectory(),
        size=java_status.getLen(),
        modified_ms=java_status.getModificationTime(),
    )
