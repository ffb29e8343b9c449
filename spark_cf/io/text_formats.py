"""Encodes Arrow rows as CSV or JSON Lines, in the driver or in a Spark task.

The output follows Spark's own writers, which pyarrow's CSV writer cannot do:

- CSV quotes a field only where needed. Null is an empty field, and an empty string is `""`.
- JSON omits the null fields of an object.
- A float always has a decimal point or an exponent, so that readers infer a float column. The
  non-finite values are NaN, Infinity and -Infinity, which JSON holds as strings.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.io.values import FORMULA_PATTERN

TextFormat = Literal["csv", "json"]

_CHUNK_BYTES = 2**20  # of Arrow data that is encoded at once
_LIST_COLUMN = "recommendations"
# Such text cannot call a spreadsheet function, and ids of this form must stay usable in joins.
_INERT_TEXT_PATTERN = r"^([\p{L}\p{N}_.-]+|\+[0-9.]+)$"
_CSV_QUOTING_PATTERN = r'^$|[",\r\n]'
_CSV_COMMENT_PREFIX = "#"
_JSON_ESCAPING_PATTERN = r'["\\\x00-\x1f]'
_NON_FINITE_TEXT = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class TextChunk(NamedTuple):
    """One or more lines, with no newline after the last."""

    text: str
    escaped_count: int = 0  # of cells that were prefixed with an apostrophe


def encode_header(text_format: TextFormat, schema: pa.Schema) -> str | None:
    """Return the first line of a file of rows with `schema`, or None if the format has none."""
    if text_format == "json":
        return None
    names = _get_flat_list_names(schema) if _is_list_schema(schema) else schema.names
    return ",".join(_quote_csv_fields(pa.array(names, pa.string())).to_pylist())


def encode_rows(text_format: TextFormat, table: pa.Table) -> Iterator[TextChunk]:
    """Yield the rows of `table` as chunks of bounded size. No chunk is empty."""
    rows_per_chunk = max(1, _CHUNK_BYTES * len(table) // max(1, table.nbytes))
    for batch in table.to_batches(rows_per_chunk):
        if text_format == "csv":
            lines, escaped_count = _encode_csv_lines(batch)
        else:
            lines = _encode_json(batch.to_struct_array())
            escaped_count = 0
        if len(lines):
            text = _join_groups(lines, np.array([0, len(lines)]), "\n")[0].as_py()
            yield TextChunk(text, escaped_count)


def _is_list_schema(schema: pa.Schema) -> bool:
    """Return whether `schema` is MLlib's schema for lists: a query id and its recommendations."""
    return schema.names[1:] == [_LIST_COLUMN]


def _get_flat_list_names(schema: pa.Schema) -> list[str]:
    query_name = schema.names[0]
    candidate_name = schema.field(_LIST_COLUMN).type.value_type.field(0).name
    if candidate_name == query_name:
        candidate_name = "neighbour"
    return [query_name, "rank", candidate_name, "score"]


def _flatten_lists(lists: pa.RecordBatch) -> list[pa.Array]:
    """Return columns with one row for each list entry: query id, rank, candidate id and score."""
    query_ids, recommendations = lists.columns
    entries, offsets = _unpack_lists(recommendations)
    query_indices = np.repeat(np.arange(len(lists)), np.diff(offsets))
    ranks = np.arange(1, len(entries) + 1) - offsets[query_indices]
    return [query_ids.take(query_indices), pa.array(ranks), *entries.flatten()]


def _encode_csv_lines(batch: pa.RecordBatch) -> tuple[pa.Array, int]:
    """Return one line for each row, and the number of cells that were escaped as formulas."""
    columns = _flatten_lists(batch) if _is_list_schema(batch.schema) else batch.columns
    fields = []
    escaped_count = 0
    for column_index, column in enumerate(columns):
        if pa.types.is_nested(column.type):
            text = _quote_csv_fields(_encode_json(column))
        elif _is_string(column):
            text, formula_count = _escape_formulas(column.cast(pa.string()))
            text = _quote_csv_fields(text, is_first_column=column_index == 0)
            escaped_count += formula_count
        else:
            text = _format_numbers(column)
        fields.append(text.fill_null(""))
    return pc.binary_join_element_wise(*fields, ","), escaped_count


