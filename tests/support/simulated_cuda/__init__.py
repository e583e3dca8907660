"""A simulated CUDA device: CPU tensors pose as `cuda:N`, so that code takes its CUDA path with real numbers.

    with simulated_cuda() as cuda:                       # in this process
        ...
        with cuda.count_syncs() as syncs:
            optimizer.step()
    ranks.run_on_simulated_cuda(2, function)             # on the pool of ranks, in a group that poses as NCCL
    python -m tests.support.simulated_cuda train.py ...  # a command, and every Python process that it starts

It refuses what CUDA, NCCL and Triton refuse, and counts host synchronizations by source line. It does not
model the order of streams, graph capture, the size of device memory, CUDA's rounding or NCCL itself:
everything runs at once, on the CPU's kernels, Triton's interpreter and gloo. Compiled functions run eagerly.
"""

import os
from contextlib import contextmanager

import pytest

from tests.support.simulated_cuda.state import Simulation, current

__all__ = ["Simulation", "current", "simulated_cuda"]


@contextmanager
def simulated_cuda(devices=1):
    """Simulate a machine with this many GPUs, and restore torch on leaving.

    Process groups that exist already stay gloo's. A library that looks for CUDA as it is imported remembers
    what it saw, so in a process that runs other tests too, import NeMo and the like first.
    """
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
    import torch._dynamo

    from tests.support.simulated_cuda import kernels, nccl, operators, runtime, tensors

    with pytest.MonkeyPatch.context() as patch, Simulation(devices) as simulation:
        runtime.install(patch, simulation)
        tensors.install(patch)
        kernels.install(patch)
        with nccl.installed(patch), operators.installed(patch), torch.compiler.set_stance("force_eager"):
            yield simulation
