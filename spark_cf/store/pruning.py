"""Removal of old versions, and of the data that nothing refers to."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from spark_cf.errors import InputError
from spark_cf.store.data_directory import (
    BALLOT_DATA_KIND,
    CHECKPOINT_DATA_KIND,
    MANIFEST_DATA_KIND,
    DataDirectory,
)
from spark_cf.store.local_disk import may_have_live_writer
from spark_cf.store.manifest import Manifest

if TYPE_CHECKING:
    from spark_cf.store.versions import Store

logger = logging.getLogger("spark_cf")

# Where no lock shows whether a writer is alive, its tables are orphans once they are this old.
_WRITER_TIMEOUT_SECONDS = 24 * 3600
_MILLISECONDS_PER_SECOND = 1000
_RECENT_VERSION_COUNT = 3  # How far back each commit looks for the data of dead writers.


def prune_versions(store: Store, keep: int) -> list[int]:
    """Keep the newest `keep` sound versions, and return the versions that were removed.

    A damaged version stays while it is among the newest `keep`, or while no later one is sound,
    since a rollback recovers what it can from those. So without a sound version, all stay.
    """
    if keep < 1:
        raise InputError(f"At least one version must be kept, not {keep}.")
    versions = store.list_versions()
    removed_versions = []
    sound_count = 0
    for position, version in enumerate(reversed(versions) if len(versions) > keep else ()):
        if sound_count == keep:
            removed_versions.append(version)
        elif not (damage := store.find_damage(version)):
            sound_count += 1
        elif sound_count and position >= keep:
            removed_versions.append(version)
        elif version in store.list_versions():  # A concurrent job may have removed it.
            logger.warning("Version %d is damaged, so it is not counted. %s", version, damage)
    removed_versions.sort()
    for version in removed_versions:
        store.remove_version(version)
    if removed_versions:
        store.remove_empty_directories(before=min(set(versions) - set(removed_versions)))
    delete_unreferenced_data(store)
    return removed_versions


def delete_unreferenced_data(store: Store, spares_checkpoints: bool = False) -> None:
    """Delete the data of removed versions, and of writers that have died or lost."""
    if not (store.root / "versions").exists():
        return
    # In this order, the writer of any listed directory is alive, dead, or seen to have committed.
    directories = store.list_data()
    has_no_writer = not may_have_live_writer(store.root)
    versions = store.list_versions()
    manifests = {version: store.try_read_manifest(version) for version in versions}
    latest_version = max(versions, default=0)
    if latest_version and manifests[latest_version] is None:
        # Either it is damaged and may refer to anything, or a later job has pruned the store.
        return
    referenced_names = get_referenced_names(filter(None, manifests.values()))

    def is_needed(directory: DataDirectory) -> bool:
        if directory.name in referenced_names:
            return True
        if spares_checkpoints and directory.kind == CHECKPOINT_DATA_KIND:
            return True
        if directory.version <= latest_version:
            # The files of a version whose manifest is damaged stay as long as the version.
            return directory.version in manifests and manifests[directory.version] is None
        if not store.root.has_atomic_rename and _has_election(directories, directory.version):
            return True  # The next writer may have to commit the manifest of a dead winner.
        return not (has_no_writer or _has_timed_out(store, directory))

    store.delete_data(directory.name for directory in directories if not is_needed(directory))


def delete_recent_orphans(store: Store, manifest: Manifest) -> None:
    """Delete what dead writers left for `manifest`'s number, or for one shortly before it.

    Such data may hold a user who has been erased since. If there is none, this costs one listing
    and a few manifests, however many versions there are.
    """
    earlier_versions = range(max(1, manifest.version - _RECENT_VERSION_COUNT + 1), manifest.version)
    earlier_manifests = filter(None, map(store.try_read_manifest, earlier_versions))
    referenced_names = get_referenced_names([manifest, *earlier_manifests])
    if any(
        earlier_versions.start <= directory.version <= manifest.version
        and directory.kind not in (BALLOT_DATA_KIND, CHECKPOINT_DATA_KIND, MANIFEST_DATA_KIND)
        and directory.name not in referenced_names
        for directory in store.list_data()
    ):
        # A concurrent fit still reads its checkpoints after this commit.
        delete_unreferenced_data(store, spares_checkpoints=True)


def get_referenced_names(manifests: Iterable[Manifest]) -> set[str]:
    return {data_files.name for manifest in manifests for data_files in manifest.data_files}


def _has_election(directories: list[DataDirectory], version: int) -> bool:
    return any(
        (directory.version, directory.kind) == (version, BALLOT_DATA_KIND)
        for directory in directories
    )


def _has_timed_out(store: Store, directory: DataDirectory) -> bool:
    if directory.kind == CHECKPOINT_DATA_KIND:  # A fit may run for longer than the timeout.
        return False
    # Object stores have no modification time for a directory.
    times = [entry.modified_ms for entry in store.locate_data(directory.name).list_entries()]
    if not any(times):
        return False
    return time.time() - max(times) / _MILLISECONDS_PER_SECOND > _WRITER_TIMEOUT_SECONDS
