"""Parses timestamps in any common format to seconds since the Unix epoch."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.errors import InputError
from spark_cf.io.options import InferredSchema, ReadOptions, format_option
from spark_cf.io.parse_statistics import RowError
from spark_cf.io.values import (
    STRING_TYPES,
    ErrorMasks,
    NumberParser,
    is_digit_column,
    is_majority,
    match_regex,
    to_mask,
)

TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The year 5138 in seconds and 1973 in milliseconds, so an epoch's magnitude determines its unit.
MAX_EPOCH_SECONDS = 1e11

_SECONDS_PER_DAY = 86_400
_SECONDS_PER_HOUR = 3_600
_SPREADSHEET_EPOCH_DAY = 25_569  # The serial number of 1970-01-01.
_MIN_EPOCH_SECONDS = 1e8  # 1973. A column of smaller values is taken for sequence numbers.
_RECENT_EPOCH_SECONDS = 1e9  # 2001.
_FAR_FUTURE_SECONDS = 1e10  # 2286.
_OUTLIER_RATIO = 5  # A number that loses a digit is a tenth of its value.
_MAX_PANDAS_SECONDS = 9e9  # The range of a timestamp in nanoseconds.

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?P<year>\d{4})"
_MONTH = r"(?P<month>\d\d?)"
_DAY = r"(?P<day>\d\d?)"
_MONTH_NAME = r"(?P<month_name>[A-Za-z]{3})[A-Za-z]*"
_AM_PM = "(?P<am_pm>[AaPp][Mm])"
_UTC_OFFSET = r"(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?"
_ZONED_TIME = r":\d\d[^+-]*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?) *$"
_EPOCH_OR_EMPTY = r"^ *\d*(?:[.,]\d*)?(?:[eE]\+?\d+)? *$"
_OPTIONAL_TIME_OF_DAY = (
    r"(?:[T, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    rf"[ \x{{202f}}]?{_AM_PM}? ?(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?[+-]\d\d(?::?\d\d)?)?)?$"
)
_DATE_PATTERNS = (
    rf"^{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"^(?P<left>\d\d?)[-/.](?P<right>\d\d?)[-/.]{_YEAR}",  # Day and month, in either order.
    rf"^{_DAY}[-. ]+{_MONTH_NAME}[-., ]+{_YEAR}",
    rf"^{_MONTH_NAME}[. ]+{_DAY}[, ]+{_YEAR}",
)
_COMPACT_DATE_PATTERN = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"
_EPOCH_PATTERN = r"\d{9,19}(\.\d+)?$"

# The symbols of Spark's datetime patterns: numeric fields of one or two digits, and the others.
_NUMERIC_FIELDS_BY_SYMBOL = {
    **dict.fromkeys("ML", "month"),
    **dict.fromkeys("HhK", "hour"),
    "d": "day",
    "m": "minute",
    "s": "second",
}
_REGEXES_BY_SYMBOL = {
    **dict.fromkeys("ML", _MONTH_NAME),
    **dict.fromkeys("VzOXxZ", r"(?P<zone>[\w/:+-]+)"),
    "y": _YEAR,
    "a": _AM_PM,
    "E": "[A-Za-z]+",
    "S": r"(?P<fraction>\d+)",
    "[": "(?:",
    "]": ")?",
}

_OUTLIER = RowError("is decades from the others, as if cut short")
_ROUNDED = RowError("was rounded by a spreadsheet")
_TRUNCATED = RowError("seems to be cut short")


def looks_like_timestamp(text: str) -> bool:
    """Return whether `text` is an epoch time or starts with a date."""
    patterns = (_EPOCH_PATTERN, _COMPACT_DATE_PATTERN, *_DATE_PATTERNS)
    return any(re.match(pattern, text) for pattern in patterns)


def is_date_only(text: str) -> bool:
    """Return whether `text` is a date with no time of day."""
    return any(re.fullmatch(pattern, text) for pattern in _DATE_PATTERNS)


def is_time_of_day(text: str) -> bool:
    """Return whether `text` starts with hours and minutes."""
    return re.match(r"\d\d?:\d\d", text) is not None


class TimestampParser:
    """Parses a timestamp column, in the format given by options, a previous source or a sample.

    Attributes:
        unit: The unit of numeric timestamps, or None if each one's magnitude determines it.
        typical_seconds: The reference for detecting outliers. It is 0 if the values are sequence
            numbers or span decades.
    """

    def __init__(
        self,
        column_name: str,
        sample: list[str],
        number_parser: NumberParser,
        options: ReadOptions,
        previous_schema: InferredSchema,
    ) -> None:
        self.unit = options.time_unit
        self.typical_seconds = 0.0
        self._number_parser = number_parser
        self._time_zone = options.time_zone
        self._date_format = options.date_format
        self._is_zero_padded = any(re.match(r"\d{4}-(0\d|\d\d-0\d)", value) for value in sample)
        if sample and not (self._date_format or self.unit):
            self._infer_format(column_name, sample, previous_schema)
        self.typical_seconds = self._compute_typical_seconds(sample, previous_schema)

    def _infer_format(
        self, column_name: str, sample: list[str], previous_schema: InferredSchema
    ) -> None:
        previous_format = previous_schema.options.get("date_format")
        previous_unit = previous_schema.options.get("time_unit")
        has_serial_days = is_majority(re.compile(r"[2-6]\d{4}([.,]\d+)?$").match, sample)
        has_day_fractions = any(re.match(r"[34]\d{4}[.,]\d{5,}$", value) for value in sample)
        is_date_column = "date" in column_name.lower()
        if previous_format and is_majority(re.compile(_to_regex(previous_format)).match, sample):
            self._date_format = previous_format
        elif is_majority(re.compile(_COMPACT_DATE_PATTERN).match, sample):
            self._date_format = "yyyyMMdd[HHmm[ss]]"
        elif has_serial_days and (
            previous_unit == "spreadsheet" or has_day_fractions or is_date_column
        ):
            self.unit = "spreadsheet"
        elif previous_unit != "spreadsheet" and not previous_schema.is_dated:
            self.unit = previous_unit

    def _compute_typical_seconds(self, sample: list[str], previous_schema: InferredSchema) -> float:
        seconds, _ = self.parse_column(pa.array(sample, pa.string()), True, {})
        # Month-first dates may not parse here, and any recent time serves for them.
        seconds = np.nan_to_num(seconds, nan=_RECENT_EPOCH_SECONDS)
        median = np.sort(seconds)[len(sample) // 2] if sample else 0
        outlier_count = (seconds < median / _OUTLIER_RATIO).sum()
        if median >= _MIN_EPOCH_SECONDS and outlier_count <= max(1, len(sample) // 10):
            return median
        return _RECENT_EPOCH_SECONDS if previous_schema.is_dated and not self.unit else 0.0

    def parse_column(
        self, values: pa.Array, day_first: bool, date_order_examples: dict[str, str]
    ) -> tuple[np.ndarray, ErrorMasks]:
        """Convert `values` to seconds, with NaN for a missing or invalid value.

        Dates that show the order "day", "month" or "either" are added to `date_order_examples`.
        """
        if values.type == pa.string() and not self._date_format:
            values = _cast_if_iso_8601(values)
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("s"))
        if pa.types.is_timestamp(values.type):
            ticks = values.cast(pa.int64()).to_numpy(zero_copy_only=False)
            time_zone = "UTC" if values.type.tz else self._time_zone
            return _convert_to_utc(ticks / TICKS_PER_SECOND[values.type.unit], time_zone), {}

        numbers, errors = self._number_parser.parse_column(values)
        if self._date_format:
            seconds = np.full(len(values), np.nan)
            errors = {}
            patterns = [_to_regex(self._date_format)]
        else:
            seconds = self._convert_numbers(numbers)
            errors |= self._find_truncated_values(values, seconds)
            patterns = [pattern + _OPTIONAL_TIME_OF_DAY for pattern in _DATE_PATTERNS]
        for pattern in patterns:
            unparsed_indices = np.flatnonzero(np.isnan(seconds) & to_mask(values.is_valid()))
            if len(unparsed_indices):
                strings = pc.utf8_trim(values.take(unparsed_indices).cast(pa.string()), " ")
                seconds[unparsed_indices] = _parse_dates(
                    strings, pattern, self._time_zone, day_first, date_order_examples
                )
        return seconds, errors

    def has_zoneless_times(self, values: pa.Array) -> bool:
        """Return whether `parse_column` assumes UTC for any of `values`, for lack of a zone."""
        if self._time_zone or values.null_count == len(values):
            return False
        if pa.types.is_dictionary(values.type):
            values = values.dictionary
        if pa.types.is_timestamp(values.type):
            return not values.type.tz
        if pa.types.is_date(values.type) or self.unit == "spreadsheet":
            return True
        if values.type not in STRING_TYPES:
            return bool(self._date_format)
        values = values.cast(pa.string())
        if not self._date_format and pc.all(pc.ascii_is_decimal(values)).as_py():
            return False
        pattern = _ZONED_TIME if self._date_format else f"{_ZONED_TIME}|{_EPOCH_OR_EMPTY}"
        # The first value usually decides, which saves matching the rest.
        return not all(
            pc.all(pc.match_substring_regex(strings, pattern), min_count=0).as_py()
            for strings in (values[:1], values)
        )

    def _convert_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if self.unit == "spreadsheet":
            local_seconds = np.rint((numbers - _SPREADSHEET_EPOCH_DAY) * _SECONDS_PER_DAY)
            seconds = _convert_to_utc(local_seconds, self._time_zone)
        elif self.unit:
            seconds = numbers / TICKS_PER_SECOND[self.unit]
        else:
            tick_rates = np.array(list(TICKS_PER_SECOND.values()))
            unit_indices = np.searchsorted(tick_rates[:-1] * MAX_EPOCH_SECONDS, abs(numbers))
            seconds = numbers / tick_rates[unit_indices]
        return np.where(abs(seconds) <= MAX_EPOCH_SECONDS, seconds, np.nan)

    def _find_truncated_values(self, values: pa.Array, seconds: np.ndarray) -> ErrorMasks:
        """Flag the `values` that have lost digits. `seconds` are the numeric ones, converted."""
        errors = {}
        if self.typical_seconds:
            min_seconds = self.typical_seconds / _OUTLIER_RATIO
            max_seconds = max(_FAR_FUTURE_SECONDS, self.typical_seconds * _OUTLIER_RATIO)
            errors[_OUTLIER] = (seconds < min_seconds) | (seconds > max_seconds)
        if values.type == pa.string():
            if not is_digit_column(values):
                errors[_ROUNDED] = match_regex(values, r"^\d([.,]\d{1,6})?E\+\d+$")
            if self._is_zero_padded:
                errors[_TRUNCATED] = match_regex(values, r"^\d{4}-\d\d-\d$")
        return errors


def _cast_if_iso_8601(strings: pa.Array) -> pa.Array:
    """Cast `strings` to timestamps if all are ISO 8601, which is much faster than the patterns.

    They must have equal lengths, because Arrow would accept a time truncated after the hour.
    """
    non_null = strings.drop_null()
    if len(pc.unique(pc.binary_length(non_null))) == 1 and "-" in str(non_null[0]):
        for time_zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return strings.cast(pa.timestamp("us", time_zone))
    return strings


def _to_regex(date_format: str) -> str:
    """Translate a Spark datetime pattern to a regex with the groups that `_parse_dates` reads."""

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        symbol = token[0]
        if token == "yy":
            return r"(?P<short_year>\d\d)"
        if symbol in _NUMERIC_FIELDS_BY_SYMBOL and len(token) <= 2:
            return rf"(?P<{_NUMERIC_FIELDS_BY_SYMBOL[symbol]}>\d{{{len(token)},2}})"
        if symbol in _REGEXES_BY_SYMBOL:
            return _REGEXES_BY_SYMBOL[symbol]
        if symbol.isascii() and symbol.isalpha():
            option = format_option("date_format", date_format)
            raise InputError(f"cannot be read with {token!r} in {option}")
        return re.escape(token.strip("'") or "'")

    return "^" + re.sub(r"([A-Za-z])\1*|'[^']*'|.", translate_token, date_format) + "$"


class _DateFields:
    """The named groups that a date pattern extracts from each of some strings."""

    def __init__(self, strings: pa.Array, pattern: str) -> None:
        matches = pc.extract_regex(strings, pattern)
        names = (field.name for field in matches.type)
        self.is_match = to_mask(matches.is_valid())
        self.groups = dict(zip(names, matches.flatten(), strict=True))

    def get_number(
        self, name: str, default: np.ndarray | float = 0, prefix: str = "0"
    ) -> np.ndarray:
        """Parse `prefix` and the group `name`, or return `default` if there is no such group."""
        if name not in self.groups:
            return np.full(len(self.is_match), default)
        digits = pc.binary_join_element_wise(prefix, self.groups[name].fill_null(""), "")
        return digits.cast(pa.float64()).to_numpy()

    def get_year(self) -> np.ndarray:
        """Return the year: 20yy for two digits, and 1970 if the pattern has none."""
        if "short_year" in self.groups and "year" not in self.groups:
            return 2000 + self.get_number("short_year")
        return self.get_number("year", default=1970)

    def get_month(self, default: np.ndarray) -> np.ndarray:
        """Return the month from 1, or 0 for an unknown month name."""
        if "month_name" not in self.groups:
            return self.get_number("month", default)
        indices = pc.index_in(pc.ascii_lower(self.groups["month_name"]), pa.array(_MONTH_NAMES))
        return indices.fill_null(-1).to_numpy() + 1

    def get_hour(self) -> np.ndarray:
        """Return the hour on the 24-hour clock. An hour such as 13 PM becomes the invalid 24."""
        hour = self.get_number("hour")
        if "am_pm" not in self.groups:
            return hour
        is_am = to_mask(pc.starts_with(self.groups["am_pm"], "a", ignore_case=True))
        is_pm = to_mask(pc.starts_with(self.groups["am_pm"], "p", ignore_case=True))
        return np.where(is_am | is_pm, np.where(hour > 12, 24, hour % 12 + 12 * is_pm), hour)


def _parse_dates(
    strings: pa.Array,
    pattern: str,
    time_zone: str | None,
    day_first: bool,
    date_order_examples: dict[str, str],
) -> np.ndarray:
    """Return the seconds of the `strings` that match `pattern`, and NaN for the others."""
    fields = _DateFields(strings, pattern)
    left = fields.get_number("left", default=1)
    right = fields.get_number("right", default=1)
    for order, mask in (("day", left > 12), ("month", right > 12), ("either", left != right)):
        if mask.any():
            date_order_examples.setdefault(order, strings[int(mask.argmax())].as_py())

    day = fields.get_number("day", default=left if day_first else right)
    month = fields.get_month(default=right if day_first else left)
    hour = fields.get_hour()
    minute = fields.get_number("minute")
    second = fields.get_number("second") + fields.get_number("fraction", prefix="0.")
    epoch_month = ((fields.get_year() - 1970) * 12 + month - 1).astype("datetime64[M]")
    month_start_day = epoch_month.astype("datetime64[D]").astype(np.int64)
    month_end_day = (epoch_month + np.timedelta64(1, "M")).astype("datetime64[D]").astype(np.int64)
    is_valid = fields.is_match & (month >= 1) & (month <= 12)
    is_valid &= (day >= 1) & (day <= month_end_day - month_start_day)
    is_valid &= (hour < 24) & (minute < 60) & (second < 60)
    day_start = (month_start_day + day - 1) * _SECONDS_PER_DAY
    seconds = np.where(
        is_valid, day_start + hour * _SECONDS_PER_HOUR + minute * 60 + second, np.nan
    )

    zones = fields.groups.get("zone", pa.nulls(len(strings), pa.string())).fill_null("")
    for zone in pc.unique(zones).to_pylist():
        is_in_zone = to_mask(pc.equal(zones, zone))
        seconds[is_in_zone] = _convert_to_utc(seconds[is_in_zone], zone or time_zone)
    return seconds


def _convert_to_utc(local_seconds: np.ndarray, time_zone: str | None) -> np.ndarray:
    """Convert wall-clock times in `time_zone` to UTC, or to NaN if the zone is unknown.

    An ambiguous time is its first occurrence, and a nonexistent one moves an hour forward.
    """
    if time_zone in (None, "Z", "UTC", "GMT"):
        return local_seconds
    if offset_match := re.fullmatch(_UTC_OFFSET, time_zone):
        sign, hours, minutes = offset_match.groups()
        offset = int(hours) * _SECONDS_PER_HOUR + int(minutes or 0) * 60
        return local_seconds - offset if sign == "+" else local_seconds + offset

    import pandas as pd  # Imported lazily: it is slow to load, and only named zones need it.

    clipped = np.clip(np.nan_to_num(local_seconds), -_MAX_PANDAS_SECONDS, _MAX_PANDAS_SECONDS)
    whole_seconds = clipped.astype(np.int64)
    local_times = pd.DatetimeIndex(whole_seconds.astype("datetime64[s]")).as_unit("ns")
    try:
        instants = local_times.tz_localize(
            time_zone, ambiguous=np.ones(len(local_times), bool), nonexistent=pd.Timedelta(hours=1)
        )
    except KeyError:
        return local_seconds * np.nan
    return local_seconds - whole_seconds + instants.asi8 // 10**9
