"""Makes sure that exactly one party averages each gradient: DDP, the wrapper, or a sharded optimizer.

It reads `_is_accelerate_prepared`, as do `data.py` and `accelerator.py`: Accelerate has no public way to ask.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from nemo_optim.integrations.accelerate.groups import ProcessGroups
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.data import DataParallelism, Sharding
from nemo_optim.parallel.model import group_members
from nemo_optim.torch_internals import names_ignored_by_ddp

_NO_DDP = "_prepared_without_ddp"


def wrappers(objects: Iterable[Any]) -> list[Any]:
    return [each for each in objects if isinstance(getattr(each, "groups", None), ProcessGroups)]


def trains(optimizer: Any, params: Iterable[Tensor]) -> bool:
    return not set(params_of(optimizer)).isdisjoint(params)


def prepare(
    accelerator: Accelerator,
    models: list[Module],
    optimizers: list[Any],
    model: Module,
    prepare_model: Callable[[bool], Module],
) -> Module:
    """Prepare a model on several ranks. `prepare_model` is told whether to leave DDP out."""
    ours = wrappers(optimizers)
    owners = [w for w in ours if w.groups.splits_model or trains(w, model.parameters())]
    if not owners:
        return prepare_model(False)
    if (users_ddp := _find_ddp(model)) is not None:
        for wrapper in owners:
            _follow(wrapper, users_ddp.module, users_ddp)
        return prepare_model(True)
    groups = [wrapper.groups for wrapper in owners]
    fresh = not getattr(model, "_is_accelerate_prepared", False)  # one that was evaluated first gets no DDP
    asked = fresh and accelerator.ddp_handler is not None
    shared = fresh and not {p for p in model.parameters() if p.requires_grad} <= set(params_of(*owners))
    if (asked or shared) and not any(_rules_out_ddp(each) or each.splits_model for each in groups):
        prepared = prepare_model(False)
        if accelerator.distributed_type != DistributedType.XLA:  # where Accelerate uses no DDP
            for wrapper in owners:
                _follow(wrapper, model, None)
            return prepared
    else:
        check_others_are_reduced(models, optimizers, model)
        if asked:
            warnings.warn(
                "DistributedDataParallelKwargs has no effect beyond broadcast_buffers: DDP does not wrap a "
                "model that is split over ranks or whose optimizer is sharded.",
                stacklevel=2,
            )
        prepared = prepare_model(True)
    vars(model)[_NO_DDP] = True
    for each in groups:
        each.under_ddp -= set(model.parameters())
    # As DDP would have:
    DataParallelism(groups[0].data, Sharding(None)).broadcast([*model.parameters(), *model.buffers()])
    wanted = getattr(accelerator.ddp_handler, "broadcast_buffers", True)
    if wanted and accelerator.distributed_type != DistributedType.XLA:
        for each in (w.groups for w in owners if trains(w, model.parameters())):
            if not each.spreads_experts and model not in each.with_buffers:
                each.with_buffers.append(model)
    return prepared


def follow_earlier_models(accelerator: Accelerator, models: list[Module], wrapper: Any) -> None:
    if accelerator.num_processes == 1:
        return
    for model in models:
        if not trains(wrapper, model.parameters()):
            continue
        # Accelerate lists the model it was given, but sets this attribute on the one it returned.
        wrapped = not {"_is_accelerate_prepared", _NO_DDP} & vars(model).keys()
        if (users_ddp := _find_ddp(model)) is not None:
            _follow(wrapper, users_ddp.module, users_ddp)
        elif wrapped and accelerator.distributed_type != DistributedType.XLA:
            _follow(wrapper, model, None)


def check_others_are_reduced(prepared: list[Module], optimizers: list[Any], *without_ddp: Module) -> None:
    """Refuse Accelerate's own wrapper where there is no DDP, or where the ranks' models differ."""
    ours = wrappers(optimizers)
    others = set(params_of(*(optimizer for optimizer in optimizers if optimizer not in ours)))
    models = [*without_ddp, *(model for model in prepared if _NO_DDP in vars(model))]
    split = any(wrapper.groups.splits_model for wrapper in ours)
    if (others and split) or any(not others.isdisjoint(model.parameters()) for model in models):
        raise ValueError(
            "A model here runs without DDP, so nothing would average the gradients of an optimizer that is "
            "not wrapped. Wrap every optimizer in nemo_optim's AcceleratedOptimizer"
        )


def _follow(wrapper: Any, model: Module, ddp: DistributedDataParallel | None) -> None:
    """Record that DDP averages a model's gradients. A `ddp` of None means Accelerate's, over all ranks."""
    groups = wrapper.groups
    fits = group_members(ddp.process_group) == group_members(groups.data) if ddp else not groups.splits_model
    if _rules_out_ddp(groups) or not fits:
        sharded = groups.optimizer.grads.sharded
        harm = "reduce its gradients a second time" if sharded else "mix different shards of it"
        raise ValueError(
            f"The model is wrapped in DDP, which would {harm}. Start from a new model, build "
            "AcceleratedOptimizer before accelerator.prepare, and add no DDP of your own"
        )
    ignored = names_ignored_by_ddp(model)
    groups.under_ddp |= {p for name, p in model.named_parameters() if p.requires_grad and name not in ignored}


def _rules_out_ddp(groups: ProcessGroups) -> bool:
    return groups.optimizer.grads.sharded or groups.spreads_experts


def _find_ddp(model: Module) -> DistributedDataParallel | None:
    return next((part for part in model.modules() if isinstance(part, DistributedDataParallel)), None)
