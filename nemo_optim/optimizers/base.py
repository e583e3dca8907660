"""What all our optimizers share: the global norm, the verdict, and errors that name a parameter."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup

from nemo_optim.kernels.checks import TensorError, check_weight
from nemo_optim.kernels.dispatch import Kernels, resolve_backend
from nemo_optim.kernels.interface import Verdict
from nemo_optim.kernels.survey import Surveyed
from nemo_optim.optimizers.state_format import FORMAT_VERSION
from nemo_optim.parallel.backward import stop_listening
from nemo_optim.parallel.gradients import gradients_of
from nemo_optim.parallel.model import ModelParallelism, NormScope
from nemo_optim.scaling.alarm import Alarm
from nemo_optim.scaling.handshake import LossScale, UnscalingOptimizer, read_scale, report_verdict

_PATIENCE, _PATIENCE_WITH_SCALER = 10, 100
"""Skipped steps in a row before a warning. A scaler needs some to find its level."""


class LastStep(NamedTuple):
    """The outcome of the latest step, the same on every rank. Both fields are 0-dim device tensors."""

    grad_norm: Tensor
    """The L2 norm of the whole model's gradient: unscaled, and before clipping."""
    skipped: Tensor
    """Whether the gradient overflowed, so that nothing was changed."""


class Gradients(NamedTuple):
    """The parameters that have a gradient, as parallel lists."""

    params: list[Tensor]
    grads: list[Tensor]
    groups: list[int]


