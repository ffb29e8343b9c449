"""The training matrix as CSR blocks, by user or by item, and the tasks that run over them.

As in Spark's ALS, a block's rows are the *source* entities, whose factors a task computes, and its
columns are the *destination* entities, whose factors are fixed and are sent to the task.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from spark_cf.engine import columns
from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix, downcast_indices
from spark_cf.engine.iteration import Aggregator
from spark_cf.engine.keyed_table import KeyedTable, RangePartitioner, RowRequests
from spark_cf.engine.packing import pack_values
from spark_cf.engine.partitioned import Broadcast, Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.kernels.hashing import compute_group_offsets, draw_uniform

if TYPE_CHECKING:
    from scipy import sparse

# A longer row is trained on a weighted sample of this many entries. That bounds the input and the
# work of its task, and is far more than one vector needs.
MAX_ROW_ENTRIES = 250_000

T = TypeVar("T")
SourceTables = KeyedTable | tuple[KeyedTable, ...]  # A task sees a tuple's columns merged.
OptionalKeys = Broadcast[np.ndarray] | None


@dataclass(frozen=True)
class CsrBlock:
    """One partition of the training matrix, in compressed sparse row format.

    Attributes:
        row_keys: The sorted key of each row.
        column_keys: The sorted key of each column.
        indptr: Row r has the entries from indptr[r] up to indptr[r + 1].
        column_indices: Each entry's index in `column_keys`.
        values: Each entry's value, or None if the entries have no values.
        row_scale: Each row's inverse sampling rate: 1 unless it exceeded `MAX_ROW_ENTRIES`.
        holdout_indices: The sorted indices of the entries that are held out for validation.
    """

    row_keys: np.ndarray
    column_keys: np.ndarray
    indptr: np.ndarray
    column_indices: np.ndarray
    values: Any
    row_scale: np.ndarray
    holdout_indices: np.ndarray

    @staticmethod
    def from_coo(matrix: CooMatrix) -> CsrBlock:
        """Convert `matrix`, whose entries must be sorted by row."""
        row_keys = matrix.row_labels["key"]
        return CsrBlock(
            row_keys=row_keys,
            column_keys=matrix.column_labels["key"],
            indptr=matrix.compute_indptr(),
            column_indices=matrix.column_indices,
            values=matrix.values.get("value"),
            row_scale=matrix.row_labels.get("scale", np.ones(len(row_keys), np.float32)),
            holdout_indices=np.flatnonzero(matrix.values.get("held_out", ())),
        )

    def __reduce__(self) -> tuple:
        return CsrBlock, (
            self.row_keys,
            self.column_keys,
            self.indptr,
            self.column_indices,
            pack_values(self.values),
            self.row_scale,
            self.holdout_indices,
        )

    def to_coo(self) -> CooMatrix:
        """Invert `from_coo`, except that `row_scale` is dropped."""
        values = {} if self.values is None else {"value": self.values}
        values["held_out"] = np.zeros(len(self.column_indices), bool)
        values["held_out"][self.holdout_indices] = True
        return CooMatrix(
            {"key": self.row_keys},
            {"key": self.column_keys},
            self.compute_row_indices(),
            self.column_indices,
            values,
        )

    def to_scipy(self, values: np.ndarray) -> sparse.csr_array:
        """Return a SciPy matrix with this block's sparsity pattern and `values`."""
        from scipy import sparse  # Slow to import, and reading a manifest imports this module.

        return sparse.csr_array(
            (values, self.column_indices.astype(np.int32), self.indptr.astype(np.int32)),
            shape=(len(self.row_keys), len(self.column_keys)),
        )

    def compute_row_indices(self) -> np.ndarray:
        """Return each entry's index in `row_keys`."""
        row_count = len(self.row_keys)
        return np.repeat(downcast_indices(np.arange(row_count), row_count), np.diff(self.indptr))

    def count_row_entries(self) -> np.ndarray:
        """Return each row's entry count, scaled to its count before subsampling."""
        return np.diff(self.indptr).astype(np.float32) * self.row_scale

    def count_column_entries(self) -> np.ndarray:
        """Return each column's entry count in this block."""
        return np.diff(compute_group_offsets(self.column_indices, len(self.column_keys)))

    @cached_property
    def without_holdout(self) -> CsrBlock:
        """The block without its held-out entries, and with the same rows and columns."""
        if len(self.holdout_indices) == 0:
            return self
        is_training = np.ones(len(self.column_indices), bool)
        is_training[self.holdout_indices] = False
        return replace(
            self,
            indptr=self.indptr - np.searchsorted(self.holdout_indices, self.indptr),
            column_indices=self.column_indices[is_training],
            values=None if self.values is None else self.values[is_training],
            holdout_indices=self.holdout_indices[:0],
        )

    def with_rows(self, keys: np.ndarray) -> CsrBlock:
        """Insert empty rows so that `row_keys` equals `keys`, a sorted superset of it."""
        if len(keys) == len(self.row_keys):
            return self
        row_scale = np.ones(len(keys), np.float32)
        row_scale[np.searchsorted(keys, self.row_keys)] = self.row_scale
        indptr = np.r_[self.indptr[np.searchsorted(self.row_keys, keys)], self.indptr[-1]]
        return replace(self, row_keys=keys, indptr=indptr, row_scale=row_scale)


