"""Splits, the units of reading, and scans, which group the splits of one format."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import pyarrow as pa

from spark_cf.errors import InputError
from spark_cf.io.column_inference import ColumnSample
from spark_cf.io.csv_dialect import SAMPLE_ROWS
from spark_cf.io.csv_parser import RawChunk
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.io.parse_statistics import ParseStatistics
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.row_parser import RowParser
from spark_cf.io.sources import SourceFile
from spark_cf.io.values import format_cell

ParsedChunk = tuple[pa.Table, ParseStatistics]


class TextReadMode(Enum):
    """The unit in which Spark passes the bytes of delimited text to a task."""

    LINES = auto()  # Any consecutive lines.
    ORDERED_LINES = auto()  # All lines of a file in order, because a record may span several.
    WHOLE_FILES = auto()  # For UTF-16 and UTF-32, which Spark cannot split into lines.


class InputSplit(NamedTuple):
    """Some rows of `file`, and the `parser` for them.

    `read` takes no argument, unless the split's scan has a `dataframe`. It then takes that
    DataFrame's rows for `file`, as Arrow tables.
    """

    file: SourceFile
    parser: RowParser
    read: Callable[..., Iterable[RawChunk]]


@dataclass(eq=False)
class Scan:
    """The splits of one format.

    If Spark reads the bytes, `dataframe` is its DataFrame, and there is one split for each file.
    """

    format: str
    splits: list[InputSplit]
    dataframe: Any = None

    @property
    def parsers(self) -> list[RowParser]:
        return list(dict.fromkeys(split.parser for split in self.splits))

    @property
    def byte_count(self) -> int:
        return sum({split.file.uri: split.file.size for split in self.splits}.values())


@contextmanager
def wrap_read_errors(file: SourceFile) -> Iterator[None]:
    """Convert input, I/O and decoding errors to an InputError that names `file`."""
    try:
        yield
    except SparkRequiredError:
        raise
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {file.name}: {error}") from None


def parse_splits(splits: Iterable[InputSplit], day_first: bool) -> Iterator[ParsedChunk]:
    """Yield the valid rows and the statistics of each chunk of `splits`."""
    for file, parser, read in splits:
        with wrap_read_errors(file):
            for chunk in read():
                yield parser.parse_chunk(chunk, file, day_first)


def create_typed_parser(
    chunks: Iterable[pa.RecordBatch | pa.Table],
    column_names: list[str],
    file: SourceFile,
    request: ReadRequest,
) -> RowParser:
    """Create the parser for a format with typed columns, from the first non-empty of `chunks`."""
    samples = [ColumnSample(name, []) for name in column_names]
    if (first_chunk := next(filter(len, chunks), None)) is not None:
        for index, sample in enumerate(samples):
            cells = first_chunk[index].slice(0, SAMPLE_ROWS)
            sample.values.extend(format_cell(cell) for cell in cells if cell.is_valid)
    return RowParser(samples, file, delimiter="", request=request)
