"""The stage that steps our Megatron optimizer beside megatron-core's own, under its DDP on one NCCL rank."""

from scripts.benchmark_megatron import PEERS, compare, one_rank
from scripts.gpu_check.context import Context


def against_stock(context: Context) -> None:
    size = {"rounds": 1, "warmup": 0} if context.rehearsal else {"rounds": 15}
    with one_rank("cuda"):
        for sharded in (False, True):
            for peer in PEERS:
                with context.attempt(f"against {peer}, with use_distributed_optimizer={sharded}"):
                    compare(context.model, peer, "cuda", sharded, say=context.note, **size)
