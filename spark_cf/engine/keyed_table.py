"""Tables with one row per user or per item, range-partitioned by key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from spark_cf.engine import columns
from spark_cf.engine.backend import Backend
from spark_cf.engine.columns import Columns
from spark_cf.engine.iteration import (
    Aggregator,
    IterationResult,
    PartitionSummary,
    add_terms,
    summarise_partition,
)
from spark_cf.engine.partitioned import Broadcast, LocalPartitioned, Partitioned, PartitionIndices

EntityType = Literal["user", "item"]
ENTITY_TYPES: tuple[EntityType, EntityType] = ("user", "item")

# For each task, chunks that contain the rows it requested. Pass them to `columns.lookup_rows`.
FetchedRows = Partitioned[list[Columns]] | Broadcast[list[Columns]]

# With more partitions, aggregates are reduced on the workers in a separate job instead of being
# sent to the driver one partition at a time.
_MAX_AGGREGATED_PARTITIONS = 512


@dataclass(frozen=True)
class RangePartitioner:
    """How the keys of one entity type are partitioned, and where its tables are stored.

    Attributes:
        backend: Runs the tasks.
        range_bounds: Partition p has the keys in [range_bounds[p − 1], range_bounds[p]).
        on_driver: Whether tables are stored on the driver and broadcast to tasks.
        collects_to_driver: Whether the rows that all tasks produce for this entity type fit on
            the driver at once. They are then merged there, which saves a shuffle.
    """

    backend: Backend
    range_bounds: np.ndarray
    on_driver: bool
    collects_to_driver: bool = False

    @property
    def partition_count(self) -> int:
        return len(self.range_bounds) + 1

    def create_table(self, partitions: Partitioned[Columns]) -> KeyedTable:
        """Compute and persist `partitions`, which must follow `range_bounds`."""
        return KeyedTable(self, self.backend.persist_at(partitions, self.on_driver))

    def cache_iteration(
        self,
        partitions: Partitioned[tuple[Columns, tuple]],
        aggregators: Sequence[Aggregator] = (),
        validation_keys: Broadcast[np.ndarray] | None = None,
    ) -> KeyedTable:
        """Return the next state of an iteration as a table.

        Each of `partitions` is (rows, further arguments for `aggregators`). On the workers, the
        job that computes the table also computes its `iteration_result`. On the driver there is
        no job to save, so the table has none.
        """
        if self.on_driver:
            return self.create_table(partitions.map(itemgetter(0)))
        aggregators = _select_aggregators(aggregators, partitions)

        def attach_summary(partition: tuple, keys: np.ndarray | None = None) -> tuple:
            rows, extra_rows = partition
            return rows, summarise_partition(aggregators, rows, extra_rows, keys)

        state, collect_summaries = _cache_mapped(partitions, attach_summary, validation_keys)
        result = _create_result(aggregators, validation_keys, collect_summaries)
        return KeyedTable(self, state, iteration_result=result)

    def cache_iteration_with_sums(
        self,
        partitions: Partitioned[tuple[Columns, Columns, tuple]],
        destination: RangePartitioner,
        aggregators: Sequence[Aggregator],
        validation_keys: Broadcast[np.ndarray] | None,
    ) -> tuple[KeyedTable, Partitioned[Columns]]:
        """Do `cache_iteration` for tasks that also produce partial sums for `destination`.

        Each of `partitions` is (rows, partial sums, further arguments for `aggregators`). Return
        the table, and the partial sums, which are not yet partitioned by `destination`.
        """
        collects_sums = destination.collects_to_driver
        if self.on_driver:
            outputs = self.backend.persist_at(partitions.map(itemgetter(0, 1)), collects_sums)
            return self.create_table(outputs.map(itemgetter(0))), outputs.map(itemgetter(1))
        aggregators = _select_aggregators(aggregators, partitions)

        def attach_summary(partition: tuple, keys: np.ndarray | None = None) -> tuple:
            rows, partial_sums, extra_rows = partition
            summary = summarise_partition(aggregators, rows, extra_rows, keys)
            if collects_sums:
                return (rows, None), (summary, partial_sums)
            return (rows, partial_sums), (summary, None)

        state, collect_outputs = _cache_mapped(partitions, attach_summary, validation_keys)
        result = _create_result(
            aggregators, validation_keys, lambda: [summary for summary, _ in collect_outputs()]
        )
        table = KeyedTable(self, state.map(itemgetter(0)), iteration_result=result)
        outputs = LocalPartitioned(collect_outputs()) if collects_sums else state
        return table, outputs.map(itemgetter(1))

    def repartition(
        self,
        chunks: Partitioned[Iterable[Columns]],
        merge_function: Callable[[list], Columns] | None = None,
    ) -> Partitioned[Columns]:
        """Shuffle key-sorted `chunks`, partitioned in any way, into this partitioner's ranges.

        `merge_function` combines the chunks of one range. Without it, keys must be distinct.
        """
        range_bounds = self.range_bounds

        def split_chunks(partition: Iterable[Columns]) -> Iterator[tuple[int, Columns]]:
            for chunk in partition:
                yield from enumerate(columns.split_by_key_range(chunk, range_bounds))

        return chunks.shuffle(split_chunks, merge_function or _merge_distinct, self.partition_count)

    def shuffle_to_table(
        self,
        chunks: Partitioned[Columns],
        merge_function: Callable[[list], Columns],
        align_with: KeyedTable | None = None,
    ) -> KeyedTable:
        """Do `shuffle_rows`, and persist the result as a table."""
        return self.create_table(self.shuffle_rows(chunks, merge_function, align_with))

    def shuffle_rows(
        self,
        chunks: Partitioned[Columns],
        merge_function: Callable[[list], Columns],
        align_with: KeyedTable | None,
    ) -> Partitioned[Columns]:
        """Do `repartition` for one key-sorted chunk per partition.

        With `align_with`, the result has that table's keys, and zeros for those in no chunk.
        """
        if self.collects_to_driver:
            chunks = LocalPartitioned(chunks.collect())
        merged = self.repartition(chunks.map(lambda chunk: [chunk]), merge_function)
        if align_with is None:
            return merged
        return merged.map(
            lambda rows, reference_rows: columns.lookup_rows([rows], reference_rows["key"]),
            align_with.partitions,
        )


@dataclass(frozen=True)
class KeyedTable:
    """One row per user or per item, sorted by key. Tasks must not capture it: it holds the backend.

    In every method, `others` are tables with the same keys as this one.

    Attributes:
        partitioner: The key ranges and their location.
        partitions: The rows of each key range.
        projection: The columns to send to other tasks. None means all.
        iteration_result: Set if the workers computed the table in a training iteration.
    """

    partitioner: RangePartitioner
    partitions: Partitioned[Columns]
    projection: Sequence[str] | None = None
    iteration_result: IterationResult | None = None

    @property
    def broadcast(self) -> Broadcast[list[Columns]] | None:
        """All partitions as one broadcast value, or None if the table is on the workers."""
        return self.partitions.broadcast if isinstance(self.partitions, LocalPartitioned) else None

    def map(self, function: Callable[..., Columns], *others: KeyedTable) -> KeyedTable:
        """Return a table of the columns that `function(rows, *other_rows)` returns, and the key."""

        def map_with_keys(rows: Columns, *other_rows: Columns) -> Columns:
            return {"key": rows["key"]} | function(rows, *other_rows)

        mapped = self.partitions.map(map_with_keys, *(other.partitions for other in others))
        return self.partitioner.create_table(mapped)

    def join(self, *others: KeyedTable) -> KeyedTable:
        """Return the columns of all the tables. For a repeated name, the last table wins."""
        return self.map(columns.merge_columns, *others)

    def compute(self) -> KeyedTable:
        """Run this table's iteration now, and any earlier ones that are pending."""
        if self.iteration_result:
            self.iteration_result.collect_summaries()
        return self

    def persist(self) -> KeyedTable:
        """Return the table with its lineage truncated, so that it outlives its iteration."""
        return replace(self, partitions=self.partitions.persist())

    def filter(self, predicate: Callable[[Columns], np.ndarray]) -> KeyedTable:
        """Return the rows for which the mask `predicate(rows)` is true."""
        return self.map(lambda rows: columns.filter_rows(rows, predicate(rows)))

    def sum(self, function: Callable[..., tuple], *others: KeyedTable) -> tuple:
        """Add up, term by term, the tuple `function(rows, *other_rows)` of each partition."""
        terms = self.partitions.map(function, *(other.partitions for other in others))
        return terms.reduce(add_terms)

    def aggregate(self, aggregator: Aggregator, *others: KeyedTable) -> tuple:
        """Return the sum from `iteration_result` if it has the aggregator's name, or compute it."""
        result = self.iteration_result
        if result and aggregator.name in result.aggregate_names:
            return result.get_aggregate(aggregator.name)
        return self.sum(aggregator.function, *others)

    def select(self, *names: str) -> KeyedTable:
        """Return a view that sends only the key and the columns `names` to other tasks.

        Tasks that map over the table's own partitions may still see the other columns.
        """
        if not isinstance(self.partitions, LocalPartitioned):
            return KeyedTable(self.partitioner, self.partitions, names)
        selected = [columns.select_columns(rows, names) for rows in self.partitions.collect()]
        return KeyedTable(self.partitioner, LocalPartitioned(selected))

    def lookup_rows(self, keys: np.ndarray) -> Columns:
        """Collect one row for each of the sorted `keys`, with zeros for unknown keys."""
        return columns.lookup_rows([self.collect_rows(keys)], keys)

    def collect_rows(self, keys: np.ndarray) -> Columns:
        """Collect the rows whose keys are among the sorted `keys`, omitting unknown keys."""
        if self.iteration_result and self.iteration_result.has_validation_rows(keys):
            return self.iteration_result.get_validation_rows()
        select_rows = partial(_select_rows, self.projection)
        return columns.concat_rows(self.partitions.map(select_rows, Broadcast(keys)).collect())

    def fetch_rows(self, requests: RowRequests) -> FetchedRows:
        """Deliver to each task the rows that it requests.

        A table on the driver is broadcast whole. One on the workers shuffles only those rows.
        """
        if broadcast := self.broadcast:
            return broadcast
        projection = self.projection

        def create_responses(rows: Columns, routes: list[tuple[int, np.ndarray]]) -> Any:
            return ((requester, _select_rows(projection, rows, keys)) for requester, keys in routes)

        responses = self.partitions.map(create_responses, requests.routes)
        return responses.shuffle(iter, list, requests.source.partition_count)

    def fetch_item_rows(self, interactions: Partitioned) -> FetchedRows:
        """Do `fetch_rows` for the column keys of each `CooMatrix` in `interactions`."""
        return self.fetch_rows(
            RowRequests(interactions, lambda matrix: matrix.column_labels["key"], self.partitioner)
        )


