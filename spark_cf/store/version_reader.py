"""Reading the parts of one version, with errors that tell damage from a concurrent prune."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.cold_start.regression import plan_catalogue_partitioner
from spark_cf.engine.keyed_table import EntityTables, KeyedTable
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.errors import ConflictError, DamageError, unwrap_input_errors
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_log import EventLog
from spark_cf.model.state import Model
from spark_cf.store import integrity, tables
from spark_cf.store.manifest import DataFiles, Manifest
from spark_cf.store.versions import Store


class VersionReader:
    """Each method raises DamageError, or ConflictError if the version has been pruned."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store = store
        self._manifest = manifest
        algorithm = ALGORITHMS[manifest.algorithm]
        self._settings = algorithm.settings_class.from_dict(manifest.settings)
        self._plan = algorithm.plan_execution(store.backend, manifest.size, self._settings)

    def verify_sizes(self) -> None:
        """Detect a missing or truncated file of any table, without reading it."""
        with self._classify_errors(self._manifest.data_files):
            self._store.verify_files(self._manifest)

    def read_tables(self) -> EntityTables:
        manifest = self._manifest
        with self._classify_errors([manifest.users, manifest.items]):
            users = tables.read_table(self._store, manifest.users, self._plan.users)
            items = tables.read_table(self._store, manifest.items, self._plan.items)
        return EntityTables(users, items)

    def read_catalogue(self) -> KeyedTable | None:
        manifest = self._manifest
        metadata = manifest.parameters.catalogue_metadata
        if not (manifest.catalogue and metadata):
            return None
        partitioner = plan_catalogue_partitioner(
            self._plan, manifest.algorithm, self._settings, manifest.size, metadata
        )
        with self._classify_errors([manifest.catalogue]):
            return tables.read_table(self._store, manifest.catalogue, partitioner)

    def read_deletions(self) -> Deletions:
        deletions = self._manifest.deletions
        with self._classify_errors([deletions] if deletions else []):
            return tables.read_deletions(self._store, self._manifest, self._plan)

    def read_event_log(self, deletions: Deletions) -> EventLog:
        with self._classify_errors(self._manifest.events):
            return tables.read_event_log(self._store, self._manifest, self._plan, deletions)

    def create_model(
        self,
        get_event_log: Callable[[], EventLog],
        entity_tables: EntityTables | None = None,
        catalogue: KeyedTable | None = None,
    ) -> Model:
        """Assemble the model. Without `entity_tables`, it only supplies its log and catalogue."""
        manifest = self._manifest
        parameters = manifest.parameters
        if catalogue is None:
            parameters = parameters.replace(catalogue_metadata=None)
        if entity_tables is None:
            entity_tables = EntityTables(
                KeyedTable(self._plan.users, LocalPartitioned([])),
                KeyedTable(self._plan.items, LocalPartitioned([])),
            )
        return Model(
            algorithm=manifest.algorithm,
            settings=self._settings,
            id_types=manifest.id_types,
            size=manifest.size,
            plan=self._plan,
            tables=entity_tables,
            parameters=parameters,
            staleness=manifest.staleness,
            get_event_log=get_event_log,
            summary=manifest.summary,
            catalogue=catalogue,
        )

    @contextmanager
    def _classify_errors(self, all_data_files: list[DataFiles]) -> Iterator[None]:
        store = self._store
        try:
            with unwrap_input_errors():
                yield
        except Exception as error:
            if not store.contains_version(self._manifest):
                raise ConflictError(
                    f"Version {self._manifest.version} of {store.root} was pruned before it had "
                    "been read. Load the store again."
                ) from None
            if not isinstance(error, DamageError):  # Spark passes on only a task's message.
                for data_files in all_data_files:
                    integrity.verify_content(store.locate_data(data_files.name), data_files)
            raise
