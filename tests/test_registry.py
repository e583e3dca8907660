"""Our optimizers inside NeMo's real registry, schedulers and `ModelPT`."""

import os
from unittest import mock

import pytest
import torch

if os.environ.get("CI") != "true":
    pytest.importorskip("nemo")

import lightning.pytorch as pl
from nemo.core import ModelPT
from nemo.core.config.optimizers import AVAILABLE_OPTIMIZER_PARAMS, OptimizerParams
from nemo.core.optim.lr_scheduler import AVAILABLE_SCHEDULERS, get_scheduler
from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS, get_optimizer, parse_optimizer_args
from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError

from nemo_optim import DistributedFusedAdam, DistributedMuon, MegatronFusedAdam, register
from nemo_optim.registry import OPTIMIZERS


@pytest.fixture(autouse=True)
def registry_without_our_names():
    with mock.patch.dict(AVAILABLE_OPTIMIZERS), mock.patch.dict(AVAILABLE_OPTIMIZER_PARAMS):
        for name in OPTIMIZERS:
            AVAILABLE_OPTIMIZERS.pop(name, None)
        yield


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_builds_from_parameters_and_a_learning_rate_after_repeated_registration(name):
    before = dict(AVAILABLE_OPTIMIZERS)
    register()
    register()
    assert {**before, **OPTIMIZERS} == AVAILABLE_OPTIMIZERS
    weight = torch.ones(3, requires_grad=True)
    optimizer = get_optimizer(name)([weight], lr=0.1, weight_decay=0.0)
    weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(weight, torch.full((3,), 0.9))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_earlier_holder_of_the_name_moves_to_a_prefix(name):
    # What NeMo does on import where apex is installed, with a class that needs no CUDA.
    AVAILABLE_OPTIMIZERS[name] = torch.optim.NAdam
    register()
    register()
    assert get_optimizer(name).func is OPTIMIZERS[name]
    assert get_optimizer("other_muon" if name == "muon" else f"apex_{name}").func is torch.optim.NAdam


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("params", ["auto", "{}_params"])
def test_parameter_dataclass(name, params):
    register()
    params = params.format(OPTIMIZERS[name].__name__)
    assert issubclass(AVAILABLE_OPTIMIZER_PARAMS[f"{name}_params"], OptimizerParams)
    block = {"name": params, "params": {"max_norm": 0.5, "betas": [0.8, 0.9]}}
    options = parse_optimizer_args(name, block)
    optimizer = get_optimizer(name, **options)([torch.ones(1, requires_grad=True)])
    assert optimizer.max_norm == 0.5
    assert tuple(optimizer.param_groups[0]["betas"]) == (0.8, 0.9)
    assert optimizer.param_groups[0]["eps"] == 1e-8
    with pytest.raises(ConfigKeyError, match="max_nrom"):
        parse_optimizer_args(name, {"name": params, "params": {"max_nrom": 1}})


class Regression(ModelPT):
    def __init__(self, cfg, trainer):
        super().__init__(cfg, trainer)
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch, index):
        return (self.layer(batch) - 3).square().mean()

    def setup_training_data(self, config):
        self._train_dl = torch.utils.data.DataLoader(torch.linspace(-1, 1, 32).view(8, 4), batch_size=8)

    def setup_validation_data(self, config):
        raise NotImplementedError

    @classmethod
    def list_available_models(cls):
        return []


def fit(optim, max_steps, *, clip=None, resume=None, stop_at=None):
    recipe = OmegaConf.create({"trainer": {"gradient_clip_val": 0.25}, "model": {"optim": optim}})
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=max_steps,
        max_epochs=stop_at,  # An epoch is one step. Unlike max_steps, this leaves the schedule alone.
        gradient_clip_val=clip,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Regression(recipe.model, trainer)
    model.setup_training_data(None)
    trainer.fit(model, ckpt_path=resume)
    return model


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:You passed in a `val_dataloader`")
def test_model_pt_trains_and_resumes_with_the_stable_diffusion_block(tmp_path):
    register()
    # The recipe's rate is raised, so that a few steps of its long warm-up move the weights.
    sched = {"name": "WarmupHoldPolicy", "warmup_steps": 10000, "hold_steps": 1e13}
    shared = {"lr": 100.0, "weight_decay": 0.01, "betas": [0.9, 0.999], "sched": sched}
    block = {
        "name": "megatron_fused_adam",
        "capturable": True,
        "master_weights": True,
        "max_norm": "${trainer.gradient_clip_val}",
        **shared,
    }
    ours = fit(block, 8)
    assert type(ours._optimizer) is MegatronFusedAdam
    assert ours._optimizer.last_step.grad_norm > ours._optimizer.max_norm == 0.25
    theirs = fit({"name": "adamw", **shared}, 8, clip=0.25)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    fit(block, 4).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(block, 8, resume=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:You passed in a `val_dataloader`")
@pytest.mark.filterwarnings("ignore:use_muon is not set")
def test_model_pt_trains_and_resumes_with_a_muon_block(tmp_path):
    register()
    block = {"name": "muon", "lr": 0.05, "momentum": 0.9, "betas": [0.9, 0.95], "max_norm": 0.25}
    block["ns_coefficients"] = [3.4445, -4.775, 2.0315]
    with pytest.warns(UserWarning, match=r"go to Muon: 1 of \(2, 4\)"):
        ours = fit(block, 4)
    fit(block, 2).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(block, 4, resume=tmp_path / "half.ckpt")
    assert type(ours._optimizer) is DistributedMuon
    state = torch.load(tmp_path / "half.ckpt", weights_only=False)["optimizer_states"][0]["state"]
    assert ["momentum_buffer" in entry for entry in state.values()] == [True, False]
    assert (ours.layer.bias - Regression(ours.cfg, None).layer.bias).min() > 0.1
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)


