"""Validation of input rows, their conversion to events, and statistics for the planner."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.engine.checksums import compute_matrix_checksum
from spark_cf.engine.columns import Columns, column_from_arrow
from spark_cf.engine.coo_matrix import COLUMN_DEFAULTS, CooMatrix, downcast_indices
from spark_cf.engine.ids import IdTypes, convert_ids, encode_ids, format_null_id_error, merge_ids
from spark_cf.engine.keyed_table import RangePartitioner
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import BUCKET_BITS, DatasetSize
from spark_cf.errors import InputError
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.row_source import RowSource
from spark_cf.kernels.hashing import compute_group_offsets
from spark_cf.limits import MAX_ID_LENGTH

_SKETCH_SIZE = 1024  # of the k-minimum-values sketch that estimates the number of distinct ids
_VALUE_DTYPES = {
    "rating": "f4",
    "weight": "f4",
    "repeat": "?",
    "deleted": "?",
    "time": "f8",
    "last": "f8",
    "counted_until": "f8",
    "kind": "i4",
    "batch": "i4",
    "copy": "i4",
    "claim_set": "i4",
    "event_id": "i8",
    "source": "i4",
}

ValidationErrors = dict[str, tuple[int, str]]  # for each error: the row count and an example


@dataclass(frozen=True)
class InputStatistics:
    """Statistics of ingested rows, which add up over chunks. Tuples are (users, items)."""

    row_count: int  # of valid rows
    validation_errors: ValidationErrors
    bucket_counts: tuple[np.ndarray, ...]  # histograms of the keys
    smallest_keys: tuple[np.ndarray, ...]
    untimed_count: int
    checksum: int

    @staticmethod
    def from_events(events: CooMatrix, validation_errors: ValidationErrors) -> InputStatistics:
        times = events.values.get("time")
        return InputStatistics(
            row_count=len(events),
            validation_errors=validation_errors,
            bucket_counts=(
                _count_by_bucket(events.row_labels["key"], events.row_indices),
                _count_by_bucket(events.column_labels["key"], events.column_indices),
            ),
            smallest_keys=(
                events.row_labels["key"][:_SKETCH_SIZE],
                events.column_labels["key"][:_SKETCH_SIZE],
            ),
            untimed_count=len(events) if times is None else int(np.isnan(times).sum()),
            checksum=compute_matrix_checksum(events),
        )

    def __add__(self, other: InputStatistics) -> InputStatistics:
        validation_errors = dict(other.validation_errors)
        for description, (count, example) in self.validation_errors.items():
            other_count, _ = validation_errors.get(description, (0, ""))
            validation_errors[description] = (count + other_count, example)
        merged_keys = map(np.union1d, self.smallest_keys, other.smallest_keys)
        return InputStatistics(
            row_count=self.row_count + other.row_count,
            validation_errors=validation_errors,
            bucket_counts=tuple(map(np.add, self.bucket_counts, other.bucket_counts)),
            smallest_keys=tuple(keys[:_SKETCH_SIZE] for keys in merged_keys),
            untimed_count=self.untimed_count + other.untimed_count,
            checksum=self.checksum + other.checksum,
        )

    def require_rows(self, subject: str) -> None:
        """Raise InputError if no row is valid. `subject` starts the message: "The test has"."""
        if self.row_count == 0:
            reason = (
                f" once {self.invalid_count} bad ones are dropped" if self.invalid_count else ""
            )
            raise InputError(f"{subject} no rows{reason}.")

    def require_valid_rows(self, advice: str) -> None:
        if self.validation_errors:
            summary = "; ".join(
                f"{count} {'row has' if count == 1 else 'rows have'} {error}, for example {example}"
                for error, (count, example) in self.validation_errors.items()
            )
            raise InputError(f"{summary}. {advice}")

    @property
    def invalid_count(self) -> int:
        return sum(count for count, _ in self.validation_errors.values())

    @property
    def size(self) -> DatasetSize:
        """The row count, with the user and item counts estimated to within a few per cent."""
        user_count, item_count = map(_estimate_distinct_count, self.smallest_keys)
        return DatasetSize(self.row_count, user_count, item_count)


def _count_by_bucket(keys: np.ndarray, indices: np.ndarray) -> np.ndarray:
    buckets = (keys >> np.uint64(64 - BUCKET_BITS)).astype(np.intp)
    event_counts = np.diff(compute_group_offsets(indices, len(keys)))
    return np.bincount(buckets, event_counts, 2**BUCKET_BITS).astype(np.float32)


def _estimate_distinct_count(smallest_keys: np.ndarray) -> int:
    if len(smallest_keys) < _SKETCH_SIZE:
        return len(smallest_keys)
    return int((_SKETCH_SIZE - 1) * 2.0**64 / float(smallest_keys[-1]))


def ingest_rows(
    rows: RowSource, mapping: ColumnMapping, id_types: IdTypes, skip_invalid: bool
) -> tuple[Partitioned[Iterable[CooMatrix]], InputStatistics]:
    """Read `rows` once, as chunks of events. Invalid rows raise unless `skip_invalid`."""

    def parse_chunk(table: pa.Table) -> tuple[CooMatrix, ValidationErrors]:
        table, errors = _drop_invalid_rows(mapping.convert_columns(table, id_types), mapping)
        return table_to_events(table), errors

    def summarise_chunks(chunks: Iterable[tuple[CooMatrix, ValidationErrors]]) -> InputStatistics:
        return reduce(add, (InputStatistics.from_events(*chunk) for chunk in chunks))

    parsed_chunks = rows.map_chunks(mapping.names, parse_chunk)
    statistics = parsed_chunks.map(summarise_chunks).reduce(add)
    if not skip_invalid:
        statistics.require_valid_rows(
            "Fix the data, or set handleInvalid='skip' to drop such rows."
        )
    event_chunks = parsed_chunks.map(lambda chunks: (events for events, _ in chunks if len(events)))
    return event_chunks, statistics


def read_distinct_ids(
    rows: RowSource, column: str, id_type: str, partitioner: RangePartitioner
) -> Partitioned[Columns]:
    """Return the distinct ids and keys of `column`, or of the only column, partitioned by key."""
    if len(rows.columns) == 1:
        column = rows.columns[0]

    def encode_chunk(table: pa.Table) -> Columns:
        if table["id"].null_count:
            raise InputError(format_null_id_error(column))
        return encode_ids(convert_ids(table["id"], column, id_type))[0]

    def merge_labels(chunks: Iterable[Columns]) -> Columns:
        return merge_ids(list(chunks))[0]

    label_chunks = rows.map_chunks({"id": column}, encode_chunk).map(merge_labels)
    return partitioner.repartition(label_chunks.map(lambda chunk: [chunk]), merge_labels).persist()


def table_to_events(table: pa.Table) -> CooMatrix:
    """Convert a table that has the engine's column names."""
    users, user_indices = encode_ids(table["user"])
    items, item_indices = encode_ids(table["item"])
    for column, labels, indices in (
        ("user_missing", users, user_indices),
        ("item_missing", items, item_indices),
    ):
        if column in table.column_names:
            labels["missing"] = _collect_missing_weights(table[column], labels, indices)
    values: Columns = {
        name: _fill_nulls(table[name], np.dtype(dtype), COLUMN_DEFAULTS[name])
        for name, dtype in _VALUE_DTYPES.items()
        if name in table.column_names
    }
    values.setdefault("rating", np.full(len(table), np.nan, np.float32))
    user_indices = downcast_indices(user_indices, len(users["key"]))
    item_indices = downcast_indices(item_indices, len(items["key"]))
    return CooMatrix(users, items, user_indices, item_indices, values)


