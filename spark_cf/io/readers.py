"""Reads ratings, ids, rules and catalogues from files, directories, globs, tables and MovieLens.

Each function takes a `Backend`. With `LocalBackend` it reads in this process, and raises
`SparkRequiredError` for a source that only Spark can read. It validates the whole source before it
returns, so that invalid input raises InputError at once instead of failing a later Spark job.
"""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

from spark_cf.engine.backend import Backend
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.column_names import BASKET_COLUMN, is_owner_column
from spark_cf.files import Location
from spark_cf.io.column_inference import get_positional_name
from spark_cf.io.distributed_reader import DistributedReader, get_distributed_reader
from spark_cf.io.input_splits import Scan
from spark_cf.io.options import InferredSchema, ReadOptions, format_option
from spark_cf.io.parse_statistics import ParseStatistics
from spark_cf.io.read_request import (
    FEATURE_PREFIX,
    ID_ROLES,
    RATING_ROLES,
    TITLE_ROLES,
    ReadRequest,
    StoredIdLookup,
)
from spark_cf.io.scans import create_scans
from spark_cf.io.source_description import (
    build_inferred_schema,
    describe_source,
    format_summary,
    get_common_roles,
)
from spark_cf.io.source_rows import SourceRows
from spark_cf.io.sources import LocatedFile, SourceFile, group_sources, resolve_source
from spark_cf.io.validated_scan import ValidatedScan

SourceName = str | os.PathLike[str]
SchemaRecord = Mapping[str, Any] | None  # The `reading` of an earlier source.
FileSelector = Callable[[list[LocatedFile]], list[LocatedFile]]

_LOGGER = logging.getLogger("spark_cf")
_MAX_ERROR_EXAMPLES = 3
# With more malformed rows than one for this many valid ones, the dialect is probably wrong.
_MIN_VALID_ROWS_PER_MALFORMED_ROW = 10


@dataclass(frozen=True)
class ValidatedSource:
    """The valid rows of a source, and how they were read.

    Attributes:
        rows: The rows, with one column for each role that was found.
        description: The format, the column of each role and the row counts. JSON-serializable.
        reading: The dump of the `InferredSchema`, for a later call's `like`. JSON-serializable.
        files: The non-empty data files, excluding those of tables.
        source_names: The names of their sources, oldest first.
        skipped_paths: The files and directories that are neither data nor hidden.
    """

    rows: SourceRows
    description: dict[str, Any]
    reading: dict[str, Any]
    files: list[Location]
    source_names: list[str]
    skipped_paths: list[str]


def read_source(
    backend: Backend,
    source: SourceName,
    options: ReadOptions | None = None,
    *,
    like: SchemaRecord = None,
    allow_empty: bool = False,
    allow_missing_columns: bool = False,
    include_uris: Collection[str] | None = None,
    select_files: FileSelector | None = None,
    table_version: int | None = None,
    with_sources: bool = False,
    keep_on_driver: bool = True,
    roles: tuple[str, ...] = RATING_ROLES,
    is_catalogue: bool = False,
    find_stored_ids: StoredIdLookup | None = None,
) -> ValidatedSource:
    """Read and validate a source.

    Args:
        backend: Provides the file systems, and runs the parsers.
        source: A file, a directory, a glob, a table or a MovieLens name.
        options: The read options. Unset ones are inferred.
        like: The `reading` of an earlier source, to read this one consistently with it.
        allow_empty: Whether a source with no rows is valid.
        allow_missing_columns: Whether the rating, weight and timestamp may be absent or ambiguous,
            as in pairs to score.
        include_uris: The URIs of the files to read, if not all files of the source.
        select_files: Given the listed files and tables, returns those to read.
        table_version: The version of a Delta directory to read, if not the latest.
        with_sources: Whether the caller reconciles the sources. If there are several, all rows
            are then returned, with their index in `source_names` as `SOURCE_INDEX_COLUMN`.
            Otherwise the rows that overlapping sources share are returned once.
        keep_on_driver: With Spark, whether to keep rows that fit on the driver as an Arrow table,
            which takes no Spark query. `LocalBackend` always keeps them.
        roles: The roles to read. The first two are required.
        is_catalogue: Whether to read all other columns too, as features.
        find_stored_ids: For `user_lists.read_user_list`, which documents it.

    Returns:
        The valid rows, and how they were read.

    Raises:
        SparkRequiredError: Only Spark can read the source, and `backend` is local.
        InputError: The source is missing, unreadable or ambiguous, or has invalid rows.
    """
    source_name = os.fspath(source)
    previous_schema = InferredSchema(**like or {})
    options = previous_schema.complete_options(options or ReadOptions())
    request = ReadRequest(
        roles, options, previous_schema, allow_missing_columns, is_catalogue, find_stored_ids
    )
    reader = get_distributed_reader(backend)
    with reader.wrap_errors(source_name) if reader else nullcontext():
        listing = resolve_source(
            backend,
            source_name,
            is_table=options.format == "table",
            select_titles=is_catalogue or roles == TITLE_ROLES,
        )
        files = _select_included_files(source_name, listing.files, include_uris)
        files = select_files(files) if select_files else files
        files = [located for located in files if located.file.size or located.file.table_format]
        source_names = list(group_sources(files))
        # Other inputs are sets of ids or of catalogue rows, which a repeated row does not change.
        with_source_index = len(source_names) > 1 and request.required_roles == ID_ROLES
        files = _prepare_files(files, source_names if with_source_index else [], table_version)
        scans = create_scans(reader, files, request)
        parsers = [parser for scan in scans for parser in scan.parsers]
        found_roles = get_common_roles(parsers) or request.required_roles
        validated, day_first = _validate_scans(reader, scans, options.day_first, keep_on_driver)
        statistics = validated.statistics
        _require_valid_rows(source_name, statistics, request, allow_empty)
        rows = validated.get_rows(found_roles, with_source_index)
        row_count = statistics.valid_row_count
        if with_source_index and not with_sources:
            # Imported lazily, because it loads SciPy, which a single source does not need.
            from spark_cf.io.source_overlap import merge_sources

            rows, row_count = merge_sources(rows, source_names, row_count)
        rows.has_zoneless_times = statistics.has_zoneless_times

    locations = [location for location, file in files if not file.table_format]
    description = describe_source(
        source_name, scans, found_roles, len(locations), statistics, row_count
    )
    _LOGGER.info("%s", format_summary(description, statistics, listing.skipped_paths))
    schema = build_inferred_schema(parsers, request, day_first)
    return ValidatedSource(
        rows, description, schema.model_dump(), locations, source_names, listing.skipped_paths
    )


