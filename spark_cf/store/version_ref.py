"""What a model remembers of the stores that it has been in, so that a save detects conflicts."""

from __future__ import annotations

from dataclasses import dataclass, field

from spark_cf.events.batch_log import BatchLog, generate_token
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.manifest import Manifest
from spark_cf.store.versions import Store


@dataclass(frozen=True)
class VersionRef:
    """The version that a model was loaded from or last saved as. A save needs it as its base.

    Stores are told apart by the id in their manifests, so any path to one store is equivalent.

    Attributes:
        uid: The pyspark.ml uid.
        inputs: The sources that the model's event log has been read from.
        version: The number of that version.
        version_by_commit: Every version that the model descends from, by commit id.
        version_by_store: The last version that it was loaded from or saved as, by store id.
        expected_latest_version: If set, the model has taken over what it needs from the store
            as it was at this version, and any later one is a conflict.
        has_sound_base: False if files of that version are damaged, and so must not be shared.
        has_lost_deletions: Whether the damage includes tombstones, which the next version records.
    """

    uid: str = field(default_factory=lambda: f"CFModel_{generate_token()[:12]}")
    inputs: IngestionState = field(default_factory=IngestionState)
    version: int = 0
    version_by_commit: dict[str, int] = field(default_factory=dict)
    version_by_store: dict[str, int] = field(default_factory=dict)
    expected_latest_version: int | None = None
    has_sound_base: bool = True
    has_lost_deletions: bool = False

    def advance_to(self, store: Store, manifest: Manifest) -> VersionRef:
        # In formats 1 and 2, an earlier version may belong to an earlier training.
        newest = manifest if manifest.store_id else store.find_readable_manifest() or manifest
        return VersionRef(
            uid=manifest.uid,
            inputs=manifest.inputs,
            version=manifest.version,
            version_by_commit=self.version_by_commit | {manifest.commit_id: manifest.version},
            version_by_store=self.version_by_store | {newest.store_identity: manifest.version},
        )

    def is_based_on(self, manifest: Manifest | None) -> bool:
        return manifest is not None and manifest.commit_id in self.version_by_commit

    def is_behind(self, store: Store, manifest: Manifest, latest_version: int) -> bool:
        """Return whether `store` has gained a version since the model was last in it.

        `manifest` is its newest readable one. A backup shares the store's id, but is not ahead.
        """
        if latest_version > self.version_by_store.get(manifest.store_identity, latest_version):
            return True
        # The id alone misses a copy that the model has outgrown, and a `train` by a release that
        # writes format 1 or 2.
        known_versions = set(self.version_by_commit.values()) & set(store.list_versions())
        return any(map(self.is_based_on, map(store.try_read_manifest, known_versions)))


def would_lose_batches(batch_log: BatchLog, stored_log: BatchLog) -> bool:
    """Return whether both logs are of one training, and `stored_log` has changes of its own."""
    if batch_log.lineage_id != stored_log.lineage_id:
        return False
    live_ids = {batch.batch_id for batch in batch_log.batches if not batch.is_dropped}
    known_ids = {batch.batch_id for batch in batch_log.batches}
    return any(
        batch.batch_id in live_ids if batch.is_dropped else batch.batch_id not in known_ids
        for batch in stored_log.batches
    )
