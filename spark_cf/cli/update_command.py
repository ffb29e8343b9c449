"""The `update` command."""

from __future__ import annotations

from spark_cf.cli.job import CommandResult, Job
from spark_cf.cli.pruning import prune_if_published
from spark_cf.errors import InputError
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.operations.update import UpdateRequest, update

_SOURCE_OPTIONS = {"input", "items", "delete_ratings", "delete_users", "readmit_users"}
_UPDATABLE_SETTINGS = ("counts", "ratingRange")


def run_update(job: Job) -> CommandResult:
    options = job.options
    sources = options.model_dump(include=_SOURCE_OPTIONS)
    if not any(sources.values()):
        raise InputError(
            "update needs --input, --items, --delete-ratings, --delete-users or --readmit-users."
        )
    # A shared [set] table also holds the settings of `train`, so only --set is an error.
    for name in sorted(job.settings):
        if name in job.invocation.flag_setting_names and name not in _UPDATABLE_SETTINGS:
            raise InputError(f"update can set counts and ratingRange. For {name}, use retrain.")
    request = UpdateRequest(
        **sources,
        accept=(options.accept,) if options.accept else (),
        replace=(options.replace,) if options.replace else (),
        set_aside=(options.set_aside,) if options.set_aside else (),
        settle_seconds=options.settle,
        settings={name: job.settings[name] for name in _UPDATABLE_SETTINGS if name in job.settings},
    )
    result = retry_on_conflict(lambda: update(job.store, request, job.read_options))
    return prune_if_published(job, result)


COMMANDS = {"update": run_update}
