"""Adapts megatron-core to a CPU. It assumes CUDA in a few places, so its own view of `torch` is patched.

Only this file uses private names of megatron-core and torch. They have no public name for the default RNG
tracker, no switch for the embedding's initial all-reduce, and no public test for a CPU's 16-bit instructions.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.tensor_parallel import random


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _CpuRngTracker(random.CudaRNGStatesTracker):
    """megatron-core's RNG tracker, using the CPU's generator."""

    def add(self, name: str, seed: int) -> None:
        self.set_states({**self.get_states(), name: torch.Generator().manual_seed(seed).get_state()})

    @contextmanager
    def fork(self, name: str = random._MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        outer = torch.get_rng_state()
        torch.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = torch.get_rng_state()
            torch.set_rng_state(outer)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    """Redirect the megatron-core modules that are loaded by now, and restore them on leaving."""
    cuda = _Overlay(
        torch.cuda,
        is_available=lambda: False,
        current_device=lambda: torch.device("cpu"),
        synchronize=torch.cpu.synchronize,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.manual_seed,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor")}
    overlay = _Overlay(torch, cuda=cuda, **factories)
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.core") and vars(module).get("torch") is torch:
                stack.enter_context(patch.object(module, "torch", overlay))
        stack.enter_context(patch.object(random, "CudaRNGStatesTracker", _CpuRngTracker))
        yield


class WithoutEmbeddingSync:
    """Skips megatron-core's initial all-reduce of the tied embedding, which needs a GPU. We fill both."""

    def _is_in_embd_group(self) -> bool:
        return False


SLOW_ON_CPU = {
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
}
"""The dtypes whose matrix products torch computes in plain loops on this CPU, many times slower than fp32."""


def matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Choose the dtype in which to multiply matrices. The products are summed in fp32 either way."""
    return torch.float32 if device.type == "cpu" and dtype in SLOW_ON_CPU else dtype
