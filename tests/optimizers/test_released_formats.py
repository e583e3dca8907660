"""State dicts of format 1, saved by the first release, load whole and go on."""

from pathlib import Path

import pytest
import torch

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.replicas import backward, sharded, world
from tests.support.targets import assert_same

FIXTURE = Path(__file__).parents[1] / "fixtures/format1/state_dicts.pt"
BUILDERS = {
    "fused": lambda params: MegatronFusedAdam(params, max_norm=1.0),
    "distributed": lambda params: DistributedFusedAdam(params, max_norm=1.0, dtype="bf16"),
    "shard": lambda params: DistributedFusedAdam(params, max_norm=1.0),
    "wrapped": lambda params: MixedPrecisionOptimizer(torch.optim.AdamW(params), max_norm=1.0),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_format_1(kind):
    saved = torch.load(FIXTURE, weights_only=True)[kind]
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    optimizer, scaler = BUILDERS[kind](params), GradScaler("cpu")
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    assert saved["optimizer"]["format_version"] == saved["scaler"]["format_version"] == 1
    again = optimizer.state_dict(False) if kind == "shard" else optimizer.state_dict()
    assert_same(again["state"], saved["optimizer"]["state"])
    assert scaler.state_dict().items() >= saved["scaler"].items() - {("format_version", 1)}
    for param, grad in zip(params, saved["grads"], strict=True):
        param.grad = grad
    scaler.step(optimizer)
    torch.testing.assert_close([param.detach() for param in params], saved["next_weights"])


def resume_from_a_shard():
    saved = torch.load(FIXTURE.with_name("three_shards.pt"), weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    optimizer, shard = sharded(params, max_norm=1.0), saved["shards"][world()[0]]
    optimizer.load_state_dict(shard)
    again = optimizer.state_dict(gather_on_root=False)
    assert again["shard"] == shard["shard"]
    assert_same(again["state"], shard["state"])
    assert_same(optimizer.state_dict()["state"], saved["whole"])
    backward(params, 2)
    optimizer.step()
    torch.testing.assert_close([param.detach() for param in params], saved["next_weights"])


def test_the_shards_of_three_ranks(ranks):
    ranks.run(3, resume_from_a_shard)
