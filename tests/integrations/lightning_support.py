"""A small model, a Trainer for the processes of the `ranks` fixture, and the plain loop to compare with."""

import copy
import math
import os
import re
import warnings
from contextlib import chdir, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors import callback_connector
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam
from nemo_optim.integrations.lightning import FusedPrecision, Zero2Strategy
from tests.support.muon import by_shape, muon

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]
ADAM = {"lr": 0.01, "weight_decay": 0.1}
OPTIMIZERS = {
    "fused": partial(MegatronFusedAdam, **ADAM),
    "sharded": partial(DistributedFusedAdam, **ADAM, bucket_cap_mb=0.001),  # which cuts through weights
    "torch": partial(torch.optim.AdamW, **ADAM),
}
SCALE = 256.0
# Each new Trainer would scan all installed packages again, which takes as long as its whole run.
_installed_callbacks = cache(callback_connector._load_external_callbacks)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def network():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(12, 30), torch.nn.Tanh(), torch.nn.Linear(30, 3))


def batches(count, overflow=None, where=None):
    """This rank's rows. In the batch `overflow`, the last rank's loss is multiplied by infinity."""
    rank, size = where or place()
    rows = torch.randn(count, 6, 12, generator=torch.Generator().manual_seed(2))[:, rank::size]
    return [
        (part, torch.tensor(math.inf if index == overflow and rank == size - 1 else 1.0))
        for index, part in enumerate(rows)
    ]


def loader(count, overflow=None):
    return DataLoader(batches(count, overflow), batch_size=None)


def loss_of(net, batch):
    return (net(batch[0]).float() - 2).square().mean() * batch[1].float()


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


