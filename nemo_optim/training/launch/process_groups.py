"""A rank's process groups, its precision and its random streams."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache

import numpy as np
import torch
import torch.distributed as dist

from nemo_optim.training.config.schema import PRECISIONS, Config
from nemo_optim.training.launch import slurm
from nemo_optim.training.launch.device import agree_on_device
from nemo_optim.training.launch.rendezvous import choose_interface
from nemo_optim.training.launch.world import World

DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}

_jobs = itertools.count()


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The weights' dtype. `auto` is bf16 where every rank's device has instructions for it, else fp32."""
    if precision != "auto":
        return DTYPES[PRECISIONS[precision]]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    everywhere = torch.tensor(int(native), device=device)
    dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return torch.bfloat16 if everywhere else torch.float32


@contextmanager
def process_group(config: Config, world: World, device: torch.device) -> Iterator[None]:
    """Join the other ranks, and take the groups down again for a sweep's next job."""
    timeout = timedelta(minutes=config.trainer.distributed_timeout_minutes)
    store = _open_store(world, timeout)
    agree_on_device(config.trainer.accelerator, world, device, store)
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
    """Served by the first node's first task, on a socket of ours: torch's would listen on every interface."""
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


@contextmanager
def model_parallel(config: Config, device: torch.device) -> Iterator[None]:
    """Set up megatron-core's groups and random streams, within an existing process group."""
    from megatron.core import parallel_state, tensor_parallel

    from nemo_optim.training.models.compat import megatron_on_cpu

    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(megatron_on_cpu())
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=config.model.tensor_model_parallel_size,
            pipeline_model_parallel_size=config.model.pipeline_model_parallel_size,
            distributed_timeout_minutes=config.trainer.distributed_timeout_minutes,
            create_gloo_process_groups=False,
        )
        stack.callback(parallel_state.destroy_model_parallel)
        place = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank()
        seed = _dropout_seed(config.model.seed, *place)
        tensor_parallel.model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
        yield


def _dropout_seed(seed: int, stage: int, replica: int) -> int:
    """Stages and replicas each draw their own masks.

    Tensor-parallel ranks share this seed, as they must agree on the masks of activations that all of them
    hold. megatron-core derives from it a second stream, different on each, for those that are split.
    """
    if stage == replica == 0:
        return seed
    return int(np.random.SeedSequence([seed, stage, replica]).generate_state(1)[0])
