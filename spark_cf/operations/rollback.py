"""The `rollback` job, which restores an earlier version, drops a batch, or repairs damage."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from spark_cf.cold_start.regression import transfer_catalogue
from spark_cf.engine.columns import filter_rows
from spark_cf.errors import DamageError, InputError
from spark_cf.events.deletions import IS_TOMBSTONE, Deletions
from spark_cf.events.event_log import EventLog
from spark_cf.model.state import Model
from spark_cf.operations.batch_dropping import drop_named_batch, iterate_versions_before_drops
from spark_cf.operations.reports import Report
from spark_cf.ranking.features.registry import require_registered_features
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.manifest import Manifest
from spark_cf.store.persistence import load_version, save_version
from spark_cf.store.recovery import (
    LOST_DELETIONS_WARNING,
    explain_damage,
    read_store_state,
    recover_history,
)
from spark_cf.store.version_reader import VersionReader
from spark_cf.store.versions import Store
from spark_cf.training.batch_transfer import restore_event_log
from spark_cf.training.fit import refit_model
from spark_cf.training.update import remove_deleted_events, sync_to_log, with_event_log

logger = logging.getLogger("spark_cf")


def rollback(store: Store, version: int | None = None, drop_batch: str | None = None) -> Report:
    """Publish an earlier model, synchronised with the batches since, as a new version.

    If the latest version is damaged, the report's `warnings` say what could not be recovered.

    Args:
        store: The store to roll back.
        version: The version to restore. The default is the previous sound one, unless `drop_batch`
            is given: then only the effect of that batch is undone.
        drop_batch: The path, or the end of the path, of a batch to remove from the event log.

    Raises:
        InputError: If there is no such version or batch, or the version has other id types.
        DamageError: If `version` is damaged, or no event log can be read.
    """
    return _Rollback(store).run(version, drop_batch)


class _Rollback:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._state = read_store_state(store)
        model, self._version_ref, self._warnings = recover_history(store, self._state)
        if model is None:
            store.read_manifest()  # Raises the error for an empty store, or a damaged manifest.
            raise DamageError(
                f"No version of {store.root} has a readable event log. Restore a backup, or run "
                f"`spark-cf train --store {store.root} --input FILE`, which keeps the deletions."
            )
        self._current_model = model  # It has the event log and the catalogue, but no factors.
        self._log_manifest = store.read_manifest(self._version_ref.version)
        self._catalogue_files = (self._state.manifest or self._log_manifest).catalogue
        self._is_damaged = bool(self._warnings or store.find_damage(self._state.latest_version))

    def run(self, version: int | None, drop_batch: str | None) -> Report:
        report: Report = {}
        if drop_batch:
            report, event_log = drop_named_batch(self._current_model.get_event_log(), drop_batch)
            self._current_model = with_event_log(self._current_model, event_log)

        inputs = self._version_ref.inputs
        if version is not None:
            with explain_damage(self._store, version):
                model, inputs = self._restore(self._store.read_manifest(version))
        elif drop_batch:
            model = self._rebuild_without_dropped_batches()
        else:
            model, inputs, version = self._restore_previous()

        if drop_batch:
            inputs = inputs.exclude_dropped_sources(model.get_event_log().batch_log)
        version_ref = replace(self._version_ref, inputs=inputs)
        model, version_ref = save_version(
            model, self._store, version_ref, "rollback", restores=version
        )
        if version is not None:
            report["restored"] = version
        if self._is_damaged:
            report["damaged"] = [self._state.latest_version]
        if self._warnings:
            report["warnings"] = self._warnings
        return {"version": version_ref.version, **report, **model.size.to_dict()}

    def _restore_previous(self) -> tuple[Model, IngestionState, int | None]:
        """Restore the default target. If damage leaves none, fit the event log again."""
        for manifest in self._iterate_targets():
            try:
                model, inputs = self._restore(manifest)
            except DamageError as error:
                self._add_warning(f"Version {manifest.version} cannot be restored. {error}")
                continue
            # A recovery is not meant to undo anything that can be kept.
            if self._is_damaged and manifest.catalogue != self._catalogue_files:
                model = self._attach_current_catalogue(model)
            return model, inputs, manifest.version
        if not self._is_damaged:
            raise InputError(f"{self._store.root} has no earlier version to restore.")
        self._add_warning("No earlier version can be restored, so the model was fitted again.")
        return self._refit(), self._version_ref.inputs, None

    def _iterate_targets(self) -> Iterator[Manifest]:
        if not self._is_damaged:
            return iterate_rollback_targets(self._store, self._log_manifest)
        # The last good model is the one that the damaged version had restored, if any.
        latest = self._store.try_read_manifest(self._state.latest_version)
        bound = self._state.latest_version
        if latest and latest.restored_version:
            bound = latest.restored_version + 1
        manifests = self._store.iterate_manifests(before=bound)
        return (
            manifest
            for manifest in manifests
            if has_compatible_id_types(manifest, self._current_model)
        )

    def _restore(self, manifest: Manifest) -> tuple[Model, IngestionState]:
        current_model = self._current_model
        if not has_compatible_id_types(manifest, current_model):
            raise InputError(
                f"Version {manifest.version} has ids of types {manifest.id_types} and the latest "
                f"has {current_model.id_types}, so it cannot take the current ratings. To serve "
                f"it unchanged, pass --version {manifest.version} to recommend and predict."
            )
        model = self._load_model(manifest)
        event_log = current_model.get_event_log()
        is_same_training = manifest.batch_log.lineage_id == event_log.batch_log.lineage_id
        if is_same_training or may_contain_deleted_events(self._store, manifest):
            return _adopt_event_log(model, current_model, event_log), self._version_ref.inputs
        if self._log_manifest.has_unrecorded_deletions and not manifest.has_unrecorded_deletions:
            self._add_warning(LOST_DELETIONS_WARNING)
        event_log, inputs = self._restore_history(manifest)
        return sync_to_log(model, event_log, is_rollback=True), inputs

    def _load_model(self, manifest: Manifest) -> Model:
        """Load a version without what has been deleted since, whether or not it is all sound."""
        require_registered_features(manifest.parameters.blend)
        reader = VersionReader(self._store, manifest)
        entity_tables = reader.read_tables()
        event_log = reader.read_event_log(Deletions())
        try:
            model = reader.create_model(lambda: event_log, entity_tables, reader.read_catalogue())
        except DamageError:
            model = self._attach_current_catalogue(
                reader.create_model(lambda: event_log, entity_tables)
            )
        # A rollback keeps the item similarities, so the deleted events must leave them first.
        return remove_deleted_events(model, self._state.deletions)

    def _restore_history(self, target: Manifest) -> tuple[EventLog, IngestionState]:
        """Return the last log of `target`'s training, with the update batches of later ones."""
        histories = self._iterate_training_histories(target)
        base_manifest, model = next(histories)
        inputs = base_manifest.inputs
        for manifest, later_model in histories:
            event_log = restore_event_log(model, later_model)
            later_log = later_model.get_event_log().batch_log
            inputs = inputs.restore(manifest.inputs, later_log, event_log.batch_log)
            model = with_event_log(model, event_log)
        event_log = model.get_event_log().apply_deletions(self._state.deletions).event_log
        return event_log, inputs.exclude_dropped_sources(event_log.batch_log)

    def _iterate_training_histories(self, target: Manifest) -> Iterator[tuple[Manifest, Model]]:
        """Yield the newest sound log of `target`'s training, and then of each later training."""
        manifests_by_training: dict[str, list[Manifest]] = {}
        for manifest in self._store.iterate_manifests(before=self._log_manifest.version + 1):
            manifests_by_training.setdefault(manifest.batch_log.lineage_id, []).append(manifest)
            if manifest.version <= target.version:
                break
        # Newest first. Those before `target`'s last version had been undone by then.
        trainings = list(manifests_by_training)
        for training in reversed(trainings[1 : trainings.index(target.batch_log.lineage_id) + 1]):
            for manifest in manifests_by_training[training]:
                if history_model := self._try_load_history(manifest):
                    yield manifest, history_model
                    break
        yield self._log_manifest, self._current_model

    def _try_load_history(self, manifest: Manifest) -> Model | None:
        if not has_compatible_id_types(manifest, self._current_model):
            return None
        reader = VersionReader(self._store, manifest)
        try:
            event_log = reader.read_event_log(Deletions())
        except DamageError as error:
            self._add_warning(f"The event log of version {manifest.version} is lost. {error}")
            return None
        deletions = self._state.deletions
        event_log = event_log.delete_matching(_select_deletions_since(reader, deletions)).event_log
        event_log = event_log.apply_deletions(deletions).event_log
        return reader.create_model(lambda: event_log)

    def _rebuild_without_dropped_batches(self) -> Model:
        """Return a model of the current log and catalogue that no dropped batch has influenced."""
        event_log = self._current_model.get_event_log()
        for manifest in iterate_versions_before_drops(self._store, self._log_manifest, event_log):
            try:
                model = sync_to_log(self._load_model(manifest), event_log)
            except DamageError:
                continue
            if manifest.catalogue == self._catalogue_files:
                return model
            return self._attach_current_catalogue(model)
        return self._refit()

    def _refit(self) -> Model:
        model = self._current_model
        return refit_model(model, model.settings, model.get_event_log())

    def _attach_current_catalogue(self, model: Model) -> Model:
        metadata = self._current_model.parameters.catalogue_metadata
        return transfer_catalogue(model, self._current_model.catalogue, metadata)

    def _add_warning(self, message: str) -> None:
        logger.warning("%s", message)
        self._warnings.append(message)


