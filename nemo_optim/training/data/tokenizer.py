"""Finds, loads and saves the tokenizer that `data.tokenizer` names."""

import hashlib
import os
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from nemo_optim.training.data.cache import Cache, cache_key
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.log_filters import turn_telemetry_off

BYTES = "bytes"
_FILES = ["*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "tekken.json", "*.jinja"]
_CHOICES = "Give bytes, a Hugging Face name such as openai-community/gpt2, or a folder with a tokenizer."


@dataclass(frozen=True)
class Vocabulary:
    """What is known of a tokenizer without loading it."""

    digest: str
    size: int
    end: int | None
    """The token that follows each document."""
    unknown: int | None = None

    @property
    def dtype(self) -> type[np.integer]:
        return np.uint8 if self.size <= 2**8 else np.uint16 if self.size <= 2**16 else np.int32


def describe_tokenizer(name: str, cache: Cache) -> Vocabulary:
    """Describe a tokenizer. The result is cached by its files' checksums, since loading it imports torch."""
    if name == BYTES:
        return Vocabulary(BYTES, 256, end=0)
    folder = _find(name)
    return Vocabulary(
        **cache.get_or_compute(_identity(name, folder), lambda: (asdict(_describe(name)), True))
    )


def load_backend(name: str) -> Any:
    """Load the `tokenizers.Tokenizer` behind a Transformers tokenizer, with truncation and padding off."""
    from tokenizers import Tokenizer

    backend = getattr(_load(name), "backend_tokenizer", None)
    if backend is None:
        raise ConfigError(f"data.tokenizer={name} is not a fast (`tokenizers`) tokenizer. {_CHOICES}")
    backend = Tokenizer.from_str(backend.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend


def save_tokenizer(name: str, folder: Path) -> None:
    """Write a tokenizer, `bytes` included, so that Transformers' AutoTokenizer loads it from the folder."""
    (_byte_tokenizer() if name == BYTES else _load(name)).save_pretrained(folder)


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


def _describe(name: str) -> Vocabulary:
    tokenizer, backend = _load(name), load_backend(name)
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    return Vocabulary(
        digest=cache_key(backend.to_str(), end),
        size=max(backend.get_vocab().values()) + 1,
        end=end,
        unknown=None if tokenizer.unk_token_id == end else tokenizer.unk_token_id,
    )


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")):
        raise ConfigError(f"data.tokenizer={name} is not a folder. {_CHOICES}")
    return _download(name)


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


def _identity(name: str, folder: Path) -> str:
    with file_errors("data.tokenizer={path}: cannot read {file}: {reason}.", name):
        files = [path for path in sorted(folder.iterdir()) if any(fnmatch(path.name, p) for p in _FILES)]
        sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()}
    if not sums.keys() - {"config.json", "tokenizer_config.json"}:
        raise ConfigError(f"data.tokenizer={name} holds no tokenizer.json and no vocabulary. {_CHOICES}")
    return cache_key(sums, version("transformers"), version("tokenizers"))


def _load(name: str) -> Any:
    folder = _find(name)
    return _load_once(name, folder, _identity(name, folder))


@lru_cache(maxsize=1)
def _load_once(name: str, folder: Path, identity: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # a damaged file raises anything, even a bare Exception
        cause = "it needs its own code, which is never run" if "custom code" in str(error) else _brief(error)
        raise ConfigError(f"data.tokenizer={name} cannot be loaded: {cause}. {_CHOICES}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers makes of missing files
        raise ConfigError(f"data.tokenizer={name} has only special tokens. {_CHOICES}")
    return tokenizer


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
