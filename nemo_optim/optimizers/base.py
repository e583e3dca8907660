"""The one `step` that all our optimizers share, and the interface to their saved state."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nemo_optim.diagnostics import name_of, naming_errors
from nemo_optim.grads.base import GradList, LastStep, check_max_norm
from nemo_optim.grads.local import LocalGrads
from nemo_optim.kernels.checks import TensorError
from nemo_optim.kernels.dispatch import resolve_backend
from nemo_optim.kernels.interface import StepDecision
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.state_dicts import format_version, make_reshardable
from nemo_optim.parallel.backward import stop_listening
from nemo_optim.parallel.dtensors import check_param
from nemo_optim.parallel.fsdp import has_sharded_params, is_empty_fsdp1_shard, shard_plan
from nemo_optim.parallel.model import default_data_group
from nemo_optim.parallel.reduce_scatter import check_fully_reduced
from nemo_optim.scaling import amp
from nemo_optim.torch_internals import disable_dynamo, has_fsdp1_params


class StateShard(NamedTuple):
    """Live views of the state for a range of one parameter's elements, in row-major order from `offset`."""

    param: Tensor
    offset: int
    step: Tensor | None
    tensors: dict[str, Tensor]
    """The flat moments, keyed as `StateFormat` says, and any master, under "master" or "remainder"."""

    @property
    def size(self) -> int:
        """How many of the parameter's elements it covers. Only the scales of 8-bit moments are shorter."""
        return max(map(len, self.tensors.values()))


