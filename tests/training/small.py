"""A very small model's settings, in a form that other processes can import."""

from contextlib import contextmanager
from dataclasses import dataclass

SMALL = {
    "model.num_layers": 1,
    "model.hidden_size": 32,
    "model.seq_length": 16,
    "model.micro_batch_size": 4,
    "optim.sched.warmup_steps": 2,
    "trainer.precision": 32,
    "trainer.max_steps": 8,
    "trainer.log_every_n_steps": 1,
    "trainer.limit_val_batches": 2,
}


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    sequence: bool = False

    @property
    def size(self):
        return self.tensor * self.pipeline * self.data

    @property
    def overrides(self):
        return [
            f"trainer.devices={self.size}",
            f"model.tensor_model_parallel_size={self.tensor}",
            f"model.pipeline_model_parallel_size={self.pipeline}",
            f"model.sequence_parallel={self.sequence}",
        ]

    def __str__(self):
        sizes = {"tp": self.tensor, "pp": self.pipeline, "dp": self.data}
        names = [f"{name}{size}" for name, size in sizes.items() if size > 1] + ["sp"] * self.sequence
        return "-".join(names) or "alone"


def small_arguments(*arguments):
    """These arguments, after those of the small model that they do not replace."""
    given = {argument.lstrip("+~").partition("=")[0] for argument in arguments}
    rest = [f"{key}={value}" for key, value in SMALL.items() if key not in given]
    return sorted([*rest, *arguments], key=lambda argument: argument != "-m")


def small_config(*overrides):
    from nemo_optim.training.config.hydra_glue import compose_config

    return compose_config(small_arguments(*overrides))


@contextmanager
def opened(config, device="cpu"):
    """Build a trainer inside an existing process group."""
    import torch

    from nemo_optim.training.data import load_corpus
    from nemo_optim.training.launch.log_filters import import_quietly

    import_quietly()
    from nemo_optim.training.trainer import Trainer

    with Trainer.build(config, load_corpus(config), torch.device(device)) as trainer:
        yield trainer
