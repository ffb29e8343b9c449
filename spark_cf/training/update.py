"""Incremental updates of a model: new batches, deletions and readmissions."""

from __future__ import annotations

import time
from dataclasses import astuple, dataclass, replace
from operator import add

import numpy as np

from spark_cf.algorithms.context import logger
from spark_cf.algorithms.incremental import IncrementalUpdate
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.cold_start.regression import plan_catalogue_partitioner, transfer_catalogue
from spark_cf.engine.checksums import combine_checksums
from spark_cf.engine.columns import Columns, concat_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import widen_id_type
from spark_cf.engine.keyed_table import EntityTables, KeyedTable, RangePartitioner
from spark_cf.engine.partitioned import Broadcast, Partitioned
from spark_cf.engine.placement import DatasetSize
from spark_cf.errors import InputError
from spark_cf.events.batch_log import Batch, digest_source_name, generate_token
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.deletions import Deletions, digest_ids
from spark_cf.events.event_log import ChangeSet, EventLog, repartition_by_user
from spark_cf.events.ingestion import InputStatistics, ingest_rows, read_distinct_ids
from spark_cf.events.reconciliation import ReconcileOptions, Resolution
from spark_cf.events.records import number_copies
from spark_cf.events.row_source import RowSource
from spark_cf.model.state import Model
from spark_cf.model.update_counts import CHANGE_COUNT_KEYS
from spark_cf.training.blend_training import update_blend
from spark_cf.validation.batch_checks import validate_batch, validate_updated_model


@dataclass(frozen=True)
class BatchOptions:
    """What is known of a batch besides its rows.

    Attributes:
        name: The name of its source. A batch with the name of an earlier one rewrites that source.
        previous_names: Other names that the source had.
        previous_digests: The same, as results of `digest_source_name`.
        is_snapshot: Whether the source has deleted every earlier row that the batch lacks.
        resolution: How to read the batch if it is ambiguous.
        is_accepted: Whether to skip the quality gate, and to apply rows that were dropped.
        is_distinct: Whether its untimed counts are new events unless the name is an earlier one's.
        was_processed: Whether the source was read before, perhaps as a part of another.
    """

    name: str | None = None
    previous_names: tuple[str, ...] = ()
    previous_digests: tuple[str, ...] = ()
    is_snapshot: bool = False
    resolution: Resolution = "hold"
    is_accepted: bool = False
    is_distinct: bool = False
    was_processed: bool = False


def apply_batch(model: Model, rows: RowSource, options: BatchOptions) -> Model:
    """Return `model` updated with `rows`, which are the whole content of a source.

    Raises:
        HeldError: The quality gate holds the batch, or it is ambiguous.
    """
    mapping = ColumnMapping.from_settings(rows, model.settings)
    mapping.warn_of_unused_columns(rows, model.settings)
    chunks, statistics = _ingest_rows(model, rows, mapping)
    counts = {"droppedRows": statistics.invalid_count}
    if statistics.row_count == 0 and not options.is_snapshot:
        return _with_no_changes(model, **counts)
    batch = _create_batch(model, statistics, options)
    dropped_fingerprints = model.get_event_log().batch_log.all_dropped_fingerprints
    if batch.fingerprint in dropped_fingerprints and not (
        options.is_accepted or batch.predecessors
    ):
        logger.warning("Skipped %s: it has the rows of a batch that was dropped.", batch.name)
        return _with_no_changes(model, repeatedEvents=statistics.row_count, **counts)

    grown_size = DatasetSize(*map(add, astuple(model.size), astuple(statistics.size)))
    resized_model = _repartition_for_size(model, grown_size)
    event_log = resized_model.get_event_log()
    if statistics.row_count:
        events = repartition_by_user(resized_model.plan.users, chunks, number_copies).persist()
    else:
        events = event_log.records.map(_select_nothing).persist()
    if deletions := event_log.deletions:
        if rows.may_have_local_times(mapping.time):
            deletions = deletions.with_time_zone_margin()
        events = events.map(_drop_deleted, Broadcast(deletions)).persist()
        counts["deletedRows"] = statistics.row_count - _count_entries(events)

    batch_index = len(event_log.batch_log.batches)
    resolution = (
        "new" if options.is_accepted and options.resolution == "hold" else options.resolution
    )
    reconcile_options = ReconcileOptions(
        is_additive=model.settings.has_additive_weights,
        resolutions={batch_index: resolution},
        is_distinct=options.is_distinct,
        was_processed=options.was_processed,
        restores_dropped=options.is_accepted,
    )
    change_set, new_events = event_log.append_batch(events, batch, reconcile_options)
    counts |= change_set.counts
    if change_set.event_log is event_log:
        return _with_no_changes(model, **counts)
    if counts["newEvents"] and not options.is_accepted:
        validate_batch(resized_model, new_events)
    updated = apply_changes(resized_model, replace(change_set, counts=counts))
    if updated.tables is not resized_model.tables and not options.is_accepted:
        validate_updated_model(resized_model, updated, change_set.changes)
    return updated


