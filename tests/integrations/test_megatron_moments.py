"""bf16 and 8-bit moments under megatron-core's real DDP and checkpoints, with no Transformer Engine."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.integrations.megatron_support import Case, Job, on_cpu
from tests.integrations.test_megatron_checkpoints import resume, save_twice, train

pytestmark = pytest.mark.slow
BYTES = {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.uint8}
MIXED = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.uint8}


@pytest.mark.parametrize(
    ("case", "sharding"),
    [
        (Case(config=BYTES), "fully_reshardable"),
        (Case(config=MIXED | {"use_precision_aware_optimizer": True}), "dp_reshardable"),
        (Case("fp16", sharded=False, config=BYTES), "torch_dist"),
    ],
    ids=str,
)
def test_a_resume_is_bit_exact(ranks, tmp_path, case, sharding):
    ranks.run(2, resume, case, sharding, tmp_path / "saved")


@pytest.mark.simulated
def test_widened_moments_are_saved_from_the_host(ranks):
    config = {"exp_avg_sq_dtype": torch.uint8}
    ranks.run_on_simulated_cuda(1, save_twice, Case(kinds=("norm",), config=config))


@on_cpu
def compare_with_fp32(case):
    jobs = Job(case), Job(replace(case, config={}))
    assert train(jobs[0], range(4)) == train(jobs[1], range(4))
    narrow, wide = (job.optimizer.chained_optimizers[0].optimizer for job in jobs)
    for ours, theirs in zip(narrow.state, wide.state, strict=True):
        assert narrow.state[ours]["exp_avg_sq_codes"].dtype == torch.uint8
        for key, moment in wide.moments(theirs).items():
            assert 0 < (narrow.moments(ours)[key] - moment).norm() < 0.03 * moment.norm()


def test_the_moments_are_narrow_and_follow_fp32(ranks):
    ranks.run(2, compare_with_fp32, Case(config=BYTES))


def test_under_the_launcher_the_flags_need_no_transformer_engine(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\n"
        "from megatron.core.optimizer import OptimizerConfig\n"
        "config = OptimizerConfig(\n"
        "    use_distributed_optimizer=True, use_precision_aware_optimizer=True, exp_avg_dtype=torch.uint8\n"
        ")\n"
        "print(config.use_precision_aware_optimizer, config.exp_avg_dtype)\n"
    )
    command = [sys.executable, "-m", "nemo_optim.integrations.megatron", script]
    assert "True torch.uint8" in subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
