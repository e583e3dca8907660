"""A run's steps on one rank: reporting them, saving, and stopping when asked."""

import signal
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.saver import Saver
from nemo_optim.training.checkpoints.store import Store
from nemo_optim.training.groups import barrier
from nemo_optim.training.loop import Trainer
from nemo_optim.training.report import Reporter, tolerating_closed_output
from nemo_optim.training.stopping import StopRequest, handling_stop_signals


def train(trainer: Trainer, folder: Path, request: StopRequest) -> int:
    """Train to the end or until asked to stop, and save. Returns any signal that asked, or 0."""
    saver, start = Saver(Store(folder), trainer), time.perf_counter()
    with handling_stop_signals(request.on_signal):
        with ExitStack() as stack:
            stack.callback(saver.join)  # whatever else goes wrong, a save under way is worth having
            reporter = None
            if dist.get_rank() == 0:
                reporter = Reporter(
                    folder, trainer.progress.step, trainer.config.trainer, bool(trainer.scaler)
                )
                stack.callback(reporter.close)
            _step_until_done(trainer, saver, reporter, request)
        saver.wait()
        (number,) = _agree([request.signal], trainer)
        if reporter:
            with tolerating_closed_output():
                print(_last_words(trainer, folder, number, time.perf_counter() - start), flush=True)
        barrier(trainer.device)  # a launcher may end the other ranks once one has left
    return number


def _step_until_done(trainer: Trainer, saver: Saver, reporter: Reporter | None, request: StopRequest) -> None:
    every = trainer.config.checkpoint.every_n_steps
    for record in trainer.steps():
        if reporter:
            reporter.add(record)
            if reporter.unheard and not request.signal:
                request.signal = signal.SIGPIPE
        stop, failed = _agree([bool(request.signal) or request.out_of_time, saver.failed], trainer)
        if failed:
            saver.wait()
        # Saves of a run that has diverged would push out the checkpoints from before it did.
        periodic = every and record.step % every == 0 and not trainer.progress.futile
        if (periodic or stop or record.step == trainer.config.trainer.max_steps) and not trainer.is_stuck():
            if reporter:
                reporter.sync()  # no checkpoint may be ahead of the metrics
            saver.start()
            if stop:
                return


def _last_words(trainer: Trainer, folder: Path, number: int, seconds: float) -> str:
    step = trainer.progress.step
    if step == trainer.config.trainer.max_steps:
        return f"finished {step} steps ({step - trainer.progress.taken} skipped) in {seconds:.1f} s: {folder}"
    cause = signal.Signals(number).name if number else "trainer.max_time"
    how = "The same command resumes"
    if not trainer.config.exp_manager.resume_if_exists:
        how = "To resume, drop exp_manager.resume_if_exists=false and set exp_manager.explicit_log_dir to"
    return f"stopped at step {step} by {cause}, and saved. {how}: {folder}"


def _agree(values: list[int], trainer: Trainer) -> list[int]:
    highest = torch.tensor(values, dtype=torch.int64, device=trainer.device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return highest.tolist()
