"""Summarizes how the files of a source were read: for reports, logs and later sources."""

from typing import Any

from spark_cf.errors import InputError
from spark_cf.io.input_splits import Scan
from spark_cf.io.options import InferredSchema, format_option
from spark_cf.io.parse_statistics import ParseStatistics
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.row_parser import RowParser, get_role_noun

_MAX_SKIPPED_EXAMPLES = 5


def get_common_roles(parsers: list[RowParser]) -> tuple[str, ...]:
    """Return the roles that all files have, or raise InputError if they differ."""
    file_by_roles = {tuple(parser.role_indices): parser.file_name for parser in parsers}
    if len(file_by_roles) > 1:
        details = "; ".join(
            f"{file_name} has {', '.join(roles)}" for roles, file_name in file_by_roles.items()
        )
        raise InputError(
            f"The files do not have the same columns: {details}. Read them separately, or exclude "
            f"a column by setting its option, such as {format_option('timestamp_col')}, to 'none'."
        )
    return next(iter(file_by_roles), ())


def describe_source(
    source_name: str,
    scans: list[Scan],
    roles: tuple[str, ...],
    file_count: int,
    statistics: ParseStatistics,
    row_count: int,
) -> dict[str, Any]:
    """Return the format, the column of each role and the row counts of a source."""
    parsers = [parser for scan in scans for parser in scan.parsers]
    unused_names = (name for parser in parsers for name in parser.unused_column_names)
    return {
        "source": source_name,
        "format": " and ".join(dict.fromkeys(scan.format for scan in scans)) or "csv",
        "files": file_count,
        "columns": {role: _join_column_names(parsers, role) for role in roles},
        "ignored_columns": list(dict.fromkeys(filter(None, unused_names))),
        "rows": row_count,
        "dropped_rows": statistics.invalid_row_count,
        "overlapping_rows": statistics.valid_row_count - row_count,
    }


def _join_column_names(parsers: list[RowParser], role: str) -> str:
    names = (parser.column_names[parser.role_indices[role]] for parser in parsers)
    return " or ".join(dict.fromkeys(names))


def build_inferred_schema(
    parsers: list[RowParser], request: ReadRequest, day_first: bool | None
) -> InferredSchema:
    """Merge the previous, inferred and explicit options, in ascending order of precedence."""
    previous_schema = request.previous_schema
    options = dict(previous_schema.options)
    for parser in parsers:
        inferred_options = {
            "decimal": parser.number_parser.inferred_decimal_mark,
            "time_unit": parser.timestamp_parser.unit,
            "day_first": day_first,
        }
        options |= {name: value for name, value in inferred_options.items() if value is not None}
    options |= request.options.model_dump(exclude_none=True, exclude={"drop_bad_rows"})
    return InferredSchema(
        options=options,
        names=parsers[0].column_names if parsers else previous_schema.names,
        roles=parsers[0].role_indices if parsers else previous_schema.roles,
        is_dated=any(parser.timestamp_parser.typical_seconds for parser in parsers),
    )


def format_summary(
    description: dict[str, Any], statistics: ParseStatistics, skipped_paths: list[str]
) -> str:
    """Return the log message that says how a source was read."""
    roles = ", ".join(
        f"{get_role_noun(role)} = '{name}'" for role, name in description["columns"].items()
    )
    clauses = ["Read {rows:,} rows of {format} from {source}: ".format(**description) + roles]
    if description["ignored_columns"]:
        clauses.append(f"ignored {', '.join(description['ignored_columns'])}")
    if statistics.invalid_row_count:
        example = min(statistics.error_examples.values())
        clauses.append(f"dropped {statistics.invalid_row_count:,} bad ({example})")
    if description["overlapping_rows"]:
        clauses.append(f"skipped {description['overlapping_rows']:,} that are also in another file")
    if skipped_paths:
        names = [path.rpartition("/")[2] for path in skipped_paths[:_MAX_SKIPPED_EXAMPLES]]
        clauses.append(f"skipped {len(skipped_paths):,} non-data paths ({', '.join(names)})")
    return "; ".join(clauses)
