"""megatron-core assumes CUDA in a few places. For the length of a CPU run, this points them at the CPU.

Only megatron-core's own view of `torch` changes. Every other caller sees torch as it is.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from megatron.core.tensor_parallel import random


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _CpuRngTracker(random.CudaRNGStatesTracker):
    """megatron-core's named random streams, on the CPU's generator."""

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

        def replace(module: ModuleType, name: str, value: object) -> None:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.core") and vars(module).get("torch") is torch:
                replace(module, "torch", overlay)
        replace(random, "CudaRNGStatesTracker", _CpuRngTracker)
        yield
