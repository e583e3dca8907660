"""Loads the corpus that a config names: checks every file, then tokenizes what the cache lacks."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data.cache import Cache, Metadata
from nemo_optim.training.data.dataset_folder import TRAIN, VALIDATION
from nemo_optim.training.data.indexed_corpus import Fingerprint, IndexedCorpus, is_legacy
from nemo_optim.training.data.indexed_dataset import Shard, Stream, check_indexed_files, last_token
from nemo_optim.training.data.raw_corpus import RawCorpus, is_raw, open_raw
from nemo_optim.training.data.sources import IndexedFiles, Source, find_sources, shared_file
from nemo_optim.training.data.splits import MalformedTextError, split_train_val
from nemo_optim.training.data.tokenization import check_text, tokenize
from nemo_optim.training.data.tokenizer import describe_tokenizer
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import table, warn
from nemo_optim.training.launch.world import is_first_rank

Corpus = IndexedCorpus | RawCorpus

_MASKS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
_DEFAULT_VAL_FRACTION = 0.1


class _Checked(NamedTuple):
    """An indexed dataset, or consecutive text files, with the metadata from checking them."""

    what: Shard | list[Path]
    metadata: Metadata


def load_corpus(config: Config, saved: Fingerprint | None = None) -> Corpus:
    """Check the data, fill the token cache, and open the corpus. Many processes may call this at once.

    `saved` is the data's fingerprint in the checkpoint that the run will resume from, if there is one.
    """
    saved = saved if isinstance(saved, dict) else None
    if saved is not None and is_raw(saved) and (raw := open_raw(config)):
        return raw
    try:
        return _Loader(config, saved).load()
    except ConfigError as error:
        if isinstance(error, MalformedTextError) and (raw := open_raw(config)):
            warn(f"{error.cause}. Training on its bytes as they are. {error.fix}")
            return raw
        # Only rank 0 is sure to know the run folder. It raises this too, unless the run has older rules.
        if not is_first_rank() and not config.exp_manager.explicit_log_dir:
            with suppress(ConfigError):
                return open_raw(config) or _Loader(config, saved={}).load()
        raise


def corpus_for_resume(config: Config, corpus: Corpus, saved: Fingerprint) -> Corpus:
    """Return the corpus that continues a checkpoint. `corpus` may have been loaded without knowing of it."""
    if is_raw(saved):
        return corpus if isinstance(corpus, RawCorpus) else open_raw(config) or corpus
    if isinstance(corpus, IndexedCorpus) and saved in (corpus.saved, corpus.fingerprint):
        return corpus
    return load_corpus(config, saved)


def prepare(config: Config, saved: Fingerprint | None = None) -> str:
    """Load the corpus, and describe its sources and where their tokens are."""
    corpus = load_corpus(config, saved)
    if not isinstance(corpus, IndexedCorpus):
        return table([("data", f"{corpus.summary}, read in place")])
    lines = [("tokenizer", f"{config.data.tokenizer}, with a vocabulary of {corpus.vocab_size:,}")]
    separate = list(corpus.val)
    for stream in corpus.train:
        share = f" ({100 * stream.share:.4g}% of the samples)" if len(corpus.train) > 1 else ""
        sizes = f"{len(stream.span):,} tokens to train on"
        tail = next((v for v in separate if v.shards == stream.shards and v.span.start), None)
        if tail or not corpus.val:
            sizes += f", {len(tail.span) if tail else 0:,} to validate"
        separate = [other for other in separate if other is not tail]
        lines += [("data", f"{stream.name}{share}: {sizes}"), *_token_files(stream)]
    for stream in separate:
        lines += [("validation", f"{stream.name}: {len(stream.span):,} tokens"), *_token_files(stream)]
    return table(lines)


def _token_files(stream: Stream) -> list[tuple[str, str]]:
    return [("tokens", str(shard.pair.prefix)) for shard in stream.shards]


class _Loader:
    """One attempt to load a corpus. It holds its warnings until the end, so that an error stands alone."""

    def __init__(self, config: Config, saved: Fingerprint | None) -> None:
        self._config, self._data, self._saved = config, config.data, saved
        self._cache = Cache(config.data.cache_dir)
        self._warnings = self._cache.warnings
        self._masks = [f"data.{key}" for key in _MASKS if getattr(config.data, key)]
        self._checked: dict[Source, list[_Checked]] = {}

    def load(self) -> IndexedCorpus:
        sources, val_sources = self._find_sources()
        for source in [*sources, *val_sources]:
            with self._naming(source.key):
                self._checked[source] = list(self._check(source))
        self._vocabulary = describe_tokenizer(self._data.tokenizer, self._cache, is_legacy(self._saved))
        self._check_vocabulary()
        train, val = [], []
        for number, source in enumerate(sources):
            stream = self._stream(source)
            span, held_out = self._split(number, source, len(stream.span))
            train.append(stream._replace(span=span))
            if source.validation in val_sources:
                val.append(self._val_stream(source.validation))
            elif held_out and self._data.val_path is None:
                val.append(stream._replace(span=held_out))
        if self._data.val_path is not None:
            val = [self._val_stream(source) for source in val_sources]
        for warning in dict.fromkeys(self._warnings):
            warn(warning)
        size, end = self._vocabulary.size, self._vocabulary.end
        return IndexedCorpus(train, val, self._config.model.seq_length, size, end, self._saved)

    def _find_sources(self) -> tuple[list[Source], list[Source]]:
        """Find the training sources, and the separate validation sources that will be read."""
        data, folder = self._data, self._config.exp_manager.explicit_log_dir
        outputs = {"exp_manager.explicit_log_dir": Path(folder).expanduser().resolve()} if folder else {}
        outputs["data.cache_dir"] = self._cache.root
        split = None if is_legacy(self._saved) else TRAIN
        sources = find_sources(data.path, outputs, split, own_validation=data.val_path is None)
        val_sources = [source.validation for source in sources if source.validation]
        if data.val_path is not None:
            with self._naming("data.val_path"):
                val_sources = find_sources(data.val_path, outputs, VALIDATION)
            if self._config.trainer.max_steps and (path := shared_file(sources, val_sources)):
                self._warnings.append(f"{path} is in both data.path and data.val_path, so it is trained on.")
            if not self._config.trainer.limit_val_batches:
                self._warnings.append("data.val_path is not read, as trainer.limit_val_batches=0.")
        return sources, val_sources if self._config.trainer.limit_val_batches else []

    @contextmanager
    def _naming(self, key: str) -> Iterator[None]:
        """Make the errors and warnings of the readers, which speak of `data.path`, name `key` instead."""
        first = len(self._warnings)
        try:
            yield
        except ConfigError as error:
            if key == "data.path":
                raise
            raise ConfigError(str(error).replace("data.path", key)) from None
        self._warnings[first:] = [warning.replace("data.path", key) for warning in self._warnings[first:]]

    def _check(self, source: Source) -> Iterator[_Checked]:
        self._warnings += source.warnings
        if not source.files:
            yield _Checked([], check_text([], self._data.text_key, self._cache))
        for _, group in groupby(source.files, key=type):
            files = list(group)
            for pair in (file for file in files if isinstance(file, IndexedFiles)):
                yield _Checked(*check_indexed_files(pair, self._cache))
            if texts := [file for file in files if isinstance(file, Path)]:
                yield _Checked(texts, check_text(texts, self._data.text_key, self._cache))

    def _check_vocabulary(self) -> None:
        tokenizer, vocabulary = f"data.tokenizer={self._data.tokenizer}", self._vocabulary
        self._warnings += vocabulary.warnings
        if self._masks and vocabulary.end is None:
            raise ConfigError(
                f"{self._masks[0]}=true finds documents by their last token, and {tokenizer} has no "
                "eos_token. Give the tokenizer one, or turn that setting off."
            )
        for shard, metadata in (part for parts in self._checked.values() for part in parts):
            if not isinstance(shard, Shard):
                continue
            if metadata["highest"] >= vocabulary.size:
                raise ConfigError(
                    f"{shard.pair.bin}, sequence {metadata['where']}: token id {metadata['highest']} is past "
                    f"the vocabulary of {tokenizer}, which has {vocabulary.size:,} tokens. Set "
                    "data.tokenizer to the one that made the file."
                )
            if self._masks and last_token(shard) != vocabulary.end:
                self._warnings.append(
                    f"{shard.pair.bin} does not end with token {vocabulary.end}, by which {self._masks[0]} "
                    "finds documents. If they have none, build it again with --append-eod."
                )

    def _split(self, number: int, source: Source, tokens: int) -> tuple[range, range]:
        """Split a training source. It holds nothing out for validation if that has files of its own."""
        if source.validation is None and self._data.val_path is None:
            return split_train_val(source.name, tokens, self._config)
        if self._saved is not None:  # A run that began by holding tokens out goes on without them.
            with suppress(MalformedTextError):
                train, _ = split_train_val(source.name, tokens, self._config, validates=False)
                if is_legacy(self._saved) or self._saved["train_tokens"][number : number + 1] == [len(train)]:
                    return train, range(0)
        if self._data.val_fraction not in (0, _DEFAULT_VAL_FRACTION):
            self._warnings.append(
                f"data.val_fraction={self._data.val_fraction} holds nothing out of {source.name}, as "
                "validation has files of its own."
            )
        return split_train_val(source.name, tokens, self._config, holds_out=False)

    def _val_stream(self, source: Source) -> Stream:
        stream = self._stream(source)
        if len(stream.span) < 2:
            raise ConfigError(f"{source.name} in {source.key} has one token, so there is nothing to predict.")
        return stream

    def _stream(self, source: Source) -> Stream:
        with self._naming(source.key):
            shards = [self._shard(part, source.name) for part in self._checked[source]]
        return Stream(source.name, source.share, shards, range(sum(shard.tokens for shard in shards)))

    def _shard(self, part: _Checked, name: str) -> Shard:
        if isinstance(part.what, Shard):
            return part.what
        tokenizer, vocabulary = self._data.tokenizer, self._vocabulary
        shard, unknown = tokenize(
            part.what, self._data.text_key, part.metadata["text"], tokenizer, vocabulary, self._cache
        )
        if not shard.tokens:
            raise ConfigError(f"data.tokenizer={tokenizer} finds no tokens in {name}.")
        self._warnings += part.metadata["warnings"]
        if unknown:
            self._warnings.append(
                f"{unknown:,} of {shard.tokens:,} tokens in {name} are the unknown token: "
                f"data.tokenizer={tokenizer} has no tokens for that text."
            )
        if vocabulary.end is None and part.metadata["documents"] > 1:
            self._warnings.append(
                f"data.tokenizer={tokenizer} has no eos_token, so nothing separates the documents."
            )
        return shard
