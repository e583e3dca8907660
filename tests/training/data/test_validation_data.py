"""Which tokens validation sees. The pairs here hold tokens that are their own offsets."""

from pathlib import Path

import pytest

from nemo_optim.training.data import load_corpus, prepare
from tests.training.data.helpers import TEXT, refusal, settings, write, write_pair


@pytest.fixture(autouse=True)
def pairs(cache):
    write_pair("a", range(100)), write_pair("b", range(100, 150)), write_pair("c", range(150, 155))


def trained_on(corpus):
    """Return the end of the training tokens, rounded up to tens, since the last few may fit no window."""
    return int(corpus.train_samples(1, range(500)).max()) // 10 * 10 + 10


def predicted(corpus):
    labels = corpus.val_samples(None, range(corpus.val_windows + 2))[:, 1:]
    assert labels[-3, 0] >= 0 > labels[-2:].max()
    return labels[labels >= 0].tolist()


def test_with_a_validation_path_nothing_is_held_out(capsys):
    corpus = load_corpus(settings("a", val_path="b"))
    assert (trained_on(corpus), predicted(corpus)) == (100, [*range(101, 150)])
    assert corpus.val_samples(2, range(2))[:, 0].tolist() == [100, 141]
    assert corpus.summary == "a: 100 tokens to train on, 50 from b to validate"
    assert "validation  b: 50 tokens" in prepare(settings("a", val_path="b"))
    assert not capsys.readouterr().err


def test_a_blend_and_a_source_shorter_than_a_sample():
    corpus = load_corpus(settings("a", val_path=[1, "c", 3, "b"]))
    assert predicted(corpus) == [*range(151, 155), *range(101, 150)]
    assert corpus.val_samples(40, range(40)).tolist().count([*range(150, 155), -1, -1, -1, -1]) == 10


def test_the_test_fraction_is_never_read():
    corpus = load_corpus(settings("a", val_fraction=0.2, test_fraction=0.3))
    assert (trained_on(corpus), predicted(corpus)) == (50, [*range(51, 70)])


def test_raw_bytes_can_be_validated_whole():
    content = b"caf\xe9 " * 41
    assert bytes(predicted(load_corpus(settings(write(Path("a.txt"), content))))) == content[-19:]


def test_a_run_that_held_tokens_out_keeps_its_samples_when_it_gets_a_validation_path():
    saved = load_corpus(settings("a")).fingerprint
    corpus = load_corpus(settings("a", val_path="b"), saved)
    assert (corpus.fingerprint, trained_on(corpus), predicted(corpus)[0]) == (saved, 90, 101)
    saved = load_corpus(settings("a", val_path="b")).fingerprint
    assert load_corpus(settings("a", val_path="c"), saved).fingerprint == saved
    assert load_corpus(settings("a"), saved).fingerprint != saved  # It would validate on trained tokens.


def test_mistakes_name_the_validation_path(capsys):
    assert "data.val_path=missing does not exist" in refusal("a", val_path="missing")
    assert "e.txt in data.val_path is empty" in refusal("a", val_path=str(write(Path("e.txt"), "")))
    assert "in data.val_path has one token" in refusal("a", val_path=write_pair("one", [1]))
    assert "byte 0xe9" in refusal(write(Path("t.txt"), TEXT), val_path=str(write(Path("v.txt"), b"\xe9")))
    load_corpus(settings(["a", "b"], val_path="b", val_fraction=0.2))
    shared, fraction = capsys.readouterr().err.splitlines()
    assert "b.idx is in both data.path and data.val_path" in shared
    assert "data.val_fraction=0.2 holds nothing out" in fraction


def test_masks_warn_of_an_indexed_dataset_without_end_tokens(capsys):
    load_corpus(settings(write_pair("ended", [*range(1, 99), 0]), eod_mask_loss=True))
    assert not capsys.readouterr().err
    load_corpus(settings("a", eod_mask_loss=True))
    assert "--append-eod" in capsys.readouterr().err
