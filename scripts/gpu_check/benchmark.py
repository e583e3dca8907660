"""The stages that time the step against its peers, and say whether it meets its targets."""

from scripts.benchmark_step import Comparison, compare
from scripts.gpu_check.context import Context
from scripts.recipes import DTYPES

BANDWIDTH_TARGET = 0.85
"""The share of a device copy's bandwidth that the 1B bf16 step should reach."""
SPEEDUP_TARGET = 2.0
"""How many times as fast as torch's eager recipe that step should be."""
_TORCH_PEERS = ("torch-usual", "torch-best")
_OPTIONAL_PEERS = ("apex", "transformer-engine")


def eager(context: Context) -> None:
    """A missed target is reported, but does not fail the stage: it calls for tuning, not for a fix."""
    for dtype in DTYPES:
        for peer in (*_TORCH_PEERS, *(_OPTIONAL_PEERS if dtype == "bf16" else ())):
            with context.attempt(f"{dtype} against {peer}"):
                result = _compare(context, dtype, peer)
                if dtype == "bf16" and peer in _TORCH_PEERS:
                    for line in judge(result, peer):
                        context.note(line if context.model == "1b" else f"{line} (meant for the 1b model)")


def compiled(context: Context) -> None:
    """Compare with `torch.compile`. This is a stage of its own because compiling can take minutes."""
    _compare(context, "bf16", "torch-compiled")


def judge(result: Comparison, peer: str) -> list[str]:
    share, speedup = result.bandwidth_share, result.seconds[peer] / result.seconds["ours"]
    targets = {
        f"{share:.1%} of copy bandwidth (target {BANDWIDTH_TARGET:.0%})": share >= BANDWIDTH_TARGET,
        f"{speedup:.2f} times as fast as {peer} (target {SPEEDUP_TARGET:g})": speedup >= SPEEDUP_TARGET,
    }
    return [f"{'met' if met else 'MISSED'}: {figure}" for figure, met in targets.items()]


def _compare(context: Context, dtype: str, peer: str) -> Comparison | None:
    size = {"rounds": 1, "warmup": 0, "copy_bytes": 1 << 16} if context.rehearsal else {"rounds": 15}
    return compare(context.model, dtype, [peer], "cuda", say=context.note, **size)
