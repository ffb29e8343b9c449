"""The commands `generate` and `adopt`, which run only on Spark."""

from __future__ import annotations

from spark_cf.cli.job import CommandResult
from spark_cf.cli.spark_job import SparkJob
from spark_cf.data.generate import SHAPES, Shape, generate_ratings
from spark_cf.errors import HeldError, InputError, create_unknown_name_error
from spark_cf.events.reconciliation import AmbiguousBatchError
from spark_cf.ml.als_import import import_als_model, load_als_model
from spark_cf.operations.inputs import add_event_settings
from spark_cf.operations.training_reader import read_training_input
from spark_cf.spark.readers import to_dataframe
from spark_cf.spark.writers import DataFrameOutputRows
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.persistence import VersionRef, save_version

_SIZE_OPTIONS = ("users", "items", "ratings")


def run_generate(job: SparkJob) -> CommandResult:
    options = job.options
    output = job.open_output()
    if options.shape not in SHAPES:
        raise create_unknown_name_error("shape", options.shape, SHAPES)
    shape = SHAPES[options.shape]
    sizes = {name: getattr(options, name) or getattr(shape, name) for name in _SIZE_OPTIONS}
    if any(getattr(options, name) for name in _SIZE_OPTIONS):
        shape = Shape(**sizes)
    output.write_rows(DataFrameOutputRows(generate_ratings(job.spark, shape, options.seed)))
    return {"output": str(output.target), **sizes}


def run_adopt(job: SparkJob) -> CommandResult:
    options = job.options
    store = job.store
    store.require_writable()
    if store.get_latest_version():
        raise InputError(f"{store.root} already has a model. Adopt into a new store.")
    als_model = load_als_model(job.spark, options.als)
    training_input = read_training_input(store, options.input, job.read_options, IngestionState())
    source = training_input.source

    columns = source.description["columns"]
    value_column = next((role for role in ("rating", "weight") if role in columns), None)
    settings = {"ratingCol": value_column} | add_event_settings(list(columns), job.settings)
    als_params = {
        "regParam": options.reg_param,
        "implicitPrefs": options.implicit_prefs,
        "alpha": options.alpha,
    }
    ratings = source.rows.get_local_table()
    if ratings is None:
        ratings = to_dataframe(job.spark, source.rows)
    try:
        model = import_als_model(
            job.spark, als_model, ratings, als_params, settings, source.source_names
        )
    except AmbiguousBatchError as error:
        raise HeldError(
            f"Files of {options.input} have equal rows with no timestamp, which may be the same "
            "events or separate ones. Remove a file that repeats another, or combine the files."
        ) from error

    model, version_ref = save_version(
        model, store, VersionRef(inputs=training_input.state), "adopt"
    )
    report = {
        "version": version_ref.version,
        "algorithm": model.algorithm,
        **model.size.to_dict(),
        "als": model.summary["als"],
        "warnings": model.summary["warnings"],
        "rows": model.summary["rows"],
    }
    return training_input.complete_report(report)


COMMANDS = {"generate": run_generate, "adopt": run_adopt}
