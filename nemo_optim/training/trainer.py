"""The training loop: megatron-core's forward-backward schedule, the optimizer's step, and validation."""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.pipeline_parallel import get_forward_backward_func

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import Corpus, Samples
from nemo_optim.training.errors import TrainingError
from nemo_optim.training.gradients import GradientSync
from nemo_optim.training.optim import build_optimizer, build_schedule
from nemo_optim.training.reporting.metrics import Record
from nemo_optim.training.reporting.overflow import OverflowWatch

# A run stops after this many skipped steps in a row that a lower loss scale cannot cure.
MAX_FUTILE_SKIPS = 20


class StuckError(TrainingError):
    """The gradients do not become finite. Every rank raises this at the same step."""


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    """Drawn so far, which is the position in the data."""
    taken: int = 0
    """Steps that were not skipped, which is the position in the schedule."""
    futile: int = 0
    """The latest skips in a row that did not lower the loss scale."""


class Trainer:
    """Trains this rank's part of a model. `steps()` yields a record after each step, on every rank."""

    def __init__(self, config: Config, corpus: Corpus, model: GPTModel, scaler: GradScaler | None) -> None:
        self.config, self.corpus, self.model, self.scaler = config, corpus, model, scaler
        self.optimizer = build_optimizer(config.optim, model)
        self.schedule = build_schedule(config.optim.get("sched"), self.optimizer, config.trainer.max_steps)
        self.device: torch.device = next(model.parameters()).device
        self.progress = Progress()
        self._share = config.model.global_batch_size // parallel_state.get_data_parallel_world_size()
        self._micro_batches = self._share // config.model.micro_batch_size
        self.gradients = GradientSync(config, model, self.optimizer, self._micro_batches)
        model.config.grad_scale_func = None if scaler is None else scaler.scale

    def continue_from(self, progress: Progress) -> None:
        """Wind this run's own schedule forward, so that settings changed since the checkpoint hold."""
        self.progress = progress
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # the optimizer has not stepped yet
            for _ in range(progress.taken if self.schedule else 0):
                self.schedule.step()  # type: ignore[union-attr]

    def steps(self) -> Iterator[Record]:
        """Run to `trainer.max_steps`. If that is 0, the one record is of the model as it stands."""
        trainer, progress, watch = self.config.trainer, self.progress, OverflowWatch(self)
        for step in range(progress.step + 1, trainer.max_steps + 1) if trainer.max_steps else [0]:
            record = self.step() if step else self._untrained()
            if self.corpus.validates and (
                step % trainer.val_check_interval == 0 or step == trainer.max_steps
            ):
                record.val_loss = self.validate()
            yield record
            if record.skipped:
                watch.after_skip(record)
            if self.is_stuck():
                raise StuckError(self._why_stuck(record, progress.futile if progress.taken else step))

    def is_stuck(self) -> bool:
        patience = MAX_FUTILE_SKIPS + (0 if self.scaler is None else self.config.scaler.hysteresis - 1)
        fruitless = 0 < self.progress.step == self.config.trainer.max_steps and not self.progress.taken
        return fruitless or self.progress.futile >= patience

    def step(self) -> Record:
        """One optimizer step on the next global batch. Steps count from 1."""
        start, shape = time.perf_counter(), self.config.model
        lr, loss_scale = float(self.optimizer.param_groups[0]["lr"]), self._loss_scale()
        self.model.train()
        self.optimizer.zero_grad()
        progress = self.progress
        loss = self._backward(progress.samples)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        loss = self._global_mean(loss)
        outcome = self.optimizer.last_step
        skipped = bool(outcome.skipped)  # Waits for the device, so the time below covers the whole step.
        if self.schedule is not None and not skipped:
            self.schedule.step()
        progress.step, progress.samples = progress.step + 1, progress.samples + shape.global_batch_size
        progress.taken += not skipped
        progress.futile = progress.futile + 1 if skipped and self._loss_scale() >= loss_scale else 0
        speed = shape.global_batch_size * shape.seq_length / (time.perf_counter() - start)
        return Record(progress.step, float(loss), float(outcome.grad_norm), lr, loss_scale, skipped, speed)

    def repeat_backward(self) -> None:
        """The last batch again, for hooks to see. It leaves no trace: with no dropout, it draws nothing."""
        self.model.eval()
        self.optimizer.zero_grad()
        self._backward(self.progress.samples - self.config.model.global_batch_size)
        self.optimizer.zero_grad()

    @torch.no_grad()
    def validate(self) -> float:
        """The mean loss over `trainer.limit_val_batches` global batches."""
        batches, size = self.config.trainer.limit_val_batches, self.config.model.global_batch_size
        source = partial(self.corpus.val_samples, batches * size)
        self.model.eval()
        losses = [self._pass(source, batch * size, forward_only=True) for batch in range(batches)]
        return float(self._global_mean(torch.stack(losses).mean()))

    def finish(self) -> None:
        """Wait for the collectives that the last step has left running."""
        if isinstance(self.optimizer, DistributedFusedAdam):
            self.optimizer.param_sync()

    def _untrained(self) -> Record:
        return Record(0, math.nan, math.nan, math.nan, self._loss_scale(), False, math.nan)

    def _backward(self, position: int) -> torch.Tensor:
        source = partial(self.corpus.train_samples, self.config.model.seed)
        loss = self._pass(source, position, forward_only=False)
        self.gradients.finish()
        return loss

    def _pass(
        self, source: Callable[[Sequence[int]], Samples], position: int, *, forward_only: bool
    ) -> torch.Tensor:
        """Run this rank's share of the global batch at a position through the model.

        Returns its mean loss on the last pipeline stage, and 0 on the others.
        """
        shape = self.config.model
        first = position + parallel_state.get_data_parallel_rank() * self._share
        samples = torch.from_numpy(source(range(first, first + self._share))).to(self.device)
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=iter(samples.split(shape.micro_batch_size)),
            model=self.model,
            num_microbatches=self._micro_batches,
            seq_length=shape.seq_length,
            micro_batch_size=shape.micro_batch_size,
            forward_only=forward_only,
        )
        return torch.stack(losses).mean() if losses else torch.zeros((), device=self.device)

    def _global_mean(self, loss: torch.Tensor) -> torch.Tensor:
        """Average over the last stage's ranks, and give the result to all."""
        dist.all_reduce(loss)
        return loss / (dist.get_world_size() // self.config.model.pipeline_model_parallel_size)

    def _loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    def _why_stuck(self, record: Record, skips: int) -> str:
        head = f"stopped at step {record.step}: the last {skips} steps all had gradients that are not finite"
        back = "If a resumed run fails the same way, delete its newest checkpoint to go further back."
        if self.scaler is None:
            fix = "lower optim.lr, or lengthen optim.sched.warmup_steps"
            return f"{head}. The model has diverged: {fix}. {back}"
        return (
            f"{head}, and the loss scale is {self._loss_scale():g}. If that is high, lower scaler.init_scale "
            f"or scaler.min_scale. If not, lower optim.lr or start again in trainer.precision=bf16. {back}"
        )


def _forward(batches: Iterator[torch.Tensor], model: GPTModel) -> tuple[torch.Tensor, Callable[..., Any]]:
    samples = next(batches)
    tokens, labels = samples[:, :-1], samples[:, 1:]
    positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
    return model(tokens, positions, attention_mask=None, labels=labels), _mean_loss


def _mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    loss = token_losses.mean()
    return loss, loss.detach().clone()  # The schedule divides the first of these in place.
