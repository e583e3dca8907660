"""Time `MegatronOptimizer.step()`, ours against megatron-core's own, on one rank under its real DDP.

python -m scripts.benchmark_megatron [--model gpt2] [--device cuda]
"""

import argparse
import gc
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import __version__, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer import get_megatron_optimizer as get_stock_optimizer
from megatron.core.transformer import TransformerConfig

from nemo_optim.integrations.megatron import get_megatron_optimizer
from nemo_optim.parallel.network import loopback
from scripts.measuring import describe, interleave
from scripts.recipes import MODELS, storage_bytes

PEERS = ("stock", "stock-fused")
"""Stock is torch's AdamW unless Transformer Engine or apex is installed. Only that one has `fused=True`."""


@contextmanager
def one_rank(device: str) -> Iterator[None]:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback()
    with ExitStack() as stack:
        if device == "cpu":
            from tests.support.megatron_on_cpu import megatron_on_cpu

            stack.enter_context(megatron_on_cpu())
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel()
        stack.callback(parallel_state.destroy_model_parallel)
        yield


class Contender:
    """bf16 weights and fp32 gradients, as Megatron-LM has with --bf16. All start from the same values."""

    def __init__(self, name: str, model: str, device: str, sharded: bool) -> None:
        torch.manual_seed(0)
        weights = [torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in MODELS[model]]
        module = torch.nn.ParameterList([weight.uniform_(-0.05, 0.05) for weight in weights])
        del weights
        self.model = DistributedDataParallel(
            TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8),
            DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=sharded),
            module,
        )
        for param in module:
            param.main_grad.uniform_(-1, 1)
        self.config = OptimizerConfig(lr=1e-4, bf16=True, use_distributed_optimizer=sharded)
        build = get_megatron_optimizer if name == "ours" else get_stock_optimizer
        self.optimizer = build(self.config, [self.model])
        for group in self.optimizer.param_groups if name == "stock-fused" else ():
            group["fused"] = True
        self.norms: list[Any] = []

    def step(self) -> None:
        # Stock clips the gradients in place. A falling limit keeps them above it, as new ones would be.
        self.config.clip_grad *= 0.99
        self.norms.append(self.optimizer.step()[1])

    def held_bytes(self) -> int:
        """Weights, gradients, masters and state, counted from the tensors themselves."""
        weights = [*self.model.parameters(), *self.optimizer.get_parameters()]
        grads = [getattr(weight, name, None) for weight in weights for name in ("grad", "main_grad")]
        state = [value for entry in self.optimizer.optimizer.state.values() for value in entry.values()]
        return storage_bytes([*weights, *grads, *state])


def compare(
    model: str,
    peer: str,
    device: str,
    sharded: bool,
    rounds: int,
    warmup: int = 2,
    say: Callable[[str], None] = print,
) -> None:
    """Time our step and a peer's in turns, print a line for each, and check that they have done the same."""
    gc.collect()  # an earlier comparison's optimizers would fill a GPU
    contenders = {name: Contender(name, model, device, sharded) for name in ("ours", peer)}
    adam = type(contenders[peer].optimizer.optimizer)
    if peer == "stock-fused" and adam is not torch.optim.AdamW:
        return
    times = interleave({name: each.step for name, each in contenders.items()}, device, rounds, warmup)
    count = sum(map(math.prod, MODELS[model]))
    say(f"\n{model}, {count / 1e6:.1f}M parameters, use_distributed_optimizer={sharded}")
    say(f"  {'':20}{'ms':>9}{'x ours':>8}{'bytes/param':>13}")
    for name, contender in contenders.items():
        seconds, held = times[name][0], contender.held_bytes() / count
        say(f"  {name:20}{seconds * 1e3:9.2f}{seconds / times['ours'][0]:8.2f}{held:13.2f}")
    say(f"  {peer} uses {adam.__module__}")
    ours, theirs = contenders.values()
    torch.testing.assert_close(float(ours.norms[0]), float(theirs.norms[0]), rtol=1e-2, atol=0)
    for weights in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(*weights, rtol=2**-7, atol=1e-5)  # one bf16 step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(f"{describe(args.device)}, megatron-core {__version__}")
    with one_rank(args.device):
        for sharded in (False, True):
            for peer in PEERS:
                compare(args.model, peer, args.device, sharded, args.rounds)


if __name__ == "__main__":
    main()
