"""Runs one compiled function on several threads.

Numba's own `prange` is not used: its threading layers either abort when two Python threads enter at once
or do not survive a fork, and its thread count is capped when Numba is imported.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="nemo-optim")  # started on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_on_threads(work: Callable[[], None], threads: int) -> None:
    """Call `work` here and on `threads - 1` others. Any one call must be able to finish the whole job."""
    helpers = [_pool().submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
