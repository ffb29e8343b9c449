"""Step 2: truncated SVDs of the dense blocks R_ab, as parallel tasks.

A block with more than MAX_CHUNK_RATINGS is split by user into chunks. Each chunk yields a sketch:
its leading right singular vectors, scaled by their singular values. A small SVD of the sketches
gives the block's right vectors, and the block times those spans its left vectors.

Below, a `cell` is the flat grid index of a block R_ab, and a `block` is the engine's CsrBlock.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from spark_cf.algorithms.cluma.grid import (
    BlockGrid,
    ResidualMatrix,
    compute_grid_cells,
    compute_residuals,
)
from spark_cf.engine.blocks import CsrBlock
from spark_cf.engine.columns import Columns, lookup_rows, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables, KeyedTable
from spark_cf.kernels.hashing import argsort_groups, compute_group_offsets

# The column of shape (row, dense block of the row's cluster, block rank).
SINGULAR_VECTORS = "span"
MAX_CHUNK_RATINGS = 1_000_000

_SKETCH = "v"  # the column of a chunk's V diag(s)
_TASKS_PER_PARTITION = 4
_MAX_EXACT_DIMENSION = 64  # a matrix with this few rows or columns is decomposed exactly
_OVERSAMPLES = 10
_POWER_ITERATIONS = 3
_RELATIVE_RANK_TOLERANCE = 1e-5


def compute_block_svds(residuals: ResidualMatrix, rank: int, seed: int) -> EntityTables:
    """Return each row's entries in the SINGULAR_VECTORS of its cluster's dense blocks."""
    partition_count = residuals.tables.users.partitions.partition_count
    layout = _ChunkLayout.from_grid(residuals.grid, partition_count)
    right_vectors = _compute_right_vectors(residuals, layout, rank, seed)
    left_vectors = _compute_left_vectors(residuals, layout, right_vectors, rank)
    return EntityTables(left_vectors, right_vectors)


@dataclass(frozen=True)
class _ChunkLayout:
    """The split of the dense cells into chunks, and the assignment of chunks to tasks."""

    cluster_count: int
    # Per cell:
    chunk_counts: np.ndarray  # 0 for a cell that is not dense
    first_chunks: np.ndarray
    user_slots: np.ndarray  # its index among the dense cells of its block row
    item_slots: np.ndarray  # its index among the dense cells of its block column
    # Per chunk:
    chunk_cells: np.ndarray
    chunk_tasks: np.ndarray
    task_count: int

    @staticmethod
    def from_grid(grid: BlockGrid, partition_count: int) -> _ChunkLayout:
        dense_rating_counts = (grid.rating_counts * grid.is_dense).ravel()
        chunk_counts = np.ceil(dense_rating_counts / MAX_CHUNK_RATINGS).astype(np.int64)
        chunk_cells = np.repeat(np.arange(len(chunk_counts)), chunk_counts)
        chunk_sizes = dense_rating_counts[chunk_cells] / chunk_counts[chunk_cells]
        preferred_task_count = max(
            _TASKS_PER_PARTITION * partition_count, int(2 * chunk_sizes.sum() / MAX_CHUNK_RATINGS)
        )
        task_count = min(len(chunk_sizes), preferred_task_count)
        # Spark starts tasks in index order, so the largest chunks get the lowest indices.
        size_ranks = np.argsort(np.argsort(-chunk_sizes, kind="stable"))
        return _ChunkLayout(
            cluster_count=grid.cluster_count,
            chunk_counts=chunk_counts,
            first_chunks=np.cumsum(chunk_counts) - chunk_counts,
            user_slots=np.cumsum(grid.is_dense, axis=1).ravel() - 1,
            item_slots=np.cumsum(grid.is_dense, axis=0).ravel() - 1,
            chunk_cells=chunk_cells,
            chunk_tasks=size_ranks % task_count,
            task_count=task_count,
        )

    @property
    def user_slot_count(self) -> int:
        return int(self.user_slots.max()) + 1

    @property
    def item_slot_count(self) -> int:
        return int(self.item_slots.max()) + 1

    def split_entries(
        self, entries: CooMatrix, cells: np.ndarray
    ) -> Iterator[tuple[int, tuple[int, CooMatrix]]]:
        """Yield (task, (chunk, its entries)) for the `entries` whose `cells` are dense."""
        user_hashes = (entries.row_labels["key"] >> np.uint64(1)).astype(np.int64)
        chunk_counts = self.chunk_counts.take(cells)
        chunk_offsets = user_hashes.take(entries.row_indices) % np.maximum(chunk_counts, 1)
        no_chunk = len(self.chunk_cells)
        chunks = np.where(chunk_counts, self.first_chunks.take(cells) + chunk_offsets, no_chunk)
        order = argsort_groups(chunks, no_chunk + 1)
        offsets = compute_group_offsets(chunks, no_chunk + 1)
        for chunk in np.flatnonzero(np.diff(offsets)[:no_chunk]).tolist():
            chunk_entries = entries.take(order[offsets[chunk] : offsets[chunk + 1]])
            yield self.chunk_tasks[chunk], (chunk, chunk_entries.drop_empty_labels())


def _compute_right_vectors(
    residuals: ResidualMatrix, layout: _ChunkLayout, rank: int, seed: int
) -> KeyedTable:
    """Shuffle the entries to their chunks, sketch each chunk, and merge each cell's sketches."""
    offset = residuals.offset
    users, items = residuals.tables
    partition_count = users.partitions.partition_count
    row_shape = (layout.item_slot_count, rank)

    def split_block(block: CsrBlock, user_rows: Columns, item_rows: Columns) -> Iterator:
        values = compute_residuals(block, user_rows, item_rows, offset)
        cells = compute_grid_cells(block, user_rows, item_rows, layout.cluster_count)
        yield from layout.split_entries(block.to_coo().drop_ids(value=values), cells)

    def sketch_chunks(records: list[tuple[int, CooMatrix]]) -> list[tuple[int, Any]]:
        sketch_records = []
        for chunk, fragments in _group_by_key(records):
            cell = layout.chunk_cells[chunk]
            entries = CooMatrix.concat(fragments)
            item_keys = entries.column_labels["key"]
            matrix = sparse.csr_array(
                (entries.values["value"], (entries.row_indices, entries.column_indices)),
                shape=(len(entries.row_labels["key"]), len(item_keys)),
            )
            sketch_rank = rank if layout.chunk_counts[cell] == 1 else 2 * rank
            vectors = _compute_scaled_right_vectors(matrix, sketch_rank, seed)
            sketch = {"key": item_keys, _SKETCH: vectors}
            sketch_records.append((cell % partition_count, (cell, sketch)))
        return sketch_records

    def merge_sketches(records: list[tuple[int, Columns]]) -> Columns:
        # The empty rows give the result its schema if this task receives nothing.
        empty_vectors = np.empty((0, *row_shape), np.float32)
        cell_rows = [{"key": np.empty(0, np.uint64), SINGULAR_VECTORS: empty_vectors}]
        for cell, sketches in _group_by_key(records):
            keys = np.unique(np.concatenate([sketch["key"] for sketch in sketches]))
            vectors = np.hstack([lookup_rows([sketch], keys)[_SKETCH] for sketch in sketches])
            if vectors.shape[1] != rank:
                vectors = _compute_scaled_right_vectors(vectors.T, rank, seed)
            slotted_vectors = np.zeros((len(keys), *row_shape), np.float32)
            slotted_vectors[:, layout.item_slots[cell]] = vectors
            cell_rows.append({"key": keys, SINGULAR_VECTORS: slotted_vectors})
        return sum_by_key(cell_rows)

    chunk_records = residuals.blocks.map_blocks(split_block, users, items)
    sketch_records = chunk_records.shuffle(iter, sketch_chunks, layout.task_count)
    vector_rows = sketch_records.shuffle(iter, merge_sketches, partition_count)
    return items.partitioner.shuffle_to_table(vector_rows, sum_by_key, align_with=items)


