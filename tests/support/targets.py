"""Where a test runs, and small builders for it."""

from typing import NamedTuple

import torch

from nemo_optim import MegatronFusedAdam

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"

    def adam(self, params, **options):
        return MegatronFusedAdam(params, backend=self.backend, **options)

    def params(self, *shapes, dtype=torch.float32):
        return [torch.nn.Parameter(torch.randn(shape).to(self.device, dtype)) for shape in shapes]


CPU = Target("auto", "cpu")


def fill_grads(params, scale=1.0, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)


def run(optimizer, params, seeds):
    for seed in seeds:
        fill_grads(params, seed=seed)
        optimizer.step()


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def snapshot(optimizer):
    """Copies of every weight and every piece of state."""
    saved = optimizer.state_dict()
    weights = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    state = {
        i: {k: torch.as_tensor(v).clone() for k, v in entry.items()} for i, entry in saved["state"].items()
    }
    return {"weights": weights, "state": state}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
