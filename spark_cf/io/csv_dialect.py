"""Detects the delimiter, quoting, preamble and header of delimited text from its first lines."""

import csv
import re
from statistics import median_high, multimode

from spark_cf.errors import InputError
from spark_cf.events.column_names import ENTITY_NOUNS, WEAK_NAME, is_id_name, normalize_name
from spark_cf.io.column_inference import ColumnSample, get_positional_name
from spark_cf.io.csv_parser import UNIT_SEPARATOR, CsvDialect
from spark_cf.io.options import format_option
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.timestamps import looks_like_timestamp
from spark_cf.io.values import looks_like_number

SAMPLE_CHARACTERS = 2**16
SAMPLE_ROWS = 200

_DELIMITERS = ("::", "\t", ";", "|", ",", " ")  # In descending order of priority.
_HEADER_SEARCH_ROWS = 30
_TYPE_SAMPLE_ROWS = 20
_MARKDOWN_FENCE = "```"

Row = list[str]


def detect_dialect(text: str, request: ReadRequest) -> tuple[CsvDialect, list[ColumnSample]] | None:
    """Return the dialect and samples of a file that starts with `text`, or None if it is blank."""
    options = request.options
    lines, fence_lines = _get_sample_lines(text)
    if not lines:
        return None
    if "\0" in lines[0]:
        raise InputError(
            f"The file is not {options.encoding or 'UTF-8'} text. Set its encoding, such as "
            f"utf-16, with {format_option('encoding')}, or its format with "
            f"{format_option('format')}."
        )

    delimiter = options.delimiter or _detect_delimiter(lines, request)
    escape = options.escape or _detect_escape(text, delimiter)
    records = lines if options.multiline is False else _join_multiline_records(lines, delimiter)
    is_declared_multiline = options.multiline or request.previous_schema.options.get("multiline")
    multiline = bool(is_declared_multiline) or records != lines
    records = [record for record in records if record.strip(f' "{delimiter}')] or records
    rows = [_split_record(record, delimiter, escape) for record in records]
    _reject_section_headings(rows)

    header_index = _find_header(rows, request)
    data_start = _count_preamble_rows(rows) if header_index is None else header_index + 1
    if _has_stored_id(rows[:data_start], request):
        _require_single_column(rows)
        header_index = None
        data_start = 0
    names = _get_column_names(rows, header_index, data_start)
    dialect = CsvDialect(
        delimiter=delimiter,
        escape=escape,
        multiline=multiline,
        column_count=len(names),
        skipped_lines=(*fence_lines, *records[:data_start]),
        encoding=options.encoding or "utf-8",
    )
    complete_rows = [row for row in rows[data_start:] if len(row) == len(names)]
    samples = [
        ColumnSample(name, [row[index] for row in complete_rows])
        for index, name in enumerate(names)
    ]
    return dialect, samples


def _get_sample_lines(text: str) -> tuple[list[str], tuple[str, ...]]:
    """Return the first non-blank lines of `text`, and those of a Markdown fence around them."""
    lines = text.replace("\ufeff", "").split("\n")
    if len(text) == SAMPLE_CHARACTERS and len(lines) > 1:
        lines.pop()  # It may be truncated.
    lines = [line for line in lines if line.strip(" \t,;|\x1a")][:SAMPLE_ROWS]
    if not (lines and lines[0].startswith(_MARKDOWN_FENCE)):
        return lines, ()
    fence_lines = (lines[0], _MARKDOWN_FENCE)
    return [line for line in lines if line not in fence_lines], fence_lines


def _has_stored_id(leading_rows: list[Row], request: ReadRequest) -> bool:
    """Return whether the presumed title or header of a list of ids to delete has a stored id."""
    if request.find_stored_ids is None:
        return False
    # With header=True, a row that names the role is the header even if an id equals that name.
    cells = [
        cell
        for row in leading_rows
        if not (request.options.header and request.match_roles(row))
        for cell in filter(None, row)
    ]
    return bool(cells and request.find_stored_ids(cells))


def _require_single_column(rows: list[Row]) -> None:
    if any(len(row) > 1 for row in rows):
        raise InputError(
            "The first line has a stored id, and a line has several fields. If each is an id, put "
            f"one on a line. If the first line is a header, set {format_option('header')}."
        )


def _get_column_names(rows: list[Row], header_index: int | None, data_start: int) -> list[str]:
    data_rows = rows[data_start:]
    field_count = max(multimode(map(len, data_rows)), default=len(rows[data_start - 1]))
    if header_index is None:
        return [get_positional_name(index) for index in range(field_count)]
    names = rows[header_index]
    # Either the header or the data rows may end with a delimiter that the other lacks.
    common_count = min(field_count, len(names))
    if any(any(row[common_count:]) for row in [names, *data_rows]):
        return names
    return (names + [""] * field_count)[:field_count]


