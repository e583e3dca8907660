"""Checks that the kernels can take a tensor. Every check runs before anything is written."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_optim.kernels.blocks import count_blocks
from nemo_optim.kernels.formats import MOMENT_DTYPES, MOMENTS
from nemo_optim.kernels.interface import Batch
from nemo_optim.torch_internals import is_lazy_zero_or_negation

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
MASTER_DTYPES = {
    torch.float32: (torch.float32,),
    torch.float16: (torch.float16, torch.float32),
    torch.bfloat16: (torch.bfloat16, torch.float32, torch.int16),
}


class TensorError(ValueError):
    """A tensor that cannot be stepped. The optimizer adds the name of its parameter."""

    def __init__(self, tensor: Tensor, problem: str) -> None:
        super().__init__(problem)
        self.tensor = tensor


def check_tensor(tensor: Tensor, role: str, dtypes: Sequence[torch.dtype] = FLOATS) -> None:
    if tensor.layout != torch.strided:
        raise TensorError(
            tensor,
            f"its {role} is sparse. Make it dense (sparse=False on an embedding), "
            "or give this parameter to torch.optim.SparseAdam",
        )
    if tensor.dtype not in dtypes:
        allowed = ", ".join(map(str, dtypes))
        raise TensorError(tensor, f"its {role} is {tensor.dtype}. Convert it to one of {allowed}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TensorError(
            tensor,
            f"its {role} is a {type(tensor).__name__}, which wraps its data. "
            "Use plain tensors, or one of torch's optimizers",
        )


def check_weight(weight: Tensor) -> None:
    check_tensor(weight, "weight")
    if any(size > 1 and stride == 0 for size, stride in zip(weight.shape, weight.stride(), strict=True)):
        raise TensorError(weight, "its elements share memory, as after expand(). Clone it")


def check_gradient(weight: Tensor, grad: Tensor) -> None:
    try:
        check_tensor(grad, "gradient")
        _check_matches(weight, grad, "gradient")
    except TensorError as error:
        error.tensor = weight
        raise


def check_batch(batch: Batch) -> None:
    for weight, grad, exp_avg, exp_avg_sq, master, step in zip(*batch.columns(), batch.steps, strict=True):
        check_weight(weight)
        check_gradient(weight, grad)
        for role, tensor, dtypes in (
            ("exp_avg", exp_avg, MOMENT_DTYPES),
            ("exp_avg_sq", exp_avg_sq, MOMENT_DTYPES),
            ("master", master, MASTER_DTYPES[weight.dtype]),
        ):
            check_tensor(tensor, role, dtypes)
            _check_matches(weight, tensor, role)
        check_step(step, weight.device)
    for moment, (values, scales) in zip(MOMENTS, batch.moments(), strict=True):
        for row, value in enumerate(values):
            check_tensor(value, moment.name, (torch.uint8,) if scales else (torch.float32, torch.bfloat16))
            if scales:
                _check_scales(value, scales[row], moment.scales)


def _check_scales(codes: Tensor, scales: Tensor, role: str) -> None:
    check_tensor(scales, role, (torch.float32,))
    blocks = count_blocks(codes.numel())
    if scales.shape != (blocks,) or not scales.is_contiguous() or scales.device != codes.device:
        raise TensorError(scales, f"its {role} must be {blocks} contiguous elements on {codes.device}")


def check_step(step: Tensor, device: torch.device) -> None:
    if step.dtype != torch.float32 or step.numel() != 1 or step.device != device:
        raise TensorError(step, f"its step count must be one torch.float32 element on {device}")


def check_storage(tensor: Tensor, device: torch.device) -> None:
    """Make sure that every element of a tensor lies in memory that the device can address."""
    if tensor.device != device:
        raise TensorError(tensor, f"one of its tensors is on {tensor.device}. Move it to {device}")
    if is_lazy_zero_or_negation(tensor):
        raise TensorError(
            tensor, "one of its tensors is a lazy zero or negation. Copy it into a plain tensor"
        )
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if span and (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise TensorError(tensor, "the storage of one of its tensors was freed. Restore it before the step")


def _check_matches(weight: Tensor, tensor: Tensor, role: str) -> None:
    if tensor.shape != weight.shape:
        raise TensorError(
            tensor, f"its {role} has shape {tuple(tensor.shape)} but its weight has {tuple(weight.shape)}"
        )
    if tensor.device != weight.device:
        raise TensorError(
            tensor, f"its {role} is on {tensor.device} but its weight is on {weight.device}. Move one of them"
        )
