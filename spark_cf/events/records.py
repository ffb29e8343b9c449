"""Operations on one partition of the event log's records. `aggregation` lists their columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spark_cf.engine.checksums import hash_entries
from spark_cf.engine.columns import search_keys
from spark_cf.engine.coo_matrix import COLUMN_DEFAULTS, CooMatrix
from spark_cf.events.aggregation import (
    IS_INACTIVE,
    find_multi_event_entries,
    get_column,
    with_columns,
)
from spark_cf.kernels.hashing import splitmix64

CLAIM_SET = "claim_set"
EVENT_ID = "event_id"
# Two records of one pair are equal if they agree in these.
CONTENT_COLUMNS = ("rating", "time", "weight", "kind", EVENT_ID)
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def get_integer_column(records: CooMatrix, name: str) -> np.ndarray:
    if name in records.values:
        return records.values[name]
    return np.broadcast_to(np.int32(COLUMN_DEFAULTS[name]), len(records))


def get_batch_indices(records: CooMatrix) -> np.ndarray:
    return get_integer_column(records, "batch")


def compute_cohorts(records: CooMatrix) -> np.ndarray:
    """Return each record's cohort, as `BatchLog` defines it."""
    if CLAIM_SET not in records.values:
        return get_batch_indices(records)
    claim_set_keys = records.values[CLAIM_SET]
    return np.where(claim_set_keys > 0, -claim_set_keys, get_batch_indices(records))


def is_active(records: CooMatrix) -> np.ndarray:
    return get_integer_column(records, IS_INACTIVE) == 0


def has_timestamp(records: CooMatrix) -> np.ndarray:
    return ~np.isnan(get_column(records, "time"))


def number_copies(chunks: list[CooMatrix]) -> CooMatrix:
    """Merge and sort new rows, numbering the equal ones of each batch in the column `copy`."""
    events = CooMatrix.concat(chunks).sort_by_cell()
    indices = find_multi_event_entries(events.is_first_in_cell())
    occurrences = number_occurrences(
        hash_entries(events.take(indices), (*CONTENT_COLUMNS, "batch"))
    )
    if not occurrences.any():
        return events
    copy_numbers = np.zeros(len(events), np.int32)
    copy_numbers[indices] = occurrences
    return with_columns(events, copy=copy_numbers)


def number_occurrences(hashes: np.ndarray) -> np.ndarray:
    """Return, for each hash, the number of equal ones before it."""
    occurrences = np.zeros(len(hashes), np.int32)
    # Usually all differ, which an unstable sort shows much faster.
    if np.diff(np.sort(hashes)).all():
        return occurrences
    order = np.argsort(hashes, kind="stable")
    occurrences[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return occurrences


def combine_keys(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return keys + numbers.astype(np.uint64) * _KEY_MULTIPLIER


def hash_as_multiset(records: CooMatrix, columns: tuple[str, ...] = CONTENT_COLUMNS) -> np.ndarray:
    """Return hashes by which the n-th of equal records matches only the n-th of another set."""
    hashes = hash_entries(records, columns)
    return combine_keys(hashes, number_occurrences(hashes))


def insert_records(records: CooMatrix, new_records: CooMatrix) -> CooMatrix:
    """Merge sorted `new_records` into sorted `records`, after the existing ones of each pair."""
    if len(new_records) == 0:
        return records
    records, new_records = CooMatrix.align([records, new_records])
    cells = records.compute_cell_indices()
    indices = np.searchsorted(cells, new_records.compute_cell_indices(), "right")
    return CooMatrix(
        records.row_labels,
        records.column_labels,
        np.insert(records.row_indices, indices, new_records.row_indices),
        np.insert(records.column_indices, indices, new_records.column_indices),
        {
            name: np.insert(records.values[name], indices, values)
            for name, values in new_records.values.items()
        },
    )


def select_pairs(records: CooMatrix, pairs: CooMatrix) -> CooMatrix:
    """Return the `records` whose pair is in the sorted `pairs`."""
    _, has_user = search_keys(pairs.row_labels["key"], records.row_labels["key"])
    user_records = records.take(records.find_row_entries(has_user))
    return user_records.filter(user_records.isin(pairs)).drop_empty_labels()


def find_shared_pairs(records: CooMatrix, first_batch: int) -> np.ndarray:
    """Return the indices of records whose pair has several, one from `first_batch` or later."""
    indices = find_multi_event_entries(records.is_first_in_cell())
    is_new = get_batch_indices(records)[indices] >= first_batch
    pair_keys = records.compute_cell_keys(indices)
    return indices if is_new.all() else indices[np.isin(pair_keys, pair_keys[is_new])]


@dataclass(frozen=True)
class GroupPattern:
    """What groups of equal records have in common: their members' cohorts, and a label."""

    cohorts: tuple[int, ...]
    label: int
    member_keys: tuple[int, ...]  # the key of each member, in a `Selection`


Selection = tuple[np.ndarray, np.ndarray]  # indices of records, and a 64-bit key for each


def group_equal_records(
    records: CooMatrix,
    indices: np.ndarray,
    labels: np.ndarray,
    columns: tuple[str, ...] = CONTENT_COLUMNS,
) -> tuple[Selection, set[GroupPattern]]:
    """Group the records at `indices` that are equal, and return the groups' distinct patterns.

    Millions of groups share a few patterns, so the driver can decide each pattern's outcome in
    plain Python. Equal records must have the same small integer in `labels`.
    """
    if len(indices) == 0:
        return (indices, np.empty(0, np.uint64)), set()
    members = records.take(indices)
    hashes = hash_entries(members, columns)
    cohorts = compute_cohorts(members)
    order = np.lexsort((cohorts, hashes))
    cohorts = cohorts[order]
    labels = labels[order]
    starts = np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0])
    sizes = np.diff(starts, append=len(order))
    cohort_hashes = splitmix64(cohorts.astype(np.int64).view(np.uint64) + _KEY_MULTIPLIER)
    signatures = splitmix64(combine_keys(np.add.reduceat(cohort_hashes, starts), labels[starts]))
    positions = np.arange(len(order)) - np.repeat(starts, sizes)
    keys = combine_keys(np.repeat(signatures, sizes), positions)

    patterns = set()
    for group in np.unique(signatures, return_index=True)[1]:
        member_slice = slice(starts[group], starts[group] + sizes[group])
        patterns.add(
            GroupPattern(
                tuple(cohorts[member_slice].tolist()),
                int(labels[starts[group]]),
                tuple(keys[member_slice].tolist()),
            )
        )
    return (indices[order], keys), patterns
