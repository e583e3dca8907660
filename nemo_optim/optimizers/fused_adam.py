"""Adam over whole tensors, in two passes."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from nemo_optim.kernels.checks import check_gradient, check_storage, check_weight
from nemo_optim.kernels.interface import Batch, is_capturing
from nemo_optim.kernels.survey import survey
from nemo_optim.optimizers.adam_base import AdamBase, Piece
from nemo_optim.optimizers.base import Gradients, run_closure, stepping
from nemo_optim.optimizers.masters import (
    MASTER_KEYS,
    MasterPolicy,
    convert_master,
    empty_state,
    stored_master,
)
from nemo_optim.optimizers.state_format import read_adam
from nemo_optim.parallel.model import default_data_group

_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")


class MegatronFusedAdam(AdamBase):
    """Adam or AdamW with the overflow check, unscaling, one global clip and fp32 masters fused in.

    The positional arguments are those of apex's FusedAdam. After a step, `last_step.grad_norm` and
    `last_step.skipped` tell what happened.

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
            megatron-core's, if it is initialised.
        tensor_parallel_group: The tensor ranks among those. Needed only for a pipeline outside megatron-core.
        backend: "auto", "numba", "triton" or "torch".
    """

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
    ) -> None:
        self._set_up(max_norm, norm_type, model_parallel_group, tensor_parallel_group, backend)
        self.set_grad_none = set_grad_none
        self._masters = MasterPolicy.from_options(master_weights, store_param_remainders)
        self._fitted: object = None
        """Describes the weights, and the state that was last made to fit them."""
        self._add_groups(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad, capturable
        )

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: GradScaler | None = None) -> Any:
        """Take one step, or skip it if any rank's gradients are not finite. Returns the closure's result."""
        loss = run_closure(closure)
        self._check_capture()
        found = self._gradients()
        with stepping(), self._naming_errors(found.params, found.grads):
            scale = self._read_scale(grad_scaler)
            norm = self._measure(found.grads, self._parallelism.replicated_scope(found.params), scale)
            verdict = self._decide(norm, scale)
            self._kernels.update(self._batch(found), self._hypers(), verdict)
            self._publish(norm, verdict.skipped, scale, grad_scaler)
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Reset the gradients. A `main_grad` is always zeroed in place, as it belongs to a shared buffer."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _batch(self, found: Gradients) -> Batch:
        params = found.params
        states = list(map(self.state.__getitem__, params))
        weights = list(map(id, params)), survey(params).layout
        if (weights, list(map(len, states))) != self._fitted:
            for param, grad in zip(params, found.grads, strict=True):
                check_weight(param)
                check_gradient(param, grad)
            states = [self._fit_state(param) for param in params]
            self._fitted = weights, list(map(len, states))
        batch = Batch(params, found.grads, [], [], [], [], found.groups, [0] * len(params))
        for param, state in zip(params, states, strict=True):
            batch.exp_avgs.append(state["exp_avg"])
            batch.exp_avg_sqs.append(state["exp_avg_sq"])
            batch.masters.append(state["remainder"] if "remainder" in state else state.get("master", param))
            batch.steps.append(state["step"])
        if set(map(type, batch.steps)) - {Tensor}:  # someone has assigned a number
            batch.steps = [self._fit_state(param)["step"] for param in params]
        if all(map(is_, batch.masters, params)):
            batch.masters = params  # which spares them a second look
        return batch

    def _fit_state(self, param: Tensor) -> dict[str, Tensor]:
        """Make a parameter's state, or follow its weight to another device or dtype."""
        state, key = self.state[param], self._masters.key(param.dtype)
        forms = [name for name in MASTER_KEYS if name in state]
        placed = all(getattr(state.get(name), "device", None) == param.device for name in _ADAM_KEYS)
        if placed and forms == ([key] if key else []):
            return state
        if is_capturing(param.device):
            raise RuntimeError(
                f"The state of {self._name(param)} would be made inside a CUDA graph, and so reset by every "
                "replay. Run one step that reaches this parameter before the capture"
            )
        if not all(name in state for name in _ADAM_KEYS):
            state.update(_zero_state(param) | state)
        for name in _ADAM_KEYS:
            state[name] = torch.as_tensor(state[name], dtype=torch.float32, device=param.device)
        if key:
            check_storage(param, param.device)
            state[key] = convert_master(param, stored_master(state), key)
        for name in forms:
            if name != key:
                del state[name]
        return state

    def _pieces(self) -> list[Piece]:
        states = {param: self.state[param] for param in self._params() if self.state.get(param)}
        return [
            Piece(param, 0, state["step"], {name: t.view(-1) for name, t in state.items() if name != "step"})
            for param, state in states.items()
        ]

    def _blank_pieces(self, master_form: str | None) -> list[Piece]:
        self._fitted = None
        for param in self._params():
            self.state[param] = _zero_state(param)
            if master_form and self._masters.key(param.dtype):
                self.state[param][master_form] = convert_master(param, None, master_form)
        return self._pieces()

    def _replicas(self) -> ProcessGroup | None:
        return default_data_group()

    def _save(self) -> dict[str, Any]:
        state = {index: dict(self.state[p]) for index, p in enumerate(self._params()) if self.state.get(p)}
        return {"state": state, "param_groups": self._saved_groups()}

    def _load(self, state_dict: dict[str, Any]) -> None:
        saved = read_adam(state_dict, self.param_groups, self._name)
        if not self._masters.enabled and saved.has_masters:
            self._warn_once("The state dict's master weights are dropped, because master_weights=False.")
        self._load_settings(saved.settings)
        self._fitted = None
        for param in self._params():
            entry = saved.state.get(param)
            if self.capturable and self.state.get(param):
                self._load_in_place(param, entry)
            elif entry:
                self.state[param] = _copy_state(param, entry)
            else:
                self.state.pop(param, None)

    def _load_in_place(self, param: Tensor, entry: dict[str, Any] | None) -> None:
        """A captured graph holds the addresses of this state, so they must not change."""
        state = self._fit_state(param)
        source = _copy_state(param, entry) if entry else _zero_state(param)
        if key := self._masters.key(param.dtype):
            source[key] = convert_master(param, stored_master(source), key)
        for name in state.keys() & source.keys():
            state[name].copy_(source[name])


def _zero_state(param: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.float32, device=param.device),
        "exp_avg": empty_state(param).zero_(),
        "exp_avg_sq": empty_state(param).zero_(),
    }


def _copy_state(param: Tensor, entry: dict[str, Any]) -> dict[str, Tensor]:
    """The master keeps its saved form until the next step, as the model's weights may be loaded later."""
    state = {"step": torch.full((), entry["step"], dtype=torch.float32, device=param.device)}
    for name in ("exp_avg", "exp_avg_sq", *MASTER_KEYS):
        if name in entry:
            state[name] = empty_state(param, MASTER_KEYS.get(name, torch.float32)).copy_(entry[name])
    return state
