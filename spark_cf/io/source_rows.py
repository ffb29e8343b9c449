"""The rows that the readers return, and their implementation on an Arrow table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.events.row_source import ArrowRowSource, RowSource


class Signature(NamedTuple):
    """Where a distinct row occurs: the source index of each occurrence, in ascending order."""

    is_timed: bool
    source_indices: tuple[int, ...]

    @staticmethod
    def parse(text: str) -> Signature:
        """Parse the result of `str`."""
        is_timed, *source_indices = text.split(",")
        return Signature(is_timed == "true", tuple(map(int, source_indices)))

    def __str__(self) -> str:
        """Return text such as "true,0,0,2", by which both Arrow and Spark can group and join."""
        return ",".join(map(str, (self.is_timed, *self.source_indices))).lower()


class SourceRows(RowSource):
    """A `RowSource` with the relational operations that the readers and the jobs need."""

    @abstractmethod
    def get_local_table(self) -> pa.Table | None:
        """Return the rows as an Arrow table, or None if they are not on the driver."""

    @abstractmethod
    def count_rows(self) -> int:
        """Return the number of rows."""

    @abstractmethod
    def select(self, columns: Mapping[str, str | None]) -> SourceRows:
        """Select and rename columns.

        `columns` maps each new name to an existing one, or to None for a column of null doubles.
        """

    @abstractmethod
    def distinct(self) -> SourceRows:
        """Return the rows without duplicates."""

    @abstractmethod
    def aggregate_min(self, key_column: str, value_column: str) -> SourceRows:
        """Return one row for each value of `key_column`, with its minimum `value_column`."""

    @property
    def role_columns(self) -> list[str]:
        return [name for name in self.columns if name != SOURCE_INDEX_COLUMN]

    def drop_source_index(self) -> SourceRows:
        """Return the rows without `SOURCE_INDEX_COLUMN`."""
        return self.select({name: name for name in self.role_columns})

    @abstractmethod
    def select_latest_source(self, id_column: str) -> SourceRows:
        """Keep the rows whose id is null, and each id's rows in the last source that has it."""

    @abstractmethod
    def count_signatures(self) -> dict[Signature, int]:
        """Count the distinct rows that are in several sources, by signature."""

    @abstractmethod
    def repeat_distinct_rows(self, repeat_counts: Mapping[Signature, int]) -> SourceRows:
        """Return the role columns, with each distinct row as many times as its signature maps to.

        A row whose signature is not in `repeat_counts` keeps its number of occurrences.
        """


class ArrowSourceRows(ArrowRowSource, SourceRows):
    """Rows in an Arrow table on the driver. Grouping is single-threaded, for a stable order."""

    def get_local_table(self) -> pa.Table:
        return self.table

    def count_rows(self) -> int:
        return len(self.table)

    def select(self, columns: Mapping[str, str | None]) -> SourceRows:
        arrays = [
            pa.nulls(len(self.table), pa.float64()) if name is None else self.table[name]
            for name in columns.values()
        ]
        return ArrowSourceRows(pa.table(arrays, list(columns)))

    def distinct(self) -> SourceRows:
        return ArrowSourceRows(self.table.group_by(self.columns, use_threads=False).aggregate([]))

    def aggregate_min(self, key_column: str, value_column: str) -> SourceRows:
        groups = self.table.group_by(key_column, use_threads=False)
        minimums = ArrowSourceRows(groups.aggregate([(value_column, "min")]))
        return minimums.select({key_column: key_column, value_column: f"{value_column}_min"})

    def select_latest_source(self, id_column: str) -> SourceRows:
        encoded_ids = pc.dictionary_encode(self.table[id_column].combine_chunks(), "encode")
        id_indices = encoded_ids.indices.to_numpy()
        source_indices = self.table[SOURCE_INDEX_COLUMN].to_numpy()
        latest_sources = np.zeros(len(encoded_ids.dictionary), source_indices.dtype)
        np.maximum.at(latest_sources, id_indices, source_indices)
        is_latest = source_indices == latest_sources[id_indices]
        has_no_id = self.table[id_column].is_null().to_numpy()
        return ArrowSourceRows(self.table.filter(is_latest | has_no_id))

    def count_signatures(self) -> dict[Signature, int]:
        groups = self._distinct_rows
        signatures = groups["signature"].filter(groups["is_shared"])
        return {
            Signature.parse(entry["values"]): entry["counts"]
            for entry in pc.value_counts(signatures).to_pylist()
        }

    def repeat_distinct_rows(self, repeat_counts: Mapping[Signature, int]) -> SourceRows:
        groups = self._distinct_rows
        indices = pc.index_in(groups["signature"], pa.array(map(str, repeat_counts), pa.string()))
        mapped_counts = pa.array(repeat_counts.values(), pa.int32()).take(indices)
        counts = pc.coalesce(mapped_counts, groups["occurrence_count"]).to_numpy()
        row_indices = np.repeat(np.arange(len(groups)), counts)
        return ArrowSourceRows(groups.select(self.role_columns).take(row_indices))

    @cached_property
    def _distinct_rows(self) -> pa.Table:
        """The role columns, with signature, occurrence_count and is_shared."""
        groups = self.table.sort_by(SOURCE_INDEX_COLUMN).group_by(
            self.role_columns, use_threads=False
        )
        table = groups.aggregate([(SOURCE_INDEX_COLUMN, name) for name in ("list", "min", "max")])
        sources = table[f"{SOURCE_INDEX_COLUMN}_list"]
        is_timed = pa.scalar(False)
        if "timestamp" in self.columns:
            is_timed = table["timestamp"].is_valid()
        source_text = pc.binary_join(sources.cast(pa.list_(pa.string())), ",")
        columns = {name: table[name] for name in self.role_columns} | {
            "signature": pc.binary_join_element_wise(is_timed.cast(pa.string()), source_text, ","),
            "occurrence_count": pc.list_value_length(sources),
            "is_shared": pc.less(
                table[f"{SOURCE_INDEX_COLUMN}_min"], table[f"{SOURCE_INDEX_COLUMN}_max"]
            ),
        }
        return pa.table(columns)
