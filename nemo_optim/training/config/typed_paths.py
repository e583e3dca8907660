"""Keeps paths as they were typed. Hydra and YAML read 1.10 as 1.1, and Hydra cannot read `set[1]` at all."""

import os
import re
from collections.abc import Iterator

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

_PATH_KEY = re.compile(
    r"(.*[._])?(path|dir|folder|vocab_file|merge_file|init_from|resume_from_checkpoint)"
    r"|(.*\.)?(tokenizer(\.model|\.type)?|data_prefix(\.\w+)?|exp_manager\.name|run\.name)"
)
"""The keys that hold a path or a part of one, in our spelling, NeMo's and Hydra's."""
_TOKEN = re.compile(r"""(?:^|(?<=[\[,]))\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\\.|.""", re.DOTALL)
_YAML = "tag:yaml.org,2002:"


def quote_paths(arguments: list[str]) -> list[str]:
    """Quote the paths that Hydra would misread. Other arguments stay as they are: a sweep hashes them."""
    sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    quoted = []
    for key, equals, text in (argument.partition("=") for argument in arguments):
        is_path = equals and not key.startswith("-") and _PATH_KEY.fullmatch(key.lstrip("+~"))
        quoted.append(key + equals + (_quote(text, sweep) if is_path else text))
    return quoted


def retag_paths(node: yaml.Node, key: str = "", may_be_weight: bool = False) -> None:
    """Mark the paths in a YAML document as strings, where they look like numbers or booleans."""
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            retag_paths(value, f"{key}.{name.value}")
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            retag_paths(item, key, index % 2 == 0)
    elif _PATH_KEY.fullmatch(key) and node.tag.removeprefix(_YAML) in ("int", "float", "bool"):
        is_number = node.tag != f"{_YAML}bool"
        if not (is_number and may_be_weight and not _exists(node.value)):
            node.tag = f"{_YAML}str"


def _quote(text: str, sweep: bool, may_be_weight: bool = False) -> str:
    """Quote a value, or the items of a list or a sweep. The name of an existing file is never split."""
    parsed = _parse(text)
    value = parsed.value() if parsed else None
    if parsed and (isinstance(value, str | None) or (isinstance(value, int | float) and str(value) == text)):
        return text
    if not _exists(text):
        if len(choices := list(_split(text))) > 1 and (parsed or sweep):
            return ",".join(_quote_item(choice, False) for choice in choices)
        if text.startswith("[") and text.endswith("]"):
            items = (_quote_item(item, index % 2 == 0) for index, item in enumerate(_split(text[1:-1])))
            return f"[{','.join(items)}]"
        if parsed and (parsed.is_sweep_override() or isinstance(value, dict)):
            return text
        if may_be_weight and type(value) in (int, float):
            return text
    return QuotedString(text, Quote.single).with_quotes()


def _quote_item(item: str, may_be_weight: bool) -> str:
    return item.replace(item.strip(), _quote(item.strip(), False, may_be_weight), 1)


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _split(text: str) -> Iterator[str]:
    """Split at the commas that are outside brackets and quotes."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _exists(name: str) -> bool:
    """Whether a name is that of a file, a folder, or a `.bin` and `.idx` pair."""
    return any(os.path.lexists(os.path.expanduser(name + suffix)) for suffix in ("", ".idx"))
