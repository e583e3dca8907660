"""Transformers' Trainer with our optimizers, and the examples of docs/accelerate.md."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from tests.integrations.accelerate_jobs import ADAM, LIMIT, Block, launched, samples
from tests.support.oracle import close
from tests.support.targets import assert_same

PAGE = Path(__file__).parents[2] / "docs/accelerate.md"
LOOP, FINE_TUNE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")


@launched()
def run_example(code, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code, names := {})
    return names


def run_the_loop(folder):
    return float(run_example(LOOP, folder)["optimizer"].grad_norm)


def test_the_manuals_loop(ranks, tmp_path):
    first, second = ranks.run(2, run_the_loop, tmp_path)
    assert 0 < first == second < math.inf
    assert torch.load(tmp_path / "checkpoint/optimizer.bin")["state"][0]["exp_avg"].shape == (64, 64)
    assert 0 < run_the_loop(tmp_path) < math.inf


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def test_distilgpt2_is_fine_tuned_and_resumed(tmp_path):
    norms, biases = [], []

    def watch(optimizer, *_):
        grads = [param.grad for group in optimizer.param_groups for param in group["params"]]
        norms.append(torch.stack([torch.linalg.vector_norm(g, dtype=torch.float64) for g in grads]).norm())
        biases.append(grads[-1].double())

    with register_optimizer_step_pre_hook(watch):
        straight = run_example(FINE_TUNE, tmp_path)["trainer"]
    assert isinstance(straight.optimizer.optimizer, MegatronFusedAdam)
    assert min(norms) > 2
    close(torch.tensor(logged(straight, "grad_norm")), torch.stack(norms))
    moment = sum(0.1 * 0.9 ** (2 - step) * biases[step] / norms[step] for step in range(3))
    close(straight.optimizer.state[straight.optimizer.param_groups[-1]["params"][-1]]["exp_avg"], moment)
    losses = logged(straight, "loss")
    assert losses[-1] < losses[0] - 1

    code = FINE_TUNE.replace("train()", "train('finetuned/checkpoint-2')")
    resumed = run_example(code.replace("save_steps=2", "save_strategy='no'"), tmp_path)["trainer"]
    shutil.rmtree(tmp_path / "finetuned")  # 2 GB
    assert (logged(resumed, "loss"), logged(resumed, "grad_norm")) == (losses, logged(straight, "grad_norm"))
    assert all(map(torch.equal, resumed.model.parameters(), straight.model.parameters()))


class Regression(Block):
    calls, poisoned_call = 0, None

    def forward(self, inputs, targets):
        self.calls += 1
        loss = super().forward(inputs, targets)
        return {"loss": loss * math.inf if self.calls == self.poisoned_call else loss}


def small_trainer(kind, folder, wrapped=True):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        max_grad_norm=LIMIT,
        logging_steps=1,
        disable_tqdm=True,
    )
    data = [{"inputs": inputs, "targets": targets} for inputs, targets in samples(2)]
    trainer = Trainer(Regression(), settings, train_dataset=data, optimizer_cls_and_kwargs=(kind, ADAM))
    if wrapped:
        trainer.optimizer = AcceleratedOptimizer(trainer.create_optimizer(), trainer.accelerator)
    return trainer


def train_small(kind, folder, wrapped=True, poisoned_call=None):
    with launched():
        trainer = small_trainer(kind, folder, wrapped)
        trainer.model.poisoned_call = poisoned_call
        trainer.train()
    moments = [entry["exp_avg"] for _, entry in sorted(trainer.optimizer.state_dict()["state"].items())]
    return logged(trainer, "grad_norm"), logged(trainer, "learning_rate"), moments


def match_the_trainers_own_adamw(kind, folder):
    expected = train_small(torch.optim.AdamW, folder, wrapped=False)
    torch.testing.assert_close(train_small(kind, folder), expected, rtol=1e-5, atol=1e-8)


def on_two_ranks(folder):
    match_the_trainers_own_adamw(MegatronFusedAdam, folder)
    norms, lrs, _ = train_small(MegatronFusedAdam, folder, poisoned_call=5 * torch.distributed.get_rank())
    assert [math.isfinite(norm) for norm in norms] == [True, False, True]
    assert_same(lrs[2], lrs[1])
    with pytest.raises(ValueError, match="saves from its first rank alone"):
        train_small(DistributedFusedAdam, folder)


def test_a_trainer_on_two_ranks(ranks, tmp_path):
    ranks.run(2, on_two_ranks, tmp_path)


def test_a_sharded_optimizer_on_one_rank(tmp_path):
    """The Trainer calls only the model's zero_grad."""
    match_the_trainers_own_adamw(DistributedFusedAdam, tmp_path)
