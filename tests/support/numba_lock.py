"""Lets one process at a time use Numba's compiler, so that each kernel is compiled once.

A kernel takes seconds for each mix of dtypes, and all ranks need it in the same step. With the lock, one rank
compiles it, and the others then find it in Numba's cache.
"""

import fcntl
import os
import threading
from functools import cache

from numba.core import event


class _FileLock(event.Listener, threading.local):
    """Holds a lock on this file whenever Numba holds its own, which is reentrant."""

    depth = 0

    def on_start(self, _):
        if not self.depth:
            self.descriptor = os.open(__file__, os.O_RDONLY)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        self.depth += 1

    def on_end(self, _):
        self.depth -= 1
        if not self.depth:
            os.close(self.descriptor)


@cache
def compile_in_turns():
    event.register("numba:compiler_lock", _FileLock())
