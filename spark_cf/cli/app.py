"""Builds the command line from `options`. Large libraries are imported only when a command runs."""

import atexit
import gc
import inspect
import sys
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from spark_cf.cli.config import ENGINE_OPTIONS, get_flag_fields, resolve_invocation
from spark_cf.cli.options import COMMANDS
from spark_cf.errors import SparkCFError

_GC_ALLOCATION_THRESHOLD = 200_000


def build_app() -> typer.Typer:
    """Return the Typer application, with one subcommand for each entry of `COMMANDS`."""
    app = typer.Typer(
        help="Collaborative filtering on Spark. Exit codes: 0 success, 2 invalid input or "
        "settings, 3 rejected or held by the quality gate, 1 any other failure.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in COMMANDS:
        _register_command(app, command)
    return app


def main(command: str | None = None) -> None:
    """Run `spark-cf` with the arguments in `sys.argv`.

    Args:
        command: The subcommand, for a spark-submit job whose arguments do not include it.

    Raises:
        SystemExit: Always, with the command's exit code.
    """
    # The libraries create long-lived objects. Scanning them during the imports, and again at exit,
    # would take a quarter of a small job's time.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    build_app()(arguments, prog_name="spark-cf")


def _register_command(app: typer.Typer, command: str) -> None:
    def handle_command(**flags: Any) -> None:
        raise typer.Exit(_run_command(command, flags))

    # Typer derives the flags from the function's signature and annotations.
    parameters = _build_parameters(command)
    handle_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    handle_command.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    app.command(command, help=COMMANDS[command].__doc__)(handle_command)


def _run_command(command: str, flags: dict[str, Any]) -> int:
    """Run `command` and return its exit code."""
    try:
        invocation = resolve_invocation(command, flags)
    except SparkCFError as error:
        print(f"Error: {error}", file=sys.stderr)
        if flags["report"]:
            from spark_cf.cli.runner import report_usage_error

            report_usage_error(command, flags["report"], error)
        return error.exit_code
    from spark_cf.cli.runner import run_invocation

    return run_invocation(invocation)


def _build_parameters(command: str) -> list[inspect.Parameter]:
    """Return a parameter for each flag of `command`, followed by those that all commands share."""
    options_class = COMMANDS[command]
    parameters = []
    for name, field in get_flag_fields(command).items():
        help_panel = None if name in options_class.model_fields else "Reading"
        parameters.append(_convert_field(name, field, help_panel))
    if options_class.accepts_settings:
        parameters.append(
            _create_parameter("set", list[str], "A model setting, as name=value. Repeatable.")
        )
    engine_help = f"Where to run. One of: {' '.join(ENGINE_OPTIONS)} (default: auto)"
    return [
        *parameters,
        _create_parameter("engine", str, engine_help),
        _create_parameter("config", str, "A TOML file with any of these flags."),
        _create_parameter("report", str, "A file for the result and the exit code, as JSON."),
        _create_parameter("json", bool, "Print the result as JSON.", "--json"),
        _create_parameter("verbose", bool, "Show Spark's log and stack traces.", "--verbose"),
    ]


def _convert_field(name: str, field: FieldInfo, help_panel: str | None) -> inspect.Parameter:
    """Return the parameter for a pydantic field. Pydantic, not Typer, validates the value."""
    value_type = field.annotation
    if get_origin(value_type) is not Literal and get_args(value_type):
        value_type = get_args(value_type)[0]  # T, from `T | None`
    description = field.description or ""
    if get_origin(value_type) is Literal:
        description += f" One of: {' '.join(get_args(value_type))}"
        value_type = str
    if field.is_required():
        description += " (required)"
    elif field.default not in (None, False):
        description += f" (default: {field.default})"
    return _create_parameter(name, value_type, description, help_panel=help_panel)


def _create_parameter(
    name: str, value_type: Any, description: str, *flag_names: str, help_panel: str | None = None
) -> inspect.Parameter:
    """Return an optional parameter. Its default is None, so that `--config` can supply a value."""
    option = typer.Option(
        None, *flag_names, help=description, show_default=False, rich_help_panel=help_panel
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=value_type | None
    )
