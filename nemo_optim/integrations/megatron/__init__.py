"""Our fused Adam as a `MegatronOptimizer`, for Megatron-LM's own training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_optim.integrations.megatron.factory import get_megatron_optimizer

__all__ = ["get_megatron_optimizer"]


def __getattr__(name: str) -> Any:
    """Import megatron-core only on first use, so that the launcher leaves it to the script to find."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.factory"), name)
