"""`torch.cuda` and `torch.accelerator` on the simulated machine: devices, generators, streams, autocast."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.support.simulated_cuda.state import current, thread

MEMORY = 2 << 30
"""Only reported. It is small, so that tests which ask for a large card skip themselves."""
PROPERTIES = SimpleNamespace(
    name="Simulated CUDA device", major=9, minor=0, total_memory=MEMORY, multi_processor_count=132
)
_Generator = torch.Generator


class Event:
    """All work has finished by the time that it is queued, so an event is always complete."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._timed, self._time = enable_timing, None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        current().record_sync("synchronize")

    def elapsed_time(self, end):
        if not (self._timed and end._timed) or None in (self._time, end._time):
            raise RuntimeError("Both events must be recorded, and created with enable_timing=True")
        return 1000 * (end._time - self._time)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _cuda_index(device))

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False

    def query(self):
        return True

    def synchronize(self):
        current().record_sync("synchronize")


class CUDAGraph:
    def __init__(self, *_, **__):
        raise NotImplementedError("The simulated CUDA device does not capture graphs")


class _AnyGenerator(type):
    """Stands in for `torch.Generator`, which cannot make a CUDA generator here."""

    def __call__(cls, device="cpu"):
        return current().new_generator() if torch.device(device).type == "cuda" else _Generator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


def install(patch, simulation):
    """Where it can, this replaces what torch's own functions call, as other modules import those by name."""
    streams = [Stream(index) for index in range(simulation.devices)]

    def exchange_device(index):
        if index < 0:
            return -1
        before, thread.device = thread.device, simulation.index_of(index)
        return before

    @contextmanager
    def use_stream(stream):
        with torch.cuda.device(stream and stream.device):
            before, streams[thread.device] = streams[thread.device], stream or streams[thread.device]
            try:
                yield
            finally:
                streams[thread.device] = before

    def set_sync_debug_mode(mode):
        simulation.refuse_syncs = mode in ("error", 2)

    bindings = {
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_getDeviceIndex": lambda: thread.device,
        "_accelerator_setDeviceIndex": exchange_device,
        "_accelerator_exchangeDevice": exchange_device,
        "_accelerator_maybeExchangeDevice": exchange_device,
        "_accelerator_getStream": lambda index: streams[index],
        "_accelerator_synchronizeDevice": lambda index: simulation.record_sync("synchronize"),
        "_accelerator_emptyCache": lambda: None,
        "_cuda_getDeviceCount": lambda: simulation.devices,
        "_cuda_getDevice": lambda: thread.device,
        "_cuda_setDevice": exchange_device,
        "_cuda_synchronize": lambda: simulation.record_sync("synchronize"),
        "_cuda_sleep": lambda cycles: None,
        "_cuda_memoryStats": lambda device: {},  # so `max_memory_allocated` and the like give 0
        "_cuda_resetPeakMemoryStats": lambda device: None,
        "_cuda_emptyCache": lambda: None,
        "_nccl_version": lambda: 2 << 32 | 27 << 16,
        "_nccl_version_suffix": lambda: b"",
    }
    for name, value in bindings.items():
        patch.setattr(torch._C, name, value, raising=False)
    # `fully_shard` puts its default mesh on the accelerator that torch was built for.
    patch.setattr(
        "torch.distributed.fsdp._fully_shard._fsdp_init.init_device_mesh",
        lambda _, **options: init_device_mesh("cuda", **options),
    )
    members = {
        "_initialized": True,
        "_cached_device_count": simulation.devices,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "default_generators": simulation.generators,
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "Event": Event,
        "Stream": Stream,
        "stream": use_stream,
        "current_stream": lambda device=None: streams[_cuda_index(device)],
        "set_sync_debug_mode": set_sync_debug_mode,
        "is_current_stream_capturing": lambda: False,
        "CUDAGraph": CUDAGraph,
    }
    for name, value in members.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(torch, "Generator", _AnyGenerator("Generator", (), {}))
    _install_autocast(patch)


def _cuda_index(device):
    if not isinstance(device, int | None) and torch.device(device).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return current().index_of(device)


def _properties(device=None):
    _cuda_index(device)
    return PROPERTIES


def _install_autocast(patch):
    """The CPU's autocast does the work of CUDA's, since that is the one that sees these tensors."""
    create, is_enabled, get_dtype = (
        torch.autocast.__init__,
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
    )

    def on_cpu(device_type):
        return "cpu" if device_type == "cuda" else device_type

    def create_on_cpu(self, device_type, dtype=None, *args, **kwargs):
        create(self, on_cpu(device_type), dtype or get_dtype(device_type), *args, **kwargs)

    patch.setattr(torch.autocast, "__init__", create_on_cpu)
    patch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(on_cpu(device_type)))
    patch.setattr(torch, "get_autocast_dtype", lambda device_type: get_dtype(on_cpu(device_type)))
