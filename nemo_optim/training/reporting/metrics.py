"""Writes a run's steps to `metrics.jsonl`, and its earlier settings to `resumes.jsonl`."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.config.paths import METRICS, RESUMES
from nemo_optim.training.errors import TrainingError, file_errors

_writing = partial(file_errors, "cannot write {path}: {reason}. Checkpoints are intact.", kind=TrainingError)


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

    def as_json(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        return json.dumps({key: value if math.isfinite(value) else None for key, value in fields.items()})

    def as_scalars(self) -> dict[str, float]:
        """Return the finite values, for a logger's charts."""
        fields = {key: value for key, value in asdict(self).items() if key != "step" and value is not None}
        return {key: float(value) for key, value in fields.items() if math.isfinite(value)}

    def as_text(self, scaled: bool) -> str:
        parts = [f"loss {self.loss:.4f}", f"grad norm {self.grad_norm:.3f}", f"lr {self.lr:.2e}"]
        if scaled:
            parts.append(f"scale {self.loss_scale:g}")
        parts.append("skipped" if self.skipped else f"{self.tokens_per_second:,.0f} tokens/s")
        if not self.step:
            parts = ["no training"]
        if self.val_loss is not None:
            parts.append(f"val loss {self.val_loss:.4f}")
        return "  ".join(parts)


class MetricsFile:
    """Writes each step once, even across resumes. Unlike a logger's, a failure here stops the run."""

    def __init__(self, folder: Path, done: int) -> None:
        self._path = folder / METRICS
        with _writing(self._path):
            if self._path.exists():
                replace_text(self._path, _lines_until(done, self._path))  # the rest will be run again
            self._file = self._path.open("a", buffering=1)

    def add(self, record: StepMetrics) -> None:
        with _writing(self._path):
            self._file.write(record.as_json() + "\n")

    def sync(self) -> None:
        with _writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # every line was flushed, or its failure reported
            self._file.close()


def record_resume(folder: Path, step: int, config: dict[str, Any]) -> None:
    """Record the settings that a checkpoint was trained with, since a resume overwrites `config.yaml`."""
    path = folder / RESUMES
    with _writing(path):
        earlier = _lines_until(step - 1, path) if path.exists() else ""
        replace_text(path, earlier + json.dumps({"step": step, "config": config}) + "\n")


def _lines_until(step: int, path: Path) -> str:
    """Return a file's complete lines up to a step. A kill may have left half of the last line."""

    def stays(line: str) -> bool:
        match = re.match(r'\{"step": (\d+),.*\}\n', line)
        return match is not None and int(match[1]) <= step

    return "".join(filter(stays, path.read_text(errors="replace").splitlines(keepends=True)))
