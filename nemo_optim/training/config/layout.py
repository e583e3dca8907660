"""Fits the parallel sizes and the batch to a job's ranks, and refuses layouts that cannot work."""

import math
from typing import Any

from nemo_optim.training.config.pretrained import resolve_architecture
from nemo_optim.training.config.schema import Config, ModelConfig, TrainerConfig
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.slurm import Step, candidate_ports, first_node_address
from nemo_optim.training.launch.world import World

_TENSOR, _PIPELINE = "model.tensor_model_parallel_size", "model.pipeline_model_parallel_size"
_SPLIT_BY_TENSOR = ("num_attention_heads", "num_query_groups", "ffn_hidden_size")
# Their updates use norms or means over a whole tensor, of which a tensor-parallel rank sees only a part.
_NOT_ELEMENTWISE = ("adafactor", "lamb", "novograd")


def resolve_layout(config: Config, world: World | None, *, micro_overridden: bool) -> None:
    """Fill in `trainer.num_nodes` and `trainer.devices`. Raises `ConfigError` if the layout does not fit.

    A micro-batch size that the user did not set is lowered if the data-parallel ranks need that.
    """
    model, asked = config.model, config.trainer.devices
    if world is not None and world.step is not None:
        _check_step(config.trainer, world.step)
    else:
        _check_launcher(config.trainer, world)
    config.trainer.num_nodes = world.nodes if world else 1
    devices = config.trainer.devices = world.local_size if world else asked or 1
    _check_model_splits(model)
    _resolve_batch(model, _count_replicas(model, devices, world), micro_overridden)
    if model.tensor_model_parallel_size > 1 and config.optim["name"] in _NOT_ELEMENTWISE:
        warn(
            f"optim={config.optim['name']} takes its statistics over each shard instead of each whole "
            f"tensor, so the result depends on {_TENSOR}."
        )


def describe_split(model: dict[str, Any], ranks: int) -> str:
    tensor, pipeline = model["tensor_model_parallel_size"], model["pipeline_model_parallel_size"]
    sequence = " with sequence parallelism" if model["sequence_parallel"] else ""
    return f"tensor {tensor}{sequence} x pipeline {pipeline} x data {ranks // (tensor * pipeline)}"


def _check_launcher(trainer: TrainerConfig, world: World | None) -> None:
    devices, nodes = trainer.devices, trainer.num_nodes
    if world is None:
        if nodes not in (None, 1):
            raise ConfigError(
                f"trainer.num_nodes={nodes}, but this process was started alone, on 1 node. Use sbatch "
                f"--nodes={nodes} scripts/train.sbatch, srun --nodes={nodes} or torchrun --nnodes={nodes}."
            )
    elif devices not in (None, world.local_size):
        raise ConfigError(
            f"trainer.devices={devices}, but the launcher's LOCAL_WORLD_SIZE={world.local_size} is the "
            f"number of ranks on this node. Leave trainer.devices out, or use torchrun "
            f"--nproc-per-node={devices}."
        )
    elif nodes not in (None, world.nodes):
        raise ConfigError(
            f"trainer.num_nodes={nodes}, but the launcher's WORLD_SIZE={world.size} is spread over "
            f"{_nodes(world.nodes)}. Leave trainer.num_nodes out, or use torchrun --nnodes={nodes}."
        )


def _check_step(trainer: TrainerConfig, step: Step) -> None:
    """Check the settings against every node of the step, so that all tasks stop or none does."""
    devices, nodes = trainer.devices, trainer.num_nodes
    if nodes not in (None, len(step.tasks)):
        raise ConfigError(
            f"trainer.num_nodes={nodes}, but SLURM started tasks on {_nodes(len(step.tasks))}. "
            f"Leave trainer.num_nodes out, or use --nodes={nodes}."
        )
    if devices is not None and set(step.tasks) != {devices}:
        counts = " or ".join(map(str, sorted(set(step.tasks))))
        raise ConfigError(
            f"trainer.devices={devices}, but SLURM's tasks per node are {counts}, and each task is one rank. "
            f"Leave trainer.devices out, or use --ntasks-per-node={devices}."
        )
    first_node_address(step)  # Called for their errors, which would otherwise come after the slow imports.
    candidate_ports(step)


def _nodes(count: int) -> str:
    return f"{count} node{'s' if count > 1 else ''}"


def _check_model_splits(model: ModelConfig) -> None:
    tensor = model.tensor_model_parallel_size
    if model.sequence_parallel and tensor == 1:
        raise ConfigError(
            f"model.sequence_parallel=true splits the sequence over the tensor-parallel ranks, and "
            f"{_TENSOR}=1. Raise that, or use model.sequence_parallel=false."
        )
    sizes = resolve_architecture(model).settings() | {"seq_length": model.seq_length}
    splits = [(name, _TENSOR, tensor) for name in _SPLIT_BY_TENSOR]
    splits.append(("num_layers", _PIPELINE, model.pipeline_model_parallel_size))
    if model.sequence_parallel:
        splits.append(("seq_length", _TENSOR, tensor))
    for name, key, parts in splits:
        if (total := sizes[name]) % parts:
            why = ", as model.sequence_parallel needs" if name == "seq_length" else ""
            fix = f"Change one of them, for example model.{name}={_round_up(total, parts)}."
            if model.init_from is not None and name != "seq_length":
                common = math.gcd(*(sizes[other] for other, by, _ in splits if by == key))
                fix = f"With model.init_from={model.init_from}, use one of {_divisors(common)}."
            raise ConfigError(f"model.{name}={total} is not a multiple of {key}={parts}{why}. {fix}")


def _count_replicas(model: ModelConfig, devices: int, world: World | None) -> int:
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    ranks, per_replica = world.size if world else devices, tensor * pipeline
    if ranks % per_replica:
        given = f"the launcher's WORLD_SIZE={ranks}" if world else f"trainer.devices={ranks}"
        if world and world.step:
            given = f"SLURM's task count of {ranks}"
        enough = _round_up(ranks, per_replica)
        fix = f"start {enough} ranks" if world else f"use trainer.devices={enough}"
        raise ConfigError(
            f"{given} is not a multiple of the {per_replica} ranks that one copy of the model takes "
            f"({_TENSOR}={tensor} x {_PIPELINE}={pipeline}). Lower those, or {fix}."
        )
    return ranks // per_replica


def _resolve_batch(model: ModelConfig, replicas: int, micro_overridden: bool) -> None:
    total, micro = model.global_batch_size, model.micro_batch_size
    if total % (micro * replicas) == 0:
        return
    fix = f"model.global_batch_size={_round_up(total, micro * replicas)}"
    if total % replicas == 0:
        smaller = max(size for size in _divisors(total // replicas) if size < micro)
        if not micro_overridden:
            model.micro_batch_size = smaller
            warn(
                f"using model.micro_batch_size={smaller} instead of {micro}, so that {replicas} "
                f"data-parallel ranks can share model.global_batch_size={total}."
            )
            return
        fix += f" or model.micro_batch_size={smaller}"
    raise ConfigError(
        f"model.global_batch_size={total} is not a multiple of model.micro_batch_size={micro} x {replicas} "
        f"data-parallel ranks. Use {fix}."
    )


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
