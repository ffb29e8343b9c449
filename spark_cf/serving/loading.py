"""Selects and reads the version to serve, while jobs publish and prune versions."""

from __future__ import annotations

from typing import Any

from spark_cf.errors import ConflictError, InputError, SparkCFError
from spark_cf.serving.snapshot import Snapshot
from spark_cf.serving.sources import StoredSource
from spark_cf.store.manifest import Manifest
from spark_cf.store.recovery import explain_damage
from spark_cf.store.versions import Store

_MAX_READ_ATTEMPTS = 5  # of the latest version, which a concurrent job may prune


def load_snapshot(
    store: Store,
    version: int | None,
    setting_overrides: dict[str, Any],
    current: Snapshot | None = None,
) -> Snapshot:
    """Load `version`, or the latest. Return `current` if it has the same manifest."""
    if version is not None and (isinstance(version, bool) or not isinstance(version, int)):
        raise InputError(f"version must be an integer, not {version!r:.60}.")
    for _ in range(_MAX_READ_ATTEMPTS):
        version_number = store.get_latest_version() if version is None else version
        try:
            manifest = store.read_manifest(version_number or version)
            if current and isinstance(current.source, StoredSource):
                if current.source.manifest == manifest:
                    return current
                if version is None:
                    _reject_earlier_version(current.source, manifest)
            with explain_damage(store, manifest.version):
                return Snapshot(StoredSource(store, manifest), setting_overrides)
        except (SparkCFError, OSError):
            if version is not None or store.get_latest_version() == version_number:
                raise
    raise ConflictError(
        f"The latest version of {store.root} was pruned while it was being read, "
        f"{_MAX_READ_ATTEMPTS} times in a row."
    )


def _reject_earlier_version(served: StoredSource, latest: Manifest) -> None:
    """Raise InputError if `latest` was published before `served`, in the same store.

    No job removes the latest version, so the store is damaged or was restored from a backup.
    """
    served_version = served.manifest.version
    if latest.version >= served_version or latest.created > served.manifest.created:
        return
    if latest.store_id not in (served.manifest.store_identity, None):  # The store was recreated.
        return
    raise InputError(
        f"Version {served_version} of {served.store.root} is being served but has been removed. "
        f"The latest is now version {latest.version}, which may have users that were deleted "
        f"since. To serve it regardless, call reload({latest.version})."
    )
