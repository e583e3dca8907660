"""What a run shows and keeps: `metrics.jsonl`, and a progress bar or plain lines."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tqdm import tqdm

from nemo_optim.storage.files import replace_text
from nemo_optim.training.config import TrainerConfig
from nemo_optim.training.errors import TrainingError
from nemo_optim.training.world import first_to_say

METRICS = "metrics.jsonl"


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

    def as_text(self, scaled: bool) -> str:
        parts = [f"loss {self.loss:.4f}", f"grad norm {self.grad_norm:.3f}", f"lr {self.lr:.2e}"]
        if scaled:
            parts.append(f"scale {self.loss_scale:g}")
        parts.append("skipped" if self.skipped else f"{self.tokens_per_second:,.0f} tokens/s")
        if self.val_loss is not None:
            parts.append(f"val loss {self.val_loss:.4f}")
        return "  ".join(parts)


def warn(message: str) -> None:
    """Print a warning without breaking a progress bar, from only one of a node's ranks."""
    _say(f"warning: {message}", topic=message)


def fail(message: str) -> None:
    """Print an error, unless another of this node's ranks has failed first."""
    _say(f"error: {message}", topic="error")


def _say(line: str, topic: str) -> None:
    with first_to_say(topic) as first:
        if first:
            tqdm.write(line, file=sys.stderr)
            sys.stderr.flush()


class Reporter:
    """Takes every step's record, and logs the first, the last, the skipped, the validated and each nth."""

    def __init__(self, folder: Path, done: int, settings: TrainerConfig, scaled: bool) -> None:
        self._path = folder / METRICS
        with self._writing():
            _drop_steps_after(done, self._path)
            self._metrics = self._path.open("a", buffering=1)
        self.unheard = False
        """Whether the output has closed."""
        self._max_steps, self._every, self._scaled = settings.max_steps, settings.log_every_n_steps, scaled
        self._bar = tqdm(
            initial=done,
            total=settings.max_steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left  {desc}",
        )

    def add(self, record: Record) -> None:
        notable = record.step == 1 or record.skipped or record.val_loss is not None
        logged = notable or record.step % self._every == 0 or record.step == self._max_steps
        if logged:
            with self._writing():
                self._metrics.write(record.as_json() + "\n")
        text, heard = record.as_text(self._scaled), False
        with tolerating_closed_output():
            self._bar.set_description_str(text, refresh=False)
            self._bar.update()
            if notable or (logged and self._bar.disable):
                self._bar.write(f"step {record.step:>{len(str(self._max_steps))}}/{self._max_steps}  {text}")
                sys.stdout.flush()
            heard = True
        self.unheard |= not heard

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._metrics.fileno())

    def close(self) -> None:
        with tolerating_closed_output():
            self._bar.close()
        with suppress(OSError):  # every line was flushed, or its failure reported
            self._metrics.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"cannot write {self._path}: {error.strerror}. Checkpoints are whole."
            ) from None


@contextmanager
def tolerating_closed_output() -> Iterator[None]:
    """Ctrl-C on `train.py | tee` ends the reader first, and that must not cost the run its save."""
    try:
        yield
    except OSError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _drop_steps_after(done: int, path: Path) -> None:
    """They will be run again. A kill may also have left half of the last line."""

    def stays(line: str) -> bool:
        match = re.match(r'\{"step": (\d+),.*\}\n', line)
        return match is not None and int(match[1]) <= done

    if path.exists():
        replace_text(path, "".join(filter(stays, path.read_text(errors="replace").splitlines(keepends=True))))
