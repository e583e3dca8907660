"""Works out the global norm's scope for parameters that FSDP1 or DTensor placements have sharded.

The squares are summed over all ranks of the parameters' meshes. Among those ranks, one copy of each parameter
is counted. The other copies add zero times their sum, so an overflow in a replica still reaches every rank.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.kernels.checks import TensorError
from nemo_optim.optimizer_utils import params_of
from nemo_optim.parallel.dtensors import check_param, is_dtensor
from nemo_optim.parallel.model import (
    ModelParallelism,
    NormScope,
    group_members,
    group_rank,
    group_size,
    is_distributed,
    is_expert,
    megatron_state,
)
from nemo_optim.torch_internals import dtensor_specs, fsdp1_units, has_fsdp1_params, local_tensors


class _Layout(NamedTuple):
    """The ranks that hold one parameter, in shards or as replicas."""

    ranks: frozenset[int]
    groups: tuple[ProcessGroup, ...]
    """This rank's group along each dimension of the mesh."""
    is_first_replica: bool


@dataclass(frozen=True)
class ShardPlan:
    """How to sum the squares of one optimizer's gradients."""

    signature: object
    """Everything that the plan was made from. If that changes, it is made again."""
    uncounted: set[int]
    """The ids of the parameters of which other ranks count a copy."""
    groups: list[ProcessGroup | None]
    outer: ModelParallelism | None
    """Set if there is also tensor parallelism that only Megatron's attributes describe."""
    has_fsdp1: bool

    def scope(self, params: list[Tensor]) -> NormScope:
        unique = (
            self.outer.unique(params) if self.outer else [not getattr(p, "shared", False) for p in params]
        )
        counted = [u and key not in self.uncounted for u, key in zip(unique, map(id, params), strict=True)]
        return NormScope(counted, self.groups)


_plans: WeakKeyDictionary[Optimizer, ShardPlan] = WeakKeyDictionary()


def has_sharded_params(params: list[Any]) -> bool:
    """Whether any of these is a DTensor, or is managed by FSDP1."""
    if not is_distributed():
        return False
    return (local_tensors(params) is not params and any(map(is_dtensor, params))) or has_fsdp1_params(params)


def is_empty_fsdp1_shard(param: Tensor) -> bool:
    """Whether FSDP1 has put all of this parameter on other ranks."""
    return not param.numel() and has_fsdp1_params([param])


def shard_plan(optimizer: Optimizer, model: ModelParallelism) -> ShardPlan | None:
    """Return the plan for an optimizer, or None if no parameter is sharded. It does not communicate.

    It comes from all parameters, with or without a gradient, so that the ranks choose the same collectives.
    """
    if not is_distributed() or not has_sharded_params(params := params_of(optimizer)):
        return None
    signature = list(map(id, params)), dtensor_specs(params), model.group(), model.tensor_ranks()
    if (plan := _plans.get(optimizer)) is None or plan.signature != signature:
        plan = _plans[optimizer] = _make_plan(signature, params, model)
    return plan


def _make_plan(signature: object, params: list[Tensor], model: ModelParallelism) -> ShardPlan:
    if expert := [param for param in params if is_expert(param)]:
        raise TensorError(
            expert[0], "allreduce=False marks an expert, but under FSDP only placements can say where it is"
        )
    if repeated := [param for param, count in Counter(params).items() if count > 1]:
        raise TensorError(
            repeated[0],
            "it is listed twice. Accelerate's prepare does that to the empty shards of a model that is "
            "sharded already. Prepare the model and its optimizer in one call, before it is sharded",
        )
    layouts = _layouts(params)
    ranks, groups = _cover(dict.fromkeys(layouts.values()))
    # A parameter on a smaller mesh is replicated over the rest. Count the copy on the first rank.
    first, alone = min(ranks), _Layout(frozenset([dist.get_rank()]), (), True)
    placed = ((id(param), layouts.get(id(param), alone)) for param in params)
    uncounted = {key for key, layout in placed if not (layout.is_first_replica and first in layout.ranks)}

    if not (stages := group_members(model.group())) <= ranks:
        groups = [group for group in groups if not group_members(group) <= stages]
        for group in groups:
            _check_crossing(group_members(group), stages)
        groups.append(model.group())
    if len(groups) > 1 and math.prod(map(group_size, groups)) == dist.get_world_size():
        groups = [dist.group.WORLD]
    # Given only model_parallel_group, and no sign of Megatron's layers, its other ranks are pipeline stages.
    named = model.tensor_group is not None or megatron_state() is not None
    marked = any(getattr(param, "tensor_model_parallel", False) for param in params)
    outer = model if (named or marked) and not group_members(model.tensor_ranks()) <= ranks else None
    return ShardPlan(signature, uncounted, groups, outer, has_fsdp1_params(params))