def read_pairs(
    backend: Backend,
    source: SourceName,
    options: ReadOptions | None = None,
    like: SchemaRecord = None,
) -> SourceRows:
    """Read the columns user and item of `source`, which may be empty."""
    return _read_roles(backend, source, ID_ROLES, options, like).rows


def read_ids(
    backend: Backend,
    source: SourceName,
    options: ReadOptions | None = None,
    side: Literal["user", "item"] = "user",
    like: SchemaRecord = None,
) -> SourceRows:
    """Read the distinct ids of a list or table, which may be empty, into the column `side`."""
    if side not in ID_ROLES:
        raise create_unknown_name_error("side", side, ID_ROLES)
    return _read_roles(backend, source, (side,), options, like).rows.distinct()


def read_titles(
    backend: Backend, source: SourceName, options: ReadOptions | None = None
) -> SourceRows:
    """Read the columns item and title of `source`, with one row for each item."""
    titles = read_source(backend, source, options, keep_on_driver=False, roles=TITLE_ROLES)
    return titles.rows.aggregate_min("item", "title")


def read_catalogue(
    backend: Backend, source: SourceName, item_column: str, like: SchemaRecord = None
) -> SourceRows:
    """Read the item ids into `item_column`, and every other column under its own name.

    A feature that is also named `item_column` gets a trailing underscore.
    """
    rows = read_source(backend, source, like=like, roles=("item",), is_catalogue=True).rows
    columns = {item_column: "item"}
    for role in rows.columns[1:]:
        name = role.removeprefix(FEATURE_PREFIX)
        if name.lower() == item_column.lower():
            name += "_"
        while name in columns:
            name += "_"
        columns[name] = role
    return rows.select(columns)


def read_baskets(
    backend: Backend, source: SourceName, like: SchemaRecord = None, with_timestamps: bool = True
) -> SourceRows:
    """Read the columns basket, item and, if present and requested, timestamp. May be empty."""
    rows = read_source(
        backend,
        source,
        ReadOptions(user_col=BASKET_COLUMN),
        like=like,
        allow_empty=True,
        allow_missing_columns=True,
        keep_on_driver=False,
        roles=(*ID_ROLES, "timestamp") if with_timestamps else ID_ROLES,
    ).rows
    return rows.select({BASKET_COLUMN if role == "user" else role: role for role in rows.columns})


def read_rule(backend: Backend, source: SourceName, like: SchemaRecord = None) -> SourceRows:
    """Read an allow or block list: items, or pairs if `source` has a user or basket column."""
    items = _read_roles(backend, source, ("item",), None, like)
    other_columns = items.description["ignored_columns"]
    if BASKET_COLUMN in map(str.lower, other_columns):
        return read_baskets(backend, source, like, with_timestamps=False)
    pair_request = ReadRequest(ID_ROLES, ReadOptions(), InferredSchema(**like or {}))
    if "user" in pair_request.match_roles(other_columns) or get_positional_name(0) in other_columns:
        return read_pairs(backend, source, like=like)
    if owner_column := next(filter(is_owner_column, other_columns), None):
        raise InputError(
            f"{source} has the column '{owner_column}'. For a rule per user or per basket, name it "
            "'user' or 'basket'. For a rule that applies to all users, remove it."
        )
    return items.rows.distinct()


