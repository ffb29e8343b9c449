"""The exceptions that spark-cf raises for expected failures, and helpers that create them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# Spark converts an exception in a task to text. This prefix identifies an InputError in it.
_INPUT_ERROR_MARKER = "[spark-cf] "
# Spark appends this to the message of its `raise_error` function.
_SQL_STATE_SUFFIX = " SQLSTATE: P0001"


class SparkCFError(Exception):
    """An expected failure. Its message is complete without a stack trace.

    Attributes:
        exit_code: The exit status of a command that fails with this error.
    """

    exit_code = 1


class InputError(SparkCFError, ValueError):
    """The input data or the settings are invalid."""

    exit_code = 2


class HeldError(InputError):
    """The data is readable but failed a quality check, so none of it was applied."""

    exit_code = 3


class DamageError(InputError):
    """Stored data is missing, or fails verification."""


class ConflictError(SparkCFError):
    """A concurrent writer changed the model store first, so nothing was published."""


def create_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name`, suggesting the closest of `valid_names`.

    `category` says what is being named, such as "setting". If no name is close, all are listed.
    """
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if close_matches := get_close_matches(name.lower(), names_by_lowercase, n=1):
        hint = f"Did you mean '{names_by_lowercase[close_matches[0]]}'?"
    else:
        hint = f"Choose from: {', '.join(names_by_lowercase.values())}."
    return InputError(f"Unknown {category} '{name}'. {hint}")


def mark_input_error(message: str) -> str:
    """Mark a `message` that a Spark task may raise, so that `unwrap_input_errors` recognises it."""
    return f"{_INPUT_ERROR_MARKER}{message}"


@contextmanager
def unwrap_input_errors() -> Iterator[None]:
    """Convert a Spark exception whose stack trace contains a marked message to an InputError."""
    try:
        yield
    except SparkCFError:
        raise
    except Exception as error:
        _, marker, remainder = str(error).partition(_INPUT_ERROR_MARKER)
        if not marker:
            raise
        message = remainder.splitlines()[0]
        raise InputError(message.removesuffix(_SQL_STATE_SUFFIX)) from None
