"""Sends a run's steps to the terminal, `metrics.jsonl` and the loggers, and summarizes the run."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from tqdm import tqdm

from nemo_optim.training.checkpoints.ownership import plot_file
from nemo_optim.training.checkpoints.run_folder import FolderWatch
from nemo_optim.training.checkpoints.store import CheckpointStore, read_manifest
from nemo_optim.training.config.paths import METRICS
from nemo_optim.training.launch.console import tolerating_closed_output, warn
from nemo_optim.training.reporting.metrics import MetricsFile, StepMetrics, record_resume
from nemo_optim.training.reporting.tensorboard_log import TensorBoardLogger
from nemo_optim.training.reporting.wandb_log import WandbLogger
from nemo_optim.training.train_state import TrainState


class Reporter:
    """Receives every step on rank 0, and logs the first, the last, each nth, and any skipped or validated."""

    def __init__(self, folder: Path, state: TrainState) -> None:
        config, scaled, checkpoints = (
            state.config,
            state.scaler is not None,
            CheckpointStore(folder).complete(),
        )
        done, settings = state.progress.step, config.trainer
        self._state, self._watch = state, FolderWatch(folder, dist.get_world_size())
        self._first: tuple[int, float] | None = None
        """The first step since this start, and when it ended."""
        if checkpoints:  # The run resumed from the newest, since any damaged ones have been set aside.
            record_resume(folder, done, read_manifest(checkpoints[0])["config"])
        self._folder, self._loggers = folder, dict[str, TensorBoardLogger | WandbLogger]()
        if config.exp_manager.create_wandb_logger:  # first, as it can still raise a ConfigError
            self._loggers["Weights & Biases"] = WandbLogger(config, folder, bool(checkpoints))
        self._metrics = MetricsFile(folder, done)
        with self._warn_on_failure("TensorBoard"):
            self._loggers["TensorBoard"] = TensorBoardLogger(folder, done)
        self._unlogged: StepMetrics | None = None
        self.output_closed = False
        self._max_steps, self._every, self._scaled = settings.max_steps, settings.log_every_n_steps, scaled
        self._bar = tqdm(
            initial=done,
            total=settings.max_steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty() or not settings.max_steps,
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left  {desc}",
        )

    def add(self, record: StepMetrics) -> None:
        self._watch.check()
        record.consumed_tokens = self._state.progress.samples * self._state.config.model.seq_length
        notable = record.step == 1 or record.skipped or record.val_loss is not None
        logged = notable or record.step % self._every == 0 or record.step == self._max_steps
        self._unlogged = None if logged else record
        if logged:
            self._metrics.add(record)
            for name, logger in list(self._loggers.items()):
                with self._warn_on_failure(name):
                    logger.add(record)
        text, printed = record.as_text(self._scaled, self._seconds_left(record.step)), False
        with tolerating_closed_output():
            self._bar.set_description_str(record.as_text(self._scaled), refresh=False)
            self._bar.update(record.step - self._bar.n)
            if notable or (logged and self._bar.disable):
                self._bar.write(f"step {record.step:>{len(str(self._max_steps))}}/{self._max_steps}  {text}")
                sys.stdout.flush()
            printed = True
        self.output_closed |= not printed

    def sync(self) -> None:
        self._watch.check()
        self._metrics.sync()

    def close(self, failed: bool) -> None:
        with tolerating_closed_output():
            self._bar.close()
        for name in list(self._loggers):
            with self._warn_on_failure(name):
                self._loggers.pop(name).close(failed)

    def summarize(self) -> list[tuple[str, str]]:
        """Plot the whole run, and return its summary as rows of a table."""
        last = self._unlogged  # a run may stop at a step that is not logged
        lines = [(f"step {last.step}", last.as_text(self._scaled))] if last else []
        with self._warn_on_failure("the plot"):
            from nemo_optim.training.reporting import history, plot, summary

            run = history.read_history(self._folder, self._folder.resolve().name)
            lines += summary.summarize(run)
            plot.draw([run], path := plot_file(self._folder))
            lines.append(("plot", str(path)))
        return lines

    def _seconds_left(self, step: int) -> float | None:
        """Estimate the time to the last step from the pace so far, validation and saves included.

        The first step after a start is left out, as it compiles the kernels.
        """
        if self._first is None or not self._first[0]:
            self._first = step, time.monotonic()
            return None
        first, then = self._first
        left = self._max_steps - step
        return (time.monotonic() - then) / (step - first) * left if left else None

    @contextmanager
    def _warn_on_failure(self, name: str) -> Iterator[None]:
        """Turn an error into one warning and drop the logger of that name, so that training continues."""
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                cause = f"{type(error).__name__}: {error}".rstrip(".")
                warn(f"gave up on {name} ({cause}). The run and its {METRICS} are not affected.")
            if logger := self._loggers.pop(name, None):
                with suppress(Exception):
                    logger.close(failed=True)
