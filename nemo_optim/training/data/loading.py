"""Loads the corpus that a config names: checks every file, then tokenizes what the cache lacks."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.cache import Cache, Metadata
from nemo_optim.training.data.indexed_corpus import IndexedCorpus
from nemo_optim.training.data.indexed_dataset import Shard, Stream, check_indexed_files
from nemo_optim.training.data.raw_corpus import RawCorpus, is_raw, open_raw
from nemo_optim.training.data.sources import IndexedFiles, Source, find_sources
from nemo_optim.training.data.splits import MalformedTextError, split_train_val
from nemo_optim.training.data.tokenization import check_text, tokenize
from nemo_optim.training.data.tokenizer import Vocabulary, describe_tokenizer
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import table, warn
from nemo_optim.training.launch.world import is_first_rank

Corpus = IndexedCorpus | RawCorpus


class _Checked(NamedTuple):
    """An indexed dataset, or consecutive text files, with the metadata from checking them."""

    what: Shard | list[Path]
    metadata: Metadata


def load_corpus(config: Config, saved: dict[str, Any] | None = None) -> Corpus:
    """Check the data, fill the token cache, and open the corpus. Many processes may call this at once.

    `saved` is the data's fingerprint in the checkpoint that the run will resume from, if there is one.
    """
    if isinstance(saved, dict) and is_raw(saved) and (raw := open_raw(config)):
        return raw
    try:
        return _load_indexed(config)
    except MalformedTextError as error:
        if raw := open_raw(config):
            warn(f"{error.cause}. Training on its bytes as they are. {error.fix}")
            return raw
        raise
    except ConfigError:
        # Only rank 0 is sure to know the run folder. It raises this too, unless the run reads raw bytes.
        if not is_first_rank() and (raw := open_raw(config)):
            return raw
        raise


def prepare(config: Config, saved: dict[str, Any] | None = None) -> str:
    """Load the corpus, and describe its sources and where their tokens are."""
    corpus = load_corpus(config, saved)
    if not isinstance(corpus, IndexedCorpus):
        return table([("data", f"{corpus.summary}, read in place")])
    lines = [("tokenizer", f"{config.data.tokenizer}, with a vocabulary of {corpus.vocab_size:,}")]
    for stream in corpus.streams:
        share = f" ({100 * stream.share:.4g}% of the samples)" if len(corpus.streams) > 1 else ""
        lines.append(("data", f"{stream.name}{share}: {stream.sizes}"))
        lines += [("tokens", str(shard.pair.prefix)) for shard in stream.shards]
    return table(lines)


def _load_indexed(config: Config) -> Corpus:
    cache, run_folder = Cache(config.data.cache_dir), config.exp_manager.explicit_log_dir
    outputs = {"exp_manager.explicit_log_dir": Path(run_folder).expanduser().resolve()} if run_folder else {}
    sources = find_sources(config.data.path, outputs | {"data.cache_dir": cache.root})
    checked = [list(_check(source, config.data.text_key, cache)) for source in sources]
    vocabulary = describe_tokenizer(config.data.tokenizer, cache)
    for parts in checked:
        for part in parts:
            _check_ids(part, config.data.tokenizer, vocabulary)
    streams, warnings = [], cache.warnings
    for source, parts in zip(sources, checked, strict=True):
        warnings += source.warnings
        shards = [_shard(part, source.name, config, vocabulary, cache, warnings) for part in parts]
        train, val = split_train_val(source.name, sum(shard.tokens for shard in shards), config)
        streams.append(Stream(source.name, source.share, shards, train, val))
    for warning in dict.fromkeys(warnings):  # only now, so that an error is printed alone
        warn(warning)
    return IndexedCorpus(streams, config.model.seq_length, vocabulary.size)


def _check(source: Source, text_key: str | None, cache: Cache) -> Iterator[_Checked]:
    if not source.files:
        yield _Checked([], check_text([], text_key, cache))
    for _, group in groupby(source.files, key=type):
        files = list(group)
        yield from (
            _Checked(*check_indexed_files(file, cache)) for file in files if isinstance(file, IndexedFiles)
        )
        if raw := [file for file in files if isinstance(file, Path)]:
            yield _Checked(raw, check_text(raw, text_key, cache))


def _check_ids(part: _Checked, tokenizer: str, vocabulary: Vocabulary) -> None:
    if isinstance(part.what, Shard) and (highest := part.metadata["highest"]) >= vocabulary.size:
        raise ConfigError(
            f"{part.what.pair.bin}, sequence {part.metadata['where']}: token id {highest} is past "
            f"the vocabulary of data.tokenizer={tokenizer}, which has {vocabulary.size:,} tokens. Set "
            "data.tokenizer to the one that made the file."
        )


def _shard(
    part: _Checked, name: str, config: Config, vocabulary: Vocabulary, cache: Cache, warnings: list[str]
) -> Shard:
    if isinstance(part.what, Shard):
        return part.what
    tokenizer = config.data.tokenizer
    shard, unknown = tokenize(
        part.what, config.data.text_key, part.metadata["text"], tokenizer, vocabulary, cache
    )
    if not shard.tokens:
        raise ConfigError(f"data.tokenizer={tokenizer} finds no tokens in {name}.")
    warnings += part.metadata["warnings"]
    if unknown:
        warnings.append(
            f"{unknown:,} of {shard.tokens:,} tokens in {name} are the unknown token: "
            f"data.tokenizer={tokenizer} has no tokens for that text."
        )
    if vocabulary.end is None and part.metadata["documents"] > 1:
        warnings.append(f"data.tokenizer={tokenizer} has no eos_token, so nothing separates the documents.")
    return shard
