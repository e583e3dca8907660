"""The host's work in one step of a sharded optimizer, by world size, on torch's fake process group.

python -m scripts.benchmark_scaling [--ranks 8 64 512 1024] [--micro-batches 1] [--muon]

The fake group takes the route of NCCL and moves no data. The model has the tensors and the number of buckets
of Llama 7B, but each matrix and each bucket is 1,024 times smaller, so that the time is the host's.
The fake group imitates a collective by looping over the ranks, which NCCL does not. That time is shown apart.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_optim import DistributedFusedAdam, DistributedMuon
from nemo_optim.parallel import collectives
from scripts.measuring import describe

_WIDTH, _INNER, _VOCABULARY = 4096 // 32, 11008 // 32, 32000 // 32
_LAYER = [(_WIDTH,), *[(_WIDTH, _WIDTH)] * 4, (_WIDTH,), *[(_INNER, _WIDTH)] * 3]
_AROUND = [(_VOCABULARY, _WIDTH)], [(_WIDTH,), (_VOCABULARY, _WIDTH)]


class Operations(TorchDispatchMode):
    """Counts the operations that reach torch's dispatcher, views included, and the collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.collectives: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.total += 1
        if func.namespace == "c10d" and _group_of(args).size() > 1:
            self.collectives[func.overloadpacket.__name__.strip("_")] += 1
        return func(*args, **kwargs or {})


def _group_of(args: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))


@contextmanager
def fake_world(size: int, rank: int = 0) -> Iterator[None]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def build_step(
    micro_batches: int = 1, muon: bool = False, layers: int = 32, **options: Any
) -> Callable[[], None]:
    """A step whose backward passes do nothing but give each parameter a gradient."""
    shapes = [*_AROUND[0], *_LAYER * layers, *_AROUND[1]]
    params = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    options |= {"max_norm": 1.0, "bucket_cap_mb": 100 / 1024}
    if muon:
        hidden = [param for param in params if param.dim() == 2 and len(param) != _VOCABULARY]
        others = [param for param in params if param.dim() != 2 or len(param) == _VOCABULARY]
        groups = [{"params": hidden, "use_muon": True}, {"params": others, "use_muon": False}]
        optimizer = DistributedMuon(groups, **options)
    else:
        optimizer = DistributedFusedAdam(params, **options)

    def step() -> None:
        for left in reversed(range(micro_batches)):
            with optimizer.no_sync(greedy_grad_copy=True) if left else nullcontext():
                torch.stack([param.sum() for param in params]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def count_operations(step: Callable[[], None]) -> Operations:
    """Of a step after the first, which also makes the state."""
    step()
    with Operations() as operations:
        step()
    return operations


def time_step(step: Callable[[], None]) -> tuple[float, float]:
    """Return the seconds outside the buckets' collectives, and inside them."""
    inside = []

    def timed(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, work = time.perf_counter(), collective(*args, **kwargs)
            inside.append(time.perf_counter() - start)
            return work

        return call

    names = ("_reduce_scatter", "_all_gather", "_reduce", "_broadcast")
    with patch.multiple(collectives, **{name: timed(getattr(collectives, name)) for name in names}):
        start = time.perf_counter()
        step()
        return time.perf_counter() - start - sum(inside), sum(inside)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512, 1024])
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--muon", action="store_true", help="its time includes this rank's matrix products")
    args = parser.parse_args()
    print(f"{describe('cpu')}\n{'ranks':>6}{'operations':>12}{'collectives':>13}{'host ms':>9}{'fake ms':>9}")
    for size in args.ranks:
        with fake_world(size):
            step = build_step(args.micro_batches, args.muon)
            counted = count_operations(step)
            samples = [time_step(step) for _ in range(args.rounds)]
        host, fake = (1e3 * statistics.median(column) for column in zip(*samples, strict=True))
        print(
            f"{size:6}{counted.total:12,}{counted.collectives.total():13,}{host:9.0f}{fake:9.0f}", flush=True
        )


if __name__ == "__main__":
    main()
