"""Setup and cleanup around spark-cf's code in a Spark Python worker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from spark_cf.errors import InputError, mark_input_error

_MIN_OBJECTS_TO_FREEZE = 10_000  # A collection traverses this many in one or two milliseconds.


def freeze_imported_objects() -> None:
    """Exclude the objects of imported libraries from later garbage collections.

    A worker runs a full collection after every task. Libraries load over several tasks, as kernels
    are first called, so every task calls this. It saves 35 to 100 ms a task: at least a sixth of a
    partitioned fit of 100,000 ratings, and nothing measurable at 10M
    (`python -m benchmarks.shortcuts`).
    """
    if len(gc.get_objects()) > _MIN_OBJECTS_TO_FREEZE:
        gc.freeze()


@contextmanager
def udf_scope() -> Iterator[None]:
    """Wrap a UDF call, marking any `InputError` so that the driver can raise it again."""
    freeze_imported_objects()
    try:
        yield
    except InputError as error:
        raise RuntimeError(mark_input_error(str(error))) from None


@contextmanager
def task_scope() -> Iterator[None]:
    """Wrap a whole task like `udf_scope`, and then return Arrow's free memory to the system."""
    with udf_scope():
        yield
    # Arrow's pool would retain the freed memory, where NumPy cannot reuse it.
    pa.default_memory_pool().release_unused()
