"""Loads torch, the Numba kernels and Triton's interpreter."""

import torch

import tests.support.ranks  # noqa: F401
from tests.support.numba_lock import compile_in_turns
from tests.support.targets import CPU, run

compile_in_turns()
torch.set_num_threads(1)  # threads would not survive the fork
_params = CPU.params(1)
run(CPU.adam(_params), _params, [0])

from tests.support.interpreter import speed_up_interpreter  # noqa: E402  Last, as Triton may be missing.

speed_up_interpreter()
