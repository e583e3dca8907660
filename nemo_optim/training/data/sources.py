"""Resolves `data.path` to sources: their files, in order, and their weights."""

import glob
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nemo_optim.training.config.lfs import refuse_lfs_stubs
from nemo_optim.training.data.dataset_folder import TEST, TRAIN, VALIDATION, select_files, split_of
from nemo_optim.training.data.formats import COMPRESSED_SUFFIXES, is_json_lines, uncompressed_name
from nemo_optim.training.data.reading import BUILT_IN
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


@dataclass(eq=False)
class Source:
    """Files whose tokens follow one another in one stream. The built-in text has none."""

    name: str
    share: float = 1.0
    key: str = "data.path"
    files: list[Path | IndexedFiles] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    validation: "Source | None" = None
    """The validation split of the data sets that this source is the training split of."""


def find_sources(
    setting: Any, outputs: dict[str, Path], split: str | None, *, own_validation: bool = False
) -> list[Source]:
    """Resolve `data.path` or `data.val_path`.

    `outputs` maps settings to the folders that a run writes, which cannot be data. `split` is the part to
    take from a data set's folder, and None takes every file as it is. With `own_validation`, such a folder's
    validation split is found too.
    """
    if setting is None:
        return [Source(BUILT_IN)]
    with file_errors(UNREADABLE):
        if not isinstance(setting, list) or all(_as_weight(entry) is None for entry in setting):
            blend = [(setting, 1.0)]
        else:
            blend = list(zip(setting[1::2], _shares(setting), strict=True))
        return [_source(entry, share, outputs, split, own_validation) for entry, share in blend]


def shared_file(some: list[Source], others: list[Source]) -> Path | None:
    """Find a file that is in both lists of sources."""
    known = {os.path.realpath(_path_of(file)) for source in some for file in source.files}
    paths = (_path_of(file) for source in others for file in source.files)
    return next((path for path in paths if os.path.realpath(path) in known), None)


def _path_of(file: Path | IndexedFiles) -> Path:
    return file.idx if isinstance(file, IndexedFiles) else file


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


