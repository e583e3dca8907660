"""Starts the ranks of `trainer.devices=N` with torch's launcher, and ends them all when one fails.

This is the layer of torch.distributed.elastic that runs `torchrun`'s processes. Its rendezvous is left out,
because that listens on every interface: these ranks meet through a file in a private folder.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    SignalException,
    SubprocessContext,
    start_processes,
)

from nemo_optim.training.errors import TrainingError
from nemo_optim.training.launch import worker
from nemo_optim.training.launch.signals import STOP_SIGNALS, handling_stop_signals
from nemo_optim.training.launch.world import World

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # between asking the ranks to stop and killing them
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)  # those that torch takes over
_HINTS: dict[int, str] = {
    signal.SIGKILL: " The system does that when memory runs out.",
    signal.SIGABRT: " NCCL does that when another rank has not answered within "
    "trainer.distributed_timeout_minutes. If the log above shows a timeout and that rank was only slow, "
    "raise the setting.",
}


def spawn(train: Callable[[World], int], devices: int, timeout_minutes: float) -> int:
    """Call `train`, which must be picklable, in new processes. Returns the signal that stopped them, or 0.

    Raises `TrainingError` with the cause if any of them fails.
    """
    logging.getLogger(SubprocessContext.__module__).setLevel(logging.ERROR)  # it warns of each rank it stops
    with tempfile.TemporaryDirectory(prefix="nemo-optim-") as name:
        folder, received = Path(name), set[int]()
        worlds = [World(rank, devices, rank, devices, folder / "store") for rank in range(devices)]
        (folder / worker.JOB).write_bytes(pickle.dumps((train, worlds, timeout_minutes, os.getpid())))
        with _started(folder, worlds) as ranks:

            def forward(number: int) -> None:
                received.add(number)
                for handler in ranks.subprocess_handlers.values():
                    handler.proc.send_signal(number)

            with handling_stop_signals(forward):
                codes = _wait(ranks)
            if not any(codes):
                return max(received, default=0)
            ranks.close(signal.SIGKILL)  # The others have finished saving, or are stuck in a collective.
            for number in (*STOP_SIGNALS, signal.SIGPIPE):
                # A rank that has not begun to train has nothing to save, and just dies of the signal.
                if 128 + number in codes or (number in received and -number in codes):
                    return number
            raise TrainingError(_cause(folder, codes))


@contextmanager
def _started(folder: Path, worlds: list[World]) -> Iterator[SubprocessContext]:
    """Run the ranks for the length of a block, and undo torch's takeover of this process's signals."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        ranks = start_processes(
            name="train",
            entrypoint=sys.executable,
            args={world.rank: ("-P", "-m", worker.__name__, str(folder)) for world in worlds},
            envs={world.rank: _environment(world) for world in worlds},
            logs_specs=DefaultLogsSpecs(str(folder)),
        )
        try:
            for number in (n for n in handlers if handlers[n] == signal.SIG_IGN):  # as under `nohup`
                signal.signal(number, signal.SIG_IGN)
            yield cast(SubprocessContext, ranks)
        finally:
            ranks.close(signal.SIGTERM, _GRACE_SECONDS)
    except SignalException as stop:  # what torch's handlers raise
        if stop.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        sys.exit(128 + stop.sigval)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _environment(world: World) -> dict[str, str]:
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, torch.get_num_threads() // world.size)
    variables = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": world.local_size,
        "OMP_NUM_THREADS": threads,
        "PYTHONPATH": os.pathsep.join(sys.path),  # The ranks import the same code as this process.
    }
    return {name: str(value) for name, value in variables.items()}


def _wait(ranks: SubprocessContext) -> list[int | None]:
    """Wait until all ranks have finished or one has failed. Returns exit codes, with None for a live rank.

    `ranks.wait()` stops the survivors before it answers, and their deaths then look like the first one.
    """
    while True:
        codes = [handler.proc.poll() for handler in ranks.subprocess_handlers.values()]
        if any(codes) or None not in codes:
            return codes
        time.sleep(_POLL_SECONDS)


def _cause(folder: Path, codes: list[int | None]) -> str:
    """Explain a failed job. A killed rank is reported first, since the others' errors follow from it."""
    rank, code = min(((r, c) for r, c in enumerate(codes) if c), key=lambda failure: failure[1])
    if code < 0:
        hint = _HINTS.get(-code, "")
        return f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
    if (folder / worker.CAUSE).exists():
        return (folder / worker.CAUSE).read_text(errors="surrogateescape")
    return f"rank {rank} exited with status {code}."
