"""Reads the logged steps of a run folder. The run may be live, or have been killed in mid-line."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from nemo_optim.training.checkpoints.ownership import latest_version
from nemo_optim.training.checkpoints.store import CheckpointStore
from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.paths import METRICS, RESUMES, SETTINGS
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import warn
from nemo_optim.training.reporting.json_lines import split_records

Column = NDArray[np.float64]
_FIELDS = (
    *("step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "val_loss"),
    *("tokens_per_second", "tflops", "mfu", "peak_memory_gib"),
)
_MOST_DIFFERENCES = 3


@dataclass
class History:
    """A run's metrics as columns, with one entry per logged step and NaN where there is no finite number."""

    name: str
    step: Column
    loss: Column
    grad_norm: Column
    lr: Column
    loss_scale: Column
    skipped: NDArray[np.bool_]
    tokens_per_second: Column
    val_loss: Column
    tflops: Column
    mfu: Column
    peak_memory_gib: Column
    validated: NDArray[np.bool_]
    limits: list[tuple[float, float]]
    """For each attempt, its last step and its clip limit: 0 for none, and NaN if that is not known."""
    config: Any
    """The latest attempt's settings, or None."""

    @property
    def resumes(self) -> list[float]:
        return [step for step, _ in self.limits[:-1]]

    def limit_at(self, steps: Column) -> Column:
        return np.array([limit for _, limit in self.limits])[np.searchsorted(self.resumes, steps)]


def find_runs(paths: Iterable[Path]) -> dict[Path, str]:
    """Map each run's folder to a unique name. A folder of runs, such as a sweep's, gives all of them."""
    folders: list[Path] = []
    for path in (path.expanduser() for path in paths):
        if path.name == METRICS and path.is_file():
            folders.append(path.parent)
        elif not path.is_dir():
            problem = "is a file" if path.exists() else "does not exist"
            raise ConfigError(f"{path} {problem}. Give a run folder, such as one under runs/.")
        elif (path / METRICS).is_file():
            folders.append(path)
        elif inner := sorted(path.glob(f"*/{METRICS}"), key=lambda file: _in_job_order(file.parent.name)):
            folders += [file.parent for file in inner]
        else:
            raise ConfigError(f"{path} has no {METRICS}, and holds no runs. Give a run folder.")
    unique = {folder.resolve(): folder for folder in folders}
    depth = dict.fromkeys(unique, 1)
    while True:
        names = {full: str(Path(*full.parts[-depth[full] :])) for full in unique}
        counts = Counter(names.values())
        if len(counts) == len(names):
            return {unique[full]: name for full, name in names.items()}
        depth = {full: depth[full] + (counts[name] > 1) for full, name in names.items()}


def _in_job_order(name: str) -> tuple[int, str]:
    job = name.partition("_")[0]
    return int(job) if job.isdecimal() else -1, name


def read_history(folder: Path, name: str) -> History:
    rows = _read_rows(folder / METRICS)
    columns: dict[str, Any] = {}
    for field in _FIELDS:
        values = [value if isinstance(value := row.get(field), int | float) else np.nan for row in rows]
        columns[field] = np.nan_to_num(np.array(values, float), nan=np.nan, posinf=np.nan, neginf=np.nan)
    columns["skipped"] = columns["skipped"] > 0
    resumes = _read_rows(folder / RESUMES) if (folder / RESUMES).exists() else []
    limits = [(row["step"], _limit(row.get("config"))) for row in resumes]
    limits.append((np.inf, _limit(config := _latest_config(folder))))
    validated = np.array(["val_loss" in row for row in rows], bool)
    return History(name, **columns, validated=validated, limits=limits, config=config)


def add_differences(runs: list[History]) -> None:
    """Add to each run's name the few settings that set it apart, since a sweep names folders by hash."""
    settings = [flatten(run.config) if isinstance(run.config, dict) else {} for run in runs]
    shared = [key for key in settings[0] if all(key in other for other in settings)]
    keys = [key for key in shared if any(other[key] != settings[0][key] for other in settings)]
    keys = [key for key in keys if not key.startswith("exp_manager.") and key != "trainer.gradient_clip_val"]
    if 0 < len(keys) <= _MOST_DIFFERENCES:
        for run, own in zip(runs, settings, strict=True):
            run.name += f" ({', '.join(f'{key}={own[key]}' for key in keys)})"


def format_loss(loss: float) -> str:
    return "not finite" if np.isnan(loss) else f"{loss:.4f}" if loss < 1e4 else f"{loss:.3g}"


def _read_rows(path: Path) -> list[dict[str, Any]]:
    with file_errors("cannot read {file}: {reason}.", path):
        content = path.read_bytes().decode(errors="replace")
    rows, broken, number = {}, [], 1
    for text, row in split_records(content):
        if row is not None:
            rows[row["step"]] = row
        elif text.strip() and text.endswith("\n"):  # a last line with no end is still being written
            broken.append(number)
        number += text.count("\n")
    if broken and not rows:
        raise ConfigError(f"{path} is not the trainer's: none of its lines is a JSON object with a step.")
    if broken:
        more = f" and {len(broken) - 1:,} more" if len(broken) > 1 else ""
        warn(f"left out line {broken[0]}{more} of {path}, which cannot be read.")
    return [rows[step] for step in sorted(rows)]


def _latest_config(folder: Path) -> Any:
    with suppress(OSError, ValueError, yaml.YAMLError):
        text = latest_version(folder / SETTINGS).read_bytes()
        return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return CheckpointStore(folder).peek("config")


def _limit(config: Any) -> float:
    try:
        return float(config["optim"]["max_norm"] or 0)
    except (KeyError, TypeError, ValueError):
        return np.nan
