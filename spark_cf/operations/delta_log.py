"""Reads a Delta table's transaction log, to decide which versions an update must apply.

An overwrite starts new content, from which earlier rows may have rolled off. Any other commit
edits the content exactly, so of a run of such commits only the last version has to be read. The
log is read through `Location`, so that it needs no connector and works on every file system.
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from spark_cf.errors import InputError
from spark_cf.events.batch_log import digest_source_name
from spark_cf.files import Location, parse_scheme
from spark_cf.store.ingestion_state import TableCursor

_LOG_DIRECTORY = "_delta_log"
_COMMIT_NAME = re.compile(r"(\d{20})\.json")
_CHECKPOINT_NAME = re.compile(r"(\d{20})\.checkpoint\..*")
_BEFORE_FIRST_VERSION = -1


def is_delta_table(location: Location) -> bool:
    return (location / _LOG_DIRECTORY).exists()


class TableStep(NamedTuple):
    """A version to read. `is_snapshot` is False if rows may have rolled off since the last one."""

    version: int
    is_snapshot: bool


@dataclass
class TablePlan:
    """The versions to apply in order, and a warning for any history that cannot be followed."""

    steps: list[TableStep] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Commit:
    version: int
    digest: str
    table_id: str | None
    is_overwrite: bool
    changes_rows: bool
    restored_version: int | None  # For RESTORE by version number.
    added_paths: list[str]
    removed_paths: list[str]


class DeltaLog:
    """The commits that a Delta table had when this object was created."""

    def __init__(self, table: Location) -> None:
        self._table = table
        self._commit_files: dict[int, Location] = {}
        self._checkpoint_files: list[tuple[int, Location]] = []
        self._commits: dict[int, _Commit] = {}
        for entry in (table / _LOG_DIRECTORY).list_entries():
            if match := _COMMIT_NAME.fullmatch(entry.location.name):
                self._commit_files[int(match[1])] = entry.location
            elif match := _CHECKPOINT_NAME.fullmatch(entry.location.name):
                self._checkpoint_files.append((int(match[1]), entry.location))
        if not self._commit_files:
            raise InputError(f"The Delta table {table} has no commit in {_LOG_DIRECTORY}.")
        self.latest_version = max(self._commit_files)

    def create_cursor(self, version: int) -> TableCursor:
        """Return the record that `version` has been applied."""
        source_name = str(self._table)
        return TableCursor(
            source_name=source_name,
            source_digest=digest_source_name(source_name),
            table_id=self._table_id,
            version=version,
            commit_digest=self._read_commit(version).digest,
        )

    def plan_steps(self, cursor: TableCursor | None) -> TablePlan:
        """Return the versions to apply after `cursor`. There are none if no row has changed."""
        latest_step = TableStep(self.latest_version, is_snapshot=False)
        if cursor is None:
            return TablePlan([latest_step])
        is_continued = self._is_in_history(cursor)
        if not is_continued and self._table_id == cursor.table_id:
            warning = (
                f"The Delta table {self._table} no longer has version {cursor.version}, the last "
                "one applied. It was read like a rewritten file."
            )
            return TablePlan([latest_step], [warning])

        first_version = self.latest_version
        while first_version - 1 in self._commit_files:
            first_version -= 1
        warnings = []
        if not is_continued:
            warnings.append(
                f"The Delta table {self._table} was recreated since version {cursor.version} was "
                "applied. It was read like a rewritten file."
            )
        elif first_version > cursor.version + 1:
            is_continued = False
            warnings.append(
                f"The log of the Delta table {self._table} no longer has versions "
                f"{cursor.version + 1} to {first_version - 1}. Rows that only those had are "
                "missing, and rows that they deleted may remain."
            )
        else:
            first_version = cursor.version + 1

        versions = range(first_version, self.latest_version + 1)
        commits = [self._read_commit(version) for version in versions]
        warnings += [
            f"The Delta table {self._table} was restored to version {commit.restored_version}. "
            "The rows that this removed from it are removed from the event log."
            for commit in commits
            if commit.restored_version is not None
        ]
        plan = self._skip_vacuumed_steps(_select_steps(commits, is_continued), commits)
        return TablePlan(plan.steps, warnings + plan.warnings)

    def _is_in_history(self, cursor: TableCursor) -> bool:
        if cursor.version in self._commit_files:
            return self._read_commit(cursor.version).digest == cursor.commit_digest
        has_same_id = bool(cursor.table_id) and cursor.table_id == self._table_id
        return has_same_id and cursor.version < self.latest_version

    def _skip_vacuumed_steps(self, steps: list[TableStep], commits: list[_Commit]) -> TablePlan:
        if len(steps) <= 1:
            return TablePlan(steps)
        unreadable_ranges = self._find_unreadable_ranges(commits)
        plan = TablePlan()
        has_skipped_overwrite = False
        for version, is_snapshot in steps:
            is_exact = is_snapshot and not has_skipped_overwrite
            is_unreadable = any(version in versions for versions in unreadable_ranges)
            has_skipped_overwrite = is_unreadable and not is_exact
            if is_unreadable:
                plan.warnings.append(
                    f"Version {version} of the Delta table {self._table} was vacuumed before an "
                    "update read it. Rows that only it had are missing, and rows that it deleted "
                    "may remain."
                )
            else:
                plan.steps.append(TableStep(version, is_exact))
        return plan

    def _find_unreadable_ranges(self, commits: list[_Commit]) -> set[range]:
        """Return the ranges of versions that lack a data file, or a log to rebuild them from."""
        unreadable_ranges = set()
        if 0 not in self._commit_files:
            checkpoint_versions = (version for version, _ in self._checkpoint_files)
            unreadable_ranges.add(range(min(checkpoint_versions, default=self.latest_version)))
        version_by_added_path: dict[str, int] = {}
        for commit in commits:
            for path in commit.removed_paths:
                added_version = version_by_added_path.pop(path, _BEFORE_FIRST_VERSION)
                versions = range(added_version, commit.version)
                # An absolute path belongs to the source of a shallow clone.
                is_own_file = not parse_scheme(path)
                if is_own_file and not (self._table / unquote(path)).exists():
                    unreadable_ranges.add(versions)
            version_by_added_path |= dict.fromkeys(commit.added_paths, commit.version)
        return unreadable_ranges

    @cached_property
    def _table_id(self) -> str:
        if 0 in self._commit_files:
            return self._read_commit(0).table_id or ""
        import pyarrow.parquet as pq  # Imported lazily, to keep start-up fast.

        for _, file in self._checkpoint_files:
            if file.name.endswith(".parquet"):
                with file.open_local_copy() as path, pq.ParquetFile(path) as checkpoint:
                    actions = checkpoint.read(["metaData.id"])
                for column in actions.columns:
                    if metadata := column.drop_null().to_pylist():
                        return metadata[0]["id"]
        return ""

    def _read_commit(self, version: int) -> _Commit:
        if version not in self._commits:
            file = self._commit_files[version]
            try:
                self._commits[version] = _parse_commit(version, file.read_bytes())
            except (ValueError, KeyError) as error:
                raise InputError(f"{file} is not a valid Delta commit: {error!r}") from None
        return self._commits[version]


def _parse_commit(version: int, content: bytes) -> _Commit:
    actions = [json.loads(line) for line in content.splitlines() if line.strip()]

    def select_actions(action_type: str) -> list[dict[str, Any]]:
        return [action[action_type] for action in actions if action.get(action_type)]

    additions = select_actions("add")
    removals = select_actions("remove")
    commit_info = next(iter(select_actions("commitInfo")), {})
    operation = commit_info.get("operation", "")
    parameters = commit_info.get("operationParameters") or {}
    changes_rows = any(action.get("dataChange", True) for action in (*additions, *removals))
    if operation:
        is_overwrite = (
            str(parameters.get("mode")).lower() == "overwrite"
            or str(parameters.get("outputMode")).lower() == "complete"
            or "REPLACE TABLE" in operation
            or operation == "TRUNCATE"
        )
    else:
        is_overwrite = bool(removals)  # commitInfo is optional. This reading keeps more rows.
    restored_version = str(parameters.get("version")) if operation == "RESTORE" else ""
    return _Commit(
        version=version,
        digest=hashlib.sha256(content).hexdigest(),
        table_id=next((metadata["id"] for metadata in select_actions("metaData")), None),
        is_overwrite=is_overwrite and changes_rows,
        changes_rows=changes_rows or operation == "RESTORE",
        restored_version=int(restored_version) if restored_version.isdecimal() else None,
        added_paths=[action["path"] for action in additions],
        removed_paths=[action["path"] for action in removals],
    )


def _select_steps(commits: list[_Commit], is_continued: bool) -> list[TableStep]:
    """Return a step for each overwrite, and for the last of each run of other commits.

    `is_continued` is whether the version before `commits` has been applied.
    """
    steps: list[TableStep] = []
    is_in_run = False
    for commit in _drop_reverted_commits(commits):
        if not commit.changes_rows and (steps or is_continued):
            # It may have compacted the files of the previous step, which can then be vacuumed.
            if steps and steps[-1].version == commit.version - 1:
                steps[-1] = steps[-1]._replace(version=commit.version)
            continue
        if commit.is_overwrite:
            steps.append(TableStep(commit.version, is_snapshot=False))
        else:
            is_snapshot = steps.pop().is_snapshot if is_in_run else bool(steps) or is_continued
            steps.append(TableStep(commit.version, is_snapshot))
        is_in_run = not commit.is_overwrite
    return steps


def _drop_reverted_commits(commits: list[_Commit]) -> list[_Commit]:
    """Leave out the commits that a later RESTORE undid, so that their rows are never applied."""
    remaining_commits: list[_Commit] = []
    for commit in commits:
        if commit.restored_version is not None:
            remaining_commits = [
                earlier
                for earlier in remaining_commits
                if earlier.version <= commit.restored_version
            ]
        remaining_commits.append(commit)
    return remaining_commits
