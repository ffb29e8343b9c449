"""Execution plans and memory estimates, for cluster specifications that are never started."""

from dataclasses import replace

import pytest

from spark_cf import InputError
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.backend import ClusterResources
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.placement import DatasetSize, ResourceRequest, create_plan
from spark_cf.spark.resources import estimate_cluster_resources

MIB = 2**20
GIB = 2**30
CLUSTER = ClusterResources(
    core_count=16,
    driver_bytes=16 * GIB,
    task_bytes=2 * GIB,
    task_heap_bytes=2 * GIB,
    broadcast_bytes=GIB // 4,
)
SINGLE_HOST = replace(CLUSTER, core_count=2, driver_has_all_cores=True)
RANK_64 = ResourceRequest(floats_per_row=(64,))
HUGE_DATASET = DatasetSize(ratings=10**10, users=5 * 10**7, items=10**5)


class StubBackend(LocalBackend):
    """A backend that reports fixed resources."""

    def __init__(self, resources):
        self._resources = resources

    def get_resources(self):
        return self._resources


@pytest.mark.parametrize(
    ("size", "expected_placement", "expected_users_on_driver"),
    [
        (DatasetSize(10**6, 6_000, 4_000), "driver", True),
        (DatasetSize(10**7, 70_000, 10_000), "broadcast", True),
        (HUGE_DATASET, "partitioned", False),
    ],
)
def test_create_plan_selects_placement_by_dataset_size(
    size, expected_placement, expected_users_on_driver
):
    plan = create_plan(StubBackend(CLUSTER), size, RANK_64)
    assert plan.placement == expected_placement
    assert plan.users.on_driver == expected_users_on_driver
    assert plan.items.on_driver


@pytest.mark.parametrize(
    ("algorithm_name", "settings", "expected_float_count"),
    [
        ("incpp", {"rank": 10}, 64 + 10),
        ("incpp", {"rank": 10, "solver": "sgd"}, 64 + 40),
        ("eifcf", {"rank": 10, "solver": "gibbs", "exposureRank": 8}, 8 + 20),
    ],
)
def test_row_float_count_is_sum_over_model_components(
    algorithm_name, settings, expected_float_count
):
    algorithm = ALGORITHMS[algorithm_name]
    ranks = algorithm.get_ranks(algorithm.settings_class.from_dict(settings), 10**7)
    float_count = sum(component.count_row_floats(rank) for component, rank in ranks.items())
    assert float_count == expected_float_count


@pytest.mark.parametrize(
    ("size", "expected_placement"),
    [
        (DatasetSize(10**7, 70_000, 10_000), "driver"),
        (DatasetSize(2 * 10**8, 70_000, 10_000), "broadcast"),
        (DatasetSize(10**7, 5 * 10**6, 10_000), "partitioned"),
    ],
)
def test_create_plan_on_single_host_uses_driver_only_within_half_its_memory(
    size, expected_placement
):
    assert create_plan(StubBackend(SINGLE_HOST), size, RANK_64).placement == expected_placement


def test_create_plan_on_driver_adds_partitions_for_many_ratings(monkeypatch):
    monkeypatch.setattr("spark_cf.engine.partitioned.DriverThreads.count", 2)
    plan = create_plan(StubBackend(SINGLE_HOST), DatasetSize(5 * 10**7, 70_000, 10_000), RANK_64)
    assert plan.users.partition_count == 10


@pytest.mark.parametrize(
    ("resources", "resource_request", "expected_message"),
    [
        (CLUSTER, replace(RANK_64, placement="broadcast"), "GiB of memory.*placement='auto'"),
        (
            replace(CLUSTER, driver_bytes=256 * GIB),
            replace(RANK_64, placement="broadcast"),
            "the limit is 2 GiB.*placement='auto'",
        ),
        (CLUSTER, replace(RANK_64, partition_count=4), "Raise numPartitions"),
        (
            replace(CLUSTER, task_bytes=64 * MIB),
            ResourceRequest(floats_per_row=(512,)),
            "spark.executor.pyspark.memory",
        ),
    ],
)
def test_create_plan_names_setting_to_change_when_memory_is_insufficient(
    resources, resource_request, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        create_plan(StubBackend(resources), HUGE_DATASET, resource_request)


def test_create_plan_keeps_users_on_workers_when_item_sums_are_cheaper():
    backend = StubBackend(CLUSTER)
    request = replace(RANK_64, needs_item_blocks=False)
    many_users = DatasetSize(10**9, 10**7, 20_000)
    many_items = DatasetSize(10**7, 20_000, 200_000)
    many_users_and_items = DatasetSize(10**9, 10**7, 10**7)
    assert create_plan(backend, many_users, request).keeps_users_on_workers
    assert not create_plan(backend, many_items, request).keeps_users_on_workers
    assert not create_plan(backend, many_users_and_items, request).aggregates_by_item


def estimate_task_mib(master, overrides):
    """Return a task's memory in MiB. The keys of `overrides` omit the prefix "spark."."""
    settings = {"master": master, "executor.memory": "10g", "executor.cores": "2"} | overrides
    resources = estimate_cluster_resources(
        lambda name: settings.get(name.removeprefix("spark.")), 8, GIB, 16 * GIB
    )
    return resources.task_bytes // MIB


@pytest.mark.parametrize(
    ("master", "settings", "expected_mib"),
    [
        ("yarn", {}, 512 - 200),
        ("k8s://cluster", {}, 512 - 200),
        ("k8s://cluster", {"kubernetes.memoryOverheadFactor": "0.4"}, 2048 - 200),
        ("yarn", {"executor.memoryOverheadFactor": "0.5"}, 2560 - 200),
        ("yarn", {"executor.memoryOverheadFactor": "0.5", "executor.memoryOverhead": "2g"}, 824),
        ("yarn", {"executor.pyspark.memory": "4g"}, 2048 - 700),
    ],
)
def test_task_memory_estimate_follows_spark_memory_settings(master, settings, expected_mib):
    assert estimate_task_mib(master, settings) == expected_mib


def test_resource_estimate_rejects_address_space_too_small_for_libraries():
    with pytest.raises(InputError, match="512 MiB of address space"):
        estimate_task_mib("yarn", {"executor.pyspark.memory": "1g"})
