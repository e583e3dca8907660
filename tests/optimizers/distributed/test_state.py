"""State dicts: whole and sharded, across world sizes, and to and from other optimizers."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

from nemo_optim import MegatronFusedAdam
from tests.support.oracle import master_of
from tests.support.replicas import Job, backward, sharded
from tests.support.targets import CPU, FLOATS, assert_same, clones, run, snapshot


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def model():
    torch.manual_seed(0)
    return [param for dtype in FLOATS for param in CPU.params((13, 11), 2, dtype=dtype)]


def train(optimizer, params, seeds):
    for seed in seeds:
        backward(params, seed)
        optimizer.step()
        optimizer.zero_grad()


def resume(gather_on_root, options):
    params = model()
    params[0].requires_grad_(False)
    optimizer = sharded(params, max_norm=1.0, **options)
    train(optimizer, params, [0])
    params[0].requires_grad_()  # so that the layout is not the one that a new optimizer would choose
    train(optimizer, params, [1])
    weights, saved = through_a_file([clones(params), optimizer.state_dict(gather_on_root)])
    train(optimizer, params, [2, 3])

    others = [torch.nn.Parameter(torch.zeros_like(param)) for param in params]
    resumed = sharded(others, lr=5.0, max_norm=1.0, **options)
    resumed.load_state_dict(saved)
    for other, weight in zip(others, weights, strict=True):
        other.detach().copy_(weight)
    train(resumed, others, [2, 3])
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("gather_on_root", [None, False])
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bf16", "offload_fraction": 0.5, "overlap_param_sync": True}], ids=str
)
def test_resuming_is_exact(ranks, gather_on_root, options):
    ranks.run(3, resume, gather_on_root, options)


def pass_on(weights, saved, options):
    optimizer = sharded(weights, **options)
    optimizer.load_state_dict(saved)
    return optimizer.state_dict(gather_on_root=True)


def test_the_full_state_moves_between_sizes_and_optimizers(ranks):
    params = model()
    fused = MegatronFusedAdam(params)
    run(fused, params, [0])
    params[1].grad = None
    run(fused, params[2:], [1])
    saved = fused.state_dict()
    for size, options in [
        (3, {}),
        (2, {"store_param_remainders": False}),
        (4, {"bucket_cap_mb": 1}),
        (1, {}),
    ]:
        saved, *others = ranks.run(size, pass_on, params, saved, options)
        assert others == [None] * (size - 1)
        assert_same(saved["state"], fused.state_dict()["state"])
    copies = clones(params)
    back = MegatronFusedAdam(copies)
    back.load_state_dict(saved)
    run(back, copies, [2])
    run(fused, params, [2])
    assert_same(snapshot(back), snapshot(fused))


def change_form(remainders, capturable):
    job = Job(model(), store_param_remainders=remainders).run(range(2))
    saved = job.optimizer.state_dict()
    job.optimizer = sharded(job.params, store_param_remainders=not remainders, capturable=capturable)
    job.optimizer.load_state_dict(saved)
    job.oracle.subject = job.optimizer
    job.run([2])
    assert ("master" in job.optimizer.state_dict()["state"][4]) == remainders


@pytest.mark.parametrize("capturable", [True, False])
@pytest.mark.parametrize("remainders", [True, False])
def test_masters_move_between_their_two_forms(ranks, remainders, capturable):
    ranks.run(2, change_form, remainders, capturable)


def take_over(source):
    job = Job(CPU.params((13, 11), 2, dtype=torch.bfloat16), store_param_remainders=source == "apex")
    for seed in range(2):
        job.oracle.step(gradient=backward(job.params, seed).get)
        job.optimizer.zero_grad()
    saved, masters = copy.deepcopy(job.oracle.adam.state_dict()), job.oracle.copies
    for param, entry in zip(job.params, saved["state"].values(), strict=True):
        param.detach().copy_(masters[param])
        if source == "apex":
            entry["param"] = masters[param].float()
            del entry["step"]
    if source == "apex":
        saved["format"], saved["state"]["step"] = 2, 2
    else:
        job.oracle.adopt_weights(job.params)
    job.optimizer.load_state_dict(saved)
    assert master_of(job.params[0], job.optimizer.state_dict()["state"][0]).isfinite().all()
    job.run([2, 3])


@pytest.mark.parametrize("source", ["torch", "apex"])
def test_training_goes_on_as_it_would_have_there(ranks, source):
    ranks.run(2, take_over, source)


def fewer_elements_than_ranks():
    job = Job(CPU.params(2, dtype=torch.bfloat16), max_norm=0.1).run([0])
    for gather_on_root in (None, False):
        job.optimizer.load_state_dict(through_a_file(job.optimizer.state_dict(gather_on_root)))
        job.run([1])


def test_fewer_elements_than_ranks(ranks):
    ranks.run(4, fewer_elements_than_ranks)


def refuse_mismatches():
    job = Job(model()).run([0])
    before, shard, whole = (
        snapshot(job.optimizer),
        job.optimizer.state_dict(False),
        job.optimizer.state_dict(),
    )
    shards = [None, None]
    dist.all_gather_object(shards, shard)
    whole["state"][2]["exp_avg"] = torch.zeros(3)
    short = copy.deepcopy(shard)
    short["state"][2]["exp_avg"] = torch.zeros(999)
    other_layout = sharded(model())
    other_layout.init_params(list(other_layout.parameters())[:1])
    other_layout.init_params(list(other_layout.parameters())[4:5])
    for optimizer, saved, message in [
        (job.optimizer, shards[1 - dist.get_rank()], "saved with data-parallel rank"),
        (job.optimizer, whole, "parameter 2 of group 0"),
        (job.optimizer, short, "parameter 2 of group 0"),
        (sharded(model(), bucket_cap_mb=1), shard, "saved with bucket size"),
        (sharded(CPU.params(*[5] * 6)), shard, "parameter 0 of group 0"),
        (other_layout, shard, "another part of parameter"),
        (MegatronFusedAdam(model()), shard, "one rank's shard"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_same(snapshot(job.optimizer), before)
    fresh = Job(model(), overlap_grad_sync=False)
    if dist.get_rank() == 0:  # a refusal on one rank must leave it in step with the other
        with pytest.raises(ValueError, match="another part"):
            fresh.optimizer.load_state_dict(
                shard | {"shard": shard["shard"] | {"placed": [[0], [1, 2, 3, 4, 5]]}}
            )
    fresh.run([0])


def test_state_that_does_not_fit_changes_nothing(ranks):
    ranks.run(2, refuse_mismatches)


def file_sizes():
    layers = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 30, bias=False))
    optimizer = sharded(layers.parameters(), bucket_cap_mb=100, overlap_param_sync=True)
    train(optimizer, list(layers.parameters()), [0])
    files = io.BytesIO(), io.BytesIO()
    torch.save(layers[1].state_dict(), files[0])
    torch.save(optimizer.state_dict(gather_on_root=False), files[1])
    return [file.tell() for file in files]


def test_a_layer_and_a_shard_save_only_themselves(ranks):
    for layer, shard in ranks.run(2, file_sizes):
        assert layer == pytest.approx(300 * 30 * 4, rel=0.1)
        assert shard == pytest.approx(300 * 331 * 8 / 2, rel=0.1)
