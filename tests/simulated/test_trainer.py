"""`train.py` on the simulated CUDA device: it trains, saves and resumes with the CPU's numbers."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from nemo_optim.training.launch.log_filters import import_quietly
from tests.simulated.trainer_jobs import run_main
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import FUSED, SHARDED, metrics, newest, tensors
from tests.training.small import Layout, small_arguments

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
ROOT = Path(__file__).parents[2]
STEPS, SAVED_STEP = 4, 3
SETTINGS = (
    f"data.path='{ROOT}/tests/fixtures/sonnets.txt'",
    "model.hidden_size=16",
    "optim.lr=1e-2",
    "trainer.limit_val_batches=1",
    f"trainer.max_steps={STEPS}",
    f"checkpoint.every_n_steps={SAVED_STEP}",
    "model.bias_activation_fusion=false",  # It rounds differently. The rehearsal of a Llama compares it.
)
# With square matrices in fp32, the CPU takes the same products as a GPU.
MUON = ("optim=muon", "optim.ns_dtype=fp32", "model.ffn_hidden_size=16")
BF16 = ("trainer.precision=bf16",)
# The first step overflows, and the scale then falls far enough.
FP16 = ("trainer.precision=16", "scaler.init_scale=16777216", "scaler.backoff_factor=0.0009765625")
FP16 += ("scaler.hysteresis=1",)
NEVER_CLIPS = "trainer.gradient_clip_val=100"
ACCUMULATING = ("model.micro_batch_size=2", "model.global_batch_size=8")
OVERLAPPING = ("optim.overlap_param_sync=true",)
OFFLOADING = ("optim.offload_fraction=0.5", *OVERLAPPING)
TWO_STAGES = ("model.num_layers=2", *ACCUMULATING)
QWEN = ("model=llama_tiny", "model.ffn_hidden_size=24", "model.qk_layernorm=true")
MASKS = ("data.reset_attention_mask=true", "data.reset_position_ids=true", "data.eod_mask_loss=true")


class Case(NamedTuple):
    layout: Layout
    settings: tuple
    step_syncs: int
    """The most host synchronizations in one of the trainer's steps. Lower it when one is removed."""
    optimizer_syncs: int = 0
    """The most of those in the optimizer's step. Only offloading needs any: the CPU updates its share."""


CASES = {
    "fused-bf16": Case(Layout(), (*FUSED, *BF16), 5),
    "fused-fp16": Case(Layout(), (*FUSED, *FP16), 6),
    "fused-dp2-bf16": Case(Layout(data=2), (*FUSED, *BF16, *ACCUMULATING), 5),
    "sharded-dp2-bf16": Case(Layout(data=2), (*SHARDED, *BF16, *ACCUMULATING, *OVERLAPPING), 5),
    "sharded-dp2-fp16-offload": Case(Layout(data=2), (*SHARDED, *FP16, *ACCUMULATING, *OFFLOADING), 11, 5),
    "sharded-tp2-sp-bf16-qwen": Case(Layout(tensor=2, sequence=True), (*SHARDED, *BF16, *QWEN), 5),
    "sharded-pp2-fp16": Case(Layout(pipeline=2), (*SHARDED, *FP16, *TWO_STAGES), 6),
    "muon-dp2-fp16": Case(Layout(data=2), (*MUON, *FP16, *ACCUMULATING, *OVERLAPPING), 6),
}


def arguments(folder, layout, *settings):
    return small_arguments(
        f"exp_manager.explicit_log_dir='{folder}'", *SETTINGS, *layout.overrides, *settings
    )


def train(run, folder, layout, *settings):
    """`run` is one of the pool's two ways to run. Returns what each rank observed."""
    with tempfile.TemporaryDirectory() as meeting:
        return run(layout.size, run_main, arguments(folder, layout, *settings), Path(meeting, "store"))


