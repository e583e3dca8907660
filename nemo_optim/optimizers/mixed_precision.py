"""Masters, unscaling, the global clip and the skip for any other optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.kernels.bits import read_master
from nemo_optim.kernels.checks import check_gradient, check_weight
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.optimizers.base import ClippingOptimizer, Gradients, run_closure, stepping
from nemo_optim.optimizers.masters import MASTER_KEYS, stored_master
from nemo_optim.optimizers.state_format import check_shape, check_version, pair_up

_HALVES = (torch.float16, torch.bfloat16)
_SHAPED_LIKE_THE_WEIGHT = ("exp_avg", "momentum_buffer", *MASTER_KEYS)


class MixedPrecisionOptimizer(ClippingOptimizer):
    """Wraps a torch optimizer so that it steps fp32 masters with unscaled, clipped fp32 gradients.

    `param_groups` and `state` are the wrapped optimizer's, and list the model's own parameters. The masters
    take their place only while it steps. Deciding whether to call it costs one host read a step.

    Args:
        optimizer: Built on the model's parameters. Use it only through the wrapper from here on.
        max_norm: The limit on the L2 norm of all gradients together. 0 means no clipping.
        norm_type: Must be 2.
        model_parallel_group: As for `MegatronFusedAdam`.
        tensor_parallel_group: As for `MegatronFusedAdam`.
        backend: The back end that measures the norm.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_norm: float | None = 0.0,
        *,
        norm_type: float = 2,
        model_parallel_group: ProcessGroup | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        backend: str = "auto",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}")
        if isinstance(optimizer, ClippingOptimizer):
            raise ValueError(f"{type(optimizer).__name__} has masters and max_norm already. Use it unwrapped")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS computes gradients inside its step, out of the wrapper's reach. Use it unwrapped"
            )
        self.optimizer = optimizer
        self._set_up(max_norm, norm_type, model_parallel_group, tensor_parallel_group, backend)
        self._masters: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            self._check_group(group)
        # Optimizer.__init__ would add the groups again. This sets up its hooks and nothing else.
        super().__setstate__({})
        self._reset_last_step()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, value: dict[str, Any]) -> None:
        self.optimizer.defaults = value

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: GradScaler | None = None) -> Any:
        """Take one step, or skip it if any rank's gradients are not finite. Returns the closure's result."""
        loss = run_closure(closure)
        if is_capturing(self._device):
            raise RuntimeError("This step cannot be captured. Use MegatronFusedAdam(capturable=True)")
        found = self._gradients()
        with stepping(), self._naming_errors(found.params, found.grads):
            for param, grad in zip(found.params, found.grads, strict=True):
                check_weight(param)
                check_gradient(param, grad)
            scale = self._read_scale(grad_scaler)
            norm = self._measure(found.grads, self._parallelism.replicated_scope(found.params), scale)
            verdict = self._decide(norm, scale)
            if not verdict.skipped:
                self._step_masters(found, verdict.factor)
            self._publish(norm, verdict.skipped, scale, grad_scaler)
        return loss

    def _step_masters(self, found: Gradients, factor: Tensor) -> None:
        stand_ins = {}
        for param, grad in zip(found.params, found.grads, strict=True):
            stand_ins[param] = self._current_master(param).detach().requires_grad_()
            stand_ins[param].grad = grad.float() * factor.to(grad.device)
            vars(stand_ins[param]).update(vars(param))  # marks that the wrapped optimizer may look for
        with self._replaced(stand_ins):
            self.optimizer.step()
        for param, stand_in in stand_ins.items():
            param.copy_(stand_in)  # nothing to do for fp32, unless the optimizer assigned to `.data`
            if param.dtype in _HALVES:
                self._masters[param] = stand_in.detach()

    def _current_master(self, param: Tensor) -> Tensor:
        stored = self._masters.pop(param, None)
        if param.dtype == torch.float32:
            return param
        if stored is None or (stored.dtype == torch.int16 and param.dtype != torch.bfloat16):
            state = self.state.get(param, {})  # some optimizers make theirs at once, in the weight's dtype
            state.update(
                {k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in _HALVES}
            )
            stored = param
        self._masters[param] = read_master(param, stored.to(param.device))
        return self._masters[param]

    @contextmanager
    def _replaced(self, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
        """Show the wrapped optimizer other tensors in place of some parameters."""

        def swap(mapping: dict[Tensor, Tensor]) -> None:
            for group in self.param_groups:
                group["params"][:] = [mapping.get(param, param) for param in group["params"]]
            entries = list(self.state.items())
            self.state.clear()
            self.state.update((mapping.get(key, key), entry) for key, entry in entries)

        swap(stand_ins)
        try:
            yield
        finally:
            swap({stand_in: param for param, stand_in in stand_ins.items()})

    def _save(self) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        state, shapes = dict(saved["state"]), {}
        for param, key, _ in pair_up(self.param_groups, saved["param_groups"]):
            shapes[key] = list(param.shape)
            if (master := self._masters.get(param)) is not None:
                name = "remainder" if master.dtype == torch.int16 else "master"
                state[key] = {**state.get(key, {}), name: master}
        return saved | {"state": state, "shapes": shapes}

    def _load(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        state, masters = dict(state_dict["state"]), {}
        for param, key, _ in pair_up(self.param_groups, state_dict["param_groups"]):
            entry = state.pop(key, {})
            check_shape(param, "weight", state_dict.get("shapes", {}).get(key, param.shape), self._name)
            for name in _SHAPED_LIKE_THE_WEIGHT:
                if isinstance(entry.get(name), Tensor):
                    check_shape(param, name, entry[name].shape, self._name)
            if (master := stored_master(entry)) is not None:
                masters[param] = master.to(param.device, copy=True)
            if rest := {name: value for name, value in entry.items() if name not in MASTER_KEYS}:
                state[key] = deepcopy(rest)
        inner = {k: v for k, v in state_dict.items() if k not in ("shapes", "format_version")}
        # torch casts loaded state to the dtype of the parameters, so show it fp32 ones that take no memory.
        wide = {
            p: p.new_zeros((), dtype=torch.float32).expand(p.shape)
            for p in self._params()
            if p.dtype in _HALVES
        }
        with self._replaced(wide):
            self._load_inner(inner | {"state": state})
        self._masters = masters

    def _load_inner(self, state_dict: dict[str, Any]) -> None:
        """torch swaps the new state in first, and only then may find that it is another optimizer's."""
        before = self.state, self.param_groups
        wanted = self.defaults.keys() & self.param_groups[0].keys()
        try:
            self.optimizer.load_state_dict(state_dict)
            if missing := [key for key in wanted if any(key not in group for group in self.param_groups)]:
                raise KeyError(min(missing))
        except KeyError as error:
            self.state, self.param_groups = before
            kind = type(self.optimizer).__name__
            raise ValueError(
                f"This state dict lacks {error}, so it is not from {kind}. Nothing was loaded"
            ) from None
        except BaseException:
            self.state, self.param_groups = before
            raise
