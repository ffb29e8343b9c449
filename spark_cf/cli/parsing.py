"""Parsers for flag values that hold several items."""

from math import isfinite

from spark_cf.errors import InputError


def split_names(text: str | None) -> list[str]:
    """Return the comma-separated names in `text`."""
    return [name.strip() for name in text.split(",")] if text else []


def parse_named_numbers(text: str, flag: str) -> dict[str, float | None]:
    """Parse text such as `a=2,b`, in which `b` has the value None. `flag` is for the error."""
    number_by_name = {}
    for assignment in text.split(","):
        name, separator, value = assignment.partition("=")
        number = parse_non_negative_number(value)
        if separator and number is None:
            raise InputError(f"{flag} takes a number after '{name}=', not '{value}'.")
        number_by_name[name.strip()] = number
    return number_by_name


def parse_non_negative_number(text: str) -> float | None:
    """Return the finite, non-negative number in `text`, as an int if it is integral; else None."""
    try:
        number = float(text)
    except ValueError:
        return None
    if not isfinite(number) or number < 0:
        return None
    return int(number) if number.is_integer() else number
