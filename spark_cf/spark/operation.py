"""The context manager around every public operation on Spark."""

from collections.abc import Iterator
from contextlib import contextmanager

from spark_cf.engine.blas import limit_blas_threads
from spark_cf.errors import unwrap_input_errors
from spark_cf.spark.lifetime import wait_for_releases


@contextmanager
def operation_scope() -> Iterator[None]:
    """Limit BLAS to one thread, unwrap tasks' input errors, and on exit release unused caches."""
    try:
        with limit_blas_threads(), unwrap_input_errors():
            yield
    finally:
        wait_for_releases()