class Model(pl.LightningModule):
    def __init__(self, kind="fused", interval="step", **options):
        super().__init__()
        self.net, self.kind, self.interval, self.options = network(), kind, interval, options
        self.norms = []

    def training_step(self, batch, index):
        return loss_of(self.net, batch)

    def validation_step(self, batch, index):
        self.log("val_loss", loss_of(self.net, batch), sync_dist=True, batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        if self.kind == "muon":
            optimizer = muon(by_shape(self.parameters()), **ADAM, **self.options)
        else:
            optimizer = OPTIMIZERS[self.kind](self.parameters(), **self.options)
        return [optimizer], [{"scheduler": halving(optimizer), "interval": self.interval}]

    def on_train_batch_start(self, batch, index):
        self.steps_before = self.global_step

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step > self.steps_before:
            last = self.trainer.optimizers[0].last_step
            self.norms.append(None if last.skipped else float(last.grad_norm))


@contextmanager
def tidy():
    """Tell the process its rank, as torchrun would, and undo what Lightning leaves behind in it."""
    threads = torch.get_num_threads()
    told = dict.fromkeys(("RANK", "LOCAL_RANK"), str(place()[0])) if dist.is_initialized() else {}
    with mock.patch.dict(os.environ, told), warnings.catch_warnings():
        warnings.simplefilter("ignore", pl.utilities.warnings.PossibleUserWarning)
        try:
            yield
        finally:
            rank_zero_only.rank = 0
            torch.set_num_threads(threads)


def plugin(precision, **scaling):
    scaler = GradScaler("cpu", init_scale=SCALE, **scaling) if precision.startswith("16") else None
    return FusedPrecision(precision, scaler)


def trainer(precision="32-true", strategy=None, **options):
    """`strategy` is "ddp", "zero2", the options of a Zero2Strategy, or a strategy."""
    if isinstance(strategy, Strategy):
        options["strategy"] = strategy
    elif strategy is not None:
        kind = DDPStrategy if strategy == "ddp" else Zero2Strategy
        own = strategy if isinstance(strategy, dict) else {}
        options["strategy"] = kind(**own)
    if precision is not None:
        options["plugins"] = plugin(precision) if isinstance(precision, str) else precision
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {
        "accelerator": "cpu",
        "devices": place()[1],
        "max_epochs": 1,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": "callbacks" in options
        and any(isinstance(callback, pl.callbacks.Checkpoint) for callback in options["callbacks"]),
    }
    with mock.patch.object(callback_connector, "_load_external_callbacks", _installed_callbacks):
        return pl.Trainer(**quiet | defaults | options)


def outcome(fitted):
    """Collective. All that a resumed run must repeat."""
    checkpoint = {"optimizer_states": [optimizer.state_dict() for optimizer in fitted.optimizers]}
    fitted.precision_plugin.on_save_checkpoint(checkpoint)
    saved = checkpoint["optimizer_states"]
    return copy.deepcopy(
        {
            "weights": dict(fitted.lightning_module.state_dict()),
            "state": [dict(sorted(state["state"].items())) for state in saved],
            "lr": [state["param_groups"][0]["lr"] for state in saved],
            "scale": fitted.scaler.get_scale() if fitted.scaler else 1.0,
        }
    )


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class PlainLoop:
    """torch's AdamW and clip on float64 masters. One process plays every rank, and uses no code of ours."""

    def __init__(self, precision, count, overflow=None, *, window=1, clip=None, value=None, **options):
        self.precision, self.norms = precision, []
        self.dtype = {"bf16-true": torch.bfloat16, "16-true": torch.float16}.get(precision, torch.float32)
        self.scale = SCALE if precision.startswith("16") else 1.0
        self.net = network().to(self.dtype)
        self.masters = [param.detach().double() for param in self.net.parameters()]
        self.adam = OPTIMIZERS["torch"](self.masters)
        size = place()[1]
        data = [batches(count, overflow, (rank, size)) for rank in range(size)]
        for start in range(0, count, window):
            chosen = [i for i in range(start, min(start + window, count)) if i not in options.get("omit", ())]
            parts = [[self._gradients(rows[i], window) for i in chosen] for rows in data]
            if not chosen:
                self.norms.append(None)
                continue
            for index, master in enumerate(self.masters):
                # DDP and `.grad` add up in the weights' dtype. The sharded optimizer does so in fp32.
                dtype = torch.float64 if options.get("sharded") else self.dtype
                total = sum(sum(grads[index].to(dtype) for grads in part) / size for part in parts)
                master.grad = total.double() / self.scale
            self._step(clip, value)

    def _gradients(self, batch, window):
        low = torch.float16 if self.precision == "16-mixed" else torch.bfloat16
        with torch.autocast("cpu", low) if self.precision.endswith("mixed") else nullcontext():
            loss = loss_of(self.net, [item.to(self.dtype) for item in batch]) / window
        return torch.autograd.grad(loss * self.scale, list(self.net.parameters()))

    def _step(self, clip, value):
        norm = float(torch.nn.utils.clip_grad_norm_(self.masters, clip or math.inf))
        self.norms.append(norm if math.isfinite(norm) else None)
        if not math.isfinite(norm):
            self.scale /= 2 if self.precision.startswith("16") else 1
            return
        if value:
            torch.nn.utils.clip_grad_value_(self.masters, value)
        self.adam.step()
        self.adam.param_groups[0]["lr"] /= 2
        for param, master in zip(self.net.parameters(), self.masters, strict=True):
            param.data.copy_(master)

    def check(self, fitted, tolerance=2e-5):
        found, norms = outcome(fitted), fitted.lightning_module.norms
        assert [norm is None for norm in norms] == [norm is None for norm in self.norms]
        taken = [[norm for norm in side if norm is not None] for side in (norms, self.norms)]
        torch.testing.assert_close(*taken, rtol=tolerance, atol=0)
        assert (found["lr"], found["scale"]) == ([self.adam.param_groups[0]["lr"]], self.scale)
        assert len(found["state"][0]) == len(self.masters)
        for state, master in zip(found["state"][0].values(), self.masters, strict=True):
            wanted = self.adam.state[master]
            assert (float(state["step"]), state["exp_avg"].dtype) == (len(taken[1]), torch.float32)
            margin = tolerance * float(wanted["exp_avg"].abs().max())
            torch.testing.assert_close(state["exp_avg"].double(), wanted["exp_avg"], rtol=0, atol=margin)
        torch.testing.assert_close(list(found["weights"].values()), list(self.net.state_dict().values()))


@tidy()
def run_example(heading, folder):
    """Run the code under a heading of docs/lightning.md, after the model at the top."""
    sections = (Path(__file__).parents[2] / "docs" / "lightning.md").read_text().split("\n## ")
    blocks = {s.partition("\n")[0]: re.findall(r"```python\n(.*?)```", s, re.DOTALL) for s in sections}
    names = {"__name__": "example"}
    with chdir(folder):
        for code in blocks["# Lightning and NeMo"] + blocks[heading]:
            exec(code, names)
    fitted = names["trainer"]
    return (
        type(fitted.optimizers[0]).__name__,
        fitted.global_step,
        float(fitted.optimizers[0].last_step.grad_norm),
    )
