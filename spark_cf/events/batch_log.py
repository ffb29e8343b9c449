"""The batches that an event log was built from, and their claims on its records."""

from __future__ import annotations

import hashlib
import re
import uuid
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from spark_cf.events.aggregation import BatchOrder
from spark_cf.frozen_model import FrozenModel

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd|lz4|deflate|snappy)$", re.IGNORECASE)


def generate_token() -> str:
    return uuid.uuid4().hex


def digest_source_name(name: str) -> str:
    """Return the identity of the source `name`. Compressing a file does not change it."""
    encoded_name = _COMPRESSION_SUFFIX.sub("", name).encode(errors="surrogateescape")
    return hashlib.blake2b(encoded_name, digest_size=12).hexdigest()


class Claim(NamedTuple):
    """The fact that a batch supplied a record."""

    batch: int
    removed_by: tuple[int, ...] = ()  # the later batches that deleted or replaced the record
    is_held: bool = True  # whether the batch's source had the record when it was last read
    is_absorbed: bool = False  # whether the input of a later training had the record too


Claims = tuple[Claim, ...]


class Batch(FrozenModel):
    """One reading of a source: a file, a table, or the rows of one API call."""

    # Unique across stores.
    batch_id: Annotated[str, Field(alias="token")] = Field(default_factory=generate_token)
    name: str  # for display; erasure may redact it
    source_digest: str
    # A checksum of the rows, independent of their order.
    fingerprint: str
    # Seconds since the epoch. It orders the batches, and is 0 for those of a training.
    arrival_time: Annotated[float, Field(alias="arrived")] = 0
    counts: Literal["increments", "totals"] = "increments"
    # Indices of the batches that read the same source before.
    predecessors: Annotated[tuple[int, ...], Field(alias="continues")] = ()
    is_training: bool = False
    is_snapshot: bool = False  # whether it was its source's exact content
    is_dropped: Annotated[bool, Field(alias="dropped")] = False
    is_reversible: bool = True  # False once compaction has discarded records that it removed


class BatchLog(FrozenModel):
    """The batches in the order in which they were applied, and the claim sets of the records.

    Records with the same claims form a cohort. Most have the single claim of their `batch`, and
    their cohort is that index. The others have a key of `claim_sets`, and their cohort is its
    negative.
    """

    batches: tuple[Batch, ...]
    claim_sets: dict[int, Claims] = Field(default_factory=dict)
    # Changes whenever a stored record is changed or deleted.
    revision: str = Field(default_factory=generate_token)
    # Of batches that were dropped before the last training, and must not be applied again.
    dropped_fingerprints: Annotated[frozenset[str], Field(alias="dropped")] = frozenset()

    @property
    def lineage_id(self) -> str:
        """An id that is shared by all logs that descend from the same training."""
        return self.batches[0].batch_id

    @property
    def batch_order(self) -> BatchOrder:
        arrival_times = [batch.arrival_time for batch in self.batches]
        arrival_ranks = np.argsort(np.argsort(arrival_times, kind="stable"))
        has_totals = np.array([batch.counts == "totals" for batch in self.batches])
        return BatchOrder(arrival_ranks.astype(float), has_totals)

    @property
    def all_dropped_fingerprints(self) -> frozenset[str]:
        fingerprints = {batch.fingerprint for batch in self.batches}
        live_fingerprints = {batch.fingerprint for batch in self.batches if not batch.is_dropped}
        return (self.dropped_fingerprints | fingerprints) - live_fingerprints

    def with_batches(self, new_batches: Iterable[Batch]) -> BatchLog:
        return self.replace(batches=(*self.batches, *new_batches))

    def mark_batches(self, batch_indices: Iterable[int], **changes: bool) -> BatchLog:
        marked_indices = set(batch_indices)
        batches = (
            batch.replace(**changes) if index in marked_indices else batch
            for index, batch in enumerate(self.batches)
        )
        return self.replace(batches=tuple(batches))

    def find_source(self, source_digest: str) -> int | None:
        """Return the index of the latest batch of the source with `source_digest`."""
        for batch_index in reversed(range(len(self.batches))):
            if self.batches[batch_index].source_digest == source_digest:
                return batch_index
        return None

    def compute_source_ids(self) -> list[int]:
        """Return, for each batch, an id that all batches of its source share."""
        parents = list(range(len(self.batches)))

        def find_root(batch_index: int) -> int:
            while parents[batch_index] != batch_index:
                batch_index = parents[batch_index]
            return batch_index

        for index, batch in enumerate(self.batches):
            roots = [index, *map(find_root, batch.predecessors)]
            for root in roots:
                parents[root] = min(roots)
        return [find_root(index) for index in range(len(parents))]

    def list_cohorts(self) -> list[int]:
        return [*range(len(self.batches)), *(-key for key in self.claim_sets)]

    def get_claims(self, cohort: int) -> Claims:
        return (Claim(cohort),) if cohort >= 0 else self.claim_sets[-cohort]

    def is_active(self, claim: Claim) -> bool:
        """Return whether `claim` makes its record count. A dropped batch has no effect."""
        if self.batches[claim.batch].is_dropped:
            return False
        return all(self.batches[index].is_dropped for index in claim.removed_by)

    def list_active_batches(self, claims: Claims) -> list[int]:
        return [claim.batch for claim in claims if self.is_active(claim)]
