"""The stages that run `train.py`: straight through, then stopped and resumed, beside a plain loop.

The runs share the stage's process, as the jobs of a Hydra sweep do, since importing NeMo takes longer than a
run's steps.
"""

import gc
import io
import json
import re
import runpy
import signal
import statistics
import sys
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import yaml

from nemo_optim.training.config.paths import METRICS
from scripts.gpu_check.context import ROOT, Context, require
from scripts.plain_loop import PlainGPT, train_plainly

OPTIMIZERS = ("megatron_fused_adam", "distributed_fused_adam")
RESUME_TOLERANCE = 0.02
"""Of a loss. On a GPU, attention's backward pass sums in no fixed order, so no two runs are identical."""

_SHARED = (
    "model=gpt2_small trainer.accelerator=gpu optim.lr=1e-4 optim.sched.warmup_steps=1 scaler.hysteresis=1 "
    "trainer.log_every_n_steps=1 trainer.limit_val_batches=1"
)
_FULL = "model.global_batch_size=64 optim.sched.warmup_steps=8"
_TINY = (
    "model.num_layers=1 model.hidden_size=12 model.num_attention_heads=2 model.seq_length=16 "
    "model.micro_batch_size=2 model.global_batch_size=4 optim.lr=3e-2 scaler.init_scale=1024"
)
_LLAMA = (
    "model=llama3_8b model.num_layers=8 model.hidden_size=2048 model.ffn_hidden_size=8192 "
    "model.seq_length=4096 model.micro_batch_size=2 model.global_batch_size=8 trainer.max_steps=12"
)
"""Half of Llama 3.2 1B's layers. It needs about 24 GB."""
_TINY_LLAMA = (
    "model=llama_tiny model.num_layers=1 model.hidden_size=16 model.ffn_hidden_size=16 model.seq_length=16 "
    "model.micro_batch_size=2 optim.lr=3e-2 trainer.max_steps=2"
)
_FUSIONS = ("bias_activation_fusion", "bias_dropout_add_fusion", "cross_entropy_loss_fusion")
_LLAMA_VARIANTS = {
    "no fusions": [f"model.{key}=false" for key in _FUSIONS],
    "default": [],
    "compiled and recomputed": ["model.compile=true", "model.activations_checkpoint_granularity=full"],
}


class Run(NamedTuple):
    output: str
    records: list[dict[str, Any]]

    def column(self, key: str) -> list[Any]:
        return [record[key] for record in self.records]


def bf16(context: Context) -> None:
    _check_precision(context, "bf16", torch.bfloat16)


def fp16(context: Context) -> None:
    _check_precision(context, "16", torch.float16)


def llama(context: Context) -> None:
    """Train a Llama with and without the fusions, compare the losses, and report its utilization."""
    shared = [setting for setting in _SHARED.split() if not setting.startswith(("model=", "scaler."))]
    size = (_TINY_LLAMA if context.rehearsal else _LLAMA).split()
    arguments = [*shared, *size, "trainer.precision=bf16", f"data.cache_dir='{context.scratch / 'tokens'}'"]
    context.note(f"python train.py {' '.join(arguments[:-1])}")
    finished: list[list[float]] = []
    for number, (name, variant) in enumerate(_LLAMA_VARIANTS.items()):
        with context.attempt(name):
            run = _train([*arguments, *variant], context.scratch / str(number))
            finished.append(losses := run.column("loss"))
            mfu = f"{_steady(run.column('mfu')):.1%}" if "mfu" in run.records[-1] else "unknown for this card"
            context.note(
                f"{name}: {_steady(run.column('tflops')):.3g} TFLOP/s, MFU {mfu}, peak memory "
                f"{run.column('peak_memory_gib')[-1]:.1f} GiB, loss {losses[0]:.4f} to {losses[-1]:.4f}"
            )
            require(losses[-1] < losses[0], f"the loss did not fall: {losses}")
            gap = max(abs(a / b - 1) for a, b in zip(losses, finished[0], strict=True))
            require(gap <= RESUME_TOLERANCE, f"the loss differs from the first run's by {gap:.1%}")


