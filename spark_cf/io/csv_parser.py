"""Parses delimited text of a known dialect into Arrow columns of strings."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from spark_cf.files import Location

# A control character that does not occur in text. It replaces a delimiter such as `::`, because the
# parsers accept only one character, and it is the delimiter of a file with one column.
UNIT_SEPARATOR = "\x1f"
BLOCK_BYTES = 8 * 2**20

_MAX_RECORD_CHARACTERS = 2**20
_PADDING_CHARACTERS = "".join(map(chr, range(ord(" ") + 1)))  # Control characters and the space.
_CODECS_BY_EXTENSION = {"gz": "gzip", "bz2": "bz2", "zst": "zstd"}

FileContent: TypeAlias = Path | pa.Buffer


class RawChunk(NamedTuple):
    """Unvalidated rows, whose columns are named by index, and lines that could not be parsed."""

    table: pa.Table
    malformed_lines: list[str]


@dataclass(frozen=True)
class CsvDialect:
    """The syntax of a delimited text file."""

    delimiter: str
    escape: str  # The character before a quote inside a quoted field.
    multiline: bool  # Whether a quoted field may contain line breaks.
    column_count: int
    skipped_lines: tuple[str, ...]  # The preamble and the header, wherever they recur.
    encoding: str

    @property
    def has_wide_encoding(self) -> bool:
        """Whether the byte of a line feed may be part of another character."""
        return self.encoding.startswith(("utf-16", "utf-32"))


def get_codec(file_name: str) -> str | None:
    """Return pyarrow's compression codec for the extension of `file_name`, if it has one."""
    return _CODECS_BY_EXTENSION.get(file_name.rpartition(".")[2])


def get_content(location: Location) -> FileContent:
    """Return the path of a local file, or download a remote one into a buffer."""
    return location.local_path or pa.py_buffer(location.read_bytes())


def open_text(content: FileContent, codec: str | None, encoding: str) -> io.TextIOWrapper:
    """Open `content` as text. Invalid bytes become U+FFFD, which validation rejects later."""
    return io.TextIOWrapper(pa.input_stream(content, codec), encoding, errors="replace")


def parse_file_range(
    dialect: CsvDialect, path: Path, file_size: int, start: int, end: int
) -> Iterator[RawChunk]:
    """Parse the lines that start in the byte range [`start`, `end`) of `path`.

    Bytes beyond `file_size`, which were appended after the file was listed, are ignored.
    """
    content = b""
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()  # The rest of this line belongs to the previous range.
        remaining_bytes = min(end, file_size) - file.tell()
        if remaining_bytes > 0:
            content = file.read(remaining_bytes - 1) + file.readline(file_size - file.tell())
    return parse_text(dialect, None, [pa.py_buffer(content)])


def parse_line_tables(
    dialect: CsvDialect, codec: str | None, tables: Iterable[pa.Table]
) -> Iterator[RawChunk]:
    """Parse `tables` whose first column has consecutive lines, or one whole file, as bytes."""
    return parse_text(dialect, codec, map(_join_lines, tables))


def _join_lines(table: pa.Table) -> pa.Buffer:
    lines = table.column(0).cast(pa.binary()).combine_chunks()
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), b"\n")[0].as_buffer()


def parse_text(
    dialect: CsvDialect, codec: str | None, contents: Iterable[FileContent]
) -> Iterator[RawChunk]:
    """Parse `contents`, which hold consecutive lines of one file, in blocks."""
    delimiter = dialect.delimiter
    separator = delimiter if len(delimiter) == 1 and delimiter.isascii() else UNIT_SEPARATOR
    streams = (open_text(content, codec, dialect.encoding) for content in contents)
    blocks = chain.from_iterable(map(_read_blocks, streams))
    incomplete_record = ""
    for block in chain(blocks, [""]):  # The final empty block flushes an incomplete record.
        if not (block or incomplete_record):
            break
        text = _remove_skipped_lines(incomplete_record + block, dialect.skipped_lines)
        if separator != delimiter:
            text = text.replace(delimiter, separator)
        incomplete_record = ""
        malformed_lines: list[str] = []
        # MovieLens quotes nothing in its `::` files, and some of its titles start with a quote.
        has_quotes = delimiter != "::" and '"' in text
        if has_quotes:
            text, malformed_lines, incomplete_record = _extract_records(
                text, separator, dialect, is_last_block=not block
            )
        if separator == " " and any(padding in text for padding in ("  ", "\n ", " \n")):
            text = re.sub(r'("[^"]*")|(?<=[ \n]) +| +(?=\n)', r"\1", text)
        table, ragged_lines = _split_fields(text, separator, dialect.column_count, has_quotes)
        if has_quotes and separator != delimiter:
            columns = [pc.replace_substring(cells, separator, delimiter) for cells in table.columns]
            table = pa.table(columns, table.column_names)
        malformed_lines = [
            line.replace(separator, delimiter)
            for line in malformed_lines + ragged_lines
            if line.strip(_PADDING_CHARACTERS + '"' + delimiter)
        ]
        yield RawChunk(table, malformed_lines)


