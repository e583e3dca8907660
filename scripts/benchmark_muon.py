"""Time DistributedMuon against torch's Muon with fused AdamW under one clip, on fp32 weights.

python -m scripts.benchmark_muon [--ranks 1 2] [--model 30m] [--peers torch-fp32 torch]

On one rank it times the step alone. On several it times a whole training step of a GPT-2, with torch's pair
under DDP. `torch` is torch's Muon as it is, which iterates in bf16. That is very slow on a CPU without bf16
instructions, so `torch-fp32` is the same class with its cast to bf16 taken out.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nemo_optim import DistributedMuon
from scripts.measuring import describe, interleave
from scripts.recipes import MAX_NORM, MODELS, SETTINGS, make_params

Step = Callable[[], object]
PEERS = ("torch-fp32", "torch")
_EMBEDDINGS = 2
"""A GPT's first two parameters."""


def build_step(name: str, params: list[Tensor]) -> Step:
    """Return the clip, the update and the clearing of the gradients. All contenders get the same matrices."""
    embeddings, rest = params[:_EMBEDDINGS], params[_EMBEDDINGS:]
    hidden, others = [p for p in rest if p.dim() == 2], [*embeddings, *(p for p in rest if p.dim() != 2)]
    if name == "ours":
        groups = [{"params": hidden, "use_muon": True}, {"params": others, "use_muon": False}]
        ours = DistributedMuon(groups, **SETTINGS, max_norm=MAX_NORM)
        return lambda: (ours.step(), ours.zero_grad())
    muon = torch.optim.Muon(hidden, SETTINGS["lr"], SETTINGS["weight_decay"], adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, **SETTINGS, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM)
        with patch.object(Tensor, "bfloat16", Tensor.float) if name == "torch-fp32" else nullcontext():
            muon.step()
        adamw.step()
        muon.zero_grad(), adamw.zero_grad()

    return step


def time_one_rank(
    shapes: list[tuple[int, ...]], peers: Sequence[str], device: str, rounds: int, warmup: int
) -> dict[str, float]:
    """Return each contender's median seconds. Ours includes the copy of each gradient into its buffer."""

    def with_gradients(name: str) -> Step:
        params = make_params(shapes, torch.float32, device)
        step, grads = build_step(name, params), [param.grad for param in params]

        def run() -> None:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            step()

        return run

    steps = {name: with_gradients(name) for name in ("ours", *peers)}
    return {name: seconds for name, (seconds, _) in interleave(steps, device, rounds, warmup).items()}


def training_step(name: str, model: Module, dtype: str, backward: Callable[[Module], None]) -> Step:
    step = build_step(name, list(model.parameters()))
    wrapped = model if name == "ours" else DistributedDataParallel(model, gradient_as_bucket_view=True)
    return lambda: (backward(wrapped), step())


def time_ranks(size: int, args: argparse.Namespace) -> dict[str, float]:
    from scripts.benchmark_distributed import (
        on_ranks,
        time_steps,
    )  # which cannot load on the simulated device

    samples: dict[str, list[float]] = {name: [] for name in ("ours", *args.peers)}
    for _ in range(args.repeats):  # in turns, so that all see the same machine
        for name, own in samples.items():
            timed = on_ranks(size, partial(time_steps, partial(training_step, name), "fp32", args))
            own += [seconds for seconds, _ in timed]
    return {name: statistics.median(own) for name, own in samples.items()}


def show(seconds: dict[str, float], say: Callable[[str], object] = print) -> None:
    say(f"  {'':12}{'ms':>10}{'x ours':>8}")
    for name, own in seconds.items():
        say(f"  {name:12}{own * 1e3:10.1f}{own / seconds['ours']:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--model", choices=["tiny", "30m", "gpt2", "1b"], default="30m")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:1])
    parser.add_argument("--tokens", type=int, default=16, help="per rank and step")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps in each run")
    parser.add_argument("--warmup", type=int, default=3, help="steps before those")
    parser.add_argument("--repeats", type=int, default=2, help="runs of each contender on several ranks")
    args = parser.parse_args()
    print(describe("cpu"), flush=True)
    for size in args.ranks:
        print(
            f"\n{args.model}, " + ("the step on 1 rank" if size == 1 else f"a training step on {size} ranks")
        )
        if size == 1:
            show(time_one_rank(MODELS[args.model], args.peers, "cpu", args.rounds, args.warmup))
        else:
            show(time_ranks(size, args))


if __name__ == "__main__":
    main()