def _check_precision(context: Context, precision: str, dtype: torch.dtype) -> None:
    steps, size = (3, _TINY) if context.rehearsal else (30, _FULL)
    settings = dict(setting.split("=") for setting in f"{_SHARED} {size}".split())
    settings = {key: value for key, value in settings.items() if precision == "16" or "scaler" not in key}
    settings |= {"trainer.precision": precision, "trainer.max_steps": str(steps)}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    context.note(f"python train.py {' '.join(arguments)}")
    arguments.append(f"data.cache_dir='{context.scratch / 'tokens'}'")
    finished = {}
    for name in OPTIMIZERS:
        with context.attempt(name):
            finished[name] = _check_straight(context, name, [*arguments, f"optim={name}"])
            _check_resume(context, name, [*arguments, f"optim={name}"], finished[name])
    require(finished, "no run finished, so there is nothing to compare with the plain loop")
    _compare_speed(context, finished, dtype)


def _check_straight(context: Context, name: str, arguments: list[str]) -> Run:
    torch.cuda.reset_peak_memory_stats()
    run = _train(arguments, context.scratch / name)
    losses = run.column("loss")
    require("triton on cuda" in run.output, "the run did not use the Triton kernels on the GPU")
    require(None not in losses and losses[-1] < losses[0], f"the loss did not fall: {losses}")
    context.note(
        f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, {sum(run.column('skipped'))} steps skipped, "
        f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    )
    return run


def _check_resume(context: Context, name: str, arguments: list[str], straight: Run) -> None:
    folder, stop = context.scratch / f"{name}-resumed", len(straight.records) // 2
    stopped = _train(arguments, folder, stop_after=stop)
    require(stopped.column("step")[-1] == stop, f"SIGTERM did not stop the run after step {stop}")
    resumed = _train(arguments, folder)
    require(re.search(rf"resumed +after step {stop}\b", resumed.output), "the second run did not resume")
    require(resumed.column("step") == straight.column("step"), "the metrics do not have each step once")
    gaps = [abs(a / b - 1) for a, b in zip(resumed.column("loss"), straight.column("loss"), strict=True)]
    context.note(
        f"{name}: stopped by SIGTERM after step {stop} and resumed. The loss differs from the straight "
        f"run's by at most {max(gaps[:stop]):.2%} before the stop, and {max(gaps[stop:]):.2%} after"
    )
    require(max(gaps) <= RESUME_TOLERANCE, f"the losses differ by more than {RESUME_TOLERANCE:.0%}")


def _compare_speed(context: Context, runs: dict[str, Run], dtype: torch.dtype) -> None:
    name, run = next(iter(runs.items()))
    shape = yaml.safe_load((context.scratch / name / "config.yaml").read_text())["model"]
    speeds = {name: _steady(run.column("tokens_per_second")) for name, run in runs.items()}
    context.note(f"Tokens per second, with {shape['global_batch_size']} x {shape['seq_length']} per step:")
    for name, speed in speeds.items():
        context.note(f"  {name:24}{speed:12,.0f}")
    model = PlainGPT(shape, vocab_size=256)  # The default tokenizer has a token for each byte.
    count = f"{sum(param.numel() for param in model.parameters()):,} parameters"
    require(count in run.output, f"the plain model has {count}, and the trainer's does not")
    plain = _steady(list(islice(train_plainly(model, shape, dtype, "cuda"), len(run.records))))
    ratios = " and ".join(f"{speed / plain:.2f}" for speed in speeds.values())
    context.note(f"  {'plain PyTorch':24}{plain:12,.0f}  ({count}; train.py has {ratios} times its speed)")


def _steady(speeds: list[float]) -> float:
    """The median speed after the first third of the steps, which compile kernels and allocate memory."""
    return statistics.median(speeds[len(speeds) // 3 :])


def _train(arguments: list[str], folder: Path, stop_after: int | None = None) -> Run:
    gc.collect()  # the previous run's model
    script, output, code = str(ROOT / "train.py"), _Output(stop_after), 0
    command = [script, *arguments, f"exp_manager.explicit_log_dir='{folder}'"]
    try:
        with patch.object(sys, "argv", command), redirect_stdout(output):
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        code = stop.code
    expected = 0 if stop_after is None else 128 + signal.SIGTERM
    require(code == expected, f"train.py exited with status {code}, not {expected}")
    return Run(output.getvalue(), list(map(json.loads, (folder / METRICS).read_text().splitlines())))


class _Output(io.StringIO):
    """Keeps the trainer's output, passes it on to the log, and sends SIGTERM when a given step is printed."""

    def __init__(self, stop_after: int | None) -> None:
        super().__init__()
        self._log, self._stop_after = sys.stdout, stop_after

    def write(self, text: str) -> int:
        self._log.write(text)
        if (line := re.match(r"step +(\d+)/", text)) and int(line[1]) == self._stop_after:
            signal.raise_signal(signal.SIGTERM)
        return super().write(text)
