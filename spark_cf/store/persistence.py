"""Loading a model from a version of a store, and saving one as the next version."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

from spark_cf.errors import ConflictError, DamageError
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_log import EventLog
from spark_cf.model.state import Model
from spark_cf.ranking.features.registry import require_registered_features
from spark_cf.store.manifest import Manifest
from spark_cf.store.pruning import delete_recent_orphans
from spark_cf.store.recovery import explain_damage, read_store_state, recover_history
from spark_cf.store.version_reader import VersionReader
from spark_cf.store.version_ref import VersionRef, would_lose_batches
from spark_cf.store.version_writer import write_pipeline_metadata, write_version_data
from spark_cf.store.versions import Store
from spark_cf.training.batch_transfer import inherit_batches
from spark_cf.training.update import remove_deleted_events

logger = logging.getLogger("spark_cf")


def load_version(store: Store, version: int | None = None) -> tuple[Model, VersionRef]:
    """Load `version`, by default the latest. Its event log is read on first use.

    Raises:
        DamageError: If the version is damaged. The message says how to recover.
    """
    manifest = store.read_manifest(version)
    require_registered_features(manifest.parameters.blend)
    reader = VersionReader(store, manifest)

    @cache
    def read_event_log() -> EventLog:
        with explain_damage(store, manifest.version):
            return reader.read_event_log(reader.read_deletions())

    with explain_damage(store, manifest.version):
        reader.verify_sizes()
        model = reader.create_model(read_event_log, reader.read_tables(), reader.read_catalogue())
    return model, VersionRef().advance_to(store, manifest)


def load_deletions(store: Store, manifest: Manifest) -> Deletions:
    with explain_damage(store, manifest.version):
        return VersionReader(store, manifest).read_deletions()


def save_version(
    model: Model,
    store: Store,
    version_ref: VersionRef,
    operation: str = "save",
    *,
    overwrite: bool = False,
    restores: int | None = None,
) -> tuple[Model, VersionRef]:
    """Publish `model` as the next version, without the events that the store has deleted.

    A model of another training takes over the store's update batches, unless `overwrite`. If the
    save fails, its files are deleted.

    Args:
        model: The model to publish.
        store: A new or existing store.
        version_ref: The version that `model` is based on.
        operation: The name of the job, for the manifest.
        overwrite: Whether to discard the batches that `model` lacks.
        restores: The version that a rollback restores.

    Raises:
        ConflictError: If the store has changed since `version_ref`, unless `overwrite`.
    """
    store.require_writable()
    latest_version = store.get_latest_version()
    with store.begin_write() as writer:
        with _detect_write_conflict(store, latest_version):
            latest = store.find_readable_manifest()
            model, version_ref = _rebase(
                model, store, version_ref, latest, latest_version, overwrite
            )
            version_ref = replace(version_ref, expected_latest_version=latest_version)
            manifest = write_version_data(model, writer, version_ref, latest, operation)
            # On a mount whose locks are not shared, a prune takes this writer for a dead one.
            if store.root.local_path and not _has_complete_files(store, manifest):
                raise ConflictError(
                    f"Files of this save were deleted from {store.root} before its commit, so it "
                    "published nothing. Repeat it."
                )
        write_pipeline_metadata(store, version_ref.uid)
        manifest = manifest.replace(restored_version=restores)
        writer.publish_version(manifest)
    try:
        delete_recent_orphans(store, manifest)
    except Exception as error:  # The version is published, so the save has succeeded.
        logger.warning("Could not delete a dead writer's files from %s: %s", store.root, error)
    return model, version_ref.advance_to(store, manifest)


def _rebase(
    model: Model,
    store: Store,
    version_ref: VersionRef,
    manifest: Manifest | None,
    latest_version: int,
    overwrite: bool,
) -> tuple[Model, VersionRef]:
    """Give `model` what it lacks of `latest_version`, or raise ConflictError if it cannot.

    `manifest` is the newest readable one.
    """
    expected_version = version_ref.expected_latest_version
    if expected_version not in (None, latest_version) or (
        manifest and manifest.version > latest_version
    ):
        raise store.create_conflict_error()
    is_latest_readable = manifest is not None and manifest.version == latest_version
    is_current = is_latest_readable and version_ref.is_based_on(manifest)
    if is_current or expected_version is not None or not latest_version:
        has_sound_base = version_ref.has_sound_base and _has_complete_files(store, manifest)
        return model, replace(version_ref, has_sound_base=has_sound_base)

    batch_log = model.get_event_log().batch_log
    if manifest and not overwrite:
        if version_ref.is_behind(store, manifest, latest_version):
            store.read_manifest(latest_version)  # If it is damaged, that is the better message.
            raise store.create_conflict_error()
        if would_lose_batches(batch_log, manifest.batch_log):
            raise ConflictError(
                f"Version {manifest.version} of {store.root} has applied or dropped batches that "
                "this model has not, so nothing was published. Load the store again and repeat "
                "the change, or overwrite it."
            )
    state = read_store_state(store)
    model = remove_deleted_events(model, state.deletions)
    if manifest and not overwrite and manifest.batch_log.lineage_id != batch_log.lineage_id:
        history = recover_history(store, state)
        if history.model:
            model = inherit_batches(model, history.model)
        inputs = history.version_ref.inputs.merge(version_ref.inputs)
        version_ref = replace(version_ref, inputs=inputs)
    elif manifest:
        inputs = manifest.inputs
        if overwrite:  # Its batches are discarded, so an update must read their sources again.
            excluded_files = tuple(file for file in inputs.files if file.is_excluded)
            inputs = inputs.replace(files=excluded_files, tables=())
        version_ref = replace(version_ref, inputs=inputs.merge(version_ref.inputs))
    # The model was not read from the stored files, so nothing shows that they are sound.
    return model, replace(
        version_ref, has_sound_base=False, has_lost_deletions=state.has_lost_deletions
    )


def _has_complete_files(store: Store, manifest: Manifest | None) -> bool:
    with suppress(DamageError):
        if manifest:
            store.verify_files(manifest)
            return True
    return False


@contextmanager
def _detect_write_conflict(store: Store, base_version: int) -> Iterator[None]:
    """Raise ConflictError for a write that fails after another writer has won the version.

    From then on, other jobs may remove this writer's files while it writes them.
    """
    try:
        yield
    except Exception:
        if store.get_latest_version() == base_version:
            raise
        raise store.create_conflict_error() from None
