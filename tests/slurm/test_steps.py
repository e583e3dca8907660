"""What the trainer makes of the tasks that a real `srun`, `sbatch` or `salloc` starts."""

import json
import sys

import pytest

PLACE = (sys.executable, "-m", "tests.slurm.place")
TWO_BY_TWO = ("srun", "--nodes=2", "--ntasks-per-node=2")
FOUR_RANKS = [[[rank, 4, rank % 2, 2], 2, 2, rank == 0] for rank in range(4)]


def places(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()))


def errors(result):
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "Traceback" not in result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("error:")]


@pytest.mark.parametrize(("gpus", "warnings"), [("--gpus-per-node=2", 0), ("--gpus-per-task=1", 2)])
def test_each_task_is_a_rank_and_a_binding_is_warned_of_once_a_node(cluster, gpus, warnings):
    result = cluster.run(*TWO_BY_TWO, gpus, *PLACE, "trainer.num_nodes=2", "trainer.devices=2")
    assert places(result) == FOUR_RANKS
    assert result.stderr.count("warning: ") == result.stderr.count("with --gpus-per-node=2") == warnings


def test_tasks_that_see_more_gpus_than_the_job_has_are_warned(cluster):
    step = ("srun", "--nodes=1", "--ntasks=2", "--gpus-per-node=2", "env", "CUDA_VISIBLE_DEVICES=0,1,2,3")
    assert "gave this job 2 of this node's GPUs, but its tasks see 4" in cluster.run(*step, *PLACE).stderr


@pytest.mark.parametrize(
    ("launcher", "grant", "cause"),
    [
        ("srun --gres=gpu:1", "SLURM_GPUS_ON_NODE=1", "None"),
        ("srun", "None", "this SLURM job asked for no GPU"),
        ("salloc --gpus=2", "SLURM_GPUS=2", "start it with srun"),
    ],
)
def test_what_slurm_has_granted_is_read(cluster, launcher, grant, cause):
    code = "from nemo_optim.training.launch.slurm import *; print(gpu_grant()); print(why_no_gpu())"
    lines = cluster.run(*launcher.split(), sys.executable, "-c", code).stdout.splitlines()
    assert lines[0] == grant
    assert cause in lines[1]


def test_uneven_nodes_and_a_job_scripts_copy_of_the_world_size(cluster):
    step = ("srun", "--nodes=2", "--ntasks=3", "--distribution=cyclic")
    found = places(cluster.run(*step, *PLACE, env={"WORLD_SIZE": "3"}))
    assert found == [[[0, 3, 0, 2], 2, 2, True], [[1, 3, 0, 1], 2, 1, False], [[2, 3, 1, 2], 2, 2, False]]


@pytest.mark.parametrize(
    "launcher", [("srun", "--ntasks=1"), ("salloc", "--nodes=2", "--ntasks-per-node=2")], ids=lambda c: c[0]
)
def test_a_lone_process_starts_its_own_ranks(cluster, launcher):
    assert places(cluster.run(*launcher, *PLACE, "trainer.devices=3")) == [[None, 1, 3, True]]


def test_so_does_one_in_a_batch_script(cluster, checkout):
    job = cluster.submit(
        "--nodes=2", "--ntasks=4", f"--wrap={' '.join(PLACE)} trainer.devices=3", cwd=checkout
    )
    assert job.finish() == ("COMPLETED", 0, 0), job.log
    assert json.loads(job.log) == [None, 1, 3, True]


def test_under_torchrun_its_ranks_count_and_not_the_tasks(cluster):
    # torchrun's store listens on every interface, of which this cluster has only loopback.
    torchrun = '"$0" -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID --nproc-per-node=2 "$@"'
    command = ("sh", "-c", torchrun, sys.executable, "--master-addr=127.0.0.1", *PLACE[1:])
    assert places(cluster.run("srun", "--nodes=2", *command, "trainer.num_nodes=2")) == FOUR_RANKS


@pytest.mark.parametrize(
    ("options", "setting", "nodes", "message"),
    [
        ("-N2 --ntasks-per-node=2", "trainer.devices=4", 2, "=4, but SLURM's tasks per node are 2,"),
        ("-N2 -n3", "trainer.devices=2", 2, "trainer.devices=2, but SLURM's tasks per node are 1 or 2,"),
        ("-N1 -n2", "trainer.num_nodes=2", 1, "trainer.num_nodes=2, but SLURM started tasks on 1 node."),
        ("-n1", "trainer.num_nodes=2", 1, "trainer.num_nodes=2, but this process was started alone"),
        ("-N2", "model.tensor_model_parallel_size=4", 2, "task count of 2 is not a multiple of the 4 ranks"),
    ],
)
def test_counts_that_disagree_are_named_once_a_node(cluster, checkout, options, setting, nodes, message):
    found = errors(cluster.run("srun", *options.split(), sys.executable, "train.py", setting, cwd=checkout))
    assert [message in line for line in found] == [True] * nodes, found
    assert not (checkout / "runs").exists()


def test_more_tasks_than_gpus_are_refused(cluster):
    (error,) = errors(cluster.run("srun", "--nodes=1", "--ntasks=2", "--gpus-per-node=1", *PLACE))
    assert "2 tasks on this node, which need a GPU each, and it shows 1" in error
