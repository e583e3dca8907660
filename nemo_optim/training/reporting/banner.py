"""Writes the lines that a run prints as it starts and as it ends."""

import math
import signal
from collections import ChainMap
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_optim.optimizers.adam_base import AdamBase
from nemo_optim.optimizers.distributed_muon import DistributedMuon
from nemo_optim.parallel.agreement import all_gather
from nemo_optim.training.checkpoints.resume import ResumePoint
from nemo_optim.training.config.layout import describe_split
from nemo_optim.training.config.schema import ModelConfig
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.sharding import shard_specs
from nemo_optim.training.optim import DTYPE_NAMES
from nemo_optim.training.train_state import TrainState


def print_already_finished(resume: ResumePoint, folder: Path) -> None:
    print(f"this run has already finished its {resume.step} steps: {folder}")
    if resume.changes:
        print(f"these changes had no effect: {'; '.join(resume.changes)}")
    print(
        "To continue, raise trainer.max_steps and give that folder as exp_manager.explicit_log_dir. For a "
        "new run, give another folder, or none and exp_manager.resume_if_exists=false.",
        flush=True,
    )


def describe_resume(resume: ResumePoint | None) -> list[tuple[str, str]]:
    if resume is None:
        return []
    origin = "" if resume.own else f" of {resume.folder}"
    return [("resumed", f"after step {resume.step}{origin}"), *(("changed", text) for text in resume.changes)]


def describe_run(state: TrainState, reduces_per_step: bool) -> list[tuple[str, str]]:
    """Describe the run as rows of a table. Collective."""
    shape, corpus, optimizer = state.config.model, state.corpus, state.optimizer
    device, dtype = state.device, next(state.model.parameters()).dtype
    if device.type == "cuda":
        where = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        threads, each = torch.get_num_threads(), " per rank" if dist.get_world_size() > 1 else ""
        where = f"cpu, {threads} thread{'s' if threads > 1 else ''}{each}"
    clip = f"gradients clipped at {optimizer.max_norm:g}" if optimizer.max_norm else "no clipping"
    scale = "" if state.scaler is None else f", loss scale from {state.scaler.get_scale():g}"
    origin = f"{shape.init_from}, " if shape.init_from else ""
    iteration = ""
    if isinstance(optimizer, DistributedMuon):
        iteration = f", Newton-Schulz in {DTYPE_NAMES[optimizer.ns_dtype]}"
    rows = {
        "optimizer": f"{state.config.optim['name']}{iteration}, {clip}",
        "state": _describe_state(state),
        "backend": f"{optimizer.backend} on {where}",
        "layout": _describe_layout(shape, reduces_per_step),
        "precision": DTYPE_NAMES[dtype] + scale,
        "model": f"{origin}{_count_parameters(state.model):,} parameters, {shape.num_layers} layers of width "
        f"{shape.hidden_size}, {shape.global_batch_size} x {shape.seq_length} tokens per step",
        "data": corpus.summary,
    }
    return list(rows.items())


def _describe_state(state: TrainState) -> str:
    """Say how many bytes the optimizer keeps for each parameter, beside the weights and the gradients."""
    optimizer, dtype = state.optimizer, next(state.model.parameters()).dtype
    if not isinstance(optimizer, AdamBase):
        masters = "" if dtype == torch.float32 else ", and 4 bytes of master per parameter"
        return f"{state.config.optim['name']}'s own{masters}"
    names = dict.fromkeys(DTYPE_NAMES.get(moment, "uint8") for moment in optimizer.state_format)
    size, ranks = optimizer.state_bytes(dtype), getattr(optimizer, "distributed_size", 1)
    if isinstance(optimizer, DistributedMuon):  # Muon keeps one fp32 moment, and Adam two.
        text = f"fp32 moments, {size - 4:g} bytes of state per parameter under Muon and {size:g} under Adam"
        return text + (f", divided among {ranks} ranks" if ranks > 1 else "")
    text = f"{' and '.join(names)} moments, {size:g} bytes of state per parameter"
    return text + (f", {size / ranks:.3g} on each of {ranks} ranks" if ranks > 1 else "")


def _describe_layout(shape: ModelConfig, reduces_per_step: bool) -> str:
    ranks = dist.get_world_size()
    tensor, pipeline = shape.tensor_model_parallel_size, shape.pipeline_model_parallel_size
    data = ranks // (tensor * pipeline)
    passes = shape.global_batch_size // (data * shape.micro_batch_size)
    batches = f"{passes} micro-batch{'es' if passes > 1 else ''} of {shape.micro_batch_size} per step"
    if ranks == 1:
        return f"1 rank, {batches}"
    if data > 1 and passes > 1:
        batches += ", reduced once" if reduces_per_step else ", each reduced"
    return f"{ranks} ranks over {dist.get_backend()}: {describe_split(asdict(shape), ranks)}, {batches}"


def _count_parameters(model: LanguageModel) -> int:
    """Count the whole model's parameters, each once. Collective."""
    local = {spec.name: math.prod(spec.global_shape) for spec in shard_specs(model).values()}
    return sum(ChainMap(*all_gather(local)).values())


def describe_end(state: TrainState, folder: Path, stopped_by: int, seconds: float) -> str:
    step, skipped = state.progress.step, state.progress.step - state.progress.optimizer_steps
    if step == state.config.trainer.max_steps:
        return f"finished {step} steps ({skipped} skipped) in {seconds:.1f} s: {folder}"
    cause = signal.Signals(stopped_by).name if stopped_by else "trainer.max_time"
    how = "The same command resumes"
    if not state.config.exp_manager.resume_if_exists:
        how = "To resume, drop exp_manager.resume_if_exists=false and set exp_manager.explicit_log_dir to"
    return f"stopped at step {step} by {cause}, and saved. {how}: {folder}"
