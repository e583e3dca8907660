"""The optimizer and the schedule are checked before a model is built, and the schedules are the manual's."""

import math

import pytest

WSD = ("optim.sched.name=WarmupHoldAnnealLinear", "optim.sched.warmup_steps=2")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["optim.name=adamww"], ["adamw?"]),
        (
            ["model.optim.weight_decy=0", "model.optim.bucket_cap_mb=1", "optim.sched.name=CosineAnealing"],
            ["2 problems", "weight_decay?", "~optim.bucket_cap_mb", "CosineAnnealing?"],
        ),
        (["model.optim.sched.warmup_ratio=0.1"], ["optim.sched", "ratio"]),
        ([*WSD, "+optim.sched.hold_steps=6"], ["no step for its decay", "trainer.max_steps=8"]),
    ],
)
def test_a_mistake_is_reported_before_the_model_is_built(train, monkeypatch, arguments, expected):
    from nemo_optim.training.launch.log_filters import import_quietly

    import_quietly()
    monkeypatch.setattr("nemo_optim.training.trainer.build_model", lambda *_: pytest.fail("it was built"))
    error = train(*arguments, code=1).err
    assert [text for text in expected if text not in error] == []


@pytest.mark.parametrize(
    ("name", "key", "warns"), [("muon", "eps", True), ("muon", "adam_eps", False), ("adamw", "eps", False)]
)
def test_an_eps_that_adam_does_not_get_is_pointed_out(capsys, name, key, warns):
    from nemo_optim.training.optim import check_optim

    check_optim({"name": name, key: 1e-5}, 10)
    assert ("Adam's is optim.adam_eps" in capsys.readouterr().err) == warns


def test_warmup_stable_decay_can_be_extended_from_its_hold(train):
    recipe = (*WSD, "optim.lr=0.06", "optim.sched.min_lr=0.02", "exp_manager.explicit_log_dir=run0")
    train(*recipe, "+optim.sched.hold_steps=3", "trainer.max_steps=4")
    run = train(*recipe, "+optim.sched.hold_steps=3", "trainer.max_steps=9")
    run.folder = run.folder.with_name("run0")
    assert run.column("lr") == pytest.approx([0.02, 0.04, 0.06, 0.06, 0.06, 0.06, 0.05, 0.04, 0.03])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "share"),
    [
        ("CosineAnnealing", {}, (1 + math.cos(math.pi * 0.75)) / 2),
        ("WarmupHoldAnnealLinear", {"hold_steps": 4}, 0.5),
        ("WarmupHoldAnnealOneMinusSquareRoot", {"hold_steps": 4}, 1 - 0.5**0.5),
        ("WarmupAnnealing", {}, 0.25),
        ("WarmupPolicy", {}, 1),
        ("WarmupHoldPolicy", {}, 1),
        ("PolynomialDecayAnnealing", {"power": 3}, 0.25**3),
        ("PolynomialHoldDecayAnnealing", {"power": 3, "hold_steps": 4}, 0.5**3),
        ("SquareAnnealing", {}, 0.25**2),
        ("SquareRootAnnealing", {}, 0.2**0.5),
        ("InverseSquareRootAnnealing", {}, (3 / 9) ** 0.5),
    ],
)
def test_a_schedule_is_what_the_manual_says(name, options, share):
    """Eight steps of ten have been taken, two of them in the warmup."""
    import torch

    from nemo_optim.training.optim import build_scheduler, check_optim

    block = {"name": name, "warmup_steps": 2, "min_lr": 0.0, **options}
    check_optim({"name": "sgd", "lr": 1.0, "sched": block}, 10)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = build_scheduler(block, optimizer, 10)
    for _ in range(8):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(share)
