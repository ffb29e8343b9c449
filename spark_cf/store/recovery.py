"""What can still be verified of a store, whether or not its newest version is damaged.

Nothing here raises DamageError. Each loss is logged, and returned as a warning for the report.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.errors import DamageError
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_log import EventLog
from spark_cf.model.state import Model
from spark_cf.store import integrity, tables
from spark_cf.store.data_directory import DELETIONS_DATA_KIND
from spark_cf.store.manifest import DataFiles, Manifest
from spark_cf.store.version_reader import VersionReader
from spark_cf.store.version_ref import VersionRef
from spark_cf.store.versions import Store

logger = logging.getLogger("spark_cf")

LOST_DELETIONS_WARNING = (
    "A record of deletions is lost, so deleted users and ratings may return, now or with a later "
    "input. Repeat the erase, --delete-users and --delete-ratings runs."
)


class StoreState(NamedTuple):
    latest_version: int  # 0 if the store is empty.
    manifest: Manifest | None  # The newest readable one.
    deletions: Deletions
    warnings: list[str]

    @property
    def has_lost_deletions(self) -> bool:
        return any(warning.startswith(LOST_DELETIONS_WARNING) for warning in self.warnings)


class History(NamedTuple):
    """The newest event log that verifies, and the base on which to publish its successor."""

    model: Model | None  # It has that log and the catalogue, but no user or item rows.
    version_ref: VersionRef
    warnings: list[str]


@contextmanager
def explain_damage(store: Store, version: int) -> Iterator[None]:
    """Add the command that recovers `store` to a DamageError from reading `version`."""
    try:
        yield
    except DamageError as error:
        raise store.create_damage_error(version, error) from None


def read_store_state(store: Store) -> StoreState:
    """Return the newest readable manifest, and all the deletions that verify.

    Raises:
        ConflictError: If a concurrent job prunes the version that is being read.
    """
    latest_version = store.get_latest_version()
    manifest = store.find_readable_manifest()
    latest_version = max(latest_version, manifest.version if manifest else 0)
    readable_version = manifest.version if manifest else 0
    deletions = Deletions()
    warnings: list[str] = []
    if readable_version < latest_version:
        _add_warning(
            warnings,
            f"The manifest of version {latest_version} is damaged, so what was applied after "
            f"version {readable_version} is not in the event log. The next update reads those "
            "files again. Repeat any other change. Deletions were recovered from the files that "
            "remain under data/.",
        )
    if manifest:
        try:
            deletions = VersionReader(store, manifest).read_deletions()
        except DamageError as error:
            _add_warning(warnings, f"{LOST_DELETIONS_WARNING} {error}")
    if warnings:
        deletions |= _salvage_deletions(store, readable_version, latest_version, warnings)
    return StoreState(latest_version, manifest, deletions, warnings)


def recover_history(store: Store, state: StoreState) -> History:
    """Return the newest event log that verifies, without the events that `state` has deleted.

    Raises:
        ConflictError: If a concurrent job prunes the version that is being read.
    """
    warnings = list(state.warnings)
    model = None
    version_ref = VersionRef()
    for manifest in _iterate_state_manifests(store, state):
        try:
            event_log = VersionReader(store, manifest).read_event_log(state.deletions)
        except DamageError as error:
            _add_warning(warnings, f"The event log of version {manifest.version} is lost. {error}")
            continue
        version_ref = version_ref.advance_to(store, manifest)
        if state.manifest and manifest.version < state.latest_version:
            event_log = _repeat_removals(event_log, state.manifest)
            inputs = manifest.inputs.exclude_dropped_sources(event_log.batch_log)
            version_ref = replace(version_ref, inputs=inputs)
            _warn_of_lost_batches(warnings, state.manifest, manifest)
        model = _create_history_model(store, state, manifest, event_log, warnings)
        break
    if model is None and state.manifest:
        _warn_of_lost_batches(warnings, state.manifest, None)
        inputs = version_ref.inputs.replace(inferred_schema=state.manifest.inputs.inferred_schema)
        version_ref = replace(version_ref, inputs=inputs)
    version_ref = replace(
        version_ref,
        expected_latest_version=state.latest_version,
        has_sound_base=not warnings,
        has_lost_deletions=state.has_lost_deletions,
    )
    return History(model, version_ref, warnings)


def _iterate_state_manifests(store: Store, state: StoreState) -> Iterator[Manifest]:
    """Yield the readable manifests, newest first, without any that was published after `state`."""
    if state.manifest:
        yield state.manifest
        yield from store.iterate_manifests(before=state.manifest.version)


def _salvage_deletions(
    store: Store, readable_version: int, latest_version: int, warnings: list[str]
) -> Deletions:
    """Return the union of the deletion tables under data/, verified by their page checksums."""
    deletions = Deletions()
    for directory in store.list_data():
        if directory.kind != DELETIONS_DATA_KIND or directory.version > latest_version:
            continue
        try:
            row_count = integrity.count_rows(store.locate_data(directory.name))
            data_files = DataFiles(name=directory.name, row_count=row_count)
            deletions |= tables.read_deletion_table(store, data_files)
        except DamageError as error:
            if directory.version > readable_version:  # The readable manifest covers the others.
                _add_warning(warnings, f"{LOST_DELETIONS_WARNING} {error}")
    return deletions


def _repeat_removals(event_log: EventLog, newest: Manifest) -> EventLog:
    """Apply to an older log the deletions and the dropped batches of the versions after it."""
    dropped_ids = {batch.batch_id for batch in newest.batch_log.batches if batch.is_dropped}
    batch_indices = [
        index
        for index, batch in enumerate(event_log.batch_log.batches)
        if batch.batch_id in dropped_ids and not batch.is_dropped
    ]
    if batch_indices:
        event_log = event_log.drop_batches(batch_indices, is_forced=True).event_log
    return event_log.apply_deletions(event_log.deletions).event_log


def _warn_of_lost_batches(warnings: list[str], newest: Manifest, kept: Manifest | None) -> None:
    kept_ids = {batch.batch_id for batch in kept.batch_log.batches} if kept else set()
    lost_names = [
        batch.name
        for batch in newest.batch_log.batches
        if not (batch.is_dropped or batch.batch_id in kept_ids)
    ]
    if lost_names:
        _add_warning(
            warnings,
            f"These batches could not be recovered: {', '.join(dict.fromkeys(lost_names))}. "
            "An update reads their files again.",
        )


def _create_history_model(
    store: Store, state: StoreState, manifest: Manifest, event_log: EventLog, warnings: list[str]
) -> Model:
    """Return the model of `manifest` with `event_log`, and the newest catalogue that verifies."""
    model = VersionReader(store, manifest).create_model(lambda: event_log)
    catalogue: KeyedTable | None = None
    is_newest_lost = False
    for candidate in _iterate_state_manifests(store, state):
        with suppress(DamageError):
            catalogue = VersionReader(store, candidate).read_catalogue()
            metadata = candidate.parameters.catalogue_metadata
            parameters = model.parameters.replace(catalogue_metadata=metadata)
            model = replace(model, catalogue=catalogue, parameters=parameters)
            break
        is_newest_lost = True
    if is_newest_lost:
        outcome = "an earlier one is used" if catalogue else "the model has none"
        _add_warning(
            warnings, f"The latest catalogue is damaged, so {outcome}. Run update with --items."
        )
    return model


def _add_warning(warnings: list[str], message: str) -> None:
    logger.warning("%s", message)
    warnings.append(message)
