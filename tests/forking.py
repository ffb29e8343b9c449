"""Runs a function in a forked child process."""

import gc
import os
import signal
import traceback
import warnings

CHILD_TIMEOUT_SECONDS = 120


def start_child(function):
    """Call `function` in a child, which exits with 1 if it raises. Return its process id."""
    # Python warns if there are threads. spark-cf and pyarrow recreate their pools in a child.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if process_id:
        return process_id
    try:
        gc.disable()  # A finaliser of a Py4J object would write to the parent's socket.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(CHILD_TIMEOUT_SECONDS)
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_child(process_id):
    """Return the child's exit code, or the negated number of the signal that ended it."""
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
