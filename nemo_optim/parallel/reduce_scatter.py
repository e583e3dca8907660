"""Refuses gradients that Megatron's DDP has only reduce-scattered, so that most of each is not reduced."""

from collections.abc import Iterable

from torch import Tensor

from nemo_optim.parallel.model import default_data_group, expert_data_group, group_size, is_expert


def check_fully_reduced(params: Iterable[Tensor]) -> None:
    """Raise if Megatron's DDP manages one of these parameters for its distributed optimizer."""
    for param in filter(_is_in_param_buffer, params):
        if group_size(expert_data_group() if is_expert(param) else default_data_group()) > 1:
            raise ValueError(
                "Megatron's DDP has use_distributed_optimizer=True, so each rank holds only a slice of the "
                "reduced gradients, and this optimizer would train wrongly. Build it with "
                "nemo_optim.integrations.megatron.get_megatron_optimizer, or turn that setting off"
            )


def _is_in_param_buffer(param: Tensor) -> bool:
    """Whether a weight lies in a buffer laid out like its `main_grad`'s. No attribute marks that mode."""
    grad = getattr(param, "main_grad", None)
    if grad is None or not hasattr(param, "grad_added_to_main_grad"):  # which Megatron's DDP sets
        return False
    sizes = {tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in (param, grad)}
    return len(sizes) == 1 and min(sizes) > param.numel() and param.storage_offset() == grad.storage_offset()
