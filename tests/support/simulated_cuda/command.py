"""Runs a command on the simulated device, together with every Python process that it starts."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path

from tests.support.simulated_cuda import simulated_cuda

VARIABLE = "SIMULATED_CUDA_DEVICES"


def environment(devices=1):
    """The variables under which Python starts on the simulated device. Add them to a subprocess's."""
    here = Path(__file__).resolve().parent
    paths = [here / "startup", here.parents[2], os.environ.get("PYTHONPATH")]
    return {
        VARIABLE: str(devices),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TRITON_INTERPRET": "1",
    }


def simulate_until_exit():
    """As in CUDA, `CUDA_VISIBLE_DEVICES` may hide some of the devices, or all."""
    devices = int(os.environ.get(VARIABLE, 0))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = sum(index.isdecimal() and int(index) < devices for index in visible.split(","))
    if devices:
        stack = ExitStack()
        stack.enter_context(simulated_cuda(devices))
        atexit.register(stack.close)
