"""The `export` job: the factors as an .npz file. docs/format.md gives the scoring formulas."""

import io
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import Columns, concat_rows
from spark_cf.engine.keyed_table import ENTITY_TYPES, EntityType
from spark_cf.errors import InputError
from spark_cf.model.state import SIGMOID_GATE_OFFSET, Model
from spark_cf.ranking.inference_items import prepare_for_ranking

_MAX_EXPORT_BYTES = 2 * 2**30


def export_factors(model: Model) -> bytes:
    """Return the content of an .npz file with the ids, factors and scoring constants of `model`.

    Raises:
        InputError: If the factors exceed `_MAX_EXPORT_BYTES`.
    """
    model = prepare_for_ranking(model)
    if _count_factor_bytes(model) > _MAX_EXPORT_BYTES:
        raise InputError(
            f"The factors exceed {_MAX_EXPORT_BYTES // 2**30} GiB, the limit for one .npz file. "
            "Write model.userFactors and model.itemFactors as Parquet instead."
        )
    parameters = model.parameters
    scale = parameters.scale
    arrays: dict[str, Any] = {
        "mean": scale.mean if parameters.explicit_factors else 0.0,
        "ranked_by": parameters.ranking.mode,
        "lowest": scale.bounds[0],
        "highest": scale.bounds[1],
        "liking": parameters.ranking.rating_weight / scale.standard_deviation,
        "gate_centre": SIGMOID_GATE_OFFSET,
    }
    for entity in ENTITY_TYPES:
        arrays |= _collect_entity_arrays(model, entity)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _count_factor_bytes(model: Model) -> int:
    """Return the total size of the id and factor columns of both tables."""
    column_names = ["id"]
    for component in (model.parameters.implicit_factors, model.parameters.explicit_factors):
        if component:
            column_names.extend(component.columns)

    def count_partition_bytes(rows: Columns) -> tuple[int]:
        return (sum(rows[name].nbytes for name in column_names),)

    return sum(table.sum(count_partition_bytes)[0] for table in model.tables)


def _collect_entity_arrays(model: Model, entity: EntityType) -> dict[str, np.ndarray]:
    """Collect the user or item table to the driver, as arrays under their exported names."""
    parameters = model.parameters
    rows = concat_rows(model.tables[entity].partitions.collect())
    ids = rows["id"].to_numpy(zero_copy_only=False)
    if not pa.types.is_integer(rows["id"].type):
        ids = ids.astype(str)  # An object array could be loaded only with pickle.
    rating_vectors = parameters.get_rating_scale_vectors(rows, entity)
    arrays = {
        f"{entity}_ids": ids,
        f"{entity}_factors": rating_vectors.vectors,
        f"{entity}_biases": rating_vectors.offsets,
    }
    if parameters.ranking.mode != "rating":
        ranking_vectors = parameters.ranking.get_scoring_vectors(rows, entity)
        arrays[f"{entity}_exposure"] = ranking_vectors.vectors
        if entity == "item":
            arrays["item_popularity"] = ranking_vectors.offsets
    return arrays
