"""Of several active records with one event id, only the one from the latest batch counts."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from spark_cf.engine.columns import search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Broadcast
from spark_cf.errors import InputError
from spark_cf.events.batch_log import Claims
from spark_cf.events.claims import ClaimEdit, remove_claim, select_by_label
from spark_cf.events.records import (
    EVENT_ID,
    Selection,
    compute_cohorts,
    get_integer_column,
    is_active,
)

# Sorted cohorts, and the latest active batch of each.
_LatestBatches = tuple[np.ndarray, np.ndarray]


def resolve_event_ids(edit: ClaimEdit, first_batch: int) -> ClaimEdit:
    """Remove each record that a later one replaces. The two may have different users or items.

    Raises:
        InputError: A batch from `first_batch` on has different rows with the same event id.
    """
    batch_log = edit.batch_log
    cohorts = sorted(batch_log.list_cohorts())
    batches = [
        max(batch_log.list_active_batches(batch_log.get_claims(cohort)), default=0)
        for cohort in cohorts
    ]
    latest_batches = np.array(cohorts), np.array(batches)
    partition_count = edit.records.partition_count
    split_ids = partial(_split_ids, latest_batches, partition_count)
    conflicts = np.hstack(
        edit.records.shuffle(split_ids, _find_conflicts, partition_count).collect()
    )
    event_ids, winning_batches, is_tied = conflicts[:, np.argsort(conflicts[0])]

    tied_batches = winning_batches[(is_tied == 1) & (winning_batches >= first_batch)]
    if len(tied_batches):
        raise InputError(
            f"In {batch_log.batches[tied_batches[0]].name}, {len(tied_batches):,} values of "
            "eventIdCol are each on several rows that differ. The column must identify one event: "
            "an order's line, for example, and not the order."
        )
    if len(event_ids) == 0:
        return edit

    def remove_claims(claims: Claims, winning_batch: int) -> Claims:
        return tuple(remove_claim(claim, winning_batch) for claim in claims)

    winners = Broadcast((event_ids, winning_batches))
    selections = edit.records.map(partial(_select_replaced, latest_batches), winners)
    return edit.transform_claims(selections, remove_claims)


def _index_ids(latest_batches: _LatestBatches, records: CooMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the active records with ids, and their ids over their batches."""
    event_ids = get_integer_column(records, EVENT_ID)
    indices = np.flatnonzero((event_ids != 0) & is_active(records))
    cohorts, batches = latest_batches
    record_batches = batches[cohorts.searchsorted(compute_cohorts(records)[indices])]
    return indices, np.stack([event_ids[indices], record_batches]).astype(np.int64)


def _split_ids(
    latest_batches: _LatestBatches, partition_count: int, records: CooMatrix
) -> Iterator[tuple[int, np.ndarray]]:
    _, entries = _index_ids(latest_batches, records)
    targets = entries[0] % partition_count
    order = np.argsort(targets, kind="stable")
    boundaries = targets[order].searchsorted(np.arange(1, partition_count))
    return enumerate(np.split(entries[:, order], boundaries, axis=1))


def _find_conflicts(chunks: list[np.ndarray]) -> np.ndarray:
    """For each id of several records: the id, its latest batch, and whether two have that batch."""
    entries = np.hstack(chunks)
    sorted_ids = np.sort(entries[0])
    entries = entries[:, np.isin(entries[0], sorted_ids[1:][np.diff(sorted_ids) == 0])]
    event_ids, batches = entries[:, np.lexsort(entries[::-1])]
    last_indices = np.flatnonzero(np.diff(event_ids, append=~event_ids[-1:]))
    is_tied = batches[last_indices] == batches[last_indices - 1]
    return np.stack([event_ids[last_indices], batches[last_indices], is_tied])


def _select_replaced(
    latest_batches: _LatestBatches, records: CooMatrix, winners: tuple[np.ndarray, np.ndarray]
) -> Selection:
    indices, (event_ids, batches) = _index_ids(latest_batches, records)
    winner_indices, has_conflict = search_keys(winners[0], event_ids)
    winning_batches = winners[1][winner_indices]
    is_replaced = has_conflict & (batches < winning_batches)
    return select_by_label(records, indices[is_replaced], winning_batches[is_replaced])
