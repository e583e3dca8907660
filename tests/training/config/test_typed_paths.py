"""A path arrives as it was typed, on the command line and in a file."""

import os
from itertools import cycle
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from nemo_optim.training import main
from nemo_optim.training.config.hydra_glue import read_yaml
from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.typed_paths import quote_paths

NUMBERS = ["1.10", "2026_12_25", "1e3", "+5", "true", "no", "010", "0x10", "2026-12-25", "1:30"]
NAMES = [*NUMBERS, "bücher.txt", "set[1]", "my (1).txt", "it's", "~/a", "lr=1e-3,bs=8", "a#b", "x/{a,b}.txt"]
KEYS = [
    *("exp_manager.explicit_log_dir", "exp_manager.exp_dir", "exp_manager.name", "model.init_from"),
    *("exp_manager.resume_from_checkpoint", "exp_manager.wandb_logger_kwargs.save_dir", "hydra.sweep.dir"),
    *("data.path", "data.val_path", "data.cache_dir", "data.tokenizer", "data_dir", "run.results_dir"),
    *("model.data.data_prefix", "model.data.data_prefix.train", "model.data.index_mapping_dir"),
    *("model.tokenizer.vocab_file", "model.tokenizer.merge_file", "model.tokenizer.type"),
    *("model.resume_from_checkpoint", "restore_from_path"),
]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(argument, *options):
    return OverridesParser.create().parse_override(quote_paths([argument, *options])[0])


@pytest.mark.parametrize("name", NAMES)
def test_on_the_command_line(name):
    assert {parse(f"{plus}{key}={name}").value() for key, plus in zip(KEYS, cycle(["", "++"]))} == {name}


@pytest.mark.parametrize("name", NUMBERS)
def test_in_a_file(name):
    Path("a.yaml").write_text(
        "".join(f"{key}: {name}\n" for key in KEYS) + f"data:\n  path: [0.50, {name}]\n"
    )
    settings = read_yaml(Path("a.yaml"))[0]
    assert settings.pop("data") == {"path": [0.5, name]}
    assert set(flatten(settings).values()) == {name}


def test_lists_blends_and_sweeps():
    assert parse("data.path=[0.70, 1.10, 3, [bücher.txt, set[1], 'a,b']]").value() == [
        *(0.7, "1.10"),
        *(3, ["bücher.txt", "set[1]", "a,b"]),
    ]
    sweep = parse("data.path=1.10,[a,bücher.txt],set[1]", "-m")
    assert list(sweep.sweep_string_iterator()) == ["'1.10'", "[a,'bücher.txt']", "'set[1]'"]
    for name in ("1.10", "1.20", "[1]", "a,b"):
        os.mkdir(name)
    assert parse("data.path=[1.10,1.20]").value() == ["1.10", "1.20"]
    assert [parse(f"data.path={name}", "-m").value() for name in ("[1]", "a,b")] == ["[1]", "a,b"]


def test_what_hydra_reads_rightly_stays_as_it_is():
    values = ["a.txt", "null", "", "'my (1).txt'", "my\\ a", "[0.50, a,  3 ,b]", "a,b", "choice(a,b)", "2024"]
    values += ["${oc.env:HOME}/a", "*.txt", "{train:[a]}"]
    arguments = [f"data.path={value}" for value in values] + [
        "optim.lr=1.10",
        "--config-dir=1.10",
        "~data.path",
    ]
    assert quote_paths(arguments) == arguments
    assert quote_paths(["-m", *arguments]) == ["-m", *arguments]


def test_through_nemos_spellings():
    Path("a.yaml").write_text(
        "model:\n  resume_from_checkpoint: 1.10\n  data: {index_mapping_dir: 2026_12_25}\n"
    )
    found, paths = [], ["model.resume_from_checkpoint=1.10", "model.data.index_mapping_dir=2026_12_25"]
    for arguments in (["a.yaml"], paths):
        blend = "model.data.data_prefix=[0.50,1.10,0.5,bücher]"
        main._for_each_job([*arguments, blend], lambda config, _: found.append(config))
    assert [(c.exp_manager.resume_from_checkpoint, c.data.cache_dir, c.data.path) for c in found] == [
        ("1.10", "2026_12_25", [0.5, "1.10", 0.5, "bücher"])
    ] * 2


def test_a_run_resumes_in_such_a_folder(train):
    folder = "set[1]"
    Path("bücher.txt").write_text("abc " * 500)
    settings = (f"exp_manager.explicit_log_dir={folder}", "data.path=bücher.txt", "data.cache_dir=2026_12_25")
    train(*settings, "trainer.max_steps=1")
    assert "after step 1" in train(f"{folder}/config.yaml", settings[0], "trainer.max_steps=2").out
    assert set(os.listdir()) == {folder, "bücher.txt", "2026_12_25"}
