"""From the settings to a corpus: check every file, then tokenise what the cache lacks."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from nemo_optim.training.checkpoints.store import Store, read_manifest
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.cache import Cache, Facts
from nemo_optim.training.data.corpus import Corpus, UnfitText, hold_out
from nemo_optim.training.data.indexed_corpus import IndexedCorpus, Stream
from nemo_optim.training.data.indexed_dataset import Shard, check_pair
from nemo_optim.training.data.raw_corpus import is_raw, open_raw
from nemo_optim.training.data.sources import Pair, Source, find_sources
from nemo_optim.training.data.tokenization import check_text, tokenise
from nemo_optim.training.data.tokenizer import Vocabulary, describe_tokenizer
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import table, warn
from nemo_optim.training.launch.world import is_first_rank


class _Checked(NamedTuple):
    """A pair, or raw files that follow one another."""

    what: Shard | list[Path]
    facts: Facts


def load_corpus(config: Config) -> Corpus:
    """Any number of processes may call this at once. It leaves the warnings to `prepare`."""
    return _load(config)[0]


def prepare(config: Config) -> str:
    """Check the data, warn of what is doubtful in it, and fill the cache. Returns what is where."""
    corpus, warnings = _load(config)
    for warning in dict.fromkeys(warnings):
        warn(warning)
    if not isinstance(corpus, IndexedCorpus):
        return table([("data", f"{corpus.summary}, read in place")])
    lines = [("tokenizer", f"{config.data.tokenizer}, with a vocabulary of {corpus.vocab_size:,}")]
    for stream in corpus.streams:
        share = f" ({100 * stream.share:.4g}% of the samples)" if len(corpus.streams) > 1 else ""
        lines.append(("data", f"{stream.name}{share}: {stream.sizes}"))
        lines += [("tokens", str(shard.pair.prefix)) for shard in stream.shards]
    return table(lines)


def _load(config: Config) -> tuple[Corpus, list[str]]:
    folder = config.exp_manager.explicit_log_dir
    if folder and _began_on_raw_bytes(Path(folder).expanduser()) and (raw := open_raw(config)):
        return raw, []
    try:
        return _load_indexed(config)
    except UnfitText as error:
        if raw := open_raw(config):
            return raw, [f"{error.cause}. Training on its bytes as they are. {error.fix}"]
        raise
    except ConfigError:
        # Only the first rank is sure of the run folder. It raises this too, unless that run reads raw bytes.
        if not is_first_rank() and (raw := open_raw(config)):
            return raw, []
        raise


def _began_on_raw_bytes(run_folder: Path) -> bool:
    for checkpoint in Store(run_folder).complete():
        with suppress(OSError, ValueError, KeyError, TypeError):  # the resume names any damage
            return is_raw(read_manifest(checkpoint)["data"])
    return False


def _load_indexed(config: Config) -> tuple[Corpus, list[str]]:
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
        train, val = hold_out(source.name, sum(shard.tokens for shard in shards), config)
        streams.append(Stream(source.name, source.share, shards, train, val))
    return IndexedCorpus(streams, config.model.seq_length, vocabulary.size), warnings


def _check(source: Source, text_key: str | None, cache: Cache) -> Iterator[_Checked]:
    if not source.files:
        yield _Checked([], check_text([], text_key, cache))
    for _, group in groupby(source.files, key=type):
        files = list(group)
        yield from (_Checked(*check_pair(file, cache)) for file in files if isinstance(file, Pair))
        if raw := [file for file in files if isinstance(file, Path)]:
            yield _Checked(raw, check_text(raw, text_key, cache))


def _check_ids(part: _Checked, tokenizer: str, vocabulary: Vocabulary) -> None:
    if isinstance(part.what, Shard) and part.facts["highest"] >= vocabulary.size:
        raise ConfigError(
            f"{part.what.pair.bin}, sequence {part.facts['where']}: token id {part.facts['highest']} is past "
            f"the vocabulary of data.tokenizer={tokenizer}, which has {vocabulary.size:,} tokens. Set "
            "data.tokenizer to the one that made the file."
        )


def _shard(
    part: _Checked, name: str, config: Config, vocabulary: Vocabulary, cache: Cache, warnings: list[str]
) -> Shard:
    if isinstance(part.what, Shard):
        return part.what
    tokenizer = config.data.tokenizer
    shard, unknown = tokenise(
        part.what, config.data.text_key, part.facts["text"], tokenizer, vocabulary, cache
    )
    if not shard.tokens:
        raise ConfigError(f"data.tokenizer={tokenizer} finds no tokens in {name}.")
    warnings += part.facts["warnings"]
    if unknown:
        warnings.append(
            f"{unknown:,} of {shard.tokens:,} tokens in {name} are the unknown token: "
            f"data.tokenizer={tokenizer} cannot spell that text."
        )
    if vocabulary.end is None and part.facts["documents"] > 1:
        warnings.append(f"data.tokenizer={tokenizer} has no eos_token, so nothing separates the documents.")
    return shard
