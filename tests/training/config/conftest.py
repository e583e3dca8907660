from unittest import mock

import pytest


@pytest.fixture(scope="module", autouse=True)
def compose_once():
    """Hydra composes a config twice, first only to look for `hydra.mode`. No test sets that."""
    with mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None):
        yield


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """`jobs("key=value", ...)` gives the checked settings of each job that these arguments would start."""
    from nemo_optim.training import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is put back

    def compose(*arguments):
        found = []
        main._for_each_job(list(arguments), lambda config, _: found.append(config))
        return found

    return compose
