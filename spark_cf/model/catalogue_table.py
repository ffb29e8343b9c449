"""The catalogue table: one row of item attributes per item, and its ingestion.

An input column is stored as `text_<n>` or `vector_<n>`, where n is its index among the attribute
columns. Numbers are stored as text too, so that a file and a DataFrame give the same model. The
PREDICTED_COLUMNS are regressed from the attributes, and match the item table's columns.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from spark_cf.engine import ids
from spark_cf.engine.columns import (
    Columns,
    column_from_arrow,
    concat_rows,
    select_columns,
    sort_by_key,
    take_rows,
)
from spark_cf.engine.keyed_table import RangePartitioner
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.row_source import RowSource
from spark_cf.frozen_model import FrozenModel
from spark_cf.limits import MAX_ITEM_COLUMNS, MAX_VECTOR_LENGTH
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS

PREDICTED_COLUMNS = (IMPLICIT_FACTORS, "factors", "bias")
CONTENT_NEIGHBOURS = "kin"  # the keys of the new items whose attributes are most similar
CONTENT_SIMILARITIES = "kinship"  # the similarity to each of them
CONTENT_NEIGHBOUR_COLUMNS = (CONTENT_NEIGHBOURS, CONTENT_SIMILARITIES)
LABEL_SEPARATOR = "|"  # between the labels of one item, as in MovieLens's genres
VECTOR_TYPE = pa.list_(pa.float32())

_MAX_TEXT_LENGTH = 2_000  # characters; longer text is truncated


class CatalogueMetadata(FrozenModel):
    """The catalogue's schema and size, and the accuracy of its regression."""

    stored_columns: Annotated[dict[str, str], Field(alias="columns")]  # input name to stored name
    item_count: Annotated[int, Field(alias="items")]
    # Of the predicted factors of held-out items, from 0 to 1.
    r_squared: Annotated[float, Field(alias="trust")] = 0.0
    # The width of CONTENT_NEIGHBOUR_COLUMNS, or 0 if the table lacks them.
    neighbour_count: Annotated[int, Field(alias="kin")] = 0

    def resolve_text_column(self, name: str) -> str:
        """Return the stored name of the text column `name`, preferring an exact-case match."""
        text_columns = {
            input_name: stored_name
            for input_name, stored_name in self.stored_columns.items()
            if is_text_column(stored_name)
        }
        matches = [
            stored_name
            for input_name, stored_name in text_columns.items()
            if input_name.lower() == name.lower()
        ]
        if not matches:
            raise create_unknown_name_error("column of the catalogue", name, text_columns)
        return text_columns.get(name, matches[0])


def is_text_column(stored_name: str) -> bool:
    """Return whether `stored_name` is a text column rather than a vector column."""
    return stored_name.startswith("text_")


