"""The rules by which a batch joins the event log.

1. Update equals train. The log holds what a training would read from the sources as they now
   stand, and what has rolled off them. A rewritten source replaces its own records in the time
   range that it now covers: `_plan_rewrite`.
2. An event is identified by its event id, if it has one: `resolve_event_ids`. Otherwise two
   sources overlap only if most rows agree in the time range that both cover: `_find_overlaps`.
3. Every row is counted as new or as a duplicate.
4. If two readings give different logs and nothing decides, AmbiguousBatchError is raised.

A training input is several batches that join an empty log, by the same rules.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import add, itemgetter, or_
from typing import Literal

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.errors import HeldError
from spark_cf.events.aggregation import get_column
from spark_cf.events.batch_log import BatchLog, Claims
from spark_cf.events.claims import ClaimEdit
from spark_cf.events.event_ids import resolve_event_ids
from spark_cf.events.group_matcher import HAS_EVENT_ID, IS_COVERED, IS_TIMED, GroupMatcher, Overlaps
from spark_cf.events.overlap import CohortTimes, SourceDiff, count_equal_records
from spark_cf.events.overlap_rule import decide_overlap, has_majority
from spark_cf.events.records import (
    EVENT_ID,
    GroupPattern,
    Selection,
    compute_cohorts,
    find_shared_pairs,
    get_integer_column,
    group_equal_records,
)

Resolution = Literal["hold", "new", "duplicate"]


class AmbiguousBatchError(HeldError):
    """A batch's rows may be new events, or may restate stored ones."""

    @classmethod
    def from_evidence(cls, batch_name: str, evidence: str) -> AmbiguousBatchError:
        return cls(
            f"{evidence} If the rows of {batch_name} are new events, give its name to --accept "
            "(accept=True). If they repeat or correct the earlier rows, give it to --replace "
            "(replace=True)."
        )


@dataclass(frozen=True)
class ReconcileOptions:
    """How to read new batches.

    Attributes:
        is_additive: Whether weights add up, so that an untimed row is a count and not a value.
        resolutions: The reading of each batch index, where it is ambiguous. The default is to hold.
        is_distinct: Whether the batch's untimed counts are known to be new events.
        was_processed: Whether an earlier content of the source may be in the log under another.
        restores_dropped: Whether rows that were dropped from this source are applied again.
    """

    is_additive: bool
    resolutions: Mapping[int, Resolution] = field(default_factory=dict)
    is_distinct: bool = False
    was_processed: bool = False
    restores_dropped: bool = False

    def is_restatement(self, batch_log: BatchLog, batch_index: int, evidence: str) -> bool:
        """Return the user's reading of an ambiguous batch, or raise AmbiguousBatchError."""
        resolution = self.resolutions.get(batch_index, "hold")
        if resolution == "hold":
            raise AmbiguousBatchError.from_evidence(batch_log.batches[batch_index].name, evidence)
        return resolution == "duplicate"


@dataclass(frozen=True)
class _Rewrite:
    """Which of a source's old records its new content replaces. The others roll off."""

    held_cohorts: list[int] = field(default_factory=list)
    first_time: float = np.inf
    last_time: float = -np.inf
    covers_untimed: bool = False


def reconcile_batches(edit: ClaimEdit, first_batch: int, options: ReconcileOptions) -> ClaimEdit:
    """Merge duplicates, and remove what is replaced, for the batches from `first_batch` on.

    Their rows are already in `edit.records`. Each that is a duplicate is discarded, and its batch
    gets a claim on the equal record instead.

    Raises:
        AmbiguousBatchError: A batch has two readings, and `options` selects neither.
        InputError: A batch has different rows with the same event id.
    """
    rewrite = _Rewrite()
    if not edit.batch_log.batches[first_batch].is_training:
        edit, rewrite = _plan_rewrite(edit, first_batch, options)
    overlaps, cohorts = _find_overlaps(edit, first_batch, options)
    has_ids = any(edit.records.map(lambda records: EVENT_ID in records.values).collect())
    if rewrite.held_cohorts:
        cohorts |= {first_batch, *rewrite.held_cohorts}
    if cohorts or has_ids:
        groups = edit.records.map(
            partial(_group_records, first_batch, [*cohorts], rewrite)
        ).persist()
        matcher = GroupMatcher(
            edit.batch_log,
            first_batch,
            overlaps,
            options.restores_dropped,
            is_rewrite=bool(rewrite.held_cohorts),
        )
        claims_by_key: dict[int, Claims] = {}
        for pattern in groups.map(itemgetter(1)).reduce(or_):
            claims_by_key |= matcher.match_group(pattern)
        edit = edit.assign_claims(groups.map(itemgetter(0)), claims_by_key)
    return resolve_event_ids(edit, first_batch) if has_ids else edit


