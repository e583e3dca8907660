"""The library works where there is only torch and Numba, and never pays for NeMo's import."""

import subprocess
import sys
from pathlib import Path

HEAVY = {"nemo", "megatron", "hydra", "omegaconf", "lightning", "pytorch_lightning"}
HEAVY |= {"accelerate", "hivemind", "transformers"}


def loaded_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stdout.split()}


def test_the_package_alone_loads_nothing_heavy():
    assert not loaded_by("import nemo_optim") & {"torch", "numba", *HEAVY}


def test_every_public_name_and_a_step_load_no_framework():
    loaded = loaded_by(
        "import torch\n"
        "from nemo_optim import *\n"
        "weight = torch.ones(4, requires_grad=True)\n"
        "optimizer, scaler = MegatronFusedAdam([weight], max_norm=1.0), GradScaler('cpu')\n"
        "scaler.scale(weight.sum()).backward()\n"
        "scaler.step(optimizer)\n"
        "assert (weight < 1).all()"
    )
    assert not loaded & HEAVY


def test_the_gpu_tests_collect_with_no_framework_installed(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # Hydra has one
    assert "tests" in loaded_by(
        "import sys, pytest\n"
        f"sys.modules.update(dict.fromkeys({[*HEAVY, 'tqdm', 'yaml']}))\n"
        "assert pytest.main(['-m', 'gpu', '--collect-only', '-qq', '-p', 'no:cacheprovider']) == 0"
    )
