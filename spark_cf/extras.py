"""Lazy imports of the optional dependencies that spark-cf's extras install."""

from importlib import import_module
from types import ModuleType

from spark_cf.errors import SparkCFError


class MissingExtraError(SparkCFError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module_name: The top-level module to import, such as "faiss".
        extra: The extra of spark-cf that installs it.
        purpose: The feature that needs it, as the subject of the error message.

    Returns:
        The module.

    Raises:
        MissingExtraError: If the module is not installed. The message has the install command.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name != module_name:  # it is installed, and one of its own imports failed
            raise
        raise MissingExtraError(
            f"{purpose} requires the package '{module_name}', which is not installed. "
            f"Install it with `pip install 'spark-cf[{extra}]'`."
        ) from None
