"""Builds the optimizer and scheduler through NeMo's registry, and the loss scaler."""

import inspect
import re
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
from nemo_optim.training.errors import ConfigError, refuse_all, suggest
from nemo_optim.training.launch.console import warn
from nemo_optim.training.param_groups import decay_groups, muon_groups

# Each of these unscales, clips and skips by itself, and reports the outcome in `last_step`.
SteppingOptimizer = MegatronFusedAdam | DistributedFusedAdam | MixedPrecisionOptimizer

_WRAPPER_OPTIONS = ("max_norm", "norm_type", "backend")
DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_LOOKAHEAD = 2
_APEX_NAMES = (
    "fused_adam",
    "lamb",
    *(name for name in registry.DISPLACED.values() if name.startswith("apex")),
)


def check_optim(block: dict[str, Any], max_steps: int) -> None:
    """Refuse an unknown optimizer, scheduler or option. It needs no model, so call it before building one."""
    registry.register()
    name, problems = block["name"], []
    if name in AVAILABLE_OPTIMIZERS:
        known = {*_constructor_options(AVAILABLE_OPTIMIZERS[name]), *_WRAPPER_OPTIONS}
        problems += _unknown_options("optim", name, _optimizer_options(block), known)
    else:
        problems.append(_why_missing(name))
    if (sched := block.get("sched")) is not None:
        name, per_step = sched["name"], AVAILABLE_SCHEDULERS.keys() - EPOCH_SCHEDULERS.keys()
        if name in per_step:
            known = _constructor_options(AVAILABLE_SCHEDULERS[name])
            problems += _unknown_options("optim.sched", name, _scheduler_options(sched), known)
        else:
            why = "steps by epochs, and the trainer has none" if name in EPOCH_SCHEDULERS else "is not known"
            problems.append(f"optim.sched.name={name} {why}. {suggest(name, per_step)}")
    refuse_all(problems)
    if block["name"] == "muon" and "eps" in block:  # It may be left over from a file's Adam.
        warn(
            f"optim.eps={block['eps']} applies only to Muon's matrices. Adam's is optim.adam_eps, so rename "
            "it if it was meant for Adam."
        )
    if sched is not None:
        _try_schedule(sched, block["lr"], max_steps)


def _try_schedule(block: dict[str, Any], lr: float, max_steps: int) -> None:
    """Compute a schedule's first and last values. Some of NeMo's divide by zero only as the run ends."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    scheduler: Any = build_scheduler(block, optimizer, max_steps)
    scheduler.last_epoch = max(max_steps - 1, 0)
    optimizer.step()
    try:
        if max_steps:
            scheduler.step()
    except ZeroDivisionError:
        raise ConfigError(
            f"optim.sched: the warmup and hold of {block['name']} end exactly at trainer.max_steps="
            f"{max_steps}, which leaves no step for its decay. Shorten one of them."
        ) from None


def build_optimizer(block: dict[str, Any], model: torch.nn.Module) -> SteppingOptimizer:
    """Build the optimizer of a checked `block`. Another library's goes into a `MixedPrecisionOptimizer`."""
    name, options = block["name"], _optimizer_options(block)
    ours = name in registry.OPTIMIZERS
    wrapper = {} if ours else {key: options.pop(key) for key in _WRAPPER_OPTIONS if key in options}
    if ours and issubclass(registry.OPTIMIZERS[name], DistributedFusedAdam):
        options.setdefault("param_sync_lookahead", _LOOKAHEAD)  # All ranks read their weights together.
    groups = muon_groups(model) if name == "muon" else decay_groups(model.parameters())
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
    name, options = block["name"], _scheduler_options(block)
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


def _optimizer_options(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.items() if key not in ("name", "sched")}


def _scheduler_options(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.items() if key != "name" and value is not None}


def _unknown_options(block: str, name: str, options: dict[str, Any], known: set[str]) -> list[str]:
    if not (unknown := [key for key in options if key not in known]):
        return []
    keys = [f"{block}.{key}" for key in unknown]
    verb, them = ("are not options", "them") if keys[1:] else ("is not an option", "it")
    hints = " ".join(dict.fromkeys(suggest(key, known) for key in unknown))
    removals = " ".join(f"'~{key}'" for key in keys)
    return [f"{', '.join(keys)} {verb} of {name}. {hints} To remove {them}, write {removals}."]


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
