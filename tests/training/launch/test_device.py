"""`trainer.accelerator`, and what a job sets up before it touches a GPU. No test here needs one."""

import os
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from nemo_optim.training import main
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch import device, stall
from nemo_optim.training.launch.world import World
from tests.support.simulated_cuda import simulated_cuda
from tests.training.small import small_config

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
TENSOR_PARALLEL = ("model.tensor_model_parallel_size=2", "trainer.devices=2")


@pytest.fixture
def no_gpu(monkeypatch, machine):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)


def plant(machine, files):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": f"{kind}\n"}


def no_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("setting", "variables", "cuda", "expected"),
    [
        ("gpu", {}, None, "trainer.accelerator=gpu, but .* built without GPU support"),
        ("gpu", {}, "13.0", "driver on your system is too old"),
        ("gpu", {"CUDA_VISIBLE_DEVICES": "-1"}, "13.0", "CUDA_VISIBLE_DEVICES='-1' hides every GPU"),
        ("gpu", {"CUDA_VISIBLE_DEVICES": "9"}, "13.0", "check nvidia-smi and CUDA_VISIBLE_DEVICES=9"),
        ("gpu", {"SLURM_JOB_ID": "7"}, "13.0", "asked for no GPU, so add --gpus-per-node"),
        ("auto", {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "8"}, None, "ON_NODE=8.* built without GPU"),
        ("auto", {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, "13.0", "without --gres=none"),
    ],
)
def test_a_job_that_should_have_gpus_stops_with_the_cause(
    train, tmp_path, monkeypatch, setting, variables, cuda, expected
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", no_driver)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    error = train(f"trainer.accelerator={setting}", code=1).err
    assert re.fullmatch(f"error: .*{expected}.* set trainer.accelerator=cpu.\n", error), error
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("files", "setting", "warns"),
    [
        ({"dev/nvidia0": ""}, "auto", True),
        ({"dev/kfd": ""}, "auto", True),
        (pci("0x10de", "0x030200"), "auto", True),
        (pci("0x10de", "0x020700"), "auto", False),  # a network adapter
        (pci("0x1a03", "0x030000"), "auto", False),  # a server's console
        ({"dev/nvidia0": ""}, "cpu", False),
    ],
)
def test_gpus_that_torch_cannot_use_are_warned_of(machine, capsys, files, setting, warns):
    plant(machine, files)
    device.agree_on_device(setting, World(), torch.device("cpu"), dist.HashStore())
    warning = "warning: training on the CPU, although .* without GPU support.* set trainer.accelerator=cpu.\n"
    assert re.fullmatch(warning if warns else "", capsys.readouterr().err)


@pytest.mark.simulated
def test_cpu_trains_on_the_cpu_beside_gpus_and_hides_them(train, monkeypatch):
    expected, seen = train("trainer.accelerator=cpu").column("loss"), []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    watch = "nemo_optim.training.trainer.note_progress"
    monkeypatch.setattr(watch, lambda *_: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]))
    with simulated_cuda() as cuda, cuda.count_syncs() as syncs:  # This GPU stays in sight, as in a sweep.
        run = train("trainer.accelerator=cpu")
    assert (run.column("loss"), run.err, seen[-1]) == (expected, "", "")
    assert "numba on cpu" in run.out
    assert (cuda.launches, cuda.collectives, syncs) == ({}, {}, {})


def meet(monkeypatch, ranks):
    """Each rank is a thread with a setting and a number of GPUs. Returns their errors."""
    store, this = dist.HashStore(), threading.local()
    store.set_timeout(timedelta(seconds=60))
    monkeypatch.setattr(device, "count_gpus", lambda: this.gpus)

    def run(rank):
        accelerator, this.gpus = ranks[rank]
        world = World(rank, len(ranks), 0, 1)
        try:
            device.agree_on_device(accelerator, world, device.pick_device(world, accelerator), store)
        except ConfigError as error:
            return str(error)

    with ThreadPoolExecutor(len(ranks)) as pool:
        return set(pool.map(run, range(len(ranks))))


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (("auto", 0), r"rank [01] on .* on a GPU, and rank 2 on .* without GPU support.* on the CPU\."),
        (("cpu", 1), r"rank [01] on .* on a GPU, and rank 2 on .* \(trainer.accelerator=cpu\) on the CPU\."),
        (("gpu", 0), r"trainer.accelerator=gpu, but torch sees no GPU"),
    ],
)
def test_ranks_that_disagree_all_stop_with_one_cause(monkeypatch, last, expected):
    (error,) = meet(monkeypatch, [("auto", 1), ("auto", 1), last])
    assert re.match(expected, error), error


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("ranks", [[("auto", 1), ("gpu", 8)], [("auto", 0), ("cpu", 1)]])
def test_ranks_that_agree_go_on(monkeypatch, ranks):
    assert meet(monkeypatch, ranks) == {None}


