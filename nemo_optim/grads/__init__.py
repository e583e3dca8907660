"""One interface to an optimizer's gradients, for everything between backward and the update."""

from torch.optim import Optimizer

from nemo_optim.grads.base import Grads
from nemo_optim.grads.plain import PlainGrads


def is_ours(optimizer: object) -> bool:
    """Whether an optimizer unscales, clips and skips within its own step."""
    return isinstance(getattr(optimizer, "grads", None), Grads)


def grads_of(optimizer: Optimizer) -> Grads:
    """Return the `grads` of one of our optimizers, or a new `PlainGrads` for any other."""
    return optimizer.grads if is_ours(optimizer) else PlainGrads(optimizer)  # type: ignore[attr-defined]
