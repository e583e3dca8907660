"""Resolves `data.path` to sources: their files, in order, and their weights."""

import glob
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nemo_optim.training.data.reading import BUILT_IN, holds_records
from nemo_optim.training.data.splits import UNREADABLE
from nemo_optim.training.errors import ConfigError, file_errors

SMALLEST_SHARE = 1e-5
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_BLEND = "A blend gives a weight before each source, as in 'data.path=[0.7,a.jsonl,0.3,b.txt]'."


class IndexedFiles(NamedTuple):
    """The `.bin` and `.idx` files of a dataset in megatron-core's indexed format."""

    prefix: Path

    @property
    def bin(self) -> Path:
        return Path(f"{self.prefix}.bin")

    @property
    def idx(self) -> Path:
        return Path(f"{self.prefix}.idx")


@dataclass
class Source:
    """Files whose tokens follow one another in one stream. The built-in text has none."""

    name: str
    share: float = 1.0
    files: list[Path | IndexedFiles] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_sources(setting: Any, outputs: dict[str, Path]) -> list[Source]:
    """Resolve `data.path`. `outputs` maps settings to the folders that a run writes, which cannot be data."""
    if setting is None:
        return [Source(BUILT_IN)]
    with file_errors(UNREADABLE):
        if not isinstance(setting, list) or all(_as_weight(entry) is None for entry in setting):
            return [_source(setting, 1.0, outputs)]
        shares = _shares(setting)
        return [_source(entry, share, outputs) for share, entry in zip(shares, setting[1::2], strict=True)]


def _as_weight(entry: Any) -> float | None:
    try:
        return None if isinstance(entry, str) and os.path.exists(entry) else float(entry)
    except (TypeError, ValueError):
        return None


def _shares(blend: list[Any]) -> list[float]:
    for entry in blend[::2]:
        if isinstance(entry, int | float) and os.path.exists(str(entry)):
            raise ConfigError(
                f"data.path={blend} has {entry}, which could be a weight or a path. For the path, write "
                f"./{entry}. For the weight, scale all of them."
            )
    weights = [weight for entry in blend[::2] if (weight := _as_weight(entry)) is not None]
    if len(weights) * 2 != len(blend):
        raise ConfigError(f"data.path={blend} has weights and paths that do not alternate. {_BLEND}")
    if not all(0 < weight < math.inf for weight in weights):
        raise ConfigError(f"data.path={blend} needs weights above 0. To leave a source out, remove it.")
    if min(weights) / sum(weights) < SMALLEST_SHARE:
        raise ConfigError(f"data.path={blend} gives a source less than {SMALLEST_SHARE:g} of the samples.")
    return [round(weight / sum(weights), 9) for weight in weights]  # 7 to 3 is then exactly 0.7 to 0.3


def _source(setting: Any, share: float, outputs: dict[str, Path]) -> Source:
    entries = setting if isinstance(setting, list) else [setting]
    if not entries or any(entry in (None, "") or isinstance(entry, list | dict) for entry in entries):
        raise ConfigError(f"data.path={setting} must be a path or a list of paths. {_BLEND}")
    names = [str(entry) for entry in entries]
    source = Source(names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more", share)
    seen: dict[str, Path] = {}
    for name in names:
        hidden: list[Path] = []
        paths = [file for path in _expand(name) for file in _walk(path, hidden, outputs, ())]
        files = list(dict.fromkeys(map(_identify, paths)))  # both halves of a pair give that pair
        if not files:
            raise ConfigError(f"data.path={name} holds no files, or only hidden ones.")
        for file in files:
            path = file.idx if isinstance(file, IndexedFiles) else file
            if (real := os.path.realpath(path)) in seen:
                raise ConfigError(
                    f"data.path names one file twice, as {seen[real]} and as {path}, so it could be both "
                    f"trained and validated on. To see it more often, blend it. {_BLEND}"
                )
            seen[real] = path
        source.files += files
        source.warnings += _warnings(name, files, hidden)
    return source


def _expand(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    pair = IndexedFiles(path)
    # megatron-core keeps its own cache in a folder that has the prefix for a name.
    if not path.is_file() and (pair.idx.exists() or (pair.bin.exists() and not path.exists())):
        return [pair.idx]
    if path.exists():
        return [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):
        return [Path(match) for match in matches]
    raise ConfigError(
        f"data.path={name} does not exist. Give a file, a folder, a pattern or the prefix of a .bin and .idx "
        "pair, or leave data.path out to use the built-in text."
    )


def _walk(
    path: Path, hidden: list[Path], outputs: dict[str, Path], above: tuple[Path, ...]
) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    real = path.resolve()
    if real in above:
        raise ConfigError(f"{path} in data.path is a link to a folder that holds it. Remove the link.")
    for key, folder in outputs.items():
        if folder.is_relative_to(real) and not any(map(_is_hidden, folder.relative_to(real).parts)):
            raise ConfigError(
                f"the folder {path} in data.path holds {folder}, whose files would become data. Set {key} "
                "to a folder outside it, or name the files with a pattern."
            )
    for name in sorted(os.listdir(path)):
        if _is_hidden(name):
            hidden.append(path / name)
        else:
            yield from _walk(path / name, hidden, outputs, (*above, real))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _identify(path: Path) -> Path | IndexedFiles:
    pair = IndexedFiles(path.with_suffix(""))
    if path.suffix in (".bin", ".idx") and pair.bin.is_file() and pair.idx.is_file():
        return pair
    if path.is_file() and not (path.suffix.lower() in (".bin", ".idx") and _is_binary(path)):
        return path
    if path.suffix.lower() in (".bin", ".idx"):
        missing = pair.bin if pair.idx.is_file() else pair.idx
        raise ConfigError(
            f"{missing} does not exist. A pair in data.path needs a .bin and an .idx, in lower case."
        )
    problem = "is not a regular file" if path.exists() else "is a broken link"
    raise ConfigError(f"{path} in data.path {problem}. Data is read more than once, so save it in a file.")


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" in file.read(2**16)


def _warnings(name: str, files: list[Path | IndexedFiles], hidden: list[Path]) -> Iterator[str]:
    if hidden:
        more = f" and {len(hidden) - 1:,} more" if len(hidden) > 1 else ""
        yield f"data.path={name} skips hidden files: {hidden[0]}{more}."
    known = set(files)
    if both := [file for file in files if isinstance(file, Path) and Path(f"{file}.gz") in known]:
        yield (
            f"data.path={name} holds both {both[0]} and {both[0]}.gz, and uses both. If they are the same "
            "text, validation may see what was trained on."
        )
    kinds: dict[str, Path] = {}
    for file in files:
        if isinstance(file, IndexedFiles):
            kinds.setdefault("tokens", file.bin)
        else:
            kinds.setdefault("JSON Lines" if holds_records(file) else "text", file)
    if len(kinds) > 1:
        mix = " and ".join(f"{kind} such as {path}" for kind, path in kinds.items())
        yield f"data.path={name} holds {mix}, and all are used. To choose, give a pattern such as '*.jsonl'."
