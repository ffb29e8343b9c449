"""Attaching a catalogue to a model: ridge regression from each item's attributes to its factors.

The regression is fitted on the driver, on a sample of the items that is selected by key and so does
not depend on placement. Its penalty is selected on a held-out fifth of the sample.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.cold_start.content_neighbours import MAX_NEW_ITEMS, find_content_neighbours
from spark_cf.cold_start.ridge import fit_ridge, select_l2_penalty
from spark_cf.engine import ids
from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_by_keys,
    filter_rows,
    lookup_rows,
    search_keys,
    select_columns,
    sort_by_key,
    take_rows,
)
from spark_cf.engine.keyed_table import KeyedTable, RangePartitioner
from spark_cf.engine.partitioned import Broadcast, Partitioned
from spark_cf.engine.placement import DatasetSize, ExecutionPlan
from spark_cf.errors import InputError
from spark_cf.events.row_source import RowSource
from spark_cf.kernels.hashing import draw_uniform
from spark_cf.model.catalogue_table import (
    CONTENT_NEIGHBOURS,
    PREDICTED_COLUMNS,
    CatalogueMetadata,
    ingest_catalogue,
    is_text_column,
)
from spark_cf.model.state import Model
from spark_cf.settings import Settings

if TYPE_CHECKING:
    from spark_cf.cold_start.vectoriser import Vectoriser

_MAX_SAMPLE_ITEMS = 50_000
_MAX_SAMPLE_BYTES = 40e6
_SAMPLE_SALT = 21
_HOLDOUT_FRACTION = 0.2
_HOLDOUT_SALT = 22
_PREDICTION_BATCH_SIZE = 20_000


def attach_catalogue(model: Model, source: RowSource | None) -> Model:
    """Return `model` with `source` as its catalogue, or with no catalogue if `source` is None."""
    if source is None:
        summary = {name: value for name, value in model.summary.items() if name != "catalogue"}
        parameters = model.parameters.replace(catalogue_metadata=None)
        return replace(model, catalogue=None, parameters=parameters, summary=summary)
    partitions, metadata = ingest_catalogue(
        source, model.settings.itemCol, model.get_id_type("item"), model.plan.items
    )
    return _fit_catalogue(model, partitions, metadata)


def transfer_catalogue(
    model: Model, catalogue: KeyedTable | None, metadata: CatalogueMetadata | None
) -> Model:
    """Attach another model's catalogue, refitting the regression to the factors of `model`."""
    if catalogue is None or metadata is None:
        return model
    attribute_columns = list(metadata.stored_columns.values())
    id_type = model.get_id_type("item")

    def convert_ids(rows: Columns) -> list[Columns]:
        item_ids = ids.convert_ids(rows["id"], "the catalogue", id_type)
        rows = select_columns(rows, ("id", *attribute_columns))
        return [sort_by_key(rows | {"id": item_ids, "key": ids.hash_ids(item_ids)})]

    partitions = model.plan.items.repartition(catalogue.partitions.map(convert_ids))
    return _fit_catalogue(model, partitions, metadata)


def plan_catalogue_partitioner(
    plan: ExecutionPlan,
    algorithm: str,
    settings: Settings,
    size: DatasetSize,
    metadata: CatalogueMetadata,
) -> RangePartitioner:
    """Return the item table's key ranges, placed on the workers if the catalogue is too large."""
    catalogue_size = replace(size, items=max(size.items, metadata.item_count))
    catalogue_plan = ALGORITHMS[algorithm].plan_execution(plan.backend, catalogue_size, settings)
    on_driver = plan.items.on_driver and catalogue_plan.items.on_driver
    return replace(plan.items, on_driver=on_driver, collects_to_driver=False)


@dataclass(frozen=True)
class _FactorRegression:
    """The fitted map from an item's attributes to its factors and bias. It can be broadcast."""

    vectoriser: Vectoriser
    target_columns: list[str]
    target_offsets: np.ndarray  # where each target column ends in a prediction
    coefficients: np.ndarray | None  # None if no attribute is usable
    intercept: np.ndarray
    r_squared: float  # on the holdout, of the first target column

    @staticmethod
    def from_sample(
        sample: Columns, attribute_columns: list[str], target_columns: list[str], seed: int
    ) -> _FactorRegression:
        # scikit-learn is slow to import, and a serving environment need not have it.
        from spark_cf.cold_start.vectoriser import Vectoriser

        vectoriser = Vectoriser.from_sample(sample, attribute_columns)
        targets = np.column_stack([sample[name] for name in target_columns])
        offsets = np.cumsum([sample[name][0].size for name in target_columns])
        coefficients = None
        intercept = targets.mean(0)
        r_squared = 0.0
        if vectoriser.encoders:
            features = vectoriser.encode_rows(sample)
            is_held_out = draw_uniform(sample["key"], seed, _HOLDOUT_SALT) < _HOLDOUT_FRACTION
            penalty, r_squared = select_l2_penalty(features, targets[:, : offsets[0]], is_held_out)
            coefficients, intercept = fit_ridge(features, targets, penalty)
        return _FactorRegression(
            vectoriser, target_columns, offsets, coefficients, intercept, r_squared
        )

    def predict_columns(self, rows: Columns) -> Columns:
        """Return the predicted `target_columns` of the catalogue's `rows`."""
        row_count = len(rows["key"])
        predictions = np.tile(self.intercept, (row_count, 1))
        if self.coefficients is not None:
            for start in range(0, row_count, _PREDICTION_BATCH_SIZE):
                row_slice = slice(start, start + _PREDICTION_BATCH_SIZE)
                batch = {name: rows[name][row_slice] for name in self.vectoriser.encoders}
                predictions[row_slice] += self.vectoriser.encode_rows(batch) @ self.coefficients
        matrices = np.hsplit(predictions, self.target_offsets[:-1])
        return {
            name: (matrix[:, 0] if name == "bias" else matrix).copy()
            for name, matrix in zip(self.target_columns, matrices, strict=True)
        }


