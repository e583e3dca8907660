"""Extends `save_state` and `load_state` to sharded optimizers and model-parallel models."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.nn import Module

from nemo_optim.checkpoint.versions import check_format_version
from nemo_optim.parallel.model import group_rank, group_size

PLACEHOLDER = {"saved_by_model_parallel_rank": True}
"""Written to Accelerate's single optimizer file when each model-parallel rank saves its own."""
_FORMAT_VERSION = 1


@contextmanager
def saving(accelerator: Accelerator, wrappers: list[Any]) -> Iterator[None]:
    split = _is_split(wrappers)
    each_node = accelerator.project_configuration.save_on_each_node
    if split and each_node:
        raise ValueError("A model-parallel checkpoint needs one shared folder. Turn save_on_each_node off")
    with _in_checkpoint(wrappers) as stack:
        if split:  # last, so that the user's hooks see the weights as usual
            stack.enter_context(accelerator.register_save_state_pre_hook(partial(_save_part, wrappers)))
        sharded = [wrapper for wrapper in wrappers if wrapper.optimizer.grads.sharded]
        for wrapper in [] if split or each_node else sharded:
            wrapper.placeholder = wrapper.optimizer.state_dict(gather_on_root=True) or PLACEHOLDER
        yield
    if split or sharded:
        accelerator.wait_for_everyone()


@contextmanager
def loading(accelerator: Accelerator, wrappers: list[Any], strict: bool) -> Iterator[None]:
    hook = partial(_load_part, wrappers, strict)
    with _in_checkpoint(wrappers), accelerator.register_load_state_pre_hook(hook):
        yield


@contextmanager
def _in_checkpoint(wrappers: list[Any]) -> Iterator[ExitStack]:
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.callback(setattr, wrapper, "placeholder", None)
            if wrapper.optimizer.grads.sharded:
                wrapper.optimizer.param_sync()
            if wrapper.groups.spreads_experts:
                raise ValueError(
                    "Accelerate's checkpoints hold one data-parallel rank's weights, which lack the other "
                    "ranks' experts. Save each rank's state dicts yourself"
                )
        yield stack


def _is_split(wrappers: list[Any]) -> bool:
    return any(wrapper.groups.splits_model for wrapper in wrappers)


def _part(folder: str, rank: int) -> Path:
    return Path(folder, f"model_parallel_rank_{rank}.bin")


def _layout(wrappers: list[Any]) -> dict[str, int]:
    groups = wrappers[0].groups
    return {"model-parallel ranks": group_size(groups.model), "tensor ranks": group_size(groups.tensor)}


def _save_part(wrappers: list[Any], models: list[Module], weights: list[Any], folder: str) -> None:
    part = {"format_version": _FORMAT_VERSION, "layout": _layout(wrappers), "models": list(weights)}
    states = [
        w.optimizer.state_dict(gather_on_root=True) if w.optimizer.grads.sharded else w.optimizer.state_dict()
        for w in wrappers
    ]
    groups = wrappers[0].groups
    if group_rank(groups.data) == 0:
        torch.save(part | {"optimizers": states}, _part(folder, group_rank(groups.model)))
    weights.clear()
    for wrapper in wrappers:
        wrapper.placeholder = PLACEHOLDER


def _load_part(wrappers: list[Any], strict: bool, models: list[Module], folder: str) -> None:
    if not _is_split(wrappers):
        if _part(folder, 0).exists():
            raise ValueError(
                f"{folder} holds a model that is split over ranks. Split this one in the same way"
            )
        return
    groups = wrappers[0].groups
    paths = [_part(folder, rank) for rank in range(group_size(groups.model))]
    if missing := [path.name for path in paths if not path.exists()]:
        raise ValueError(
            f"{folder} lacks {missing[0]}. It is incomplete, or its model was not split over "
            f"{group_size(groups.model)} ranks"
        )
    part = torch.load(_part(folder, group_rank(groups.model)), map_location="cpu", weights_only=True)
    check_format_version(folder, part["format_version"], _FORMAT_VERSION)
    saved = part["layout"] | {"models": len(part["models"]), "optimizers": len(part["optimizers"])}
    if saved != (here := _layout(wrappers) | {"models": len(models), "optimizers": len(wrappers)}):
        raise ValueError(f"{folder} was saved with {saved}, but this run has {here}. They must be the same")
    for wrapper, state in zip(wrappers, part["optimizers"], strict=True):
        wrapper.optimizer.load_state_dict(state)
        wrapper.placeholder = PLACEHOLDER
    for model, weights in zip(models, part["models"], strict=True):
        model.load_state_dict(weights, strict=strict)
    models.clear()
