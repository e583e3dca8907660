"""Creates a parameter's moments in any format, and converts saved ones to it."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.blocks import BLOCK, Signed, count_blocks, dequantize, quantize, spread
from nemo_optim.kernels.checks import TensorError
from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.kernels.formats import MOMENT_KEYS, MOMENTS, SCALE_KEYS, Moment, StateFormat, range_of
from nemo_optim.parallel.dtensors import is_dtensor
from nemo_optim.torch_internals import local_tensor, sharded_like

CONVERTED = (
    "The saved moments had another dtype, or 8-bit blocks that were cut for another layout. They were "
    "converted, with at most one more rounding."
)
_CHUNK = 1 << 20
"""Elements converted at a time, which bounds the temporaries."""
MOMENTUM = Moment("momentum_buffer", "momentum_buffer_codes", "momentum_buffer_scales", Signed)
"""Muon's one moment, under torch's name. It is always kept in fp32."""


def moments_in(keys: Container[str]) -> tuple[Moment, ...]:
    """Return the moments of an optimizer's own state with these keys: Muon's one, or Adam's two."""
    return (MOMENTUM,) if MOMENTUM.name in keys else MOMENTS


def zero_moments(param: Tensor, state_format: StateFormat) -> dict[str, Tensor]:
    """Return new moments, sharded like a parameter. Scales are plain tensors, for this rank's shard."""
    weight = local_tensor(param)
    order = torch.contiguous_format if state_format.is_narrow else torch.preserve_format

    def zeros(key: str, dtype: torch.dtype) -> Tensor:
        if key in SCALE_KEYS:
            return weight.new_zeros(count_blocks(weight.numel()), dtype=dtype)
        fresh = torch.empty_like(weight, dtype=dtype, memory_format=order)
        return sharded_like(param, with_huge_pages(fresh).zero_())

    return {key: zeros(key, dtype) for key, dtype in state_format.dtypes().items()}


def has_format(state: Mapping[str, Any], state_format: StateFormat, device: torch.device) -> bool:
    """Whether a parameter's state has just this format's keys for its moments, all on the device."""
    devices = {key: getattr(state[key], "device", None) for key in MOMENT_KEYS if key in state}
    return devices == dict.fromkeys(state_format.dtypes(), device)


def fit_moments(param: Tensor, state: dict[str, Any], state_format: StateFormat) -> None:
    """Create the moments that a parameter's state lacks, and move or convert those that it has."""
    weight, dtypes = local_tensor(param), state_format.dtypes()
    held = {key: torch.as_tensor(local_tensor(state[key])) for key in MOMENT_KEYS if key in state}
    fitted = {} if held.keys() == dtypes.keys() else zero_moments(param, state_format)
    for moment, dtype in state_format.moments():
        own, found = moment.keys_with(moment.key(dtype)), tuple(key for key in moment.all_keys if key in held)
        if found == own:
            for key in own:
                moved = held[key].to(weight.device, dtypes[key])
                fitted[key] = moved if key in SCALE_KEYS else sharded_like(param, moved)
        elif found:  # as after `state[param]["exp_avg"] = values`, where the optimizer keeps codes
            if problem := describe_misfit(moment, held, weight.shape):
                raise TensorError(param, f"its {problem}")
            copy_moment(moment, {key: local_tensor(fitted[key]) for key in own}, held)
    for key in held.keys() - fitted.keys():
        del state[key]
    state.update(fitted)