def _escape_formulas(text: pa.Array) -> tuple[pa.Array, int]:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, such as =1+1.

    Our readers remove the apostrophe. Also returns the number of values that were changed.
    """
    is_formula = pc.match_substring_regex(text, f"^{FORMULA_PATTERN}")
    if not is_formula.true_count:
        return text, 0
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _INERT_TEXT_PATTERN))
    return pc.if_else(is_formula, _concat("'", text), text), is_formula.true_count


def _quote_csv_fields(text: pa.Array, is_first_column: bool = False) -> pa.Array:
    needs_quotes = pc.match_substring_regex(text, _CSV_QUOTING_PATTERN)
    if is_first_column:
        needs_quotes = pc.or_(needs_quotes, pc.starts_with(text, _CSV_COMMENT_PREFIX))
    if not needs_quotes.true_count:
        return text
    return pc.if_else(needs_quotes, _concat('"', pc.replace_substring(text, '"', '""'), '"'), text)


def _format_numbers(values: pa.Array) -> pa.Array:
    """Return the shortest text that reads back as each value, with the same type."""
    text = values.cast(pa.string())
    if not pa.types.is_floating(values.type):
        return text
    is_integral = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
    text = pc.if_else(is_integral, _concat(text, ".0"), text)
    if pc.is_finite(values).false_count:
        for arrow_text, spark_text in _NON_FINITE_TEXT.items():
            text = pc.if_else(pc.equal(text, arrow_text), spark_text, text)
    return text


def _encode_json(values: pa.Array) -> pa.Array:
    """Return the JSON text of each value. A null stays null."""
    if _is_string(values):
        return _encode_json_strings(values.cast(pa.string()))
    if not pa.types.is_nested(values.type):
        text = _format_numbers(values)
        return pc.if_else(pc.is_finite(values), text, _concat('"', text, '"'))

    if pa.types.is_struct(values.type):
        members = [
            _concat(f",{json.dumps(field.name)}:", _encode_json(child)).fill_null("")
            for field, child in zip(values.type, values.flatten(), strict=True)
        ]
        text = _concat("{", pc.ascii_ltrim(_concat(*members), ","), "}")
    elif pa.types.is_map(values.type):
        entries, offsets = _unpack_lists(values)
        keys, items = map(_encode_json, entries.flatten())
        members = _concat(keys, ":", items.fill_null("null"))
        text = _concat("{", _join_groups(members, offsets, ","), "}")
    else:
        elements, offsets = _unpack_lists(values)
        element_text = _encode_json(elements).fill_null("null")
        text = _concat("[", _join_groups(element_text, offsets, ","), "]")
    return pc.if_else(values.is_valid(), text, None)


def _encode_json_strings(text: pa.Array) -> pa.Array:
    quoted = _concat('"', text, '"')
    needs_escaping = pc.match_substring_regex(text, _JSON_ESCAPING_PATTERN).fill_null(False)
    if not needs_escaping.true_count:
        return quoted
    # These are rare, so they are escaped one at a time.
    escaped = [
        json.dumps(value, ensure_ascii=False) for value in text.filter(needs_escaping).to_pylist()
    ]
    return pc.replace_with_mask(quoted, needs_escaping, pa.array(escaped, pa.string()))


def _is_string(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def _unpack_lists(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of a list or map array, which may be a slice, and zero-based offsets."""
    offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int32)
    return lists.values[offsets[0] : offsets[-1]], offsets - offsets[0]


def _concat(*pieces: pa.Array | str) -> pa.Array:
    """Concatenate element-wise. The result is null wherever one of `pieces` is."""
    return pc.binary_join_element_wise(*pieces, "")


def _join_groups(text: pa.Array, offsets: np.ndarray, separator: str) -> pa.Array:
    """Join `text[offsets[i]:offsets[i + 1]]` with `separator`, for each i."""
    return pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), text), separator)
