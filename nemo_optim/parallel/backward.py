"""Tells a listener when a parameter's gradient has arrived, and when a backward pass is over."""

import weakref
from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from nemo_optim.torch_internals import (
    call_after_this_backward,
    current_autograd_node,
    disable_dynamo,
    grad_hooks,
)


class Listener(Protocol):
    def arrived(self, param: Tensor) -> None: ...


class _GradHook:
    """A parameter's only gradient hook. It has one listener, so a new optimizer displaces the old one."""

    def __init__(self) -> None:
        self.listener: Callable[[], Listener | None] = _no_listener

    @disable_dynamo
    def __call__(self, param: Tensor) -> None:
        if (listener := self.listener()) is not None:
            listener.arrived(param)


def _no_listener() -> None:
    return None


def _hook_of(param: Tensor) -> _GradHook | None:
    return next((hook for hook in grad_hooks(param) if isinstance(hook, _GradHook)), None)


def listen(params: Iterable[Tensor], listener: Listener) -> bool:
    """Become the only listener of some parameters. Returns whether that displaced another."""
    displaced, reference = False, weakref.ref(listener)
    for param in params:
        if (hook := _hook_of(param)) is None:
            if param.is_inference() or not param.is_floating_point():
                continue
            hook = _add_hook(param)
        taken = hook.listener() not in (None, listener)
        if param.requires_grad or not taken:
            displaced |= taken
            hook.listener = reference
    return displaced


def _add_hook(param: Tensor) -> _GradHook:
    """Hook a parameter, even a frozen one: once unfrozen, it may be all that a rank's backward reaches."""
    trainable, hook = param.requires_grad, _GradHook()
    param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trainable)
    return hook


def is_listening(params: Iterable[Tensor], listener: Listener) -> bool:
    hooks = (_hook_of(param) for param in params if param.requires_grad)
    return any(hook.listener() is listener for hook in hooks if hook is not None)


def stop_listening(params: Iterable[Tensor]) -> None:
    for param in params:
        if (hook := _hook_of(param)) is not None:
            hook.listener = _no_listener


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, arrange a call at the end of the outermost one.

    Reentrant activation checkpointing runs nested backward passes inside a node of the outer one.
    """

    @disable_dynamo
    def at_the_end() -> None:
        if (outer := current_autograd_node()) is None:
            callback()
            return

        def back_outside(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer.register_hook(back_outside)

    call_after_this_backward(at_the_end)
