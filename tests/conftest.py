"""Fixtures that run one test on every backend. Those on a GPU carry the `gpu` mark."""

import gc
import os
import runpy
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other tests' cores

import pytest
import torch

from tests.support.numba_lock import compile_in_turns
from tests.support.ranks import Ranks
from tests.support.scheduling import needs_frameworks, schedule
from tests.support.simulated_cuda import simulated_cuda
from tests.support.targets import Target

collect_ignore = ["megatron_lm"]  # `make megatron` runs these in an environment of its own.

STARTUP = str(Path(__file__).parent / "support/startup")
runpy.run_path(f"{STARTUP}/sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
compile_in_turns()

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

INTERPRETS = not HAS_GPU and bool(find_spec("triton") or os.environ.get("CI"))
if INTERPRETS:
    from tests.support.interpreter import speed_up_interpreter

    speed_up_interpreter()

NOT_INTERPRETED = "Triton is interpreted only where it is installed and there is no GPU"
INTERPRETED = pytest.param(
    Target("triton", "cpu"), marks=pytest.mark.skipif(not INTERPRETS, reason=NOT_INTERPRETED)
)
ON_GPU = pytest.param(Target("triton", "cuda"), marks=pytest.mark.gpu)
COMPILED = [Target("numba", "cpu"), INTERPRETED, ON_GPU]
REFERENCE = [Target("torch", "cpu"), pytest.param(Target("torch", "cuda"), marks=pytest.mark.gpu)]


@pytest.fixture(params=REFERENCE + COMPILED, ids=str)
def target(request):
    return request.param


@pytest.fixture(params=COMPILED, ids=str)
def compiled(request):
    """The backends that work on raw addresses."""
    return request.param


@pytest.fixture(params=[INTERPRETED], ids=str)
def interpreted(request):
    return request.param


@pytest.fixture(params=[INTERPRETED, ON_GPU], ids=str)
def triton(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def cuda():
    """The test runs on a machine with one simulated GPU."""
    with simulated_cuda() as simulation:
        yield simulation


@pytest.fixture(scope="session")
def ranks(request):
    pool = Ranks(frameworks=needs_frameworks(request.session.items))
    yield pool
    pool.close()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["NEMO_OPTIM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: runs on the simulated CUDA device, and needs no GPU")


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the marks
def pytest_collection_modifyitems(items):
    schedule(items)


def pytest_collection_finish():
    gc.freeze()  # Later collections then pass over all that has been imported.


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    simulates = item.get_closest_marker("simulated") or "cuda" in getattr(item, "fixturenames", ())
    if simulates and not INTERPRETS:
        pytest.skip(NOT_INTERPRETED)
