"""Fused Adam on whole tensors or on FSDP's shards, in two passes over memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from nemo_optim.diagnostics import name_of
from nemo_optim.grads.base import GradList, check_norm_type
from nemo_optim.grads.local import LocalGrads
from nemo_optim.kernels.checks import check_gradient, check_storage, check_weight
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import Batch, StepDecision, is_capturing
from nemo_optim.kernels.metadata import TensorList, metadata_of
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.adam_base import AdamBase
from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.dtypes import DType, check_master_dtype, read_format, read_moment_dtype
from nemo_optim.optimizers.hyperparameters import hyperparam_table
from nemo_optim.optimizers.masters import (
    MASTER_KEYS,
    MasterPolicy,
    convert_master,
    empty_state,
    stored_master,
)
from nemo_optim.optimizers.moments import CONVERTED, copy_moments, fit_moments, has_format, zero_moments
from nemo_optim.optimizers.sharded.options import read_flags
from nemo_optim.optimizers.state_dicts import TENSOR_KEYS, index_state, read_state_dict
from nemo_optim.parallel.model import ModelParallelism
from nemo_optim.torch_internals import local_tensor, local_tensors, sharded_like


class MegatronFusedAdam(AdamBase):
    """Adam or AdamW with the overflow check, unscaling, one global clip and fp32 masters fused in.

    The positional arguments are those of apex's FusedAdam. After a step, `last_step.grad_norm` and
    `last_step.skipped` tell what happened. With DTensor or FSDP1 parameters, each rank steps its own shards,
    and the norm and the skip are still those of the whole model.

    Args:
        params: Parameters, named parameters or groups. fp32, fp16 and bf16 mix freely.
        lr: The learning rate.
        bias_correction: Whether to correct the moments for starting at zero.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        adam_w_mode: Decoupled weight decay. If false, the decay is added to the gradient.
        weight_decay: The strength of that decay.
        amsgrad: Must be false.
        set_grad_none: The default of `zero_grad(set_to_none)`.
        capturable: Keep every group's settings on the device, so that a step can be captured in a CUDA
            graph. `group["lr"]` is then a tensor.
        master_weights: Keep an exact fp32 master of each 16-bit weight.
        max_norm: The limit on the L2 norm of all gradients together. 0 means no clipping.
        norm_type: Must be 2.
        store_param_remainders: Store a bf16 weight's master as its low 16 bits. True unless turned off.
        model_parallel_group: The tensor and pipeline ranks that share one copy of the model. By default
            megatron-core's, if it is initialized.
        tensor_parallel_group: The tensor ranks among those. Needed only for a pipeline outside megatron-core.
        backend: "auto", "numba", "triton" or "torch".
        dtype: The dtype of the moments: "fp32", "bf16" or "uint8", or that torch dtype. The narrow ones are
            rounded stochastically. Masters stay exact.
        master_weight_dtype: Transformer Engine's keyword. Must be fp32, as a torch dtype or a string.
        exp_avg_dtype: The first moment's dtype, if it is not `dtype`.
        exp_avg_sq_dtype: The second moment's dtype, if it is not `dtype`.
        use_decoupled_grad: Take a parameter's gradient from its `decoupled_grad` attribute, if that is set.
        foreach: Accepted from configs written for torch's AdamW, where it only chooses an implementation.
        fused: The same.
    """

    use_decoupled_grad = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = True,
        *,
        max_norm: float | None = 0.0,
        norm_type: float = 2,
        store_param_remainders: bool | None = None,
        model_parallel_group: ProcessGroup | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        backend: str = "auto",
        dtype: DType = "fp32",
        master_weight_dtype: DType = None,
        exp_avg_dtype: DType = None,
        exp_avg_sq_dtype: DType = None,
        use_decoupled_grad: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        check_norm_type(norm_type)
        check_master_dtype(master_weight_dtype if master_weights else None)
        self.state_format = read_format(read_moment_dtype("dtype", dtype), exp_avg_dtype, exp_avg_sq_dtype)
        (self.use_decoupled_grad,) = read_flags(use_decoupled_grad=use_decoupled_grad).values()
        parallelism = ModelParallelism(model_parallel_group, tensor_parallel_group)
        self.grads = LocalGrads(self, max_norm, Kernels(backend), parallelism)
        self.set_grad_none = set_grad_none
        self._masters = MasterPolicy.from_options(master_weights, store_param_remainders)
        self._fitted: object = None
        """A signature of the weights and their state at the last check. If it changes, check again."""
        self._add_groups(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad, capturable
        )

    def apply_update(self, found: GradList, decision: StepDecision) -> None:
        hyperparams = hyperparam_table(self.param_groups, self.grads.device)
        batch = self._batch(found)
        self.grads.kernels.update(batch, hyperparams, decision)
        if batch.weights is not found.params:  # A DTensor has a version counter apart from its shard's.
            torch.autograd.graph.increment_version(found.params)

    def apply_first_update(self, found: GradList, decision: StepDecision, is_dummy: Tensor) -> None:
        self.apply_update(found, decision._replace(found_inf=decision.found_inf | is_dummy))

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients. A `main_grad` is always zeroed in place, as it belongs to a shared buffer."""
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        super().zero_grad(set_to_none)
        for param in params_of(self) if self.use_decoupled_grad else ():
            if (grad := getattr(param, "decoupled_grad", None)) is not None:
                param.decoupled_grad = None if set_to_none else grad.detach().zero_()  # type: ignore[attr-defined]

    def _batch(self, found: GradList) -> Batch:
        params = found.params
        states = list(map(self.state.__getitem__, params))
        weights = params if (shards := local_tensors(params)) is params else TensorList(shards)
        signature = list(map(id, params)), metadata_of(weights).layout
        if (signature, list(map(len, states))) != self._fitted:
            for weight, grad in zip(weights, found.tensors, strict=True):
                check_weight(weight)
                check_gradient(weight, grad)
            states = [self._fit_state(param) for param in params]
            self._fitted = signature, list(map(len, states))
        batch = Batch(weights, found.tensors, [], [], [], [], found.groups, [0] * len(params))
        self.state_format.add_moments(batch, states)
        for param, state in zip(params, states, strict=True):
            batch.masters.append(state["remainder"] if "remainder" in state else state.get("master", param))
            batch.steps.append(state["step"])
        if set(map(type, batch.steps)) - {Tensor}:  # the user has set a step count to a number
            batch.steps = [self._fit_state(param)["step"] for param in params]
        if all(map(is_, batch.masters, params)):
            batch.masters = weights  # so that their metadata is not read twice
        elif weights is not params:
            batch.masters = local_tensors(batch.masters)
        if weights is not params:
            batch.exp_avgs, batch.exp_avg_sqs = map(local_tensors, (batch.exp_avgs, batch.exp_avg_sqs))
        return batch

    def _fit_state(self, param: Tensor) -> dict[str, Tensor]:
        """Create a parameter's state, or convert it after the weight has changed device or dtype."""
        state, weight, key = self.state[param], local_tensor(param), self._masters.key(param.dtype)
        forms = [name for name in MASTER_KEYS if name in state]
        placed = getattr(state.get("step"), "device", None) == weight.device
        if placed and has_format(state, self.state_format, weight.device) and forms == ([key] if key else []):
            return state
        if is_capturing(param.device):
            raise RuntimeError(
                f"The state of {name_of(self, param)} would be made inside a CUDA graph, and so reset by "
                "every replay. Run one step that reaches this parameter before the capture"
            )
        fit_moments(param, state, self.state_format)
        step = state.get("step", weight.new_zeros(()))  # A copy of the number 0 would wait for the device.
        state["step"] = torch.as_tensor(local_tensor(step), dtype=torch.float32, device=weight.device)
        if key:
            check_storage(weight, weight.device)
            state[key] = _convert_master(param, state, key)
        for name in forms:
            if name != key:
                del state[name]
        return state

    def state_shards(self) -> list[StateShard]:
        self._check_unsharded()
        states = {param: state for param in params_of(self) if "step" in (state := self.state.get(param, {}))}
        return [
            StateShard(param, 0, state["step"], {k: state[k].view(-1) for k in TENSOR_KEYS if k in state})
            for param, state in states.items()
        ]

    def state_shards_to_load(self, master_forms: Mapping[Tensor, str | None]) -> list[StateShard]:
        self._check_unsharded()
        self._fitted = None
        self.state.clear()
        for param, form in master_forms.items():
            self.state[param] = self._zero_state(param)
            if form and self._masters.key(param.dtype):
                self.state[param][form] = convert_master(param, None, form)
        return self.state_shards()

    def save_state(self) -> dict[str, Any]:
        saved = {"state": index_state(self.state, params_of(self)), "param_groups": self.save_groups()}
        # DCP reads only the keys that it is given, so here it would load no moments and raise no error.
        # With a key that a trained optimizer's checkpoint lacks, it fails and names that key.
        return saved if saved["state"] else saved | {"new_optimizer_has_no_state_to_load_into": True}

    def load_state(self, state_dict: dict[str, Any]) -> None:
        saved = read_state_dict(state_dict, self.param_groups, partial(name_of, self))
        if saved.has_masters and not self._masters.enabled:
            self.grads.warn_once("The state dict's master weights are dropped, because master_weights=False.")
        self.load_groups(saved.settings)
        self._fitted, loaded, converted = None, {}, False
        for param in params_of(self):
            entry, in_place = saved.state.get(param), self.capturable and "step" in self.state.get(param, {})
            if entry or in_place:
                state = self._zero_state(param)
                if entry:
                    converted |= _copy_entry(param, state, entry)
                loaded[param] = self._load_in_place(param, state) if in_place else state
        self.state.clear()
        self.state.update(loaded | saved.other)
        for param, extra in saved.extras.items():
            self.state[param].update(extra)
        if converted:
            self.grads.warn_once(CONVERTED)

    def _zero_state(self, param: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=param.device)
        return {"step": step} | zero_moments(param, self.state_format)

    def _load_in_place(self, param: Tensor, source: dict[str, Tensor]) -> dict[str, Tensor]:
        """Load into the existing tensors, whose addresses a captured graph may hold."""
        state = self._fit_state(param)
        if key := self._masters.key(param.dtype):
            source[key] = _convert_master(param, source, key)
        loaded = {name: state[name] for name in source if name in state}
        for name, tensor in loaded.items():
            local_tensor(tensor).copy_(local_tensor(source[name]))
        return loaded


def _convert_master(param: Tensor, state: dict[str, Tensor], key: str) -> Tensor:
    stored = stored_master(state)
    stored = None if stored is None else local_tensor(stored)
    return sharded_like(param, convert_master(local_tensor(param), stored, key))


def _copy_entry(param: Tensor, state: dict[str, Tensor], entry: dict[str, Any]) -> bool:
    """Copy a saved entry into new state, and return whether its moments were converted.

    Its master is converted only at the next step, as weights may be loaded later.
    """
    state["step"].fill_(entry["step"])
    for name in MASTER_KEYS.keys() & entry:
        shard = empty_state(local_tensor(param), MASTER_KEYS[name])
        state[name] = sharded_like(param, shard.copy_(entry[name]))
    return copy_moments({name: local_tensor(tensor) for name, tensor in state.items()}, entry)
