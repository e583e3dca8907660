"""Tensor, sequence, pipeline and data parallelism on real ranks, against one process."""

import math
import os
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist

from tests.training.small import Layout, opened, small_config

FUSED = ("optim=megatron_fused_adam",)
SHARDED = ("optim=distributed_fused_adam", "optim.bucket_cap_mb=0.01")
both_optimizers = pytest.mark.parametrize("optim", [FUSED, SHARDED], ids=["fused", "sharded"])
many_ranks = pytest.mark.skipif(
    not os.environ.get("NEMO_OPTIM_MANY_RANKS"),
    reason="set NEMO_OPTIM_MANY_RANKS=1 for more layouts, of up to 12 ranks",
)
TP_PP, TP_DP, PP_DP = Layout(tensor=2, pipeline=2), Layout(tensor=2, data=2), Layout(pipeline=2, data=2)
SP_PP, SP_DP = replace(TP_PP, sequence=True), replace(TP_DP, sequence=True)
DROPOUT = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
RECIPE = (
    "model.num_layers=2",
    "model.micro_batch_size=2",
    "model.global_batch_size=12",  # Even three data-parallel ranks accumulate.
    "optim.lr=3e-3",
    "trainer.gradient_clip_val=0.25",
    "trainer.max_steps=10",
    "trainer.limit_val_batches=1",
)


def on_ranks(ranks, layout, function, *overrides):
    return ranks.run(layout.size, function, small_config(*RECIPE, *layout.overrides, *overrides))


def shards(model):
    """This rank's weights, each under its name and its place in the whole model."""
    return {
        (shard.key, shard.global_shape, tuple(map(int, shard.global_offset))): shard.data.detach().clone()
        for shard in model.sharded_state_dict().values()
        if hasattr(shard, "global_slice")
    }


def assemble(per_rank):
    """The whole model's weights. Fails if two ranks hold different copies of a part."""
    copies, whole = defaultdict(list), {}
    for weights in per_rank:
        for place, weight in weights.items():
            copies[place].append(weight)
    for (key, shape, offset), (first, *others) in copies.items():
        assert all(torch.equal(first, other) for other in others), f"copies of {key} differ"
        sizes = (1,) * (len(shape) - first.dim()) + first.shape
        where = tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))
        whole.setdefault(key, torch.full(shape, math.nan))[where] = first
    return whole


def train(config):
    with opened(config) as trainer:
        return shards(trainer.model), list(trainer.steps()), shards(trainer.model)


@cache
def one_process(ranks, *overrides):
    ((initial, records, _),) = on_ranks(ranks, Layout(), train, *overrides)
    return assemble([initial]), records


def curves(records):
    return {
        "loss": [record.loss for record in records] + [records[-1].val_loss],
        "grad_norm": [record.grad_norm for record in records],
    }


def check_against_one_process(results, expected, tolerance):
    _, records, final = zip(*results, strict=True)
    assert not any(record.skipped for record in records[0])
    assert all(curves(own) == curves(records[0]) for own in records)
    assemble(final)
    for name, values in curves(records[0]).items():
        error = max(abs(got / want - 1) for got, want in zip(values, curves(expected)[name], strict=True))
        print(f"largest relative error of {name}: {error:.1e}")
        assert values == pytest.approx(curves(expected)[name], rel=tolerance)


@both_optimizers
@pytest.mark.parametrize(
    "layout",
    [
        TP_PP,
        TP_DP,
        PP_DP,
        Layout(data=2),
        Layout(data=3),
        Layout(tensor=2),
        Layout(tensor=2, sequence=True),
        Layout(pipeline=2),
        pytest.param(Layout(tensor=2, pipeline=2, data=2), marks=many_ranks),
        # The order of a sum matters from three terms on, so only these can part the tied embedding's copies.
        Layout(pipeline=2, data=3),
        pytest.param(Layout(tensor=2, pipeline=2, data=3, sequence=True), marks=many_ranks),
    ],
    ids=str,
)
def test_fp32_follows_one_process(ranks, layout, optim):
    results = on_ranks(ranks, layout, train, *optim)
    weights, expected = one_process(ranks)
    assert min(curves(expected)["grad_norm"]) > 0.25, "the clip must be active"
    torch.testing.assert_close(assemble([initial for initial, _, _ in results]), weights, rtol=0, atol=0)
    check_against_one_process(results, expected, 1e-4)


@both_optimizers
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        (Layout(pipeline=3), "model.num_layers=3"),
        pytest.param(Layout(tensor=4, sequence=True), "model.num_layers=1", marks=many_ranks),
        (PP_DP, "model.micro_batch_size=6"),
    ],
    ids=["a middle stage", "one head per rank", "no accumulation"],
)
def test_other_shapes_follow_one_process(ranks, layout, shape, optim):
    results = on_ranks(ranks, layout, train, shape, *optim)
    check_against_one_process(results, one_process(ranks, shape)[1], 1e-4)


