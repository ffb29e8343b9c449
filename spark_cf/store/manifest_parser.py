"""Parsing and verification of a manifest file of any supported format."""

import json
from typing import Any

from spark_cf.errors import DamageError, InputError
from spark_cf.store.manifest import FORMAT_VERSION, Manifest, compute_manifest_checksum
from spark_cf.store.migration import migrate_manifest

_FIRST_FORMAT_WITH_CHECKSUM = 2


def parse_manifest(file_content: bytes, path: str) -> Manifest:
    """Raise DamageError if `file_content` is corrupt, and InputError if its format is newer."""
    if not file_content.strip():
        raise DamageError(f"{path} is damaged: it is empty.")
    try:
        content = json.loads(file_content)
        checksum = content.pop("checksum", None)
        format_version = content["format_version"]
        if format_version <= FORMAT_VERSION or _has_corrupt_format_version(content, checksum):
            has_checksum = format_version >= _FIRST_FORMAT_WITH_CHECKSUM
            if has_checksum and checksum != compute_manifest_checksum(content):
                raise ValueError("its content does not match its checksum.")
            return migrate_manifest(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(f"{path} is damaged: {str(error).splitlines()[0]}") from None
    raise InputError(
        f"{path} has format version {format_version}, and this spark-cf reads up to "
        f"{FORMAT_VERSION}. Upgrade spark-cf."
    )


def _has_corrupt_format_version(content: dict[str, Any], checksum: str | None) -> bool:
    return any(
        checksum == compute_manifest_checksum(content | {"format_version": format_version})
        for format_version in range(_FIRST_FORMAT_WITH_CHECKSUM, FORMAT_VERSION + 1)
    )
