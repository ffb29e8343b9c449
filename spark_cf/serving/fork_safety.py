"""Keeps a forked process, such as a web server's worker, from inheriting a lock that is held.

Only the forking thread exists in the child, so no other thread's lock would ever be released.
"""

import os
import threading
from weakref import WeakSet

from numba.core.compiler_lock import global_compiler_lock


class ProcessLocalLock:
    """Holds a `lock` that a forked child replaces with an unlocked one.

    The state that it guards must be consistent at any point at which a fork can occur.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _instances.add(self)


_instances: WeakSet[ProcessLocalLock] = WeakSet()


def _replace_locks() -> None:
    for instance in _instances:
        instance.lock = threading.Lock()


os.register_at_fork(after_in_child=_replace_locks)
# A new version may need a kernel that is not loaded yet. The compiler's state is inconsistent
# while its lock is held, so a fork waits for that lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
