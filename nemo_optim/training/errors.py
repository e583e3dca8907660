"""Failures that the user can fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable

from nemo_optim.errors import ConfigError as ConfigError


class TrainingError(RuntimeError):
    """A run cannot make progress. The message gives the cause and what to try."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice that `word` resembles, or with all of them if there is none."""
    names = sorted(choices)
    close = difflib.get_close_matches(word.rpartition(".")[2], [n.rpartition(".")[2] for n in names], n=1)
    if close:
        return f"Did you mean {' or '.join(n for n in names if n.rpartition('.')[2] == close[0])}?"
    return f"Choose from {', '.join(names)}."
