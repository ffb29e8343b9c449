"""Optimistic concurrency: a job that loses a write conflict starts again."""

import logging
from collections.abc import Callable
from typing import TypeVar

from spark_cf.errors import ConflictError

T = TypeVar("T")

_MAX_ATTEMPTS = 4

logger = logging.getLogger("spark_cf")


def retry_on_conflict(job: Callable[[], T]) -> T:
    """Call `job`, and call it again if a concurrent job publishes or prunes a version first.

    Raises:
        ConflictError: If every one of `_MAX_ATTEMPTS` attempts conflicts.
    """
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return job()
        except ConflictError:
            logger.info("A concurrent job modified the store. Starting again from its version.")
    return job()
