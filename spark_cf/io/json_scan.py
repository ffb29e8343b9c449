"""Scans of JSON that need no Spark, and follow the rules of Spark's JSON reader.

A first pass infers one schema for all files, with its columns sorted by name. A second converts the
columns that have a role. `pyarrow.json` cannot be used: it rounds long integers, converts text that
looks like a date, and fails on a malformed line or a column of mixed types.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from spark_cf.errors import InputError
from spark_cf.io import csv_parser
from spark_cf.io.columnar_scans import UNSUPPORTED_TYPE, replace_unsupported_type
from spark_cf.io.csv_dialect import SAMPLE_ROWS
from spark_cf.io.csv_parser import FileContent, RawChunk
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.io.input_splits import InputSplit, Scan, create_typed_parser, wrap_read_errors
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.sources import LocatedFile

HADOOP_ONLY_EXTENSIONS = (".deflate", ".snappy", ".lz4")  # Codecs that pyarrow cannot stream.
INVALID_JSON_MESSAGE = "The file is not valid JSON: expected one object a line, or one array."

_BLOCK_CHARACTERS = 2**20  # Decoded objects take many times the size of their text.
_MAX_DECIMAL_DIGITS = 38
_BIG_INTEGER_TYPE = pa.decimal128(_MAX_DECIMAL_DIGITS, 0)
_NUMERIC_TYPES = [pa.int64(), _BIG_INTEGER_TYPE, pa.float64()]  # From narrowest to widest.
_STRUCT_TYPE = pa.struct([])  # No role accepts a struct, so its fields are not inferred.
_SIMPLE_TYPES = {bool: pa.bool_(), float: pa.float64(), dict: _STRUCT_TYPE, type(None): pa.null()}
_QUOTED_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'((?:[^'\\]|\\.)*)'""")

Record = dict[str, Any]


class _RecordBlock(NamedTuple):
    records: list[Record]
    malformed_lines: list[str]


def scan_json_files(files: list[LocatedFile], multiline: bool, request: ReadRequest) -> Scan | None:
    """Scan JSON `files` with their merged schema. Return None if they have no fields.

    With `multiline`, each file is one document. Otherwise each line is.
    """
    column_types: dict[str, pa.DataType] = {}
    sample_records: list[Record] = []
    has_malformed_lines = False
    block_readers = []
    for location, file in files:
        if location.name.endswith(HADOOP_ONLY_EXTENSIONS):
            raise SparkRequiredError(f"Only Spark decompresses {file.name}.")
        with wrap_read_errors(file):
            content = csv_parser.get_content(location)
            codec = csv_parser.get_codec(location.name)
            block_readers.append(partial(_read_blocks, content, codec, multiline))
            for records, malformed_lines in block_readers[-1]():
                _update_column_types(column_types, records)
                sample_records += records[: SAMPLE_ROWS - len(sample_records)]
                has_malformed_lines |= bool(malformed_lines)

    first_file = files[0].file
    with wrap_read_errors(first_file):
        if not column_types:
            if has_malformed_lines:
                raise InputError(INVALID_JSON_MESSAGE)
            return None
        names = sorted(column_types)
        types = {name: _finalize_type(column_types[name], request) for name in names}
        sample = _convert_records(sample_records, types, {name: name for name in names})
        parser = create_typed_parser([sample], names, first_file, request)

    def read_chunks(file_index: int) -> Iterator[RawChunk]:
        for records, malformed_lines in block_readers[file_index]():
            yield RawChunk(_convert_records(records, types, parser.projection), malformed_lines)

    splits = [
        InputSplit(file, parser, partial(read_chunks, file_index))
        for file_index, (_, file) in enumerate(files)
    ]
    return Scan("json", splits)


def _read_blocks(
    content: FileContent, codec: str | None, multiline: bool
) -> Iterator[_RecordBlock]:
    with csv_parser.open_text(content, codec, "utf-8-sig") as stream:
        if multiline:
            yield _decode_documents([stream.read()])
            return
        while lines := stream.readlines(_BLOCK_CHARACTERS):
            yield _decode_lines(lines)


def _decode_lines(lines: list[str]) -> _RecordBlock:
    """Decode `lines` with one call if each is an object, which is several times faster."""
    with suppress(ValueError, RecursionError):
        records = json.loads(f"[{','.join(lines)}]")
        if len(records) == len(lines) and set(map(type, records)) == {dict}:
            return _RecordBlock(records, [])
    return _decode_documents(lines)


