"""Reads the input of `train` and `adopt`, without the sources that the store excludes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from spark_cf.errors import HeldError, InputError
from spark_cf.events.reconciliation import Resolution
from spark_cf.io.options import ReadOptions
from spark_cf.io.readers import ValidatedSource, read_source
from spark_cf.io.sources import LocatedFile, group_sources
from spark_cf.operations.batch_names import select_batch_names
from spark_cf.operations.reports import Report
from spark_cf.operations.training_inputs import TrainingInputPlan, plan_training_inputs
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.versions import Store

logger = logging.getLogger("spark_cf")


@dataclass(frozen=True)
class TrainingInput:
    """The rows of a training, and what its new version and its report record about them.

    Attributes:
        source: The rows, with their source indices if there are several sources.
        state: The inferred schema, and the records of the files and tables that were read.
        resolutions: The reading of each source that `--accept` or `--replace` names or named.
        excluded_names: The sources that were not read, because they were set aside or dropped.
        kept_source_names: The sources whose stored rows must be kept for that reason.
    """

    source: ValidatedSource
    state: IngestionState
    resolutions: dict[str, Resolution]
    excluded_names: list[str]
    kept_source_names: list[str]

    def complete_report(self, report: Report) -> Report:
        """Add the columns, the skipped paths and the rows that the reader dropped to `report`."""
        description = self.source.description
        dropped_count = description["dropped_rows"]
        row_counts = dict(report["rows"])
        row_counts["read"] += dropped_count
        row_counts["invalid"] += dropped_count
        return report | {
            "rows": row_counts,
            "droppedRows": row_counts["invalid"],
            "passedOver": sorted(self.source.skipped_paths + self.excluded_names),
            "columns": description["columns"],
            "ignoredColumns": description["ignored_columns"],
        }


def read_training_input(
    store: Store,
    input_name: str,
    read_options: ReadOptions,
    previous_state: IngestionState,
    accept_values: Sequence[str] = (),
    replace_values: Sequence[str] = (),
) -> TrainingInput:
    """Read and validate the input `input_name` of a training into `store`.

    Args:
        store: A new or existing store.
        input_name: A file, a directory, a glob, a table or a MovieLens name.
        read_options: The read options. Unset ones are inferred, or taken from `previous_state`.
        previous_state: The ingestion state of the store's latest version.
        accept_values: Of `--accept`: the sources whose ambiguous rows are new events.
        replace_values: Of `--replace`: the sources whose ambiguous rows repeat earlier ones.

    Raises:
        HeldError: `update` holds a source that neither flag names.
        InputError: The input is invalid, or all of its sources are excluded.
    """
    selector = _SourceSelector(store, input_name, previous_state, accept_values, replace_values)
    source = read_source(
        store.backend,
        input_name,
        read_options,
        like=previous_state.inferred_schema,
        select_files=selector.select_files,
        with_sources=True,
    )
    for name in selector.excluded_names:
        logger.warning("Skipped %s, which was set aside or dropped. --accept would read it.", name)
    return TrainingInput(
        source=source,
        state=selector.plan.to_state(source.reading, selector.resolutions),
        resolutions=selector.plan.resolutions | selector.resolutions,
        excluded_names=selector.excluded_names,
        kept_source_names=[
            name for name in selector.plan.kept_source_names if name not in source.source_names
        ],
    )


@dataclass
class _SourceSelector:
    """Selects files from the reader's own listing, so that the input is listed only once."""

    store: Store
    input_name: str
    previous_state: IngestionState
    accept_values: Sequence[str]
    replace_values: Sequence[str]
    plan: TrainingInputPlan = field(init=False)
    resolutions: dict[str, Resolution] = field(init=False)
    excluded_names: list[str] = field(init=False)

    def select_files(self, files: list[LocatedFile]) -> list[LocatedFile]:
        """Set `plan`, `resolutions` and `excluded_names`, and return the `files` to read."""
        sources = {
            name: [location for location, _ in source_files]
            for name, source_files in group_sources(files).items()
        }
        self.plan = plan_training_inputs(self.store, self.previous_state, sources)
        self.resolutions = self._resolve_flags(list(sources))
        self.excluded_names = [
            name for name in self.plan.excluded_names if name not in self.resolutions
        ]
        if held_names := [name for name in self.plan.held_names if name not in self.resolutions]:
            raise HeldError(
                f"update holds {', '.join(held_names)}, so train does not read it. To train on "
                "it, give its name to --accept, or to --replace if it repeats earlier rows. To "
                "exclude it, give its name to update --set-aside."
            )
        if self.excluded_names and len(self.excluded_names) == len(sources):
            raise InputError(
                f"All of {self.input_name} was set aside or dropped. To train on it, give "
                f"{self.excluded_names[0]} to --accept. To refit the stored events, use retrain."
            )
        return [
            _pin_table_version(located, self.plan)
            for located in files
            if located.file.source_name not in self.excluded_names
        ]

    def _resolve_flags(self, source_names: list[str]) -> dict[str, Resolution]:
        accepted_names = select_batch_names(self.accept_values, source_names, self.input_name)
        replacing_names = select_batch_names(self.replace_values, source_names, self.input_name)
        if conflicting_names := accepted_names & replacing_names:
            raise InputError(f"Both --accept and --replace name {min(conflicting_names)}.")
        return {
            name: "new" if name in accepted_names else "duplicate"
            for name in accepted_names | replacing_names
        }


def _pin_table_version(located: LocatedFile, plan: TrainingInputPlan) -> LocatedFile:
    """Select the Delta version that `plan` records, even if the table has a later commit by now."""
    table_version = plan.table_versions.get(located.file.source_name)
    return located._replace(file=replace(located.file, table_version=table_version))
