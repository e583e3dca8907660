"""Picks each rank's device, and checks that a job got the GPUs that it asked for."""

import socket
from contextlib import suppress

import torch
import torch.distributed as dist

from nemo_optim.kernels.gpu.detection import count_gpus, machine_has_gpus, why_no_gpu
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch import slurm
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.environment import check_gpus
from nemo_optim.training.launch.rendezvous import exchange
from nemo_optim.training.launch.world import World

_USE_CPU = "To train on the CPU, set trainer.accelerator=cpu."


def pick_device(world: World, accelerator: str = "auto") -> torch.device:
    """Pick this rank's GPU, or the CPU. A task that SLURM has bound to some GPUs numbers them from 0."""
    if accelerator == "cpu" or not (gpus := count_gpus()):
        return torch.device("cpu")
    return torch.device("cuda", world.local_rank % gpus if world.step else world.local_rank)


def require_gpus(accelerator: str, ranks_on_node: int) -> None:
    """Raise `ConfigError` if this node's ranks are meant to have a GPU each and do not."""
    if accelerator == "cpu":
        return
    if gpus := count_gpus():
        check_gpus(ranks_on_node, gpus)
        return
    grant = slurm.gpu_grant()
    if accelerator == "auto" and not grant:
        return
    wish = f"SLURM gave this job GPUs ({grant})" if grant else "trainer.accelerator=gpu"
    cause = slurm.why_no_gpu() or why_no_gpu()
    raise ConfigError(f"{wish}, but torch sees no GPU on {socket.gethostname()}: {cause}. {_USE_CPU}")


def agree_on_device(accelerator: str, world: World, device: torch.device, store: dist.Store) -> None:
    """Raise the same `ConfigError` on every rank if one lacks its GPU, or if they differ in type of device.

    Ranks that went on would wait for each other until their timeout, some in NCCL and some in gloo.
    """
    own = {device.type: f"rank {world.rank} on {socket.gethostname()}"}
    try:
        require_gpus(accelerator, world.local_size)
    except ConfigError as error:
        own["error"] = str(error)
    if device.type == "cpu" and world.size > 1:
        own["cpu"] += f" ({'trainer.accelerator=cpu' if accelerator == 'cpu' else why_no_gpu()})"
    found = exchange(store, world, "device", own, ["error", "cpu", "cuda"])
    if "error" not in found and len(found) == 1:
        if accelerator == "auto" and device.type == "cpu":
            _warn_of_unused_gpus()
        return
    # The store ends with the first node, which must not leave before the other ranks have read the cause.
    with suppress(dist.DistError):
        exchange(store, world, "device error", {})
    raise ConfigError(
        found.get("error")
        or f"{found['cuda']} would train on a GPU, and {found['cpu']} on the CPU. Give every rank a GPU, or "
        "set trainer.accelerator=cpu for all of them."
    )


def _warn_of_unused_gpus() -> None:
    silence = "If that is intended, set trainer.accelerator=cpu."
    if cause := slurm.why_no_gpu():
        warn(f"training on the CPU: {cause}. {silence}")
    elif machine_has_gpus() and not count_gpus():
        warn(f"training on the CPU, although this machine has GPUs: {why_no_gpu()}. {silence}")