def split_labels(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the distinct non-empty labels of each text, as (ascending row indices, labels)."""
    label_lists = pc.split_pattern(texts, LABEL_SEPARATOR)
    labels = pc.utf8_trim_whitespace(label_lists.flatten())
    row_indices = pc.list_parent_indices(label_lists).to_numpy()
    encoded_labels = pc.dictionary_encode(labels)
    label_count = len(encoded_labels.dictionary)
    cells = row_indices.astype(np.int64) * label_count + encoded_labels.indices.to_numpy()
    first_indices = np.unique(cells, return_index=True)[1]
    is_non_empty = pc.binary_length(labels).to_numpy()[first_indices] > 0
    first_indices = np.sort(first_indices[is_non_empty])
    return row_indices[first_indices], labels.take(first_indices)


def ingest_catalogue(
    source: RowSource, item_column: str, id_type: str, partitioner: RangePartitioner
) -> tuple[Partitioned[Columns], CatalogueMetadata]:
    """Read and validate `source`, and return one row per item, partitioned by `partitioner`."""
    item_column = source.resolve_column(item_column)
    stored_columns = _assign_stored_names(source, item_column)

    def parse_chunk(table: pa.Table) -> Columns:
        if table["id"].null_count:
            raise InputError(ids.format_null_id_error(item_column))
        distinct_ids, indices = ids.encode_ids(ids.convert_ids(table["id"], item_column, id_type))
        rows = take_rows(distinct_ids, indices)
        for input_name, stored_name in stored_columns.items():
            values = table[stored_name].combine_chunks()
            if is_text_column(stored_name):
                rows[stored_name] = _convert_to_text(values)
            else:
                rows[stored_name] = _convert_to_matrix(values, input_name)
        return sort_by_key(rows)

    input_names = {stored_name: name for name, stored_name in stored_columns.items()}
    chunks: Partitioned[list[Columns]] = (
        source.map_chunks({"id": item_column} | input_names, parse_chunk).map(list).persist()
    )
    vector_lengths = _collect_vector_lengths(chunks, input_names)

    def merge_chunks(received_chunks: Iterable[Columns]) -> Columns:
        padded_chunks = [_pad_empty_vectors(chunk, vector_lengths) for chunk in received_chunks]
        # Raises if two ids have the same hash.
        ids.merge_ids([select_columns(chunk, ["id"]) for chunk in padded_chunks])
        return _drop_duplicate_rows(sort_by_key(concat_rows(padded_chunks)), stored_columns)

    partitions = partitioner.repartition(chunks, merge_chunks).persist()
    item_count = sum(partitions.map(lambda rows: len(rows["key"])).collect())
    if not item_count:
        raise InputError("The catalogue has no rows.")
    return partitions, CatalogueMetadata(stored_columns=stored_columns, item_count=item_count)


def convert_feature_column(values: pa.Array) -> pa.Array:
    """Convert an attribute column to text or to VECTOR_TYPE."""
    if _get_storage_format(values.type) == "text":
        return _convert_to_text(values)
    return values.cast(VECTOR_TYPE, safe=False)


def _assign_stored_names(source: RowSource, item_column: str) -> dict[str, str]:
    """Return the stored name of each attribute column of `source`."""
    attribute_names = [name for name in source.columns if name != item_column]
    if len(attribute_names) > MAX_ITEM_COLUMNS:
        raise InputError(
            f"The catalogue has {len(attribute_names)} columns; the maximum is {MAX_ITEM_COLUMNS}."
        )
    if len(set(source.columns)) < len(source.columns):
        raise InputError(f"The catalogue has two columns with one name: {source.columns}.")
    stored_columns = {}
    for index, name in enumerate(attribute_names):
        try:
            stored_columns[name] = f"{_get_storage_format(source.get_column_type(name))}_{index}"
        except InputError as error:
            raise InputError(f"The catalogue's column '{name}' {error}.") from None
    return stored_columns


def _is_list_type(dtype: pa.DataType) -> bool:
    return (
        pa.types.is_list(dtype)
        or pa.types.is_large_list(dtype)
        or pa.types.is_fixed_size_list(dtype)
    )


def _get_storage_format(dtype: pa.DataType) -> str:
    """Return "vector" for a list of floats, and "text" for any other supported type."""
    element_type = dtype.value_type if _is_list_type(dtype) else dtype
    if pa.types.is_nested(element_type) or element_type in (pa.binary(), pa.large_binary()):
        # Callers prefix the column's name and add the full stop.
        raise InputError(
            f"has type {dtype}. A feature is text, a number, a time or a list of them. "
            "Convert or drop the column"
        )
    return "vector" if _is_list_type(dtype) and pa.types.is_floating(element_type) else "text"


def _convert_to_text(values: pa.Array) -> pa.Array:
    """Convert to trimmed strings. Lists are joined, and nulls become empty strings."""
    if _is_list_type(values.type):
        lists = values.cast(pa.list_(values.type.value_type)).fill_null([])
        offsets = pc.subtract(lists.offsets, lists.offsets[0])
        text_lists = pa.ListArray.from_arrays(offsets, _convert_to_text(lists.flatten()))
        values = pc.binary_join(text_lists, LABEL_SEPARATOR)
    elif pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_finite(values), values, None)
    texts = pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
    return pc.utf8_slice_codeunits(texts, 0, _MAX_TEXT_LENGTH)


def _convert_to_matrix(lists: pa.Array, input_name: str) -> np.ndarray:
    """Convert lists of floats to a matrix, with zeros for a null or empty list."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    elements = column_from_arrow(lists.flatten().cast(pa.float32(), safe=False))
    vector_length = _validate_vector_length(np.unique(lengths).tolist(), input_name)
    if not np.isfinite(elements).all():
        raise InputError(
            f"A vector in the catalogue's column '{input_name}' has a null, NaN or infinity."
        )
    vectors = np.zeros((len(lists), vector_length), np.float32)
    vectors[lengths > 0] = elements.reshape(np.count_nonzero(lengths), vector_length)
    return vectors


def _collect_vector_lengths(
    chunks: Partitioned[list[Columns]], input_names: dict[str, str]
) -> dict[str, int]:
    """Return the length of each vector column, which must be equal in all `chunks`."""
    vector_columns = [name for name in input_names if not is_text_column(name)]

    def list_lengths(partition: list[Columns]) -> set[tuple[str, int]]:
        return {(name, chunk[name].shape[1]) for chunk in partition for name in vector_columns}

    observed_lengths = chunks.map(list_lengths).reduce(set.union)
    return {
        column: _validate_vector_length(
            [length for name, length in observed_lengths if name == column], input_names[column]
        )
        for column in vector_columns
    }


def _validate_vector_length(distinct_lengths: list[int], input_name: str) -> int:
    """Return the only non-zero length, or 0 if there is none."""
    lengths = sorted(length for length in distinct_lengths if length) or [0]
    if len(lengths) > 1 or lengths[0] > MAX_VECTOR_LENGTH:
        raise InputError(
            f"The vectors in the catalogue's column '{input_name}' must have one length, up to "
            f"{MAX_VECTOR_LENGTH:,}. They have {' and '.join(map(str, lengths[:2]))}."
        )
    return lengths[0]


def _pad_empty_vectors(chunk: Columns, vector_lengths: dict[str, int]) -> Columns:
    """Fill with zeros each vector column that is null throughout `chunk`."""
    row_count = len(chunk["key"])
    return chunk | {
        name: np.zeros((row_count, max(1, length)), np.float32)
        for name, length in vector_lengths.items()
        if not chunk[name].shape[1]
    }


def _drop_duplicate_rows(rows: Columns, stored_columns: dict[str, str]) -> Columns:
    """Drop exact duplicates from key-sorted `rows`. Raise InputError if an item's rows conflict."""
    duplicate_indices = np.flatnonzero(rows["key"][1:] == rows["key"][:-1]) + 1
    if not len(duplicate_indices):
        return rows
    duplicates = take_rows(rows, duplicate_indices)
    predecessors = take_rows(rows, duplicate_indices - 1)
    for input_name, stored_name in stored_columns.items():
        if is_text_column(stored_name):
            differs: Any = pc.not_equal(predecessors[stored_name], duplicates[stored_name])
        else:
            differs = (predecessors[stored_name] != duplicates[stored_name]).any(1)
        differs = np.asarray(differs)
        if differs.any():
            raise InputError(
                f"The catalogue has several rows for item {duplicates['id'][differs.argmax()]}, "
                f"which differ in '{input_name}'. Provide one row per item, with multiple "
                f"categories as a list or separated by '{LABEL_SEPARATOR}'."
            )
    return take_rows(rows, np.delete(np.arange(len(rows["key"])), duplicate_indices))
