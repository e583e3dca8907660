"""`nemo-optim report`, and the plot and summary that end a run."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from nemo_optim.cli import main
from nemo_optim.training.reporting.history import read_history
from nemo_optim.training.reporting.plot import compose
from tests.test_imports import HEAVY, loaded_by

RELEASED = Path(__file__).parents[2] / "fixtures/format1/run"
USUAL = {
    "loss": 2.0,
    "grad_norm": 0.5,
    "lr": 1e-3,
    "loss_scale": 1.0,
    "skipped": False,
    "tokens_per_second": 9,
}


def write_run(folder, steps, odd=None, config="optim: {max_norm: 1.0}", tail=""):
    folder.mkdir(parents=True)
    rows = ({"step": step} | USUAL | (odd or {}).get(step, {}) for step in range(1, steps + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    (folder / "config.yaml").write_text(config)
    return folder


def panels(*folders):
    figure = compose([read_history(folder, folder.name) for folder in folders])
    return {axes.get_label(): axes for axes in figure.axes}


def points(axes, label):
    return [point for line in axes.lines if line.get_label() == label for point in line.get_xydata().tolist()]


@pytest.fixture
def report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        assert main(["report", *map(str, arguments)]) == code
        return capsys.readouterr()

    return run


def test_a_run_ends_with_its_plot_and_summary(train):
    run = train(
        "trainer.precision=16", "scaler.init_scale=4e6", "scaler.hysteresis=1", "trainer.max_steps=12"
    )
    assert Image.open(run.folder / "report.png").width == 1200
    last, skipped = run.metrics[-1], [row for row in run.metrics if row["skipped"]]
    assert (
        f"loss        {last['loss']:.4f} at step 12, from {run.metrics[0]['loss']:.4f} at step 1" in run.out
    )
    assert f"validation  {last['val_loss']:.4f} at step 12" in run.out
    drawn = panels(run.folder)
    for key in ("loss", "grad_norm", "loss_scale", "lr", "tokens_per_second"):
        expected = [[row["step"], math.nan if row[key] is None else row[key]] for row in run.metrics]
        np.testing.assert_equal(points(drawn[key], "curve"), expected)
    assert points(drawn["loss_scale"], "skipped") == [[r["step"], r["loss_scale"]] for r in skipped] != []
    assert points(drawn["loss"], "validation") == [[12, last["val_loss"]]]


def test_each_attempt_keeps_its_own_clip_limit_even_after_going_back(train, tmp_path):
    def job(steps, limit):
        settings = (f"trainer.max_steps={steps}", f"trainer.gradient_clip_val={limit}")
        return train("exp_manager.explicit_log_dir=run", "checkpoint.keep=9", *settings).out

    def line():
        return points(panels(tmp_path / "run")["grad_norm"], "limit")

    job(2, 0.01), job(4, 0)
    assert "clipped in 2 of 6 logged steps" in job(6, 100)
    np.testing.assert_equal(line(), [[0, 0.01], [2, 0.01], [2, math.nan], [4, math.nan], [4, 100], [6, 100]])
    for step in (4, 6):
        shutil.rmtree(tmp_path / f"run/checkpoints/step_{step:08d}")
    assert "clipped in 5 of 5 logged steps" in job(5, 0.02)
    assert line() == [[0, 0.01], [2, 0.01], [2, 0.02], [5, 0.02]]


def test_a_stopped_and_a_diverged_run_get_theirs(train):
    stopped = train("trainer.max_time=0")
    diverged = train("optim.lr=1e30", "trainer.max_steps=50", code=1)
    for run in (stopped, diverged):
        assert f"plot        {run.folder / 'report.png'}" in run.out
        assert (run.folder / "report.png").exists()
    lost = [row["step"] for row in diverged.metrics if row["loss"] is None]
    assert [step for step, _ in points(panels(diverged.folder)["loss"], "not finite")] == lost != []
    assert "finished" not in diverged.out


def test_drawing_comes_after_the_checkpoint_and_cannot_fail_the_run(train, tmp_path, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError([path.name for path in tmp_path.glob("run0/checkpoints/*")])

    monkeypatch.setattr(Figure, "savefig", broken)
    run = train()
    assert run.err.count("warning") == 1
    assert "gave up on the plot (RuntimeError: ['step_00000008'])" in run.err
    assert "validation " in run.out
    assert "finished 8 steps" in run.out
    assert not list(run.folder.glob("*report*"))


def test_a_released_run_is_drawn_without_torch(tmp_path):
    command = ["report", str(RELEASED), "-o", str(tmp_path / "new/old.svg")]
    loaded = loaded_by(f"from nemo_optim.cli import main\nassert main({command}) == 0")
    assert not loaded & {"torch", "numba", *HEAVY}
    assert "<svg" in (tmp_path / "new/old.svg").read_text()
    assert points(panels(RELEASED)["grad_norm"], "limit") == [[0, 1], [3, 1]]  # from its checkpoint


def test_help_loads_no_library():
    code = "import contextlib, nemo_optim.cli as cli\nwith contextlib.suppress(SystemExit): cli.main(['-h'])"
    assert not loaded_by(code) & {"torch", "numpy", "matplotlib", *HEAVY}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("steps", "odd", "said"),
    [
        (0, {}, "none logged yet"),
        (1, {}, "loss        2.0000 at step 1\n"),
        (1, {1: dict.fromkeys([*USUAL, "val_loss"])}, "validation  not finite at step 1\n"),
        (
            2,
            {1: {"loss": 0, "grad_norm": 0, "lr": 0}, 2: {"loss": 3e38, "grad_norm": 1e19}},
            "3e+38 at step 2",
        ),
        (3, {1: {"val_loss": 3}, 2: {"val_loss": 1}, 3: {"val_loss": 2}}, "step 3, best 1.0000 at step 2"),
    ],
)
def test_live_runs_with_odd_numbers(report, tmp_path, steps, odd, said):
    folder = write_run(tmp_path / "_$1^$ 日本", steps, odd, tail='{"step": 9, "lo')
    out, err = report(folder)
    assert (said in out, err) == (True, "")
    assert (folder / "report.png").exists()


def test_a_broken_line_is_named(report, tmp_path):
    folder = write_run(tmp_path / "run", 2, tail='\0\0\0\n{"step": 4, "loss": 1.5}\n')
    out, err = report(folder / "metrics.jsonl")
    assert "1.5000 at step 4" in out
    assert "left out line 3 of" in err


def test_a_long_run_is_thinned_without_losing_a_spike_or_a_skip(tmp_path):
    odd = {31_415: {"grad_norm": 77.0}, 70_001: {"grad_norm": None, "skipped": True}}
    drawn = panels(write_run(tmp_path / "run", 100_000, odd))
    assert len(points(drawn["grad_norm"], "curve")) <= 500
    step, peak = max(drawn["grad_norm"].collections[0].get_paths()[0].vertices, key=lambda point: point[1])
    assert (step, peak) == (pytest.approx(31_415, abs=200), 77)
    assert drawn["grad_norm"].get_ylim()[1] > 77
    assert points(drawn["loss_scale"], "skipped") == [[70_001, 1]]


def test_many_runs_get_distinct_names_and_colors(report, tmp_path):
    folders = [write_run(tmp_path / f"sweep/{job}_a", 2, config=f"optim: {{lr: {job}}}") for job in range(12)]
    folders += [write_run(tmp_path / f"{name}/run", 2, config="optim: {lr: 5}") for name in "ab"]
    out = report("sweep", "a/run", "b/run", tmp_path / "a/run").out
    names = [line.removeprefix("run").strip() for line in out.splitlines() if line.startswith("run ")]
    assert names == [
        *(f"{job}_a (optim.lr={job})" for job in range(12)),
        *(f"{n}/run (optim.lr=5)" for n in "ab"),
    ]
    assert (tmp_path / "report.png").exists()
    assert len({tuple(line.get_color()) for line in panels(*folders)["lr"].lines}) == 14


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["run/config.yaml"], "is a file"),
        (["empty"], "has no metrics.jsonl"),
        (["foreign"], "is not the trainer's"),
        (["run", "-o", "run/metrics.jsonl"], "must end in .png"),
        (["run", "-o", "run/config.yaml/a.png"], "cannot write"),
    ],
)
def test_mistakes_get_one_line(report, tmp_path, arguments, cause):
    write_run(tmp_path / "run", 1), write_run(tmp_path / "foreign", 0, tail="a,b\n"), Path("empty").mkdir()
    out, err = report(*arguments, code=1)
    assert (out, err.count("\n"), cause in err) == ("", 1, True)
