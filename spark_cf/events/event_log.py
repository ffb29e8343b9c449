"""A model's events, partitioned by user, and the interactions that they aggregate into."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import column_to_arrow
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import RangePartitioner
from spark_cf.engine.partitioned import Broadcast, LocalPartitioned, Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.errors import InputError
from spark_cf.events.aggregation import (
    aggregate_events,
    diff_interactions,
    select_active,
    with_columns,
)
from spark_cf.events.batch_log import Batch, BatchLog, generate_token
from spark_cf.events.claims import ClaimEdit
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_ids import resolve_event_ids
from spark_cf.events.reconciliation import ReconcileOptions, reconcile_batches
from spark_cf.events.records import get_batch_indices, insert_records, is_active, select_pairs
from spark_cf.events.statistics import InteractionStatistics

_ROWS_PER_TABLE = 2**20

MergeFunction = Callable[[list[CooMatrix]], CooMatrix]


@dataclass(frozen=True)
class ChangeSet:
    """A new event log, the interactions in which it differs from the old, and report counts."""

    event_log: EventLog
    changes: Partitioned[CooMatrix]
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class EventLog:
    """Immutable. `records` are sorted by user and item; `aggregation` lists their columns."""

    plan: ExecutionPlan
    records: Partitioned[CooMatrix]
    batch_log: BatchLog
    deletions: Deletions = field(default_factory=Deletions)

    @cached_property
    def events(self) -> Partitioned[CooMatrix]:
        """The records that count."""
        return self.records.map(select_active)

    @cached_property
    def interactions(self) -> Partitioned[CooMatrix]:
        batch_order = self.batch_log.batch_order
        return self.records.map(lambda records: aggregate_events(records, batch_order))

    @cached_property
    def statistics(self) -> InteractionStatistics:
        return InteractionStatistics.from_interactions(self.plan, self.interactions)

    def repartition(self, plan: ExecutionPlan) -> EventLog:
        return replace(self, plan=plan, records=gather_by_user(plan, wrap_as_chunks(self.records)))

    def begin_edit(self) -> ClaimEdit:
        return ClaimEdit(self.plan, self.records, self.batch_log)

    def with_edit(self, edit: ClaimEdit) -> EventLog:
        return replace(self, records=edit.records, batch_log=edit.batch_log)

    def append_batch(
        self, rows: Partitioned[CooMatrix], batch: Batch, options: ReconcileOptions
    ) -> tuple[ChangeSet, Partitioned[CooMatrix]]:
        """Reconcile `rows`, which `number_copies` has merged in this log's partitions.

        Returns the change, whose log is this one if the batch had no effect, and the new events.
        """
        batch_index = len(self.batch_log.batches)

        def insert_rows(records: CooMatrix, new_rows: CooMatrix) -> CooMatrix:
            batch_indices = np.full(len(new_rows), batch_index, np.int32)
            return insert_records(records, with_columns(new_rows, batch=batch_indices))

        def select_new_events(records: CooMatrix) -> CooMatrix:
            return records.filter(get_batch_indices(records) == batch_index).drop_empty_labels()

        records = self.plan.backend.colocate_with(self.records, rows).map(insert_rows, rows)
        edit = ClaimEdit(
            self.plan, self.plan.transfer_ratings(records), self.batch_log.with_batches([batch])
        )
        edit = reconcile_batches(edit, batch_index, options)

        row_count = sum(rows.map(len).collect())
        new_count = row_count - edit.get_count("discarded") + edit.get_count("activated")
        counts = {
            "newEvents": new_count,
            "repeatedEvents": row_count - new_count,
            "removedEvents": edit.get_count("deactivated"),
        }
        has_effect = new_count > 0 or edit.get_count("reclaimed") > 0
        event_log = self.with_edit(edit) if has_effect else self
        max_change_count = row_count + counts["removedEvents"]
        changes = self._diff_pairs(event_log, (rows, *edit.edited_pairs), max_change_count)
        # An untimed value that equals an earlier one, but not the latest, may be a resent row.
        if has_effect and not (new_count or counts["removedEvents"]):
            change_count = sum(changes.map(len).collect())
            evidence = (
                f"All its rows are stored already, yet it would change {change_count:,} pairs back."
            )
            if change_count and options.is_restatement(edit.batch_log, batch_index, evidence):
                event_log = self
        new_events = self.plan.collect_if_small(edit.records.map(select_new_events), row_count)
        return ChangeSet(event_log, changes, counts), new_events

    def delete_events(
        self, predicate: Callable[..., np.ndarray], *arguments: Partitioned | Broadcast
    ) -> ChangeSet:
        """Permanently delete the records that `predicate(records, *arguments)` selects."""

        def split_records(records: CooMatrix, *values: object) -> tuple:
            is_deleted = predicate(records, *values)
            deleted = records.filter(is_deleted)
            counts = np.array([len(deleted), is_active(deleted).sum()])
            if len(deleted):
                records = records.filter(~is_deleted).drop_empty_labels()
            return records, deleted.drop_ids().drop_empty_labels(), counts

        results = self.plan.transfer_ratings(self.records.map(split_records, *arguments))
        record_count, event_count = results.map(itemgetter(2)).reduce(np.add).tolist()
        event_log = self
        if record_count:
            batch_log = self.batch_log.replace(revision=generate_token())
            event_log = replace(self, records=results.map(itemgetter(0)), batch_log=batch_log)
        changes = self._diff_pairs(event_log, (results.map(itemgetter(1)),), event_count)
        return ChangeSet(event_log, changes, {"removedEvents": event_count})

    def delete_matching(self, deletions: Deletions) -> ChangeSet:
        """Delete the events that `deletions` match, without recording the tombstones."""
        return self.delete_events(
            lambda records, tombstones: tombstones.match_deleted(records), Broadcast(deletions)
        )

    def apply_deletions(self, new_deletions: Deletions, has_local_times: bool = False) -> ChangeSet:
        """Record `new_deletions`, and delete the events that any tombstone matches.

        If `has_local_times`, the events' times may be ahead of UTC by any zone's offset.
        """
        deletions = self.deletions | new_deletions
        change_set = self.delete_matching(
            deletions.with_time_zone_margin(self.deletions) if has_local_times else deletions
        )
        return replace(change_set, event_log=replace(change_set.event_log, deletions=deletions))

    def drop_batches(self, batch_indices: Iterable[int], is_forced: bool = False) -> ChangeSet:
        """Undo these batches: deactivate what they alone supplied, and restore what they removed.

        Raises:
            InputError: Compaction has discarded what one removed, and not `is_forced`.
        """
        dropped = set(batch_indices)
        for batch in map(self.batch_log.batches.__getitem__, dropped):
            if not (batch.is_reversible or is_forced):
                raise InputError(
                    f"The batch {batch.name} cannot be dropped: `prune --compact` has discarded "
                    "the events that it removed. Correct its source and run update."
                )
        batch_log = self.batch_log.mark_batches(dropped, is_dropped=True)
        affected_cohorts = [
            cohort
            for cohort in batch_log.list_cohorts()
            for claim in batch_log.get_claims(cohort)
            if dropped.intersection([claim.batch, *claim.removed_by])
        ]
        edit = self.begin_edit().with_batch_log(batch_log)
        edit = edit.transform_cohorts(affected_cohorts, lambda claims, _: claims)
        if edit.get_count("activated"):
            edit = resolve_event_ids(edit, first_batch=len(batch_log.batches))
        counts = {
            "removedEvents": edit.get_count("deactivated"),
            "restoredEvents": edit.get_count("activated"),
        }
        event_log = self.with_edit(edit)
        no_pairs = self.records.map(lambda records: records.take(np.empty(0, np.intp)))
        changes = self._diff_pairs(
            event_log, edit.edited_pairs or (no_pairs,), sum(counts.values())
        )
        return ChangeSet(event_log, changes, counts)

    def discard_undo_records(self) -> EventLog:
        """Delete the inactive records that no source holds. What removed them becomes final."""
        batch_log = self.batch_log
        cohorts = []
        removing_batches: set[int] = set()
        for key, claims in batch_log.claim_sets.items():
            if not any(claim.is_held or batch_log.is_active(claim) for claim in claims):
                cohorts.append(-key)
                removing_batches.update(index for claim in claims for index in claim.removed_by)
        batch_log = batch_log.mark_batches(removing_batches, is_reversible=False)
        edit = self.begin_edit().with_batch_log(batch_log)
        return self.with_edit(edit.transform_cohorts(cohorts, lambda *_: ()))

    def diff_from(self, previous: EventLog) -> ChangeSet:
        """Return this log as a change to `previous`, in the partitions of `previous`."""
        event_log = self if self.plan is previous.plan else self.repartition(previous.plan)
        changes = previous.interactions.map(diff_interactions, event_log.interactions)
        return ChangeSet(event_log, previous.plan.persist_ratings(changes))

    def _diff_pairs(
        self,
        new_log: EventLog,
        pair_sets: tuple[Partitioned[CooMatrix], ...],
        max_change_count: int,
    ) -> Partitioned[CooMatrix]:
        """Return how the interactions of `new_log` differ, given that only `pair_sets` can."""
        old_order = self.batch_log.batch_order
        new_order = new_log.batch_log.batch_order

        def diff_partition(old: CooMatrix, new: CooMatrix, *pair_chunks: CooMatrix) -> CooMatrix:
            pairs = merge_chunks([chunk.drop_ids() for chunk in pair_chunks])
            return diff_interactions(
                aggregate_events(select_pairs(old, pairs), old_order),
                aggregate_events(select_pairs(new, pairs), new_order),
            )

        backend = self.plan.backend
        if isinstance(self.records, LocalPartitioned):
            pair_sets = tuple(backend.transfer(pairs, to_driver=True) for pairs in pair_sets)
        changes = self.records.map(diff_partition, new_log.records, *pair_sets)
        return self.plan.collect_if_small(changes, max_change_count).persist()


def wrap_as_chunks(partitions: Partitioned[CooMatrix]) -> Partitioned[Iterable[CooMatrix]]:
    return partitions.map(lambda partition: [partition])


def merge_chunks(chunks: list[CooMatrix]) -> CooMatrix:
    return CooMatrix.concat(chunks).sort_by_cell()


def gather_by_user(
    plan: ExecutionPlan,
    chunks: Partitioned[Iterable[CooMatrix]],
    merge_function: MergeFunction = merge_chunks,
) -> Partitioned[CooMatrix]:
    """Partition `chunks` by user, and persist them where `plan` keeps ratings."""
    partitions = repartition_by_user(plan.users, plan.place_for_sort(chunks), merge_function)
    return plan.transfer_ratings(partitions)


def repartition_by_user(
    partitioner: RangePartitioner,
    chunks: Partitioned[Iterable[CooMatrix]],
    merge_function: MergeFunction = merge_chunks,
) -> Partitioned[CooMatrix]:
    """Shuffle each entry to its user's partition, and merge the chunks there."""
    range_bounds = partitioner.range_bounds

    def split_chunks(partition: Iterable[CooMatrix]) -> Iterator[tuple[int, CooMatrix]]:
        for chunk in partition:
            yield from chunk.split_by_key_range(range_bounds)

    return chunks.shuffle(split_chunks, merge_function, partitioner.partition_count)


def to_arrow_tables(events: CooMatrix) -> Iterator[pa.Table]:
    """Yield at least one table, with a row for each entry. The inverse of `table_to_events`."""
    entities = (
        ("user", events.row_labels, events.row_indices),
        ("item", events.column_labels, events.column_indices),
    )
    for start in range(0, max(1, len(events)), _ROWS_PER_TABLE):
        row_slice = slice(start, start + _ROWS_PER_TABLE)
        columns = {}
        for entity, labels, indices in entities:
            columns[entity] = labels["id"].take(indices[row_slice])
            if "missing" in labels:
                missing_weights = labels["missing"][indices[row_slice]]
                columns[f"{entity}_missing"] = column_to_arrow(missing_weights)
        # Sorted, so that every partition has the same schema.
        for name in sorted(events.values):
            values = events.values[name][row_slice]
            has_nulls = values.dtype.kind == "f" and bool(np.isnan(values).any())
            columns[name] = pa.array(values, from_pandas=has_nulls)
        yield pa.table(columns)
