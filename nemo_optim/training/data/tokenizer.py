"""Finds, loads and saves the tokenizer that `data.tokenizer` names."""

import hashlib
import json
import os
import textwrap
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from nemo_optim.training.config.lfs import refuse_lfs_stubs
from nemo_optim.training.data.cache import Cache, cache_key
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.log_filters import turn_telemetry_off

BYTES = "bytes"
_FILES = ["*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "tekken.json", "*.jinja"]
_GPT2_FILES = ("vocab.json", "merges.txt")
_UNREADABLE = "data.tokenizer={path}: cannot read {file}: {reason}."
_CHOICES = "Give bytes, a Hugging Face name such as openai-community/gpt2, or a folder with a tokenizer."


@dataclass(frozen=True)
class Vocabulary:
    """What is known of a tokenizer without loading it."""

    digest: str
    size: int
    end: int | None
    """The token that follows each document."""
    unknown: int | None = None
    legacy: bool = False
    """Whether the tokens are those of a run that began before `load_backend` applied all settings."""
    warnings: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> type[np.integer]:
        return np.uint8 if self.size <= 2**8 else np.uint16 if self.size <= 2**16 else np.int32


def describe_tokenizer(name: str, cache: Cache, legacy: bool = False) -> Vocabulary:
    """Describe a tokenizer. The result is cached by its files' checksums, since loading it imports torch."""
    if name == BYTES:
        return Vocabulary(BYTES, 256, end=0)
    identity = _identity(name, _find(name))
    key = cache_key(identity, "legacy" if legacy else "all settings")
    return Vocabulary(**cache.get_or_compute(key, lambda: (asdict(_describe(name, legacy)), True)))


def load_backend(name: str, legacy: bool = False) -> Any:
    """Load the `tokenizers.Tokenizer` behind a Transformers tokenizer, with truncation and padding off."""
    from tokenizers import Tokenizer

    tokenizer = _load(name)
    try:
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    except Exception:  # It has no backend, or one with a Python step, for which there is no exception class.
        raise ConfigError(
            f"data.tokenizer={name} is not a fast (`tokenizers`) tokenizer. {_CHOICES}"
        ) from None
    backend.no_truncation()
    backend.no_padding()
    if not legacy:
        backend.encode_special_tokens = tokenizer.split_special_tokens  # the one setting that to_str omits
        if _has_dropout(backend):
            backend.model.dropout = None
    return backend


def _has_dropout(backend: Any) -> bool:
    return bool(getattr(backend.model, "dropout", None))


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer, `bytes` included, as one of Transformers'."""
    return _byte_tokenizer() if name == BYTES else _load(name)


def save_tokenizer(name: str, folder: Path) -> None:
    load_tokenizer(name).save_pretrained(folder)


def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    # Not GPT-2's alphabet of bytes: the end token would be a letter there, and claim that letter in a text.
    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="\0", clean_up_tokenization_spaces=False
    )


def _describe(name: str, legacy: bool) -> Vocabulary:
    tokenizer, backend = _load(name), load_backend(name, legacy)
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    dropped = _has_dropout(tokenizer.backend_tokenizer) and not legacy
    return Vocabulary(
        digest=cache_key(backend.to_str(), end, *["split special tokens"] * backend.encode_special_tokens),
        size=max(backend.get_vocab().values()) + 1,
        end=end,
        unknown=None if tokenizer.unk_token_id == end else tokenizer.unk_token_id,
        legacy=legacy,
        warnings=["the tokenizer's BPE dropout is turned off, since text is tokenized only once."] * dropped,
    )


def _find(name: str) -> dict[str, Path]:
    """Find a tokenizer's files, under the names that they have in a Transformers folder."""
    path = Path(os.path.expanduser(name))
    if "," in name and not path.exists():
        pair = [Path(os.path.expanduser(part)) for part in name.split(",")]
        if len(pair) != 2 or not all(file.is_file() for file in pair):
            missing = next((f": {file} is not a file" for file in pair if not file.is_file()), "")
            raise ConfigError(f"data.tokenizer={name} must be a vocabulary file and a merges file{missing}.")
        return dict(zip(_GPT2_FILES, pair, strict=True))
    if not (name and path.is_dir()):
        if path.exists() or name.startswith((".", "/", "~")):
            raise ConfigError(f"data.tokenizer={name} is not a folder. {_CHOICES}")
        path = _download(name)
    with file_errors(_UNREADABLE, name):
        files = [file for file in sorted(path.iterdir()) if any(fnmatch(file.name, p) for p in _FILES)]
        return {file.name: file for file in files if file.is_file()}


@lru_cache
def _download(name: str) -> Path:
    turn_telemetry_off()
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns="*/*"))
    except Exception as error:  # the client's, its HTTP library's and the file system's
        raise ConfigError(
            f"data.tokenizer={name} is not a folder, and could not be downloaded from Hugging Face "
            f"({_brief(error)}). {_CHOICES}"
        ) from None


def _identity(name: str, files: dict[str, Path]) -> str:
    with file_errors(_UNREADABLE, name):
        sums = {role: hashlib.sha256(path.read_bytes()).hexdigest() for role, path in files.items()}
    if not sums.keys() - {"config.json", "tokenizer_config.json"}:
        raise ConfigError(f"data.tokenizer={name} holds no tokenizer.json and no vocabulary. {_CHOICES}")
    # tokenizer.json replaces the older vocabulary files, which may then be stubs.
    unused = ("vocab.*", "merges.txt", "*.model") if "tokenizer.json" in files else ()
    refuse_lfs_stubs("data.tokenizer", [files[f] for f in files if not any(fnmatch(f, p) for p in unused)])
    return cache_key(sums, version("transformers"), version("tokenizers"))


def _load(name: str) -> Any:
    return _load_once(name, _identity(name, _find(name)))


@lru_cache(maxsize=1)
def _load_once(name: str, identity: str) -> Any:
    try:
        tokenizer = _from_files(_find(name))
    except Exception as error:  # a damaged file raises anything, even a bare Exception
        cause = "it needs its own code, which is never run" if "custom code" in str(error) else _brief(error)
        raise ConfigError(f"data.tokenizer={name} cannot be loaded: {cause}. {_CHOICES}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers makes of missing files
        raise ConfigError(f"data.tokenizer={name} has only special tokens. {_CHOICES}")
    return tokenizer


def _from_files(files: dict[str, Path]) -> Any:
    """Load a tokenizer. A vocabulary and merges that name no tokenizer class are GPT-2's BPE."""
    from tokenizers.models import BPE
    from transformers import AutoTokenizer, GPT2Tokenizer

    if files.keys() == set(_GPT2_FILES):  # They may have other names, and lie in two folders.
        vocab, merges = BPE.read_file(*(str(files[role]) for role in _GPT2_FILES))
        return GPT2Tokenizer(vocab=vocab, merges=merges)
    configs = [
        json.loads(files[f].read_bytes()) for f in ("config.json", "tokenizer_config.json") if f in files
    ]
    named = any(
        config.get(key) for config in configs for key in ("tokenizer_class", "model_type", "auto_map")
    )
    is_gpt2 = not named and "tokenizer.json" not in files and files.keys() >= set(_GPT2_FILES)
    folder = next(iter(files.values())).parent
    loader = GPT2Tokenizer if is_gpt2 else AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 400).rstrip('.')}"
