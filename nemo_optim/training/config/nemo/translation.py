"""Translates a file and a command line from NeMo's spelling to ours.

`translate` runs before Hydra composes anything, so that one message can list every problem. `convert` runs
once for each job of a sweep, for the keys whose values must be worked out.
"""

import re
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from typing import Any

from nemo_optim.training.config.keys import flatten, unquoted
from nemo_optim.training.config.nemo import names
from nemo_optim.training.config.nemo.checks import (
    Job,
    Setting,
    missing_values,
    refused_values,
    same,
    unknown_keys,
)
from nemo_optim.training.config.nemo.names import HELD, SETTINGS, is_below, place_of, unprefixed
from nemo_optim.training.config.nemo.table import DEFAULTS, OPTIMIZERS, Honored, NoEffect, find_rule
from nemo_optim.training.config.overrides import Override, as_text, has_own_configs
from nemo_optim.training.errors import ConfigError, refuse_all
from nemo_optim.training.launch.console import warn

_WANDB = "exp_manager.wandb_logger_kwargs"


def translate(file: dict[str, Any], arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Translate a file's settings, by dotted name, and the arguments. Ours alone come back unchanged."""
    in_file = [Setting(unprefixed(key), names.with_our_references(key, value)) for key, value in file.items()]
    variables = {name for setting in in_file for name in names.references(setting.value)}
    found = (_find_override(argument, arguments, variables) for argument in arguments)
    typed = {index: override for index, override in enumerate(found) if override}
    expanded = {index: list(_normalize(override)) for index, override in typed.items()}
    overrides = [override for group in expanded.values() for override in group]
    job, uses_nemo = Job(in_file, overrides), _uses_nemo(file, list(typed.values()), arguments)
    missing = missing_values(job) if uses_nemo else ()
    refuse_all(list(dict.fromkeys([*job.conflicts, *unknown_keys(job), *refused_values(job), *missing])))
    if not uses_nemo:
        return file, arguments
    settings = {place: setting.value for place, setting in job.file.items() if job.uses(place)}
    if "optim.name" in settings:
        settings["optim.name"] = _our_optimizer(settings["optim.name"])
    translated: list[str] = []
    for index, argument in enumerate(arguments):
        kept = [override for override in expanded.get(index, []) if job.passes_on(override)]
        translated += [str(_in_our_spelling(override)) for override in kept] if index in typed else [argument]
    if any(argument == "-c" or argument.startswith("--cfg") for argument in arguments):
        first = next((index for index, word in enumerate(translated) if Override.parse(word)), 0)
        translated[first:first] = _preview(job)  # Hydra needs all overrides to be next to each other.
    for notice in _notices(job, arguments):
        warn(notice)
    return settings, translated


def convert(settings: dict[str, Any], in_file: Collection[str], overridden: Collection[str]) -> None:
    """Replace the held keys among a job's resolved `settings` with the settings of ours that they mean."""
    for place, value in _converted(flatten(settings), in_file, overridden):
        block, name = place.split(".")
        settings[block][name] = value
    settings.pop(HELD.rstrip("."), None)


def _converted(
    places: dict[str, Any], in_file: Collection[str], overridden: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the values that held keys give to our settings. The command line wins over the file."""
    held = {place.removeprefix(HELD): value for place, value in places.items() if place.startswith(HELD)}
    values = places | {key: _plain(key, value) for key, value in held.items()}

    def priority(place: str) -> int:
        return 2 if place in overridden else int(place in in_file)

    sources: dict[Any, list[str]] = {}
    for key in held:
        if isinstance(rule := find_rule(key)[1], Honored) and rule.convert:
            sources.setdefault(rule.convert, []).append(key)
    for function, keys in sources.items():
        theirs = max(priority(HELD + key) for key in keys)
        for place, value in function(values).items():
            if priority(place) == theirs and values[place] is not None and not same(values[place], value):
                given = " ".join(f"{key}={as_text(held[key])}" for key in keys if held[key] is not None)
                raise ConfigError(
                    f"{given} means {place}={as_text(value)}, but that is set to {as_text(values[place])}. "
                    "Keep one."
                )
            if priority(place) <= theirs:
                yield place, value


def _preview(job: Job) -> list[str]:
    """Write the converted settings as overrides. Hydra's `--cfg` starts no job, and so calls no `convert`."""
    places = {place: job.resolve(job.values(place)[0]) for place in job.effective if job.uses(place)}
    return [f"{key}={as_text(value, quote=True)}" for key, value in _converted(places, job.file, job.command)]


def _plain(key: str, value: Any) -> Any:
    return value if key.startswith("model.tokenizer.") else unquoted(value)


def _find_override(argument: str, arguments: list[str], variables: set[str]) -> Override | None:
    """Parse an argument that sets a key. Any other, such as a config group's choice, is left to Hydra."""
    if (override := Override.parse(argument)) is None or override.key.startswith("hydra."):
        return None
    is_nemos = find_rule(override.key)[1] is not None and not has_own_configs(arguments)
    return override if "." in override.key or is_nemos or HELD + override.key in variables else None


def _normalize(override: Override) -> Iterator[Override]:
    key, text = unprefixed(override.key), override.text
    if key.endswith(".splits_string") and re.fullmatch(r"[\d.,/ ]+", text or ""):
        text = f"'{text}'"  # Hydra would take the commas for a sweep.
    override = Override(override.prefix, key, names.with_our_references(key, text))
    yield from [override] if place_of(key) == key else override.expand()


def _uses_nemo(file: dict[str, Any], overrides: list[Override], arguments: list[str]) -> bool:
    """Whether anything here is NeMo's alone: a key, a reference, or a W&B option with no `+`."""
    keys = [*file, *(override.key for override in overrides)]
    keys += names.references([*file.values(), *(override.text for override in overrides)])
    wandb = {f"{_WANDB}.{name}" for name in file.get(_WANDB) or ()}
    new_options = [
        o for o in overrides if not o.prefix and o.key.startswith(f"{_WANDB}.") and o.key not in wandb
    ]
    return any(place_of(key) != key for key in keys) or bool(new_options and not has_own_configs(arguments))


def _in_our_spelling(override: Override) -> Override:
    """Rename an override. NeMo's keys work with or without `+`, since a user's own file decided that."""
    prefix, key, text = override
    place = place_of(key)
    if place == "optim.name" and text:
        text = re.sub(r"\w+", lambda match: _our_optimizer(match[0]), text)
    if prefix != "~" and not key.startswith("optim."):
        prefix = "" if place in (*SETTINGS, "optim", "optim.name", "optim.lr") else "++"
    return Override(prefix, place, text)


def _our_optimizer(name: Any) -> Any:
    return name if name == "fused_adam" and find_spec("apex") else OPTIMIZERS.get(str(name), name)


def _notices(job: Job, arguments: list[str]) -> Iterator[str]:
    chooses = any(argument.startswith("optim=") for argument in arguments)
    for name in [] if chooses else job.values("optim.name"):
        if (ours := _our_optimizer(name)) != name:
            why = ", as apex is not installed" if name == "fused_adam" else ""
            yield f"NeMo's optimizer {name} means our {ours}{why}."
    is_whole_job = any(setting.key == "model.optim.name" for setting in job.file.values())
    absent = [key for key in DEFAULTS if not any(is_below(place, key) for place in job.effective)]
    if is_whole_job and absent:
        theirs = " ".join(f"{key}={DEFAULTS[key]}" for key in absent)
        yield f"the file leaves out {', '.join(absent)}, so our defaults apply. For NeMo's, add {theirs}."
    blocks: dict[str, set[str]] = {}
    for place, setting in job.effective.items():
        name, rule = find_rule(setting.key)
        if not job.uses(place) and (isinstance(rule, NoEffect) or job.is_switched_off(setting)):
            block, _, last = name.rpartition(".")
            blocks.setdefault(block and f"under {block}: ", set()).add(last)
    if blocks:
        lists = (block + ", ".join(sorted(blocks[block])) for block in sorted(blocks))
        yield f"these NeMo settings have no effect here (docs/nemo.md says why): {'; '.join(lists)}."
