"""Parquet and compressed files give the tokens of plain JSON Lines, and other formats are named."""

import bz2
import gzip
import io
import json
import lzma
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nemo_optim.training.data import formats, load_corpus
from tests.training.data.helpers import DOCUMENTS, LINES, TEXT, refusal, separated, settings, tokens, write

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

COMPRESS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}
each_compression = pytest.mark.parametrize("suffix", COMPRESS)


def parquet(texts, name="a.parquet", key="text", **options):
    pq.write_table(pa.table({"id": range(len(texts)), key: texts}), name, **options)
    return Path(name)


@each_compression
def test_a_compressed_file_gives_the_same_tokens(capsys, suffix):
    compress, data = COMPRESS[suffix], LINES.encode()
    assert tokens(write(Path(f"a.jsonl.{suffix}"), compress(data))) == separated(*DOCUMENTS)
    joined = compress(data[:50]) + compress(data[50:])  # as pbzip2, pzstd and cat write them
    assert tokens(write(Path(f"B.JSON.{suffix.upper()}"), joined)) == separated(*DOCUMENTS)
    assert tokens(write(Path("no suffix"), compress(TEXT.encode("utf-16")))) == separated(TEXT)
    assert not capsys.readouterr().err


def test_zstd_with_a_long_window_and_a_skippable_frame():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    data = b"\x50\x2a\x4d\x18\1\0\0\0?" + packer.compress(LINES.encode()) + packer.flush()
    assert tokens(write(Path("a.jsonl.zst"), data)) == separated(*DOCUMENTS)


@pytest.mark.parametrize(
    "start", ["BZh9 is a word", "PAR1 is a gene", "ARROW1 points left", "%PDF-1.4 is old"]
)
def test_text_that_starts_like_another_format_is_text(start):
    assert tokens(write(Path("a.txt"), start + TEXT)) == separated(start + TEXT)


@each_compression
def test_a_damaged_compressed_file_is_refused(suffix):
    letters = np.random.default_rng(0).integers(97, 123, 400_000, np.uint8).tobytes()
    whole = COMPRESS[suffix](letters)
    for damaged in (whole[:-9], whole[:20], whole + bytes(6) + whole[6:]):
        assert "is a damaged" in refusal(write(Path(f"a.{suffix}"), damaged))


@each_compression
def test_the_record_limit_holds_before_a_compressed_record_is_expanded(monkeypatch, suffix):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    data = COMPRESS[suffix](LINES.encode() + b'{"text": "') + COMPRESS[suffix](b"x" * 2**20) * 300
    path = write(Path(f"a.jsonl.{suffix}"), data)
    tracemalloc.start()
    try:
        assert "line 5: the record is longer than the limit of 1,000" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 3, "compression": "zstd", "use_dictionary": False},
        {"name": "a.parquet.gzip", "compression": "gzip", "data_page_version": "2.0"},
        {"name": "A.PARQUET", "key": "meta.body", "write_page_checksum": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_parquet_gives_the_same_tokens(capsys, kind, options):
    texts = pa.array(DOCUMENTS * 40)
    path = parquet(texts.dictionary_encode() if kind == "dictionary" else texts.cast(kind), **options)
    assert tokens(path, text_key=options.get("key", "text")) == separated(*DOCUMENTS * 40)
    assert not capsys.readouterr().err


def test_all_formats_share_one_cache_entry_and_fingerprint(cache):
    paths = [write(Path(f"a.jsonl.{suffix}"), pack(LINES.encode())) for suffix, pack in COMPRESS.items()]
    paths += [write(Path("a.jsonl"), LINES), parquet(DOCUMENTS)]
    assert len({json.dumps(load_corpus(settings(path)).fingerprint) for path in paths}) == 1
    assert len(list(cache.glob("tokens/*/"))) == 1


def test_a_folder_of_parquet_needs_no_header_in_its_readme():
    write(Path("set/README.md"), TEXT), write(Path("set/load.py"), TEXT), write(Path("set/_SUCCESS"), "")
    parquet(DOCUMENTS, "set/part-0.parquet")
    assert tokens("set") == separated(*DOCUMENTS)


def test_a_wrong_parquet_file_is_refused_with_its_row_and_cause():
    assert 'no column "text" (its columns: "id", "body")' in refusal(parquet([TEXT], key="body"))
    assert "no column null" in refusal(parquet([TEXT]), text_key=None)
    assert '"id" holds int64, not strings' in refusal(parquet([TEXT]), text_key="id")
    assert "holds list<" in refusal(parquet([[TEXT]]))
    assert 'row 3: "text" is null' in refusal(parquet([TEXT, TEXT, None], row_group_size=2))
    assert "row 2: byte 0xe9 is not valid UTF-8" in refusal(parquet([b"a", b"caf\xe9"]))
    assert "is empty" in refusal(parquet(pa.array([], "string")))
    pq.write_table(pa.table([[TEXT], [TEXT]], names=["text", "text"]), "two.parquet")
    assert "has two columns" in refusal("two.parquet")
    whole = parquet([TEXT], compression="none", write_page_checksum=True).read_bytes()
    for damaged in (whole[:-20], whole.replace(b"Line 4", b"Lime 4"), b"<html>Not found</html>", b""):
        assert "a.parquet is a damaged Parquet file" in refusal(write(Path("a.parquet"), damaged))


def test_the_record_limit_holds_for_parquet(monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    assert tokens(parquet(["é" * 1000])) == separated("é" * 1000)
    assert "row 2: the record is longer than the limit of 1,000" in refusal(parquet(["a", "x" * 1001]))
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)  # so this one is refused without decoding it
    assert "row 1: the record is longer" in refusal(parquet(["x" * 2**21]))


def test_a_row_group_is_not_held_in_memory():
    from nemo_optim.training.data.parquet import read_documents

    path, before = (
        parquet([f"{n:05}" * 1000 for n in range(10_000)], compression="none"),
        pa.total_allocated_bytes(),
    )
    assert pq.ParquetFile(path).num_row_groups == 1
    held = [pa.total_allocated_bytes() - before for _ in read_documents(path, "text", lambda _: None)]
    assert (len(held), max(held) < path.stat().st_size / 2) == (10_000, True)


def test_a_format_that_is_not_read_is_named(capsys):
    path = write(Path("a.jsonl"), LINES)
    with zipfile.ZipFile("a.zip", "w") as archive, tarfile.open("a.tar.gz", "w:gz") as tar:
        archive.write(path), tar.add(path)
    table, stream = pa.table({"text": DOCUMENTS}), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as writer:  # as Dataset.save_to_disk writes it
        writer.write(table)
    np.save("a.npy", np.arange(999))
    for name, expected in {
        "a.zip": "a zip archive",
        "a.tar.gz": "a tar archive",
        "a.npy": "a NumPy array",
        write(Path("a.arrow"), stream.getvalue()): "an Arrow file",
        write(
            Path("a.gz.xz"), lzma.compress(gzip.compress(TEXT.encode()))
        ): "a file that is compressed twice",
    }.items():
        assert f"{name} in data.path is {expected}" in refusal(name)
    assert tokens(write(Path("a.csv"), TEXT)) == separated(TEXT)
    assert "does not parse CSV" in capsys.readouterr().err


def test_a_missing_library_matters_only_to_its_own_files(monkeypatch):
    path = parquet(DOCUMENTS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "Parquet needs the package pyarrow" in refusal(path)
    assert tokens(write(Path("a.jsonl"), LINES)) == separated(*DOCUMENTS)
