"""This process's place among the ranks of a job, as a launcher's variables give it. Needs no torch."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.slurm import Step, read_step, threads_a_task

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
    step: Step | None = None
    """Set if `srun` started the ranks itself."""

    @property
    def nodes(self) -> int:
        if self.step:
            return len(self.step.tasks)
        return int(os.environ.get("GROUP_WORLD_SIZE") or -(-self.size // self.local_size))


def read_world() -> World | None:
    """The world that `torchrun` or `srun` has set up, or `None` if no launcher started this process.

    Under `srun` this also sets the variables that `torchrun` would have, for all code that reads those.
    """
    if step := srun_step():
        place = step.rank, sum(step.tasks), step.local_rank, step.tasks[step.node]
        os.environ.update(zip(_VARIABLES, map(str, place), strict=True))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_a_task(step)))
        return World(*place, step=step)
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


def srun_step() -> Step | None:
    """The step whose tasks are the ranks. `None` if there is none, or its tasks are launchers of their own.

    Job scripts and container hooks may copy SLURM's numbers into RANK and WORLD_SIZE, to no effect.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    copies = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}
    differs = any(os.environ.get(a) not in (None, "", os.environ.get(b)) for a, b in copies.items())
    return None if differs and os.environ.get("WORLD_SIZE") else read_step()


def is_first_rank() -> bool:
    with suppress(ConfigError):  # `read_world` reports it.
        if step := srun_step():
            return step.rank == 0
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


@contextmanager
def first_to_say(topic: str) -> Iterator[bool]:
    """True on the first of this node's ranks to raise a topic. The others wait here until it has spoken.

    Leaving it to rank 0 would lose what only another rank knows, and a launcher may kill rank 0 before it has
    printed an error that all ranks share. So the ranks claim a file in a folder that they share, which needs
    no process group.
    """
    folder = _claims_folder()
    if folder is None:
        yield True
        return
    name = hashlib.sha256(topic.encode(errors="replace")).hexdigest()
    with (folder / name).open("a") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX)
        yield claim.seek(0, os.SEEK_END) == 0
        claim.write("said\n")


def _claims_folder() -> Path | None:
    """The one that torch's launchers make. `srun` makes none, so its tasks make a private one themselves."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # <attempt>/<local rank>/error.json
    if error_file.parent.name == os.environ.get("LOCAL_RANK") and error_file.parent.is_dir():
        return error_file.parents[1]
    with suppress(ConfigError, OSError):  # Better said twice than not at all.
        if (step := srun_step()) and step.tasks[step.node] > 1:
            folder = Path(tempfile.gettempdir(), f"nemo-optim-said-{step.name}-{step.node}")
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid == os.getuid():
                return folder
    return None
