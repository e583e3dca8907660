"""Megatron's wrappers of an Adam, without their copies of the weights. Each holds a part of the model.

Megatron makes one part for the dense layers and one for the experts. Ours only hold and save state, since the
chain steps them together.

This file uses megatron-core's private helper that matches saved parameter groups to the current ones.
"""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.optimizer import (
    get_param_id_to_sharded_param_map,
    make_sharded_optimizer_tensor,
    optim_state_to_sharding_state,
)
from megatron.core.optimizer.optimizer import (
    Float16OptimizerWithFloat16Params,
    FP32Optimizer,
    MegatronOptimizer,
    MixedPrecisionOptimizer,
)
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.integrations.megatron.adam import PartAdam, Source
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.model import is_expert

_MASTERS = "fp32_from_fp16_params"


def or_empty(optimizer: Optimizer | None) -> Optimizer:
    """Give a part without parameter groups an Adam too, so that it joins the reductions and can be saved."""
    if optimizer is None:
        optimizer = torch.optim.AdamW([{"params": []}])
        optimizer.param_groups.clear()
    return optimizer


def refuse_half_step(*_: object) -> NoReturn:
    raise RuntimeError(
        "nemo-optim checks, clips and updates in one call: step() of the optimizer that "
        "get_megatron_optimizer returned. It cannot be chained with another one, as by --optimizer muon"
    )


class Part(MegatronOptimizer):
    optimizer: PartAdam
    step = prepare_grads = step_with_ready_grads = clip_grad_norm = refuse_half_step

    def take_over(self, config: Any, model_chunks: Sequence[Any]) -> None:
        """Replace the Adam that Megatron has built. It sets our process groups only after `__init__`."""
        names = {
            p: re.sub(r"^(module\.)+", "", name) for c in model_chunks for name, p in c.named_parameters()
        }
        sources = {
            weight: Source(names[param], param, span, self._counts(param))
            for weight, param, span in self.slices()
        }
        group, device = self.get_grad_stats_parallel_group(), self.get_loss_scale().device
        self.optimizer = PartAdam(self.optimizer, config, sources, group, device)
        self.config, self.is_stub_optimizer = config, not self.optimizer.param_groups
        self.init_state_fn = lambda *_: None

    def slices(self) -> list[tuple[Tensor, Tensor, slice | None]]:
        """List each tensor to step, with the model's parameter and the elements of it that it covers."""
        return [(param, param, None) for param in params_of(self.optimizer)]

    def _counts(self, param: Tensor) -> bool:
        group = self.tp_group
        if is_expert(param):
            group = (
                getattr(self, "expert_tp_group", None) or parallel_state.get_expert_tensor_parallel_group()
            )
        return param_is_not_shared(param) and param_is_not_tensor_parallel_duplicate(param, group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop any `.grad`. As with Megatron's own optimizer, DDP's `zero_grad_buffer` clears the buffers."""
        for source in self.optimizer.sources.values():
            source.param.grad = None

    def reload_model_params(self, state_dict: dict[str, Any] | None = None) -> None:
        for weight in self.optimizer.sources:
            self.optimizer.reset_master(weight)

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Raise if a state dict does not fit, before any part has loaded its own."""

    def offload_to_cpu(self) -> None:
        """Move the state to the host. Unlike Megatron's masters, the tensors that we step are the model's."""
        for state in self.optimizer.state.values():
            state.update({key: tensor.cpu() for key, tensor in state.items()})
        torch.cuda.empty_cache()

    def restore_from_cpu(self) -> None:
        for weight, state in self.optimizer.state.items():
            state.update({key: tensor.to(weight.device) for key, tensor in state.items()})


class _UnshardedPart(Part):
    """Every data-parallel rank holds the full state."""

    def adam_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Return what our Adam loads from a state dict in Megatron's layout, and leave that as it is."""
        saved = dict(state_dict["state"])
        step = {"step": saved.pop("common_step")} if "common_step" in saved else {}
        groups = [dict(group) for group in state_dict["param_groups"]]
        return {
            "state": {index: entry | step for index, entry in saved.items()},
            "param_groups": self._filter_and_reorder_param_groups(self.optimizer.param_groups, groups),
        }

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.read_state(self.adam_state(state_dict))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(self.adam_state(state_dict))
        if "grad_scaler" in state_dict and self.grad_scaler:
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


class FP32Part(_UnshardedPart, FP32Optimizer):
    grad_scaler = None

    def __init__(self, optimizer: Optimizer | None, *args: Any) -> None:
        super().__init__(or_empty(optimizer), *args)


class Float16Part(_UnshardedPart, Float16OptimizerWithFloat16Params):
    def __init__(self, optimizer: Optimizer | None, *args: Any) -> None:
        # The direct parent's constructor only makes the fp32 copies.
        MixedPrecisionOptimizer.__init__(self, or_empty(optimizer), *args)
        groups = [group["params"] for group in self.optimizer.param_groups]
        self.float16_groups = [[p for p in params if p.dtype != torch.float32] for params in groups]
        self.fp32_from_fp32_groups = [[p for p in params if p.dtype == torch.float32] for params in groups]
        for param in params_of(self.optimizer):
            vars(param).pop("main_param", None)  # An earlier optimizer's master would go stale.

    @property
    def fp32_from_float16_groups(self) -> list[list[Tensor]]:
        """The masters, rebuilt in fp32 for Megatron's tensor metrics."""
        return [list(map(self.optimizer.master, params)) for params in self.float16_groups]

    def state_dict(self, is_loading: bool = False) -> dict[str, Any]:
        masters = [list(map(self.optimizer.master_to_save, params)) for params in self.float16_groups]
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.grad_scaler else {}
        return {"optimizer": self.optimizer.state_dict(), _MASTERS: masters} | scaler

    def sharded_state_dict(
        self, model_sharded_state_dict: Any, is_loading: bool = False, metadata: Any = None
    ) -> dict[str, Any]:
        state_dict, params = self.state_dict(), params_of(self.optimizer)
        sharded = get_param_id_to_sharded_param_map(model_sharded_state_dict, params)
        adam, index = state_dict["optimizer"], {param: number for number, param in enumerate(params)}
        steps = [entry["step"] for entry in adam["state"].values() if "step" in entry]
        optim_state_to_sharding_state(adam, sharded, exclude_keys=("step",))
        if steps:
            adam["state"]["common_step"] = steps[0]
        # An empty list would be saved as rank 0's for all ranks, and could then not be loaded.
        groups = [
            [
                make_sharded_optimizer_tensor(sharded[index[weight]], master, "optimizer.state.fp32_param")
                for weight, master in zip(weights, masters, strict=True)
            ]
            for weights, masters in zip(self.float16_groups, state_dict.pop(_MASTERS), strict=True)
            if weights
        ]
        return state_dict | ({_MASTERS: groups} if groups else {})

    def adam_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        adam = super().adam_state(state_dict["optimizer"])
        masters = [master for group in state_dict.get(_MASTERS, ()) for master in group]
        indices = [i for i, p in enumerate(params_of(self.optimizer)) if p.dtype != torch.float32]
        if len(masters) != len(indices):
            raise ValueError(
                f"The checkpoint has {len(masters)} master weights, but this rank has {len(indices)} 16-bit "
                "parameters. Load it with --no-load-optim"
            )
        for index, master in zip(indices, masters, strict=True):
            if index in adam["state"]:  # There are no entries before the first step.
                adam["state"][index]["master"] = master
        return adam
