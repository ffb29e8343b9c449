"""Resolves a source name to the files and tables that it refers to."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import unquote

from spark_cf.engine.backend import Backend
from spark_cf.errors import InputError
from spark_cf.files import DirectoryEntry, Location
from spark_cf.io import movielens
from spark_cf.io.distributed_reader import (
    DistributedReader,
    SparkRequiredError,
    get_distributed_reader,
)
from spark_cf.io.source_identity import get_source_name, get_source_order

TABLE_NAME_PATTERN = r"(\w+|`[^`]+`)(\.(\w+|`[^`]+`)){0,2}"
MISSING_CONNECTOR_PATTERN = "DATA_SOURCE_NOT_FOUND|DELTA_CONFIGURE_SPARK_SESSION"

_NON_DATA_NAME = re.compile(
    r"^(\.|_[^=]*$|~\$)|(~|_copying_|_\$folder\$)$|^(thumbs\.db|desktop\.ini)$"
    r"|^(readme|licen[cs]e|changelog|manifest|success|done|(md5|sha\d*|check)sums?)(\.\w+)?$"
    r"|\.(md5|sha\d*|(md5|sha\d*)sum|crc|sig|md|done|ok|ready|success|complete|flag|lock|manifest"
    r"|tmp|temp|part|partial|crdownload|filepart|inprogress|swp)$",
    re.IGNORECASE,
)
_FILE_EXTENSION = re.compile(
    r"\.([ct]sv|txt|dat|gz|jsonl?|parquet|pq|orc|delta|npz|html?|toml)$", re.IGNORECASE
)
_FORMAT_SIGNATURES = {
    "parquet": rb"PAR1",
    "orc": rb"ORC[\x00-\x08\x0a-\x1f]|ORC.{1,2}[\x00-\x08]",
    "zip": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed": rb"\x1f\x8b|BZh\d1AY|\x28\xb5\x2f\xfd",
    "json": rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"',
}
_UTF_16_32_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_TABLE_MARKERS = {"_delta_log": "delta", ".hoodie": "hudi", "_spark_metadata": "streaming"}
SIGNATURE_BYTES = 256
_HIDDEN_PREFIXES = (".", "_")
_DELTA_COMMIT_NAME = re.compile(r"(\d{20})\.json")


@dataclass(frozen=True)
class SourceFile:
    """A data file, or a whole table. It is pickled for tasks, so it holds no Location.

    Attributes:
        uri: The file's or directory's URI, or the name of a catalog table.
        source_name: The name of the source that it belongs to, as `source_identity` defines it.
        size: The size in bytes.
        modified_ms: The modification time. For a Delta table, that of its latest commit.
        partition_values: The values of the `name=value` directories above the file.
        table_format: "catalog", "delta", "iceberg" or "hudi", or "" for a file.
        table_version: The version of a Delta table to read.
        source_index: The index of `source_name` among the sources that are read, if several are.
    """

    uri: str
    source_name: str
    size: int = 0
    modified_ms: int = 0
    partition_values: dict[str, str | int | None] = field(default_factory=dict)
    table_format: str = ""
    table_version: int | None = None
    source_index: int | None = None

    @property
    def name(self) -> str:
        return self.uri.removeprefix("file:")


class LocatedFile(NamedTuple):
    """A source file, and the Location through which the driver opens it."""

    location: Location
    file: SourceFile


class SourceListing(NamedTuple):
    """The data files and tables of an input by URI, and the other paths that are not hidden."""

    files: dict[str, LocatedFile]
    skipped_paths: list[str]


def is_data_file(name: str) -> bool:
    """Return False for hidden and unfinished files, checksums, markers and READMEs."""
    return _NON_DATA_NAME.search(name) is None


def match_signature(prefix: bytes) -> str:
    """Return the format of a file that starts with `prefix`, or "csv" if no signature matches."""
    for file_format, signature in _FORMAT_SIGNATURES.items():
        if re.match(signature, prefix):
            return file_format
    return "csv"


def is_text_file(location: Location) -> bool:
    """Return whether `location` contains uncompressed text, regardless of its name."""
    if location.stat().is_directory:
        return False
    prefix = location.read_prefix(SIGNATURE_BYTES)
    if match_signature(prefix) not in ("csv", "json"):
        return False
    return prefix.startswith(_UTF_16_32_BYTE_ORDER_MARKS) or b"\0" not in prefix


def is_table_directory(location: Location) -> bool:
    """Return whether a log, rather than the listing, determines the files of `location`."""
    return _detect_table_format(location) is not None


def looks_like_table(name: str) -> bool:
    """Return True for a qualified name such as shop.ratings, and False for ratings.csv."""
    is_qualified_name = "." in name and re.fullmatch(TABLE_NAME_PATTERN, name) is not None
    return is_qualified_name and not _FILE_EXTENSION.search(name)


def may_be_table(name: str) -> bool:
    """Return whether `name`, which is not an existing path, may be that of a catalog table."""
    return looks_like_table(name) or name.isidentifier()


def resolve_source(
    backend: Backend, source: str, is_table: bool = False, select_titles: bool = False
) -> SourceListing:
    """List the files and tables of `source`. An existing path takes precedence.

    Args:
        backend: Provides the file systems and, with Spark, the catalog.
        source: A path, a glob, a table name or a MovieLens name.
        is_table: Whether `source` is known to be a catalog table.
        select_titles: Whether a MovieLens directory resolves to its titles, not its ratings.
    """
    if not source.strip():
        raise InputError("The name of the input is empty.")
    reader = get_distributed_reader(backend)
    root = backend.locate(source)
    table = SourceFile(source, source_name=source, table_format="catalog")
    catalog_table = SourceListing({source: LocatedFile(root, table)}, [])
    if is_table:
        _require_catalog(reader, source)
        return catalog_table
    if not root.exists() and source in movielens.RATING_COUNTS:
        root = backend.locate(f"file:{movielens.fetch_data_set(source)}")
    skipped_paths: list[str] = []
    entries, base_uri = match_entries(root, select_titles, skipped_paths)
    if not entries:
        if reader and re.fullmatch(TABLE_NAME_PATTERN, source) and reader.has_table(source):
            return catalog_table
        raise _create_missing_source_error(reader, source)

    files = {located.file.uri: located for located in list_files(entries, base_uri, skipped_paths)}
    if any(re.search(r"/part-[^/]*$|\.(parquet|orc)$", uri) for uri in files):
        # The user may have no permission to list the parent directories.
        with reader.ignore_access_errors() if reader else nullcontext():
            _require_outside_tables([entry.location.parent for entry in entries])
    _convert_integer_partitions([located.file for located in files.values()])
    return SourceListing(files, sorted(skipped_paths))


def match_entries(
    root: Location, select_titles: bool, skipped_paths: list[str] | None = None
) -> tuple[list[DirectoryEntry], str]:
    """Return what the path or glob `root` matches, and the URI of its part before any wildcard.

    The paths that are left out and are not hidden are appended to `skipped_paths`.
    """
    if not root.exists():
        entries = _select_entries(root.glob(), is_data_file, skipped_paths)
        return entries, re.sub(r"/[^/]*[*?[{].*", "", root.uri)
    root_entry = root.stat()
    if not root_entry.is_directory and root.name.startswith(_HIDDEN_PREFIXES):
        raise InputError(f"Spark skips files whose names start with _ or a dot: {root}")
    children = root.list_entries()
    names = [entry.location.name for entry in children]
    if movielens_file := movielens.select_file(names, select_titles=select_titles):
        entries = _select_entries(children, lambda name: name == movielens_file, skipped_paths)
        return entries, root.uri
    return [root_entry], root.uri


def list_files(
    entries: list[DirectoryEntry], base_uri: str, skipped_paths: list[str] | None = None
) -> Iterator[LocatedFile]:
    """Yield the data files and tables at or below `entries`.

    Partition directories count only below `base_uri`. The paths that are left out and are not
    hidden are appended to `skipped_paths`.
    """
    for entry in entries:
        location = entry.location
        table_format = _detect_table_format(location) if entry.is_directory else None
        if not entry.is_directory or table_format not in (None, "streaming"):
            yield LocatedFile(location, _describe_entry(entry, base_uri, table_format or ""))
            continue
        children = _select_entries(location.list_entries(), is_data_file, skipped_paths)
        files = list_files(children, base_uri, skipped_paths)
        if table_format == "streaming":
            yield from _select_committed_files(location, list(files), skipped_paths)
        else:
            yield from files


def group_sources(files: Iterable[LocatedFile]) -> dict[str, list[LocatedFile]]:
    """Return the files of each source by its name, ordered by the time of its newest file."""
    files_by_source = defaultdict[str, list[LocatedFile]](list)
    for located in files:
        files_by_source[located.file.source_name].append(located)
    now_ms = round(time.time() * 1000)
    sort_keys = [
        get_source_order(name, max(file.modified_ms for _, file in source_files), now_ms)
        for name, source_files in files_by_source.items()
    ]
    return {name: files_by_source[name] for _, name in sorted(sort_keys)}


def _find_latest_commit(table: Location) -> tuple[int | None, int]:
    """Return the version and the modification time of a Delta table's latest commit."""
    commits = [
        (int(match[1]), entry.modified_ms)
        for entry in (table / "_delta_log").list_entries()
        if (match := _DELTA_COMMIT_NAME.fullmatch(entry.location.name))
    ]
    return max(commits) if commits else (None, 0)


