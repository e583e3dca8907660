"""Whole runs through the command line."""

import math
from importlib.util import find_spec

import pytest
import torch
from nemo.core.optim.optimizers import AVAILABLE_OPTIMIZERS
from omegaconf import OmegaConf

NEED_APEX = {"fused_adam", "lamb", "distributed_fused_adam"}
KEYS = {"step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "tokens_per_second", "consumed_tokens"}
KEYS |= {"tflops", "peak_memory_gib"}


@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_loss_falls(train, tmp_path, precision):
    # Not the built-in text, which differs from one Python to the next.
    (tmp_path / "a.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in list(range(100)) * 5))
    run = train(f"trainer.precision={precision}", "trainer.max_steps=40", "optim.lr=1e-2", "data.path=a.txt")
    assert run.metrics[0]["loss"] == pytest.approx(math.log(256), abs=0.2)
    assert run.metrics[-1]["val_loss"] < 2.5


@pytest.mark.parametrize("name", sorted(AVAILABLE_OPTIMIZERS.keys() - NEED_APEX))
def test_every_optimizer_of_nemo_trains_in_bf16(train, name):
    run = train(f"optim={name}", "trainer.precision=bf16", "trainer.max_steps=30")
    assert run.metrics[-1]["val_loss"] < run.metrics[0]["loss"] - 0.3


@pytest.mark.parametrize(
    "options",
    [[], ["optim.backend=torch"], ["optim.capturable=true"], ["optim=distributed_fused_adam"]],
    ids=str,
)
def test_ours_follows_torch_adamw(train, options):
    ours, theirs = train(*options), train("optim=adamw")
    assert min(ours.column("grad_norm")) > 1, "the clip must be active"
    for key in ("loss", "grad_norm", "lr"):
        assert ours.column(key) == pytest.approx(theirs.column(key), rel=1e-4)


def test_metrics_hold_each_logged_step_once(train):
    run = train("trainer.max_steps=11", "trainer.log_every_n_steps=4", "trainer.val_check_interval=6")
    assert run.column("step") == [1, 4, 6, 8, 11]
    assert [row["step"] for row in run.metrics if "val_loss" in row] == [6, 11]
    assert all(row.keys() - {"val_loss"} == KEYS for row in run.metrics)
    assert "\r" not in run.out
    assert OmegaConf.to_container(OmegaConf.load(run.folder / "config.yaml"))["optim"]["max_norm"] == 1.0


@pytest.mark.parametrize("off", ["trainer.limit_val_batches=0", "data.val_fraction=0"])
def test_validation_can_be_turned_off(train, off):
    assert "val_loss" not in train(off).metrics[-1]


def test_seed_decides_the_run_and_validation_does_not_disturb_it(train):
    dropout = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
    losses = train(*dropout).column("loss")
    assert train(*dropout, "trainer.val_check_interval=2").column("loss") == losses
    for other in ((*dropout, "model.seed=7"), dropout[:1], dropout[1:]):
        assert train(*other).column("loss") != losses


@pytest.mark.parametrize(("precision", "tolerance"), [("32", 1e-5), ("16", 3e-3), ("bf16", 2e-2)])
def test_accumulation_equals_one_large_batch(train, precision, tolerance):
    shared = (f"trainer.precision={precision}", "model.global_batch_size=8")
    whole, parts = train(*shared, "model.micro_batch_size=8"), train(*shared, "model.micro_batch_size=2")
    for key in ("loss", "grad_norm"):
        assert parts.column(key) == pytest.approx(whole.column(key), rel=tolerance)
    assert parts.metrics[-1]["val_loss"] == pytest.approx(whole.metrics[-1]["val_loss"], rel=tolerance)


def test_a_huge_loss_scale_backs_off_and_the_schedule_waits(train):
    fp16 = ("trainer.precision=16", "trainer.gradient_clip_val=0.5", "optim.lr=1e-2", "trainer.max_steps=45")
    run = train(*fp16, "scaler.init_scale=1e9", "scaler.hysteresis=1")
    skips = run.column("skipped").index(False)
    assert skips >= 5
    assert run.column("loss_scale")[: skips + 1] == [1e9 / 2**n for n in range(skips + 1)]
    assert run.column("grad_norm")[:skips] == [None] * skips
    rates = [row["lr"] for row in run.metrics if not row["skipped"]]
    assert rates == train("optim.lr=1e-2", "trainer.max_steps=45").column("lr")[: len(rates)]
    assert run.metrics[-1]["val_loss"] < 4


@pytest.mark.parametrize("name", ["megatron_fused_adam", "adamw"])
def test_stops_when_every_step_overflows_without_a_scaler(train, name):
    run = train(f"optim={name}", "optim.lr=1e30", "trainer.precision=bf16", "trainer.max_steps=500", code=1)
    assert "the last 20 steps all had gradients that are not finite" in run.err
    assert "optim.lr" in run.err
    assert len(run.metrics) < 30
    assert run.metrics[-1]["loss"] is None or run.metrics[-1]["grad_norm"] is None


def test_stops_when_every_step_overflows_at_the_floor(train):
    scaler = ("trainer.precision=16", "scaler.init_scale=8e9", "scaler.min_scale=1e9")
    run = train(*scaler, "trainer.max_steps=500", code=1)
    assert all(run.column("skipped"))
    assert len(run.metrics) < 30
    assert run.column("loss_scale")[-1] == 1e9
    assert run.err.count("warning:") == 2
    assert run.err.count("steps keep being skipped") == 1
    assert "scaler.min_scale" in run.err.partition("error:")[2]


def test_a_run_that_never_took_a_step_fails(train):
    run = train("trainer.precision=16", "scaler.init_scale=1e12", "trainer.max_steps=3", code=1)
    assert "scaler.init_scale" in run.err


def test_equal_limits_clip_once(train):
    # SGD, because Adam's update hardly depends on the size of the gradient.
    def losses(*limits):
        return train("optim=sgd", *limits).column("loss")

    once = losses("trainer.gradient_clip_val=0.5")
    assert losses("trainer.gradient_clip_val=0.5", "optim.max_norm=0.5") == once
    assert losses("optim.max_norm=0.5") == once
    assert losses("trainer.gradient_clip_val=0", "optim.max_norm=0.5") == once
    assert losses("trainer.gradient_clip_val=null") == losses("optim.max_norm=0") != once
    assert losses() != once


def test_scaler_settings_outside_fp16_warn(train):
    assert train("scaler.init_scale=8").err.count("scaler.* has no effect in fp32") == 1


def test_no_schedule_is_a_constant_learning_rate(train):
    run = train("~optim.sched.warmup_steps", "optim.sched=null")
    assert set(run.column("lr")) == {1e-3}


def test_sweep_gives_each_job_a_folder_and_survives_a_bad_one(train):
    run = train("-m", "optim.lr=1e-3,-1,3e-4", code=1)
    rates = {path.parent.name[0]: OmegaConf.load(path).optim.lr for path in run.folder.glob("*/config.yaml")}
    assert rates == {"0": 1e-3, "2": 3e-4}
    assert all(next(run.folder.glob(f"{job}_*/metrics.jsonl")).stat().st_size for job in rates)


@pytest.mark.skipif(find_spec("apex") is not None, reason="apex is installed")
@pytest.mark.parametrize("name", ["fused_adam", "lamb"])
def test_apex_optimizers_say_how_to_get_apex(train, name):
    assert "github.com/NVIDIA/apex" in train(f"optim={name}", code=1).err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["32", "bf16", "16"])
def test_trains_on_the_gpu(train, tmp_path, precision):
    # Not the built-in text, which differs from one Python to the next.
    (tmp_path / "a.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in list(range(100)) * 5))
    run = train(f"trainer.precision={precision}", "trainer.max_steps=40", "optim.lr=1e-2", "data.path=a.txt")
    assert "on cuda:0" in run.out
    assert run.metrics[-1]["val_loss"] < 2.5


def test_a_stopped_run_says_its_last_step_even_if_that_is_not_logged(train, monkeypatch):
    from nemo_optim.training.launch.signals import StopRequest

    losses, answers = train().column("loss"), iter([False, False, True])
    monkeypatch.setattr(StopRequest, "out_of_time", property(lambda _: next(answers)))
    run = train("trainer.log_every_n_steps=50")
    assert run.column("step") == [1]
    assert f"step 3      loss {losses[2]:.4f}" in run.out