@dataclass(frozen=True)
class EntityTables:
    """A user table and an item table. Each method applies `KeyedTable`'s to both."""

    users: KeyedTable
    items: KeyedTable

    def __iter__(self) -> Iterator[KeyedTable]:
        return iter((self.users, self.items))

    def __getitem__(self, entity: EntityType) -> KeyedTable:
        return self.users if entity == "user" else self.items

    def join(self, *others: EntityTables) -> EntityTables:
        return EntityTables(
            self.users.join(*(other.users for other in others)),
            self.items.join(*(other.items for other in others)),
        )

    def select(self, *names: str) -> EntityTables:
        return EntityTables(self.users.select(*names), self.items.select(*names))

    def persist(self) -> EntityTables:
        return EntityTables(self.users.persist(), self.items.persist())

    def map(self, function: Any, *others: EntityTables) -> EntityTables:
        """Map `function(entity_type, rows, *other_rows)` over both tables."""
        return EntityTables(
            self.users.map(partial(function, "user"), *(other.users for other in others)),
            self.items.map(partial(function, "item"), *(other.items for other in others)),
        )


@dataclass(frozen=True)
class RowRequests:
    """The rows that each partition of `source` needs from a table.

    Attributes:
        source: The requesting partitions.
        get_keys: Returns the sorted keys that one of them needs.
        partitioner: The table's partitioner.
    """

    source: Partitioned
    get_keys: Callable[[Any], np.ndarray]
    partitioner: RangePartitioner

    @cached_property
    def routes(self) -> Partitioned[list[tuple[int, np.ndarray]]]:
        """For each table partition, the (requesting partition, keys) pairs that it must answer.

        This is `OutBlock` in Spark's ALS. It is persisted, because every iteration reuses it.
        """
        get_keys = self.get_keys
        range_bounds = self.partitioner.range_bounds

        def split_request(partition: Any, requester: int) -> Any:
            keys = get_keys(partition)
            key_ranges = np.split(keys, np.searchsorted(keys, range_bounds))
            return enumerate((requester, key_range) for key_range in key_ranges)

        requests = self.source.map(split_request, PartitionIndices(self.source.partition_count))
        return requests.shuffle(iter, list, self.partitioner.partition_count).persist()


