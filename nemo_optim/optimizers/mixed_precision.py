"""Adds master weights, unscaling, global clipping and overflow skipping to any other optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.diagnostics import name_of
from nemo_optim.grads.base import GradList, check_norm_type
from nemo_optim.grads.local import LocalGrads
from nemo_optim.kernels.bits import read_master
from nemo_optim.kernels.checks import check_gradient, check_weight
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.formats import has_codes
from nemo_optim.kernels.interface import StepDecision, is_capturing
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.base import ClippingOptimizer, StateShard
from nemo_optim.optimizers.masters import MASTER_KEYS
from nemo_optim.optimizers.state_dicts import check_shape, check_version, pair_up, read_saved_master
from nemo_optim.parallel.dtensors import allowing_plain_tensors, is_dtensor, saved_shard
from nemo_optim.parallel.model import ModelParallelism
from nemo_optim.torch_internals import local_tensor, sharded_like

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SHAPED_LIKE_THE_WEIGHT = ("exp_avg", "momentum_buffer", *MASTER_KEYS)
_LISTED = torch.empty(0, device="cpu")


class MixedPrecisionOptimizer(ClippingOptimizer):
    """Wraps a torch optimizer so that it steps fp32 masters with unscaled, clipped fp32 gradients.

    `param_groups` and `state` are the wrapped optimizer's, and list the model's own parameters. The masters
    take their place only while it steps. Deciding whether to call it costs one host read per step.

    Args:
        optimizer: Built on the model's parameters. Use it only through the wrapper from here on.
        max_norm: The limit on the L2 norm of all gradients together. 0 means no clipping.
        norm_type: Must be 2.
        model_parallel_group: As for `MegatronFusedAdam`.
        tensor_parallel_group: As for `MegatronFusedAdam`.
        backend: The backend that measures the norm.
    """

    _device: torch.device | None = None
    """Where the weights were at the last step. A released pickle does not say."""
    _may_be_blank = False
    """Whether the state may be only the zeros that a dummy step has left, here or in a loaded checkpoint."""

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
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            raise ValueError(
                "ZeroRedundancyOptimizer steps its own list of parameters, out of the wrapper's reach. "
                "Pass it an optimizer_class that builds the wrapper instead"
            )
        check_norm_type(norm_type)
        parallelism = ModelParallelism(model_parallel_group, tensor_parallel_group)
        self.optimizer, self.grads = optimizer, LocalGrads(self, max_norm, Kernels(backend), parallelism)
        self._masters: dict[Tensor, Tensor] = {}
        self._device, self._may_be_blank = self.grads.device, not optimizer.state
        for group in self.param_groups:
            self._check_group(group)
        # Optimizer.__init__ would add the groups again. This sets up its hooks and nothing else.
        Optimizer.__setstate__(self, {})
        # If the optimizer starts with state, as Adagrad does, no dummy step will create masters to load into.
        with self._without_master_keys():
            for param in params_of(self):
                if self.state.get(param) and param.requires_grad and not param.is_meta:
                    self._current_master(param)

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
        self._accept_last_group()

    def before_step(self) -> None:
        if is_capturing(self.grads.device):
            raise RuntimeError("This step cannot be captured. Use MegatronFusedAdam(capturable=True)")

    def apply_update(self, found: GradList, decision: StepDecision) -> None:
        for param, grad in zip(found.params, found.tensors, strict=True):
            check_weight(local_tensor(param))
            check_gradient(local_tensor(param), grad)
        if decision.found_inf:
            return
        proxies = {}
        self._follow_weights()
        for param, grad in zip(found.params, found.tensors, strict=True):
            proxies[param] = sharded_like(param, self._current_master(param).detach()).requires_grad_()
            proxies[param].grad = sharded_like(param, grad.float() * decision.grad_scale.to(grad.device))
            vars(proxies[param]).update(vars(param))  # attributes that the wrapped optimizer may look for
        with self._without_master_keys(), self._replaced(proxies), allowing_plain_tensors(found.params):
            self._drop_blank_state()
            self.optimizer.step()
        for param, proxy in proxies.items():
            master = local_tensor(proxy).detach()
            local_tensor(param).copy_(master)  # nothing to do for fp32, unless the optimizer set `.data`
            if param.dtype in _HALF_DTYPES:
                self._masters[param] = master
        torch.autograd.graph.increment_version(found.params)  # A DTensor's counter is not its shard's.

    def apply_first_update(self, found: GradList, decision: StepDecision, is_dummy: Tensor) -> None:
        self.apply_update(found, decision)
        if is_dummy:
            entries = [self.state[param] for param in found.params if param in self.state]
            for tensor in (v for entry in entries for v in entry.values() if isinstance(v, Tensor)):
                local_tensor(tensor).zero_()
            for counter in (*entries, *self.param_groups):  # apex's optimizers count steps in the group
                if "step" in counter:
                    counter["step"] *= 0
            self._may_be_blank = True

    def _drop_blank_state(self) -> None:
        """Delete the zeros that a dummy step has left, since an optimizer's state need not start at zero."""
        if self._may_be_blank:
            params, self._may_be_blank = [param for param in params_of(self) if param in self.state], False
            values = (value for param in params for value in self.state[param].values())
            if not any(local_tensor(v).any() if isinstance(v, Tensor) else v for v in values):
                for param in params:
                    del self.state[param]

    def state_shards(self) -> list[StateShard]:
        """Return only the masters. The wrapped optimizer's state has no known shape."""
        return self.state_shards_to_load(dict.fromkeys(params_of(self), "master"))

    def state_shards_to_load(self, master_forms: Mapping[Tensor, str | None]) -> list[StateShard]:
        self._check_unsharded()
        halves = [param for param, form in master_forms.items() if form and param.dtype in _HALF_DTYPES]
        return [StateShard(p, 0, None, {"master": self._current_master(p).view(-1)}) for p in halves]

    def _follow_weights(self) -> None:
        """Move the state along if the model has moved to another device, as our Adams do."""
        before, self._device = self._device, self.grads.device
        for param in params_of(self) if before not in (None, self._device) else ():
            state = self.state.get(param, {})
            state |= {k: v.to(param.device) for k, v in state.items() if isinstance(v, Tensor) and v.dim()}

    def _current_master(self, param: Tensor) -> Tensor:
        """Return this rank's part of a weight's fp32 master, refreshed if the user has edited the weight."""
        stored, weight = self._masters.pop(param, None), local_tensor(param)
        if param.dtype == torch.float32:
            return weight
        if stored is None or (stored.dtype == torch.int16 and param.dtype != torch.bfloat16):
            state = self.state.get(param, {})  # Some optimizers make theirs at once, in the weight's dtype.
            state |= {k: v.float() for k, v in state.items() if getattr(v, "dtype", None) in _HALF_DTYPES}
            stored = weight
        self._masters[param] = read_master(weight.detach(), stored.detach().to(weight.device))
        return self._masters[param]

    @contextmanager
    def _without_master_keys(self) -> Iterator[None]:
        """Let the wrapped optimizer see only its own keys, and list `master` in `state` again afterwards.

        torch's `set_state_dict` reads from a flattened checkpoint only the keys that `state` lists. The value
        there is an empty tensor, so that code which resets the state cannot harm the masters.
        """
        for param in params_of(self):
            self.state.get(param, {}).pop("master", None)
        try:
            yield
        finally:
            for param in params_of(self):
                if param in self._masters:
                    self.state[param]["master"] = _LISTED

    @contextmanager
    def _replaced(self, proxies: dict[Tensor, Tensor]) -> Iterator[None]:
        """Temporarily replace some parameters in the wrapped optimizer's groups and state."""

        def swap(mapping: dict[Tensor, Tensor]) -> None:
            for group in self.param_groups:
                group["params"][:] = [mapping.get(param, param) for param in group["params"]]
            entries = list(self.state.items())
            self.state.clear()
            self.state.update((mapping.get(key, key), entry) for key, entry in entries)

        swap(proxies)
        try:
            yield
        finally:
            swap({proxy: param for param, proxy in proxies.items()})

    def save_state(self) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        state, shapes = dict(saved["state"]), {}
        for param, key, _ in pair_up(self.param_groups, saved["param_groups"]):
            shapes[key] = list(param.shape)
            entry = {role: value for role, value in state.pop(key, {}).items() if role != "master"}
            if (master := self._masters.get(param)) is not None:
                entry["remainder" if master.dtype == torch.int16 else "master"] = sharded_like(param, master)
            if entry:
                state[key] = entry
        return saved | {"state": state, "shapes": shapes}

    def load_state(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict)
        state, masters, name = dict(state_dict["state"]), {}, partial(name_of, self)
        for param, key, _ in pair_up(self.param_groups, state_dict["param_groups"]):
            entry = {k: v for k, v in state.pop(key, {}).items() if not _is_only_listed(k, v)}
            if has_codes(entry):
                raise ValueError(
                    "This state dict has 8-bit moments, which only the fused Adams read. To widen them, load "
                    "it into a MegatronFusedAdam with fp32 moments, and save that"
                )
            check_shape(param, "weight", state_dict.get("shapes", {}).get(key, param.shape), name)
            for role in _SHAPED_LIKE_THE_WEIGHT:
                if isinstance(entry.get(role), Tensor):
                    check_shape(param, role, entry[role].shape, name)
            forms = {role: entry[role] for role in MASTER_KEYS if isinstance(entry.get(role), Tensor)}
            for role, master in read_saved_master(forms, param, name).items():
                masters[param] = saved_shard(param, role, master).to(param.device, copy=True)
            if rest := {role: value for role, value in entry.items() if role not in MASTER_KEYS}:
                state[key] = {role: _copy_value(param, role, value) for role, value in rest.items()}
        inner = {k: v for k, v in state_dict.items() if k not in ("shapes", "format_version")}
        # torch casts loaded state to the dtype of the parameters, so show it fp32 ones that take no memory.
        halves = [param for param in params_of(self) if param.dtype in _HALF_DTYPES]
        wide = {p: torch.zeros((), dtype=torch.float32, device=p.device).expand(p.shape) for p in halves}
        with self._without_master_keys():
            with self._replaced(wide):
                self._load_inner(inner | {"state": state})
            self._masters = masters

    def _load_inner(self, state_dict: dict[str, Any]) -> None:
        """Load the wrapped optimizer, and undo that on failure: torch swaps the state in before it checks."""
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


def _copy_value(param: Tensor, role: str, value: Any) -> Any:
    """Copy one saved value. A tensor with the weight's shape is sharded like the weight."""
    if not isinstance(value, Tensor) or not (is_dtensor(param) or is_dtensor(value)):
        return deepcopy(value)
    if value.shape != param.shape or role == "step":
        return value.clone()
    return sharded_like(param, saved_shard(param, role, value).to(param.device, copy=True))


def _is_only_listed(key: str, value: Any) -> bool:
    """Whether a saved value is the empty `master` that the wrapped optimizer's own state dict has."""
    return key == "master" and isinstance(value, Tensor) and value.shape == _LISTED.shape
