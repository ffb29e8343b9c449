"""Reads a list of users to delete, which must be read completely or not at all."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.engine.backend import Backend
from spark_cf.errors import InputError
from spark_cf.io.options import ReadOptions
from spark_cf.io.read_request import StoredIdLookup
from spark_cf.io.readers import SchemaRecord, SourceName, read_source
from spark_cf.io.source_rows import SourceRows

_ID_SEPARATOR_PATTERN = r"[\s,;|]+"
_MAX_CHECKED_VALUES = 10_000


def read_user_list(
    backend: Backend,
    source: SourceName,
    options: ReadOptions | None,
    like: SchemaRecord,
    find_stored_ids: StoredIdLookup,
) -> SourceRows:
    """Read the distinct ids of `source`, which may be empty, into the column "user".

    Unlike `read_ids`, this never selects a column by position, never skips a stored id as a header
    or a title, and with `drop_bad_rows` drops only rows that have no id.

    Args:
        backend: Provides the file systems, and runs the parsers.
        source: A one-column list, or a table with a user column.
        options: The read options. Unset ones are inferred.
        like: The `reading` of the store's training input.
        find_stored_ids: Returns those of the given strings that are user ids in the store.

    Raises:
        InputError: The source is missing or invalid, or a line may have several ids.
    """
    users = read_source(
        backend,
        source,
        options,
        like=like,
        allow_empty=True,
        roles=("user",),
        find_stored_ids=find_stored_ids,
    ).rows.distinct()
    table = users.get_local_table()
    if table is not None and table["user"].type == pa.string():
        _reject_joined_ids(table["user"], source, find_stored_ids)
    return users


def _reject_joined_ids(
    ids: pa.ChunkedArray, source: SourceName, find_stored_ids: StoredIdLookup
) -> None:
    """Raise InputError for a value that is not a stored id, but has one between separators."""
    has_separator = pc.match_substring_regex(ids, _ID_SEPARATOR_PATTERN)
    values = ids.filter(has_separator).slice(0, _MAX_CHECKED_VALUES).to_pylist()
    if not values:
        return
    tokens_by_value = {
        value: set(filter(None, re.split(_ID_SEPARATOR_PATTERN, value))) for value in values
    }
    stored_ids = set(find_stored_ids(sorted(set(values).union(*tokens_by_value.values()))))
    for value, tokens in tokens_by_value.items():
        if value not in stored_ids and tokens & stored_ids:
            raise InputError(
                f"{source} has {value!r}, which seems to be several ids; put one on a line."
            )
