"""The `update` job: applies new batches and deletions, and publishes them as one version."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from spark_cf.cold_start.regression import attach_catalogue
from spark_cf.errors import InputError
from spark_cf.events.row_source import RowSource
from spark_cf.io.options import ReadOptions
from spark_cf.io.readers import read_catalogue, read_ids, read_pairs, read_source
from spark_cf.model.state import Model
from spark_cf.operations.erase import read_users_to_delete
from spark_cf.operations.held_sources import HeldSources
from spark_cf.operations.input_update import BatchFlags, InputUpdate
from spark_cf.operations.inputs import inherit_event_id_column, rename_to_model_columns
from spark_cf.operations.reports import Report
from spark_cf.store.persistence import load_version, save_version
from spark_cf.store.tables import measure_table
from spark_cf.store.versions import Store
from spark_cf.training.update import delete_ratings, delete_users, readmit_users

logger = logging.getLogger("spark_cf")


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of one update. Each source is a path or a table name.

    Each element of `accept`, `replace` and `set_aside` is a comma-separated list of path suffixes.

    Attributes:
        input: The source of new events: one batch, or a directory of batches.
        items: The source of a catalogue that replaces the stored one.
        delete_ratings: The source of user and item pairs to delete.
        delete_users: The source of users to delete.
        readmit_users: The source of deleted users whose events are accepted again.
        accept: Batches to apply as new events although they are held, set aside or dropped.
        replace: Ambiguous batches whose rows repeat or replace stored ones.
        set_aside: Batches to exclude permanently.
        settle_seconds: How long a file must stay unchanged before it is read.
        settings: Replacements for stored settings.
    """

    input: str | None = None
    items: str | None = None
    delete_ratings: str | None = None
    delete_users: str | None = None
    readmit_users: str | None = None
    accept: tuple[str, ...] = ()
    replace: tuple[str, ...] = ()
    set_aside: tuple[str, ...] = ()
    settle_seconds: float = 0
    settings: dict[str, Any] = field(default_factory=dict)


def update(store: Store, request: UpdateRequest, read_options: ReadOptions) -> Report:
    """Apply `request` to the latest version of `store`, and publish it if anything changed.

    Raises:
        InputError: If a source is invalid. The batches before an invalid one are still published.
        ConflictError: If a concurrent job publishes or prunes first.
    """
    return _UpdateTransaction(store, request, read_options).apply_request()


