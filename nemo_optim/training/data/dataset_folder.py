"""Sorts the files of a data set's folder, laid out as on Hugging Face, into splits and metadata."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from nemo_optim.training.data.formats import is_json_lines
from nemo_optim.training.errors import ConfigError

TRAIN, VALIDATION, TEST, _OTHER = "train", "validation", "test", "other"
# The words, and what may stand around them, are those of Hugging Face's `datasets`.
_WORD = (
    r"(?:(?P<train>train|training)|(?P<validation>validation|valid|val|dev)"
    r"|(?P<test>test|testing|eval|evaluation))"
)
_EDGE = r"[-._ 0-9]"
_SPLIT_NAMES = (  # in order of priority
    rf"/(?!train){_WORD}-\d{{5}}[^/]*$",  # a shard, as in data/test-00000-of-00002.parquet
    rf"/{_WORD}/",  # before a train shard, since `datasets` gives that name to any split that is saved alone
    rf"/{_WORD}-\d{{5}}[^/]*$",
    rf"(?:/|{_EDGE}){_WORD}(?:{_EDGE}[^/]*)?$",  # a word in the file's name
    rf"(?:/|{_EDGE}){_WORD}(?:/|{_EDGE})",  # a word in a folder's name
)
_METADATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_(infos?|dict)|state|config)\.json|_success|_(common_)?metadata"
    r"|metadata\.(jsonl|csv)|(.*[-._])?(metadata|stats|statistics)\.json"
    r"|(sha\d+|md5|check)sums?(\.txt)?|.*\.(sha\d+|md5)"
)
_ACCESSORIES = (".py", ".ipynb", ".yaml", ".yml", ".png", ".jpg", ".jpeg", ".svg", ".gif", ".pdf")
"""What stands beside a data set's README: its scripts, their settings and its figures."""


class Selection(NamedTuple):
    files: list[Path]
    validation: list[Path]
    left_out: list[Path]


def split_of(relative: Path | str) -> str | None:
    """Name the split that a path within a data set belongs to, if it has one of the usual words."""
    matches = (re.search(pattern, f"/{relative}".lower()) for pattern in _SPLIT_NAMES)
    return next((match.lastgroup for match in matches if match), None)


def select_files(folder: Path, files: list[Path], split: str) -> Selection:
    """Choose a folder's files for `split`. A folder that does not look like a data set keeps them all."""
    card = _read_card(folder)
    declared = dict(_declared_splits(folder, card)) if card and "data_files" in card else {}
    splits = {file: declared.get(file) or split_of(file.relative_to(folder)) for file in files}
    data = [file for file in files if not _METADATA.fullmatch(file.name.lower())]
    parquet = {file for file in data if file.suffix.lower() == ".parquet"}
    records = [file for file in data if file in parquet or is_json_lines(file)]
    contents = [file for file in data if file.suffix.lower() not in _ACCESSORIES]
    if any(declared.get(file) == split for file in data):
        data = [file for file in data if file in declared]  # The rest is often a copy in another format.
    elif card is not None and records:
        # Beside other data, a .json file that belongs to no split holds statistics or a schema.
        data = [file for file in records if file.suffix.lower() != ".json" or splits[file]]
        data = data or [file for file in contents if splits[file]] or records
    elif card is not None or parquet:
        data = contents or data
    elif not data or not (data == records or all(splits[file] for file in data)):
        return Selection(files, [], [])
    elif not all(splits[file] for file in data) and not any(_is_just_train(folder, file) for file in data):
        splits = dict.fromkeys(data)  # In a user's own names, as in dev-notes.jsonl, the words mean no split.
    found = {name: [f for f in data if splits[f] == name] for name in (TRAIN, VALIDATION, TEST, _OTHER)}
    validation = []
    several = sum(map(bool, found.values())) > 1
    if several and found[split]:
        data, validation = found[split], found[VALIDATION] if split == TRAIN else []
    elif several and split == VALIDATION:
        raise ConfigError(
            f"data.path={folder} has several splits, but none for validation. Name the files to use, such "
            f"as {(found[TEST] or found[_OTHER])[0]}."
        )
    used = {*data, *validation}
    return Selection(data, validation, [file for file in files if file not in used])


def _is_just_train(folder: Path, file: Path) -> bool:
    return any(part.partition(".")[0].lower() == TRAIN for part in file.relative_to(folder).parts)


def _read_card(folder: Path) -> str | None:
    """Return the YAML header of a data set's README, which may be empty, or None for any other folder."""
    readme, attributes = folder / "README.md", folder / ".gitattributes"
    text = readme.read_text("utf-8-sig", errors="replace") if readme.is_file() else ""
    header = re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)
    keys = r"^(configs|dataset_info|task_categories|size_categories|license|language|pretty_name):"
    if header and re.search(keys, header[1], re.MULTILINE):
        return header[1]
    # Hugging Face gives each data set's repository this line.
    return "" if attributes.is_file() and b"*.parquet filter=lfs" in attributes.read_bytes() else None


def _declared_splits(folder: Path, card: str) -> Iterator[tuple[Path, str]]:
    """Yield the files that a README's header assigns to splits. A bare pattern leaves that to their names."""
    try:
        for config in yaml.safe_load(card).get("configs") or []:
            entries = config.get("data_files")
            for entry in entries if isinstance(entries, list) else [entries]:
                if isinstance(entry, dict):
                    patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                    found = (name for p in patterns for name in glob.glob(p, root_dir=folder, recursive=True))
                    yield from ((folder / name, split_of(entry["split"]) or _OTHER) for name in found)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise ConfigError(
            f"the header of {folder / 'README.md'} in data.path does not give a split and a path for each of "
            "its data_files, in valid YAML. Fix it, or name the files with a pattern."
        ) from None
