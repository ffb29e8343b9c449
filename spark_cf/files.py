"""Paths on any file system: pyarrow's directly, and Hadoop's through a Spark backend."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa
from pyarrow import fs

from spark_cf.errors import InputError, SparkCFError

_HASH_CHUNK_BYTES = 2**24
_NANOSECONDS_PER_MILLISECOND = 10**6
_OBJECT_STORE_TYPES = ("s3", "gcs")
_SUCCESS_MARKER = "_SUCCESS"

_SCHEME_PATTERN = re.compile(r"([A-Za-z][\w+.-]*):/")
_ROOT_PATTERN = re.compile(r"[^/]*(//[^/]*)?")  # A scheme and any authority, without a path.
_URI_OPTIONS_PATTERN = re.compile(r"\?|//[^/]*@")  # A query string or credentials.
_ALTERNATIVES_PATTERN = re.compile(r"\{([^{}]*)\}")
_WILDCARD_PATTERN = re.compile(r"[*?[\\]")
# How the operating system and HDFS word it. Spark and pyarrow pass on only the text.
_DISK_FULL_PATTERN = re.compile(
    "No space left on device|Disk quota exceeded|File too large|DSQuotaExceeded"
)


class FileStatus(NamedTuple):
    """The metadata of a file or directory."""

    name: str
    is_directory: bool
    size: int  # In bytes.
    modified_ms: int  # Since the Unix epoch.


class FileSystem(Protocol):
    """The operations that `Location` delegates to a storage client."""

    def get_status(self, uri: str) -> FileStatus | None:
        """Return the metadata of `uri`, or None if it does not exist."""

    def list_directory(self, uri: str) -> list[FileStatus]:
        """Return the metadata of the direct children of `uri`, in any order."""

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        """Read up to `size` bytes from the offset `start`."""

    def download(self, uri: str, local_path: Path) -> None:
        """Copy a file or directory to the local disk."""

    def upload(self, local_path: Path, uri: str) -> None:
        """Copy a local file or directory to `uri`, overwriting existing files."""

    def create_if_absent(self, uri: str, content: bytes) -> None:
        """Write `content`. A server that supports conditional writes keeps an existing object."""

    def is_being_written(self, uri: str) -> bool:
        """Return whether a writer is known to have the file open."""

    def rename(self, uri: str, target_uri: str) -> bool:
        """Move a file or directory, and return whether that succeeded."""

    def create_directory(self, uri: str) -> None:
        """Create a directory and its parents, unless it exists."""

    def delete(self, uri: str) -> None:
        """Delete a file or a directory tree, if it exists."""


@dataclass(frozen=True, eq=False)
class ArrowFileSystem:
    """A `FileSystem` that uses pyarrow.

    Attributes:
        filesystem: The pyarrow client.
        uri_prefix: The part of a URI that precedes pyarrow's path.
        is_configured_by_environment: Whether it is an S3 client that only the environment
            configures, so that botocore would connect to the same server.
    """

    filesystem: fs.FileSystem
    uri_prefix: str
    is_configured_by_environment: bool = False

    def _to_path(self, uri: str) -> str:
        return uri.removeprefix(self.uri_prefix)

    def get_status(self, uri: str) -> FileStatus | None:
        file_info = self.filesystem.get_file_info(self._to_path(uri))
        return None if file_info.type == fs.FileType.NotFound else _to_status(file_info)

    def list_directory(self, uri: str) -> list[FileStatus]:
        selector = fs.FileSelector(self._to_path(uri), allow_not_found=True)
        return [
            _to_status(file_info)
            for file_info in self.filesystem.get_file_info(selector)
            if file_info.type != fs.FileType.NotFound
        ]

    def read_range(self, uri: str, start: int, size: int) -> bytes:
        with self.filesystem.open_input_file(self._to_path(uri)) as file:
            return file.read_at(min(size, file.size() - start), start)

    def download(self, uri: str, local_path: Path) -> None:
        _copy_files(self.filesystem, self._to_path(uri), _LOCAL.filesystem, str(local_path))

    def upload(self, local_path: Path, uri: str) -> None:
        _copy_files(_LOCAL.filesystem, str(local_path), self.filesystem, self._to_path(uri))

    def create_if_absent(self, uri: str, content: bytes) -> None:
        path = self._to_path(uri)
        if self.is_configured_by_environment and _put_if_absent(path, content):
            return
        with self.filesystem.open_output_stream(path, compression=None) as file:
            file.write(content)

    def is_being_written(self, uri: str) -> bool:
        return False  # pyarrow does not expose this.

    def rename(self, uri: str, target_uri: str) -> bool:
        status = self.get_status(uri)
        if status and status.is_directory and self.filesystem.type_name in _OBJECT_STORE_TYPES:
            return self._rename_children(uri, target_uri)
        try:
            self.filesystem.move(self._to_path(uri), self._to_path(target_uri))
        except OSError:
            return False
        return True

    def _rename_children(self, uri: str, target_uri: str) -> bool:
        """Rename a directory on an object store, which can move only files."""
        names = [status.name for status in self.list_directory(uri)]
        # Readers treat the marker as proof that the directory is complete, so it moves last.
        names.sort(key=lambda name: name == _SUCCESS_MARKER)
        if not all(self.rename(f"{uri}/{name}", f"{target_uri}/{name}") for name in names):
            return False
        self.delete(uri)
        return True

    def create_directory(self, uri: str) -> None:
        self.filesystem.create_dir(self._to_path(uri))

    def delete(self, uri: str) -> None:
        status = self.get_status(uri)
        if status is None:
            return
        if status.is_directory:
            self.filesystem.delete_dir(self._to_path(uri))
        else:
            self.filesystem.delete_file(self._to_path(uri))


_LOCAL = ArrowFileSystem(fs.LocalFileSystem(), "file:")


def _put_if_absent(path: str, content: bytes) -> bool:
    """Send S3 a conditional write, which pyarrow cannot do.

    Return True if the object now exists. Return False if the server does not support conditional
    writes, or reported a conflict with a concurrent request.
    """
    from botocore import config, exceptions, session  # Slow to import, and needed only here.

    # Use the same endpoint as pyarrow. Omit the checksums that some S3-compatible servers reject.
    endpoint_url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    client_config = config.Config(
        ignore_configured_endpoint_urls=True, request_checksum_calculation="when_required"
    )
    client = session.get_session().create_client(
        "s3", endpoint_url=endpoint_url, config=client_config
    )
    bucket, _, key = path.partition("/")
    try:
        client.put_object(Bucket=bucket, Key=key, Body=content, IfNoneMatch="*")
    except exceptions.ClientError as error:
        status_code = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status_code in (HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.CONFLICT):
            return False
        if status_code != HTTPStatus.PRECONDITION_FAILED:
            raise OSError(f"Could not write s3://{path}: {error}") from None
    return True


def _to_status(file_info: fs.FileInfo) -> FileStatus:
    return FileStatus(
        name=file_info.base_name,
        is_directory=not file_info.is_file,
        size=file_info.size or 0,
        modified_ms=(file_info.mtime_ns or 0) // _NANOSECONDS_PER_MILLISECOND,
    )


def _copy_files(
    source: fs.FileSystem, source_path: str, target: fs.FileSystem, target_path: str
) -> None:
    is_file = source.get_file_info(source_path).is_file
    target.create_dir(target_path.rpartition("/")[0] if is_file else target_path)
    fs.copy_files(source_path, target_path, source_filesystem=source, destination_filesystem=target)


def parse_scheme(path: str) -> str | None:
    """Return the URI scheme of `path`, or None if it has none."""
    match = _SCHEME_PATTERN.match(path)
    return match[1] if match else None


@dataclass(frozen=True)
class DirectoryEntry:
    """A file or directory in a listing."""

    location: Location
    is_directory: bool
    size: int
    modified_ms: int


@dataclass(frozen=True)
class Location:
    """A fully qualified path and its file system. Two locations are equal if their URIs are."""

    filesystem: FileSystem = field(compare=False, repr=False)
    uri: str

    @staticmethod
    def from_path(
        path: str | os.PathLike[str], filesystem: fs.FileSystem | None = None
    ) -> Location:
        """Resolve a local path, a URI that pyarrow supports, or a path on `filesystem`."""
        path = os.fspath(path)
        scheme = parse_scheme(path)
        if filesystem is None and scheme in (None, "file"):
            return Location(_LOCAL, "file:" + os.path.abspath(re.sub("^file:/+", "/", path)))
        has_default_options = filesystem is None and not _URI_OPTIONS_PATTERN.search(path)
        if filesystem is None:
            try:
                filesystem, path = fs.FileSystem.from_uri(re.sub("^s3a:", "s3:", path))
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot open {path}: {error}") from None
        uri_prefix = f"{scheme or filesystem.type_name}://"
        is_configured_by_environment = has_default_options and filesystem.type_name == "s3"
        return Location(
            ArrowFileSystem(filesystem, uri_prefix, is_configured_by_environment),
            uri_prefix + str(path).rstrip("/"),
        )

    def __truediv__(self, name: str) -> Location:
        return Location(self.filesystem, f"{self.uri.removesuffix('/')}/{name}")

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        parent_uri = self.uri.rpartition("/")[0]
        if _ROOT_PATTERN.fullmatch(parent_uri):
            parent_uri += "/"
        return Location(self.filesystem, parent_uri)

    @property
    def local_path(self) -> Path | None:
        """The `Path`, or None if the location is not on the driver's local file system."""
        return Path(str(self)) if self.filesystem is _LOCAL else None

    @property
    def is_remote_via_arrow(self) -> bool:
        """Whether it is remote and resolved by pyarrow, so that Spark may lack a connector."""
        return isinstance(self.filesystem, ArrowFileSystem) and not self.local_path

    @property
    def is_on_s3(self) -> bool:
        return parse_scheme(self.uri) in ("s3", "s3a", "s3n")

    @property
    def has_atomic_rename(self) -> bool:
        return parse_scheme(self.uri) in ("file", "hdfs", "viewfs", "webhdfs")

    def is_being_written(self) -> bool:
        """Return whether a writer is known to have the file open. Only HDFS reports that."""
        return self.filesystem.is_being_written(self.uri)

    def exists(self) -> bool:
        return self.filesystem.get_status(self.uri) is not None

    def stat(self) -> DirectoryEntry:
        """Return the location's metadata, or raise FileNotFoundError."""
        if status := self.filesystem.get_status(self.uri):
            return self._to_entry(status)
        raise FileNotFoundError(f"{self} does not exist.")

    def _to_entry(self, status: FileStatus) -> DirectoryEntry:
        return DirectoryEntry(self, status.is_directory, status.size, status.modified_ms)

    def list_entries(self) -> list[DirectoryEntry]:
        """List a directory's children by name. A file lists itself, and a missing path nothing."""
        status = self.filesystem.get_status(self.uri)
        if status is None:
            return []
        if not status.is_directory:
            return [self._to_entry(status)]
        children = sorted(self.filesystem.list_directory(self.uri))
        return [(self / child.name)._to_entry(child) for child in children]

    def glob(self) -> list[DirectoryEntry]:
        """Expand `*`, `?`, `[a-z]` and `{a,b}` in the URI, as Spark does."""
        if alternatives := _ALTERNATIVES_PATTERN.search(self.uri):
            prefix = self.uri[: alternatives.start()]
            suffix = self.uri[alternatives.end() :]
            entries = []
            for alternative in alternatives[1].split(","):
                entries += Location(self.filesystem, prefix + alternative + suffix).glob()
            return list(dict.fromkeys(entries))
        if not _WILDCARD_PATTERN.search(self.uri):
            return [self.stat()] if self.exists() else []
        # Translate Hadoop's negation and backslash escapes to the syntax of fnmatch.
        name_pattern = re.sub(r"\\(.)", r"[\1]", self.name.replace("[^", "[!"))
        return [
            entry
            for parent in self.parent.glob()
            if parent.is_directory
            for entry in parent.location.list_entries()
            if fnmatch.fnmatchcase(entry.location.name, name_pattern)
        ]

    def compute_size(self) -> int:
        """Return the size in bytes of the file, or of all files under the directory."""
        return sum(
            entry.location.compute_size() if entry.is_directory else entry.size
            for entry in self.list_entries()
        )

    def read_prefix(self, size: int) -> bytes:
        """Read up to the first `size` bytes."""
        return self.filesystem.read_range(self.uri, 0, size)

    def read_last_byte(self) -> int:
        return self.filesystem.read_range(self.uri, self.stat().size - 1, 1)[0]

    def read_bytes(self) -> bytes:
        with self.open_local_copy() as local_path:
            return local_path.read_bytes()

    def compute_sha256(self, size: int) -> str:
        """Return the hexadecimal SHA-256 digest of the first `size` bytes."""
        digest = hashlib.sha256()
        with self.open_local_copy() as local_path, local_path.open("rb") as file:
            for offset in range(0, size, _HASH_CHUNK_BYTES):
                digest.update(file.read(min(_HASH_CHUNK_BYTES, size - offset)))
        return digest.hexdigest()

    @contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path for reading only: a temporary download, or the original if local."""
        if self.local_path:
            yield self.local_path
            return
        with _create_temporary_path() as local_path:
            self.filesystem.download(self.uri, local_path)
            yield local_path

    @contextmanager
    def stage_directory(self) -> Iterator[Path]:
        """Yield an empty local directory, whose files become the content of this new directory."""
        if self.local_path:
            self.create_directory()
            yield self.local_path
            return
        with tempfile.TemporaryDirectory() as staging_directory:
            yield Path(staging_directory)
            self.filesystem.upload(Path(staging_directory), self.uri)

    def write_bytes(self, content: bytes) -> None:
        """Create or overwrite the file, creating its parent directories."""
        with _create_temporary_path() as local_path:
            local_path.write_bytes(content)
            self.filesystem.upload(local_path, self.uri)
        if self.local_path:  # Hadoop would verify the new content against the old checksum file.
            (self.parent / f".{self.name}.crc").delete()

    def create_if_absent(self, content: bytes) -> None:
        """Write an S3 object. A server that supports conditional writes keeps an existing one."""
        self.filesystem.create_if_absent(self.uri, content)

    def rename(self, target: Location) -> bool:
        """Move to `target`, creating its parent directories, and return whether that succeeded."""
        target.parent.create_directory()
        return self.filesystem.rename(self.uri, target.uri)

    def create_directory(self) -> None:
        self.filesystem.create_directory(self.uri)

    def delete(self) -> None:
        """Delete the file or directory tree, if it exists."""
        self.filesystem.delete(self.uri)


@contextmanager
def translate_disk_full(location: Location | str) -> Iterator[None]:
    """Convert an error that a full disk caused, on the driver or in a task, to a SparkCFError."""
    try:
        yield
    except Exception as error:
        error_text = f"{error} {os.strerror(getattr(error, 'errno', None) or 0)}"
        match = _DISK_FULL_PATTERN.search(error_text)
        if isinstance(error, SparkCFError) or not match:
            raise
        raise SparkCFError(
            f"Could not write to {location}: {match[0]}. The disk is full, or a limit is reached. "
            f"Free space there and in {tempfile.gettempdir()}, and run again."
        ) from error


@contextmanager
def _create_temporary_path() -> Iterator[Path]:
    """Yield a path that does not exist yet, and delete whatever is there on exit."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "content")
