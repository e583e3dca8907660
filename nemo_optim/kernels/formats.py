"""The state format: which tensors hold a parameter's moments, with their keys, dtypes and sizes."""

import math
from collections.abc import Container, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_optim.kernels.blocks import BLOCK, Code, Root, Signed, count_blocks
from nemo_optim.kernels.interface import Batch

MOMENT_DTYPES = (torch.float32, torch.bfloat16, torch.uint8)


class Moment(NamedTuple):
    """One of Adam's moments, and its keys in a parameter's state.

    In 8 bits it has other keys than as a float, so that nothing can take its codes for its values.
    """

    name: str
    codes: str
    scales: str
    code: Code

    def key(self, dtype: torch.dtype) -> str:
        """Return the key of the tensor that has one element for each of the parameter's."""
        return self.codes if dtype == torch.uint8 else self.name

    def key_in(self, state: Container[str]) -> str:
        """Return that key in some state. Values that a user has put beside the codes come first."""
        return self.name if self.name in state else self.codes

    def keys_with(self, key: str) -> tuple[str, ...]:
        """Return that key, and the key of the scales if it is that of the codes."""
        return (key, self.scales) if key == self.codes else (key,)

    @property
    def all_keys(self) -> tuple[str, ...]:
        return self.name, self.codes, self.scales


MOMENTS = (
    Moment("exp_avg", "exp_avg_codes", "exp_avg_scales", Signed),
    Moment("exp_avg_sq", "exp_avg_sq_codes", "exp_avg_sq_scales", Root),
)
SCALE_KEYS = tuple(moment.scales for moment in MOMENTS)
MOMENT_KEYS = tuple(key for moment in MOMENTS for key in moment.all_keys)


class StateFormat(NamedTuple):
    """The dtype of each moment. uint8 means codes, with a scale for each block."""

    exp_avg: torch.dtype = torch.float32
    exp_avg_sq: torch.dtype = torch.float32

    def moments(self) -> list[tuple[Moment, torch.dtype]]:
        return list(zip(MOMENTS, self, strict=True))

    def dtypes(self) -> dict[str, torch.dtype]:
        """Return the key and dtype of each tensor."""
        dtypes = {moment.key(dtype): dtype for moment, dtype in self.moments()}
        return dtypes | {moment.scales: torch.float32 for moment in MOMENTS if moment.codes in dtypes}

    def add_moments(self, batch: Batch, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Append the moments of some parameters to a batch."""
        for moment, dtype, (values, scales) in zip(MOMENTS, self, batch.moments(), strict=True):
            values.extend(map(itemgetter(moment.key(dtype)), states))
            if dtype == torch.uint8:
                scales.extend(map(itemgetter(moment.scales), states))

    @property
    def bytes_per_element(self) -> float:
        return sum(dtype.itemsize * length_of(key, BLOCK) for key, dtype in self.dtypes().items()) / BLOCK

    @property
    def block(self) -> int:
        """How many consecutive elements are quantized together."""
        return BLOCK if self.is_quantized else 1

    @property
    def is_quantized(self) -> bool:
        return torch.uint8 in self

    @property
    def is_narrow(self) -> bool:
        """Whether a moment is rounded. Its bits then depend on each element's row-major index."""
        return self != StateFormat()


def has_codes(keys: Container[str]) -> bool:
    """Whether state with these keys has an 8-bit moment."""
    return any(moment.codes in keys for moment in MOMENTS)


def length_of(key: str, size: int) -> int:
    """Return the length of a state tensor for this many of a parameter's elements."""
    return count_blocks(size) if key in SCALE_KEYS else size


def shape_of(key: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a state tensor for a parameter of this shape."""
    return (count_blocks(math.prod(shape)),) if key in SCALE_KEYS else tuple(shape)


def range_of(key: str, start: int, size: int) -> slice:
    """Return the part of a flat state tensor that belongs to some elements, which must start a block."""
    return slice(length_of(key, start), length_of(key, start + size))
