"""`save_state` and `load_state`, with sharded state and split models."""

from pathlib import Path

import pytest
import torch

from nemo_optim import GradScaler
from tests.integrations.accelerate_jobs import KINDS, Job, launched, make_groups
from tests.support.targets import assert_same, snapshot

RELEASED = Path(__file__).parents[1] / "fixtures/format1-accelerate"


@launched()
def resume(kind, tensor_size, dtype, folder):
    groups = make_groups(tensor_size)

    def start(seed):
        return Job(kind, groups, GradScaler("cpu", 64.0, growth_interval=2, hysteresis=2), dtype, seed)

    def outcome(job):
        job.norms = []
        job.epoch(overflows=[0])
        return (
            snapshot(job.optimizer),
            job.norms,
            job.optimizer.scaler.get_scale(),
            job.schedule.get_last_lr(),
        )

    first = start(0).epoch(overflows=[2])
    first.accelerator.save_state(folder)
    first.accelerator.wait_for_everyone()
    expected, second = outcome(first), start(5)
    second.accelerator.load_state(folder)
    assert_same(outcome(second), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "tensor_size", "dtype"), [(2, 1, torch.bfloat16), (2, 2, torch.float16), (4, 2, torch.bfloat16)]
)
def test_a_resume_is_exact(ranks, tmp_path, kind, size, tensor_size, dtype):
    ranks.run(size, resume, kind, tensor_size, dtype, tmp_path)


def test_a_resume_with_muon_is_exact(ranks, tmp_path):
    ranks.run(2, resume, "muon", 1, torch.float16, tmp_path)


@launched()
def save(kind, tensor_size, folder):
    job = Job(kind, make_groups(tensor_size)).epoch()
    job.accelerator.save_state(folder)
    return snapshot(job.optimizer)


@launched()
def load(kind, tensor_size, folder, refusal=None):
    job = Job(kind, make_groups(tensor_size), seed=5)
    if refusal is None:
        job.accelerator.load_state(folder)
    else:
        with pytest.raises(ValueError, match=refusal):
            job.accelerator.load_state(folder)
    return snapshot(job.optimizer)


def test_a_checkpoint_moves_to_other_data_parallel_sizes_only(ranks, tmp_path):
    whole, split = tmp_path / "whole", tmp_path / "split"
    saved = ranks.run(2, save, "distributed", 1, whole)
    assert_same(load("fused", 1, whole), saved[0])
    saved = ranks.run(4, save, "distributed", 2, split)
    assert_same(ranks.run(2, load, "distributed", 2, split), saved[:2])
    load("fused", 1, split, "split over ranks")
    with launched(), pytest.raises(ValueError, match="Use load_state"):
        Job("fused").optimizer.load_state_dict(torch.load(split / "optimizer.bin"))
    ranks.run(2, load, "fused", 2, whole, "not split over 2")
    ranks.run(4, save, "fused", 4, split)
    ranks.run(2, load, "fused", 2, split, "'model-parallel ranks': 4.*'model-parallel ranks': 2")


@launched()
def continue_from_released_files(kind):
    job = Job(kind, make_groups(2), GradScaler("cpu"), torch.bfloat16, seed=5)
    job.accelerator.load_state(RELEASED / kind)
    job.accelerator.backward(sum(param.square().sum() for param in job.block.parameters()))
    job.optimizer.step()
    return snapshot(job.optimizer) | {"scaler": job.optimizer.scaler.state_dict()}


@pytest.mark.parametrize("kind", ["fused", "distributed"])
def test_the_released_files_of_a_split_model_continue(ranks, kind):
    expected = torch.load(RELEASED / "next_step.pt")[kind]
    for actual, saved in zip(ranks.run(2, continue_from_released_files, kind), expected, strict=True):
        assert actual.pop("scaler") == saved.pop("scaler")
        assert_same(actual, saved)
