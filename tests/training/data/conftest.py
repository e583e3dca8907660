import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, tmp_path, monkeypatch):
    """An empty one for each test, which runs in a folder of its own."""
    folder = tmp_path_factory.mktemp("tokens")
    monkeypatch.setenv("NEMO_OPTIM_CACHE", str(folder))
    monkeypatch.chdir(tmp_path)
    return folder
