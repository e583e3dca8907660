"""`pip install --no-deps`, into an environment that has only torch, NumPy and one of the two compilers."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow

# The commands share a process, to import torch once.
SCRIPT = """
import sys, torch, nemo_optim
from nemo_optim import *
from nemo_optim.cli import main
assert nemo_optim.__file__.startswith(sys.prefix)
weight = torch.ones(4, requires_grad=True)
weight.sum().backward()
(optimizer := MegatronFusedAdam([weight], lr=0.5, max_norm=1.0, backend=sys.argv[1])).step()
assert torch.allclose(weight, torch.full((4,), 0.5)) and optimizer.last_step.grad_norm == 2
if sys.argv[1] == "numba":
    assert main(["doctor", "--device=cpu"]) == 0
    for command in ["report", "run"], ["inspect", "run"], ["export", "run", "out"], ["prepare"]:
        assert main(command) == 1
"""


def link(name, site):
    """Put an installed package and all that it requires into another environment."""
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for requirement in map(Requirement, package.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link(requirement.name, site)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("nemo_optim", "conf"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = ["wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "."]
    subprocess.run([sys.executable, "-m", "pip", *build], cwd=source, check=True)
    return next(source.glob("*.whl"))


@pytest.mark.parametrize("compiler", ["numba", "triton"])
def test_the_optimizers_step_and_the_trainer_says_what_it_lacks(tmp_path, wheel, compiler):
    pytest.importorskip(compiler)
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    for name in ("torch", "numpy", compiler):
        link(name, site)
    python = tmp_path / "bin/python"
    install = ["--python", python, "install", "--quiet", "--no-deps", "--no-index", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run(*command):
        environment = os.environ | {"TRITON_INTERPRET": "1"}
        del environment["PYTHONPATH"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    library, trainer = run(python, "-c", SCRIPT, compiler), run(tmp_path / "bin/nemo-optim-train")
    assert (library.returncode, trainer.returncode) == (0, 1), library.stdout + library.stderr
    (message,) = trainer.stderr.splitlines()
    assert all(word in message for word in ("error: ", "hydra-core", "nemo_toolkit", "--no-deps"))
    assert library.stderr.splitlines() == [message] * (4 if compiler == "numba" else 0)
