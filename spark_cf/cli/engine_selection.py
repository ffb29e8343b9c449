"""Decides whether a command runs in this process or on Spark. docs/jobs.md lists the rules.

The decision reads file listings and the store's manifest, and no rows. What only reading can
show raises `SparkRequiredError` later, and with `--engine auto` the runner then starts Spark.
"""

import logging
from collections.abc import Iterator

from spark_cf.cli.config import Invocation
from spark_cf.cli.spark_environment import is_spark_configured
from spark_cf.engine.local_backend import LocalBackend, get_physical_memory
from spark_cf.errors import InputError, SparkCFError
from spark_cf.files import parse_scheme
from spark_cf.store.versions import Store

logger = logging.getLogger("spark_cf")

# The options that name a file, a directory or a table to read.
_SOURCE_OPTIONS = (
    "input",
    "holdout",
    "items",
    "users",
    "baskets",
    "of",
    "allow_items",
    "block_items",
    "delete_ratings",
    "delete_users",
    "readmit_users",
)
_LOCAL_SCHEMES = (None, "file")
_PYARROW_SCHEMES = (*_LOCAL_SCHEMES, "s3", "s3a", "gs")
_DRIVER_PLACEMENTS = ("auto", "driver")
# The inputs may use this fraction of physical memory. Placement applies the same to the model.
_MAX_MEMORY_FRACTION = 0.5
# A job's peak memory as a multiple of the peak while reading: it also sorts and indexes the rows.
_JOB_TO_READ_MEMORY_RATIO = 2
_BYTES_PER_LIST_ENTRY = 40  # an index, a score and an id, before and after conversion to Arrow


def should_use_spark(invocation: Invocation) -> bool:
    """Return whether to run `invocation` on Spark.

    Raises:
        InputError: If `--engine local` is given for something that requires Spark.
    """
    if invocation.engine == "spark":
        return True
    if invocation.engine == "local":
        if reason := _find_spark_requirement(invocation):
            raise InputError(
                f"--engine local cannot be used, because {reason}. Use --engine spark."
            )
        return False

    if invocation.options.requires_spark or invocation.spark_properties or is_spark_configured():
        return True
    reason = _find_spark_requirement(invocation) or _find_spark_preference(invocation)
    if reason:
        logger.info("Using Spark, because %s.", reason)
    return reason is not None


def _find_spark_requirement(invocation: Invocation) -> str | None:
    """Return why the local engine cannot run `invocation`, if its arguments show that."""
    if invocation.options.requires_spark:
        return f"{invocation.command} runs only on Spark"
    placement = invocation.settings.get("placement", "auto")
    if placement not in _DRIVER_PLACEMENTS:
        return f"placement={placement} distributes the data to executors"
    for path in _iterate_paths(invocation):
        if (scheme := parse_scheme(path)) not in _PYARROW_SCHEMES:
            return f"{scheme}: paths are accessed through Hadoop"
    return None


def _find_spark_preference(invocation: Invocation) -> str | None:
    """Return why `--engine auto` selects Spark, unless all data is local and fits in memory."""
    for path in _iterate_paths(invocation):
        if (scheme := parse_scheme(path)) not in _LOCAL_SCHEMES:
            return f"{scheme}: paths are not local"
    if output := getattr(invocation.options, "output", None):
        from spark_cf.io.writers import is_catalog_output

        # `export` has no output format, and always writes a file.
        if is_catalog_output(output, getattr(invocation.options, "output_format", "npz")):
            return f"the output {output} is a catalog table"
    return _check_sources(invocation) or _check_store(invocation)


def _list_sources(invocation: Invocation) -> list[str]:
    sources = (getattr(invocation.options, name, None) for name in _SOURCE_OPTIONS)
    return [source for source in sources if source]


def _iterate_paths(invocation: Invocation) -> Iterator[str]:
    """Yield every path or table name that the command reads or writes."""
    yield from _list_sources(invocation)
    destinations = [getattr(invocation.options, name, None) for name in ("store", "output")]
    yield from filter(None, [*destinations, invocation.report_path])


def _get_memory_limit() -> float:
    return _MAX_MEMORY_FRACTION * get_physical_memory()


def _check_sources(invocation: Invocation) -> str | None:
    """Return why the command's inputs should be read by Spark, if they should."""
    sources = _list_sources(invocation)
    if not sources:
        return None
    from spark_cf.io.source_size import estimate_source

    required_bytes = 0
    for source in sources:
        estimate = estimate_source(source, invocation.read_options)
        if not estimate.is_locally_readable:
            return f"{source} is not a local file or directory that pyarrow can read"
        required_bytes += _JOB_TO_READ_MEMORY_RATIO * estimate.memory_bytes
    if required_bytes > _get_memory_limit():
        return f"the input would need about {required_bytes / 2**30:.1f} GiB of memory"
    return None


def _check_store(invocation: Invocation) -> str | None:
    """Return why the stored model should be loaded on Spark, if it should."""
    options = invocation.options
    if not options.loads_model:
        return None
    from spark_cf.algorithms.registry import ALGORITHMS

    backend = LocalBackend()
    store = Store(backend, backend.locate(options.store))
    try:
        manifest = store.read_manifest(getattr(options, "version", None))
    except SparkCFError:
        return None  # The store is new, or the command itself reports the error.

    algorithm = ALGORITHMS[manifest.algorithm]
    settings = algorithm.settings_class.from_dict(manifest.settings)
    if settings.placement not in _DRIVER_PLACEMENTS:
        return f"the stored model has placement={settings.placement}"
    try:
        is_on_driver = algorithm.plan_execution(backend, manifest.size, settings).ratings_on_driver
    except InputError:
        is_on_driver = False
    if not is_on_driver:
        return "the stored model does not fit in memory"

    if options.lists_all_queries:
        entry_count = options.top * max(manifest.size.users, manifest.size.items)
        if entry_count * _BYTES_PER_LIST_ENTRY > _get_memory_limit():
            return f"up to {entry_count:,} list entries do not fit in memory"
    return None
