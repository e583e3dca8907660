"""Time and memory of the distributed Adam on gloo ranks of this machine, with GPT-2 small's shapes.

python -m scripts.benchmark_distributed speed [--ranks 2] [--dtype bf16 fp32]
python -m scripts.benchmark_distributed memory [--ranks 1 2 4]

A timed step is a backward pass that only hands over ready gradients, then reduce, clip, update and gather.
"""

import argparse
import math
import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from nemo_optim import DistributedFusedAdam
from nemo_optim.parallel.network import loopback
from scripts.measuring import describe, interleave, peak_resident, reset_peak, resident, return_freed_memory
from scripts.recipes import DTYPES, MAX_NORM, MODELS, SETTINGS, make_params, torch_best, torch_usual

Step = Callable[[], object]


class HandOver(torch.autograd.Function):
    """Gives a parameter its gradient at no cost, as a new tensor that autograd need not copy."""

    @staticmethod
    def forward(ctx, param: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.make = make
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _: Tensor) -> tuple[Tensor, None]:
        return ctx.make(), None


class Model(torch.nn.Module):
    def __init__(self, name: str, dtype: str, fresh_gradients: bool = False) -> None:
        super().__init__()
        made = make_params(MODELS[name], DTYPES[dtype], "cpu")
        self.weights = torch.nn.ParameterList(param.detach() for param in made)
        if fresh_gradients:
            self.makers = [lambda weight=weight: torch.ones_like(weight) for weight in self.weights]
        else:
            self.makers = [param.grad.detach for param in made]

    def forward(self) -> Tensor:
        return sum(map(HandOver.apply, self.weights, self.makers))


def ours(model: Model, **options: object) -> Step:
    optimizer = DistributedFusedAdam(model.parameters(), **SETTINGS, max_norm=MAX_NORM, **options)

    def step() -> None:
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def under_ddp(model: Model, zero: bool, bucket_cap_mb: float) -> Step:
    """DDP reduces in the weights' dtype. 16-bit weights get fp32 masters, as in the single-rank recipes."""
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_cap_mb)
    params = list(model.parameters())
    for _ in range(3):  # after which `.grad` is a lasting view of DDP's final buckets
        model.zero_grad()
        ddp().backward()
    views = [param.grad for param in params]

    def sharded(masters: list[Tensor]) -> ZeroRedundancyOptimizer:
        return ZeroRedundancyOptimizer(masters, torch.optim.AdamW, **SETTINGS, fused=True)

    recipe = torch_usual(params, sharded) if zero else torch_best(params)

    def step() -> None:
        model.zero_grad()
        ddp().backward()
        assert params[0].grad.data_ptr() == views[0].data_ptr()
        recipe.step()

    return step


def speed(args: argparse.Namespace) -> None:
    for dtype in args.dtype:
        cap = {} if args.bucket_cap_mb is None else {"bucket_cap_mb": args.bucket_cap_mb}
        steps = {"ours": ours(Model(args.model, dtype), grad_sync_dtype=dtype, **cap)}
        if dtype != "fp32":
            steps["ours, reducing in fp32"] = ours(
                Model(args.model, dtype), process_group=dist.new_group(), **cap
            )
        for name, zero in (("DDP + fused AdamW", False), ("DDP + ZeroRedundancyOptimizer", True)):
            steps[name] = under_ddp(Model(args.model, dtype), zero, 25)
        times = interleave(
            {n: lambda s=s: (s(), dist.barrier()) for n, s in steps.items()}, "cpu", args.rounds
        )
        say(f"\n{args.model}, {dtype}, {dist.get_world_size()} ranks\n  {'':32}{'ms':>8}{'x ours':>8}")
        for name, (seconds, _) in times.items():
            say(f"  {name:32}{seconds * 1e3:8.0f}{seconds / times['ours'][0]:8.2f}")
        del steps


def memory(args: argparse.Namespace) -> None:
    """Resident bytes, so that nothing can hide. Each gradient is allocated when backward reaches it."""
    return_freed_memory()
    ranks, cap = dist.get_world_size(), args.bucket_cap_mb or 10
    options = {"grad_sync_dtype": "bf16", "bucket_cap_mb": cap}
    ours(Model("tiny", "bf16"), **options)()  # loads the compiler
    empty, count = resident(), sum(map(math.prod, MODELS[args.model]))
    step = ours(Model(args.model, "bf16", fresh_gradients=True), **options)
    step()
    reset_peak()
    step()
    held, peak = ((gauge() - empty) / count for gauge in (resident, peak_resident))
    in_flight = {1: 0, 2: 2}.get(ranks, 4 - 2 / ranks) * cap * 2**20 / count
    expected = 2 + 12 / ranks + in_flight
    say(
        f"{ranks} ranks: {held:.3f} bytes a parameter between steps, {held / expected - 1:+.1%} on "
        f"{2 + 12 / ranks:g} + {in_flight:.3f} in flight; {peak:.3f} at the peak of backward"
    )


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def run_rank(rank: int, size: int, folder: str, args: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    {"speed": speed, "memory": memory}[args.what](args)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument(
        "--ranks", nargs="+", type=int, help="default: 2 for speed, and 1, 2 and 4 for memory"
    )
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--dtype", nargs="+", choices=["bf16", "fp32"], default=["bf16", "fp32"])
    parser.add_argument(
        "--bucket-cap-mb", type=float, help="default: the optimizer's for speed, 10 for memory"
    )
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(describe("cpu"), flush=True)
    for size in args.ranks or ([2] if args.what == "speed" else [1, 2, 4]):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (size, folder, args), nprocs=size)


if __name__ == "__main__":
    main()
