"""The trainer's checkpoints of 8-bit moments: exact at one layout, and rounded once at another."""

import shutil
from pathlib import Path

import pytest

from nemo_optim.optimizers.moments import widened
from nemo_optim.training.checkpoints.store import read_manifest
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import (
    FUSED,
    SHARDED,
    configure,
    metrics,
    newest,
    run_job,
    save_again,
    tensors,
    write_text,
)
from tests.training.checkpoints.test_resume import check_exact_resume
from tests.training.small import Layout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
FIXTURE = Path(__file__).parents[2] / "fixtures/format3"
RECIPE = ("model.hidden_size=12", "model.num_attention_heads=2", "optim.lr=0.03", "trainer.max_steps=6")
RECIPE += ("model=llama_tiny", "model.ffn_hidden_size=20", "model.bias=true")


@pytest.fixture
def recipe(tmp_path):
    """With a width of 12, blocks run over the ends of rows, and move with the tensor-parallel size."""
    return (*RECIPE, f"data.path='{write_text(tmp_path / 'text.txt')}'")


def moments(checkpoint):
    entries = {}
    for key, tensor in tensors(checkpoint).items():
        role, _, name = key.partition("/")
        entries.setdefault(name, {})[role] = tensor
    return {
        (name, k): v for name, e in entries.items() for k, v in widened(e).items() if k.startswith("exp_")
    }


def reload(config, source):
    """Returns the warnings about moments."""
    from unittest.mock import patch

    with patch("nemo_optim.training.checkpoints.state.warn") as warn:
        save_again(config, source)
    return sum("at most one more rounding" in call.args[0] for call in warn.call_args_list)


def test_a_resume_is_exact(ranks, tmp_path, recipe):
    options = (*recipe, *SHARDED, "optim.dtype=uint8", "model.global_batch_size=8")
    check_exact_resume(ranks, tmp_path, Layout(tensor=2, data=2), *options)
    assert read_manifest(newest(tmp_path / "stopped"))["format_version"] == 3


def test_other_layouts_and_dtypes_round_at_most_once_and_say_so(ranks, tmp_path, recipe):
    def move(name, source, layout, *overrides):
        config = configure(tmp_path / name, layout, *recipe, *overrides)
        return ranks.run(layout.size, reload, config, source)[0], newest(tmp_path / name)

    source = newest(FIXTURE / "run")
    warned, same = move("same", source, Layout(tensor=2), *FUSED, "optim.dtype=uint8")
    assert not warned
    assert_same(tensors(same), tensors(source))

    warned, wide = move("wide", source, Layout(data=2), *SHARDED)
    assert warned
    assert_same(moments(wide), moments(source))

    warned, alone = move("alone", source, Layout(), *FUSED, "optim.dtype=uint8")
    assert warned
    for key, moment in moments(alone).items():
        assert (moment - moments(wide)[key]).abs().max() <= moment.abs().max() / 127, key

    warned, narrow = move("narrow", wide, Layout(data=2), *SHARDED, "optim.dtype=uint8")
    assert warned
    assert_same(tensors(narrow), tensors(alone))


def test_format_3(ranks, tmp_path, recipe):
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    printed = ranks.run(1, run_job, configure(folder, Layout(), *recipe, *FUSED, "optim.dtype=uint8"))[0][1]
    assert "after step 3" in printed
    assert "uint8 moments, 2.25 bytes of state per parameter" in printed
    expected = [row["loss"] for row in metrics(FIXTURE)]
    assert [row["loss"] for row in metrics(folder)] == pytest.approx(expected, rel=2e-3)  # at another layout
