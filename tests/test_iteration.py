"""Aggregates and validation rows that an iteration's job returns with its table."""

from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from spark_cf.engine import keyed_table
from spark_cf.engine.blocks import LOSS, sum_losses
from spark_cf.engine.iteration import Aggregator
from spark_cf.engine.keyed_table import RangePartitioner
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.partitioned import Broadcast, LocalPartitioned

VALIDATION_KEYS = np.array([2, 7, 11], np.uint64)
TOTAL_LOSS = 15


def run_iteration():
    """Return a two-partition table, computed by the code path that workers use."""
    partitioner = RangePartitioner(LocalBackend(), np.array([10], np.uint64), on_driver=False)
    partitions = [
        {"key": np.array([1, 2], np.uint64), "loss": np.array([1.0, 2.0])},
        {"key": np.array([11, 12], np.uint64), "loss": np.array([4.0, 8.0])},
    ]
    outputs = LocalPartitioned([(rows, ()) for rows in partitions])
    return partitioner.cache_iteration(outputs, [LOSS], Broadcast(VALIDATION_KEYS))


def test_aggregate_reads_iteration_result_by_name():
    function = Mock()
    assert run_iteration().aggregate(Aggregator(LOSS.name, function)) == (TOTAL_LOSS,)
    function.assert_not_called()


def test_aggregate_computes_sum_for_name_absent_from_iteration_result():
    row_count = Aggregator("row_count", lambda rows: (len(rows["key"]),))
    assert run_iteration().aggregate(row_count) == (4,)


def test_aggregate_computes_sum_separately_above_partition_limit(monkeypatch):
    monkeypatch.setattr(keyed_table, "_MAX_AGGREGATED_PARTITIONS", 1)
    table = run_iteration()
    assert not table.iteration_result.aggregate_names
    assert table.aggregate(LOSS) == table.sum(sum_losses) == (TOTAL_LOSS,)


@pytest.mark.parametrize(
    ("keys", "is_cached", "expected_losses"),
    [(VALIDATION_KEYS.copy(), True, [2, 0, 4]), (np.array([1, 12], np.uint64), False, [1, 8])],
)
def test_lookup_rows_uses_iteration_result_only_for_validation_keys(
    keys, is_cached, expected_losses
):
    table = run_iteration()
    assert table.iteration_result.has_validation_rows(keys) == is_cached
    assert_array_equal(table.lookup_rows(keys)["loss"], expected_losses)
