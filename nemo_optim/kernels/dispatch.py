"""Chooses a backend for each device, and runs both passes over tensors on any mix of devices."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from nemo_optim.kernels.gpu.setup import prepare_triton
from nemo_optim.kernels.interface import Backend, Batch, StepDecision, widest_float
from nemo_optim.kernels.metadata import metadata_of

_BACKENDS = {
    "torch": ("reference", "TorchBackend"),
    "numba": ("cpu.backend", "NumbaBackend"),
    "triton": ("gpu.backend", "TritonBackend"),
}


def resolve_backend(name: str, device: torch.device) -> str:
    """Return the backend to use on a device, resolving "auto". Raises if it cannot run there."""
    if name == "auto":
        name = _best_backend(device.type)
    if name not in _BACKENDS:
        raise ValueError(f"backend must be one of {['auto', *_BACKENDS]}, not {name!r}")
    if find_spec(name) is None:
        raise ValueError(f'backend="{name}" needs the package {name}. Install it, or use backend="auto"')
    if name != "torch" and device.type != "meta":
        target = "cpu" if name == "numba" or _interprets_triton() else "cuda"
        if device.type != target:
            fix = "Unset TRITON_INTERPRET" if (name, target) == ("triton", "cpu") else 'Use backend="auto"'
            raise ValueError(f"The {name} backend runs on {target}, but a parameter is on {device}. {fix}")
        if target == "cuda":
            prepare_triton()
    return name


def _interprets_triton() -> bool:
    return bool(import_module("triton").knobs.runtime.interpret)


@cache
def _best_backend(device_type: str) -> str:
    best = {"cpu": "numba", "cuda": "triton"}.get(device_type, "torch")
    if find_spec(best) is None:
        warnings.warn(
            f"{best} is not installed, so steps on {device_type} use the plain torch backend, which is "
            f'several times slower. Install {best}, or pass backend="torch".',
            stacklevel=2,
        )
        return "torch"
    return best


class Kernels:
    """Runs both passes for one optimizer. Its cached address tables are not copied or pickled."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._backends: dict[torch.device, Backend] = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Kernels, (self.backend,)

    def runs_on_host(self, device: torch.device) -> bool:
        """Whether the host does the work on a device itself, so that reading a result waits for nothing."""
        return device.type == "cpu" and self._on(device).on_host

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        """Return the sum of squares of the unscaled gradients, on the device of `inv_scale`."""
        target = inv_scale.device
        dtype, total = widest_float(target), None
        for device, rows in _by_device(grads).items():
            share = (
                (grads, counted) if rows is None else ([grads[r] for r in rows], [counted[r] for r in rows])
            )
            part = _moved(self._on(device).measure(*share, _moved(inv_scale, device)), target, dtype)
            total = part if total is None else total + part
        return torch.zeros((), dtype=dtype, device=target) if total is None else total

    def update(self, batch: Batch, hyperparams: Tensor, decision: StepDecision) -> None:
        """Step a batch, unless `decision.found_inf`. If any tensor is refused, none is changed."""
        updates = {
            device: self._on(device).prepare(batch if rows is None else batch.select(rows))
            for device, rows in _by_device(batch.weights).items()
        }
        for device, update in updates.items():
            update(_moved(hyperparams, device, widest_float(device)), decision.to(device))
        # Writes through raw addresses are invisible to autograd's check for stale saved tensors.
        torch.autograd.graph.increment_version(batch.weights)

    def _on(self, device: torch.device) -> Backend:
        if device not in self._backends:
            module, name = _BACKENDS[resolve_backend(self.backend, device)]
            self._backends[device] = getattr(import_module(f"{__package__}.{module}"), name)(device)
        return self._backends[device]


def _moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Cast and then move a tensor. Even a `to` that has nothing to do takes microseconds."""
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    return tensor if tensor.device == device else tensor.to(device)


def _by_device(tensors: Sequence[Tensor]) -> dict[torch.device, list[int] | None]:
    """Group the tensors' indices by device. None means all of them."""
    if len(set(metadata_of(tensors).layout.devices)) == 1:
        return {tensors[0].device: None}
    rows = defaultdict(list)
    for row, tensor in enumerate(tensors):
        rows[tensor.device].append(row)
    return dict(rows)
