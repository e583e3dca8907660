"""bf16 and 8-bit moments on FSDP's and DTensor's shards, and through DCP."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_optim import MegatronFusedAdam
from nemo_optim.optimizers.moments import widened
from tests.fsdp.test_checkpoints import load, restore, save
from tests.support.meshes import FULL, MAX_NORM, SETTINGS, Run, line
from tests.support.targets import assert_same

pytestmark = pytest.mark.slow


def narrow_run(layout, dtype, seed=0):
    run = Run(layout, seed=seed)
    run.optimizer = MegatronFusedAdam(run.model.parameters(), **SETTINGS, max_norm=MAX_NORM, dtype=dtype)
    return run


def close(state, expected, share):
    for name, entry in expected.items():
        for key in ("exp_avg", "exp_avg_sq"):
            actual, wanted = widened(state[name])[key], widened(entry)[key]
            assert (actual - wanted).abs().max() <= share * wanted.abs().max(), (name, key)


def train_and_resume(folder, layout, dtype, flatten):
    first = narrow_run(layout, dtype).train(range(2))
    close(first.state(), narrow_run(layout, "fp32").train(range(2)).state(), 0.04)
    save(first, folder, flatten_optimizer_state_dict=flatten)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The saved moments")
        second = load(narrow_run(layout, dtype, seed=1), folder, flatten_optimizer_state_dict=flatten)
    assert_same(second.train([2, 3]).snapshot(), first.train([2, 3]).snapshot())


@pytest.mark.parametrize(
    ("layout", "size", "dtype", "flatten"),
    [
        ("fsdp2", 2, "bf16", False),
        ("fsdp2", 2, "uint8", True),
        ("fsdp2+tp", 4, "uint8", False),
    ],
)
def test_shards_train_as_in_fp32_and_resume_exactly(ranks, tmp_path, layout, size, dtype, flatten):
    ranks.run(size, train_and_resume, tmp_path, layout, dtype, flatten)


def resume_under_fsdp1():
    first, second = (
        narrow_run("fsdp1 orig", "uint8").train(range(2)),
        narrow_run("fsdp1 orig", "uint8", seed=1),
    )
    weights, state = copy.deepcopy(get_state_dict(first.model, first.optimizer, options=FULL))
    restore(second, weights, state, full_state_dict=True)
    assert_same(second.train([2]).snapshot(), first.train([2]).snapshot())


def test_fsdp1_resumes_exactly_from_its_fp32_state_dict(ranks):
    ranks.run(2, resume_under_fsdp1)


def train_and_save(folder):
    save(run := narrow_run("fsdp2", "uint8").train(range(2)), folder)
    return run.snapshot()


def load_files(folder, saved):
    with pytest.warns(UserWarning, match="at most one more rounding"):
        run = load(narrow_run("fsdp2", "uint8", seed=1), folder)
    close(run.state(), saved[1], 1 / 127)


def load_full_state(layout, saved):
    run = narrow_run(layout, "uint8", seed=1)
    state = get_optimizer_state_dict(run.model, run.optimizer, options=FULL) | {"state": saved[1]}
    with warnings.catch_warnings(action="ignore"):
        restore(run, saved[0], state, full_state_dict=True)
    close(run.state(), saved[1], 1 / 127)
    unsharded = narrow_run("plain", "uint8").train([0])
    with warnings.catch_warnings(action="ignore"):
        run.optimizer.load_state_dict(unsharded.optimizer.state_dict())
    close(run.state(), unsharded.state(), 1 / 127)


def test_8_bit_state_moves_to_other_layouts_with_one_rounding(ranks, tmp_path):
    saved = ranks.run(3, train_and_save, tmp_path)[0]
    ranks.run(2, load_files, tmp_path, saved)
    for size, layout in [(2, "fsdp2"), (1, "plain")]:
        ranks.run(size, load_full_state, layout, saved)


def move_whole_blocks(folder, dim, saves):
    """Where every shard's rows are whole blocks, the file has one scale for each, and nothing is rounded."""
    torch.manual_seed(0)
    weight, grad = (distribute_tensor(torch.randn(7, 128), line(), [Shard(dim)]) for _ in range(2))
    model = torch.nn.ParameterList([weight])
    optimizer = MegatronFusedAdam(model.parameters(), dtype="uint8")
    if saves:
        model[0].grad = grad
        optimizer.step()
    state = get_optimizer_state_dict(model, optimizer)
    assert state["state"]["0"]["exp_avg_scales"].shape == (7, 4)
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder)
    with warnings.catch_warnings(action="error"):
        set_optimizer_state_dict(model, optimizer, state)
    dist.barrier()
    return get_optimizer_state_dict(model, optimizer, options=FULL)["state"]


def test_whole_blocks_stay_small_and_exact_at_any_layout(ranks, tmp_path):
    saved = ranks.run(3, move_whole_blocks, tmp_path, 0, True)[0]
    assert saved["0"]["exp_avg_codes"].any()
    assert_same(ranks.run(2, move_whole_blocks, tmp_path, 1, False)[0], saved)


def stepped_weight(shape, dim):
    """bf16 weights have a master, which torch shards whatever becomes of the moments."""
    torch.manual_seed(0)
    weight, grad = torch.randn(shape).bfloat16(), torch.randn(shape).mul(2).exp().bfloat16()
    if dim is not None:
        weight, grad = (distribute_tensor(tensor, line(), [Shard(dim)]) for tensor in (weight, grad))
    model = torch.nn.ParameterList([weight])
    model[0].grad = grad
    optimizer = MegatronFusedAdam(model, dtype="uint8", backend="torch", store_param_remainders=False)
    optimizer.step()
    return model, optimizer


def split_scales_of_another_grid():
    for shape, old, new in [((6, 20), None, 0), ((100,), None, 0), ((2, 48), 0, 1), ((4, 24), 1, 0)]:
        saved = get_optimizer_state_dict(*stepped_weight(shape, old), options=FULL)
        model, optimizer = stepped_weight(shape, new)
        optimizer.step()
        with warnings.catch_warnings(action="ignore"):
            set_optimizer_state_dict(model, optimizer, copy.deepcopy(saved), options=FULL)
        close(get_optimizer_state_dict(model, optimizer, options=FULL)["state"], saved["state"], 1 / 127)


def test_a_full_state_dict_loads_where_torch_splits_its_scales_apart_from_their_codes(ranks):
    ranks.run(2, split_scales_of_another_grid)
