"""Files as people save them give a clean file's tokens, and broken ones a message."""

import codecs
import gzip
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from nemo_optim.training.data import formats, load_corpus, reading
from tests.training.data.helpers import (
    DOCUMENTS,
    LINES,
    TEXT,
    refusal,
    separated,
    settings,
    tokens,
    write,
    write_pair,
)

SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "notepad": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no-final-newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "two-gzips": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
}
GOOD = json.dumps({"text": "words " * 30}) + "\n"


@pytest.mark.parametrize("block", [7, 2**20])  # the small one splits characters and line endings
@pytest.mark.parametrize("saving", SAVINGS)
def test_however_a_file_was_saved(tmp_path, monkeypatch, capsys, saving, block):
    monkeypatch.setattr(reading, "_BLOCK", block)
    ending = ".GZ" * ("gzip" in saving)
    assert tokens(write(tmp_path / f"A.TXT{ending}", SAVINGS[saving](TEXT))) == separated(TEXT)
    assert tokens(write(tmp_path / f"A.JSONL{ending}", SAVINGS[saving](LINES))) == separated(*DOCUMENTS)
    assert not capsys.readouterr().err


def test_blank_lines_joined_files_and_another_key(tmp_path):
    loose = "\n" + LINES.replace("}\n", "} \n \t\n\n\ufeff")
    assert tokens(write(tmp_path / "a.json", loose)) == separated(*DOCUMENTS)
    body = write(tmp_path / "b.ndjson", json.dumps({"text": 1, "body": TEXT, "meta": {"body": ""}}))
    assert tokens(body, text_key="body") == separated(TEXT)
    assert tokens(write(tmp_path / "c.jsonl", LINES), text_key=None) == separated(LINES)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", GOOD + '\n{"text": "cut', "a.jsonl, line 3: bad JSON at column 10"),
        ("a.jsonl", GOOD + GOOD[:-1] + GOOD, "line 2: bad JSON"),
        ("a.jsonl", GOOD + '{"body": "x"}', 'line 2: the key "text" is missing (its keys: "body")'),
        ("a.jsonl", GOOD + '{"text": null}', 'line 2: "text" is null, not a string'),
        ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', 'line 2: the key "text" occurs twice'),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: \"text\" holds '\\ud83d'"),
        ("a.jsonl", GOOD + '"text"', "line 2: the line is a string"),
        ("a.jsonl", GOOD + '["text"]', "line 2: the line starts an array"),
        ("a.jsonl", GOOD + '{"a":' * 10**5, "line 2: the JSON is nested too deeply"),
        ("a.jsonl", GOOD.encode() * 2 + b'{"text": "caf\xe9"}', "line 3: byte 0xe9 is not valid UTF-8"),
        ("a.jsonl", '\n{"text": ""}\n', "a.jsonl in data.path is empty"),
        ("a.txt", b"", "a.txt in data.path is empty"),
        ("a.txt", codecs.BOM_UTF8, "a.txt in data.path is empty"),
        ("a.txt", TEXT.encode("utf-16-le"), "a.txt, line 1: it holds zero bytes"),
        ("a.txt", GOOD.encode("utf-16-be"), "a.txt, line 1: it holds zero bytes"),
        ("a.txt", "a\r\nb\r\nc".encode("utf-16")[:-1], "line 3: byte 0x63 is not valid UTF-16"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], "a.txt.gz is a damaged gzip file"),
        ("a.txt.gz", gzip.compress(b"one\r\ncaf\xe9 " * 99), "a.txt.gz, line 2: byte 0xe9"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_refused_with_its_line_and_cause(tmp_path, cache, name, content, expected):
    assert expected in refusal(write(tmp_path / name, content))
    assert not (cache / "tokens").exists()


def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK", 64)
    monkeypatch.setattr(formats, "MAX_RECORD", len(GOOD) - 1)
    path = write(tmp_path / "a.jsonl", GOOD.encode() + b'{"text": "' + b"x" * 999 + b"\xff")
    assert "line 2: the record is longer than the limit" in refusal(path)
    assert tokens(write(tmp_path / "a.txt", "x" * 999)) == separated("x" * 999 + "\n")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9 " * 20, "a.txt, line 3: byte 0xe9 is not valid UTF-8"),
        ("a.json", json.dumps(DOCUMENTS, indent=1).encode(), "a.json, line 1: the line starts an array"),
    ],
    ids=["latin-1", "any-json"],
)
def test_one_file_of_bytes_still_trains_with_a_warning(tmp_path, capsys, name, content, cause):
    path = write(tmp_path / name, content)
    assert bytes(load_corpus(settings(path)).val_samples(2, [1])[0].tolist()) == content[-9:]
    (warning,) = capsys.readouterr().err.splitlines()
    assert cause in warning
    assert cause in refusal([path, write(tmp_path / "b.txt", TEXT)])
    assert cause in refusal(path, tokenizer="distilbert/distilgpt2")


