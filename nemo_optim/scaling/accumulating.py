"""A loss scaler for gradients that stay in `.grad`, scaled, over a window of local steps."""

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

from nemo_optim.parallel.model import check_group, collective_device, group_size, is_distributed
from nemo_optim.scaling import window
from nemo_optim.scaling.grad_scaler import GradScaler


@dataclass
class _Handover:
    """All that a global step needs to know of its window, so that later ones cannot disturb it."""

    scale: Tensor | None
    """What is still on the gradients."""
    overflowed: bool
    stepped: bool = False
    thread: int = field(default_factory=threading.get_ident)


class _Ledger:
    """What the scaler knows of the gradients. A copy starts blank, as it has seen none."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.this_thread = threading.local()
        self.training_thread: int | None = None
        self.accumulating: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        """Ordered, because reading sharded gradients is collective."""
        self.waiting: WeakKeyDictionary[Optimizer, _Handover] = WeakKeyDictionary()
        self.begin_iteration()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Ledger, ()

    def begin_iteration(self) -> None:
        self.checked: set[Optimizer] = set()
        self.closed: dict[Optimizer, _Handover] = {}
        self.overflowed = False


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
        self._ledger = _Ledger()

    @contextmanager
    def running_global_step(self) -> Iterator[None]:
        """In here, and on this thread only, `unscale_` and `step` end the window and act on it."""
        before, self._ledger.this_thread.is_global = self._is_global(), True
        try:
            yield
        finally:
            self._ledger.this_thread.is_global = before

    def are_grads_finite(self, optimizer: Optimizer) -> bool:
        """Whether the window is free of overflow on this rank. If not, the next `update` discards it."""
        ledger = self._ledger
        finite = math.isfinite(window.magnitude(optimizer))
        with ledger.lock:
            if not (self._in_background() or optimizer in ledger.waiting or optimizer in ledger.closed):
                ledger.checked.add(optimizer)
                if not finite or window.inner_of(optimizer) is not None:
                    self._follow(optimizer)
                ledger.overflowed |= not finite
        return finite

    def unscale_(self, optimizer: Optimizer) -> bool:  # type: ignore[override]
        """Check for overflow, and in a global step unscale, once. Returns whether this is a global step."""
        if not self._is_global():
            self._check(optimizer)
            return False
        with self._ledger.lock:
            handover = self._ledger.closed.get(optimizer) or self._close(optimizer)
            if handover.stepped:
                raise RuntimeError("unscale_() was called after the global step. Call update() in between")
            self._unscale_window(optimizer, handover)
            handover.scale = None
        return True

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Check for overflow, and in a global step also step. Returns whether this is a global step.

        An optimizer that runs global steps itself is always called, and its result is returned.
        """
        if window.inner_of(optimizer) is not None:
            self._check_outer(optimizer)
            self._open(optimizer)
            kwargs["grad_scaler"] = self
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or any(map(callable, args)):
            raise ValueError("A closure would run after the overflow check. Call it before step()")
        if not self._is_global():
            self._check(optimizer)
            return False
        ledger = self._ledger
        with ledger.lock:
            handover = ledger.waiting.get(optimizer) or self._close_for_step(optimizer)
            if handover.stepped:
                raise RuntimeError("This global step is already running")
            handover.stepped = True
        try:  # without the lock, so that local steps go on
            skipped = window.take_step(optimizer, handover.scale, handover.overflowed, *args, **kwargs)
        finally:
            with ledger.lock:
                if ledger.waiting.get(optimizer) is handover:
                    del ledger.waiting[optimizer]
        with ledger.lock:
            # A delayed verdict is dropped: it comes at no fixed time, and says nothing of the next window.
            if ledger.closed.get(optimizer) is handover and handover.thread == threading.get_ident():
                ledger.overflowed |= skipped
        return True

    def update(self, new_scale: float | Tensor | None = None) -> bool:  # type: ignore[override]
        """End a local step. Returns whether the window has ended, by a global step or by a discard."""
        ledger = self._ledger
        with ledger.lock:
            closed = bool(ledger.closed)
            if self._in_background() and not closed and new_scale is None:
                return False  # the window that this thread has stepped was accounted for long ago
            overflow, held = self._agree(*self._survey(thorough=closed or new_scale is not None))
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
            ledger.begin_iteration()
        return overflow or closed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `GradScaler`'s. Gradients that were accumulated at another scale are discarded."""
        with self._ledger.lock:
            before = self.get_scale()
            GradScaler.load_state_dict(self, state_dict)
            self._ledger.begin_iteration()
            self._rescaled(before, held=self._survey(thorough=True)[1])

    def _is_global(self) -> bool:
        return getattr(self._ledger.this_thread, "is_global", False)

    def _in_background(self) -> bool:
        return self._is_global() and self._ledger.training_thread not in (None, threading.get_ident())

    def _follow(self, optimizer: Optimizer) -> None:
        self._start(optimizer)
        self._ledger.training_thread = threading.get_ident()
        self._ledger.accumulating[optimizer] = None

    def _open(self, optimizer: Optimizer) -> None:
        """Note that gradients are adding up for this optimizer."""
        with self._ledger.lock:
            if optimizer in self._ledger.closed:
                raise RuntimeError("This optimizer's window has ended. Call update() before the next one")
            self._ledger.waiting.pop(optimizer, None)  # unscaled but never stepped
            self._follow(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        self._open(optimizer)
        self.are_grads_finite(optimizer)

    def _close(self, optimizer: Optimizer) -> _Handover:
        ledger = self._ledger
        self._start(optimizer)
        ledger.training_thread = threading.get_ident()
        (overflowed,) = self._agree(ledger.overflowed or not math.isfinite(window.magnitude(optimizer)))
        ledger.overflowed = overflowed
        scale = self._check_scale_growth_tracker("step")[0].clone() if self._enabled else None
        handover, stepped = _Handover(scale, overflowed), window.inner_of(optimizer) or optimizer
        ledger.closed[optimizer] = ledger.closed[stepped] = ledger.waiting[stepped] = handover
        return handover

    def _close_for_step(self, optimizer: Optimizer) -> _Handover:
        if optimizer in self._ledger.closed:
            raise RuntimeError("step() has already been called since the last update().")
        if any(h.thread != threading.get_ident() and not h.stepped for h in self._ledger.waiting.values()):
            raise RuntimeError(
                "Another thread called unscale_() for a different optimizer, so this one's gradients could "
                "be unscaled twice. Call unscale_() with the optimizer that takes the global step"
            )
        return self._close(optimizer)

    def _survey(self, thorough: bool) -> tuple[bool, bool]:
        """Whether a window has overflowed, and, if thorough, whether an open one holds gradients."""
        ledger = self._ledger
        passed = {*ledger.closed, *ledger.waiting, *(() if thorough else ledger.checked)}
        sizes = [window.magnitude(each) for each in ledger.accumulating if each not in passed]
        return ledger.overflowed or not all(map(math.isfinite, sizes)), any(sizes)

    def _agree(self, *flags: bool) -> list[bool]:
        """Each flag, if any rank has raised it."""
        group = dist.group.WORLD if self._group is None and is_distributed() else self._group
        if group is None or group_size(group) == 1:
            return list(flags)
        # The weights say which GPU is this rank's: a script need not have made it the current one.
        optimizers = [*self._ledger.accumulating, *self._ledger.closed]
        device = collective_device(group, (p.device for each in optimizers for p in window.params_of(each)))
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(counts, group=group)
        return counts.bool().tolist()

    def _rescaled(self, before: float, held: bool) -> bool:
        """Discard the window if the scale has been set in the middle of it."""
        if not held or self.get_scale() == before:
            return False
        self._discard_windows()
        message = "The loss scale was set in the middle of a window, whose gradients are therefore discarded."
        warnings.warn(message, stacklevel=3)
        return True

    def _discard_windows(self) -> None:
        for optimizer in self._ledger.accumulating:
            if (handover := self._ledger.waiting.get(optimizer)) is None or handover.overflowed:
                self._discard(optimizer)

    def _check_outer(self, optimizer: Optimizer) -> None:
        if any(kind.__module__.startswith("hivemind.") for kind in type(optimizer).__mro__):
            raise TypeError(
                "hivemind accepts only scalers of its own class. Import AccumulatingGradScaler from "
                "nemo_optim.integrations.hivemind"
            )

    def _unscale_window(self, optimizer: Optimizer, handover: _Handover) -> None:
        if handover.scale is not None:
            window.unscale(optimizer, handover.scale)

    def _discard(self, optimizer: Optimizer) -> None:
        window.discard(optimizer)
