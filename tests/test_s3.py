"""Stores, inputs and outputs on an S3 server on loopback, through pyarrow and through Hadoop."""

import json
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import local
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore import client, exceptions, session
from cli_runner import CommandRunner
from pyarrow import fs
from samples import generate_planted_ratings
from store_scan import contains_text
from subprocesses import CHILD_ENVIRONMENT

from spark_cf import ConflictError, Recommender
from spark_cf.files import Location
from spark_cf.operations.checkpoints import checkpoint_to_store
from spark_cf.operations.erase import erase
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.store import election, persistence, tables

pytestmark = pytest.mark.slow

RATINGS = generate_planted_ratings()
S3A_JARS = Path(sys.prefix, "s3a", "sagemaker_pyspark", "jars")  # `make test-all` puts them here
FAST_SETTINGS = "--algorithm gals --set rank=2 --set maxIter=1"


@pytest.fixture(scope="module")
def aws():
    """Environment variables that point every S3 client at the loopback server."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
    }
    variables["AWS_ENDPOINT_URL_S3"] = variables["AWS_ENDPOINT_URL"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        filesystem = fs.S3FileSystem(
            endpoint_override=variables["AWS_ENDPOINT_URL"], allow_bucket_creation=True
        )
        filesystem.create_dir("bucket")
        yield variables
    server.stop()


@pytest.fixture
def root(aws):
    return Location.from_path(f"s3://bucket/{uuid.uuid4().hex}")


def prepare_commands(root, uri):
    """Write the inputs under `root`, and return commands that use them at `uri`."""
    (root / "ratings.csv").write_bytes(RATINGS.to_csv(index=False).encode())
    (root / "incoming" / "monday.csv").write_bytes(b"user,item,rating\n999,1,4\n999,2,3\n")
    store = f"--store {uri}/store --json"
    return [
        f"train --input {uri}/ratings.csv {store} {FAST_SETTINGS}",
        f"update --input {uri}/incoming --settle 0 {store}",
        f"recommend --output {uri}/lists {store} --top 1",
        f"recommend --output {uri}/lists {store} --top 2",
        f"recommend --output {uri}/lists.csv {store} --top 1",
        f"recommend --output {uri}/lists.delta {store} --top 1",
        f"rollback {store}",
        f"update --input {uri}/incoming --settle 0 {store}",
        f"prune --keep 1 {store} --report {uri}/prune.json",
    ]


def assert_commands_succeeded(root, results):
    import deltalake

    assert [result.get("version") for result in results] == [1, 2, *[None] * 4, 3, 3, 3]
    assert json.loads((root / "prune.json").read_bytes())["pruned"] == [1, 2]
    with (root / "lists").open_local_copy() as directory:
        lists = pq.read_table(directory).to_pydict()
    assert sorted(map(int, lists["user"])) == [*range(150), 999]
    assert set(map(len, lists["recommendations"])) == {2}
    assert len((root / "lists.csv").read_bytes().splitlines()) == 152
    assert len(pa.table(deltalake.DeltaTable(str(root / "lists.delta")).scan())) == 151
    assert not [entry for entry in root.list_entries() if entry.location.name.endswith(".tmp")]
    referenced_names = {
        dataset.name for dataset in local.open_store(str(root / "store")).read_manifest().data_files
    }
    assert {
        entry.location.name for entry in (root / "store" / "data").list_entries()
    } == referenced_names
    assert len(Recommender.open(str(root / "store")).recommend(999, 3)) == 3


def test_commands_work_on_s3_without_hadoop_connector(run, root):
    assert_commands_succeeded(root, [run(line) for line in prepare_commands(root, root)])
    (root / "ratings.json").write_bytes(b'{"user": 1, "item": 2}\n')
    assert "hadoop-aws" in run(f"train --input {root}/ratings.json --store @store", 2)


HADOOP_PROGRAM = """
import json, sys
from pyspark.sql import SparkSession
from spark_cf.spark.hadoop import resolve_location
from spark_cf.cli.app import build_app
conf, lines, uri = json.loads(sys.argv[1])
spark = SparkSession.builder.config(map=conf).getOrCreate()
assert not resolve_location(spark, uri).is_remote_via_arrow
for line in lines:
    assert not build_app()(line.split(), standalone_mode=False), line
