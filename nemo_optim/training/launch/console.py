"""Warnings and errors, said once a node, and an output that may close at any time."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from nemo_optim.training.launch.world import first_to_say


def warn(message: str) -> None:
    """Print a warning without breaking a progress bar, from only one of a node's ranks."""
    _say(f"warning: {message}", topic=message)


def fail(message: str) -> None:
    """Print an error, unless another of this node's ranks has failed first."""
    _say(f"error: {message}", topic="error")


def _say(line: str, topic: str) -> None:
    with first_to_say(topic) as first:
        if first:
            tqdm.write(line, file=sys.stderr)
            sys.stderr.flush()


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<11} {text}" for label, text in rows)


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Ctrl-C on `train.py | tee` ends the reader first, and that must not cost the run its save."""
    try:
        yield
    except OSError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
