"""Runs the trainer's real command line inside the test process, so that NeMo is imported once."""

import json
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

SMALL = {
    "model.num_layers": 1,
    "model.hidden_size": 32,
    "model.seq_length": 16,
    "model.micro_batch_size": 4,
    "optim.sched.warmup_steps": 2,
    "trainer.precision": 32,
    "trainer.max_steps": 8,
    "trainer.log_every_n_steps": 1,
    "trainer.limit_val_batches": 2,
}


class NeedsNemo(pytest.Module):
    def collect(self):
        pytest.skip("needs NeMo, megatron-core and Hydra")


def pytest_pycollect_makemodule(module_path, parent):
    if os.environ.get("CI") != "true" and not all(map(find_spec, ("nemo", "megatron", "hydra"))):
        return NeedsNemo.from_parent(parent, path=module_path)
    return None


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
def train(tmp_path, monkeypatch, capsys):
    """`train("key=value", ...)` trains a very small model in a new folder."""
    from nemo_optim.training.main import main

    monkeypatch.chdir(tmp_path)
    results = []

    def run(*arguments, code=0):
        folder = tmp_path / f"run{len(results)}"
        given = {argument.lstrip("+~").partition("=")[0] for argument in arguments}
        defaults = {**SMALL, "exp_manager.explicit_log_dir": f"'{folder}'"}
        rest = [f"{key}={value}" for key, value in defaults.items() if key not in given]
        monkeypatch.setattr(sys, "argv", ["train.py", *sorted([*rest, *arguments], key=lambda a: a != "-m")])
        status, message = 0, ""
        try:
            with mock.patch.dict(os.environ):
                main()
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        out, err = capsys.readouterr()
        results.append(Result(status, out, err + message, folder))
        assert status == code, results[-1].err
        return results[-1]

    return run


@pytest.fixture
def open_small_trainer():
    """`with open_small_trainer("key=value", ...) as trainer` gives the objects behind such a run."""
    from hydra import compose, initialize_config_dir
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    from nemo_optim.training.config import Config
    from nemo_optim.training.data import load_corpus
    from nemo_optim.training.main import CONF
    from nemo_optim.training.run import open_trainer

    def open_small(*overrides):
        ConfigStore.instance().store(name="schema", node=Config)
        with initialize_config_dir(str(CONF), version_base="1.3"):
            settings = compose("config", [*(f"{key}={value}" for key, value in SMALL.items()), *overrides])
        config = OmegaConf.to_object(settings)
        return open_trainer(config, load_corpus(config))

    return open_small