class ClippingOptimizer(Optimizer):
    """An optimizer that takes one norm over all gradients, then clips them or skips the step.

    A subclass sets `grads` before it adds groups, and implements each method here that only raises.
    """

    _step_supports_amp_scaling = True
    grads: LocalGrads
    oldest_format = 1
    """The lowest `format_version` that its state dicts may have, so that older releases refuse them."""

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: GradScaler | None = None) -> Any:
        """Take one step, or skip it if any rank's gradients are not finite. Returns the closure's result."""
        loss, grads = run_closure(closure), self.grads
        with grads.lock, stepping(), naming_errors(self):
            self.before_step()
            # Megatron's DDP may have wrapped the model after its groups were checked.
            check_fully_reduced(param for group in self.param_groups for param in group["params"][:1])
            scale = amp.read_scale(self, grad_scaler)
            found = grads.collect()
            if not found.params:
                self._check_materialized()
            norm, decision = grads.decide(found, scale)
            with _DeferredCtrlC():
                if (is_dummy := self._is_dummy_step(norm)) is None:
                    self.apply_update(found, decision)
                else:
                    self.apply_first_update(found, decision, is_dummy)
                grads.record_step(norm, decision.found_inf, scale)
                grads.reset_requests()
                amp.report_found_inf(self, grad_scaler, decision.found_inf)
        return loss

    def before_step(self) -> None:
        """Raise if no step can be taken now. Nothing has changed yet."""

    def apply_update(self, found: GradList, decision: StepDecision) -> None:
        """Update the weights with the gradients times `decision.grad_scale`, unless `decision.found_inf`."""
        raise NotImplementedError

    def apply_first_update(self, found: GradList, decision: StepDecision, is_dummy: Tensor) -> None:
        """Do what `apply_update` does. If `is_dummy`, only create the state, as if no step had been taken."""
        self.apply_update(found, decision)

    def save_state(self) -> dict[str, Any]:
        """Return the state dict, before any hook has seen it."""
        raise NotImplementedError

    def load_state(self, state_dict: dict[str, Any]) -> None:
        """Check a state dict, and only then load it."""
        raise NotImplementedError

    def state_shards(self) -> list[StateShard]:
        """Return this rank's state as live views, for a checkpoint that loads at any layout."""
        raise NotImplementedError

    def state_shards_to_load(self, master_forms: Mapping[Tensor, str | None]) -> list[StateShard]:
        """Allocate the state that a checkpoint holds, and return the shards to read it into.

        Args:
            master_forms: The parameters that have saved state, each with its master's key, if any.
        """
        raise NotImplementedError

    @property
    def state_replicas(self) -> ProcessGroup | None:
        """The ranks whose state shards are the same as this one's."""
        return default_data_group()

    @property
    def last_step(self) -> LastStep:
        return self.grads.last_step

    @last_step.setter
    def last_step(self, value: LastStep) -> None:
        self.grads.last_step = value

    @property
    def max_norm(self) -> float:
        """The limit on the global gradient norm. 0 means no clipping."""
        return self.grads.max_norm

    @max_norm.setter
    def max_norm(self, value: float | None) -> None:
        self.grads.max_norm = check_max_norm(value)

    @property
    def backend(self) -> str:
        """The backend in use on the first parameter's device."""
        return resolve_backend(self.grads.kernels.backend, self.grads.device)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._accept_last_group()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients. A `main_grad` is always zeroed in place, as it belongs to a shared buffer."""
        super().zero_grad(set_to_none)
        self.grads.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return torch's layout and a `format_version`. As in torch, its tensors may be the live state."""
        return self._with_state_dict_hooks(self.save_state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load all of a state dict, or refuse it and change nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict needs a state dict on every rank, not {type(state_dict).__name__}"
            )
        # torch's own method is not called, because it casts all state to the dtype of the weights.
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        with self.grads.lock, stepping(), naming_errors(self):
            empty = self._empty_fsdp1_shards().values()
            kept = {param: self.state[param] for param in empty if param in self.state}
            self.load_state(state_dict)
            self.state.update(kept)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _with_state_dict_hooks(self, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict: dict[str, Any] = save()
        if has_sharded_params(params_of(self)):
            state_dict["state"] = make_reshardable(state_dict["state"], has_fsdp1_params(params_of(self)))
        for index in self._empty_fsdp1_shards():
            state_dict["state"].pop(index, None)
        state_dict["format_version"] = max(format_version(state_dict["state"]), self.oldest_format)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def _empty_fsdp1_shards(self) -> dict[int, Tensor]:
        """Return FSDP1's empty shards by index. Their state is neither saved nor replaced by a load.

        It exists only so that `state` is not empty. It is there even if the parameter has never had a
        gradient, and FSDP1 fails to save a module of which only some parameters have state.
        """
        params = params_of(self)
        return {
            i: p for i, p in enumerate(params if has_fsdp1_params(params) else ()) if is_empty_fsdp1_shard(p)
        }

    def __getstate__(self) -> dict[str, Any]:
        """Return what to pickle. It leaves out hooks, as torch does, and a scheduler's patch of `step`."""
        state = {k: v for k, v in vars(self).items() if k != "step" and not k.startswith("_optimizer_")}
        grads = state.pop("grads")
        settings = {"_max_norm": grads.max_norm, "_kernels": grads.kernels, "_parallelism": grads.parallelism}
        return state | settings | {"last_step": grads.last_step}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {key: value for key, value in state.items() if key not in ("_alarm", "_warned")}
        settings = [state.pop(key) for key in ("_max_norm", "_kernels", "_parallelism") if key in state]
        last_step = state.pop("last_step", None)
        super().__setstate__(state)
        if settings:
            self.grads = LocalGrads(self, *settings)
            self.last_step = last_step

    def _accept_last_group(self) -> None:
        try:
            self._check_group(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuse a group, already in `param_groups`, that cannot be stepped."""
        limit = group.get("max_norm", self.max_norm)
        if check_max_norm(limit) != self.max_norm:
            raise ValueError(
                f"A parameter group has max_norm={limit}, but there is one norm over all groups and its "
                f"limit is {self.max_norm}. Pass max_norm to the optimizer only"
            )
        seen: set[Tensor] = set()
        with naming_errors(self):
            for param in group["params"]:
                if param in seen:
                    raise TensorError(param, "it is listed twice. List it once")
                seen.add(param)
                if not is_lazy(param) and param.requires_grad:
                    check_param(param)
            if has_fsdp1_params(group["params"]):  # Look for their modules before gc.freeze() can hide them.
                shard_plan(self, self.grads.parallelism)
        for device in {param.device for param in group["params"]}:
            resolve_backend(self.grads.kernels.backend, device)
        check_fully_reduced(group["params"])
        stop_listening(group["params"])  # an earlier DistributedFusedAdam would take their gradients away

    def _is_dummy_step(self, norm: Tensor) -> Tensor | None:
        """Return whether a step is only meant to create the state, or None if the host can rule that out.

        torch's `get_state_dict` takes such a step on a new optimizer, at learning rate 0 with zero gradients.
        """
        lrs = [group.get("lr") for group in self.param_groups]
        if any(not isinstance(lr, Tensor) and lr != 0 for lr in lrs) or self.state:
            return None
        is_dummy = norm == 0
        for lr in lrs:
            if isinstance(lr, Tensor):
                is_dummy &= (lr == 0).reshape(()).to(norm.device, non_blocking=not norm.is_cpu)
        return is_dummy

    def _check_unsharded(self) -> None:
        if has_sharded_params(params_of(self)):
            raise ValueError(
                "This kind of checkpoint cannot hold FSDP's or DTensor's shards. Save the optimizer with "
                "torch.distributed.checkpoint.state_dict.get_state_dict"
            )

    def _check_materialized(self) -> None:
        if stale := [param for param in params_of(self) if param.is_meta and param.requires_grad]:
            raise ValueError(
                f"There is nothing to train: {name_of(self, stale[0])} is on the meta device. to_empty() and "
                "load_state_dict(assign=True) give a model new parameters, so build the optimizer after them"
            )


def stepping() -> AbstractContextManager[None]:
    """Turn off autograd and inference mode. State made in inference mode could not be updated later."""
    return _outside_inference_mode() if torch.is_inference_mode_enabled() else torch.set_grad_enabled(False)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def run_closure(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class _DeferredCtrlC:
    """Defers Ctrl-C until a block ends, so that it never interrupts an update."""

    def __enter__(self) -> None:
        self._caught: list[Any] = []
        self._handler = (
            signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
        )
        if callable(self._handler):
            signal.signal(signal.SIGINT, lambda *arguments: self._caught.append(arguments))

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            for arguments in self._caught:
                self._handler(*arguments)
