"""Launches the GPU kernels: `measure` and `update` once for each mix of dtypes, and `decide` once."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.gpu import formats, kernels
from nemo_optim.kernels.gpu.upload import Upload
from nemo_optim.kernels.interface import COEFFICIENTS, Batch, StepDecision, Update
from nemo_optim.kernels.table import MeasureTable, UpdateTable

KINDS = {
    torch.float32: formats.FP32.value,
    torch.float16: formats.FP16.value,
    torch.bfloat16: formats.BF16.value,
    torch.int16: formats.INT16.value,
    torch.uint8: formats.UINT8.value,
}
# A block of the update gives each of 128 threads eight elements, which is 16 bytes of bf16. Any more costs
# registers, and so leaves fewer programs in flight.
MEASURE = {"CHUNK": 1 << 16, "BLOCK": 4096}
DECIDE = {"BLOCK": 256}
UPDATE = {"CHUNK": 1 << 14, "BLOCK": 1024}
VENDOR_OPTIONS = {
    # Given no limit, some releases of ptxas spill a register or two to fit more programs at once.
    "cuda": {"num_warps": 4, "maxnreg": 128},
    "hip": {"num_warps": 2},
}
OPTIONS = VENDOR_OPTIONS["hip" if torch.version.hip else "cuda"] | {"enable_fp_fusion": False}
"""Without fused multiply-adds, the update has the same bits as on the CPU."""


class TritonBackend:
    on_host = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._measured = MeasureTable(device, MEASURE["CHUNK"])
        self._updated = UpdateTable(device, UPDATE["CHUNK"])
        self._measured_upload = Upload(self._measured)
        self._updated_upload = Upload(self._updated)

    def measure(self, grads: list[Tensor], counted: list[bool], inv_scale: Tensor) -> Tensor:
        table = self._measured
        with self._on_device():
            operands = table.refresh(grads, counted)
            rows, sums = self._measured_upload.current(table.chunks)
            for run in table.runs:
                args = (rows, len(table.rows), run.first, inv_scale, sums, KINDS[run.dtypes[0]])
                launch(kernels.measure, run.end - run.first, *args, **MEASURE)
            del operands  # safe: the stream runs these launches before any reuse of the memory
            return sums.sum(dtype=torch.float64)

    def prepare(self, batch: Batch) -> Update:
        with self._on_device():
            operands = self._updated.refresh(batch)
            rows, coefficients = self._updated_upload.current(len(batch.weights) * COEFFICIENTS)

        def update(hyperparams: Tensor, decision: StepDecision) -> None:
            count, (grad_scale, found_inf) = len(self._updated.rows), decision
            with self._on_device():
                programs = -(-count // DECIDE["BLOCK"])
                launch(kernels.decide, programs, rows, count, hyperparams, found_inf, coefficients, **DECIDE)
                for run in self._updated.runs:
                    args = (rows, count, run.first, coefficients, grad_scale, found_inf)
                    launch(kernels.update, run.end - run.first, *args, *map(KINDS.get, run.dtypes), **UPDATE)
                operands.write_back()

        return update

    def _on_device(self) -> Any:
        """Make our device current, since Triton launches on the current device wherever the tensors are."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def launch(kernel: Any, programs: int, *args: Any, **constants: int) -> None:
    kernel[(programs,)](*args, **constants, **OPTIONS)
