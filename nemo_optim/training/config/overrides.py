"""Splits the `key=value` arguments of a command line, and reads their values with Hydra's grammar."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_OVERRIDE = re.compile(r"(~|\+{0,2})([\w.]+)(?:=(.*))?", re.DOTALL)


class Override(NamedTuple):
    prefix: str
    key: str
    text: str | None
    """The value as it was typed. Only a deletion has none."""

    @classmethod
    def parse(cls, argument: str) -> Self | None:
        """Split an argument. Returns None for one of Hydra's options, or an option's value."""
        match = _OVERRIDE.fullmatch(argument)
        return cls(*match.groups()) if match and (match[1] == "~" or match[3] is not None) else None

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.text is None else f"={self.text}")

    def values(self) -> list[Any]:
        """Read the value, or each value of a sweep."""
        parser = OverridesParser.create()
        try:
            parsed = parser.parse_override(f"key={self.text}")
        except HydraException:  # A path is quoted later, and Hydra reports any other value itself.
            return [self.text]
        if not parsed.is_choice_sweep() and not parsed.is_range_sweep():
            return [parsed.value()]
        return [parser.parse_override(f"key={text}").value() for text in parsed.sweep_string_iterator()]

    def expand(self) -> Iterator["Override"]:
        """Turn `key={a:1,b:2}` into `key.a=1` and `key.b=2`."""
        values = self.values() if (self.text or "").lstrip().startswith("{") else []
        if len(values) != 1 or not isinstance(values[0], dict):
            yield self
            return
        for name, value in values[0].items():
            yield from Override(self.prefix, f"{self.key}.{name}", as_text(value, quote=True)).expand()


def has_own_configs(arguments: list[str]) -> bool:
    """Whether Hydra is given other config files, which may have any key, and groups of any name."""
    return any(argument.startswith(("--config-", "-cd", "-cn", "-cp")) for argument in arguments)


def as_text(value: Any, *, quote: bool = False) -> str:
    """Write a value as it is typed in an override."""
    if isinstance(value, list):
        return f"[{','.join(as_text(item, quote=quote) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_text(item, quote=quote)}" for key, item in value.items()) + "}"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes() if quote else value
    return "null" if value is None else str(value).lower()
