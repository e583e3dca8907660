"""Fits a job to submitit, which runs it inside a process that has its own signal handlers and result file."""

import atexit
import os
import signal
import sys
from collections.abc import Callable

from nemo_optim.training.errors import TrainingError
from nemo_optim.training.launch.worker import explain_failure
from nemo_optim.training.launch.world import World


def in_submitit_job() -> bool:
    """Whether submitit runs this process. Its variable alone would also reach a command that a job starts."""
    return "SUBMITIT_EXECUTOR" in os.environ and "submitit" in sys.modules


def run_task(train: Callable[[World], int], world: World, timeout_minutes: float) -> int:
    """Run one rank of several. On an error, let submitit write its result before the process ends.

    Without that file, submitit gives up on the whole sweep.
    """
    try:
        return train(world)
    except Exception as error:
        atexit.register(os._exit, 0)  # An orderly exit would wait for collectives that can no longer finish.
        raise TrainingError(explain_failure(error, world, timeout_minutes)) from None


def pass_on(number: int) -> bool:
    """Hand submitit its warning of a timeout or preemption, now that the run has saved.

    Its handler requeues the job and exits at once, so it had to wait. Returns False for any other signal.
    """
    if number not in (signal.SIGUSR1, signal.SIGUSR2) or not callable(signal.getsignal(number)):
        return False
    try:
        signal.raise_signal(number)
    except RuntimeError as error:
        raise TrainingError(
            f"the job saved and stopped at hydra.launcher.timeout_min. {error} The same command resumes. On "
            "SLURM, hydra.launcher.max_num_timeout=N requeues a job up to N times."
        ) from None
    return True
