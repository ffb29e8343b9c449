"""Converts Arrow columns of any type to ids, labels and numbers, and flags invalid values."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.errors import InputError
from spark_cf.io.options import InferredSchema, ReadOptions, format_option
from spark_cf.io.parse_statistics import RowError
from spark_cf.limits import MAX_ID_LENGTH

ErrorMasks = dict[RowError, np.ndarray]  # For each error, a mask of the values that have it.
ConvertedColumn = tuple[pa.Array, ErrorMasks]

NULL_TOKENS = ("", "NULL", "null", "\\N")
# What pandas, R, spreadsheets, JavaScript, logs and analytics tools write for a missing id.
MISSING_ID_TOKENS = (
    *NULL_TOKENS,
    *("-", "Null", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NaT", "None", "undefined"),
    *("(null)", "(not set)", "(blank)", "(none)", "[NULL]", "<null>", "<NULL>"),
    *("#N/A", "#REF!", "#VALUE!", "#NV"),
)
# The start of text that a spreadsheet would evaluate. The CSV writer prefixes an apostrophe to it.
FORMULA_PATTERN = r"'*[-+=@\t\r]"

_MISSING_ID = RowError("is empty", is_missing_id=True)
_INEXACT_ID = RowError("is not a whole number that its type holds exactly")
_MULTILINE_ID = RowError("contains a line break")
_ROUNDED_ID = RowError("was rounded, as by a spreadsheet")
_OVERLONG_ID = RowError(f"is longer than {MAX_ID_LENGTH:,} characters")
_INVALID_ENCODING = RowError(
    f"is not valid text; set the file's encoding with {format_option('encoding')}",
    is_fixed_by_option=True,
)
_AMBIGUOUS_SEPARATOR = RowError(
    f"may have a thousands separator; set the decimal mark with {format_option('decimal')}",
    is_fixed_by_option=True,
)
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_MAX_INT64_DIGITS = 18


def looks_like_number(text: str) -> bool:
    """Return whether `text` is a number with any decimal mark and thousands separator."""
    return re.fullmatch(r"[-+−]?[.,]?\d[\d.,\u00a0\u202f]*([eE][+-]?\d+)?", text) is not None


def is_majority(predicate: Callable[[str], object], values: Sequence[str]) -> bool:
    """Return whether at least half of `values` satisfy `predicate`. True if there are none."""
    return 2 * sum(bool(predicate(value)) for value in values) >= len(values)


def to_mask(booleans: pa.Array) -> np.ndarray:
    """Convert `booleans` to NumPy, with null as False."""
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def match_regex(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of the `strings` that contain a match of `pattern`."""
    return to_mask(pc.match_substring_regex(strings, pattern))


def is_digit_column(values: pa.Array) -> bool:
    """Return whether `values` are strings that consist only of ASCII digits."""
    return values.type == pa.string() and bool(pc.all(pc.ascii_is_decimal(values)).as_py())


def format_cell(cell: pa.Scalar) -> str:
    """Return `cell` as text. Invalid UTF-8 becomes U+FFFD."""
    if cell.is_valid and cell.type in STRING_TYPES:
        return cell.as_buffer().to_pybytes().decode(errors="replace")
    return str(cell)


def encode_distinct(values: pa.Array) -> tuple[pa.Array, np.ndarray | None]:
    """Dictionary-encode text, so that each distinct string is converted once.

    Returns:
        The distinct strings, with `NULL_TOKENS` as null, and each row's index into them. For digits
        and other types, which convert quickly: the values themselves, and None.
    """
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type not in STRING_TYPES:
        return values, None
    values = values.cast(pa.string())
    if is_digit_column(values):
        return values, None
    encoded = pc.dictionary_encode(values.fill_null(""))
    strings = encoded.dictionary
    try:
        strings.validate(full=True)
    except pa.ArrowInvalid:
        strings = pa.array(map(format_cell, strings))
    is_null = pc.is_in(strings, pa.array(NULL_TOKENS))
    return pc.if_else(is_null, None, strings), encoded.indices.to_numpy()


def convert_labels(values: pa.Array, is_delimited: bool) -> ConvertedColumn:
    """Convert `values` to text. If `is_delimited`, undo the CSV writer's escaping of formulas."""
    strings = values.cast(pa.string())
    if is_delimited:
        strings = pc.replace_substring_regex(strings, f"^'({FORMULA_PATTERN})", r"\1")
    return strings, {_INVALID_ENCODING: match_regex(strings, "\ufffd")}