def _source(
    setting: Any, share: float, outputs: dict[str, Path], split: str | None, own_validation: bool
) -> Source:
    entries = setting if isinstance(setting, list) else [setting]
    if not entries or any(entry in (None, "") or isinstance(entry, list | dict) for entry in entries):
        raise ConfigError(f"data.path={setting} must be a path or a list of paths. {_BLEND}")
    names = [str(entry) for entry in entries]
    key = "data.val_path" if split == VALIDATION else "data.path"
    source = Source(names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more", share, key)
    val_files: list[Path | IndexedFiles] = []
    for name in names:
        paths, val_paths, left_out, hidden = _list_files(name, outputs, split)
        if not paths:
            raise ConfigError(f"data.path={name} holds no files, or only hidden ones.")
        if not own_validation:
            val_paths, left_out = [], left_out + val_paths
        if val_paths or left_out:
            source.warnings.append(_describe_selection(name, paths, val_paths, left_out))
        elif hidden:
            source.warnings.append(f"data.path={name} skips hidden files: {_first_of(hidden)}.")
        files = _identify_all(paths, allow_stubs=split is None)
        source.files += files
        val_files += _identify_all(val_paths, allow_stubs=False)
        source.warnings += _warnings(name, files)
    _refuse_repeats(source.files + val_files)
    if val_files:
        source.validation = Source(_first_of([_path_of(file) for file in val_files]), share, key, val_files)
    return source


def _list_files(
    name: str, outputs: dict[str, Path], split: str | None
) -> tuple[list[Path], list[Path], list[Path], list[Path]]:
    """List the files to use, those of a validation split beside them, those left out, and hidden ones."""
    used, validation, left_out, hidden = [], [], [], list[Path]()
    for path in _expand(name):
        files = list(_walk(path, hidden, outputs, ()))
        if split is not None and path.is_dir():
            files, val_files, other_files = select_files(path, files, split)
            validation += val_files
            left_out += other_files
        used += files
    return used, validation, left_out, hidden


def _identify_all(paths: list[Path], *, allow_stubs: bool) -> list[Path | IndexedFiles]:
    files = list(dict.fromkeys(map(_identify, paths)))  # both halves of a pair give that pair
    if not allow_stubs:
        refuse_lfs_stubs(
            "data.path", [*map(_path_of, files), *(f.bin for f in files if not isinstance(f, Path))]
        )
    return files


def _refuse_repeats(files: list[Path | IndexedFiles]) -> None:
    seen: dict[str, Path] = {}
    for path in map(_path_of, files):
        if (real := os.path.realpath(path)) in seen:
            raise ConfigError(
                f"data.path names one file twice, as {seen[real]} and as {path}, so it could be both "
                f"trained and validated on. To see it more often, blend it. {_BLEND}"
            )
        seen[real] = path


def _expand(name: str) -> list[Path]:
    path = Path(os.path.expanduser(name))
    pair = IndexedFiles(path)
    # megatron-core keeps its own cache in a folder that has the prefix for a name.
    if not path.is_file() and (pair.idx.exists() or (pair.bin.exists() and not path.exists())):
        return [pair.idx]
    if path.exists():
        return [path]
    base = next((folder for folder in path.parents if folder.is_dir()), Path())  # which may be named set[1]
    if matches := sorted(glob.glob(str(glob.escape(str(base)) / path.relative_to(base)), recursive=True)):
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


def _first_of(paths: list[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])


def _describe_selection(name: str, used: list[Path], validation: list[Path], left_out: list[Path]) -> str:
    folders = len({path.parent for path in used})
    parts = [f"using {_first_of(used)}" + (f" in {folders:,} folders" if folders > 1 else "")]
    if validation:
        parts.append(f"validating on {_first_of(validation)}")
    if left_out:
        more = f" and {len(left_out) - 3:,} more" if len(left_out) > 3 else ""
        parts.append(f"leaving out {', '.join(map(str, left_out[:3]))}{more}")
    return f"data.path={name} is a data set: {'; '.join(parts)}. To choose other files, give a pattern."


def _warnings(name: str, files: list[Path | IndexedFiles]) -> Iterator[str]:
    paths = list(map(_path_of, files))
    known = set(paths)
    copies = ((path.with_suffix(""), path) for path in paths if path.suffix in COMPRESSED_SUFFIXES)
    if both := [pair for pair in copies if pair[0] in known]:
        yield (
            f"data.path={name} holds both {both[0][0]} and {both[0][1]}, and uses both. If they are the same "
            "text, validation may see what was trained on."
        )
    common = os.path.commonpath([path.parent for path in paths])
    splits = {split_of(path.relative_to(common)): path for path in reversed(paths)}
    if len(splits) > 1 and (held_out := splits.pop(TEST, None) or splits.pop(VALIDATION, None)):
        yield (
            f"data.path={name} uses {held_out}, which is named like a test or validation split, together "
            f"with {splits.get(TRAIN) or next(iter(splits.values()))}. To choose, give a pattern."
        )
    kinds = {_kind_of(file): _path_of(file) for file in reversed(files)}
    if len(kinds) > 1:
        mix = " and ".join(f"{kind} such as {path}" for kind, path in sorted(kinds.items()))
        yield f"data.path={name} holds {mix}, and all are used. To choose, give a pattern such as '*.jsonl'."
    if tables := [path for path in paths if uncompressed_name(path).endswith((".csv", ".tsv"))]:
        yield (
            f"{tables[0]} is read as plain text, with all its columns and separators: the trainer does not "
            "parse CSV. To use one column, convert it to Parquet or JSON Lines."
        )


def _kind_of(file: Path | IndexedFiles) -> str:
    if isinstance(file, IndexedFiles):
        return "tokens"
    return "Parquet" if file.suffix.lower() == ".parquet" else "JSON Lines" if is_json_lines(file) else "text"
