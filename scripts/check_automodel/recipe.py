"""Runs AutoModel's own recipe on the CPU, in a process group that exists already."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

CONFIG = Path(__file__).with_name("recipe.yaml")


class Result(NamedTuple):
    optimizer: torch.optim.Optimizer
    metrics: list[dict[str, float]]
    """What the recipe has logged for each step."""

    def column(self, name):
        return [row[name] for row in self.metrics]

    def shards(self, key):
        """Return this rank's part of one kind of state, or of the weights, as one flat tensor."""
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        tensors = params if key == "weight" else [self.optimizer.state[param][key] for param in params]
        return torch.cat([tensor.detach().to_local().flatten() for tensor in tensors])


def redirect_cuda_calls():
    """Point the recipe's few unconditional calls of CUDA at the CPU. None of them touches the optimizer."""
    sys.modules["triton"] = None  # AutoModel's Triton kernels look for a GPU as they are imported.
    from nemo_automodel._transformers import auto_model

    class TorchWithoutCuda:
        def __getattr__(self, name):
            return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)

    auto_model.torch = TorchWithoutCuda()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.reset_peak_memory_stats = lambda: None


def run_recipe(folder, settings):
    """Do what the recipe's `main` does, with `settings` as its command line's overrides."""
    from nemo_automodel.components.config._arg_parser import parse_args_and_load_config
    from nemo_automodel.recipes.llm.train_ft import TrainFinetuneRecipeForNextTokenPrediction

    settings = settings | {"checkpoint.checkpoint_dir": folder}
    sys.argv[1:] = [f"--{key}={value}" for key, value in settings.items()]
    recipe = TrainFinetuneRecipeForNextTokenPrediction(parse_args_and_load_config(CONFIG))
    recipe.setup()
    recipe.run_train_validation_loop()
    dist.barrier()
    (optimizer,) = recipe.optimizer
    lines = (folder / "training.jsonl").read_text().splitlines()
    return Result(optimizer, list(map(json.loads, lines)))
