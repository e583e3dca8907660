import numpy as np
import pytest

from nemo_optim.training.config import Config
from nemo_optim.training.data import Corpus, load_corpus


def numbered(train, val=50, seq_length=8):
    """A corpus whose tokens are their own offsets."""
    return Corpus(
        "numbers", np.arange(train + val), np.arange(train), np.arange(train, train + val), seq_length
    )


def test_a_sample_depends_only_on_seed_and_position():
    corpus = numbered(200)
    together = corpus.train_samples(1, range(100))
    for position in np.random.default_rng(0).permutation(100):
        assert (numbered(200).train_samples(1, [position])[0] == together[position]).all()
    assert (corpus.train_samples(2, range(100)) != together).any()


def test_an_epoch_visits_each_window_once_and_the_next_is_reshuffled():
    first, second = numbered(809).train_samples(1, range(200))[:, 0].reshape(2, 100)
    for starts in (first, second):
        assert set(np.diff(np.sort(starts))) == {8}
    assert (first // 8 != second // 8).any()


@pytest.mark.parametrize("length", range(9, 36))
def test_samples_are_runs_of_the_training_text_at_any_length(length):
    samples = numbered(length).train_samples(3, range(200))
    assert samples.shape == (200, 9)
    assert (np.diff(samples) == 1).all()
    assert samples.min() == 0


@pytest.mark.parametrize("count", [2, 5, 500])
def test_validation_spans_the_held_out_text(count):
    samples = numbered(100).val_samples(count, range(count))
    assert (samples.min(), samples.max()) == (100, 149)


def test_the_end_of_the_file_is_held_out(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"a" * 900 + "é".encode() * 50)
    config = Config()
    config.data.path, config.data.val_fraction, config.model.seq_length = str(path), 0.1, 8
    corpus = load_corpus(config)
    assert (corpus.train.tobytes(), corpus.val.tobytes().decode()) == (b"a" * 900, "é" * 50)
