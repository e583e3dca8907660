"""Finds where non-finite gradients arise, once steps keep being skipped. A good step runs none of this."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_optim.parallel.agreement import all_gather
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.sharding import shard_specs
from nemo_optim.training.reporting.metrics import StepMetrics
from nemo_optim.training.train_state import TrainState

_FIRST_DIAGNOSIS = 3  # skipped steps before the first diagnosis; each later one waits ten times as many
_RESET_AFTER = 100  # steps without a skip, after which the count starts again
_LISTED = 4


class _RankReport(NamedTuple):
    """One rank's findings. Each dict maps a parameter's name in the full model to a largest magnitude."""

    stage: int
    names: list[str]
    """In the order of the forward pass."""
    reduced: dict[str, float]
    """Of the reduced gradients, which made the optimizer skip."""
    local: dict[str, float]
    """Of this rank's gradients before any reduction."""
    weights: dict[str, float]
    module: str | None
    """The first module whose output was not finite."""


class OverflowDiagnosis:
    """Counts skipped steps, and warns with a diagnosis. Every rank must pass it the same steps."""

    def __init__(self, state: TrainState, repeat_backward: Callable[[], None]) -> None:
        self._state, self._repeat_backward = state, repeat_backward
        self._skips, self._latest, self._due, self._reported = 0, 0, _FIRST_DIAGNOSIS, ""

    def after_skip(self, record: StepMetrics) -> None:
        """Count a skipped step, and diagnose it if due. Collective. The gradients must still be there."""
        if self._lower_scale_may_help(record):
            return
        if record.step - self._latest > _RESET_AFTER:
            self._skips, self._due = 0, _FIRST_DIAGNOSIS
        self._skips, self._latest = self._skips + 1, record.step
        if self._skips < self._due and not self._state.diverged:
            return
        self._due *= 10
        ranks = all_gather(self._inspect())
        if dist.get_rank() == 0 and (finding := _explain(ranks, record)) != self._reported:
            self._reported = finding
            warn(f"steps keep being skipped. In step {record.step}, {finding}")

    def _lower_scale_may_help(self, record: StepMetrics) -> bool:
        """Tell a normal backoff from a fault. The scale affects only the gradients, so never a bad loss."""
        if self._state.scaler is None or not math.isfinite(record.loss):
            return False
        floor = float(torch.tensor(self._state.config.scaler.min_scale or 1.0))  # as the scaler rounds it
        return record.loss_scale > max(floor, 1.0)

    def _inspect(self) -> _RankReport:
        self._state.wait_for_params()
        names = {param: spec.name for param, spec in shard_specs(self._state.model).items()}
        owners, grads, _ = self._state.optimizer.grads.collect()
        reduced = _absmax_by_name(zip(map(names.__getitem__, owners), grads, strict=True))
        local, outputs = self._rerun_batch(names)
        order = list(dict.fromkeys([*reversed(local), *names.values()]))
        stage, weights = parallel_state.get_pipeline_model_parallel_rank(), ((n, p) for p, n in names.items())
        module = next((name for name, peak in outputs.items() if peak == math.inf), None)
        return _RankReport(stage, order, reduced, local, _absmax_by_name(weights), module)

    def _rerun_batch(self, names: dict[Tensor, str]) -> tuple[dict[str, float], dict[str, float]]:
        """Rerun the batch, and record the local gradients and the modules' outputs in order of computation.

        A reduction spreads an inf to every rank, and checking before it would slow down every good step.
        """
        grads: list[tuple[str, Tensor]] = []
        outputs: list[tuple[str, Tensor]] = []

        def on_output(name: str, _module: object, _inputs: object, output: Any) -> None:
            parts = output if isinstance(output, tuple) else [output]
            outputs.extend((name, _absmax(part)) for part in parts if isinstance(part, Tensor))

        with ExitStack() as hooks:
            for param, name in ((p, n) for p, n in names.items() if p.requires_grad):
                hooks.enter_context(
                    param.register_hook(lambda g, name=name: grads.append((name, _absmax(g))))
                )
            for module in self._state.model.modules():
                weight = next(module.parameters(recurse=False), None)
                if weight is not None and not getattr(weight, "shared", False):
                    name = names[weight].rpartition(".")[0]
                    hooks.enter_context(module.register_forward_hook(partial(on_output, name)))
            self._repeat_backward()
        return _absmax_by_name(grads), _absmax_by_name(outputs)


