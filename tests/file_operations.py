"""Intercepts spark-cf's file-system operations, so that a test can pause or kill a process."""

import inspect
import threading
from functools import wraps

import pyarrow.parquet as pq

from spark_cf.files import Location

# Parquet files are read and written by path, after `Location` has provided their directory.
PARQUET_CLASSES = (pq.ParquetFile, pq.ParquetWriter)


def intercept_file_operations(callback):
    """Call `callback(operation, path)` before each operation. Use it only in a child process."""
    lock = threading.Lock()

    def wrap_method(owner, method_name, operation, path_index):
        method = getattr(owner, method_name)

        @wraps(method)
        def call_method(*arguments, **keywords):
            with lock:
                callback(operation, str(arguments[path_index]))
            return method(*arguments, **keywords)

        setattr(owner, method_name, call_method)

    for name, member in list(vars(Location).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            wrap_method(Location, name, name, path_index=0)
    for parquet_class in PARQUET_CLASSES:
        wrap_method(parquet_class, "__init__", parquet_class.__name__, path_index=1)
