"""Spark's implementation of `DistributedReader`, and of `SourceRows` on a DataFrame."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, reduce

import pyarrow as pa
from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from spark_cf.engine.placement import MAX_DRIVER_RATINGS
from spark_cf.errors import InputError
from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.files import Location
from spark_cf.io.csv_dialect import SAMPLE_ROWS
from spark_cf.io.distributed_reader import DistributedReader
from spark_cf.io.input_splits import (
    InputSplit,
    ParsedChunk,
    Scan,
    TextReadMode,
    create_typed_parser,
    parse_splits,
    wrap_read_errors,
)
from spark_cf.io.json_scan import INVALID_JSON_MESSAGE
from spark_cf.io.parse_statistics import ParseStatistics
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.source_rows import Signature, SourceRows
from spark_cf.io.sources import MISSING_CONNECTOR_PATTERN, LocatedFile, SourceFile
from spark_cf.io.task_input import (
    CORRUPT_RECORD_COLUMN,
    FILE_COLUMN,
    bind_splits,
    drop_statistics,
    pickle_statistics,
    select_splits,
    separate_corrupt_records,
)
from spark_cf.spark.backend import disable_batch_byte_limit
from spark_cf.spark.compatibility import collect_as_arrow, get_task_arrow_schema
from spark_cf.spark.connect import ConnectBackend
from spark_cf.spark.dataframes import (
    DataFrameRowSource,
    quote_column,
    require_server_access,
    to_spark_dataframe,
)
from spark_cf.spark.hadoop import escape_glob
from spark_cf.spark.internals import SPARK_ERRORS, JavaError, get_error_message
from spark_cf.spark.sessions import get_backend

_MAX_SINGLE_HOST_ROWS = 16_000_000  # In local mode, the rows end up on this host in any case.
_BYTES_PER_TASK = 64 * 2**20
_READER_OPTIONS = {
    # Hadoop's checksummed local file system rejects a name with a colon, and a file edited by hand.
    "fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    "fs.file.impl.disable.cache": "true",
    # `SourceFile.partition_values` replaces Spark's partition discovery.
    "recursiveFileLookup": "true",
    "mergeSchema": "true",
    "columnNameOfCorruptRecord": CORRUPT_RECORD_COLUMN,
}
_HINTS_BY_ERROR_PATTERN = {
    r"TIMESTAMP\(NANOS": ". Set spark.sql.legacy.parquet.nanosAsLong=true in the Spark session, "
    "or write the file with coerce_timestamps='us'.",
    "S3AFileSystem not found|No FileSystem for scheme": ". Spark must read this input itself, and "
    "needs a connector in spark.jars.packages: for S3, hadoop-aws, with s3a:// in the path.",
}
_UNREADABLE_FILE_ERROR = re.compile(
    r"FAILED_READ_FILE|FILE_FOOTER|MERGE_SCHEMAS|UnsupportedFileSystemException|FILE_LENGTH"
    r"|S3AFileSystem not found|AccessControlException|EOFException|ZipException"
    r"|not a gzip file|Permission denied"
)


class SparkSourceRows(DataFrameRowSource, SourceRows):
    """Rows in a Spark DataFrame."""

    def __init__(self, dataframe: DataFrame) -> None:
        super().__init__(dataframe)
        self.dataframe = dataframe

    def get_local_table(self) -> None:
        return None

    def count_rows(self) -> int:
        return self.dataframe.count()

    def select(self, columns: Mapping[str, str | None]) -> SourceRows:
        expressions = [
            (F.lit(None).cast("double") if name is None else quote_column(name)).alias(new_name)
            for new_name, name in columns.items()
        ]
        return SparkSourceRows(self.dataframe.select(*expressions))

    def distinct(self) -> SourceRows:
        return SparkSourceRows(self.dataframe.distinct())

    def aggregate_min(self, key_column: str, value_column: str) -> SourceRows:
        minimum = F.min(value_column).alias(value_column)
        return SparkSourceRows(self.dataframe.groupBy(key_column).agg(minimum))

    def select_latest_source(self, id_column: str) -> SourceRows:
        # Rows with no id bypass the window, which would send them all to one task.
        has_id = F.col(id_column).isNotNull()
        latest_source = F.max(SOURCE_INDEX_COLUMN).over(Window.partitionBy(id_column))
        is_latest = F.col(SOURCE_INDEX_COLUMN) == latest_source
        identified_rows = self.dataframe.where(has_id).withColumn("is_latest", is_latest)
        latest_rows = identified_rows.where("is_latest").drop("is_latest")
        return SparkSourceRows(latest_rows.union(self.dataframe.where(~has_id)))

    def count_signatures(self) -> dict[Signature, int]:
        is_shared = F.array_min("sources") < F.array_max("sources")
        counts = self._group_distinct_rows().where(is_shared).groupBy("signature").count()
        return {Signature.parse(signature): count for signature, count in counts.collect()}

    def repeat_distinct_rows(self, repeat_counts: Mapping[Signature, int]) -> SourceRows:
        count_table = pa.table(
            {
                "signature": list(map(str, repeat_counts)),
                "repeat_count": pa.array(repeat_counts.values(), pa.int32()),
            }
        )
        counts = to_spark_dataframe(self.dataframe.sparkSession, count_table)
        groups = self._group_distinct_rows().join(F.broadcast(counts), "signature", "left")
        repeats = F.array_repeat(F.lit(0), F.coalesce("repeat_count", F.size("sources")))
        repeated_rows = groups.select(*self.role_columns, F.explode(repeats))
        return SparkSourceRows(repeated_rows.select(self.role_columns))

    def _group_distinct_rows(self) -> DataFrame:
        """Return the distinct rows, with the columns sources and signature."""
        sources = F.sort_array(F.collect_list(SOURCE_INDEX_COLUMN)).alias("sources")
        is_timed = F.col("timestamp").isNotNull() if "timestamp" in self.columns else F.lit(False)
        source_strings = F.col("sources").cast("array<string>")
        signature = F.concat_ws(",", is_timed.cast("string"), source_strings)
        groups = self.dataframe.groupBy(self.role_columns).agg(sources)
        return groups.withColumn("signature", signature)


def to_dataframe(spark: SparkSession, rows: SourceRows) -> DataFrame:
    """Return `rows` as a DataFrame, wherever they are."""
    if isinstance(rows, SparkSourceRows):
        return rows.dataframe
    return to_spark_dataframe(spark, rows.get_local_table())


def get_catalog_hint(spark: SparkSession, table: str) -> str:
    """Return what to configure if the catalog of `table` ends with the session, or else ""."""
    catalogs = (table.split(".")[0], spark.catalog.currentCatalog())
    if spark.conf.get("spark.sql.catalogImplementation") == "hive" or any(
        spark.conf.get(f"spark.sql.catalog.{name}", None) not in (None, "builtin")
        for name in catalogs
    ):
        return ""
    return (
        " This Spark session has no persistent catalog. For a Hive metastore, set "
        "spark.sql.catalogImplementation to hive, under [spark] in --config or with --conf, and "
        "point SPARK_CONF_DIR at its hive-site.xml. For another, set spark.sql.catalog.NAME."
    )


class SparkSourceReader(DistributedReader):
    """Reads and validates sources in the tasks of a classic or Connect session."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark
        self._backend = get_backend(spark)

    @property
    def max_driver_rows(self) -> int:
        return _MAX_SINGLE_HOST_ROWS if self._backend.is_single_host else MAX_DRIVER_RATINGS

    def has_table(self, name: str) -> bool:
        # Spark raises on a three-part name whose first part is no catalog, such as ratings.csv.gz.
        catalog = name.split(".")[0]
        needs_catalog = name.count(".") == 2 and catalog != "spark_catalog"
        if needs_catalog and not self._spark.conf.get(f"spark.sql.catalog.{catalog}", None):
            return False
        return self._spark.catalog.tableExists(name)

    def get_catalog_hint(self, name: str) -> str:
        return get_catalog_hint(self._spark, name)

    def scan_table(self, table: SourceFile, request: ReadRequest) -> Scan | None:
        try:
            if table.table_format == "catalog":
                dataframe = self._spark.table(table.uri)
            else:
                reader = self._spark.read.format(table.table_format)
                if table.table_version is not None:
                    reader = reader.option("versionAsOf", table.table_version)
                dataframe = reader.load(table.uri)
            return _scan_dataframe("table", dataframe, [table], request)
        except Exception as error:  # Its class depends on the connector and the kind of session.
            if not re.search(MISSING_CONNECTOR_PATTERN, str(error)):
                raise
        return None

    def scan_files(
        self, file_format: str, files: list[LocatedFile], multiline: bool, request: ReadRequest
    ) -> Scan | None:
        dataframe = self._load_files(file_format, [location for location, _ in files], multiline)
        if not dataframe.columns:
            return None
        with wrap_read_errors(files[0].file):
            if dataframe.columns == [CORRUPT_RECORD_COLUMN]:
                raise InputError(INVALID_JSON_MESSAGE)
            return _scan_dataframe(file_format, dataframe, [file for _, file in files], request)

    def scan_text(
        self, mode: TextReadMode, splits: list[InputSplit], locations: list[Location]
    ) -> Scan:
        spark_format = "binaryFile" if mode is TextReadMode.WHOLE_FILES else "text"
        dataframe = self._load_files(spark_format, locations)
        content = F.col(dataframe.columns[-1]).cast("binary").alias("content")
        file_path = _create_file_column(len(locations))
        if mode is not TextReadMode.ORDERED_LINES:
            return Scan("csv", splits, dataframe.select(content, file_path))
        # A record may span Spark's file splits, so each file goes to one task.
        line_id = F.monotonically_increasing_id().alias("line_id")
        lines = dataframe.select(content, file_path, "_metadata.file_block_start", line_id)
        lines = lines.repartition(FILE_COLUMN)
        lines = lines.sortWithinPartitions(FILE_COLUMN, "file_block_start", "line_id")
        return Scan("csv", splits, lines.select("content", FILE_COLUMN))

    def _load_files(
        self, spark_format: str, locations: list[Location], multiline: bool = False
    ) -> DataFrame:
        hint = f"Only Spark reads {spark_format.upper()}; CSV and Parquet would be uploaded."
        require_server_access(self._spark, locations, hint)
        reader = self._spark.read.options(**_READER_OPTIONS, multiLine=multiline)
        return reader.load([escape_glob(location.uri) for location in locations], spark_format)

    def can_run_in_tasks(self, scan: Scan) -> bool:
        # Over Spark Connect, tasks cannot open the client's files.
        return scan.dataframe is not None or not isinstance(self._backend, ConnectBackend)

    def validate_in_tasks(self, scan: Scan, day_first: bool) -> ParseStatistics:
        schema = pa.schema({"result": pa.binary()})
        with disable_batch_byte_limit(self._spark):
            rows = self._parse_in_tasks(scan, day_first, pickle_statistics, schema).collect()
        statistics = ParseStatistics()
        for row in rows:
            result = pickle.loads(row[0])
            if isinstance(result, InputError):
                raise result
            statistics += result
        return statistics

    def read_rows(self, scans: list[Scan], schema: pa.Schema, day_first: bool) -> SourceRows:
        dataframes = (self._read_scan(scan, schema, day_first) for scan in scans)
        return SparkSourceRows(reduce(lambda left, right: left.union(right), dataframes))

    def _read_scan(self, scan: Scan, schema: pa.Schema, day_first: bool) -> DataFrame:
        backend = self._backend
        if isinstance(backend, ConnectBackend) and not self.can_run_in_tasks(scan):
            tables = drop_statistics(parse_splits(scan.splits, day_first))
            typed_tables = (table.select(schema.names).cast(schema) for table in tables)
            uploaded_tables = backend.upload_tables(typed_tables, schema)
            return backend.create_dataframe(uploaded_tables, from_arrow_schema(schema))
        return self._parse_in_tasks(scan, day_first, drop_statistics, schema)

    def _parse_in_tasks(
        self,
        scan: Scan,
        day_first: bool,
        map_chunks: Callable[[Iterator[ParsedChunk]], Iterable[pa.Table]],
        schema: pa.Schema,
    ) -> DataFrame:
        """Return the tables that `map_chunks` makes of each task's chunks, cast to `schema`."""
        splits = scan.splits
        if scan.dataframe is not None:
            task_input = scan.dataframe
            get_task_splits = partial(bind_splits, splits)
        else:
            task_count = max(self._backend.cores, scan.byte_count // _BYTES_PER_TASK)
            task_input = self._spark.range(len(splits), numPartitions=min(len(splits), task_count))
            get_task_splits = partial(select_splits, splits)
        task_schema = get_task_arrow_schema(self._spark, from_arrow_schema(schema))

        def parse_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for table in map_chunks(parse_splits(get_task_splits(batches), day_first)):
                typed_table = table.select(task_schema.names).cast(task_schema)
                yield from filter(len, typed_table.to_batches())

        return task_input.mapInArrow(parse_partition, from_arrow_schema(task_schema))

    @contextmanager
    def wrap_errors(self, source_name: str) -> Iterator[None]:
        try:
            yield
        except SPARK_ERRORS as error:
            is_input_error = isinstance(error, AnalysisException | IllegalArgumentException)
            if not (is_input_error or _UNREADABLE_FILE_ERROR.search(str(error))):
                raise
            message = get_error_message(error)
            hints = (
                hint
                for pattern, hint in _HINTS_BY_ERROR_PATTERN.items()
                if re.search(pattern, message)
            )
            raise InputError(
                f"Cannot read {source_name}: {message.splitlines()[0]}{next(hints, '')}"
            ) from error

    def ignore_access_errors(self) -> AbstractContextManager[None]:
        return suppress(JavaError)


def _create_file_column(file_count: int) -> Column:
    # A path takes more bytes than the rest of its row, so it is omitted for a single file.
    return (F.col("_metadata.file_path") if file_count > 1 else F.lit("")).alias(FILE_COLUMN)


def _scan_dataframe(
    file_format: str, dataframe: DataFrame, files: list[SourceFile], request: ReadRequest
) -> Scan:
    """Infer the roles from the first rows of `dataframe`, and scan the columns that have one."""
    # Arrow cannot represent some of Spark's types, and only a catalogue accepts arrays.
    nested_pattern = "(?<!^array)<" if request.is_catalogue else "<"
    unsupported_type = re.compile(f"{nested_pattern}|interval|variant|vector")
    columns = {
        name: F.lit(b"") if unsupported_type.search(type_name) else quote_column(name)
        for name, type_name in dataframe.dtypes
    }
    metadata_columns = [_create_file_column(len(files))]
    if CORRUPT_RECORD_COLUMN in columns:
        metadata_columns.append(columns.pop(CORRUPT_RECORD_COLUMN).cast("binary"))
    # The literal keeps the query valid if there is no other column.
    sample = collect_as_arrow(dataframe.select(*columns.values(), F.lit(0)).limit(SAMPLE_ROWS))
    parser = create_typed_parser(sample.to_batches(), list(columns), files[0], request)
    role_columns = [columns[name].alias(key) for key, name in parser.projection.items()]
    splits = [InputSplit(file, parser, separate_corrupt_records) for file in files]
    return Scan(file_format, splits, dataframe.select(*role_columns, *metadata_columns))
