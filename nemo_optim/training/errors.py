"""Failures that the user can fix. The command line prints them without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nemo_optim.errors import ConfigError as ConfigError


class TrainingError(RuntimeError):
    """A run cannot make progress. The message gives the cause and what to try."""


class DivergenceError(TrainingError):
    """The gradients stay non-finite. Every rank raises this at the same step."""


def refuse_all(problems: list[str]) -> None:
    """Raise one `ConfigError` that lists all the problems, if there are any."""
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"the settings have {len(problems)} problems:", *problems]))
    if problems:
        raise ConfigError(problems[0])


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that names the choices that `word` is a typo of, or else lists them all."""
    names = sorted(choices)
    close = typos_of(word, names)
    return f"Did you mean {' or '.join(close)}?" if close else f"Choose from {', '.join(names)}."


def typos_of(word: str, choices: Iterable[str]) -> list[str]:
    """List the choices whose last dotted part is within one typo of the word's.

    A looser match misleads: `val_path` resembles `path`, and `min_steps` resembles `max_steps`.
    """
    return [choice for choice in choices if _without_a_letter(word) & _without_a_letter(choice)]


def _without_a_letter(word: str) -> set[str]:
    letters = re.sub(r"[-_]", "", word.rpartition(".")[2].lower())
    if len(letters) < 3:  # Any two such words would match.
        return {letters}
    return {letters[:index] + letters[index + 1 :] for index in range(len(letters) + 1)}


@contextmanager
def file_errors(message: str, path: object = None, kind: type[Exception] = ConfigError) -> Iterator[None]:
    """Turn an `OSError` into `message`, which may use {path}, {reason} and the {file} that failed."""
    try:
        yield
    except OSError as error:
        raise kind(message.format(path=path, file=error.filename or path, reason=error.strerror)) from None
