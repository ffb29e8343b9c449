"""The placement policy: where data is stored, where tasks run, and whether both fit in memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from spark_cf.engine.backend import Backend, ClusterResources
from spark_cf.engine.cost_model import (
    ROW_COPIES,
    CostModel,
    DatasetSize,
    DriverPlacement,
    Placement,
    ResourceRequest,
)
from spark_cf.engine.keyed_table import RangePartitioner
from spark_cf.engine.partitioned import DriverThreads, Partitioned
from spark_cf.errors import InputError

BUCKET_BITS = 14  # Range bounds are multiples of 2^(64 − BUCKET_BITS).
_BUCKET_COUNT = 2**BUCKET_BITS
_MIB = 2**20
_GIB = 2**30

# Limits on work done on the driver.
MAX_DRIVER_RATINGS = 2_000_000  # Up to this count, Spark's stages cost more than they save.
_MAX_DRIVER_UPDATE_RATINGS = 6_000_000  # Higher than for a fit, since an update has few iterations.
_MAX_ROUTED_RATINGS = 25_000_000  # For encoded files that pass through the driver's memory.
_MAX_DRIVER_SCORES = 1e9  # Computing more scores justifies a Spark stage.
_MAX_DRIVER_RESULTS = 2_000_000
_MAX_BROADCAST_BYTES = 2 * _GIB

# Partition sizes.
_MIN_PARALLEL_RATINGS = 20_000  # Fewer ratings do not justify a second thread.
_MAX_PARTITION_RATINGS = 6_000_000
_TARGET_TASK_BYTES = _GIB
_TASK_BYTES_PER_HEAP_BYTE = 1.5  # Several copies of a partition also pass through the JVM.
_SAMPLE_PARTITION_COUNT = 4


@dataclass(frozen=True)
class ExecutionPlan:
    """Where a model's tables and ratings are stored, and how they are partitioned.

    Attributes:
        users: The partitioner of user tables and of ratings.
        items: The partitioner of item tables.
        ratings_on_driver: Whether the ratings, and so all training tasks, are on the driver.
        aggregates_by_item: Whether sending per-item sums takes fewer bytes than sending the user
            factors to blocks by item.
        keeps_users_on_workers: Whether the user factors stay on the workers throughout a fit.
        can_transpose: Whether a task has enough memory for a block by item.
    """

    users: RangePartitioner
    items: RangePartitioner
    ratings_on_driver: bool
    aggregates_by_item: bool = False
    keeps_users_on_workers: bool = False
    can_transpose: bool = True

    @property
    def backend(self) -> Backend:
        return self.users.backend

    @property
    def placement(self) -> Placement:
        """The value of the `placement` setting that describes this plan. Never "auto"."""
        if self.ratings_on_driver:
            return "driver"
        return "broadcast" if self.users.on_driver and self.items.on_driver else "partitioned"

    def get_partitioner(self, entity: str) -> RangePartitioner:
        """Return the partitioner for `entity`: "user" or "item"."""
        return self.users if entity == "user" else self.items

    def persist_ratings(self, partitions: Partitioned) -> Partitioned:
        """Compute `partitions`, and store them with the ratings."""
        return self.backend.persist_at(partitions, self.ratings_on_driver)

    def transfer_ratings(self, partitions: Partitioned) -> Partitioned:
        """Do `persist_ratings` with the backend's bulk transfer, for large `partitions`."""
        return self.backend.transfer(partitions, self.ratings_on_driver).persist()

    def place_for_sort(self, chunks: Partitioned) -> Partitioned:
        """Move `chunks` of ratings to the driver before their shuffle, if they belong there."""
        if not self.ratings_on_driver:
            return chunks
        return self.backend.transfer(chunks.map(list), to_driver=True)

    def persist_user_item_results(self, partitions: Partitioned) -> Partitioned:
        """Persist task results with both user and item rows, on the driver if both fit there."""
        on_driver = self.users.on_driver and self.items.collects_to_driver
        return self.backend.persist_at(partitions, on_driver)

    def collect_if_small(self, partitions: Partitioned, rating_count: float) -> Partitioned:
        """Move `partitions` to the driver if `rating_count` <= `MAX_DRIVER_RATINGS`."""
        if rating_count > MAX_DRIVER_RATINGS:
            return partitions
        return self.backend.persist_at(partitions, on_driver=True)

    def place_for_export(self, partitions: Partitioned, rating_count: int) -> Partitioned:
        """Move many ratings to the workers before they are converted to a DataFrame."""
        if rating_count <= MAX_DRIVER_RATINGS:
            return partitions
        return self.backend.transfer(partitions, to_driver=False)

    def place_queries(
        self, queries: Partitioned, score_count: float, result_count: int, broadcast_bytes: int = 0
    ) -> Partitioned:
        """Move `queries` to the workers if `score_count` or `result_count` is large.

        They stay where they are if the `broadcast_bytes` that their tasks need exceed the limit.
        """
        if broadcast_bytes and broadcast_bytes > self.backend.get_resources().broadcast_bytes:
            return queries
        is_faster_on_workers = (
            score_count > _MAX_DRIVER_SCORES
            and not self.backend.get_resources().driver_has_all_cores
        )
        if is_faster_on_workers or result_count > _MAX_DRIVER_RESULTS:
            return self.backend.transfer(queries, to_driver=False)
        return queries

    def adapt_for_training(self) -> ExecutionPlan:
        """Return the plan with user tables on the workers, if `keeps_users_on_workers`."""
        if not (self.keeps_users_on_workers and self.users.on_driver):
            return self
        return replace(self, users=replace(self.users, on_driver=False, collects_to_driver=False))

    def adapt_for_update(self, rating_count: int) -> ExecutionPlan:
        """Return the plan for re-solving rows that have `rating_count` ratings in total."""
        if self.placement == "broadcast" and rating_count <= _MAX_DRIVER_UPDATE_RATINGS:
            return replace(self, ratings_on_driver=True)
        return self

    def adapt_for_sample(self, rating_count: int) -> ExecutionPlan:
        """Return a plan on the driver whose partitioning depends only on `rating_count`."""
        partition_count = 1 if rating_count < _MIN_PARALLEL_RATINGS else _SAMPLE_PARTITION_COUNT
        range_bounds = _compute_range_bounds(np.ones(_BUCKET_COUNT), partition_count)
        partitioner = RangePartitioner(
            self.backend, range_bounds, on_driver=True, collects_to_driver=True
        )
        return ExecutionPlan(partitioner, partitioner, ratings_on_driver=True)

    def should_decode_on_driver(self, rating_count: int) -> bool:
        """Return whether the driver should decode files that have `rating_count` ratings."""
        return self.ratings_on_driver or rating_count <= MAX_DRIVER_RATINGS

    def can_route_through_driver(self, rating_count: int) -> bool:
        """Return whether files of `rating_count` ratings may pass through the driver's memory."""
        max_count = MAX_DRIVER_RATINGS if self.placement == "partitioned" else _MAX_ROUTED_RATINGS
        return self.ratings_on_driver or rating_count <= max_count

    def is_more_distributed_than(self, other: ExecutionPlan) -> bool:
        """Return whether this plan has more partitions, or moves anything off the driver."""
        return (
            self.users.partition_count > other.users.partition_count
            or (other.ratings_on_driver and not self.ratings_on_driver)
            or (other.users.on_driver and not self.users.on_driver)
            or (other.items.on_driver and not self.items.on_driver)
        )


