"""The Triton kernels compile for real GPUs, and the sm_90 code has the right shape.

With NEMO_OPTIM_ALL_VARIANTS=1 this covers every mix of dtypes, which takes several times as long.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nemo_optim.kernels.checks import FLOATS
from tests.kernels.variants import VARIANTS, name

pytestmark = pytest.mark.slow
TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]


@pytest.fixture(scope="module")
def reports():
    if not os.environ.get("CI"):
        pytest.importorskip("triton")

    def compile_for(target):
        done = subprocess.run(
            [sys.executable, "-m", "tests.kernels.compile_for_gpus", target],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(TARGETS, pool.map(compile_for, TARGETS), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_compiles(reports, target):
    updates = [f"update {name(variant)}" for variant in VARIANTS]
    assert reports[target].keys() == {"decide", *updates, *(f"measure {name([dtype])}" for dtype in FLOATS)}
    assert all(report["bytes"] for report in reports[target].values())


def test_nothing_spills_and_nothing_is_atomic(reports):
    for label, report in reports["sm_90"].items():
        assert (report["stack"], report["local"]) == (0, 0), label
        assert {access[:3] for access in report["accesses"]} == {"LDG", "STG"}, label
        assert report["reg"] <= 128, label


def wide(report, instruction):
    return sum(access.startswith(instruction) and ".128" in access for access in report["accesses"])


@pytest.mark.parametrize("variant", VARIANTS, ids=name)
def test_the_update_moves_every_aligned_byte_sixteen_at_a_time(reports, variant):
    """A thread has eight elements, so it moves the codes of an 8-bit moment in one access of eight bytes."""
    weight, master, grad, *moments = variant
    floats = [moment for moment in moments if moment.is_floating_point]
    written = weight.itemsize + (master != weight) * master.itemsize + sum(m.itemsize for m in floats)
    report, elements = reports["sm_90"][f"update {name(variant)}"], 8
    assert wide(report, "STG") == elements * written // 16
    assert wide(report, "LDG") == elements * (written + grad.itemsize) // 16
    assert report["accesses"].count("STG.E.64") == len(moments) - len(floats)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_measure_reads_sixteen_bytes_at_a_time(reports, dtype):
    assert wide(reports["sm_90"][f"measure {name([dtype])}"], "LDG") == 32 * dtype.itemsize // 16