def explain_divergence(state: TrainState) -> str:
    step = state.progress.step
    skips = state.progress.consecutive_skips if state.progress.optimizer_steps else step
    head = f"stopped at step {step}: the last {skips} steps all had gradients that are not finite"
    back = "If a resumed run fails the same way, delete its newest checkpoint to go further back."
    if state.scaler is None:
        return f"{head}. The model has diverged: lower optim.lr, or lengthen optim.sched.warmup_steps. {back}"
    return (
        f"{head}, and the loss scale is {state.loss_scale:g}. If that is high, lower scaler.init_scale "
        f"or scaler.min_scale. If not, lower optim.lr or start again in trainer.precision=bf16. {back}"
    )


def _absmax(tensor: Tensor) -> Tensor:
    """Find the largest magnitude without copying the tensor. NaN counts as infinite."""
    ends = torch.stack(tuple(tensor.detach().aminmax())).float().abs()
    return ends.nan_to_num(nan=math.inf, posinf=math.inf).max()


def _absmax_by_name(tensors: Iterable[tuple[str, Tensor | None]]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name, tensor in tensors:
        if tensor is not None and tensor.numel():
            peaks[name] = max(peaks.get(name, 0.0), float(_absmax(tensor)))
    return peaks


def _explain(ranks: list[_RankReport], record: StepMetrics) -> str:
    # An inf travels from the output to the input, so the first name is the closest to its cause.
    forward = dict.fromkeys(
        name for report in sorted(ranks, key=lambda report: report.stage) for name in report.names
    )

    def infinite(field: str) -> dict[str, list[int]]:
        holders = {
            name: [rank for rank, report in enumerate(ranks) if getattr(report, field).get(name) == math.inf]
            for name in reversed(forward)
        }
        return {name: found for name, found in holders.items() if found}

    reduced, local, weights = infinite("reduced"), infinite("local"), infinite("weights")
    if reduced:
        lines = [
            f"the gradients of {len(reduced)} of {len(forward)} parameters were not finite.",
            f"From the output back: {_list_first(list(reduced))}.",
            _origin(reduced, local, len(ranks)) if math.isfinite(record.loss) else _forward_origin(ranks),
        ]
    else:
        peaks = (
            (peak, name, rank) for rank, report in enumerate(ranks) for name, peak in report.reduced.items()
        )
        _, name, rank = max(peaks, key=lambda entry: entry[0])
        lines = [
            "every gradient was finite, but their norm overflowed.",
            f"The largest is that of {name}, which rank {rank} holds.",
        ]
    if weights:
        lines.append(
            f"Weights that are not finite themselves, from the input on: {_list_first([*weights][::-1], 2)}."
        )
    return "\n  ".join(lines)


def _origin(reduced: dict[str, list[int]], local: dict[str, list[int]], size: int) -> str:
    if size == 1:
        return "They arose on rank 0, the only one."
    if not local:
        holders = sorted({rank for ranks in reduced.values() for rank in ranks})
        return (
            f"They were on {_ranks(holders)} once the ranks had combined their gradients. Where they arose "
            "is not known, as a second pass over the batch gave only finite ones."
        )
    name, ranks = next(iter(local.items()))
    return f"They arose on {_ranks(ranks)}, first in {name}, when the batch was run again."


def _forward_origin(ranks: list[_RankReport]) -> str:
    head = "The loss was not finite either, so the cause lies in the forward pass"
    first = min((report for report in ranks if report.module), key=lambda report: report.stage, default=None)
    if first is None:
        return f"{head}. When the batch was run again, all outputs before the logits were finite."
    found = [rank for rank, report in enumerate(ranks) if report.module == first.module]
    return f"{head}: on {_ranks(found)}, first in the output of {first.module}."


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_list_first(ranks, 8)}"


def _list_first(items: Sequence[object], most: int = _LISTED) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
