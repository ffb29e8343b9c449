"""Finds the function of each command, and imports only the module that defines it.

A command function takes a `Job` and returns a result that can be serialised as JSON. Each module
maps command names to its functions in `COMMANDS`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_COMMANDS_BY_MODULE = {
    "training_commands": ("train", "retrain"),
    "update_command": ("update",),
    "list_commands": ("recommend", "similar", "explain", "predict"),
    "store_commands": ("rollback", "erase", "prune", "export"),
    "versions_command": ("versions",),
    "spark_commands": ("generate", "adopt"),
    "experiment_commands": ("demo", "evaluate", "compare", "tune"),
}
_MODULE_BY_COMMAND = {
    command: module for module, commands in _COMMANDS_BY_MODULE.items() for command in commands
}


def load_command(command: str) -> Callable[[Any], dict[str, Any]]:
    """Import and return the function that implements `command`."""
    return import_module(f"spark_cf.cli.{_MODULE_BY_COMMAND[command]}").COMMANDS[command]
