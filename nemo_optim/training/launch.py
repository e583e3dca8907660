"""Where a run takes place: the device, the precision and megatron-core's process groups."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from nemo_optim.training.config import PRECISIONS
from nemo_optim.training.errors import ConfigError

DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


def pick_device() -> torch.device:
    """The first visible GPU if there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ConfigError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} asks for several ranks, and the trainer runs in one "
            "process. Start it without a launcher, or unset WORLD_SIZE."
        )
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The weights' dtype. `auto` is bf16 where the device has instructions for it, and fp32 elsewhere."""
    if precision != "auto":
        return DTYPES[PRECISIONS[precision]]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def model_parallel(device: torch.device, seed: int) -> Iterator[None]:
    """Set up megatron-core's groups and random streams, and take them down again for a sweep's next job."""
    from megatron.core import parallel_state, tensor_parallel

    from nemo_optim.training.cpu import megatron_on_cpu

    # Even a lone rank opens listening sockets. Nobody needs to reach them.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            stack.enter_context(megatron_on_cpu())
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        stack.callback(parallel_state.destroy_model_parallel)
        tensor_parallel.model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
        yield