def _decode_documents(documents: list[str]) -> _RecordBlock:
    """Decode `documents`, each of which is an object, an array of objects, or blank."""
    block = _RecordBlock([], [])
    for document in documents:
        if not document.strip():
            continue
        value = _decode_document(document)
        records = value if isinstance(value, list) else [value]
        if all(isinstance(record, dict) for record in records):
            block.records.extend(records)
        else:
            block.malformed_lines.append(document.rstrip("\n"))
    return block


def _decode_document(document: str) -> Any:
    """Return None if `document` is malformed. Like Spark, allow single quotes and a final comma."""
    document = document.rstrip().removesuffix(",")
    with suppress(ValueError, RecursionError):
        return json.loads(document)
    with suppress(ValueError, RecursionError):
        return json.loads(_QUOTED_STRING.sub(_convert_to_double_quotes, document))
    return None


def _convert_to_double_quotes(string_match: re.Match[str]) -> str:
    if string_match[1] is None:
        return string_match[0]
    replacements = {"\\'": "'", '"': '\\"'}
    body = re.sub(r'\\.|"', lambda token: replacements.get(token[0], token[0]), string_match[1])
    return f'"{body}"'


def _update_column_types(column_types: dict[str, pa.DataType], records: list[Record]) -> None:
    for name in set(chain.from_iterable(records)):
        block_type = _infer_type([record.get(name) for record in records])
        column_types[name] = _merge_types(column_types.get(name, pa.null()), block_type)


def _infer_type(values: list[Any]) -> pa.DataType:
    """Return the narrowest type for `values`. An empty string is compatible with any type."""
    python_types = set(map(type, values))
    dtypes = []
    for python_type in python_types:
        if python_type in _SIMPLE_TYPES:
            dtypes.append(_SIMPLE_TYPES[python_type])
            continue
        typed_values = values
        if len(python_types) > 1:
            typed_values = [value for value in values if type(value) is python_type]
        if python_type is int:
            dtypes.append(_infer_integer_type(min(typed_values), max(typed_values)))
        elif python_type is list:
            dtypes.append(pa.list_(_infer_type(list(chain.from_iterable(typed_values)))))
        elif any(typed_values):
            dtypes.append(pa.string())
    return reduce(_merge_types, dtypes, pa.null())


def _infer_integer_type(minimum: int, maximum: int) -> pa.DataType:
    if minimum >= -(2**63) and maximum < 2**63:
        return pa.int64()
    return _BIG_INTEGER_TYPE if max(-minimum, maximum) < 10**_MAX_DECIMAL_DIGITS else pa.float64()


def _merge_types(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Return the narrowest type for the values of both. Incompatible types merge to string."""
    if left == right or right == pa.null():
        return left
    if left == pa.null():
        return right
    if left in _NUMERIC_TYPES and right in _NUMERIC_TYPES:
        return max(left, right, key=_NUMERIC_TYPES.index)
    if pa.types.is_list(left) and pa.types.is_list(right):
        return pa.list_(_merge_types(left.value_type, right.value_type))
    return pa.string()


def _finalize_type(dtype: pa.DataType, request: ReadRequest) -> pa.DataType:
    """Replace null types by string, and unsupported ones by `UNSUPPORTED_TYPE`."""
    if dtype == pa.list_(pa.null()):
        dtype = pa.list_(pa.string())
    return pa.string() if dtype == pa.null() else replace_unsupported_type(dtype, request)


def _convert_records(
    records: list[Record], types: dict[str, pa.DataType], projection: dict[str, str]
) -> pa.Table:
    columns = {
        key: _convert_values([record.get(name) for record in records], types[name])
        for key, name in projection.items()
    }
    return pa.table(columns)


def _convert_values(values: list[Any], dtype: pa.DataType) -> pa.Array:
    if dtype == UNSUPPORTED_TYPE:
        return pa.nulls(len(values), dtype)
    if not pa.types.is_list(dtype):  # Arrow would convert a string to a list of its characters.
        with suppress(pa.ArrowException, TypeError, OverflowError, UnicodeError):
            return pa.array(values, dtype)
    return pa.array([_coerce_value(value, dtype) for value in values], dtype)


def _coerce_value(value: Any, dtype: pa.DataType) -> Any:
    """Convert `value` to the Python type for `dtype`, which may be wider than its own."""
    if value is None:
        return None
    if pa.types.is_string(dtype):
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        # An unpaired surrogate, from an escape such as \ud800, is not valid in UTF-8.
        return value.encode(errors="surrogatepass").decode(errors="replace")
    if value == "":
        return None
    if pa.types.is_list(dtype):
        element_type = dtype.value_type
        return [_coerce_value(element, element_type) for element in value]
    # Through text, because `float` raises on an integer beyond its range.
    return float(str(value)) if pa.types.is_floating(dtype) else value
