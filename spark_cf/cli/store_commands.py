"""The commands that maintain or export a store: rollback, erase, prune and export."""

from spark_cf.cli.job import CommandResult, Job
from spark_cf.operations.erase import erase_listed_users
from spark_cf.operations.export import export_factors
from spark_cf.operations.prune import prune
from spark_cf.operations.rollback import rollback


def run_rollback(job: Job) -> CommandResult:
    return rollback(job.store, job.options.version, job.options.drop_batch)


def run_erase(job: Job) -> CommandResult:
    return erase_listed_users(job.store, job.options.users, job.read_options)


def run_prune(job: Job) -> CommandResult:
    return prune(job.store, job.options.keep, job.options.compact)


def run_export(job: Job) -> CommandResult:
    output = job.open_file_output()
    output.write_bytes(export_factors(job.load_model()))
    return {"output": str(output.target)}


COMMANDS = {
    "rollback": run_rollback,
    "erase": run_erase,
    "prune": run_prune,
    "export": run_export,
}
