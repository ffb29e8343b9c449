"""Fixtures for the readers. Only `spark_backend`, and what depends on it, starts a JVM."""

from contextlib import contextmanager

import pytest

from spark_cf.engine.local_backend import LocalBackend
from spark_cf.io import readers
from spark_cf.io.options import ReadOptions


@pytest.fixture(scope="session")
def local_backend():
    return LocalBackend()


@pytest.fixture
def spark_backend(spark):
    from spark_cf.spark.sessions import get_backend

    return get_backend(spark)


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes below `tmp_path`, and returns the path."""

    def write_file(content, name="ratings.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_source(local_backend):
    """A function that reads a source in this process. Other keywords are read options."""

    def read_source(path, like=None, include_uris=None, **options):
        return readers.read_source(
            local_backend, path, ReadOptions(**options), like=like, include_uris=include_uris
        )

    return read_source


@pytest.fixture(scope="session")
def to_tuples():
    """A function that converts local `SourceRows` to tuples, in order."""

    def to_tuples(rows):
        return [tuple(row.values()) for row in rows.get_local_table().to_pylist()]

    return to_tuples


@pytest.fixture
def read_rows(read_source, to_tuples):
    """A function that returns the rows of a source as tuples."""

    def read_rows(path, like=None, **options):
        return to_tuples(read_source(path, like, **options).rows)

    return read_rows


@pytest.fixture
def parse_text(read_rows, write_file):
    """A function that returns the rows of a file with the given content as tuples."""

    def parse_text(content, like=None, **options):
        return read_rows(write_file(content), like, **options)

    return parse_text


@pytest.fixture
def override_conf(spark):
    """A context manager that sets a Spark property temporarily."""

    @contextmanager
    def override_conf(key, value):
        previous_value = spark.conf.get(key)
        spark.conf.set(key, value)
        try:
            yield
        finally:
            spark.conf.set(key, previous_value)

    return override_conf
