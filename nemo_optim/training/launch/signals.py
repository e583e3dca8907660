"""Turns signals and the time limit into a request to save and stop. Imports no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_WATCH_SECONDS = 0.1


@contextmanager
def handling_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Send the stop signals to `handler`. One that is ignored, as SIGHUP is under `nohup`, stays ignored."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for number, current in before.items():
        if current != signal.SIG_IGN:
            signal.signal(number, lambda number, _: handler(number))
    try:
        yield
    finally:
        for number, current in before.items():
            signal.signal(number, current)


class StopRequest:
    """Records whether this rank has received a stop signal or reached `trainer.max_time`."""

    def __init__(self, seconds: float | None) -> None:
        self.signal = 0
        self._deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def on_signal(self, number: int) -> None:
        if number == self.signal == signal.SIGINT:
            os._exit(128 + number)  # a second Ctrl-C; an unfinished save does no harm
        self.signal = number


def exit_with_parent(parent: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """Exit when the parent process dies, since a launcher that gets SIGKILL cannot end its ranks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        clean_up()
        os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
