"""Reads an `srun` step's ranks and GPUs from the environment, and connects its tasks. Imports no torch."""

import os
import re
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nemo_optim.training.errors import ConfigError, TrainingError
from nemo_optim.training.launch.addresses import is_loopback, resolve

_PORTS = range(20000, 30000)  # below those that Linux hands out by itself
_CANDIDATES = 8
_POLL_SECONDS, _ANSWER_SECONDS = 0.2, 1.0
_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK")
_GPU_IDS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")


@dataclass(frozen=True)
class Step:
    """One task's view of a step with several tasks."""

    name: str
    """The same for all tasks, and different for any other step or for this one after a requeue."""
    rank: int
    local_rank: int
    node: int
    tasks: tuple[int, ...]
    """The number of tasks on each node."""

    @property
    def hosts_store(self) -> bool:
        return self.node == self.local_rank == 0


def read_step() -> Step | None:
    """Read this task's step. None outside `srun`, in a step of one task, and inside an `srun --pty` shell.

    A batch script and an `salloc` shell have SLURM_NTASKS too, but only a step's tasks have SLURM_STEP_*.
    """
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0) and _text("SLURM_TASK_PID") != str(os.getpid()):
        return None
    tasks: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", _text("SLURM_STEP_TASKS_PER_NODE")):
        tasks += [int(count)] * int(repeats or 1)
    if sum(tasks) != int(_text("SLURM_STEP_NUM_TASKS")) or "SLURM_HET_SIZE" in os.environ:
        raise ConfigError("heterogeneous SLURM jobs are not supported. Ask for one kind of node.")
    parts = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_SRUN_COMM_PORT")
    rank, local_rank, node = (int(_text(f"SLURM_{name}")) for name in ("PROCID", "LOCALID", "NODEID"))
    return Step(".".join(os.environ.get(part, "0") for part in parts), rank, local_rank, node, tuple(tasks))


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise ConfigError(
            f"SLURM_STEP_NUM_TASKS says that srun started this process, but {name} is not set. "
            "Pass all of SLURM's variables on, or unset SLURM_STEP_NUM_TASKS to train alone."
        )
    return os.environ[name]


def threads_per_task(step: Step) -> int:
    shared = int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // step.tasks[step.node]
    return max(1, int(os.environ.get("SLURM_CPUS_PER_TASK", shared)))


def has_gpu_for_each(step: Step) -> bool:
    """Whether the node's tasks have a GPU each. With binding, one task sees too few of them to tell."""
    return gpus_on_node() >= step.tasks[step.node] or "SLURM_GPUS_PER_TASK" in os.environ


def gpus_on_node() -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def gpu_grant() -> str | None:
    """Find a variable which shows that this process's SLURM job has GPUs, and give it as `NAME=value`."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    # A count may follow a type, as in `h100:8`. Among the ids, 0 is a GPU.
    names = [name for name in _GPU_COUNTS if os.environ.get(name, "").rpartition(":")[2] not in ("", "0")]
    names += [name for name in _GPU_IDS if os.environ.get(name)]
    return f"{names[0]}={os.environ[names[0]]}" if names else None


def why_no_gpu() -> str | None:
    """Give the reason, as a clause, if it is SLURM that has left this process without a GPU."""
    if "SLURM_JOB_ID" not in os.environ or gpus_on_node():
        return None
    if not gpu_grant():
        return "this SLURM job asked for no GPU, so add --gpus-per-node to the sbatch or srun command"
    return "this process was given none of them, so start it with srun, and without --gres=none"


def expand_hosts(hostlist: str) -> Iterator[str]:
    """Expand `a[01-02,7],b` to a01, a02, a7 and b. A container has no `scontrol` to do it."""
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        head, bracket, rest = pattern.partition("[")
        if not bracket:
            yield pattern
            continue
        spans, _, tail = rest.partition("]")
        for span in spans.split(","):
            low, _, high = span.partition("-")
            for number in range(int(low), int(high or low) + 1):
                yield from expand_hosts(f"{head}{number:0{len(low)}}{tail}")


def first_node_address(step: Step) -> str:
    """Find the rendezvous address: loopback on one node, else MASTER_ADDR, else the first node's name."""
    if len(step.tasks) == 1:
        return "127.0.0.1"
    hosts = expand_hosts(_text("SLURM_STEP_NODELIST"))
    first, second = next(hosts), next(hosts)
    name = os.environ.get("MASTER_ADDR") or first
    fix = f"Set MASTER_ADDR to an address at which the other nodes reach {first}."
    address = resolve(name)
    if address is None:
        raise ConfigError(f"cannot find the address of {name}. {fix}")
    # Debian's /etc/hosts gives a machine's own name as 127.0.1.1.
    if is_loopback(address) and (other := resolve(second)) and not is_loopback(other):
        raise ConfigError(f"{name} is {address} here, which {second} cannot reach. {fix}")
    return address


def candidate_ports(step: Step) -> list[int]:
    """List the ports on which the first node may announce its store. It takes the first that is free."""
    if chosen := os.environ.get("MASTER_PORT"):
        if not (chosen.isdecimal() and 0 < int(chosen) < 2**16):
            raise ConfigError(f"MASTER_PORT={chosen} is not a port. Unset it to have one chosen.")
        return [int(chosen)]
    return [_PORTS[zlib.crc32(f"{step.name}/{n}".encode()) % len(_PORTS)] for n in range(_CANDIDATES)]


def listen(address: str, ports: list[int]) -> socket.socket:
    """Listen on this address only, at the first of the ports that is free."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
    raise TrainingError(
        f"the first node cannot listen on {address}, port {' or '.join(map(str, ports))}: {reason}. "
        "MASTER_ADDR must be that node's address, and MASTER_PORT free or unset."
    )


@contextmanager
def announcing(step: Step, address: str, store_port: int) -> Iterator[None]:
    """Tell whoever connects which step this is and where its store is.

    A port computed from the job's number may be taken by another job, and a task could join that by mistake.
    So tasks try several ports, and accept only an answer that has their own step's name.
    """

    def answer() -> None:
        while not done.is_set():
            with suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(f"{step.name} {store_port}\n".encode())

    done = threading.Event()
    with listen(address, candidate_ports(step)) as listener:
        listener.settimeout(_POLL_SECONDS)
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def find_store(step: Step, address: str, seconds: float) -> int:
    """Wait for the first node to announce this step's store, and return the store's port."""
    deadline, ports = time.monotonic() + seconds, candidate_ports(step)
    while time.monotonic() < deadline:
        for port in ports:
            with suppress(OSError), socket.create_connection((address, port), _ANSWER_SECONDS) as server:
                if found := re.fullmatch(rb"%b (\d+)\n" % re.escape(step.name).encode(), server.recv(256)):
                    return int(found[1])
        time.sleep(_POLL_SECONDS)
    raise TrainingError(
        f"rank {step.rank} got no answer from the first node at {address} within "
        f"trainer.distributed_timeout_minutes={seconds / 60:g}. Raise that, or set MASTER_ADDR to an address "
        "at which every node reaches the first."
    )