def _plan_rewrite(
    edit: ClaimEdit, batch_index: int, options: ReconcileOptions
) -> tuple[ClaimEdit, _Rewrite]:
    """Compare a batch with what its source had when it was last read."""
    batch_log = edit.batch_log
    batch = batch_log.batches[batch_index]
    if not batch.predecessors:
        return edit, _Rewrite()
    source_ids = batch_log.compute_source_ids()
    source_batches = {
        index for index in range(batch_index) if source_ids[index] == source_ids[batch_index]
    }
    held_cohorts = [
        cohort
        for cohort in batch_log.list_cohorts()
        if any(
            claim.is_held and claim.batch in source_batches
            for claim in batch_log.get_claims(cohort)
        )
    ]
    if batch.is_snapshot:
        return edit, _Rewrite(held_cohorts, -np.inf, np.inf, covers_untimed=True)

    compare = partial(SourceDiff.from_records, held_cohorts, batch_index, options.is_additive)
    diffs = edit.records.map(compare).persist()
    extremes = diffs.map(_find_extremes).reduce(np.minimum)
    new_first, first_retained = extremes[:2]
    new_last, old_last = -extremes[2:]

    def count_rows(diff: SourceDiff) -> Counter[str]:
        old = diff.old_times
        new = diff.new_times
        is_covered = (new_first <= old) & (old <= new_last)
        masks = {
            "changed": ~diff.is_unchanged,
            "old": ~np.isnan(old),
            "new": ~np.isnan(new),
            "covered": is_covered,
            "retained": diff.is_retained & is_covered,
            "old_leading": is_covered & (old < first_retained),
            "new_leading": new < min(first_retained, np.nextafter(old_last, np.inf)),
            "old_earlier": old < new_first,
            "new_later": new > old_last,
            "untimed": np.isnan(old),
            "untimed_retained": diff.is_retained & np.isnan(old),
        }
        return Counter({name: int(mask.sum()) for name, mask in masks.items()})

    counts = diffs.map(count_rows).reduce(add)
    if counts["changed"] and all(batch_log.batches[index].is_dropped for index in source_batches):
        # The source was dropped entirely and has been corrected since, so it starts again.
        batches = (*batch_log.batches[:batch_index], batch.replace(predecessors=()))
        return edit.with_batch_log(batch_log.replace(batches=batches)), _Rewrite()
    is_restatement = partial(options.is_restatement, batch_log, batch_index)

    first_time = new_first
    covered_count = counts["covered"]
    if counts["retained"] and counts["old_leading"] > counts["new_leading"]:
        # A few late events do not extend the covered range back over rows that have rolled off.
        first_time = first_retained
        covered_count -= counts["old_leading"]
    has_moved_on = has_majority(counts["new_later"], counts["new"]) or has_majority(
        counts["old_earlier"], counts["old"]
    )
    covers_timed = 2 * counts["retained"] >= covered_count or (
        not has_moved_on
        and is_restatement(
            f"It has only {counts['retained']:,} of the {covered_count:,} rows that it had before "
            "in the same time range."
        )
    )

    covers_untimed = has_majority(counts["untimed_retained"], counts["untimed"])
    if covers_untimed and options.is_additive and counts["untimed_retained"] < counts["untimed"]:
        covers_untimed = is_restatement(
            f"It still has {counts['untimed_retained']:,} of the {counts['untimed']:,} rows that "
            "it had before, and they have no timestamps."
        )
    if options.resolutions.get(batch_index) == "duplicate":
        covers_timed = True
        covers_untimed = True
    last_time = new_last if covers_timed else -np.inf
    return edit, _Rewrite(held_cohorts, first_time, last_time, covers_untimed)


def _find_extremes(diff: SourceDiff) -> np.ndarray:
    """Return the minima of the new and retained times, and the negated new and old maxima."""
    retained_times = diff.old_times[diff.is_retained]
    series = (diff.new_times, retained_times, -diff.new_times, -diff.old_times)
    return np.array([np.fmin.reduce(times, initial=np.inf) for times in series])