def _fit_catalogue(
    model: Model, partitions: Partitioned[Columns], metadata: CatalogueMetadata
) -> Model:
    """Return `model` with the catalogue, its predicted factors and its content neighbours."""
    attribute_columns = list(metadata.stored_columns.values())
    target_columns = [name for name in PREDICTED_COLUMNS if name in model.parameters.columns]
    partitions = partitions.persist()
    sample, known_count, row_bytes = _sample_known_items(
        model, partitions, attribute_columns, target_columns
    )
    regression = _FactorRegression.from_sample(
        sample, attribute_columns, target_columns, model.settings.seed
    )

    neighbours = None
    blend = model.parameters.blend
    new_count = metadata.item_count - known_count
    if regression.r_squared and blend and blend.neighbour_count and new_count:
        new_items = _collect_new_items(model, partitions, attribute_columns, row_bytes)
        neighbours = find_content_neighbours(
            sample | {"features": regression.vectoriser.encode_rows(sample)},
            new_items | {"features": regression.vectoriser.encode_rows(new_items)},
            regression.r_squared,
        )

    partitioner = plan_catalogue_partitioner(
        model.plan, model.algorithm, model.settings, model.size, metadata
    )
    catalogue = partitioner.create_table(
        partitions.map(_add_predicted_columns, Broadcast((regression, neighbours)))
    )
    metadata = metadata.replace(
        r_squared=round(regression.r_squared, 4),
        neighbour_count=neighbours[CONTENT_NEIGHBOURS].shape[1] if neighbours else 0,
    )
    user_id_type, item_id_type = model.id_types
    model = replace(
        model,
        catalogue=catalogue,
        parameters=model.parameters.replace(catalogue_metadata=metadata),
        id_types=(user_id_type, ids.widen_id_type(catalogue.partitions, item_id_type)),
    )
    return model.with_summary(
        catalogue={
            "items": metadata.item_count,
            "newItems": new_count,
            "undescribedItems": model.size.items - known_count,
            "columns": list(metadata.stored_columns),
            "trust": metadata.r_squared,
        }
    )


def _add_predicted_columns(
    rows: Columns, predictors: tuple[_FactorRegression, Columns | None]
) -> Columns:
    regression, neighbours = predictors
    if neighbours:
        rows = rows | lookup_rows([neighbours], rows["key"])
    return rows | regression.predict_columns(rows)


def _sample_known_items(
    model: Model,
    partitions: Partitioned[Columns],
    attribute_columns: list[str],
    target_columns: list[str],
) -> tuple[Columns, int, float]:
    """Join the catalogue with the item table.

    Returns a sample of the joined rows, their total count, and their mean attribute bytes.
    """
    seed = model.settings.seed

    def join_items(rows: Columns, items: Columns) -> Columns:
        targets = filter_by_keys(select_columns(items, [*target_columns, "count"]), rows["key"])
        return filter_by_keys(select_columns(rows, attribute_columns), targets["key"]) | targets

    def measure_partition(rows: Columns) -> np.ndarray:
        return np.array([len(rows["key"]), _count_attribute_bytes(rows, attribute_columns)])

    known_items = partitions.map(join_items, model.tables.items.partitions).persist()
    known_count, total_bytes = known_items.map(measure_partition).reduce(np.add).tolist()
    if not known_count:
        raise InputError(
            "No item of the catalogue is known to the model. Check the ids in column "
            f"'{model.settings.itemCol}'."
        )
    sample_fraction = min(_MAX_SAMPLE_ITEMS / known_count, _MAX_SAMPLE_BYTES / max(1, total_bytes))

    def sample_partition(rows: Columns) -> Columns:
        return filter_rows(rows, draw_uniform(rows["key"], seed, _SAMPLE_SALT) < sample_fraction)

    sample = concat_rows(known_items.map(sample_partition).collect())
    return sample, known_count, total_bytes / known_count


def _collect_new_items(
    model: Model, partitions: Partitioned[Columns], attribute_columns: list[str], row_bytes: float
) -> Columns:
    """Collect the items that `model` lacks, in key order, up to the driver's limits."""
    max_count = min(MAX_NEW_ITEMS, int(_MAX_SAMPLE_BYTES / max(1, row_bytes)))

    def select_new_items(rows: Columns, items: Columns) -> Columns:
        _, is_known = search_keys(items["key"], rows["key"])
        return take_rows(select_columns(rows, attribute_columns), np.flatnonzero(~is_known))

    new_items = partitions.map(select_new_items, model.tables.items.partitions).persist()
    leading_keys = new_items.map(lambda rows: rows["key"][:max_count]).collect()
    keys = np.concatenate(leading_keys)[:max_count]
    return concat_rows(new_items.map(lambda rows: filter_by_keys(rows, keys)).collect())


def _count_attribute_bytes(rows: Columns, attribute_columns: list[str]) -> int:
    """Count text bytes and vector elements. Unlike buffer sizes, they ignore the partitioning."""
    return sum(
        int(np.sum(pc.binary_length(rows[name]).to_numpy()))
        if is_text_column(name)
        else rows[name].size
        for name in attribute_columns
    )
