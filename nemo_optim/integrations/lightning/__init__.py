"""The optimizers under Lightning's `Trainer`, and so in a NeMo `ModelPT`. See docs/lightning.md."""

from nemo_optim.integrations.lightning.files import consolidate_checkpoint
from nemo_optim.integrations.lightning.precision import FusedPrecision
from nemo_optim.integrations.lightning.strategy import Zero2Strategy

__all__ = ["FusedPrecision", "Zero2Strategy", "consolidate_checkpoint"]