def _fill_nulls(values: pa.ChunkedArray, dtype: np.dtype, default: float) -> np.ndarray:
    values = values.cast(pa.from_numpy_dtype(dtype), safe=False)
    if values.null_count:
        values = values.fill_null(dtype.type(default).item())
    return column_from_arrow(values.combine_chunks())


def _collect_missing_weights(
    column: pa.ChunkedArray, labels: Columns, indices: np.ndarray
) -> np.ndarray:
    """Return each label's userWeightCol or itemWeightCol, on which all its rows must agree."""
    lists = column.combine_chunks()
    if lists.null_count or len(pc.unique(pc.list_value_length(lists))) > 1:
        raise InputError("userWeightCol and itemWeightCol need lists of one length, and no nulls.")
    row_weights = column_from_arrow(lists)
    label_weights = np.zeros((len(labels["key"]), row_weights.shape[1]), np.float32)
    label_weights[indices] = row_weights
    is_invalid = (label_weights[indices] != row_weights) | ~np.isfinite(row_weights)
    is_invalid = (is_invalid | (row_weights < 0)).any(1)
    if is_invalid.any():
        raise InputError(
            "userWeightCol and itemWeightCol need one finite, non-negative value for each id; "
            f"see id {labels['id'][indices[is_invalid.argmax()]]}."
        )
    return label_weights


def _drop_invalid_rows(
    table: pa.Table, mapping: ColumnMapping
) -> tuple[pa.Table, ValidationErrors]:
    """Return the valid rows, and the errors. A row counts towards its first error only."""
    error_masks = {}
    for role, column in (("user", mapping.user), ("item", mapping.item)):
        if table[role].null_count:
            error_masks[f"a null id in column '{column}'"] = pc.is_null(table[role])
        if not pa.types.is_integer(table[role].type):
            description = f"an id of over {MAX_ID_LENGTH} characters in column '{column}'"
            error_masks[description] = pc.greater(pc.utf8_length(table[role]), MAX_ID_LENGTH)
    if "rating" in table.column_names:
        description = f"a NaN or infinite rating in column '{mapping.rating}'"
        error_masks[description] = pc.invert(pc.is_finite(table["rating"]))
    if "weight" in table.column_names:
        description = f"a missing, NaN or infinite weight in column '{mapping.weight}'"
        error_masks[description] = pc.invert(pc.fill_null(pc.is_finite(table["weight"]), False))

    errors = {}
    is_invalid = np.zeros(len(table), bool)
    for description, mask in error_masks.items():
        if not pc.any(mask).as_py():
            continue
        has_error = pc.fill_null(mask, False).to_numpy() & ~is_invalid
        if has_error.any():
            (row,) = table.slice(has_error.argmax(), 1).to_pylist()
            example = ", ".join(f"{name}={value!r:.40}" for name, value in row.items())
            errors[description] = (int(has_error.sum()), f"({example})")
            is_invalid |= has_error
    return (table.filter(~is_invalid) if errors else table), errors
