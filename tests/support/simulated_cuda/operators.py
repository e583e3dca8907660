"""Sees every operator that torch dispatches, backward passes included, and applies CUDA's rules to it."""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from tests.support.simulated_cuda import nccl
from tests.support.simulated_cuda.state import (
    HOST,
    UNDECIDED,
    current,
    device_at,
    is_device,
    is_host,
    location,
    place,
)

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_STAGED_BYTES = 64 << 10
"""CUDA uploads this much pageable memory without making the host wait."""


@contextmanager
def installed(patch):
    """A dispatch mode belongs to one thread, so each new thread enters it too."""
    start = threading.Thread.start

    def start_with_rules(thread):
        run = thread.run

        def run_with_rules():
            _push_mode(_Rules())
            try:
                run()
            finally:
                _pop_mode()

        thread.run = run_with_rules
        start(thread)

    patch.setattr(threading.Thread, "start", start_with_rules)
    with _Rules():
        yield


def record_copy(target, source, non_blocking=False, size=0):
    """The host waits for a copy to or from a device, unless it is non-blocking and the memory is pinned."""
    upload, download = is_device(target) and is_host(source), is_host(target) and is_device(source)
    if (upload or download) and not non_blocking:
        current().record_sync("blocking copy")
    elif (download and target == HOST) or (upload and source == HOST and size > _STAGED_BYTES):
        current().record_sync("copy of pageable memory")


@contextmanager
def drawing_on(where, generator=None):
    """Draw from a device's own generator. It has the CPU's algorithm, so equal seeds give equal numbers."""
    if not is_device(where):
        yield
    elif generator is not None:
        if generator._cdata not in current().cuda_generators:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        yield
    else:
        host, device = torch.default_generator, current().generators[where]
        host_state = host.get_state()
        host.set_state(device.get_state())
        try:
            yield
        finally:
            device.set_state(host.get_state())
            host.set_state(host_state)


class _Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if current() is None or name in ("set_", "lift_fresh"):
            return operator(*args, **kwargs)
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)  # DTensor is working out the shape of a result.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass unwraps its tensors, and the operator comes back here.
        if operator.namespace == "c10d":
            return nccl.run(operator, _named(operator, args, kwargs), _tensors(args))
        if operator.namespace == "_c10d_functional" and "group_name" in _named(operator, args, kwargs):
            nccl.check_functional(name, _named(operator, args, kwargs), _tensors(args))
        if name in ("copy_", "_foreach_copy_"):
            non_blocking = _named(operator, args, kwargs).get("non_blocking", False)
            for target, source in zip(_tensors(args[:1]), _tensors(args[1:2]), strict=True):
                _check_copy(target, source, non_blocking)
            return operator(*args, **kwargs)
        if name.startswith("_foreach_"):
            return _run_foreach(operator, args, kwargs)
        inputs = _tensors([*args, *kwargs.values()])
        if name in _INDEXING:
            where = _check_indexing(operator, *args[:3])
        else:
            where = _common_location(operator, inputs, _written(operator, args, kwargs))
            if is_device(where) and not _READS.isdisjoint(operator.tags):
                current().record_sync("read")
        random = torch.Tag.nondeterministic_seeded in operator.tags
        with drawing_on(where if random else HOST, kwargs.get("generator")):
            result = operator(*args, **kwargs)
        if not operator.is_view:
            _place_new(_tensors([result]), inputs, where)
        return result


def _run_foreach(operator, args, kwargs):
    """Each position in the lists is an operation of its own, which may be on a device of its own."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and _tensors(arg)]
    shared = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() == 0]
    rows = [[*row, *shared] for row in zip(*lists, strict=False)]
    in_place = operator._schema.is_mutable
    places = [_common_location(operator, row, row[:1] if in_place else []) for row in rows]
    result = operator(*args, **kwargs)
    for output, row, where in zip(result or (), rows, places, strict=False):
        _place_new([output], row, where)
    return result


def _common_location(operator, inputs, written):
    """Where an operator runs. As in CUDA, a host tensor with no dimensions may join it as a number."""
    places = [location(tensor) for tensor in inputs]
    device = next(filter(is_device, places), None)
    if device is None:
        sized = [where for tensor, where in zip(inputs, places, strict=True) if tensor.dim()]
        return HOST if any(map(is_host, sized)) or (places and UNDECIDED not in places) else UNDECIDED
    for tensor, where in zip(inputs, places, strict=True):
        as_number = is_host(where) and tensor.dim() == 0 and not any(tensor is other for other in written)
        if where not in (device, UNDECIDED) and not as_number:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device_at(device)} and {device_at(where)}! (in {operator})"
            )
    for tensor in written:
        place(tensor, device)
    return device


def _check_copy(target, source, non_blocking):
    if location(target) == UNDECIDED and is_device(location(source)):
        place(target, location(source))
    record_copy(location(target), location(source), non_blocking, target.nbytes)


def _check_indexing(operator, tensor, indices, values=None):
    """Indices may be on the host, from where they are copied. A mask's size has to be read back."""
    indices = _tensors(indices)
    operands = [tensor, *_tensors([values]), *(index for index in indices if is_device(location(index)))]
    where = _common_location(operator, operands, [tensor])
    fills = (
        values is not None and len(indices) == 1 and values.numel() == 1 and not is_device(location(values))
    )
    for index in indices:
        record_copy(where, location(index))
        if index.dtype == torch.bool and is_device(location(index)) and not fills:
            current().record_sync("read")
    return where


def _place_new(outputs, inputs, where):
    for output in outputs:
        if not any(torch._C._is_alias_of(output, tensor) for tensor in inputs):
            place(output, where)


def _tensors(values):
    """The tensors among some arguments, in lists at any depth."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _named(operator, args, kwargs):
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def _written(operator, args, kwargs):
    if not operator._schema.is_mutable:
        return []
    named = _named(operator, args, kwargs)
    return _tensors(named.get(argument.name) for argument in operator._schema.arguments if argument.is_write)
