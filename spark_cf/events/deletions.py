"""Tombstones of deleted users and pairs, keyed by digests of their ids."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import Columns, concat_rows, filter_rows, search_keys, take_rows
from spark_cf.engine.coo_matrix import CooMatrix

IS_TOMBSTONE = "barred"  # False once the user has been readmitted
_ALL_ITEMS = np.uint64(0)  # as an item's digest
_NO_DIGESTS = np.empty(0, np.uint64)
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_READMISSION_DELAY_SECONDS = 1e-3  # so that a readmission is later than its deletion
_DIGEST_BYTES = 8
# A local time with no zone is read as UTC, and so appears later by up to the largest UTC offset.
_MAX_UTC_OFFSET_SECONDS = 14 * 3600


def digest_id(id_text: str) -> bytes:
    """Return the digest of one id: the little-endian bytes of its value in `digest_ids`."""
    return _digest_bytes(id_text.encode(errors="surrogateescape"))


def _digest_bytes(encoded_id: bytes) -> bytes:
    return hashlib.blake2b(encoded_id, digest_size=_DIGEST_BYTES).digest()


def digest_ids(ids: pa.Array) -> np.ndarray:
    """Return the 64-bit BLAKE2b digest of each id as a string, so that 7 and "7" agree.

    Digests are unsalted: anyone can test a candidate id, and so can enumerate numeric ids.
    """
    encoded_ids = ids.cast(pa.string()).cast(pa.binary()).to_pylist()
    return np.frombuffer(b"".join(map(_digest_bytes, encoded_ids)), "<u8").copy()


def _compute_keys(user_digests: np.ndarray, item_digests: np.ndarray | np.uint64) -> np.ndarray:
    return user_digests + item_digests * _KEY_MULTIPLIER


def _create_records(
    user_digests: np.ndarray, item_digests: np.ndarray | np.uint64, deletion_time: float
) -> Columns:
    return {
        "key": _compute_keys(user_digests, item_digests),
        "user": user_digests.view(np.int64),
        "time": np.full(len(user_digests), deletion_time),
        IS_TOMBSTONE: np.full(len(user_digests), True),
    }


@dataclass(frozen=True)
class Deletions:
    """One record for each deleted user or pair, sorted by key."""

    records: Columns = field(default_factory=lambda: _create_records(_NO_DIGESTS, _ALL_ITEMS, 0.0))

    def __len__(self) -> int:
        return len(self.records["key"])

    @staticmethod
    def from_digests(
        user_digests: np.ndarray, item_digests: np.ndarray | None, deletion_time: float
    ) -> Deletions:
        """Return tombstones of pairs, or of whole users if `item_digests` is None."""
        items = _ALL_ITEMS if item_digests is None else item_digests
        return Deletions() | Deletions(_create_records(user_digests, items, deletion_time))

    def __or__(self, other: Deletions) -> Deletions:
        """Return the union. Of two records with the same key, the later one is kept."""
        records = concat_rows([self.records, other.records])
        records = take_rows(records, np.lexsort((records["time"], records["key"])))
        is_last_of_key = np.diff(records["key"], append=~records["key"][-1:]) != 0
        return Deletions(filter_rows(records, is_last_of_key))

    def select_tombstones(self) -> Deletions:
        """Return the records that no readmission has deactivated."""
        return Deletions(filter_rows(self.records, self.records[IS_TOMBSTONE]))

    def get_deleted_user_digests(self) -> set[bytes]:
        """Return the `digest_id` of each user who is deleted as a whole, and not readmitted."""
        keys = self.records["key"][self._match_user_tombstones()]
        return {key.to_bytes(_DIGEST_BYTES, "little") for key in keys.tolist()}

    def with_time_zone_margin(self, applied: Deletions | None = None) -> Deletions:
        """Return a copy for matching local times, with later times in the users' tombstones.

        A tombstone that is also in `applied` is unchanged: the events have passed it already.
        """
        times = self.records["time"]
        needs_margin = self._match_user_tombstones()
        if applied:
            indices, is_found = search_keys(applied.records["key"], self.records["key"])
            needs_margin &= ~(is_found & (applied.records["time"][indices] == times))
        return Deletions(self.records | {"time": times + _MAX_UTC_OFFSET_SECONDS * needs_margin})

    def _match_user_tombstones(self) -> np.ndarray:
        is_whole_user = self.records["key"] == self.records["user"].view(np.uint64)
        return self.records[IS_TOMBSTONE] & is_whole_user

    def readmit_users(self, user_digests: np.ndarray, time: float) -> tuple[Deletions, int]:
        """Deactivate these users' tombstones. Also return the number of users who had one."""
        records = self.records
        is_readmitted = records[IS_TOMBSTONE] & np.isin(
            records["user"], user_digests.view(np.int64)
        )
        readmission_times = np.fmax(time, records["time"] + _READMISSION_DELAY_SECONDS)
        changed_columns = {
            "time": np.where(is_readmitted, readmission_times, records["time"]),
            IS_TOMBSTONE: records[IS_TOMBSTONE] & ~is_readmitted,
        }
        return Deletions(records | changed_columns), len(np.unique(records["user"][is_readmitted]))

    def match_deleted(self, events: CooMatrix) -> np.ndarray:
        """Return whether each event has a tombstone, and no timestamp after the deletion."""
        is_deleted = np.zeros(len(events), bool)
        tombstones = self.select_tombstones().records
        if len(tombstones["key"]) == 0 or len(events) == 0:
            return is_deleted
        user_digests = digest_ids(events.row_labels["id"])
        has_tombstone = np.isin(user_digests.view(np.int64), tombstones["user"])
        event_indices = np.flatnonzero(has_tombstone.take(events.row_indices))
        candidates = events.take(event_indices).drop_empty_labels()
        user_digests = user_digests.take(events.row_indices[event_indices])
        item_digests = digest_ids(candidates.column_labels["id"]).take(candidates.column_indices)
        for items in (_ALL_ITEMS, item_digests):
            indices, is_found = search_keys(tombstones["key"], _compute_keys(user_digests, items))
            is_later = candidates.values.get("time", np.nan) > tombstones["time"][indices]
            is_deleted[event_indices] |= is_found & ~is_later
        return is_deleted