"""


def run_through_s3a(aws, command_lines, uri):
    """Run the commands in a Spark process that has the S3A connector, and return their reports."""
    jars = [*S3A_JARS.glob("hadoop-aws-*.jar"), *S3A_JARS.glob("aws-java-sdk-bundle-*.jar")]
    assert len(jars) == 2, "Run `make test-all`, which installs the S3A connector."
    s3a = {
        "endpoint": aws["AWS_ENDPOINT_URL"],
        "path.style.access": "true",
        "access.key": "dummy",
        "secret.key": "dummy",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    }
    # This connector is older than Spark's Hadoop, and cannot read the units in its defaults.
    durations = "threads.keepalivetime connection.establish.timeout connection.timeout"
    s3a |= dict.fromkeys([*durations.split(), "multipart.purge.age"], "60000")
    conf = {f"spark.hadoop.fs.s3a.{name}": value for name, value in s3a.items()} | {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.driver.extraClassPath": ":".join(map(str, jars)),
    }
    program = [
        sys.executable,
        "-c",
        HADOOP_PROGRAM,
        json.dumps([conf, command_lines, uri]),
    ]
    process = subprocess.run(
        program, env=CHILD_ENVIRONMENT | aws, capture_output=True, text=True, timeout=280
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return list(map(json.loads, process.stdout.splitlines()))


def test_commands_work_on_s3_through_s3a(aws, root):
    uri = str(root).replace("s3:", "s3a:")
    assert_commands_succeeded(root, run_through_s3a(aws, prepare_commands(root, uri), uri))


def test_create_if_absent_keeps_existing_object(root):
    for content in (b"first", b"second"):
        (root / "file").create_if_absent(content)
    assert (root / "file").read_bytes() == b"first"


@pytest.mark.parametrize("is_conditional", [True, False])
def test_concurrent_writers_each_publish_their_events(root, monkeypatch, is_conditional):
    if not is_conditional:
        monkeypatch.setattr("spark_cf.files._put_if_absent", lambda *_: False)
    store = local.open_store(str(root))
    barrier = threading.Barrier(3, timeout=120)
    persistence.save_version(
        local.fit_model(RATINGS, rank=2, maxIter=1), store, persistence.VersionRef()
    )
    update_lock = threading.Lock()
    elect_winner = election.elect_winner

    def elect_after_barrier(vote_directory, candidate):
        if vote_directory.name.startswith("00000002"):
            barrier.wait()
        return elect_winner(vote_directory, candidate)

    def publish_update(user):
        with update_lock:  # only the writing is meant to overlap
            model, version_ref = persistence.load_version(store)
            model = local.update_model(model, [(user, 1, 4.0)])
        return persistence.save_version(model, store, version_ref)[1].version

    monkeypatch.setattr(election, "elect_winner", elect_after_barrier)
    with ThreadPoolExecutor(3) as executor:
        versions = executor.map(
            lambda user: retry_on_conflict(lambda: publish_update(user)), (901, 902, 903)
        )
        assert sorted(versions) == [2, 3, 4]
    assert {(901, 1), (902, 1), (903, 1)} <= local.get_interactions(
        persistence.load_version(store)[0]
    ).keys()


def test_next_writer_commits_manifest_of_dead_election_winner(root, monkeypatch):
    store = local.open_store(str(root))
    model = local.fit_model(RATINGS, rank=2, maxIter=1)
    model, version_ref = persistence.save_version(model, store, persistence.VersionRef())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Location, "create_if_absent", lambda *_: 1 / 0)
        persistence.save_version(local.update_model(model, [(901, 1, 4.0)]), store, version_ref)
    assert store.get_latest_version() == 1
    with pytest.raises(ConflictError):
        persistence.save_version(local.update_model(model, [(902, 1, 4.0)]), store, version_ref)
    assert (901, 1) in local.get_interactions(persistence.load_version(store)[0])


ERASED_USER = "alice77"


class Bucket:
    """A new bucket on the loopback server, with a store at `store_uri` that has ERASED_USER."""

    def __init__(self, aws, directory, is_versioned=True):
        self.name = uuid.uuid4().hex
        self.store_uri = f"s3://{self.name}/store"
        self.client = session.get_session().create_client(
            "s3", endpoint_url=aws["AWS_ENDPOINT_URL"]
        )
        self.client.create_bucket(Bucket=self.name)
        if is_versioned:
            self.client.put_bucket_versioning(
                Bucket=self.name, VersioningConfiguration={"Status": "Enabled"}
            )
        self.cli = CommandRunner(directory, "local")
        self.cli.write_file("export.csv", f"user,item\n{ERASED_USER},a\nu,a\nu,b\nv,b\n")
        self.cli.write_file("users.txt", f"{ERASED_USER}\n")
        self.cli(f"train --input @export.csv --store {self.store_uri} {FAST_SETTINGS}")

    def run_erase(self, exit_code=0):
        return self.cli(f"erase --users @users.txt --store {self.store_uri}", exit_code)

    def find_keys_with_user(self):
        """Return the key of each object version, current or not, that has ERASED_USER."""
        keys = []
        for version in self.client.list_object_versions(Bucket=self.name)["Versions"]:
            response = self.client.get_object(
                Bucket=self.name, Key=version["Key"], VersionId=version["VersionId"]
            )
            if contains_text(response["Body"].read(), ERASED_USER):
                keys.append(version["Key"])
        return keys


def refuse_operation(monkeypatch, refused_name):
    """Make botocore's clients answer the operation `refused_name` with AccessDenied."""
    make_api_call = client.BaseClient._make_api_call

    def call_unless_refused(self, name, arguments):
        if name == refused_name:
            raise exceptions.ClientError({"Error": {"Code": "AccessDenied"}}, name)
        return make_api_call(self, name, arguments)

    monkeypatch.setattr(client.BaseClient, "_make_api_call", call_unless_refused)


