"""A user's YAML file, as people really save it."""

import pytest
import yaml

from nemo_optim.training.config.resolve import resolve_clip
from nemo_optim.training.config.validation import max_seconds

CLEAN = """\
# Réglages
model: gpt2_small
trainer:
  max_steps: 10
  max_time: "1:00:00:00"
optim:
  name: adamw
  lr: 3e-4
  sched:
    name: WarmupAnnealing
    warmup_ratio: 0.1
"""


@pytest.fixture
def settings(jobs, tmp_path):
    """The settings that a job would get from these arguments, with this file as `name`."""

    def compose(content, *arguments, name="my.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return jobs(*arguments or [name])[0]

    return compose


def test_a_file_lies_over_the_defaults_and_under_the_command_line(settings):
    config = settings(CLEAN, "trainer.max_steps=7", "my.yaml")
    assert (config.trainer.max_steps, config.model.num_layers, config.checkpoint.keep) == (7, 12, 2)
    assert max_seconds(config.trainer) == 86400
    sched = {key: value for key, value in config.optim.pop("sched").items() if value is not None}
    assert sched == {"name": "WarmupAnnealing", "warmup_ratio": 0.1}
    expected = {"name": "adamw", "lr": 3e-4, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}
    assert config.optim == expected | {"max_norm": 1.0}
    assert settings(CLEAN, "my.yaml", "optim=sgd").optim["name"] == "sgd"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN.encode("utf-8-sig"), "my.yaml"),
        (CLEAN.encode("utf-16"), "my.yaml"),
        (b"\xfe\xff" + CLEAN.encode("utf-16-be"), "my.yaml"),
        (CLEAN.replace("\n", "\r\n"), "my.yaml"),
        (CLEAN.replace("\n", "  \n\n").rstrip(), "my.yaml"),
        (f"---\n{CLEAN}scaler:\n...\n", "my.yaml"),
        (CLEAN.replace('"', "").replace("10", "010"), "my.yaml"),
        (CLEAN.replace("model: gpt2_small", "defaults:\n  - model: gpt2_small\n  - _self_"), "my.yaml"),
        (CLEAN.replace("  lr: 3e-4\n", "") + "optim.lr: 0.0003\n", "my.yaml"),
        (CLEAN.replace("3e-4", "'3e-4'").replace("10", "'10'").replace("0.1", '"0.1"'), "my.yaml"),
        (CLEAN, "my.yml"),
        (CLEAN, "My Run (2).YAML"),
        (CLEAN, "lr=3e-4/config.yaml"),
    ],
    ids=range(13),
)
def test_a_variant_means_the_same(settings, content, name):
    assert settings(content, name=name) == settings(CLEAN)


@pytest.mark.parametrize("argument", ["trainer.gradient_clip_val", "optim.max_norm"])
@pytest.mark.parametrize("limit", [0, 2])
def test_the_command_line_wins_under_either_name_of_the_clip(settings, argument, limit):
    config = settings("trainer.gradient_clip_val: 0.5\noptim.max_norm: 0.5", "my.yaml", f"{argument}={limit}")
    resolve_clip(config, trainer_overridden=argument.startswith("trainer"))
    assert config.optim["max_norm"] == limit


def test_a_model_chosen_on_the_command_line_wins(settings):
    model = settings("model: {num_layers: 3, seed: 7}", "my.yaml", "model=gpt2_small").model
    assert (model.num_layers, model.seed) == (12, 7)


def test_dotted_keys_work_inside_a_block(settings):
    assert settings("optim:\n  sched.warmup_steps: 3").optim["sched"]["warmup_steps"] == 3


def test_a_quoted_false_is_false(settings):
    assert settings("optim:\n  capturable: 'False'").optim["capturable"] is False


def test_hydras_own_ways_in_get_the_same_care(settings):
    content = "defaults: [tiny]\r\nnum_layers: 010\r\n".encode("utf-16")
    assert settings(content, "--config-dir", ".", "model=mine", name="model/mine.YML").model.num_layers == 10


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("trainer:\n  max_steps: 1\n# é".encode("latin-1"), ["my.yaml, line 3", "UTF-8"]),
        ("trainer:\n  max_steps: 1".encode("utf-16-le"), ["my.yaml, line 1", "UTF-8"]),
        ("trainer:\n\tmax_steps: 1", ["my.yaml, line 2", "not tabs"]),
        ("trainer:\n  max_steps: 1\n  max_steps: 2", ["my.yaml, line 3", "duplicate key max_steps"]),
        ("trainer.max_steps: 1\ntrainer:\n  max_steps: 2", ["my.yaml", "twice"]),
        ("trainer: {}\n---\noptim: {}", ["my.yaml, line 2", "single document"]),
        ("trainer.max_steps=1", ["my.yaml", "key: value"]),
        ("trainer:\n  max_steps:\xa01\n  devices: 1", ["my.yaml, line 3", "non-breaking"]),
        ("# nothing\n", ["my.yaml is empty"]),
        ("trainer:\n  max_step: 1", ["trainer.max_step ", "trainer.max_steps?"]),
        ("trainer:\nmax_steps: 1", ["max_steps is not a setting", "trainer.max_steps?"]),
        ("trainer:\n  max_steps: 1,000", ["trainer.max_steps", "1,000"]),
        ("optim:\n  lr: 0,001", ["optim.lr=0,001", "number"]),
        ("optim:\n  lr: ${oops", ["my.yaml", "optim.lr"]),
        ("model: huge", ["model=huge is not known"]),
        ("defaults: [base]", ["my.yaml", "base", "--config-name my"]),
    ],
    ids=range(16),
)
def test_a_broken_file_gets_one_line(settings, capsys, content, expected):
    with pytest.raises(SystemExit):
        settings(content)
    (line,) = capsys.readouterr().err.splitlines()
    assert [text for text in expected if text not in line] == []


def test_a_runs_own_config_repeats_it_and_an_edit_keeps_the_default_folder(train, tmp_path):
    first = train("optim=adamw", "optim.lr=0.02", "trainer.max_steps=2")
    saved = yaml.safe_load((first.folder / "config.yaml").read_text())
    for steps in (2, 3):
        saved["trainer"]["val_check_interval"] = steps
        (tmp_path / "again.yaml").write_text(yaml.safe_dump(saved))
        last = train("again.yaml", "exp_manager.explicit_log_dir=null", "trainer.max_steps=2")
    assert "already finished" in last.out
    (last.folder,) = (tmp_path / "runs").iterdir()
    assert last.column("loss") == first.column("loss")
