"""Estimates of the memory and network traffic of training, for the placement policy."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Placement = Literal["auto", "driver", "broadcast", "partitioned"]

_FLOAT_BYTES = 4
_ROW_OVERHEAD_BYTES = 32
_BYTES_PER_RATING = 80  # The peak, while a partition is sorted.
_TABLE_COPIES = 3  # Of the factors in training, in addition to the finished tables.
ROW_COPIES = 3  # Of the rows that a task reads: received, merged and padded.
_ITEM_AGGREGATION_PASSES = 3  # In one iteration of GALS.


@dataclass(frozen=True)
class DatasetSize:
    """The numbers of ratings, users and items. The field names are stored in the manifest."""

    ratings: int
    users: int
    items: int

    def to_dict(self) -> dict[str, int]:
        """Return the counts under the keys that reports and summaries document."""
        return {"ratings": self.ratings, "users": self.users, "items": self.items}


@dataclass(frozen=True)
class ResourceRequest:
    """What a model requires of an execution plan.

    Attributes:
        floats_per_row: For each model component, the floats that it stores per user or item.
        placement: The `placement` setting.
        partition_count: The `numPartitions` setting. None selects it automatically.
        extra_item_floats: Further floats per item, which only ranking reads.
        needs_item_blocks: Whether training requires the ratings in blocks by item too.
    """

    floats_per_row: tuple[int, ...]
    placement: Placement = "auto"
    partition_count: int | None = None
    extra_item_floats: int = 0
    needs_item_blocks: bool = True


class DriverPlacement(NamedTuple):
    """Whether each kind of data is on the driver."""

    ratings: bool
    users: bool
    items: bool


class CostModel:
    """Estimates of memory and network use, for one dataset and one model."""

    def __init__(self, size: DatasetSize, request: ResourceRequest) -> None:
        self.size = size
        # An iteration moves one component's columns. The finished tables have every component's.
        self.row_bytes = _FLOAT_BYTES * max(request.floats_per_row) + _ROW_OVERHEAD_BYTES
        self.stored_row_bytes = _FLOAT_BYTES * sum(request.floats_per_row) + _ROW_OVERHEAD_BYTES
        self.user_table_bytes = size.users * self.row_bytes
        self.item_table_bytes = size.items * self.row_bytes
        self.extra_item_bytes = size.items * _FLOAT_BYTES * request.extra_item_floats

    def estimate_broadcast_bytes(self, on_driver: DriverPlacement) -> int:
        """Return the size of the training tables that are on the driver."""
        user_bytes = self.user_table_bytes if on_driver.users else 0
        item_bytes = self.item_table_bytes if on_driver.items else 0
        return user_bytes + item_bytes

    def estimate_driver_bytes(self, on_driver: DriverPlacement) -> int:
        """Return the driver's peak memory use."""
        driver_bytes = _TABLE_COPIES * self.estimate_broadcast_bytes(on_driver)
        if on_driver.users:
            driver_bytes += self.size.users * self.stored_row_bytes
        if on_driver.items:
            driver_bytes += self.size.items * self.stored_row_bytes + self.extra_item_bytes
        if on_driver.ratings:
            driver_bytes += self.size.ratings * _BYTES_PER_RATING
        return driver_bytes

    def estimate_task_bytes(self, partition_count: int, with_item_blocks: bool) -> float:
        """Return one task's peak memory use, excluding broadcast tables."""
        size = self.size
        rating_count = size.ratings / partition_count
        user_block_rows = min(size.items, rating_count) + size.users / partition_count
        if with_item_blocks:
            item_block_rows = min(size.users, rating_count) + size.items / partition_count
            row_count = max(user_block_rows, item_block_rows)
        else:  # The task also holds a partial sum for each of its items.
            row_count = user_block_rows + min(size.items, rating_count)
        return max(rating_count * _BYTES_PER_RATING, ROW_COPIES * row_count * self.row_bytes)

    def is_item_aggregation_cheaper(
        self, on_driver: DriverPlacement, partition_count: int, core_count: int
    ) -> bool:
        """Return whether per-item sums send fewer rows over the network than user factors do."""
        if on_driver.ratings or not on_driver.items:
            return False
        size = self.size
        # A broadcast is sent once to each executor, and so at most once per core.
        broadcast_copies = min(partition_count, core_count)
        if on_driver.users:
            user_rows = (1 + broadcast_copies) * size.users
        else:
            user_rows = min(size.ratings, partition_count * size.users)
        item_rows = broadcast_copies * size.items + min(size.ratings, partition_count * size.items)
        return user_rows > _ITEM_AGGREGATION_PASSES * item_rows
