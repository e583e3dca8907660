"""Runs Triton's kernels on the simulated device, through Triton's interpreter."""

import torch
import triton
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from nemo_optim.kernels import dispatch
from tests.support.interpreter import speed_up_interpreter
from tests.support.simulated_cuda.state import current, location, suspended, thread


def install(patch):
    assert isinstance(triton.language.sum, InterpretedFunction), (
        "Triton was imported without TRITON_INTERPRET=1"
    )
    speed_up_interpreter()
    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        for index, argument in enumerate([*args, *kwargs.values()]):
            # A kernel runs on the current device, wherever its arguments are.
            if isinstance(argument, torch.Tensor) and location(argument) != thread.device:
                raise ValueError(
                    f"Pointer argument (at {index}) cannot be accessed from Triton: it is on "
                    f"{argument.device}, and the kernel runs on cuda:{thread.device}"
                )
        current().launches[executor.fn.__name__] += 1
        with suspended():
            return interpret(executor, *args, **kwargs)

    patch.setattr(GridExecutor, "__call__", launch)
    patch.setattr(dispatch, "_interprets_triton", lambda: False)  # or it would ask for CPU tensors
