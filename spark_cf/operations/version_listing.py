"""The `versions` job. It decodes no table, so this module imports no training code."""

from spark_cf.errors import DamageError
from spark_cf.operations.reports import Report
from spark_cf.store.manifest import Manifest
from spark_cf.store.versions import Store

_MAX_LISTED_BATCHES = 10
# The files of older versions, and of remote stores, are verified only by their sizes.
_MAX_CHECKSUMMED_VERSIONS = 10


def describe_versions(store: Store) -> Report:
    """Return a summary of each version, and the names of the latest droppable batches."""
    store.require_version()
    versions = store.list_versions()
    checksummed_versions = versions[-_MAX_CHECKSUMMED_VERSIONS:] if store.root.local_path else []
    manifests = {version: store.try_read_manifest(version) for version in versions}
    damage_by_version = {
        version: store.find_damage(version, reads_content=version in checksummed_versions)
        for version in versions
    }
    remaining_versions = set(store.list_versions())  # A concurrent job may have pruned some.
    summaries = []
    warnings = []
    for version, manifest in manifests.items():
        damage = damage_by_version[version]
        if damage and version not in remaining_versions:
            continue
        summary = _summarise_manifest(manifest) if manifest else {"version": version}
        summaries.append(summary | ({"damaged": True} if damage else {}))
        if damage and version == versions[-1]:
            warnings.append(str(store.create_damage_error(version, DamageError(damage))))
        elif damage:
            warnings.append(f"Version {version} is damaged. {damage}")

    newest_manifest = next(filter(None, reversed(manifests.values())), None)
    batches = newest_manifest.batch_log.batches if newest_manifest else ()
    batch_names = [batch.name for batch in batches if not (batch.is_training or batch.is_dropped)]
    report = {"versions": summaries, "latestBatches": batch_names[-_MAX_LISTED_BATCHES:]}
    return report | ({"warnings": warnings} if warnings else {})


def _summarise_manifest(manifest: Manifest) -> Report:
    return {
        "version": manifest.version,
        "created": manifest.created,
        "operation": manifest.operation,
        "algorithm": manifest.algorithm,
        **manifest.size.to_dict(),
    }
