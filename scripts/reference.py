"""Write the tables of docs/reference.md from the declarations of settings and flags."""

import re
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.cli.options import COMMANDS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"


def _describe_field(field: Any) -> str:
    annotations = (field.annotation, *get_args(field.annotation))
    choices = [
        f"`{choice}`"
        for declaration in annotations
        if get_origin(declaration) is Literal
        for choice in get_args(declaration)
    ]
    return f"{field.description} {', '.join(choices)}".strip()


def _format_default(field: Any) -> str:
    return (
        "required" if field.is_required() else "" if field.default is None else f"`{field.default}`"
    )


def render_settings() -> str:
    algorithms_by_row: dict[str, list[str]] = {}
    for algorithm in ALGORITHMS.values():
        for name, field in algorithm.settings_class.model_fields.items():
            algorithms_by_row.setdefault(
                f"`{name}` | {_format_default(field)} | {_describe_field(field)}", []
            ).append(algorithm.name)
    rows = (
        f"| {row} | {'all' if len(names) == len(ALGORITHMS) else ', '.join(names)} |"
        for row, names in algorithms_by_row.items()
    )
    return "\n".join(["| Setting | Default | Meaning | For |", "|---|---|---|---|", *rows])


def render_commands() -> str:
    lines = []
    for name, declaration in COMMANDS.items():
        extra_flags = []
        if declaration.reads_ratings:
            extra_flags.append("the read options")
        if declaration.accepts_settings:
            extra_flags.append("`--set`")
        suffix = f" Also takes {' and '.join(extra_flags)}." if extra_flags else ""
        lines += [f"### {name}", "", f"{declaration.__doc__}{suffix}", ""]
        if declaration.model_fields:
            lines += ["| Flag | Default | Meaning |", "|---|---|---|"]
            for field_name, field in declaration.model_fields.items():
                flag = "--" + field_name.replace("_", "-")
                lines.append(f"| `{flag}` | {_format_default(field)} | {_describe_field(field)} |")
            lines += [""]
    return "\n".join(lines).strip()


def render_page() -> str:
    text = PAGE.read_text("utf-8")
    for marker, table in (("settings", render_settings()), ("commands", render_commands())):
        pattern = rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)"
        text = re.sub(pattern, lambda match, table=table: f"{match[1]}{table}\n{match[2]}", text)
    return text


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
