"""Random sequences of everything that a training loop does to an optimizer, against AdamW in float64."""

import io
import math
import random
from contextlib import nullcontext

import pytest
import torch

from nemo_optim import GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from nemo_optim.parallel import reduce_data_parallel_grads
from tests.support.oracle import Oracle
from tests.support.replicas import assert_replicas_equal, backward, sharded, world
from tests.support.targets import CPU, FLOATS

SETTINGS = {"lr": 1e-2, "weight_decay": 0.1}
SCALERS = {"none": None, "ours": GradScaler, "torch's": torch.amp.GradScaler}
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:unscale_.. on fp16")


class Loop:
    """Every rank draws the same actions. The gradients are multiples of 1/8, so that all sums are exact."""

    def __init__(self, kind, seed):
        self.kind, self.pick = kind, random.Random(seed)
        self.params = [self.new_param() for _ in range(4)]
        self.own_limit = self.pick.choice([0.0, 0.0, 2.0])
        self.scaler_class = SCALERS[self.pick.choice(list(SCALERS))]
        self.optimizer, self.scaler = self.build([{"params": self.params[:2]}, {"params": self.params[2:]}])
        self.oracle = Oracle(self.optimizer)

    def new_param(self):
        # No scalars: where terms cancel, the oracle measures the error against the largest element.
        shape = self.pick.choice([(11,), (7, 9), (150,)])
        return CPU.params(shape, dtype=self.pick.choice(FLOATS))[0]

    def build(self, groups):
        scaler = self.scaler_class and self.scaler_class("cpu", init_scale=16.0, growth_interval=3)
        if self.kind == "wrapped":
            return MixedPrecisionOptimizer(torch.optim.AdamW(groups, **SETTINGS), self.own_limit), scaler
        if self.kind == "fused":
            return MegatronFusedAdam(groups, **SETTINGS, max_norm=self.own_limit), scaler
        options = {
            "overlap_grad_sync": self.pick.random() < 0.7,
            "overlap_param_sync": self.pick.random() < 0.5,
        }
        options |= {"distributed_size": self.pick.choice([None, 1])}
        return sharded(groups, **SETTINGS, max_norm=self.own_limit, **options), scaler

    def run(self, steps):
        between = [self.change_a_group, self.add_a_group, self.toggle, self.save_and_load]
        for _ in range(steps):
            for action in self.pick.sample(between, self.pick.randrange(3)):
                action()
            self.take_a_step()

    def edit_a_weight(self, param):
        if param.dtype != torch.bfloat16 or self.kind == "wrapped":  # a remainder outlives an edit by design
            param.detach().add_(4)
            self.oracle.adopt_weights([param])

    def change_a_group(self):
        group = self.pick.choice(self.optimizer.param_groups)
        group.update(lr=self.pick.choice([0.0, 3e-3, 5e-2]), weight_decay=self.pick.choice([0.0, 0.2]))

    def add_a_group(self):
        self.params.append(self.new_param())
        self.optimizer.add_param_group({"params": self.params[-1:], "betas": (0.8, 0.9)})

    def toggle(self):
        """Freeze or unfreeze a parameter. The first always trains."""
        param = self.pick.choice(self.params[1:])
        param.requires_grad_(not param.requires_grad)

    def save_and_load(self):
        torch.save(
            [self.optimizer.state_dict(), self.scaler and self.scaler.state_dict()], file := io.BytesIO()
        )
        state, scaler_state = torch.load(io.BytesIO(file.getvalue()))
        self.optimizer, self.scaler = self.build(
            [{"params": g["params"]} for g in self.optimizer.param_groups]
        )
        self.optimizer.load_state_dict(state)
        if self.scaler:
            self.scaler.load_state_dict(scaler_state)
        self.oracle.subject = self.optimizer

    def take_a_step(self):
        grads = self.accumulate()
        # A master catches up with an edited weight at its next update, so edit one that is about to get one.
        if self.pick.random() < 0.3 and grads[self.params[0]].isfinite().all():
            self.edit_a_weight(self.params[0])
        if self.kind != "sharded":
            reduce_data_parallel_grads(self.params)
        self.oracle.max_norm = self.own_limit or self.request_a_clip()
        self.oracle.step(gradient=grads.get)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        assert_replicas_equal(self.params)
        self.oracle.check()

    def accumulate(self):
        pick, total = self.pick, {}
        scale = float(self.scaler.scale(torch.ones(()))) if self.scaler else 1.0
        for _ in range(pick.randint(1, 3)):
            unused = pick.randrange(2), pick.randrange(1, 8)
            with self.maybe_no_sync():
                grads = backward(self.params, pick.randrange(999), scale, lambda *at, u=unused: at != u)
            total |= {param: total.get(param, 0) + grad for param, grad in grads.items()}
        if pick.random() < 0.2:  # an overflow on the last rank alone
            (self.params[0].sum() * (math.inf if world()[0] == world()[1] - 1 else 0)).backward()
            total[self.params[0]] = total[self.params[0]] + math.inf
        return total

    def maybe_no_sync(self):
        if self.kind == "sharded" and self.pick.random() < 0.5:
            return self.optimizer.no_sync(greedy_grad_copy=self.pick.random() < 0.5)
        return nullcontext()

    def request_a_clip(self):
        """As a trainer would, or as a caller of apex's interface would. Returns the limit."""
        limit = self.pick.choice([0.0, 0.5, 3.0])
        if limit and self.kind == "sharded" and self.pick.random() < 0.5:
            if self.scaler:
                self.optimizer.unscale_grads(grad_scaler=self.scaler)
            self.optimizer.clip_grad_norm(limit)
            return limit
        if self.scaler_class is GradScaler and self.pick.random() < 0.5:
            self.scaler.unscale_(self.optimizer)
        self.optimizer.grads.request_clip(limit, "The test")
        return limit


def run_loops(kind, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        try:
            Loop(kind, seed).run(steps=8)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", ["fused", "sharded", "wrapped"])
def test_random_sequences_follow_adamw(ranks, kind, size):
    ranks.run(size, run_loops, kind, range(100 * size, 100 * size + 6))
