"""A data set's folder: its splits stay apart, and its metadata and Git LFS stubs are not trained on."""

import json
from pathlib import Path

import pytest

from nemo_optim.training.checkpoints.store import CHECKSUMS, MANIFEST, checksum
from nemo_optim.training.data import corpus_for_resume, load_corpus
from tests.training.checkpoints.jobs import metrics, newest
from tests.training.data.helpers import STUB, TEXT, refusal, separated, settings, tokens, write, write_pair

CARD = "---\nlicense: mit\n---\n# A data set\n"
RELEASED = {
    "tokens": 638,
    "sha256": "41239e4161ae88012231801bc3a75531b17d6ee0e35ae500feb23136a7a5a4ab",
    "shares": [1.0],
    "vocab_size": 256,
}
"""What the release before splits saved for `FOLDER`."""
FOLDER = {"README.md": CARD, "test.jsonl": "c", "train.jsonl": "a", "validation.jsonl": "b"}


def dataset(files):
    """Write the folder `set[1]`. A file that is given as one letter holds a document of that letter."""
    for name, content in files.items():
        if len(content) == 1:
            content = json.dumps({"text": content * 200}) if ".json" in name else content * 200
        write(Path("set[1]", name), content)
    return "set[1]"


def letters(corpus):
    """Return the letters that are trained on, and those that are validated on."""
    both = corpus.train_samples(1, range(200)), corpus.val_samples(None, range(corpus.val_windows))
    return tuple("".join(chr(token) for token in sorted(set(part.ravel())) if token > 10) for part in both)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (FOLDER, ("a", "b")),
        (
            {
                "README.md": CARD,
                ".gitattributes": "z",
                "dataset_infos.json": "{}",
                "stats.json": "{}",
                "load.py": "z",
                "eval_set/train-00000-of-00002.jsonl": "a",
                "eval_set/train-00001-of-00002.jsonl": "d",
                "eval_set/test-00000-of-00001.jsonl": STUB,
            },
            ("ad", "d"),
        ),
        ({"train/test_1.jsonl": "a", "val.jsonl": "b", "test/0.jsonl": "c", "extra.jsonl": "e"}, ("a", "b")),
        ({"README.md": "z", "wiki.train.raw": "a", "wiki.valid.raw": "b", "wiki.test.raw": "c"}, ("a", "b")),
        ({"README.md": "z", "LICENSE": "z", "contest.jsonl": "a", "trains.jsonl": "d"}, ("ad", "d")),
        ({"README.md": "\ufeff" + CARD.replace("\n", "\r\n"), "cover.png": "z", "book.txt": "a"}, ("a", "a")),
        ({".gitattributes": "*.parquet filter=lfs", "README.md": "z", "book.txt": "a"}, ("a", "a")),
        (
            {
                "README.md": "--- \nconfigs:\n- config_name: default\n  data_files:\n  - split: train_sft\n"
                "    path: [most/*]\n  - split: validation\n    path: rest.jsonl\n"
                "  - split: holdout\n    path: train2.jsonl\n---\n",
                "train2.jsonl": "c",
                "most/0.jsonl": "a",
                "rest.jsonl": "b",
            },
            ("a", "b"),
        ),
        (
            {
                "README.md": "---\nconfigs:\n- data_files:\n  - split: train\n    path: data/*\n---\n",
                "data/0.jsonl": "a",
                "raw/train.jsonl": "e",
            },
            ("a", "a"),
        ),
        (
            {"train/train-00000.jsonl": "a", "val/train-00000.jsonl": "b", "test/train-00000.jsonl": "c"},
            ("a", "b"),
        ),
        ({"train/00.jsonl": "a", "val.jsonl": "b", "test.jsonl": "c", "SHA256SUMS.txt": "z"}, ("a", "b")),
        ({"README.md": CARD, "train.txt": "a", "valid.txt": "b", "vocab.json": "z"}, ("a", "b")),
        ({"README.md": CARD, "book.txt": "a", "metadata.jsonl": "z", "train_stats.json": "z"}, ("a", "a")),
    ],
    ids=[
        *("three", "shards", "folders", "text", "no splits", "card", "attributes", "declared"),
        *("undeclared", "saved one by one", "checksums", "text beside json", "metadata"),
    ],
)
def test_a_data_set_trains_on_its_train_split_and_says_so(capsys, files, expected):
    assert letters(load_corpus(settings(dataset(files)))) == expected
    (warning,) = capsys.readouterr().err.splitlines()
    assert "data.path=set[1] is a data set" in warning