class ClippingOptimizer(UnscalingOptimizer):
    """An optimizer that measures all gradients as one, then clips them or skips the step."""

    last_step: LastStep
    _max_norm: float

    def _set_up(
        self,
        max_norm: float | None,
        norm_type: float,
        model_parallel_group: ProcessGroup | None,
        tensor_parallel_group: ProcessGroup | None,
        backend: str,
    ) -> None:
        """Call before any group is added, and `_reset_last_step` after."""
        check_norm_type(norm_type)
        self.max_norm = max_norm
        self._parallelism = ModelParallelism(model_parallel_group, tensor_parallel_group)
        self._kernels = Kernels(backend)
        self._alarm = Alarm()
        self._warned: set[str] = set()

    def _reset_last_step(self) -> None:
        norm = torch.zeros((), dtype=torch.float32, device=self._device)
        self.last_step = LastStep(norm, norm.bool())

    @property
    def max_norm(self) -> float:
        """The limit on the global gradient norm. 0 means no clipping."""
        return self._max_norm

    @max_norm.setter
    def max_norm(self, value: float | None) -> None:
        # Lightning runs this on a proxy, which would keep the value to itself.
        vars(self).get("_optimizer", self)._max_norm = check_max_norm(value)

    @property
    def backend(self) -> str:
        """The back end in use on the first parameter's device."""
        return resolve_backend(self._kernels.backend, self._device)

    @property
    def _device(self) -> torch.device:
        return next((param.device for param in self._params()), torch.device("cpu"))

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients. A `main_grad` is always zeroed in place, as it belongs to a shared buffer."""
        super().zero_grad(set_to_none)
        if main := [grad for p in self._params() if (grad := getattr(p, "main_grad", None)) is not None]:
            torch._foreach_zero_(main)

    def state_dict(self) -> dict[str, Any]:
        """torch's layout and a `format_version`. As in torch, its tensors may be the live state."""
        return self._with_state_dict_hooks(self._save)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict whole, or refuse it and change nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict needs a state dict on every rank, not {type(state_dict).__name__}"
            )
        # torch's own method is not called, because it casts all state to the dtype of the weights.
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        with stepping():
            self._load(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError

    def _with_state_dict_hooks(self, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state_dict = save() | {"format_version": FORMAT_VERSION}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def __getstate__(self) -> dict[str, Any]:
        """Everything but hooks, which torch's optimizers drop too, and what a scheduler patched in."""
        return {k: v for k, v in vars(self).items() if k != "step" and not k.startswith("_optimizer_")}

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuse a group, already in `param_groups`, that cannot be stepped."""
        limit = group.get("max_norm", self.max_norm)
        if check_max_norm(limit) != self.max_norm:
            raise ValueError(
                f"A parameter group has max_norm={limit}, but there is one norm over all groups and its "
                f"limit is {self.max_norm}. Pass max_norm to the optimizer only"
            )
        seen: set[Tensor] = set()
        with self._naming_errors():
            for param in group["params"]:
                if param in seen:
                    raise TensorError(param, "it is listed twice. List it once")
                seen.add(param)
                if param.requires_grad:
                    check_weight(param)
        for device in {param.device for param in group["params"]}:
            resolve_backend(self._kernels.backend, device)
        stop_listening(group["params"])  # an earlier DistributedFusedAdam would take their gradients away

    def _gradients(self) -> Gradients:
        found = Gradients(Surveyed(), Surveyed(), [])
        for index, group in enumerate(self.param_groups):
            grads = gradients_of(group["params"])
            params = [p for p, grad in zip(group["params"], grads, strict=True) if grad is not None]
            found.params.extend(params)
            found.grads.extend([grad for grad in grads if grad is not None])
            found.groups.extend([index] * len(params))
        return found

    def _read_scale(self, grad_scaler: GradScaler | None) -> LossScale:
        return read_scale(self, grad_scaler, self._params(), self._device)

    def _measure(self, grads: list[Tensor], scope: NormScope, scale: LossScale) -> Tensor:
        """The unscaled norm over all ranks, in fp32. It is not finite if anyone saw an overflow."""
        total = self._kernels.measure(grads, scope.counted, scale.inverse)
        if scale.found_inf is not None:
            total = total.masked_fill(scale.found_inf > 0, math.inf)
        scope.all_reduce(total)
        # Back ends sum in different widths. They agree on overflow because the total must fit fp32.
        return total.float().sqrt()

    def _whole_norm(self, scale: LossScale) -> Tensor:
        """The norm that a step on whole gradients would find."""
        found = self._gradients()
        with self._naming_errors(found.params, found.grads):
            return self._measure(found.grads, self._parallelism.replicated_scope(found.params), scale)

    def _decide(self, norm: Tensor, scale: LossScale) -> Verdict:
        factor = scale.inverse * clip_factor(norm, self.max_norm) if self.max_norm else scale.inverse
        return Verdict(factor, ~norm.isfinite())

    def _publish(self, norm: Tensor, skipped: Tensor, scale: LossScale, scaler: GradScaler | None) -> None:
        self.last_step = LastStep(norm, skipped)
        report_verdict(self, scaler, skipped)
        patience = _PATIENCE_WITH_SCALER if scale.active else _PATIENCE
        self._alarm.watch(
            skipped,
            patience,
            f"{patience} steps in a row were skipped because the gradients were not finite. "
            "Look for a NaN in the loss, or lower the learning rate.",
        )

    @torch.no_grad()
    def _unscale(self, inv_scale: Tensor) -> Tensor:
        found = self._gradients()
        with self._naming_errors(found.params, found.grads):
            total = self._kernels.measure(found.grads, [True] * len(found.grads), inv_scale)
        for grad in found.grads:
            if grad.dtype == torch.float16:
                self._warn_once(
                    "unscale_() on fp16 gradients loses the small values that scaling protects. Leave the "
                    "call out: step() unscales in fp32, and max_norm clips."
                )
            factor = inv_scale.to(grad.device)
            if grad.dtype == torch.float32:
                grad.mul_(factor)
            else:
                grad.copy_(grad.float().mul_(factor))
        return ~total.float().isfinite()

    @torch.no_grad()
    def _stored_norm(self) -> Tensor:
        found, one = self._gradients(), torch.ones((), dtype=torch.float32, device=self._device)
        with self._naming_errors(found.params, found.grads):
            return self._kernels.measure(found.grads, [True] * len(found.grads), one).float().sqrt()

    @torch.no_grad()
    def _multiply(self, factor: Tensor) -> None:
        """Move the gradients so far to another loss scale."""
        for grad in self._gradients().grads:
            grad.mul_(factor.to(grad.device))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    def _name(self, param: Tensor) -> str:
        for number, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param:
                    if "param_names" in group:
                        return f"parameter {group['param_names'][index]!r}"
                    return f"parameter {index} of group {number}, of shape {tuple(param.shape)}"
        return f"a tensor of shape {tuple(param.shape)}"

    @contextmanager
    def _naming_errors(self, params: Sequence[Tensor] = (), *columns: Sequence[Tensor]) -> Iterator[None]:
        """Put a parameter's name on a refusal of it, of its state, or of its entry in one of `columns`."""
        try:
            yield
        except TensorError as error:
            pairs = [pair for column in columns for pair in zip(params, column, strict=True)]
            pairs += [(param, value) for param, state in self.state.items() for value in state.values()]
            owner = next((param for param, tensor in pairs if tensor is error.tensor), error.tensor)
            raise ValueError(f"{type(self).__name__} cannot take {self._name(owner)}: {error}") from None


def clip_factor(norm: Tensor, max_norm: float | Tensor) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp_(max=1.0)


def check_max_norm(value: float | None) -> float:
    if value is not None and not (isinstance(value, Real) and value >= 0):
        raise ValueError(f"max_norm must be a number, at least 0 (which means no clipping), not {value!r}")
    return float(value or 0.0)


def check_norm_type(norm_type: float) -> None:
    if norm_type != 2:
        raise ValueError(f"norm_type must be 2, the only norm that is fused, not {norm_type!r}")


@contextmanager
def stepping() -> Iterator[None]:
    """State made in inference mode could never be updated outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def run_closure(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()
