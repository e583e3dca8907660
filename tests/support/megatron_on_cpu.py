"""Runs megatron-core's DDP, optimizers and checkpoints, and Megatron-LM's loop, on a CPU.

They ask for CUDA throughout. This hands them the CPU instead, so our step runs on the CPU's kernels. It is
many times faster than the simulated device, and unlike that it does not check what is on which device.
"""

import functools
import queue
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch

CPU = torch.device("cpu")
_WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor", "rand", "randn", "randint")


class _Stream:
    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def record_event(self):
        return self


def _redirect(value):
    return CPU if str(value).startswith("cuda") else value


def _on_cpu(function):
    @functools.wraps(function)
    def redirected(*args, **options):
        if "device" in options:
            options["device"] = _redirect(options["device"])
        return function(*(_redirect(a) if isinstance(a, str | torch.device) else a for a in args), **options)

    return redirected


def _cuda_type(tensor, *args, real=torch.Tensor.type, **options):
    found = real(tensor, *args, **options)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def _all_to_all(*args, real=torch.distributed.all_to_all_single, **options):
    """The experts' dispatcher converts its split sizes to numbers only if they are on a GPU."""
    return real(*args, **{k: v.tolist() if torch.is_tensor(v) else v for k, v in options.items()})


@contextmanager
def megatron_on_cpu():
    """Import what you need of Megatron first."""
    import torch._dynamo  # It lists torch's functions as it is imported, and must find the real ones.
    from megatron.core.tensor_parallel import random

    cuda = {
        "current_device": lambda: CPU,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "stream": nullcontext,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "get_device_properties": lambda device: SimpleNamespace(major=9, minor=0, total_memory=1 << 34),
    }
    methods = {
        "cuda": lambda tensor, *_, **__: tensor,
        "pin_memory": lambda tensor: tensor,
        "record_stream": lambda tensor, stream: None,
        "type": _cuda_type,
        "to": _on_cpu(torch.Tensor.to),
    }
    generator = {
        "_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        "_set_cuda_rng_state": lambda state, *_, **__: torch.set_rng_state(state),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.multiple(torch.Tensor, **methods))
        stack.enter_context(patch.multiple(torch, **{n: _on_cpu(getattr(torch, n)) for n in _FACTORIES}))
        stack.enter_context(patch.object(torch.distributed, "all_to_all_single", _all_to_all))
        stack.enter_context(patch.multiple(random, **generator))
        if find_spec(_WRITER):
            # In older releases a rank's first save would start a manager process, which outlives it.
            stack.enter_context(patch(f"{_WRITER}._results_queue", queue.Queue(), create=True))
        if initialize := sys.modules.get("megatron.training.initialize"):
            one_gpu = {"is_available": lambda: True, "device_count": lambda: 1}
            seen = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**vars(torch.cuda) | one_gpu)})
            stack.enter_context(patch.multiple(initialize, torch=seen, _compile_dependencies=lambda: None))
        yield


def repair_stock(optimizer):
    """Let Megatron's distributed optimizer load a checkpoint when its Adam is torch's.

    It cannot describe state that torch has not allocated yet, and it mishandles torch's step counts: all
    parameters get one shared tensor, which some formats then overwrite or fail to find.
    """
    for part in optimizer.chained_optimizers:
        if part.config.use_distributed_optimizer and isinstance(part.optimizer, torch.optim.Adam):
            for param in part.get_parameters():
                moments = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
                part.optimizer.state[param] = moments | {"step": torch.zeros(())}
            part.optimizer.register_load_state_dict_post_hook(_separate_steps)
            part._set_main_param_and_optimizer_states = functools.partial(_set_but_for_step, part)
    return optimizer


def _separate_steps(adam):
    for state in adam.state.values():
        state["step"] = state["step"].clone()


@torch.no_grad()
def _set_but_for_step(part, param, tensors):
    step = part._get_main_param_and_optimizer_states(param)["step"]
    type(part)._set_main_param_and_optimizer_states(part, param, tensors | {"step": step})
