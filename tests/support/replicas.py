"""Data-parallel jobs in which every rank knows every rank's gradients, and so can run the oracle."""

import random

import torch
import torch.distributed as dist

from nemo_optim import DistributedFusedAdam
from tests.support.oracle import Oracle
from tests.support.targets import assert_same

TINY_BUCKETS = 400 / 2**20


def world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sharded(params, **options):
    return DistributedFusedAdam(params, **{"lr": 1e-2, "bucket_cap_mb": TINY_BUCKETS} | options)


def draw(param, *seed):
    """Multiples of 1/8 so few that their sums are exact in any dtype."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**63)
    return torch.randint(-8, 9, param.shape, generator=generator) / 8


def backward(params, seed, scale=1.0, uses=lambda rank, index: True):
    """A real backward pass, in another order on each rank. Returns the mean gradient over the ranks."""
    rank, size = world()
    live = [(index, param) for index, param in enumerate(params) if param.requires_grad]
    random.Random(seed * size + rank).shuffle(live)
    terms = [(p * draw(p, seed, rank, index).to(p)).float().sum() for index, p in live if uses(rank, index)]
    if terms:
        (sum(terms) * scale).backward()
    grads = {
        p: [draw(p, seed, r, index).double() for r in range(size) if uses(r, index)] for index, p in live
    }
    return {param: sum(parts) / size for param, parts in grads.items() if parts}


def assert_replicas_equal(params, group=None):
    if world()[1] > 1:
        copies = [None] * dist.get_world_size(group)
        dist.all_gather_object(copies, [param.detach().cpu() for param in params], group)
        assert_same(copies, [copies[0]] * len(copies))


class Job:
    def __init__(self, params, groups=None, **options):
        self.params, self.optimizer = params, sharded(groups or params, **options)
        self.oracle = Oracle(self.optimizer, options.get("max_norm", 0.0))

    def step(self, grads, step=None):
        """Step both on gradients that `backward` has made, and compare."""
        self.oracle.step(gradient=grads.get)
        (step or self.optimizer.step)()
        self.optimizer.zero_grad()
        assert_replicas_equal(self.params)
        self.oracle.check()

    def run(self, seeds, **options):
        for seed in seeds:
            self.step(backward(self.params, seed, **options))
        return self
