"""Warns of a stalled GPU run before NCCL's timeout ends it.

gloo raises an exception at its timeout, to which we add a hint. NCCL's watchdog aborts the process from a C++
thread instead. Making it raise (TORCH_NCCL_BLOCKING_WAIT) would have the host wait for every collective.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nemo_optim.training.launch.console import warn

_WARN_AT = 0.9
"""The share of the timeout after which to warn. NCCL's clock may have started a little before ours."""

_last_progress = 0.0


def note_progress(*_: object) -> None:
    """Record that this rank is not stalled. This is a forward hook, and does not touch the device."""
    global _last_progress
    _last_progress = time.monotonic()


@contextmanager
def warning_of_stalls(timeout_minutes: float) -> Iterator[None]:
    """Warn once if `note_progress` is not called for most of the timeout."""
    done, timeout = threading.Event(), timeout_minutes * 60 * _WARN_AT

    def watch() -> None:
        if _stalls(timeout, done.wait):
            warn(
                f"a rank on {socket.gethostname()} has made no progress for {timeout:g} s. If it is waiting "
                "for another rank, NCCL will abort the job after "
                f"trainer.distributed_timeout_minutes={timeout_minutes:g}. If that rank is only slow, raise "
                "the timeout. If not, run with NCCL_DEBUG=INFO and look for the rank whose log stops first."
            )

    note_progress()
    thread = threading.Thread(target=watch, name="stall watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _stalls(timeout: float, wait: Callable[[float], bool]) -> bool:
    """Return True once the last progress is `timeout` seconds old, or False if `wait` is cut short."""
    while (left := _last_progress + timeout - time.monotonic()) > 0:
        if wait(left):
            return False
    return True
