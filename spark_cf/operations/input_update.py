"""Applies the changed files and tables of an update's input to a model, one batch at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from spark_cf.errors import HeldError, InputError, unwrap_input_errors
from spark_cf.events.batch_log import digest_source_name
from spark_cf.events.row_counts import RowCounts
from spark_cf.files import Location
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.io.readers import ValidatedSource
from spark_cf.model.state import Model
from spark_cf.operations.batch_names import select_batch_names
from spark_cf.operations.delta_log import DeltaLog, TableStep, is_delta_table
from spark_cf.operations.file_discovery import DiscoveryResult, FileDiscovery, InputBatch
from spark_cf.operations.held_sources import HoldMarker
from spark_cf.operations.input_listing import list_input
from spark_cf.operations.inputs import rename_to_model_columns
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.training.update import BatchOptions, apply_batch, with_event_log


@dataclass(frozen=True)
class BatchFlags:
    """The values of `--accept`, `--replace` and `--set-aside`, or the names that they select."""

    accept: Collection[str] = ()
    replace: Collection[str] = ()
    set_aside: Collection[str] = ()

    def select_names(self, batch_names: Collection[str], input_name: str) -> BatchFlags:
        """Return the flags with the full names of the batches that they refer to."""
        flags = BatchFlags(
            accept=select_batch_names(self.accept, batch_names, input_name),
            replace=select_batch_names(self.replace, batch_names, input_name),
            set_aside=select_batch_names(self.set_aside, batch_names, input_name),
        )
        if conflicts := set(flags.set_aside) & {*flags.accept, *flags.replace}:
            raise InputError(
                f"{min(conflicts)} is named by --set-aside, and also by --accept or --replace."
            )
        return flags

    def create_options(self, name: str) -> BatchOptions:
        """Return the options of the batch `name`. With both flags, --accept only skips the gate."""
        is_accepted = name in self.accept
        if name in self.replace:
            return BatchOptions(name, resolution="duplicate", is_accepted=is_accepted)
        return BatchOptions(
            name, resolution="new" if is_accepted else "hold", is_accepted=is_accepted
        )


class _Outcome(NamedTuple):
    """The result of one batch. With an `error`, `model` is the unchanged one."""

    model: Model
    row_counts: RowCounts
    error: InputError | None = None


class InputUpdate:
    """The state of an update while it applies its input.

    Attributes:
        model: The model with the batches so far.
        inputs: The ingestion state that describes `model`.
        discovery: The classification of the input's files.
        row_counts: What became of each row that was read.
        change_counts: The sum of each batch's `UpdateCounts`.
        applied_paths: The files and tables that were applied.
        rewritten_names: The applied or held sources that had other content before.
        set_aside_names: The sources that were set aside.
        skipped_paths: The paths that are not data.
        hold_reasons: Why each held source was held, by its name.
        held_markers: The held contents.
        resolved_markers: The contents that were applied or set aside.
        warnings: Any parts of a table's history that could not be followed.
        error_message: The error of the first invalid batch. The later batches are not read.
    """

    def __init__(
        self, model: Model, inputs: IngestionState, read_events: Callable[..., ValidatedSource]
    ) -> None:
        self.model = model
        self.inputs = inputs
        self.discovery = DiscoveryResult()
        self.row_counts = RowCounts()
        self.change_counts: Counter[str] = Counter()
        self.applied_paths: list[str] = []
        self.rewritten_names: list[str] = []
        self.set_aside_names: list[str] = []
        self.skipped_paths: list[str] = []
        self.hold_reasons: dict[str, str] = {}
        self.held_markers: list[HoldMarker] = []
        self.resolved_markers: list[HoldMarker] = []
        self.warnings: list[str] = []
        self.error_message: str | None = None
        self._read_events = read_events

    def set_model(self, model: Model) -> None:
        """Make `model` the current one, and accumulate its change counts if it is new."""
        if model is not self.model:
            self.change_counts.update(model.last_update.to_dict())
            self.model = model

    def apply_input(
        self, input_name: str, root: Location, flags: BatchFlags, settle_seconds: float
    ) -> None:
        """Apply what has changed at `root`, or else the catalog table called `input_name`."""
        listing = list_input(root)
        if listing is None:
            self._apply_whole_table(input_name, flags.select_names([input_name], input_name))
            return

        discovery = FileDiscovery(listing, self.inputs, settle_seconds)
        source_names = [*discovery.list_source_names(), *map(str, listing.tables)]
        flags = flags.select_names(source_names, input_name)
        self.skipped_paths = listing.skipped_paths
        self.inputs = discovery.record_moves(self.inputs)
        self._rename_sources(discovery.renamed_sources)
        self.discovery = discovery.classify_sources(flags.accept, flags.set_aside)

        for name, files in self.discovery.set_aside.items():
            self.set_aside_names.append(name)
            self.inputs = self.inputs.with_files(file.replace(is_excluded=True) for file in files)
            self.resolved_markers.append(HoldMarker.from_files(files))
        # Batches after an invalid one may correct its rows, so they wait to keep the order.
        for batch in self.discovery.ready:
            if self.error_message is None:
                self._apply_file_batch(batch, flags)
        for table in listing.tables:
            if self.error_message is not None:
                break
            if is_delta_table(table):
                self._follow_delta_table(table, flags)
            else:
                self._apply_whole_table(str(table), flags)

    def _rename_sources(self, name_by_digest: dict[str, str]) -> None:
        """Give the batches of moved sources their new names, which frees the old names."""
        if not name_by_digest:
            return
        event_log = self.model.get_event_log()
        batches = tuple(
            batch.replace(name=name, source_digest=digest_source_name(name))
            if (name := name_by_digest.get(batch.source_digest))
            else batch
            for batch in event_log.batch_log.batches
        )
        batch_log = event_log.batch_log.replace(batches=batches)
        self.model = with_event_log(self.model, replace(event_log, batch_log=batch_log))

    def _apply_file_batch(self, batch: InputBatch, flags: BatchFlags) -> None:
        options = replace(
            flags.create_options(batch.name),
            # Digests, because erasure may have redacted the names.
            previous_digests=tuple(
                sorted({file.source_digest for file in batch.overwritten_files})
            ),
            was_processed=batch.was_processed,
        )
        include_uris = [file.path for file in (*batch.files, *batch.inherited_files)]
        outcome = self._try_batch(batch.source_uri, options, include_uris=include_uris)

        # A concurrent write invalidates both a result and an error.
        if changed_entries := [entry for entry in batch.entries if not entry.is_unchanged()]:
            self.discovery.deferred[str(changed_entries[0].location)] = (
                "it changed while it was read"
            )
            return
        if batch.is_rewritten:
            self.rewritten_names.append(batch.name)
        batch_id = self._commit_outcome(batch.name, outcome, HoldMarker.from_files(batch.files))
        if outcome.error is None:
            self.applied_paths += [file.path.removeprefix("file:") for file in batch.files]
            files = [file.replace(batch_id=batch_id or file.batch_id) for file in batch.files]
            if options.resolution != "hold":
                files = [file.replace(resolution=options.resolution) for file in files]
            inputs = self.inputs.without_paths(
                {file.path_digest for file in batch.overwritten_files}
            )
            self.inputs = inputs.with_files([*batch.inherited_files, *files])

    def _apply_whole_table(self, name: str, flags: BatchFlags) -> None:
        """Apply a table whose history is not followed, like a file that may have been rewritten."""
        if name in flags.set_aside:
            raise _create_set_aside_error(name)
        if self._commit_outcome(name, self._try_batch(name, flags.create_options(name))):
            self.applied_paths.append(name)

    def _follow_delta_table(self, table: Location, flags: BatchFlags) -> None:
        name = str(table)
        delta_log = DeltaLog(table)
        steps = self._plan_table_steps(name, delta_log, is_accepted=name in flags.accept)
        if name in flags.set_aside and len(steps) <= 1:
            raise _create_set_aside_error(name)
        if not steps:
            self.discovery.unchanged_count += 1
            return

        marker = HoldMarker.from_cursor(delta_log.create_cursor(delta_log.latest_version))
        # A training on an export of the table may have replaced the table's own batches.
        was_processed = self.inputs.get_cursor(digest_source_name(name)) is not None
        table_options = replace(flags.create_options(name), was_processed=was_processed)
        has_pending_overwrite = False
        for step in steps:
            is_snapshot = step.is_snapshot and not has_pending_overwrite
            options = replace(table_options, is_snapshot=is_snapshot)
            outcome = self._try_batch(table.uri, options, table_version=step.version)
            is_superseded = step is not steps[-1]
            if outcome.error and is_superseded and name in flags.set_aside:
                self.set_aside_names.append(f"{name} (version {step.version})")
                self.row_counts += outcome.row_counts
                has_pending_overwrite = not is_snapshot
                continue
            if outcome.error and is_superseded:
                outcome = outcome._replace(error=_add_version_advice(outcome.error, name, step))
            batch_id = self._commit_outcome(name, outcome, marker)
            if outcome.error:
                return
            # An empty overwrite does not show which rows rolled off, so the next content decides.
            has_pending_overwrite = not is_snapshot and outcome.row_counts == RowCounts()
            if not has_pending_overwrite:
                self._advance_cursor(delta_log, step.version, batch_id)

    def _plan_table_steps(
        self, name: str, delta_log: DeltaLog, is_accepted: bool
    ) -> list[TableStep]:
        source_digest = digest_source_name(name)
        cursor = self.inputs.get_cursor(source_digest)
        plan = delta_log.plan_steps(cursor)
        self.warnings += plan.warnings
        batches = self.model.get_event_log().batch_log.batches
        if cursor is None and any(batch.source_digest == source_digest for batch in batches):
            self.warnings.append(
                f"The store has no record of the last applied version of the Delta table {name}. "
                "It was read like a rewritten file, and is followed by commit from now on."
            )
        if is_accepted and not plan.steps:  # Applies the rows of a dropped batch again.
            return [TableStep(delta_log.latest_version, is_snapshot=True)]
        return plan.steps

    def _advance_cursor(self, delta_log: DeltaLog, version: int, batch_id: str | None) -> None:
        cursor = delta_log.create_cursor(version)
        if batch_id is None and (previous_cursor := self.inputs.get_cursor(cursor.source_digest)):
            batch_id = previous_cursor.batch_id
        self.inputs = self.inputs.with_cursors([cursor.replace(batch_id=batch_id)])
        if cursor.source_name not in self.applied_paths:
            self.applied_paths.append(cursor.source_name)

    def _try_batch(self, source: str, options: BatchOptions, **read_arguments: object) -> _Outcome:
        """Read `source` and compute the updated model, without changing this object."""
        row_counts = RowCounts()
        valid_row_count = 0
        try:
            with unwrap_input_errors():
                validated_source = self._read_events(source, **read_arguments)
                row_counts = RowCounts(invalid=validated_source.description["dropped_rows"])
                valid_row_count = validated_source.description["rows"]
                if not (valid_row_count or options.is_snapshot):
                    return _Outcome(self.model, row_counts)
                rows = rename_to_model_columns(validated_source.rows, self.model.settings)
                model = apply_batch(self.model, rows, options)
        except SparkRequiredError:
            raise  # The batch is valid, so the whole update must run on Spark.
        except InputError as error:
            return _Outcome(self.model, row_counts + RowCounts(held=valid_row_count), error)
        return _Outcome(model, row_counts + RowCounts.from_update(model.last_update.to_dict()))

    def _commit_outcome(
        self, name: str, outcome: _Outcome, marker: HoldMarker | None = None
    ) -> str | None:
        """Record `outcome`, and return the id of the batch that it added to the log, if any."""
        self.row_counts += outcome.row_counts
        markers = [marker] if marker else []
        if isinstance(outcome.error, HeldError):
            self.hold_reasons[name] = str(outcome.error)
            self.held_markers += markers
            return None
        if outcome.error:
            self.error_message = f"Batch {name}: {outcome.error}"
            return None
        self.resolved_markers += markers
        previous_batches = self.model.get_event_log().batch_log.batches
        self.set_model(outcome.model)
        batches = self.model.get_event_log().batch_log.batches
        return batches[-1].batch_id if len(batches) > len(previous_batches) else None


def _create_set_aside_error(table_name: str) -> InputError:
    return InputError(
        "The current version of a table cannot be set aside, because rows are appended to it. "
        f"Correct {table_name}."
    )


def _add_version_advice(error: InputError, table_name: str, step: TableStep) -> InputError:
    """Return `error` for a version that can no longer be corrected, with the flag that skips it."""
    error_class = HeldError if isinstance(error, HeldError) else InputError
    return error_class(
        f"{error} This is version {step.version}, which later commits have replaced. To skip it, "
        f"use --set-aside {table_name}."
    )
