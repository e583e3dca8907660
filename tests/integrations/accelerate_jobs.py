"""A small model trained under the real Accelerate, whole or tensor-parallel, and by a plain loop."""

import math
import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam, MixedPrecisionOptimizer
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from tests.support.muon import by_shape, muon
from tests.support.replicas import TINY_BUCKETS, world

KINDS = ["fused", "distributed", "torch"]
ADAM = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
WINDOW, BATCH, MICRO_BATCHES, LIMIT, GAMMA = 4, 2, 10, 0.25, 0.9
SPLIT_ALONG = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


@contextmanager
def launched():
    """The environment that a launcher gives a rank. Accelerate's singletons go when it ends."""
    rank, size = world()
    names = (
        {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size} if size > 1 else {}
    )
    with patch.dict(os.environ, {name: str(value) for name, value in names.items()}, OMP_NUM_THREADS="1"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


class Summed(torch.autograd.Function):
    """A sum over ranks that each go on to a part of the loss."""

    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group, tensor = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(ctx, grad):
        return Summed.apply(grad, ctx.group), None


class Block(nn.Module):
    """A transformer's MLP. With a group, its matrices are split, and the rest sees a part of the sequence."""

    def __init__(self, group=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 15), nn.Linear(15, 8, bias=False)
        self.bias, self.group = nn.Parameter(torch.randn(8)), group
        for name, param in self.named_parameters() if group else ():
            param.data = part_of(name, param.data, group).clone()
            setattr(param, "tensor_model_parallel" if name in SPLIT_ALONG else "sequence_parallel", True)

    def forward(self, inputs, targets):
        inputs = inputs.to(self.bias.dtype)
        if self.group is None:
            outputs = self.down(self.up(self.norm(inputs)).tanh()) + self.bias
            return (outputs.float() - targets).square().mean()
        own = torch.arange(inputs.shape[1]).tensor_split(self.group.size())[self.group.rank()]
        gathered = Summed.apply(
            torch.zeros_like(inputs).index_copy(1, own, self.norm(inputs[:, own])), self.group
        )
        outputs = Summed.apply(self.down(self.up(gathered).tanh()), self.group)[:, own] + self.bias
        return (outputs.float() - targets[:, own]).square().sum() / targets.numel()


def part_of(name, tensor, group):
    if group is None or name not in SPLIT_ALONG:
        return tensor
    return tensor.tensor_split(group.size(), SPLIT_ALONG[name])[group.rank()]


def samples(replicas):
    generator, shape = torch.Generator().manual_seed(1), (MICRO_BATCHES * BATCH * replicas, 4, 8)
    return TensorDataset(torch.randn(shape, generator=generator), torch.randn(shape, generator=generator))


def build(kind, params, data_group=None, **options):
    if kind == "distributed":
        return DistributedFusedAdam(
            params, process_group=data_group, bucket_cap_mb=TINY_BUCKETS, **ADAM | options
        )
    if kind == "muon":
        return muon(by_shape(params), process_group=data_group, **options)
    if kind == "fused":
        return MegatronFusedAdam(params, **ADAM | options)
    adamw = torch.optim.AdamW(params, **ADAM)
    return MixedPrecisionOptimizer(adamw, **options) if options else adamw


def make_groups(tensor_size, megatron=False):
    """This rank's tensor group, and the groups that the optimizer must be told of."""
    if tensor_size == 1:
        return None, {}, None
    if megatron:
        from megatron.core import parallel_state

        parallel_state.initialize_model_parallel(tensor_size, create_gloo_process_groups=False)
        return parallel_state.get_tensor_model_parallel_group(), {}, None
    grid = torch.arange(dist.get_world_size()).view(-1, tensor_size)
    tensor, data = (dist.new_subgroups_by_enumeration(lines.tolist())[0] for lines in (grid, grid.T))
    return tensor, {"model_parallel_group": tensor}, data


class Job:
    """What a user writes. Each epoch has windows of 4, 4 and 2 micro-batches."""

    def __init__(self, kind, groups=(None, {}, None), scaler=None, dtype=torch.float32, seed=0, **options):
        self.group, told, data = groups
        self.replicas = world()[1] // (self.group.size() if self.group else 1)
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, **options)
        # Only the first replica starts from the right weights.
        self.block = Block(self.group, seed + world()[0] * self.replicas // world()[1]).to(dtype)
        inner = build(kind, self.block.parameters(), data, **told)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(inner, GAMMA)
        optimizer = AcceleratedOptimizer(
            inner, self.accelerator, scaler=scaler, data_parallel_group=data, bucket_cap_mb=TINY_BUCKETS
        )
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            self.block, optimizer, DataLoader(samples(self.replicas), BATCH), self.schedule
        )
        self.norms, self.returned = [], []

    def epoch(self, overflows=()):
        """In the steps listed, one parameter's gradient is infinite on the last rank."""
        accelerator, optimizer = self.accelerator, self.optimizer
        for batch in self.loader:
            with accelerator.accumulate(self.model):
                loss = self.model(*batch)
                if len(self.norms) in overflows and accelerator.is_last_process:
                    loss = loss + self.block.up.bias[0] * math.inf
                accelerator.backward(loss)
                norm = accelerator.clip_grad_norm_(self.model.parameters(), LIMIT)
                optimizer.step()
                self.scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                assert accelerator.optimizer_step_was_skipped == (len(self.norms) in overflows)
                self.norms.append(optimizer.grad_norm)
                self.returned.append(norm)
        return self

    def check(self, plain, tolerance=1e-5):
        def close(actual, expected):
            atol = tolerance * float(expected.abs().max())
            torch.testing.assert_close(actual, expected, rtol=0, atol=atol, check_dtype=False)

        assert len(self.norms) == len(plain.norms)
        for norm, returned, expected in zip(self.norms, self.returned, plain.norms, strict=True):
            if expected is None:
                assert not norm.isfinite()
                assert not returned.isfinite()
            else:
                assert norm == returned
                close(norm, expected)
        assert self.schedule.get_last_lr() == plain.schedule.get_last_lr()
        state = self.optimizer.state_dict()["state"]
        for index, (name, param) in enumerate(self.block.named_parameters()):
            whole = plain.block.get_parameter(name)
            close(param.detach(), part_of(name, whole.detach(), self.group))
            assert state[index]["step"] == plain.adamw.state[whole]["step"]
            for moment in ("exp_avg", "exp_avg_sq"):
                close(state[index][moment], part_of(name, plain.adamw.state[whole][moment], self.group))


class Plain:
    """The same training by torch alone: one process, the whole model, and the whole of each batch."""

    def __init__(self, replicas, epochs, overflows=(), autocast=None):
        self.block, self.norms = Block().to(torch.float32 if autocast else torch.float64), []
        self.adamw = torch.optim.AdamW(self.block.parameters(), **ADAM)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.adamw, GAMMA)
        batches = list(DataLoader(samples(replicas), BATCH * replicas))
        for start in list(range(0, MICRO_BATCHES, WINDOW)) * epochs:
            if len(self.norms) in overflows:
                self.norms.append(None)
                continue
            self.adamw.zero_grad()
            for batch in batches[start : start + WINDOW]:
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = self.block(*batch)
                (loss / WINDOW).backward()
            self.norms.append(nn.utils.clip_grad_norm_(self.block.parameters(), LIMIT))
            self.adamw.step()
            for _ in range(replicas):  # as Accelerate counts
                self.schedule.step()
        assert max(norm for norm in self.norms if norm) > 2 * LIMIT
