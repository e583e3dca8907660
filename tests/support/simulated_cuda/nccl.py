"""Process groups that report NCCL and refuse what it refuses, while gloo carries their messages."""

from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.simulated_cuda.state import UNDECIDED, current, device_at, is_device, location, suspended

_MISSING_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_NEED_CONTIGUOUS = ("allreduce_", "broadcast_", "reduce_", "_allgather_base_", "_reduce_scatter_base_")
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


@contextmanager
def installed(patch):
    """Groups that outlive the simulation are gloo's again."""
    create, wait, posing = c10d._new_process_group_helper, dist.Work.wait, []

    def create_over_gloo(size, rank, ranks, backend, store, name, backend_options=None, **options):
        if "nccl" not in backend and backend != dist.Backend.UNDEFINED:
            return create(size, rank, ranks, backend, store, name, backend_options, **options)
        options["device_id"] = None
        group, group_store = create(size, rank, ranks, dist.Backend("gloo"), store, name, **options)
        if isinstance(group, dist.ProcessGroup):
            # With no backend named, torch sets up only the accelerator's.
            _label(group, backend, backend if ":" in backend else "cuda:nccl")
            posing.append(group.group_name)
        return group, group_store

    def wait_unobserved(work, *args, **kwargs):
        """gloo copies some results out of buffers of its own as it is waited for."""
        with suspended():
            return wait(work, *args, **kwargs)

    patch.setattr(dist.Work, "wait", wait_unobserved)
    patch.setattr(c10d, "_new_process_group_helper", create_over_gloo)
    patch.setattr(c10d, "default_pg_nccl_timeout", timedelta(minutes=10))
    patch.setattr(c10d, "_NCCL_AVAILABLE", True)
    device_types = property(lambda group: [torch.device(kind) for kind in _backends(group)])
    patch.setattr(dist.ProcessGroup, "_device_types", device_types)
    try:
        yield
    finally:
        for group in list(c10d._world.pg_map):
            if group.group_name in posing:
                _label(group, "gloo", "cpu:gloo,cuda:gloo")


def run(operator, arguments, tensors):
    """Check one of torch's `c10d` operators, and run it."""
    name, backends = operator.overloadpacket.__name__, _backends(_unbox(arguments["process_group"]))
    if name == "barrier":
        if backends.get("cpu") is None:
            current().record_sync("barrier")
        return operator(*arguments.values())
    _check(name, backends, arguments, tensors)
    return operator(*arguments.values())


def check_functional(name, arguments, tensors):
    """Check one of the functional collectives that DTensor uses, which name their group."""
    group = arguments["group_name"]
    _check(
        name, _backends(c10d._resolve_process_group(group) if isinstance(group, str) else group), {}, tensors
    )


def _check(name, backends, arguments, tensors):
    devices = {device_at(location(tensor)) for tensor in tensors if location(tensor) != UNDECIDED}
    for device in devices:
        if device.type not in backends:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {devices}")
    if any(backends[device.type] == "nccl" for device in devices):
        _check_for_nccl(name, arguments, tensors)
        current().collectives[name] += 1
        if "tag" in arguments:
            arguments["tag"] = 0  # NCCL ignores tags, and matches messages by their order.
    elif name in ("send", "recv_") and is_device(location(tensors[0])):
        raise RuntimeError("gloo cannot send or receive a CUDA tensor")


def _check_for_nccl(name, arguments, tensors):
    for tensor in tensors:
        if tensor.dtype in _MISSING_DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        if name in _NEED_CONTIGUOUS and not (
            tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        ):
            raise ValueError("Tensors must be contiguous")
    if name == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    if "reduce_op" in arguments and arguments["reduce_op"].op() in [int(op) for op in _BITWISE]:
        raise ValueError("Cannot use a bitwise ReduceOp with NCCL")


def _unbox(group):
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)


def _backends(group):
    """The group's backend for each type of device."""
    config = c10d._world.pg_backend_config.get(group, "cpu:gloo,cuda:gloo")
    return dict(pair.split(":") for pair in config.split(","))


def _label(group, backend, config):
    """Set what `get_backend` and `get_backend_config` report, and what new groups inherit."""
    c10d._world.pg_map[group] = (backend, c10d._world.pg_map[group][1])
    c10d._world.pg_backend_config[group] = str(config)
