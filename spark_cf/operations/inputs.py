"""Maps the columns that the readers produce to the settings and columns that a model expects."""

import logging
from typing import Any

from spark_cf.errors import InputError
from spark_cf.io.options import InferredSchema, ReadOptions
from spark_cf.io.read_request import EVENT_ID_ROLE
from spark_cf.io.source_rows import SourceRows
from spark_cf.settings import Settings

logger = logging.getLogger("spark_cf")

# The readers name each column after its role. The setting names the model's column for that role.
_COLUMN_SETTING_BY_ROLE = {
    role: f"{role}Col" for role in ("user", "item", "rating", "timestamp", "weight", "event")
} | {EVENT_ID_ROLE: "eventIdCol"}
# A batch may lack these columns, in which case their values are null.
_NULLABLE_ROLES = ("rating", "timestamp")
# The settings that define what a column's values mean, and the roles that each applies to.
_ROLES_BY_VALUE_SETTING = {
    "counts": {"weight", "event"},
    "eventWeights": {"event"},
    "ratingRange": {"rating"},
}


def extract_column_options(
    read_options: ReadOptions, settings: dict[str, Any]
) -> tuple[ReadOptions, dict[str, Any]]:
    """Convert settings such as `userCol` to read options, and return the other settings too.

    In a job, such a setting selects a column of the input file. An explicit read option wins.
    """
    remaining_settings = dict(settings)
    column_options = {}
    for role, setting_name in _COLUMN_SETTING_BY_ROLE.items():
        if setting_name in remaining_settings:
            column_options[f"{role}_col"] = remaining_settings.pop(setting_name) or "none"
    overrides = column_options | read_options.model_dump(exclude_none=True)
    return read_options.with_overrides(overrides), remaining_settings


def inherit_event_id_column(
    read_options: ReadOptions, stored_schema: dict[str, Any] | None, stored_column: str | None
) -> ReadOptions:
    """Default `event_id_col` to a store's `eventIdCol`, `stored_column`, if it was fit in Python.

    That role is never inferred, and such a store has no schema that records its column.
    """
    has_recorded_roles = InferredSchema(**stored_schema or {}).roles
    if has_recorded_roles or read_options.event_id_col or not stored_column:
        return read_options
    return read_options.with_overrides({"event_id_col": stored_column})


def select_inherited_settings(
    stored_settings: dict[str, Any], columns: list[str]
) -> dict[str, Any]:
    """Return the stored settings that define the values of `columns`. A new training keeps them."""
    return {
        name: stored_settings[name]
        for name, roles in _ROLES_BY_VALUE_SETTING.items()
        if name in stored_settings and not roles.isdisjoint(columns)
    }


def add_event_settings(columns: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with any `eventIdCol`, and `eventCol` if it has `eventWeights`.

    Raises:
        InputError: If `eventWeights` is set and `columns` has no event column.
    """
    if EVENT_ID_ROLE in columns:
        settings = settings | {"eventIdCol": EVENT_ID_ROLE}
    has_event_column = "event" in columns
    if settings.get("eventWeights"):
        if not has_event_column:
            raise InputError(
                "eventWeights is set, but the input has no event column (--event-col)."
            )
        return settings | {"eventCol": "event"}
    if has_event_column:
        logger.warning(
            "The input has an event column and eventWeights is not set, so every event type has "
            "the same weight and excludes its item from the user's list. Set a weight for each "
            "type, as in --set 'eventWeights={view=1, buy=10}'."
        )
    return dict(settings)


def rename_to_model_columns(rows: SourceRows, settings: Settings) -> SourceRows:
    """Select the columns of `rows` under the names that `settings` gives them.

    Raises:
        InputError: If `rows` has event ids and the model was trained without them.
    """
    if EVENT_ID_ROLE in rows.columns and not settings.eventIdCol:
        raise InputError(
            "The model was trained without event ids, so its stored events have none. Omit "
            "--event-id-col, or pass it to train first."
        )
    role_by_column: dict[str, str | None] = {}
    for role, setting_name in _COLUMN_SETTING_BY_ROLE.items():
        column_name = getattr(settings, setting_name)
        if not column_name:
            continue
        if role in rows.columns:
            # Two settings may name one column, as ratingCol and weightCol can. The first wins.
            role_by_column[column_name] = role_by_column.get(column_name) or role
        elif role == EVENT_ID_ROLE or (role in _NULLABLE_ROLES and column_name != role):
            # Ingestion requires a column that was named explicitly.
            role_by_column[column_name] = None
    model_rows = rows.select(role_by_column)
    model_rows.has_zoneless_times = rows.has_zoneless_times
    return model_rows
