"""The warning that says where gradients are not finite."""

import io
import math
from contextlib import redirect_stderr, suppress

import pytest
import torch.distributed as dist

from tests.training.small import Layout, opened, small_config

SHARDED = ("optim=distributed_fused_adam", "optim.bucket_cap_mb=0.01")
HEAD = "steps keep being skipped"


def run(trainer, bad_steps, value=math.inf, rank=0, again=True):
    """One element of the gradient of this rank's first MLP goes wrong. Returns the records and the log."""
    from nemo_optim.training.errors import DivergenceError

    def spoil(grad):
        repeated = not trainer.model.training
        if trainer.progress.step + (not repeated) in bad_steps and (again or not repeated):
            grad = grad.clone()
            grad[-1, -1] = value
        return grad

    if dist.get_rank() == rank:
        trainer.model.decoder.layers[0].mlp.linear_fc1.weight.register_hook(spoil)
    records = []
    with redirect_stderr(io.StringIO()) as log, suppress(DivergenceError):
        for record in trainer.steps():
            records.append((record.loss, record.skipped, record.loss_scale))
    return records, log.getvalue()


def on_a_rank(config, rank, again):
    with opened(config) as trainer:
        return run(trainer, {1, 2, 3}, math.nan, rank, again)


@pytest.mark.parametrize(
    ("layout", "options", "rank", "layer"),
    [
        (Layout(data=2), ("optim=adamw",), 1, 0),
        (Layout(pipeline=2, data=2), (*SHARDED, "trainer.precision=bf16"), 2, 1),
        (Layout(tensor=2, pipeline=2, sequence=True), (), 3, 1),
    ],
    ids=str,
)
def test_names_the_parameter_and_the_rank_that_it_began_on(ranks, layout, options, rank, layer):
    sizes = ("model.num_layers=2", "model.global_batch_size=16", "trainer.max_steps=4")
    config = small_config(*layout.overrides, *options, *sizes)
    (records, log), *others = ranks.run(layout.size, on_a_rank, config, rank, True)
    name = f"decoder.layers.{layer}.mlp.linear_fc1.weight"
    assert [skipped for _, skipped, _ in records] == [True, True, True, False]
    assert "In step 3, the gradients of 1 of 28 parameters" in log
    assert f"From the output back: {name}.\n" in log
    assert f"They arose on rank {rank}, first in {name}," in log
    assert [text for _, text in others if HEAD in text] == []


def test_a_fault_that_does_not_repeat_is_blamed_on_no_rank(ranks):
    config = small_config(*Layout(data=2).overrides, "model.global_batch_size=8", "trainer.max_steps=4")
    (_, log), _ = ranks.run(2, on_a_rank, config, 1, False)
    assert "They were on ranks 0, 1 once the ranks had combined" in log
    assert "Where they arose is not known" in log


@pytest.mark.parametrize("optim", [(), SHARDED], ids=["fused", "sharded"])
def test_a_second_pass_leaves_no_trace(open_small_trainer, optim):
    def losses(repeat):
        dropout = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
        with open_small_trainer(*optim, *dropout, "trainer.precision=16", "model.global_batch_size=8") as t:
            return [(t.step().loss, repeat and t.repeat_backward())[0] for _ in range(3)]

    assert losses(repeat=True) == losses(repeat=False)


@pytest.mark.parametrize(
    ("bad_steps", "options", "said_in"),
    [
        ({2, 3}, (), None),
        ({2, 4, 6}, (), 6),
        (range(2, 99), ("trainer.max_steps=40",), 4),
        (range(1, 12), ("trainer.precision=16", "trainer.max_steps=12"), None),
        (range(99), ("trainer.precision=16", "scaler.init_scale=8", "scaler.hysteresis=1"), 6),
        (range(99), ("trainer.precision=16", "scaler.init_scale=9.1", "scaler.min_scale=9.1"), 3),
    ],
    ids=["two", "scattered", "endless", "finding-its-level", "scale-of-1", "floor"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_it_warns_once_and_only_when_a_lower_scale_is_no_cure(
    open_small_trainer, bad_steps, options, said_in
):
    with open_small_trainer(*options) as trainer:
        _, log = run(trainer, bad_steps)
    assert log.count(HEAD) == (said_in is not None)
    assert said_in is None or f"In step {said_in}," in log


def test_good_steps_are_never_looked_at(open_small_trainer, monkeypatch):
    from nemo_optim.training.reporting.overflow import OverflowDiagnosis

    seen = []
    monkeypatch.setattr(OverflowDiagnosis, "after_skip", lambda _, record: seen.append(record.step))
    with open_small_trainer() as trainer:
        run(trainer, {2, 3, 4})
    assert seen == [2, 3, 4]


def test_finite_gradients_whose_norm_overflows(open_small_trainer):
    with open_small_trainer(*SHARDED) as trainer:
        _, log = run(trainer, {1, 2, 3}, -1e30)
    assert "their norm overflowed" in log
    assert "The largest is that of decoder.layers.0.mlp.linear_fc1.weight, which rank 0 holds" in log


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_weight_is_named_while_the_scale_is_still_high(open_small_trainer):
    with open_small_trainer("trainer.precision=16") as trainer:
        trainer.model.decoder.layers[0].mlp.linear_fc2.bias.data[0] = math.nan
        _, log = run(trainer, ())
    assert "In step 3," in log
    assert "from the input on: decoder.layers.0.mlp.linear_fc2.bias.\n" in log
    assert "forward pass: on rank 0, first in the output of decoder.layers.0.mlp.linear_fc2." in log


def spoil_activations(config):
    with opened(config) as trainer:
        if dist.get_rank() == 1:
            mlp = trainer.model.decoder.layers[1].mlp
            mlp.register_forward_pre_hook(lambda _, inputs: inputs[0] * math.inf)
        return run(trainer, ())[1]


def test_a_fault_of_the_forward_pass_is_traced_to_its_stage_and_its_copy(ranks):
    sizes = ("model.num_layers=4", "model.global_batch_size=8", "trainer.max_steps=3")
    log, *_ = ranks.run(4, spoil_activations, small_config(*Layout(pipeline=2, data=2).overrides, *sizes))
    assert "on rank 1, first in the output of decoder.layers.1.mlp.linear_fc1." in log
