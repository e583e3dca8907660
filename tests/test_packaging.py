"""The package's requirements and the Dockerfile, against what NVIDIA's PyTorch images hold."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
NVIDIA = {"torch": "2.11.0a0+a6c236b9fd.nv26.3.46836102", "triton": "3.7.1+gitf797708c.nv26.7"}

# In place of python and nemo-optim. It logs each call, and answers `pip list` as one of those images would.
PROGRAM = """#!/bin/sh
echo "constraint=[$PIP_CONSTRAINT] $*" >> calls.txt
case "$*" in
    *"pip list"*) printf 'torch==%s\\nprotobuf==4.24.4\\n' "$TORCH" ;;
    *"$FAILING"*) exit 1 ;;
esac
"""


def accepts(name, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])
    (found,) = (requirement for requirement in requirements if requirement.name == name)
    return found.specifier.contains(version, prereleases=True)  # as pip does for an installed package


@pytest.mark.parametrize(("name", "version"), NVIDIA.items())
def test_nvidias_builds_are_accepted(name, version):
    assert accepts(name, version)


def test_an_older_torch_is_not():
    assert not accepts("torch", "2.10.1")


def build(folder, failing="nothing fails"):
    """Run the Dockerfile's ENV and RUN lines in a shell. Returns the exit status."""
    for name in ("python", "nemo-optim"):
        (folder / name).write_text(PROGRAM)
        (folder / name).chmod(0o755)
    (folder / "constraints.txt").symlink_to(ROOT / "constraints.txt")
    lines = re.findall(
        r"^(ENV|RUN) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE
    )
    script = " && ".join(f"export {rest}" if kind == "ENV" else f"({rest})" for kind, rest in lines)
    base = {"PIP_CONSTRAINT": "/etc/pip/constraint.txt", "TORCH": NVIDIA["torch"], "FAILING": failing}
    env = base | {"PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(["sh", "-c", script], cwd=folder, env=env).returncode


def test_the_image_keeps_its_bases_torch_and_drops_its_other_pins(tmp_path):
    assert build(tmp_path) == 0
    assert "constraint=[] -m pip install" in (tmp_path / "calls.txt").read_text()
    pins = (tmp_path / "pins.txt").read_text()
    assert f"torch=={NVIDIA['torch']}\n" in pins
    assert "protobuf" not in pins


@pytest.mark.parametrize("module", ["nemo.core", "megatron.core"])
def test_the_build_fails_if_the_trainers_libraries_cannot_be_imported(tmp_path, module):
    assert build(tmp_path, failing=module) == 1
