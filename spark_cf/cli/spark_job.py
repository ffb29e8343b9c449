"""A job on a SparkSession."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_cf.cli.config import Invocation
from spark_cf.cli.job import CommandResult, Job
from spark_cf.engine.partitioned import Partitioned
from spark_cf.io.source_rows import SourceRows
from spark_cf.io.writers import Output, OutputRows
from spark_cf.ml.model import CFModel
from spark_cf.model.state import Model
from spark_cf.spark.backend import SparkBackend
from spark_cf.spark.operation import operation_scope
from spark_cf.spark.readers import to_dataframe
from spark_cf.spark.recovery import retry_on_block_loss
from spark_cf.spark.sessions import get_backend
from spark_cf.spark.writers import DataFrameOutputRows, SparkArrowOutputRows, open_spark_output


class SparkJob(Job):
    """A job that can also use DataFrames and catalog tables, and restarts if blocks are lost."""

    backend: SparkBackend

    def __init__(self, spark: SparkSession, invocation: Invocation) -> None:
        super().__init__(get_backend(spark), invocation)
        self.spark = spark

    def run_command(self, command_function: Callable[[Any], CommandResult]) -> CommandResult:
        with operation_scope():
            return retry_on_block_loss(lambda: command_function(self))

    def load_spark_model(self) -> CFModel:
        """Return `load_model()` as a pyspark.ml model."""
        return CFModel(self.load_model())

    def open_output(self) -> Output:
        return open_spark_output(self.backend, self.options.output, self.options.output_format)

    def create_output_rows(
        self,
        partitions: Partitioned[Iterable[pa.Table]],
        schema: pa.Schema,
        max_entry_count: int | None = None,
    ) -> OutputRows:
        return SparkArrowOutputRows(self.backend, partitions, schema, max_entry_count)

    def predict_distributed(self, model: Model, pairs: SourceRows) -> OutputRows:
        return DataFrameOutputRows(CFModel(model).transform(to_dataframe(self.spark, pairs)))
