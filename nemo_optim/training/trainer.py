"""The trainer on one rank: build, step, validate, train. Importing this loads NeMo and megatron-core."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func

from nemo_optim.parallel.agreement import all_reduce_max, broadcast
from nemo_optim.training.checkpoints.compatibility import saved_precision
from nemo_optim.training.checkpoints.resume import find_checkpoint
from nemo_optim.training.checkpoints.run_folder import RunFolder
from nemo_optim.training.checkpoints.saver import AsyncSaver
from nemo_optim.training.checkpoints.state import restore
from nemo_optim.training.checkpoints.store import CheckpointStore
from nemo_optim.training.config.pretrained import resolve_architecture
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import Corpus
from nemo_optim.training.data.batches import Batches
from nemo_optim.training.errors import DivergenceError
from nemo_optim.training.gradients import GradientSync
from nemo_optim.training.launch.console import table, tolerating_closed_output
from nemo_optim.training.launch.process_groups import barrier
from nemo_optim.training.launch.signals import StopRequest, handling_stop_signals
from nemo_optim.training.launch.stall import note_progress
from nemo_optim.training.models.forward import Reduction, forward_step, sum_and_count, training_loss
from nemo_optim.training.models.gpt import build_model, resolve_dtype
from nemo_optim.training.models.initialization import initialize
from nemo_optim.training.models.memory import require_memory
from nemo_optim.training.models.model_parallel import model_parallel
from nemo_optim.training.models.pretrained import load_pretrained
from nemo_optim.training.optim import build_optimizer, build_scaler, build_scheduler, check_optim
from nemo_optim.training.reporting import banner
from nemo_optim.training.reporting.metrics import StepMetrics
from nemo_optim.training.reporting.overflow import OverflowDiagnosis, explain_divergence
from nemo_optim.training.reporting.reporter import Reporter
from nemo_optim.training.reporting.utilization import flops_per_token, peak_memory, peak_tflops
from nemo_optim.training.train_state import TrainState


def run(config: Config, corpus: Corpus, device: torch.device, folder: RunFolder, stop: StopRequest) -> int:
    """Start or resume a run, and train it. Returns the signal that stopped it early, or 0.

    Nothing in the run folder changes until every part has accepted its settings and its saved state.
    """
    is_rank_0, shared_path = dist.get_rank() == 0, broadcast(folder.path.absolute())
    path = folder.path if is_rank_0 else shared_path
    resume = find_checkpoint(CheckpointStore(path), config, corpus)
    if resume and resume.step >= config.trainer.max_steps:
        if is_rank_0:
            banner.print_already_finished(resume, path)
        return 0
    precision = saved_precision(resume.manifest) if resume else None
    with Trainer.build(config, resume.corpus if resume else corpus, device, precision) as trainer:
        if resume:
            restore(trainer.state, resume.folder, resume.manifest)
        elif config.model.init_from is not None:
            load_pretrained(config.model.init_from, trainer.model, trainer.optimizer)
            trainer.validates_first = corpus.validates
        rows = banner.describe_run(trainer.state, trainer.gradients.per_step)
        if is_rank_0:
            moved = folder.prepare(config, bool(resume and resume.own), resume.damaged if resume else [])
            print(
                table([*rows, ("run folder", str(path)), *banner.describe_resume(resume), *moved]), flush=True
            )
        barrier(device)
        return trainer.train(path, stop)


class Trainer:
    """Trains this rank's part of a model. All ranks must call its methods together."""

    def __init__(self, state: TrainState) -> None:
        self.state, self.progress = state, state.progress
        self.config, self.model, self.optimizer = state.config, state.model, state.optimizer
        self.batches = Batches(self.config, state.corpus, state.device)
        self.gradients = GradientSync(self.config, self.model, self.optimizer, self.batches.per_step)
        self.validates_first = False
        """Whether to validate before step 1, as a run from pretrained weights does."""
        self.model.config.grad_scale_func = None if state.scaler is None else state.scaler.scale
        flops = flops_per_token(self.model.architecture, self.config.model.seq_length)
        self._flops_per_token = flops / dist.get_world_size()
        self._peak_tflops = peak_tflops(state.device, self.model.config.params_dtype)

    @classmethod
    @contextmanager
    def build(
        cls, config: Config, corpus: Corpus, device: torch.device, precision: str | None = None
    ) -> Iterator["Trainer"]:
        """Build the model, optimizer, scheduler and scaler. The default process group must exist."""
        check_optim(config.optim, config.trainer.max_steps)
        dtype = resolve_dtype(precision or config.trainer.precision, device)
        architecture = resolve_architecture(config.model, corpus.vocab_size)
        require_memory(config, architecture, dtype, device)
        scaler = build_scaler(config.scaler, dtype, device)
        if device.type == "cuda":  # A sweep's jobs may share this process.
            torch.cuda.reset_peak_memory_stats(device)
        with model_parallel(config, device):
            model = build_model(config.model, architecture, dtype, device)
            if config.model.init_from is None:
                initialize(model, config.model)
            model.register_forward_pre_hook(note_progress)
            optimizer = build_optimizer(config.optim, model)
            scheduler = build_scheduler(config.optim.get("sched"), optimizer, config.trainer.max_steps)
            state = TrainState(config, corpus, model, optimizer, scheduler, scaler, device)
            trainer = cls(state)
            with closing(trainer.batches):
                yield trainer
            state.wait_for_params()

    def step(self) -> StepMetrics:
        """Take one optimizer step on the next global batch. Steps count from 1."""
        start, state, progress, shape = time.perf_counter(), self.state, self.progress, self.config.model
        lr, loss_scale = float(self.optimizer.param_groups[0]["lr"]), state.loss_scale
        if not self.model.training:  # It visits every module.
            self.model.train()
        self.optimizer.zero_grad()
        own_loss = self._forward_backward(progress.samples)
        if state.scaler is None:
            self.optimizer.step()
        else:
            state.scaler.step(self.optimizer)
            state.scaler.update()
        loss, memory = self._over_ranks(own_loss)
        outcome = self.optimizer.last_step
        skipped = bool(outcome.skipped)
        if state.scheduler is not None and not skipped:
            state.scheduler.step()
        progress.step, progress.samples = progress.step + 1, progress.samples + shape.global_batch_size
        progress.optimizer_steps += not skipped
        counts = skipped and state.loss_scale >= loss_scale
        progress.consecutive_skips = progress.consecutive_skips + 1 if counts else 0
        speed = shape.global_batch_size * shape.seq_length / (time.perf_counter() - start)
        metrics = StepMetrics(progress.step, loss, float(outcome.grad_norm), lr, loss_scale, skipped, speed)
        metrics.tflops, metrics.peak_memory_gib = speed * self._flops_per_token / 1e12, memory / 2**30
        metrics.mfu = self._peak_tflops and metrics.tflops / self._peak_tflops
        return metrics

    @torch.no_grad()
    def validate(self) -> float:
        """Compute the mean loss per token over the samples that `trainer.limit_val_batches` selects."""
        self.model.eval()
        totals = torch.zeros(2, dtype=torch.float64, device=self.state.device)
        for batches, count in self.batches.validation():
            totals += sum(self._run_batch(batches, count, sum_and_count, forward_only=True))
        dist.all_reduce(totals)  # Tensor-parallel ranks repeat both the sum and the count.
        return float(totals[0] / totals[1])

    def steps(self) -> Iterator[StepMetrics]:
        """Step to `trainer.max_steps`, validating when due. Step 0 only validates."""
        settings, nan = self.config.trainer, math.nan
        overflow = OverflowDiagnosis(self.state, self.repeat_backward)
        first = 0 if self.validates_first or not settings.max_steps else self.progress.step + 1
        for step in range(first, settings.max_steps + 1):
            metrics = (
                self.step() if step else StepMetrics(0, nan, nan, nan, self.state.loss_scale, False, nan)
            )
            due = step % settings.val_check_interval == 0 or step == settings.max_steps
            if due and self.state.corpus.validates:
                metrics.val_loss = self.validate()
            yield metrics
            if metrics.skipped:
                overflow.after_skip(metrics)
            if self.state.diverged:
                raise DivergenceError(explain_divergence(self.state))

    def train(self, folder: Path, stop: StopRequest) -> int:
        """Run `steps` with logging and checkpoints. Returns the signal that stopped it early, or 0."""
        saver, start, diverged = AsyncSaver(CheckpointStore(folder), self.state), time.perf_counter(), None
        with handling_stop_signals(stop.on_signal):
            with ExitStack() as stack:
                reporter = Reporter(folder, self.state) if dist.get_rank() == 0 else None
                if reporter:
                    stack.push(lambda error, *_: reporter.close(failed=bool(error or diverged)))
                stack.callback(saver.join)  # Let a save in progress finish, even after an error.
                try:
                    for metrics in self.steps():
                        if self._log_and_save(metrics, reporter, saver, stop):
                            break
                    saver.wait()
                except DivergenceError as error:
                    diverged = error
                seconds = time.perf_counter() - start
            lines = [table(summary)] if reporter and (summary := reporter.summarize()) else []
            (stopped_by,) = all_reduce_max([stop.signal], self.state.device)
            if reporter:
                lines += [] if diverged else [banner.describe_end(self.state, folder, stopped_by, seconds)]
                with tolerating_closed_output():
                    print(*lines, sep="\n", flush=True)
            barrier(self.state.device)  # A launcher may kill the other ranks once one has exited.
        if diverged:
            raise diverged
        return stopped_by

    def repeat_backward(self) -> None:
        """Run the last batch again for hooks to observe. Dropout is off, so no random state advances."""
        self.model.eval()
        self.optimizer.zero_grad()
        self._forward_backward(self.progress.samples - self.config.model.global_batch_size)
        self.optimizer.zero_grad()

    def _log_and_save(
        self, metrics: StepMetrics, reporter: Reporter | None, saver: AsyncSaver, stop: StopRequest
    ) -> bool:
        """Log a step, and start a save if one is due. Returns whether all ranks should now stop."""
        if reporter:
            reporter.add(metrics)
            if reporter.output_closed and not stop.signal:
                stop.signal = signal.SIGPIPE
        flags: list[int] = [bool(stop.signal) or stop.out_of_time, saver.failed]
        stopping, failed = all_reduce_max(flags, self.state.device)
        if failed:
            saver.wait()  # raises the failure
        every, last = self.config.checkpoint.every_n_steps, metrics.step == self.config.trainer.max_steps
        # Saving while steps are being skipped would prune the checkpoints from before the trouble began.
        periodic = (
            every and metrics.step and metrics.step % every == 0 and not self.progress.consecutive_skips
        )
        if self.state.diverged or not (periodic or stopping or last):
            return False
        if reporter:
            reporter.sync()  # No checkpoint may be ahead of the metrics on disk.
        saver.start()
        return bool(stopping)

    def _forward_backward(self, position: int) -> torch.Tensor:
        """Run this rank's part of a step. Returns the mean loss, or 0 before the last pipeline stage."""
        batches, weight = self.batches.train(position)
        reduce = partial(training_loss, weight, self.batches.per_step)
        losses = self._run_batch(batches, self.batches.per_step, reduce, forward_only=False)
        self.gradients.finish()
        return torch.stack(losses).mean() if losses else torch.zeros((), device=self.state.device)

    def _run_batch(
        self, batches: Iterator[torch.Tensor], count: int, reduce: Reduction, *, forward_only: bool
    ) -> list[torch.Tensor]:
        """Run `count` micro-batches. Returns what `reduce` reports for each, on the last pipeline stage."""
        data, end = self.config.data, self.state.corpus.end
        return get_forward_backward_func()(
            forward_step_func=partial(forward_step, data=data, end=end, reduce=reduce),
            data_iterator=batches,
            model=self.model,
            num_microbatches=count,
            seq_length=self.config.model.seq_length,
            micro_batch_size=self.config.model.micro_batch_size,
            forward_only=forward_only,
        )

    def _over_ranks(self, loss: torch.Tensor) -> tuple[float, float]:
        """Return the mean loss of the last pipeline stage's ranks, and the highest peak memory of any rank.

        It waits for the device, so a time taken after it covers the whole step.
        """
        ranks, totals = dist.get_world_size(), loss.new_zeros(1 + dist.get_world_size())
        totals[0] = loss
        totals[1 + dist.get_rank()].fill_(peak_memory(self.state.device))
        if ranks > 1:
            dist.all_reduce(totals)
        total, *peaks = totals.tolist()
        return total / (ranks // self.config.model.pipeline_model_parallel_size), max(peaks)
