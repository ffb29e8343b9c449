"""Deletion of the noncurrent object versions that a versioned S3 bucket keeps of removed files."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from typing import Any

from spark_cf.errors import SparkCFError
from spark_cf.files import ArrowFileSystem, Location

logger = logging.getLogger("spark_cf")

_MAX_LISTED_KEYS = 5
_PROBE_FILE = "metadata/part-00000"  # Every store has it.
_PERMISSIONS_HINT = "It needs s3:ListBucketVersions and s3:DeleteObjectVersion, and no object lock."
# The argument of botocore's `create_client` for each option of pyarrow's S3FileSystem.
_CLIENT_ARGUMENT_BY_ARROW_OPTION = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "region_name",
}


def try_delete_noncurrent_versions(store_root: Location, directory: Location) -> None:
    """Call `delete_noncurrent_versions`, and log its error instead of raising it."""
    try:
        delete_noncurrent_versions(store_root, directory)
    except SparkCFError as error:
        logger.warning("%s", error)


def delete_noncurrent_versions(store_root: Location, directory: Location) -> int:
    """Permanently delete every noncurrent object version under `directory`, if it is on S3.

    Args:
        store_root: The store. If listing versions is refused, the metadata of one of its files
            shows whether the bucket is versioned at all.
        directory: `store_root` or a directory in it. Its current versions are unchanged.

    Returns:
        The number of deleted versions.

    Raises:
        SparkCFError: If a version remains, or may remain. The message says which.
    """
    if not directory.is_on_s3:
        return 0
    from botocore.exceptions import BotoCoreError, ClientError  # Slow to import.

    bucket, key = _split_uri(directory)
    prefix = f"{key}/" if key else ""
    client = _create_client(directory)
    try:
        paginator = client.get_paginator("list_object_versions")
        pages = list(paginator.paginate(Bucket=bucket, Prefix=prefix))
    except (BotoCoreError, ClientError) as error:
        with suppress(BotoCoreError, ClientError):
            _, probe_key = _split_uri(store_root / _PROBE_FILE)
            metadata = client.head_object(Bucket=bucket, Key=probe_key)
            if "VersionId" not in metadata:  # Versioning has never been enabled.
                return 0
        raise SparkCFError(
            f"Noncurrent object versions may remain under {directory}, because they could not be "
            f"listed: {error}. {_PERMISSIONS_HINT}"
        ) from None

    def delete_version(version: dict[str, Any]) -> None:
        client.delete_object(Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"])

    versions = [version for page in pages for version in page.get("Versions", [])]
    noncurrent_versions = [version for version in versions if not version["IsLatest"]]
    failures = []
    for version in noncurrent_versions:
        try:
            delete_version(version)
        except (BotoCoreError, ClientError) as error:
            if version["Size"]:  # An empty object, such as a directory marker, holds no id.
                failures.append((version["Key"], error))
    if failures:
        listed_keys = ", ".join(key for key, _ in failures[:_MAX_LISTED_KEYS])
        raise SparkCFError(
            f"{len(failures):,} noncurrent object versions remain under {directory}, including "
            f"{listed_keys}: {failures[0][1]}. {_PERMISSIONS_HINT}"
        )
    # Delete markers hold no data. They go last, because deleting one would restore a version.
    with suppress(BotoCoreError, ClientError):
        for page in pages:
            for marker in page.get("DeleteMarkers", []):
                delete_version(marker)
    return len(noncurrent_versions)


def _split_uri(location: Location) -> tuple[str, str]:
    """Return the bucket and the key of `location`."""
    bucket, _, key = location.uri.partition("://")[2].partition("/")
    return bucket, key.rstrip("/")


def _create_client(location: Location) -> Any:
    """Return a botocore client for the server, and with the keys, that `location` uses."""
    from botocore import config, session

    filesystem: Any = location.filesystem
    if isinstance(filesystem, ArrowFileSystem):
        arguments = _get_arrow_client_arguments(filesystem)
    else:
        arguments = filesystem.get_s3_client_arguments(_split_uri(location)[0])
    client_config = config.Config(ignore_configured_endpoint_urls=True)
    return session.get_session().create_client("s3", config=client_config, **arguments)


def _get_arrow_client_arguments(filesystem: ArrowFileSystem) -> dict[str, str | None]:
    # pyarrow exposes a client's options only as the arguments for unpickling it.
    _, (options,) = filesystem.filesystem.__reduce__()
    arguments = {
        argument: options.get(option) or None
        for option, argument in _CLIENT_ARGUMENT_BY_ARROW_OPTION.items()
    }
    endpoint_url = (
        options.get("endpoint_override")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    if endpoint_url and "://" not in endpoint_url:
        endpoint_url = f"{options['scheme']}://{endpoint_url}"
    return arguments | {"endpoint_url": endpoint_url}
