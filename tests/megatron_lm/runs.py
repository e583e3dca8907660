"""Runs the training script on ranks forked from this process, which has imported Megatron-LM once."""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # Each rank would otherwise import it again.
import torch.distributed as dist
from megatron.training import training

import tests.support.preload.kernels  # noqa: F401
from nemo_optim.integrations.megatron import get_megatron_optimizer
from nemo_optim.parallel.network import loopback
from tests.megatron_lm import pretrain_gpt
from tests.support.megatron_on_cpu import repair_stock

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": loopback(), "CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "1"}
FLAGS = """
    --num-layers 4 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8
    --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 2 --global-batch-size 8 --train-iters 8
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-iters 2 --weight-decay 0.1 --clip-grad 0.5
    --mock-data --tokenizer-type NullTokenizer --vocab-size 32 --make-vocab-size-divisible-by 16
    --eval-iters 0 --eval-interval 1000 --log-interval 1 --num-workers 0 --no-one-logger
    --log-params-norm --log-num-zeros-in-grad
    --transformer-impl local --distributed-backend gloo --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-persist-layer-norm
""".split()  # noqa: SIM905


class Run(NamedTuple):
    steps: list[dict]
    """Those of the last rank, which has the loss."""
    weights: list[str]
    """A digest of each rank's weights at the end."""
    log: str

    def column(self, name):
        return [step[name] for step in self.steps]

    def logged(self, name):
        return [float(value) for value in re.findall(rf"\| {name}: +(\S+) \|", self.log)]


class FailedError(Exception):
    pass


def read_run(folder, log, ours):
    records = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    assert all(record["by"].startswith("nemo_optim" if ours else "megatron") for record in records)
    return Run(records[-1]["steps"], [record["weights"] for record in records], log)


def pretrain(size, *flags, ours=True):
    """Each of `flags` is a string of flags, or a path."""
    flags = [part for flag in flags for part in (flag.split() if isinstance(flag, str) else [str(flag)])]
    with tempfile.TemporaryDirectory() as folder:
        arguments, context = [*FLAGS, "--record", folder, *flags], multiprocessing.get_context("fork")
        ranks = [context.Process(target=_rank, args=(r, size, folder, arguments, ours)) for r in range(size)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks) or not wait(running, 300):
                break
        for rank in ranks:
            rank.kill()
            rank.join()
        log = "\n".join(path.read_text() for path in sorted(Path(folder).glob("*.log")))
        if any(rank.exitcode for rank in ranks):
            raise FailedError("\n".join(path.read_text()[-4000:] for path in Path(folder).glob("*.log")))
        return read_run(folder, log, ours)


def _rank(rank, size, folder, arguments, ours):
    sys.stdout = sys.stderr = open(Path(folder, f"{rank}.log"), "w", buffering=1)  # noqa: SIM115
    os.environ.update(ENVIRONMENT, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    stock = training.get_megatron_optimizer
    training.get_megatron_optimizer = (
        get_megatron_optimizer if ours else lambda *args, **kwargs: repair_stock(stock(*args, **kwargs))
    )
    sys.argv = ["pretrain_gpt.py", *arguments]
    pretrain_gpt.main()
