"""Rewrite the tables in docs/nemo.md from the trainer's own: `python -m scripts.nemo_table`."""

from collections.abc import Iterator
from pathlib import Path

from nemo_optim.training.config.nemo.table import RULES, Honored, NoEffect, Refused
from nemo_optim.training.config.overrides import as_text

PAGE = Path(__file__).parents[1] / "docs/nemo.md"
MARK = "<!-- scripts/nemo_table.py writes the rest of this page. -->\n"


def page() -> str:
    """Return the page's text, with today's tables."""
    sections = [
        _table("Honored", ["Key", "Our setting", "Notes"], _honored()),
        _table("No effect", ["Key", "Why"], _no_effect()),
        _table("Refused", ["Key", "What the trainer lacks", "Accepted values", "To go without"], _refused()),
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(sections)


def _honored() -> Iterator[tuple[str, ...]]:
    for key, rule in RULES.items():
        if isinstance(rule, Honored):
            other, values = rule.needs
            notes = [rule.note, other and f"Has an effect only with `{other}={as_text(values[0])}`"]
            yield key, _code(rule.ours.split()) or "The same", ". ".join(filter(None, notes))


def _no_effect() -> Iterator[tuple[str, ...]]:
    yield from ((key, rule.why) for key, rule in RULES.items() if isinstance(rule, NoEffect))


def _refused() -> Iterator[tuple[str, ...]]:
    for key, rule in RULES.items():
        if isinstance(limit := rule.only if isinstance(rule, Honored) else rule, Refused):
            feature = limit.feature[0].upper() + limit.feature[1:]
            yield key, feature, _code(list(map(as_text, limit.allowed))), f"`{limit.override_for(key)}`"


def _table(title: str, columns: list[str], rows: Iterator[tuple[str, ...]]) -> str:
    """Write a section, with one line for all the keys that have the same other cells."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for key, *cells in rows:
        groups.setdefault(tuple(cells), []).append(key)
    lines = [columns, *([_keys(keys), *cells] for cells, keys in groups.items())]
    head, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    return f"\n### {title}\n\n{head}{'|---' * len(columns)}|\n{''.join(body)}"


def _keys(keys: list[str]) -> str:
    blocks: dict[str, list[str]] = {}
    for key in keys:
        blocks.setdefault(key.rpartition(".")[0], []).append(key)
    return "<br>".join(
        f"Under `{block}`: {_code([key.removeprefix(f'{block}.') for key in names])}"
        if block and len(names) > 2
        else _code(names)
        for block, names in blocks.items()
    )


def _code(words: list[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


if __name__ == "__main__":
    PAGE.write_text(page())
