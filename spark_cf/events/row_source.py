"""The interface through which rows are ingested, and its implementation for Arrow tables."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.errors import InputError

_ROWS_PER_CHUNK = 1_000_000


class RowSource(ABC):
    """Rows with named columns. Names match case-insensitively, as in Spark."""

    columns: list[str]
    # Set by a reader that converted times with no zone to epoch seconds, as if they were UTC.
    has_zoneless_times = False

    def has_column(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.columns)

    def resolve_column(self, name: str) -> str:
        """Return the column that `name` matches, preferring an exact match."""
        if not self.has_column(name):
            raise InputError(f"There is no column '{name}'. The columns are {self.columns}.")
        if name in self.columns:
            return name
        return next(column for column in self.columns if column.lower() == name.lower())

    def get_column_type(self, name: str) -> pa.DataType:
        return self._get_type_at(self.columns.index(self.resolve_column(name)))

    def may_have_local_times(self, time_column: str | None) -> bool:
        """Return whether a value of `time_column` has no zone, and so may not be in UTC."""
        if not time_column:
            return False
        time_type = self.get_column_type(time_column)
        if pa.types.is_timestamp(time_type):
            return not time_type.tz
        return self.has_zoneless_times or pa.types.is_date(time_type)

    @abstractmethod
    def _get_type_at(self, index: int) -> pa.DataType: ...

    @abstractmethod
    def map_chunks(
        self, names: Mapping[str, str], parse: Callable[[pa.Table], Any]
    ) -> Partitioned[Iterable]:
        """Read the rows once, and apply `parse` to chunks of bounded size.

        `names` maps each column name of a chunk to a column of this source.
        """


class ArrowRowSource(RowSource):
    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.columns = table.column_names

    def _get_type_at(self, index: int) -> pa.DataType:
        return self.table.schema.types[index]

    def map_chunks(
        self, names: Mapping[str, str], parse: Callable[[pa.Table], Any]
    ) -> Partitioned[Iterable]:
        columns = {alias: self.table[self.resolve_column(name)] for alias, name in names.items()}
        return split_table(pa.table(columns)).map(lambda chunk: [parse(chunk)])


def split_table(table: pa.Table) -> LocalPartitioned[pa.Table]:
    starts = range(0, max(1, len(table)), _ROWS_PER_CHUNK)
    return LocalPartitioned([table.slice(start, _ROWS_PER_CHUNK) for start in starts])


def is_local_table(value: Any) -> bool:
    """Return whether `value` is a pandas DataFrame or an Arrow table, without importing pandas."""
    pandas = sys.modules.get("pandas")
    is_dataframe = pandas is not None and isinstance(value, pandas.DataFrame)
    return is_dataframe or isinstance(value, pa.Table | pa.RecordBatch)


def to_arrow_table(data: Any, argument_name: str) -> pa.Table:
    """Convert pandas or Arrow `data`. pandas' NaN becomes null, and a named index a column."""
    if not is_local_table(data):
        raise InputError(
            f"{argument_name} must be a Spark or pandas DataFrame or an Arrow table, "
            f"not {type(data).__name__}."
        )
    try:
        if isinstance(data, pa.Table | pa.RecordBatch):
            table = pa.table(data)
        else:
            index_names = [name for name in data.index.names if name and name not in data.columns]
            data = data.reset_index(index_names) if index_names else data
            table = pa.Table.from_pandas(data, preserve_index=False)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{argument_name} cannot be used: {error}") from None
    return pa.Table.from_arrays(list(map(_decode_column, table.columns)), table.column_names)


def to_id_table(ids: Any, column_name: str, argument_name: str) -> pa.Table:
    """Convert a table, or a flat collection of `ids`, which becomes the column `column_name`."""
    if is_local_table(ids):
        return to_arrow_table(ids, argument_name)
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise InputError(f"Give {argument_name} as a list of ids or a DataFrame, not {ids!r:.60}.")
    if not isinstance(ids, pa.Array | pa.ChunkedArray):
        values = [value.item() if isinstance(value, np.generic) else value for value in ids]
        try:
            ids = pa.array(values, None if values else pa.int64())
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"The ids of {argument_name} must all be of one type: {error}"
            ) from None
    if pa.types.is_nested(ids.type) or ids.type in (pa.bool_(), pa.binary()):
        raise InputError(f"{argument_name} must hold single ids, not {ids[0].as_py()!r:.60}.")
    return pa.table({column_name: _decode_column(ids)})


def _decode_column(values: Any) -> Any:
    """Remove dictionary encoding, and cast large strings and string views to plain strings."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if values.type in (pa.large_string(), pa.string_view()):
        return values.cast(pa.string())
    return values
