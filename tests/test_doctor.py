import pytest
import torch

from nemo_optim import cli
from nemo_optim.kernels.cpu import backend as numba_backend


def test_a_working_backend_passes(target, capsys):
    assert cli.main(["doctor", "--device", target.device, "--backend", target.backend]) == 0
    report = capsys.readouterr().out
    assert f"backend        {target.backend}" in report
    assert torch.__version__.partition("+")[0] in report
    assert report.count("matches the reference") == 3 + (target.device == "cuda")


def test_a_kernel_that_is_slightly_wrong_fails(monkeypatch, capsys):
    measure = numba_backend.NumbaBackend.measure
    monkeypatch.setattr(numba_backend.NumbaBackend, "measure", lambda *args: measure(*args) * 1.0001)
    assert cli.main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("FAILED: ArithmeticError: the norm differs") == 3


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_a_device_that_is_not_there_is_named(device, capsys):
    assert cli.main(["doctor", "--device", device]) == 1
    assert f"FAILED: {device} cannot be used" in capsys.readouterr().out
