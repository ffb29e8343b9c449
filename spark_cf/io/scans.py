"""Detects the format of each file, and creates the scans of a source.

The driver opens delimited text and Parquet itself where it can. With a `DistributedReader`, Spark
reads JSON, ORC, tables and large remote files. Without one, pyarrow reads all that it supports.
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pyarrow as pa

from spark_cf.errors import InputError
from spark_cf.files import Location
from spark_cf.io import csv_parser, movielens
from spark_cf.io.columnar_scans import create_parquet_splits, scan_delta_table, scan_orc_files
from spark_cf.io.csv_dialect import SAMPLE_CHARACTERS, detect_dialect
from spark_cf.io.csv_parser import CsvDialect, FileContent
from spark_cf.io.distributed_reader import DistributedReader, SparkRequiredError
from spark_cf.io.input_splits import InputSplit, Scan, TextReadMode, wrap_read_errors
from spark_cf.io.json_scan import scan_json_files
from spark_cf.io.options import format_option
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.row_parser import RowParser
from spark_cf.io.sources import LocatedFile, SourceFile, match_signature

_JSON_ARRAY = "json array"  # The format of a file with one array, rather than an object a line.
_MAX_DOWNLOAD_BYTES = 64 * 2**20
_COMPRESSED_PREFIX_BYTES = 2**20  # More than one block of any codec.
# A character has at most 4 bytes, and so has a byte-order mark.
_TEXT_PREFIX_BYTES = 4 * (SAMPLE_CHARACTERS + 1)
_PARQUET_MAGIC_BYTES = 4


def create_scans(
    reader: DistributedReader | None, files: list[LocatedFile], request: ReadRequest
) -> list[Scan]:
    """Create the scans of `files`. If `reader` is None, all of them run in this process."""
    can_download = reader is None or sum(file.size for _, file in files) <= _MAX_DOWNLOAD_BYTES
    scans: list[Scan | None] = []
    direct_splits = defaultdict[str, list[InputSplit]](list)
    spark_text_splits = defaultdict[TextReadMode, list[InputSplit]](list)
    merged_files = defaultdict[str, list[LocatedFile]](list)  # Read with one schema a format.
    for located in files:
        location, file = located
        with wrap_read_errors(file):
            if file.table_format:
                scans.append(_scan_table(reader, file, request))
                continue
            if not file.size:
                continue
            file_format, prefix = _detect_format(location, request.options.format)
            is_direct = can_download or location.local_path is not None
            if file_format == "parquet" and is_direct:
                direct_splits[file_format] += create_parquet_splits(located, request)
            elif file_format != "csv":
                merged_files[file_format].append(located)
            elif text_schema := _infer_text_schema(located, prefix, request):
                dialect, parser = text_schema
                if is_direct:
                    direct_splits[file_format] += _create_text_splits(located, dialect, parser)
                else:
                    split = _create_spark_text_split(located, dialect, parser)
                    spark_text_splits[_select_text_mode(dialect)].append(split)

    scans += [Scan(file_format, splits) for file_format, splits in direct_splits.items() if splits]
    if reader:
        locations = {file.uri: location for location, file in files}
        for mode, splits in spark_text_splits.items():
            text_locations = [locations[split.file.uri] for split in splits]
            scans.append(reader.scan_text(mode, splits, text_locations))
    for file_format, format_files in merged_files.items():
        scans.append(_scan_merged_files(reader, file_format, format_files, request))
    return [scan for scan in scans if scan]


def _detect_format(location: Location, explicit_format: str | None) -> tuple[str, bytes]:
    """Return the format of the file at `location`, and its first bytes after decompression."""
    expected_format = explicit_format
    prefix_size = _TEXT_PREFIX_BYTES
    if location.name.endswith(".parquet") and not explicit_format:
        expected_format = "parquet"
        prefix_size = _PARQUET_MAGIC_BYTES
    codec = csv_parser.get_codec(location.name)
    raw_prefix = location.read_prefix(_COMPRESSED_PREFIX_BYTES if codec else prefix_size)
    prefix = pa.input_stream(pa.py_buffer(raw_prefix), codec).read(prefix_size)

    file_format = match_signature(prefix)
    if file_format == "zip":
        raise InputError("The file is a zip archive or a spreadsheet. Extract it, or save as CSV.")
    if file_format == "compressed":
        raise InputError("The file is compressed, so its name must end in .gz, .bz2 or .zst.")
    if expected_format in ("parquet", "orc") and file_format != expected_format:
        raise InputError(f"The file is not {expected_format}. See {format_option('format')}.")
    if explicit_format:
        file_format = explicit_format
    elif file_format == "csv" and re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", location.name.lower()):
        file_format = "json"
    if file_format == "json" and re.match(rb"(\xef\xbb\xbf)?\s*\[", prefix):
        file_format = _JSON_ARRAY
    return file_format, prefix


def _infer_text_schema(
    located: LocatedFile, prefix: bytes, request: ReadRequest
) -> tuple[CsvDialect, RowParser] | None:
    """Return the dialect and parser of text that starts with `prefix`, or None if it is blank."""
    encoding = request.options.encoding or movielens.get_known_encoding(located.location)
    request = replace(request, options=request.options.with_overrides({"encoding": encoding}))
    stream = csv_parser.open_text(pa.py_buffer(prefix), None, encoding or "utf-8")
    detection = detect_dialect(stream.read(SAMPLE_CHARACTERS), request)
    if detection is None:
        return None
    dialect, samples = detection
    return dialect, RowParser(samples, located.file, dialect.delimiter, request)


def _create_text_splits(
    located: LocatedFile, dialect: CsvDialect, parser: RowParser
) -> list[InputSplit]:
    """Create one split for each block of a file, or a single one if it is not splittable."""
    location, file = located
    codec = csv_parser.get_codec(location.name)
    path = location.local_path
    if codec or dialect.has_wide_encoding or dialect.multiline or path is None:
        contents: list[FileContent] = [csv_parser.get_content(location)]
        return [InputSplit(file, parser, partial(csv_parser.parse_text, dialect, codec, contents))]
    parse_range = partial(csv_parser.parse_file_range, dialect, path, file.size)
    return [
        InputSplit(file, parser, partial(parse_range, start, start + csv_parser.BLOCK_BYTES))
        for start in range(0, file.size, csv_parser.BLOCK_BYTES)
    ]


def _create_spark_text_split(
    located: LocatedFile, dialect: CsvDialect, parser: RowParser
) -> InputSplit:
    # Spark decompresses lines, but not whole files.
    codec = csv_parser.get_codec(located.location.name) if dialect.has_wide_encoding else None
    return InputSplit(located.file, parser, partial(csv_parser.parse_line_tables, dialect, codec))


def _select_text_mode(dialect: CsvDialect) -> TextReadMode:
    if dialect.has_wide_encoding:
        return TextReadMode.WHOLE_FILES
    return TextReadMode.ORDERED_LINES if dialect.multiline else TextReadMode.LINES


def _scan_merged_files(
    reader: DistributedReader | None,
    file_format: str,
    files: list[LocatedFile],
    request: ReadRequest,
) -> Scan | None:
    multiline = request.options.multiline
    if multiline is None:
        multiline = file_format == _JSON_ARRAY
    if file_format == _JSON_ARRAY:
        file_format = "json"
    if reader:
        return reader.scan_files(file_format, files, multiline, request)
    if file_format == "json":
        return scan_json_files(files, multiline, request)
    return scan_orc_files(files, request)


def _scan_table(reader: DistributedReader | None, table: SourceFile, request: ReadRequest) -> Scan:
    if reader and (scan := reader.scan_table(table, request)):
        return scan
    if table.table_format == "delta":
        return scan_delta_table(table, request)
    if reader is None:
        raise SparkRequiredError(
            f"Only Spark, with a connector, reads the {table.table_format} table {table.name}."
        )
    raise InputError(
        f"The files of this {table.table_format} table may contain rows that are not in it. Add "
        "that format's connector to the Spark session, or export the table."
    )
