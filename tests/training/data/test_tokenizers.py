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
    STUB,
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
    assert "has no eos_token" in refusal(path, tokenizer="words", reset_position_ids=True)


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


def save_bpe(folder):
    """Write a small GPT-2 tokenizer as only its vocab.json and merges.txt."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    backend.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    Path(folder).mkdir()
    backend.model.save(folder)
    return backend


SPECIAL = "The <|endoftext|> and <X>  <x> Name.\n" + PROSE[:900] + "\n"


@pytest.mark.parametrize(
    "options",
    [
        {"split_special_tokens": True},
        {"split_special_tokens": True, "extra_special_tokens": ["<X>"]},
        {"add_prefix_space": True},
        {"add_bos_token": True, "add_eos_token": True},
        {"model_max_length": 8, "truncation_side": "left", "pad_token": "<X>", "padding_side": "left"},
        {"added_tokens_decoder": {"400": {"content": "<x>", "lstrip": True, "rstrip": True}}},
        {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_any_setting_gives_transformers_tokens(options):
    save_bpe("bpe"), write(Path("a.txt"), SPECIAL)
    config = Path("bpe/tokenizer_config.json")
    for chosen in ({}, options):  # The first must not leave its tokens in the cache for the second.
        write(config, json.dumps({"tokenizer_class": "GPT2Tokenizer"} | chosen))
        theirs = AutoTokenizer.from_pretrained("bpe")
        expected = theirs.encode(SPECIAL, add_special_tokens=False)
        assert tokens("a.txt", tokenizer="bpe") == [*expected, theirs.eos_token_id]


def test_a_released_run_keeps_its_unsplit_special_tokens():
    save_bpe("bpe")
    config = settings(write(Path("a.txt"), SPECIAL), tokenizer="bpe")
    saved = load_corpus(config).fingerprint
    del saved["train_tokens"]
    write(Path("bpe/tokenizer_config.json"), '{"split_special_tokens": true}')
    assert load_corpus(config).fingerprint["tokens"] > saved["tokens"]
    assert load_corpus(config, saved).fingerprint == saved


def test_bpe_dropout_is_turned_off(capsys):
    backend = save_bpe("bpe")
    expected, backend.model.dropout = backend.encode(SPECIAL).ids, 0.5
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained("dropout")
    assert tokens(write(Path("a.txt"), SPECIAL), tokenizer="dropout") == expected
    assert "BPE dropout is turned off" in capsys.readouterr().err


def test_a_vocabulary_and_merges_alone_are_gpt2s_bpe():
    expected, path = [*save_bpe("set[1]").encode(SPECIAL).ids, 0], write(Path("a.txt"), SPECIAL)
    assert tokens(path, tokenizer="set[1]") == expected
    write(Path("set[1]/special_tokens_map.json"), '{"eos_token": "<|endoftext|>"}')
    assert tokens(path, tokenizer="set[1]") == expected
    Path("set[1]/vocab.json").rename("gpt2-vocab.json")
    assert tokens(path, tokenizer="gpt2-vocab.json,set[1]/merges.txt") == expected
    save_tokenizer("gpt2-vocab.json,set[1]/merges.txt", Path("saved"))
    assert AutoTokenizer.from_pretrained("saved").encode(SPECIAL) == expected[:-1]
    assert "merges.txt is not a file" in refusal(path, tokenizer="gpt2-vocab.json,merges.txt")
    assert "cannot be loaded" in refusal(path, tokenizer="set[1]/merges.txt,gpt2-vocab.json")


def test_a_git_lfs_stub_is_refused_unless_it_is_not_needed():
    save_tokenizer("bytes", Path("saved"))
    write(Path("saved/tokenizer.model"), STUB)
    assert load_corpus(settings(write(Path("a.txt"), TEXT), tokenizer="saved")).vocab_size == 256
    write(Path("saved/tokenizer.json"), STUB)
    assert "tokenizer.json in data.tokenizer is a Git LFS stub" in refusal(None, tokenizer="saved")
    write(Path("bert/tokenizer_config.json"), '{"tokenizer_class": "BertTokenizer"}')
    write(Path("bert/vocab.txt"), STUB)  # which would load, as three words
    assert "git lfs pull" in refusal(None, tokenizer="bert")
