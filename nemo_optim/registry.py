"""Registers our optimizers by name with NeMo."""

import inspect
from dataclasses import field, make_dataclass
from typing import Any

from torch.optim import Optimizer

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.distributed_muon import DistributedMuon
from nemo_optim.optimizers.fused_adam import MegatronFusedAdam

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "megatron_fused_adam": MegatronFusedAdam,
    "distributed_fused_adam": DistributedFusedAdam,
    "muon": DistributedMuon,
}
DISPLACED = {name: f"apex_{name}" if "adam" in name else f"other_{name}" for name in OPTIMIZERS}
"""The name to which an earlier holder of each of our names moves."""


def register() -> None:
    """Put our optimizers in NeMo's registry. Safe to repeat.

    Where apex is installed NeMo has already taken the Adams' names. Its entries move to `apex_<name>`.
    """
    from nemo.core.config.optimizers import AVAILABLE_OPTIMIZER_PARAMS, OptimizerParams
    from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS, register_optimizer

    for name, optimizer in OPTIMIZERS.items():
        holder = AVAILABLE_OPTIMIZERS.get(name)
        if holder is optimizer:
            continue
        if holder is not None:
            AVAILABLE_OPTIMIZERS[DISPLACED[name]] = AVAILABLE_OPTIMIZERS.pop(name)
        # NeMo stores the dataclass under the class's name, which NeMo's own apex subclass shares...
        AVAILABLE_OPTIMIZER_PARAMS.pop(f"{optimizer.__name__}_params", None)
        params = _params_dataclass(optimizer, OptimizerParams)
        register_optimizer(name, optimizer, params)
        # ...but `name: auto` looks it up under the registry name.
        AVAILABLE_OPTIMIZER_PARAMS[f"{name}_params"] = params


def _params_dataclass(optimizer: type[Optimizer], base: type) -> type:
    """Build NeMo's config dataclass from the constructor's signature, so that the two cannot drift apart."""
    options = [
        (name, Any, field(default=argument.default))
        for name, argument in inspect.signature(optimizer).parameters.items()
        if argument.default is not argument.empty
    ]
    return make_dataclass(f"{optimizer.__name__}Params", options, bases=(base,))
