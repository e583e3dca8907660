"""What a run says of itself as it starts."""

import math
from collections import ChainMap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.resume import Found
from nemo_optim.training.config.layout import describe_split
from nemo_optim.training.config.schema import ModelConfig

if TYPE_CHECKING:
    from nemo_optim.training.trainer import Trainer

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def say_finished(found: Found, folder: Path) -> None:
    print(f"this run has already finished its {found.step} steps: {folder}")
    if found.changes:
        print(f"these changes had no effect: {'; '.join(found.changes)}")
    print(
        "To go on, raise trainer.max_steps and give that folder as exp_manager.explicit_log_dir. For a new "
        "run, give another folder, or none and exp_manager.resume_if_exists=false.",
        flush=True,
    )


def describe_resume(found: Found | None, earlier: Path | None) -> list[tuple[str, str]]:
    if found:
        return [("resumed", f"after step {found.step}"), *(("changed", change) for change in found.changes)]
    return [("restarted", f"there is no checkpoint; the earlier metrics are in {earlier}")] if earlier else []


def describe(trainer: "Trainer") -> dict[str, str]:
    shape, corpus, optimizer = trainer.config.model, trainer.corpus, trainer.optimizer
    params = list(trainer.model.parameters())
    device, dtype = params[0].device, params[0].dtype
    if device.type == "cuda":
        place = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        threads, each = torch.get_num_threads(), " a rank" if dist.get_world_size() > 1 else ""
        place = f"cpu, {threads} thread{'s' if threads > 1 else ''}{each}"
    clip = f"gradients clipped at {optimizer.max_norm:g}" if optimizer.max_norm else "no clipping"
    scale = "" if trainer.scaler is None else f", loss scale from {trainer.scaler.get_scale():g}"
    origin = f"{shape.init_from}, " if shape.init_from else ""
    return {
        "optimizer": f"{trainer.config.optim['name']}, {clip}",
        "back end": f"{optimizer.backend} on {place}",
        "layout": _describe_layout(shape, trainer.gradients.per_step),
        "precision": DTYPE_NAMES[dtype] + scale,
        "model": f"{origin}{_count_parameters(trainer):,} parameters, {shape.num_layers} layers of width "
        f"{shape.hidden_size}, {shape.global_batch_size} x {shape.seq_length} tokens a step",
        "data": corpus.summary,
    }


def _describe_layout(shape: ModelConfig, reduces_per_step: bool) -> str:
    ranks = dist.get_world_size()
    tensor, pipeline = shape.tensor_model_parallel_size, shape.pipeline_model_parallel_size
    data = ranks // (tensor * pipeline)
    passes = shape.global_batch_size // (data * shape.micro_batch_size)
    batches = f"{passes} micro-batch{'es' if passes > 1 else ''} of {shape.micro_batch_size} a step"
    if ranks == 1:
        return f"1 rank, {batches}"
    if data > 1 and passes > 1:
        batches += ", reduced once" if reduces_per_step else ", each reduced"
    return f"{ranks} ranks over {dist.get_backend()}: {describe_split(asdict(shape), ranks)}, {batches}"


def _count_parameters(trainer: "Trainer") -> int:
    """Collective. Of the whole model, each counted once."""
    from nemo_optim.training.models.sharding import find_places

    own = {place.name: math.prod(place.whole) for place in find_places(trainer.model).values()}
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return sum(ChainMap(*parts).values())
