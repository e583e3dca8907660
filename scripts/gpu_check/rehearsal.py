"""Lets a stage run with no GPU, on the tests' simulated CUDA device, so that it takes its CUDA branches."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.support.simulated_cuda import simulated_cuda


@contextmanager
def rehearsing() -> Iterator[None]:
    """Simulate one GPU. Graph capture and `torch.compile` run eagerly, and the doctor's tensors are small."""
    with (
        simulated_cuda(),
        patch.multiple("nemo_optim.doctor", _capture=lambda step, device: step, _SIZES=(1100, 3)),
        patch.dict("nemo_optim.training.reporting.utilization.PEAK_TFLOPS", Simulated=1),
        patch.object(torch, "compile", lambda function=None, **_: function or (lambda later: later)),
    ):
        yield
