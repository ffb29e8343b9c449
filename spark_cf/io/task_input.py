"""The parts of a scan that run inside Spark tasks. They need Arrow, but not PySpark."""

import pickle
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.errors import InputError
from spark_cf.io.csv_parser import BLOCK_BYTES, RawChunk
from spark_cf.io.input_splits import InputSplit, ParsedChunk
from spark_cf.io.parse_statistics import ParseStatistics

FILE_COLUMN = "file"  # Each row's file URI, or "" if the scan has a single file.
CORRUPT_RECORD_COLUMN = "_corrupt_record"


def select_splits(
    splits: list[InputSplit], batches: Iterable[pa.RecordBatch]
) -> Iterator[InputSplit]:
    """Yield the `splits` whose indices are in the "id" column of `batches`."""
    for batch in batches:
        for index in batch["id"].to_pylist():
            yield splits[index]


def bind_splits(
    splits: list[InputSplit], batches: Iterable[pa.RecordBatch]
) -> Iterator[InputSplit]:
    """Yield splits whose `read` takes no argument, and returns their file's rows in `batches`."""
    splits_by_path = {_strip_authority(split.file.uri): split for split in splits}
    splits_by_path[""] = splits[0]
    file_tables = (
        (uri, table.filter(pc.equal(table[FILE_COLUMN], uri)).drop_columns(FILE_COLUMN))
        for table in _coalesce_batches(batches)
        for uri in pc.unique(table[FILE_COLUMN]).to_pylist()
    )
    for uri, group in groupby(file_tables, itemgetter(0)):
        split = splits_by_path[_strip_authority(unquote(uri))]
        yield split._replace(read=partial(split.read, (table for _, table in group)))


def separate_corrupt_records(tables: Iterable[pa.Table]) -> Iterator[RawChunk]:
    """Separate the rows of `tables` from the lines that Spark's JSON reader could not parse."""
    for table in tables:
        if CORRUPT_RECORD_COLUMN not in table.column_names:
            yield RawChunk(table, [])
            continue
        corrupt_records = table[CORRUPT_RECORD_COLUMN]
        lines = [line.decode(errors="replace") for line in corrupt_records.drop_null().to_pylist()]
        parsed_rows = table.filter(corrupt_records.is_null()) if lines else table
        yield RawChunk(parsed_rows.drop_columns(CORRUPT_RECORD_COLUMN), lines)


def drop_statistics(chunks: Iterator[ParsedChunk]) -> Iterator[pa.Table]:
    """Yield only the rows of `chunks`."""
    return (table for table, _ in chunks)


def pickle_statistics(chunks: Iterator[ParsedChunk]) -> list[pa.Table]:
    """Return one row, whose "result" is the pickled statistics of `chunks` or their InputError."""
    result: ParseStatistics | InputError
    try:
        result = sum((statistics for _, statistics in chunks), ParseStatistics())
    except InputError as error:  # Spark would retry the task, and wrap the message in a trace.
        result = error
    return [pa.table({"result": [pickle.dumps(result)]})]


def _strip_authority(uri: str) -> str:
    return re.sub(r"^[\w+.-]+:(//[^/]*)?", "", uri)


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Combine Spark's batches, which are so small that per-chunk overhead would dominate."""
    buffered_batches = []
    buffered_bytes = 0
    for batch in batches:
        buffered_batches.append(batch)
        buffered_bytes += batch.nbytes
        if buffered_bytes >= BLOCK_BYTES:
            yield pa.Table.from_batches(buffered_batches)
            buffered_batches = []
            buffered_bytes = 0
    if buffered_batches:
        yield pa.Table.from_batches(buffered_batches)
