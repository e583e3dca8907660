"""Our optimizer against Megatron's own, in the real `pretrain` loop."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from megatron.core.optimizer import OptimizerConfig

from nemo_optim.integrations.megatron.__main__ import _allow_narrow_moments
from tests.megatron_lm import pretrain_gpt
from tests.megatron_lm.runs import ENVIRONMENT, FLAGS, FailedError, pretrain, read_run
from tests.training.launch.test_spawn import TORCHRUN_ON_SOCKET

SHARDED = "--use-distributed-optimizer"
RESHARDABLE = f"{SHARDED} --dist-ckpt-optim-fully-reshardable"
OVERLAP = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
TENSOR, PIPELINE = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
VIRTUAL = f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"
EXPERTS = "--num-experts 2 --expert-model-parallel-size 2 --moe-router-topk 2 --disable-bias-linear"
FP16 = "--fp16 --initial-loss-scale 524288 --hysteresis 2 --loss-scale-window 4"


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """Runs eight steps, once for the same arguments. Returns the run and the flags that load its step 4."""

    @functools.cache
    def run(size, flags, ours):
        folder = tmp_path_factory.mktemp("checkpoints")
        return pretrain(size, flags, "--save-interval 4 --save", folder, ours=ours), (
            "--ckpt-step 4 --load",
            folder,
        )

    return lambda size, flags, ours=True: run(size, flags, ours)


def assert_close(run, expected):
    """`run` may be the end of a run that `expected` has all of."""
    tail = slice(-len(run.steps), None)
    assert run.column("loss") == pytest.approx(expected.column("loss")[tail], abs=2e-3)
    assert run.column("norm") == pytest.approx(expected.column("norm")[tail], rel=1e-2)
    for name in ("skipped", "scale"):
        assert run.column(name) == expected.column(name)[tail]


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, "--bf16 --ckpt-format torch"),
        (2, f"--bf16 {SHARDED}"),
        (2, f"--bf16 {OVERLAP}"),
        (2, f"--bf16 {TENSOR}"),
        (2, f"--bf16 {PIPELINE}"),
        (8, f"--bf16 {SHARDED} {TENSOR} {PIPELINE}"),
        (2, f"--bf16 {RESHARDABLE} {VIRTUAL}"),
        (4, f"{FP16} {OVERLAP} {VIRTUAL} --overlap-param-gather-with-optimizer-step --ckpt-format torch"),
        (2, f"--bf16 {SHARDED} --num-distributed-optimizer-instances 2"),
        (2, f"--bf16 {EXPERTS}"),
        (2, f"--bf16 {SHARDED} {EXPERTS}"),
        (2, f"{FP16} {SHARDED}"),
        (2, f"{FP16} {PIPELINE}"),
        (2, f"{SHARDED} --decoupled-lr 1e-2"),
    ],
)
def test_eight_steps_follow_stock(straight, size, flags):
    (run, _), (expected, _) = straight(size, flags), straight(size, flags, ours=False)
    assert len(run.steps) == 8
    assert_close(run, expected)
    taken = [step for step in expected.steps if not step["skipped"]]
    assert (len(taken) < 8) == ("--fp16" in flags)
    assert taken[0]["loss"] - taken[-1]["loss"] > 0.02, "or a wrong step would not show"
    assert len(run.logged("params norm")) == 8
    # Ours is the norm of the weights, and Megatron's that of their masters.
    assert run.logged("params norm") == pytest.approx(expected.logged("params norm"), rel=1e-3)
    assert run.logged("num zeros")[0] == expected.logged("num zeros")[0]


FORMATS = [
    f"--bf16 {TENSOR}",
    "--bf16 --ckpt-format torch",
    f"--bf16 {SHARDED}",
    f"--bf16 {SHARDED} --ckpt-format torch",
    f"--bf16 {RESHARDABLE} {VIRTUAL}",
    f"--bf16 {SHARDED} {EXPERTS}",
    f"{FP16} {PIPELINE}",
]


@pytest.mark.parametrize("flags", [*FORMATS, f"--bf16 {OVERLAP}"])
def test_a_resume_is_bit_exact(straight, flags):
    expected, load = straight(2, flags)
    run = pretrain(2, flags, *load)
    assert (run.steps, run.weights) == (expected.steps[4:], expected.weights)


@pytest.mark.parametrize("ours_first", [False, True], ids=["stock-to-ours", "ours-to-stock"])
@pytest.mark.parametrize("flags", FORMATS)
def test_a_checkpoint_continues_under_the_other_optimizer(straight, flags, ours_first):
    expected, load = straight(2, flags, ours_first)
    run = pretrain(2, flags, *load, ours=not ours_first)
    assert len(run.steps) == 4
    assert_close(run, expected)


@pytest.mark.parametrize(
    ("flags", "layout"), [(f"--bf16 {SHARDED}", ""), ("--bf16", TENSOR), (f"--bf16 {RESHARDABLE}", VIRTUAL)]
)
def test_a_checkpoint_from_two_ranks_continues_on_one(straight, flags, layout):
    expected, load = straight(2, f"{flags} {layout}".strip())
    run = pretrain(1, flags, *load)
    assert len(run.steps) == 4
    assert_close(run, expected)


@pytest.mark.parametrize(
    ("flags", "flag"), [(f"--bf16 {TENSOR}", "--finetune"), (f"--bf16 {SHARDED}", "--no-load-optim")]
)
def test_a_run_starts_from_loaded_weights_with_new_state(straight, flags, flag):
    first, load = straight(2, flags)
    run, expected = (pretrain(2, flags, flag, *load, ours=ours) for ours in (True, False))
    assert_close(run, expected)
    assert run.steps[0]["loss"] < first.steps[0]["loss"] - 0.02


@pytest.mark.parametrize("flag", ["--optimizer sgd", "--optimizer-cuda-graph"])
def test_a_flag_is_refused_by_its_name(flag):
    with pytest.raises(FailedError, match=f"nemo-optim cannot honor {flag},"):
        pretrain(1, "--bf16", flag)


def test_the_launcher_runs_the_script_under_torchrun(straight, tmp_path):
    script = ["-m", "nemo_optim.integrations.megatron", pretrain_gpt.__file__]
    script += [*FLAGS, "--bf16", SHARDED, "--record", tmp_path]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        torchrun = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        done = subprocess.run(
            [sys.executable, "-c", TORCHRUN_ON_SOCKET, str(fd), str(port), *torchrun, *script],
            cwd=Path(__file__).parents[2],
            env=os.environ | ENVIRONMENT,
            pass_fds=[fd],
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("the optimizer is nemo-optim's fused Adam") == 1
    assert read_run(tmp_path, done.stdout, ours=True).steps == straight(2, f"--bf16 {SHARDED}")[0].steps


def test_narrow_moments_follow_stock_and_resume_exactly(straight, monkeypatch):
    monkeypatch.setattr(OptimizerConfig, "validate", OptimizerConfig.validate)  # to be restored
    _allow_narrow_moments(OptimizerConfig)  # as the launcher does
    flags = f"--bf16 {SHARDED}"
    narrow = f"{flags} --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype fp8"
    run, load = straight(2, narrow)
    assert_close(run, straight(2, flags, ours=False)[0])
    assert pretrain(2, narrow, *load).column("loss") == run.column("loss")[4:]