def test_other_folders_and_patterns_keep_every_file_and_warn_of_mixed_splits(capsys):
    folder = dataset({"README.md": "a", "main.py": "b", "test_main.py": "c", "train.py": "d"})
    for path in (folder, f"{folder}/*", f"./{folder}/**/*.[mp]*"):
        assert tokens(path) == separated(*(letter * 200 + "\n" for letter in "abcd"))
        assert "set[1]/test_main.py, which is named like a test" in capsys.readouterr().err


def test_split_words_in_a_users_own_names_leave_no_file_out(capsys):
    folder = dataset({"books.jsonl": "a", "dev-docs.jsonl": "b", "training_manuals.jsonl": "c"})
    assert tokens(folder) == separated(*(letter * 200 for letter in "abc"))
    assert "dev-docs.jsonl, which is named like a" in capsys.readouterr().err


def test_a_json_file_among_source_code_does_not_make_a_data_set():
    folder = dataset({"README.md": "a", "package.json": "{}", "test_main.py": "c", "train.py": "d"})
    assert len(tokens(folder, text_key=None)) == 3 * 202 + 4


def test_splits_that_are_declared_in_broken_yaml_are_refused():
    folder = dataset({"README.md": "---\nconfigs:\n- data_files: [\n---\n", "a.jsonl": "a"})
    assert "the header of set[1]/README.md in data.path" in refusal(folder)


def test_indexed_datasets_have_splits_too():
    Path("set[1]").mkdir()
    write_pair("set[1]/train", [97] * 99), write_pair("set[1]/val", [98] * 99)
    assert letters(load_corpus(settings("set[1]", cache_dir="cache[1]"))) == ("a", "b")


def test_a_validation_path_replaces_the_folders_own_split():
    folder = dataset(FOLDER)
    assert letters(load_corpus(settings(folder, val_path=f"{folder}/test*"))) == ("a", "c")
    assert letters(load_corpus(settings(f"{folder}/test.jsonl", val_path=folder))) == ("c", "b")
    assert letters(load_corpus(settings([1, folder, 1, f"{folder}/test.jsonl"]))) == ("ac", "bc")
    Path(folder, "validation.jsonl").unlink()
    assert "data.val_path=set[1] has several splits, but none for validation" in refusal(
        None, val_path=folder
    )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.zst", "a.parquet", "a.bin"])
def test_a_git_lfs_stub_is_refused(name):
    good = str(write(Path("good.txt"), TEXT))
    write(Path("clone", name), STUB * 2)
    if name == "a.bin":
        write(Path("clone/a.idx"), "small enough for Git")
    for path, options in [("clone", {}), (f"clone/{name}", {}), (good, {"val_path": "clone"})]:
        key = "data.val_path" if options else "data.path"
        assert f"clone/{name} in {key} is a Git LFS stub" in (message := refusal(path, **options))
        assert "git lfs pull" in message


def test_a_released_run_on_a_data_set_resumes_on_all_its_files(train):
    folder, job = dataset(FOLDER), ("optim.sched=null", "trainer.val_check_interval=2")
    every_file = f"data.path='{folder}/*'"
    straight = train(*job, every_file, "trainer.max_steps=6").folder
    run = train(*job, every_file, "trainer.max_steps=2").folder
    checkpoint = newest(run)
    manifest, old = json.loads((checkpoint / MANIFEST).read_text()), checksum(checkpoint / MANIFEST)
    write(checkpoint / MANIFEST, json.dumps(manifest | {"data": RELEASED}))
    sums = (checkpoint / CHECKSUMS).read_text()
    write(checkpoint / CHECKSUMS, sums.replace(old, checksum(checkpoint / MANIFEST)))
    for steps in (4, 6):
        train(
            *job,
            f"data.path='{folder}'",
            f"trainer.max_steps={steps}",
            f"exp_manager.explicit_log_dir='{run}'",
        )
    assert metrics(run) == metrics(straight)


def test_a_rank_that_does_not_know_of_the_released_run_gets_its_tokens(monkeypatch):
    config = settings(dataset(FOLDER))
    assert load_corpus(config).fingerprint["tokens"] == 201
    assert corpus_for_resume(config, load_corpus(config), RELEASED).fingerprint == RELEASED
    dataset({"train-2.txt": STUB})  # Such a run may hold what a new one refuses.
    Path("set[1]/README.md").unlink()
    saved = load_corpus(config, RELEASED).fingerprint
    monkeypatch.setattr("nemo_optim.training.data.loading.is_first_rank", lambda: False)
    assert corpus_for_resume(config, load_corpus(config), saved).fingerprint == saved
