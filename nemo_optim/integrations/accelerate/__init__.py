"""Our optimizers and torch's under Hugging Face's Accelerate, with data and model parallelism."""

from importlib.util import find_spec

if find_spec("accelerate") is None:
    raise ModuleNotFoundError(
        "This integration needs Accelerate. Install nemo-optim with its extra `accelerate`", name="accelerate"
    )

from nemo_optim.integrations.accelerate.optimizer import AcceleratedOptimizer

__all__ = ["AcceleratedOptimizer"]
