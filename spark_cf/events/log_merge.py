"""Adding batches of one training's event log, the donor, to the log of another, the target.

An export usually contains the batches that were applied before it, and then it absorbs them: the
batch keeps a claim on the export's record, in case a later training reads an older export.
As in `reconciliation`, that is decided by whether most of a batch's rows agree with the target in
the time range that it covers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import HeldError
from spark_cf.events.batch_log import BatchLog, Claim, Claims, generate_token
from spark_cf.events.claims import ClaimEdit, remove_claim, split_label_key
from spark_cf.events.donor_labels import DonorMatcher, Label, count_labels, find_time_range
from spark_cf.events.event_ids import resolve_event_ids
from spark_cf.events.event_log import EventLog, merge_chunks
from spark_cf.events.overlap import CohortTimes
from spark_cf.events.overlap_rule import MIN_CONCLUSIVE_ROWS, has_majority
from spark_cf.events.records import (
    Selection,
)

_ALL_ROWS = 0  # the key of a count that no bit of `Label` has


@dataclass(frozen=True)
class MergeOptions:
    """How to merge.

    Attributes:
        is_additive: Whether weights add up.
        has_event_ids: Whether both logs have event ids.
        can_hold: Whether to raise HeldError for an ambiguous batch. Otherwise it is added.
        is_target_older: Whether the target read its sources before the donor's batches did, as
            in a rollback. Otherwise it read them afterwards.
    """

    is_additive: bool
    has_event_ids: bool
    can_hold: bool
    is_target_older: bool = False


def merge_logs(
    target: EventLog, donor: EventLog, batch_indices: set[int], options: MergeOptions
) -> EventLog:
    """Add the donor's batches at `batch_indices`, except for the events that `target` has.

    Both logs have the same partitions.
    """
    merger = _LogMerger(target, donor, batch_indices, options)
    return merger.merge_batches()


class _LogMerger:
    def __init__(
        self, target: EventLog, donor: EventLog, batch_indices: set[int], options: MergeOptions
    ) -> None:
        self._target = target
        self._donor = donor
        self._batch_indices = batch_indices
        self._options = options
        self._shared_sources = self._find_shared_sources()
        shared_batches = {
            old: new for old, new in self._shared_sources.items() if old in batch_indices
        }
        self._matcher = DonorMatcher(options.is_additive, options.has_event_ids, shared_batches)
        self._contained: set[tuple[int, bool, bool]] = set()

    def merge_batches(self) -> EventLog:
        selections = self._label_donor_records()
        key_counts = selections.map(count_labels).reduce(add)
        label_counts = Counter({split_label_key(key): count for key, count in key_counts.items()})
        self._contained = self._find_contained_batches(label_counts)
        batch_log, new_indices = self._append_batches(label_counts)
        if not new_indices:
            return self._target

        def convert_claims(claims: Claims, label: int, is_absorbed: bool = False) -> Claims:
            is_selected = self._is_absorbed if is_absorbed else self._is_kept
            return tuple(
                Claim(
                    new_indices[claim.batch],
                    tuple(new_indices[index] for index in claim.removed_by if index in new_indices),
                    claim.is_held and (is_absorbed or not self._has_been_read_again(claim)),
                    is_absorbed and not self._options.is_target_older,
                )
                for claim in claims
                if is_selected(claim, label)
            )

        def add_absorbed_claims(claims: Claims, key_index: int) -> Claims:
            cohort, label = split_label_key(equal_keys[key_index])
            donor_claims = self._donor.batch_log.get_claims(cohort)
            return (*claims, *convert_claims(donor_claims, label, is_absorbed=True))

        # The donor's records take keys of the target's claim sets, so the edits are in turn.
        edit = self._apply_removals(
            self._target.begin_edit().with_batch_log(batch_log), new_indices
        )
        equal_keys = sorted(key for key in key_counts if split_label_key(key)[1] & Label.HAS_MATCH)
        if equal_keys:
            select_matches = partial(self._matcher.select_matches, equal_keys)
            matches = edit.records.map(select_matches, self._donor.records, selections)
            edit = edit.transform_claims(matches, add_absorbed_claims)
        claim_sets = edit.batch_log.claim_sets
        donated = replace(edit, records=self._donor.records).transform_claims(
            selections, convert_claims, self._donor.batch_log
        )
        records = edit.records.map(lambda *chunks: merge_chunks([*chunks]), donated.records)
        batch_log = batch_log.replace(
            claim_sets=claim_sets | donated.batch_log.claim_sets, revision=generate_token()
        )
        edit = ClaimEdit(edit.plan, edit.plan.transfer_ratings(records), batch_log)
        return self._target.with_edit(resolve_event_ids(edit, len(batch_log.batches)))

    def _find_shared_sources(self) -> dict[int, int]:
        """Map each donor batch whose source the target has too to the target's batch of it."""
        donor_log = self._donor.batch_log
        source_ids = donor_log.compute_source_ids()
        target_indices = {
            batch.source_digest: index for index, batch in enumerate(self._target.batch_log.batches)
        }
        by_source = {
            source_ids[index]: target_indices[batch.source_digest]
            for index, batch in enumerate(donor_log.batches)
            if batch.source_digest in target_indices
        }
        return {
            index: by_source[source]
            for index, source in enumerate(source_ids)
            if source in by_source
        }

    def _has_been_read_again(self, claim: Claim) -> bool:
        """Return whether the target has a later reading of the source of an active `claim`."""
        is_dropped = self._donor.batch_log.batches[claim.batch].is_dropped
        return claim.batch in self._shared_sources and not (
            self._options.is_target_older or is_dropped
        )

    def _label_donor_records(self) -> Partitioned[Selection]:
        target_log = self._target.batch_log
        donor_log = self._donor.batch_log
        first_times: dict[int, float] = {}
        if self._shared_sources and not self._options.is_target_older:
            times = CohortTimes(self._target.records, target_log.list_cohorts())
            cohorts_by_batch = defaultdict(list)
            for cohort in target_log.list_cohorts():
                for claim in target_log.get_claims(cohort):
                    cohorts_by_batch[claim.batch].append(cohort)
            for cohort in donor_log.list_cohorts():
                for claim in donor_log.get_claims(cohort):
                    if claim.batch in self._shared_sources:
                        source_cohorts = cohorts_by_batch[self._shared_sources[claim.batch]]
                        first_times[cohort], _ = times.get_range(source_cohorts)
        last_batches = {
            cohort: max(donor_log.list_active_batches(donor_log.get_claims(cohort)), default=0)
            for cohort in donor_log.list_cohorts()
        }
        label_records = partial(
            self._matcher.label_records,
            self._target.records.map(find_time_range).reduce(np.minimum),
            first_times,
            last_batches,
            (donor_log.batch_order, target_log.batch_order),
        )
        return self._donor.records.map(label_records, self._target.records).persist()

    def _find_contained_batches(
        self, label_counts: Counter[tuple[int, int]]
    ) -> set[tuple[int, bool, bool]]:
        """Return each (batch, is_held, is_timed) whose rows the target has."""
        donor_log = self._donor.batch_log
        totals: dict[tuple[int, bool, bool], Counter[int]] = defaultdict(Counter)
        absorbed_groups = set()
        for (cohort, label), count in label_counts.items():
            for claim in donor_log.get_claims(cohort):
                if self._is_candidate(claim) and not label & (Label.IS_EARLIER | Label.IS_LATER):
                    group = claim.batch, claim.is_held, bool(label & Label.IS_TIMED)
                    totals[group].update({bit: count for bit in Label if label & bit})
                    totals[group][_ALL_ROWS] += count
                    if claim.is_absorbed:
                        absorbed_groups.add(group)
        # The input is the one that the batches were added to, so it cannot contain them.
        is_same_input = _list_training_inputs(donor_log) == _list_training_inputs(
            self._target.batch_log
        )
        is_ambiguous = self._options.is_additive and not self._options.has_event_ids
        contained = set()
        for group, counts in totals.items():
            batch_index, is_held, is_timed = group
            row_count = counts[_ALL_ROWS]
            equal_count = counts[Label.HAS_MATCH]
            is_contained = has_majority(equal_count, row_count)
            if is_ambiguous and not is_timed:
                is_conclusive = row_count >= MIN_CONCLUSIVE_ROWS or group in absorbed_groups
                is_contained = equal_count == row_count and is_conclusive
            if self._options.is_target_older and batch_index in self._shared_sources:
                continue
            if is_contained:
                contained.add(group)
            elif (
                self._options.can_hold
                and is_ambiguous
                and has_majority(counts[Label.HAS_PAIR], row_count)
                and not (is_same_input or (is_held and batch_index in self._shared_sources))
            ):
                raise HeldError(
                    f"The input has the users and items of {counts[Label.HAS_PAIR]:,} of the "
                    f"{row_count:,} rows of the batch {donor_log.batches[batch_index].name}, "
                    f"and {equal_count:,} are equal. If it includes the applied batches, give "
                    "--no-keep-batches, or in Python save with overwrite. To add them to it, give "
                    "--keep-batches."
                )
        return contained

    def _is_candidate(self, claim: Claim) -> bool:
        return claim.batch in self._batch_indices and self._donor.batch_log.is_active(claim)

    def _is_contained(self, claim: Claim, label: int) -> bool:
        return (claim.batch, claim.is_held, bool(label & Label.IS_TIMED)) in self._contained

    def _is_absorbed(self, claim: Claim, label: int) -> bool:
        """Return whether `claim` moves to the equal record of the target."""
        if not (self._is_candidate(claim) and label & Label.HAS_MATCH):
            return False
        return bool(
            label & Label.HAS_EVENT_ID
            or (claim.is_held and self._has_been_read_again(claim))
            or self._is_contained(claim, label)
        )

    def _is_kept(self, claim: Claim, label: int) -> bool:
        """Return whether `claim` joins the target with a record of its own."""
        donor_log = self._donor.batch_log
        if claim.batch not in self._batch_indices or self._is_absorbed(claim, label):
            return False
        if not donor_log.is_active(claim):
            # A dropped row is remembered while its source has it, so that it stays dropped.
            is_dropped = donor_log.batches[claim.batch].is_dropped
            return self._options.is_target_older or (is_dropped and claim.is_held)
        if self._options.is_target_older:
            return True
        if label & Label.IS_EQUAL and not label & Label.HAS_MATCH:
            # Kept, this obsolete untimed value would follow the target's and override it.
            return False
        is_contained = self._is_contained(claim, label)
        is_covered = is_contained and not label & Label.IS_LATER
        if claim.is_absorbed and (label & Label.IS_EARLIER or is_covered):
            # An earlier export had the row, so this one's window has moved on, or it was deleted.
            return False
        if claim.is_held and self._has_been_read_again(claim):
            return bool(label & Label.HAS_ROLLED_OFF)
        return not (is_contained and label & (Label.IS_CORRECTED | Label.HAS_EVENT_ID))

    def _append_batches(
        self, label_counts: Counter[tuple[int, int]]
    ) -> tuple[BatchLog, dict[int, int]]:
        """Return the target's log with the batches that are kept, and their old and new indices."""
        donor_log = self._donor.batch_log
        batch_log = self._target.batch_log
        kept_indices = self._batch_indices
        if not self._options.is_target_older:
            kept_indices = {
                claim.batch
                for cohort, label in label_counts
                for claim in donor_log.get_claims(cohort)
                if self._is_kept(claim, label) or self._is_absorbed(claim, label)
            }
        source_ids = donor_log.compute_source_ids()
        latest_by_source = {source_ids[old]: new for old, new in self._shared_sources.items()}
        new_indices = {}
        batches = []
        for new_index, old_index in enumerate(sorted(kept_indices), len(batch_log.batches)):
            predecessor = latest_by_source.get(source_ids[old_index])
            predecessors = () if predecessor is None else (predecessor,)
            batches.append(
                donor_log.batches[old_index].replace(predecessors=predecessors, is_training=False)
            )
            latest_by_source[source_ids[old_index]] = new_index
            new_indices[old_index] = new_index
        return batch_log.with_batches(batches), new_indices

    def _apply_removals(self, edit: ClaimEdit, new_indices: dict[int, int]) -> ClaimEdit:
        """Repeat in the target what the kept batches removed, rolled off or dropped."""
        donor_log = self._donor.batch_log
        source_ids = edit.batch_log.compute_source_ids()
        is_target_older = self._options.is_target_older

        def list_changes(claims: Claims) -> list[Claim]:
            if is_target_older:
                return [
                    claim
                    for claim in claims
                    if claim.batch not in new_indices and (claim.removed_by or not claim.is_held)
                ]
            return [
                claim
                for claim in claims
                if claim.batch in new_indices
                and claim.is_held
                and donor_log.batches[claim.batch].is_dropped
            ]

        def repeat_change(claim: Claim, change: Claim) -> Claim:
            shared_batch = self._shared_sources.get(change.batch)
            is_own = (
                shared_batch is not None and source_ids[shared_batch] == source_ids[claim.batch]
            )
            for index in filter(new_indices.__contains__, change.removed_by):
                # Another source removes a record through its event id, whoever supplied it.
                if is_own or change.is_held:
                    claim = remove_claim(claim, new_indices[index])
            return claim._replace(is_held=claim.is_held and change.is_held) if is_own else claim

        def edit_claims(claims: Claims, donor_cohort: int) -> Claims:
            for change in list_changes(donor_log.get_claims(donor_cohort)):
                if is_target_older:
                    claims = tuple(repeat_change(claim, change) for claim in claims)
                else:
                    source = source_ids[new_indices[change.batch]]
                    claims = tuple(claim for claim in claims if source_ids[claim.batch] != source)
            return claims

        cohorts = [
            cohort
            for cohort in donor_log.list_cohorts()
            if list_changes(donor_log.get_claims(cohort))
        ]
        if not cohorts:
            return edit
        select_records = partial(self._matcher.select_by_donor_cohort, cohorts)
        return edit.transform_claims(
            edit.records.map(select_records, self._donor.records), edit_claims
        )


def _list_training_inputs(batch_log: BatchLog) -> set[str]:
    return {batch.fingerprint for batch in batch_log.batches if batch.is_training}
