"""Which input column has which role, and the conversion of each to the engine's types."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.engine.columns import column_from_arrow
from spark_cf.engine.ids import IdTypes, convert_ids, hash_ids, infer_id_type, is_numeric_type
from spark_cf.errors import InputError
from spark_cf.events.column_names import NAME_PATTERNS, normalize_name
from spark_cf.events.row_source import RowSource
from spark_cf.settings import Settings

# The year 5138 in seconds, and 1973 in milliseconds: so an epoch's magnitude shows its unit.
_MAX_EPOCH_SECONDS = 1e11
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}

logger = logging.getLogger("spark_cf")


@dataclass(frozen=True)
class ColumnMapping:
    """The input column for each role, or None if the data has no such column."""

    user: str
    item: str
    rating: str | None = None
    time: str | None = None
    weight: str | None = None
    event: str | None = None
    user_missing: str | None = None
    item_missing: str | None = None
    event_weights: Mapping[str, float] = field(default_factory=dict)
    event_id: str | None = None
    source_index: str | None = None

    @staticmethod
    def from_settings(rows: RowSource, settings: Settings) -> ColumnMapping:
        """Resolve the roles. A column with its default name may be absent from `rows`."""

        def resolve_optional(setting_name: str) -> str | None:
            column = getattr(settings, setting_name)
            is_default = column == type(settings).model_fields[setting_name].default
            # A fit sets weightCol explicitly, so that later batches are weighted alike.
            is_required = setting_name == "weightCol" and setting_name in settings.model_fields_set
            if is_default and not is_required and not rows.has_column(column):
                return None
            return column or None

        return ColumnMapping(
            user=settings.userCol,
            item=settings.itemCol,
            rating=resolve_optional("ratingCol"),
            time=resolve_optional("timestampCol"),
            weight=resolve_optional("weightCol"),
            event=settings.eventCol,
            user_missing=settings.userWeightCol,
            item_missing=settings.itemWeightCol,
            event_weights=settings.eventWeights or {},
            event_id=settings.eventIdCol,
        )

    @property
    def names(self) -> dict[str, str]:
        """The input column of each role that has one."""
        columns = {
            "user": self.user,
            "item": self.item,
            "rating": self.rating,
            "time": self.time,
            "weight": self.weight,
            "event": self.event,
            "user_missing": self.user_missing,
            "item_missing": self.item_missing,
            "event_id": self.event_id,
            "source_index": self.source_index,
        }
        return {role: column for role, column in columns.items() if column}

    def warn_of_unused_columns(self, rows: RowSource, settings: Settings) -> None:
        """Warn of a likely timestamp or weight column: a DataFrame's roles are never inferred."""
        unused_columns = [column for column in rows.columns if column not in self.names.values()]
        for role, mapped_column, expected_name in (
            ("timestamp", self.time, settings.timestampCol),
            ("weight", self.weight or self.rating, settings.weightCol),
        ):
            pattern = re.compile("|".join(NAME_PATTERNS[role]))
            matches = [name for name in unused_columns if pattern.fullmatch(normalize_name(name))]
            if matches and expected_name and not mapped_column:
                logger.warning(
                    "Column '%s' is not used. If it is the %s, name it '%s'.",
                    matches[0],
                    role,
                    expected_name,
                )

    def infer_id_types(self, rows: RowSource) -> IdTypes:
        return (
            infer_id_type(rows.get_column_type(self.user), self.user),
            infer_id_type(rows.get_column_type(self.item), self.item),
        )

    def convert_columns(self, table: pa.Table, id_types: IdTypes) -> pa.Table:
        """Convert `table`, whose columns are named after their roles, to the engine's types."""
        columns = {
            "user": convert_ids(table["user"], self.user, id_types[0]),
            "item": convert_ids(table["item"], self.item, id_types[1]),
        }
        if self.rating:
            columns["rating"] = _cast_numbers(table["rating"], self.rating, pa.float32())
        if self.time:
            columns["time"] = _convert_to_seconds(table["time"], self.time)
        if self.event_id:
            columns["event_id"] = _hash_event_ids(table["event_id"], self.event_id)
        if self.source_index:
            columns["batch"] = table["source_index"]
        weight_factors = []
        if self.weight:
            weight_factors.append(_cast_numbers(table["weight"], self.weight, pa.float64()))
        if self.event:
            type_indices = self._find_event_types(table["event"].cast(pa.string()))
            type_codes = pa.array(map(encode_event_type, self.event_weights), pa.int32())
            type_weights = pa.array(self.event_weights.values(), pa.float64())
            columns["kind"] = type_codes.take(type_indices)
            weight_factors.append(type_weights.take(type_indices))
        if weight_factors:
            columns["weight"] = reduce(pc.multiply, weight_factors).cast(pa.float32(), safe=False)
        for role in self.names.keys() & {"user_missing", "item_missing"}:
            values = table[role].combine_chunks()
            if not pa.types.is_nested(values.type):
                scalars = _cast_numbers(values, self.names[role], pa.float32())
                values = pa.FixedSizeListArray.from_arrays(scalars, 1)
            columns[role] = values.cast(pa.list_(pa.float32()), safe=False)
        return pa.table(columns)

    def _find_event_types(self, event_types: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return each event type's index in `event_weights`."""
        indices = pc.index_in(event_types, pa.array(self.event_weights, pa.string()))
        if indices.null_count:
            unknown_type = event_types.filter(indices.is_null())[0].as_py() or "null"
            raise InputError(
                f"eventWeights has no weight for this value of column '{self.event}': "
                f"{unknown_type:.80}"
            )
        return indices


def encode_event_type(name: str) -> int:
    """Return the stored code of an event type: positive, and the same in every release."""
    return zlib.crc32(name.encode()) >> 1 or 1


def convert_epoch_to_seconds(epochs: np.ndarray) -> np.ndarray:
    """Convert epochs in seconds, milliseconds, microseconds or nanoseconds, by magnitude."""
    for _ in range(len(_TICKS_PER_SECOND) - 1):
        is_finer_unit = np.abs(epochs) > _MAX_EPOCH_SECONDS
        if not is_finer_unit.any():
            break
        epochs = np.where(is_finer_unit, epochs / 1e3, epochs)
    return epochs


def _hash_event_ids(event_ids: pa.ChunkedArray, column: str) -> np.ndarray:
    """Return a 64-bit hash of each id as a string, so that 7 and "7" agree. A missing id has 0."""
    strings = convert_ids(event_ids, column, "string").fill_null("").combine_chunks()
    is_missing = pc.binary_length(strings).to_numpy() == 0
    return np.where(is_missing, 0, hash_ids(strings).view(np.int64))


def _is_castable_to_number(data_type: pa.DataType) -> bool:
    return is_numeric_type(data_type) or data_type in (pa.bool_(), pa.null())


def _cast_numbers(values: pa.ChunkedArray, column: str, data_type: pa.DataType) -> pa.ChunkedArray:
    if not _is_castable_to_number(values.type):
        raise InputError(f"Column '{column}' has type {values.type}; cast it to a number.")
    return values.cast(data_type, safe=False)


def _convert_to_seconds(times: pa.ChunkedArray, column: str) -> np.ndarray:
    """Return seconds since the epoch. A time without a zone is UTC, in any session time zone."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(times.type):
        ticks_per_second = _TICKS_PER_SECOND[times.type.unit]
        ticks = column_from_arrow(times.cast(pa.int64()).combine_chunks())
        whole_seconds, remainders = np.divmod(ticks, int(ticks_per_second))
        seconds = whole_seconds + remainders / ticks_per_second
    elif _is_castable_to_number(times.type):
        epochs = column_from_arrow(times.cast(pa.float64(), safe=False).combine_chunks())
        seconds = convert_epoch_to_seconds(epochs)
    else:
        raise InputError(
            f"Column '{column}' has type {times.type}. Cast it to a timestamp or a number, "
            "or set timestampCol=None to ignore it."
        )
    # Rounded to microseconds, so that an event has the same timestamp in every unit.
    if (seconds != np.rint(seconds)).any():
        seconds = np.where(np.isnan(seconds), np.nan, np.rint(seconds * 1e6) / 1e6)
    return seconds
