"""Raw files into a cached pair: one quick pass checks them and finds their key, and one tokenises them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nemo_optim.training.data.cache import Cache, Facts, key_of
from nemo_optim.training.data.corpus import UnfitText
from nemo_optim.training.data.encoding import Tokens, UncuttableText, encode_bytes, encode_text
from nemo_optim.training.data.indexed_dataset import Shard
from nemo_optim.training.data.progress import progress_bar
from nemo_optim.training.data.reading import Block, built_in_text, read_blocks
from nemo_optim.training.data.sources import Pair
from nemo_optim.training.data.tokenizer import BYTES, Vocabulary, load_backend
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.log_filters import import_quietly


@dataclass
class _Pass:
    """One reading of the files, or of the built-in text if there are none."""

    files: list[Path]
    text_key: str | None
    facts: Facts = field(default_factory=dict)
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
        self.facts = {"text": digest.hexdigest(), "documents": documents, "warnings": warnings[:1]}

    def _read(self, action: str, warnings: list[str]) -> Iterator[Block]:
        if not self.files:
            yield built_in_text(), True
        with progress_bar(action, self.files) as bar:
            for path in self.files:
                self.current = path
                yield from read_blocks(path, self.text_key, bar.update, warnings.append)


def check_text(files: list[Path], text_key: str | None, cache: Cache) -> Facts:
    """The checksum of the `text`, however it was saved, with its number of `documents` and any `warnings`."""

    def check() -> Facts:
        reading = _Pass(files, text_key)
        try:
            for _ in reading.blocks("checking"):
                pass
        except UnfitText as error:  # kept, as a run may go on with it and start many times
            return {"unfit": [error.cause, error.fix]}
        return reading.facts

    facts = cache.recall_files(files, ["text", text_key], check) if files else check()
    if "unfit" in facts:
        raise UnfitText(*facts["unfit"])
    return facts


def tokenise(
    files: list[Path], text_key: str | None, text: str, tokenizer: str, vocabulary: Vocabulary, cache: Cache
) -> tuple[Shard, int]:
    """`text` is the checksum from `check_text`. Also returns how many tokens are the unknown token."""

    def fill(folder: Path) -> Facts:
        reading = _Pass(files, text_key)
        try:
            facts = _write(Pair(folder / "tokens"), _encode(reading, tokenizer, vocabulary), vocabulary)
        except UncuttableText as error:
            raise ConfigError(f"in or shortly before {reading.current}, {error}") from None
        if reading.facts["text"] != text:
            raise ConfigError("the files in data.path changed while they were being read. Start again.")
        return facts | {"first_file": str(files[0].absolute()) if files else None, "tokenizer": tokenizer}

    folder, facts = cache.entry(key_of(text, vocabulary.digest), fill)
    return Shard(Pair(folder / "tokens"), facts["tokens"], facts["sha256"]), facts["unknown"]


def _encode(reading: _Pass, tokenizer: str, vocabulary: Vocabulary) -> Iterator[Tokens]:
    blocks, end = reading.blocks("tokenising"), [] if vocabulary.end is None else [vocabulary.end]
    if tokenizer == BYTES:
        return encode_bytes(blocks, end)
    return encode_text(blocks, load_backend(tokenizer), end)


def _write(pair: Pair, batches: Iterator[Tokens], vocabulary: Vocabulary) -> Facts:
    """A sequence is a batch of text, not a document: the builder holds its whole index in memory."""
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