def assert_resumes_exactly(ranks, folder, layout, *settings):
    """Delete the checkpoint of the last step, so that the same command goes on from the one before."""
    straight, state = metrics(folder), tensors(newest(folder), without=())
    shutil.rmtree(newest(folder))
    resumed, *_ = train(ranks.run_on_simulated_cuda, folder, layout, *settings)
    assert len(resumed.step_syncs) == STEPS - SAVED_STEP
    assert metrics(folder) == straight
    assert_same(tensors(newest(folder), without=()), state)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_trains_saves_and_resumes_with_the_cpus_bits(ranks, tmp_path, case):
    """Triton sums the gradient norm in another order than the CPU, so these runs stay below the clip."""
    cpu, cuda, job = tmp_path / "cpu", tmp_path / "cuda", (case.layout, *case.settings, NEVER_CLIPS)
    train(ranks.run, cpu, *job)
    observed = train(ranks.run_on_simulated_cuda, cuda, *job)
    assert "triton on cuda:0" in observed[0].out
    assert case.layout.size == 1 or "2 ranks over nccl" in observed[0].out

    rows = metrics(cuda)
    for row, expected in zip(rows, metrics(cpu), strict=True):
        norm = expected["grad_norm"]  # None after an overflow
        assert row == expected | {"grad_norm": norm and pytest.approx(norm, rel=1e-6)}
    assert_same(tensors(newest(cuda)), tensors(newest(cpu)))
    assert rows[-1]["loss"] < rows[0]["loss"] - 0.05
    assert [row["skipped"] for row in rows] == [FP16[0] in case.settings, False, False, False]

    for rank in observed:
        assert rank.launches["update"] >= sum(not row["skipped"] for row in rows)
        assert len(rank.optimizer_syncs) == STEPS
        assert all(syncs.total() <= case.optimizer_syncs for syncs in rank.optimizer_syncs), (
            rank.optimizer_syncs
        )
        steady = rank.step_syncs[1]  # The first step sets things up, and the last two save.
        assert 0 < steady.total() <= case.step_syncs, steady
    assert_resumes_exactly(ranks, cuda, *job)


@pytest.mark.parametrize("layout", [Layout(data=2), Layout(pipeline=2)], ids=str)
def test_document_masks_give_the_cpus_bits_and_add_no_synchronization(ranks, tmp_path, layout):
    words = (ROOT / "tests/fixtures/sonnets.txt").read_text().split()
    (path := tmp_path / "words.jsonl").write_text("".join(json.dumps({"text": w}) + "\n" for w in words))
    job = (layout, *SHARDED, *BF16, *TWO_STAGES, *MASKS, NEVER_CLIPS, f"data.path='{path}'")
    train(ranks.run, tmp_path / "cpu", *job)
    observed = train(ranks.run_on_simulated_cuda, tmp_path / "cuda", *job)
    assert_same(tensors(newest(tmp_path / "cuda")), tensors(newest(tmp_path / "cpu")))
    assert metrics(tmp_path / "cuda")[-1]["val_loss"] == metrics(tmp_path / "cpu")[-1]["val_loss"]
    assert all(rank.step_syncs[1].total() <= CASES["sharded-dp2-bf16"].step_syncs for rank in observed)
    assert_resumes_exactly(ranks, tmp_path / "cuda", *job)


def test_dropout_resumes_and_recomputes_from_the_devices_generators(ranks, tmp_path):
    job = (Layout(), *FUSED, *BF16, "model.hidden_dropout=0.1", "model.attention_dropout=0.1")
    ranks.run(1, import_quietly)
    train(ranks.run_on_simulated_cuda, tmp_path, *job)
    assert_resumes_exactly(ranks, tmp_path, *job, "model.activations_checkpoint_granularity=full")


def test_the_command_starts_a_rank_on_each_device_and_clips_as_on_the_cpu(ranks, tmp_path):
    cpu, cuda, job = tmp_path / "cpu", tmp_path / "cuda", (Layout(data=2), *SHARDED, *ACCUMULATING)
    command = [sys.executable, "-m", "tests.support.simulated_cuda", "--devices", "2", "train.py"]
    done = subprocess.run(
        [*command, *arguments(cuda, *job)], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "triton on cuda:0" in done.stdout
    assert "2 ranks over nccl" in done.stdout
    train(ranks.run, cpu, *job)
    assert metrics(cuda)[0]["grad_norm"] > 1
    assert metrics(cuda) == [pytest.approx(row, rel=1e-5) for row in metrics(cpu)]
