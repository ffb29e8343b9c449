"""Checkpoints of a fit, which let it continue after the loss of an executor."""

from collections.abc import Iterator
from contextlib import contextmanager

from spark_cf.store.data_directory import CHECKPOINT_DATA_KIND
from spark_cf.store.local_disk import hold_writer_lock
from spark_cf.store.object_versions import try_delete_noncurrent_versions
from spark_cf.store.versions import Store


@contextmanager
def checkpoint_to_store(store: Store) -> Iterator[None]:
    """Write the backend's checkpoints to `store`, the one location that every node can access.

    The directory is named like a version's data, so `prune` and `erase` delete what a killed job
    leaves behind.
    """
    store.require_writable()
    directory_name = store.generate_data_name(store.get_latest_version() + 1, CHECKPOINT_DATA_KIND)
    directory = store.locate_data(directory_name)
    try:
        with hold_writer_lock(store.root), store.backend.enable_checkpoints(directory):
            yield
    finally:
        # They may hold a user who was erased during the fit.
        manifest = store.find_readable_manifest() if store.root.is_on_s3 else None
        if manifest and manifest.deletions:
            try_delete_noncurrent_versions(store.root, directory)
