"""The objects behind a run."""

import pytest
import torch


def weights(open_small_trainer, *overrides):
    with open_small_trainer(*overrides) as trainer:
        return {name: param.detach().cpu() for name, param in trainer.model.named_parameters()}


def test_initial_weights_depend_on_the_seed_alone(open_small_trainer):
    first = weights(open_small_trainer, "model.num_layers=2")
    again = weights(open_small_trainer, "model.num_layers=2", "trainer.precision=bf16", "optim=adamw")
    other = weights(open_small_trainer, "model.num_layers=2", "model.seed=1")
    deeper = weights(open_small_trainer, "model.num_layers=8")
    for name, weight in first.items():
        assert torch.equal(weight.bfloat16(), again[name]), name
        if weight.dim() > 1:
            residual = "linear_proj" in name or "linear_fc2" in name
            assert weight.std().item() == pytest.approx(0.01 if residual else 0.02, rel=0.15), name
            assert not torch.equal(weight, other[name]), name
            assert torch.equal(weight, deeper[name] * (2 if residual else 1)), name
    assert not torch.equal(*(first[f"decoder.layers.{n}.mlp.linear_fc1.weight"] for n in (0, 1)))


def test_a_token_sees_only_its_own_past(open_small_trainer):
    with open_small_trainer() as trainer, torch.no_grad():
        device = next(trainer.model.parameters()).device
        positions = torch.arange(16, device=device).expand(2, 16)
        changed = positions.clone()
        changed[0, 10] = 99
        before, after = (trainer.model(tokens, positions, None) for tokens in (positions, changed))
    differs = (before != after).any(dim=-1).t()
    assert differs.tolist() == [[False] * 10 + [True] * 6, [False] * 16]


@pytest.mark.parametrize("name", ["megatron_fused_adam", "adamw"])
def test_biases_and_norms_do_not_decay(open_small_trainer, name):
    with open_small_trainer(f"optim={name}") as trainer:
        named = dict(trainer.model.named_parameters())
        for param in named.values():
            param.data.fill_(1)
            param.grad = torch.zeros_like(param)
        trainer.optimizer.step()
    still = {name for name, param in named.items() if (param == 1).all()}
    assert still == {name for name in named if "bias" in name or "layernorm" in name}


def test_16_bit_gradients_accumulate_in_fp32(open_small_trainer):
    with open_small_trainer("trainer.precision=bf16", "model.global_batch_size=8") as trainer:
        param = next(trainer.model.parameters())
        for _ in range(300):  # A bf16 sum of ones stops at 256.
            param.sum().backward()
        assert (param.main_grad == 300).all()


def test_megatron_is_left_as_it_was_found(open_small_trainer):
    with open_small_trainer() as trainer:
        trainer.step()
    from megatron.core.pipeline_parallel import schedules

    assert schedules.torch is torch
    assert not torch.distributed.is_initialized()


def test_the_cpus_gelu_is_torchs():
    from nemo_optim.training.models.activations import gelu

    ours = torch.linspace(-30, 30, 6001, requires_grad=True)
    exact = ours.detach().double().requires_grad_()
    results = gelu(ours), torch.nn.functional.gelu(exact, approximate="tanh")
    sum(results).sum().backward()
    for got, expected in (results, (ours.grad, exact.grad)):
        torch.testing.assert_close(got.double(), expected, rtol=1e-6, atol=4e-6)
