"""Triton's cache folder and C compiler. Its driver is a stand-in that compiles as the real one does."""

import os
import socket
import stat
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from nemo_optim import MegatronFusedAdam, MixedPrecisionOptimizer, doctor
from nemo_optim.kernels.dispatch import resolve_backend
from nemo_optim.kernels.gpu import setup as triton_setup

triton = pytest.importorskip("triton")
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "home"), TRITON_INTERPRET="0"):
        for name in ("TRITON_HOME", "TRITON_CACHE_DIR", "CC"):
            os.environ.pop(name, None)
        yield


@pytest.fixture
def driver(monkeypatch):
    """Sets what happens when Triton loads its driver."""

    def install(load):
        monkeypatch.setattr(triton.runtime, "driver", type("Driver", (), {"active": property(load)})())

    return install


def compile_a_module(_):
    from triton.runtime.build import compile_module_from_src

    if forget := getattr(getattr(triton.runtime.build, "_find_compiler", None), "cache_clear", None):
        forget()
    compile_module_from_src("#include <Python.h>", "driver")


def cache():
    return Path(triton.knobs.cache.dir)


def test_the_cache_is_private_and_no_two_nodes_share_it(driver, tmp_path, monkeypatch):
    seen = []
    driver(lambda _: seen.append(cache()))  # The driver is the first thing that Triton caches.
    for host in ("node1", "node2"):
        os.environ.pop("TRITON_HOME", None)
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert resolve_backend("triton", CUDA) == "triton"
        assert stat.S_IMODE(Path(os.environ["TRITON_HOME"]).stat().st_mode) == 0o700
    assert [path.relative_to(tmp_path).parts[0] for path in seen] == [
        f"triton-{os.getuid()}-node{number}" for number in (1, 2)
    ]


@pytest.mark.parametrize("name", ["TRITON_HOME", "TRITON_CACHE_DIR"])
@pytest.mark.parametrize("before", [True, False], ids=["chosen before", "chosen after"])
def test_a_chosen_folder_stands(tmp_path, name, before):
    if not before:
        triton_setup.use_local_cache()
    os.environ[name] = str(tmp_path / "chosen")
    triton_setup.use_local_cache()
    assert cache().is_relative_to(tmp_path / "chosen")


@pytest.mark.parametrize("fault", ["writable by all", "a link", "another user's", "noexec"])
def test_a_temporary_folder_that_cannot_hold_libraries_is_passed_over(tmp_path, monkeypatch, fault):
    if fault == "another user's":
        monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    folder = tmp_path / f"triton-{os.getuid()}-{socket.gethostname()}"
    if fault == "a link":
        folder.symlink_to(tmp_path)
    elif fault == "writable by all":
        folder.mkdir()
        folder.chmod(0o777)
    elif fault == "noexec":
        monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    triton_setup.use_local_cache()
    assert cache().is_relative_to(tmp_path / "home/.triton/hosts" / socket.gethostname())


@pytest.fixture
def no_compiler(driver, tmp_path):
    driver(compile_a_module)
    os.environ["PATH"] = str(tmp_path)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    "build",
    [MegatronFusedAdam, lambda params: MixedPrecisionOptimizer(torch.optim.SGD(params))],
    ids=["fused", "wrapped"],
)
def test_a_missing_compiler_is_found_when_the_optimizer_is_built(build, monkeypatch):
    monkeypatch.setattr("nemo_optim.parallel.dtensors.check_weight", lambda _: None)  # It refuses fakes.
    with FakeTensorMode():
        weight = torch.empty(4, device=CUDA, requires_grad=True)
        with pytest.raises(ValueError, match=r"a C compiler.*apt-get install gcc .*backend=.torch."):
            build([weight])


def test_missing_headers_are_named_with_their_package(driver, tmp_path, monkeypatch):
    driver(compile_a_module)
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": str(tmp_path)})
    with pytest.raises(ValueError, match=f"Python.h, which.* {PYTHON}-dev` or .* {PYTHON}-devel`"):
        resolve_backend("auto", CUDA)


def test_a_wrong_cc_is_named(driver):
    driver(compile_a_module)
    os.environ["CC"] = "no-such-cc"
    with pytest.raises(ValueError, match="CC='no-such-cc', which is not a program"):
        resolve_backend("auto", CUDA)


@pytest.mark.usefixtures("no_compiler")
def test_no_compiler_is_needed_by_a_warm_cache_the_interpreter_or_the_torch_backend(driver):
    assert resolve_backend("torch", CUDA) == "torch"
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        triton_setup.prepare_triton()
        assert "TRITON_HOME" not in os.environ
    driver(lambda _: "loaded from the cache")
    assert resolve_backend("auto", CUDA) == "triton"


@pytest.mark.usefixtures("no_compiler")
def test_the_doctor_names_the_packages(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_describe", str)
    with FakeTensorMode():
        assert not doctor.diagnose("cuda:0", "auto")
    assert "FAILED: Triton needs a C compiler" in capsys.readouterr().out
