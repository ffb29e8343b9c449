"""Every benchmark on tiny generated data, to show that it still runs. The figures mean nothing.

python -m benchmarks.tiny [MODULE ...]
"""

import os
import runpy
import subprocess
import sys

os.environ["BENCHMARKS_TINY"] = "1"
os.environ["SPARK_SUBMIT_OPTS"] = "-XX:TieredStopAtLevel=1"

import numpy as np
import pandas as pd

from benchmarks.common import DATA_DIRECTORY, get_generated_path

# The last three stop the session that the others share.
MODULES = "future shop accuracy papers updates gate features reading serving speed scale"
MODULES += " cluster commands shortcuts connect"
RATED_DATASETS = "ml-100k ml-1m ml-latest-small movietweetings-100k amazon-toys eachmovie-sample"
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]


def write_placeholder_datasets() -> None:
    """Write generated rows under the real data sets' names, and with their columns."""
    rows = pd.read_parquet(get_generated_path("ml-10m")).sort_values("timestamp")
    pairs = rows[["user", "item"]]
    days = np.arange(len(rows)) * 30 // len(rows)
    rows["timestamp"] = 10**9 + 86_400 * days + np.arange(len(rows))
    datasets = dict.fromkeys(RATED_DATASETS.split(), rows) | {
        "online-retail": pd.concat([rows, rows[::5]]).drop(columns="rating"),
        "beauty": rows.drop(columns="rating"),
        "gowalla": pairs.assign(is_test=np.arange(len(rows)) % 5 == 0),
    }
    for name, dataset in datasets.items():
        (DATA_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
        dataset.to_csv(DATA_DIRECTORY / name / "ratings.csv", index=False)
    items = rows["item"].drop_duplicates().to_frame()
    items["description"] = [f"word{item % 7} word{item % 11}" for item in items["item"]]
    items.to_csv(DATA_DIRECTORY / "online-retail" / "items.csv", index=False)


def main() -> None:
    names = sys.argv[1:] or MODULES.split()
    sys.argv[1:] = []
    write_placeholder_datasets()
    for name in names:
        print(f"\n# {name}", flush=True)
        if name != "cluster":
            runpy.run_module(f"benchmarks.{name}", run_name="__main__")
        elif subprocess.run(["sh", "-c", '"$@" tc qdisc', "sh", *UNSHARE_COMMAND]).returncode:
            print("Left out: this machine gives no network namespace, or has no `tc`.")
        else:
            subprocess.run(
                [*UNSHARE_COMMAND, sys.executable, "-m", "benchmarks.cluster"], check=True
            )


if __name__ == "__main__":
    main()
