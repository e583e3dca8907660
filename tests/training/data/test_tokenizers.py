"""Hugging Face tokenizers give the tokens that Transformers gives for each whole document."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GPT2Config, PreTrainedTokenizerFast

from nemo_optim.training.data import encoding, load_corpus
from nemo_optim.training.data.reading import built_in_text
from nemo_optim.training.data.tokenizer import load_backend, save_tokenizer
from tests.training.data.helpers import (
    DOCUMENTS,
    GPT2,
    LINES,
    TEXT,
    refusal,
    settings,
    tokens,
    write,
)

PROSE = built_in_text().decode()[:6000]


def awkward_text():
    """Long stretches without a space, and runs whose tokens depend on where they start."""
    draw = random.Random(0)
    alphabets = [
        "ACGT",
        "0123456789",
        "東京都に住む🙂",
        " \n",
        "a",
        " ",
        "=",
        ["<|endoftext|>"],
        ["e\u0301", "'s"],
    ]
    runs = ["".join(draw.choices(letters, k=draw.randrange(200, 700))) for letters in alphabets * 2]
    return PROSE + "".join(runs) + PROSE


def trained(kind):
    """The designs that GPT-2 does not have."""
    special = {"vocab_size": 300, "special_tokens": ["?"], "show_progress": False}
    if kind == "wordpiece":
        backend, trainer = Tokenizer(models.WordPiece(unk_token="?")), trainers.WordPieceTrainer(**special)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.BertPreTokenizer()
    elif kind == "no-words":  # as Llama 2: a prefix on each text, and merges that cross spaces
        backend, trainer = Tokenizer(models.BPE(unk_token="?")), trainers.BpeTrainer(**special)
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:  # as Llama 3: digits in threes
        backend, trainer = Tokenizer(models.BPE(unk_token="?")), trainers.BpeTrainer(**special)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|\s+(?!\S)"), "isolated")
    backend.train_from_iterator(awkward_text().splitlines(), trainer)
    return backend


@pytest.mark.parametrize("kind", ["gpt2", "wordpiece", "no-words", "threes"])
def test_cutting_a_document_changes_no_token(monkeypatch, kind):
    backend, text = load_backend(GPT2) if kind == "gpt2" else trained(kind), awkward_text()
    monkeypatch.setattr(encoding, "_SEGMENT", 301)
    monkeypatch.setattr(encoding, "_BATCH", 2000)
    blocks = [(text[at : at + 999].encode(), at + 999 >= len(text)) for at in range(0, len(text), 999)]
    batches = list(encoding.encode_text(blocks * 2, backend, [0]))
    assert np.concatenate(batches).tolist() == [*backend.encode(text, add_special_tokens=False).ids, 0] * 2
    assert max(map(len, batches)) < 6000


def test_a_run_of_one_letter_is_cut_in_step_with_its_tokens_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_LONGEST", 5 * encoding._SEGMENT)
    text = "So " + "a" * 9 * encoding._SEGMENT + "\n"
    expected = load_backend(GPT2).encode(text).ids
    assert tokens(write(tmp_path / "a.txt", text), tokenizer=GPT2) == [*expected, 50256]
    monkeypatch.setattr(encoding, "_LONGEST", encoding._SEGMENT)
    assert "have no place to cut" in refusal(write(tmp_path / "b.txt", f"So {text}"), tokenizer=GPT2)


def test_a_name_gives_transformers_tokens_with_an_end_after_each_document(tmp_path, capsys):
    theirs, long = AutoTokenizer.from_pretrained(GPT2), PROSE * 9 + "\n"
    files = [write(tmp_path / "a.jsonl", LINES), write(tmp_path / "b.txt", long.encode("utf-16"))]
    expected = [token for text in [*DOCUMENTS, long] for token in [*theirs.encode(text), 50256]]
    capsys.readouterr()
    assert tokens(files, tokenizer=GPT2) == expected
    assert load_corpus(settings(files, tokenizer=GPT2)).vocab_size == 50257
    assert not capsys.readouterr().err
    save_tokenizer(GPT2, tmp_path / "saved")
    assert AutoTokenizer.from_pretrained("saved").encode(TEXT) == theirs.encode(TEXT)


def test_the_saved_byte_tokenizer_has_the_bytes_for_ids(tmp_path):
    save_tokenizer("bytes", tmp_path / "saved")
    GPT2Config().save_pretrained("saved")  # as in an export, where it must not bring GPT-2's own class
    saved, text = AutoTokenizer.from_pretrained("saved"), "".join(map(chr, range(2100))) + TEXT + "<0x80> ."
    assert saved.encode(text) == list(text.encode())
    assert saved.decode(list(text.encode())) == text
    assert (len(saved), saved.eos_token_id) == (256, 0)
    path = write(tmp_path / "a.jsonl", LINES)
    ours, theirs = (load_corpus(settings(path, tokenizer=name)) for name in ("bytes", "saved"))
    assert ours.fingerprint == theirs.fingerprint


def test_a_folder_is_read_again_when_it_changes_and_lost_text_gets_a_warning(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", '{"text": "a b c a b c"}\n' * 30)
    for words in ("?ab", "?ba"):
        backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="?"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.enable_truncation(4)
        PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?").save_pretrained("words")
        assert tokens(path, tokenizer="words") == [words.index("a"), words.index("b"), 0] * 60
        unknown, unseparated = capsys.readouterr().err.splitlines()
        assert "60 of 180 tokens" in unknown
        assert "no eos_token" in unseparated


def test_a_wrong_tokenizer_is_refused_and_its_code_is_not_run():
    assert "is not a folder" in refusal(None, tokenizer="./missing")
    assert "could not be downloaded from Hugging Face" in refusal(None, tokenizer="no/such/folder")
    GPT2Config().save_pretrained("weights")
    assert "holds no tokenizer.json" in refusal(None, tokenizer="weights")
    write(Path("damaged/tokenizer.json"), "{")
    assert "cannot be loaded" in refusal(None, tokenizer="damaged")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    write(Path("own/tokenizer_config.json"), json.dumps(own))
    write(Path("own/vocab.txt"), "a\n")
    write(Path("own/own.py"), "open('ran', 'w')")
    assert "its own code, which is never run" in refusal(None, tokenizer="own")
    assert not Path("ran").exists()
