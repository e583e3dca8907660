"""A run's steps on one rank: reporting them, saving, and stopping when asked."""

import signal
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.saver import Saver
from nemo_optim.training.checkpoints.store import Store, read_manifest
from nemo_optim.training.launch.console import table, tolerating_closed_output
from nemo_optim.training.launch.process_groups import barrier
from nemo_optim.training.launch.signals import StopRequest, handling_stop_signals
from nemo_optim.training.reporting.metrics import note_resume
from nemo_optim.training.reporting.reporter import Reporter
from nemo_optim.training.trainer import StuckError, Trainer


def train(trainer: Trainer, folder: Path, request: StopRequest) -> int:
    """Train to the end or until asked to stop, and save. Returns any signal that asked, or 0."""
    saver, start, stuck = Saver(Store(folder), trainer), time.perf_counter(), None
    with handling_stop_signals(request.on_signal):
        with ExitStack() as stack:
            reporter = _open_reporter(trainer, folder) if dist.get_rank() == 0 else None
            if reporter:
                stack.push(lambda kind, *_: reporter.close(failed=bool(kind or stuck)))
            stack.callback(saver.join)  # whatever else goes wrong, a save under way is worth having
            try:
                _step_until_done(trainer, saver, reporter, request)
                saver.wait()
            except StuckError as error:
                stuck = error
            seconds = time.perf_counter() - start
        lines = [table(summary)] if reporter and (summary := reporter.sum_up()) else []
        (number,) = _agree([request.signal], trainer)
        if reporter:
            lines += [] if stuck else [_last_words(trainer, folder, number, seconds)]
            with tolerating_closed_output():
                print(*lines, sep="\n", flush=True)
        barrier(trainer.device)  # a launcher may end the other ranks once one has left
    if stuck:
        raise stuck
    return number


def _open_reporter(trainer: Trainer, folder: Path) -> Reporter:
    resumed_after = None
    for checkpoint in Store(folder).complete()[:1]:  # any newer ones have been set aside
        resumed_after = trainer.progress.step
        note_resume(folder, resumed_after, read_manifest(checkpoint)["config"])
    return Reporter(folder, trainer.config, resumed_after, trainer.scaler is not None)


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
