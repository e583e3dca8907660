"""Checkpoints in Megatron's formats, between our optimizer and its own, with megatron-core's real files."""

import copy
from dataclasses import replace

import pytest
import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values

from nemo_optim.integrations.megatron import get_megatron_optimizer
from tests.integrations.megatron_support import (
    Case,
    Job,
    Oracle,
    as_with_transformer_engine,
    assert_same,
    on_cpu,
    stock,
    values,
)
from tests.support.oracle import close

EXPERTS = {"experts": 2, "kinds": ("tied", "norm", "column", "expert")}
FORMATS = [
    (Case("fp32", sharded=False), "torch_dist"),
    (Case("fp32", sharded=False, **EXPERTS), "torch"),
    (Case(sharded=False), "torch_dist"),
    (Case("fp16", sharded=False), "torch"),
    (Case(**EXPERTS), "dp_reshardable"),
    (Case("fp16"), "fully_reshardable"),
    (Case("fp32"), "dp_zero_gather_scatter"),
    (Case(), "torch"),
]
OVERFLOWS = {2: (1, "norm"), 3: (0, "norm")}
"""The checkpoint falls between these, so an fp16 run backs off only if the scaler's state was saved."""


def train(job, steps):
    """Overflows are left out in bf16 and fp32, where Megatron's own optimizer would step on them."""
    overflows = OVERFLOWS if job.case.dtype == "fp16" else {}
    return [job.step(step, overflows.get(step)) for step in steps]


@on_cpu
def resume(case, sharding, folder):
    job = Job(case)
    train(job, range(3))
    job.save(folder, sharding)
    expected = train(job, range(3, 6)), job.snapshot()
    for steps_before in (0, 1):
        job = Job(case)
        train(job, range(steps_before))
        job.load(folder, sharding)
        assert train(job, range(3, 6)) == expected[0]
        assert_same(job.snapshot(), expected[1])


@pytest.mark.parametrize(
    ("case", "sharding"),
    [
        *FORMATS,
        (Case(sharded=False, kinds=("router", "norm", "column")), "torch_dist"),
        (Case(kinds=("router", "norm", "column")), "dp_reshardable"),
        (Case(kinds=("norm",)), "fully_reshardable"),  # Rank 1's slice is only padding.
        (Case(pipeline=2, frozen_stage=0, kinds=("norm",)), "fully_reshardable"),
        (Case(sharded=False, pipeline=2, frozen_stage=0, kinds=("norm",)), "torch_dist"),
        (Case(config={"use_precision_aware_optimizer": True}), "dp_reshardable"),
        (Case(config={"use_precision_aware_optimizer": True}), "torch"),
    ],
    ids=str,
)
def test_a_resume_is_bit_exact(ranks, tmp_path, case, sharding):
    ranks.run(2, resume, case, sharding, tmp_path / "saved")


def there_and_back(case, sharding, folder):
    """Stock, then ours, then stock, then ours. The state at the end is that of one straight run."""
    builders, job = [stock, get_megatron_optimizer] * 2, None
    for turn, (build, steps) in enumerate(zip(builders, ([0], [1, 2], [3, 4], [5]), strict=True)):
        if job:
            job.save(folder / str(turn), sharding)
        job = Job(case, build).load(folder / str(turn), sharding) if job else Job(case, build)
        train(job, steps)
    oracle = Oracle(job)
    for step in range(6):
        if case.dtype != "fp16" or step not in OVERFLOWS:
            oracle.step(step)
    oracle.check_state()
    assert job.optimizer.get_loss_scale() == (512 if case.dtype == "fp16" else 1)


@on_cpu
def with_torchs_adam(*args):
    there_and_back(*args)


@on_cpu
def with_step_counts_in_groups(*args):
    as_with_transformer_engine(lambda: there_and_back(*args))


@pytest.mark.parametrize(("case", "sharding"), FORMATS, ids=str)
def test_a_run_goes_from_stock_to_ours_and_back(ranks, tmp_path, case, sharding):
    ranks.run(2, with_torchs_adam, case, sharding, tmp_path)


@pytest.mark.parametrize(("case", "sharding"), [FORMATS[2], FORMATS[4]], ids=str)
def test_the_same_with_state_laid_out_as_transformer_engines(ranks, tmp_path, case, sharding):
    ranks.run(2, with_step_counts_in_groups, case, sharding, tmp_path)


@on_cpu
def save_or_load(case, sharding, folder, loads):
    job = Job(case)
    job.gradient = lambda name, step: values(name, step)  # the same on every rank
    if loads:
        job.load(folder, sharding)
    else:
        train(job, range(2))
        job.save(folder, sharding)
    return train(job, range(2, 4)), job.weights()


