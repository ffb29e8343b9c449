"""Writing the files of one version."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime

from spark_cf.events.batch_log import generate_token
from spark_cf.model.state import Model
from spark_cf.store import integrity, tables
from spark_cf.store.data_directory import DELETIONS_DATA_KIND
from spark_cf.store.local_disk import sync_paths
from spark_cf.store.manifest import DataFiles, Manifest
from spark_cf.store.redaction import redact_manifest
from spark_cf.store.segments import write_segments
from spark_cf.store.version_ref import VersionRef
from spark_cf.store.versions import Store


def write_version_data(
    model: Model, store: Store, version_ref: VersionRef, latest: Manifest | None, operation: str
) -> Manifest:
    """Write the data of the next version. `latest` is the store's newest readable manifest."""
    version = (version_ref.expected_latest_version or (latest.version if latest else 0)) + 1
    base = latest if version_ref.has_sound_base else None  # Its unchanged files are shared.
    event_log = model.get_event_log()

    deletions = base.deletions if base else None
    if event_log.deletions:
        checksum = tables.compute_deletions_checksum(event_log.deletions)
        if deletions is None or deletions.checksum != checksum:
            name = store.generate_data_name(version, DELETIONS_DATA_KIND)
            deletions = tables.write_deletions(store, name, event_log.deletions)

    catalogue = None
    if model.catalogue:
        catalogue = base.catalogue if base else None
        _, checksum = tables.measure_table(model.catalogue)
        if catalogue is None or catalogue.checksum != checksum:
            name = store.generate_data_name(version, "catalogue")
            catalogue = tables.write_table(store, name, model.catalogue)

    users = tables.write_table(
        store, store.generate_data_name(version, "users"), model.tables.users
    )
    items = tables.write_table(
        store, store.generate_data_name(version, "items"), model.tables.items
    )
    segments = write_segments(store, version, event_log, None if operation == "compact" else base)
    shared_names = {data_files.name for data_files in base.data_files} if base else set()

    def seal(data_files: DataFiles) -> DataFiles:
        if data_files.name in shared_names:
            return data_files
        return integrity.seal_files(store.locate_data(data_files.name), data_files)

    manifest = Manifest(
        version=version,
        store_id=latest.store_identity if latest else generate_token(),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        operation=operation,
        uid=version_ref.uid,
        algorithm=model.algorithm,
        settings=model.settings.get_explicit_values(),
        id_types=model.id_types,
        size=model.size,
        parameters=model.parameters,
        staleness=model.staleness,
        summary=model.summary,
        users=seal(users),
        items=seal(items),
        events=list(map(seal, segments)),
        deletions=seal(deletions) if deletions else None,
        catalogue=seal(catalogue) if catalogue else None,
        has_unrecorded_deletions=version_ref.has_lost_deletions
        or bool(latest and latest.has_unrecorded_deletions),
        batch_log=event_log.batch_log,
        inputs=version_ref.inputs,
    )
    return redact_manifest(manifest, event_log.deletions)


def write_pipeline_metadata(store: Store, uid: str) -> None:
    """Write the file from which Pipeline and CrossValidator find the class that loads a stage."""
    file = store.root / "metadata" / "part-00000"
    if not (file.exists() and file.stat().size):  # A full disk may have left it empty.
        metadata = {
            "class": "spark_cf.CFModel",
            "uid": uid,
            "timestamp": int(time.time() * 1000),
            "sparkVersion": store.backend.spark_version,
            "paramMap": {},
            "defaultParamMap": {},
        }
        file.write_bytes(json.dumps(metadata).encode() + b"\n")
        sync_paths(file, file.parent)
