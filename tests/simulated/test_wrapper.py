"""`MixedPrecisionOptimizer` on the simulated device."""

import pytest
import torch

from nemo_optim import MixedPrecisionOptimizer
from tests.support.targets import assert_same, run

pytestmark = pytest.mark.simulated


def train(device):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4).bfloat16()
    optimizer = MixedPrecisionOptimizer(torch.optim.Adagrad(model.parameters(), foreach=False))
    run(optimizer, list(model.to(device).parameters()), range(2))
    return optimizer.state_dict()["state"]


def test_state_made_before_the_model_moved_follows_it(cuda):
    moved = train("cuda")
    assert moved[0]["sum"].is_cuda
    assert_same(moved, train("cpu"))
