"""Every mix of dtypes that the update takes, and direct calls to the kernels."""

import torch

from nemo_optim.kernels.checks import FLOATS, MASTER_DTYPES, MOMENT_DTYPES
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import Batch, StepDecision, hyperparam_row

VARIANTS = [
    (weight, master, grad, moment)
    for weight, masters in MASTER_DTYPES.items()
    for master in masters
    for grad in FLOATS
    for moment in MOMENT_DTYPES
]


def name(variant):
    return "-".join(str(dtype).removeprefix("torch.") for dtype in variant)


def one_row(device, weight, grad=None, exp_avg=None, exp_avg_sq=None, master=None, offset=0):
    """A batch of copies on a device. What is left out is zero."""
    zeros = torch.zeros(weight.shape)
    tensors = [(zeros if t is None else t).to(device, copy=True) for t in (weight, grad, exp_avg, exp_avg_sq)]
    tensors.append(tensors[0] if master is None else master.to(device, copy=True))
    return Batch(*([tensor] for tensor in tensors), [torch.zeros((), device=device)], [0], [offset])


def apply(backend, batch, lr=0.0, betas=(0.9, 0.999), weight_decay=0.0, factor=1.0, hyperparams=None):
    device = batch.weights[0].device
    if hyperparams is None:
        hyperparams = torch.tensor(
            [hyperparam_row(lr, betas, 1e-8, weight_decay, True, True)], dtype=torch.float64
        )
    decision = StepDecision(torch.tensor(factor, device=device), torch.tensor(False, device=device))
    Kernels(backend).update(batch, hyperparams, decision)
    return batch
