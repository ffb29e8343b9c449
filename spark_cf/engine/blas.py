"""A limit on the BLAS thread pool of the driver process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_active_limits: list[Any] = []
_get_controller = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block.

    The driver's matrix products are small, and BLAS threads busy-wait after each one, which takes
    cores from the tasks.
    """
    with _lock:
        _active_limits.append(_get_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        # Last in, first out, so that overlapping blocks restore the caller's setting.
        with _lock:
            _active_limits.pop().restore_original_limits()
