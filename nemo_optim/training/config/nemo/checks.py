"""Lays a command line over a file, in either spelling, and finds everything in them that cannot work."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_optim.training.config.keys import unquoted
from nemo_optim.training.config.nemo.names import (
    BLOCKS,
    HELD,
    SETTINGS,
    explain_unknown,
    is_below,
    place_of,
    references,
)
from nemo_optim.training.config.nemo.table import RULES, Honored, Refused, find_rule
from nemo_optim.training.config.overrides import Override, as_text


class Setting(NamedTuple):
    key: str
    """As the user spelled it."""
    value: Any
    """A file's value, or the `Override` from the command line."""


class Job:
    """The settings of a file and a command line, each under its place in the composed config."""

    def __init__(self, in_file: list[Setting], overrides: list[Override]) -> None:
        self._in_file = in_file
        self.conflicts = [
            f"{override} deletes nothing: no file sets that key."
            for override in overrides
            if override.prefix == "~" and place_of(override.key).startswith(HELD) and self.passes_on(override)
        ]
        self._overrides = overrides
        typed = [Setting(override.key, override) for override in overrides if override.prefix != "~"]
        self.command = self._by_place(typed, {})
        self.file = self._by_place([setting for setting in in_file if self._stays(setting)], self.command)
        self.effective = self.file | self.command

    def values(self, place: str) -> list[Any]:
        """List the values that the jobs of a sweep have for a place. Empty if the user has set none."""
        return _values(self.effective[place]) if place in self.effective else []

    def uses(self, place: str) -> bool:
        """Whether a setting of ours gets its value from this place, directly or through references."""
        return any(is_below(place, name) for name in self.used)

    def passes_on(self, override: Override) -> bool:
        """Whether an override is for Hydra. A second spelling or a deletion made here is not."""
        place = place_of(override.key)
        if override.prefix == "~":
            return not any(_deletes(override, setting.key) for setting in self._in_file)
        return place in self.command and self.command[place].value is override

    def is_switched_off(self, setting: Setting) -> bool:
        """Whether another setting leaves a file's key without effect, as bf16 does the loss scale."""
        rule = find_rule(setting.key)[1]
        if not isinstance(rule, Honored) or isinstance(setting.value, Override | None):
            return False
        key, needed = rule.needs
        values = [unquoted(self.resolve(value)) for value in self.values(key)]
        return bool(values) and not any(value in needed for value in values)

    @cached_property
    def used(self) -> dict[str, str]:
        """Map each place whose value is needed to a key that needs it."""
        used = {
            place: setting.key
            for place, setting in self.effective.items()
            if (not place.startswith(HELD) or isinstance(find_rule(setting.key)[1], Honored))
            and not self.is_switched_off(setting)
        }
        queue = list(used)
        for place in queue:
            for setting in (setting for name, setting in self.effective.items() if is_below(name, place)):
                for name in _references(setting):
                    if name not in used:
                        used[name] = used[place]
                        queue.append(name)
        return used

    def resolve(self, value: Any) -> Any:
        """Resolve a value's references to what the user has set. It is returned as it is if that fails."""
        if not isinstance(value, str) or "${" not in value:
            return value
        with suppress(OmegaConfBaseException):
            self._tree.value = value
            return self._tree.value
        return value

    @cached_property
    def _tree(self) -> DictConfig:
        """The user's settings as one config, with the first value of each sweep."""
        tree = OmegaConf.create()
        for place in self.effective:
            for value in self.values(place)[:1]:
                OmegaConf.update(tree, place, value, merge=False)
        return tree

    def _stays(self, setting: Setting) -> bool:
        """Whether a file's setting is still there after the command line has deleted or replaced keys."""
        place, rule = place_of(setting.key), find_rule(setting.key)[1]
        for override in self._overrides:
            if override.prefix == "~":
                if _deletes(override, setting.key):
                    return False
            elif place != setting.key and setting.key.startswith(f"{override.key}."):
                return False
        if isinstance(rule, Honored) and rule.convert:
            return not all(ours in self.command for ours in rule.ours.split())
        is_heading = place in BLOCKS or (rule is None and any(is_below(key, setting.key) for key in RULES))
        return not (is_heading and setting.value is None)

    def _by_place(self, settings: list[Setting], overridden: dict[str, Setting]) -> dict[str, Setting]:
        """Merge the spellings of each place. Null, and a reference to the other spelling, give way."""
        merged: dict[str, Setting] = {}
        for setting in settings:
            place = place_of(setting.key)
            if _values(setting) == [f"${{{place}}}"]:
                continue
            other = merged.get(place)
            if other is None or other.key == setting.key or other.value is None:
                merged[place] = setting
            elif setting.value is not None and place not in overridden:
                first, second = (_literals(each, settings) for each in (other, setting))
                if not same(first, second):
                    both = " and ".join(f"{each.key}={_text(each)}" for each in (other, setting))
                    self.conflicts.append(f"{both} are two spellings of one setting. Keep one.")
        return merged