def _read_blocks(stream: io.TextIOWrapper) -> Iterator[str]:
    return iter(lambda: stream.read(BLOCK_BYTES) + stream.readline(), "")


def _remove_skipped_lines(text: str, skipped_lines: tuple[str, ...]) -> str:
    """Remove `skipped_lines` and byte-order marks. The result starts and ends with a line feed."""
    text = f"\n{text}".removesuffix("\n").replace("\ufeff", "") + "\n"
    for line in skipped_lines:
        while f"\n{line}\n" in text:
            text = text.replace(f"\n{line}\n", "\n")
    return text


def _extract_records(
    text: str, separator: str, dialect: CsvDialect, is_last_block: bool
) -> tuple[str, list[str], str]:
    """Separate the correctly quoted records of `text` from lines with an unbalanced quote.

    A CSV parser would read all rows after an unbalanced quote as part of one field.

    Returns:
        The records in RFC 4180 quoting, the malformed lines, and a final incomplete record.
    """
    separator_pattern = rf"\x{ord(separator):02x}"
    padding = "" if separator == " " else " *+"
    uses_backslash = dialect.escape != '"'
    escape_sequence = r'""|\\.' if uses_backslash else '""'
    special_characters = r'"\\' if uses_backslash else '"'
    single_line_quoted = rf'"(?:[^{special_characters}\n]++|{escape_sequence})*+"'
    multiline_quoted = rf'"(?:[^{special_characters}]++|{escape_sequence})*+"'
    quoted = multiline_quoted if dialect.multiline else single_line_quoted
    unquoted = rf'[^" {separator_pattern}\n][^{separator_pattern}\n]*+'
    field = rf"{padding}(?:{quoted}{padding}|(?:{single_line_quoted}{padding})?{unquoted}|)"
    records_pattern = rf"(?:{field}(?:{separator_pattern}{field})*\n)*+"

    valid_segments = []
    malformed_lines = []
    offset = 0
    # Arrow's regex engine is many times faster than Python's, but cannot report where a match
    # fails. It has no possessive quantifiers.
    arrow_pattern = f"^{records_pattern}$".replace("*+", "*").replace("++", "+")
    if pc.match_substring_regex(pa.array([text]), arrow_pattern)[0].as_py():
        valid_segments.append(text)
        offset = len(text)
    while offset < len(text):
        match = re.compile(records_pattern).match(text, offset)
        assert match  # The pattern matches the empty string.
        valid_segments.append(match[0])
        offset = match.end()
        may_continue = dialect.multiline and not is_last_block
        if offset == len(text) or (may_continue and len(text) - offset < _MAX_RECORD_CHARACTERS):
            break
        line_end = text.index("\n", offset)
        malformed_lines.append(text[offset:line_end])
        offset = line_end + 1

    def normalize_field(field_match: re.Match[str]) -> str:
        if not uses_backslash:
            return field_match[1]
        return re.sub(r'\\(["\\])', lambda escaped: escaped[1].replace('"', '""'), field_match[1])

    records = "\n" + "".join(valid_segments)
    if uses_backslash or (padding and ' "' in records):
        records = re.sub(
            rf"(?<=[{separator_pattern}\n]){padding}({quoted})", normalize_field, records
        )
    return records, malformed_lines, text[offset:]


def _split_fields(text: str, separator: str, column_count: int, has_quotes: bool) -> RawChunk:
    """Split `text` into trimmed fields. A line without `column_count` fields is malformed."""
    malformed_lines = []

    def skip_row(row: csv.InvalidRow) -> str:
        malformed_lines.append(row.text)
        return "skip"

    names = [str(index) for index in range(column_count)]
    content = text.encode()
    quote_character = '"' if has_quotes else False
    table = csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        csv.ParseOptions(
            delimiter=separator, quote_char=quote_character, invalid_row_handler=skip_row
        ),
        csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    columns = [pc.ascii_trim(column, _PADDING_CHARACTERS) for column in table.columns]
    table = pa.table(columns, names)
    has_content = reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    if not pc.all(has_content).as_py():
        table = table.filter(has_content)
    return RawChunk(table, malformed_lines)
