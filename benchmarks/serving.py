"""One request to a Recommender beside one to `implicit`, on one core, and the cost of opening.

    python -m benchmarks.serving

The ratings have ml-10m's shape, with its own catalogue and with one of 200,000 items. No Spark
session is started. Each store is measured in a process of its own, which imports no PySpark.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf import Recommender
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine import columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.engine.partitioned import DriverThreads
from spark_cf.events.row_source import ArrowRowSource
from spark_cf.files import Location
from spark_cf.store import persistence
from spark_cf.store.versions import Store
from spark_cf.training import fit, update

RANK = 64
REQUEST_COUNT = 900
BASKET_SIZE = 5
BATCH_SIZE = 10_000
IS_TINY = bool(os.environ.get("BENCHMARKS_TINY"))  # importing `common` would bring PySpark
RANKINGS = {"factors": {"ranking": "exposure"}, "blend": {"ranking": "blend"}}


def generate_table(items: int) -> pa.Table:
    from spark_cf.data import generate

    shape = generate.SHAPES["ml-100k" if IS_TINY else "ml-10m"]
    shape = replace(shape, items=items)
    simulator = generate._RatingSimulator(shape, 0)
    blocks = generate._plan_blocks(shape, 0)
    return pa.Table.from_batches([simulator.generate_block(*block) for block in blocks.tolist()])


def create_store(ratings: pa.Table, path: Path, **overrides: Any) -> None:
    """Trained and then updated once, as a store in use is: its log has two segments."""
    gals = ALGORITHMS["gals"]
    store = Store(LocalBackend(), Location.from_path(path))
    settings = gals.settings_class.from_dict({"rank": RANK, "maxIter": 10} | overrides)
    is_update_row = np.arange(len(ratings)) % (len(ratings) // BATCH_SIZE) == 0
    training_rows, update_rows = (
        ArrowRowSource(ratings.filter(mask)) for mask in (~is_update_row, is_update_row)
    )
    model = fit.fit_model(
        fit.prepare_training_data(store.backend, training_rows, gals, settings), gals, settings
    )
    model, version_ref = persistence.save_version(model, store, persistence.VersionRef())
    persistence.save_version(
        update.apply_batch(model, update_rows, update.BatchOptions(is_accepted=True)),
        store,
        version_ref,
    )


def read_memory_megabytes(field: str) -> float:
    """From Linux. The portable call for the peak would report the parent process's."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 976.6


def measure_opening(path: str, small_path: str) -> Recommender:
    """A small store goes first, to tell what any process pays for its kernels from the rest."""
    measurements = []
    for store_path in (small_path, path):
        started = time.perf_counter()
        before = read_memory_megabytes("VmRSS")
        recommender = Recommender.open(store_path)
        measurements.append(
            (time.perf_counter() - started, read_memory_megabytes("VmRSS") - before)
        )
    peak = read_memory_megabytes("VmHWM") - before
    manifest = Store(LocalBackend(), Location.from_path(path)).read_manifest()
    size = manifest.size
    raw_megabytes = 4 * (RANK * (size.users + size.items) + size.ratings) / 1e6
    if blend := manifest.parameters.blend:
        print(f"Neighbours kept for each item: {blend.neighbour_count}")
    print("Loading the kernels, once in a process: {:.2f} s, {:.0f} MB".format(*measurements[0]))
    print("Opening: {:.2f} s, {:.0f} MB".format(*measurements[1]), f"({peak:.0f} MB at the peak)")
    print(f"The vectors and seen items, at 4 bytes a number: {raw_megabytes:.0f} MB\n")
    return recommender


def measure_latencies(request: Callable[[Any], Any], arguments: Any) -> np.ndarray:
    """The median and the 99th percentile, in microseconds."""
    times = []
    for argument in arguments:
        started = time.perf_counter()
        request(argument)
        times.append(time.perf_counter() - started)
    return 1e6 * np.percentile(times, [50, 99])


def measure_store(path: str, small_path: str) -> None:
    DriverThreads.count = 1
    recommender = measure_opening(path, small_path)

    from implicit.cpu.als import AlternatingLeastSquares
    from scipy import sparse

    # `implicit` gets the same vectors, and its rows of the matrix are cut before the clock starts.
    model, _ = persistence.load_version(Store(LocalBackend(), Location.from_path(path)))
    users, items = (columns.concat_rows(table.partitions.collect()) for table in model.tables)
    pairs = CooMatrix.concat(
        [partition.drop_ids() for partition in model.get_event_log().interactions.collect()]
    )
    seen = sparse.csr_matrix(
        (np.ones(len(pairs), np.float32), pairs.column_indices, pairs.compute_indptr())
    )
    peer = AlternatingLeastSquares(RANK, num_threads=1)
    peer.user_factors = users["exposure"]
    peer.item_factors = items["exposure"]

    rng = np.random.default_rng(0)
    sampled_users = rng.choice(seen.shape[0], REQUEST_COUNT, replace=False).tolist()
    rows = {user: seen[user] for user in sampled_users}
    baskets = {
        user: np.sort(rng.choice(rows[user].indices, BASKET_SIZE, False)) for user in sampled_users
    }
    basket_rows = {
        user: sparse.csr_matrix(
            (np.ones(BASKET_SIZE, np.float32), item_indices, [0, BASKET_SIZE]), (1, seen.shape[1])
        )
        for user, item_indices in baskets.items()
    }
    user_ids = users["id"].to_pylist()
    basket_ids = {
        user: items["id"].take(item_indices).to_pylist() for user, item_indices in baskets.items()
    }
    requests = {
        "A user's top 10": (
            lambda user: recommender.recommend(user_ids[user]),
            lambda user: peer.recommend(user, rows[user]),
        ),
        "A basket of five": (
            lambda user: recommender.recommend(items=basket_ids[user]),
            lambda user: peer.recommend(0, basket_rows[user], recalculate_user=True),
        ),
    }
    print("| µs | Median | implicit | Ratio | 99th percentile | implicit | Ratio |")
    print("|---" * 7 + "|")
    for name, request_functions in requests.items():
        # Five rounds in turns, since the machine's speed varies from one second to the next.
        own_latencies, peer_latencies = np.median(
            [
                [measure_latencies(request, sampled_users) for request in request_functions]
                for _ in range(5)
            ],
            axis=0,
        )
        cells = (
            f"{own_latency:.0f} | {peer_latency:.0f} | {peer_latency / own_latency:.1f}x"
            for own_latency, peer_latency in zip(own_latencies, peer_latencies, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    for items in (2_000,) if IS_TINY else (10_677, 200_000):
        ratings = generate_table(items)
        for name, settings in RANKINGS.items():
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "store")
                small_path = Path(directory, "small")
                create_store(ratings, path, **settings)
                create_store(ratings[: 2 * BATCH_SIZE], small_path, **settings)
                Recommender.open(small_path)  # compiles the kernels, if they are not on disk yet
                print(f"\n## {items:,} items, ranked by the {name}\n", flush=True)
                command = [sys.executable, "-m", "benchmarks.serving", path, small_path]
                subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    measure_store(*sys.argv[1:]) if sys.argv[1:] else main()
