"""Names nested settings as the command line does, and reads their quoted values."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any


def flatten(settings: dict[str, Any], prefix: str = "", leaves: Collection[str] = ()) -> dict[str, Any]:
    """Flatten nested settings to the dotted names that the command line uses. `leaves` stay nested."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= (
            flatten(value, f"{name}.", leaves)
            if isinstance(value, dict) and name not in leaves
            else {name: value}
        )
    return flat


def unquoted(value: Any) -> Any:
    """Convert quoted numbers and booleans, as the schema does elsewhere. "false" would count as true."""
    if isinstance(value, dict):
        return {key: unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(unquoted, value))
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(value.lower(), value)
