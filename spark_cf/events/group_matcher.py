"""Applying the decisions of `reconciliation` to each group of equal records."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from spark_cf.events.batch_log import BatchLog, Claim, Claims
from spark_cf.events.claims import remove_claim
from spark_cf.events.records import GroupPattern

# The bits of a group's label.
IS_TIMED = 1
IS_COVERED = 2
HAS_EVENT_ID = 4

Overlaps = set[tuple[int, int, bool]]  # a new batch, a source id, and whether the rows are timed


class GroupMatcher:
    """Decides, for a group of equal records, which are the same event."""

    def __init__(
        self,
        batch_log: BatchLog,
        first_batch: int,
        overlaps: Overlaps,
        restores_dropped: bool,
        is_rewrite: bool,
    ) -> None:
        self._batch_log = batch_log
        self._first_batch = first_batch
        self._overlaps = overlaps
        self._restores_dropped = restores_dropped
        self._is_rewrite = is_rewrite
        self._source_ids = batch_log.compute_source_ids()

    def match_group(self, pattern: GroupPattern) -> dict[int, Claims]:
        """Return the new claims of the members of `pattern` that change, by key."""
        original = [self._batch_log.get_claims(cohort) for cohort in pattern.cohorts]
        members = list(original)
        new_rows = defaultdict(list)
        for position, cohort in enumerate(pattern.cohorts):
            if cohort >= self._first_batch:
                new_rows[cohort].append(position)
        if self._is_rewrite:
            self._match_own_records(members, pattern, new_rows[self._first_batch])
        for batch_index, positions in sorted(new_rows.items()):
            self._match_other_records(members, pattern, batch_index, positions)
        return {
            key: claims
            for key, claims, original_claims in zip(
                pattern.member_keys, members, original, strict=True
            )
            if claims != original_claims
        }

    def _is_held_by_source(self, claim: Claim, batch_index: int) -> bool:
        return claim.is_held and self._source_ids[claim.batch] == self._source_ids[batch_index]

    def _match_own_records(
        self, members: list[Claims], pattern: GroupPattern, unmatched: list[int]
    ) -> None:
        """Pair the rewritten source's old records with rows from `unmatched`; release the rest."""
        batch_index = self._first_batch
        is_own = partial(self._is_held_by_source, batch_index=batch_index)
        positions = [
            position
            for position, cohort in enumerate(pattern.cohorts)
            if cohort < batch_index and any(map(is_own, members[position]))
        ]
        # If some copies are gone, they are taken to be the ones that were dropped.
        positions.sort(
            key=lambda position: not self._batch_log.list_active_batches(members[position])
        )
        for position in positions:
            claims = members[position]
            # Untimed rows match only if the source has not moved on, or by their event ids.
            if unmatched and pattern.label:
                members[unmatched.pop(0)] = ()
                own_batches = (
                    self._batch_log.batches[claim.batch] for claim in claims if is_own(claim)
                )
                if self._restores_dropped and all(batch.is_dropped for batch in own_batches):
                    members[position] = (*claims, Claim(batch_index))
                continue
            members[position] = tuple(
                self._release_claim(claim, pattern) if is_own(claim) else claim for claim in claims
            )

    def _release_claim(self, claim: Claim, pattern: GroupPattern) -> Claim:
        claim = claim._replace(is_held=False)
        return remove_claim(claim, self._first_batch) if pattern.label & IS_COVERED else claim

    def _match_other_records(
        self, members: list[Claims], pattern: GroupPattern, batch_index: int, unmatched: list[int]
    ) -> None:
        """Pair rows from `unmatched` with active records of the sources that the batch overlaps."""
        is_timed = bool(pattern.label & IS_TIMED)
        has_id = bool(pattern.label & HAS_EVENT_ID)
        if has_id:  # one event, however many times the batch has it
            is_matched = len(unmatched) < pattern.cohorts.count(batch_index)
            while len(unmatched) > (0 if is_matched else 1):
                members[unmatched.pop()] = ()
        for position, cohort in enumerate(pattern.cohorts):
            if not unmatched or cohort >= batch_index:
                break
            claims = members[position]
            # Such a record has been paired with another of the batch's rows.
            if self._is_rewrite and any(
                self._is_held_by_source(claim, batch_index) for claim in claims
            ):
                continue
            sources = [
                self._source_ids[index] for index in self._batch_log.list_active_batches(claims)
            ]
            if any(
                has_id or (batch_index, source, is_timed) in self._overlaps for source in sources
            ):
                members[unmatched.pop(0)] = ()
                # The source takes back a record that had rolled off it.
                members[position] = (*self._reclaim(claims, batch_index), Claim(batch_index))

    def _reclaim(self, claims: Claims, batch_index: int) -> Claims:
        source = self._source_ids[batch_index]
        return tuple(
            claim._replace(is_held=True) if self._source_ids[claim.batch] == source else claim
            for claim in claims
        )
