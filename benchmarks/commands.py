"""Whole commands with no Java, on ml-100k as a CSV file, against a script on `implicit`.

Each side is a new process that goes from the file to every user's top 10 in a CSV file. Times are
medians of five, taken in turns, with the kernels and the bytecode already compiled, as after
`pip install` and a first run.
"""

import compileall
import os
import subprocess
import sys

import numpy as np

from benchmarks.common import (
    BIN_DIRECTORY,
    ROOT,
    get_session,
    load_dataset,
    print_row,
    reset_directory,
    run_sections,
    select_cases,
    time_call,
)

ROUND_COUNT = 5
IMPLICIT_SCRIPT = """
import numpy as np, pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

threadpool_limits(1, "blas")
rows = pd.read_csv("ratings.csv")
user_indices, user_ids = pd.factorize(rows["user"])
item_indices, item_ids = pd.factorize(rows["item"])
matrix = sparse.csr_matrix((np.float32(rows["rating"]), (user_indices, item_indices)))
model = AlternatingLeastSquares(64, 40, iterations=10, random_state=0)
model.fit(matrix, show_progress=False)
items, scores = model.recommend(np.arange(len(user_ids)), matrix, 10)
columns = {"user": user_ids.repeat(10), "item": item_ids[items.ravel()], "score": scores.ravel()}
pd.DataFrame(columns).to_csv("implicit.csv", index=False)
"""


def benchmark_local_engine() -> None:
    directory = reset_directory("commands")
    directory.mkdir(parents=True)
    load_dataset("ml-100k").to_csv(directory / "ratings.csv", index=False)
    get_session().stop()
    environment = os.environ | {"PATH": "", "JAVA_HOME": ""}
    environment.pop("OPENBLAS_NUM_THREADS", None)

    def time_process(*command: object) -> float:
        arguments = [*map(str, command)]
        options = {"cwd": directory, "env": environment, "check": True, "capture_output": True}
        return time_call(lambda: subprocess.run(arguments, **options))[0]

    def time_round(index: int) -> list[float]:
        program = BIN_DIRECTORY / "spark-cf"
        store = f"--store=store-{index}"
        return [
            time_process(sys.executable, "-c", IMPLICIT_SCRIPT),
            time_process(program, "train", store, "--input=ratings.csv"),
            time_process(program, "recommend", store, "--output=lists.csv"),
            time_process(program, "versions", store),
        ]

    compileall.compile_dir(ROOT / "spark_cf", quiet=1)
    time_round(-1)  # compiles the kernels
    rounds = [time_round(index) for index in select_cases(range(ROUND_COUNT))]
    peer, train, recommend, versions = np.median(rounds, axis=0).tolist()
    print_row("implicit s", "train s", "recommend s", "Ratio", "versions s")
    print_row(peer, train, recommend, (train + recommend) / peer, versions)


if __name__ == "__main__":
    run_sections(__doc__, local_engine=benchmark_local_engine)
