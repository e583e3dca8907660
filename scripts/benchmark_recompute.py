"""Measure activation memory and step time for each kind of recomputation, on one CPU rank.

python -m scripts.benchmark_recompute [train.py overrides]

Memory is the growth of the process's resident set over a step, as Linux reports it, gradients included.
"""

import sys
import time

import torch

from nemo_optim.training.config.hydra_glue import compose_config
from nemo_optim.training.data import load_corpus
from nemo_optim.training.launch.log_filters import import_quietly
from nemo_optim.training.launch.process_groups import process_group
from nemo_optim.training.launch.world import World
from scripts.measuring import describe, peak_resident, reset_peak, resident, return_freed_memory

CPU = torch.device("cpu")
RECIPE = (
    "model=llama_tiny model.num_layers=12 model.hidden_size=256 model.ffn_hidden_size=768 "
    "model.seq_length=1024 model.micro_batch_size=4 trainer.precision=32"
)


def main() -> None:
    return_freed_memory()
    import_quietly()
    from nemo_optim.training.trainer import Trainer

    print(f"{describe('cpu')}\n{'':12}{'MB':>8}{'seconds':>9}{'loss':>12}")
    for granularity in ("null", "selective", "full"):
        key = f"model.activations_checkpoint_granularity={granularity}"
        config = compose_config([*RECIPE.split(), key, *sys.argv[1:]])
        with (
            process_group(World(), CPU, "cpu", 10),
            Trainer.build(config, load_corpus(config), CPU) as trainer,
        ):
            trainer.step()
            trainer.optimizer.zero_grad()
            reset_peak()
            before, start = resident(), time.perf_counter()
            loss = trainer.step().loss
            seconds, peak = time.perf_counter() - start, peak_resident() - before
        print(f"{granularity:12}{peak / 1e6:8.0f}{seconds:9.2f}{loss:12.7f}")


if __name__ == "__main__":
    main()
