"""`scripts/train.sbatch` on two real nodes."""

import json
import sys

import pytest

from tests.training.small import small_arguments

JOB = ("--nodes=2", "scripts/train.sbatch")
STEPS = 300

# In place of train.py where only the job script is under test. It ends as the trainer does.
BRIEF = """
import json, os, signal, sys, time
def stop(number, frame):
    time.sleep(int(os.environ["SLURM_PROCID"]))  # One rank is still saving when the other has left.
    print("saved", flush=True)
    sys.exit(int(os.environ.get("AFTER_SIGNAL", 128 + number)))
for number in signal.SIGUSR1, signal.SIGTERM:
    signal.signal(number, stop)
print("started", json.dumps(sys.argv[1:]), flush=True)
gpus, binding = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURMD_TRES_BIND")
print(f"sees {gpus}, binding {binding};", flush=True)
if "AT_ONCE" in os.environ:
    sys.exit(int(os.environ["AT_ONCE"]))
time.sleep(600)
"""

# The trainer's ranks up to their meeting, without the seconds that NeMo's import would take.
ONE_NODE_WITHOUT_GPUS = """
import os, torch
from nemo_optim.training import main
main.import_quietly = lambda: None
if os.environ["SLURM_NODEID"] == "0":
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
else:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
main.main()
"""


@pytest.fixture
def brief(cluster, checkout):
    (checkout / "train.py").unlink()
    (checkout / "train.py").write_text(BRIEF)
    return lambda *arguments, sbatch=(), **env: cluster.submit(
        *sbatch, *JOB, *arguments, cwd=checkout, env=env
    )


def curve(folder):
    from nemo_optim.training.reporting.metrics import MEASURED

    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in MEASURED} for row in rows]


def test_a_signaled_job_requeues_and_ends_with_the_straight_runs_losses(cluster, checkout):
    (checkout / "my text.txt").write_text(" ".join(str(n * n) for n in range(2000)))
    settings = small_arguments(
        "optim=distributed_fused_adam",
        "trainer.gradient_clip_val=0.5",
        "optim.betas=[0.8, 0.9]",
        "data.path='my text.txt'",
        "model.global_batch_size=8",
        "model.hidden_dropout=0.1",
        f"trainer.max_steps={STEPS}",
    )
    late = checkout.parent / "late.sh"  # rank 0 starts seconds after rank 1, and after the requeue before it
    late.write_text(
        '#!/bin/sh\n[ "$SLURM_PROCID" = "${SLURM_RESTART_COUNT:-0}" ] || exit 0\n'
        'sleep 3; touch "$0$SLURM_PROCID"\n'
    )
    late.chmod(0o755)
    job = cluster.submit(*JOB, *settings, cwd=checkout, env={"SRUN_OPTIONS": f"--task-prolog={late}"})
    job.wait_for(f"1/{STEPS}")
    sockets = cluster.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes").stdout
    job.signal("--batch", "--signal=USR1")  # as SLURM does before the time limit
    assert sockets.count("python") >= 3, sockets  # the store, and gloo on each rank
    assert {line.split()[3].rpartition(":")[0] for line in sockets.splitlines()} == {"127.0.0.1"}, sockets
    job.wait_for("requeueing")

    # A requeued job has to wait anyway.
    straight = cluster.run("srun", "--nodes=2", sys.executable, "train.py", *settings, cwd=checkout)
    assert straight.returncode == 0, straight.stderr
    assert job.finish() == ("COMPLETED", 0, 1), job.log
    assert {path.name for path in late.parent.glob("late.sh?")} == {"late.sh0", "late.sh1"}
    firsts = [line.split()[0] for line in job.log.splitlines() if line.strip()]
    story = [word for word in firsts if word in ("stopped", "resumed", "finished")]
    assert story == ["stopped", "resumed", "finished"], job.log
    assert "2 ranks over gloo" in job.log
    assert "my text.txt" in job.log
    assert straight.stderr.count("warning: training on the CPU: this SLURM job asked for no GPU") == 2

    (resumed,) = checkout.glob(f"runs/job{job.number}_*")
    (other,) = set(checkout.glob("runs/*")) - {resumed}
    assert [row["step"] for row in curve(resumed)] == list(range(1, STEPS + 1))
    assert curve(resumed) == curve(other)


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (1, "FAILED")])
def test_overrides_arrive_unchanged_and_an_ended_job_stays_ended(brief, status, state):
    overrides = ["optim.betas=[0.8, 0.9]", "data.path='a  b/$HOME *.txt'", "~optim.sched", "--nodes=9", ""]
    job = brief(*overrides, AT_ONCE=str(status))
    assert job.finish() == (state, status, 0), job.log
    assert job.log.count(f"started {json.dumps(overrides)}") == 2, job.log


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--ntasks-per-node=2 --gpus-per-task=1", "sees 0,1, binding None;"),
        ("--ntasks-per-node=2 --gpus-per-node=2 --gpu-bind=single:1", "sees 0,1, binding None;"),
        ("--ntasks=4 --ntasks-per-gpu=1", "gpu:none;"),
    ],
)
def test_the_script_lifts_a_binding_of_tasks_to_gpus(brief, options, expected):
    job = brief(sbatch=options.split(), AT_ONCE="0")
    assert (job.finish(), job.log.count(expected)) == (("COMPLETED", 0, 0), 4), job.log


def test_a_job_whose_gpus_torch_cannot_see_stops_on_every_node(cluster, checkout):
    """Only the second node lacks them, so the first learns the cause through the store."""
    (checkout / "train.py").unlink()
    (checkout / "train.py").write_text(ONE_NODE_WITHOUT_GPUS)
    job = cluster.submit("--gpus-per-node=1", *JOB, cwd=checkout)
    assert job.finish() == ("FAILED", 1, 0), job.log
    cause = (
        "SLURM gave this job GPUs (SLURM_GPUS_ON_NODE=1), but torch sees no GPU on localhost: CUDA_VISIBLE"
    )
    assert job.log.count(f"error: {cause}") == 2, job.log
    assert "Traceback" not in job.log


def test_a_cancelled_job_saves_and_is_not_requeued(brief):
    job = brief()
    job.wait_for("started", 2)
    job.signal()
    state, _, restarts = job.finish()
    assert (state, restarts, job.log.count("saved")) == ("CANCELLED", 0, 2), job.log
    assert "requeueing" not in job.log


@pytest.mark.parametrize(
    ("env", "outcome"),
    [
        ({"AFTER_SIGNAL": "1"}, ("FAILED", 1, 0)),
        ({"AFTER_SIGNAL": "0"}, ("COMPLETED", 0, 0)),
        ({"MAX_RESTARTS": "0"}, ("FAILED", 138, 0)),
    ],
    ids=["the save fails", "it was the last step", "no restarts left"],
)
def test_a_signal_alone_does_not_requeue(brief, env, outcome):
    job = brief(**env)
    job.wait_for("started", 2)
    job.signal("--batch", "--signal=USR1")
    assert (job.finish(), job.log.count("saved")) == (outcome, 2), job.log