def delete_users(model: Model, rows: RowSource) -> Model:
    users = _read_user_ids(model, rows)
    matched_count = len(model.tables.users.select().collect_rows(users["key"])["key"])
    unmatched_count = len(users["key"]) - matched_count
    return _delete_by_digest(model, digest_ids(users["id"]), None, unmatchedUsers=unmatched_count)


def delete_ratings(model: Model, rows: RowSource) -> Model:
    mapping = ColumnMapping(model.settings.userCol, model.settings.itemCol)
    chunks, statistics = _ingest_rows(model, rows, mapping)
    if statistics.row_count == 0:
        return _with_no_changes(model)

    def digest_pairs(pairs: CooMatrix) -> np.ndarray:
        pairs = pairs.filter(pairs.is_first_in_cell())
        user_digests = digest_ids(pairs.row_labels["id"])[pairs.row_indices]
        item_digests = digest_ids(pairs.column_labels["id"])[pairs.column_indices]
        return np.stack([user_digests, item_digests])

    partitions = repartition_by_user(model.plan.users, chunks).map(digest_pairs)
    user_digests, item_digests = np.hstack(partitions.collect())
    updated = _delete_by_digest(model, user_digests, item_digests)
    unmatched_count = len(user_digests) - updated.last_update.deleted_count
    return updated.merge_last_update({"unmatchedRatings": unmatched_count})


def readmit_users(model: Model, rows: RowSource) -> Model:
    """Accept these users' rows again from now on. Deleted events are not restored."""
    user_digests = digest_ids(_read_user_ids(model, rows)["id"])
    event_log = model.get_event_log()
    deletions, readmitted_count = event_log.deletions.readmit_users(user_digests, time.time())
    if readmitted_count:
        model = with_event_log(model, replace(event_log, deletions=deletions))
    unmatched_count = len(user_digests) - readmitted_count
    return _with_no_changes(model, readmittedUsers=readmitted_count, unmatchedUsers=unmatched_count)


def remove_deleted_events(model: Model, deletions: Deletions) -> Model:
    """Return `model` with the tombstones of `deletions`, and without the events they match."""
    if not deletions:
        return model
    # The log does not record whether its times had zones.
    change_set = model.get_event_log().apply_deletions(deletions, has_local_times=True)
    removed_count = change_set.counts["removedEvents"]
    if not removed_count:
        return with_event_log(model, change_set.event_log)
    logger.warning("Left out %s rows that the store had deleted.", f"{removed_count:,}")
    deleted_row_count = model.deleted_row_count + removed_count
    return apply_changes(model, change_set).with_summary(deletedRows=deleted_row_count)


def sync_to_log(model: Model, event_log: EventLog, is_rollback: bool = False) -> Model:
    """Update `model` to `event_log`. If `is_rollback`, only new users and items are solved."""
    model = _repartition_for_size(model, event_log.statistics.size)
    return apply_changes(model, event_log.diff_from(model.get_event_log()), is_rollback)


def apply_changes(model: Model, change_set: ChangeSet, is_rollback: bool = False) -> Model:
    """Update the factors, the blend and the catalogue of `model` for `change_set`."""
    if _count_entries(change_set.changes) == 0:
        return _with_no_changes(with_event_log(model, change_set.event_log), **change_set.counts)
    if change_set.event_log.statistics.size.ratings == 0:
        raise InputError("That would delete every rating of the model.")
    updated = ALGORITHMS[model.algorithm].update(IncrementalUpdate(model, change_set, is_rollback))
    if model.parameters.blend and not is_rollback:
        updated = update_blend(updated, change_set)
    if updated.catalogue is None:  # the update was a full refit
        updated = transfer_catalogue(updated, model.catalogue, model.parameters.catalogue_metadata)
    id_types = (
        widen_id_type(updated.tables.users.partitions, model.id_types[0]),
        widen_id_type(updated.tables.items.partitions, model.id_types[1]),
    )
    return replace(updated, id_types=id_types).merge_last_update(change_set.counts)


