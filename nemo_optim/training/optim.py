"""Builds the optimizer and scheduler through NeMo's registry, and the loss scaler."""

import inspect
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from nemo.core.optim.lr_scheduler import AVAILABLE_SCHEDULERS, EPOCH_SCHEDULERS, get_scheduler
from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS, get_optimizer
from torch.optim.lr_scheduler import LRScheduler

from nemo_optim import registry
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.fused_adam import MegatronFusedAdam
from nemo_optim.optimizers.mixed_precision import MixedPrecisionOptimizer
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.config.schema import ScalerConfig
from nemo_optim.training.errors import ConfigError, suggest
from nemo_optim.training.launch.console import warn

# Each of these unscales, clips and skips by itself, and reports the outcome in `last_step`.
SteppingOptimizer = MegatronFusedAdam | DistributedFusedAdam | MixedPrecisionOptimizer

_WRAPPER_OPTIONS = ("max_norm", "norm_type", "backend")
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_LOOKAHEAD = 2
_APEX_NAMES = ("fused_adam", "lamb", *(f"apex_{name}" for name in registry.OPTIMIZERS))


def build_optimizer(block: dict[str, Any], model: torch.nn.Module) -> SteppingOptimizer:
    """Build the optimizer that `block` names. Another library's gets a `MixedPrecisionOptimizer` wrapper."""
    registry.register()
    name = block["name"]
    options = {key: value for key, value in block.items() if key not in ("name", "sched")}
    if name not in AVAILABLE_OPTIMIZERS:
        raise ConfigError(_why_missing(name))
    ours = name in registry.OPTIMIZERS
    wrapper = {} if ours else {key: options.pop(key) for key in _WRAPPER_OPTIONS if key in options}
    _refuse_unknown("optim", name, options, AVAILABLE_OPTIMIZERS[name])
    if name == "distributed_fused_adam":  # Safe here, since all ranks read their weights together.
        options.setdefault("param_sync_lookahead", _LOOKAHEAD)
    groups = [
        {"params": [param for param in model.parameters() if param.dim() > 1]},
        {"params": [param for param in model.parameters() if param.dim() <= 1], "weight_decay": 0.0},
    ]
    try:
        optimizer = get_optimizer(name, **options)(groups)
        return optimizer if ours else MixedPrecisionOptimizer(optimizer, **wrapper)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"optim: {name} refused its settings: {error}") from None


def build_scheduler(
    block: dict[str, Any] | None, optimizer: torch.optim.Optimizer, max_steps: int
) -> LRScheduler | None:
    """Build the scheduler that `optim.sched` names. Returns None for a constant learning rate."""
    if block is None:
        return None
    name = block["name"]
    options = {key: value for key, value in block.items() if key != "name" and value is not None}
    per_step = AVAILABLE_SCHEDULERS.keys() - EPOCH_SCHEDULERS.keys()
    if name not in per_step:
        problem = "steps by epochs, and the trainer has none" if name in EPOCH_SCHEDULERS else "is not known"
        raise ConfigError(f"optim.sched.name={name} {problem}. {suggest(name, per_step)}")
    _refuse_unknown("optim.sched", name, options, AVAILABLE_SCHEDULERS[name])
    try:
        return get_scheduler(name, **{"max_steps": max(max_steps, 1), **options})(optimizer)
    except (ValueError, TypeError, AssertionError, ZeroDivisionError) as error:
        raise ConfigError(f"optim.sched: {name} refused its settings: {error}") from None


def _why_missing(name: str) -> str:
    if name in _APEX_NAMES:
        return (
            f"optim={name} needs NVIDIA's apex and a GPU. Use NVIDIA's PyTorch container, or build apex with "
            "its CUDA extensions from https://github.com/NVIDIA/apex (the `apex` on PyPI is an unrelated "
            "package). optim=megatron_fused_adam needs neither."
        )
    return f"optim.name={name} is not in NeMo's registry. {suggest(name, AVAILABLE_OPTIMIZERS)}"


def _refuse_unknown(block: str, name: str, options: dict[str, Any], cls: Callable[..., object]) -> None:
    known = _constructor_options(cls)
    for key in options:
        if key not in known:
            raise ConfigError(
                f"{block}.{key} is not an option of {name}. {suggest(key, known)} "
                f"To remove it, write '~{block}.{key}'."
            )


def _constructor_options(cls: Any) -> set[str]:
    """List the keywords that a class accepts, following `**kwargs` up to its bases."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        arguments = inspect.signature(base.__init__).parameters.values()
        names |= {arg.name for arg in arguments if arg.kind not in (arg.VAR_KEYWORD, arg.VAR_POSITIONAL)}
        if all(arg.kind != arg.VAR_KEYWORD for arg in arguments):
            break
    return names - {"self", "params", "optimizer"}


def build_scaler(settings: ScalerConfig, dtype: torch.dtype, device: torch.device) -> GradScaler | None:
    try:
        scaler = GradScaler(device.type, **asdict(settings))
    except ValueError as error:
        message = str(error)
        for key in asdict(settings):
            message = re.sub(rf"\b{key}\b", f"scaler.{key}", message)
        raise ConfigError(message) from None
    if dtype == torch.float16:
        return scaler
    if settings != ScalerConfig():
        warn(f"scaler.* has no effect in {DTYPE_NAMES[dtype]}: only trainer.precision=16 scales the loss.")
    return None