FOUR_FLAGS = dict.fromkeys(
    ("overlap_grad_sync", "overlap_param_sync", "contiguous_grad_buffer", "contiguous_param_buffer"), True
)
DISTRIBUTED_BLOCKS = {
    "GPT-3 5B": (
        {"bucket_cap_mb": 400, **FOUR_FLAGS},
        {"name": "CosineAnnealing", "warmup_steps": 115, "constant_steps": 12500, "min_lr": 1.6e-5},
    ),
    "T5 220M": (
        {"eps": 1e-8, "bucket_cap_mb": 200, "overlap_grad_sync": False, "contiguous_grad_buffer": True},
        {"name": "WarmupAnnealing", "warmup_ratio": 0.01, "min_lr": 1e-5, "last_epoch": -1},
    ),
    # MLPerf registers a scheduler of its own, which is not part of NeMo.
    "MLPerf GPT-3": (
        {**FOUR_FLAGS, "grad_sync_dtype": "bf16", "nccl_ub": False, "lock_timeout": None},
        {"name": "CosineAnnealing", "warmup_steps": 2, "constant_steps": 0, "min_lr": 1e-5},
    ),
}


def distributed_block(recipe):
    """The recipe's block, and one for torch's AdamW that means the same."""
    options, sched = DISTRIBUTED_BLOCKS[recipe]
    shared = {"lr": 0.05, "weight_decay": 0.1, "betas": [0.9, 0.95], "sched": sched}
    return {"name": "distributed_fused_adam", **shared, **options}, {"name": "adamw", **shared}


def tolerance(block):
    return {"rtol": 0, "atol": 1e-3 if block.get("grad_sync_dtype") == "bf16" else 1e-6}


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("recipe", DISTRIBUTED_BLOCKS)
def test_model_pt_trains_and_resumes_with_a_distributed_block(tmp_path, recipe):
    register()
    block, adamw = distributed_block(recipe)
    ours = fit(block, 8)
    assert type(ours._optimizer) is DistributedFusedAdam
    torch.testing.assert_close(ours.state_dict(), fit(adamw, 8).state_dict(), **tolerance(block))
    assert (ours.layer.bias - Regression(ours.cfg, None).layer.bias).min() > 0.01

    fit(block, 8, stop_at=4).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = fit(block, 8, resume=tmp_path / "half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)


def follow_block(block, rank=0, ranks=1):
    """Eight steps on this rank's share of a batch, with the optimizer and schedule that NeMo builds."""
    register()
    model = Regression(OmegaConf.create(), None)
    model.setup_optimization({**block, "sched": {**block["sched"], "max_steps": 8}})
    for _ in range(8):
        model._optimizer.zero_grad()
        model.training_step(torch.linspace(-1, 2, 32).view(8, 4)[rank::ranks], 0).backward()
        model._optimizer.step()
        model._scheduler["scheduler"].step()
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def follow_block_on_a_rank(block):
    return follow_block(block, torch.distributed.get_rank(), torch.distributed.get_world_size())


@pytest.mark.parametrize("recipe", DISTRIBUTED_BLOCKS)
def test_a_distributed_block_on_two_ranks_follows_adamw(ranks, recipe):
    block, adamw = distributed_block(recipe)
    for weights in ranks.run(2, follow_block_on_a_rank, block):
        torch.testing.assert_close(weights, follow_block(adamw), **tolerance(block))


def follow_schedule(make_optimizer, name, options):
    """Ten steps of two groups with different learning rates. Returns those at each step, and the weights."""
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    optimizer = make_optimizer([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.03}], lr=0.1)
    scheduler = get_scheduler(name, max_steps=8, **options)(optimizer)
    lrs = []
    for _ in range(10):
        lrs.append([float(group["lr"]) for group in optimizer.param_groups])
        optimizer.zero_grad()
        sum(weight.square().sum() for weight in weights).backward()
        optimizer.step()
        scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
    return torch.tensor(lrs), torch.cat(weights)


SCHEDULER_OPTIONS = {
    "WarmupHoldPolicy": {"warmup_steps": 2, "hold_steps": 3},
    "NoamAnnealing": {"warmup_steps": 2, "d_model": 4},
    "T5InverseSquareRootAnnealing": {"constant_steps": 2},
    "StepLR": {"step_size": 3},
    "ExponentialLR": {"gamma": 0.5},
    "ReduceLROnPlateau": {"patience": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3},
}


def capturable(groups, lr):
    return MegatronFusedAdam(groups, lr=lr, capturable=True)


@pytest.mark.parametrize("name", AVAILABLE_SCHEDULERS)
def test_every_scheduler_drives_a_capturable_optimizer_as_it_does_torch_adam(name):
    options = SCHEDULER_OPTIONS.get(name, {"warmup_steps": 2, "min_lr": 1e-3})
    ours = follow_schedule(capturable, name, options)
    torch.testing.assert_close(ours, follow_schedule(torch.optim.Adam, name, options))


def test_cosine_with_constant_steps_starts_at_zero_and_gives_all_groups_one_learning_rate():
    options = {"warmup_steps": 2, "constant_steps": 2, "min_lr": 1e-3}
    lrs, weights = follow_schedule(capturable, "CosineAnnealing", options)
    torch.testing.assert_close(lrs[:3], torch.tensor([[0.0, 0.0], [0.05, 0.05], [0.1, 0.1]]))
    torch.testing.assert_close(weights, follow_schedule(torch.optim.Adam, "CosineAnnealing", options)[1])
