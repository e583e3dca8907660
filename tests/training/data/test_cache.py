"""Tokens are made once, never stale, and whole whatever happens to the processes that make them."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nemo_optim.training.data import cache as caching
from nemo_optim.training.data import indexed_dataset, load_corpus, prepare, tokenization
from nemo_optim.training.data.cache import Cache
from nemo_optim.training.data.tokenizer import save_tokenizer
from tests.training.data.helpers import TEXT, refusal, separated, settings, tokens, write

ROOT = Path(__file__).parents[3]


def python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.fixture
def reads(monkeypatch):
    """The files that are read from here on."""
    seen, read = [], tokenization.read_blocks
    monkeypatch.setattr(
        tokenization, "read_blocks", lambda path, *rest: seen.append(path) or read(path, *rest)
    )
    return seen


def test_the_key_is_the_text_and_nothing_is_written_beside_it(tmp_path, cache):
    for path in (write(tmp_path / "a.txt", TEXT), write(tmp_path / "b.txt", TEXT.replace("\n", "\r\n"))):
        prepare(settings(path))
    assert len(list(cache.glob("tokens/*/*.bin"))) == 1
    assert sorted(os.listdir()) == ["a.txt", "b.txt"]


def test_a_file_is_read_again_only_if_it_is_fresh_or_touched(tmp_path, monkeypatch, reads):
    path = write(tmp_path / "a.txt", TEXT)
    for settled, total in [(3600, 2), (3600, 3), (-1, 4), (-1, 4)]:
        monkeypatch.setattr(caching, "_TIMESTAMP_SECONDS", settled)
        assert tokens(path) == separated(TEXT)
        assert len(reads) == total
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, TEXT.replace("Line", "line"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(path) == separated(TEXT.replace("Line", "line"))


def test_a_file_that_changes_between_the_passes_leaves_no_tokens(tmp_path, monkeypatch, cache):
    path = write(tmp_path / "a.txt", TEXT)
    monkeypatch.setattr(tokenization, "import_quietly", lambda _: write(path, TEXT * 2))
    assert "changed while" in refusal(path)
    assert not list(cache.glob("tokens/*/"))


@pytest.mark.parametrize("name", ["tokens.bin", "tokens.idx", "facts.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:10], lambda data: data[:36] + bytes(len(data) - 36)], ids=["cut", "zeroed"]
)
def test_damaged_tokens_are_made_again(tmp_path, cache, monkeypatch, capsys, name, damage):
    monkeypatch.setattr(caching, "_TIMESTAMP_SECONDS", -1)
    path = write(tmp_path / "a.txt", TEXT)
    for _ in range(2):  # The second has verified the entry, and has cached that.
        prepare(settings(path))
    file = next(cache.glob(f"tokens/*/{name}"))
    before, damaged = file.stat(), damage(file.read_bytes())
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(file, damaged), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens(path) == separated(TEXT)
    assert "were damaged, and have been rebuilt" in capsys.readouterr().err


def test_intact_tokens_are_verified_once_and_keep_their_released_key(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(caching, "_TIMESTAMP_SECONDS", -1)
    config = settings(write(tmp_path / "a.txt", TEXT))
    prepare(config)
    monkeypatch.setattr(tokenization, "_write", None)
    prepare(config)
    monkeypatch.setattr(indexed_dataset, "_scan", None)
    assert "/tokens/68203c94c6cf111d60c3fb8f8af44727/" in prepare(config)


def samples_from(config):
    return load_corpus(config).train_samples(1, range(5)).tolist()


def test_ranks_race_to_one_entry(ranks, tmp_path, cache):
    config = settings(write(tmp_path / "a.txt", TEXT * 3000), cache_dir=str(cache))
    assert ranks.run(2, samples_from, config) == [samples_from(config)] * 2
    assert len(list(cache.glob("tokens/*/"))) == 1


@pytest.mark.parametrize("locks", [True, False])
def test_racers_share_the_work_or_without_locks_the_result(cache, locks):
    if not locks:
        (cache / "tokens/key.lock").mkdir(parents=True)
    filled, all_filling = [], threading.Barrier(3)

    def fill(folder):
        filled.append(write(folder / "file", folder.name))
        if not locks:
            all_filling.wait(60)
        return {"by": folder.name}

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: Cache(None).entry("key", fill), range(3)))
    assert len(filled) == (1 if locks else 3)
    assert {facts["by"] for _, facts in found} == {(cache / "tokens/key/file").read_text()}
    assert not list(cache.glob("tokens/*.partial"))


def test_a_killed_process_leaves_nothing_in_the_way(cache):
    code = (
        "import os; from nemo_optim.training.data.cache import Cache\n"
        "Cache(None).entry('key', lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)))"
    )
    assert python(code).returncode == -signal.SIGKILL
    assert list(cache.glob("tokens/*.partial/half"))
    live = write(cache / "tokens/key.another-node.1.partial/half", "").parent
    folder, _ = Cache(None).entry("key", lambda _: {})
    assert os.listdir(folder) == ["facts.json"]
    assert list(cache.glob("tokens/*.partial")) == [live]


def test_a_hit_and_a_mistake_need_no_torch(tmp_path):
    save_tokenizer("bytes", tmp_path / "saved")
    summary = prepare(settings(write(tmp_path / "a.txt", TEXT), tokenizer="saved"))
    write(tmp_path / "b.jsonl", "{")
    done = python(
        "import sys; from nemo_optim.training import data, errors\n"
        "from nemo_optim.training.config import schema as config\n"
        "c = config.Config(data=config.DataConfig('a.txt', tokenizer='saved', val_fraction=0.1))\n"
        "c.model.seq_length = 8; print(data.prepare(c)); c.data.path = ['a.txt', 'b.jsonl']\n"
        "try: data.prepare(c)\n"
        "except errors.ConfigError as error: print(error, {'torch', 'megatron', 'pyarrow'} & {*sys.modules})"
    )
    assert summary.splitlines()[-1] in done.stdout, done.stderr
    assert "b.jsonl, line 1" in done.stdout
    assert done.stdout.endswith("set()\n")


def test_only_the_default_folder_falls_back_when_it_cannot_be_written(tmp_path, monkeypatch, capsys):
    path = write(tmp_path / "a.txt", TEXT)
    assert "Set data.cache_dir to another folder" in refusal(path, cache_dir="a.txt/cache")
    monkeypatch.delenv("NEMO_OPTIM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert f"{tmp_path}/nemo-optim-cache-" in prepare(settings(path))
    assert "is not writable" in capsys.readouterr().err
