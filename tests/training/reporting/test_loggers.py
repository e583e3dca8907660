"""TensorBoard, as its own readers see it, and Weights & Biases, which only ever runs offline."""

import json
import os
import select
import shutil
import socket
import struct
import sys
from unittest.mock import create_autospec

import pytest
from tensorboard.backend.event_processing import event_file_loader, plugin_event_accumulator
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from tests.test_imports import loaded_by

KWARGS = "+exp_manager.wandb_logger_kwargs."
WANDB = ("exp_manager.create_wandb_logger=true", f"{KWARGS}offline=true")
RUN = ("exp_manager.explicit_log_dir=run", "checkpoint.every_n_steps=2")


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_shows_metrics(reader, folder):
    reader.Reload()
    rows = rows_of(folder)
    assert set(reader.Tags()["tensors"]) == rows[-1].keys() - {"step"}
    for tag in reader.Tags()["tensors"]:
        shown = [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]
        assert shown == [(row["step"], pytest.approx(float(row[tag]))) for row in rows if tag in row]


def test_tensorboard_has_each_step_once_after_a_kill(train, tmp_path):
    folder = tmp_path / "run"
    train(*RUN, "trainer.max_steps=4")
    running = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard"))
    assert_shows_metrics(running, folder)
    shutil.rmtree(folder / "checkpoints/step_00000004")
    with next(folder.glob("tensorboard/*")).open("ab") as file:
        file.write(b"\x40\0\0")
    train(*RUN, "trainer.max_steps=5", "optim.lr=0.01")
    assert_shows_metrics(running, folder)
    assert_shows_metrics(plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")), folder)
    loaders = (event_file_loader.EventFileLoader(str(path)) for path in sorted(folder.glob("tensorboard/*")))
    assert [e.step for loader in loaders for e in loader.Load() if e.HasField("summary")] == [1, 2, 3, 4, 5]

    shutil.rmtree(folder / "checkpoints")
    train(*RUN, "trainer.max_steps=1")
    for attempt in (folder, folder / "attempt_1"):
        assert_shows_metrics(plugin_event_accumulator.EventAccumulator(str(attempt / "tensorboard")), attempt)
    assert not (folder / "resumes.jsonl").exists()


def test_events_do_not_import_an_installed_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    loaded = loaded_by(
        f"import sys, pathlib; sys.path.append('{tmp_path}')\n"
        "from nemo_optim.training.reporting.tensorboard_log import TensorBoardLogger, StepMetrics\n"
        f"folder = pathlib.Path('{tmp_path}')\n"
        "for done in 0, 1: TensorBoardLogger(folder, done).add(StepMetrics(done + 1, *[1] * 6))"
    )
    assert loaded & {"tensorflow", "tensorboard"} == {"tensorboard"}


def test_a_logger_that_fails_warns_once_and_the_run_goes_on(train, monkeypatch):
    write, calls = RecordWriter.write, []

    def until_full(writer, data):
        calls.append(data)
        if len(calls) > 4:
            raise OSError(28, "No space left on device")
        write(writer, data)

    monkeypatch.setattr(RecordWriter, "write", until_full)
    run = train()
    assert run.column("step") == list(range(1, 9))
    assert run.err.count("warning") == run.err.count("gave up on TensorBoard (OSError") == 1


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """With no login, and every address that it knows replaced by a socket that must hear nothing."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in ("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(f"WANDB_{name}", f"http://127.0.0.1:{listener.getsockname()[1]}")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        yield wandb
        assert not select.select([listener], [], [], 0)[0]
    assert wandb.run is None


def read_offline(folder):
    """The run, its history and its exit code, from a log in LevelDB's format that fits one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, records = next(folder.glob("*.wandb")).read_bytes(), 7, []
    while at < len(data):
        (size,) = struct.unpack_from("<H", data, at + 4)
        records.append(Record.FromString(data[at + 7 : at + 7 + size]))
        at += 7 + size
    run, history, end = (
        [getattr(record, kind) for record in records if record.HasField(kind)]
        for kind in ("run", "history", "exit")
    )
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row.item} for row in history]
    return run[0], rows, end[0].exit_code


