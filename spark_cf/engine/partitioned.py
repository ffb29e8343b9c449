"""A partitioned value, with the same operations on the driver and on the workers.

A task runs on the driver's threads if all its inputs are on the driver, and on the workers
otherwise. Small datasets therefore avoid Spark's stages without a second implementation of any
algorithm.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from operator import itemgetter
from typing import Any, Generic, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")

# Maps a partition to (target partition index, record) pairs.
ShuffleMapFunction = Callable[[Any], Iterable[tuple[int, Any]]]

# Between kernels, the threads contend for the global interpreter lock.
_MAX_DRIVER_THREADS = 8


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, thread_name_prefix="spark-cf")


# A forked process, such as a web server's worker, inherits the pools but not their threads.
os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


class DriverThreads:
    """The size of the driver's thread pool. A Spark backend lowers `count` to its core count."""

    max_count = min(_MAX_DRIVER_THREADS, os.cpu_count() or 1)
    count = max_count


class Broadcast(Generic[T]):
    """A value that every task receives whole."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.handle: Any = None  # Set by the backend when it first sends `value` to the workers.


class Partitioned(Generic[T]):
    """A sequence of partitions, like an RDD with one element in each partition."""

    partition_count: int

    def map(self, function: Callable[..., U], *others: Partitioned | Broadcast) -> Partitioned[U]:
        """Apply `function` to each partition and the corresponding partition of each of `others`.

        A `Broadcast` contributes its whole value. Evaluation is eager on the driver and lazy on
        the workers.
        """
        inputs = (self, *others)
        for task_input in inputs:
            if not isinstance(task_input, LocalPartitioned | Broadcast):
                return task_input._map_partitions(function, inputs)
        return self._map_partitions(function, inputs)

    def _map_partitions(self, function: Callable[..., U], inputs: tuple) -> Partitioned[U]:
        """Run `map` where this value is stored. `inputs` includes this value."""
        raise NotImplementedError

    def shuffle(
        self,
        map_function: ShuffleMapFunction,
        reduce_function: Callable[[list], U],
        partition_count: int,
    ) -> Partitioned[U]:
        """Redistribute the records that `map_function` yields into `partition_count` partitions.

        `reduce_function` receives one target partition's records, ordered by source partition.
        """
        raise NotImplementedError

    def reduce(self, combine: Callable[[T, T], T]) -> T:
        """Combine the partitions in a fixed order, so that floating-point sums are reproducible."""
        return reduce(combine, self.collect())

    def collect(self) -> list[T]:
        """Return all partitions on the driver."""
        raise NotImplementedError

    def persist(self) -> Partitioned[T]:
        """Compute the partitions now, store them, and truncate their lineage."""
        return self

    def cache_iteration(self) -> tuple[Partitioned, Callable[[], list]]:
        """Split (state, result) partitions into the cached states and a collector of the results.

        A backend may compute both in one job, when either is first needed. It may also keep the
        states' lineage, so call `persist` on a state that must outlive the iterations.
        """
        outputs = self.persist()
        collect_results = cache(lambda: outputs.map(itemgetter(1)).collect())
        return outputs.map(itemgetter(0)), collect_results


class LocalPartitioned(Partitioned[T]):
    """Partitions in a list on the driver, processed by its thread pool."""

    def __init__(self, values: list[T]) -> None:
        self.partition_count = len(values)
        self.broadcast = Broadcast(values)

    def collect(self) -> list[T]:
        return self.broadcast.value

    def _map_partitions(self, function: Callable[..., U], inputs: tuple) -> Partitioned[U]:
        argument_lists = [
            [task_input.value] * self.partition_count
            if isinstance(task_input, Broadcast)
            else task_input.collect()
            for task_input in inputs
        ]
        if self.partition_count == 1:
            return LocalPartitioned(list(map(function, *argument_lists)))
        thread_pool = _get_thread_pool(DriverThreads.count)
        return LocalPartitioned(list(thread_pool.map(function, *argument_lists)))

    def shuffle(
        self,
        map_function: ShuffleMapFunction,
        reduce_function: Callable[[list], U],
        partition_count: int,
    ) -> Partitioned[U]:
        records_by_target: list[list] = [[] for _ in range(partition_count)]
        for map_output in self.map(lambda partition: list(map_function(partition))).collect():
            for target_index, record in map_output:
                records_by_target[target_index].append(record)
        return LocalPartitioned(records_by_target).map(reduce_function)


class PartitionIndices(LocalPartitioned[int]):
    """Each partition's index. A backend supplies it to the task without sending any data."""

    def __init__(self, partition_count: int) -> None:
        super().__init__(list(range(partition_count)))


def collect_together(first: Partitioned, *others: Partitioned) -> list[list]:
    """Collect each argument in a single job, so that their common input is read only once."""
    zipped_partitions = first.map(lambda *partitions: partitions, *others).collect()
    return [list(partitions) for partitions in zip(*zipped_partitions, strict=True)]
