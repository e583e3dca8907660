"""Reports the versions, device and backend, and checks the backend against the reference."""

import math
import platform
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata

import torch
from torch import Tensor

from nemo_optim.kernels.bits import read_master
from nemo_optim.kernels.dispatch import resolve_backend
from nemo_optim.kernels.gpu.detection import why_no_gpu
from nemo_optim.optimizers.fused_adam import MegatronFusedAdam
from nemo_optim.optimizers.masters import stored_master
from nemo_optim.scaling.grad_scaler import GradScaler

_PACKAGES = ("nemo-optim", "torch", "numba", "triton", "nemo-toolkit", "megatron-core")
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SIZES = (70_001, 3)
"""The first spans several chunks on every backend, and ends in a partial one."""


def diagnose(device_name: str | None, backend: str) -> bool:
    """Print the report. Returns whether all is well."""
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    try:
        device = torch.empty(0, device=device_name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for a missing device
        _show("device", f"FAILED: {device_name} cannot be used: {str(error).splitlines()[0]}")
        return False
    _show("device", _describe(device))
    try:
        backend = resolve_backend(backend, device)
    except ValueError as error:
        _show("backend", f"FAILED: {error}")
        return False
    _show("backend", backend)
    if backend == "triton" and device.type == "cuda":
        _show("Triton cache", import_module("triton").knobs.cache.dir)
    checks = {f"{name} step": partial(_compare, device, backend, dtype) for name, dtype in _DTYPES.items()}
    if device.type == "cuda":
        checks["CUDA graph"] = partial(_compare, device, backend, torch.bfloat16, in_graph=True)
    passed = [_attempt(label, check) for label, check in checks.items()]
    if all(passed):
        print("All checks passed.")
    else:
        advice = "" if backend == "torch" else ' Try backend="torch", which is slower and needs no compiler.'
        print(f"The {backend} backend does not work here.{advice}")
    return all(passed)


def _show(label: str, text: str) -> None:
    print(f"{label:<14} {text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        return f"{device}, {card.name}, {card.total_memory / 2**30:.0f} GiB, {runtime}"
    if device.type != "cpu":
        return str(device)
    text = f"cpu, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return text if torch.cuda.is_available() else f"{text} (no GPU: {why_no_gpu()})"


def _attempt(label: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:  # a broken compiler or driver can raise anything
        _show(label, "FAILED: " + "".join(traceback.format_exception_only(error)).strip())
        return False
    _show(label, "matches the reference")
    return True


def _compare(device: torch.device, backend: str, dtype: torch.dtype, in_graph: bool = False) -> None:
    actual = _run(device, backend, dtype, in_graph)
    expected = _run(torch.device("cpu"), "torch", dtype, in_graph=False)
    for name, value in expected.items():
        # The norms are summed in different orders, so the clip factors may differ in the last place.
        error = float((actual[name] - value).abs().max() / value.abs().max())
        if not error <= 2e-6:
            raise ArithmeticError(f"the {name} differs from the reference's by {error:.1e} of its size")


def _run(device: torch.device, backend: str, dtype: torch.dtype, in_graph: bool) -> dict[str, Tensor]:
    """Take four scaled and clipped steps with a falling learning rate. The third overflows."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(size, generator=generator).to(device, dtype).requires_grad_() for size in _SIZES]
    grads = [torch.empty_like(param) for param in params]
    optimizer = MegatronFusedAdam(params, weight_decay=0.1, capturable=True, max_norm=1.0, backend=backend)
    scaler = GradScaler(device, init_scale=8.0)

    def eager() -> None:
        scaler.step(optimizer)
        scaler.update()

    step = eager
    for number in range(4):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.copy_(torch.randn(param.shape, generator=generator))
        if number == 2:
            grads[0][-1] = math.inf
        optimizer.param_groups[0]["lr"] = 0.1 / (number + 1)
        if in_graph and number == 1:
            step = _capture(eager, device)
        step()
    param, state = params[0].detach(), optimizer.state[params[0]]
    master = stored_master(state)
    found = {
        "norm": optimizer.last_step.grad_norm,
        "loss scale": torch.tensor(scaler.get_scale()),
        "step count": state["step"],
        "first moment": state["exp_avg"],
        "second moment": state["exp_avg_sq"],
        "weight": param if master is None else read_master(param, master),
    }
    return {name: value.cpu() for name, value in found.items()}


def _capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            step()
    return graph.replay
