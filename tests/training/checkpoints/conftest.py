import pytest


@pytest.fixture
def no_plot(monkeypatch):
    """Skips the drawing, which takes a third of a very short run's time."""
    from nemo_optim.training.reporting import plot

    monkeypatch.setattr(plot, "draw", lambda *_: None)


@pytest.fixture
def job(train, tmp_path):
    """`job(...)` runs six steps in one folder, saving at every second."""
    from tests.training.checkpoints.jobs import write_text  # the GPU tests must collect without Hydra

    write_text(tmp_path / "text.txt")
    base = {"exp_manager.explicit_log_dir": "run", "data.path": "text.txt", "trainer.max_steps": 6}
    base["checkpoint.every_n_steps"] = 2

    def run(*arguments, code=0):
        given = {argument.partition("=")[0] for argument in arguments}
        return train(
            *(f"{key}={value}" for key, value in base.items() if key not in given), *arguments, code=code
        )

    run.folder = tmp_path / "run"
    return run
