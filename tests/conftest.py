"""Fixtures that run one test on every back end. Those on a GPU carry the `gpu` mark."""

import os
from importlib.util import find_spec

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads would spin on the other tests' cores

import pytest
import torch

from tests.support.ranks import Ranks
from tests.support.simulated_cuda import simulated_cuda
from tests.support.targets import Target

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported

INTERPRETS = not HAS_GPU and bool(find_spec("triton") or os.environ.get("CI"))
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
    """The back ends that work on raw addresses."""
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
def ranks():
    pool = Ranks()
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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    simulates = item.get_closest_marker("simulated") or "cuda" in getattr(item, "fixturenames", ())
    if simulates and not INTERPRETS:
        pytest.skip(NOT_INTERPRETED)
