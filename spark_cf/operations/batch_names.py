"""Matches the values of `--accept`, `--replace`, `--set-aside` and `--drop-batch` to batches."""

from collections.abc import Collection, Iterable

from spark_cf.errors import InputError


def get_write_directory(batch_name: str) -> str | None:
    """Return the directory of the Spark write `batch_name`, or None for any other source."""
    directory, _, last_component = batch_name.rpartition("/")
    return directory if last_component.startswith("part-*") else None


def select_batch_names(
    flag_values: Iterable[str], batch_names: Collection[str], input_name: str
) -> set[str]:
    """Return the `batch_names` that `flag_values` refer to.

    Each value is a comma-separated list of the last components of a batch's name, or of the
    directory that contains the batch. A name may itself contain commas: the longest match wins.

    Raises:
        InputError: If a name matches no batch. The message quotes `input_name`.
    """
    selected_names: set[str] = set()
    for flag_value in flag_values:
        parts = flag_value.split(",")
        while parts:
            for part_count in range(len(parts), 0, -1):
                if matches := find_batch_names(",".join(parts[:part_count]).strip(), batch_names):
                    break
            else:
                raise InputError(f"No batch called '{parts[0].strip()}' is ready at {input_name}.")
            selected_names.update(matches)
            del parts[:part_count]
    return selected_names


def find_batch_names(suffix: str, batch_names: Collection[str]) -> list[str]:
    """Return the names that end in `suffix`, or else those whose directory does."""
    if not suffix.strip("/"):
        return []
    return [name for name in batch_names if _has_path_suffix(name, suffix)] or [
        name for name in batch_names if _has_path_suffix(name.rpartition("/")[0], suffix)
    ]


def _has_path_suffix(path: str, suffix: str) -> bool:
    return f"/{path}".endswith("/" + suffix.strip("/"))