def without_stale_codes(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter's state without the 8-bit moments that a user has since assigned values to."""
    stale = [key for moment in MOMENTS if moment.name in state for key in (moment.codes, moment.scales)]
    return {key: value for key, value in state.items() if key not in stale}


def describe_misfit(moment: Moment, state: Mapping[str, Tensor], shape: Sequence[int]) -> str | None:
    """Say why a moment cannot be read for a weight of this shape, if it cannot."""
    key = moment.key_in(state)
    if missing := [name for name in moment.keys_with(key) if name not in state]:
        return f"{missing[0]} is missing"
    if state[key].shape != tuple(shape):
        return f"{key} has shape {tuple(state[key].shape)}, where {tuple(shape)} is needed"
    if key == moment.name:
        return None
    for name, dtype in ((key, torch.uint8), (moment.scales, torch.float32)):
        if state[name].dtype != dtype:
            return f"{name} is {state[name].dtype}, not {dtype}, so something has cast it"
    if elements_per_scale(state[key].numel(), state[moment.scales].numel()) is None:
        return f"{moment.scales} has {state[moment.scales].numel()} elements, which do not fit its codes"
    return None


def elements_per_scale(size: int, scales: int) -> int | None:
    """Return how many consecutive elements share each saved scale, or None if the counts do not fit.

    A scale is saved once for its block, or else repeated for each equal part of it. Those parts can be made
    small enough to lie on one grid, wherever the shards of a tensor begin.
    """
    if scales == count_blocks(size):
        return BLOCK
    return next((part for part in range(1, BLOCK) if BLOCK % part == 0 and part * scales == size), None)


def read_moment(moment: Moment, state: Mapping[str, Tensor], start: int, size: int) -> Tensor:
    """Return some of a moment's elements in fp32, counting in row-major order."""
    if moment.name in state:
        return state[moment.name].reshape(-1)[start : start + size].float()
    codes, scales = state[moment.codes].reshape(-1), state[moment.scales].reshape(-1)
    part = elements_per_scale(len(codes), len(scales))
    assert part is not None
    each = spread(scales[start // part : (start + size) // part + 1], start % part + size, part)
    return moment.code.decode(codes[start : start + size], each[start % part :].to(codes.device))


def reads_directly(saved: Any, moment: Tensor | None) -> bool:
    """Whether a float moment can hold the values of a DCP file's entry exactly. Either may be missing."""
    return (
        saved is not None and moment is not None and moment.dtype in (saved.properties.dtype, torch.float32)
    )


def copy_moments(target: Mapping[str, Tensor], source: Mapping[str, Tensor], start: int = 0) -> bool:
    """Fill the moments of `target` from those of `source`, from element `start` on.

    Returns whether to tell the user, because a value was rounded or 8-bit codes were widened.
    """
    converted = [copy_moment(moment, target, source, start) for moment in moments_in(target)]
    return any(converted)


def copy_moment(
    moment: Moment, target: Mapping[str, Tensor], source: Mapping[str, Tensor], start: int = 0
) -> bool:
    key, saved_key = moment.key_in(target), moment.key_in(source)
    into, saved = target[key], source[saved_key]
    size, exact = into.numel(), key == saved_key and into.dtype in (saved.dtype, torch.float32)
    if exact and key == moment.name and into.shape == saved.shape:
        into.copy_(saved)
        return False
    source = {name: source[name].reshape(-1) for name in moment.keys_with(saved_key)}
    if exact and (key == moment.name or _has_our_blocks(moment, source, start, size)):
        for name, flat in source.items():
            target[name].view(-1).copy_(flat[range_of(name, start, size)])
        return False
    flat = into.view(-1) if into.is_contiguous() else into.new_empty(size)
    converted = (key, saved_key) == (moment.name, moment.codes)
    for first in range(0, size, _CHUNK):
        value = read_moment(moment, source, start + first, min(_CHUNK, size - first)).to(into.device)
        if key == moment.name:
            stored = flat[first : first + _CHUNK].copy_(value)
        else:
            codes, scales = quantize(moment.code, value)
            flat[first : first + _CHUNK].copy_(codes)
            target[moment.scales][range_of(moment.scales, first, len(value))].copy_(scales)
            stored = dequantize(moment.code, codes, scales)
        converted = converted or not torch.equal(stored.float(), value)
    if not into.is_contiguous():
        into.copy_(flat.view(into.shape))
    return converted


def _has_our_blocks(moment: Moment, source: Mapping[str, Tensor], start: int, size: int) -> bool:
    """Whether a range of a saved 8-bit moment consists of whole blocks, each with one scale."""
    total = len(source[moment.codes])
    whole = start % BLOCK == 0 and (size % BLOCK == 0 or start + size == total)
    return whole and len(source[moment.scales]) == count_blocks(total)


def widened(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter's state with fp32 moments. They convert back exactly, into the same blocks."""
    wide = {key: value for key, value in entry.items() if key not in MOMENT_KEYS}
    for moment in MOMENTS:
        if moment.name in entry:
            wide[moment.name] = entry[moment.name].float()
        elif moment.codes in entry:
            wide[moment.name] = torch.empty_like(entry[moment.codes], dtype=torch.float32)
            copy_moment(moment, wide, entry)
    return wide


def with_global_scales(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter's state with its scales on a grid of the full tensor, so that DCP can reshard them.

    Each scale is repeated for every `part` of its block, where `part` divides every row of every shard.
    """
    entry = dict(entry)
    for moment in MOMENTS:
        if (codes := entry.get(moment.codes)) is not None:
            part, shape, local_shape = _global_grid(codes)
            scales = spread(entry[moment.scales], math.prod(local_shape), BLOCK // part).view(local_shape)
            entry[moment.scales] = sharded_like(codes, scales.contiguous(), shape)
    return entry


def with_scales_beside_codes(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a saved entry, with an 8-bit moment gathered if its scales are not sharded like its codes.

    torch's `set_state_dict` splits a full state dict's scales as it splits the codes, whatever their grid.
    It runs on every rank, so they can be gathered again.
    """
    entry = dict(entry)
    for moment in MOMENTS:
        if not all(key in entry and is_dtensor(entry[key]) for key in (moment.codes, moment.scales)):
            continue
        codes, scales = entry[moment.codes], entry[moment.scales]
        if scales.shape != _global_grid(codes)[1]:
            entry[moment.codes], entry[moment.scales] = codes.full_tensor(), scales.full_tensor()
    return entry


def _global_grid(codes: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Return the elements per saved scale, and the scales' global and local shapes."""
    shapes = [tuple(codes.shape), tuple(local_tensor(codes).shape)]
    if codes.dim() < 2:
        return 1, shapes[0], shapes[1]
    cuts = [1] * codes.dim()
    for axis, placement in enumerate(getattr(codes, "placements", ())):
        if hasattr(placement, "dim"):
            cuts[placement.dim] *= codes.device_mesh.size(axis)
    if math.prod(cuts[1:]) == 1:
        shapes = [(shape[0], math.prod(shape[1:])) for shape in shapes]
    width, uneven = divmod(shapes[0][-1], cuts[-1])
    part = 1 if uneven else math.gcd(BLOCK, width)
    whole, local = ((*shape[:-1], shape[-1] // part) for shape in shapes)
    return part, whole, local