def _layouts(params: list[Tensor]) -> dict[int, _Layout]:
    """Return the layout of each sharded parameter, by its id."""
    units = fsdp1_units(params) if has_fsdp1_params(params) else {}
    layouts, known = {}, {}
    for param, spec in zip(params, dtensor_specs(params), strict=True):
        if spec is not None:
            if param.requires_grad:
                check_param(param)
            if (key := (spec.mesh, spec.placements)) not in known:
                known[key] = _mesh_layout(*key)
        elif has_fsdp1_params([param]):
            if (unit := units.get(id(param))) is None:
                raise TensorError(
                    param,
                    "FSDP1 manages it, but its FullyShardedDataParallel module cannot be found. Keep a "
                    "reference to that module, and build the optimizer before any call of gc.freeze()",
                )
            if unit.holds_dtensors:
                raise TensorError(
                    param, "FSDP1 has flattened it along with tensor-parallel DTensors. Use fully_shard"
                )
            if (key := (unit.shard_group, unit.replica_group)) not in known:
                known[key] = _fsdp1_layout(*key)
        else:
            continue
        layouts[id(param)] = known[key]
    return layouts


def _mesh_layout(mesh: Any, placements: Any) -> _Layout:
    if (coordinate := mesh.get_coordinate()) is None:  # a frozen parameter that only other ranks hold
        return _Layout(frozenset(), (), False)
    # `_StridedShard` is not a `Shard`, so ask which placements replicate.
    first = not any(at for at, each in zip(coordinate, placements, strict=True) if each.is_replicate())
    return _Layout(frozenset(mesh.mesh.flatten().tolist()), tuple(mesh.get_all_groups()), first)


def _fsdp1_layout(shards: Any, replicas: Any) -> _Layout:
    ranks = _product(group_members(shards), group_members(replicas))
    groups = tuple(group for group in (shards, replicas) if group is not None)
    return _Layout(frozenset(ranks), groups, group_rank(replicas) == 0)


def _cover(layouts: Collection[_Layout]) -> tuple[set[int], list[ProcessGroup | None]]:
    """Return all ranks that share these layouts, and groups whose all-reduces in turn sum over each once."""
    largest, *others = sorted(layouts, key=lambda layout: -len(layout.ranks))
    ranks = {dist.get_rank(), *largest.ranks}
    groups: list[ProcessGroup | None] = [group for group in largest.groups if group.size() > 1]
    for layout in others:
        for group in layout.groups:
            if not (members := group_members(group)) <= ranks:
                _check_crossing(members, ranks)
                ranks = _product(ranks, members)
                groups.append(group)
    return ranks, groups


def _product(row: set[int], column: set[int]) -> set[int]:
    """Return the grid of ranks that has this row and this column, which cross at this rank."""
    here = dist.get_rank()
    return {one + other - here for one in row for other in column}


def _check_crossing(one: set[int], other: set[int]) -> None:
    if len(one & other) > 1:
        raise ValueError(
            f"The gradient norm must be summed over ranks {sorted(one)} and over ranks {sorted(other)}, "
            "which partly overlap. Take the meshes and model_parallel_group from the dimensions of one mesh"
        )
