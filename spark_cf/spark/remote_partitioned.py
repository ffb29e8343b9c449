"""The base class of partitions on Spark's workers, whether an RDD or a DataFrame holds them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

from spark_cf.engine.partitioned import Broadcast, LocalPartitioned, Partitioned, PartitionIndices

T = TypeVar("T", covariant=True)
U = TypeVar("U")

TaskInput = Partitioned | Broadcast

_MERGE_FAN_IN = 8
_MAX_DRIVER_REDUCE_PARTITIONS = 16  # More are first combined in groups on the workers.
_OUTPUT_NODE_ID = 0  # Every other node's id is the `id()` of an object.


class PendingMap(NamedTuple):
    """A `map` that has not run yet."""

    function: Callable
    inputs: tuple


class RemotePartitioned(Partitioned[T]):
    """Partitions that Spark's workers compute on demand."""

    pending_map: PendingMap | None = None

    def map_cartesian(self, right: Any, pair_function: Callable[[Any, Any], U]) -> Partitioned[U]:
        """Apply `pair_function` to every pair of a partition of `self` and one of `right`.

        The result for partitions p and q has the index p · right.partition_count + q.
        """
        raise NotImplementedError

    def reduce_cross_product(
        self,
        right: RemotePartitioned,
        pair_function: Callable[[Any, Any], Any],
        merge_function: Callable[[list], U],
    ) -> Partitioned[U]:
        """Implement `Backend.reduce_cross_product` as a tree of shuffles with a bounded fan-in."""
        results = self.map_cartesian(right, pair_function)
        results_per_partition = right.partition_count
        while results_per_partition > 1:
            group_count = math.ceil(results_per_partition / _MERGE_FAN_IN)
            target_indices = [
                left_index * group_count + result_index // _MERGE_FAN_IN
                for left_index in range(self.partition_count)
                for result_index in range(results_per_partition)
            ]
            records = results.map(
                lambda result, target_index: [(target_index, result)],
                LocalPartitioned(target_indices),
            )
            results = records.shuffle(iter, merge_function, self.partition_count * group_count)
            results_per_partition = group_count
        return results

    def reduce(self, combine: Callable[[T, T], T]) -> T:
        if self.partition_count <= _MAX_DRIVER_REDUCE_PARTITIONS:
            return super().reduce(combine)
        group_count = round(math.sqrt(self.partition_count))
        records = self.map(
            lambda partition, index: [(index % group_count, partition)],
            PartitionIndices(self.partition_count),
        )
        group_results = records.shuffle(iter, lambda group: reduce(combine, group), group_count)
        return reduce(combine, group_results.collect())


class _Call(NamedTuple):
    function: Callable
    argument_ids: list[int]


def fuse_maps(
    function: Callable[..., U], inputs: tuple
) -> tuple[list[TaskInput], Callable[[list], U]]:
    """Fuse `function` with the pending maps among `inputs`, to run in one Python worker.

    Returns:
        The distinct inputs that are not pending maps, and a function of a list of their values.
    """
    sources: dict[int, TaskInput] = {}
    calls: dict[int, _Call] = {}  # In topological order.

    def visit_node(node: TaskInput) -> int:
        node_id = id(node)
        if not (isinstance(node, RemotePartitioned) and node.pending_map):
            sources[node_id] = node
        elif node_id not in calls:
            argument_ids = list(map(visit_node, node.pending_map.inputs))
            calls[node_id] = _Call(node.pending_map.function, argument_ids)
        return node_id

    calls[_OUTPUT_NODE_ID] = _Call(function, list(map(visit_node, inputs)))
    return list(sources.values()), partial(_evaluate_calls, list(sources), calls)


def _evaluate_calls(source_ids: list[int], calls: dict[int, _Call], source_values: list) -> Any:
    values = dict(zip(source_ids, source_values, strict=True))
    for node_id, call in calls.items():
        values[node_id] = call.function(*map(values.get, call.argument_ids))
    return values[_OUTPUT_NODE_ID]
