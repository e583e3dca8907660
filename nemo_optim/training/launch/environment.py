"""Environment variables that a job sets for CUDA and megatron-core, and restores for a sweep's next job."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from nemo_optim.training.config.schema import Config
from nemo_optim.training.launch.console import warn

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def cuda_variables(config: Config, *, sweep: bool, launches_ranks: bool) -> AbstractContextManager[None]:
    """Set the variables that the CUDA driver reads once, as it starts. Even counting the GPUs starts it.

    Args:
        config: The job's settings.
        sweep: Whether this process may go on to run other jobs.
        launches_ranks: Whether the job trains in new processes, each of which starts the driver afresh.
    """
    changes = {}
    # Libraries open a context on any GPU that they see. A sweep's next job may need to see them, though.
    if config.trainer.accelerator == "cpu" and not sweep:
        changes["CUDA_VISIBLE_DEVICES"] = ""
    if config.model.tensor_model_parallel_size > 1 and _CONNECTIONS not in os.environ:
        # megatron-core relies on this to start a collective before the product that should hide it.
        changes[_CONNECTIONS] = "1"
        if not launches_ranks and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            warn(
                f"CUDA has already started in this process, so {_CONNECTIONS}=1 may have no effect, and "
                "tensor parallelism may be slower. Export it before you start the sweep."
            )
    return changed(changes)


@contextmanager
def changed(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of a block. None unsets one."""
    before = {name: os.environ.get(name) for name in variables}
    _assign(variables)
    try:
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
