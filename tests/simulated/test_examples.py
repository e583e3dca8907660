"""The examples of docs/lightning.md and docs/accelerate.md, on the simulated CUDA device."""

from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from nemo_optim.training.launch.log_filters import import_quietly
from tests.integrations import lightning_support
from tests.integrations.test_transformers_trainer import FINE_TUNE, LOOP, logged, run_example
from tests.support.simulated_cuda import current, simulated_cuda

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:'pin_memory' argument")]

RELOAD = """
accelerator.wait_for_everyone()
model.weight.data.zero_()
accelerator.load_state("checkpoint")
"""


def with_launches(function, *args):
    """The function's result, and how often it ran Triton's update."""
    return function(*args), current().launches["update"]


def import_frameworks():
    import_quietly(["nemo.core", "nemo_optim.integrations.lightning"])


def test_fused_precision(tmp_path):
    expected = lightning_support.run_example("FusedPrecision", tmp_path)
    torch.manual_seed(0)
    with simulated_cuda():
        result, launches = with_launches(lightning_support.run_example, "FusedPrecision", tmp_path)
    assert result == (*expected[:2], pytest.approx(expected[2], rel=1e-6))
    assert launches == 4


@pytest.mark.parametrize("heading", ["Zero2Strategy", "NeMo"])
def test_lightning_on_two_ranks(ranks, tmp_path, heading):
    (cpu := tmp_path / "cpu").mkdir()
    ranks.run(2, import_frameworks)
    expected, _ = ranks.run(2, lightning_support.run_example, heading, cpu)
    outcomes = ranks.run_on_simulated_cuda(2, with_launches, lightning_support.run_example, heading, tmp_path)
    for result, launches in outcomes:
        assert result == (*expected[:2], pytest.approx(expected[2], rel=1e-6))
        assert launches >= expected[1]


def run_loop(code, folder):
    """The last gradient norm and the weights as `load_state` restores them."""
    names = run_example(code + RELOAD, folder)
    return float(names["optimizer"].grad_norm), names["model"].weight.detach().cpu()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mover", ["user", "prepare"])
def test_accelerates_loop(ranks, tmp_path, size, mover):
    """`prepare` may move the model to the device after the optimizer has been built."""
    code = LOOP if mover == "user" else LOOP.replace(".to(accelerator.device)", "")
    assert (code == LOOP) == (mover == "user")
    expected = ranks.run(size, run_loop, LOOP, tmp_path)[0]
    for result, launches in ranks.run_on_simulated_cuda(size, with_launches, run_loop, code, tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-6, atol=0)
        assert result[1].all()
        assert launches >= 2


def test_transformers_trainer(tmp_path):
    """With a very small GPT-2 in place of the example's, which Triton's interpreter would take hours over."""
    transformers = import_module("transformers")
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=2, **dropout)

    def fine_tune(code):
        torch.manual_seed(0)
        with (
            patch("transformers.AutoModelForCausalLM.from_pretrained") as model,
            patch("transformers.AutoTokenizer.from_pretrained") as tokenizer,
        ):
            model.return_value = transformers.GPT2LMHeadModel(config)
            tokenizer.return_value.return_value = {"input_ids": [3, 1, 4, 1, 5, 9, 2, 6]}
            trainer = run_example(code, tmp_path)["trainer"]
        return trainer.model.device.type, logged(trainer, "loss")

    _, expected = fine_tune(FINE_TUNE)
    with simulated_cuda():
        device, losses = fine_tune(FINE_TUNE)
        resumed = fine_tune(FINE_TUNE.replace("train()", "train('finetuned/checkpoint-2')"))
    assert (device, losses) == resumed == ("cuda", pytest.approx(expected, rel=1e-6))