def test_a_resumed_run_continues_the_same_wandb_run(train, wandb, tmp_path):
    folder, seen, attempts = tmp_path / "run", set(), []

    def attempt(*arguments, code=0):
        options = (f"{KWARGS}project=7", f"{KWARGS}tags=[a,b]", f"{KWARGS}name=null")
        assert "gave up" not in train(*RUN, *WANDB, *options, *arguments, code=code).err
        (new,) = set(folder.glob("wandb/offline-run-*")) - seen
        seen.add(new)
        attempts.append(read_offline(new))

    attempt("trainer.max_steps=2"), attempt("trainer.max_steps=4")
    (first, early, code), (second, late, _) = attempts
    assert (first.project, first.display_name, list(first.tags), code) == ("7", "run", ["a", "b"], 0)
    assert {item.key: json.loads(item.value_json) for item in first.config.update}["optim"]["lr"] == 1e-3
    assert first.run_id == second.run_id
    for logged, row in zip(early + late, rows_of(folder), strict=True):
        assert {key: logged["_step" if key == "step" else key] for key in row} == row

    shutil.rmtree(folder / "checkpoints")
    attempt("optim.lr=1e30", "trainer.max_steps=24", f"{KWARGS}prefix=x", code=1)
    restarted, rows, code = attempts[-1]
    assert (restarted.run_id != first.run_id, "x-loss" in rows[0], code) == (True, True, 1)


def test_wandb_dying_costs_neither_the_run_nor_the_next_ones_log(train, wandb, monkeypatch):
    from nemo_optim.training.trainer import Trainer

    real = Trainer.step

    def step(trainer):
        if trainer.progress.step == 2 and trainer.config.model.seed == 1:
            helper = wandb.setup()._connection._proc._process  # this run's own child
            helper.kill(), helper.wait()
        return real(trainer)

    monkeypatch.setattr(Trainer, "step", step)
    run = train("-m", *WANDB, "model.seed=1,2")
    assert run.out.count("finished 8 steps") == 2
    assert len(read_offline(next(run.folder.glob("1_*/wandb/offline-run-*")))[1]) == 8
    assert run.err.count("warning:") == run.err.count("gave up on Weights & Biases") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("project=a", "Run `wandb login`"),
        ("offline=true projet=a", "Did you mean project?"),
        ("offline=true project=a/b", "wandb_logger_kwargs.project=a/b"),
        ("mode=ofline", "'offline'"),
        ("offline=true mode=disabled", "disagree"),
        ("offline=true tags=a", "must be a list"),
        ("offline=true log_model=true", "not uploaded"),
        ("offline=true settings.quite=true", "quite"),
    ],
)
def test_wandb_mistakes_are_refused_before_anything_starts(train, wandb, monkeypatch, options, cause):
    monkeypatch.setattr(wandb, "init", create_autospec(wandb.init, side_effect=SystemExit("it started")))
    run = train(WANDB[0], *(KWARGS + option for option in options.split()), code=1)
    assert (run.err.count("\n"), cause in run.err, run.folder.exists()) == (1, True, False), run.err


def test_wandb_that_cannot_start_stops_the_run_before_a_step(train, wandb, tmp_path):
    (tmp_path / "file").touch()
    run = train(*WANDB, f"{KWARGS}save_dir=file/logs", code=1)
    assert "Weights & Biases did not start" in run.err
    assert not (run.folder / "metrics.jsonl").exists()


def test_wandb_is_needed_only_when_it_is_on(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "nemo-optim[wandb]" in train(*WANDB, code=1).err
    assert "has no effect without exp_manager.create_wandb_logger" in train(WANDB[1]).err
