"""Hands a run's steps to the terminal, to `metrics.jsonl` and to the other loggers, and sums it up."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from nemo_optim.training.config.schema import Config
from nemo_optim.training.launch.console import tolerating_closed_output, warn
from nemo_optim.training.reporting.metrics import METRICS, PICTURE, MetricsFile, Record


class _Logger(Protocol):
    def add(self, record: Record) -> None: ...

    def close(self, failed: bool) -> None: ...


class Reporter:
    """Takes every step's record, and logs the first, the last, the skipped, the validated and each nth."""

    def __init__(self, folder: Path, config: Config, resumed_after: int | None, scaled: bool) -> None:
        from nemo_optim.training.reporting.tensorboard_log import EventLog
        from nemo_optim.training.reporting.wandb_log import WandbLog

        done, settings = resumed_after or 0, config.trainer
        self._folder, self._loggers = folder, dict[str, _Logger]()
        if config.exp_manager.create_wandb_logger:  # first, as it may still refuse
            self._loggers["Weights & Biases"] = WandbLog(config, folder, resumed_after is not None)
        self._metrics = MetricsFile(folder, done)
        with self._sparing_the_run("TensorBoard"):
            self._loggers["TensorBoard"] = EventLog(folder, done)
        self._unlogged: Record | None = None
        self.unheard = False
        """Whether the output has closed."""
        self._max_steps, self._every, self._scaled = settings.max_steps, settings.log_every_n_steps, scaled
        self._bar = tqdm(
            initial=done,
            total=settings.max_steps,
            file=sys.stdout,
            disable=not sys.stdout.isatty() or not settings.max_steps,
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left  {desc}",
        )

    def add(self, record: Record) -> None:
        notable = record.step == 1 or record.skipped or record.val_loss is not None
        logged = notable or record.step % self._every == 0 or record.step == self._max_steps
        self._unlogged = None if logged else record
        if logged:
            self._metrics.add(record)
            for name, logger in list(self._loggers.items()):
                with self._sparing_the_run(name):
                    logger.add(record)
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
        self._metrics.sync()

    def close(self, failed: bool) -> None:
        with tolerating_closed_output():
            self._bar.close()
        self._metrics.close()
        for name in list(self._loggers):
            with self._sparing_the_run(name):
                self._loggers.pop(name).close(failed)

    def sum_up(self) -> list[tuple[str, str]]:
        """Draw the whole run's picture, and return its summary."""
        last = self._unlogged  # as at a stop
        lines = [(f"step {last.step}", last.as_text(self._scaled))] if last else []
        with self._sparing_the_run("the picture"):
            from nemo_optim.training.reporting import history, plot, summary

            run = history.read_history(self._folder, self._folder.resolve().name)
            lines += summary.summarise(run)
            plot.draw([run], self._folder / PICTURE)
            lines.append(("picture", str(self._folder / PICTURE)))
        return lines

    @contextmanager
    def _sparing_the_run(self, name: str) -> Iterator[None]:
        """Whatever fails in here is given up, with one warning."""
        try:
            yield
        except Exception as error:
            with suppress(OSError):
                cause = f"{type(error).__name__}: {error}".rstrip(".")
                warn(f"gave up on {name} ({cause}). The run and its {METRICS} are not affected.")
            if logger := self._loggers.pop(name, None):
                with suppress(Exception):
                    logger.close(failed=True)