def create_plan(
    backend: Backend,
    size: DatasetSize,
    request: ResourceRequest,
    key_histograms: tuple[np.ndarray, ...] | None = None,
) -> ExecutionPlan:
    """Select the placement and the partitioning for a dataset of `size`.

    `key_histograms` has the rating count in each bucket of user keys, and of item keys. Without
    it, keys are assumed to be uniform. Raise InputError if the driver or a task lacks memory.
    """
    resources = backend.get_resources()
    costs = CostModel(size, request)
    on_driver = _select_placement(resources, costs, request.placement)
    _check_driver_memory(resources, costs, on_driver, request.placement)

    if on_driver.ratings:
        partition_count = request.partition_count or _select_driver_partition_count(size)
        available_bytes = math.inf
        keeps_users_on_workers = False
    else:
        available_bytes = min(
            resources.task_bytes - costs.estimate_broadcast_bytes(on_driver),
            resources.task_heap_bytes * _TASK_BYTES_PER_HEAP_BYTE,
        )

        def select_partition_count(with_item_blocks: bool) -> int:
            return request.partition_count or _select_worker_partition_count(
                costs, resources.core_count, available_bytes, with_item_blocks
            )

        keeps_users_on_workers = (
            not request.needs_item_blocks
            and costs.is_item_aggregation_cheaper(
                on_driver, select_partition_count(with_item_blocks=False), resources.core_count
            )
        )
        with_item_blocks = not keeps_users_on_workers
        partition_count = select_partition_count(with_item_blocks)
        task_bytes = costs.estimate_task_bytes(partition_count, with_item_blocks)
        _check_task_memory(task_bytes, available_bytes, partition_count, request)

    def create_partitioner(
        key_histogram: np.ndarray, is_on_driver: bool, table_bytes: int
    ) -> RangePartitioner:
        range_bounds = _compute_range_bounds(key_histogram, partition_count)
        fits_driver = table_bytes * partition_count <= resources.broadcast_bytes
        return RangePartitioner(backend, range_bounds, is_on_driver, is_on_driver and fits_driver)

    user_histogram, item_histogram = key_histograms or np.ones((2, _BUCKET_COUNT))
    aggregates_by_item = costs.is_item_aggregation_cheaper(
        on_driver, partition_count, resources.core_count
    )
    item_block_bytes = costs.estimate_task_bytes(partition_count, with_item_blocks=True)
    can_transpose = item_block_bytes <= available_bytes
    return ExecutionPlan(
        create_partitioner(user_histogram, on_driver.users, costs.user_table_bytes),
        create_partitioner(item_histogram, on_driver.items, costs.item_table_bytes),
        on_driver.ratings,
        aggregates_by_item,
        keeps_users_on_workers,
        can_transpose,
    )


