"""The `erase` job, which removes users from every file of a store."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.engine.backend import Backend
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.errors import ConflictError, InputError, SparkCFError
from spark_cf.events.row_source import RowSource
from spark_cf.io.options import ReadOptions
from spark_cf.io.readers import SchemaRecord
from spark_cf.io.user_lists import read_user_list
from spark_cf.model.state import Model
from spark_cf.operations.reports import Report, delete_all_reports
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.operations.rollback import (
    find_previous_version,
    has_compatible_id_types,
    may_contain_deleted_events,
    restore_version,
)
from spark_cf.store.manifest import Manifest
from spark_cf.store.object_versions import delete_noncurrent_versions
from spark_cf.store.persistence import VersionRef, load_version, save_version, write_version_data
from spark_cf.store.versions import Store
from spark_cf.training.erasure import erase_users
from spark_cf.training.update import with_event_log

logger = logging.getLogger("spark_cf")


def read_users_to_delete(
    backend: Backend,
    source: str,
    read_options: ReadOptions,
    stored_schema: SchemaRecord,
    model: Model,
) -> RowSource:
    """Read a list of users to delete from `model`. Raises InputError if an id could be missed."""
    find_stored_ids = partial(_find_stored_ids, lambda: [model])
    return read_user_list(backend, source, read_options, stored_schema, find_stored_ids)


def erase_listed_users(store: Store, source: str, read_options: ReadOptions) -> Report:
    """Read the users that `source` lists, and `erase` them."""

    def read_users() -> RowSource:
        manifest = store.read_manifest()

        @cache
        def load_kept_models() -> list[Model]:
            model, _ = load_version(store)
            _, previous_model = next(_load_earlier_versions(store, manifest, model), (None, None))
            return [model, previous_model] if previous_model else [model]

        find_stored_ids = partial(_find_stored_ids, load_kept_models)
        schema = manifest.inputs.inferred_schema
        return read_user_list(store.backend, source, read_options, schema, find_stored_ids)

    return erase(store, retry_on_conflict(read_users))


def erase(store: Store, users: RowSource) -> Report:
    """Delete `users` from every file of `store`, starting again if another job publishes first.

    Two versions remain: a new one, and the previous one rewritten as a target for a rollback.

    Raises:
        InputError: If the latest version is damaged. The message names the way to recover.
        SparkCFError: If a versioned bucket may still hold removed files.
    """

    def publish_erasure() -> tuple[Manifest, Model, int]:
        model, version_ref = load_version(store)
        # The loaded version may have been pruned. If this is a later one, the save conflicts.
        base_manifest = store.read_manifest()
        model, version_ref = save_version(erase_users(model, users), store, version_ref, "erase")
        return base_manifest, model, version_ref.version

    base_manifest, model, version = retry_on_conflict(publish_erasure)
    fallback_version = _rewrite_fallback(store, base_manifest, model, version, users)
    removed_versions = [
        other for other in store.list_versions() if other < version and other != fallback_version
    ]
    for removed_version in removed_versions:
        store.remove_version(removed_version)
    store.delete_unreferenced_data()
    delete_all_reports(store)
    try:
        delete_noncurrent_versions(store.root, store.root)
    except SparkCFError as error:
        raise SparkCFError(
            f"The users are in no current file of version {version}, but the erasure is "
            f"incomplete. {error} Run erase again, or delete those versions."
        ) from None

    counts = model.last_update.to_dict()
    return {
        "version": version,
        # This is `fallback_version`, unless a concurrent job has published or pruned.
        "canRollBackTo": min(store.list_versions()),
        "pruned": removed_versions,
        "removedEvents": counts.get("removedEvents", 0),
        "unmatchedUsers": counts["unmatchedUsers"],
        **model.size.to_dict(),
    }


def _find_stored_ids(get_models: Callable[[], Iterable[Model]], texts: list[str]) -> set[str]:
    """Return those of `texts` that are the user id of a record, active or not, of any model."""
    candidate_ids = pa.array(texts, pa.string())

    def find_in_partition(records: CooMatrix) -> list[str]:
        user_ids = records.row_labels["id"].cast(pa.string())
        return user_ids.filter(pc.is_in(user_ids, candidate_ids)).to_pylist()

    return {
        user_id
        for model in get_models()
        for user_ids in model.get_event_log().records.map(find_in_partition).collect()
        for user_id in user_ids
    }


def _rewrite_fallback(
    store: Store, base_manifest: Manifest, erased_model: Model, version: int, users: RowSource
) -> int | None:
    """Rewrite an earlier version without `users`, and return its number.

    Publishing it as a new version instead would make servers load an older model. Its data is
    named after the next free version number, which protects it from pruning only until another job
    publishes. Then the result is None, and `version` itself is the target of a rollback.
    """
    try:
        manifest, model = _build_fallback(store, base_manifest, erased_model, users)
        version_ref = VersionRef().advance_to(store, manifest)
        preserved_fields = manifest.model_dump(include={"version", "created", "operation"})
        with store.begin_write() as writer:
            latest_manifest = store.read_manifest(version)
            new_manifest = write_version_data(model, writer, version_ref, latest_manifest, "erase")
            if store.get_latest_version() != version:
                raise store.create_conflict_error()
            writer.rewrite_version(new_manifest.replace(**preserved_fields))
    except Exception as error:
        # A concurrent prune may have deleted any file that this reads or writes.
        if store.get_latest_version() == version and not isinstance(error, ConflictError):
            raise
        return None
    return manifest.version if store.get_latest_version() == version else None


def _build_fallback(
    store: Store, current_manifest: Manifest, erased_model: Model, users: RowSource
) -> tuple[Manifest, Model]:
    """Return the version that `erase` keeps, with its own event log, and without `users`.

    If no earlier version can be restored, it is the current one.
    """
    event_log = erased_model.get_event_log()
    for manifest, model in _load_earlier_versions(store, current_manifest, erased_model):
        # A rollback needs the version's own readmissions, to find those that followed it.
        deletions = model.get_event_log().deletions | event_log.deletions.select_tombstones()
        try:
            if may_contain_deleted_events(store, manifest):
                model = restore_version(store, manifest.version, erased_model, event_log)
            model = erase_users(model, users, deletions)
        except InputError as error:  # For example, the users had all of its events.
            logger.warning("Version %s cannot be kept: %s", manifest.version, error)
            continue
        fallback_log = replace(model.get_event_log(), deletions=deletions)
        return manifest, with_event_log(model, fallback_log)
    return current_manifest, erased_model


def _load_earlier_versions(
    store: Store, current_manifest: Manifest, current_model: Model
) -> Iterator[tuple[Manifest, Model]]:
    """Yield the undamaged versions that a rollback could restore, starting with its default."""
    previous_version = find_previous_version(store, current_manifest) or 0
    for version in reversed(store.list_versions()):
        if version > previous_version:
            continue
        try:
            manifest = store.read_manifest(version)
            if not has_compatible_id_types(manifest, current_model):
                return
            model, _ = load_version(store, version)
            model.get_event_log()
        except InputError as error:
            logger.warning("Version %s cannot be kept: %s", version, error)
        else:
            yield manifest, model
