"""Whole runs on the pool of ranks, and a look into what they save."""

import io
import json
import os
import signal
from contextlib import closing, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.run_folder import RunFolder
from nemo_optim.training.checkpoints.store import CheckpointStore, read_manifest
from nemo_optim.training.data import load_corpus
from nemo_optim.training.launch.log_filters import import_quietly
from nemo_optim.training.launch.signals import StopRequest
from nemo_optim.training.reporting.metrics import MEASURED
from tests.training.small import opened, small_config

CPU = torch.device("cpu")
FUSED = ("optim=megatron_fused_adam",)
SHARDED = ("optim=distributed_fused_adam", "optim.bucket_cap_mb=0.01")


def write_text(path, size=400):
    """So short that a few steps make an epoch."""
    path.write_bytes(bytes(32 + (index * index + index // 7) % 61 for index in range(size)))
    return path


def configure(folder, layout, *overrides):
    return small_config(f"exp_manager.explicit_log_dir='{folder}'", *layout.overrides, *overrides)


def run_job(config, signal_in_step=None):
    """The last rank alone gets the signal, in the middle of a backward pass. Returns it, and the output."""
    import_quietly()
    from nemo_optim.training.trainer import Trainer, run

    real_step = Trainer.step

    def step(trainer):
        if trainer.progress.step + 1 == signal_in_step and dist.get_rank() == dist.get_world_size() - 1:
            middle = trainer.model.decoder.layers[0].mlp.linear_fc1.weight
            middle.register_hook(lambda _: os.kill(os.getpid(), signal.SIGUSR1))
        return real_step(trainer)

    with (
        closing(RunFolder(Path(config.exp_manager.explicit_log_dir))) as folder,
        patch.object(Trainer, "step", step),
        redirect_stdout(io.StringIO()) as out,
    ):
        if dist.get_rank() == 0:
            folder.lock_if_present()
        return run(config, load_corpus(config), CPU, folder, StopRequest(None)), out.getvalue()


def save_again(config, source):
    """Load a checkpoint and save it into the config's folder, with no step between."""
    import_quietly()
    from nemo_optim.training.checkpoints.saver import AsyncSaver
    from nemo_optim.training.checkpoints.state import restore

    with opened(config) as trainer:
        restore(trainer.state, source, read_manifest(source))
        saver = AsyncSaver(CheckpointStore(Path(config.exp_manager.explicit_log_dir)), trainer.state)
        saver.start()
        saver.wait()


def metrics(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in MEASURED} for row in rows]


def newest(folder):
    return CheckpointStore(folder).complete()[0]


def tensors(checkpoint, without=("random/", "optimizer/")):
    """Every tensor whole, as torch's own tools read it."""
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    found = {
        k: torch.empty(e.size, dtype=e.properties.dtype)
        for k, e in entries.items()
        if not k.startswith(without)
    }
    dcp.load(found, checkpoint_id=checkpoint, no_dist=True)
    return found
