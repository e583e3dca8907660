"""Time the whole step against its peers, taking turns so that all see the same machine.

python -m scripts.benchmark_step [--model gpt2] [--dtype bf16 fp16 fp32] [--device cuda]
"""

import argparse
import gc
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch

from scripts.measuring import describe, interleave
from scripts.recipes import DTYPES, MODELS, RECIPES, make_params

TRAFFIC = {"bf16": 28, "fp16": 32, "fp32": 32}
"""Bytes that our step moves for a parameter: the gradient twice, and the rest in and out."""
SAVED = {"ours": 0, "ours-bf16": 8, "ours-uint8": 11.5}
"""How many of those bytes each format of moments saves."""
CPU_PEERS = ["ours-bf16", "ours-uint8", "compiled", "torch-best"]


class Comparison(NamedTuple):
    seconds: dict[str, float]
    """The median time of a step, by recipe."""
    bandwidth_share: float
    """Our step's bandwidth, as a share of `memory_pass`'s."""
    shares: Mapping[str, float] = MappingProxyType({})
    """The same for each of our recipes."""


def memory_pass(device: str, size: int = 1 << 30) -> tuple[Callable[[], object], int]:
    """The yardstick for bandwidth, on `size` bytes, and the bytes that it moves."""
    data = torch.ones(size // 4, device=device)
    if device == "cuda":
        target = torch.empty_like(data)
        return lambda: target.copy_(data), 2 * data.nbytes
    return lambda: data.mul_(1.0), 2 * data.nbytes


def compare(
    model: str,
    dtype: str,
    peers: list[str],
    device: str,
    rounds: int,
    *,
    warmup: int = 3,
    copy_bytes: int = 1 << 30,
    say: Callable[[str], None] = print,
) -> Comparison | None:
    """Time our step and the peers', and print a table. Returns `None` if none of the peers is installed."""
    gc.collect()  # an earlier comparison's optimizers would fill a GPU
    count = sum(map(math.prod, MODELS[model]))
    say(f"\n{model}, {dtype}: {count / 1e6:.1f}M parameters in {len(MODELS[model])} tensors")
    recipes = {}
    for name in peers:
        try:
            recipes[name] = RECIPES[name](make_params(MODELS[model], DTYPES[dtype], device))
        except ImportError as error:
            say(f"  {name} is left out: {error}")
    if peers and not recipes:
        return None
    recipes = {"ours": RECIPES["ours"](make_params(MODELS[model], DTYPES[dtype], device))} | recipes
    yardstick, moved = memory_pass(device, copy_bytes)
    steps = {name: recipe.step for name, recipe in recipes.items()}
    times = interleave(steps | {"memory": yardstick}, device, rounds, warmup)
    say(f"  {'':20}{'ms':>9}{'host ms':>9}{'x ours':>8}{'bytes/param':>13}")
    for name, recipe in recipes.items():
        seconds, host = times[name]
        ratio, held = seconds / times["ours"][0], recipe.held_bytes() / count
        say(f"  {name:20}{seconds * 1e3:9.3f}{host * 1e3:9.3f}{ratio:8.2f}{held:13.2f}")
    limit = moved / times["memory"][0]
    reached = {n: (TRAFFIC[dtype] - saved) * count / times[n][0] for n, saved in SAVED.items() if n in times}
    kind = "a device copy" if device == "cuda" else "an in-place pass"
    for name, rate in reached.items():
        say(f"  {name} moves {rate / 1e9:.1f} GB/s, {rate / limit:.0%} of {kind} ({limit / 1e9:.1f} GB/s)")
    shares = {name: rate / limit for name, rate in reached.items()}
    return Comparison({name: times[name][0] for name in recipes}, shares["ours"], shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--model", nargs="+", choices=MODELS, help="default: gpt2 and many, or 1b on a GPU")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=list(RECIPES)[1:],
        help="default: all on a GPU, and the fastest on a CPU",
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    peers = args.peers or (list(RECIPES)[1:] if on_gpu else CPU_PEERS)
    print(describe(args.device))
    for model in args.model or (["1b"] if on_gpu else ["gpt2", "many"]):
        for dtype in args.dtype:
            # Every recipe's state at once would not fit a GPU, so there each peer gets a match of its own.
            for match in [[peer] for peer in peers] if on_gpu else [peers]:
                # A pass over a gigabyte would empty the caches before each step on the one tiny tensor.
                size = 64 if model == "one" else 1 << 30
                compare(model, dtype, match, args.device, args.rounds, copy_bytes=size)


if __name__ == "__main__":
    main()
