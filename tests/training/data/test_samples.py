"""Which tokens a position gets. The pairs here hold tokens that are their own offsets."""

import os

import numpy as np
import pytest

from nemo_optim.training.data import load_corpus
from tests.training.data.helpers import refusal, settings, write_pair


def numbered(length, **options):
    return load_corpus(settings(write_pair(f"p{length}", range(length)), **options))


def test_a_sample_depends_only_on_seed_and_position():
    together = numbered(250).train_samples(1, range(100))
    config = settings("p250")
    config.trainer.max_steps, config.model.global_batch_size, config.trainer.limit_val_batches = 10**9, 7, 0
    other = load_corpus(config)
    for position in np.random.default_rng(0).permutation(100).tolist():
        assert (other.train_samples(1, [position])[0] == together[position]).all()
    assert (other.train_samples(2, range(100)) != together).any()
    assert sorted(os.listdir()) == ["p250.bin", "p250.idx"]


def test_the_order_is_the_one_that_checkpoints_of_format_2_rely_on():
    assert numbered(250).train_samples(1234, [0, 1, 2, 27, 10**9])[:, 0].tolist() == [54, 94, 86, 26, 215]
    blend = load_corpus(settings([0.7, "p250", 0.3, write_pair("q", range(100, 256))]))
    assert blend.train_samples(1234, [0, 1, 2, 3, 4, 10**9 + 1])[:, 0].tolist() == [54, 224, 94, 86, 120, 217]


def test_an_epoch_visits_each_window_once_and_the_next_is_reshuffled():
    epochs = numbered(249, val_fraction=0).train_samples(1, range(300))[:, 0].reshape(10, 30)
    assert (np.diff(np.sort(epochs)) == 8).all()
    assert len({tuple(starts // 8) for starts in epochs}) == 10
    assert len(set(epochs[:, 0] % 8)) > 3
    assert abs(np.corrcoef(epochs.ravel(), np.arange(300) % 30)[0, 1]) < 0.2


@pytest.mark.parametrize(("length", "seq_length"), [(9, 8), (10, 8), (16, 8), (17, 8), (25, 8), (5, 1)])
def test_samples_are_runs_of_the_text_at_any_length(length, seq_length):
    samples = numbered(length, val_fraction=0, seq_length=seq_length).train_samples(3, range(60))
    assert (samples.shape, samples.dtype) == ((60, seq_length + 1), np.int64)
    assert (np.diff(samples) == 1).all()
    assert samples.min() == 0


@pytest.mark.parametrize("count", [2, 5, 500])
def test_validation_is_the_end_even_of_one_document(count):
    corpus = numbered(200)
    val, train = corpus.val_samples(count, range(count)), corpus.train_samples(1, range(200))
    assert (val.min(), val.max()) == (180, 199)
    assert train.max() < 180


def test_samples_run_on_over_documents_and_pairs():
    parts = [write_pair("a", range(3), [], range(3, 90)), write_pair("b", [90], dtype=np.int32)]
    joined = load_corpus(settings([*parts, write_pair("c", range(91, 200), dtype=np.uint8)]))
    assert (joined.train_samples(1, range(50)) == numbered(200).train_samples(1, range(50))).all()


def test_a_stream_too_long_for_one_sequence_loses_no_token(monkeypatch):
    monkeypatch.setattr("nemo_optim.training.data.sampling._LONGEST_SEQUENCE", 50)
    samples = numbered(249, val_fraction=0).train_samples(1, range(30))
    assert len(set(samples.ravel())) == np.ptp(samples) + 1 == 241


def test_a_blend_keeps_its_weights_and_holds_out_the_end_of_each_source(caplog):
    write_pair("a", range(100)), write_pair("b", range(100, 150)), write_pair("c", range(150, 250))
    corpus = load_corpus(settings([0.7, "a", 0.3, ["b", "c"]], seq_length=4))
    for first in (0, 10**6 - 100, 10**10):
        starts = corpus.train_samples(1, range(first, first + 200))[:, 0]
        assert abs(np.cumsum(starts < 100) - 0.7 * np.arange(1, 201)).max() < 2
    train, val = corpus.train_samples(1, range(300)), corpus.val_samples(100, range(100))
    assert set(val.ravel()) == {*range(90, 100), *range(235, 250)}
    assert (val[:, 0] < 100).sum() == 70
    assert not set(val.ravel()) & set(train.ravel())
    assert len(set(train[train[:, 0] < 100, 0][:21])) == 21  # one epoch of the first source
    assert not caplog.records

    assert load_corpus(settings(["7", "a", "3", ["b", "c"]])).fingerprint == corpus.fingerprint
    assert load_corpus(settings([0.6, "a", 0.4, ["b", "c"]])).fingerprint != corpus.fingerprint
    assert "b in data.path is too short" in refusal([1, "a", 1, "b"])
