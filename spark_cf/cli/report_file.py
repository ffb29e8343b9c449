"""The file that `--report` names. It gives a scheduler the exit code, which spark-submit hides."""

import json
from typing import Any

from spark_cf.errors import InputError
from spark_cf.files import Location

_REPORT_PREFIX = b'{\n "command": '


def write_report_file(file: Location, report: dict[str, Any]) -> None:
    """Write `report` to `file` as JSON, with `command` as the first key.

    Raises:
        InputError: If `file` exists and is neither empty nor an earlier report.
    """
    if file.exists() and not _is_replaceable(file):
        raise InputError(f"{file} exists and is not a report of spark-cf. Choose another path.")
    file.write_bytes(json.dumps({"command": report["command"]} | report, indent=1).encode())


def _is_replaceable(file: Location) -> bool:
    if file.stat().is_directory:
        return False
    return file.read_prefix(len(_REPORT_PREFIX)) in (_REPORT_PREFIX, b"")
