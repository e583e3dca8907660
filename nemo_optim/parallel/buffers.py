"""Keeps a model's buffers equal across ranks, for models that DDP does not wrap."""

from torch.distributed import ProcessGroup
from torch.nn import Module

from nemo_optim.parallel.model import group_size
from nemo_optim.torch_internals import broadcast_coalesced, names_ignored_by_ddp

_BUCKET_BYTES = 250 * 2**20


def broadcast_buffers(model: Module, group: ProcessGroup | None) -> None:
    """Broadcast the first rank's buffers, except for those in DDP's list of names to ignore."""
    ignored = names_ignored_by_ddp(model)
    # Through `.data`, as a graph that still awaits its backward pass would refuse a changed buffer.
    buffers = [buffer.data for name, buffer in model.named_buffers() if name not in ignored]
    if buffers and group is not None and group_size(group) > 1:
        broadcast_coalesced(group, buffers, _BUCKET_BYTES)
