"""What a CUDA graph does, on a CPU: record tensor operations and kernel launches, and repeat only those."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__float__", "__int__", "__index__"}


class HostReadError(AssertionError):
    pass


class _NoReads(TorchFunctionMode):
    """Catches the reads that never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # A table of addresses is written on the host through NumPy. Nothing else is int64.
        if func.__name__ in _READS and (func.__name__, args[0].dtype) != ("numpy", torch.int64):
            raise HostReadError(func.__name__)
        return func(*args, **kwargs or {})


class _Address:
    def __init__(self, tensor):
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        assert storage is not None, "the replay would use memory that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Tape(TorchDispatchMode):
    """Python's decisions and numbers are frozen at recording. Every tensor keeps its address.

    Like a graph, it owns the memory that was allocated while it recorded, and keeps no other alive.
    """

    def __init__(self):
        super().__init__()
        self.entries, self.launches, self.operations = [], [], []
        self._owned = set()

    def _append(self, func, args, kwargs, result):
        def storages(values):
            return {StorageWeakRef(x.untyped_storage()) for x in tree_leaves(values) if torch.is_tensor(x)}

        self._owned |= storages(result) - storages((args, kwargs))

        def loosen(tensor):
            return tensor.detach() if storages(tensor) <= self._owned else _Address(tensor)

        with _disable_current_modes():
            self.entries.append((func, tree_map_only(torch.Tensor, loosen, (args, kwargs, result))))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            raise HostReadError(str(func))
        result = func(*args, **kwargs or {})
        self.operations.append((func, getattr(result, "dtype", None)))
        if func is torch.ops.aten.lift_fresh.default:  # a constant, made from Python's numbers
            self._owned.add(StorageWeakRef(result.untyped_storage()))
        if not func.is_view:
            self._append(func, args, kwargs or {}, result)
        return result

    @contextmanager
    def recording(self, capturing):
        from nemo_optim.kernels.gpu import backend as triton_backend

        real = triton_backend.launch

        def launch(kernel, *args, **constants):
            self.launches.append(kernel.__name__)
            self._append(real, (kernel, *args), constants, None)
            with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter's own reads
                real(kernel, *args, **constants)

        with ExitStack() as stack:
            stack.enter_context(patch.object(triton_backend, "launch", launch))
            for name, module in list(sys.modules.items()):
                if capturing and name.startswith("nemo_optim") and "is_capturing" in vars(module):
                    stack.enter_context(patch.object(module, "is_capturing", lambda device: True))
            with _NoReads(), self:
                yield self

    @torch.no_grad()
    def replay(self):
        for func, entry in self.entries:
            args, kwargs, recorded = tree_map_only(_Address, _Address.tensor, entry)
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


def capture(function, device):
    """Run a function once, and return what repeats it: a real graph on a GPU, and else a tape."""
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function()
        graph.replay()
        return graph.replay
    with Tape().recording(capturing=True) as tape:
        function()
    return tape.replay


@contextmanager
def no_host_reads(device):
    if device != "cuda":
        with Tape().recording(capturing=False):
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
