"""Estimates of the memory available to Python, on the driver and in a task, from Spark settings."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable

from spark_cf.engine.backend import ClusterResources
from spark_cf.engine.partitioned import DriverThreads
from spark_cf.errors import InputError

SettingGetter = Callable[[str], str | None]  # Returns None for a Spark setting that is unset.

_MIB = 2**20
_SIZE_SUFFIXES = "bkmgtp"  # Successive powers of 1024.

# A broadcast is limited to this size, to a sixth of each heap and to a third of maxResultSize.
_MAX_BROADCAST_BYTES = 512 * _MIB
_BROADCASTS_PER_HEAP = 6
_BROADCASTS_PER_RESULT_LIMIT = 3

# What a Python worker uses before it holds any data.
_WORKER_ADDRESS_SPACE_BYTES = 700 * _MIB
_WORKER_RESIDENT_BYTES = 200 * _MIB
_MIN_TASK_DATA_BYTES = 100 * _MIB
_RECOMMENDED_GIB_PER_CORE = 2

# Spark's defaults.
_DEFAULT_HEAP_SIZE = "1g"
_DEFAULT_MAX_RESULT_SIZE = "1g"
_DEFAULT_MIN_OVERHEAD = "384m"
_DEFAULT_OVERHEAD_FACTOR = 0.1


def is_local_master(master: str | None) -> bool:
    """Return whether `master` is `local` or `local[...]`. `local-cluster[...]` is not."""
    return str(master).split("[")[0] == "local"


def estimate_cluster_resources(
    get_setting: SettingGetter,
    core_count: int,
    driver_heap_bytes: int,
    driver_memory_bytes: int,
    executor_count: int = 0,
) -> ClusterResources:
    """Return the resources of a session with these settings.

    `core_count` and `executor_count` are those running now; an `executor_count` of 0 is unknown.
    """
    is_local = is_local_master(get_setting("spark.master"))
    if is_local:
        heap_bytes = driver_heap_bytes
        slot_count = core_count
        task_bytes = driver_memory_bytes // slot_count
    else:
        heap_bytes = _parse_size(get_setting("spark.executor.memory") or _DEFAULT_HEAP_SIZE)
        slot_count = _count_executor_slots(get_setting, core_count, executor_count)
        task_bytes = _estimate_task_bytes(get_setting, heap_bytes, slot_count, driver_memory_bytes)
    usable_core_count = min(core_count, os.cpu_count() or 1)
    return ClusterResources(
        core_count=core_count,
        driver_bytes=driver_memory_bytes,
        task_bytes=task_bytes,
        task_heap_bytes=heap_bytes // slot_count,
        broadcast_bytes=_compute_broadcast_limit(get_setting, min(driver_heap_bytes, heap_bytes)),
        driver_has_all_cores=is_local and usable_core_count <= DriverThreads.count,
    )


def get_configured_driver_heap(get_setting: SettingGetter) -> int:
    """Return `spark.driver.memory` in bytes."""
    return _parse_size(get_setting("spark.driver.memory") or _DEFAULT_HEAP_SIZE)


def validate_worker_memory(get_setting: SettingGetter) -> int | None:
    """Return the bytes that `spark.executor.pyspark.memory` leaves for a task's data, if it is set.

    Spark divides the setting among an executor's cores, as each worker's address space limit.

    Raises:
        InputError: The limit is too low for a worker to load its libraries and run a task.
    """
    executor_limit = _parse_size(get_setting("spark.executor.pyspark.memory") or "0")
    if not executor_limit:
        return None
    executor_core_count = int(get_setting("spark.executor.cores") or 1)
    worker_limit = executor_limit // executor_core_count
    if worker_limit < _WORKER_ADDRESS_SPACE_BYTES + _MIN_TASK_DATA_BYTES:
        raise InputError(
            f"spark.executor.pyspark.memory gives each Python worker {worker_limit // _MIB} MiB of "
            f"address space, and its libraries use about {_WORKER_ADDRESS_SPACE_BYTES // _MIB} "
            f"MiB. Set it to {_RECOMMENDED_GIB_PER_CORE * executor_core_count}g or more, or leave "
            "it unset and raise spark.executor.memoryOverhead."
        )
    return worker_limit - _WORKER_ADDRESS_SPACE_BYTES


def _count_executor_slots(get_setting: SettingGetter, core_count: int, executor_count: int) -> int:
    """Return the number of tasks that one executor runs concurrently."""
    if _uses_containers(get_setting) or not executor_count:
        default_core_count = 1
    else:  # By default, a standalone executor takes all the cores of its host.
        default_core_count = math.ceil(core_count / executor_count)
    executor_core_count = int(get_setting("spark.executor.cores") or default_core_count)
    return max(1, int(executor_core_count / float(get_setting("spark.task.cpus") or 1)))


def _compute_broadcast_limit(get_setting: SettingGetter, min_heap_bytes: int) -> int:
    max_result_size = get_setting("spark.driver.maxResultSize") or _DEFAULT_MAX_RESULT_SIZE
    max_result_bytes = _parse_size(max_result_size, default_unit=1) or math.inf  # 0 is unlimited.
    heap_limit = min_heap_bytes / _BROADCASTS_PER_HEAP
    result_limit = max_result_bytes / _BROADCASTS_PER_RESULT_LIMIT
    return int(min(_MAX_BROADCAST_BYTES, heap_limit, result_limit))


def _estimate_task_bytes(
    get_setting: SettingGetter, heap_bytes: int, slot_count: int, driver_memory_bytes: int
) -> int:
    if configured_bytes := validate_worker_memory(get_setting):
        return configured_bytes
    if not _uses_containers(get_setting):
        # Nothing limits Python's memory, so assume that the hosts are like the driver's.
        return driver_memory_bytes // slot_count
    overhead_bytes = _compute_overhead_bytes(get_setting, heap_bytes)
    return max(0, overhead_bytes // slot_count - _WORKER_RESIDENT_BYTES)


def _uses_containers(get_setting: SettingGetter) -> bool:
    return str(get_setting("spark.master")).startswith(("yarn", "k8s"))


def _compute_overhead_bytes(get_setting: SettingGetter, heap_bytes: int) -> int:
    """Return the non-heap memory of an executor's container, by Spark's rules."""
    if overhead := get_setting("spark.executor.memoryOverhead"):
        return _parse_size(overhead)
    factor = get_setting("spark.executor.memoryOverheadFactor")
    if str(get_setting("spark.master")).startswith("k8s"):
        # In cluster mode, spark-submit sets this to 0.4 for a Python program.
        factor = factor or get_setting("spark.kubernetes.memoryOverheadFactor")
    min_overhead = get_setting("spark.executor.minMemoryOverhead") or _DEFAULT_MIN_OVERHEAD
    scaled_bytes = int(heap_bytes * float(factor or _DEFAULT_OVERHEAD_FACTOR))
    return max(_parse_size(min_overhead), scaled_bytes)


def _parse_size(size: str, default_unit: int = _MIB) -> int:
    """Convert a size such as "4g" to bytes. Spark has already validated its syntax."""
    number, suffix = re.findall(rf"(\d+)\s*([{_SIZE_SUFFIXES}]?)", size.lower())[0]
    unit = 1024 ** _SIZE_SUFFIXES.index(suffix) if suffix else default_unit
    return int(number) * unit
