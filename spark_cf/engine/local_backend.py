"""A backend that runs every task on threads of the current process, without Spark."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from spark_cf.engine.backend import Backend, ClusterResources
from spark_cf.engine.partitioned import DriverThreads, Partitioned

T = TypeVar("T")


def get_physical_memory() -> int:
    """Return the host's RAM in bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class LocalBackend(Backend):
    """A backend whose workers are the driver's threads, so that partitions never move."""

    shares_driver_disk = True

    def get_resources(self) -> ClusterResources:
        memory_bytes = get_physical_memory()
        return ClusterResources(
            core_count=DriverThreads.count,
            driver_bytes=memory_bytes,
            task_bytes=memory_bytes,
            task_heap_bytes=memory_bytes,
            broadcast_bytes=memory_bytes,
            driver_has_all_cores=True,
        )

    def parallelize(self, partitions: Partitioned[T]) -> Partitioned[T]:
        return partitions

    def reduce_cross_product(
        self,
        left: Partitioned,
        right: Partitioned,
        pair_function: Callable[[Any, Any], T],
        merge_function: Callable[[list], T],
    ) -> Partitioned[T]:
        def reduce_pairs(left_partition: Any) -> T:
            pair_results = [
                pair_function(left_partition, right_partition)
                for right_partition in right.collect()
            ]
            return merge_function(pair_results)

        return left.map(reduce_pairs)
