"""Creates the default process group."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from nemo_optim.training.launch import slurm
from nemo_optim.training.launch.device import agree_on_device
from nemo_optim.training.launch.rendezvous import choose_interface
from nemo_optim.training.launch.world import World

_jobs = itertools.count()


@contextmanager
def process_group(world: World, device: torch.device, accelerator: str, minutes: float) -> Iterator[None]:
    """Join the default process group, and destroy it afterwards so that a sweep's next job can start."""
    timeout = timedelta(minutes=minutes)
    store = _open_store(world, timeout)
    agree_on_device(accelerator, world, device, store)
    choose_interface(world, store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout)
    try:
        yield
        barrier(device)
    except BaseException:
        # One of several ranks keeps its connections until it has given the cause. Were they closed here,
        # another rank could report the lost connection first.
        if world.size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def barrier(device: torch.device) -> None:
    dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)


def _open_store(world: World, timeout: timedelta) -> dist.Store:
    if world.size == 1:
        return dist.HashStore()
    if world.store_file is not None:
        store = dist.FileStore(str(world.store_file), world.size)
        store.set_timeout(timeout)
        return store
    # torchrun's store outlives a job, so each restart and each job of a sweep needs keys of its own.
    prefix = f"nemo-optim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}"
    shared = _step_store(world.step, timeout) if world.step else _launcher_store(timeout)
    return dist.PrefixStore(prefix, shared)


@cache
def _step_store(step: slurm.Step, timeout: timedelta) -> dist.Store:
    """Open the store of an `srun` step. It is served on our own socket: torch's listens on all interfaces."""
    address, size = slurm.first_node_address(step), sum(step.tasks)
    if not step.hosts_store:
        port = slurm.find_store(step, address, timeout.total_seconds())
        return dist.TCPStore(address, port, size, timeout=timeout)
    listener = slurm.listen(address, [0])
    port = listener.getsockname()[1]
    with slurm.announcing(step, address, port):  # The constructor returns once every task has connected.
        return dist.TCPStore(address, port, size, True, timeout, master_listen_fd=listener.detach())


@cache
def _launcher_store(timeout: timedelta) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
    return store