def _read_roles(
    backend: Backend,
    source: SourceName,
    roles: tuple[str, ...],
    options: ReadOptions | None,
    like: SchemaRecord,
) -> ValidatedSource:
    return read_source(
        backend, source, options, like=like, allow_empty=True, keep_on_driver=False, roles=roles
    )


def _select_included_files(
    source_name: str, files_by_uri: dict[str, LocatedFile], include_uris: Collection[str] | None
) -> list[LocatedFile]:
    uris = list(files_by_uri) if include_uris is None else sorted(set(include_uris))
    if unknown_uris := set(uris) - files_by_uri.keys():
        raise InputError(f"{min(unknown_uris)} is not among the data files of {source_name}.")
    return [files_by_uri[uri] for uri in uris]


def _prepare_files(
    files: list[LocatedFile], source_names: list[str], table_version: int | None
) -> list[LocatedFile]:
    """Set each file's index in `source_names`, and any `table_version` of a Delta table."""
    source_indices = {name: index for index, name in enumerate(source_names)}

    def prepare_file(file: SourceFile) -> SourceFile:
        if table_version is not None and file.table_format == "delta":
            file = replace(file, table_version=table_version)
        return replace(file, source_index=source_indices.get(file.source_name))

    return [LocatedFile(location, prepare_file(file)) for location, file in files]


def _validate_scans(
    reader: DistributedReader | None,
    scans: list[Scan],
    day_first: bool | None,
    keep_on_driver: bool,
) -> tuple[ValidatedScan, bool | None]:
    """Validate `scans`, and return the result and the explicit or inferred `day_first`.

    The first pass assumes that the day is first. It is repeated if the dates show otherwise.
    """
    validated = ValidatedScan(reader, scans, day_first is not False, keep_on_driver)
    if day_first is None:
        day_first = _infer_day_first(validated.statistics.date_order_examples)
        if day_first is False:
            validated = ValidatedScan(reader, scans, day_first, keep_on_driver)
    return validated, day_first


def _infer_day_first(date_order_examples: dict[str, str]) -> bool | None:
    """Infer the date order from a day above 12, anywhere in the column."""
    has_day_first = "day" in date_order_examples
    has_month_first = "month" in date_order_examples
    if has_day_first != has_month_first:
        return has_day_first
    if "either" in date_order_examples:
        raise InputError(
            f"The dates, such as {date_order_examples['either']!r}, do not show whether the day or "
            "the month comes first. Set --day-first (day_first=True), --no-day-first "
            f"(day_first=False) or {format_option('date_format')}."
        )
    return None


def _require_valid_rows(
    source_name: str, statistics: ParseStatistics, request: ReadRequest, allow_empty: bool
) -> None:
    valid_count = statistics.valid_row_count
    invalid_count = statistics.invalid_row_count
    # In a list of ids to delete, any other invalid row may have an id that must be deleted.
    can_drop_rows = request.find_stored_ids is None or all(
        error.is_missing_id for error in statistics.error_counts
    )
    if invalid_count and not (request.options.drop_bad_rows and can_drop_rows and valid_count):
        common_errors = statistics.error_counts.most_common(_MAX_ERROR_EXAMPLES)
        examples = ". ".join(statistics.error_examples[error] for error, _ in common_errors)
        noun = "row" if invalid_count == 1 else "rows"
        message = (
            f"{source_name} has {invalid_count:,} bad {noun} in {valid_count + invalid_count:,}. "
            f"{examples}."
        )
        if can_drop_rows and _should_suggest_dropping(statistics):
            message += f" Correct the data, or use {format_option('drop_bad_rows')}."
        raise InputError(message)
    if not valid_count and not allow_empty:
        raise InputError(f"{source_name} has no rows.")


def _should_suggest_dropping(statistics: ParseStatistics) -> bool:
    """Return False if an option would make the rows valid, or the dialect is probably wrong."""
    error_counts = statistics.error_counts
    if not statistics.valid_row_count or any(error.is_fixed_by_option for error in error_counts):
        return False
    malformed_count = sum(count for error, count in error_counts.items() if not error.is_missing_id)
    max_malformed_count = max(1, statistics.valid_row_count // _MIN_VALID_ROWS_PER_MALFORMED_ROW)
    return malformed_count <= max_malformed_count
