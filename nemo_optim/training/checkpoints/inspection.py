"""Describes a checkpoint and verifies its checksums, without loading a tensor."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.dcp import read_metadata
from nemo_optim.training.checkpoints.store import checkpoints_at, find_damage, read_manifest
from nemo_optim.training.config.layout import describe_split
from nemo_optim.training.errors import file_errors
from nemo_optim.training.launch.console import table

_Row = tuple[str, str]


def inspect(path: Path) -> tuple[str, bool]:
    """Describe a checkpoint, or a run's newest. Returns the text, and whether the checkpoint is intact."""
    with file_errors("cannot read {file}: {reason}.", path):
        folder, *older = checkpoints_at(path.expanduser())
        rows, damage = [("checkpoint", str(folder))], find_damage(folder.resolve(), 0, 1)
        if damage is None:
            rows += [*_from_manifest(read_manifest(folder)), *_from_tensors(folder)]
        else:
            with suppress(OSError, ValueError, KeyError, TypeError):  # the manifest may be what is damaged
                rows += list(_from_manifest(read_manifest(folder)))
        sizes = [file.stat().st_size for file in folder.iterdir() if file.is_file()]
    rows.append(("on disk", f"{_size(sum(sizes))} in {len(sizes)} files"))
    if older:
        rows.append(("older", f"{', '.join(other.name for other in older)} (not checked)"))
    rows.append(("integrity", f"DAMAGED: {damage}" if damage else "intact: every file matches its SHA-256"))
    return table(rows), damage is None


def _from_manifest(manifest: dict[str, Any]) -> Iterator[_Row]:
    progress, config, ranks = manifest["progress"], manifest["config"], manifest["ranks"]
    model, step = config["model"], progress["step"]
    yield "format", str(manifest["format_version"])
    tokens = progress["samples"] * model["seq_length"]
    skipped = step - progress["taken"]
    steps = f"{step:,} of {config['trainer']['max_steps']:,}"
    yield "step", f"{steps} ({skipped:,} skipped), after {tokens:,} tokens"
    sizes = describe_split(model, ranks)
    yield "layout", f"{ranks} rank{'s' * (ranks > 1)} on {manifest['device']}: {sizes}"
    layers = model["num_layers"]
    shape = f"{layers} layer{'s' * (layers > 1)} of width {model['hidden_size']}"
    yield ("model", f"{shape}, {model['num_attention_heads']} heads, sequences of {model['seq_length']}")
    yield "optimizer", config["optim"]["name"]
    scale = f", loss scale {manifest['scaler']['scale']:g}" if manifest["scaler"] else ""
    yield "precision", manifest["dtype"] + scale


def _from_tensors(folder: Path) -> Iterator[_Row]:
    counts, sizes, dtypes = Counter[str](), Counter[str](), defaultdict(set)
    entries: dict[str, Any] = read_metadata(folder).state_dict_metadata
    for key, entry in entries.items():
        role, dtype = key.partition("/")[0], entry.properties.dtype
        counts[role] += entry.size.numel()
        sizes[role] += entry.size.numel() * dtype.itemsize
        dtypes[role].add(str(dtype).removeprefix("torch."))
    yield "parameters", f"{counts['weight']:,}"
    width = max(10, *map(len, sizes))
    for index, role in enumerate(sorted(sizes, key=lambda role: (role != "weight", -sizes[role], role))):
        yield (
            "" if index else "tensors",
            f"{role:<{width}} {_size(sizes[role]):>10}  {', '.join(sorted(dtypes[role]))}",
        )


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"
