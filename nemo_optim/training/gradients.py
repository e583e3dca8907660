"""Accumulates a step's gradients over its micro-batches, and reduces them across ranks."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.optim import Optimizer

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from nemo_optim.parallel.gradients import attach_main_grad, gradients_of, is_sequence_parallel
from nemo_optim.parallel.overlap import OverlappedAverage
from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.models.memory import unsharded_gradients_fit


class GradientSync:
    """Sets up gradient accumulation, and hooks the reductions into megatron-core's schedule.

    megatron-core's schedule runs all but the last backward pass inside `no_sync_func`. On pipeline stages
    after the first it runs the last one there too, sends its result back, and then calls `grad_sync_func`.
    That way those stages reduce while the earlier ones are still computing.
    """

    def __init__(
        self, config: Config, model: LanguageModel, optimizer: Optimizer, micro_batches: int
    ) -> None:
        params = list(model.parameters())
        self._tied = [param for param in params if getattr(param, "shared_embedding", False)]
        self._sequence_parallel = list(filter(is_sequence_parallel, params))
        self._sharded = isinstance(optimizer, DistributedFusedAdam)
        self._average: OverlappedAverage | None = None
        self.per_step = True
        """Whether gradients are reduced once per step, and not in every micro-batch."""
        # A 16-bit sum of many micro-batches drops the later ones. DistributedFusedAdam sums most by itself.
        for param in [*self._tied, *self._sequence_parallel] if self._sharded else params:
            if micro_batches > 1 and param.dtype != torch.float32:
                attach_main_grad(param, torch.float32)
        if isinstance(optimizer, DistributedFusedAdam):
            optimizer.init_params()
            self.per_step = _reduces_per_step(config, model, optimizer)
            if self.per_step:
                model.config.no_sync_func = partial(optimizer.no_sync, greedy_grad_copy=True)
                model.config.grad_sync_func = optimizer.try_grad_sync
            return
        if config.trainer.reduce_grads == "per_micro_batch":
            warn(
                f"trainer.reduce_grads=per_micro_batch has no effect: optim={config.optim['name']} needs "
                "unsharded gradients, so they are reduced once per step."
            )
        if parallel_state.get_data_parallel_world_size() > 1:
            self._average = OverlappedAverage([param for param in params if not is_sequence_parallel(param)])
            model.config.no_sync_func = self._average.no_sync
            model.config.grad_sync_func = lambda _: None  # `finish` follows at once

    def finish(self) -> None:
        """Finish the reductions. Call it once per step, after the last backward pass."""
        if self._average is not None:
            self._average.finish()
        sum_sequence_parallel_grads(self._sequence_parallel)
        if not self._sharded:
            reduce_data_parallel_grads(self._sequence_parallel)
        # Last, because the two stages' averages round differently, and the copies must get equal gradients.
        for grad in gradients_of(self._tied):
            dist.all_reduce(grad, group=parallel_state.get_embedding_group())


def _reduces_per_step(config: Config, model: LanguageModel, optimizer: DistributedFusedAdam) -> bool:
    choice, overlaps = config.trainer.reduce_grads, config.optim.get("overlap_grad_sync", True)
    if choice == "per_micro_batch" and not overlaps:
        raise ConfigError(
            "trainer.reduce_grads=per_micro_batch reduces during every backward pass, which "
            "optim.overlap_grad_sync=false forbids. Change one of them."
        )
    if choice == "auto" and overlaps:
        return unsharded_gradients_fit(config, model, optimizer)
    return choice != "per_micro_batch"
