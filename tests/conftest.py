import json
import os
import sys
from contextlib import ExitStack

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, settings
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import to_arrow_schema
from samples import RATINGS, SCHEMA, generate_planted_ratings
from typer.testing import CliRunner

from scripts.connect_server import start_connect_server
from spark_cf.cli.app import build_app
from spark_cf.spark.compatibility import HAS_ARROW_TABLES, parse_ddl_schema

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--connect",
        nargs="?",
        const="start",
        metavar="ADDRESS",
        help="Run over Spark Connect: on this server, or on one that is started for the tests.",
    )


def pytest_runtest_setup(item):
    skipped_marker = "classic" if item.config.getoption("connect") else "connect"
    if item.get_closest_marker(skipped_marker):
        pytest.skip(f"needs a {skipped_marker} session")


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory):
    properties = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -Xss16m",
        "spark.python.unix.domain.socket.enabled": "true",
        # When a test fails a job on purpose and a task is slow to stop, Spark 3.5 kills that
        # task's workers, even one that is back in the pool. The next test would be handed it.
        "spark.python.task.killTimeout": "10m",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.execution.arrow.pyspark.enabled": "true",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with ExitStack() as stack:
        address = request.config.getoption("connect")
        if address == "start":
            server_directory = tmp_path_factory.mktemp("server")
            address = stack.enter_context(start_connect_server(server_directory, properties))
        builder = SparkSession.builder
        builder = builder.remote(address) if address else builder.config(map=properties)
        yield stack.enter_context(builder.getOrCreate())


@pytest.fixture(scope="session")
def split(spark):
    """Training and test ratings with a planted structure."""
    rows = generate_planted_ratings()
    test_size = len(rows) // 5
    return tuple(
        spark.createDataFrame(subset).localCheckpoint()
        for subset in (rows[test_size:], rows[:test_size])
    )


@pytest.fixture(scope="session")
def frame(spark):
    """A function from rows to a DataFrame. Arrow bypasses Python workers, which is faster."""

    def create_dataframe(rows, schema=SCHEMA):
        if not HAS_ARROW_TABLES:
            return spark.createDataFrame(rows, schema)
        schema = parse_ddl_schema(spark, schema)
        arrow_schema = to_arrow_schema(schema)
        records = [dict(zip(arrow_schema.names, row, strict=True)) for row in rows]
        return spark.createDataFrame(pa.Table.from_pylist(records, arrow_schema), schema)

    return create_dataframe


@pytest.fixture
def run(spark, tmp_path):
    """A function that runs a command line in which @ stands for the temporary directory."""
    RATINGS[1500:].to_csv(tmp_path / "train.csv", index=False)
    RATINGS[:1500].to_csv(tmp_path / "test.csv", index=False)
    app = build_app()

    def run_command(line, code=0):
        result = CliRunner().invoke(app, line.replace("@", f"{tmp_path}/").split())
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return run_command
