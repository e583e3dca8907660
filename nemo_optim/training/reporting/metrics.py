"""Writes a run's steps to `metrics.jsonl`, and its earlier settings to `resumes.jsonl`."""

import json
import math
import os
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.config.paths import METRICS, RESUMES
from nemo_optim.training.errors import TrainingError, file_errors
from nemo_optim.training.reporting.json_lines import split_records

_writing = partial(file_errors, "cannot write {path}: {reason}. Checkpoints are intact.", kind=TrainingError)
MEASURED = ("tokens_per_second", "tflops", "mfu", "peak_memory_gib")
"""The fields that differ between two runs with the same result."""


@dataclass
class StepMetrics:
    """One step's line of `metrics.jsonl`. `lr` and `loss_scale` are the values that the step used."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    loss_scale: float
    skipped: bool
    tokens_per_second: float
    val_loss: float | None = None
    consumed_tokens: int | None = None
    tflops: float | None = None
    """Model TFLOP/s of each rank."""
    mfu: float | None = None
    """The same as a fraction of the device's peak, if that is known."""
    peak_memory_gib: float | None = None

    def as_json(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return json.dumps({key: value if math.isfinite(value) else None for key, value in fields.items()})

    def as_scalars(self) -> dict[str, float]:
        """Return the finite values, for a logger's charts."""
        fields = {key: value for key, value in asdict(self).items() if key != "step" and value is not None}
        return {key: float(value) for key, value in fields.items() if math.isfinite(value)}

    def as_text(self, scaled: bool, seconds_left: float | None = None) -> str:
        parts = [f"loss {self.loss:.4f}", f"grad norm {self.grad_norm:.3f}", f"lr {self.lr:.2e}"]
        if scaled:
            parts.append(f"scale {self.loss_scale:g}")
        parts.append("skipped" if self.skipped else f"{self.tokens_per_second:,.0f} tokens/s")
        if self.tflops and not self.skipped:
            parts.append(format_tflops(self.tflops) + (f" (MFU {self.mfu:.1%})" if self.mfu else ""))
        if self.peak_memory_gib:
            parts.append(f"peak {self.peak_memory_gib:.1f} GiB")
        if self.consumed_tokens:
            parts.append(f"{tqdm.format_sizeof(self.consumed_tokens).removesuffix('.0')} tokens")
        if seconds_left is not None:
            parts.append(f"{tqdm.format_interval(seconds_left)} left")
        if not self.step:
            parts = ["no training"]
        if self.val_loss is not None:
            parts.append(f"val loss {self.val_loss:.4f}")
        return "  ".join(parts)


def format_tflops(tflops: float) -> str:
    return f"{tflops:.{3 if tflops < 10 else 0}f} TFLOP/s"


class MetricsFile:
    """Writes each step once, even across resumes. Unlike a logger's, a failure here stops the run.

    The file is opened for each line, so that none is lost if an editor or `jq` replaces it during the run.
    """

    def __init__(self, folder: Path, done: int) -> None:
        self._path = folder / METRICS
        with _writing(self._path):
            if self._path.exists():
                replace_text(self._path, _lines_until(done, self._path))  # the rest will be run again
            self._path.touch()

    def add(self, record: StepMetrics) -> None:
        with _writing(self._path), self._path.open("a") as file:
            file.write(record.as_json() + "\n")

    def sync(self) -> None:
        with _writing(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())


def record_resume(folder: Path, step: int, config: dict[str, Any]) -> None:
    """Record the settings that a checkpoint was trained with, since a resume overwrites `config.yaml`."""
    path = folder / RESUMES
    with _writing(path):
        earlier = _lines_until(step - 1, path) if path.exists() else ""
        replace_text(path, earlier + json.dumps({"step": step, "config": config}) + "\n")


def _lines_until(step: int, path: Path) -> str:
    """Return a file's text, less the records after a step and any half of a line that a kill has left."""
    kept = []
    for text, row in split_records(path.read_bytes().decode(errors="surrogateescape")):
        cut_short = row is None and text.startswith(("{", "\0")) and not text.endswith(("\n", "}"))
        if not cut_short and (row is None or row["step"] <= step):
            kept.append(text.removesuffix("\n") + "\n")
    return "".join(kept)
