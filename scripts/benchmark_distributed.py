"""Time and memory of the distributed Adam on gloo ranks of this machine, with GPT-2 small.

python -m scripts.benchmark_distributed speed [--ranks 2] [--dtype bf16 fp32]
python -m scripts.benchmark_distributed memory [--ranks 1 2 4]

A timed step is a real forward and backward pass, then reduce, clip, update and gather. Each contender runs in
new processes, because how it allocates and frees gradients is part of its cost.
"""

import argparse
import math
import os
import resource
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nemo_optim import DistributedFusedAdam
from nemo_optim.parallel.network import loopback
from scripts.measuring import describe, peak_resident, reset_peak, resident, return_freed_memory
from scripts.recipes import DTYPES, MAX_NORM, MODELS, SETTINGS, torch_best, torch_usual

Step = Callable[[], object]
Backward = Callable[[Module], None]


def build_gpt2(name: str) -> Module:
    """Transformers' GPT-2, with the sizes of one of `MODELS`."""
    from transformers import GPT2Config, GPT2LMHeadModel

    (vocabulary, width), layers = MODELS[name][0], (len(MODELS[name]) - 4) // 12
    sizes = {"vocab_size": vocabulary, "n_embd": width, "n_layer": layers, "n_head": width // 64}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropout, bos_token_id=0, eos_token_id=0, use_cache=False))


def language_loss(tokens: Tensor, model: Module) -> None:
    logits = model(tokens[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits[0].float(), tokens[0, 1:]).backward()


def ours(model: Module, dtype: str, backward: Backward, **options: Any) -> Step:
    """With the usual two groups, which make the buckets fill out of turn."""
    params = list(model.to(DTYPES[dtype]).parameters())
    groups = [
        {"params": [param for param in params if param.dim() > 1]},
        {"params": [param for param in params if param.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = DistributedFusedAdam(groups, **SETTINGS, max_norm=MAX_NORM, **options)

    def step() -> None:
        backward(model)
        optimizer.step()
        optimizer.zero_grad()

    return step


def under_ddp(model: Module, dtype: str, backward: Backward, zero: bool = False) -> Step:
    """DDP reduces in the weights' dtype. 16-bit weights get fp32 masters, as in the single-rank recipes."""
    ddp = DistributedDataParallel(model.to(DTYPES[dtype]), gradient_as_bucket_view=True)
    params = list(model.parameters())
    for _ in range(3):  # after which `.grad` is a lasting view of DDP's final buckets
        model.zero_grad()
        backward(ddp)
    views = [param.grad for param in params]

    def sharded(masters: list[Tensor]) -> ZeroRedundancyOptimizer:
        return ZeroRedundancyOptimizer(masters, torch.optim.AdamW, **SETTINGS, fused=True)

    recipe = torch_usual(params, sharded) if zero else torch_best(params)

    def step() -> None:
        model.zero_grad()
        backward(ddp)
        assert params[0].grad.data_ptr() == views[0].data_ptr()
        recipe.step()

    return step


def under_fsdp2(model: Module, dtype: str, backward: Backward) -> Step:
    """Its fastest form, which gathers each weight once per step. The sharded fp32 weights are the masters."""
    options = {"reshard_after_forward": False, "mp_policy": MixedPrecisionPolicy(DTYPES[dtype])}
    for module in [*model.transformer.h, model]:
        fully_shard(module, **options)
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True)

    def step() -> None:
        backward(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return step


def contenders(dtype: str, args: argparse.Namespace) -> dict[str, Callable[..., Step]]:
    cap = {} if args.bucket_cap_mb is None else {"bucket_cap_mb": args.bucket_cap_mb}
    wide = {} if dtype == "fp32" else {"ours, reducing in fp32": partial(ours, **cap)}
    return {
        "ours": partial(ours, grad_sync_dtype=dtype, **cap),
        **wide,
        "DDP + fused AdamW": under_ddp,
        "DDP + ZeroRedundancyOptimizer": partial(under_ddp, zero=True),
        "FSDP2 + fused AdamW": under_fsdp2,
    }


def time_steps(build: Callable[..., Step], dtype: str, args: argparse.Namespace) -> list[tuple[float, int]]:
    """Each step's seconds and page faults."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    tokens = torch.randint(MODELS[args.model][0][0], (1, args.tokens + 1), generator=generator)
    step, samples = build(build_gpt2(args.model), dtype, partial(language_loss, tokens)), []
    for _ in range(args.warmup + args.rounds):
        start, faults = time.perf_counter(), page_faults()
        step()
        dist.barrier()
        samples.append((time.perf_counter() - start, page_faults() - faults))
    return samples[args.warmup :]


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def speed(size: int, args: argparse.Namespace) -> None:
    for dtype in args.dtype:
        samples = defaultdict(list)
        for _ in range(args.repeats):  # in turns, so that all see the same machine
            for name, build in contenders(dtype, args).items():
                samples[name] += on_ranks(size, partial(time_steps, build, dtype, args))
        medians = {name: list(map(statistics.median, zip(*s, strict=True))) for name, s in samples.items()}
        print(f"\n{args.model}, {dtype}, {size} ranks, {args.tokens} tokens per rank")
        print(f"  {'':32}{'ms':>8}{'x ours':>8}{'page faults':>13}")
        for name, (seconds, faults) in medians.items():
            print(f"  {name:32}{seconds * 1e3:8.0f}{seconds / medians['ours'][0]:8.2f}{faults:13,.0f}")


def gradients_of_ones(model: Module) -> None:
    """A backward pass with no activations, which allocates each gradient as it reaches the parameter."""
    sum(param.sum() for param in model.parameters()).backward()


def resident_bytes(name: str, bucket_cap_mb: float) -> tuple[float, float]:
    """Per parameter, between steps and at the peak. Resident bytes, so that nothing can hide."""

    def build(shapes: list[tuple[int, ...]]) -> Step:
        model = torch.nn.ParameterList(torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes)
        return ours(model, "bf16", gradients_of_ones, grad_sync_dtype="bf16", bucket_cap_mb=bucket_cap_mb)

    return_freed_memory()
    build(MODELS["tiny"])()  # loads the compiler
    empty, count = resident(), sum(map(math.prod, MODELS[name]))
    step = build(MODELS[name])
    step()
    reset_peak()
    step()
    return (resident() - empty) / count, (peak_resident() - empty) / count


def memory(size: int, args: argparse.Namespace) -> None:
    cap = args.bucket_cap_mb or 10
    held, peak = on_ranks(size, partial(resident_bytes, args.model, cap))
    buffers = {1: 0, 2: 3}.get(size, 5) * cap * 2**20 / sum(map(math.prod, MODELS[args.model]))
    formula = 2 + 12 / size
    error = held / (formula + buffers) - 1
    print(
        f"{size} ranks: {held:.3f} bytes per parameter between steps, {error:+.1%} on "
        f"{formula:g} + {buffers:.3f} in bucket buffers; {peak:.3f} at the peak of backward"
    )


def on_ranks(size: int, work: Callable[[], Any]) -> Any:
    """Run a function on new ranks, and return the first rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (size, folder, work), nprocs=size)
        return torch.load(f"{folder}/0.pt")


def run_rank(rank: int, size: int, folder: str, work: Callable[[], Any]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    torch.save(work(), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument(
        "--ranks", nargs="+", type=int, help="default: 2 for speed, and 1, 2 and 4 for memory"
    )
    parser.add_argument("--model", choices=[name for name in MODELS if name != "many"], default="gpt2")
    parser.add_argument("--dtype", nargs="+", choices=["bf16", "fp32"], default=["bf16", "fp32"])
    parser.add_argument(
        "--bucket-cap-mb", type=float, help="default: the optimizer's for speed, 10 for memory"
    )
    parser.add_argument("--tokens", type=int, default=16, help="per rank and step")
    parser.add_argument("--rounds", type=int, default=7, help="timed steps in each run")
    parser.add_argument("--warmup", type=int, default=3, help="steps before those")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender")
    args = parser.parse_args()
    print(describe("cpu"), flush=True)
    for size in args.ranks or ([2] if args.what == "speed" else [1, 2, 4]):
        {"speed": speed, "memory": memory}[args.what](size, args)


if __name__ == "__main__":
    main()
