"""Conversion of formats 1 and 2 on read. The files are unchanged until the next version."""

from dataclasses import replace
from datetime import datetime
from operator import itemgetter, or_
from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.events.aggregation import IS_INACTIVE
from spark_cf.events.batch_log import Claim, Claims, digest_source_name
from spark_cf.events.column_mapping import convert_epoch_to_seconds
from spark_cf.events.deletions import Deletions, digest_ids
from spark_cf.events.event_log import EventLog
from spark_cf.events.records import (
    CONTENT_COLUMNS,
    GroupPattern,
    Selection,
    group_equal_records,
    has_timestamp,
    is_active,
)
from spark_cf.model.popularity import Popularity
from spark_cf.store.manifest import Manifest

# Format 1's column names, and today's.
COLUMN_NAMES = {
    "p": "exposure",
    "x": "factors",
    "mix": "missing",
    "static_x": "static_factors",
    "dynamic_x": "dynamic_factors",
    "user_mix": "user_missing",
    "item_mix": "item_missing",
}
_UNCHANGED_KEYS = (
    "format_version",
    "version",
    "created",
    "operation",
    "restores",
    "uid",
    "algorithm",
    "id_types",
    "size",
    "summary",
    "users",
    "items",
)


def migrate_manifest(content: dict[str, Any]) -> Manifest:
    """Parse the JSON `content` of a manifest of any supported format."""
    if content["format_version"] == 1:
        content = _migrate_format_1_manifest(content)
    if content["format_version"] <= 2:
        content = content | {"log": _migrate_batch_log(content["log"])}
    return Manifest.model_validate(content)


def _migrate_batch_log(content: dict[str, Any]) -> dict[str, Any]:
    """Give each batch of format 2 a source, which batches of the same name share."""
    batches = []
    index_by_name: dict[str, int] = {}
    for index, old_batch in enumerate(content["batches"]):
        name = old_batch["name"]
        predecessors = {*old_batch.get("continues", ()), index_by_name.get(name, -1)}
        batch = {key: value for key, value in old_batch.items() if key != "is_timed"}
        batch["source_digest"] = digest_source_name(name)
        batch["continues"] = sorted(index for index in predecessors if index >= 0)
        batch["is_training"] = index == 0
        batches.append(batch)
        index_by_name[name] = index
    return {
        "batches": batches,
        "revision": content["revision"],
        "dropped": content.get("dropped", []),
    }


def migrate_duplicates(event_log: EventLog) -> EventLog:
    """Replace the rows by which format 2 logged an event again with claims on the event."""

    def group_duplicates(records: CooMatrix) -> tuple[Selection, set[GroupPattern]]:
        duplicates = records.filter(~is_active(records))
        indices = np.flatnonzero(records.isin(duplicates) & has_timestamp(records))
        labels = np.zeros(len(indices), np.int32)
        return group_equal_records(records, indices, labels, (*CONTENT_COLUMNS, "copy"))

    if not any(event_log.records.map(lambda records: IS_INACTIVE in records.values).collect()):
        return event_log
    groups = event_log.records.map(group_duplicates).persist()
    claims_by_key: dict[int, Claims] = {}
    for pattern in groups.map(itemgetter(1)).reduce(or_):
        claims_by_key |= dict.fromkeys(pattern.member_keys, ())
        claims_by_key[pattern.member_keys[0]] = tuple(map(Claim, pattern.cohorts))
    return event_log.with_edit(
        event_log.begin_edit().assign_claims(groups.map(itemgetter(0)), claims_by_key)
    )


def _migrate_format_1_manifest(content: dict[str, Any]) -> dict[str, Any]:
    constants = content["constants"]
    settings = {"weightCol": None} | content["settings"]
    lineage_id = content["lineage"]
    commit_id = content["users"]["name"]
    training_batch = {
        "token": lineage_id,
        "name": "training data",
        "fingerprint": lineage_id,
    }
    migrated = {
        "token": commit_id,
        "settings": settings,
        "signals": _migrate_parameters(content["algorithm"], constants, settings),
        "age": {
            "fitted_pairs": constants["fitted_on"],
            "fitted_batches": 1,
            "changes": constants["absorbed"],
        },
        "events": content["history"],
        "has_unrecorded_deletions": content["has_deletions"],
        "log": {"batches": [training_batch], "revision": commit_id},
        "inputs": {"files": content["applied"]},
    }
    return {key: content[key] for key in _UNCHANGED_KEYS} | migrated


def _migrate_parameters(
    algorithm: str, constants: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    ranking = dict(constants["ranking"])
    ranking["rating"] = ranking.pop("liking")
    implicit_factors = constants["exposure"]
    if implicit_factors:
        # The literals are format 1's defaults.
        implicit_factors = implicit_factors | {
            "confidence": {
                "scale": settings.get("confidence", "log"),
                "half_life_days": settings.get("halfLifeDays"),
            },
            "missing_weight": settings.get("missingWeight", 0.15),
            "missing_scheme": settings.get("missingScheme", "uniform"),
        }
    has_static_model = algorithm == "incpp" and settings.get("solver") == "sgd"
    return {
        "scale": constants["scale"],
        "ranking": ranking,
        "exposure": implicit_factors,
        "rating": constants["prior"],
        "static_and_dynamic": {} if has_static_model else None,
        "clusters": constants["blocks"] and {"blocks": constants["blocks"]},
    }


def migrate_rows(old_rows: Columns) -> Columns:
    """Convert rows of a format 1 user or item table."""
    rows = {COLUMN_NAMES.get(name, name): values for name, values in old_rows.items()}
    rows["positive"] = rows["count"]
    return rows | Popularity.create_columns(rows)


def keep_latest_records(chunks: list[CooMatrix]) -> CooMatrix:
    """Keep each pair's record from the latest segment, whose index is the column `source`."""
    records = CooMatrix.concat(chunks)
    values = dict(records.values)
    order = np.argsort(values.pop("source", np.zeros(len(records))), kind="stable")
    records = replace(records, values=values).sort_by_cell(order)
    return records.filter(np.roll(records.is_first_in_cell(), -1))


def migrate_events(records: CooMatrix) -> CooMatrix:
    """Convert each record of a pair that was not deleted to one event."""
    values = dict(records.values)
    is_deleted = values.pop("deleted", np.zeros(len(records), bool))
    if "last" in values:
        values["counted_until"] = convert_epoch_to_seconds(values.pop("last"))
    if "time" in values:
        values["time"] = convert_epoch_to_seconds(values["time"])
    if "weight" in values:
        # In format 1 a pair of weight 0 counted as seen. Aggregation would now omit it.
        values["weight"] = np.maximum(values["weight"], np.finfo(np.float32).tiny)
    return replace(records, values=values).filter(~is_deleted).drop_empty_labels()


def migrate_deletions(records: CooMatrix, created: str) -> Deletions:
    """Return tombstones, dated `created`, for the records that are marked as deleted."""
    is_deleted = records.values.get("deleted", np.zeros(len(records), bool))
    deleted = records.filter(is_deleted).drop_empty_labels()
    return Deletions.from_digests(
        digest_ids(deleted.row_labels["id"])[deleted.row_indices],
        digest_ids(deleted.column_labels["id"])[deleted.column_indices],
        datetime.fromisoformat(created).timestamp(),
    )
