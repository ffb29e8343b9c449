"""The metadata of one version of a store. docs/format.md describes each stored key."""

from __future__ import annotations

import hashlib
import json
from typing import Annotated, Any

from pydantic import Field

from spark_cf.engine.ids import IdTypes
from spark_cf.engine.placement import DatasetSize
from spark_cf.events.batch_log import BatchLog, generate_token
from spark_cf.frozen_model import FrozenModel
from spark_cf.model.state import ModelParameters, Staleness
from spark_cf.store.ingestion_state import IngestionState

FORMAT_VERSION = 3


class DataFiles(FrozenModel):
    """A directory of Parquet files under data/."""

    name: str
    row_count: Annotated[int, Field(alias="rows")]
    checksum: str | None = None  # None in format 1, which has only Parquet's page checksums
    # For a segment of events: the number of batches that it and the earlier segments cover.
    batch_count: Annotated[int, Field(alias="batches")] = 0
    # The files' total size and CRC-32, which reveal damage without decoding. Formats 1 and 2 have
    # neither, and the CRC is recorded only on a local disk.
    byte_count: Annotated[int | None, Field(alias="bytes")] = None
    crc32: int | None = None


class Manifest(FrozenModel):
    format_version: int = FORMAT_VERSION
    version: int
    # Random, so that a writer can detect that another has published since it loaded.
    commit_id: Annotated[str, Field(alias="token")] = Field(default_factory=generate_token)
    # The same in all versions of a store and of its copies. None in formats 1 and 2.
    store_id: str | None = None
    created: str
    operation: str
    restored_version: Annotated[int | None, Field(alias="restores")] = None
    uid: str
    algorithm: str
    settings: dict[str, Any]
    id_types: IdTypes
    size: DatasetSize
    parameters: Annotated[ModelParameters, Field(alias="signals")]
    staleness: Annotated[Staleness, Field(alias="age")]
    summary: dict[str, Any]
    users: DataFiles
    items: DataFiles
    events: list[DataFiles]
    deletions: DataFiles | None = None
    catalogue: DataFiles | None = None
    # Format 1 kept no tombstones, and a recovery may have lost some.
    has_unrecorded_deletions: bool = False
    batch_log: Annotated[BatchLog, Field(alias="log")]
    inputs: IngestionState

    @property
    def store_identity(self) -> str:
        """The store's id. A store of format 1 or 2 adopts the id of its latest training."""
        return self.store_id or self.batch_log.lineage_id

    @property
    def data_files(self) -> list[DataFiles]:
        optional_files = filter(None, [self.deletions, self.catalogue])
        return [self.users, self.items, *self.events, *optional_files]

    def to_bytes(self) -> bytes:
        content = json.loads(self.model_dump_json())
        content["checksum"] = compute_manifest_checksum(content)
        return json.dumps(content, indent=1).encode()


def compute_manifest_checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