@pytest.mark.parametrize("layout", [SP_PP, SP_DP], ids=str)
def test_a_wrapped_optimizer_follows_one_process(ranks, layout):
    results = on_ranks(ranks, layout, train, "optim=adamw")
    check_against_one_process(results, one_process(ranks)[1], 1e-4)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (PP_DP, "optim.overlap_param_sync=true optim.overlap_grad_sync=false"),
        (SP_DP, "optim.overlap_param_sync=true optim.offload_fraction=0.5"),
        (PP_DP, "trainer.reduce_grads=per_micro_batch"),
        (Layout(data=3), "trainer.reduce_grads=per_micro_batch optim.distributed_size=1"),
    ],
    ids=str,
)
def test_the_sharded_optimizers_options_change_nothing(ranks, layout, options):
    results = on_ranks(ranks, layout, train, *SHARDED, *options.split())
    check_against_one_process(results, one_process(ranks)[1], 1e-4)


@pytest.mark.parametrize("layout", [SP_DP, PP_DP], ids=str)
def test_copies_stay_equal_with_16_bit_moments(ranks, layout):
    options = ("trainer.precision=bf16", "model.micro_batch_size=3")
    results = on_ranks(
        ranks, layout, train, *options, *SHARDED, "optim.dtype=bf16", "optim.grad_sync_dtype=bf16"
    )
    check_against_one_process(results, one_process(ranks, *options)[1], 2e-2)


@both_optimizers
@pytest.mark.parametrize(
    "layout",
    [TP_PP, TP_DP, pytest.param(SP_DP, marks=many_ranks), pytest.param(PP_DP, marks=many_ranks)],
    ids=str,
)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("16", 3e-3)])
def test_16_bit_trains(ranks, layout, optim, precision, tolerance):
    options = (f"trainer.precision={precision}", "model.micro_batch_size=3")
    results = on_ranks(ranks, layout, train, *options, *optim)
    records = results[0][1]
    assert records[-1].val_loss < records[0].loss - 0.5
    check_against_one_process(results, one_process(ranks, *options)[1], tolerance)


@both_optimizers
@pytest.mark.parametrize(
    ("layout", "precision"),
    [(TP_DP, "16"), (SP_PP, "bf16"), (SP_DP, "32")],
    ids=str,
)
def test_replicas_stay_equal_with_dropout_and_accumulation(ranks, layout, precision, optim):
    options = (f"trainer.precision={precision}", "trainer.max_steps=4")
    initial, _, final = zip(*on_ranks(ranks, layout, train, *options, *DROPOUT, *optim), strict=True)
    before, after = assemble(initial), assemble(final)
    assert [key for key in before if "bias" in key and torch.equal(before[key], after[key])] == []


def unsharded_gradients(config):
    with opened(config) as trainer:
        trainer.step()
        named = trainer.model.named_parameters()
        return {name for name, p in named if p.grad is not None or hasattr(p, "main_grad")}


def test_the_sharded_optimizer_keeps_no_unsharded_gradient_but_the_tied_one(ranks):
    first, _, last, _ = on_ranks(ranks, PP_DP, unsharded_gradients, *SHARDED, "trainer.precision=bf16")
    assert (first, last) == ({"embedding.word_embeddings.weight"}, {"output_layer.weight"})


def same_input_twice(config):
    with opened(config) as trainer, torch.no_grad():
        tokens = torch.arange(16).expand(2, 16)
        return [trainer.model.train(mode)(tokens, tokens, None) for mode in (False, True)]


@pytest.mark.parametrize("dropout", DROPOUT)
def test_data_parallel_ranks_draw_their_own_masks(ranks, dropout):
    plain, dropped = zip(*on_ranks(ranks, Layout(data=2), same_input_twice, dropout), strict=True)
    assert torch.equal(*plain)
    assert not torch.equal(*dropped)


def draw_from_both_streams(config):
    with opened(config):
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        whole = torch.rand(()).item()
        with get_cuda_rng_tracker().fork():
            return whole, torch.rand(()).item()


def test_only_tensor_ranks_share_a_stream_and_only_for_whole_activations(ranks):
    whole, split = zip(*on_ranks(ranks, Layout(tensor=2, pipeline=2), draw_from_both_streams), strict=True)
    assert whole[0] == whole[1] != whole[2] == whole[3]
    assert len(set(split)) == 4


def overflow_on_each_rank_in_turn(config):
    """Odd steps are clean. Each even one has an inf on one rank, in a shard or in a replica."""
    with opened(config) as trainer:
        layer = trainer.model.decoder.layers[0]
        params = (layer.mlp.linear_fc1.weight, layer.input_layernorm.weight)
        victims = [(rank, param) for rank in range(dist.get_world_size()) for param in params]
        records = []
        for rank, param in victims:
            records.append(trainer.step())
            hook = param.register_hook(lambda grad, r=rank: grad + math.inf if r == dist.get_rank() else grad)
            records.append(trainer.step())
            hook.remove()
        trainer.validate()
        return [(record.skipped, record.loss_scale) for record in records], shards(trainer.model)


@both_optimizers
@pytest.mark.parametrize("layout", [TP_PP, SP_DP], ids=str)
def test_an_inf_on_one_rank_makes_all_skip(ranks, layout, optim):
    options = ("trainer.precision=16", "scaler.hysteresis=1", "model.global_batch_size=8")
    results = on_ranks(ranks, layout, overflow_on_each_rank_in_turn, *options, *optim)
    expected = [(skipped, 2.0 ** (16 - turn)) for turn in range(8) for skipped in (False, True)]
    assert [steps for steps, _ in results] == [expected] * 4
    assert all(weight.isfinite().all() for weight in assemble([final for _, final in results]).values())
