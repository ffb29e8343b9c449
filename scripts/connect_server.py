"""A real Spark Connect server on loopback, in a process of its own, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyspark

_START_TIMEOUT_SECONDS = 180


@contextmanager
def start_connect_server(directory: Path, properties: dict[str, str]) -> Iterator[str]:
    """Start a server that works and logs in `directory`, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    properties = properties | {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    spark_home = Path(pyspark.__file__).parent
    command = [
        spark_home / "bin" / "spark-submit",
        "--class",
        "org.apache.spark.sql.connect.service.SparkConnectServer",
        *(f"--conf={name}={value}" for name, value in properties.items()),
        "spark-internal",
    ]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONNECT")
    }
    environment |= {"SPARK_HOME": str(spark_home), "PYSPARK_PYTHON": sys.executable}
    log_path = directory / "connect-server.log"
    with log_path.open("w") as output:
        server = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log_path.read_text()[-2000:]}")
            time.sleep(0.2)
        yield f"sc://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
