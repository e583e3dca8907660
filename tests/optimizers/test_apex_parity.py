"""Against NVIDIA's FusedAdam, where it imports."""

import pytest
import torch

from tests.support.oracle import master_of
from tests.support.targets import FLOATS, Target, fill_grads

pytestmark = pytest.mark.gpu
GPU = Target("auto", "cuda")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("options", [{}, {"adam_w_mode": False}, {"bias_correction": False}], ids=str)
def test_steps_and_a_hand_over_match_apex(dtype, options):
    fused_adam = pytest.importorskip("apex.optimizers").FusedAdam
    params = GPU.params((300, 70), 1025, dtype=dtype)
    copies = [torch.nn.Parameter(param.detach().to(torch.float32, copy=True)) for param in params]
    settings = {"lr": 1e-2, "betas": (0.9, 0.95), "weight_decay": 0.1, **options}
    ours, theirs = GPU.adam(params, **settings), fused_adam(copies, **settings)
    for step in range(6):
        if step == 3 and dtype == torch.float32:
            ours.load_state_dict(theirs.state_dict())
        fill_grads(params)
        for param, copy in zip(params, copies, strict=True):
            copy.grad = param.grad.to(torch.float32, copy=True)
        ours.step()
        theirs.step()
    for param, copy in zip(params, copies, strict=True):
        torch.testing.assert_close(master_of(param, ours.state[param]), copy.detach())
        for moment in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(ours.state[param][moment], theirs.state[copy][moment])
