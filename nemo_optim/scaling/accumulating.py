"""A loss scaler for gradients that stay in `.grad`, scaled, over a window of local steps."""

import inspect
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.grads import grads_of
from nemo_optim.grads.base import reciprocal
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.agreement import all_reduce_max
from nemo_optim.parallel.model import check_group, collective_device, group_size, is_distributed
from nemo_optim.scaling.grad_scaler import GradScaler


@dataclass
class ClosedWindow:
    """A snapshot of a finished accumulation window, so that later windows cannot affect its global step."""

    scale: Tensor | None
    """The loss scale that the gradients are multiplied by, or None once they are unscaled."""
    overflowed: bool
    stepped: bool = False
    thread: int = field(default_factory=threading.get_ident)


class AccumulationState:
    """Tracks each optimizer's accumulation window. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.this_thread = threading.local()
        self.training_thread: int | None = None
        self.accumulating: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        """An ordered set: reading sharded gradients is collective, so all ranks must use the same order."""
        self.waiting: WeakKeyDictionary[Optimizer, ClosedWindow] = WeakKeyDictionary()
        self.begin_iteration()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return AccumulationState, ()

    def begin_iteration(self) -> None:
        self.checked: set[Optimizer] = set()
        self.closed: dict[Optimizer, ClosedWindow] = {}
        self.overflowed = False


_Ledger = AccumulationState
"""The name under which released pickles refer to it."""


class AccumulatingGradScaler(GradScaler):
    """A `GradScaler` whose gradients add up over many local steps before one global step.

    Call `scale`, `step` and `update` on every local step. Only inside `running_global_step()` are gradients
    unscaled and the optimizer stepped. An overflow discards the window, and the scale grows only between two
    windows. `growth_interval` and `consecutive_hysteresis` count global steps.

    Args:
        args: Those of `GradScaler`. With `enabled=False` the scale is 1, and windows work as before.
        process_group: The ranks that share their windows and their scale. By default all.
        kwargs: Those of `GradScaler`.
    """

    def __init__(self, *args: Any, process_group: ProcessGroup | None = None, **kwargs: Any) -> None:
        check_group("process_group", process_group)
        GradScaler.__init__(self, *args, **kwargs)  # not super(): hivemind's scaler may stand in between
        self._group = process_group
        self.accumulation = AccumulationState()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_ledger"})
        self.accumulation = AccumulationState()

    @contextmanager
    def running_global_step(self) -> Iterator[None]:
        """Make `unscale_` and `step` end the window and take a global step, on this thread only."""
        before, self.accumulation.this_thread.is_global = self.in_global_step(), True
        try:
            yield
        finally:
            self.accumulation.this_thread.is_global = before

    def are_grads_finite(self, optimizer: Optimizer) -> bool:
        """Whether the window is free of overflow on this rank. If not, the next `update` discards it."""
        state = self.accumulation
        finite = math.isfinite(_magnitude(optimizer))
        with state.lock:
            if not (self._in_background() or optimizer in state.waiting or optimizer in state.closed):
                state.checked.add(optimizer)
                if not finite or inner_of(optimizer) is not None:
                    self._follow(optimizer)
                state.overflowed |= not finite
        return finite

    def unscale_(self, optimizer: Optimizer) -> bool:  # type: ignore[override]
        """Check for overflow, and in a global step unscale, once. Returns whether this is a global step."""
        if not self.in_global_step():
            self._check(optimizer)
            return False
        with self.accumulation.lock:
            window = self.accumulation.closed.get(optimizer) or self._close(optimizer)
            if window.stepped:
                raise RuntimeError("unscale_() was called after the global step. Call update() in between")
            self.unscale_window(optimizer, window)
            window.scale = None
        return True

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Check for overflow, and in a global step also step. Returns whether this is a global step.

        An optimizer that runs global steps itself is always called, and its result is returned.
        """
        if inner_of(optimizer) is not None:
            self.check_outer(optimizer)
            self._open(optimizer)
            kwargs["grad_scaler"] = self
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise ValueError("A closure would run after the overflow check. Call it before step()")
        if not self.in_global_step():
            self._check(optimizer)
            return False
        state = self.accumulation
        with state.lock:
            window = state.waiting.get(optimizer) or self._close_for_step(optimizer)
            if window.stepped:
                raise RuntimeError("This global step is already running")
            window.stepped = True
        try:  # without the lock, so that local steps go on
            skipped = take_step(optimizer, window.scale, window.overflowed, *args, **kwargs)
        finally:
            with state.lock:
                if state.waiting.get(optimizer) is window:
                    del state.waiting[optimizer]
        with state.lock:
            # Ignore a delayed step's overflow: it arrives at no fixed time, and concerns an earlier window.
            if state.closed.get(optimizer) is window and window.thread == threading.get_ident():
                state.overflowed |= skipped
        return True

    def update(self, new_scale: float | Tensor | None = None) -> bool:  # type: ignore[override]
        """End a local step. Returns whether the window has ended, by a global step or by a discard."""
        state = self.accumulation
        with state.lock:
            closed = bool(state.closed)
            if self._in_background() and not closed and new_scale is None:
                return False  # the training thread has already updated the scale for this window
            overflow, held = self.agree_across_ranks(
                *self._inspect_windows(thorough=closed or new_scale is not None)
            )
            if new_scale is not None:
                before = self.get_scale()
                GradScaler.update(self, new_scale)
                closed |= self._rescaled(before, held and not overflow)
            elif self._enabled and (overflow or closed):
                scale, clean_steps = self._check_scale_growth_tracker("update")
                if held and not overflow:  # another optimizer is in the middle of its window
                    clean_steps.add_(1)
                else:
                    self._adjust(torch.tensor(overflow, device=scale.device))
            if overflow:
                self._discard_windows()
            state.begin_iteration()
        return overflow or closed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a `GradScaler`'s state. Gradients that were accumulated at another scale are discarded."""
        with self.accumulation.lock:
            before = self.get_scale()
            GradScaler.load_state_dict(self, state_dict)
            self.accumulation.begin_iteration()
            self._rescaled(before, held=self._inspect_windows(thorough=True)[1])

    # A subclass for another library's optimizer may use `accumulation`, and override the methods from here on
    # that have no underscore.

    def in_global_step(self) -> bool:
        return getattr(self.accumulation.this_thread, "is_global", False)

    def _in_background(self) -> bool:
        training_thread = self.accumulation.training_thread
        return self.in_global_step() and training_thread not in (None, threading.get_ident())

    def _follow(self, optimizer: Optimizer) -> None:
        self._start(optimizer)
        self.accumulation.training_thread = threading.get_ident()
        self.accumulation.accumulating[optimizer] = None

    def _open(self, optimizer: Optimizer) -> None:
        """Record that gradients are accumulating for this optimizer."""
        with self.accumulation.lock:
            if optimizer in self.accumulation.closed:
                raise RuntimeError("This optimizer's window has ended. Call update() before the next one")
            self.accumulation.waiting.pop(optimizer, None)  # unscaled but never stepped
            self._follow(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        self._open(optimizer)
        self.are_grads_finite(optimizer)

    def _close(self, optimizer: Optimizer) -> ClosedWindow:
        state = self.accumulation
        self._start(optimizer)
        state.training_thread = threading.get_ident()
        (overflowed,) = self.agree_across_ranks(state.overflowed or not math.isfinite(_magnitude(optimizer)))
        state.overflowed = overflowed
        scale = self._check_scale_growth_tracker("step")[0].clone() if self._enabled else None
        window, stepped = ClosedWindow(scale, overflowed), inner_of(optimizer) or optimizer
        state.closed[optimizer] = state.closed[stepped] = state.waiting[stepped] = window
        return window

    def _close_for_step(self, optimizer: Optimizer) -> ClosedWindow:
        if optimizer in self.accumulation.closed:
            raise RuntimeError("step() has already been called since the last update().")
        waiting = self.accumulation.waiting.values()
        if any(window.thread != threading.get_ident() and not window.stepped for window in waiting):
            raise RuntimeError(
                "Another thread called unscale_() for a different optimizer, so this one's gradients could "
                "be unscaled twice. Call unscale_() with the optimizer that takes the global step"
            )
        return self._close(optimizer)

    def _inspect_windows(self, thorough: bool) -> tuple[bool, bool]:
        """Return whether a window has overflowed, and, if `thorough`, whether an open one holds gradients."""
        state = self.accumulation
        passed = {*state.closed, *state.waiting, *(() if thorough else state.checked)}
        sizes = [_magnitude(each) for each in state.accumulating if each not in passed]
        return state.overflowed or not all(map(math.isfinite, sizes)), any(sizes)

    def agree_across_ranks(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank."""
        group = dist.group.WORLD if self._group is None and is_distributed() else self._group
        if group is None or group_size(group) == 1:
            return list(flags)
        # The weights say which GPU is this rank's: a script need not have made it the current one.
        optimizers = [*self.accumulation.accumulating, *self.accumulation.closed]
        device = collective_device(group, (p.device for each in optimizers for p in params_of(each)))
        return list(map(bool, all_reduce_max(list(flags), device, group)))

    def _rescaled(self, before: float, held: bool) -> bool:
        """Discard the window if the scale has been set in the middle of it."""
        if not held or self.get_scale() == before:
            return False
        self._discard_windows()
        message = "The loss scale was set in the middle of a window, whose gradients are therefore discarded."
        warnings.warn(message, stacklevel=3)
        return True

    def _discard_windows(self) -> None:
        for optimizer in self.accumulation.accumulating:
            if (window := self.accumulation.waiting.get(optimizer)) is None or window.overflowed:
                self.discard_window(optimizer)

    def check_outer(self, optimizer: Optimizer) -> None:
        if any(kind.__module__.startswith("hivemind.") for kind in type(optimizer).__mro__):
            raise TypeError(
                "hivemind accepts only scalers of its own class. Import AccumulatingGradScaler from "
                "nemo_optim.integrations.hivemind"
            )

    def unscale_window(self, optimizer: Optimizer, window: ClosedWindow) -> None:
        if window.scale is not None:
            grads_of(optimizer).unscale(reciprocal(window.scale))

    def discard_window(self, optimizer: Optimizer) -> None:
        if inner_of(optimizer) is None:
            optimizer.zero_grad()
        else:  # its buffers must stay where they are, and its zero_grad may be forbidden
            for grad in grads_of(optimizer).collect().tensors:
                grad.detach().zero_()


def inner_of(optimizer: Optimizer) -> Optimizer | None:
    """Return the optimizer inside one that decides for itself when to take a global step."""
    inner = getattr(optimizer, "opt", None)
    if isinstance(inner, Optimizer) and "grad_scaler" in inspect.signature(optimizer.step).parameters:
        return inner
    return None


def take_step(
    optimizer: Optimizer, scale: Tensor | None, overflowed: bool, *args: Any, **kwargs: Any
) -> bool:
    """Step on gradients scaled by `scale`, which may be an earlier loss scale. Returns whether it skipped."""
    grads = grads_of(optimizer)
    grads.set_loss_scale(scale)
    if overflowed:
        grads.mark_overflow()
    try:
        if grads.prepare():
            optimizer.step(*args, **kwargs)
    finally:
        grads.reset_requests()
    return bool(grads.last_step.skipped)


def _magnitude(optimizer: Optimizer) -> float:
    """Return a norm of the gradients: zero if there are none, and not finite if they overflowed."""
    return float(grads_of(optimizer).norm(local=True))