class _UpdateTransaction:
    """The state of one update, from loading a version to publishing the next."""

    def __init__(self, store: Store, request: UpdateRequest, read_options: ReadOptions) -> None:
        self._store = store
        self._backend = store.backend
        self._request = request
        self._read_options = read_options

        self._base_model, self._base_ref = load_version(store)
        # Load the log now, so that a concurrent prune is not reported as an error in a batch.
        self._base_model.get_event_log()
        self._stored_schema = self._base_ref.inputs.inferred_schema

        settings = self._base_model.settings.with_values(**request.settings)
        read_events = partial(
            read_source,
            self._backend,
            options=inherit_event_id_column(read_options, self._stored_schema, settings.eventIdCol),
            like=self._stored_schema,
            allow_empty=True,
        )
        model = replace(self._base_model, settings=settings)
        self._update = InputUpdate(model, self._base_ref.inputs, read_events)

    def apply_request(self) -> Report:
        request = self._request
        update = self._update
        # Read these first, so that an error in one of them changes nothing.
        readmitted_users = self._read_users(request.readmit_users)
        deleted_users = self._read_users_to_delete(request.delete_users)
        deleted_pairs = self._read_pairs(request.delete_ratings)
        catalogue = self._read_catalogue(request.items)

        self._apply_edit(readmit_users, readmitted_users)
        if request.input:
            flags = BatchFlags(request.accept, request.replace, request.set_aside)
            root = self._backend.locate(request.input)
            update.apply_input(request.input, root, flags, request.settle_seconds)
        self._apply_edit(delete_ratings, deleted_pairs)
        self._apply_edit(delete_users, deleted_users)
        has_new_catalogue = catalogue is not None and self._replace_catalogue(catalogue)

        is_published = has_new_catalogue or self._has_changes()
        version = self._publish_version() if is_published else self._base_ref.version
        if update.held_markers or update.resolved_markers:
            HeldSources(self._store).write_markers(update.held_markers, update.resolved_markers)
        self._log_warnings()
        if message := update.error_message:
            if update.applied_paths:
                message += f" The batches before it are in version {version}."
            raise InputError(message)

        report = {
            "version": version,
            "published": is_published,
            "applied": update.applied_paths,
            "held": update.hold_reasons,
            "setAside": update.set_aside_names,
            "rewritten": update.rewritten_names,
            "alreadyApplied": update.discovery.unchanged_count,
            "waiting": update.discovery.deferred,
            "passedOver": update.skipped_paths,
            "rows": update.row_counts.to_dict(),
            "changes": dict(update.change_counts),
            **update.model.size.to_dict(),
        }
        if update.warnings:
            report["warnings"] = update.warnings
        if catalogue:
            report["catalogue"] = update.model.summary["catalogue"]
        return report

    def _has_changes(self) -> bool:
        update = self._update
        return (
            update.model.get_event_log() is not self._base_model.get_event_log()
            or update.model.settings != self._base_model.settings
            or update.inputs != self._base_ref.inputs
        )

    def _publish_version(self) -> int:
        update = self._update
        # A new modification time does not justify a version, but is recorded in one that exists.
        inputs = update.inputs.with_files(update.discovery.touched_files)
        version_ref = replace(self._base_ref, inputs=inputs)
        update.model, version_ref = save_version(update.model, self._store, version_ref, "update")
        return version_ref.version

    def _log_warnings(self) -> None:
        update = self._update
        for warning in update.warnings:
            logger.warning("%s", warning)
        for path, reason in update.discovery.deferred.items():
            logger.warning("Deferred %s to the next run: %s.", path, reason)
        for key, noun in (("unmatchedUsers", "users"), ("unmatchedRatings", "ratings")):
            if unmatched_count := update.change_counts[key]:
                logger.warning("%s of the listed %s matched nothing.", f"{unmatched_count:,}", noun)

    def _replace_catalogue(self, catalogue: RowSource) -> bool:
        """Attach `catalogue`, and return whether it differs: schedulers resend the same file."""
        previous_model = self._update.model
        self._update.model = attach_catalogue(previous_model, catalogue)
        return _fingerprint_catalogue(previous_model) != _fingerprint_catalogue(self._update.model)

    def _apply_edit(
        self, edit: Callable[[Model, RowSource], Model], rows: RowSource | None
    ) -> None:
        if rows is not None:
            self._update.set_model(edit(self._update.model, rows))

    def _read_users_to_delete(self, source: str | None) -> RowSource | None:
        if not source:
            return None
        return read_users_to_delete(
            self._backend, source, self._read_options, self._stored_schema, self._base_model
        )

    def _read_users(self, source: str | None) -> RowSource | None:
        if not source:
            return None
        return read_ids(self._backend, source, self._read_options, "user", self._stored_schema)

    def _read_pairs(self, source: str | None) -> RowSource | None:
        if not source:
            return None
        pairs = read_pairs(self._backend, source, self._read_options, self._stored_schema)
        return rename_to_model_columns(pairs, self._base_model.settings)

    def _read_catalogue(self, source: str | None) -> RowSource | None:
        if not source:
            return None
        item_column = self._base_model.settings.itemCol
        return read_catalogue(self._backend, source, item_column, self._stored_schema)


def _fingerprint_catalogue(model: Model) -> tuple[Any, str | None]:
    """Return the metadata and the checksum of the model's catalogue."""
    checksum = measure_table(model.catalogue)[1] if model.catalogue else None
    return model.parameters.catalogue_metadata, checksum
