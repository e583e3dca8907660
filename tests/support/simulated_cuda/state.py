"""The state of the simulated machine, and the record of where each tensor is supposed to be."""

import sys
import sysconfig
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

# A location is the index of a device, or one of these. The storage carries it, so views share it.
HOST, PINNED = "host", "pinned"
UNDECIDED = "undecided"
"""Allocated by torch's C++ code, which takes every tensor for the CPU's. Its first use decides."""

_ATTRIBUTE = "simulated_location"
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent) + "/", "<")
_PACKAGES, _ROOT = sysconfig.get_path("purelib"), str(Path(__file__).parents[3])
_active = None


class _Thread(threading.local):
    device = 0  # As in CUDA, each thread has its own current device.
    suspended = False


thread = _Thread()


class Simulation:
    def __init__(self, devices):
        self.devices = devices
        self.cuda_generators = {}
        """By address, since an operator gets a new Python object for the same generator."""
        self.generators = tuple(self.new_generator() for _ in range(devices))
        self.launches = Counter()
        """Triton's launches, by the kernel's name."""
        self.collectives = Counter()
        """NCCL's operations, by torch's name for them."""
        self.refuse_syncs = False
        self._counters = []

    def __enter__(self):
        global _active
        assert _active is None, "CUDA is already being simulated"
        _active, thread.device = self, 0
        return self

    def __exit__(self, *_):
        global _active
        _active = None

    @contextmanager
    def count_syncs(self):
        """Count the times that the host would wait for a device, under keys like `train.py:12 read`."""
        syncs = Counter()
        self._counters.append(syncs)
        try:
            yield syncs
        finally:
            self._counters = [other for other in self._counters if other is not syncs]

    def record_sync(self, kind):
        if self.refuse_syncs:
            raise RuntimeError(f"called a synchronizing CUDA operation ({kind})")
        for syncs in self._counters:
            syncs[f"{_calling_line()} {kind}"] += 1

    def new_generator(self):
        generator = torch._C.Generator()
        self.cuda_generators[generator._cdata] = generator
        return generator

    def index_of(self, device):
        """The index of the CUDA device that an argument means. None means the current one."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and not 0 <= index < self.devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return thread.device if index is None else index


def current():
    """The simulation that is running, or None."""
    return None if thread.suspended else _active


@contextmanager
def suspended():
    """Let this thread see every tensor as the CPU tensor that it is."""
    before, thread.suspended = thread.suspended, True
    try:
        yield
    finally:
        thread.suspended = before


def location(tensor):
    storage = _storage(tensor)
    return UNDECIDED if storage is None else getattr(storage, _ATTRIBUTE, HOST)


def place(tensor, where):
    if (storage := _storage(tensor)) is not None:
        setattr(storage, _ATTRIBUTE, where)
    return tensor


def is_device(where):
    return isinstance(where, int)


def is_host(where):
    return where in (HOST, PINNED)


def device_at(where):
    return torch.device("cuda", where) if is_device(where) else torch.device("cpu")


def _storage(tensor):
    """None for a tensor with no memory of its own, such as a sparse or a meta one."""
    if isinstance(tensor, torch.UntypedStorage):
        return tensor
    while (inner := getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))) is not None:
        tensor = (
            inner  # A DTensor is where its shard is, and the same goes for a collective's pending result.
        )
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout != torch.strided or tensor.is_meta:
            return None
        return tensor.untyped_storage()


def _calling_line():
    """The innermost line outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    path = frame.f_code.co_filename.removeprefix(_PACKAGES).removeprefix(_ROOT)
    return f"{path.lstrip('/')}:{frame.f_lineno}"
