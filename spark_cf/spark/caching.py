"""Owners of a classic session's resources: cached RDDs, broadcasts and iteration results.

An iteration's state is cached with one replica and keeps its lineage, so Spark recomputes a lost
partition. Any other RDD has its lineage truncated: it is written to the checkpoint directory, or
cached with two replicas if there is none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

from pyspark import RDD, AccumulatorParam, SparkContext, StorageLevel

from spark_cf.engine.partitioned import Broadcast
from spark_cf.spark import internals
from spark_cf.spark.lifetime import register_finalizer
from spark_cf.spark.resources import is_local_master


def create_storage_level(is_replicated: bool) -> StorageLevel:
    """Return the deserialized MEMORY_AND_DISK level, with two replicas if `is_replicated`."""
    return StorageLevel(
        useDisk=True,
        useMemory=True,
        useOffHeap=False,
        deserialized=True,
        replication=2 if is_replicated else 1,
    )


class CachedRDD:
    """A persisted RDD, which is unpersisted when this object is garbage-collected."""

    def __init__(self, source: RDD, keeps_lineage: bool) -> None:
        context = source.context
        self.rdd = internals.wrap_in_union(source)
        needs_backup = not (keeps_lineage or is_local_master(context.master))
        checkpoint_directory = context.getCheckpointDir() if needs_backup else None
        is_replicated = needs_backup and not checkpoint_directory
        self.rdd.persist(create_storage_level(is_replicated))
        if checkpoint_directory:
            self.rdd.checkpoint()
        elif not keeps_lineage:
            self.rdd.localCheckpoint()
        release_rdd = internals.create_rdd_releaser(self.rdd, checkpoint_directory)
        self._finalizer = register_finalizer(self, release_rdd)

    def compute(self) -> int:
        """Run a job that fills the cache, and return the number of serialized elements."""
        return internals.count_in_jvm(self.rdd)

    def detach_finalizer(self) -> None:
        """Leave the release of the RDD to Spark's ContextCleaner."""
        self._finalizer.detach()


class BroadcastHandle:
    """A Spark broadcast, which is destroyed when this object is garbage-collected.

    In an iteration's lineage, it may outlive the driver's copy of its value.
    """

    def __init__(self, context: SparkContext, value: Any) -> None:
        self.broadcast = context.broadcast(value)
        self._finalizer = register_finalizer(self, self.broadcast.destroy)

    @staticmethod
    def get_or_create(context: SparkContext, source: Broadcast) -> BroadcastHandle:
        """Return the handle of `source`, broadcasting its value on first use."""
        if source.handle is None:
            source.handle = BroadcastHandle(context, source.value)
        return source.handle

    def detach_finalizer(self) -> None:
        """Leave the release of the broadcast to Spark's ContextCleaner."""
        self._finalizer.detach()


class _PartitionResultsParam(AccumulatorParam[dict | None]):
    """Merges dictionaries from partition index to result.

    A value of None closes the accumulator, because a recomputed partition resends its result.
    """

    def zero(self, value: dict | None) -> dict | None:
        return {}

    def addInPlace(self, value1: dict | None, value2: dict | None) -> dict | None:
        return None if value1 is None else value1 | (value2 or {})


class ResultAccumulator:
    """Collects the results from an RDD of (state, result) in the job that caches the states."""

    def __init__(self, pair_rdd: RDD) -> None:
        accumulator = pair_rdd.context.accumulator({}, _PartitionResultsParam())
        self._pair_rdd = pair_rdd
        self._accumulator = accumulator
        self._results: list[Any] = []
        # PySpark never unregisters an accumulator, so its value would leak.
        register_finalizer(self, lambda: setattr(accumulator, "value", None))

    def create_task_function(self) -> Callable[[int, Iterable], Iterator]:
        """Return a partition function that yields each state and accumulates its result."""
        accumulator = self._accumulator  # The function must not capture `self`.

        def extract_states(partition_index: int, pairs: Iterable) -> Iterator:
            for state, result in pairs:
                accumulator.add({partition_index: result})
                yield state

        return extract_states

    def get_results(self) -> list:
        """Return the results in partition order. The states must have been computed."""
        results_by_index = self._accumulator.value
        if results_by_index is not None:
            if len(results_by_index) < self._pair_rdd.getNumPartitions():
                # A task failed after caching its state, so its retry accumulated nothing.
                results_by_index = dict(enumerate(self._pair_rdd.map(itemgetter(1)).collect()))
            self._results = [results_by_index[index] for index in sorted(results_by_index)]
            self._accumulator.value = None
        return self._results
