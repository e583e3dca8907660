"""Every mix of dtypes that the update takes, and direct calls to the kernels."""

import os

import torch

from nemo_optim.kernels.blocks import quantize
from nemo_optim.kernels.checks import FLOATS, MASTER_DTYPES
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.formats import MOMENT_DTYPES, MOMENTS
from nemo_optim.kernels.interface import Batch, StepDecision, hyperparam_row

FP32, FP16, BF16, INT16, UINT8 = torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.uint8
ALL_VARIANTS = [
    (weight, master, grad, first, second)
    for weight, masters in MASTER_DTYPES.items()
    for master in masters
    for grad in FLOATS
    for first in MOMENT_DTYPES
    for second in MOMENT_DTYPES
]
_NARROW = [
    (BF16, INT16, BF16, BF16, BF16),
    (BF16, INT16, FP32, BF16, BF16),
    (BF16, FP32, BF16, BF16, BF16),
    (FP16, FP32, FP16, BF16, BF16),
    (FP32, FP32, FP32, BF16, BF16),
    (BF16, INT16, BF16, UINT8, UINT8),
    (BF16, INT16, FP32, UINT8, UINT8),
    (FP16, FP32, FP16, UINT8, UINT8),
    (FP32, FP32, FP32, UINT8, UINT8),
    (BF16, BF16, FP16, BF16, UINT8),
    (FP16, FP16, BF16, UINT8, BF16),
    (BF16, FP32, BF16, UINT8, UINT8),
    (FP32, FP32, BF16, FP32, UINT8),
    (FP32, FP32, FP32, UINT8, FP32),
    (BF16, INT16, BF16, BF16, FP32),
    (FP32, FP32, FP32, FP32, BF16),
]
VARIANTS = [variant for variant in ALL_VARIANTS if variant[3:] == (FP32, FP32)] + _NARROW
"""Every mix with fp32 moments, and every pair of moment dtypes and every form of master with narrow ones."""
if os.environ.get("NEMO_OPTIM_ALL_VARIANTS"):
    VARIANTS = ALL_VARIANTS


def name(variant):
    return "-".join(str(dtype).removeprefix("torch.") for dtype in variant)


def one_row(device, weight, grad=None, exp_avg=None, exp_avg_sq=None, master=None, offset=0):
    """A batch of copies on a device. What is left out is zero."""
    zeros = torch.zeros(weight.shape)
    tensors = [(zeros if t is None else t).to(device, copy=True) for t in (weight, grad, exp_avg, exp_avg_sq)]
    tensors.append(tensors[0] if master is None else master.to(device, copy=True))
    return Batch(*([tensor] for tensor in tensors), [torch.zeros((), device=device)], [0], [offset])


def in_dtypes(batch, *dtypes):
    """Convert a batch's fp32 moments."""
    for moment, dtype, (values, scales) in zip(MOMENTS, dtypes, batch.moments(), strict=True):
        if dtype == UINT8:
            values[:], scales[:] = zip(*(quantize(moment.code, value) for value in values), strict=True)
        else:
            values[:] = [value.to(dtype) for value in values]
    return batch


def everything(batch):
    return [*batch.columns(), batch.exp_avg_scales, batch.exp_avg_sq_scales]


def apply(backend, batch, lr=0.0, betas=(0.9, 0.999), weight_decay=0.0, factor=1.0, hyperparams=None):
    device = batch.weights[0].device
    if hyperparams is None:
        hyperparams = torch.tensor(
            [hyperparam_row(lr, betas, 1e-8, weight_decay, True, True)], dtype=torch.float64
        )
    decision = StepDecision(torch.tensor(factor, device=device), torch.tensor(False, device=device))
    Kernels(backend).update(batch, hyperparams, decision)
    return batch
