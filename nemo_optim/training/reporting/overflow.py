"""Says where gradients are not finite, once steps keep being skipped. Nothing here runs on a good step."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.parallel.gradients import gradients_of
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.sharding import find_places
from nemo_optim.training.reporting.metrics import Record

if TYPE_CHECKING:
    from nemo_optim.training.trainer import Trainer

_FIRST_LOOK, _FORGET_AFTER = 3, 100
"""Skips before the first look, after which each takes ten times as many; and steps that end a series."""
_LISTED = 4


class _Seen(NamedTuple):
    """One rank's findings. Each mapping gives a name in the unsplit model its largest magnitude."""

    stage: int
    names: list[str]
    """In the order of the forward pass."""
    combined: dict[str, float]
    """Of the gradients that the optimizer refused."""
    own: dict[str, float]
    """Of this rank's gradients before it had combined them with any other's."""
    weights: dict[str, float]
    module: str | None
    """The first whose output was not finite."""


class OverflowWatch:
    """Every rank has one, and shows it the same skipped steps."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._skips, self._latest, self._due, self._said = 0, 0, _FIRST_LOOK, ""

    def after_skip(self, record: Record) -> None:
        """Collective. Call it before the next step clears the gradients."""
        if self._scale_may_cure(record):
            return
        if record.step - self._latest > _FORGET_AFTER:
            self._skips, self._due = 0, _FIRST_LOOK
        self._skips, self._latest = self._skips + 1, record.step
        if self._skips < self._due and not self._trainer.is_stuck():
            return
        self._due *= 10
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, self._look())
        if dist.get_rank() == 0 and (finding := _explain(ranks, record)) != self._said:
            self._said = finding
            warn(f"steps keep being skipped. In step {record.step}, {finding}")

    def _scale_may_cure(self, record: Record) -> bool:
        """A scale that is finding its level overflows by design, but it never touches the loss."""
        if self._trainer.scaler is None or not math.isfinite(record.loss):
            return False
        floor = float(torch.tensor(self._trainer.config.scaler.min_scale or 1.0))  # as the scaler rounds it
        return record.loss_scale > max(floor, 1.0)

    def _look(self) -> _Seen:
        optimizer = self._trainer.optimizer
        self._trainer.finish()
        names = {param: place.name for param, place in find_places(self._trainer.model).items()}
        owners, grads, _ = optimizer.grads.collect()
        combined = _peaks(zip(map(names.__getitem__, owners), grads, strict=True))
        own, outputs = self._go_again(names)
        order = list(dict.fromkeys([*reversed(own), *names.values()]))
        stage, weights = parallel_state.get_pipeline_model_parallel_rank(), ((n, p) for p, n in names.items())
        module = next((name for name, peak in outputs.items() if peak == math.inf), None)
        return _Seen(stage, order, combined, own, _peaks(weights), module)

    def _go_again(self, names: dict[Tensor, str]) -> tuple[dict[str, float], dict[str, float]]:
        """This rank's own gradients and its modules' outputs, each in the order in which they come.

        A reduction hands an inf to every rank, and watching for it before that would tax each good step.
        """
        grads: list[tuple[str, Tensor]] = []
        outputs: list[tuple[str, Tensor]] = []

        def on_output(name: str, _module: object, _inputs: object, output: Any) -> None:
            parts = output if isinstance(output, tuple) else [output]
            outputs.extend((name, _peak(part)) for part in parts if isinstance(part, Tensor))

        with ExitStack() as hooks:
            for param, name in ((p, n) for p, n in names.items() if p.requires_grad):
                hooks.enter_context(param.register_hook(lambda g, name=name: grads.append((name, _peak(g)))))
            for module in self._trainer.model.modules():
                weight = next(module.parameters(recurse=False), None)
                if weight is not None and not getattr(weight, "shared", False):
                    name = names[weight].rpartition(".")[0]
                    hooks.enter_context(module.register_forward_hook(partial(on_output, name)))
            self._trainer.repeat_backward()
        return _peaks(grads), _peaks(outputs)


def _peak(tensor: Tensor) -> Tensor:
    """The largest magnitude, with no copy of the tensor. NaN counts as infinite."""
    ends = torch.stack(tuple(tensor.detach().aminmax())).float().abs()
    return ends.nan_to_num(nan=math.inf, posinf=math.inf).max()


def _peaks(tensors: Iterable[tuple[str, Tensor | None]]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name, tensor in tensors:
        if tensor is not None and tensor.numel():
            peaks[name] = max(peaks.get(name, 0.0), float(_peak(tensor)))
    return peaks


def _explain(ranks: list[_Seen], record: Record) -> str:
    # An inf travels from the output to the input, so the first name is the closest to its cause.
    forward = dict.fromkeys(
        name for seen in sorted(ranks, key=lambda seen: seen.stage) for name in seen.names
    )

    def infinite(field: str) -> dict[str, list[int]]:
        holders = {
            name: [rank for rank, seen in enumerate(ranks) if getattr(seen, field).get(name) == math.inf]
            for name in reversed(forward)
        }
        return {name: found for name, found in holders.items() if found}

    combined, own, weights = infinite("combined"), infinite("own"), infinite("weights")
    if combined:
        lines = [
            f"the gradients of {len(combined)} of {len(forward)} parameters were not finite.",
            f"From the output back: {_some(list(combined))}.",
            _origin(combined, own, len(ranks)) if math.isfinite(record.loss) else _forward_origin(ranks),
        ]
    else:
        peaks = (
            (peak, name, rank) for rank, seen in enumerate(ranks) for name, peak in seen.combined.items()
        )
        _, name, rank = max(peaks, key=lambda entry: entry[0])
        lines = [
            "every gradient was finite, but their norm overflowed.",
            f"The largest is that of {name}, which rank {rank} holds.",
        ]
    if weights:
        lines.append(
            f"Weights that are not finite themselves, from the input on: {_some([*weights][::-1], 2)}."
        )
    return "\n  ".join(lines)


def _origin(combined: dict[str, list[int]], own: dict[str, list[int]], size: int) -> str:
    if size == 1:
        return "They arose on rank 0, the only one."
    if not own:
        holders = sorted({rank for ranks in combined.values() for rank in ranks})
        return (
            f"They were on {_ranks(holders)} once the ranks had combined their gradients. Where they arose "
            "is not known, as a second pass over the batch gave only finite ones."
        )
    name, ranks = next(iter(own.items()))
    return f"They arose on {_ranks(ranks)}, first in {name}, when the batch was run again."


def _forward_origin(ranks: list[_Seen]) -> str:
    head = "The loss was not finite either, so the cause lies in the forward pass"
    first = min((seen for seen in ranks if seen.module), key=lambda seen: seen.stage, default=None)
    if first is None:
        return f"{head}. When the batch was run again, every layer's output was finite."
    found = [rank for rank, seen in enumerate(ranks) if seen.module == first.module]
    return f"{head}: on {_ranks(found)}, first in the output of {first.module}."


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_some(ranks, 8)}"


def _some(items: Sequence[object], most: int = _LISTED) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