def restore_version(store: Store, version: int, current_model: Model, event_log: EventLog) -> Model:
    """Load `version`, and replace its event log with `event_log`."""
    model, _ = load_version(store, version)
    model = remove_deleted_events(model, event_log.deletions)
    return _adopt_event_log(model, current_model, event_log)


def _adopt_event_log(model: Model, current_model: Model, event_log: EventLog) -> Model:
    settings = model.settings.with_values(counts=current_model.settings.counts)
    return sync_to_log(replace(model, settings=settings), event_log, is_rollback=True)


def iterate_rollback_targets(store: Store, manifest: Manifest) -> Iterator[Manifest]:
    """Yield the versions before `manifest`, or before the one that it restored, newest first."""
    return store.iterate_manifests(before=manifest.restored_version or manifest.version)


def find_previous_version(store: Store, manifest: Manifest) -> int | None:
    """Return the version that a rollback from `manifest` restores by default."""
    return next((target.version for target in iterate_rollback_targets(store, manifest)), None)


def has_compatible_id_types(manifest: Manifest, model: Model) -> bool:
    """Return whether both have string ids, or both integer ids, for users and for items."""
    return all(
        (stored_type == "string") == (model_type == "string")
        for stored_type, model_type in zip(manifest.id_types, model.id_types, strict=True)
    )


def may_contain_deleted_events(store: Store, manifest: Manifest) -> bool:
    """Return whether a later version deleted events in format 1, which kept no tombstones."""
    if manifest.format_version != 1:
        return False
    return any(
        later.has_unrecorded_deletions
        for later in store.iterate_manifests()
        if later.version > manifest.version
    )


def _select_deletions_since(reader: VersionReader, deletions: Deletions) -> Deletions:
    """Return tombstones for the users who were deleted and readmitted after `reader`'s version.

    A readmission restores nothing, so that version's events of theirs must stay deleted.
    """
    records = filter_rows(deletions.records, ~deletions.records[IS_TOMBSTONE])
    with suppress(DamageError):
        known_records = reader.read_deletions().records
        known_times = known_records["time"][~known_records[IS_TOMBSTONE]]
        records = filter_rows(records, ~np.isin(records["time"], known_times))
    return Deletions(records | {IS_TOMBSTONE: ~records[IS_TOMBSTONE]})
