"""Reads samples in a background thread while the model computes."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

Request = tuple[Any, ...]
"""A function and its arguments, all hashable. The result must depend on nothing else."""

_DEPTH = 2


class ReadAhead:
    """Runs requests before they are needed. A result is found by its request, so no order can go wrong.

    There is no position to save or restore. All reads run on one thread, so they may share state.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")
        self._started: dict[Request, Future[Any]] = {}

    def results(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Yield each request's result, with the next few started. An error is raised in its request's turn.

        The caller may stop early. A later call that begins with those next requests gets their results.
        """
        upcoming = iter(requests)
        window = deque(islice(upcoming, 1 + _DEPTH))
        while window:
            for unwanted in self._started.keys() - window:
                self._started.pop(unwanted).cancel()
            for request in window:
                if request not in self._started:
                    self._started[request] = self._thread.submit(*request)
            yield self._started.pop(window.popleft()).result()
            window.extend(islice(upcoming, 1))

    def close(self) -> None:
        """Drop the reads that have not begun, and wait for the one that has."""
        self._thread.shutdown(cancel_futures=True)