@pytest.mark.parametrize("sharding", ["dp_reshardable", "fully_reshardable"])
def test_a_checkpoint_from_two_ranks_continues_on_one(ranks, tmp_path, sharding):
    case = Case(config={"clip_grad": 0.0})
    (results, weights), _ = ranks.run(2, save_or_load, case, sharding, tmp_path / "saved", False)
    ((found, loaded),) = ranks.run(1, save_or_load, case, sharding, tmp_path / "saved", True)
    assert [norm for _, norm, _ in found] == pytest.approx([norm for _, norm, _ in results])
    assert_same(loaded, weights)


@on_cpu
def load_before_the_weights(case):
    job = Job(case)
    train(job, range(2))
    weights, state = job.weights(), copy.deepcopy(job.optimizer.state_dict())
    train(job, [4])
    expected, job = job.snapshot(), Job(case)
    job.optimizer.load_state_dict(state)
    job.set_weights(weights)
    train(job, [4])
    assert_same(job.snapshot(), expected)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_optimizer_may_be_loaded_before_the_model(ranks, dtype):
    ranks.run(1, load_before_the_weights, Case(dtype, sharded=False))


@on_cpu
def load_what_does_not_fit():
    job = Job(Case(sharded=False, kinds=("norm", "expert")))
    job.step(0)
    state = copy.deepcopy(job.optimizer.state_dict())
    job.step(1)
    before = job.snapshot()
    state[1]["optimizer"]["state"][0]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match=r"'expert_0_0_0.weight'.*\(3,\).*Nothing was loaded"):
        job.optimizer.load_state_dict(state)
    state[0]["fp32_from_fp16_params"] = []
    with pytest.raises(ValueError, match="0 master weights, but this rank has 1"):
        job.optimizer.load_state_dict(state)
    assert_same(job.snapshot(), before)


def test_a_state_dict_of_other_shapes_is_refused_before_any_part_changes(ranks):
    ranks.run(1, load_what_does_not_fit)


@on_cpu
def load_state_from_before_the_first_step(folder):
    case = Case(sharded=False)
    Job(case, stock).save(folder, "torch")
    job = Job(case)
    job.step(5)
    job.load(folder, "torch").step(0)
    oracle = Oracle(job)
    oracle.step(0)
    oracle.check_state()


def test_stocks_state_from_before_the_first_step_loads(ranks, tmp_path):
    ranks.run(1, load_state_from_before_the_first_step, tmp_path)


@on_cpu
def read_saved_masters(case):
    job = Job(case)
    oracle = Oracle(job)
    job.step(0), oracle.step(0)
    (buckets,) = job.optimizer.chained_optimizers[0].get_parameter_state_dp_reshardable()[0].values()
    ((saved,),) = buckets
    weight, master = job.weights()["tied"].view(-1), saved["param"]
    if master.dtype == torch.int16:
        master = (weight.view(torch.int16).int() * 65536 + master).view(torch.float32)
    close(master, oracle.copies["tied"].view(-1))
    return saved["param"].dtype


def test_masters_are_saved_in_the_form_that_the_flags_give_transformer_engine(ranks):
    case = Case(kinds=("tied",))
    assert ranks.run(1, read_saved_masters, case) == [torch.float32]
    case = replace(case, config={"use_precision_aware_optimizer": True})
    assert ranks.run(1, read_saved_masters, case) == [torch.int16]
    for recipe, dtype in (("delayed", torch.int16), ("blockwise", torch.float32)):
        case = replace(case, config=case.config | {"fp8_recipe": recipe})
        assert ranks.run(1, read_saved_masters, case) == [dtype]


@on_cpu
def save_twice(case):
    job, saves = Job(case), []
    (part,) = job.optimizer.chained_optimizers
    for step in range(2):
        job.step(step)
        state = part.get_parameter_state_dp_reshardable() if case.sharded else part.state_dict()
        saves.append([leaf for leaf in nested_values(state) if torch.is_tensor(leaf) and leaf.is_cuda])
    assert saves[0]
    assert_same(*saves)


@pytest.mark.simulated
@pytest.mark.parametrize("sharded", [False, True])
def test_the_gpu_tensors_of_one_checkpoint_are_those_of_the_next(ranks, sharded):
    """The writer of --async-save --ckpt-assume-constant-structure saves the first ones every time."""
    ranks.run_on_simulated_cuda(1, save_twice, Case(sharded=sharded, kinds=("norm",)))


@on_cpu
def ask_for_fsdps_format():
    with pytest.raises(ValueError, match="--ckpt-format fsdp_dtensor"):
        Job(Case()).optimizer.sharded_state_dict({}, metadata={"distrib_optim_sharding_type": "fsdp_dtensor"})


def test_megatron_fsdps_format_is_refused(ranks):
    ranks.run(1, ask_for_fsdps_format)
