"""A nightly update and lists, for Airflow 3 with its Apache Spark provider.

In cluster mode spark-submit does not pass on a job's exit code, and may succeed when the job has
failed. So each job writes a report, and the task after it decides from that.
"""

import json
from datetime import datetime

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG, ObjectStoragePath, task

JOBS = "local:///usr/local/share/spark-cf/jobs"  # in the image of conf/Dockerfile
PROPERTIES = "/etc/spark-cf/kubernetes.properties"  # on Airflow's workers
ROOT = "s3a://BUCKET/shop"
HELD = 3


@task(trigger_rule="none_skipped")  # also when spark-submit has failed
def outcome(report: str, allowed: list[int]) -> int:
    file = ObjectStoragePath(report.replace("s3a://", "s3://"))
    if not file.exists():
        raise RuntimeError("The job did not start. See the log of spark-submit.")
    result = json.loads(file.read_text())
    if result["exitCode"] not in allowed:
        cause = result.get("error") or result.get("held") or result.get("gate") or "It was killed."
        raise RuntimeError(f"Exit code {result['exitCode']}: {cause}")
    return result["exitCode"]


def job(command: str, *flags: str) -> tuple[SparkSubmitOperator, str]:
    # Without the colons of a run's id, which Hadoop's paths refuse.
    report = ROOT + "/runs/{{ run_id | replace(':', '') }}/" + f"{command}.json"
    submit = SparkSubmitOperator(
        task_id=command,
        name=f"spark-cf-{command}",
        conn_id="spark_default",  # its host is the master, and its deploy mode is cluster
        properties_file=PROPERTIES,
        application=f"{JOBS}/{command}.py",
        application_args=["--store", f"{ROOT}/model", *flags, "--report", report],
    )
    return submit, report


with DAG(
    "spark_cf_nightly", schedule="0 2 * * *", start_date=datetime(2025, 1, 1), max_active_runs=1
) as dag:
    update, updated = job("update", "--input", f"{ROOT}/incoming", "--keep", "10")
    recommend, listed = job("recommend", "--output", f"{ROOT}/lists")

    # A held batch fails the run, so that somebody looks at it. The lists are still written.
    update >> outcome.override(task_id="nothing_held")(updated, [0])
    update >> outcome.override(task_id="updated")(updated, [0, HELD]) >> recommend
    recommend >> outcome.override(task_id="listed")(listed, [0])
