"""Maps a key in either spelling to its place in the config that Hydra composes.

A key that only renames one of ours takes our name. NeMo's other keys, and a file's own variables, are held
under `nemo` until each job's settings are resolved.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from nemo_optim.training.config.nemo.table import RULES, Honored, find_rule
from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import suggest, typos_of

HELD = "nemo."
_SCHEMA = asdict(Config())
BLOCKS = {*_SCHEMA, "hydra"}
SETTINGS = {f"{block}.{name}" for block, names in _SCHEMA.items() for name in names}
_OPTIM = {f"optim.{name}" for name in ("lr", "betas", "weight_decay", "max_norm", "sched")}
_SCHED = {"optim.sched.warmup_steps", "optim.sched.min_lr"}
# These mean something else in each block, so that `model.path` is no misplaced `data.path`.
_GENERIC = ("name", "path", "keep")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.]+)\s*(?=[}\[])")


def place_of(key: str) -> str:
    name, rule = find_rule(key)
    if isinstance(rule, Honored) and rule.convert is None:
        return (rule.ours or name) + key.removeprefix(name)
    block, *rest = key.split(".")
    ours = key in BLOCKS or block in ("optim", "hydra") or ".".join([block, *rest[:1]]) in SETTINGS
    return key if ours else HELD + key


def is_below(key: str, block: str) -> bool:
    return key == block or key.startswith(f"{block}.")


def unprefixed(key: str) -> str:
    """Drop the block under which NeMo's launcher mounts a file, or ours, as `--cfg job` prints it."""
    return key.removeprefix("training.").removeprefix(HELD)


def with_our_references(key: str, value: Any) -> Any:
    """Rewrite each `${...}` in a key's value so that it gives the absolute place of its target."""

    def rewrite(match: re.Match[str]) -> str:
        parents = key.split(".")[: -len(match[1])] if match[1] else []
        return "${" + place_of(unprefixed(".".join([*parents, match[2]])))

    if isinstance(value, list):
        return [with_our_references(f"{key}.{index}", item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: with_our_references(f"{key}.{name}", item) for name, item in value.items()}
    return _REFERENCE.sub(rewrite, value) if isinstance(value, str) else value


def references(value: Any) -> Iterator[str]:
    """List the absolute keys that a value refers to."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item)
    elif isinstance(value, str):
        yield from (name for dots, name in _REFERENCE.findall(value) if not dots)


def explain_unknown(key: str) -> str:
    """Say that a key is no setting, and name the one that was meant, or else those of its block."""
    parent, _, last = key.rpartition(".")
    ours = sorted(SETTINGS | _OPTIM | _SCHED)
    known = sorted({*ours, *(name for name in RULES if "*" not in name)})
    honored = [name for name in known if name in ours or isinstance(RULES[name], Honored)]
    misspelt = [name for name in known if _is_typo(key, name)]
    misplaced = [name for name in ours if name.endswith(f".{last}") and (last not in _GENERIC or not parent)]
    if meant := misspelt or misplaced:
        return f"{key} is not a setting. Did you mean {' or '.join(meant)}?"
    choices = _children(parent, ours) or _children(parent, honored)
    return f"{key} is not a setting. {suggest(key, choices) if choices else '--help lists the settings.'}"


def _is_typo(key: str, name: str) -> bool:
    """Whether two keys differ by one typo in one of their parts."""
    parts, others = key.split("."), name.split(".")
    different = [pair for pair in zip(parts, others, strict=False) if pair[0] != pair[1]]
    return (
        len(parts) == len(others)
        and len(different) == 1
        and bool(typos_of(different[0][0], different[0][1:]))
    )


def _children(parent: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if parent and name.rpartition(".")[0] == parent]
