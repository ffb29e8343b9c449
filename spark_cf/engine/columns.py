"""Operations on `Columns`: named arrays of equal length, in which rows are stored and shuffled.

Rows that represent users or items have a `key` column, and are sorted by it.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

Columns = dict[str, Any]  # The values are NumPy arrays, except that `id` is an Arrow array.


def select_columns(columns: Columns, names: Iterable[str]) -> Columns:
    """Return the `key` column and the columns `names`, ignoring any that do not exist."""
    return {name: columns[name] for name in ("key", *names) if name in columns}


def merge_columns(*tables: Columns) -> Columns:
    """Return the columns of `tables`, which have the same rows. For equal names, the last wins."""
    return {name: values for table in tables for name, values in table.items()}


def take_rows(columns: Columns, indices: np.ndarray) -> Columns:
    """Return the rows at `indices`."""
    return {
        name: values.take(indices) if isinstance(values, pa.Array) else values.take(indices, axis=0)
        for name, values in columns.items()
    }


def filter_rows(columns: Columns, mask: np.ndarray) -> Columns:
    """Return the rows where `mask` is true, without copying if it is true everywhere."""
    return columns if mask.all() else take_rows(columns, np.flatnonzero(mask))


def concat_rows(chunks: Sequence[Columns]) -> Columns:
    """Concatenate one or more `chunks`. The result has the columns of the first."""
    if len(chunks) == 1:
        return chunks[0]
    concatenated = {}
    for name, values in chunks[0].items():
        concatenate = pa.concat_arrays if isinstance(values, pa.Array) else np.concatenate
        concatenated[name] = concatenate([chunk[name] for chunk in chunks])
    return concatenated


def search_keys(keys: np.ndarray, requested_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each requested key's index in the sorted `keys`, and whether it is present.

    The index of an absent key is arbitrary, but in bounds unless `keys` is empty.
    """
    if len(keys) == 0:
        return np.zeros(len(requested_keys), np.intp), np.zeros(len(requested_keys), bool)
    indices = np.minimum(np.searchsorted(keys, requested_keys), len(keys) - 1)
    return indices, keys[indices] == requested_keys


def filter_by_keys(columns: Columns, requested_keys: np.ndarray) -> Columns:
    """Return the rows whose keys are among the sorted `requested_keys`."""
    keys = columns["key"]
    if len(keys) == 0:
        return columns
    start = np.searchsorted(requested_keys, keys[0])
    stop = np.searchsorted(requested_keys, keys[-1], "right")
    keys_in_range = requested_keys[start:stop]
    if np.array_equal(keys_in_range, keys):
        return columns
    indices, is_present = search_keys(keys, keys_in_range)
    return take_rows(columns, indices[is_present])


def lookup_rows(chunks: Sequence[Columns], requested_keys: np.ndarray) -> Columns:
    """Return one row for each of the sorted `requested_keys`, from `chunks` in key order.

    If any key is absent, its row is all zeros and the result has no `id` column.
    """
    matched_rows = concat_rows([filter_by_keys(chunk, requested_keys) for chunk in chunks])
    if len(matched_rows["key"]) == len(requested_keys):
        return matched_rows
    zero_rows = {
        name: np.zeros((len(requested_keys), *values.shape[1:]), values.dtype)
        for name, values in matched_rows.items()
        if name != "id"
    }
    return overwrite_rows(zero_rows | {"key": requested_keys}, matched_rows)


def overwrite_rows(columns: Columns, updates: Columns) -> Columns:
    """Return `columns` with the values in `updates`, whose keys must all be in `columns`.

    `id`, and any column that only one of the two has, is not updated.
    """
    if len(updates["key"]) == 0:
        return columns
    indices = np.searchsorted(columns["key"], updates["key"])
    updated = dict(columns)
    for name in (updates.keys() & columns.keys()) - {"key", "id"}:
        updated[name] = columns[name].copy()
        updated[name][indices] = updates[name]
    return updated


def sort_by_key(columns: Columns) -> Columns:
    """Sort the rows by key, stably, and without copying if they are already sorted."""
    keys = columns["key"]
    is_sorted = (keys[:-1] <= keys[1:]).all()
    return columns if is_sorted else take_rows(columns, np.argsort(keys, kind="stable"))


def split_by_key_range(columns: Columns, range_bounds: np.ndarray) -> list[Columns]:
    """Split key-sorted rows at `range_bounds`, into len(range_bounds) + 1 chunks."""
    offsets = [0, *np.searchsorted(columns["key"], range_bounds), len(columns["key"])]
    return [
        {name: _slice_column(values, start, stop) for name, values in columns.items()}
        for start, stop in pairwise(offsets)
    ]


def _slice_column(values: Any, start: int, stop: int) -> Any:
    if isinstance(values, pa.Array):
        # Copy, because pickling an Arrow slice serialises its whole parent buffer.
        return values.take(np.arange(start, stop))
    return values[start:stop]


def sum_by_key(chunks: Sequence[Columns]) -> Columns:
    """Add up the rows that have equal keys. Keys must be distinct within each chunk."""
    keys = np.unique(np.concatenate([chunk["key"] for chunk in chunks]))
    indices_by_chunk = [np.searchsorted(keys, chunk["key"]) for chunk in chunks]
    sums: Columns = {"key": keys}
    for name in chunks[0].keys() - {"key"}:
        first_values = chunks[0][name]
        sums[name] = np.zeros((len(keys), *first_values.shape[1:]), first_values.dtype)
        for chunk, indices in zip(chunks, indices_by_chunk, strict=True):
            sums[name][indices] += chunk[name]
    return sums


def column_to_arrow(values: Any) -> pa.Array:
    """Convert a column to Arrow. A two-dimensional array becomes one list per row."""
    if isinstance(values, pa.Array):
        return values
    if values.ndim == 1:
        return pa.array(values)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
    return pa.ListArray.from_arrays(offsets, np.ascontiguousarray(values).reshape(-1))


def column_from_arrow(values: pa.Array) -> np.ndarray:
    """Invert `column_to_arrow`. Null numbers become NaN."""
    if not pa.types.is_list(values.type):
        return values.to_numpy(zero_copy_only=False, writable=True)
    flat_values = column_from_arrow(values.flatten())
    return flat_values.reshape(len(values), len(flat_values) // max(1, len(values)))


def cast_to_schema(schema: pa.Schema, table: pa.Table) -> pa.Table:
    """Rename and cast the columns of `table` to those of `schema`, by position."""
    return table.rename_columns(schema.names).cast(schema)
