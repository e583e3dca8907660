"""An independent oracle for Muon, in float64 and through an SVD, and small jobs to hold against it."""

import math

import torch

from nemo_optim import DistributedMuon
from tests.support import replicas
from tests.support.oracle import Oracle, close, gradient, master_of
from tests.support.targets import CPU

TOLERANCE = 1e-4
"""Of the largest change that the oracle has made to a matrix."""


def orthogonalized(matrix, group):
    """The iteration is an odd polynomial, so it acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix / max(matrix.norm(), group["eps"]), full_matrices=False)
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        values = a * values + b * values**3 + c * values**5
    rows, columns = matrix.shape
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns)) * (left * values) @ right
    return math.sqrt(max(1, rows / columns)) * (left * values) @ right


def muon_update(direction, group):
    dim, update = group["split_dim"], torch.zeros_like(direction)
    pattern = [part for part, size in enumerate(group["split_sizes"] or [1]) for _ in range(size)]
    part_of = torch.tensor([pattern[index % len(pattern)] for index in range(direction.size(dim))])
    for part in set(pattern):
        indices = (part_of == part).nonzero().flatten()
        update.index_copy_(dim, indices, orthogonalized(direction.index_select(dim, indices), group))
    return update


class MuonOracle(Oracle):
    """Steps the groups with `use_muon` itself, and leaves the others to torch's Adam."""

    def __init__(self, optimizer, max_norm=0.0):
        super().__init__(optimizer, max_norm)
        self.momenta, self.steps, self.moved = {}, {}, {}

    def update(self):
        for group in self.subject.param_groups:
            for param in group["params"] if group["use_muon"] else ():
                if (copy := self.copies[param]).grad is None or not copy.numel():
                    continue
                beta, lr, grad, copy.grad = group["momentum"], float(group["lr"]), copy.grad, None
                average = self.momenta[param] = beta * self.momenta.get(param, 0) + (1 - beta) * grad
                direction = (1 - beta) * grad + beta * average if group["nesterov"] else average
                change = lr * (muon_update(direction, group) + group["weight_decay"] * copy)
                copy -= change
                self.steps[param] = self.steps.get(param, 0) + 1
                self.moved[param] = self.moved.get(param, 0) + change
        super().update()

    def check_param(self, param, state):
        if param not in self.momenta:
            return super().check_param(param, state)
        assert state.keys() - {"master", "remainder"} == {"step", "momentum_buffer"}
        assert (float(state["step"]), state["momentum_buffer"].dtype) == (self.steps[param], torch.float32)
        close(state["momentum_buffer"], self.momenta[param])
        assert self.error(param, state) <= TOLERANCE
        self.check_rounding(param, state)

    def error(self, param, state):
        difference = master_of(param, state).cpu() - self.copies[param]
        return float(difference.abs().max() / self.moved[param].abs().max().clamp(min=1e-3))


def by_shape(params, **options):
    """A group for the matrices, with these options, and one for the rest."""
    params = list(params)
    return [
        {"params": [param for param in params if param.dim() == 2], "use_muon": True, **options},
        {"params": [param for param in params if param.dim() != 2], "use_muon": False},
    ]


def muon(groups, **options):
    defaults = {"lr": 0.1, "ns_dtype": "fp32", "bucket_cap_mb": replicas.TINY_BUCKETS}
    return DistributedMuon(groups, **defaults | options)


def mixed_params(dtype=torch.float32, target=CPU):
    """Two matrices of one shape, a tall one, a square one, and what Adam takes."""
    return target.params((6, 20), (6, 20), (24, 5), (8, 8), 150, (2, 3, 4), dtype=dtype)


class Job(replicas.Job):
    def __init__(self, params, groups=None, **options):
        self.params, self.optimizer = params, muon(groups or by_shape(params), **options)
        self.oracle = MuonOracle(self.optimizer, options.get("max_norm", 0.0))

    def step_on_grads(self):
        """Step both on what the parameters hold."""
        self.step({param: gradient(param) for param in self.params})