def _find_overlaps(
    edit: ClaimEdit, first_batch: int, options: ReconcileOptions
) -> tuple[Overlaps, set[int]]:
    """Return which sources each new batch overlaps, and the cohorts that may have duplicates."""
    batch_log = edit.batch_log
    equal_counts = edit.records.map(partial(count_equal_records, first_batch)).reduce(add)
    if not equal_counts:
        return set(), set()
    source_ids = batch_log.compute_source_ids()
    sources_by_cohort = {
        cohort: {
            source_ids[index]
            for index in batch_log.list_active_batches(batch_log.get_claims(cohort))
        }
        for cohort in batch_log.list_cohorts()
    }
    cohorts_by_source = defaultdict(list)
    for cohort, sources in sources_by_cohort.items():
        for source in sources:
            cohorts_by_source[source].append(cohort)
    agreements: Counter[tuple[int, int, bool]] = Counter()
    for (batch_index, cohort, is_timed), count in equal_counts.items():
        for source in sources_by_cohort[cohort]:
            agreements[batch_index, source, is_timed] += count

    measured_cohorts = {batch_index for batch_index, _, _ in agreements}
    for source in {source for _, source, _ in agreements}:
        measured_cohorts.update(cohorts_by_source[source])
    times = CohortTimes(edit.records, measured_cohorts)
    overlaps: Overlaps = set()
    cohorts: set[int] = set()
    for (batch_index, source, is_timed), equal_count in agreements.items():
        source_cohorts = [cohort for cohort in cohorts_by_source[source] if cohort < batch_index]
        if source == source_ids[batch_index]:
            # Untimed rows that have rolled off a source are not those that it has now.
            is_overlap = (
                is_timed
                or batch_log.batches[batch_index].is_training
                or options.resolutions.get(batch_index) == "duplicate"
            )
        elif not is_timed and any(
            {source, source_ids[batch_index]} <= sources for sources in sources_by_cohort.values()
        ):
            is_overlap = True  # as was decided when the source was last read
        else:
            if is_timed:
                source_count = times.count_between(source_cohorts, *times.get_range([batch_index]))
                batch_count = times.count_between([batch_index], *times.get_range(source_cohorts))
            else:
                source_count = times.count_untimed(source_cohorts)
                batch_count = times.count_untimed([batch_index])
            counts = min(equal_count, source_count, batch_count), source_count, batch_count
            is_overlap = _is_overlap(batch_log, batch_index, source, is_timed, counts, options)
        if is_overlap:
            overlaps.add((batch_index, source, is_timed))
            cohorts.update([batch_index, *source_cohorts])
    return overlaps, cohorts


def _is_overlap(
    batch_log: BatchLog,
    batch_index: int,
    source: int,
    is_timed: bool,
    counts: tuple[int, int, int],
    options: ReconcileOptions,
) -> bool:
    """Apply `decide_overlap` to `counts`, and the user's reading where that is ambiguous."""
    are_untimed_counts = options.is_additive and not is_timed
    if are_untimed_counts and options.is_distinct:
        return False
    decision = decide_overlap(*counts, are_untimed_counts)
    may_be_in_source = options.was_processed and not batch_log.batches[batch_index].predecessors
    if decision or (decision is False and not (are_untimed_counts and may_be_in_source)):
        return bool(decision)
    equal_count, _, batch_count = counts
    return options.is_restatement(
        batch_log,
        batch_index,
        f"{equal_count:,} of its {batch_count:,} rows with no timestamp equal rows of "
        f"{batch_log.batches[source].name}.",
    )


def _group_records(
    first_batch: int, cohorts: list[int], rewrite: _Rewrite, records: CooMatrix
) -> tuple[Selection, set[GroupPattern]]:
    """Group the records that may be duplicates, and those that a rewritten source had."""
    record_cohorts = compute_cohorts(records)
    has_id = get_integer_column(records, EVENT_ID) != 0
    is_selected = np.isin(record_cohorts, rewrite.held_cohorts)
    shared = find_shared_pairs(records, first_batch)
    is_selected[shared[np.isin(record_cohorts[shared], cohorts) | has_id[shared]]] = True
    indices = np.flatnonzero(is_selected)

    times = get_column(records, "time")[indices]
    is_timed = ~np.isnan(times)
    is_in_range = (rewrite.first_time <= times) & (times <= rewrite.last_time)
    is_covered = np.where(is_timed, is_in_range, rewrite.covers_untimed)
    labels = IS_TIMED * is_timed + IS_COVERED * is_covered + HAS_EVENT_ID * has_id[indices]
    return group_equal_records(records, indices, labels)
