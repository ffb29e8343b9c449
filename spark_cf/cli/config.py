"""Resolves one command's options from a TOML file and the flags, which take precedence."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from spark_cf.cli.options import COMMANDS, Options
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.io.options import ReadOptions

ENGINE_OPTIONS = ("auto", "local", "spark")

_TABLE_KEYS = ("set", "spark")
_SHARED_KEYS = (*_TABLE_KEYS, "engine", "json", "verbose", "report")


@dataclass(frozen=True)
class Invocation:
    """A command with all its validated arguments.

    Attributes:
        command: A key of `COMMANDS`.
        options: An instance of the command's `Options` class.
        read_options: How to read the input files.
        settings: The model settings from `[set]` and `--set`.
        flag_setting_names: The names in `settings` that came from `--set`.
        spark_properties: The `[spark]` table, with full property names.
        engine: One of `ENGINE_OPTIONS`.
        as_json: Whether to print the result as JSON.
        verbose: Whether to show Spark's log and stack traces.
        report_path: The value of `--report`.
    """

    command: str
    options: Any
    read_options: ReadOptions
    settings: dict[str, Any]
    flag_setting_names: set[str]
    spark_properties: dict[str, str]
    engine: str
    as_json: bool
    verbose: bool
    report_path: str | None


def get_flag_fields(command: str) -> dict[str, FieldInfo]:
    """Return the fields of `command`'s options, and the read options if it accepts them."""
    options_class = COMMANDS[command]
    if options_class.reads_ratings:
        return options_class.model_fields | ReadOptions.model_fields
    return options_class.model_fields


def resolve_invocation(command: str, flags: dict[str, Any]) -> Invocation:
    """Merge `flags`, in which None means absent, with the file that `flags["config"]` names.

    Raises:
        InputError: If the file cannot be read, or a key or a value is invalid or missing.
    """
    flag_values = {name: value for name, value in flags.items() if value is not None}
    config_path = flag_values.pop("config", None)
    file_values = {} if config_path is None else _read_config_file(command, config_path)
    flag_settings = dict(map(_parse_setting, flag_values.pop("set", ())))
    settings = file_values.pop("set", {}) | flag_settings
    values = file_values | flag_values

    options = _validate_options(command, values)
    engine = values.get("engine", "auto")
    if engine not in ENGINE_OPTIONS:
        raise create_unknown_name_error("engine", str(engine), ENGINE_OPTIONS)
    read_values = {name: values[name] for name in ReadOptions.model_fields if name in values}
    return Invocation(
        command=command,
        options=options,
        read_options=ReadOptions().with_overrides(read_values),
        settings=settings if options.accepts_settings else {},
        flag_setting_names=set(flag_settings),
        spark_properties=dict(_flatten_properties(values.get("spark", {}))),
        engine=engine,
        as_json=bool(values.get("json")),
        verbose=bool(values.get("verbose")),
        report_path=str(values["report"]) if values.get("report") else None,
    )


def _validate_options(command: str, values: dict[str, Any]) -> Options:
    options_class = COMMANDS[command]
    option_values = {name: values[name] for name in options_class.model_fields if name in values}
    try:
        return options_class(**option_values)
    except ValidationError as error:
        details = error.errors()[0]
        flag = "--" + str(details["loc"][0]).replace("_", "-")
        if details["type"] == "missing":
            raise InputError(f"{command} needs {flag}, as a flag or in --config.") from None
        raise InputError(f"{flag} cannot be {details['input']!r}: {details['msg']}.") from None


def _read_config_file(command: str, path: str) -> dict[str, Any]:
    """Return the top-level values, overridden by those of the table named after `command`.

    The whole file is validated, including the tables of other commands.
    """
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the configuration {path}: {error}") from None
    command_tables = {
        name: document.pop(name) for name in COMMANDS if isinstance(document.get(name), dict)
    }
    all_flag_names = [flag_name for name in COMMANDS for flag_name in get_flag_fields(name)]
    shared_values = _normalise_table(document, all_flag_names, path)
    values_by_command = {
        name: _normalise_table(table, list(get_flag_fields(name)), path)
        for name, table in command_tables.items()
    }
    command_values = values_by_command.get(command, {})
    merged_tables = {
        key: shared_values.get(key, {}) | command_values.get(key, {}) for key in _TABLE_KEYS
    }
    return shared_values | command_values | merged_tables


def _normalise_table(table: dict[str, Any], flag_names: list[str], path: str) -> dict[str, Any]:
    """Return `table` with underscores for the hyphens in its keys, after validating the keys."""
    values = {key.replace("-", "_"): value for key, value in table.items()}
    valid_keys = [*flag_names, *_SHARED_KEYS]
    for key, value in values.items():
        if key not in valid_keys:
            error = create_unknown_name_error("key", key, [*valid_keys, *COMMANDS])
            raise InputError(f"{path}: {error}")
        if key in _TABLE_KEYS and not isinstance(value, dict):
            raise InputError(f"{path}: '{key}' must be a table, written [{key}].")
    return values


def _parse_setting(assignment: str) -> tuple[str, Any]:
    """Parse `name=value`, where the value is TOML or an unquoted string."""
    name, separator, value = map(str.strip, assignment.partition("="))
    if not separator:
        raise InputError(f"--set takes name=value, such as rank=64, not '{assignment}'.")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, None if value.lower() in ("", "none") else value


def _flatten_properties(table: dict[str, Any], prefix: str = "spark") -> Iterator[tuple[str, str]]:
    """Yield each Spark property and its value. TOML parses a bare dotted key as nested tables."""
    for name, value in table.items():
        is_full_name = prefix == "spark" and name.split(".")[0] == "spark"
        key = name if is_full_name else f"{prefix}.{name}"
        if isinstance(value, dict):
            yield from _flatten_properties(value, key)
        else:
            yield key, str(value).lower() if isinstance(value, bool) else str(value)
