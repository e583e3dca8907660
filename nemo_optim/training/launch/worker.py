"""One rank among several: it trains, or it gives the cause of its failure and leaves at once.

`launch` runs this module as a program. Under `torchrun` the command line calls `run_rank` itself.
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

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import load_corpus
from nemo_optim.training.errors import ConfigError, TrainingError
from nemo_optim.training.launch.console import fail
from nemo_optim.training.launch.signals import end_with_parent
from nemo_optim.training.launch.world import World, first_to_say

JOB, CAUSE = "job.pickle", "cause.txt"
"""In the launcher's private folder: what to run, and why the first rank to fail did."""


def run_rank(config: Config, world: World, report: Callable[[str], None] = fail) -> int:
    """As `run`. On an error, end the process with status 1, at which the launcher ends the others."""
    try:
        from nemo_optim.training.run import run  # only now, as torch takes seconds to import

        return run(config, load_corpus(config), world)
    except Exception as error:
        try:
            report(_explain(error, config, world))
            sys.stdout.flush()
        finally:
            os._exit(1)  # An orderly exit would wait for collectives that can no longer finish.


def _explain(error: Exception, config: Config, world: World) -> str:
    if isinstance(error, ConfigError | TrainingError):
        return str(error)
    text = f"rank {world.rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if isinstance(error, RuntimeError) and any(w in str(error).lower() for w in ("timed out", "timeout")):
        minutes = config.trainer.distributed_timeout_minutes
        text += (
            f"\nAnother rank did not answer within trainer.distributed_timeout_minutes={minutes:g}. "
            "If it was only slow, raise that."
        )
    return text


def _leave_cause(folder: Path, message: str) -> None:
    with first_to_say("error") as first:
        if first:
            (folder / CAUSE).write_text(message, errors="surrogateescape")


def _main(folder: Path) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from a rank that is still starting
    config, worlds, launcher = pickle.loads((folder / JOB).read_bytes())
    end_with_parent(launcher, partial(shutil.rmtree, folder, ignore_errors=True))
    if stopped_by := run_rank(config, worlds[int(os.environ["RANK"])], partial(_leave_cause, folder)):
        sys.exit(128 + stopped_by)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