def _split_record(record: str, delimiter: str, escape: str = '"') -> Row:
    if delimiter == " ":
        record = record.strip(" ")
    if len(delimiter) > 1:
        record = record.replace(delimiter, UNIT_SEPARATOR)
        delimiter = UNIT_SEPARATOR
    reader = csv.reader(
        [record],
        delimiter=delimiter,
        escapechar=None if escape == '"' else escape,
        skipinitialspace=True,
    )
    return [cell.strip(" \t") for cell in next(reader, [])]


def _detect_delimiter(lines: list[str], request: ReadRequest) -> str:
    has_id_header = request.is_id_list and request.match_roles(lines[:1])
    if has_id_header and (lines[0].endswith(" ") or lines[0][-1] not in _DELIMITERS):
        return UNIT_SEPARATOR
    previous_delimiter = request.previous_schema.options.get("delimiter")
    candidates = [previous_delimiter] if previous_delimiter else []
    # In a list of ids, a space is part of an id such as "Toy Story".
    candidates += [
        delimiter for delimiter in _DELIMITERS if delimiter != " " or not request.is_id_list
    ]
    for delimiter in candidates:
        for line in lines[:_HEADER_SEARCH_ROWS]:
            cells = _split_record(line, delimiter)
            if len(cells) > 1 and _is_known_header(cells, request):
                return delimiter

    frequent_delimiters = [
        delimiter
        for delimiter in candidates
        if 2 * sum(delimiter in line for line in lines) >= len(lines)
    ]
    if not frequent_delimiters:
        return UNIT_SEPARATOR
    # Commas and spaces also occur inside fields, whereas `::` and tabs rarely do.
    if len(frequent_delimiters) == 1 or frequent_delimiters[0] in ("::", "\t", previous_delimiter):
        return frequent_delimiters[0]
    return _sniff_delimiter(lines, frequent_delimiters)


def _sniff_delimiter(lines: list[str], candidates: list[str]) -> str:
    from clevercsv import Sniffer  # Imported lazily: it is slow to load, and rarely needed.

    dialect = Sniffer().sniff("\n".join(lines), delimiters=candidates)
    if dialect is None or not dialect.delimiter:
        choices = " or ".join(format_option("delimiter", delimiter) for delimiter in candidates)
        raise InputError(f"The delimiter is ambiguous. Set it with {choices}.")
    return str(dialect.delimiter)


def _detect_escape(text: str, delimiter: str) -> str:
    """Return a backslash if one precedes a quote that does not end a field, or else a quote."""
    field_end = rf"{re.escape(delimiter)}|\n|$"
    return "\\" if re.search(rf'\\"(?!{field_end}|"(?!{field_end}))', text) else '"'


def _join_multiline_records(lines: list[str], delimiter: str) -> list[str]:
    """Join the `lines` that belong to one record because a quoted field contains line breaks."""
    if len(delimiter) > 1:
        return lines
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records = []
    record_start = 0
    try:
        for _ in reader:
            records.append("\n".join(lines[record_start : reader.line_num]))
            record_start = reader.line_num
    except csv.Error:
        # A quote is unbalanced, or the sample ends inside a field. Each other line is one record.
        records += lines[record_start:]
    return records


