"""Runs one rank of several. If it fails, it reports the cause and exits at once.

`spawn` runs this module as a program. Under `torchrun` or `srun`, `main` calls `run_rank` itself.
"""

import os
import pickle
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nemo_optim.training.errors import user_message
from nemo_optim.training.launch.console import fail, first_to_print
from nemo_optim.training.launch.signals import exit_with_parent
from nemo_optim.training.launch.world import World

JOB, CAUSE = "job.pickle", "cause.txt"
"""Files in the launcher's private folder: what to run, and the error of the first rank that failed."""


def run_rank(
    train: Callable[[World], int], world: World, timeout_minutes: float, report: Callable[[str], None] = fail
) -> int:
    """Call `train`. On an error, exit with status 1, which makes the launcher end the other ranks."""
    try:
        return train(world)
    except Exception as error:
        try:
            report(explain_failure(error, world, timeout_minutes))
            sys.stdout.flush()
        finally:
            os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.


def explain_failure(error: Exception, world: World, minutes: float) -> str:
    if message := user_message(error):
        return message
    text = f"rank {world.rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if isinstance(error, RuntimeError) and any(w in str(error).lower() for w in ("timed out", "timeout")):
        text += (
            f"\nAnother rank did not answer within trainer.distributed_timeout_minutes={minutes:g}. "
            "If it was only slow, raise that."
        )
    return text


def _record_cause(folder: Path, message: str) -> None:
    with first_to_print("error") as first:
        if first:
            (folder / CAUSE).write_text(message, errors="surrogateescape")


def _main(folder: Path) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from a rank that is still starting
    train, worlds, minutes, launcher = pickle.loads((folder / JOB).read_bytes())
    exit_with_parent(launcher, partial(shutil.rmtree, folder, ignore_errors=True))
    if stopped_by := run_rank(
        train, worlds[int(os.environ["RANK"])], minutes, partial(_record_cause, folder)
    ):
        sys.exit(128 + stopped_by)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
