"""Runs the trainer's command line on the pool of ranks, and watches for host synchronizations."""

import io
import os
import sys
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from unittest.mock import patch

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nemo_optim.training import main
from nemo_optim.training.launch.log_filters import import_quietly
from nemo_optim.training.launch.world import World
from tests.support.simulated_cuda import current


@dataclass
class Observed:
    out: str = ""
    step_syncs: list = field(default_factory=list)
    """From the start of each of the trainer's steps to the start of the next."""
    optimizer_syncs: list = field(default_factory=list)
    launches: Counter = field(default_factory=Counter)


def run_main(arguments, store_file):
    """Call `main` as a launcher's rank would. It makes its own process group, so the pool's is closed."""
    import_quietly()
    rank, size, observed = dist.get_rank(), dist.get_world_size(), Observed()
    dist.barrier()
    dist.destroy_process_group()
    world = World(rank, size, rank, size, store_file) if size > 1 else None
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(patch.object(sys, "argv", ["train.py", *arguments]))
        stack.enter_context(patch.object(main, "read_world", lambda: world))
        stack.enter_context(patch.object(main, "is_first_rank", lambda: rank == 0))
        out = stack.enter_context(redirect_stdout(io.StringIO()))
        # The simulated device multiplies 16-bit matrices with the CPU's slow kernels, so the CPU must too.
        stack.enter_context(patch("nemo_optim.training.models.compat.SLOW_ON_CPU", ()))
        if current():
            _watch(stack, observed)
        main.main()
    observed.out = out.getvalue()
    return observed


def _watch(stack, observed):
    from nemo_optim.training.trainer import Trainer

    cuda, real_step = current(), Trainer.step
    in_step, in_optimizer = stack.enter_context(ExitStack()), stack.enter_context(ExitStack())
    observed.launches = cuda.launches

    def step(trainer):
        in_step.close()
        observed.step_syncs.append(in_step.enter_context(cuda.count_syncs()))
        return real_step(trainer)

    def before_optimizer(*_):
        if observed.step_syncs:  # Before the first step, a throwaway optimizer tries the schedule out.
            observed.optimizer_syncs.append(in_optimizer.enter_context(cuda.count_syncs()))

    stack.enter_context(patch.object(Trainer, "step", step))
    stack.enter_context(register_optimizer_step_pre_hook(before_optimizer))
    stack.enter_context(register_optimizer_step_post_hook(lambda *_: in_optimizer.close()))
