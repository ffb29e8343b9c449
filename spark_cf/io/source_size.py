"""Estimates from file metadata whether, and in how much memory, a source can be read locally."""

import os
from dataclasses import dataclass

import pyarrow as pa

from spark_cf.errors import InputError
from spark_cf.files import Location, parse_scheme
from spark_cf.io import movielens
from spark_cf.io.csv_parser import get_codec
from spark_cf.io.json_scan import HADOOP_ONLY_EXTENSIONS
from spark_cf.io.options import ReadOptions
from spark_cf.io.sources import (
    SIGNATURE_BYTES,
    LocatedFile,
    list_files,
    match_entries,
    match_signature,
    may_be_table,
)

_MEMORY_BYTES_PER_ROW = 64
# Bytes of memory for each byte of a file.
_TEXT_EXPANSION = 3
_JSON_ARRAY_EXPANSION = 8  # An array is decoded whole, into Python objects.
_DELTA_EXPANSION = 12
_COMPRESSION_RATIO = 5


@dataclass(frozen=True)
class SourceEstimate:
    """Whether `LocalBackend` can read a source, and roughly the peak memory of reading it."""

    is_locally_readable: bool
    memory_bytes: int = 0


_REQUIRES_SPARK = SourceEstimate(is_locally_readable=False)


def estimate_source(
    source: str | os.PathLike[str], options: ReadOptions | None = None
) -> SourceEstimate:
    """Estimate `source` without reading its rows, downloading it or contacting a server.

    Catalog, Hudi and Iceberg tables and remote URIs count as not locally readable. A missing or
    corrupt file counts as readable and empty, so that the reader reports it without starting Spark.
    """
    source_name = os.fspath(source)
    if (options and options.format == "table") or parse_scheme(source_name) not in (None, "file"):
        return _REQUIRES_SPARK
    if not source_name.strip():
        return SourceEstimate(is_locally_readable=True)
    try:
        return _estimate_local_source(source_name)
    except (InputError, OSError, ValueError, pa.ArrowException):
        return SourceEstimate(is_locally_readable=True)


def _estimate_local_source(source_name: str) -> SourceEstimate:
    entries, base_uri = match_entries(Location.from_path(source_name), select_titles=False)
    if not entries and source_name in movielens.RATING_COUNTS:
        return SourceEstimate(True, movielens.RATING_COUNTS[source_name] * _MEMORY_BYTES_PER_ROW)
    if not entries and may_be_table(source_name):
        return _REQUIRES_SPARK
    files = list(list_files(entries, base_uri))
    for _, file in files:
        if file.table_format not in ("", "delta") or file.uri.endswith(HADOOP_ONLY_EXTENSIONS):
            return _REQUIRES_SPARK
    return SourceEstimate(True, sum(map(_estimate_memory_bytes, files)))


def _estimate_memory_bytes(located: LocatedFile) -> int:
    location, file = located
    if file.table_format:
        return location.compute_size() * _DELTA_EXPANSION
    if get_codec(location.name):
        return file.size * _COMPRESSION_RATIO * _TEXT_EXPANSION
    prefix = location.read_prefix(SIGNATURE_BYTES)
    file_format = match_signature(prefix)
    if file_format == "parquet":
        import pyarrow.parquet as pq  # Imported lazily, to keep start-up fast.

        return pq.read_metadata(location.local_path).num_rows * _MEMORY_BYTES_PER_ROW
    if file_format == "orc":
        from pyarrow import orc

        return orc.ORCFile(str(location)).nrows * _MEMORY_BYTES_PER_ROW
    is_json_array = file_format == "json" and b"[" in prefix.partition(b"{")[0]
    return file.size * (_JSON_ARRAY_EXPANSION if is_json_array else _TEXT_EXPANSION)
