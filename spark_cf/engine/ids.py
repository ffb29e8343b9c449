"""User and item ids, and the 64-bit keys that represent them inside the engine.

Rows are sorted and partitioned by key, so results do not depend on the order of the input. Integer
ids map to keys one to one. String ids are hashed, and `merge_ids` detects collisions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.engine.columns import Columns, concat_rows, take_rows
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.kernels.hashing import hash_strings, splitmix64

# The types in which a model returns ids, by their Spark SQL names.
ARROW_ID_TYPES = {
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "string": pa.string(),
}

IdTypes = tuple[str, str]  # The Spark SQL types of user ids and of item ids.


def is_string_type(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric_type(arrow_type: pa.DataType) -> bool:
    return (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
    )


def infer_id_type(arrow_type: pa.DataType, column_name: str) -> str:
    """Return the key of `ARROW_ID_TYPES` for a column of `arrow_type`, or raise InputError."""
    if is_string_type(arrow_type):
        return "string"
    if not (is_numeric_type(arrow_type) or pa.types.is_null(arrow_type)):
        raise InputError(
            f"Column '{column_name}' has type {arrow_type}; ids must be whole numbers or strings."
        )
    for id_type, candidate_type in ARROW_ID_TYPES.items():
        if candidate_type == arrow_type:
            return id_type
    return "bigint"


def convert_ids(ids: Any, column_name: str, model_id_type: str) -> Any:
    """Convert the Arrow array `ids` to strings or integers, to match `model_id_type`.

    Raise InputError if the conversion would lose information, as it would for 1.5 or "03".
    """
    if infer_id_type(ids.type, column_name) == model_id_type == "string":
        return ids.cast(pa.string())
    if not pa.types.is_signed_integer(ids.type):
        ids = _convert_to_integers(ids, column_name)
    return ids.cast(pa.string()) if model_id_type == "string" else ids


def _convert_to_integers(ids: Any, column_name: str) -> Any:
    if (integers := _cast_losslessly(ids)) is not None:
        return integers
    # Bisect to find the first invalid id for the message.
    while len(ids) > 1:
        middle = len(ids) // 2
        ids = ids[:middle] if _cast_losslessly(ids[:middle]) is None else ids[middle:]
    raise InputError(
        f"Column '{column_name}' holds '{ids[0]}', which is not exactly a whole number, so it "
        "cannot be converted to an integer id."
    )


def _cast_losslessly(ids: Any) -> Any:
    """Return `ids` as int64, or None if any of them does not survive the round trip."""
    try:
        integers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    if is_string_type(ids.type) and not integers.cast(ids.type).equals(ids):
        return None
    return integers


def format_null_id_error(column_name: str) -> str:
    return f"Column '{column_name}' holds a null id."


def get_storage_id_type(model_id_type: str) -> str:
    """Return the type in which ids of `model_id_type` are stored: all integers are bigint."""
    return "string" if model_id_type == "string" else "bigint"


def widen_id_type(partitions: Partitioned[Columns], model_id_type: str) -> str:
    """Return `model_id_type`, or bigint if any id in `partitions` is outside its range."""
    if model_id_type == get_storage_id_type(model_id_type):
        return model_id_type
    limit = 2 ** (ARROW_ID_TYPES[model_id_type].bit_width - 1)

    def is_in_range(rows: Columns) -> bool:
        ids = rows["id"].to_numpy()
        return bool(((-limit <= ids) & (ids < limit)).all())

    return model_id_type if all(partitions.map(is_in_range).collect()) else "bigint"


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Return the key of each integer or string in `ids`."""
    if pa.types.is_integer(ids.type):
        return splitmix64(ids.to_numpy().astype(np.int64).view(np.uint64))
    ids = ids.cast(pa.large_string())
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[ids.offset : ids.offset + len(ids) + 1]
    return hash_strings(offsets, np.frombuffer(data_buffer or b"", np.uint8))


def encode_ids(ids: pa.Array | pa.ChunkedArray) -> tuple[Columns, np.ndarray]:
    """Return the distinct ids with their keys, sorted by key, and each input id's index there."""
    encoded = pc.dictionary_encode(ids)
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    storage_type = pa.int64() if pa.types.is_integer(encoded.dictionary.type) else pa.string()
    distinct_ids = encoded.dictionary.cast(storage_type)
    labels, (label_indices,) = merge_ids([{"key": hash_ids(distinct_ids), "id": distinct_ids}])
    return labels, label_indices.take(encoded.indices.to_numpy())


def merge_ids(chunks: Sequence[Columns]) -> tuple[Columns, list[np.ndarray]]:
    """Return the union of `chunks` sorted by key, and for each chunk its rows' indices there.

    For a repeated key, the last row wins. Raise InputError if two string ids have the same key.
    """
    all_rows = concat_rows(chunks)
    keys, merged_indices = np.unique(all_rows["key"], return_inverse=True)
    last_occurrences = np.empty(len(keys), np.intp)
    last_occurrences[merged_indices] = np.arange(len(merged_indices))
    merged_rows = take_rows(all_rows, last_occurrences)
    if "id" in all_rows and not pa.types.is_integer(all_rows["id"].type):
        _check_hash_collisions(all_rows["id"], merged_rows["id"].take(merged_indices))
    chunk_ends = np.cumsum([len(chunk["key"]) for chunk in chunks])
    return merged_rows, np.split(merged_indices.astype(np.uint32), chunk_ends[:-1])


def _check_hash_collisions(ids: pa.Array, merged_ids: pa.Array) -> None:
    if merged_ids.equals(ids):
        return
    index = pc.index(pc.not_equal(merged_ids, ids), True).as_py()
    raise InputError(
        f"The ids '{merged_ids[index]}' and '{ids[index]}' have the same 64-bit hash. "
        "Rename one of them."
    )