def _select_aggregators(
    aggregators: Sequence[Aggregator], partitions: Partitioned
) -> Sequence[Aggregator]:
    return aggregators if partitions.partition_count <= _MAX_AGGREGATED_PARTITIONS else ()


def _cache_mapped(
    partitions: Partitioned, function: Callable[..., tuple], keys: Broadcast[np.ndarray] | None
) -> tuple[Partitioned, Callable[[], list]]:
    mapped = partitions.map(function) if keys is None else partitions.map(function, keys)
    return mapped.cache_iteration()


def _create_result(
    aggregators: Sequence[Aggregator],
    validation_keys: Broadcast[np.ndarray] | None,
    collect_summaries: Callable[[], list[PartitionSummary]],
) -> IterationResult:
    names = frozenset(aggregator.name for aggregator in aggregators)
    keys = None if validation_keys is None else validation_keys.value
    return IterationResult(names, keys, collect_summaries)


def _merge_distinct(chunks: list[Columns]) -> Columns:
    return columns.sort_by_key(columns.concat_rows(chunks))


def _select_rows(projection: Sequence[str] | None, rows: Columns, keys: np.ndarray) -> Columns:
    if projection is not None:
        rows = columns.select_columns(rows, projection)
    return columns.filter_by_keys(rows, keys)