def _describe_entry(entry: DirectoryEntry, base_uri: str, table_format: str) -> SourceFile:
    location = entry.location
    table_version = None
    modified_ms = entry.modified_ms
    if table_format == "delta":
        table_version, modified_ms = _find_latest_commit(location)
    return SourceFile(
        uri=location.uri,
        source_name=str(location) if table_format else get_source_name(location.uri),
        size=entry.size,
        modified_ms=modified_ms,
        partition_values=_parse_partition_values(location.uri.removeprefix(base_uri)),
        table_format=table_format,
        table_version=table_version,
    )


def _require_catalog(reader: DistributedReader | None, table: str) -> None:
    if reader is None:
        raise SparkRequiredError(f"Only Spark reads the catalog table '{table}'.")
    if (hint := reader.get_catalog_hint(table)) and not reader.has_table(table):
        raise InputError(f"There is no table '{table}'.{hint}")


def _create_missing_source_error(reader: DistributedReader | None, source: str) -> InputError:
    hint = ""
    if source.startswith("ml"):
        hint = f" MovieLens sets: {', '.join(movielens.RATING_COUNTS)}."
    if may_be_table(source):
        if reader is None:
            return SparkRequiredError(
                f"There is no file or directory '{source}'.{hint} Only Spark reads catalog tables."
            )
        hint = hint or reader.get_catalog_hint(source)
    return InputError(f"There is no file, directory or table '{source}'.{hint}")


