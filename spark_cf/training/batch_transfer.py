"""Moving update batches between the event logs of two trainings, so that no event is lost."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from operator import or_

import numpy as np
import pyarrow as pa

from spark_cf.algorithms.context import TrainingData
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import IdTypes, convert_ids, get_storage_id_type
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import HeldError, InputError
from spark_cf.events.aggregation import IS_INACTIVE, get_column, with_columns
from spark_cf.events.batch_log import BatchLog, Claim, digest_source_name
from spark_cf.events.column_mapping import encode_event_type
from spark_cf.events.event_log import EventLog, gather_by_user, to_arrow_tables
from spark_cf.events.ingestion import table_to_events
from spark_cf.events.log_merge import MergeOptions, merge_logs
from spark_cf.events.reconciliation import AmbiguousBatchError, ReconcileOptions, Resolution
from spark_cf.events.records import (
    CLAIM_SET,
    compute_cohorts,
    get_batch_indices,
    get_integer_column,
)
from spark_cf.model.state import Model
from spark_cf.settings import Settings
from spark_cf.training.update import sync_to_log

logger = logging.getLogger("spark_cf")


def keep_update_batches(
    training_data: TrainingData,
    settings: Settings,
    previous_model: Model,
    keep_batches: bool | None = None,
    kept_source_names: Collection[str] = (),
) -> TrainingData:
    """Add to a training's input the update batches of `previous_model` that it lacks.

    Args:
        training_data: The new input.
        settings: The new training's settings.
        previous_model: Supplies the earlier log, and the settings under which it was read.
        keep_batches: False keeps no batch. True keeps them also where that is ambiguous.
        kept_source_names: Sources whose batches are kept even if they were training input.

    Raises:
        HeldError: It is ambiguous whether the input has the batches, or they cannot be converted.
    """
    event_log = training_data.event_log
    previous_batch_log = previous_model.get_event_log().batch_log
    if keep_batches is not False:
        settings = settings.with_values(weightCol=training_data.weight_column)
        options = _create_merge_options(settings, previous_model, can_hold=keep_batches is None)
        event_log = _transfer_batches(
            event_log, training_data.id_types, settings, previous_model, options, kept_source_names
        )
    batch_log = event_log.batch_log
    fingerprints = {batch.fingerprint for batch in batch_log.batches}
    dropped_fingerprints = previous_batch_log.all_dropped_fingerprints - fingerprints
    if dropped_fingerprints:
        batch_log = batch_log.replace(dropped_fingerprints=dropped_fingerprints)
        event_log = replace(event_log, batch_log=batch_log)
    return replace(training_data, event_log=event_log)


def inherit_batches(model: Model, previous_model: Model) -> Model:
    """Update `model`, from another training, with the update batches that it lacks.

    Raises:
        HeldError: As `keep_update_batches` does.
    """
    event_log = model.get_event_log()
    training_data = TrainingData.from_model(model, event_log)
    merged_log = keep_update_batches(training_data, model.settings, previous_model).event_log
    if merged_log is event_log:
        return model
    for name in list_kept_batches(merged_log):
        logger.info("Kept the batch %s, which the training input lacks.", name)
    return sync_to_log(model, merged_log)


def restore_event_log(base_model: Model, later_model: Model) -> EventLog:
    """Return the log of `base_model`, with the updates that a later training's log has had."""
    event_log = _replay_first_readings(base_model, later_model)
    later_log = later_model.get_event_log()
    dropped_ids = {batch.batch_id for batch in later_log.batch_log.batches if batch.is_dropped}
    newly_dropped = [
        index
        for index, batch in enumerate(event_log.batch_log.batches)
        if batch.batch_id in dropped_ids and not batch.is_dropped
    ]
    if newly_dropped:
        event_log = event_log.drop_batches(newly_dropped, is_forced=True).event_log
    settings = base_model.settings
    options = _create_merge_options(settings, later_model, can_hold=False, is_target_older=True)
    return _transfer_batches(event_log, base_model.id_types, settings, later_model, options)


def list_kept_batches(event_log: EventLog) -> list[str]:
    """Return the names of the update batches that have events which the training input lacks."""
    batches = event_log.batch_log.batches
    if all(batch.is_training for batch in batches):
        return []
    indices = event_log.events.map(_collect_batch_indices).reduce(or_)
    return [batches[index].name for index in sorted(indices) if not batches[index].is_training]


