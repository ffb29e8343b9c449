"""The `versions` command. It has its own module so that it imports no training code."""

from spark_cf.cli.job import CommandResult, Job
from spark_cf.operations.version_listing import describe_versions


def run_versions(job: Job) -> CommandResult:
    return describe_versions(job.store)


COMMANDS = {"versions": run_versions}
