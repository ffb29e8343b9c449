"""The two origins of a `Recommender`'s model: a version of a store, and a model in memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.columns import Columns, concat_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import IdTypes
from spark_cf.engine.keyed_table import EntityTables, KeyedTable, RangePartitioner
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.errors import ConflictError
from spark_cf.events.aggregation import select_active
from spark_cf.events.batch_log import BatchLog
from spark_cf.model.state import Model, ModelParameters
from spark_cf.ranking.features.registry import require_registered_features
from spark_cf.settings import Settings
from spark_cf.store import tables
from spark_cf.store.event_reader import stream_segment
from spark_cf.store.manifest import DataFiles, Manifest
from spark_cf.store.versions import Store

if TYPE_CHECKING:
    from spark_cf.store.persistence import VersionRef


class ModelSource(ABC):
    """What a `Snapshot` is built from, and what `Recommender.save` writes."""

    settings: Settings
    parameters: ModelParameters
    id_types: IdTypes
    batch_log: BatchLog
    event_count: int
    manifest: Manifest | None = None  # of a stored model

    @abstractmethod
    def read_tables(self) -> tuple[Columns, Columns, Columns | None]:
        """Return all rows of the user table, the item table and the catalogue."""

    @abstractmethod
    def load_events(self) -> list[CooMatrix]:
        """Return the whole event log, sorted, in partitions of ascending users."""

    def stream_event_segments(self) -> list[Iterable[CooMatrix]]:
        """Return the event log's segments, which are usually sorted, with the least memory."""
        return [self.load_events()]

    @abstractmethod
    def load_model(self) -> tuple[Model, VersionRef | None]:
        """Return the complete model, and its origin if that is a store."""


class StoredSource(ModelSource):
    """One version of a store."""

    manifest: Manifest

    def __init__(self, store: Store, manifest: Manifest) -> None:
        require_registered_features(manifest.parameters.blend)
        self.store = store
        self.manifest = manifest
        self.settings = ALGORITHMS[manifest.algorithm].settings_class.from_dict(manifest.settings)
        self.parameters = manifest.parameters
        self.id_types = manifest.id_types
        self.batch_log = manifest.batch_log
        self.event_count = sum(segment.row_count for segment in manifest.events)
        self._partitioner = RangePartitioner(store.backend, np.empty(0, np.uint64), on_driver=True)

    def read_tables(self) -> tuple[Columns, Columns, Columns | None]:
        def read_table(data_files: DataFiles) -> Columns:
            return _collect_rows(tables.read_table(self.store, data_files, self._partitioner))

        users = read_table(self.manifest.users)
        items = read_table(self.manifest.items)
        catalogue = self.manifest.catalogue
        return users, items, read_table(catalogue) if catalogue else None

    def load_events(self) -> list[CooMatrix]:
        plan = ExecutionPlan(self._partitioner, self._partitioner, ratings_on_driver=True)
        return tables.read_events(self.store, self.manifest, plan).map(select_active).collect()

    def stream_event_segments(self) -> list[Iterable[CooMatrix]]:
        if self.manifest.format_version == 1:  # migration needs the whole log
            return super().stream_event_segments()
        return [stream_segment(self.store, segment) for segment in self.manifest.events]

    def load_model(self) -> tuple[Model, VersionRef | None]:
        from spark_cf.store import persistence  # imports the training code, which no request needs

        if not self.store.contains_version(self.manifest):
            raise ConflictError(
                f"Version {self.manifest.version} of {self.store.root} has been pruned or "
                "replaced, and a Recommender does not hold its event log. Call reload() first."
            )
        return persistence.load_version(self.store, self.manifest.version)


class InMemorySource(ModelSource):
    """A model, collected to this process so that it no longer depends on its backend."""

    def __init__(self, model: Model) -> None:
        self._model = _collect_model(model)
        self.settings = model.settings
        self.parameters = model.parameters
        self.id_types = model.id_types
        self.batch_log = self._model.get_event_log().batch_log
        self.event_count = sum(map(len, self._model.get_event_log().events.collect()))

    def read_tables(self) -> tuple[Columns, Columns, Columns | None]:
        users, items = map(_collect_rows, self._model.tables)
        catalogue = self._model.catalogue
        return users, items, _collect_rows(catalogue) if catalogue else None

    def load_events(self) -> list[CooMatrix]:
        # As in a store, every partition gets the value columns that any partition has.
        partitions = self._model.get_event_log().events.collect()
        dtypes = {name: dtype for events in partitions for name, dtype in events.dtypes.items()}
        return [events.with_default_columns(dtypes) for events in partitions]

    def load_model(self) -> tuple[Model, VersionRef | None]:
        return self._model, None


def _collect_rows(table: KeyedTable) -> Columns:
    return concat_rows(table.partitions.collect())


def _collect_model(model: Model) -> Model:
    """Return `model` on a LocalBackend, with the same partition bounds."""
    source_backend = model.plan.backend
    local_backend = LocalBackend()

    def localise_partitioner(partitioner: RangePartitioner) -> RangePartitioner:
        return RangePartitioner(local_backend, partitioner.range_bounds, on_driver=True)

    def localise_plan(plan: ExecutionPlan) -> ExecutionPlan:
        users = localise_partitioner(plan.users)
        return ExecutionPlan(users, localise_partitioner(plan.items), ratings_on_driver=True)

    def collect_table(table: KeyedTable) -> KeyedTable:
        partitions = source_backend.transfer(table.partitions, to_driver=True)
        return localise_partitioner(table.partitioner).create_table(partitions)

    source_log = model.get_event_log()
    event_log = replace(
        source_log,
        plan=localise_plan(source_log.plan),
        records=source_backend.transfer(source_log.records, to_driver=True),
    )
    return replace(
        model,
        plan=localise_plan(model.plan),
        tables=EntityTables(*map(collect_table, model.tables)),
        catalogue=collect_table(model.catalogue) if model.catalogue else None,
        get_event_log=lambda: event_log,
    )
