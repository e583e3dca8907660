"""Time whole training steps of train.py beside a plain PyTorch loop of the same model, on a CPU.

python -m scripts.benchmark_training gpt2|shakespeare [--rounds N] [train.py overrides]

Each runs in a process of its own, and they take turns. The trainer's time includes its data and its logging.
Memory is the process's resident set, as Linux reports it.
"""

import argparse
import io
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from contextlib import redirect_stdout
from itertools import count
from multiprocessing.connection import Connection
from unittest.mock import patch

import torch
from tqdm import tqdm

from nemo_optim.training.config.hydra_glue import compose_config
from scripts.measuring import describe, peak_resident, resident

RECIPES = {
    "gpt2": "model=gpt2_small model.num_layers=6 model.micro_batch_size=1 model.global_batch_size=1 "
    "data.tokenizer=openai-community/gpt2 trainer.precision=bf16",
    "shakespeare": "model.num_layers=4 model.hidden_size=128 trainer.precision=32",
}
ENDLESS = "trainer.accelerator=cpu trainer.max_steps=99999"
ENDLESS += " trainer.limit_val_batches=0 checkpoint.every_n_steps=0"
STEPS_PER_TURN = {"gpt2": 1, "shakespeare": 10}
DTYPES = {"32": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


class Turns:
    """Times a process's steps, and makes it wait while the other runs. Call it before each step."""

    def __init__(self, pipe: Connection, steps: int) -> None:
        self._pipe, self._steps, self._calls, self._imports = pipe, steps, count(), resident()
        self._start = time.perf_counter()

    def __call__(self) -> None:
        if next(self._calls) % self._steps == 0:
            self._pipe.send(
                ((time.perf_counter() - self._start) / self._steps, peak_resident(), self._imports)
            )
            self._pipe.recv()
            self._start = time.perf_counter()


def trainer(pipe: Connection, settings: list[str], steps: int) -> None:
    from nemo_optim.training.launch.log_filters import import_quietly
    from nemo_optim.training.main import main

    import_quietly()
    from nemo_optim.training.trainer import Trainer

    turn, step = Turns(pipe, steps), Trainer.step
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which killing this process would leak.
    sys.argv = ["train.py", *settings]
    with patch.object(Trainer, "step", lambda self: turn() or step(self)), redirect_stdout(io.StringIO()):
        main()


def plain(pipe: Connection, settings: list[str], steps: int, vocab_size: int) -> None:
    from scripts.plain_loop import PlainGPT, train_plainly

    config, turn = compose_config(settings), Turns(pipe, steps)
    shape, dtype = vars(config.model), DTYPES[config.trainer.precision]
    model = PlainGPT(shape, vocab_size)
    turn()
    for _ in train_plainly(model, shape, dtype, "cpu"):
        turn()


def compare(settings: list[str], steps: int, rounds: int) -> None:
    from nemo_optim.training.data import load_corpus

    spawn, vocab_size = multiprocessing.get_context("spawn"), load_corpus(compose_config(settings)).vocab_size
    jobs = {"train.py": (trainer, ()), "plain PyTorch": (plain, (vocab_size,))}
    pipes, processes = {}, []
    try:
        for name, (function, extra) in jobs.items():
            pipes[name], theirs = spawn.Pipe()
            processes.append(spawn.Process(target=function, args=(theirs, settings, steps, *extra)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()
        # The first round warms up.
        _, *turns = [
            {name: pipe.send(0) or pipe.recv() for name, pipe in pipes.items()} for _ in range(1 + rounds)
        ]
    finally:
        for process in processes:
            process.kill()
    times = {name: statistics.median(turn[name][0] for turn in turns) for name in jobs}
    print(f"{'':16}{'ms':>10}{'x ours':>8}{'peak, MB':>10}{'above the imports':>19}")
    for name, seconds in times.items():
        _, peak, imports = turns[-1][name]
        ratio = seconds / times["train.py"]
        print(f"{name:16}{seconds * 1e3:10.1f}{ratio:8.2f}{peak / 1e6:10.0f}{(peak - imports) / 1e6:19.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_intermixed_args()
    print(describe("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        settings = [*f"{RECIPES[args.recipe]} {ENDLESS}".split(), f"exp_manager.explicit_log_dir={folder}"]
        compare([*settings, *args.overrides], STEPS_PER_TURN[args.recipe], args.rounds)


if __name__ == "__main__":
    main()
