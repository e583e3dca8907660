"""Optimizers and scalers that the first release pickled load, and take the next step as it did."""

import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from nemo_optim import AccumulatingGradScaler
from tests.support.targets import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures/format1-pickles"


@pytest.mark.parametrize("name", ["fused", "capturable", "wrapped", "scaler", "accumulating"])
def test_a_released_pickle_continues(name):
    optimizer, scaler = pickle.loads((FIXTURES / f"{name}.pkl").read_bytes())
    saved, params = torch.load(FIXTURES / f"{name}.pt"), optimizer.param_groups[0]["params"]
    assert_same((optimizer.last_step.grad_norm, optimizer.last_step.skipped), saved["last_step"])
    assert torch.is_tensor(optimizer.param_groups[0]["lr"]) == (name == "capturable")
    for param, grad in zip(params, saved["grads"], strict=True):
        param.grad = grad if scaler is None else scaler.scale(grad.float()).to(grad.dtype)
    if scaler is None:
        optimizer.step()
    else:
        with scaler.running_global_step() if isinstance(scaler, AccumulatingGradScaler) else nullcontext():
            scaler.step(optimizer)
        scaler.update()
        assert scaler.state_dict() == saved["next_scaler"]
    actual = [param.detach() for param in params], optimizer.state_dict()["state"]
    expected = saved["next_weights"], saved["next_state"]
    # Our kernels give the same bits on every CPU. torch's AdamW may differ in the last place.
    torch.testing.assert_close(actual, expected, rtol=1e-6 if name == "wrapped" else 0, atol=0)
