"""The options for reading a source, and the record of what was inferred from one."""

from __future__ import annotations

import codecs
import shlex
from collections.abc import Mapping
from typing import Any, Literal
from zoneinfo import available_timezones

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from spark_cf.errors import InputError, create_unknown_name_error

NO_COLUMN = "none"  # The value of a column option that disables its role.

_DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}
# These apply to a later source unconditionally. Other options are checked against its content.
_INHERITED_OPTIONS = ("encoding", "escape", "day_first", "time_zone")


def _create_column_field(content: str) -> Any:
    return Field(
        default=None, description=f"The column of {content}: a name, a number from 1, or 'none'."
    )


class ReadOptions(BaseModel):
    """Options for reading a source. An option that is None is inferred from the data."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    format: Literal["csv", "json", "parquet", "orc", "table"] | None = Field(
        default=None, description="The kind of source; csv stands for any delimited text."
    )
    delimiter: str | None = Field(
        default=None,
        min_length=1,
        description="What separates the fields, such as ';', '::' or 'tab'.",
    )
    header: bool | None = Field(
        default=None, description="Whether the text has a row of column names."
    )
    encoding: str | None = Field(
        default=None,
        description="The text's encoding, such as cp1252 or utf-16, if it is not UTF-8.",
    )
    multiline: bool | None = Field(
        default=None, description="Whether a record may span several lines."
    )
    escape: Literal['"', "\\"] | None = Field(
        default=None, description="What precedes a quote inside a quoted field."
    )
    user_col: str | None = _create_column_field("user ids")
    item_col: str | None = _create_column_field("item ids")
    rating_col: str | None = _create_column_field("ratings")
    timestamp_col: str | None = _create_column_field("times")
    event_col: str | None = _create_column_field("event kinds")
    weight_col: str | None = _create_column_field("weights")
    event_id_col: str | None = _create_column_field("event ids, which is never inferred")
    title_col: str | None = _create_column_field("titles in an item file")
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark. Giving it also allows thousands separators."
    )
    day_first: bool | None = Field(default=None, description="Whether 01/02/2024 is 1 February.")
    date_format: str | None = Field(
        default=None,
        description="A Spark datetime pattern for the times, such as 'dd/MM/yy HH:mm'.",
    )
    time_unit: Literal["s", "ms", "us", "ns", "spreadsheet"] | None = Field(
        default=None, description="What numeric times count: from 1970, or a spreadsheet's days."
    )
    time_zone: str | None = Field(
        default=None, description="The zone of times with none, such as Europe/Paris, if not UTC."
    )
    drop_bad_rows: bool = Field(
        default=False, description="Drop and count bad rows instead of stopping."
    )

    @field_validator("delimiter")
    @classmethod
    def _resolve_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter is None:
            return None
        if any(character in delimiter for character in '"\r\n'):
            raise ValueError("a delimiter cannot contain a quote or a line break")
        return _DELIMITER_ALIASES.get(delimiter, delimiter)

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)  # Unlike `codecs.lookup`, this rejects codecs such as "hex".
        except LookupError:
            raise ValueError("unknown text encoding") from None
        return codecs.lookup(encoding).name.removesuffix("-sig")

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, time_zone: str | None) -> str | None:
        if time_zone is not None and time_zone not in available_timezones():
            raise ValueError("unknown time zone; expected an IANA name such as Europe/Paris")
        return time_zone

    def get_column_option(self, role: str) -> str | None:
        """Return the option that selects the column for `role`, such as `user_col`."""
        return getattr(self, f"{role}_col")

    def with_overrides(self, overrides: Mapping[str, Any]) -> ReadOptions:
        """Return a validated copy.

        Args:
            overrides: New values by option name.

        Returns:
            These options, with `overrides` applied.

        Raises:
            InputError: An option name is unknown, or its value is invalid.
        """
        for name in overrides:
            if name not in ReadOptions.model_fields:
                raise create_unknown_name_error("read option", name, ReadOptions.model_fields)
        try:
            return ReadOptions(**{**self.model_dump(), **overrides})
        except ValidationError as error:
            details = error.errors()[0]
            option = format_option(str(details["loc"][0]))
            reason = details.get("ctx", {}).get("error", details["msg"])
            raise InputError(f"{option} cannot be {details['input']!r}: {reason}.") from None


class InferredSchema(BaseModel):
    """How a source was read, for reading later ones consistently. It holds no data values.

    Its dump is the public `Source.reading` and is stored in manifests, so field names are fixed.

    Attributes:
        options: The explicit options, and the inferred day order, decimal mark and time unit.
        names: The names of all columns: "column 1" and so on if there is no header.
        roles: The index in `names` of each role's column.
        is_dated: Whether the timestamps are dates or epoch times, rather than sequence numbers.
    """

    options: dict[str, Any] = {}
    names: list[str] = []
    roles: dict[str, int] = {}
    is_dated: bool = False

    def complete_options(self, options: ReadOptions) -> ReadOptions:
        """Fill the unset `options` with the recorded ones that apply to any file."""
        inherited = {
            name: value
            for name, value in self.options.items()
            if name in _INHERITED_OPTIONS or value == NO_COLUMN
        }
        return options.with_overrides(inherited | options.model_dump(exclude_none=True))

    def get_column_name(self, role: str) -> str:
        """Return the name of the column that had `role`, or "" if none had."""
        return self.names[self.roles[role]] if role in self.roles else ""


def format_option(name: str, value: object = None) -> str:
    """Format an option as both a flag and a keyword: `--user-col 2 (user_col=2)`."""
    flag = f"--{name.replace('_', '-')}"
    if value is None:
        return f"{flag} ({name}=)"
    return f"{flag} {shlex.quote(str(value))} ({name}={value!r})"


def format_column_option(role: str, value: object = None) -> str:
    """Format the option that selects the column for `role`."""
    return format_option(f"{role}_col", value)
