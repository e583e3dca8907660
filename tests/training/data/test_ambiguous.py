"""Data that could mean two things, or is probably not what was meant."""

import gzip
from pathlib import Path

import pytest

from nemo_optim.training.data import load_corpus, prepare
from nemo_optim.training.errors import ConfigError
from tests.training.small import small_config

TEXT = b"to be or not to be\n" * 5000


def test_folders_named_by_numbers_are_not_taken_for_a_blend():
    for year in ("2023", "2024"):
        Path(year).mkdir()
        Path(year, "a.txt").write_bytes(TEXT)
    with pytest.raises(ConfigError, match=r"write \./2023"):
        prepare(small_config("data.path=[2023,2024]"))
    for setting in ("[./2023,./2024]", "[0.5,2023,0.5,2024]"):
        assert load_corpus(small_config(f"data.path={setting}")).fingerprint["tokens"] == 2 * len(TEXT) + 2


def test_late_zeros_get_one_warning_with_their_line(capsys):
    Path("a.txt").write_bytes(TEXT + bytes(3 * 2**20))
    prepare(small_config("data.path=a.txt"))
    assert capsys.readouterr().err.count("a.txt, line 5001: it holds zero bytes") == 1


def test_a_file_beside_its_gzip_gets_a_warning(capsys):
    Path("books").mkdir()
    Path("books/a.txt").write_bytes(TEXT)
    Path("books/a.txt.gz").write_bytes(gzip.compress(TEXT))
    prepare(small_config("data.path=books"))
    assert "both books/a.txt and books/a.txt.gz" in capsys.readouterr().err