def _compute_left_vectors(
    residuals: ResidualMatrix, layout: _ChunkLayout, right_vectors: KeyedTable, rank: int
) -> KeyedTable:
    """Multiply each dense block by its right vectors, all in one sparse product per partition."""
    offset = residuals.offset
    user_slot_count = layout.user_slot_count
    item_slot_count = layout.item_slot_count

    def multiply_block(block: CsrBlock, users: Columns, items: Columns) -> Columns:
        cells = compute_grid_cells(block, users, items, layout.cluster_count)
        is_dense = layout.chunk_counts.take(cells) > 0
        cells = cells[is_dense]
        user_indices = block.compute_row_indices()[is_dense].astype(np.int64)
        item_indices = block.column_indices[is_dense].astype(np.int64)
        row_indices = user_indices * user_slot_count + layout.user_slots.take(cells)
        column_indices = item_indices * item_slot_count + layout.item_slots.take(cells)
        values = compute_residuals(block, users, items, offset)[is_dense]
        user_count = len(block.row_keys)
        shape = (user_count * user_slot_count, len(block.column_keys) * item_slot_count)
        matrix = sparse.coo_array((values, (row_indices, column_indices)), shape)
        products = matrix @ items[SINGULAR_VECTORS].reshape(-1, rank)
        return {SINGULAR_VECTORS: products.reshape(user_count, user_slot_count, rank)}

    user_table, item_table = residuals.tables
    return residuals.blocks.solve_rows(multiply_block, user_table, item_table.join(right_vectors))


def _group_by_key(records: list[tuple[int, Any]]) -> list[tuple[int, list]]:
    """Group (key, value) records, in ascending key order."""
    groups: dict[int, list] = {}
    for key, value in records:
        groups.setdefault(key, []).append(value)
    return sorted(groups.items())


def _compute_scaled_right_vectors(matrix: Any, rank: int, seed: int) -> np.ndarray:
    """Return V diag(s), padded with zero columns if the rank of `matrix` is below `rank`."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    min_dimension = min(matrix.shape)
    vector_count = min(rank, min_dimension)
    is_exact = min_dimension <= _MAX_EXACT_DIMENSION
    _, singular_values, right_vectors = randomized_svd(
        matrix,
        vector_count,
        n_oversamples=max(1, min_dimension - vector_count) if is_exact else _OVERSAMPLES,
        n_iter=0 if is_exact else _POWER_ITERATIONS,
        random_state=seed % 2**32,
    )
    is_significant = singular_values > _RELATIVE_RANK_TOLERANCE * singular_values[0]
    scales = np.where(is_significant, singular_values, 0)
    scaled_vectors = np.zeros((matrix.shape[1], rank), np.float32)
    scaled_vectors[:, :vector_count] = right_vectors.T * scales
    return scaled_vectors
