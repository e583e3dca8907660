"""Says which kinds of sharding the wrapper follows. Accelerate's FSDP2 mode is the only one.

There, Accelerate shards the model, puts the new parameters into the optimizer and saves the shards. FSDP
averages their gradients. So the wrapper only has to clip, scale and step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator, DistributedType
from torch.nn import Module

from nemo_optim.integrations.accelerate.ddp import trains
from nemo_optim.integrations.accelerate.groups import ProcessGroups
from nemo_optim.optimizer_utils import as_list, params_of
from nemo_optim.parallel.fsdp import has_sharded_params

_UNWRAPPED = "Or pass MegatronFusedAdam to accelerator.prepare without this wrapper"


def check_mode(accelerator: Accelerator) -> None:
    kind, config = accelerator.distributed_type, accelerator.parallelism_config
    if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
        raise ValueError(
            "DeepSpeed and the Megatron-LM plugin take the optimizer's step themselves, which this wrapper "
            "does not follow. Leave them out, or use Accelerate's own wrapper"
        )
    if kind == DistributedType.FSDP and not accelerator.is_fsdp2:
        raise ValueError(
            f"This wrapper does not follow Accelerate's FSDP1 mode. Set fsdp_version=2. {_UNWRAPPED}"
        )
    if config and config.non_data_parallel_size > 1:
        raise ValueError(
            "This wrapper does not follow the tensor, context or sequence parallelism of a "
            f"parallelism_config. Keep only dp_shard_size and dp_replicate_size. {_UNWRAPPED}"
        )


def check_optimizer(accelerator: Accelerator, groups: ProcessGroups) -> None:
    """Refuse an optimizer that does not fit the way in which the accelerator shards and saves."""
    optimizer = groups.optimizer
    is_sharded = has_sharded_params(params_of(optimizer))
    if not accelerator.is_fsdp2:
        if is_sharded:
            raise ValueError(
                "These parameters are FSDP's or DTensor's shards, but the accelerator is not in its FSDP2 "
                "mode, so it would save only the first rank's. Give it a FullyShardedDataParallelPlugin "
                f"with fsdp_version=2, which needs GPUs. {_UNWRAPPED}"
            )
    elif optimizer.grads.sharded:
        raise ValueError(
            f"{type(optimizer).__name__} shards the gradients and its state by itself, and FSDP2 would shard "
            "them again. Use MegatronFusedAdam"
        )
    elif groups.splits_model or groups.spreads_experts:
        raise ValueError(
            "Accelerate's FSDP2 mode shards one model over all ranks, but here the ranks hold different "
            "parts of it. Leave out either the FSDP plugin or Megatron's model parallelism"
        )
    elif not is_sharded and any(optimizer.state.get(param) for param in params_of(optimizer)):
        raise ValueError(
            "The optimizer has state already, which would be lost when Accelerate's FSDP2 mode replaces its "
            "parameters. Load the state after accelerator.prepare"
        )


@contextmanager
def preparing(wrappers: list[Any], args: tuple[Any, ...]) -> Iterator[None]:
    """Make sure that each wrapper has its model's current parameters once Accelerate has prepared `args`."""
    models = [each for each in args if isinstance(each, Module)]
    absent = [wrapper for wrapper in wrappers if not any(wrapper is each for each in args)]
    for params in (as_list(model.parameters()) for model in models):
        if not has_sharded_params(params) and any(trains(wrapper, params) for wrapper in absent):
            raise ValueError(
                "Accelerate's FSDP2 mode would give this model new parameters, and its optimizer would train "
                "nothing. Pass both to one call of accelerator.prepare, or build the optimizer after it"
            )
    before = [(group, list(group["params"])) for wrapper in wrappers for group in wrapper.param_groups]
    yield
    # A model that was sharded already keeps its parameters. Accelerate still matches them by address, and so
    # mixes up the empty shards.
    current = {param for model in models for param in model.parameters()}
    for group, params in before:
        if current.issuperset(params):
            group["params"] = params
