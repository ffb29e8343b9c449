"""What a store needs only on a local disk: fsync, and a lock that shows whether a writer is alive.

Writers share the lock, so they never wait for each other, and the kernel releases it when one dies.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from spark_cf.files import Location

_IS_POSIX = sys.platform != "win32"
# Spark's readers of the metadata directory skip hidden files.
_LOCK_FILE = Path("metadata", ".writers.lock")
_LOCK_FILE_MODE = 0o666  # The umask applies.


def sync_paths(*locations: Location) -> None:
    """Flush each local file's content, or each local directory's entries, to the disk."""
    for location in locations:
        if not (_IS_POSIX and location.local_path):
            continue
        try:
            descriptor = os.open(location.local_path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Some mounts have no fsync, and the store's parent need not be readable.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
                raise


@contextmanager
def hold_writer_lock(root: Location) -> Iterator[None]:
    """Mark this process as a live writer of the store at `root`."""
    with _acquire_lock(root, is_exclusive=False):
        yield


def may_have_live_writer(root: Location) -> bool:
    """Return False only if the lock shows that no process is writing to the store at `root`."""
    with _acquire_lock(root, is_exclusive=True) as is_acquired:
        return not is_acquired


@contextmanager
def _acquire_lock(root: Location, is_exclusive: bool) -> Iterator[bool]:
    if not (_IS_POSIX and root.local_path):
        yield False
        return
    import fcntl

    path = root.local_path / _LOCK_FILE
    access_mode = os.O_RDWR if is_exclusive else os.O_RDONLY  # NFS requires these.
    with ExitStack() as stack:
        try:
            path.parent.mkdir(exist_ok=True)
            descriptor = os.open(path, access_mode | os.O_CREAT, _LOCK_FILE_MODE)
            stack.callback(os.close, descriptor)
            fcntl.flock(
                descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_exclusive else fcntl.LOCK_SH
            )
            # Closing alone would leave the lock with a child that was forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            is_acquired = True
        except OSError:  # A writer holds it, or the mount has no locks.
            is_acquired = False
        yield is_acquired
