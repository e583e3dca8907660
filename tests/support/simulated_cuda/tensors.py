"""The Python side of tensors: making them on a device, moving them, and asking where they are."""

import functools

import torch
from torch import Tensor, UntypedStorage

from tests.support.simulated_cuda.operators import drawing_on, record_copy
from tests.support.simulated_cuda.state import (
    HOST,
    PINNED,
    UNDECIDED,
    current,
    device_at,
    is_device,
    location,
    place,
    suspended,
    thread,
)

_Real = torch._C.TensorBase
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "scalar_tensor")
_RANDOM = ("rand", "randn", "randint", "randperm")
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_NEW = ("empty", "empty_strided", "zeros", "ones", "full")


def install(patch):
    def replace(owner, name, simulated):
        """`simulated` gets the real function first. A module that imports it by name may outlive us."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def either(*args, **kwargs):
            return simulated(real, *args, **kwargs) if current() else real(*args, **kwargs)

        patch.setattr(owner, name, either)

    for name in (*_FACTORIES, *_RANDOM):
        replace(torch, name, _make)
    for name in _LIKE:
        replace(torch, f"{name}_like", _make_like)
    for name in _NEW:
        replace(Tensor, f"new_{name}", _make_like)
    replace(torch, "tensor", _upload)
    replace(torch, "as_tensor", _as_tensor)
    replace(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    replace(Tensor, "_make_wrapper_subclass", _make_wrapper)
    replace(UntypedStorage, "clone", _clone_storage)
    methods = {
        "to": _to,
        "cpu": lambda _, tensor, **options: tensor.to("cpu", **options),
        "cuda": _cuda,
        "type_as": lambda _, tensor, other: tensor.to(other),
        "type": _type,
        "new_tensor": _new_tensor,
        "pin_memory": _pin,
        "is_pinned": lambda _, tensor: location(tensor) == PINNED,
        "get_device": lambda _, tensor: location(tensor) if _on_device(tensor) else -1,
        "record_stream": _record_stream,
        "numpy": _numpy,
        "tolist": _tolist,
    }
    for name, method in methods.items():
        replace(Tensor, name, method)
    patch.setattr(Tensor, "device", property(_device))
    patch.setattr(Tensor, "is_cuda", property(_on_device))
    patch.setattr(Tensor, "is_cpu", property(lambda tensor: _device(tensor).type == "cpu"))
    patch.setattr(Tensor, "grad", property(_Real.grad.__get__, _set_grad, _Real.grad.__delete__))
    registry = [(0, _saved_location, _restore_location), *torch.serialization._package_registry]
    patch.setattr(torch.serialization, "_package_registry", registry)


def _on_device(tensor):
    return current() is not None and is_device(location(tensor))


def _device(tensor):
    return device_at(location(tensor)) if _on_device(tensor) else _Real.device.__get__(tensor)


def _location_of(device):
    """None for a device that is not simulated, such as meta."""
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return current().index_of(device) if kind == "cuda" else HOST if kind == "cpu" else None


def _make(real, *args, device=None, pin_memory=False, **options):
    where = HOST if device is None else _location_of(device)
    if where is None:
        return real(*args, device=device, **options)
    if pin_memory and is_device(where):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if options.get("out") is not None:
        return real(*args, **options)
    if device is not None:
        options["device"] = "cpu"
    random = real.__name__.startswith("rand")
    with drawing_on(where if random else HOST, options.get("generator")), suspended():
        return place(real(*args, **options), PINNED if pin_memory else where)


def _make_like(real, input, *args, device=None, **options):
    if device is None and location(input) == UNDECIDED:
        return real(input, *args, **options)
    return _make(real, input, *args, device=input.device if device is None else device, **options)


def _upload(real, data, *args, **options):
    if isinstance(data, Tensor):
        options["device"] = options.get("device") or data.device
        made = _make(real, data, *args, **options)
        record_copy(location(made), location(data))
        return made
    for item in data if isinstance(data, list | tuple) else ():
        if isinstance(item, Tensor) and item.is_cuda:
            current().record_sync("read")
    made = _make(real, data, *args, **options)
    record_copy(location(made), HOST)
    return made


def _as_tensor(real, data, dtype=None, device=None):
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return _upload(real, data, dtype=dtype, device=device)


def _new_tensor(_, tensor, data, dtype=None, device=None, **options):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **options)


class _Move(torch.autograd.Function):
    """A copy to another location, whose gradient is copied back."""

    @staticmethod
    def forward(context, tensor, where, options):
        context.device = tensor.device
        with suspended():
            return place(tensor.to(copy=True, **options), where)

    @staticmethod
    def backward(context, grad):
        return grad.to(context.device), None, None


def _to(real, tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (torch.device("cuda", args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    source, target = location(tensor), None if device is None else _location_of(device)
    if target is None or (tensor.is_meta and target == HOST):
        return real(tensor, *args, copy=copy, **kwargs)
    options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
    if device_at(source) == device_at(target):
        return real(tensor, copy=copy, **options)
    if non_blocking and target == HOST:
        target = PINNED  # as torch allocates it
    record_copy(target, source, non_blocking, tensor.numel() * tensor.itemsize)
    return _Move.apply(tensor, target, options)


def _cuda(_, tensor, device=None, non_blocking=False, **options):
    return tensor.to("cuda" if device is None else device, non_blocking=non_blocking, **options)


def _type(real, tensor, *args, **options):
    found = real(tensor, *args, **options)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) and tensor.is_cuda else found


def _pin(_, tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if tensor.is_pinned() else place(tensor.clone(), PINNED)


def _record_stream(_, tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")


def _numpy(real, tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
    return real(tensor.cpu(), force=force)


def _tolist(real, tensor):
    if tensor.is_cuda:
        current().record_sync("read")
    with suspended():
        return real(tensor)


def _set_grad(tensor, grad):
    if grad is not None and location(grad) != UNDECIDED and grad.device != tensor.device:
        raise RuntimeError(f"attempting to assign a gradient on {grad.device} to a tensor on {tensor.device}")
    _Real.grad.__set__(tensor, grad)


def _group_by_device(real, lists, with_indices=False):
    """How torch's optimizers and clipping sort tensors for their foreach operations."""
    groups = {}
    for (_, dtype), (_, rows) in real(lists, True).items():
        for row in rows:
            groups.setdefault((lists[0][row].device, dtype), []).append(row)
    return {
        key: ([[part[row] for row in rows] if part else [] for part in lists], rows if with_indices else [])
        for key, rows in groups.items()
    }


def _make_wrapper(real, *args, device=None, **options):
    """Autograd would look for CUDA itself if a collective's pending result said that it is there."""
    return real(*args, device="cpu" if device and torch.device(device).type == "cuda" else device, **options)


def _clone_storage(real, storage):
    """`copy.deepcopy` copies a tensor this way."""
    with suspended():
        return place(real(storage), location(storage) if is_device(location(storage)) else HOST)


def _saved_location(storage):
    return str(device_at(location(storage))) if is_device(location(storage)) else None


def _restore_location(storage, saved):
    if saved.startswith("cuda") and not thread.suspended:
        return place(storage, current().index_of(saved))
    return None
