"""GALS against MLlib on a standalone cluster with 1 Gbit/s links, and the bytes that each sends.

    unshare --map-root-user --net python -m benchmarks.cluster

The master and the driver are in that network namespace, which has no way out. Each of two workers,
with one core, is in a namespace of its own. It needs Linux, with `ip`, `tc` and `nsenter`.
"""

import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pyspark

from benchmarks import peers
from benchmarks.common import ROOT, get_session, print_row, reset_directory, run_sections, time_call
from benchmarks.speed import IMPLICIT_SETTINGS, RANK, format_accuracy, load_splits
from spark_cf import GALS

DRIVER = "10.0.0.1"
WORKERS = {"link2": "10.0.0.2", "link3": "10.0.0.3"}
MASTER = f"spark://{DRIVER}:7077"
RATE_LIMIT = "root tbf rate 1gbit burst 256kb latency 50ms"


def run_commands(*lines: str) -> None:
    for line in lines:
        subprocess.run(line.split(), check=True)


def start_daemon(
    stack: ExitStack, address: str, class_name: str, *arguments: str
) -> subprocess.Popen:
    """A worker waits for a line on its input, by when its network is there."""
    home = Path(pyspark.__file__).parent
    directory = reset_directory(address)
    directory.mkdir(parents=True)
    command = [home / "bin" / "spark-class", f"org.apache.spark.deploy.{class_name}", *arguments]
    namespace_prefix = []
    if address != DRIVER:
        namespace_prefix = ["unshare", "--net", "sh", "-c", 'echo; read _; exec "$@"', "sh"]
    variables = {
        "SPARK_LOCAL_IP": address,
        "SPARK_LOCAL_HOSTNAME": address,
        "SPARK_HOME": str(home),
    }
    process = subprocess.Popen(
        [*namespace_prefix, *command, "--host", address],
        env=os.environ | variables | {"SPARK_WORKER_DIR": str(directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stack.enter_context((directory / "log").open("w")),
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process


def start_cluster(stack: ExitStack) -> None:
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        raise SystemExit("Run this in a new network namespace, as its --help says.")
    run_commands("ip link set lo up", "ip link add name hub type bridge", "ip link set hub up")
    run_commands(f"ip address add {DRIVER}/24 dev hub", f"tc qdisc add dev hub {RATE_LIMIT}")
    os.environ["SPARK_LOCAL_IP"] = os.environ["SPARK_LOCAL_HOSTNAME"] = DRIVER
    start_daemon(stack, DRIVER, "master.Master")
    for link, address in WORKERS.items():
        worker = start_daemon(
            stack, address, "worker.Worker", MASTER, "--cores", "1", "--memory", "4g"
        )
        worker.stdout.readline()
        nsenter = f"nsenter --target {worker.pid} --net"
        run_commands(f"ip link add name {link} type veth peer name wire netns {worker.pid}")
        run_commands(f"ip link set {link} master hub up", f"tc qdisc add dev {link} {RATE_LIMIT}")
        run_commands(f"{nsenter} ip link set lo up", f"{nsenter} ip link set wire up")
        run_commands(
            f"{nsenter} ip address add {address}/24 dev wire",
            f"{nsenter} tc qdisc add dev wire {RATE_LIMIT}",
        )
        worker.stdin.close()


def count_sent_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return counters["hub"].bytes_sent + sum(counters[link].bytes_recv for link in WORKERS)


def benchmark_standalone() -> None:
    with ExitStack() as stack:
        start_cluster(stack)
        spark_properties = {
            "spark.master": MASTER,
            "spark.executor.memory": "4g",
            "spark.executorEnv.PYTHONPATH": str(ROOT),
            "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
            "spark.python.unix.domain.socket.dir": "/tmp",
        }
        spark = stack.enter_context(get_session("4g", spark_properties))
        while spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() <= len(WORKERS):
            time.sleep(0.5)
        train = load_splits()[0]
        estimators = {"MLlib": peers.create_als(RANK, **IMPLICIT_SETTINGS)} | {
            f"GALS, {placement}": GALS(rank=RANK, maxIter=10, placement=placement)
            for placement in ("broadcast", "partitioned")
        }
        print_row("Fit", "Seconds", "MB sent", "NDCG")
        for name, estimator in estimators.items():
            before = count_sent_bytes()
            seconds, model = time_call(lambda estimator=estimator: estimator.fit(train))
            megabytes = (count_sent_bytes() - before) / 1e6
            model = peers.wrap_als_model(model, train, False) if name == "MLlib" else model
            print_row(name, seconds, megabytes, format_accuracy(model))


if __name__ == "__main__":
    run_sections(__doc__, standalone=benchmark_standalone)
