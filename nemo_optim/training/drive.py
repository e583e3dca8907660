"""A run's steps on one rank: reporting them, saving, and stopping when asked."""

import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.saver import Saver
from nemo_optim.training.checkpoints.store import Store
from nemo_optim.training.errors import TrainingError
from nemo_optim.training.groups import barrier
from nemo_optim.training.loop import Trainer
from nemo_optim.training.report import Reporter
from nemo_optim.training.stopping import StopRequest, handling_stop_signals


def train(trainer: Trainer, folder: Path, request: StopRequest) -> int:
    """Train to the end or until asked to stop, and save. Returns the signal that asked, or 0."""
    settings, every = trainer.config.trainer, trainer.config.checkpoint.every_n_steps
    saver, reporter = Saver(Store(folder), trainer), None
    start, number = time.perf_counter(), 0
    with handling_stop_signals(request.on_signal):
        with ExitStack() as stack:
            if dist.get_rank() == 0:
                reporter = Reporter(folder, trainer.progress.step, settings, trainer.scaler is not None)
                stack.enter_context(closing(reporter))
            try:
                for record in trainer.steps():
                    if reporter:
                        reporter.add(record)
                    number, late, failed = _agree(
                        [request.signal, request.out_of_time, saver.failed], trainer
                    )
                    if failed:
                        saver.wait()
                    last = record.step == settings.max_steps
                    due = last or number or late or (every and record.step % every == 0)
                    if due and not trainer.is_stuck():
                        if reporter:
                            reporter.sync()  # no checkpoint may be ahead of the metrics
                        saver.start()
                        if number or late:
                            break
            except TrainingError:
                saver.wait()
                raise
        saver.wait()
        step = trainer.progress.step
        if reporter and step == settings.max_steps:
            seconds, skipped = time.perf_counter() - start, step - trainer.progress.taken
            print(f"finished {step} steps ({skipped} skipped) in {seconds:.1f} s: {folder}", flush=True)
        elif reporter:
            cause = signal.Signals(number).name if number else "trainer.max_time"
            print(
                f"stopped at step {step} by {cause}, and saved. The same command resumes: {folder}",
                flush=True,
            )
        barrier(trainer.device)  # a launcher may end the other ranks once one has left
    return 0 if step == settings.max_steps else number


def _agree(values: list[int], trainer: Trainer) -> list[int]:
    highest = torch.tensor(values, dtype=torch.int64, device=trainer.device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return highest.tolist()
