"""Failures that the user can fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nemo_optim.errors import ConfigError as ConfigError


class TrainingError(RuntimeError):
    """A run cannot make progress. The message gives the cause and what to try."""


class DivergenceError(TrainingError):
    """The gradients stay non-finite. Every rank raises this at the same step."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that names the choice closest to `word`, or lists them all if none is close."""
    names = sorted(choices)
    close = difflib.get_close_matches(word.rpartition(".")[2], [n.rpartition(".")[2] for n in names], n=1)
    if close:
        return f"Did you mean {' or '.join(n for n in names if n.rpartition('.')[2] == close[0])}?"
    return f"Choose from {', '.join(names)}."


@contextmanager
def file_errors(message: str, path: object = None, kind: type[Exception] = ConfigError) -> Iterator[None]:
    """Turn an `OSError` into `message`, which may use {path}, {reason} and the {file} that failed."""
    try:
        yield
    except OSError as error:
        raise kind(message.format(path=path, file=error.filename or path, reason=error.strerror)) from None
