"""Fast, exact fused Adam and Muon optimizers for NeMo, Megatron and plain PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
    from nemo_optim.optimizers.distributed_muon import DistributedMuon
    from nemo_optim.optimizers.fused_adam import MegatronFusedAdam
    from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
    from nemo_optim.registry import register
    from nemo_optim.scaling.accumulating import AccumulatingGradScaler
    from nemo_optim.scaling.grad_scaler import GradScaler

__all__ = [
    "AccumulatingGradScaler",
    "DistributedFusedAdam",
    "DistributedMuon",
    "GradScaler",
    "MegatronFusedAdam",
    "MixedPrecisionOptimizer",
    "register",
]

# Names load on first use, so that the command line can answer before torch is imported.
_MODULES = {
    "AccumulatingGradScaler": "scaling.accumulating",
    "DistributedFusedAdam": "optimizers.distributed_adam",
    "DistributedMuon": "optimizers.distributed_muon",
    "GradScaler": "scaling.grad_scaler",
    "MegatronFusedAdam": "optimizers.fused_adam",
    "MixedPrecisionOptimizer": "optimizers.mixed_precision",
    "register": "registry",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
