"""The `--keep` flag of the commands that publish a version."""

from spark_cf.cli.job import CommandResult, Job


def prune_if_published(job: Job, result: CommandResult) -> CommandResult:
    """Apply `--keep` after a version was published, and add the pruned versions to `result`."""
    if not (job.options.keep and result["published"]):
        return result
    return result | {"pruned": job.store.prune_versions(job.options.keep)}
