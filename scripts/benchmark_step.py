"""Time the whole step against its peers, taking turns so that all see the same machine.

python -m scripts.benchmark_step [--model gpt2] [--dtype bf16 fp16 fp32] [--device cuda]
"""

import argparse
import math
from collections.abc import Callable

import torch

from scripts.measuring import describe, interleave
from scripts.recipes import DTYPES, MODELS, RECIPES, make_params

TRAFFIC = {"bf16": 28, "fp16": 32, "fp32": 32}
"""Bytes that our step moves for a parameter: the gradient twice, and the rest in and out."""


def memory_pass(device: str) -> tuple[Callable[[], object], int]:
    """The yardstick for bandwidth, on 1 GiB, and the bytes that it moves."""
    data = torch.ones(1 << 28, device=device)
    if device == "cuda":
        target = torch.empty_like(data)
        return lambda: target.copy_(data), 2 * data.nbytes
    return lambda: data.mul_(1.0), 2 * data.nbytes


def compare(model: str, dtype: str, peers: list[str], device: str, rounds: int) -> None:
    count = sum(map(math.prod, MODELS[model]))
    print(f"\n{model}, {dtype}: {count / 1e6:.1f}M parameters in {len(MODELS[model])} tensors")
    recipes = {}
    for name in ["ours", *peers]:
        try:
            recipes[name] = RECIPES[name](make_params(MODELS[model], DTYPES[dtype], device))
        except ImportError as error:
            print(f"  {name} is left out: {error}")
    yardstick, moved = memory_pass(device)
    times = interleave({name: r.step for name, r in recipes.items()} | {"memory": yardstick}, device, rounds)
    print(f"  {'':20}{'ms':>9}{'host ms':>9}{'x ours':>8}{'bytes/param':>13}")
    for name, recipe in recipes.items():
        seconds, host = times[name]
        ratio, held = seconds / times["ours"][0], recipe.held_bytes() / count
        print(f"  {name:20}{seconds * 1e3:9.2f}{host * 1e3:9.2f}{ratio:8.2f}{held:13.2f}")
    reached, limit = TRAFFIC[dtype] * count / times["ours"][0], moved / times["memory"][0]
    kind = "a device copy" if device == "cuda" else "an in-place pass"
    print(f"  ours moves {reached / 1e9:.1f} GB/s, {reached / limit:.0%} of {kind} ({limit / 1e9:.1f} GB/s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--model", nargs="+", choices=MODELS, help="default: gpt2 and many, or 1b on a GPU")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--peers", nargs="+", choices=list(RECIPES)[1:], help="default: all that suit the device"
    )
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    peers = args.peers or (list(RECIPES)[1:] if on_gpu else ["torch-best", "torch-usual"])
    print(describe(args.device))
    for model in args.model or (["1b"] if on_gpu else ["gpt2", "many"]):
        for dtype in args.dtype:
            # Every recipe's state at once would not fit a GPU, so there each peer gets a match of its own.
            for match in [[peer] for peer in peers] if on_gpu else [peers]:
                compare(model, dtype, match, args.device, args.rounds)


if __name__ == "__main__":
    main()
