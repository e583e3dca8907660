"""The same values, laid out in memory in different ways."""

import torch


def contiguous(tensor):
    return tensor.clone()


def transposed(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


def unaligned(tensor):
    return tensor.new_full((tensor.numel() + 2,), 7)[1:-1].view(tensor.shape).copy_(tensor)


def gapped(tensor):
    return torch.stack([tensor, torch.full_like(tensor, 7)], dim=-1)[..., 0]


LAYOUTS = [contiguous, transposed, unaligned, gapped]
