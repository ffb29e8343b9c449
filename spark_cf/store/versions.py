"""A directory of numbered model versions. docs/format.md describes the layout.

Writers never wait for each other. Each puts its data under unique names, then claims the next
version number by renaming a directory that holds its manifest, or on an object store by an
election. Only one writer can win a number. One that fails deletes its data, and one that dies
leaves only unreferenced data, which pruning removes.
"""

from __future__ import annotations

import logging
import math
import shlex
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from spark_cf.engine.backend import Backend
from spark_cf.errors import ConflictError, DamageError, InputError
from spark_cf.files import Location, translate_disk_full
from spark_cf.store import election, integrity, pruning
from spark_cf.store.data_directory import BALLOT_DATA_KIND, MANIFEST_DATA_KIND, DataDirectory
from spark_cf.store.local_disk import hold_writer_lock, sync_paths
from spark_cf.store.manifest import Manifest
from spark_cf.store.manifest_parser import parse_manifest
from spark_cf.store.object_versions import try_delete_noncurrent_versions

logger = logging.getLogger("spark_cf")

_STORE_DIRECTORIES = {"versions", "data", "metadata", "reports", "held"}
_MANIFEST_FILE = "manifest.json"
_DELETE_RETRY_DELAY_SECONDS = 0.2


class Store:
    def __init__(self, backend: Backend, root: Location) -> None:
        self.backend = backend
        self.root = root
        self._generated_names: list[str] = []
        self._is_commit_undecided = False

    def list_versions(self) -> list[int]:
        directories = self._list_version_directories()
        return [
            int(directory.name)
            for directory in directories
            if self._is_version(directory, is_last=directory == directories[-1])
        ]

    def get_latest_version(self) -> int:
        """Return the highest version number, or 0 if the store is empty."""
        for index, directory in enumerate(reversed(self._list_version_directories())):
            if self._is_version(directory, is_last=index == 0):
                return int(directory.name)
        return 0

    def read_manifest(self, version: int | None = None) -> Manifest:
        """Read and verify the manifest of `version`, by default the latest."""
        is_latest = version is None
        version = self.get_latest_version() if version is None else version
        try:
            if manifest := self._parse_manifest(version):
                return manifest
        except DamageError as error:
            raise self.create_damage_error(version, error) from None
        self.require_version()
        if is_latest:
            raise ConflictError(f"Version {version} of {self.root} has just been pruned.")
        raise InputError(f"{self.root} has no version {version}. It has {self.list_versions()}.")

    def try_read_manifest(self, version: int) -> Manifest | None:
        """Return the manifest of `version`, or None if it is damaged or has been pruned."""
        try:
            return self._parse_manifest(version)
        except DamageError:
            return None

    def iterate_manifests(self, before: float = math.inf) -> Iterator[Manifest]:
        """Yield the readable manifests of the versions below `before`, newest first."""
        versions = (version for version in reversed(self.list_versions()) if version < before)
        return filter(None, map(self.try_read_manifest, versions))

    def find_readable_manifest(self) -> Manifest | None:
        """Return the newest manifest that is not damaged, if there is one."""
        while latest_version := self.get_latest_version():
            manifest = self.try_read_manifest(latest_version)
            manifest = manifest or next(self.iterate_manifests(), None)
            if manifest or self.get_latest_version() == latest_version:
                return manifest
        return None

    def contains_version(self, manifest: Manifest) -> bool:
        return self.try_read_manifest(manifest.version) == manifest

    def find_damage(self, version: int, reads_content: bool = True) -> str | None:
        """Describe the damage to `version`, if any. Unless `reads_content`, check only sizes."""
        try:
            manifest = self._parse_manifest(version)
            if manifest is None:
                return f"Version {version} has been removed."
            self.verify_files(manifest, reads_content)
        except DamageError as error:
            return str(error)
        return None

    def verify_files(self, manifest: Manifest, reads_content: bool = False) -> None:
        """Raise DamageError if a data directory of `manifest` is damaged."""
        for data_files in manifest.data_files:
            integrity.verify_size(self.locate_data(data_files.name), data_files)
        for data_files in manifest.data_files if reads_content else ():
            integrity.verify_content(self.locate_data(data_files.name), data_files)

    def create_damage_error(self, version: int, cause: Exception) -> DamageError:
        """Return the error for `cause`, with the command that recovers the store."""
        prefix = f"Version {version} of {self.root} is damaged."
        if str(cause).startswith(prefix):
            return DamageError(str(cause))
        versions = self.list_versions()
        other_versions = (other for other in reversed(versions) if other != version)
        sound_version = next(filter(lambda other: not self.find_damage(other), other_versions), 0)
        store_flag = f"--store {shlex.quote(str(self.root))}"
        if sound_version > version:
            remedy = f"The newest sound version is {sound_version}."
        elif sound_version:
            remedy = (
                f"To recover, run `spark-cf rollback {store_flag}`. Until then, --version "
                f"{sound_version} opens the newest sound version."
            )
        else:
            remedy = (
                f"No version is sound. `spark-cf rollback {store_flag}` rebuilds the model if an "
                "event log is readable. Otherwise restore a backup, or run "
                f"`spark-cf train {store_flag} --input FILE`."
            )
        cause_text = str(cause).strip().removesuffix(".")
        return DamageError(f"{prefix} {cause_text}. {remedy}")

    def require_version(self) -> None:
        """Raise InputError if the store is empty or does not exist."""
        if not self.get_latest_version():
            raise InputError(f"There is no model at {self.root}. Train or save one there first.")

    def require_writable(self) -> None:
        """Create the store, or raise InputError if its path holds unrelated files."""
        names = {entry.location.name for entry in self.root.list_entries()}
        has_store_layout = "versions" in names and names <= _STORE_DIRECTORIES
        is_empty = all(name.startswith((".", "_")) for name in names)
        if not (has_store_layout or is_empty or self.get_latest_version()):
            raise InputError(
                f"{self.root} exists and is not a spark-cf store. Choose another path."
            )
        with translate_disk_full(self.root):
            (self.root / "versions").create_directory()

    @contextmanager
    def begin_write(self) -> Iterator[Store]:
        """Yield a handle through which to write. If the block raises, its data is deleted."""
        writer = Store(self.backend, self.root)
        with translate_disk_full(self.root), hold_writer_lock(self.root):
            try:
                yield writer
            except BaseException:
                writer._delete_uncommitted_data()
                raise

    def generate_data_name(self, version: int, content_type: str) -> str:
        name = f"{version:08d}-{content_type}-{uuid.uuid4().hex[:12]}"
        self._generated_names.append(name)
        return name

    def locate_data(self, name: str) -> Location:
        return self.root / "data" / name

    def list_data(self) -> list[DataDirectory]:
        """Return the directories under data/ that a writer has named."""
        entries = (self.root / "data").list_entries()
        return list(filter(None, map(DataDirectory.from_entry, entries)))

    def delete_data(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                self.locate_data(name).delete()
            except OSError:  # A losing writer, or another prune, may be changing the directory.
                time.sleep(_DELETE_RETRY_DELAY_SECONDS)
                self.locate_data(name).delete()

    def publish_version(self, manifest: Manifest) -> None:
        """Commit `manifest`. Raises ConflictError if another writer wins its version number."""
        version = manifest.version
        content = manifest.to_bytes()
        target = self._locate_version(version)
        try:
            staged = self._stage_manifest(version, content)
            if not self.root.has_atomic_rename:
                # The winner may die now, so every writer commits the winner's manifest.
                self._is_commit_undecided = True
                vote_directory = self.locate_data(f"{version:08d}-{BALLOT_DATA_KIND}")
                staged = self.locate_data(election.elect_winner(vote_directory, staged.name))
            if self.get_latest_version() == version - 1:
                self._commit_manifest(staged, target)
            has_won = (target / _MANIFEST_FILE).read_bytes() == content
        except Exception:  # once the number is taken, pruning may remove any of these files
            if self.get_latest_version() == version - 1:
                raise
            has_won = self.contains_version(manifest)
        self._is_commit_undecided = False
        if not has_won:
            raise self.create_conflict_error()
        # The first commit may also have created the store.
        sync_paths(target.parent, *([self.root, self.root.parent] if version == 1 else []))

    def rewrite_version(self, manifest: Manifest) -> None:
        """Replace a version that is not the latest, and so is not the base of any write."""
        staged = self._stage_manifest(self.get_latest_version() + 1, manifest.to_bytes())
        target = self._locate_version(manifest.version)
        self.remove_version(manifest.version)
        self._commit_manifest(staged, target)
        if not (target / _MANIFEST_FILE).exists():
            raise OSError(f"Could not write {target}.")
        sync_paths(target.parent)

    def remove_version(self, version: int) -> None:
        directory = self._locate_version(version)
        with suppress(FileNotFoundError):  # A concurrent prune may remove it first.
            (directory / _MANIFEST_FILE).delete()
            directory.delete()

    def remove_empty_directories(self, before: int) -> None:
        """Remove the directories of versions below `before` that have lost their manifest."""
        for directory in self._list_version_directories():
            if int(directory.name) < before and not (directory / _MANIFEST_FILE).exists():
                self.remove_version(int(directory.name))

    def create_conflict_error(self) -> ConflictError:
        return ConflictError(
            f"Another run wrote version {self.get_latest_version()} of {self.root} first, so this "
            "one published nothing. Load the store again and repeat it."
        )

    def prune_versions(self, keep: int) -> list[int]:
        """Keep the newest `keep` sound versions and their data, and return the removed versions."""
        return pruning.prune_versions(self, keep)

    def delete_unreferenced_data(self) -> None:
        """Delete the data that neither a version nor a live writer needs."""
        pruning.delete_unreferenced_data(self)

    def _delete_uncommitted_data(self) -> None:
        # If the commit is undecided, another writer may yet commit this writer's manifest.
        if self._is_commit_undecided or not self._generated_names:
            return
        try:
            # The failure may have followed the commit, and later versions may share the files.
            referenced_names = pruning.get_referenced_names(self.iterate_manifests())
            names = set(self._generated_names) - referenced_names
            self.delete_data(names)
            for name in names:
                try_delete_noncurrent_versions(self.root, self.locate_data(name))
        except Exception as error:  # It must not hide the cause of the failure.
            logger.warning("A failed write left files in %s for prune: %s", self.root, error)

    def _parse_manifest(self, version: int) -> Manifest | None:
        """Return None if there is no such version. A DamageError states only the cause."""
        file = self._locate_version(version) / _MANIFEST_FILE
        try:
            content = file.read_bytes()
        except Exception as error:  # Each file system has its own error for a missing file.
            if file.exists() and not isinstance(error, FileNotFoundError):
                raise
            if version and version == self.get_latest_version() and not file.exists():
                raise DamageError(f"{file} is missing.") from None
            return None
        return parse_manifest(content, str(file))

    def _stage_manifest(self, version: int, content: bytes) -> Location:
        directory = self.locate_data(self.generate_data_name(version, MANIFEST_DATA_KIND))
        (directory / _MANIFEST_FILE).write_bytes(content)
        sync_paths(directory / _MANIFEST_FILE, directory, directory.parent)
        return directory

    def _commit_manifest(self, staged: Location, target: Location) -> None:
        if self.root.is_on_s3:
            (target / _MANIFEST_FILE).create_if_absent((staged / _MANIFEST_FILE).read_bytes())
        else:
            # If `target` exists, the rename fails or nests. Neither changes its manifest.
            staged.rename(target)
            (target / staged.name).delete()

    def _list_version_directories(self) -> list[Location]:
        entries = (self.root / "versions").list_entries()
        return [entry.location for entry in entries if entry.location.name.isdigit()]

    def _is_version(self, directory: Location, is_last: bool) -> bool:
        # A rename commits the directory with its manifest, and the last one is never removed. So
        # if that has no manifest it is damaged, and skipping it would undo its deletions.
        return (is_last and self.root.has_atomic_rename) or (directory / _MANIFEST_FILE).exists()

    def _locate_version(self, version: int) -> Location:
        return self.root / "versions" / f"{version:08d}"
