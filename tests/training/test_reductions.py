"""When the trainer reduces gradients: how often, beside which backward pass, and by what rule."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nemo_optim.training.errors import ConfigError
from scripts.benchmark_scaling import Operations, count_operations, fake_world
from tests.training.small import Layout, small_config
from tests.training.test_layouts import FUSED, SHARDED, on_ranks, opened


def on_fake_ranks(micro_batches, *overrides):
    return opened(small_config(f"model.global_batch_size={8 * 4 * micro_batches}", *overrides))


def collectives(micro_batches, *overrides):
    with fake_world(8), on_fake_ranks(micro_batches, *overrides) as trainer:
        return count_operations(trainer.step).collectives


@pytest.mark.parametrize("optim", [FUSED, SHARDED], ids=["fused", "sharded"])
def test_reductions_do_not_grow_with_the_micro_batches(optim):
    options = (*optim, "trainer.precision=bf16")
    assert collectives(4, *options) == collectives(1, *options)


def test_the_setting_can_ask_for_a_reduction_in_every_micro_batch():
    once, each = (
        collectives(4, *SHARDED, f"trainer.reduce_grads={choice}")["reduce_scatter_base"]
        for choice in ("per_step", "per_micro_batch")
    )
    assert each == 4 * once > 0


def test_overlapped_gathers_are_paced():
    with fake_world(8), on_fake_ranks(1, *SHARDED, "optim.overlap_param_sync=true") as trainer:
        with Operations() as operations:
            trainer.step()
            assert operations.collectives["allgather_base"] == 2
            trainer.state.wait_for_params()
        assert operations.collectives["allgather_base"] == operations.collectives["reduce_scatter_base"] > 2


def events_of_a_step(config):
    """A `b` when a backward pass reaches this stage's first layer, and an `r` for each reduction."""
    from nemo_optim.parallel import gradients, overlap, slices

    events = []

    def noting(function):
        return lambda *args: (events.append("r"), function(*args))[1]

    with (
        opened(config) as trainer,
        patch.object(overlap, "BUCKET_CAP_MB", 0.01),
        patch.object(gradients, "_Reduction", noting(gradients._Reduction)),
        patch.object(slices, "start_reduce", noting(slices.start_reduce)),
    ):
        trainer.step()
        events.clear()
        trainer.model.decoder.layers[0].input_layernorm.weight.register_hook(lambda _: events.append("b"))
        trainer.step()
    return "".join(events)


@pytest.mark.parametrize("optim", [FUSED, SHARDED], ids=["fused", "sharded"])
def test_the_one_reduction_overlaps_the_last_backward_pass(ranks, optim):
    for events in on_ranks(ranks, Layout(data=2), events_of_a_step, *optim):
        assert events.startswith("bbrr")
        assert events.count("b") == 3


@pytest.mark.parametrize("optim", [FUSED, SHARDED], ids=["fused", "sharded"])
def test_a_later_stage_hands_its_gradient_back_before_it_reduces(ranks, optim):
    first, _, last, _ = on_ranks(ranks, Layout(pipeline=2, data=2), events_of_a_step, *optim)
    assert first.startswith("bbr")
    assert last.startswith("bbbr")


def decide_with_little_memory_on_one_rank(config):
    from nemo_optim.training.models import memory

    small = 2**19 if dist.get_rank() == 1 else 2**40  # enough for the model, with sharded gradients
    with patch.object(memory, "device_bytes", lambda *_: small), opened(config) as trainer:
        return trainer.gradients.per_step


@pytest.mark.parametrize(("choice", "per_step"), [("auto", False), ("per_step", True)])
def test_all_ranks_follow_the_one_without_room(ranks, choice, per_step):
    options = (*SHARDED, f"trainer.reduce_grads={choice}")
    assert on_ranks(ranks, Layout(data=2), decide_with_little_memory_on_one_rank, *options) == [per_step] * 2


def test_the_rule_is_the_documented_one():
    with fake_world(8), on_fake_ranks(2, *SHARDED, "trainer.precision=bf16") as trainer:
        from nemo_optim.training.models import memory

        parameters, tokens = sum(param.numel() for param in trainer.model.parameters()), 4 * 16
        loss = tokens * 256 * (2 + 4) + 256 * 32 * 4
        needed = parameters * (2 + 4 + (4 + 12) / 8) + tokens * 17 * 32 * 2 + loss
        for room, fits in ((needed / 0.75 + 1, True), (needed / 0.75 - 1, False)):
            with patch.object(memory, "device_bytes", return_value=room):
                assert (
                    memory.unsharded_gradients_fit(trainer.config, trainer.model, trainer.optimizer) == fits
                )
    assert memory.device_bytes(torch.device("cpu"), 2) == memory.device_bytes(torch.device("cpu"), 1) // 2


def test_a_setting_that_cannot_be_followed_is_refused_or_named(train):
    assert "Use auto, per_step, per_micro_batch" in train("trainer.reduce_grads=once", code=1).err
    assert "has no effect" in train("trainer.reduce_grads=per_micro_batch", "trainer.max_steps=1").err
    options = (*SHARDED, "trainer.reduce_grads=per_micro_batch", "optim.overlap_grad_sync=false")
    with (
        fake_world(8),
        pytest.raises(ConfigError, match="overlap_grad_sync=false"),
        on_fake_ranks(2, *options),
    ):
        pass
