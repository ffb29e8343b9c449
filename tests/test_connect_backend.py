"""The paths of the Spark Connect backend that only large data reaches, with its limits lowered.

That backend also runs on a classic session, so these tests need no Spark Connect server.
"""

import numpy as np
import pyarrow as pa
import pytest

from spark_cf.engine.partitioned import Broadcast, LocalPartitioned
from spark_cf.spark import connect, dataframe_partitioned, transport

pytestmark = pytest.mark.slow

ARRAY_LENGTH = 50_000  # As float64, more than one chunk of a message.


@pytest.fixture
def backend(spark, monkeypatch):
    for module in (transport, dataframe_partitioned):
        monkeypatch.setattr(module, "MAX_REQUEST_BYTES", 500_000)
    monkeypatch.setattr(connect, "_MAX_FETCH_BYTES", 900_000)
    monkeypatch.setattr(connect, "MAX_DRIVER_RATINGS", 0)
    return connect.ConnectBackend(spark)


def test_map_uploads_inputs_over_request_limit_and_fetches_results_in_order(backend):
    arrays = [np.full(ARRAY_LENGTH, float(index)) for index in range(3)]
    offsets = np.random.default_rng(0).random((2, ARRAY_LENGTH))
    sums = backend.parallelize(LocalPartitioned(arrays)).map(
        lambda array, rows: array + rows[0], Broadcast(offsets)
    )
    expected = [array + offsets[0] for array in arrays]
    np.testing.assert_array_equal(list(backend.iterate_partitions(sums)), expected)


def test_read_chunks_merges_many_small_partitions_without_losing_rows(backend, spark):
    dataframe = spark.range(100, numPartitions=4 * backend.cores + 1)
    chunks = backend.read_chunks(dataframe, lambda table: table["id"].to_pylist())
    assert chunks.partition_count == backend.cores
    ids = [value for partition in chunks.collect() for chunk in partition for value in chunk]
    assert sorted(ids) == list(range(100))


def test_upload_tables_preserves_rows(backend):
    table = pa.table({"id": np.arange(2 * ARRAY_LENGTH)})
    (partition,) = backend.upload_tables([table], table.schema).collect()
    assert pa.concat_tables(partition).equals(table)
