"""A full fit: from input rows to a model with its blend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from spark_cf.algorithms.context import TrainingContext, TrainingData, logger
from spark_cf.algorithms.registry import ALGORITHMS, Algorithm
from spark_cf.cold_start.regression import transfer_catalogue
from spark_cf.engine.backend import Backend
from spark_cf.engine.checksums import combine_checksums
from spark_cf.errors import InputError
from spark_cf.events.batch_log import Batch, BatchLog, digest_source_name, generate_token
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_log import EventLog, gather_by_user
from spark_cf.events.ingestion import ingest_rows
from spark_cf.events.reconciliation import ReconcileOptions, Resolution, reconcile_batches
from spark_cf.events.records import number_copies
from spark_cf.events.row_counts import RowCounts
from spark_cf.events.row_source import RowSource
from spark_cf.model.state import Model
from spark_cf.settings import Settings
from spark_cf.training.blend_training import fit_blend
from spark_cf.validation.range_checks import validate_training_ranges


def prepare_training_data(
    backend: Backend,
    rows: RowSource,
    algorithm: Algorithm,
    settings: Settings,
    deletions: Deletions | None = None,
    source_names: Sequence[str] = (),
    resolutions: Mapping[str, Resolution] | None = None,
) -> TrainingData:
    """Read `rows` once, for any number of fits, without those that `deletions` match.

    With several `source_names`, oldest first, `rows` has the column SOURCE_INDEX_COLUMN.
    `resolutions` gives the reading of each source that is ambiguous.
    """
    mapping = ColumnMapping.from_settings(rows, settings)
    if len(source_names) > 1:
        mapping = replace(mapping, source_index=SOURCE_INDEX_COLUMN)
    skip_invalid = settings.handleInvalid == "skip"
    id_types = mapping.infer_id_types(rows)
    mapping.warn_of_unused_columns(rows, settings)
    chunks, input_statistics = ingest_rows(rows, mapping, id_types, skip_invalid)
    input_statistics.require_rows("The ratings have")
    plan = algorithm.plan_execution(
        backend, input_statistics.size, settings, input_statistics.bucket_counts
    )
    batch_log = _create_batch_log(
        source_names, combine_checksums([input_statistics.checksum]), settings
    )
    event_log = EventLog(plan, gather_by_user(plan, chunks, number_copies), batch_log)

    deleted_count = 0
    if deletions:
        has_local_times = rows.may_have_local_times(mapping.time)
        change_set = event_log.apply_deletions(deletions, has_local_times)
        event_log = change_set.event_log
        deleted_count = change_set.counts["removedEvents"]
    duplicate_count = 0
    if len(source_names) > 1 or mapping.event_id:
        options = ReconcileOptions(
            is_additive=settings.with_values(weightCol=mapping.weight).has_additive_weights,
            resolutions={
                index: (resolutions or {}).get(name, "hold")
                for index, name in enumerate(source_names)
            },
        )
        edit = reconcile_batches(event_log.begin_edit(), 0, options)
        event_log = event_log.with_edit(edit)
        duplicate_count = edit.get_count("discarded")
    if event_log.statistics.size.ratings == 0:
        raise InputError("No rating is left: every row was deleted, or has a weight of zero.")
    event_log, out_of_range_count = validate_training_ranges(
        event_log, settings, algorithm.predicts_ratings, skip_invalid
    )
    size = event_log.statistics.size
    logger.info(
        "Prepared %s entries of %s users and %s items",
        f"{size.ratings:,}",
        f"{size.users:,}",
        f"{size.items:,}",
    )
    event_count = input_statistics.row_count - out_of_range_count - deleted_count
    row_counts = RowCounts(
        applied=event_count - duplicate_count,
        duplicate=duplicate_count,
        deleted=deleted_count,
        invalid=input_statistics.invalid_count + out_of_range_count,
    )
    summary = {
        "droppedRows": row_counts.invalid,
        "duplicates": event_count - size.ratings,
        "rows": row_counts.to_dict(),
    }
    if deletions:
        summary["deletedRows"] = deleted_count
    return TrainingData(event_log, id_types, mapping.weight, summary)


def _create_batch_log(
    source_names: Sequence[str], fingerprint: str, settings: Settings
) -> BatchLog:
    """Return a training batch for each source. All have the `fingerprint` of the whole input."""
    batches = []
    index_by_digest: dict[str, int] = {}
    for index, name in enumerate(source_names or [None]):
        digest = digest_source_name(name or generate_token())
        batch = Batch(
            name=name or "training data",
            source_digest=digest,
            fingerprint=fingerprint,
            counts=settings.counts,
            predecessors=(index_by_digest[digest],) if digest in index_by_digest else (),
            is_training=True,
        )
        batches.append(batch)
        index_by_digest[digest] = index
    return BatchLog(batches=tuple(batches))


def fit_model(
    training_data: TrainingData,
    algorithm: Algorithm,
    settings: Settings,
    context: TrainingContext | None = None,
) -> Model:
    """Fit the factors and then the blend. A `context` lets several fits share their blocks."""
    if algorithm.predicts_ratings and training_data.event_log.statistics.rated_count == 0:
        raise InputError(
            f"There are no ratings in column '{settings.ratingCol}'. Set ratingCol, or use "
            "GALS, which needs only interactions."
        )
    context = context or TrainingContext(training_data, algorithm.name, settings)
    _warn_of_weak_settings(context, algorithm)
    # Later batches must be weighted, or not, as this one was.
    stored_settings = settings.with_values(weightCol=training_data.weight_column)
    model = replace(algorithm.fit(context, settings), settings=stored_settings)
    if settings.uses_blend and model.parameters.implicit_factors:
        return fit_blend(model)
    return model


def refit_model(model: Model, settings: Settings, event_log: EventLog) -> Model:
    """Fit the algorithm of `model` on `event_log`, keeping its catalogue."""
    algorithm = ALGORITHMS[model.algorithm]
    plan = algorithm.plan_execution(event_log.plan.backend, event_log.statistics.size, settings)
    if plan.is_more_distributed_than(event_log.plan):
        event_log = event_log.repartition(plan)
    new_model = fit_model(TrainingData.from_model(model, event_log), algorithm, settings)
    return transfer_catalogue(new_model, model.catalogue, model.parameters.catalogue_metadata)


def _warn_of_weak_settings(context: TrainingContext, algorithm: Algorithm) -> None:
    """Warn of rank, maxIter and regParam values that suit MLlib's method and not this one."""
    if not (context.validation_set and algorithm.min_iterations):
        return
    settings = context.settings

    def get_final_rank(candidate: Settings) -> int:
        return list(algorithm.get_ranks(candidate, context.statistics.size.ratings).values())[-1]

    weak_settings = []
    if settings.rank:
        default_rank = get_final_rank(settings.with_values(rank=None))
        if 2 * get_final_rank(settings) < default_rank:
            weak_settings.append(f"rank={settings.rank}")
    if settings.maxIter and settings.maxIter < algorithm.min_iterations:
        weak_settings.append(f"maxIter={settings.maxIter}")
    if settings.regParam is not None and getattr(settings, "rowPenalty", 0) is None:
        weak_settings.append(f"regParam={settings.regParam:g} with no rowPenalty")
    if weak_settings:
        context.training_log.add_warning(
            f"With {' and '.join(weak_settings)}, the model is usually less accurate than with the "
            "values that are chosen from the data when a setting is left unset."
        )
