"""The JSON report that each job writes to a store's `reports` directory."""

from __future__ import annotations

import json
import uuid
from datetime import UTC, datetime
from typing import Any

from spark_cf.errors import SparkCFError
from spark_cf.events.deletions import Deletions
from spark_cf.store.object_versions import try_delete_noncurrent_versions
from spark_cf.store.redaction import Redactor
from spark_cf.store.versions import Store

Report = dict[str, Any]

_REPORT_DIRECTORY = "reports"
_WITHHELD_MESSAGE = "Not stored, because it may quote a deleted user. See the job's output."
_GENERATED_KEYS = ("command", "started", "engine")  # Their values never come from the input.


def save_report(store: Store, command: str, report: Report) -> None:
    """Write `report` under a unique file name that sorts by time and contains `command`.

    If the store has deleted users, the report is stored without their ids, and without the
    messages that can quote an input row: errors, and the reasons for holding a batch.
    """
    file_name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{command}-{uuid.uuid4().hex[:6]}.json"
    file = store.root / _REPORT_DIRECTORY / file_name
    stored_report = None
    checked_version = None
    # `erase` publishes, and then deletes all reports. So either it deletes this file, or the
    # next iteration sees its version.
    while checked_version != (latest_version := store.get_latest_version()):
        checked_version = latest_version
        redacted_report = _redact_report(report, _load_redactor(store, latest_version))
        if redacted_report != stored_report:
            file.write_bytes(json.dumps(redacted_report, indent=1).encode())
            if stored_report is not None:
                try_delete_noncurrent_versions(store.root, file.parent)
            stored_report = redacted_report


def delete_reports_with_ids(store: Store) -> None:
    """Delete the reports that may quote an input row, or that name a deleted user."""
    redactor = _load_redactor(store, store.get_latest_version())
    for entry in (store.root / _REPORT_DIRECTORY).list_entries():
        try:
            report = json.loads(entry.location.read_bytes())
        except FileNotFoundError:
            continue  # A concurrent job has deleted it.
        except ValueError:
            report = None  # The file is truncated, so its content is unknown.
        if (
            report is None
            or _withhold_messages(report) != report
            or _redact_report(report, redactor) != report
        ):
            entry.location.delete()


def delete_all_reports(store: Store) -> None:
    """Delete every report of `store`. The directory stays, because a job may be writing to it."""
    for entry in (store.root / _REPORT_DIRECTORY).list_entries():
        entry.location.delete()


def _load_redactor(store: Store, version: int) -> Redactor | None:
    """Return the redactor for the tombstones of `version`, or None if they cannot be read."""
    from spark_cf.store.persistence import load_deletions  # `versions` must not import the models.

    try:
        manifest = store.read_manifest(version)
        has_deletions = manifest.deletions or manifest.has_unrecorded_deletions
        return Redactor(load_deletions(store, manifest) if has_deletions else Deletions())
    except (SparkCFError, OSError):
        return None


def _redact_report(report: Report, redactor: Redactor | None) -> Report:
    """Return the part of `report` that can be stored. If `redactor` is None, no text is safe."""
    generated_entries = {key: report[key] for key in _GENERATED_KEYS if key in report}
    if redactor is None:
        numbers = {key: value for key, value in report.items() if isinstance(value, int | float)}
        errors = {"error": _WITHHELD_MESSAGE} if "error" in report else {}
        return generated_entries | numbers | errors
    if not redactor:
        return report
    return redactor.redact_json(_withhold_messages(report)) | generated_entries


def _withhold_messages(report: Report) -> Report:
    """Replace the messages that can quote a row. Redacting the id would leave the row's values."""
    withheld_report = dict(report)
    if "error" in report:
        withheld_report["error"] = _WITHHELD_MESSAGE
    if report.get("held"):
        withheld_report["held"] = dict.fromkeys(report["held"], _WITHHELD_MESSAGE)
    return withheld_report
