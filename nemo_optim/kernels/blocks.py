"""Quantizes moments to 8 bits, in plain torch. The compiled backends match it bit for bit.

Each block of 32 consecutive elements has one fp32 scale, which is its largest magnitude. That element is
stored exactly, so encoding what was decoded gives the same codes and scales again.

A code is rounded by adding 16 bits of noise to its fraction. The update passes random bits, because rounding
to nearest would drop the small changes that a beta of 0.999 makes, and the moments would never decay.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_optim.kernels import bits

BLOCK = 32
ONE = 1 << 16
"""One code, in the fixed-point numbers that are rounded."""
NEAREST = ONE // 2
"""The noise that rounds to nearest."""
SIGNED_RANGE, ROOT_LEVELS = 254, 256
ROOT_TOP = float(ROOT_LEVELS * ONE + 4)
"""A little over the top code, so that a block's largest root reaches it despite two roundings."""
MIN_SCALE, MIN_ROOT_SCALE = 2.0**-126, 2.0**-63
"""Below these, a block's moments are all subnormal. Its scale is then stored as zero."""


def count_blocks(size: int) -> int:
    return -(-size // BLOCK)


def spread(scales: Tensor, size: int, block: int = BLOCK) -> Tensor:
    """Repeat each scale for every element of its block."""
    return scales.reshape(-1, 1).expand(-1, block).reshape(-1)[:size]


def block_max(flat: Tensor) -> Tensor:
    return pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK).amax(1)


class Signed:
    """The first moment's code: 127 times 2x / (1 + |x|), in two's complement. It is finest near zero."""

    min_scale = MIN_SCALE

    @staticmethod
    def magnitude(moment: Tensor) -> Tensor:
        return moment.abs()

    @staticmethod
    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        signed = ((codes.int() ^ 128) - 128).float()
        return signed / (SIGNED_RANGE - signed.abs()) * scales

    @staticmethod
    def encode(moment: Tensor, scales: Tensor, noise: Tensor | int) -> Tensor:
        fixed = moment / (scales.clamp(min=MIN_SCALE) + moment.abs()) * (SIGNED_RANGE * ONE)
        # The offset keeps the shift away from negative numbers, which XLA rounds toward zero.
        return (((fixed.int() + noise + 128 * ONE) >> 16) ^ 128).to(torch.uint8)


class Root:
    """The second moment's code: its square root, from 1/256 of the scale up to the scale.

    No code means zero, so a first moment is never divided by a second one that was rounded away.
    """

    min_scale = MIN_ROOT_SCALE

    @staticmethod
    def magnitude(moment: Tensor) -> Tensor:
        return bits.exact_sqrt(moment)

    @staticmethod
    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        root = (codes.float() + 1) * (scales * (1 / ROOT_LEVELS))
        return root * root

    @staticmethod
    def encode(moment: Tensor, scales: Tensor, noise: Tensor | int) -> Tensor:
        # A number over a tensor would be computed from the tensor's reciprocal, which rounds twice.
        factor = torch.full_like(scales, ROOT_TOP) / scales.clamp(min=MIN_ROOT_SCALE)
        fixed = bits.exact_sqrt(moment) * factor
        return (((fixed.int() + noise) >> 16) - 1).clamp(0, ROOT_LEVELS - 1).to(torch.uint8)


Code = type[Signed] | type[Root]


def dequantize(code: Code, codes: Tensor, scales: Tensor) -> Tensor:
    """Return an fp32 moment of the same shape as its codes."""
    return code.decode(codes.reshape(-1), spread(scales, codes.numel())).view(codes.shape)


def quantize(code: Code, moment: Tensor, noise: Tensor | int = NEAREST) -> tuple[Tensor, Tensor]:
    """Return an fp32 moment's codes, in its shape, and its scales. A NaN makes its whole block NaN."""
    flat = moment.reshape(-1)
    scales = block_max(code.magnitude(flat))
    codes = code.encode(flat, spread(scales, len(flat)), noise).view(moment.shape)
    return codes, torch.where(scales < code.min_scale, 0.0, scales)
