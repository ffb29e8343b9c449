"""The commands that publish a new model: train and retrain."""

from __future__ import annotations

from spark_cf.cli.job import CommandResult, Job
from spark_cf.cli.pruning import prune_if_published
from spark_cf.events.row_source import RowSource
from spark_cf.io.readers import SchemaRecord, read_catalogue
from spark_cf.operations.checkpoints import checkpoint_to_store
from spark_cf.operations.inputs import (
    add_event_settings,
    inherit_event_id_column,
    rename_to_model_columns,
    select_inherited_settings,
)
from spark_cf.operations.train import GateOptions, retrain, train
from spark_cf.operations.training_reader import read_training_input
from spark_cf.settings import Settings
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.persistence import load_version


def run_train(job: Job) -> CommandResult:
    options = job.options
    manifest = job.serving_manifest
    stored_settings = manifest.settings if manifest else {}
    read_options = inherit_event_id_column(
        job.read_options, job.stored_schema, stored_settings.get("eventIdCol")
    )
    training_input = read_training_input(
        job.store,
        options.input,
        read_options,
        manifest.inputs if manifest else IngestionState(),
        accept_values=[options.accept] if options.accept else [],
        replace_values=[options.replace] if options.replace else [],
    )
    source = training_input.source

    columns = source.rows.columns
    algorithm = job.select_algorithm(columns)
    inherited_settings = select_inherited_settings(stored_settings, columns)
    settings = algorithm.settings_class.from_dict(
        add_event_settings(columns, inherited_settings | job.settings)
    )
    catalogue = _read_catalogue(job, settings, source.reading)
    with checkpoint_to_store(job.store):
        result = train(
            job.store,
            source.rows,
            source.source_names,
            training_input.state,
            algorithm,
            settings,
            GateOptions(options.tolerance, options.force),
            catalogue,
            resolutions=training_input.resolutions,
            keep_batches=options.keep_batches,
            kept_source_names=training_input.kept_source_names,
        )
    return prune_if_published(job, training_input.complete_report(result))


def run_retrain(job: Job) -> CommandResult:
    options = job.options
    model, version_ref = load_version(job.store)
    holdout = None
    if options.holdout:
        source = job.read_source(options.holdout, keep_on_driver=True, like=job.stored_schema)
        holdout = rename_to_model_columns(source.rows, model.settings)
    catalogue = _read_catalogue(job, model.settings, job.stored_schema)
    gate_options = GateOptions(options.tolerance, options.force)
    with checkpoint_to_store(job.store):
        result = retrain(
            job.store, (model, version_ref), job.settings, holdout, gate_options, catalogue
        )
    return prune_if_published(job, result)


def _read_catalogue(job: Job, settings: Settings, schema: SchemaRecord) -> RowSource | None:
    if not job.options.items:
        return None
    return read_catalogue(job.backend, job.options.items, settings.itemCol, schema)


COMMANDS = {"train": run_train, "retrain": run_retrain}
