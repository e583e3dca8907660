"""A checkpoint of each released format, saved by its release, loads whole and goes on."""

import io
import shutil
from pathlib import Path

import pytest
import torch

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


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("version", [1, 2])
def test_another_librarys_optimizer(ranks, tmp_path, version):
    fixture = FIXTURE.with_name(f"format{version}") / "adamw"
    recipe = (*RECIPE, "optim=adamw", f"data.path='{write_text(tmp_path / 'text.txt')}'")
    ranks.run(1, save_again, configure(tmp_path / "copy", Layout(), *recipe), newest(fixture / "run"))
    before, after = (
        tensors(newest(run), without=("random/",)) for run in (fixture / "run", tmp_path / "copy")
    )
    old, new = (torch.load(io.BytesIO(side.pop("optimizer/0").numpy()))["state"] for side in (before, after))
    if version == 1:  # the masters were inside, without names
        masters = [after.pop(key) for key in list(after) if key.startswith("master/")]
        inside = [entry.pop("master") for entry in old.values()]
        assert sorted(t.flatten().tolist() for t in masters) == sorted(t.flatten().tolist() for t in inside)
    assert_same(new, old)
    assert_same(after, before)

    folder = shutil.copytree(fixture / "run", tmp_path / "run")
    assert "after step 3" in ranks.run(1, run_job, configure(folder, Layout(), *recipe))[0][1]
    expected = [row["loss"] for row in metrics(fixture)]
    assert [row["loss"] for row in metrics(folder)] == pytest.approx(expected, rel=5e-3)  # bf16, on any CPU
