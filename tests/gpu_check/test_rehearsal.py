"""Every stage at a tiny size on the simulated device, so that a bug in the script does not waste a GPU."""

import pytest
import torch

from scripts.benchmark_step import Comparison
from scripts.gpu_check.__main__ import main
from scripts.gpu_check.benchmark import judge
from scripts.gpu_check.context import CheckError, Context
from scripts.gpu_check.stages import STAGES

pytestmark = pytest.mark.slow
TRAINING = [
    "megatron_fused_adam: stopped by SIGTERM after step 1 and resumed",
    "distributed_fused_adam: stopped by SIGTERM after step 1 and resumed",
    "plain PyTorch",
]
EXPECTED = {
    "doctor": ["cuda:0", "triton", "All checks passed"],
    "benchmark": ["of copy bandwidth (target 85%)", "times as fast as torch-usual (target 2)", "fp32"],
    "nccl": [" passed, 0 failed, 0 skipped"],
    "fsdp": ["5 passed, 0 failed, 2 skipped", "needs two GPUs"],
    "train-bf16": ["trainer.precision=bf16", *TRAINING],
    "llama": ["default: ", "compiled and recomputed: ", "TFLOP/s, MFU 0.0%"],
    "tests": [" passed, 0 failed, 0 skipped"],
    "megatron": ["use_distributed_optimizer=True", "stock-fused", "bytes/param"],
    "sweep": ["The best settings", "'maxnreg'"],
    "train-fp16": ["trainer.precision=16", *TRAINING],
    "moments": ["uint8 moments have the CPU's bits", "of copy bandwidth with uint8 moments"],
    "muon": ["iterating in fp32: within", "iterating in bf16: within", "as fast as torch's Muon"],
    "compiled": ["torch-compiled"],
}


@pytest.mark.parametrize("name", [stage.name for stage in STAGES])
def test_a_stage_passes_its_rehearsal(name, tmp_path):
    assert main(["--rehearse", name, "--output", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text()
    assert "NOT A GPU RUN" in report.splitlines()[0]
    for text in [f"## {name}: passed", "on a simulated device", *EXPECTED.get(name, [])]:
        assert text in report


@pytest.mark.parametrize(
    ("share", "peer_seconds", "outcomes"), [(0.85, 1.99, ["met", "MISSED"]), (0.84, 2.0, ["MISSED", "met"])]
)
def test_each_target_is_judged_by_itself(share, peer_seconds, outcomes):
    lines = judge(Comparison({"ours": 1.0, "peer": peer_seconds}, share), "peer")
    assert [line.partition(":")[0] for line in lines] == outcomes


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
def test_the_sweep_reports_a_variant_that_is_wrong_and_does_not_pick_it(tmp_path, monkeypatch):
    from nemo_optim.kernels.gpu import backend as triton_backend
    from scripts.gpu_check import sweep
    from scripts.gpu_check.rehearsal import rehearsing

    launch = triton_backend.launch

    def launch_too_few(kernel, programs, *args, **constants):
        launch(kernel, programs - (constants.get("CHUNK") == 8192), *args, **constants)

    monkeypatch.setattr(triton_backend, "launch", launch_too_few)
    monkeypatch.setattr(sweep, "searches", lambda: [[{"update_chunk": 8192}], [{"measure_chunk": 8192}]])
    context = Context(tmp_path, rehearsal=True, model="rehearsal")
    with rehearsing():
        sweep.sweep(context)
    failures, _, advice = context.notes.read_text().partition("The best settings")
    assert context.failed
    assert "the weights or the state differ" in failures
    assert "the norm is" in failures
    assert "'CHUNK'" in advice
    assert "8192" not in advice


@pytest.mark.parametrize(
    ("output", "losses", "problem"),
    [("model ...", [5, 4], "did not resume"), ("resumed  after step 1", [5, 4.1], "losses differ")],
)
def test_a_resume_that_starts_over_or_loses_state_fails(tmp_path, monkeypatch, output, losses, problem):
    from scripts.gpu_check import train

    def run(losses):
        return train.Run(output, [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)])

    monkeypatch.setattr(train, "_train", lambda *_, stop_after=None: run(losses[:stop_after]))
    with pytest.raises(CheckError, match=problem):
        train._check_resume(Context(tmp_path, rehearsal=True, model="rehearsal"), "adam", [], run([5, 4]))
