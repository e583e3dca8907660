"""A checkpoint of format 1, saved by the first release, loads whole and goes on."""

import shutil
from pathlib import Path

import pytest

from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import (
    FUSED,
    configure,
    metrics,
    newest,
    run_job,
    save_again,
    tensors,
    write_text,
)
from tests.training.small import Layout

FIXTURE = Path(__file__).parents[2] / "fixtures/format1"
RECIPE = ("model.hidden_size=8", "model.num_attention_heads=2", "trainer.precision=bf16", "optim.lr=0.03")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1(ranks, tmp_path):
    recipe = (*RECIPE, *FUSED, f"data.path='{write_text(tmp_path / 'text.txt')}'")
    ranks.run(1, save_again, configure(tmp_path / "copy", Layout(), *recipe), newest(FIXTURE / "run"))
    assert_same(tensors(newest(tmp_path / "copy")), tensors(newest(FIXTURE / "run")))

    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    assert "after step 3" in ranks.run(1, run_job, configure(folder, Layout(), *recipe))[0][1]
    for row, expected in zip(metrics(folder), metrics(FIXTURE), strict=True):
        assert (row["step"], row["lr"]) == (expected["step"], pytest.approx(expected["lr"]))
        assert row["loss"] == pytest.approx(expected["loss"], rel=5e-3)  # bf16, at another layout