def _collect_batch_indices(events: CooMatrix) -> set[int]:
    return set(np.flatnonzero(np.bincount(get_batch_indices(events))).tolist())


def _create_merge_options(
    settings: Settings, donor_model: Model, can_hold: bool, is_target_older: bool = False
) -> MergeOptions:
    has_event_ids = bool(settings.eventIdCol and donor_model.settings.eventIdCol)
    return MergeOptions(settings.has_additive_weights, has_event_ids, can_hold, is_target_older)


def _copy_source_names(event_log: EventLog, later_batch_log: BatchLog) -> EventLog:
    """Give each source of `event_log` the name that it has since been renamed to."""
    later_batches = {batch.batch_id: batch for batch in later_batch_log.batches}
    batches = event_log.batch_log.batches
    later_by_digest = {
        batch.source_digest: later_batch
        for batch in batches
        if (later_batch := later_batches.get(batch.batch_id))
        and later_batch.source_digest != batch.source_digest
    }
    if not later_by_digest:
        return event_log
    renamed_batches = tuple(
        batch.replace(name=later_batch.name, source_digest=later_batch.source_digest)
        if (later_batch := later_by_digest.get(batch.source_digest))
        else batch
        for batch in batches
    )
    return replace(event_log, batch_log=event_log.batch_log.replace(batches=renamed_batches))


def _find_first_readings(batch_log: BatchLog, later_batch_log: BatchLog) -> list[int]:
    """Return each source's first new batch in the later log, if it lacked the earlier ones."""
    known_ids = {batch.batch_id for batch in batch_log.batches}
    later_ids = {batch.batch_id for batch in later_batch_log.batches}
    incomplete_sources = {
        batch.source_digest for batch in batch_log.batches if batch.batch_id not in later_ids
    }
    indices = []
    for index, batch in enumerate(later_batch_log.batches):
        if batch.batch_id not in known_ids and batch.source_digest in incomplete_sources:
            incomplete_sources.remove(batch.source_digest)
            if not batch.is_training:
                indices.append(index)
    return indices


def _list_content_cohorts(batch_log: BatchLog, batch_index: int) -> list[int]:
    """Return the cohorts of the rows that a batch read: its own, and those its source still had."""
    source_ids = batch_log.compute_source_ids()

    def was_read(claim: Claim) -> bool:
        if claim.batch >= batch_index or source_ids[claim.batch] != source_ids[batch_index]:
            return claim.batch == batch_index
        if claim.removed_by:
            return min(claim.removed_by) > batch_index
        # Nothing rolls off in a snapshot, so the row can only have rolled off after this batch.
        return claim.is_held or all(
            batch_log.batches[index].is_snapshot
            for index in range(claim.batch + 1, batch_index + 1)
            if source_ids[index] == source_ids[batch_index]
        )

    cohorts = batch_log.list_cohorts()
    return [cohort for cohort in cohorts if any(map(was_read, batch_log.get_claims(cohort)))]


def _replay_first_readings(base_model: Model, later_model: Model) -> EventLog:
    """Apply to the base log each update of a source whose earlier content the later log lacked.

    The later log could not compare such a batch with that content.
    """
    later_batch_log = later_model.get_event_log().batch_log
    event_log = _copy_source_names(base_model.get_event_log(), later_batch_log)
    settings = base_model.settings
    for index in _find_first_readings(event_log.batch_log, later_batch_log):
        batch = later_batch_log.batches[index]
        predecessor = event_log.batch_log.find_source(batch.source_digest)
        cohorts = _list_content_cohorts(later_batch_log, index)
        records = _read_cohorts(
            event_log, base_model.id_types, settings, later_model, cohorts, is_strict=False
        )
        batch = batch.replace(predecessors=(predecessor,), is_dropped=False)
        append_batch = partial(event_log.append_batch, records.map(_clear_claims), batch)
        try:
            change_set, _ = append_batch(ReconcileOptions(settings.has_additive_weights))
        except AmbiguousBatchError:
            # A rollback cannot hold a batch, and a rewritten source usually corrects its own rows.
            resolutions: dict[int, Resolution] = {len(event_log.batch_log.batches): "duplicate"}
            options = ReconcileOptions(settings.has_additive_weights, resolutions)
            change_set, _ = append_batch(options)
        if change_set.event_log is event_log:
            event_log = replace(event_log, batch_log=event_log.batch_log.with_batches([batch]))
        else:
            event_log = change_set.event_log
    return event_log