def convert_ids(values: pa.Array, is_delimited: bool, has_fractions: bool) -> ConvertedColumn:
    """Convert `values` to int32, int64 or text, provided that no two distinct ids become equal.

    Unless the column `has_fractions`, the text "101.0" becomes "101".
    """
    dtype = values.type
    errors = {_MISSING_ID: to_mask(values.is_null(nan_is_null=True))}
    if pa.types.is_floating(dtype):
        numbers = values.to_numpy(zero_copy_only=False)
        exact_integer_limit = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        is_exact = (abs(numbers) < exact_integer_limit) & (numbers % 1 == 0)
        errors[_INEXACT_ID] = ~is_exact
        return pa.array(np.where(is_exact, numbers, 0).astype(np.int64)), errors
    if pa.types.is_integer(dtype) and dtype != pa.uint64():
        return values.cast("int64" if dtype in (pa.int64(), pa.uint32()) else "int32"), errors
    if pa.types.is_decimal(dtype) and dtype.scale == 0 and dtype.precision <= _MAX_INT64_DIGITS:
        return values.cast(pa.int64()), errors
    if not (dtype in (pa.string(), pa.uint64(), pa.null()) or pa.types.is_decimal(dtype)):
        raise InputError(f"has type {dtype}; expected integers or text")

    strings = values.cast(pa.string())
    if not is_digit_column(strings):
        is_missing = pc.is_in(pc.utf8_trim(strings, " "), pa.array(MISSING_ID_TOKENS))
        errors[_MISSING_ID] = errors[_MISSING_ID] | to_mask(is_missing)
        errors[_MULTILINE_ID] = match_regex(strings, "\n")
        errors[_ROUNDED_ID] = match_regex(strings, r"^\d(\.\d+)?[eE]\+\d\d$")
        strings, encoding_errors = convert_labels(strings, is_delimited)
        errors |= encoding_errors
        if not has_fractions:  # pandas writes 101 as 101.0 if the column has a missing value.
            strings = pc.replace_substring_regex(strings, r"^(0|-?[1-9]\d*)\.0+$", r"\1")
    errors[_OVERLONG_ID] = to_mask(pc.greater(pc.utf8_length(strings), MAX_ID_LENGTH))
    return strings, errors


def convert_optional_ids(
    values: pa.Array, is_delimited: bool, has_fractions: bool
) -> ConvertedColumn:
    """Convert `values` as `convert_ids` does, except that a missing id is null and is valid."""
    ids, errors = convert_ids(values, is_delimited, has_fractions)
    is_missing = errors.pop(_MISSING_ID)
    remaining_errors = {error: has_error & ~is_missing for error, has_error in errors.items()}
    return pc.if_else(is_missing, None, ids), remaining_errors


def _build_thousands_pattern(separators: str) -> str:
    """Return the pattern of a number such as 1,234, in which the separator may be either kind."""
    return rf"^[+-]?[1-9]\d{{0,2}}[{separators}]\d{{3}}$"


class NumberParser:
    """Parses numbers with a known decimal mark, or with either mark where that is unambiguous.

    Attributes:
        inferred_decimal_mark: The only decimal mark in the sample, or None.
    """

    def __init__(
        self,
        sample: list[str],
        delimiter: str,
        options: ReadOptions,
        previous_schema: InferredSchema,
    ) -> None:
        sample_marks = {
            match[1]
            for value in sample
            if not re.match(_build_thousands_pattern(".,"), value)
            and (match := re.search(r"([.,])\d+$", value))
        }
        self.inferred_decimal_mark = sample_marks.pop() if len(sample_marks) == 1 else None
        # Semicolons separate fields in locales whose decimal mark is the comma.
        likely_mark = self.inferred_decimal_mark or ("," if delimiter == ";" else None)
        previous_mark = previous_schema.options.get("decimal")
        self._decimal_mark = options.decimal
        if not options.decimal and likely_mark in (previous_mark, None):
            self._decimal_mark = previous_mark
        self._ambiguous_separators = ",." if likely_mark == "," else ","

    def parse_column(self, values: pa.Array) -> tuple[np.ndarray, ErrorMasks]:
        """Convert `values` to float64, with NaN for a missing or invalid value."""
        dtype = values.type
        if pa.types.is_temporal(dtype) or pa.types.is_nested(dtype) or dtype == pa.binary():
            raise InputError(f"has type {dtype}; expected numbers")
        errors: ErrorMasks = {}
        if dtype == pa.string() and not is_digit_column(values):
            values, errors = self._normalize_strings(values)
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), errors

    def _normalize_strings(self, strings: pa.Array) -> ConvertedColumn:
        """Rewrite `strings` in the syntax that Arrow casts. Invalid ones become null."""
        mark = self._decimal_mark
        strings = pc.replace_substring(pc.utf8_trim(strings, " "), "−", "-")
        group_separator = f"[{'.,'.replace(mark or '', '')} '’\u00a0\u202f]"
        grouped_digits = rf"[1-9]\d{{0,2}}({group_separator}\d{{3}})+"
        point = f"[{mark}]" if mark else "[.,]"
        integer = rf"(\d+|{grouped_digits})" if mark else r"\d+"
        number_pattern = rf"^[+-]?({integer}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"
        is_valid = match_regex(strings, number_pattern)
        errors = {}
        if mark:
            strings = pc.replace_substring_regex(strings, group_separator, "")
        else:
            ambiguous_pattern = _build_thousands_pattern(self._ambiguous_separators)
            is_valid = is_valid & ~match_regex(strings, ambiguous_pattern)
            is_grouped = match_regex(strings, rf"^[+-]?{grouped_digits}([.,]\d*)?$")
            errors[_AMBIGUOUS_SEPARATOR] = ~is_valid & is_grouped
        return pc.if_else(is_valid, pc.replace_substring(strings, ",", "."), None), errors
