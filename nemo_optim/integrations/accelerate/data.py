"""Makes data loaders and schedulers count the data-parallel ranks, where Accelerate counts all ranks."""

from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import get_sampler
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import RNGType, synchronize_rng_state
from torch.utils.data import DataLoader

from nemo_optim.integrations.accelerate.ddp import wrappers
from nemo_optim.integrations.accelerate.groups import ProcessGroups
from nemo_optim.parallel.model import group_rank, group_size


class DataParallelBatches(Accelerator):
    _counting: ProcessGroups | None = None
    """Set while a loader is prepared, so that `num_processes` and `process_index` are data-parallel."""

    @property
    def _wrappers(self) -> list[Any]:
        return wrappers(self._optimizers)

    @property
    def num_processes(self) -> int:
        return super().num_processes if self._counting is None else group_size(self._counting.data)

    @property
    def process_index(self) -> int:
        return super().process_index if self._counting is None else group_rank(self._counting.data)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        if (groups := self._split_groups(data_loader)) is None:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        config: Any = self.dataloader_config  # type: ignore[has-type]
        if config.dispatch_batches:
            raise ValueError("dispatch_batches gives ranks that share a model different batches. Turn it off")
        # With one data-parallel rank, Accelerate would let each process shuffle by itself.
        if hasattr(sampler := get_sampler(data_loader), "generator"):
            if sampler.generator is None:
                sampler.generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
            synchronize_rng_state(RNGType.GENERATOR, sampler.generator)
        self._counting, self.dataloader_config = groups, replace(config, dispatch_batches=False)
        try:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        finally:
            self._counting, self.dataloader_config = None, config

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if (
            (groups := self._split_groups(scheduler))
            and prepared.step_with_optimizer
            and not self.split_batches
        ):
            prepared = self._schedulers[-1] = _Scheduler(prepared, group_size(groups.data))
        return prepared

    def _split_groups(self, unprepared: object) -> ProcessGroups | None:
        if getattr(unprepared, "_is_accelerate_prepared", False):
            return None
        return next((wrapper.groups for wrapper in self._wrappers if wrapper.groups.splits_model), None)


class _Scheduler(AcceleratedScheduler):
    """Advances a schedule once for each batch that a step has used, as Accelerate does."""

    def __init__(self, prepared: AcceleratedScheduler, batches: int) -> None:
        super().__init__(prepared.scheduler, prepared.optimizers, split_batches=True)
        self._batches = batches

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._batches if self.gradient_state.sync_gradients else 1):
            # Padding of the last batch can carry a one-cycle schedule past its end.
            if not hasattr(self.scheduler, "total_steps") or (
                self.scheduler.last_epoch < self.scheduler.total_steps
            ):
                super().step(*args, **kwargs)
