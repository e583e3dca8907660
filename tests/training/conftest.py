"""Runs the trainer's real command line inside the test process, so that NeMo is imported once."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tests.support.needs import skip_without
from tests.training.small import opened, small_arguments, small_config


def pytest_pycollect_makemodule(module_path, parent):
    return skip_without(("nemo", "megatron", "hydra"), module_path, parent)


@dataclass
class Result:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, key):
        return [row[key] for row in self.metrics]


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """An empty folder that stands for /dev and /sys, outside any SLURM job, whatever the tests run on."""
    from nemo_optim.kernels.gpu import detection as gpus

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(gpus, "_ROOT", tmp_path_factory.mktemp("machine"))
    return gpus._ROOT


@pytest.fixture
def train(tmp_path, monkeypatch, capsys, machine):
    """`train("key=value", ...)` trains a very small model in a new folder."""
    from nemo_optim.training.main import main

    monkeypatch.chdir(tmp_path)
    results = []

    def run(*arguments, code=0):
        folder = tmp_path / f"run{len(results)}"
        if not any(argument.startswith("exp_manager.explicit_log_dir=") for argument in arguments):
            arguments = (f"exp_manager.explicit_log_dir='{folder}'", *arguments)
        monkeypatch.setattr(sys, "argv", ["train.py", *small_arguments(*arguments)])
        status = 0
        try:
            with mock.patch.dict(os.environ):
                main()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        results.append(Result(status, out, err, folder))
        assert status == code, results[-1].err
        return results[-1]

    return run


@pytest.fixture
def open_small_trainer():
    """`with open_small_trainer("key=value", ...) as trainer` gives the objects behind such a run."""

    from nemo_optim.training.launch.device import pick_device
    from nemo_optim.training.launch.process_groups import process_group
    from nemo_optim.training.launch.world import World

    @contextmanager
    def open_small(*overrides):
        config, device = small_config(*overrides), pick_device(World())
        with (
            mock.patch.dict(os.environ),
            process_group(World(), device, "auto", 10),
            opened(config, device) as trainer,
        ):
            yield trainer

    return open_small
