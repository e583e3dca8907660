"""Tokenizes text files into the cache. A quick first pass checks them and computes their cache key."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nemo_optim.training.data.cache import Cache, Metadata, cache_key
from nemo_optim.training.data.encoding import Tokens, UnsplittableTextError, encode_bytes, encode_text
from nemo_optim.training.data.indexed_dataset import Shard, check_indexed_files
from nemo_optim.training.data.reading import Block, built_in_text, read_blocks
from nemo_optim.training.data.sources import IndexedFiles
from nemo_optim.training.data.splits import MalformedTextError
from nemo_optim.training.data.tokenizer import BYTES, Vocabulary, load_backend
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import progress_bar
from nemo_optim.training.launch.log_filters import import_quietly


@dataclass
class _TextReader:
    """One reading of the files, or of the built-in text if there are none."""

    files: list[Path]
    text_key: str | None
    metadata: Metadata = field(default_factory=dict)
    current: Path | None = None

    def blocks(self, action: str) -> Iterator[Block]:
        digest, documents = hashlib.sha256(), 0
        warnings: list[str] = []
        for data, last in self._read(action, warnings):
            digest.update(data)
            if last:
                digest.update(b"\xff")  # which UTF-8 never holds
                documents += 1
            yield data, last
        self.metadata = {"text": digest.hexdigest(), "documents": documents, "warnings": warnings[:1]}

    def _read(self, action: str, warnings: list[str]) -> Iterator[Block]:
        if not self.files:
            yield built_in_text(), True
        with progress_bar(action, self.files) as bar:
            for path in self.files:
                self.current = path
                yield from read_blocks(path, self.text_key, bar.update, warnings.append)


def check_text(files: list[Path], text_key: str | None, cache: Cache) -> Metadata:
    """Check text files. The metadata has the decoded `text`'s checksum, its `documents` and `warnings`."""

    def check() -> Metadata:
        reading = _TextReader(files, text_key)
        try:
            for _ in reading.blocks("checking"):
                pass
        except MalformedTextError as error:  # cached, since a run on raw bytes meets it at every start
            return {"unfit": [error.cause, error.fix]}
        return reading.metadata

    metadata = cache.get_or_compute_for_files(files, ["text", text_key], check) if files else check()
    if "unfit" in metadata:
        raise MalformedTextError(*metadata["unfit"])
    return metadata


def tokenize(
    files: list[Path], text_key: str | None, text: str, tokenizer: str, vocabulary: Vocabulary, cache: Cache
) -> tuple[Shard, int]:
    """Tokenize files whose checksum from `check_text` is `text`. Also returns the count of unknown tokens."""

    def fill(folder: Path) -> Metadata:
        reading = _TextReader(files, text_key)
        try:
            metadata = _write(
                IndexedFiles(folder / "tokens"), _encode(reading, tokenizer, vocabulary), vocabulary
            )
        except UnsplittableTextError as error:
            raise ConfigError(f"in or shortly before {reading.current}, {error}") from None
        if reading.metadata["text"] != text:
            raise ConfigError("the files in data.path changed while they were being read. Start again.")
        return metadata | {"first_file": str(files[0].absolute()) if files else None, "tokenizer": tokenizer}

    def verify(folder: Path, metadata: Metadata) -> bool:
        if metadata.get("tokens") == 0:  # The caller refuses these, with a better message.
            return True
        try:
            shard, _ = check_indexed_files(IndexedFiles(folder / "tokens"), cache)
        except ConfigError:
            return False
        return (shard.tokens, shard.sha256) == (metadata.get("tokens"), metadata.get("sha256"))

    folder, metadata = cache.entry(cache_key(text, vocabulary.digest), fill, verify)
    return Shard(IndexedFiles(folder / "tokens"), metadata["tokens"], metadata["sha256"]), metadata["unknown"]


def _encode(reading: _TextReader, tokenizer: str, vocabulary: Vocabulary) -> Iterator[Tokens]:
    blocks, end = reading.blocks("tokenizing"), [] if vocabulary.end is None else [vocabulary.end]
    if tokenizer == BYTES:
        return encode_bytes(blocks, end)
    return encode_text(blocks, load_backend(tokenizer, vocabulary.legacy), end)


def _write(pair: IndexedFiles, batches: Iterator[Tokens], vocabulary: Vocabulary) -> Metadata:
    """Write an indexed dataset. A sequence is a batch of documents, as the builder's index is in memory."""
    import_quietly(["megatron.core.datasets.indexed_dataset"])
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    digest, count, unknown = hashlib.sha256(np.dtype(vocabulary.dtype).str.encode()), 0, 0
    builder = IndexedDatasetBuilder(str(pair.bin), dtype=vocabulary.dtype)
    with builder.data_file:
        for batch in filter(len, batches):
            tokens = batch.astype(vocabulary.dtype, copy=False)
            builder.add_document(tokens, [len(tokens)])
            digest.update(tokens.data)
            count += len(tokens)
            if vocabulary.unknown is not None:
                unknown += int((tokens == vocabulary.unknown).sum())
        builder.finalize(str(pair.idx))
    return {"tokens": count, "sha256": digest.hexdigest(), "unknown": unknown}
