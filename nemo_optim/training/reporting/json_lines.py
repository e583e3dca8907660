"""Splits `metrics.jsonl` into records, even after another tool has rewritten it."""

import json
import re
from collections.abc import Iterator
from typing import Any

# An object that `jq .` has spread over several lines, or else one line.
_RECORD = re.compile(r"\{\r?\n(?:[ \t].*\n)+\}.*\n?|.+\n?|\n")


def split_records(text: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Yield each record's text, and its fields if it is an object with a step. The texts make up `text`."""
    for part in _RECORD.findall(text):
        try:
            row = json.loads(part.removeprefix("\ufeff"))
            row["step"] = int(row["step"])
        except (ValueError, TypeError, KeyError, OverflowError):
            row = None
        yield part, row
