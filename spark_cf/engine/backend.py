"""The interface between the engine and the system that runs its tasks.

`engine.local_backend` implements it with threads, and `spark_cf.spark` with Spark.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.files import Location

T = TypeVar("T")


@dataclass(frozen=True)
class ClusterResources:
    """The cores and memory that an execution plan may use.

    Attributes:
        core_count: The number of tasks that can run at once.
        driver_bytes: The memory of the driver's Python process.
        task_bytes: The memory of one Python worker.
        task_heap_bytes: One task's fraction of the executor's JVM heap.
        broadcast_bytes: The size limit for a broadcast value.
        driver_has_all_cores: Whether the workers run on the driver's cores. If so, they add disk
            space but no computing capacity.
    """

    core_count: int
    driver_bytes: int
    task_bytes: int
    task_heap_bytes: int
    broadcast_bytes: int
    driver_has_all_cores: bool = False


class Backend(ABC):
    """Runs tasks, moves partitions between the driver and the workers, and resolves paths."""

    spark_version = ""  # Empty without Spark.
    shares_driver_disk: bool  # Whether workers can open the driver's local files.

    @abstractmethod
    def get_resources(self) -> ClusterResources:
        """Return the cores and memory that are available."""

    @abstractmethod
    def parallelize(self, partitions: Partitioned[T]) -> Partitioned[T]:
        """Return `partitions` on the workers, sending them there if they are on the driver."""

    @abstractmethod
    def reduce_cross_product(
        self,
        left: Partitioned,
        right: Partitioned,
        pair_function: Callable[[Any, Any], T],
        merge_function: Callable[[list], T],
    ) -> Partitioned[T]:
        """For each partition of `left`, merge its `pair_function` with every partition of `right`.

        `merge_function` receives results in the order of `right`, possibly a few at a time, so it
        must also accept its own results.
        """

    def locate(self, path: str | os.PathLike[str]) -> Location:
        """Resolve `path` on the file systems that this backend supports: by default, pyarrow's."""
        return Location.from_path(path)

    def persist_at(self, partitions: Partitioned[T], on_driver: bool) -> Partitioned[T]:
        """Compute `partitions` now, and keep them on the driver or on the workers."""
        if on_driver:
            return LocalPartitioned(partitions.collect())
        return self.parallelize(partitions).persist()

    def transfer(self, partitions: Partitioned[T], to_driver: bool) -> Partitioned[T]:
        """Move `partitions`, which may be as large as the event log, to the driver or workers."""
        return LocalPartitioned(partitions.collect()) if to_driver else self.parallelize(partitions)

    def colocate_with(self, partitions: Partitioned[T], other: Partitioned) -> Partitioned[T]:
        """Move large `partitions` to the workers if the task's `other` input is there."""
        if isinstance(other, LocalPartitioned):
            return partitions
        return self.transfer(partitions, to_driver=False)

    def iterate_partitions(self, partitions: Partitioned[T]) -> Iterable[T]:
        """Return the partitions in order, for a caller that needs only one at a time."""
        return partitions.collect()

    def enable_checkpoints(self, directory: Location) -> AbstractContextManager:
        """Return a context in which partitions that could be lost are also saved in `directory`."""
        return nullcontext()

    def can_access(self, location: Location) -> bool:
        """Return whether the workers can read and write `location`."""
        return True

    def write_parquet(self, tables: Partitioned[list[pa.Table]], directory: Location) -> None:
        """Write `tables` from the workers. Needed only if `shares_driver_disk` is false."""
        raise NotImplementedError

    def read_parquet(
        self, directory: Location, parse: Callable[[pa.Table], T]
    ) -> Partitioned[Iterable[T]]:
        """Read and `parse` `directory` on the workers. The counterpart of `write_parquet`."""
        raise NotImplementedError
