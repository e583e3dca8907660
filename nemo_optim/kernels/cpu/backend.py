"""Launches the CPU kernels on `torch.get_num_threads()` threads."""

import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

from nemo_optim.kernels.checks import TensorError
from nemo_optim.kernels.cpu import kernels
from nemo_optim.kernels.cpu.intrinsics import TAGS
from nemo_optim.kernels.cpu.threads import run_on_threads
from nemo_optim.kernels.interface import COEFFICIENTS, Batch, StepDecision, Update
from nemo_optim.kernels.table import MeasureTable, Operands, UpdateTable

CHUNK = 1 << 16
"""Elements per chunk. It is fixed, so that the norm does not depend on the number of threads."""
_ELEMENTS_PER_THREAD = 1 << 17
"""The least work that is worth waking another thread for."""


class NumbaBackend:
    on_host = True

    def __init__(self, device: torch.device) -> None:
        self._measured = MeasureTable(device, CHUNK)
        self._updated = UpdateTable(device, CHUNK)

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        table = self._measured
        operands = table.refresh(grads, counted)
        _check_fp16(table, grads)
        sums = np.empty(table.chunks)
        _launch(kernels.measure, table, operands, inv_scale.item(), sums)
        # NumPy's sum, as torch's depends on its thread count.
        return torch.from_numpy(np.asarray(np.add.reduce(sums)))

    def prepare(self, batch: Batch) -> Update:
        operands = self._updated.refresh(batch)
        _check_fp16(self._updated, batch.weights)
        return partial(self._update, operands)

    def _update(self, operands: Operands, hyperparams: Tensor, decision: StepDecision) -> None:
        if decision.found_inf:
            return
        table = self._updated
        coefficients = np.empty((len(table.rows), COEFFICIENTS), dtype=np.float32)
        kernels.decide(table.rows, hyperparams.numpy(), coefficients)
        _launch(kernels.update, table, operands, coefficients, decision.grad_scale.item())
        operands.write_back()


def _launch(
    kernel: Callable[..., None], table: MeasureTable | UpdateTable, operands: Operands, *args: Any
) -> None:
    threads = min(torch.get_num_threads(), 1 + table.elements // _ELEMENTS_PER_THREAD)
    for run in table.runs:
        counter = np.array([run.first], dtype=np.int64)
        arguments = table.rows, counter, run.end, CHUNK, *args, *map(TAGS.get, run.dtypes)
        if threads == 1:
            kernel(*arguments)
        else:
            run_on_threads(partial(_work, operands, kernel, *arguments), min(threads, run.end - run.first))


def _work(keep_alive: Operands, kernel: Callable[..., None], *arguments: Any) -> None:
    kernel(*arguments)


def _check_fp16(table: MeasureTable | UpdateTable, tensors: list[Tensor]) -> None:
    if not _converts_fp16() and any(run.dtypes[0] == torch.float16 for run in table.runs):
        raise TensorError(
            next(tensor for tensor in tensors if tensor.dtype == torch.float16),
            'it is fp16, and Numba is compiling for a CPU without F16C instructions. Use backend="torch"',
        )


@cache
def _converts_fp16() -> bool:
    """Whether the CPU converts fp16 in hardware. If not, LLVM calls missing functions and crashes."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return True
    return "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
