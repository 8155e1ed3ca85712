"""Makes a fork wait for the compiles in progress.

A child inherits NVRTC's internal locks without the threads that hold them, and could wait on them for ever.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_entrance = threading.Lock()  # held by a fork, so that a stream of new compiles cannot keep it waiting
_changed = threading.Condition()
_running = 0


@contextlib.contextmanager
def delays_fork() -> Iterator[None]:
    """No thread forks while this block runs. Blocks may run in parallel, but must not nest."""
    global _running
    with _entrance, _changed:
        _running += 1
    try:
        yield
    finally:
        with _changed:
            _running -= 1
            _changed.notify_all()


def _before_fork() -> None:
    _entrance.acquire()
    with _changed:
        _changed.wait_for(lambda: _running == 0)


os.register_at_fork(before=_before_fork, after_in_parent=_entrance.release, after_in_child=_entrance.release)
