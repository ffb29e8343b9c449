"""A partition of a sparse matrix in coordinate format, with the keys of its rows and columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_rows,
    search_keys,
    select_columns,
    take_rows,
)
from spark_cf.engine.ids import merge_ids
from spark_cf.engine.packing import pack_indices, pack_values
from spark_cf.kernels.hashing import argsort_groups, compute_group_offsets

# The value of an entry whose matrix lacks the column. Stored checksums depend on these.
COLUMN_DEFAULTS: dict[str, float] = {
    "rating": np.nan,
    "time": np.nan,
    "last": np.nan,
    "counted_until": np.nan,
    "weight": 1,
    "events": 1,
    "kind": 0,
    "batch": 0,
    "copy": 0,
    "repeat": 0,
    "claim_set": 0,
    "event_id": 0,
    "deleted": 0,
    "source": 0,
}


@dataclass(frozen=True)
class CooMatrix:
    """A sparse matrix whose entries have any number of named values. A cell may repeat.

    The ratings (ann, tea, 5), (ann, jam, 3) and (bob, tea, 4), with ann < bob and jam < tea by key:

        row_labels    = ann, bob    row_indices      = 0, 0, 1
        column_labels = jam, tea    column_indices   = 0, 1, 1
                                    values["rating"] = 3, 5, 4

    Attributes:
        row_labels: The `key`, and usually the `id`, of each row, sorted by key.
        column_labels: The same for each column.
        row_indices: Each entry's index in `row_labels`.
        column_indices: Each entry's index in `column_labels`.
        values: Arrays with one element per entry.
    """

    row_labels: Columns
    column_labels: Columns
    row_indices: np.ndarray
    column_indices: np.ndarray
    values: Columns

    def __len__(self) -> int:
        return len(self.row_indices)

    def __reduce__(self) -> tuple:
        values = {name: pack_values(array) for name, array in self.values.items()}
        row_indices = pack_indices(self.row_indices, len(self.row_labels["key"]))
        fields = (self.row_labels, self.column_labels, row_indices, self.column_indices, values)
        return CooMatrix, fields

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The dtype of each value column."""
        return {name: array.dtype for name, array in self.values.items()}

    def with_default_columns(self, dtypes: dict[str, np.dtype]) -> CooMatrix:
        """Add the value columns of `dtypes` that are absent, filled from `COLUMN_DEFAULTS`."""
        default_columns = {
            name: np.full(len(self), COLUMN_DEFAULTS[name], dtypes[name])
            for name in dtypes.keys() - self.values.keys()
        }
        return replace(self, values=self.values | default_columns)

    def transpose(self) -> CooMatrix:
        """Swap rows and columns, keeping the order of the entries."""
        return CooMatrix(
            self.column_labels, self.row_labels, self.column_indices, self.row_indices, self.values
        )

    def take(self, indices: np.ndarray) -> CooMatrix:
        """Return the entries at `indices`, with all the labels."""
        return CooMatrix(
            self.row_labels,
            self.column_labels,
            self.row_indices.take(indices),
            self.column_indices.take(indices),
            take_rows(self.values, indices),
        )

    def filter(self, mask: np.ndarray) -> CooMatrix:
        """Return the entries where `mask` is true, with all the labels."""
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def drop_ids(self, **values: np.ndarray) -> CooMatrix:
        """Keep only the labels' keys, and replace all value columns with `values`."""
        return CooMatrix(
            select_columns(self.row_labels, ()),
            select_columns(self.column_labels, ()),
            self.row_indices,
            self.column_indices,
            values,
        )

    def drop_empty_labels(self) -> CooMatrix:
        """Remove the rows and columns that have no entries."""
        row_labels, row_indices = _drop_unused_labels(self.row_labels, self.row_indices)
        column_labels, column_indices = _drop_unused_labels(self.column_labels, self.column_indices)
        return CooMatrix(row_labels, column_labels, row_indices, column_indices, self.values)

    def compute_indptr(self) -> np.ndarray:
        """Return the CSR row offsets that the entries have when sorted by row."""
        return compute_group_offsets(self.row_indices, len(self.row_labels["key"]))

    def sort_by_row(self) -> CooMatrix:
        """Sort the entries by row, stably."""
        return self.take(argsort_groups(self.row_indices, len(self.row_labels["key"])))

    def sort_by_cell(self, order: np.ndarray | None = None) -> CooMatrix:
        """Sort the entries by row and then by column.

        Entries of the same cell keep their order, or follow the permutation `order` if given.
        """
        column_indices = self.column_indices if order is None else self.column_indices.take(order)
        column_order = argsort_groups(column_indices, len(self.column_labels["key"]))
        if order is not None:
            column_order = order.take(column_order)
        row_order = argsort_groups(self.row_indices.take(column_order), len(self.row_labels["key"]))
        return self.take(column_order.take(row_order))

    def compute_cell_indices(self) -> np.ndarray:
        """Return each entry's row-major index in the dense matrix."""
        column_count = len(self.column_labels["key"])
        return self.row_indices.astype(np.int64) * column_count + self.column_indices

    def compute_cell_keys(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a key for each entry at `indices`, from its row key and column key alone."""
        row_keys = self.row_labels["key"].take(self.row_indices[indices])
        # The factor distinguishes (a, b) from (b, a), since users and items may have equal ids.
        row_keys *= np.uint64(3)
        row_keys += self.column_labels["key"].take(self.column_indices[indices])
        return row_keys

    def isin(self, other: CooMatrix) -> np.ndarray:
        """Return whether each entry's cell occurs in `other`, which must be sorted by cell."""
        other_rows, has_row = search_keys(other.row_labels["key"], self.row_labels["key"])
        other_columns, has_column = search_keys(
            other.column_labels["key"], self.column_labels["key"]
        )
        cell_indices = (
            other_rows[self.row_indices] * len(other.column_labels["key"])
            + other_columns[self.column_indices]
        )
        _, has_cell = search_keys(other.compute_cell_indices(), cell_indices)
        return has_row[self.row_indices] & has_column[self.column_indices] & has_cell

    def is_first_in_cell(self) -> np.ndarray:
        """Return whether each entry is the first of its cell. Requires sorting by cell."""
        is_first = np.ones(len(self), bool)
        is_first[1:] = self.column_indices[1:] != self.column_indices[:-1]
        is_first[1:] |= self.row_indices[1:] != self.row_indices[:-1]
        return is_first

    def find_row_entries(self, row_selector: np.ndarray) -> np.ndarray:
        """Return the indices of the entries of some rows. Requires sorting by row.

        `row_selector` is a mask over `row_labels`, or indices into it.
        """
        indptr = self.compute_indptr()
        return concatenate_ranges(indptr[:-1][row_selector], indptr[1:][row_selector])

    def describe_entry(self, index: int | np.integer) -> str:
        """Format the user id and item id of entry `index` for an error message."""
        user_id = self.row_labels["id"][self.row_indices[index]].as_py()
        item_id = self.column_labels["id"][self.column_indices[index]].as_py()
        return f"user {user_id!r:.40}, item {item_id!r:.40}"

    def split_by_key_range(self, range_bounds: np.ndarray) -> Iterator[tuple[int, CooMatrix]]:
        """Yield (partition index, entries) for each range of row keys, keeping the entry order."""
        if len(range_bounds) == 0:
            yield 0, self
            return
        partition_count = len(range_bounds) + 1
        row_partitions = np.searchsorted(range_bounds, self.row_labels["key"], "right")
        entry_partitions = row_partitions.astype(np.uint32).take(self.row_indices)
        offsets = compute_group_offsets(entry_partitions, partition_count)
        grouped = self
        if (entry_partitions[1:] < entry_partitions[:-1]).any():
            grouped = self.take(argsort_groups(entry_partitions, partition_count))
        for partition_index, (start, stop) in enumerate(pairwise(offsets)):
            chunk = replace(
                grouped,
                row_indices=grouped.row_indices[start:stop],
                column_indices=grouped.column_indices[start:stop],
                values={name: array[start:stop] for name, array in grouped.values.items()},
            )
            yield partition_index, chunk.drop_empty_labels()

    @staticmethod
    def align(chunks: Sequence[CooMatrix]) -> list[CooMatrix]:
        """Reindex `chunks` to the union of their labels, and give them the same value columns."""
        row_labels, row_mappings = merge_ids([chunk.row_labels for chunk in chunks])
        column_labels, column_mappings = merge_ids([chunk.column_labels for chunk in chunks])
        row_count = len(row_labels["key"])
        column_count = len(column_labels["key"])
        dtypes = {name: dtype for chunk in chunks for name, dtype in chunk.dtypes.items()}
        return [
            CooMatrix(
                row_labels,
                column_labels,
                downcast_indices(row_mapping, row_count).take(chunk.row_indices),
                downcast_indices(column_mapping, column_count).take(chunk.column_indices),
                chunk.with_default_columns(dtypes).values,
            )
            for chunk, row_mapping, column_mapping in zip(
                chunks, row_mappings, column_mappings, strict=True
            )
        ]

    @staticmethod
    def concat(chunks: Sequence[CooMatrix]) -> CooMatrix:
        """Concatenate the entries of one or more `chunks`, merging their labels."""
        if len(chunks) == 1:
            return chunks[0]
        chunks = CooMatrix.align(chunks)
        return replace(
            chunks[0],
            row_indices=np.concatenate([chunk.row_indices for chunk in chunks]),
            column_indices=np.concatenate([chunk.column_indices for chunk in chunks]),
            values=concat_rows([chunk.values for chunk in chunks]),
        )


def downcast_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Cast `indices`, which are below `size`, to uint16 or uint32, to reduce shuffle bytes."""
    return indices.astype(np.uint16 if size <= 2**16 else np.uint32, copy=False)


def concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, stop)` for each of `starts` and `stops`."""
    lengths = stops - starts
    return np.arange(lengths.sum()) + np.repeat(stops - np.cumsum(lengths), lengths)


def _drop_unused_labels(labels: Columns, indices: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Return the `labels` that `indices` refers to, and `indices` renumbered to match."""
    is_used = np.diff(compute_group_offsets(indices, len(labels["key"]))) > 0
    if is_used.all():
        return labels, indices
    index_mapping = downcast_indices(np.cumsum(is_used) - 1, int(is_used.sum()))
    return filter_rows(labels, is_used), index_mapping.take(indices)
