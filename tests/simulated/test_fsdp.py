"""FSDP on two ranks whose group takes neither host tensors nor int16."""

import pytest
import torch

from nemo_optim import GradScaler
from tests.fsdp import test_checkpoints as checkpoints
from tests.fsdp.test_layouts import follow_one_process
from tests.fsdp.test_other_sharders import step_under_zero
from tests.fsdp.test_scalers import overflow_on_one_rank
from tests.support.meshes import Run, cases
from tests.support.simulated_cuda import current

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    ("layout", "kind", "backend"),
    cases(
        [("fsdp2", "fused", "triton")],
        [
            ("fsdp2", "wrapped", "triton"),
            ("tp", "fused", "triton"),
            ("fsdp1 orig", "fused", "triton"),
            ("offload", "fused", "numba"),
            ("fsdp1 offload", "fused", "numba"),
        ],
    ),
)
def test_a_layout_follows_one_process(ranks, layout, kind, backend):
    results = ranks.run_on_simulated_cuda(2, follow_one_process, layout, kind, torch.bfloat16, "cuda")
    assert results == [backend] * 2


def cost_of_a_step(layout):
    run, scaler, cuda = Run(layout, dtype=torch.bfloat16, device="cuda"), GradScaler("cuda"), current()
    scaler.scale(run.loss(0)).backward()
    cuda.collectives.clear()
    with cuda.count_syncs() as syncs:  # the first step too, which makes the state
        scaler.step(run.optimizer)
        scaler.update()
    return list(syncs), dict(cuda.collectives), cuda.launches["update"]


@pytest.mark.parametrize("layout", ["fsdp2", "fsdp1 flat"])
def test_a_step_takes_one_all_reduce_and_one_update_and_never_waits_for_the_device(ranks, layout):
    assert ranks.run_on_simulated_cuda(2, cost_of_a_step, layout) == [([], {"allreduce_": 1}, 1)] * 2


def test_the_scaler_on_the_device_serves_offloaded_gradients(ranks):
    ranks.run_on_simulated_cuda(2, overflow_on_one_rank, "offload", "fused", "ours", True, "cuda")


@pytest.mark.parametrize(
    ("layout", "move"),
    cases(
        [("fsdp1 flat", checkpoints.move_by_data)],
        [("fsdp2", checkpoints.move_by_assignment), ("fsdp2", checkpoints.move_by_data)],
    ),
)
def test_a_host_moves_the_state_to_the_cpu_and_back(ranks, layout, move):
    ranks.run_on_simulated_cuda(2, checkpoints.offload_between_steps, layout, "fused", move, "cuda")


def test_a_full_state_dict_is_broadcast(ranks):
    ranks.run_on_simulated_cuda(2, checkpoints.resume_from_full_state, "fsdp2", "fused", "cuda")


def test_a_rank_that_zero_gives_no_parameter_still_joins_the_norm(ranks):
    ranks.run_on_simulated_cuda(3, step_under_zero, "fused", 0.5, "cuda")
