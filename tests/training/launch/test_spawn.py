"""Ranks as a user starts them: with `trainer.devices`, and with torchrun. Everything stays on loopback."""

import ipaddress
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from nemo_optim.parallel.network import loopback
from tests.training.small import Layout, small_arguments

TRAIN = Path(__file__).parents[3] / "train.py"
PATIENCE = 240
SHAPE = ("trainer.accelerator=cpu", "model.num_layers=2", "model.global_batch_size=8")
ENDLESS = ("trainer.devices=2", *SHAPE, "trainer.max_steps=1000000", "trainer.log_every_n_steps=1000000")
INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LOOPBACK = loopback()

# torchrun's store would listen on every interface. It reuses a server that its process already has on its
# port, so this gives it one on a socket of ours.
TORCHRUN_ON_SOCKET = """
import sys, torch.distributed as dist, torch.distributed.run
fd, port = map(int, sys.argv[1:3])
server = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=fd)
torch.distributed.run.main(sys.argv[3:])
"""

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")


@pytest.fixture
def start(tmp_path):
    """Starts a Python command with temporary files in `tmp_path / "tmp"`."""
    (tmp_path / "tmp").mkdir()
    inherited = {key: value for key, value in os.environ.items() if key not in INTERFACES}
    inherited |= {"TMPDIR": str(tmp_path / "tmp")}
    started = []

    def run(*command, env=None, **options):
        # A test run in the background of a shell would hand down an ignored Ctrl-C.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, command)]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=inherited | (env or {}), **pipes, **options)
        )
        signal.signal(signal.SIGINT, before)
        return started[-1]

    yield run
    for process in started:
        with process:
            process.terminate()  # Either launcher passes this on to its ranks.


@pytest.fixture
def torchrun(start):
    def run(nodes, ranks_per_node, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd, port = listener.fileno(), listener.getsockname()[1]
            job = [f"--nnodes={nodes}", f"--nproc-per-node={ranks_per_node}", "--master-addr=127.0.0.1"]
            job += [f"--master-port={port}", TRAIN, *small_arguments(*arguments)]
            env = {"GLOO_SOCKET_IFNAME": LOOPBACK}
            first = start("-c", TORCHRUN_ON_SOCKET, fd, port, *job, env=env, pass_fds=[fd])
        others = [("-m", "torch.distributed.run", f"--node-rank={node}", *job) for node in range(1, nodes)]
        return [first, *(start(*command, env=env) for command in others)]

    return run


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    return process.returncode, out, err


def column(folder, key):
    return [json.loads(line)[key] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def ranks_in_training(launcher):
    """Waits for step 1, and returns the process ids in order of rank."""
    assert any(line.startswith("step") for line in launcher.stdout), launcher.stderr.read()
    found = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{launcher.pid}\n" in status.read_text():
                variables = (status.parent / "environ").read_text().split("\0")
                found[next(v for v in variables if v.startswith("RANK="))] = int(status.parent.name)
    return [found[f"RANK={rank}"] for rank in range(2)]


def listening_addresses(pid):
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                raw = row[1].partition(":")[0]
                words = [int(raw[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(raw), 8)]
                yield ipaddress.ip_address(b"".join(words))


def alive(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def test_a_sweep_starts_ranks_for_each_job_and_reports_once(start, train, tmp_path):
    layout = (*Layout(tensor=2, sequence=True).overrides, *SHAPE)
    sweep = ("-m", "optim.backend=cobol,auto", "scaler.init_scale=8", "exp_manager.explicit_log_dir=sweep")
    code, out, err = finish(start(TRAIN, *small_arguments(*layout, *sweep)))
    assert code == 1
    assert [line.split()[0] for line in err.splitlines()] == ["warning:", "error:", "warning:"], err
    assert "cobol" in err
    head = ["sweep", "sweep", "optimizer", "state", "backend", "layout", "precision", "model", "data", "run"]
    tail = ["loss", "validation", "gradients", "speed", "plot", "finished", "job", "1", "0", "job"]
    assert [line.split()[0] for line in out.splitlines() if line] == [*head, *["step"] * 8, *tail], out
    assert "2 ranks over gloo: tensor 2 with sequence parallelism x pipeline 1 x data 1" in out
    alone = train(*SHAPE)
    assert next(line for line in alone.out.splitlines() if line.startswith("model")) in out
    (folder,) = (path.parent for path in tmp_path.glob("sweep/*/metrics.jsonl"))
    assert folder.name.startswith("1_")
    assert column(folder, "loss") == pytest.approx(alone.column("loss"), rel=1e-4)
    assert not list(tmp_path.glob("tmp/nemo-optim-*"))


@needs_proc
def test_ranks_listen_on_loopback_and_ctrl_c_saves_and_leaves_none(start, tmp_path):
    launcher = start(TRAIN, *small_arguments(*ENDLESS))
    pids = ranks_in_training(launcher)
    addresses = [address for pid in (launcher.pid, *pids) for address in listening_addresses(pid)]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    launcher.send_signal(signal.SIGINT)
    code, out, err = finish(launcher)
    assert (code, err, alive(pids)) == (130, "", [])
    (saved,) = tmp_path.glob("runs/*/checkpoints/*")
    assert f"stopped at step {int(saved.name.removeprefix('step_'))} by SIGINT" in out


@needs_proc
def test_a_killed_rank_ends_the_job_and_is_named(start):
    launcher = start(TRAIN, *small_arguments(*ENDLESS))
    pids = ranks_in_training(launcher)
    resource.prlimit(pids[1], resource.RLIMIT_CORE, (0, 0))
    os.kill(pids[1], signal.SIGABRT)  # as NCCL's watchdog does at its timeout
    code, _, err = finish(launcher)
    assert (code, alive(pids), len(err.splitlines())) == (1, [], 1), err
    assert err.startswith("error: rank 1 was killed by signal 6 (Aborted). NCCL does that when")
    assert "trainer.distributed_timeout_minutes" in err


@needs_proc
def test_a_rank_that_hangs_makes_the_other_raise_and_both_end(start):
    launcher = start(TRAIN, *small_arguments(*ENDLESS, "trainer.distributed_timeout_minutes=0.15"))
    pids = ranks_in_training(launcher)
    os.kill(pids[0], signal.SIGSTOP)
    code, _, err = finish(launcher)
    assert (code, alive(pids)) == (1, [])
    assert err.startswith("error: rank 1 failed:\nTraceback"), err
    assert "trainer.distributed_timeout_minutes=0.15" in err


def test_a_sweep_over_two_torchrun_nodes(torchrun, train, tmp_path):
    sharded = ("optim=distributed_fused_adam", "optim.overlap_param_sync=true")
    nodes = torchrun(2, 1, "-m", *SHAPE, *sharded, "model.pipeline_model_parallel_size=1,2")
    (code, out, err), (other_code, other_out, other_err) = map(finish, nodes)
    assert (code, other_code, other_out) == (0, 0, ""), err + other_err
    assert out.count("pipeline 1 x data 2") == out.count("pipeline 2 x data 1") == 1
    (sweep,) = (tmp_path / "runs").iterdir()
    alone = train(*SHAPE)
    for job in "01":
        for key in ("loss", "grad_norm"):
            assert column(next(sweep.glob(f"{job}_*")), key) == pytest.approx(alone.column(key), rel=1e-4)


def test_a_mistake_under_torchrun_is_printed_once(torchrun):
    code, _, err = finish(*torchrun(1, 3, "trainer.devices=2"))
    assert code == 1
    assert err.count("error: trainer.devices=2, but the launcher's LOCAL_WORLD_SIZE=3") == 1, err
    assert "ConfigError" not in err
