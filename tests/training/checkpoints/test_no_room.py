"""Too little disk or memory gives one message, with the cause and the setting."""

import errno
import os
import resource
import stat
from contextlib import contextmanager

import pytest
import torch

from nemo_optim.cli import main as command
from nemo_optim.training.checkpoints import transformers_model
from nemo_optim.training.data.tokenizer import save_tokenizer
from nemo_optim.training.launch import spawn
from nemo_optim.training.models import memory

pytestmark = pytest.mark.usefixtures("no_plot")


@contextmanager
def files_limited_to(size):
    """Writes fail as on a full disk, in Python and in Rust, though with "File too large"."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def only_error(err):
    (line,) = err.splitlines()
    assert line.startswith("error: ")
    assert "None" not in line
    return line


def test_no_room_for_the_lock_the_settings_or_the_tokenizer(job, tmp_path):
    save_tokenizer("bytes", tmp_path / "words")
    job("data.tokenizer=words", "exp_manager.explicit_log_dir=warm", "trainer.max_steps=1")
    for size in (0, 100, 3000):
        with files_limited_to(size):
            line = only_error(job("data.tokenizer=words", code=1).err)
        assert "File too large" in line
        assert "exp_manager.explicit_log_dir" in line
    assert "finished" in job("data.tokenizer=words", "trainer.max_steps=1").out


def test_no_room_for_a_checkpoint(job):
    job("exp_manager.explicit_log_dir=warm", "trainer.max_steps=1")
    with files_limited_to(8192):  # This falls inside a tensor.
        line = only_error(job("trainer.max_steps=1", code=1).err)
    assert "could not be saved in run/checkpoints, on rank 0: File too large." in line


def test_no_room_elsewhere(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(spawn, "spawn", full)
    line = only_error(job("trainer.devices=2", "model.global_batch_size=8", code=1).err)
    assert "No space left on device" in line
    assert "$TMPDIR" in line


def test_an_export_leaves_nothing_without_room_and_else_follows_the_umask(job, tmp_path, capsys, monkeypatch):
    job("trainer.max_steps=1")
    before = os.listdir()
    for size in (0, 3000, 50_000):  # for the first file, the tokenizer, and the weights
        with files_limited_to(size):
            assert command(["export", "run", "out"]) == 1
        assert "cannot export to out: File too large" in only_error(capsys.readouterr().err)
    with monkeypatch.context() as patch:
        patch.setattr(transformers_model, "_read", lambda *_: torch.empty(2**58))
        assert command(["export", "run", "out"]) == 1
        assert "out of memory" in only_error(capsys.readouterr().err)
    assert os.listdir() == before
    umask = os.umask(0o022)
    try:
        assert command(["export", "run", "out"]) == 0
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()} == {0o644}
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o755


@pytest.mark.parametrize("size", ["model.hidden_size=4194304", "model.num_layers=1000000000"])
def test_a_model_too_large_for_memory_is_refused_before_it_is_built(job, size):
    line = only_error(job(size, code=1).err)
    assert size in line
    assert "GiB of memory on each rank" in line
    assert not job.folder.exists()


@pytest.mark.parametrize("optim", ["megatron_fused_adam", "distributed_fused_adam", "sgd"])
def test_a_model_is_not_refused_if_its_tensors_fit(open_small_trainer, monkeypatch, optim):
    with open_small_trainer(f"optim={optim}", "trainer.accelerator=cpu") as trainer:
        trainer.step()
        state = [tensor for shard in trainer.optimizer.state_shards() for tensor in shard.tensors.values()]
        held = sum(
            tensor.nbytes for tensor in [*state, *trainer.model.parameters(), *trainer.model.parameters()]
        )
        monkeypatch.setattr(memory.psutil, "swap_memory", lambda: type("Swap", (), {"total": 0}))
        arguments = trainer.config, trainer.model.architecture, torch.float32, torch.device("cpu")
        monkeypatch.setattr(memory, "device_bytes", lambda *_: held)
        memory.require_memory(*arguments)
        monkeypatch.setattr(memory, "device_bytes", lambda *_: held * 0.6)
        with pytest.raises(ValueError, match="need at least"):
            memory.require_memory(*arguments)


def test_an_allocation_that_fails_in_a_step_names_the_settings(job, monkeypatch):
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *_: torch.empty(2**58))
    line = only_error(job(code=1).err)
    assert f"out of memory (an allocation of {2**60} bytes failed). Lower model.micro_batch_size" in line
