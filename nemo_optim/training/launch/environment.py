"""Prepares a job for CUDA without importing torch: sets its variables, and checks for a GPU per rank."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.slurm import gpus_on_node, has_gpu_for_each
from nemo_optim.training.launch.world import srun_step

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def cuda_variables(*, hide_gpus: bool, tensor_parallel: bool, spawns: bool) -> AbstractContextManager[None]:
    """Set the variables that the CUDA driver reads once, as it starts. Even counting the GPUs starts it.

    `spawns` says that the job trains in new processes, each of which starts the driver again.
    """
    changes = {"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}
    if tensor_parallel and _CONNECTIONS not in os.environ:
        # megatron-core relies on this to start a collective before the matmul that should overlap it.
        changes[_CONNECTIONS] = "1"
        if not spawns and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            warn(
                f"CUDA has already started in this process, so {_CONNECTIONS}=1 may have no effect, and "
                "tensor parallelism may be slower. Export it before you start the sweep."
            )
    return set_env(changes)


@contextmanager
def set_env(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the length of a block. None unsets one."""
    before = {name: os.environ.pop(name) for name in variables if name in os.environ}
    os.environ.update({name: value for name, value in variables.items() if value is not None})
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def check_gpus(devices: int, gpus: int) -> None:
    """Raise `ConfigError` if the node has some GPUs, but fewer than ranks. Warn of risky SLURM bindings."""
    step = srun_step()
    if step is not None and 0 < gpus_on_node() < gpus:
        warn(
            f"SLURM gave this job {gpus_on_node()} of this node's GPUs, but its tasks see {gpus}, and may "
            "take another job's. Ask for GPUs with --gpus-per-node, and leave --gpu-bind out."
        )
    if not 0 < gpus < devices:
        return
    if step is None:
        raise ConfigError(
            f"trainer.devices={devices} needs a GPU for each rank, and this node shows {gpus}. Use "
            f"trainer.devices={gpus}, or trainer.accelerator=cpu to run the ranks on the CPU."
        )
    if not has_gpu_for_each(step):
        raise ConfigError(
            f"SLURM started {devices} tasks on this node, which need a GPU each, and it shows {gpus}. "
            f"Use --gpus-per-node={devices} or --ntasks-per-node={gpus}."
        )
    warn(
        "SLURM has bound each task to its own GPU. If the cluster also hides the others, NCCL fails with "
        f'"invalid device ordinal". Ask for GPUs with --gpus-per-node={devices}, and leave --gpu-bind out.'
    )