def _is_number_or_timestamp(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_timestamp(cell)


def _has_no_digits(cell: str) -> bool:
    return re.search(r"\d", cell) is None


def _is_known_header(cells: Row, request: ReadRequest) -> bool:
    """Return whether `cells` name the required roles, or equal the previous source's header."""
    if cells == request.previous_schema.names:
        return True
    role_count = len(request.match_roles(cells))
    if role_count < len(request.required_roles):
        return False
    return role_count > 2 or not any(map(_is_number_or_timestamp, cells))


def _looks_like_column_name(cell: str) -> bool:
    """Return True for names such as buyer_ref or customerName, and generated ones such as _c0."""
    if re.fullmatch(r"(_c|col(umn)?[ _]?)\d+", cell.lower()):
        return True
    nouns = "|".join(ENTITY_NOUNS.values())
    is_entity_name = re.fullmatch(f"({nouns})(name|title|ref)?", normalize_name(cell)) is not None
    return (is_entity_name or (is_id_name(cell) and not cell.isalpha())) and _has_no_digits(cell)


def _find_header(rows: list[Row], request: ReadRequest) -> int | None:
    """Return the index of the header in `rows`, or None if there is no header."""
    if request.options.header is False:
        return None
    is_single_column = request.is_id_list and all(len(row) == 1 for row in rows)
    if is_single_column and (index := _find_header_below_title([row[0] for row in rows], request)):
        return index
    typical_cell_count = median_high(sum(map(bool, row)) for row in rows)
    for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        if _is_known_header(row, request):
            return index
        # Rows above the header are skipped, so the search stops at one that looks like data.
        if sum(map(bool, row)) == typical_cell_count and (
            typical_cell_count == 1 or any(map(_is_number_or_timestamp, row))
        ):
            break

    first_index = _count_preamble_rows(rows)
    first_row = rows[first_index]
    if request.options.header:
        return first_index
    if any(map(_is_number_or_timestamp, first_row)):
        return None
    may_have_header = request.previous_schema.options.get("header") is not False
    if may_have_header and _differs_from_data(first_row, rows[first_index + 1 :]):
        return first_index
    names_required_role = set(request.match_roles(first_row)) & set(request.required_roles)
    return first_index if names_required_role else None


def _differs_from_data(first_row: Row, other_rows: list[Row]) -> bool:
    """Return whether `first_row` is so unlike `other_rows` that it must be a header."""
    complete_rows = [row for row in other_rows if len(row) >= len(first_row)]
    columns = [
        (name, cells)
        for name, *cells in zip(first_row, *complete_rows, strict=False)
        if name and cells
    ]
    # Text above a numeric column.
    if any(
        len(cells) > 1 and all(map(_is_number_or_timestamp, cells[:_TYPE_SAMPLE_ROWS]))
        for _, cells in columns
    ):
        return True
    if len(columns) < 2:
        return False
    # A typical column name above cells that are not.
    if any(
        _looks_like_column_name(name) and not any(map(_looks_like_column_name, cells))
        for name, cells in columns
    ):
        return True
    # Words above codes with digits, or words that never recur above values that do.
    return all(map(_has_no_digits, first_row)) and (
        any(len(cells) > 1 and not any(map(_has_no_digits, cells)) for _, cells in columns)
        or all(name not in cells and 2 * len(set(cells)) <= len(cells) for name, cells in columns)
    )


def _find_header_below_title(lines: list[str], request: ReadRequest) -> int | None:
    """Find the header in a list of ids whose first phrase may be a title or an id (Toy Story)."""
    candidate_indices = (
        index for index, line in enumerate(lines) if " " not in line or request.match_roles([line])
    )
    index = next(candidate_indices, 0)
    if all(line.startswith("# ") for line in lines[:index]):
        return None
    candidate = lines[index]
    is_header = request.match_roles([candidate]) and not WEAK_NAME.fullmatch(candidate.lower())
    has_phrases = any(" " in line for line in lines[index + 1 :])
    if is_header and not has_phrases:
        return index
    remaining_lines = lines[index:]
    has_only_codes = len(remaining_lines) > 1 and not any(map(_has_no_digits, remaining_lines))
    if is_header or (has_only_codes and not has_phrases):
        raise InputError(
            f"{lines[0]!r} may be a title or an id. If it is a title, remove it. If it is an id, "
            f"start the list with the line '{request.roles[0]}'."
        )
    return None


def _count_preamble_rows(rows: list[Row]) -> int:
    """Count leading comments and titles. A single word may be a truncated row, so it is neither."""
    for index, row in enumerate(rows):
        is_title = not any(row[1:]) and " " in row[0] and any(rows[-1][1:])
        is_comment = row[0].startswith(("# ", "sep="))
        if not (is_title or is_comment):
            return index
    return 0


def _reject_section_headings(rows: list[Row]) -> None:
    """Raise InputError for the Netflix Prize layout, in which a heading has the item id.

    If the headings were dropped as bad rows, the ratings would be read as item ids.
    """
    data_rows = [row for row in rows if any(row[1:])]
    if not data_rows:
        return
    has_stars_as_items = len(data_rows) > 1 and all(
        re.fullmatch(r"[0-5](\.[05])?", row[1]) for row in data_rows
    )
    lacks_ratings = all(len(row) == 2 or looks_like_timestamp(row[2]) for row in data_rows)
    heading_pattern = r".*\d.?" if has_stars_as_items and lacks_ratings else r"\S*\d:"
    for row in rows[_count_preamble_rows(rows) : -1]:
        if not any(row[1:]) and re.fullmatch(heading_pattern, row[0]):
            raise InputError(
                f"Lines such as {row[0]!r} seem to be section headings with an id for the rows "
                "below them. Rewrite the file with both the user and the item on every line."
            )