def same(first: Any, second: Any) -> bool:
    return bool(unquoted(first) == unquoted(second))


def unknown_keys(job: Job) -> Iterator[str]:
    """Report the keys that are neither ours, nor NeMo's, nor variables that other keys refer to."""
    variables = {name for setting in job.effective.values() for name in _references(setting)}
    for place, (key, _) in job.effective.items():
        is_variable = any(is_below(place, name) for name in variables)
        if place.startswith(HELD) and find_rule(key)[1] is None and not is_variable:
            yield explain_unknown(key) + ("" if place in job.command else f" To skip it, add '~{key}'.")


def refused_values(job: Job) -> Iterator[str]:
    for place, setting in job.effective.items():
        name, rule = find_rule(setting.key)
        if not isinstance(limit := rule.only if isinstance(rule, Honored) else rule, Refused):
            continue
        allowed = [job.resolve(value) for value in limit.allowed]
        for value in map(job.resolve, job.values(place)):
            # Files spell LayerNorm in both cases. An honored value is passed on, so it must be exact.
            folded = value.lower() if isinstance(value, str) and limit is rule else value
            if not any(same(folded, each) for each in allowed):
                yield (
                    f"{setting.key}={as_text(value)}: the trainer lacks {limit.feature}. To go without, add "
                    f"{limit.override_for(name)}"
                )


def missing_values(job: Job) -> Iterator[str]:
    """Report the needed values that a file leaves to its user or to NeMo's launcher."""
    for place, user in job.used.items():
        given = [setting for name, setting in job.effective.items() if is_below(name, place)]
        is_variable = place.startswith(HELD) and place != place_of(user)
        if is_variable and all(setting.value in (None, MISSING) for setting in given):
            key = place.removeprefix(HELD)
            yield f"{user} refers to {key}, which is not set. Add {key}=VALUE."
        else:
            yield from (f"{key} has no value. Add {key}=VALUE." for key, value in given if value == MISSING)


def _deletes(override: Override, key: str) -> bool:
    """Whether `~...` takes a key out of the file. Hydra can delete only from blocks without a schema."""
    place = place_of(override.key)
    return (place.startswith(HELD) and is_below(key, override.key)) or (
        place in SETTINGS and place == place_of(key)
    )


def _values(setting: Setting) -> list[Any]:
    return setting.value.values() if isinstance(setting.value, Override) else [setting.value]


def _text(setting: Setting) -> str | None:
    return setting.value.text if isinstance(setting.value, Override) else as_text(setting.value)


def _references(setting: Setting) -> Iterator[str]:
    return references(setting.value.text if isinstance(setting.value, Override) else setting.value)


def _literals(setting: Setting, settings: Iterable[Setting]) -> list[Any]:
    """Read a setting's values, or those of the one that it only refers to."""
    targets = (other for other in settings if _values(setting) == [f"${{{place_of(other.key)}}}"])
    return _values(next(targets, setting))
