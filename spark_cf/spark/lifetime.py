"""Release of cached RDDs and broadcasts when the Python object that owns them is collected."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

_release_queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
_start_lock = threading.Lock()  # Acquired once and never released, so that one thread starts.


def register_finalizer(owner: object, release: Callable[[], object]) -> weakref.finalize:
    """Call `release` after `owner` is garbage-collected.

    It runs on a background thread, because garbage collection can interrupt a call to the JVM, and
    a second call on the same connection would corrupt the first.
    """
    _ensure_thread_started()
    finalizer = weakref.finalize(owner, _release_queue.put, release)
    finalizer.atexit = False
    return finalizer


def wait_for_releases() -> None:
    """Block until every queued release has run."""
    _ensure_thread_started()
    queue_drained = threading.Event()
    _release_queue.put(queue_drained.set)
    queue_drained.wait()


def _ensure_thread_started() -> None:
    if _start_lock.acquire(blocking=False):
        threading.Thread(target=_process_releases, name="spark-cf-release", daemon=True).start()


def _process_releases() -> None:
    while True:
        release = _release_queue.get()
        with suppress(Exception):  # A stopped session has nothing left to release.
            release()
        del release  # Otherwise its references would live until the next release.
