"""Converts raw Arrow rows to validated ones, in the same way on the driver and in tasks."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.errors import InputError
from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.io.column_inference import ColumnResolver, ColumnSample
from spark_cf.io.csv_parser import RawChunk
from spark_cf.io.options import format_option
from spark_cf.io.parse_statistics import ParseStatistics, RowError
from spark_cf.io.read_request import EVENT_ID_ROLE, FEATURE_PREFIX, ID_ROLES, ReadRequest
from spark_cf.io.sources import SourceFile
from spark_cf.io.timestamps import TimestampParser
from spark_cf.io.values import (
    ConvertedColumn,
    NumberParser,
    convert_ids,
    convert_labels,
    convert_optional_ids,
    encode_distinct,
    format_cell,
    match_regex,
    to_mask,
)

_MULTIPLE_IDS_PATTERN = r"^\w*\d([,;] ?\w*\d)+[,;]?$|^\d+( +\d+)+$"
_MULTIPLE_IDS = RowError("seems to be several ids; put one on a line")
_INVALID_NUMBER = RowError("is not a finite number")
_INVALID_TIMESTAMP = RowError(
    f"is not a time; see {format_option('date_format')} and {format_option('day_first')}"
)


def get_role_noun(role: str) -> str:
    """Return the word for `role` in messages: "feature" for every catalogue feature."""
    return role.partition(":")[0].replace("_", " ")


class RowParser:
    """Converts a file's raw rows, with the roles and formats inferred from a sample of them.

    Attributes:
        file_name: The name of the file that was sampled.
        column_names: The names of the file's columns, then those of its partition columns.
        role_indices: The index in `column_names` of each role's column.
        number_parser: The parser of ratings, weights and numeric timestamps.
        timestamp_parser: The parser of the timestamp column.
    """

    def __init__(
        self, samples: list[ColumnSample], file: SourceFile, delimiter: str, request: ReadRequest
    ) -> None:
        """Infer the roles from `samples`. `delimiter` is "" for a format with typed columns."""
        stored_names = [sample.name for sample in samples]
        partition_samples = [
            ColumnSample(name, [str(value or "")])
            for name, value in file.partition_values.items()
            if name not in stored_names
        ]
        resolver = ColumnResolver(samples + partition_samples, request)
        self.file_name = file.name
        self.column_names = resolver.names
        self.role_indices = resolver.role_indices
        self._delimiter = delimiter
        self._stored_column_count = len(samples)
        self._is_id_list = len(samples) == 1 and bool(delimiter) and not request.options.delimiter

        self._used_indices = list(self.role_indices.values())
        self._time_of_day_index = None
        time_of_day_index = resolver.find_time_of_day_column()
        if time_of_day_index is not None and time_of_day_index < self._stored_column_count:
            self._time_of_day_index = time_of_day_index
            self._used_indices.append(time_of_day_index)

        role_values = {role: resolver.values[index] for role, index in self.role_indices.items()}
        self.number_parser = NumberParser(
            role_values.get("rating", []) + role_values.get("weight", []),
            delimiter,
            request.options,
            request.previous_schema,
        )
        self.timestamp_parser = TimestampParser(
            self.column_names[self.role_indices.get("timestamp", 0)],
            role_values.get("timestamp", []),
            self.number_parser,
            request.options,
            request.previous_schema,
        )
        id_roles = [role for role in ID_ROLES if role in role_values]
        self._missing_id_hints = {role: resolver.suggest_id_column(role) for role in id_roles}
        # An id such as 1.5 shows that 1.0 and 1 may be different ids.
        self._fractional_id_roles = [
            role
            for role in (*ID_ROLES, EVENT_ID_ROLE)
            if any(re.fullmatch(r"\d+\.\d*[1-9]0*", value) for value in role_values.get(role, ()))
        ]

    @property
    def projection(self) -> dict[str, str]:
        """The stored columns to read: each one's name in a `RawChunk`, and its name in the file."""
        return {
            str(index): self.column_names[index]
            for index in self._used_indices
            if index < self._stored_column_count
        }

    @property
    def unused_column_names(self) -> list[str]:
        return [
            name for index, name in enumerate(self.column_names) if index not in self._used_indices
        ]

    def parse_chunk(
        self, chunk: RawChunk, file: SourceFile, day_first: bool
    ) -> tuple[pa.Table, ParseStatistics]:
        """Return the valid rows of `chunk`, with a column for each role, and its statistics."""
        raw_table = chunk.table
        statistics = ParseStatistics()
        columns = {}
        is_invalid = np.zeros(len(raw_table), bool)
        for role, index in self.role_indices.items():
            raw_values = self._get_raw_column(raw_table, role, file)
            try:
                columns[role], errors = self._convert_column(
                    raw_values, role, day_first, statistics.date_order_examples
                )
            except InputError as error:
                raise InputError(
                    f"The {get_role_noun(role)} column '{self.column_names[index]}' {error}."
                ) from None
            if role == "timestamp":
                statistics.has_zoneless_times = self.timestamp_parser.has_zoneless_times(raw_values)
            for value_error, has_error in errors.items():
                row_indices = np.flatnonzero(has_error & ~is_invalid)
                if len(row_indices):
                    row_error = self._qualify_error(value_error, role)
                    example = self._format_row(raw_table, row_indices[0])
                    statistics.record_error(row_error, len(row_indices), file.name, example)
                    is_invalid[row_indices] = True
        if lines := chunk.malformed_lines:
            statistics.record_error(self._create_malformed_error(), len(lines), file.name, lines[0])

        table = pa.table(columns)
        if is_invalid.any():
            table = table.filter(~is_invalid)
        statistics.valid_row_count = len(table)
        statistics.column_types = {(role, table[role].type) for role in columns}
        if "timestamp" in columns and not (table["timestamp"].fill_null(0).to_numpy() % 1).any():
            statistics.column_types.remove(("timestamp", pa.float64()))  # Whole seconds are int64.
        if file.source_index is not None:
            source_indices = np.full(len(table), file.source_index, np.int32)
            table = table.append_column(SOURCE_INDEX_COLUMN, pa.array(source_indices))
        return table, statistics

    def _get_raw_column(self, raw_table: pa.Table, role: str, file: SourceFile) -> pa.Array:
        index = self.role_indices[role]
        if index < self._stored_column_count:
            values = raw_table[str(index)].combine_chunks()
        else:
            values = pa.repeat(file.partition_values.get(self.column_names[index]), len(raw_table))
        if self._delimiter:
            values = values.cast(pa.string())
        if role == "timestamp" and self._time_of_day_index is not None:
            dates = values.cast(pa.string())
            times = raw_table[str(self._time_of_day_index)].combine_chunks().cast(pa.string())
            return pc.coalesce(pc.binary_join_element_wise(dates, times, " "), dates)
        return values

    def _convert_column(
        self, raw_values: pa.Array, role: str, day_first: bool, date_order_examples: dict[str, str]
    ) -> ConvertedColumn:
        values, row_indices = encode_distinct(raw_values)
        if role.startswith(FEATURE_PREFIX):
            values, errors = self._convert_features(values)
        elif role in ID_ROLES:
            values, errors = self._convert_ids(values, role)
        elif role == EVENT_ID_ROLE:
            has_fractions = role in self._fractional_id_roles
            values, errors = convert_optional_ids(values, bool(self._delimiter), has_fractions)
        elif role in ("event", "title"):
            values, errors = convert_labels(values, bool(self._delimiter))
            if role == "title":
                values = pc.utf8_normalize(pc.replace_substring(values, "\u00a0", " "), "NFC")
        elif role == "timestamp":
            seconds, errors = self.timestamp_parser.parse_column(
                values, day_first, date_order_examples
            )
            values = pa.array(seconds, mask=to_mask(pc.is_null(values)))
            errors[_INVALID_TIMESTAMP] = to_mask(pc.invert(pc.is_finite(values)))
        else:
            numbers, errors = self.number_parser.parse_column(values)
            values = pa.array(numbers, mask=to_mask(pc.is_null(values)))
            values = values.cast(pa.float32(), safe=False)
            errors[_INVALID_NUMBER] = to_mask(pc.invert(pc.is_finite(values)))
        if row_indices is None:
            return values, errors
        row_errors = {error: mask[row_indices] for error, mask in errors.items() if mask.any()}
        return values.take(row_indices), row_errors

    def _convert_features(self, values: pa.Array) -> ConvertedColumn:
        # Imported lazily, because it loads numba, which no other kind of source needs.
        from spark_cf.model.catalogue_table import VECTOR_TYPE, convert_feature_column

        features = convert_feature_column(values)
        if features.type == VECTOR_TYPE:
            return features, {}
        return convert_labels(features, bool(self._delimiter))

    def _convert_ids(self, values: pa.Array, role: str) -> ConvertedColumn:
        ids, errors = convert_ids(values, bool(self._delimiter), role in self._fractional_id_roles)
        if self._is_id_list:
            errors[_MULTIPLE_IDS] = match_regex(ids, _MULTIPLE_IDS_PATTERN)
        return ids, errors

    def _qualify_error(self, error: RowError, role: str) -> RowError:
        """Add `role` to the message, and for a missing id, any column that may have the ids."""
        message = f"the {get_role_noun(role)} {error.message}"
        if error.is_missing_id and (hint := self._missing_id_hints[role]):
            return replace(error, message=f"{message}; {hint}", is_fixed_by_option=True)
        return replace(error, message=message)

    def _create_malformed_error(self) -> RowError:
        if not self._delimiter:
            return RowError("it is not a JSON object")
        return RowError(
            f"it does not have {self._stored_column_count} fields; "
            f"see {format_option('delimiter')} and {format_option('multiline')}"
        )

    def _format_row(self, raw_table: pa.Table, row_index: int) -> str:
        cells = (format_cell(column[row_index]) for column in raw_table.columns)
        return (self._delimiter or ", ").join(cells)
