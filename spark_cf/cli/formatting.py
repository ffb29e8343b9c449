"""Prints a command's result as human-readable tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_REDIRECTED_OUTPUT_WIDTH = 160
_MISSING_VALUE = "–"


def print_result(result: dict[str, Any]) -> None:
    """Print each list of records in `result` as a table, and then the other non-empty values."""
    console = Console()
    if not console.is_terminal:
        console.width = _REDIRECTED_OUTPUT_WIDTH
    summary_table = Table(box=None, show_header=False)
    for name, value in result.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            console.print(_build_record_table(value))
        elif value not in (None, [], {}):
            summary_table.add_row(name, _create_cell(value))
    if summary_table.rows:
        console.print(summary_table)


def _build_record_table(records: list[dict[str, Any]]) -> Table:
    columns = list(dict.fromkeys(key for record in records for key in record))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for record in records:
        table.add_row(*(_create_cell(record.get(column, _MISSING_VALUE)) for column in columns))
    return table


def _create_cell(value: Any) -> Text:
    # Rich would parse the brackets in a plain string, such as an id, as markup.
    return Text(_format_value(value))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            _format_entry(key, entry) for key, entry in value.items() if entry not in (None, [])
        )
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value)


def _format_entry(key: str, value: Any) -> str:
    text = _format_value(value)
    return f"{key} ({text})" if isinstance(value, dict) else f"{key} {text}"
