"""Hearing from autograd: when a parameter's gradient is there, and when a backward pass is over."""

import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor


class Listener(Protocol):
    def arrived(self, param: Tensor) -> None: ...


class _Tap:
    """A parameter's one hook. An optimizer that was replaced must not go on taking gradients."""

    def __init__(self) -> None:
        self.listener: Callable[[], Listener | None] = _nobody

    def __call__(self, param: Tensor) -> None:
        if (listener := self.listener()) is not None:
            listener.arrived(param)


def _nobody() -> None:
    return None


def _tap_of(param: Tensor) -> _Tap | None:
    hooks = param._post_accumulate_grad_hooks or {}
    return next((hook for hook in hooks.values() if isinstance(hook, _Tap)), None)


def listen(params: Iterable[Tensor], listener: Listener) -> bool:
    """Become the only listener of some parameters. Returns whether that displaced another."""
    displaced, reference = False, weakref.ref(listener)
    for param in params:
        if (tap := _tap_of(param)) is None:
            if not param.requires_grad:
                continue
            param.register_post_accumulate_grad_hook(tap := _Tap())
        displaced |= tap.listener() not in (None, listener)
        tap.listener = reference
    return displaced


def is_listening(params: Iterable[Tensor], listener: Listener) -> bool:
    return any(tap.listener() is listener for tap in map(_tap_of, params) if tap is not None)


def stop_listening(params: Iterable[Tensor]) -> None:
    for param in params:
        if (tap := _tap_of(param)) is not None:
            tap.listener = _nobody


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, arrange a call at the end of the outermost one.

    Reentrant activation checkpointing runs passes of its own inside a node of the real one.
    """

    def at_the_end() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            callback()
            return

        def back_outside(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(back_outside)

    torch.autograd.Variable._execution_engine.queue_callback(at_the_end)
