"""The `prune` job, which compacts the event log and removes old versions."""

from __future__ import annotations

from spark_cf.errors import DamageError
from spark_cf.operations.reports import Report, delete_reports_with_ids
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.store.persistence import load_version, save_version
from spark_cf.store.versions import Store
from spark_cf.training.update import with_event_log


def prune(store: Store, keep: int, compacts: bool = False) -> Report:
    """Keep the newest `keep` sound versions, after compacting the latest if `compacts`."""
    store.require_version()
    warnings = []
    if compacts:
        try:
            retry_on_conflict(lambda: compact(store))
        except DamageError as error:
            warnings.append(f"The event log was not compacted. {error}")
    pruned_versions = store.prune_versions(keep)
    versions = store.list_versions()
    damage_by_version = {version: store.find_damage(version) for version in versions}
    # A concurrent job may have removed some since.
    damaged_versions = [
        version for version in store.list_versions() if damage_by_version.get(version)
    ]
    if versions[-1] in damaged_versions and not warnings:
        cause = DamageError(damage_by_version[versions[-1]])
        warnings.append(str(store.create_damage_error(versions[-1], cause)))
    return {
        "version": versions[-1],
        "pruned": pruned_versions,
        "damaged": damaged_versions,
        "warnings": warnings,
        "bytes": store.root.compute_size(),
    }


def compact(store: Store) -> Report:
    """Publish the log as one segment without undo records, and delete reports that quote rows."""
    model, version_ref = load_version(store)
    model = with_event_log(model, model.get_event_log().discard_undo_records())
    _, version_ref = save_version(model, store, version_ref, "compact")
    delete_reports_with_ids(store)
    return {"version": version_ref.version}