def test_json_lines_under_another_name_get_a_warning(tmp_path, capsys):
    assert tokens(write(tmp_path / "shard_00", LINES)) == separated(LINES)
    assert "shard_00 looks like JSON Lines" in capsys.readouterr().err


def test_folders_patterns_and_lists_keep_their_order(tmp_path, capsys):
    for name, content in {"b/z.txt": TEXT, "c.jsonl": LINES, "a": "first\n", ".DS_Store": "\0"}.items():
        write(tmp_path / "all" / name, content)
    write_pair(tmp_path / "all/bb", [1, 2], [3])
    assert tokens("all") == [*separated("first\n", TEXT), 1, 2, 3, *separated(*DOCUMENTS)]
    hidden, mixed = capsys.readouterr().err.splitlines()
    assert ".DS_Store" in hidden
    assert "JSON Lines such as all/c.jsonl" in mixed
    assert tokens("all/**/*.txt") == separated(TEXT)
    assert tokens(["all/c.jsonl", "all/bb.bin", "all/a"]) == [*separated(*DOCUMENTS), 1, 2, 3, *b"first\n\0"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ([], "must be a path or a list"),
        ({"train": "a.txt"}, "must be a path or a list"),
        ([0.5, "a.txt", 0.5], "do not alternate"),
        (["a.txt", 0.5], "do not alternate"),
        ([1, "a.txt", 0, "a.txt"], "weights above 0"),
        ([1, "a.txt", 1e-9, "a.txt"], "less than 1e-05"),
        (["a.txt", "./a.txt"], "names one file twice"),
        (["a.txt", "*.jsonl"], "data.path=*.jsonl does not exist"),
        ("nothing", "holds no files"),
        ("loop", "a link to a folder that holds it"),
        ("pipe", "not a regular file"),
    ],
    ids=str,
)
def test_a_wrong_path_is_refused(path, expected):
    write(Path("a.txt"), TEXT)
    for name in ("nothing", "loop"):
        os.mkdir(name)
    os.symlink(".", "loop/again")
    os.mkfifo("pipe")
    assert expected in refusal(path)


@pytest.mark.parametrize(
    ("suffix", "change", "expected"),
    [
        ("idx", lambda data: data[:-5], "p.idx is truncated"),
        ("idx", lambda data: data[:20], "p.idx is truncated"),
        ("idx", lambda data: b"", "p.idx is truncated"),
        ("idx", lambda data: b"TNTIDX" + data[6:], "not an index of megatron-core's"),
        ("idx", lambda data: data[:17] + b"\7" + data[18:], "not version 1 and integers"),
        ("idx", lambda data: data[:34] + b"\7" + data[35:], "p.idx, sequence 1: it does not follow"),
        ("idx", lambda data: data[:-8] + bytes(8), "p.idx is damaged"),
        ("idx", None, "p.idx does not exist"),
        ("bin", None, "p.bin does not exist"),
        ("bin", lambda data: data[:-2], "p.bin is truncated"),
        ("bin", lambda data: data[:200] + b"\0\1" + data[202:], "p.bin, sequence 1: token id 256 is past"),
        ("bin", lambda data: data[:-2] + b"\xff\xff", "p.bin, sequence 2: token id -1 is negative"),
    ],
)
def test_a_broken_pair_is_refused(suffix, change, expected):
    write_pair("p", range(100), range(50), [255], dtype=np.int16)
    assert tokens("p") == [*range(100), *range(50), 255]
    path = Path(f"p.{suffix}")
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert expected in refusal("p")


@pytest.mark.parametrize("ending", [b"\n", b"\xe9"], ids=["tokens", "raw-bytes"])
def test_a_corpus_is_sent_to_spawned_ranks_without_its_text(tmp_path, ending):
    corpus = load_corpus(settings(write(tmp_path / "a.txt", TEXT.encode() * 100 + ending)))
    sent = pickle.dumps(corpus)
    assert len(sent) < 2000
    assert (pickle.loads(sent).train_samples(1, range(9)) == corpus.train_samples(1, range(9))).all()
