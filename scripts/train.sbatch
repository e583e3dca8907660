#!/usr/bin/env bash
# Train under SLURM, one task per rank. From the top of the checkout:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 \
#     scripts/train.sbatch model=gpt2_small optim=distributed_fused_adam data.path=book.txt
#
# Options before this file's name go to sbatch and win over those below. What follows it goes to train.py.
# Before the time limit the ranks save, and the job requeues itself and resumes. See docs/slurm.md.
#
#SBATCH --job-name=nemo-optim
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

say() { echo "train.sbatch: $*" >&2; }

if [[ -z ${SLURM_JOB_ID:-} || ! -f train.py ]]; then
    say "submit this file with sbatch, from the folder that holds train.py or with --chdir."
    exit 1
fi
if [[ -z ${PYTHON:-} ]]; then
    if [[ -x .venv/bin/python ]]; then PYTHON=$PWD/.venv/bin/python; else PYTHON=python; fi
fi
max_restarts=${MAX_RESTARTS:-100}
if [[ ! $max_restarts =~ ^(0|[1-9][0-9]*)$ ]]; then
    say "MAX_RESTARTS=$max_restarts is not a count."
    exit 1
fi
read -ra options <<<"${SRUN_OPTIONS:-}"
# Since SLURM 22.05, srun does not inherit this from sbatch.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || options=("--cpus-per-task=$SLURM_CPUS_PER_TASK" "${options[@]}")

# NCCL needs each task to see all of the job's GPUs on its node, so srun must not inherit a binding.
# --gpu-bind=none is only for the requests that cannot be unset: with it, SLURM 22.05 leaves
# CUDA_VISIBLE_DEVICES unset, and the tasks may then see other jobs' GPUs.
unset SLURM_GPUS_PER_TASK SLURM_GPU_BIND SLURM_TRES_BIND
if [[ -n ${SLURM_NTASKS_PER_GPU:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]]; then
    options=(--gpu-bind=none "${options[@]}")
fi

step='' warned='' cancelled=''
trap 'warned=1; [[ -z $step ]] || kill -USR1 "$step" 2>/dev/null' USR1 # srun passes it on to every task.
trap 'cancelled=1' TERM

# A node's name in SLURM need not be a host name, and a container has no scontrol to look up its address.
if [[ -z ${MASTER_ADDR:-} ]]; then
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    export MASTER_ADDR
fi

# Ranks that have saved exit with 138, which must not get the others killed. --wait ends those that a failed
# rank leaves waiting.
status=138
if [[ -z $warned$cancelled ]]; then
    srun --kill-on-bad-exit=0 --wait=60 "${options[@]}" "$PYTHON" train.py "$@" &
    step=$!
    # A trap cuts `wait` short. Once the step has gone, waiting again gives its own status.
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done
    wait "$step"
    status=$?
fi

if [[ -n $cancelled || $status != 138 ]]; then
    exit "$status"
fi
if ((${SLURM_RESTART_COUNT:-0} >= max_restarts)); then
    say "not requeueing: the job has reached MAX_RESTARTS=$max_restarts."
    exit "$status"
fi
say "requeueing job $SLURM_JOB_ID"
scontrol requeue "$SLURM_JOB_ID"
