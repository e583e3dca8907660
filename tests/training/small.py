"""A very small model's settings, in a form that other processes can import."""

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
    from hydra import compose, initialize_config_dir
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    from nemo_optim.training.config.schema import Config
    from nemo_optim.training.main import CONF

    ConfigStore.instance().store(name="schema", node=Config)
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_object(compose("config", small_arguments(*overrides)))
