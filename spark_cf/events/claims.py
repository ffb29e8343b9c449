"""Changing the claims of records, and with them which records count.

A task gives each affected record a key, the driver decides the new claims of each key, and a
second task applies that table. So the rules are plain Python, and the data never leaves its
partition.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter, or_

import numpy as np

from spark_cf.engine.columns import search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Broadcast, Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.events.aggregation import IS_INACTIVE, with_columns
from spark_cf.events.batch_log import BatchLog, Claim, Claims, generate_token
from spark_cf.events.records import (
    CLAIM_SET,
    Selection,
    compute_cohorts,
    get_integer_column,
    has_timestamp,
    is_active,
)

_OUTCOME_DTYPE = np.dtype(
    [
        ("claim_set", "i4"),
        ("first_batch", "i4"),
        ("last_batch", "i4"),
        ("is_inactive", "?"),
        ("is_discarded", "?"),
    ]
)
_LABEL_BITS = 32

ClaimTransform = Callable[[Claims, int], Claims]


@dataclass(frozen=True)
class ClaimEdit:
    """Records after an edit of their claims.

    Attributes:
        records: All records.
        batch_log: The batch log, with the claim sets that `records` refer to.
        edited_pairs: The pairs of the edited records, in as many sets as there were edits.
        counts: How many records were "discarded", or kept and "reclaimed", and how many of
            those were "activated" and "deactivated".
    """

    plan: ExecutionPlan
    records: Partitioned[CooMatrix]
    batch_log: BatchLog
    edited_pairs: tuple[Partitioned[CooMatrix], ...] = ()
    counts: Mapping[str, int] | None = None

    def get_count(self, name: str) -> int:
        return (self.counts or {}).get(name, 0)

    def assign_claims(
        self, selections: Partitioned[Selection], claims_by_key: Mapping[int, Claims]
    ) -> ClaimEdit:
        """Give each selected record the claims of its key. A record with none is discarded.

        A record whose key is not in `claims_by_key` is unchanged.
        """
        if not claims_by_key:
            return self
        keys = sorted(claims_by_key)
        claim_sets, outcomes = _tabulate_outcomes(
            self.batch_log, map(claims_by_key.__getitem__, keys)
        )
        table = Broadcast((np.array(keys, np.uint64), outcomes))
        results = self.plan.transfer_ratings(self.records.map(_apply_outcomes, selections, table))
        counts = Counter(self.counts)
        used_keys: set[int] = set()
        for partition_counts, partition_keys in results.map(itemgetter(2, 3)).collect():
            counts.update(partition_counts)
            used_keys |= partition_keys
        batch_log = self.batch_log.replace(
            claim_sets={key: claims for key, claims in claim_sets.items() if key in used_keys},
            revision=generate_token(),
        )
        edited_pairs = (*self.edited_pairs, results.map(itemgetter(1)))
        return ClaimEdit(self.plan, results.map(itemgetter(0)), batch_log, edited_pairs, counts)

    def transform_claims(
        self,
        selections: Partitioned[Selection],
        transform: ClaimTransform,
        source_log: BatchLog | None = None,
    ) -> ClaimEdit:
        """Replace the claims of each selected record by `transform(claims, label)`.

        `selections` come from `select_by_label`. The records' current cohorts are those of
        `source_log`, by default this edit's batch log.
        """
        source_log = source_log or self.batch_log
        selections = selections.persist()
        keys = selections.map(lambda selection: set(np.unique(selection[1]).tolist())).reduce(or_)
        claims_by_key = {}
        for key in keys:
            cohort, label = split_label_key(key)
            claims_by_key[key] = transform(source_log.get_claims(cohort), label)
        return self.assign_claims(selections, claims_by_key)

    def transform_cohorts(self, cohorts: list[int], transform: ClaimTransform) -> ClaimEdit:
        """Apply `transform` to the claims of every record of `cohorts`, with the label 0."""
        return self.transform_claims(self.records.map(partial(_select_cohorts, cohorts)), transform)

    def with_batch_log(self, batch_log: BatchLog) -> ClaimEdit:
        return replace(self, batch_log=batch_log)


def select_by_label(records: CooMatrix, indices: np.ndarray, labels: np.ndarray) -> Selection:
    """Key the records at `indices` by their cohorts and their 32-bit `labels`."""
    cohorts = compute_cohorts(records)[indices].astype(np.uint32).astype(np.uint64)
    return indices, cohorts << np.uint64(_LABEL_BITS) | labels.astype(np.uint32)


def split_label_key(key: int) -> tuple[int, int]:
    """Return the cohort and the label that `select_by_label` made `key` from."""
    label, cohort = np.array([key], "<u8").view("<i4").tolist()
    return cohort, label


def remove_claim(claim: Claim, batch_index: int) -> Claim:
    """Return `claim` as removed by `batch_index`. Dropping that batch reverses it."""
    return claim._replace(removed_by=(*claim.removed_by, batch_index))


def _select_cohorts(cohorts: list[int], records: CooMatrix) -> Selection:
    indices = np.flatnonzero(np.isin(compute_cohorts(records), cohorts))
    return select_by_label(records, indices, np.zeros(len(indices), np.int32))


def _tabulate_outcomes(
    batch_log: BatchLog, all_claims: Iterable[Claims]
) -> tuple[dict[int, Claims], np.ndarray]:
    """Return the claim sets, with any new ones, and the column values for each of `all_claims`."""
    key_by_claims = {claims: key for key, claims in batch_log.claim_sets.items()}
    next_key = max(batch_log.claim_sets, default=0) + 1
    outcomes = []
    for claims in all_claims:
        if not claims:
            outcomes.append((0, 0, 0, False, True))
            continue
        has_default_claim = claims == (Claim(claims[0].batch),)
        if not has_default_claim and claims not in key_by_claims:
            key_by_claims[claims] = next_key
            next_key += 1
        active_batches = batch_log.list_active_batches(claims)
        # An absorbed record has the position that the training input gave it.
        ordering_claims = tuple(claim for claim in claims if not claim.is_absorbed)
        batches = batch_log.list_active_batches(ordering_claims) or [claims[0].batch]
        key = 0 if has_default_claim else key_by_claims[claims]
        outcomes.append((key, min(batches), max(batches), not active_batches, False))
    claim_sets = {key: claims for claims, key in key_by_claims.items()}
    return claim_sets, np.array(outcomes, _OUTCOME_DTYPE)


def _apply_outcomes(
    records: CooMatrix, selection: Selection, table: tuple[np.ndarray, np.ndarray]
) -> tuple[CooMatrix, CooMatrix, dict[str, int], set[int]]:
    """Return the edited records, their pairs, the counts, and the claim sets that are in use."""
    table_keys, table_outcomes = table
    table_indices, is_edited = search_keys(table_keys, selection[1])
    order = np.argsort(selection[0][is_edited], kind="stable")
    indices = selection[0][is_edited][order]
    outcomes = table_outcomes[table_indices[is_edited][order]]

    edited = records.take(indices)
    was_active = is_active(edited)
    is_discarded = outcomes["is_discarded"]
    counts = {
        "activated": int((~was_active & ~outcomes["is_inactive"] & ~is_discarded).sum()),
        "deactivated": int((was_active & outcomes["is_inactive"]).sum()),
        "discarded": int(is_discarded.sum()),
        "reclaimed": int((~is_discarded).sum()),
    }
    # A resent event keeps its position in time. Without a time, resending is what makes it recent.
    batches = np.where(has_timestamp(edited), outcomes["first_batch"], outcomes["last_batch"])
    columns = {}
    for name, new_values in (
        ("batch", batches),
        (CLAIM_SET, outcomes["claim_set"]),
        (IS_INACTIVE, outcomes["is_inactive"]),
    ):
        if name in records.values or new_values.any():
            columns[name] = get_integer_column(records, name).astype(new_values.dtype)
            columns[name][indices] = new_values
    records = with_columns(records, **columns)
    if is_discarded.any():
        is_kept = np.ones(len(records), bool)
        is_kept[indices[is_discarded]] = False
        records = records.filter(is_kept).drop_empty_labels()
    used_keys = np.flatnonzero(np.bincount(records.values.get(CLAIM_SET, np.zeros(1, np.int32))))
    return records, edited.drop_ids().drop_empty_labels(), counts, set(used_keys.tolist())