def _clear_claims(records: CooMatrix) -> CooMatrix:
    values = {
        name: column
        for name, column in records.values.items()
        if name not in (CLAIM_SET, IS_INACTIVE)
    }
    return replace(records, values=values)


def _transfer_batches(
    event_log: EventLog,
    id_types: IdTypes,
    settings: Settings,
    donor_model: Model,
    options: MergeOptions,
    kept_source_names: Collection[str] = (),
) -> EventLog:
    donor_log = donor_model.get_event_log()
    donor_batch_log = donor_log.batch_log
    known_ids = {batch.batch_id for batch in event_log.batch_log.batches}
    kept_digests = set(map(digest_source_name, kept_source_names))
    batch_indices = {
        index
        for index, batch in enumerate(donor_batch_log.batches)
        if batch.batch_id not in known_ids
        and (not batch.is_training or batch.source_digest in kept_digests)
    }
    if batch_indices:
        source_ids = donor_batch_log.compute_source_ids()
        read_sources = {source_ids[index] for index in batch_indices if options.is_target_older}
        cohorts = [
            cohort
            for cohort in donor_batch_log.list_cohorts()
            for claim in donor_batch_log.get_claims(cohort)
            if batch_indices.intersection([claim.batch, *claim.removed_by])
            or (not claim.is_held and source_ids[claim.batch] in read_sources)
        ]
        records = _read_cohorts(
            event_log, id_types, settings, donor_model, cohorts, is_strict=options.can_hold
        )
        donor_log = EventLog(event_log.plan, records, donor_batch_log)
        event_log = merge_logs(event_log, donor_log, batch_indices, options)
    deletions = donor_model.get_event_log().deletions
    return event_log.apply_deletions(deletions).event_log if deletions else event_log


def _read_cohorts(
    event_log: EventLog,
    id_types: IdTypes,
    settings: Settings,
    donor_model: Model,
    cohorts: list[int],
    is_strict: bool,
) -> Partitioned[CooMatrix]:
    """Return the donor's records of `cohorts`, with the ids, weights and partitions of a target."""
    records = donor_model.get_event_log().records.map(partial(_select_cohorts, cohorts))
    try:
        weight_ratios = _compute_weight_ratios(donor_model.settings, settings, is_strict)
        convert = partial(_convert_records, id_types, donor_model.id_types, weight_ratios)
        chunks = records.map(convert).persist()
    except InputError as error:
        raise HeldError(
            f"The batches that were applied since the last training cannot be kept: {error} "
            "Give --no-keep-batches to discard them."
        ) from None
    return gather_by_user(event_log.plan, chunks)


def _select_cohorts(cohorts: list[int], records: CooMatrix) -> CooMatrix:
    return records.filter(np.isin(compute_cohorts(records), cohorts)).drop_empty_labels()


def _compute_weight_ratios(old: Settings, new: Settings, is_strict: bool) -> dict[int, float]:
    """Return the factor that converts the stored weights of each event type to `new`'s."""
    old_weights = old.eventWeights or {}
    new_weights = new.eventWeights or {}
    if is_strict and new_weights and not old_weights:
        raise InputError("They were stored without event types, which eventWeights needs.")
    return {
        encode_event_type(name): (new_weights.get(name, weight) if new_weights else 1) / weight
        for name, weight in old_weights.items()
        if weight
    }


def _convert_records(
    id_types: IdTypes, old_id_types: IdTypes, weight_ratios: dict[int, float], records: CooMatrix
) -> list[CooMatrix]:
    for event_type, ratio in weight_ratios.items():
        if ratio != 1:
            factors = np.where(get_integer_column(records, "kind") == event_type, ratio, 1)
            weights = (get_column(records, "weight") * factors).astype(np.float32)
            records = with_columns(records, weight=weights)
    if list(map(get_storage_id_type, id_types)) == list(map(get_storage_id_type, old_id_types)):
        return [records]
    table = pa.concat_tables(to_arrow_tables(records))
    for entity, id_type in zip(("user", "item"), id_types, strict=True):
        ids = convert_ids(table[entity], entity, id_type)
        table = table.set_column(table.column_names.index(entity), entity, ids)
    return [table_to_events(table)]
