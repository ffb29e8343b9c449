"""`Partitioned` for a classic session: an RDD with one value in each partition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from pyspark import RDD, SparkContext

from spark_cf.engine.partitioned import (
    Broadcast,
    LocalPartitioned,
    Partitioned,
    PartitionIndices,
    ShuffleMapFunction,
)
from spark_cf.spark import internals
from spark_cf.spark.caching import BroadcastHandle, CachedRDD, ResultAccumulator
from spark_cf.spark.remote_partitioned import PendingMap, RemotePartitioned, fuse_maps
from spark_cf.spark.worker import task_scope

T = TypeVar("T", covariant=True)
U = TypeVar("U")

# Every task receives the whole lineage, and Java serializes it recursively.
_MAX_LINEAGE_ITERATIONS = 16


class _ArgumentType(Enum):
    PARTITION_INDEX = auto()
    RDD_PARTITION = auto()  # The operand is the index of one of the zipped RDDs.
    BROADCAST_VALUE = auto()  # The operand is a broadcast of the argument.
    BROADCAST_PARTITION = auto()  # The operand is a broadcast of a list of all the partitions.


class _TaskArgument(NamedTuple):
    """Where a task finds one argument of its function."""

    argument_type: _ArgumentType
    operand: Any = None

    def resolve(self, partition_index: int, rdd_values: list) -> Any:
        match self.argument_type:
            case _ArgumentType.PARTITION_INDEX:
                return partition_index
            case _ArgumentType.RDD_PARTITION:
                return rdd_values[self.operand]
            case _ArgumentType.BROADCAST_VALUE:
                return self.operand.value
            case _ArgumentType.BROADCAST_PARTITION:
                return self.operand.value[partition_index]


class RDDPartitioned(RemotePartitioned[T]):
    """An RDD, with references that keep alive the caches and broadcasts that it reads.

    Args:
        rdd: Has one value in each partition.
        dependencies: The `RDDPartitioned` and `BroadcastHandle` objects that `rdd` reads.
        is_shuffle_output: Whether `rdd` reads shuffle files, to delete once it is computed.
    """

    def __init__(self, rdd: RDD, dependencies: tuple = (), is_shuffle_output: bool = False) -> None:
        self.rdd = rdd
        self.partition_count = rdd.getNumPartitions()
        self._dependencies = dependencies
        self._is_shuffle_output = is_shuffle_output
        self._lineage_iterations: int = max(
            (parent._lineage_iterations for parent in self._parents), default=0
        )
        self._cache: CachedRDD | None = None
        self._is_computed = False

    @staticmethod
    def from_partitioned(context: SparkContext, partitions: Partitioned[U]) -> RDDPartitioned[U]:
        """Return `partitions` as an RDD. Partitions on the driver are sent in a broadcast."""
        if isinstance(partitions, RDDPartitioned):
            return partitions
        index_rdd = context.parallelize(
            range(partitions.partition_count), partitions.partition_count
        )
        indices: RDDPartitioned = RDDPartitioned(_map_rdd(index_rdd, lambda _, values: values))
        return indices._map_partitions(lambda _, partition: partition, (indices, partitions))

    @staticmethod
    def _from_cache(cache: CachedRDD, dependencies: tuple = ()) -> RDDPartitioned:
        partitions: RDDPartitioned = RDDPartitioned(cache.rdd, dependencies)
        partitions._cache = cache
        return partitions

    @property
    def _parents(self) -> list[RDDPartitioned]:
        return [parent for parent in self._dependencies if isinstance(parent, RDDPartitioned)]

    def collect(self) -> list[T]:
        values = self.rdd.collect()
        self._mark_computed()
        return values

    def _map_partitions(self, function: Callable[..., U], inputs: tuple) -> RDDPartitioned[U]:
        sources, fused_function = fuse_maps(function, inputs)
        parents: list[RDDPartitioned] = []
        handles: list[BroadcastHandle] = []
        arguments: list[_TaskArgument] = []

        def add_broadcast(source: Broadcast, argument_type: _ArgumentType) -> None:
            handle = BroadcastHandle.get_or_create(self.rdd.context, source)
            handles.append(handle)
            arguments.append(_TaskArgument(argument_type, handle.broadcast))

        for source in sources:
            if isinstance(source, RDDPartitioned):
                arguments.append(_TaskArgument(_ArgumentType.RDD_PARTITION, len(parents)))
                parents.append(source)
            elif isinstance(source, PartitionIndices):
                arguments.append(_TaskArgument(_ArgumentType.PARTITION_INDEX))
            elif isinstance(source, Broadcast):
                add_broadcast(source, _ArgumentType.BROADCAST_VALUE)
            else:
                assert isinstance(source, LocalPartitioned)
                add_broadcast(source.broadcast, _ArgumentType.BROADCAST_PARTITION)
        is_zipped = len(parents) > 1

        def run_task(partition_index: int, elements: Iterable) -> Iterator[U]:
            for element in elements:
                rdd_values = element if is_zipped else [element]
                yield fused_function(
                    [argument.resolve(partition_index, rdd_values) for argument in arguments]
                )

        parent_rdds = [parent.rdd for parent in parents]
        input_rdd = internals.zip_sliced_rdds(parent_rdds) if is_zipped else parent_rdds[0]
        output_rdd = _map_rdd(input_rdd, run_task)
        result: RDDPartitioned[U] = RDDPartitioned(output_rdd, (*parents, *handles))
        result.pending_map = PendingMap(function, inputs)
        return result

    def shuffle(
        self,
        map_function: ShuffleMapFunction,
        reduce_function: Callable[[list], U],
        partition_count: int,
    ) -> Partitioned[U]:
        def run_map_task(source_index: int, partitions: Iterable[T]) -> Iterator:
            for partition in partitions:
                for target_index, message in map_function(partition):
                    yield int(target_index), (source_index, message)

        def run_reduce_task(_: int, records: Iterable[tuple]) -> Iterator[U]:
            # Spark fetches map outputs in any order, so sort by source index.
            yield reduce_function(
                [message for _, message in sorted(map(itemgetter(1), records), key=itemgetter(0))]
            )

        shuffled_rdd = _map_rdd(self.rdd, run_map_task).partitionBy(partition_count, int)
        reduced_rdd = _map_rdd(shuffled_rdd, run_reduce_task)
        return RDDPartitioned(reduced_rdd, (self,), is_shuffle_output=True)

    def map_cartesian(
        self, right: RDDPartitioned, pair_function: Callable[[Any, Any], U]
    ) -> Partitioned[U]:
        pair_rdd = internals.cross_sliced_rdds(self.rdd, right.rdd)
        result_rdd = _map_rdd(pair_rdd, lambda _, pairs: starmap(pair_function, pairs))
        return RDDPartitioned(result_rdd, (self, right))

    def persist(self) -> Partitioned[T]:
        if self._cache and not self._lineage_iterations:
            return self
        persisted, _ = self.persist_and_count()
        return persisted

    def persist_and_count(self) -> tuple[RDDPartitioned[T], int]:
        """Cache the RDD with a truncated lineage. Return it and its number of JVM elements."""
        cache = CachedRDD(self.rdd, keeps_lineage=False)
        element_count = cache.compute()
        self._mark_computed()
        return RDDPartitioned._from_cache(cache), element_count

    def cache_iteration(self) -> tuple[Partitioned, Callable[[], list]]:
        accumulator = ResultAccumulator(self.rdd)
        state_rdd = _map_rdd(self.rdd, accumulator.create_task_function())
        states: RDDPartitioned = RDDPartitioned(state_rdd, (self,))
        if self._lineage_iterations >= _MAX_LINEAGE_ITERATIONS:
            persisted_states = states.persist()
            results = accumulator.get_results()
            return persisted_states, lambda: results
        cache = CachedRDD(state_rdd, keeps_lineage=True)
        cached_states = RDDPartitioned._from_cache(cache, (states,))
        cached_states._lineage_iterations = self._lineage_iterations + 1

        def collect_results() -> list:
            if not cached_states._is_computed:
                cache.compute()
                cached_states._mark_computed()
            return accumulator.get_results()

        return cached_states, collect_results

    def _mark_computed(self) -> None:
        """Record that a job computed this RDD and its ancestors, and release intermediate data."""
        if self._is_computed:
            return
        for parent in self._parents:
            parent._mark_computed()
        if self._is_shuffle_output:
            self.rdd.cleanShuffleDependencies()
        if self._cache:
            self._dependencies = self._find_lineage_roots()
            self._is_computed = True

    def _find_lineage_roots(self) -> tuple:
        """Return the dependencies that recomputation needs if every iteration's cache is lost."""
        roots: list = []
        for dependency in self._dependencies:
            if isinstance(dependency, BroadcastHandle) or not dependency._dependencies:
                roots.append(dependency)
            else:
                roots.extend(dependency._find_lineage_roots())
        return tuple(dict.fromkeys(roots))

    def detach_finalizer(self) -> None:
        """Leave all releases to Spark's ContextCleaner, so a DataFrame can outlive this object."""
        if self._cache:
            self._cache.detach_finalizer()
        for dependency in self._dependencies:
            dependency.detach_finalizer()


def _map_rdd(rdd: RDD, function: Callable[[int, Any], Iterator]) -> RDD:
    """Apply `function` to each partition's index and elements, within `task_scope`."""

    def run_task(partition_index: int, elements: Iterable) -> Iterator:
        with task_scope():
            yield from function(partition_index, elements)

    return internals.map_with_sliced_output(rdd, run_task)
