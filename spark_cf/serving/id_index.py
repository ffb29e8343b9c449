"""Maps the ids in a request to row indices of a table."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns
from spark_cf.errors import InputError
from spark_cf.events.row_source import to_id_table
from spark_cf.kernels.hashing import find_key_indices, hash_strings

Id = int | str

_INT64_RANGE = range(-(2**63), 2**63)


class IdIndex:
    """A sorted index of a table's ids. A dict would take more memory than short vectors do.

    Ids of the model's own type bypass Arrow, whose calls would take a third of a request's time.
    Errors name the `argument_name` that each method is passed.
    """

    def __init__(self, rows: Columns, id_type: str, column_name: str) -> None:
        self._keys = rows["key"]
        self._row_count = len(self._keys)
        self._id_type = id_type
        self._column_name = column_name
        self._has_string_ids = id_type == "string"
        if not self._has_string_ids:
            integer_ids = rows["id"].to_numpy().astype(np.int64, copy=False)
            self._row_indices = np.argsort(integer_ids).astype(np.uint32)
            self._sorted_ids = integer_ids[self._row_indices]

    def find_index(self, raw_id: Any, argument_name: str) -> int | None:
        """Return the row index of `raw_id`, or None if it is unknown."""
        if type(raw_id) is int and not self._has_string_ids and raw_id in _INT64_RANGE:
            sorted_index = self._sorted_ids.searchsorted(raw_id)
            if sorted_index < self._row_count and self._sorted_ids[sorted_index] == raw_id:
                return int(self._row_indices[sorted_index])
            return None
        indices = self.find_indices([raw_id], argument_name)
        return int(indices[0]) if len(indices) else None

    def find_indices(self, raw_ids: Any, argument_name: str) -> np.ndarray:
        """Return the row indices of the known ids among `raw_ids`, in the same order."""
        try:
            if not self._has_native_type(raw_ids):
                raw_ids = self._convert_ids(raw_ids, argument_name)
            if self._has_string_ids:
                return self._find_strings(raw_ids)
            return self._find_integers(raw_ids)
        except UnicodeError as error:
            raise InputError(
                f"{argument_name} has an id that is not valid UTF-8: {error}"
            ) from None
        except OverflowError:
            raise InputError(f"{argument_name} has an id that does not fit in 64 bits.") from None

    def compute_keys(self, raw_ids: Any, argument_name: str) -> np.ndarray:
        """Return the keys of `raw_ids`, known or not."""
        arrow_type = ids.ARROW_ID_TYPES[ids.get_storage_id_type(self._id_type)]
        return ids.hash_ids(pa.array(self._convert_ids(raw_ids, argument_name), arrow_type))

    def _has_native_type(self, raw_ids: Any) -> bool:
        native_type = str if self._has_string_ids else int
        return isinstance(raw_ids, list | tuple | set) and set(map(type, raw_ids)) <= {native_type}

    def _convert_ids(self, raw_ids: Any, argument_name: str) -> list[Id]:
        """Convert `raw_ids` to the model's id type, by the same rules as in batch jobs."""
        table = to_id_table(raw_ids, self._column_name, argument_name)
        if table.num_columns > 1:
            raise InputError(
                f"Pass {argument_name} as a list of ids, not as a table with the columns "
                f"{table.column_names}."
            )
        if table[0].null_count:
            raise InputError(f"{argument_name} has a null id.")
        return ids.convert_ids(table[0], self._column_name, self._id_type).to_pylist()

    def _find_strings(self, string_ids: Collection[str]) -> np.ndarray:
        encoded_ids = [string_id.encode() for string_id in string_ids]
        offsets = np.array([0, *accumulate(map(len, encoded_ids))])
        keys = hash_strings(offsets, np.frombuffer(b"".join(encoded_ids), np.uint8))
        indices = find_key_indices(self._keys, keys)
        return indices[indices < self._row_count]

    def _find_integers(self, integer_ids: Collection[int]) -> np.ndarray:
        requested_ids = np.fromiter(integer_ids, np.int64, len(integer_ids))
        sorted_indices = self._sorted_ids.searchsorted(requested_ids)
        is_known = self._sorted_ids.take(sorted_indices, mode="clip") == requested_ids
        return self._row_indices[sorted_indices[is_known]]
