"""Check the jobs on a real standalone cluster: a master and two workers, all on loopback.

    make archive && .venv/bin/python scripts/standalone.py [gals eifcf gibbs cluma incpp]

Drivers and executors use an empty Python environment, so spark-cf can come only from the archive.
Their home cannot be written to. Executors and a driver are killed on the way. Inc++ is always run,
with every job; the arguments choose which of the others are trained, by default all.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import venv
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyspark

ROOT = Path(__file__).resolve().parent.parent
SPARK_HOME = Path(pyspark.__file__).parent
ARCHIVE = ROOT / "dist" / "spark-cf.tar.gz"
FAST_JVM_OPTIONS = "-XX:TieredStopAtLevel=1"
TRAINING = {
    "gals": ("--algorithm gals", "partitioned"),
    "eifcf": ("--algorithm eifcf", "partitioned"),
    "gibbs": ("--set solver=gibbs", "broadcast"),
    "cluma": ("--algorithm cluma", "broadcast"),
    "incpp": ("--algorithm incpp", "broadcast"),
}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {description}.")
        time.sleep(0.01)


def kill_process_group(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Cluster:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.directory = directory
        self._stack = stack
        port = find_free_port()
        self.master = f"spark://127.0.0.1:{port}"
        self.log = directory / "job.log"
        venv.create(directory / "python")
        shutil.copytree(ROOT / "jobs", directory / "jobs")
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(directory / "driver", filter="data")
        (directory / "home").touch()  # a file, so that not even root can make a directory in it
        self.env = {name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ}
        self.env |= {
            "HOME": str(directory / "home"),
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(directory / "local"),
            "SPARK_SUBMIT_OPTS": FAST_JVM_OPTIONS,
            "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
            "PYSPARK_PYTHON": str(directory / "python" / "bin" / "python"),
        }
        self._start_daemon("master.Master", "master", "--port", port)
        self.workers = [
            self._start_daemon(
                "worker.Worker", name, self.master, "-c", 1, "-m", "1g", "-d", directory / name
            )
            for name in ("worker1", "worker2")
        ]
        log = directory / "master.log"
        wait_until(lambda: log.read_text().count("Registering worker") >= 2, "the workers")

    def _start_process(self, command: list, log: Path, **env: str) -> subprocess.Popen:
        with open(log, "w") as errors:
            process = subprocess.Popen(
                [*map(str, command)],
                env=self.env | env,
                cwd=self.directory,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        self._stack.callback(kill_process_group, process)
        return process

    def _start_daemon(self, class_name: str, name: str, *arguments: object) -> subprocess.Popen:
        command = [SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{class_name}"]
        command += ["--host", "127.0.0.1", "--webui-port", find_free_port(), *arguments]
        return self._start_process(command, self.directory / f"{name}.log")

    def submit_job(self, line: str) -> subprocess.Popen:
        job, *arguments = line.split()
        command = [SPARK_HOME / "bin" / "spark-submit", "--master", self.master]
        command += ["--properties-file", ROOT / "conf" / "standalone.properties"]
        command += ["--archives", f"{ARCHIVE}#spark-cf", "--executor-memory", "1g"]
        for setting in ("driver.host=127.0.0.1", "ui.enabled=false", "sql.shuffle.partitions=2"):
            command += ["--conf", f"spark.{setting}"]
        command += ["--conf", f"spark.executor.extraJavaOptions={FAST_JVM_OPTIONS}"]
        command += ["--conf", "spark.cores.max=2", f"jobs/{job}.py", *arguments, "--json"]
        return self._start_process(command, self.log, PYTHONPATH="driver")

    def wait_for_result(self, job: subprocess.Popen) -> dict:
        stdout, _ = job.communicate()
        if job.returncode:
            raise RuntimeError(f"Exit {job.returncode}: {stdout.decode()}\n{self.log.read_text()}")
        return json.loads(stdout)

    def run_job(self, line: str) -> dict:
        result = self.wait_for_result(self.submit_job(line))
        print(f"{line}: done in {result['seconds']} s", flush=True)
        return result

    def kill_executor(self) -> None:
        (executor,) = psutil.Process(self.workers[0].pid).children()
        for process in (*executor.children(recursive=True), executor):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def read_user_factors(store: Path) -> np.ndarray:
    (directory,) = store.glob("data/*-users-*")
    users = pd.read_parquet(directory).sort_values("id")
    return np.hstack([np.stack(users[name]) for name in ("exposure", "factors") if name in users])


def run_locally(directory: Path, line: str) -> dict:
    command = [Path(sys.executable).with_name("spark-cf"), *line.split(), "--json"]
    environment = os.environ | {"SPARK_SUBMIT_OPTS": FAST_JVM_OPTIONS}
    process = subprocess.run(
        command, cwd=directory, env=environment, check=True, capture_output=True
    )
    return json.loads(process.stdout)


def check_executor_loss(cluster: Cluster, name: str, flags: str, placement: str) -> None:
    directory = cluster.directory
    train = f"train --input old.parquet {flags} --set numPartitions=2 --set maxIter=8"
    if name != "gals":
        train += " --set exposureIter=1"
    run_locally(directory, f"{train} --store expected-{name}")
    job = cluster.submit_job(f"{train} --store {name} --set placement={placement}")
    iteration_pattern = re.compile(rf"{'exposure' if name == 'gals' else 'ratings'} [1-6]: loss")
    wait_until(
        lambda: iteration_pattern.search(cluster.log.read_text()) or job.poll() is not None,
        "training",
    )
    if job.poll() is not None:
        raise RuntimeError(f"It ended before it was disturbed: {cluster.wait_for_result(job)}")
    cluster.kill_executor()
    cluster.wait_for_result(job)
    max_difference = np.abs(
        read_user_factors(directory / name) - read_user_factors(directory / f"expected-{name}")
    ).max()
    print(
        f"{name}, {placement}, an executor killed: factors differ by {max_difference:.1g}",
        flush=True,
    )
    assert max_difference < 1e-3


def check_driver_loss(cluster: Cluster, update: str) -> None:
    store = cluster.directory / "incpp"
    before = {path: path.read_bytes() for path in store.glob("*/00000001*/*")}
    job = cluster.submit_job(update)
    wait_until(lambda: any(store.glob("data/00000002-*")) or job.poll() is not None, "the write")
    kill_process_group(job)
    assert job.returncode == -signal.SIGKILL, cluster.log.read_text()
    assert [path.name for path in store.glob("versions/*")] == ["00000001"]
    assert before and all(path.read_bytes() == content for path, content in before.items())
    print("The driver was killed while it wrote, and the store is as it was", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        directory = Path(temporary_directory)
        cluster = Cluster(directory, stack)
        run_locally(directory, "generate --shape demo --output all")
        ratings = pd.read_parquet(directory / "all").sample(frac=1, random_state=0)
        for subset_name, rows in (
            ("a", ratings[:3000]),
            ("b", ratings[3000:6000]),
            ("old", ratings[6000:]),
        ):
            rows.to_parquet(directory / f"{subset_name}.parquet", index=False)

        for name in dict.fromkeys([*(sys.argv[1:] or TRAINING), "incpp"]):
            check_executor_loss(cluster, name, *TRAINING[name])

        update = "update --store incpp --input a.parquet"
        check_driver_loss(cluster, update)
        assert cluster.run_job(update)["ratings"] == len(ratings) - 3000
        cluster.run_job("recommend --store incpp --output lists")
        assert len(pd.read_parquet(directory / "lists")) == ratings.user.nunique()
        retrain = "retrain --store incpp --holdout b.parquet --set exposureIter=10"
        assert cluster.run_job(retrain)["version"] == 3
    print("All checks passed")


if __name__ == "__main__":
    main()
