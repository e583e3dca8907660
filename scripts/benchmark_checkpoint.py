"""How long a save holds training up, and the memory that saving and loading take, on one CPU rank.

python -m scripts.benchmark_checkpoint [--folder runs] [train.py overrides]

Memory is the process's resident set, as Linux reports it.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from nemo_optim.training.checkpoints.store import CheckpointStore, find_damage, read_manifest
from nemo_optim.training.config.hydra_glue import compose_config
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import load_corpus
from nemo_optim.training.launch.log_filters import import_quietly
from nemo_optim.training.launch.process_groups import process_group
from nemo_optim.training.launch.world import World
from scripts.measuring import describe, peak_resident, reset_peak, resident, return_freed_memory

CPU = torch.device("cpu")


def measure(config: Config, store: CheckpointStore, rounds: int) -> None:
    from nemo_optim.training.checkpoints.saver import AsyncSaver
    from nemo_optim.training.checkpoints.state import restore
    from nemo_optim.training.trainer import Trainer

    corpus = load_corpus(config)
    with Trainer.build(config, corpus, CPU) as trainer:
        for param in trainer.model.parameters():
            setattr(param, "main_grad" if hasattr(param, "main_grad") else "grad", torch.randn_like(param))
        trainer.optimizer.step()
        count = sum(param.numel() for param in trainer.model.parameters())
        saver, times, held = AsyncSaver(store, trainer.state), [], resident()
        reset_peak()
        for step in range(1, rounds + 1):
            trainer.progress.step, start = step, time.perf_counter()
            saver.start()
            blocked = time.perf_counter() - start
            saver.wait()
            times.append((blocked, time.perf_counter() - start))
        saving = peak_resident() - held
    folder = store.complete()[0]
    size, (blocked, whole) = (
        sum(f.stat().st_size for f in folder.iterdir()),
        map(statistics.median, zip(*times, strict=True)),
    )
    print(f"{count / 1e6:.0f}M parameters, a checkpoint of {size / 1e6:.0f} MB")
    print(f"a save blocks for {blocked:.2f} s, {blocked / whole:.0%} of a synchronous one ({whole:.2f} s)")
    print(f"saving peaks at {saving / 1e6:.0f} MB above training's memory")
    with Trainer.build(config, corpus, CPU) as fresh:
        reset_peak()
        start = time.perf_counter()
        assert find_damage(folder, 0, 1) is None
        restore(fresh.state, folder, read_manifest(folder))
        seconds, loading = time.perf_counter() - start, peak_resident() - resident()
    print(
        f"checking and loading take {seconds:.2f} s, and peak {loading / 1e6:.0f} MB above the loaded state"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to be measured")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    return_freed_memory()
    config = compose_config(["model=gpt2_small", "trainer.precision=bf16", *args.overrides])
    print(describe("cpu"))
    import_quietly()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, process_group(World(), CPU, "cpu", 10):
        measure(config, CheckpointStore(Path(folder)), args.rounds)


if __name__ == "__main__":
    main()
