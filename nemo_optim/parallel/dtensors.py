"""Finds this rank's shard of a DTensor parameter's gradient, and of its saved state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from nemo_optim.kernels.checks import TensorError, check_weight
from nemo_optim.optimizer_utils import GRAD_ATTRIBUTES
from nemo_optim.torch_internals import dtensor_specs, local_tensor, wait_for_collective


def is_dtensor(tensor: Tensor) -> bool:
    return local_tensor(tensor) is not tensor


def allowing_plain_tensors(params: list[Tensor]) -> AbstractContextManager[None]:
    """Let torch's foreach and fused operations take a list that mixes DTensors and plain tensors."""
    if len(set(map(is_dtensor, params))) < 2:
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def check_param(param: Any) -> None:
    """Refuse a parameter, plain or a DTensor, whose local tensor cannot be stepped."""
    check_weight(local_tensor(param))
    if not is_dtensor(param):
        return
    if any(placement.is_partial() for placement in param.placements):
        raise TensorError(param, "its weight is Partial. Redistribute it to Replicate() or Shard()")
    if param.device_mesh.get_coordinate() is None:
        raise TensorError(param, "this rank is not in its mesh. Give each rank only its own parameters")


def local_gradients(params: list[Tensor], grads: list[Any]) -> list[Any]:
    """Return the part of each gradient that matches its parameter's shard.

    A gradient with other placements, such as `Partial`, is first redistributed, which is collective.
    """
    result = []
    for param, grad, wanted, spec in zip(params, grads, *map(dtensor_specs, (params, grads)), strict=True):
        if grad is not None and wanted is not None:
            if spec is not wanted:
                if spec is None or spec.mesh != wanted.mesh:
                    raise TensorError(param, "its gradient is not a DTensor on the same mesh as its weight")
                if spec.placements != wanted.placements:
                    grad = _redistribute(param, grad)
            if type(grad := local_tensor(grad)) is not Tensor:
                grad = wait_for_collective(grad)
        result.append(grad)
    return result


def _redistribute(param: Any, grad: Any) -> Tensor:
    """Replace the gradient too, so that it is reduced only once and edits of the shard reach it."""
    attribute = next(name for name in GRAD_ATTRIBUTES if getattr(param, name, None) is grad)
    setattr(param, attribute, grad.detach().redistribute(placements=param.placements))
    return getattr(param, attribute)


def saved_shard(param: Any, role: str, saved: Any) -> Tensor:
    """Return this rank's part of a saved tensor that has a parameter's shape, without communicating."""
    if is_dtensor(saved):
        if _describe(saved) != _describe(param):
            raise TensorError(
                param,
                f"its saved {role} is {_describe(saved)}, but its weight is {_describe(param)}. To change "
                "the layout, save with torch.distributed.checkpoint, or as a full state dict. "
                "Nothing was loaded",
            )
        return wait_for_collective(local_tensor(saved))
    if not is_dtensor(param):
        return saved
    from torch.distributed.tensor import distribute_tensor

    split = distribute_tensor(saved.detach(), param.device_mesh, param.placements, src_data_rank=None)
    return local_tensor(split)


def _describe(tensor: Any) -> str:
    if not is_dtensor(tensor):
        return "a plain tensor"
    ranks, shape = tensor.device_mesh.mesh.tolist(), tuple(local_tensor(tensor).shape)
    return f"placed as {list(tensor.placements)} on ranks {ranks}, with a shard of shape {shape} here"
