"""A run's own record: its steps in `metrics.jsonl`, and its earlier settings in `resumes.jsonl`."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.errors import TrainingError

# In the run folder.
METRICS, RESUMES = "metrics.jsonl", "resumes.jsonl"
EVENTS, PICTURE, WANDB_ID = "tensorboard", "report.png", "wandb_id"


@dataclass
class Record:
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
        """For a logger's charts, which have no use for what is not finite."""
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
    """Holds each step once. Unlike another logger's, a failure here stops the run."""

    def __init__(self, folder: Path, done: int) -> None:
        self._path = folder / METRICS
        with _writing(self._path):
            if self._path.exists():
                replace_text(self._path, _lines_until(done, self._path))  # the rest will be run again
            self._file = self._path.open("a", buffering=1)

    def add(self, record: Record) -> None:
        with _writing(self._path):
            self._file.write(record.as_json() + "\n")

    def sync(self) -> None:
        with _writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # every line was flushed, or its failure reported
            self._file.close()


def note_resume(folder: Path, step: int, config: dict[str, Any]) -> None:
    """Keep the settings that led up to a checkpoint, as `config.yaml` now holds those that follow it."""
    path = folder / RESUMES
    with _writing(path):
        earlier = _lines_until(step - 1, path) if path.exists() else ""
        replace_text(path, earlier + json.dumps({"step": step, "config": config}) + "\n")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(f"cannot write {path}: {error.strerror}. Checkpoints are whole.") from None


def _lines_until(step: int, path: Path) -> str:
    """A kill may have left half of the last line."""

    def stays(line: str) -> bool:
        match = re.match(r'\{"step": (\d+),.*\}\n', line)
        return match is not None and int(match[1]) <= step

    return "".join(filter(stays, path.read_text(errors="replace").splitlines(keepends=True)))
