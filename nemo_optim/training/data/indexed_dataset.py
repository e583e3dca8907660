"""Validates a user's `.bin` and `.idx` files. megatron-core's reader trusts both, and is slow to import."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.data.cache import Cache, Metadata
from nemo_optim.training.data.sources import IndexedFiles
from nemo_optim.training.data.splits import UNREADABLE
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import progress_bar

_MAGIC, _HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHUNK = 2**20
_FIX = "Copy or build the .bin and .idx files again."


class Shard(NamedTuple):
    """An indexed dataset that has passed validation."""

    pair: IndexedFiles
    tokens: int
    sha256: str


def check_indexed_files(pair: IndexedFiles, cache: Cache) -> tuple[Shard, Metadata]:
    """Validate a dataset. The metadata has its `highest` token id, and the first sequence `where` it is."""
    with file_errors(UNREADABLE):
        metadata = cache.get_or_compute_for_files([pair.idx, pair.bin], "pair", lambda: _scan(pair))
    return Shard(IndexedFiles(pair.prefix.absolute()), metadata["tokens"], metadata["sha256"]), metadata


def _scan(pair: IndexedFiles) -> Metadata:
    dtype, sequences = _check_header(pair.idx)
    size, found = _check_pointers(pair.idx, dtype, sequences), pair.bin.stat().st_size
    if found != size:
        problem = "is truncated" if found < size else "belongs to another index"
        raise ConfigError(
            f"{pair.bin} {problem}: it has {found:,} bytes, and {pair.idx} lists {size:,}. {_FIX}"
        )
    if not size:
        raise ConfigError(f"{pair.bin} in data.path is empty. {_FIX}")
    digest, tokens, highest, place = hashlib.sha256(dtype.str.encode()), 0, -1, 0
    with progress_bar("checking", [pair.bin]) as bar:
        for chunk in _chunks(pair.bin, dtype, 0, size // dtype.itemsize):
            if chunk.min() < 0:
                where = _sequence_at(pair.idx, sequences, tokens + int(chunk.argmin()))
                raise ConfigError(f"{pair.bin}, sequence {where}: token id {chunk.min()} is negative. {_FIX}")
            if chunk.max() > highest:
                highest, place = int(chunk.max()), tokens + int(chunk.argmax())
            digest.update(chunk.data)
            tokens += len(chunk)
            bar.update(chunk.nbytes)
    where = _sequence_at(pair.idx, sequences, place)
    return {"tokens": tokens, "sha256": digest.hexdigest(), "highest": highest, "where": where}


def _check_header(idx: Path) -> tuple[np.dtype, int]:
    with idx.open("rb") as file:
        header, size = file.read(_HEADER.size), idx.stat().st_size
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise ConfigError(f"{idx} is not an index of megatron-core's: it does not start with MMIDIDX. {_FIX}")
    if size < _HEADER.size:
        raise ConfigError(f"{idx} is truncated: its {size} bytes are less than a header. {_FIX}")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise ConfigError(f"{idx} has version {version} and type {code}, not version 1 and integers. {_FIX}")
    needed = _HEADER.size + 12 * sequences + 8 * documents
    if size not in (needed, needed + sequences):  # a multimodal index has a byte more for each
        problem = "is truncated" if size < needed else "is damaged"
        raise ConfigError(f"{idx} {problem}: it has {size:,} bytes, and its header needs {needed:,}. {_FIX}")
    if not documents or np.fromfile(idx, "<i8", 1, offset=needed - 8)[0] != sequences:
        raise ConfigError(f"{idx} is damaged: its last document does not end at its last sequence. {_FIX}")
    return np.dtype(_DTYPES[code]), sequences


def _check_pointers(idx: Path, dtype: np.dtype, sequences: int) -> int:
    """Check that each sequence starts where the previous one ends. Returns the end of the last, in bytes."""
    end = done = 0
    all_pointers = _chunks(idx, np.dtype("<i8"), _HEADER.size + 4 * sequences, sequences)
    for lengths, pointers in zip(_lengths(idx, sequences), all_pointers, strict=True):
        ends = end + np.cumsum(lengths) * dtype.itemsize
        if (wrong := (lengths < 0) | (pointers != ends - lengths * dtype.itemsize)).any():
            where = done + wrong.argmax()
            raise ConfigError(f"{idx}, sequence {where}: it does not follow the one before. {_FIX}")
        end, done = int(ends[-1]), done + len(lengths)
    return end


def _sequence_at(idx: Path, sequences: int, token: int) -> int:
    before = 0
    for lengths in _lengths(idx, sequences):
        before += int((np.cumsum(lengths) <= token).sum())
        token -= int(lengths.sum())
    return before


def _lengths(idx: Path, sequences: int) -> Iterator[NDArray[np.int64]]:
    return (chunk.astype(np.int64) for chunk in _chunks(idx, np.dtype("<i4"), _HEADER.size, sequences))


def _chunks(path: Path, dtype: np.dtype, offset: int, count: int) -> Iterator[NDArray[Any]]:
    for start in range(0, count, _CHUNK):
        yield np.fromfile(path, dtype, min(_CHUNK, count - start), offset=offset + start * dtype.itemsize)


def last_token(shard: Shard) -> int:
    dtype, _ = _check_header(shard.pair.idx)
    return int(np.fromfile(shard.pair.bin, dtype, 1, offset=(shard.tokens - 1) * dtype.itemsize)[0])


class Stream(NamedTuple):
    """The `span` of a source's tokens that is used for training, or for validation."""

    name: str
    share: float
    shards: list[Shard]
    span: range