def _select_placement(
    resources: ClusterResources, costs: CostModel, placement: Placement
) -> DriverPlacement:
    if placement != "auto":
        broadcasts = placement != "partitioned"
        return DriverPlacement(ratings=placement == "driver", users=broadcasts, items=broadcasts)
    max_table_bytes = min(resources.broadcast_bytes, resources.task_bytes // (2 * ROW_COPIES))
    users_fit = costs.user_table_bytes <= max_table_bytes
    items_fit = costs.item_table_bytes <= max_table_bytes
    is_small = costs.size.ratings <= MAX_DRIVER_RATINGS
    if users_fit and items_fit and (is_small or _fits_in_one_process(resources, costs)):
        return DriverPlacement(ratings=True, users=True, items=True)
    # Ranking broadcasts only the item table, but with its extra columns.
    max_ranking_bytes = min(resources.broadcast_bytes, resources.task_bytes // ROW_COPIES)
    ranking_fits = costs.item_table_bytes + costs.extra_item_bytes <= max_ranking_bytes
    return DriverPlacement(ratings=False, users=users_fit, items=items_fit and ranking_fits)


def _fits_in_one_process(resources: ClusterResources, costs: CostModel) -> bool:
    """Return whether the driver has every core, and training needs at most half its memory.

    The other half is for the JVM, other models and other programs.
    """
    table_bytes = max(costs.user_table_bytes, costs.item_table_bytes)
    required_bytes = resources.core_count * ROW_COPIES * table_bytes
    required_bytes += costs.estimate_driver_bytes(
        DriverPlacement(ratings=True, users=True, items=True)
    )
    return resources.driver_has_all_cores and required_bytes <= resources.driver_bytes / 2


def _select_driver_partition_count(size: DatasetSize) -> int:
    if size.ratings < _MIN_PARALLEL_RATINGS:
        return 1
    partitions_per_thread = math.ceil(size.ratings / _MAX_PARTITION_RATINGS / DriverThreads.count)
    return partitions_per_thread * DriverThreads.count


def _select_worker_partition_count(
    costs: CostModel, core_count: int, available_bytes: float, with_item_blocks: bool
) -> int:
    """Return the smallest multiple of `core_count` that makes the tasks small enough."""
    max_task_bytes = min(available_bytes, _TARGET_TASK_BYTES)
    partition_count = core_count
    while partition_count < _BUCKET_COUNT and (
        costs.size.ratings / partition_count > _MAX_PARTITION_RATINGS
        or costs.estimate_task_bytes(partition_count, with_item_blocks) > max_task_bytes
    ):
        partition_count += core_count
    return partition_count


def _check_driver_memory(
    resources: ClusterResources,
    costs: CostModel,
    on_driver: DriverPlacement,
    placement: Placement,
) -> None:
    driver_bytes = costs.estimate_driver_bytes(on_driver)
    broadcast_bytes = costs.estimate_broadcast_bytes(on_driver)
    if driver_bytes > resources.driver_bytes:
        problem = (
            f"need about {driver_bytes / _GIB:.1f} GiB of memory and has "
            f"{resources.driver_bytes / _GIB:.1f} GiB"
        )
    elif not on_driver.ratings and broadcast_bytes > _MAX_BROADCAST_BYTES:
        problem = (
            f"broadcast about {broadcast_bytes / _GIB:.1f} GiB, and the limit is "
            f"{_MAX_BROADCAST_BYTES // _GIB} GiB"
        )
    else:
        return
    advice = "Lower rank" if placement == "auto" else "Set placement='auto', or lower rank"
    raise InputError(f"With placement='{placement}' the driver would {problem}. {advice}.")


def _check_task_memory(
    task_bytes: float, available_bytes: float, partition_count: int, request: ResourceRequest
) -> None:
    if task_bytes > available_bytes:
        advice = "Raise numPartitions" if request.partition_count else "Lower rank"
        raise InputError(
            f"Each of {partition_count} tasks would need about {task_bytes / _MIB:.0f} MiB and has "
            f"{max(0, available_bytes) / _MIB:.0f} MiB. {advice}, or raise spark.executor.memory "
            "and spark.executor.pyspark.memory (in local mode, spark.driver.memory)."
        )


def _compute_range_bounds(key_histogram: np.ndarray, partition_count: int) -> np.ndarray:
    """Return the bounds of `partition_count` key ranges with about equal rating counts."""
    bucket_midpoints = np.cumsum(key_histogram) - key_histogram / 2
    quantiles = key_histogram.sum() * np.arange(1, partition_count) / partition_count
    buckets = np.minimum(np.searchsorted(bucket_midpoints, quantiles), len(key_histogram) - 1)
    return buckets.astype(np.uint64) << np.uint64(64 - BUCKET_BITS)