@pytest.mark.parametrize(("given", "expected"), [(None, ["1", None]), ("32", ["32", "32"])])
def test_max_connections_is_set_before_the_gpus_are_counted_and_only_for_its_job(
    train, monkeypatch, given, expected
):
    def count_gpus():
        seen.append(os.environ.get(CONNECTIONS))
        raise ConfigError("far enough")

    seen = []
    monkeypatch.delenv(CONNECTIONS, raising=False)
    if given:
        monkeypatch.setenv(CONNECTIONS, given)
    monkeypatch.setattr(device, "count_gpus", count_gpus)
    monkeypatch.setattr(torch.cuda, "is_available", count_gpus)
    train(
        "-m", "model.tensor_model_parallel_size=2,1", "trainer.devices=2", "model.global_batch_size=8", code=1
    )
    assert seen == expected


def test_a_launchers_sweep_is_told_when_it_is_too_late_for_max_connections(train, monkeypatch):
    monkeypatch.delenv(CONNECTIONS, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(main, "_launch", lambda *_: 0)
    assert train(*TENSOR_PARALLEL).err == ""  # New ranks start their own driver.
    monkeypatch.setattr(main, "read_world", lambda: World(0, 2, 0, 2))
    assert f"{CONNECTIONS}=1 may have no effect" in train(*TENSOR_PARALLEL).err


def test_transformer_engines_attention_switches_are_left_alone(open_small_trainer, monkeypatch):
    switches = {"NVTE_FUSED_ATTN": "0", "NVTE_FLASH_ATTN": "0", "NVTE_UNFUSED_ATTN": "0"}
    for name, value in switches.items():
        monkeypatch.setenv(name, value)
    with open_small_trainer() as trainer:
        assert not trainer.step().skipped
        assert {name: os.environ[name] for name in switches} == switches


def test_pipeline_transfers_do_not_wait_for_the_device(open_small_trainer):
    with open_small_trainer() as trainer:
        assert trainer.model.config.batch_p2p_sync is False


def test_a_stall_is_warned_of_before_nccls_timeout(monkeypatch):
    said, heard = [], threading.Event()
    monkeypatch.setattr(stall, "warn", lambda message: (said.append(message), heard.set()))
    with stall.warning_of_stalls(10):
        pass
    assert not said
    with stall.warning_of_stalls(0.001):
        assert heard.wait(60)
    (message,) = said
    assert "no progress for 0.054 s" in message
    assert "trainer.distributed_timeout_minutes=0.001" in message


@pytest.mark.parametrize(
    ("kind", "ranks", "watched"), [("cuda", 2, True), ("cuda", 1, False), ("cpu", 2, False)]
)
def test_gpu_ranks_get_the_stall_watch_and_a_local_triton_cache(tmp_path, monkeypatch, kind, ranks, watched):
    def look(*_):
        return any(thread.name == "stall watch" for thread in threading.enumerate())

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stand_ins = {
        "launch.device.pick_device": lambda *_: torch.device(kind),
        "launch.process_groups.process_group": lambda *_: nullcontext(),
        "trainer.run": look,
    }
    main.import_quietly()
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(f"nemo_optim.training.{name}", stand_in)
    config = small_config(f"exp_manager.explicit_log_dir='{tmp_path}/run'")
    with mock.patch.dict(os.environ):
        for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
            os.environ.pop(name, None)
        assert main._train_rank(config, None, World(0, ranks, 0, ranks)) == watched
        assert ("TRITON_HOME" in os.environ) == (kind == "cuda")
    assert not look()


def test_training_and_validation_both_count_as_progress(open_small_trainer, monkeypatch):
    clock = [0]
    with open_small_trainer() as trainer:
        monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        work = [trainer.step, trainer.validate, trainer.step]

        def wait(seconds):
            clock[0] += seconds
            if work:
                work.pop()()

        stall.note_progress()
        assert stall._stalls(100, wait)
    assert clock == [400]