def test_erase_deletes_noncurrent_versions_of_only_the_store(aws, tmp_path):
    bucket = Bucket(aws, tmp_path)
    for content in (ERASED_USER, "replaced"):
        bucket.client.put_object(Bucket=bucket.name, Key="store-inputs/1.csv", Body=content)
    bucket.run_erase()
    assert bucket.find_keys_with_user() == ["store-inputs/1.csv"]
    bucket.cli(f"rollback --store {bucket.store_uri}")


def test_erase_through_s3a_deletes_noncurrent_versions(aws, tmp_path):
    bucket = Bucket(aws, tmp_path)
    uri = bucket.store_uri.replace("s3:", "s3a:")
    command_line = f"erase --engine spark --users {tmp_path}/users.txt --store {uri} --json"
    (report,) = run_through_s3a(aws, [command_line], uri)
    assert report["removedEvents"] == 1
    assert bucket.find_keys_with_user() == []


@pytest.mark.parametrize(
    ("refused_name", "expected_message"),
    [("ListObjectVersions", "may remain under"), ("DeleteObject", "including store/data/")],
)
def test_erase_fails_if_noncurrent_versions_remain(
    aws, tmp_path, monkeypatch, refused_name, expected_message
):
    bucket = Bucket(aws, tmp_path)
    with monkeypatch.context() as patch:
        refuse_operation(patch, refused_name)
        output = bucket.run_erase(exit_code=1)
    assert expected_message in output
    assert "AccessDenied" in output
    assert bucket.find_keys_with_user()
    bucket.run_erase()
    assert bucket.find_keys_with_user() == []


def test_erase_in_unversioned_bucket_needs_no_permission_for_versions(aws, tmp_path, monkeypatch):
    bucket = Bucket(aws, tmp_path, is_versioned=False)
    refuse_operation(monkeypatch, "ListObjectVersions")
    bucket.run_erase()


def test_checkpoints_that_outlast_erase_leave_no_noncurrent_version(aws, tmp_path, monkeypatch):
    bucket = Bucket(aws, tmp_path)
    store = local.open_store(bucket.store_uri)

    @contextmanager
    def enable_checkpoints(directory):
        yield
        (directory / "part-0").write_bytes(ERASED_USER.encode())
        directory.delete()

    monkeypatch.setattr(store.backend, "enable_checkpoints", enable_checkpoints)
    with checkpoint_to_store(store):
        bucket.run_erase()
    assert bucket.find_keys_with_user() == []


def test_writer_that_loses_to_erase_leaves_no_noncurrent_version(aws, tmp_path, monkeypatch):
    bucket = Bucket(aws, tmp_path)
    store = local.open_store(bucket.store_uri)
    model, version_ref = persistence.load_version(store)
    model.get_event_log()
    write_table = tables.write_table

    def write_after_erasure(*arguments):
        monkeypatch.setattr(tables, "write_table", write_table)
        erase(store, local.to_row_source(pd.DataFrame({"user": [ERASED_USER]})))
        return write_table(*arguments)

    monkeypatch.setattr(tables, "write_table", write_after_erasure)
    with pytest.raises(ConflictError):
        persistence.save_version(model, store, version_ref)
    assert bucket.find_keys_with_user() == []
