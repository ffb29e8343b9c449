"""The grid of blocks R_ab that the user and item clusters form, and the matrix R over it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_cf.engine.blocks import CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables


@dataclass(frozen=True)
class BlockGrid:
    """The clusters, and each grid cell's size and density. Tasks must not capture it."""

    clusters: EntityTables
    user_counts: np.ndarray  # per cluster
    item_counts: np.ndarray  # per cluster
    rating_counts: np.ndarray  # per cell
    is_dense: np.ndarray  # per cell

    @staticmethod
    def from_clusters(
        blocks: PartitionedBlocks,
        clusters: EntityTables,
        cluster_count: int,
        density_threshold: float | None,
    ) -> BlockGrid:
        """Count the ratings per cell. `density_threshold` defaults to the matrix's density."""

        def count_members(rows: Columns) -> tuple:
            return (np.bincount(rows["cluster"], minlength=cluster_count),)

        def count_ratings(block: CsrBlock, users: Columns, items: Columns) -> np.ndarray:
            cells = compute_grid_cells(block, users, items, cluster_count)
            return np.bincount(cells, minlength=cluster_count**2)

        (user_counts,) = clusters.users.sum(count_members)
        (item_counts,) = clusters.items.sum(count_members)
        rating_counts = blocks.map_blocks(count_ratings, *clusters).reduce(np.add)
        rating_counts = rating_counts.reshape(cluster_count, cluster_count)
        if density_threshold is None:
            density_threshold = rating_counts.sum() / (float(user_counts.sum()) * item_counts.sum())
        densities = rating_counts / np.maximum(np.outer(user_counts, item_counts), 1)
        is_dense = densities >= density_threshold
        # A block row or column without a dense block would have no basis, and so no predictions.
        cluster_indices = np.arange(cluster_count)
        is_dense[cluster_indices, rating_counts.argmax(1)] = True
        is_dense[rating_counts.argmax(0), cluster_indices] = True
        is_dense &= rating_counts > 0
        return BlockGrid(clusters, user_counts, item_counts, rating_counts, is_dense)

    @property
    def cluster_count(self) -> int:
        """The number of co-clusters, including empty ones."""
        return len(self.user_counts)

    def to_records(self) -> list[dict[str, Any]]:
        """Return the rows of the public `blocks` view, one per pair of non-empty clusters."""
        return [
            self._describe_cell(user_cluster, item_cluster)
            for user_cluster in np.flatnonzero(self.user_counts).tolist()
            for item_cluster in np.flatnonzero(self.item_counts).tolist()
        ]

    def _describe_cell(self, user_cluster: int, item_cluster: int) -> dict[str, Any]:
        user_count = int(self.user_counts[user_cluster])
        item_count = int(self.item_counts[item_cluster])
        rating_count = int(self.rating_counts[user_cluster, item_cluster])
        return {
            "userCluster": user_cluster,
            "itemCluster": item_cluster,
            "users": user_count,
            "items": item_count,
            "ratings": rating_count,
            "density": rating_count / user_count / item_count,
            "dense": bool(self.is_dense[user_cluster, item_cluster]),
        }


@dataclass(frozen=True)
class ResidualMatrix:
    """R: the values of `blocks` minus `offset` and both biases. Tasks must not capture it."""

    blocks: PartitionedBlocks
    tables: EntityTables  # `cluster` and `bias`
    offset: np.float32
    grid: BlockGrid


def compute_residuals(
    block: CsrBlock, users: Columns, items: Columns, offset: np.float32
) -> np.ndarray:
    """Return the value in R of each entry of `block`."""
    user_biases = np.repeat(users["bias"] + offset, np.diff(block.indptr))
    return block.values - user_biases - items["bias"].take(block.column_indices)


def compute_grid_cells(
    block: CsrBlock, users: Columns, items: Columns, cluster_count: int
) -> np.ndarray:
    """Return each entry's flat cell index: user cluster × `cluster_count` + item cluster."""
    row_offsets = np.repeat(users["cluster"] * cluster_count, np.diff(block.indptr))
    return row_offsets + items["cluster"].take(block.column_indices)
