"""What a command function works with: its arguments, a backend, the store, inputs and outputs.

`versions` needs only the store. So that it starts quickly, the methods import the readers, the
writers and the model code when they are first called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from spark_cf.cli.config import Invocation
from spark_cf.engine.backend import Backend
from spark_cf.engine.blas import limit_blas_threads
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.operations.inputs import extract_column_options
from spark_cf.operations.reports import save_report
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.store.manifest import Manifest
from spark_cf.store.versions import Store

if TYPE_CHECKING:
    import pyarrow as pa

    from spark_cf.algorithms.registry import Algorithm
    from spark_cf.engine.partitioned import Partitioned
    from spark_cf.io.readers import ValidatedSource
    from spark_cf.io.source_rows import SourceRows
    from spark_cf.io.writers import FileOutput, Output, OutputRows
    from spark_cf.model.state import Model

CommandResult = dict[str, Any]

# The names that the readers give to the columns of any input.
_READER_COLUMN_SETTINGS = {
    "userCol": "user",
    "itemCol": "item",
    "ratingCol": "rating",
    "timestampCol": "timestamp",
}


class Job:
    """One run of a command in this process. `SparkJob` overrides what differs on Spark."""

    def __init__(self, backend: Backend, invocation: Invocation) -> None:
        self.backend = backend
        self.invocation = invocation
        self.options = invocation.options
        self.read_options, self.settings = extract_column_options(
            invocation.read_options, invocation.settings
        )

    def run_command(self, command_function: Callable[[Any], CommandResult]) -> CommandResult:
        """Call `command_function` with this job."""
        with limit_blas_threads():
            return command_function(self)

    def save_report(self, report: CommandResult) -> None:
        """Write `report` to the store, if the command has one that holds a version."""
        command = self.invocation.command
        if command == "versions" or not getattr(self.options, "store", None):
            return
        if self.store.get_latest_version():
            save_report(self.store, command, report)

    @cached_property
    def store(self) -> Store:
        return Store(self.backend, self.backend.locate(self.options.store))

    @cached_property
    def serving_manifest(self) -> Manifest | None:
        """The store's newest manifest that can be read, or None if it has none."""
        return retry_on_conflict(self.store.find_readable_manifest)

    @property
    def stored_schema(self) -> dict[str, Any] | None:
        """The schema that was inferred for the store's training input."""
        return self.serving_manifest.inputs.inferred_schema if self.serving_manifest else None

    def load_model(self) -> Model:
        """Load the requested version, configured for the column names that the readers produce."""
        from spark_cf.store.persistence import load_version

        model, _ = load_version(self.store, self.options.version)
        return replace(model, settings=model.settings.with_values(**_READER_COLUMN_SETTINGS))

    def select_algorithm(self, columns: list[str]) -> Algorithm:
        """Return the algorithm that `--algorithm` names, or the default for these `columns`."""
        from spark_cf.algorithms.registry import ALGORITHMS

        default_name = "eifcf" if "rating" in columns else "gals"
        return ALGORITHMS[self.options.algorithm or default_name]

    def read_source(
        self, name: str | None = None, keep_on_driver: bool = False, **reader_arguments: Any
    ) -> ValidatedSource:
        """Read `name`, by default `--input`. `io.readers.read_source` documents the arguments."""
        from spark_cf.io.readers import read_source

        return read_source(
            self.backend,
            name or self.options.input,
            self.read_options,
            keep_on_driver=keep_on_driver,
            **reader_arguments,
        )

    def read_scoring_input(self) -> ValidatedSource:
        """Read `--input` as pairs to score, which may lack columns that the training input had."""
        return self.read_source(
            keep_on_driver=True, like=self.stored_schema, allow_missing_columns=True
        )

    def open_output(self) -> Output:
        """Validate and return `--output` as a destination for rows."""
        from spark_cf.io.writers import open_output

        return open_output(self.backend, self.options.output, self.options.output_format)

    def open_file_output(self) -> FileOutput:
        """Validate and return `--output` as a destination for the bytes of one file."""
        from spark_cf.io.writers import FileOutput

        return FileOutput(self.backend, self.options.output)

    def create_output_rows(
        self,
        partitions: Partitioned[Iterable[pa.Table]],
        schema: pa.Schema,
        max_entry_count: int | None = None,
    ) -> OutputRows:
        """Wrap `partitions` for an output. `max_entry_count` bounds the size of lists."""
        from spark_cf.io.writers import ArrowOutputRows

        return ArrowOutputRows(self.backend, partitions, schema)

    def predict_distributed(self, model: Model, pairs: SourceRows) -> OutputRows:
        """Return `pairs` with predictions, when the pairs or the model are not on the driver."""
        raise SparkRequiredError("Only Spark predicts with a model whose tables are partitioned.")