def with_event_log(model: Model, event_log: EventLog) -> Model:
    return replace(model, get_event_log=lambda: event_log)


def _ingest_rows(
    model: Model, rows: RowSource, mapping: ColumnMapping
) -> tuple[Partitioned, InputStatistics]:
    return ingest_rows(rows, mapping, model.id_types, model.settings.handleInvalid == "skip")


def _count_entries(partitions: Partitioned[CooMatrix]) -> int:
    return sum(partitions.map(len).collect())


def _create_batch(model: Model, statistics: InputStatistics, options: BatchOptions) -> Batch:
    batch_log = model.get_event_log().batch_log
    fingerprint = combine_checksums([statistics.checksum])
    source_digest = digest_source_name(options.name or generate_token())
    digests = {
        source_digest,
        *options.previous_digests,
        *map(digest_source_name, options.previous_names),
    }
    predecessors = {index for index in map(batch_log.find_source, digests) if index is not None}
    if options.name is None:
        # A nameless batch is known only by its rows, so the same rows again are a retry. An untimed
        # value that returns after another batch may be meant as a change, though.
        has_untimed_values = statistics.untimed_count and not model.settings.has_additive_weights
        first_candidate = len(batch_log.batches) - 1 if has_untimed_values else 0
        predecessors = {
            index
            for index, batch in enumerate(batch_log.batches)
            if index >= first_candidate and batch.fingerprint == fingerprint
        }
    return Batch(
        name=options.name or f"batch {len(batch_log.batches)}",
        source_digest=source_digest,
        fingerprint=fingerprint,
        arrival_time=max(time.time(), *(batch.arrival_time for batch in batch_log.batches)),
        counts=model.settings.counts,
        predecessors=tuple(sorted(predecessors)),
        is_snapshot=options.is_snapshot,
    )


def _select_nothing(records: CooMatrix) -> CooMatrix:
    return records.take(np.empty(0, np.intp)).drop_empty_labels()


def _drop_deleted(events: CooMatrix, deletions: Deletions) -> CooMatrix:
    return events.filter(~deletions.match_deleted(events)).drop_empty_labels()


def _read_user_ids(model: Model, rows: RowSource) -> Columns:
    if rows.has_column(model.settings.itemCol):
        # A lone column of items must not be taken for the users.
        rows.resolve_column(model.settings.userCol)
    users = read_distinct_ids(rows, model.settings.userCol, model.id_types[0], model.plan.users)
    return concat_rows(users.collect())


def _delete_by_digest(
    model: Model, user_digests: np.ndarray, item_digests: np.ndarray | None, **counts: int
) -> Model:
    """Delete and record tombstones, also for unmatched ids, whose rows may still arrive."""
    if len(user_digests) == 0:
        return _with_no_changes(model, **counts)
    event_log = model.get_event_log()
    change_set = event_log.delete_matching(
        Deletions.from_digests(user_digests, item_digests, np.inf)
    )
    deletion_time = max(time.time(), event_log.statistics.max_time)
    tombstones = Deletions.from_digests(user_digests, item_digests, deletion_time)
    event_log = replace(change_set.event_log, deletions=event_log.deletions | tombstones)
    return apply_changes(
        model, ChangeSet(event_log, change_set.changes, change_set.counts | counts)
    )


def _repartition_for_size(model: Model, size: DatasetSize) -> Model:
    """Return `model` under a new plan if data of `size` outgrows its current one."""
    plan = ALGORITHMS[model.algorithm].plan_execution(model.plan.backend, size, model.settings)
    if not plan.is_more_distributed_than(model.plan):
        return model

    def repartition_table(table: KeyedTable, partitioner: RangePartitioner) -> KeyedTable:
        chunks = table.partitions.map(lambda rows: [rows])
        return partitioner.create_table(partitioner.repartition(chunks))

    tables = EntityTables(*map(repartition_table, model.tables, (plan.users, plan.items)))
    model = replace(model, plan=plan, tables=tables)
    if model.catalogue and (metadata := model.parameters.catalogue_metadata):
        partitioner = plan_catalogue_partitioner(
            plan, model.algorithm, model.settings, size, metadata
        )
        model = replace(model, catalogue=repartition_table(model.catalogue, partitioner))
    return with_event_log(model, model.get_event_log().repartition(plan))


def _with_no_changes(model: Model, **counts: int) -> Model:
    return model.with_last_update(dict.fromkeys(CHANGE_COUNT_KEYS, 0) | counts)