# Takes a block, one source row for each of its rows, and one destination row for each of its
# columns. It is the same whether those rows were broadcast or shuffled.
BlockTask = Callable[[CsrBlock, Columns, Columns], T]


def sum_losses(rows: Columns, *_: Columns) -> tuple:
    """Return the sum of the `loss` column, as the one term of an aggregate."""
    return (rows["loss"].sum(),)


LOSS = Aggregator("loss", sum_losses)


@dataclass(frozen=True)
class PartitionedBlocks:
    """All blocks of one orientation of the matrix.

    Attributes:
        requests: The blocks, and the destination rows that each needs.
        partitioner: The partitioner of the source entities.
        hide_holdout: Whether tasks see the blocks without their held-out entries.
        validation_keys: The source keys and the destination keys whose rows the driver reads
            after each iteration.
    """

    requests: RowRequests
    partitioner: RangePartitioner
    hide_holdout: bool = False
    validation_keys: tuple[OptionalKeys, OptionalKeys] = (None, None)

    @property
    def partitions(self) -> Partitioned[CsrBlock]:
        return self.requests.source

    def map_blocks(
        self, task: BlockTask[T], source: SourceTables, destination: SourceTables
    ) -> Partitioned[T]:
        """Run `task` on each block, with its rows of `source` and of `destination`."""
        hide_holdout = self.hide_holdout

        def run_task(block: CsrBlock, fetched_chunks: list[Columns], *tables: Columns) -> Any:
            source_rows = columns.merge_columns(*tables)
            if hide_holdout:
                block = block.without_holdout
            block = block.with_rows(source_rows["key"])
            return task(block, source_rows, columns.lookup_rows(fetched_chunks, block.column_keys))

        fetched_rows = _merge_tables(destination).fetch_rows(self.requests)
        source_partitions = [table.partitions for table in _as_tuple(source)]
        return self.partitions.map(run_task, fetched_rows, *source_partitions)

    def solve_rows(
        self,
        task: BlockTask[Columns],
        source: SourceTables,
        destination: KeyedTable,
        aggregators: Sequence[Aggregator] = (),
    ) -> KeyedTable:
        """Run one half-iteration: `task` returns new columns for the source rows.

        The same job evaluates `aggregators` on the new rows. Read them with `aggregate`.
        """

        def solve_block(block: CsrBlock, source_rows: Columns, destination_rows: Columns) -> tuple:
            return {"key": block.row_keys} | task(block, source_rows, destination_rows), ()

        outputs = self.map_blocks(solve_block, source, destination)
        source_keys, _ = self.validation_keys
        return self.partitioner.cache_iteration(outputs, aggregators, source_keys)

    def sum_by_column(
        self, task: BlockTask[Columns], source: SourceTables, destination: KeyedTable
    ) -> KeyedTable:
        """Return, for each row of `destination`, the sum over blocks of what `task` returns."""

        def sum_block(block: CsrBlock, source_rows: Columns, destination_rows: Columns) -> Columns:
            return {"key": block.column_keys} | task(block, source_rows, destination_rows)

        partial_sums = self.map_blocks(sum_block, source, destination)
        return destination.partitioner.shuffle_to_table(
            partial_sums, columns.sum_by_key, align_with=destination
        )

    def solve_and_sum(
        self,
        task: BlockTask[tuple[Columns, Columns]],
        source: SourceTables,
        destination: SourceTables,
        merge_function: Callable[[Columns, Columns], Columns] = lambda _, sums: sums,
        aggregators: Sequence[Aggregator] = (),
    ) -> tuple[KeyedTable, KeyedTable]:
        """Do `solve_rows` and `sum_by_column` in one job, and return both tables.

        `task` returns (new source columns, partial sums for the destination). The new destination
        columns are `merge_function(destination_rows, sums)`. `aggregators` receive the new source
        rows, followed by the rows of each `source` table except the first.
        """

        def solve_block(block: CsrBlock, source_rows: Columns, destination_rows: Columns) -> tuple:
            new_rows, partial_sums = task(block, source_rows, destination_rows)
            return {"key": block.row_keys} | new_rows, {"key": block.column_keys} | partial_sums

        def merge_sums(sums: Columns, destination_rows: Columns) -> tuple:
            return {"key": destination_rows["key"]} | merge_function(destination_rows, sums), ()

        destination = _merge_tables(destination)
        source_keys, destination_keys = self.validation_keys
        extra_partitions = [table.partitions for table in _as_tuple(source)[1:]]
        outputs = self.map_blocks(solve_block, source, destination).map(
            lambda output, *extra_rows: (*output, extra_rows), *extra_partitions
        )
        new_source, partial_sums = self.partitioner.cache_iteration_with_sums(
            outputs, destination.partitioner, aggregators, source_keys
        )
        sums = destination.partitioner.shuffle_rows(partial_sums, columns.sum_by_key, destination)
        new_destination = destination.partitioner.cache_iteration(
            sums.map(merge_sums, destination.partitions), validation_keys=destination_keys
        )
        return new_source, new_destination


