"""This process's place among the ranks of a job, as a launcher's variables give it. Needs no torch."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_optim.training.errors import ConfigError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class World:
    """By default, a process that trains alone. `local` counts within one node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store_file: Path | None = None
    """Where the ranks meet, if not at MASTER_ADDR."""


def read_world() -> World | None:
    """The world that `torchrun` has set up, or `None` if no launcher started this process."""
    size = os.environ.get("WORLD_SIZE")
    if not size or (size == "1" and "LOCAL_WORLD_SIZE" not in os.environ):
        return None
    missing = [name for name in _VARIABLES if not os.environ.get(name, "").isdecimal()]
    if size != "1":
        missing += [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise ConfigError(
            f"WORLD_SIZE={size} says that a launcher started this process, but it gave no usable "
            f"{', '.join(missing)}. Start the job with torchrun, or unset WORLD_SIZE and set trainer.devices."
        )
    rank, ranks, local_rank, local_ranks = (int(os.environ[name]) for name in _VARIABLES)
    return World(rank, ranks, local_rank, local_ranks)


def is_first_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


@contextmanager
def first_to_say(topic: str) -> Iterator[bool]:
    """True on the first of this node's ranks to raise a topic. The others wait here until it has spoken.

    Leaving it to rank 0 would lose what only another rank knows, and a launcher may kill rank 0 before it has
    printed an error that all ranks share. So the ranks claim a file in the folder that torch's launchers make
    for them, which needs no process group.
    """
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <attempt>/<local rank>/error.json
    if error_file.parent.name != os.environ.get("LOCAL_RANK") or not error_file.parent.is_dir():
        yield True
        return
    name = hashlib.sha256(topic.encode(errors="replace")).hexdigest()
    with (error_file.parents[1] / name).open("a") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        yield claim.seek(0, os.SEEK_END) == 0
        claim.write("said\n")