def _detect_table_format(directory: Location) -> str | None:
    metadata_entries = (directory / "metadata").list_entries()
    if any(entry.location.name.endswith(".metadata.json") for entry in metadata_entries):
        return "iceberg"
    for marker, table_format in _TABLE_MARKERS.items():
        if (directory / marker).exists():
            return table_format
    return None


def _select_entries(
    entries: list[DirectoryEntry],
    is_selected: Callable[[str], bool],
    skipped_paths: list[str] | None,
) -> list[DirectoryEntry]:
    """Return the `entries` whose names satisfy `is_selected`, and record the other visible ones."""
    selected_entries = []
    for entry in entries:
        if is_selected(entry.location.name):
            selected_entries.append(entry)
        elif skipped_paths is not None and not entry.location.name.startswith(_HIDDEN_PREFIXES):
            skipped_paths.append(str(entry.location))
    return selected_entries


def _parse_partition_values(relative_path: str) -> dict[str, str | int | None]:
    return {
        name: unquote(value.replace("__HIVE_DEFAULT_PARTITION__", "")) or None
        for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", relative_path)
    }


def _convert_integer_partitions(files: list[SourceFile]) -> None:
    """Convert a partition column to int, in place, if all its values are canonical integers.

    Spark's partition discovery would also convert 007, which is a different id from 7.
    """
    for name in {name for file in files for name in file.partition_values}:
        partitions = [file.partition_values for file in files if file.partition_values.get(name)]
        if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", str(values[name])) for values in partitions):
            for values in partitions:
                values[name] = int(str(values[name]))


def _select_committed_files(
    sink: Location, files: list[LocatedFile], skipped_paths: list[str] | None
) -> list[LocatedFile]:
    """Return the `files` in the log of a streaming `sink`, as one source."""
    log_files = {
        int(match[1]): entry.location
        for entry in (sink / "_spark_metadata").list_entries()
        if (match := re.fullmatch(r"(\d+)(\.compact)?", entry.location.name))
    }
    # A compacted log file includes all earlier ones.
    first_batch_id = max(
        (batch_id for batch_id, log_file in log_files.items() if log_file.name.endswith("compact")),
        default=0,
    )
    committed_names = {
        unquote(json.loads(line)["path"]).rpartition("/")[2]
        for batch_id, log_file in log_files.items()
        if batch_id >= first_batch_id
        for line in log_file.read_bytes().splitlines()[1:]  # The first line is the log's version.
    }
    if missing_names := committed_names - {location.name for location, _ in files}:
        raise InputError(
            f"The log of the streaming sink {sink} lists {min(missing_names)}, which is missing."
        )
    if skipped_paths is not None:
        skipped_paths += [file.name for path, file in files if path.name not in committed_names]
    return [
        LocatedFile(location, replace(file, source_name=str(sink)))
        for location, file in files
        if location.name in committed_names
    ]


def _require_outside_tables(directories: list[Location]) -> None:
    """Raise InputError if any of `directories` is a table directory or is inside one."""
    for directory in dict.fromkeys(directories):
        while directory.name:
            if table_format := _detect_table_format(directory):
                raise InputError(
                    f"These files belong to the {table_format} table {directory}, and may contain "
                    "rows that are not in it. Pass the table's directory as the input."
                )
            directory = directory.parent