def _as_tuple(tables: SourceTables) -> tuple[KeyedTable, ...]:
    return tables if isinstance(tables, tuple) else (tables,)


def _merge_tables(tables: SourceTables) -> KeyedTable:
    """Merge the columns of `tables`. Unlike `KeyedTable.join`, this does not persist the result."""
    first, *others = _as_tuple(tables)
    if not others:
        return first
    merged = first.partitions.map(columns.merge_columns, *(table.partitions for table in others))
    return KeyedTable(first.partitioner, merged)


class BlockMatrix:
    """The training matrix. Each orientation's blocks are built on first use, and then kept."""

    def __init__(
        self,
        plan: ExecutionPlan,
        entries: Partitioned[CooMatrix],
        item_counts: KeyedTable,
        validation_keys: tuple[np.ndarray, ...] = (),
    ) -> None:
        """Wrap `entries` without computing any blocks.

        Args:
            plan: Where the blocks are stored.
            entries: Partitioned by user and sorted by row. `value` and `held_out` are optional.
            item_counts: Each item's entry count, in the column `count`.
            validation_keys: The user keys and the item keys of the validation set, or nothing.
        """
        self._plan = plan
        self._entries = entries
        self._item_counts = item_counts
        self._validation_keys: tuple[OptionalKeys, OptionalKeys] = (None, None)
        if validation_keys:
            user_keys, item_keys = validation_keys
            self._validation_keys = (Broadcast(user_keys), Broadcast(item_keys))

    @cached_property
    def by_user(self) -> PartitionedBlocks:
        """The blocks whose rows are users."""

        def build_block(matrix: CooMatrix) -> CsrBlock:
            return CsrBlock.from_coo(_subsample_rows(matrix, np.diff(matrix.compute_indptr())))

        blocks = self._entries.map(build_block)
        return self._persist_blocks(blocks, self._plan.users, self._plan.items)

    @cached_property
    def by_item(self) -> PartitionedBlocks:
        """The blocks whose rows are items. Building them shuffles every entry."""
        long_row_counts = _collect_long_row_counts(self._item_counts)
        range_bounds = self._plan.items.range_bounds

        def transpose_block(block: CsrBlock) -> Iterator[tuple[int, CooMatrix]]:
            entry_counts = columns.lookup_rows([long_row_counts], block.column_keys)["count"]
            transposed = _subsample_rows(block.to_coo().transpose(), entry_counts)
            return transposed.sort_by_row().split_by_key_range(range_bounds)

        def build_block(chunks: list[CooMatrix]) -> CsrBlock:
            return CsrBlock.from_coo(CooMatrix.concat(chunks).sort_by_row())

        blocks = self.by_user.partitions.shuffle(
            transpose_block, build_block, self._plan.items.partition_count
        )
        return self._persist_blocks(blocks, self._plan.items, self._plan.users)

    def get_blocks(self, entity: str) -> PartitionedBlocks:
        """Return the blocks whose rows are `entity`: "user" or "item"."""
        return self.by_user if entity == "user" else self.by_item

    def get_user_blocks(self, hide_holdout: bool = False) -> PartitionedBlocks:
        """Return `by_user`, set up for validation if `hide_holdout` is true."""
        if not hide_holdout:
            return self.by_user
        return replace(self.by_user, hide_holdout=True, validation_keys=self._validation_keys)

    def get_item_blocks(self, hide_holdout: bool = False) -> PartitionedBlocks:
        """Return `by_item`, set up for validation if `hide_holdout` is true."""
        if not hide_holdout:
            return self.by_item
        user_keys, item_keys = self._validation_keys
        return replace(self.by_item, hide_holdout=True, validation_keys=(item_keys, user_keys))

    def _persist_blocks(
        self, blocks: Partitioned[CsrBlock], source: RangePartitioner, destination: RangePartitioner
    ) -> PartitionedBlocks:
        blocks = self._plan.persist_ratings(blocks)
        requests = RowRequests(blocks, attrgetter("column_keys"), destination)
        return PartitionedBlocks(requests, source)


def _collect_long_row_counts(entry_counts: KeyedTable) -> Columns:
    """Collect the rows of `entry_counts` whose `count` exceeds `MAX_ROW_ENTRIES`."""
    max_count = MAX_ROW_ENTRIES

    def select_long_rows(rows: Columns) -> Columns:
        counts = columns.select_columns(rows, ["count"])
        return columns.filter_rows(counts, rows["count"] > max_count)

    return columns.concat_rows(entry_counts.partitions.map(select_long_rows).collect())


def _subsample_rows(matrix: CooMatrix, entry_counts: np.ndarray) -> CooMatrix:
    """Sample about `MAX_ROW_ENTRIES` entries of each longer row, and record the row's `scale`.

    `entry_counts` has each row's count over all partitions. The sample depends only on the keys.
    """
    row_scale = np.maximum(1, entry_counts / MAX_ROW_ENTRIES).astype(np.float32)
    matrix = replace(matrix, row_labels=matrix.row_labels | {"scale": row_scale})
    if row_scale.max(initial=1) == 1:
        return matrix
    is_sampled = draw_uniform(matrix.compute_cell_keys()) * row_scale[matrix.row_indices] < 1
    return matrix.filter(is_sampled).drop_empty_labels()
