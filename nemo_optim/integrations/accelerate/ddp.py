"""Exactly one party averages each gradient: DDP, the wrapper, or a sharded optimizer."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nemo_optim.integrations.accelerate.grid import Grid, members

_BARE = "_prepared_without_ddp"


def wrappers(objects: Iterable[Any]) -> list[Any]:
    return [each for each in objects if isinstance(getattr(each, "_grid", None), Grid)]


def trains(optimizer: Any, params: Iterable[Tensor]) -> bool:
    return not _params_of([optimizer]).isdisjoint(params)


def prepare(accelerator: Accelerator, model: Module, prepare_model: Callable[[bool], Module]) -> Module:
    """Prepare a model on several ranks. `prepare_model` is told whether to leave DDP out."""
    ours = wrappers(accelerator._optimizers)
    owners = [w for w in ours if w._grid.splits_model or trains(w, model.parameters())]
    if not owners:
        return prepare_model(False)
    if (by_hand := _find_ddp(model)) is not None:
        for wrapper in owners:
            _follow(wrapper, by_hand.module, by_hand)
        return prepare_model(True)
    grids = [wrapper._grid for wrapper in owners]
    fresh = not getattr(model, "_is_accelerate_prepared", False)  # one that was evaluated first gets no DDP
    asked = fresh and accelerator.ddp_handler is not None
    shared = fresh and not _trainable(model) <= _params_of(owners)
    if (asked or shared) and not any(
        grid.sharded or grid.splits_model or grid.spreads_experts for grid in grids
    ):
        prepared = prepare_model(False)
        if accelerator.distributed_type != DistributedType.XLA:  # where Accelerate uses no DDP
            for wrapper in owners:
                _follow(wrapper, model, None)
            return prepared
    else:
        check_others_are_reduced(accelerator, accelerator._optimizers, model)
        if asked:
            warnings.warn(
                "DistributedDataParallelKwargs has no effect beyond broadcast_buffers: DDP does not wrap a "
                "model that is split over ranks or whose optimizer is sharded.",
                stacklevel=2,
            )
        prepared = prepare_model(True)
    vars(model)[_BARE] = True
    for grid in grids:
        grid.under_ddp -= set(model.parameters())
    grids[0].broadcast([*model.parameters(), *model.buffers()])  # as DDP would have
    wanted = getattr(accelerator.ddp_handler, "broadcast_buffers", True)
    if wanted and accelerator.distributed_type != DistributedType.XLA:
        for grid in (w._grid for w in owners if trains(w, model.parameters())):
            if not grid.spreads_experts and model not in grid.with_buffers:
                grid.with_buffers.append(model)
    return prepared


def follow_earlier_models(accelerator: Accelerator, wrapper: Any) -> None:
    if accelerator.num_processes == 1:
        return
    for model in accelerator._models:
        if not trains(wrapper, model.parameters()):
            continue
        # Accelerate keeps the model as it was given, and marks whatever it returned.
        wrapped = not {"_is_accelerate_prepared", _BARE} & vars(model).keys()
        if (by_hand := _find_ddp(model)) is not None:
            _follow(wrapper, by_hand.module, by_hand)
        elif wrapped and accelerator.distributed_type != DistributedType.XLA:
            _follow(wrapper, model, None)


def check_others_are_reduced(accelerator: Accelerator, optimizers: list[Any], *bare: Module) -> None:
    """Accelerate's own wrapper counts on DDP, and on a model that is the same on every rank."""
    ours = wrappers(optimizers)
    others = _params_of(optimizer for optimizer in optimizers if optimizer not in ours)
    models = [*bare, *(model for model in accelerator._models if _BARE in vars(model))]
    split = any(wrapper._grid.splits_model for wrapper in ours)
    if (others and split) or any(not others.isdisjoint(model.parameters()) for model in models):
        raise ValueError(
            "A model here runs without DDP, so nothing would average the gradients of an optimizer that is "
            "not wrapped. Wrap every optimizer in nemo_optim's AcceleratedOptimizer"
        )


def _follow(wrapper: Any, model: Module, ddp: DistributedDataParallel | None) -> None:
    """Leave a model's gradients to DDP. None is Accelerate's, which spans all ranks."""
    grid = wrapper._grid
    fits = not grid.splits_model if ddp is None else members(ddp.process_group) == members(grid.data)
    if grid.sharded or grid.spreads_experts or not fits:
        harm = "reduce its gradients a second time" if grid.sharded else "mix different shards of it"
        raise ValueError(
            f"The model is wrapped in DDP, which would {harm}. Start from a new model, build "
            "AcceleratedOptimizer before accelerator.prepare, and add no DDP of your own"
        )
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    grid.under_ddp |= {p for name, p in model.named_parameters() if p.requires_grad and name not in ignored}


def _find_ddp(model: Module) -> DistributedDataParallel | None:
    return next((part for part in model.modules() if isinstance(part, DistributedDataParallel)), None)


def _trainable(model: Module) -> set[Tensor]:
    return {param for param in model.parameters() if param.requires_grad}


def _params_of(optimizers: Iterable[Any]) -> set[Tensor]:
    return {param for each in optimizers for group in each.param_groups for param in group["params"]}
