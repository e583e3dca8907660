"""Checks the plain torch backend on torch_xla's CPU device. Run it with `make xla`.

Every step is compared with torch's Adam in float64, while the learning rate changes, the loss scale moves and
one step overflows. After the first steps nothing may be compiled, and no operation may leave the device.
"""

import math
import sys
from functools import partial

import torch
import torch_xla
import torch_xla.debug.metrics as metrics
from accelerate import Accelerator, DistributedType, GradScalerKwargs
from accelerate.state import AcceleratorState

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from nemo_optim.optimizers.base import LastStep
from tests.support.oracle import Oracle

STEPS, WARM_UP, OVERFLOW, LIMIT = 12, 2, 6, 0.5
SCALES = [256.0] * 4 + [512.0] * 3 + [256.0] * 4 + [512.0]


class HostCopy:
    """What the oracle looks at, so that its own arithmetic compiles nothing."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.copies = {p: p.detach().cpu() for group in optimizer.param_groups for p in group["params"]}
        self.read_settings()

    def read_settings(self):
        self.param_groups = [
            {**group, "lr": float(group["lr"]), "params": [self.copies[param] for param in group["params"]]}
            for group in self.optimizer.param_groups
        ]

    def read_results(self):
        self.last_step = LastStep(*(value.cpu() for value in self.optimizer.last_step))
        for param, copy in self.copies.items():
            copy.copy_(param.detach().cpu())

    def state_dict(self):
        saved = self.optimizer.state_dict()["state"]
        return {"state": {i: {name: t.cpu() for name, t in entry.items()} for i, entry in saved.items()}}


class Job:
    def __init__(self, dtype, make_optimizer):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 33), torch.nn.Tanh(), torch.nn.Linear(33, 4)
        self.model, self.dtype = torch.nn.Sequential(*layers).to(dtype).to(torch_xla.device()), dtype
        params = list(self.model.parameters())
        self.grads = {}
        for param in params:  # a sharded optimizer takes `.grad` away
            param.register_post_accumulate_grad_hook(lambda p: self.grads.update({p: p.grad}))
        groups = [{"params": params[::2], "weight_decay": 0.1}, {"params": params[1::2], "weight_decay": 0.0}]
        self.optimizer = make_optimizer(groups, lr=1e-2)
        self.scaler = GradScaler("xla", init_scale=SCALES[0], growth_interval=4)

    def loss(self, step):
        inputs, targets = torch.randn(8, 16).to(self.dtype), torch.randn(8, 4)
        if step == OVERFLOW:
            targets[0, 0] = math.inf
        device = torch_xla.device()
        return (self.model(inputs.to(device)).float() - targets.to(device)).square().mean()

    def follow(self, optimizer, take_step):
        """Returns how many graphs each step compiled, and the operations that ran on the host."""
        host = HostCopy(optimizer)
        oracle, compiled, on_host = Oracle(host, LIMIT), [], set()
        for step in range(STEPS):
            assert self.scaler.get_scale() == SCALES[step], f"the scale is wrong at step {step}"
            host.read_settings()
            torch_xla.sync()
            metrics.clear_all()
            take_step(step)
            torch_xla.sync()
            compiled.append((metrics.metric_data("CompileTime") or [0])[0])
            on_host.update(metrics.executed_fallback_ops())
            grads = {copy: self.grads[param].cpu() for param, copy in host.copies.items()}
            oracle.step(SCALES[step], grads.get)
            host.read_results()
            oracle.check()
            assert bool(host.last_step.skipped) == (step == OVERFLOW)
            assert step == OVERFLOW or oracle.norm > LIMIT, "the clip did not take part"
            optimizer.zero_grad()
        return compiled, on_host


def plain_loop(dtype, kind=MegatronFusedAdam, **options):
    """One graph per step, from the forward pass to the scaler's update, with no read on the host."""
    job = Job(dtype, partial(kind, max_norm=LIMIT, **options))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)
    assert job.optimizer.backend == "torch"

    def take_step(step):
        job.scaler.scale(job.loss(step)).backward()
        job.scaler.step(job.optimizer)
        job.scaler.update()
        scheduler.step()

    return job.follow(job.optimizer, take_step)


def accelerated_loop(dtype, mixed_precision="no"):
    AcceleratorState._reset_state(reset_partial_state=True)
    handlers = [GradScalerKwargs(init_scale=SCALES[0], growth_interval=4)]
    accelerator = Accelerator(
        mixed_precision=mixed_precision, gradient_accumulation_steps=2, kwargs_handlers=handlers
    )
    job = Job(dtype, MegatronFusedAdam)
    job.scaler = accelerator.scaler or job.scaler
    assert accelerator.distributed_type == DistributedType.XLA
    optimizer = AcceleratedOptimizer(job.optimizer, accelerator, scaler=job.scaler)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(job.model, optimizer, schedule)

    def take_step(step):
        for _ in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(step))
                accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                optimizer.step()
                scheduler.step()

    compiled, on_host = job.follow(optimizer, take_step)
    assert schedule.last_epoch == STEPS - 1, "the schedule did not wait for the skipped step"
    return compiled, on_host - {"aten::_local_scalar_dense"}  # the scheduler reads step_was_skipped


CASES = {
    "fp32": partial(plain_loop, torch.float32),
    "bf16 with remainders": partial(plain_loop, torch.bfloat16),
    "bf16 with whole masters": partial(plain_loop, torch.bfloat16, store_param_remainders=False),
    "fp16": partial(plain_loop, torch.float16),
    "bf16, DistributedFusedAdam": partial(plain_loop, torch.bfloat16, DistributedFusedAdam),
    "Accelerate, bf16": partial(accelerated_loop, torch.bfloat16),
    "Accelerate, its own fp16": partial(accelerated_loop, torch.float32, "fp16"),
}


def main():
    print(f"torch {torch.__version__}, torch_xla {torch_xla.__version__}. Graphs compiled in each step:")
    failed = False
    for name, case in CASES.items():
        compiled, on_host = case()
        good = compiled[0] > 0 and not any(compiled[WARM_UP:]) and not on_host
        failed |= not good
        print(f"{'ok' if good else 'FAILED':7}{name:28}{compiled}", *sorted(on_host))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
