"""Reads this process's rank and world size from a launcher's variables. Imports no torch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.slurm import Step, read_step, threads_per_task

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class World:
    """A process's rank in its job. The default is a process that trains alone. `local` means on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store_file: Path | None = None
    """The file for the rendezvous, if that is not at MASTER_ADDR."""
    step: Step | None = None
    """Set if `srun` started the ranks itself."""

    @property
    def nodes(self) -> int:
        if self.step:
            return len(self.step.tasks)
        return int(os.environ.get("GROUP_WORLD_SIZE") or -(-self.size // self.local_size))


def read_world() -> World | None:
    """Read the world that `torchrun` or `srun` has set up. None if no launcher started this process.

    Under `srun` this also sets the variables that `torchrun` would have, for all code that reads those.
    """
    if step := srun_step():
        place = step.rank, sum(step.tasks), step.local_rank, step.tasks[step.node]
        os.environ.update(zip(_VARIABLES, map(str, place), strict=True))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_task(step)))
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
    """Read the `srun` step whose tasks are the ranks. None if there is none, or if its tasks are launchers.

    Job scripts and container hooks may copy SLURM's numbers into RANK and WORLD_SIZE, to no effect.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    copies = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}
    differs = any(os.environ.get(a) not in (None, "", os.environ.get(b)) for a, b in copies.items())
    return None if differs and os.environ.get("WORLD_SIZE") else read_step()


def own_rank() -> int:
    """Read this process's rank without raising. `read_world` reports variables that are wrong."""
    with suppress(ConfigError):
        if step := srun_step():
            return step.rank
    rank = os.environ.get("RANK", "") if os.environ.get("WORLD_SIZE", "1") != "1" else ""
    return int(rank) if rank.isdecimal() else 0


def is_first_rank() -> bool:
    return own_rank() == 0
