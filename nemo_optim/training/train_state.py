"""The state of a run on one rank: what the trainer updates, checkpoints save, and reports read."""

from dataclasses import dataclass, field

import torch
from torch.optim.lr_scheduler import LRScheduler

from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.scaling.grad_scaler import GradScaler
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.loading import Corpus
from nemo_optim.training.models.gpt import LanguageModel
from nemo_optim.training.optim import SteppingOptimizer

# A run stops after this many consecutive skipped steps that did not lower the loss scale.
MAX_CONSECUTIVE_SKIPS = 20


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    """Samples consumed, which is the position in the data."""
    optimizer_steps: int = 0
    """Steps that were not skipped, which is the position in the learning rate schedule."""
    consecutive_skips: int = 0
    """How many of the latest steps were skipped without lowering the loss scale."""


@dataclass
class TrainState:
    config: Config
    corpus: Corpus
    model: LanguageModel
    optimizer: SteppingOptimizer
    scheduler: LRScheduler | None
    scaler: GradScaler | None
    device: torch.device
    progress: Progress = field(default_factory=Progress)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    @property
    def diverged(self) -> bool:
        """Whether too many steps in a row were skipped, or the run has ended with every step skipped."""
        progress, config = self.progress, self.config
        limit = MAX_CONSECUTIVE_SKIPS + (0 if self.scaler is None else config.scaler.hysteresis - 1)
        all_skipped = 0 < progress.step == config.trainer.max_steps and not progress.optimizer_steps
        return all_skipped or progress.consecutive_skips >= limit

    def wait_for_params(self) -> None:
        """Wait for the all-gathers of weights that the last step has left running."""
        if isinstance(self.optimizer, DistributedFusedAdam):
            self.optimizer.param_sync()
