"""What a run shows and keeps: its folder, `metrics.jsonl`, and a progress bar or plain lines."""

import itertools
import json
import math
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from omegaconf import OmegaConf
from tqdm import tqdm

from nemo_optim.training.config import Config
from nemo_optim.training.errors import ConfigError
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


def check_run_folder(name: str | None) -> None:
    """Refuse a folder that holds another run's results."""
    if name is None:
        return
    folder = Path(name).expanduser()
    if folder.is_file() or (folder / METRICS).exists():
        problem = "is a file" if folder.is_file() else "already holds a run"
        raise ConfigError(f"exp_manager.explicit_log_dir={name} {problem}. Choose another, or delete it.")


def create_run_folder(config: Config) -> Path:
    """Make the run's folder and write the resolved settings into it."""
    name = config.exp_manager.explicit_log_dir
    try:
        folder = Path(name).expanduser() if name else _claim_new_folder()
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(OmegaConf.structured(config), folder / "config.yaml")
    except OSError as error:
        raise ConfigError(
            f"cannot write {error.filename}: {error.strerror}. "
            "Set exp_manager.explicit_log_dir to a folder that you can write to."
        ) from None
    return folder


def _claim_new_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    Path("runs").mkdir(exist_ok=True)
    attempts = itertools.count()
    while True:
        attempt = next(attempts)
        folder = Path("runs", f"{stamp}_{attempt}" if attempt else stamp)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


class Reporter:
    """Takes every step's record, and logs the first, the last, the skipped, the validated and each nth."""

    def __init__(self, folder: Path, max_steps: int, every: int, scaled: bool) -> None:
        self._metrics = (folder / METRICS).open("w", buffering=1)
        self._max_steps, self._every, self._scaled = max_steps, every, scaled
        self._bar = tqdm(
            total=max_steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left  {desc}",
        )

    def add(self, record: Record) -> None:
        notable = record.step == 1 or record.skipped or record.val_loss is not None
        text = record.as_text(self._scaled)
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()
        if not (notable or record.step % self._every == 0 or record.step == self._max_steps):
            return
        self._metrics.write(record.as_json() + "\n")
        if notable or self._bar.disable:
            self._bar.write(f"step {record.step:>{len(str(self._max_steps))}}/{self._max_steps}  {text}")
            sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()
        self._metrics.close()
