"""Adapts megatron-core to a CPU. It assumes CUDA in a few places, so its own view of `torch` is patched.

Only this file uses private names of megatron-core and torch. They have no public name for the default RNG
tracker, no switch for the embedding's initial all-reduce, and no public test for a CPU's 16-bit instructions.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import layers, random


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


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


SLOW_ON_CPU = {
    dtype
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16"))
    if not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
}
"""The dtypes whose matrix products torch computes in plain loops on this CPU, many times slower than fp32."""


def matmul_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Choose the dtype for a tensor's matrix products. They sum in fp32 either way."""
    return torch.float32 if tensor.is_cpu and tensor.dtype in SLOW_ON_CPU else tensor.dtype


class _WideLinear(torch.autograd.Function):
    """A linear layer that keeps 16-bit tensors, and multiplies them in fp32."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight)
        return (hidden.float() @ weight.float().t()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (hidden, weight), wide = ctx.saved_tensors, grad.float()
        weight_grad = wide.flatten(0, -2).t() @ hidden.float().flatten(0, -2)
        return (wide @ weight.float()).to(grad.dtype), weight_grad.to(grad.dtype)


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """Stand in for the function behind megatron-core's linear layers."""
    if options["sequence_parallel"]:
        input = tensor_parallel.gather_from_sequence_parallel_region(input)
    elif options["allreduce_dgrad"]:
        input = tensor_parallel.copy_to_tensor_model_parallel_region(input)
    output = _WideLinear.apply(input, weight)
    return output if bias is None else output + bias


def fast_linear_layers(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Make megatron-core's linear layers multiply in fp32 for a while, if this CPU is slow in `dtype`."""
    if device.type != "cpu" or dtype not in SLOW_ON_CPU:
        return nullcontext()
    return patch.object(layers, "linear_with_grad_accumulation_and_async_allreduce", _linear)
