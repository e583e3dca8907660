"""Locks a file against other processes.

This calls `flock` itself. `filelock` would fall back to a lock that outlives a killed job, and only its
newest releases, which GPU images lack, can be told not to.
"""

import fcntl
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO


def lock_file(path: Path, wait: bool = True) -> TextIO:
    """Open a file, and hold its lock until it is closed or the process ends.

    Raises `BlockingIOError` if another process has it and `wait` is false, and `OSError` if the file system
    has no locks.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("a"))
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        on_failure.pop_all()
    return file
