"""One cluster for all tests of this folder. Without SLURM they skip, except in CI."""

import os
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.slurm.cluster import ROOT, Cluster, why_not


@pytest.fixture(scope="session")
def cluster():
    reason = why_not() if all(map(find_spec, ("nemo", "megatron", "hydra"))) else "needs NeMo and Hydra"
    if reason:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    # pytest's own folders have names too long for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, closing(Cluster(Path(name))) as started:
        started.wait_until_idle()
        yield started


@pytest.fixture
def checkout(tmp_path):
    """A folder to submit from, with a space in its name."""
    folder = tmp_path / "my checkout"
    folder.mkdir()
    for name in ("train.py", "scripts"):
        (folder / name).symlink_to(ROOT / name)
    return folder
