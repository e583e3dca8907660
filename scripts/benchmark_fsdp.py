"""Time the clipped step on FSDP2's shards, on gloo ranks of this machine.

python -m scripts.benchmark_fsdp [--ranks 2] [--model gpt2]

The gradients come from one real backward pass. The contenders then take turns on the same ranks.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nemo_optim import MegatronFusedAdam
from nemo_optim.torch_internals import local_tensor
from scripts.benchmark_distributed import on_ranks
from scripts.measuring import describe, interleave
from scripts.recipes import MAX_NORM, MODELS, SETTINGS, Recipe, Shapes, make_params, storage_bytes

FEW, MANY, SHARD_SIZE = 200, 2200, 16
"""Host time per tensor is the slope between these two numbers of tiny tensors."""


class _Weights(torch.nn.Module):
    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"p{index}", torch.nn.Parameter(torch.rand(shape, dtype=dtype) - 0.5))

    def forward(self) -> Tensor:
        return torch.stack([param.square().sum() for param in self.parameters()]).sum()


def sharded_params(shapes: Shapes, dtype: torch.dtype) -> list[Tensor]:
    """FSDP2's parameters, with gradients large enough to be clipped."""
    model = _Weights(shapes, dtype)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model().backward()
    return list(model.parameters())


def ours(params: list[Tensor]) -> Recipe:
    optimizer = MegatronFusedAdam(params, **SETTINGS, max_norm=MAX_NORM)
    return Recipe(optimizer.step, optimizer, params)


def torchs(params: list[Tensor]) -> Recipe:
    optimizer = torch.optim.AdamW(params, **SETTINGS, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        optimizer.step()

    return Recipe(step, optimizer, params)


def held_bytes(recipe: Recipe) -> int:
    """Weights, gradients and state on all ranks, counted from the shards' storage."""
    state = [value for entry in recipe.optimizer.state.values() for value in entry.values()]
    tensors = [*recipe.params, *(param.grad for param in recipe.params), *state]
    dist.all_reduce(total := torch.tensor(storage_bytes(map(local_tensor, tensors))))
    return int(total)


def seconds(recipes: dict[str, Recipe], rounds: int) -> dict[str, float]:
    """Each recipe's median time until the slowest rank has finished."""

    def together(step: Callable[[], object]) -> None:
        step()
        dist.barrier()

    steps = {name: partial(together, recipe.step) for name, recipe in recipes.items()}
    return {name: times[0] for name, times in interleave(steps, "cpu", rounds).items()}


def whole_step(model: str, rounds: int) -> list[str]:
    shapes = MODELS[model]
    recipes = {
        "ours, bf16 shards": ours(sharded_params(shapes, torch.bfloat16)),
        "clip_grad_norm_ and fused AdamW, fp32 shards": torchs(sharded_params(shapes, torch.float32)),
    }
    times, count = seconds(recipes, rounds), sum(map(math.prod, shapes))
    lines, first = [f"  {'':46}{'ms':>8}{'x ours':>8}{'bytes/param':>13}"], next(iter(times.values()))
    for name, recipe in recipes.items():
        time, held = times[name], held_bytes(recipe) / count
        lines.append(f"  {name:46}{time * 1e3:8.1f}{time / first:8.2f}{held:13.2f}")
    return lines


def host_time(rounds: int) -> list[str]:
    shape = (SHARD_SIZE * dist.get_world_size(),)
    builders = {
        "ours, plain tensors": lambda n: ours(make_params([(SHARD_SIZE,)] * n, torch.bfloat16, "cpu")),
        "ours, DTensors": lambda n: ours(sharded_params([shape] * n, torch.bfloat16)),
        "clip_grad_norm_ and fused AdamW, DTensors": lambda n: torchs(
            sharded_params([shape] * n, torch.float32)
        ),
    }
    times = seconds(
        {f"{name} {n}": build(n) for name, build in builders.items() for n in (FEW, MANY)}, rounds
    )
    slopes = {name: (times[f"{name} {MANY}"] - times[f"{name} {FEW}"]) / (MANY - FEW) for name in builders}
    plain = slopes["ours, plain tensors"]
    lines = [f"  {name:46}{slope * 1e6:8.1f}{slope / plain:8.2f}" for name, slope in slopes.items()]
    return [f"  {'':46}{'µs':>8}{'x plain':>8}", *lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", choices=[name for name in MODELS if name != "many"], default="gpt2")
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each contender")
    args = parser.parse_args()
    print(describe("cpu"), f"\n\n{args.model} on {args.ranks} ranks: the clipped step", flush=True)
    print(*on_ranks(args.ranks, partial(whole_step, args.model, args.rounds)), sep="\n")
    print("\nHost time per tensor", flush=True)
    print(*on_ranks(args.ranks, partial(host_time, args.rounds)), sep="\n")


if __name__ == "__main__":
    main()
